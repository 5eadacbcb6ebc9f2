import pickle
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import feedline as fl
from feedline.reader._unpickle import load_sample

# Written by Python 2.7's cPickle with NumPy 1.16, in protocols 0 and 2.
FROM_PYTHON_2 = [
    b"(cnumpy.core.multiarray\n_reconstruct\np1\n(cnumpy\nndarray\np2\n(I0\ntS'b'\ntRp3\n(I1\n(I1\nI2\ntcnumpy\ndtype\n"
    b"p4\n(S'f4'\nI0\nI1\ntRp5\n(I3\nS'<'\nNNNI-1\nI-1\nI0\ntbI00\nS'\\x00\\x00\\xc0?\\x00\\x00\\x00\\xc0'\ntbcnumpy."
    b"core.multiarray\nscalar\np6\n(g4\n(S'i8'\nI0\nI1\ntRp7\n(I3\nS'<'\nNNNI-1\nI-1\nI0\ntbS'\\xc8\\x00\\x00\\x00\\x00"
    b"\\x00\\x00\\x00'\ntRp8\nS'caf\\xe9'\np9\nV\\u4e2d\nL7L\nc__builtin__\nset\np10\n((lp11\nI1\natRp12\ntp13\n.",
    b"\x80\x02(cnumpy.core.multiarray\n_reconstruct\nq\x01cnumpy\nndarray\nq\x02K\x00\x85U\x01b\x87Rq\x03(K\x01K\x01K"
    b"\x02\x86cnumpy\ndtype\nq\x04U\x02f4K\x00K\x01\x87Rq\x05(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    b"\x89U\x08\x00\x00\xc0?\x00\x00\x00\xc0tbcnumpy.core.multiarray\nscalar\nq\x06h\x04U\x02i8K\x00K\x01\x87Rq\x07(K"
    b"\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tbU\x08\xc8\x00\x00\x00\x00\x00\x00\x00\x86Rq\x08U\x04caf\xe9"
    b"q\tX\x03\x00\x00\x00\xe4\xb8\xad\x8a\x01\x07c__builtin__\nset\nq\n]q\x0bK\x01a\x85Rq\x0ctq\r.",
]
protocols = st.integers(0, pickle.HIGHEST_PROTOCOL)


@pytest.mark.parametrize("record", FROM_PYTHON_2, ids=["text", "binary"])
def test_python_2(record):
    expected = (np.array([[1.5, -2]], np.float32), np.int64(200), "café", "中", 7, {1})
    fl.testing.assert_same(load_sample(record), expected)


@settings(max_examples=40)
@given(
    arrays.arrays(arrays.nested_dtypes(max_leaves=3), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    protocols,
)
def test_arrays_of_any_dtype_and_layout(array, protocol):
    for view in array, array.T, np.moveaxis(array, 0, -1) if array.ndim else array:
        loaded = load_sample(pickle.dumps(view, protocol))
        assert (loaded.dtype, loaded.shape, loaded.tobytes()) == (view.dtype, view.shape, view.tobytes())
        assert type(loaded) is np.ndarray and loaded.flags.writeable


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_plain_data(protocol):
    objects = np.array([[None, "a"], [np.ones(2), 1]], object).T
    sample = [b"", b"\xff\0", bytearray(b"x"), 1j, frozenset([1]), OrderedDict(a=(np.str_(""), np.True_)), objects]
    sample += [{np.int8(1): np.dtype("f2")}, np.timedelta64(3, "10ms")]
    fl.testing.assert_same(load_sample(pickle.dumps(sample, protocol)), sample)


@pytest.mark.parametrize(
    "name", ["os\ngetcwd", "builtins\neval", "__builtin__\ngetattr", "numpy\nload", "numpy\ndtype.mro"]
)
def test_other_functions_are_refused(name):
    with pytest.raises(fl.InvalidArgumentError, match=r"refused.*decode=pickle\.loads"):
        load_sample(f"c{name}\n(tR.".encode())


@pytest.mark.parametrize(
    "record",
    [
        b"",
        b"cnumpy\ndtype\n.",
        b"cnumpy\nndarray\n(I1\nVO\nC\x08AAAAAAAAtR.",
        b"cnumpy._core.numeric\n_frombuffer\n(C\x08AAAAAAAA" + pickle.dumps(np.dtype(object), 0)[:-1] + b"I1\nVC\ntR.",
        b"c_codecs\nencode\n(Va\nVidna\ntR.",
        b"cbuiltins\nbytearray\n(I99999999999\ntR.",
        b"c_codecs\nencode\n(N(V__defaults__\nNdtb.",
    ],
)
def test_allowed_names_cannot_be_misused(record):
    with pytest.raises(fl.DataLossError, match="not a pickle of plain data"):
        load_sample(record)


def test_a_cut_anywhere_is_an_error():
    for record in FROM_PYTHON_2:
        for length in range(len(record)):
            with pytest.raises(fl.Error):
                load_sample(record[:length])
