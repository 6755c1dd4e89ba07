"""What an agent's own capabilities, tools and output types mean for its steps."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from pydantic_ai import DeferredToolRequests, FunctionToolset
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    BatchModelRequests,
    DynamicCapability,
    Hooks,
    ProcessEventStream,
    RetryOnModelErrors,
    WrapperCapability,
)
from pydantic_ai.durable_exec import BaseDurabilityCapability, DurabilityEngineSpec

from agentgpu.errors import InvalidError

_TOOL_HOOKS = (
    "before_tool_execute", "wrap_tool_execute", "after_tool_execute", "on_tool_execute_error",
    "before_output_process", "wrap_output_process", "after_output_process", "on_output_process_error",
)  # fmt: skip
_ENGINE = DurabilityEngineSpec(engine_name="agentgpu", durable_unit_noun="step", durable_container_noun="run")


def leaves(root: AbstractCapability[Any] | None) -> list[AbstractCapability[Any]]:
    found: list[AbstractCapability[Any]] = []
    if root is not None:
        root.apply(found.append)
    wrapped = (leaves(one.wrapped) for one in found if isinstance(one, WrapperCapability))
    return found + [leaf for inner in wrapped for leaf in inner]


def check(capabilities: Iterable[AbstractCapability[Any]]) -> None:
    for one in capabilities:
        if reason := _why_refused(one):
            raise InvalidError(f"a Durable agent can't have {type(one).__name__}: {reason}")


def check_tool_names(agent: AbstractAgent[Any, Any], names: Collection[str]) -> None:
    """A misspelt name would leave a tool without its approval. Some agents' tools are known only in a run."""
    toolsets = [one for one in agent.toolsets if isinstance(one, FunctionToolset)]
    has_no_functions = all(isinstance(one, type) for one in _output_types(agent.output_type))
    if (
        len(toolsets) == len(agent.toolsets)
        and has_no_functions
        and not may_add_tools(leaves(agent.root_capability))
    ):
        known = {name for one in toolsets for name in one.tools}
        if unknown := set(names) - known:
            raise InvalidError(
                f"the agent has no tool {min(unknown)!r}; it has {', '.join(sorted(known)) or 'none'}"
            )


def returns_requests(output_type: Any) -> bool:
    return any(one is DeferredToolRequests for one in _output_types(output_type))


def retry_models(capabilities: Iterable[AbstractCapability[Any]]) -> bool:
    return any(isinstance(one, RetryOnModelErrors) for one in capabilities)


def may_add_tools(capabilities: Iterable[AbstractCapability[Any]]) -> bool:
    """By a wrapper around the agent's toolset. The framework's own wrappers add none with side effects."""
    return any(
        isinstance(one, DynamicCapability)
        or not one.get_wrapper_toolset.__module__.startswith("pydantic_ai.")
        for one in capabilities
    )


def may_have_tool_hooks(capabilities: Iterable[AbstractCapability[Any]]) -> bool:
    """That run the user's code around a call."""
    return any(_has_tool_hooks(one.__class__) for one in capabilities)


def have_handlers(capabilities: Iterable[AbstractCapability[Any]]) -> bool:
    return any(one.has_on_event or one.has_wrap_run_event_stream for one in capabilities)


def have_detached_handlers(capabilities: Iterable[AbstractCapability[Any]]) -> bool:
    """That may read events in a task of their own."""
    return any(isinstance(one, ProcessEventStream) for one in capabilities)


@lru_cache(256)
def _has_tool_hooks(kind: type) -> bool:
    modules = (getattr(kind, name).__module__ for name in _TOOL_HOOKS)
    return issubclass(kind, Hooks) or not all(one.startswith("pydantic_ai.") for one in modules)


def _output_types(spec: Any) -> list[Any]:
    parts = spec if isinstance(spec, list | tuple) else getattr(spec, "__args__", None)
    return [spec] if parts is None else [one for part in parts for one in _output_types(part)]


def _why_refused(capability: AbstractCapability[Any]) -> str | None:
    if isinstance(capability, BaseDurabilityCapability):
        return "two engines would each replay and retry the same calls"
    if isinstance(capability, BatchModelRequests):
        return "its requests would be no steps, so they would be neither stored nor limited"
    return capability.durable_unsupported_reason(_ENGINE)
