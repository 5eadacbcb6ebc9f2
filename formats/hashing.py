"""The hash behind every seeded order, for one integer. `shuffle.c` and `permutation.py` do many at once.

It is ours, so that no NumPy version can change an order.
"""

MASK = (1 << 64) - 1


def mix(z: int) -> int:
    """SplitMix64's finalizer: a bijection of 64-bit integers in which each input bit reaches every output bit."""
    z &= MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


def draw(key: int, t: int) -> int:
    """The 64-bit number at step `t` of the stream that `key` names."""
    return mix(key + (t + 1) * 0x9E3779B97F4A7C15)
