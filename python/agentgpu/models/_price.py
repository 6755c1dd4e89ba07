"""What a reply costs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from agentgpu.errors import InvalidError


class Tokens(NamedTuple):
    input: int = 0
    """With `cache_read` and `cache_write`."""
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0


@dataclass(frozen=True)
class Price:
    """For a million tokens, in any currency. Cached tokens cost `input` unless they have a price."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None and name.startswith("cache_"):
                continue
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise InvalidError(f"a price's {name} must be a number of 0 or more, not {value!r}")

    def of(self, tokens: Tokens) -> float:
        uncached = max(0, tokens.input - tokens.cache_read - tokens.cache_write)
        return (
            uncached * self.input
            + tokens.output * self.output
            + tokens.cache_read * (self.input if self.cache_read is None else self.cache_read)
            + tokens.cache_write * (self.input if self.cache_write is None else self.cache_write)
        ) / 1e6
