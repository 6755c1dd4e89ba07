"""Drops the checkpoints of a thread that its next run will not need.

A store deletes only whole keys. So a dropped payload is emptied, and nothing that stays is ever moved.
"""

import json
from collections.abc import Collection, Iterable, Mapping

from agentgpu._storage.records import Record
from agentgpu.integrations.langgraph._thread import END, TOOL, Thread

_Address = tuple[str, str]
"""A namespace, and the id of a checkpoint in it."""


def keep_latest(thread: Thread, stored: Mapping[str, bytes], tokens: Collection[str]) -> None:
    """`tokens` are those of the runs that can still be asked for their result."""
    records = {(one["namespace"], one["checkpoint"]["id"]): one for one in thread.records(stored)}
    kept = _needed(thread, stored, records)
    dropped = records.keys() - kept
    ends = {name: json.loads(data) for name, data in stored.items() if data and name.startswith(END)}
    stale_ends = {name for name in ends if name.removeprefix(END) not in tokens}
    in_use = _values_of(
        [*map(records.__getitem__, kept), *(ends[one] for one in ends.keys() - stale_ends)], stored
    )
    # Not simply all others: a graph may be about to write the checkpoint that a value is for.
    unused = (
        _values_of([*map(records.__getitem__, dropped), *map(ends.__getitem__, stale_ends)], stored) - in_use
    )
    dropped_ids = {checkpoint_id for _, checkpoint_id in dropped}
    tools = [
        name
        for name, data in stored.items()
        if data and name.startswith(TOOL) and json.loads(data)["checkpoint"] in dropped_ids
    ]
    heads = map(thread.head_name, {one for one, _ in dropped} - {one for one, _ in kept})
    # Values come last, so that a crash leaves no checkpoint without them.
    names = [*heads, *(thread.checkpoint_name(*one) for one in dropped), *stale_ends, *tools, *unused]
    thread.drop(names, writes_of=dropped)


def _needed(thread: Thread, stored: Mapping[str, bytes], records: Mapping[_Address, Record]) -> set[_Address]:
    kept: set[_Address] = set()
    for namespace in sorted({one for one, _ in records}, key=lambda one: one.count("|") + bool(one)):
        if not (head := stored.get(thread.head_name(namespace))):  # Its first checkpoint is being written.
            kept |= {one for one in records if one[0] == namespace}
            continue
        if (record := records.get((namespace, json.loads(head)))) is None:
            continue
        metadata = thread.metadata(record)
        if (caller := _caller_of(namespace, metadata)) is not None and caller not in kept:
            continue
        # A `DeltaChannel` is rebuilt from all writes since the last checkpoint that has its value.
        missing = set(metadata.get("counters_since_delta_snapshot") or ())
        while record is not None:
            kept.add((namespace, record["checkpoint"]["id"]))
            missing -= record["values"].keys()
            record = records.get((namespace, record["parent"])) if missing else None
    return kept


def _caller_of(namespace: str, metadata: Record) -> _Address | None:
    """The checkpoint whose task has called a subgraph. None if that keeps its state between calls."""
    if ":" not in namespace:  # It has no task's id.
        return None
    parents = (metadata.get("parents") or {}).items()
    return max((one for one in parents if one[0] != namespace and namespace.startswith(one[0])), default=None)


def _values_of(records: Iterable[Record], stored: Mapping[str, bytes]) -> set[str]:
    names: set[str] = set()
    for entry in (entry for one in records for entry in one.get("values", {}).values()):
        name = entry.get("in")
        while name is not None and name not in names and stored.get(name):
            names.add(name)
            name = json.loads(stored[name]).get("after")
    return names
