"""Finds the agents that one can reach, and refuses what can't be made durable before any run starts."""

from collections.abc import Mapping
from typing import Any

from agents import Agent, Handoff, HostedMCPTool, RunConfig, handoff
from agents.sandbox import SandboxAgent

from agentgpu.errors import InvalidError
from agentgpu.integrations.openai_agents._function_tools import is_agent_tool
from agentgpu.integrations.openai_agents._models import CONVERSATION
from agentgpu.integrations.openai_agents._tools import check_tool, is_hosted
from agentgpu.tools import ToolOptions

_NO_SANDBOX = "its sandbox is opened and changed outside any step, so a replay would not find it as it was"


def target_of(given: Any) -> Agent[Any] | None:
    """Of a handoff or an agent tool. The SDK keeps it for itself, so the adapter must do with None too."""
    if isinstance(given, Agent):
        return given
    reference = getattr(given, "_agent_ref", None)
    target = reference() if reference is not None else getattr(given, "_agent_instance", None)
    return target if isinstance(target, Agent) else None


def reachable(first: Agent[Any], through_tools: bool = True) -> list[Agent[Any]]:
    found, seen = [first], {id(first)}
    for agent in found:
        for one in *agent.handoffs, *(agent.tools if through_tools else ()):
            if (target := target_of(one)) is not None and id(target) not in seen:
                seen.add(id(target))
                found.append(target)
    return found


def check_agent(agent: Agent[Any]) -> None:
    if isinstance(agent, SandboxAgent):
        raise InvalidError(f"the agent {agent.name!r} can't be durable: {_NO_SANDBOX}")
    for tool in agent.tools:
        check_tool(tool)
    if not all(map(target_of, agent.handoffs)) and target_of(handoff(agent)) is None:
        raise InvalidError(
            f"the handoffs of {agent.name!r} can't be durable with this version of the OpenAI Agents SDK: a "
            "replay would call `on_handoff` again. List the agents themselves, or update agentgpu"
        )


def check_config(config: RunConfig) -> None:
    if config.sandbox is not None:
        raise InvalidError(f"a run with RunConfig.sandbox can't be durable: {_NO_SANDBOX}")
    if getattr(config, "input_queue", None) is not None:
        raise InvalidError(
            "a run with RunConfig.input_queue can't be durable: a replay would not get the queue's messages"
        )


def check_options(agents: list[Agent[Any]], options: Mapping[str, ToolOptions]) -> None:
    """An option that had no effect would leave a tool without its approval or its timeout."""
    names: set[str] = set()
    is_complete = True
    for agent in agents:
        is_complete &= not agent.mcp_servers and type(agent).get_all_tools is Agent.get_all_tools
        is_complete &= all(map(target_of, (*agent.handoffs, *filter(is_agent_tool, agent.tools))))
        for one in agent.handoffs:
            names.add(name := one.tool_name if isinstance(one, Handoff) else Handoff.default_tool_name(one))
            allowed = ("safe_to_repeat", "timeout") if target_of(one) else ()
            _check_only("a handoff", name, options, allowed)
        for tool in agent.tools:
            for name in {tool.name, getattr(tool, "qualified_name", tool.name)}:
                names.add(name)
                if is_agent_tool(tool):
                    _check_only("an agent", name, options, ("needs_approval", "approval_timeout", "polling"))
                elif isinstance(tool, HostedMCPTool):
                    _check_only("run by the provider", name, options, ("safe_to_repeat", "approval_timeout"))
                elif is_hosted(tool):
                    _check_only("run by the provider", name, options, ())
    _check_only("the provider's conversation", CONVERSATION, options, ("safe_to_repeat",))
    if is_complete and (unknown := options.keys() - names - {CONVERSATION}):
        known = ", ".join(sorted(names)) or "none"
        raise InvalidError(f"`tools` names {min(unknown)!r}, which no agent has; they have {known}")


def _check_only(what: str, name: str, options: Mapping[str, ToolOptions], allowed: tuple[str, ...]) -> None:
    if others := options.get(name, {}).keys() - set(allowed):
        raise InvalidError(f"the tool {name!r} is {what}, so it can't have the option {min(others)!r}")
