"""Builds the C kernels. They are optional: without a compiler, their Python versions run instead."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "feedline.formats._native",
    sources=sorted(glob("formats/native/*.c")),
    depends=sorted(glob("formats/native/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    optional=True,
)
# The C sources belong in the sdist alone.
setup(ext_modules=[kernels], include_package_data=False, options={"bdist_wheel": {"py_limited_api": "cp311"}})
