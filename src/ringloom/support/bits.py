"""Exact logarithms and other facts about the binary digits of an integer."""


def is_power_of_two(n: int) -> bool:
    return n > 0 and n.bit_count() == 1


def floor_log2(n: int) -> int:
    return n.bit_length() - 1


def ceil_log2(n: int) -> int:
    """The bits that number n things, for n ≥ 1."""
    return (n - 1).bit_length()


def lowest_bit(n: int) -> int:
    """The greatest power of two that divides n, and 0 for 0."""
    return n & -n
