"""What each pipeline of `pipelines.py` means, one element at a time, with no blocks, cursors or threads.

It shares only the hash functions with the library. Their values are pinned in the tests of seeded orders.
"""

from bisect import bisect_right
from collections import deque
from itertools import accumulate, chain, count, cycle, islice, takewhile
from typing import NamedTuple

import numpy as np
from pipelines import checksum, size_of, tokens

from feedline.formats.kernels.python import draw
from feedline.iterators.plans.random_keys import derive_key

END = object()


class Place(NamedTuple):
    epoch: int = 0
    path: tuple = ()
    repeats: int = 0

    @property
    def lane_index(self):
        return next((step[1] for step in reversed(self.path) if step[0] == "lane"), 0)

    def below(self, *step):
        return self._replace(path=(*self.path, step))

    def key(self, seed, *parts, varies=True):
        return derive_key(seed, parts, self.epoch, self.path) if varies else derive_key(seed, parts)


def run(pipeline, place=Place()):  # noqa: B008
    name, source, *args = pipeline
    if source is None:
        return _source(name, place, *args)
    x = run(source, place)
    other = next((run(arg, place) for arg in args if isinstance(arg, tuple)), None)
    a, b, c, d = [*args, None, None, None, None][:4]
    operators = {
        "map": lambda: ((v * 3 + a) % 101 for v in x),
        "vectorized": lambda: ((v * 3 + a) % 101 for v in x),
        "vectorized_in_batches": lambda: ((v * 3 + a) % 101 for v in x),
        "random_map": lambda: _random_map(pipeline, x, place),
        "decode_images": lambda: _decode_images(pipeline, x, place),
        "ignore_errors": lambda: (v for v in x if v % a),
        "reuse": lambda: x,
        "filter": lambda: (v for v in x if v % a),
        "vectorized_filter": lambda: (v for v in x if v % a),
        "fill_missing": lambda: (v if v % a else b for v in x),
        "sliding_window": lambda: map(checksum, windows(list(x), a, b, 1, True)),
        "take": lambda: islice(x, a),
        "skip": lambda: islice(x, a, None),
        "take_while": lambda: takewhile(lambda v: v != a, x),
        "shard": lambda: (group[b % a] for group in groups(x, a, c) if b % a < len(group)),
        "shuffle": lambda: shuffle(x, a, place.key(b, "shuffle", _alike(pipeline, ["shuffle"], 3), varies=c)),
        "permute": lambda: iter(permuted(place.key(a, "permute", _alike(pipeline, ["permute"], 2)), list(x))),
        "repeat": lambda: _repeat(pipeline, place, range(a)),
        "forever": lambda: islice(_repeat(pipeline, place, count()), a),
        "prefetch": lambda: x,
        "cache": lambda: run(source, Place()),
        "unique": lambda: iter(dict.fromkeys(x)),
        "split": lambda: (v for i, v in enumerate(x) if _part(draw(_split_key(pipeline), i)) == b),
        "split_by_key": lambda: (v for v in x if _part(derive_key(_split_key(pipeline), str(v))) == b),
        "enumerate": lambda: (i * 7 + v for i, v in enumerate(x, a)),
        "scan": lambda: iter(list(accumulate(x, lambda total, v: (total + v) % 97, initial=a))[:-1]),
        "batch": lambda: map(checksum, groups(x, a, b)),
        "fused": lambda: map(checksum, groups((2 * v + 2 for v in x), a, b)),
        "unbatch": lambda: (v for group in groups(x, a, b) for v in group),
        "rebatch": lambda: map(checksum, _in_turn(x, b, c)),
        "pad_last_batch": lambda: (checksum(_padded([g, [1] * len(g), [0] * a], 0)[:2]) for g in groups(x, a)),
        "single": lambda: (checksum(range(v, v + a)) for v in x),
        "resample": lambda: _resample(pipeline, x, place, [1, 3, 0]),
        "assert_cardinality": lambda: islice(chain(x, range(a)), a),
        "padded_batch": lambda: (checksum(_padded(group, -1)) for group in groups(map(tokens, x), a)),
        "ragged_batch": lambda: (checksum(tokens(v)) for v in x),
        "pack": lambda: map(checksum, pack(map(tokens, x), a, b)),
        "pack_whole": lambda: (checksum(row) for part in groups(map(tokens, x), b) for row in pack_whole(part, a, c)),
        "batch_by_size": lambda: (
            checksum(rows) for part in groups(map(tokens, x), b) for rows in by_size(part, a, c, d)
        ),
        "window": lambda: map(checksum, windows(list(x), a, b, c, d)),
        "group": lambda: (v + key for key, group in by_key(x, lambda v: v % a, lambda _: b) for v in group),
        "bucket": lambda: _buckets(x, [a, b, 2], c),
        "flat_map": lambda: interleave(_children(pipeline, x, place), 1, 1),
        "interleave": lambda: interleave(_children(pipeline, x, place), b, c),
        "lanes": lambda: _lanes(source, place, *args),
        "concatenate": lambda: (v for part in (x, other) for v in part),
        "zip": lambda: (v * 5 + w for v, w in zip(x, other, strict=False)),
        "sample": lambda: _sample([x, other], [1, 2], place.key(b, "sample", _alike(pipeline, ["sample"], 3)), c),
        "mix": lambda: _mix([chain(x, [0]), chain(other, [0])], [b, 2], size_of if c else lambda _: 1, d, place),
        "choose": lambda: _choose([x, other], b, c),
    }
    return operators[name]()


def _source(name, place, length, *args):
    if name != "files":
        return iter(range(length))
    files, reads, shuffled = args
    order, key = range(files), place.key(7, "shuffle_files", 0)
    if shuffled:
        order = permuted(derive_key(key, 0), permuted(key, order))
    return interleave((iter(range(number, length, files)) for number in order), reads or 1, 1)


def groups(values, size, drop_remainder=False):
    while group := list(islice(values, size)):
        if len(group) == size or not drop_remainder:
            yield group


def permuted(key, values):
    values = list(values)
    for i in range(len(values) - 1, 0, -1):
        j = draw(key, i) % (i + 1)
        values[i], values[j] = values[j], values[i]
    return values


def shuffle(values, size, key):
    slots, sweep, hole = list(islice(values, size - 1)), permuted(derive_key(key, "sweep"), range(size)), size - 1
    slots.append(END)
    for step, value in enumerate(values):
        slots[hole] = value
        hole = sweep[step // 4 % size] if step % 4 == 3 else draw(key, step) % size
        yield slots[hole]
        slots[hole] = END
    yield from permuted(derive_key(key, "drain"), [value for value in slots if value is not END])


def interleave(children, cycle_length, block_length):
    slots, more = [None] * cycle_length, True
    while more or any(slot is not None for slot in slots):
        for number in range(cycle_length):
            if slots[number] is None:
                slots[number] = next(children, None)
                more = more and slots[number] is not None
            if slots[number] is not None:
                turn = list(islice(slots[number], block_length))
                yield from turn
                if len(turn) < block_length:
                    slots[number] = None


def windows(values, size, shift, stride, drop_remainder):
    cut = (values[start::stride][:size] for start in range(0, len(values), shift))
    return (window for window in cut if len(window) == size or not drop_remainder)


def by_key(values, key_of, size_of, max_wait=None):
    waiting, since = {}, {}
    for at, value in enumerate(values):
        key = key_of(value)
        if key not in waiting:
            waiting[key], since[key] = [], at
        waiting[key].append(value)
        if len(waiting[key]) == size_of(key):
            yield key, waiting.pop(key)
        for overdue in [key for key in waiting if at - since[key] == max_wait]:
            yield overdue, waiting.pop(overdue)
    yield from sorted(waiting.items())


def pack(sequences, length, drop_remainder):
    flagged = ((token, at == 0) for sequence in sequences for at, token in enumerate(sequence))
    for row in groups(flagged, length, drop_remainder):
        segments, positions = [], []
        for at, (_, starts) in enumerate(row):
            segments.append(1 if at == 0 else segments[-1] + starts)
            positions.append(0 if at == 0 or starts else positions[-1] + 1)
        yield [column + [0] * (length - len(row)) for column in ([token for token, _ in row], segments, positions)]


def pack_whole(sequences, length, too_long):
    pieces = []
    for sequence in sequences:
        cut = list(groups(iter(sequence), length))
        pieces += {"split": cut, "truncate": cut[:1], "drop": cut if len(cut) == 1 else []}[too_long]
    rows = []
    for number in sorted(range(len(pieces)), key=lambda number: -len(pieces[number])):
        used = [sum(len(pieces[other]) for other in row) for row in rows]
        if fitting := [at for at in range(len(rows)) if used[at] + len(pieces[number]) <= length]:
            rows[max(fitting, key=used.__getitem__)].append(number)
        else:
            rows.append([number])
    return [next(pack(row, length, False)) for row in _scattered(rows, pieces)]


def by_size(sequences, max_size, max_rows, multiple):
    sizes = [-(-len(sequence) // multiple) * multiple for sequence in sequences]
    waiting, batches = sorted(range(len(sizes)), key=sizes.__getitem__), []
    while waiting:
        rows = max(n for n, last in enumerate(waiting[:max_rows], 1) if n * sizes[last] <= max_size)
        batches, waiting = [*batches, waiting[:rows]], waiting[rows:]
    widths = (max(found) for found in _scattered(batches, sizes))
    pairs = zip(_scattered(batches, sequences), widths, strict=True)
    return [[row + [0] * (width - len(row)) for row in rows] for rows, width in pairs]


def _scattered(numbers, values):
    key = derive_key("scattered", *map(min, numbers))
    return [[values[number] for number in sorted(group)] for group in permuted(key, numbers)]


def _padded(rows, fill):
    return [row + [fill] * (max(map(len, rows)) - len(row)) for row in rows]


def _buckets(values, sizes, max_wait):
    found = by_key(map(tokens, values), lambda row: bisect_right([2, 4], len(row)), sizes.__getitem__, max_wait)
    return (checksum(_padded(rows, 0)) for _, rows in found)


def _in_turn(values, sizes, drop_remainder):
    for size in cycle(sizes):
        if (group := next(groups(values, size, drop_remainder), None)) is None:
            return
        yield group


def _resample(pipeline, values, place, target):
    seed, initial = pipeline[2:]
    key = place.key(seed, "rejection_resample", _alike(pipeline, ["resample"], 2), _shards(pipeline))
    counts = [10] * len(target)
    for position, value in enumerate(values):
        counts[value % 3] += 1
        wanted = [share / found for share, found in zip(target, initial or counts, strict=True)]
        if (draw(key, position) >> 11) * 2.0**-53 < wanted[value % 3] / max(wanted):
            yield value % 3 + value


def _repeat(pipeline, place, passes):
    inner = place._replace(repeats=place.repeats + 1)
    for number in passes:
        elements = list(run(pipeline[1], inner.below("repeat", place.repeats, number) if number else inner))
        if not elements and pipeline[0] == "forever":
            return
        yield from elements


def _lanes(source, place, count, buffer_size, skip, ranks, rank):
    alike = _alike(("shuffle", source, buffer_size, 9), ["shuffle"], 3)
    lanes = [
        list(shuffle(islice(run(source, place), lane, None, count), buffer_size, key))
        for lane in range(count)
        for key in [place.below("lane", lane).key(9, "shuffle", alike)]
    ]
    key = place.key(9, "random_map", 0, ())
    for turn in range(skip + rank % ranks, skip + 50, ranks):
        if turn // count < len(lanes[turn % count]):
            yield lanes[turn % count][turn // count] + _drawn(key, turn)


def _sample(members, weights, key, stop_on_empty):
    alive = list(range(len(members)))
    for step in count():
        edges = list(accumulate(weights[number] for number in alive))
        number = alive[bisect_right(edges[:-1], (draw(key, step) >> 11) * 2.0**-53 * edges[-1])]
        if (value := next(members[number], END)) is not END:
            yield value
            continue
        alive.remove(number)
        if stop_on_empty or not alive:
            return


def _mix(members, weights, size, stop_on_empty, place):
    """Of those that are not ahead, the member that would first fall a whole element behind."""
    alive, largest = list(range(len(members))), 0

    def turn(given, unit, behind):
        shares = {m: weights[m] / sum(weights[n] for n in alive) for m in alive}
        had = {m: given[m] - behind[m] * unit for m in alive}
        due = [m for m in alive if had[m] / shares[m] - unit < sum(given.values())]
        return min(due, key=lambda m: (had[m] + unit) / shares[m])

    while alive:
        given, earlier, phase = dict.fromkeys(alive, 0), dict.fromkeys(alive, 0), place.lane_index
        for _ in range(phase):
            earlier[turn(earlier, 1, given)] += 1
        behind = {m: weights[m] / sum(weights[n] for n in alive) * phase - earlier[m] for m in alive}
        while (value := next(members[member := turn(given, largest or 1, behind)], END)) is not END:
            given[member] += size(value)
            largest = max(largest, size(value))
            yield value
        alive = [] if stop_on_empty else [m for m in alive if m != member]


def _choose(members, choices, stop_on_empty):
    for choice in choices:
        if (value := next(members[choice], END)) is not END:
            yield value
        elif stop_on_empty:
            return


def _children(pipeline, values, place):
    label, hidden = _labels(pipeline[1])
    identity = (_alike(pipeline, ["flat_map", "interleave", "group"]), hidden)
    for position, value in enumerate(values):
        numbers = iter(range(10 * value, 10 * value + value % 7))
        key = place.below("child", identity, label(position)).key(1, "shuffle", 0)
        yield shuffle(numbers, 3, key) if pipeline[2] == "shuffled" else numbers


class _Words(np.random.bit_generator.ISeedSequence):
    def __init__(self, words):
        self.words = np.array(words, np.uint64)

    def generate_state(self, n_words, dtype=np.uint32):
        return self.words


def _random_map(pipeline, values, place):
    label, hidden = _labels(pipeline[1])
    key = place.key(pipeline[2], "random_map", _alike(pipeline, ["random_map"], 2), hidden)
    for position, value in enumerate(values):
        yield value + _drawn(key, label(position))


def _decode_images(pipeline, values, place):
    label, hidden = _labels(pipeline[1])
    key = place.key(pipeline[2], "decode_images", _alike(pipeline, ["decode_images"], 2), hidden)
    for position, value in enumerate(values):
        # The second of two draws picks one of eight columns.
        yield value % 200 + (draw(key, 2 * label(position) + 1) >> 61)


def _drawn(key, label):
    words = _Words([draw(key, 4 * label + word) for word in range(4)])
    return int(np.random.Generator(np.random.PCG64(words)).integers(50))


def _labels(pipeline):
    """Each position's place before the selections just upstream, and the shards further up."""
    name, source, *args = pipeline
    keeping = (
        "map",
        "vectorized",
        "vectorized_in_batches",
        "random_map",
        "decode_images",
        "ignore_errors",
        "prefetch",
        "take",
        "take_while",
        "enumerate",
        "single",
        "scan",
    )
    if source is None or name not in (*keeping, "skip", "shard"):
        return (lambda position: position), _shards(pipeline)
    label, hidden = _labels(source)
    offset, stride = (args[0], 1) if name == "skip" else (args[1] % args[0], args[0]) if name == "shard" else (0, 1)
    return (lambda position: label(offset + position * stride)), hidden


def _shards(pipeline):
    found = [p[2:4] if p[0] == "shard" else p[5:7] for p in _upstream(pipeline) if p[0] in ("shard", "lanes")]
    return tuple((ranks, rank % ranks) for ranks, rank in found)


def _upstream(pipeline, not_into=("lanes",)):
    stack = deque([pipeline])
    while stack:
        current = stack.pop()
        yield current
        stack.extend(part for part in current[1:] if isinstance(part, tuple) and current[0] not in not_into)


def _alike(pipeline, names, seed_at=None):
    """What lies inside a mix is not counted, since members may join it. The mix counts as a great many."""
    region = list(_upstream(pipeline, not_into=("lanes", "mix")))
    alike = sum(p[0] in names and (not seed_at or p[seed_at] == pipeline[seed_at]) for p in region) - 1
    return alike + (sum(p[0] == "mix" for p in region) << 20)


def _split_key(pipeline):
    return derive_key(pipeline[2], "split", _alike(pipeline, ["split", "split_by_key"]))


def _part(hashed):
    return int((hashed >> 11) * 2.0**-53 >= 0.3)
