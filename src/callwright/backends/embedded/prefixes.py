"""Prefix comparison for token lists and byte strings."""

from collections.abc import Sequence


def get_common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    # A binary search over slices is far faster than a Python loop over elements.
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
