"""Splits input at random indexes, for the tests of incremental decoders."""

import itertools


def split_randomly(text, generator):
    """Return the non-empty chunks of `text`, which is a str or bytes."""
    boundary_count = generator.randrange(len(text) + 1)
    boundaries = sorted(generator.choices(range(len(text) + 1), k=boundary_count))
    ranges = itertools.pairwise([0, *boundaries, len(text)])
    return [text[start:end] for start, end in ranges if start < end]
