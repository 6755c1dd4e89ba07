"""From the seconds and money that users give to the integers that the daemon counts in."""

import math
import time

from agentgpu.errors import InvalidError

NO_LIMIT = 2**63 - 1
_COST_UNITS = 10**9  # One token can cost less than a millionth.


def count(name: str, value: int | None, least: int = 0, most: int = NO_LIMIT) -> int:
    if value is None:
        return most
    if not isinstance(value, int) or not least <= value <= most:
        bounds = f"from {least} to {most}" if most < NO_LIMIT else f"of at least {least}, below 2**63"
        raise InvalidError(f"{name} must be a whole number {bounds}, not {value!r}")
    return value


def milliseconds(name: str, seconds: float | None) -> int:
    return math.ceil(_scaled(name, seconds, 1000))


def date_ms() -> int:
    """This machine's. What a daemon stores goes by the runtime's `Clock`."""
    return time.time_ns() // 1_000_000


def cost_units(name: str, cost: float | None) -> int:
    return round(_scaled(name, cost, _COST_UNITS))


def cost_of(units: int) -> float:
    return units / _COST_UNITS


def _scaled(name: str, value: float | None, scale: int) -> float:
    if value is None:
        return NO_LIMIT
    if not isinstance(value, int | float) or not value >= 0:
        raise InvalidError(f"{name} must be a number of at least 0, not {value!r}")
    return min(value * scale, NO_LIMIT)
