"""Makes steps of guardrails: a replay must not run a call that was refused, or show what was held back."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import agents
from agents import GuardrailFunctionOutput, InputGuardrail, OutputGuardrail, ToolGuardrailFunctionOutput
from agents.tool_context import ToolContext

from agentgpu.integrations.openai_agents._callbacks import once

_MARK = "_agentgpu_is_durable"


def durable_guardrails(guardrails: Sequence[Any] | None) -> Any:
    return guardrails and [one if hasattr(one, _MARK) else _durable(one) for one in guardrails]


async def refusal_of(guardrails: Sequence[Any] | None, context: ToolContext[Any]) -> str | None:
    """Judges a call once more, as the SDK did before an approver changed its arguments."""
    for guardrail in guardrails or ():
        assert context.agent is not None
        agent: Any = context.agent
        output = await guardrail.run(agents.ToolInputGuardrailData(context, agent))
        if output.behavior["type"] == "raise_exception":
            raise agents.ToolInputGuardrailTripwireTriggered(guardrail, output)
        if output.behavior["type"] == "reject_content":
            message: str = output.behavior["message"]
            return message
    return None


def _durable(guardrail: Any) -> Any:
    outer = copy.copy(guardrail)
    setattr(outer, _MARK, True)
    if isinstance(guardrail, InputGuardrail):
        outer.run = partial(_judge_input, guardrail)
    else:
        outer.run = partial(
            _judge_output if isinstance(guardrail, OutputGuardrail) else _judge_call, guardrail
        )
    return outer


async def _judge_input(guardrail: InputGuardrail[Any], agent: Any, input: Any, context: Any) -> Any:
    result = partial(agents.InputGuardrailResult, guardrail)
    return await _judge(guardrail, "input", partial(guardrail.run, agent, input, context), result)


async def _judge_output(guardrail: OutputGuardrail[Any], context: Any, agent: Any, agent_output: Any) -> Any:
    result = partial(agents.OutputGuardrailResult, guardrail, agent_output, agent)
    return await _judge(guardrail, "output", partial(guardrail.run, context, agent, agent_output), result)


async def _judge(guardrail: Any, about: str, call: Any, result: Any) -> Any:
    return await once(
        guardrail.get_name(),
        about,
        call,
        lambda done: (done.output.output_info, bool(done.output.tripwire_triggered)),
        lambda *parts: result(GuardrailFunctionOutput(*parts)),
    )


async def _judge_call(guardrail: Any, data: Any) -> Any:
    side = "input" if isinstance(guardrail, agents.ToolInputGuardrail) else "output"
    return await once(
        guardrail.get_name(),
        f"{side} {data.context.tool_name} {data.context.tool_call_id}",
        partial(guardrail.run, data),
        lambda output: (output.output_info, dict(output.behavior)),
        ToolGuardrailFunctionOutput,
    )
