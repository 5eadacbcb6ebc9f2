"""Builds the C extensions. Both are optional: what cannot be built is done more slowly, with the same results."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# One build serves every Python from 3.11 on, except the free-threaded ones, which have no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")
# What the JPEG extension shares with the kernels.
RENDERING = [f"formats/native/{name}.c" for name in ("colour", "render", "render_kernel", "resize")]


def extension(name, sources, libraries=()):
    return Extension(
        f"feedline.formats.{name}",
        sources=sorted(sources),
        depends=sorted(glob("formats/native/**/*.h", recursive=True)),
        libraries=list(libraries),
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
        # Loops become vectors, and no multiplication is fused with an addition, which only some processors can do.
        extra_compile_args=["-O3", "-fno-trapping-math", "-ffp-contract=off"],
        py_limited_api=STABLE_ABI,
        optional=True,
    )


kernels = extension("_native", glob("formats/native/*.c"))
jpeg = extension("_jpeg", glob("formats/native/jpeg/*.c") + RENDERING, ["jpeg"])
options = {"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {}
# The C sources belong in the sdist alone.
setup(ext_modules=[kernels, jpeg], include_package_data=False, options=options)
