"""What an agent's own capabilities mean for its steps."""

from collections.abc import Iterable
from typing import Any

from pydantic_ai.capabilities import (
    AbstractCapability,
    BatchModelRequests,
    DynamicCapability,
    RetryOnModelErrors,
    WrapperCapability,
)
from pydantic_ai.durable_exec import BaseDurabilityCapability, DurabilityEngineSpec

from agentgpu.errors import InvalidError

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


def retry_models(capabilities: Iterable[AbstractCapability[Any]]) -> bool:
    return any(isinstance(one, RetryOnModelErrors) for one in capabilities)


def may_add_tools(capabilities: Iterable[AbstractCapability[Any]]) -> bool:
    """By a wrapper around the agent's toolset. The framework's own wrappers add none with side effects."""
    return any(
        isinstance(one, DynamicCapability)
        or not one.get_wrapper_toolset.__module__.startswith("pydantic_ai.")
        for one in capabilities
    )


def _why_refused(capability: AbstractCapability[Any]) -> str | None:
    if isinstance(capability, BaseDurabilityCapability):
        return "two engines would each replay and retry the same calls"
    if isinstance(capability, BatchModelRequests):
        return "its requests would be no steps, so they would be neither stored nor limited"
    return capability.durable_unsupported_reason(_ENGINE)
