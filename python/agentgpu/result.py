"""How a run ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from agentgpu._units import cost_of
from agentgpu.messages import Message


class Ending(StrEnum):
    """The final state of the run's `tool_loop` session."""

    DONE = "done"
    CANCELLED = "cancelled"
    FAILED = "failed"
    REFUSED = "refused"
    CUT_OFF = "cut_off"
    LOOPING = "looping"
    TOO_MANY_TOOLS = "too_many_tools"
    OUT_OF_STEPS = "out_of_steps"
    OUT_OF_TOOL_CALLS = "out_of_tool_calls"
    OUT_OF_TOKENS = "out_of_tokens"
    OUT_OF_COST = "out_of_cost"
    OUT_OF_TIME = "out_of_time"
    OUT_OF_BUDGET = "out_of_budget"


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens and cost include every attempt, sub-agent, hook and tool. Steps and tool calls don't."""

    steps: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    estimated: bool = False
    """For some call the provider's report is missing, so its part of the tokens and cost is a guess."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True, slots=True)
class Result:
    ending: Ending
    text: str
    """Of the model's last reply."""
    reason: str
    """The ending in words, or "" if it is DONE."""
    usage: Usage
    key: str
    messages: Sequence[Message] = field(repr=False)
    """The whole conversation, with a result for every tool call. It can be another run's `history`."""
    error: BaseException | None = field(default=None, repr=False)
    """What the model last raised, if the run FAILED in this process."""
    output: Any = None
    """The answer as the agent's `output` type, if it has one and the model gave one."""
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def ok(self) -> bool:
        return self.ending is Ending.DONE


_REASONS = {
    Ending.DONE: "",
    Ending.CANCELLED: "the run was cancelled",
    Ending.FAILED: "the model failed on attempt {attempts}: {failure}",
    Ending.REFUSED: "the model refused to answer",
    Ending.CUT_OFF: "the model's reply was cut off",
    Ending.LOOPING: "the model is in a loop: its calls and results repeat more than Limits.repeats allows",
    Ending.TOO_MANY_TOOLS: "one reply asked for {asked} tool calls, more than Limits.parallel allows",
    Ending.OUT_OF_STEPS: "the budget of steps, Limits.steps, is spent",
    Ending.OUT_OF_TOOL_CALLS: (
        "the budget of tool calls, Limits.tool_calls, has no room for {asked} more after {tool_calls}"
    ),
    Ending.OUT_OF_TOKENS: "the budget of tokens, Limits.tokens, is spent: {tokens} were used",
    Ending.OUT_OF_COST: "the budget of cost, Limits.cost, is spent: the run cost {money:g}",
    Ending.OUT_OF_TIME: "the budget of time, Limits.time, is spent",
    Ending.OUT_OF_BUDGET: "the shared budget has too little left for another model call",
}


def reason_for(ending: Ending, values: Mapping[str, int], failure: str = "") -> str:
    return _REASONS[ending].format(**values, money=cost_of(values["cost"]), failure=failure)
