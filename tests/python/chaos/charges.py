"""Tells from a budget's or a rate's sum which replies were charged.

A reply that anybody saw in a conversation was stored. Of a few others that can't be known from outside: a
cancel may have overtaken them, or their process died. Tokens are large random numbers, so at most one choice
among those gives the sum, and no sum with a missing, double or foreign charge has one.
"""

import math
from collections.abc import Sequence

from tenants import TOKEN_BITS

_CHOICES_MAX = 2 ** (TOKEN_BITS - 8)


def is_explained(amount: int, doubts: Sequence[Sequence[int]], slack: int = 0) -> bool:
    """Whether one number from each of `doubts`, and one from 0 to `slack`, add up to `amount`."""
    choices = [*doubts, range(slack + 1)]
    assert math.prod(map(len, choices)) <= _CHOICES_MAX, "so much is in doubt that any sum might fit"
    rest = _sums(choices[1::2])
    return any(amount - part in rest for part in _sums(choices[::2]))


def _sums(doubts: Sequence[Sequence[int]]) -> set[int]:
    sums = {0}
    for choices in doubts:
        sums = {total + choice for total in sums for choice in choices}
    return sums
