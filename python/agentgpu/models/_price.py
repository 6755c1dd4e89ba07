"""What a reply costs: by the user's `Price`, or by the list that the genai-prices package carries."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, TypeAlias

from agentgpu.errors import InvalidError

# Of the price of input, at both Anthropic and OpenAI. Only Anthropic has a cache that lasts an hour.
_WRITE_FACTOR = 1.25
_WRITE_1H_FACTOR = 2


class Tokens(NamedTuple):
    input: int = 0
    """With `cache_read` and `cache_write`."""
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    """With `cache_write_1h`."""
    cache_write_1h: int = 0
    web_searches: int = 0
    file_searches: int = 0
    service_tier: str = ""
    speed: str = ""


Tariff: TypeAlias = Callable[[Tokens], float]


@dataclass(frozen=True)
class Price:
    """What a model charges. Use the same currency as in your limits and budgets."""

    input: float
    """The price of a million input tokens."""
    output: float
    """The price of a million output tokens."""
    cache_read: float | None = None
    """The price of a million tokens that are read from the cache. The default is `input`."""
    cache_write: float | None = None
    """The price of a million tokens that are written to the cache. The default is 1.25 times `input`."""
    _: KW_ONLY
    cache_write_1h: float | None = None
    """The same for a cache that lasts an hour. The default is twice `input`, or `cache_write` if higher."""
    web_search: float = 10.0
    """The price of a thousand web searches that the provider runs."""
    file_search: float = 2.5
    """The price of a thousand file searches that the provider runs."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None and name.startswith("cache_"):
                continue
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise InvalidError(f"a price's {name} must be a number of 0 or more, not {value!r}")

    def of(self, tokens: Tokens) -> float:
        """Returns the cost of one call that used these tokens and searches."""
        read = self.input if self.cache_read is None else self.cache_read
        write = _WRITE_FACTOR * self.input if self.cache_write is None else self.cache_write
        write_1h = (
            max(write, _WRITE_1H_FACTOR * self.input) if self.cache_write_1h is None else self.cache_write_1h
        )
        return (
            max(0, tokens.input - tokens.cache_read - tokens.cache_write) * self.input
            + tokens.output * self.output
            + tokens.cache_read * read
            + (tokens.cache_write - tokens.cache_write_1h) * write
            + tokens.cache_write_1h * write_1h
            + 1000 * (tokens.web_searches * self.web_search + tokens.file_searches * self.file_search)
        ) / 1e6


def listed(model: str, url: str) -> Tariff | None:
    """The model's prices at the service behind `url`. The first call is slow: it loads the list."""
    try:
        import genai_prices
    except ModuleNotFoundError:
        return None

    def cost(tokens: Tokens) -> float:
        usage = genai_prices.Usage(
            input_tokens=max(tokens.input, tokens.cache_read + tokens.cache_write),
            output_tokens=tokens.output,
            cache_read_tokens=tokens.cache_read,
            cache_write_tokens=tokens.cache_write,
            cache_write_1h_tokens=tokens.cache_write_1h,
            web_searches=tokens.web_searches,
            storage_searches=tokens.file_searches,
        )
        context = {"service_tier": tokens.service_tier, "speed": tokens.speed}
        return float(
            genai_prices.calc_price(usage, model, provider_api_url=url, price_context=context).total_price
        )

    try:
        cost(Tokens())
    except LookupError:
        return None
    return cost
