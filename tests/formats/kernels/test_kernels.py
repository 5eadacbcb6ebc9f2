import os
import subprocess
import sys

import kernel_cases
import numpy as np
import pytest

from feedline.formats import kernels
from feedline.formats.kernels import python as python_kernels
from feedline.formats.kernels.python import draw, mix


@pytest.fixture
def native():
    return pytest.importorskip("feedline.formats._native")


@pytest.fixture(params=[kernels, python_kernels], ids=["in_use", "python"])
def module(request):
    return request.param


@pytest.mark.parametrize("name", kernel_cases.ARGUMENTS)
def test_c_agrees_with_python(native, name):
    for seed in range(2500 if name == "parse_examples" else 300):
        kernel_cases.compare(native, name, seed)


def test_every_kernel_is_compared(native):
    assert {name for name in dir(native) if not name.startswith("_")} == set(kernel_cases.ARGUMENTS)


@pytest.mark.parametrize(
    ("data", "crc", "masked"),
    [
        (b"", 0, 0xA282EAD8),
        (b"123456789", 0xE3069283, 0xC78AB0E5),
        (bytes(8), 0x8C28B28A, 0x07980329),
        (bytes(32), 0x8A9136AA, 0x0FD7FFFA),
    ],
)
def test_known_checksums(module, data, crc, masked):
    assert module.crc32c(data) == crc
    assert module.frame_tfrecord(data)[-4:] == masked.to_bytes(4, "little")


def test_known_frames(module):
    assert module.frame_tfrecord(b"") == bytes.fromhex("0000000000000000 29039807 d8ea82a2")
    assert module.frame_tfrecord(b"abc") == bytes.fromhex("0300000000000000 b099490e 616263 6e57f121")


def test_draws_are_splitmix64():
    assert [draw(0, t) for t in range(3)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert mix(0) == 0


def test_permutation_is_true_past_a_power_of_two():
    values, expected = np.arange(65_537), np.arange(65_537)
    kernels.permute(7, values)
    python_kernels.permute(7, expected)
    assert np.array_equal(values, expected)
    assert np.array_equal(np.sort(values), np.arange(65_537))


def test_exchange_loses_nothing_and_ignores_how_it_is_cut(module):
    def run(cuts):
        slots, cells = np.arange(10), np.arange(9, 109)
        for start, stop in zip([0, *cuts], [*cuts, 100], strict=True):
            module.exchange(3, start, np.arange(10), slots, cells[start:stop])
        return slots.tolist(), cells.tolist()

    slots, cells = run([])
    assert run([1, 4, 4, 51]) == (slots, cells)
    assert len(set(cells)) == 100
    assert {*slots, *cells} == set(range(109))


@pytest.mark.parametrize(
    "values",
    [np.zeros(4, np.int32), np.zeros(4), np.arange(8)[::2], np.frombuffer(bytes(32), np.int64)],
    ids=["narrow", "float", "strided", "read_only"],
)
def test_c_refuses_arrays_it_cannot_use(native, values):
    with pytest.raises(ValueError):
        native.permute(0, values)


@pytest.mark.parametrize(("choice", "warnings"), [("", 1), ("python", 0)])
def test_python_kernels_stand_in_and_warn_unless_asked_for(choice, warnings):
    code = (
        "import sys; sys.modules['feedline.formats._native'] = None\n"
        "from feedline.formats import kernels; print(kernels.NATIVE, kernels.crc32c(b'123456789'))"
    )
    environment = os.environ | {"FEEDLINE_KERNELS": choice}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", str(0xE3069283)]
    assert done.stderr.count("C kernels are missing") == warnings
