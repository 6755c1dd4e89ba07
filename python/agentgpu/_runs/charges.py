"""The store requests that charge spend to a shared budget. A receipt makes each count once."""

from collections.abc import Iterator, Mapping

from agentgpu import _keys
from agentgpu._spend import Spend
from agentgpu._storage import records, requests
from agentgpu._storage.records import Record
from agentgpu._storage.requests import Request
from agentgpu._units import NO_LIMIT, cost_units


def of_spend(key: str, entry: str, budget_key: str, spend: Spend) -> Request:
    """The receipt is stored under `key`, and goes when that is forgotten."""
    is_of_tokens = _keys.budget_unit(budget_key) == "tokens"
    used = spend.input_tokens + spend.output_tokens if is_of_tokens else cost_units("cost", spend.cost)
    return requests.charge(key, records.receipt_name(entry), budget_key, min(used, NO_LIMIT))


def of_entries(key: str, entries: Mapping[str, Record]) -> Iterator[tuple[str, Request]]:
    """For the stored entries of a run whose process has gone: each charge, with its budget's key."""
    for entry, record in entries.items():
        if (budget_key := record.get("budget")) is not None:
            yield budget_key, of_spend(key, entry, budget_key, Spend(*record["use"]))
