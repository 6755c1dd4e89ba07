"""The store requests that charge spend to shared budgets. A receipt makes each count once."""

from collections.abc import Iterator, Mapping, Sequence

from agentgpu import _keys
from agentgpu._spend import Spend
from agentgpu._storage import records, requests
from agentgpu._storage.records import Record
from agentgpu._storage.requests import Request
from agentgpu._units import NO_LIMIT, cost_units


def of_spend(key: str, entry: str, accounts: Sequence[str], spend: Spend) -> Iterator[tuple[str, Request]]:
    """Each charge, with its budget's account. The receipts are stored under `key`, and go with it."""
    for place, account in enumerate(accounts):
        is_of_tokens = _keys.budget_unit(account) == "tokens"
        used = spend.input_tokens + spend.output_tokens if is_of_tokens else cost_units("cost", spend.cost)
        yield account, requests.charge(key, records.receipt_name(entry, place), account, min(used, NO_LIMIT))


def of_entries(key: str, entries: Mapping[str, Record]) -> Iterator[tuple[str, Request]]:
    """For the stored entries of a run whose process has gone."""
    for entry, record in entries.items():
        yield from of_spend(key, entry, _keys.accounts_in(record.get("budget")), Spend(*record["use"]))
