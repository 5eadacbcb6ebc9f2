"""Random calls of every kernel, good and bad, to compare C with Python. The fuzzer uses them too."""

import functools
import os
import struct
import tarfile
import tempfile
from random import Random

import numpy as np

from feedline.formats.kernels import python as python_kernels
from feedline.formats.kernels.codes import ANY_COUNT, ColumnSpec, Kind
from feedline.formats.kernels.protobuf import delimited, varint

NAMES = ["", "a", "b", "a\0", "label", "é", "12345678", "123456789", "long/name/1/of/feature", "long/name/2/of/feature"]
TEXT = [b"a", b"hello, world", b"\n", b"\r\n", b"\r", b"\0", "é€😀".encode()]
NOT_TEXT = [b"\xff", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xe0\x9f\xbf", b"\xe2\x82"]
EXTREMES = [-1, -(1 << 63), (1 << 63) - 1, 1 << 61, 1 << 32, 1000]


def mutated(rng: Random, data: bytes) -> bytes:
    changed = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(changed))
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in changed[at : at + 1])
        changed[at : at + 1] = rng.choice([flipped, flipped, b"", rng.randbytes(2), b"\xff" * rng.randint(1, 11)])
    return bytes(changed[: rng.randint(0, len(changed))] if rng.random() < 0.2 else changed)


def _exact(data: bytes) -> memoryview:
    """Unlike a bytes object it has no zero after its end, so that a sanitizer sees a read of one byte too many."""
    return np.frombuffer(data, np.uint8).copy().data


def _text(rng: Random, pieces: int) -> bytes:
    return b"".join(rng.choice(NOT_TEXT if rng.random() < 0.03 else TEXT) for _ in range(pieces))


def _number(rng: Random) -> int:
    return rng.getrandbits(rng.choice([0, 7, 14, 21, 21, 35, 56, 57, 64]))


def _unknown_field(rng: Random) -> bytes:
    number = rng.choice([1, 2, 3, 4, 15, 16, (1 << 29) - 1]) << 3
    depth = rng.choice([1, 2, 99, 100, 101]) if rng.random() < 0.1 else 1
    group = varint(number | 3) * depth + b"\x08\x01" + varint(number | 4) * depth
    fixed = [varint(number | 1) + rng.randbytes(8), varint(number | 5) + rng.randbytes(4)]
    return rng.choice([varint(number) + varint(_number(rng)), *fixed, varint(number | 2) + b"\x00", group])


def _message(rng: Random, parts: list[bytes], oddness: float) -> bytes:
    while rng.random() < oddness:
        at = rng.randint(0, len(parts))
        parts[at : at + rng.randint(0, 1)] = rng.choice([[_unknown_field(rng)], parts[:1], parts[-1:], []])
    return b"".join(parts)


def _feature(rng: Random, kind: Kind, size: int, oddness: float) -> bytes:
    size = rng.choice([0, 1, 2, 9, 70]) if size == ANY_COUNT or rng.random() < oddness else size
    kind = rng.choice(list(Kind)) if rng.random() < oddness else kind
    if kind in (Kind.BYTES, Kind.TEXT):
        kind, parts = Kind.BYTES, [delimited(1, _text(rng, rng.randint(0, 2))) for _ in range(size)]
    else:
        values = [varint(_number(rng)) if kind == Kind.INT64 else rng.randbytes(4) for _ in range(size)]
        cut = rng.randint(0, size) if rng.random() < oddness else size
        tag = b"\x08" if kind == Kind.INT64 else b"\x0d"
        parts = [delimited(1, b"".join(values[:cut])), *(tag + value for value in values[cut:])]
    return _message(rng, [delimited(kind, _message(rng, parts, oddness))], oddness)


def example_record(rng: Random, specs: list[ColumnSpec]) -> bytes:
    """A record that mostly fits `specs`, at times in unusual encodings or damaged."""
    oddness = rng.choice([0, 0, 0.02, 0.15])
    entries = []
    for name, kind, size, _ in rng.sample(specs, len(specs)):
        parts = [delimited(1, name.encode()), delimited(2, _feature(rng, kind, size, oddness))]
        entries.append(delimited(1, _message(rng, parts, oddness)))
    record = _message(rng, [delimited(1, _message(rng, entries, oddness))], oddness)
    return mutated(rng, record) if rng.random() < 0.15 else record


def column_specs(rng: Random) -> list[ColumnSpec]:
    specs = []
    for name in rng.sample(NAMES, rng.randint(0, 5)):
        kind, size = rng.choice(list(Kind)), rng.choice([1, 1, 1, ANY_COUNT, ANY_COUNT, 0, 3])
        default = delimited(2, _feature(rng, kind, size, 0)) if rng.random() < 0.4 else None
        specs.append(ColumnSpec(name, kind, size, default))
    return specs


def _parse_examples(rng: Random):
    specs = column_specs(rng)
    records = [example_record(rng, specs) if rng.random() < 0.99 else None for _ in range(rng.randint(0, 4))]
    wanted = tuple(spec for spec in specs if rng.random() < 0.8) * (1 if rng.random() < 0.99 else 2)
    matrices = []
    for kind, dtype in (Kind.INT64, np.int64), (Kind.FLOAT, np.float32):
        shape = sum(spec[1:3] == (kind, 1) for spec in wanted), max(len(records), 1)
        matrices.append(np.zeros([max(size - (rng.random() < 0.01), 0) for size in shape], dtype))
    return records, wanted, *matrices


def _split_tfrecords(rng: Random):
    data = b"".join(python_kernels.frame_tfrecord(rng.randbytes(rng.randrange(40))) for _ in range(rng.randrange(5)))
    if rng.random() < 0.2:
        # A false length with a true checksum. A frame ends with the checksum of its payload.
        length = struct.pack("<Q", rng.choice([(1 << 64) - rng.randint(1, 20), 1 << 63, 1 << 32, 50]))
        data += length + python_kernels.frame_tfrecord(length)[-4:] + rng.randbytes(rng.randrange(20))
    return _exact(mutated(rng, data) if rng.random() < 0.5 else data), rng.choice([0, 20, 1 << 30, (1 << 64) - 1])


def _spoiled(rng: Random, numbers) -> np.ndarray:
    array = np.array(numbers, np.int64)
    if len(array) and rng.random() < 0.2:
        array[rng.randrange(len(array))] = rng.choice(EXTREMES)
    return array[1:].copy() if rng.random() < 0.03 else array


def _rows(rng: Random):
    item_bytes, lengths = rng.choice([1, 3, 8]), [rng.randrange(6) for _ in range(rng.randrange(6))]
    values = np.array(list(rng.randbytes(item_bytes * sum(lengths))), np.uint8)
    claimed_bytes = item_bytes if rng.random() < 0.95 else rng.choice([0, -1, 2, 1 << 40])
    return values, claimed_bytes, lengths, _spoiled(rng, np.cumsum([0, *lengths]))


def _gather_rows(rng: Random):
    values, item_bytes, lengths, offsets = _rows(rng)
    starts = _spoiled(rng, [rng.randint(0, sum(lengths) - length) for length in lengths])
    return values, item_bytes, starts, offsets, np.zeros(max(len(values) - (rng.random() < 0.1), 0), np.uint8)


def _pad_rows(rng: Random):
    values, item_bytes, lengths, offsets = _rows(rng)
    return values, item_bytes, offsets, np.zeros((len(lengths), rng.choice([0, 4, 5, 15, 40, 41])), np.uint8)


def _move_rows(rng: Random):
    count = rng.randrange(6)

    def pair(size):
        sizes = size * rng.choice([5, 6, 6, 6, 9]), size * count + (rng.random() < 0.03)
        return tuple(np.array(list(rng.randbytes(total)), np.uint8) for total in sizes)

    pairs = [pair(rng.choice([0, 1, 2, 3, 4, 8, 20])) for _ in range(rng.randrange(4))]
    return pairs, _spoiled(rng, rng.sample(range(6), count))


def _join_integers(rng: Random):
    def item():
        return (
            rng.choice([True, 1.0, None, 1 << 63, -(1 << 63) - 1, *EXTREMES])
            if rng.random() < 0.02
            else _number(rng) >> 1
        )

    return (
        [rng.choice([list] * 20 + [tuple])(item() for _ in range(rng.randrange(9))) for _ in range(rng.randrange(5))],
    )


def _mirror_image(rng: Random):
    shape, dtype = [rng.randrange(5) for _ in range(3 if rng.random() < 0.95 else 2)], np.dtype(rng.choice("BBHI"))
    image = np.frombuffer(rng.randbytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    return image, np.zeros(image.nbytes + (rng.random() < 0.1), np.uint8)


def _spans(rng: Random, records=None):
    records = [rng.randbytes(rng.randrange(90)) for _ in range(rng.randrange(6))] if records is None else records
    sizes = [len(record) for record in records]
    return _exact(b"".join(records)), _spoiled(rng, np.cumsum([0, *sizes])[:-1]), _spoiled(rng, sizes)


def _parse_example_spans(rng: Random):
    records, *rest = _parse_examples(rng)
    return *_spans(rng, [record or b"" for record in records]), *rest


def _copy_spans(rng: Random):
    data, starts, sizes = _spans(rng)
    places = _spoiled(rng, [90 * place for place in rng.sample(range(6), len(starts))])
    return data, starts, sizes, np.zeros(rng.choice([0, 460, 540]), np.uint8), places


@functools.cache
def _descriptor():
    return os.open(__file__, os.O_RDONLY)


def _read_spans(rng: Random):
    count, end = rng.randrange(6), os.path.getsize(__file__)
    offsets = _spoiled(rng, [rng.choice([rng.randrange(end), end - rng.randrange(50)]) for _ in range(count)])
    sizes = _spoiled(rng, [rng.randrange(40) for _ in range(count)])
    return _descriptor(), offsets, sizes, np.zeros(rng.choice([0, 60, 200]), np.uint8)


def _cursor(rng: Random, depth=3):
    if depth and rng.random() < 0.6:
        return rng.choice([list, tuple])(_cursor(rng, depth - 1) for _ in range(rng.randrange(4)))
    return rng.choice([None, True, 0.1, "é\ud800", 1 << 63, b"refused", _number(rng), *EXTREMES])


def _exchange(rng: Random):
    size = rng.randrange(8)
    step = rng.choice([0, 1, 3, 4, -1, rng.getrandbits(40), (1 << 63) - 1])
    cells = np.arange(100, rng.randint(101, 140))
    return rng.getrandbits(64), step, _spoiled(rng, rng.sample(range(size), size)), np.arange(size), cells


def _split_prefixed(rng: Random):
    data = b"".join(
        struct.pack("<I", size) + rng.randbytes(size) for size in rng.choices(range(30), k=rng.randrange(5))
    )
    return _exact(mutated(rng, data) if rng.random() < 0.5 else data), rng.choice([0, 20, 1 << 30, (1 << 64) - 1])


def _axis(rng: Random, side: int):
    start = rng.randrange(side)
    length = rng.randint(1, side - start)
    scaled = rng.choice([length, rng.randint(1, 60)])
    first = rng.choice([0, rng.randrange(scaled)])
    numbers = [start, length, scaled, first, rng.choice([scaled - first, rng.randint(1, scaled - first)])]
    if rng.random() < 0.05:
        numbers[rng.randrange(5)] = rng.choice([0, side, *EXTREMES])
    return *numbers, rng.random() < 0.5


def rendering(rng: Random, height: int, width: int, channels: int):
    """The arguments of `render_image` after the image and its unit."""
    down, across, channels_first = _axis(rng, height), _axis(rng, width), rng.random() < 0.5
    kinds = [rng.randrange(4 + (rng.random() < 0.05)) for _ in range(rng.choice([0, 0, 0, 1, 2, 4, 4, 5]))]
    amounts = [rng.uniform(-127, 127) if kind == 3 else rng.uniform(0, 2) for kind in kinds]
    if amounts and rng.random() < 0.1:
        amounts[0] = rng.choice([0.0, -1.0, 1e6, 1e30, float("nan")])
    dtype = rng.choice([np.uint8, np.float16, np.float32])
    magnitude = rng.choice([1, 1, 1, 1e-6, 1e-8, 300, 1e37, float("inf")])
    affine = [(rng.uniform(-1, 1) * magnitude, rng.uniform(-1, 1) * magnitude) for _ in range(channels)]
    shape = [min(max(down[4], 0), 200), min(max(across[4], 0), 200)]
    shape.insert(0 if channels_first else 2, channels)
    if rng.random() < 0.05:
        shape[rng.randrange(3)] += 1
    affine = affine[: 0 if (dtype is np.uint8) != (rng.random() < 0.03) else None]
    return down, across, tuple(zip(kinds, amounts, strict=True)), tuple(affine), channels_first, np.zeros(shape, dtype)


def _render_image(rng: Random):
    height, width, channels = shape = rng.randint(1, 20), rng.randint(1, 70), rng.choice([1, 2, 3, 3, 3, 3, 4, 5])
    image, unit = np.frombuffer(rng.randbytes(height * width * channels), np.uint8), rng.choice([1, 1, 1, 1, 2, 8, 9])
    return image.reshape(shape), unit, *rendering(rng, height * unit, width * unit, channels)


def _find_sound_lines(rng: Random):
    data, max_bytes, _, is_text = ARGUMENTS["split_lines"](rng)
    return data, max_bytes, is_text


def _split_json_lines(rng: Random):
    pieces = [b"\n{", b"\n{", b"{", b"[", b"}", b"]", b'"', b"\\", b"[" * 300, b"x" * 250]
    data = b"".join(rng.choice(pieces) if rng.random() < 0.8 else _text(rng, 1) for _ in range(rng.randrange(30)))
    return _exact(data), rng.choice([5, 1 << 30, 1 << 30]), rng.random() < 0.5, rng.choice([0, 1, 2, 3, 100, 301])


def tar_bytes(rng: Random) -> bytes:
    """Members of every dialect and of odd kinds. Some headers are changed, and most of those get a right checksum."""
    data, key = b"", "a"
    for _ in range(rng.randrange(8)):
        key = rng.choice([key, key, "a", "b", "v1.2/é", "\udcff", "long/" * 25 + "a"])
        field = rng.choice([".jpg", ".CLS", ".cls", ".seg.png", f".{rng.randrange(99)}"])
        odd = [".a", "d/.a", "a", "a.", "a.É", "__a__/b.c", "a.__KEY__", ""]
        member = tarfile.TarInfo(rng.choice(odd) if rng.random() < 0.05 else key + field)
        member.size, member.mtime = rng.choice([0, 1, 511, 512, 513, 4000, 8191, 8192, 20_000]), rng.choice([0, 0.5])
        if rng.random() < 0.05:
            member.type = rng.choice(b"\x00157SxL").to_bytes()
        if rng.random() < 0.05:
            member.pax_headers = {rng.choice(["size", "path", "pathos", "GNU.sparse.size"]): rng.choice(["", "1"])}
        head = bytearray(member.tobuf(rng.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])))
        if rng.random() < 0.15:
            at = rng.choice([rng.randrange(124, 136), rng.randrange(512, 550), rng.randrange(len(head))]) % len(head)
            head[at] = rng.choice(b"\0 0179\n=/.\x80")
            head[148:156] = b"%06o\0 " % sum(head[:148] + b" " * 8 + head[156:512])
        data += head + rng.randbytes(member.size) + bytes(-member.size % 512)
    return mutated(rng, data) if rng.random() < 0.2 else data


def _split_tar_samples(rng: Random):
    limits = rng.choice([9000, 1 << 30, 1 << 30]), rng.choice([0, 2, 99, 99, 99])
    return _exact(tar_bytes(rng)), rng.choice([b"", b"", b"a"]), *limits


@functools.cache
def _scratch_file():
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _read_tar_samples(rng: Random):
    data, _, *limits = _split_tar_samples(rng)
    offset = rng.randrange(9)
    os.pwrite(_scratch_file(), data, offset)
    size = rng.choice([len(data), len(data), rng.randint(0, len(data)), rng.choice(EXTREMES[:5])])
    return _scratch_file(), offset, size, *limits


def _number_text(rng: Random, kind: int) -> bytes:
    digits = str(rng.choice([rng.randrange(10 ** rng.randint(1, 19)), (1 << rng.randint(53, 61)) + rng.randrange(9)]))
    if kind != ord("i"):
        cut = rng.randint(0, len(digits) - 1)
        digits = rng.choice([digits, f"{digits[:cut] or 0}.{digits[cut:]}", f"0.000{digits}"])
        digits += rng.choice(["", "", "", f"e{rng.randint(-9, 9)}", f"E{rng.randint(-30, 30):+03}"])
    odd = ["", "", "0", "0.0", "-", "01", "+1", "1.", ".5", "1e", "1e+-1", "1e1000", "nan", "9" * 20, '"1"', " 1", "\r"]
    return (rng.choice(["", "-"]) + digits if rng.random() < 0.9 else rng.choice(odd)).encode()


def _parse_number_rows(rng: Random):
    kinds, rows = bytes(rng.choices(b"iff-", k=rng.randrange(4))), rng.randrange(4)
    delimiter, end = rng.choice(b",,,,\t.\0").to_bytes(), rng.choice([b"\n", b"\r\n"])
    data = b"".join(delimiter.join(_number_text(rng, kind) for kind in kinds) + end for _ in range(rows))
    data = rng.choice([data, data, data, data[:-1], mutated(rng, data)])
    return _exact(data), delimiter, kinds, rows if rng.random() < 0.9 else rng.choice([0, 1, 2, *EXTREMES])


def _bytes(rng: Random):
    return (_exact(rng.randbytes(rng.randrange(70))),)


ARGUMENTS = {
    "crc32c": _bytes,
    "crc32c_portable": _bytes,
    "frame_tfrecord": _bytes,
    "split_tfrecords": _split_tfrecords,
    "split_prefixed": _split_prefixed,
    "render_image": _render_image,
    "render_image_portable": _render_image,
    "split_lines": lambda rng: (
        _exact(_text(rng, rng.randrange(20))),
        rng.choice([0, 5, 1 << 30]),
        rng.random() < 0.5,
        rng.random() < 0.5,
    ),
    "split_json_lines": _split_json_lines,
    "find_sound_lines": _find_sound_lines,
    "split_tar_samples": _split_tar_samples,
    "parse_number_rows": _parse_number_rows,
    "read_tar_samples": _read_tar_samples,
    "parse_examples": _parse_examples,
    "encode_varints": lambda rng: (np.array([_number(rng) for _ in range(rng.randrange(30))], "u8").view(np.int64),),
    "parse_example_spans": _parse_example_spans,
    "cut_spans": _spans,
    "decode_spans": lambda rng: _spans(rng, [_text(rng, rng.randrange(3)) for _ in range(rng.randrange(4))]),
    "copy_spans": _copy_spans,
    "read_spans": _read_spans,
    "gather_rows": _gather_rows,
    "pad_rows": _pad_rows,
    "put_rows": _move_rows,
    "take_rows": _move_rows,
    "join_integers": _join_integers,
    "mirror_image": _mirror_image,
    "copy_cursor": lambda rng: (_cursor(rng), rng.getrandbits(32)),
    "permute": lambda rng: (rng.getrandbits(64), np.arange(rng.randrange(40))),
    "exchange": _exchange,
}


def outcome(module, name: str, arguments) -> object:
    """What a call returns and leaves in its arrays, or that it refuses."""
    arguments = [argument.copy() if isinstance(argument, np.ndarray) else argument for argument in arguments]
    pairs = []
    if name in ("put_rows", "take_rows"):
        arguments[0] = pairs = [(cells.copy(), rows.copy()) for cells, rows in arguments[0]]
    try:
        result = getattr(module, name)(*arguments)
    except ValueError:
        return "refused"
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    if name.startswith("parse_example"):
        arrays = [matrix[:, : result[0]] for matrix in arrays[-2:]]
    return result, [array.tobytes() for array in [*arrays, *(array for pair in pairs for array in pair)]]


def compare(native, name: str, seed: int) -> None:
    arguments = ARGUMENTS[name](Random(seed))
    got, expected = outcome(native, name, arguments), outcome(python_kernels, name, arguments)
    assert got == expected, f"{name}, seed {seed}: {arguments}\nC: {got}\nPython: {expected}"
