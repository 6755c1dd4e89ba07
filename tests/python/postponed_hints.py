"""Tools whose hints name what only a type checker imports."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import datetime as dt
    from collections.abc import Sequence
    from decimal import Decimal

    from agentgpu.tools import Context
    from not_installed import Connection, Customer, Key, Rows


def hidden(db: Connection, city: str, customer: Context[Customer], idempotency_key: Key) -> Rows:
    return [db, customer, city]


def visible(days: Sequence[dt.date], price: Decimal | None):
    return days[0].year, str(price)


def impossible(customer: Customer): ...


class Almanac:
    def __call__(self, day: dt.date) -> Rows:
        return day.year
