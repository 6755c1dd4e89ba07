"""How a run ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from agentgpu._units import cost_of
from agentgpu.messages import Message


class Ending(StrEnum):
    """How a run ended. Each value is a final state of the `tool_loop` preset."""

    DONE = "done"
    """The model answered without asking for a tool."""
    CANCELLED = "cancelled"
    """The run was cancelled, or an operator closed its session."""
    FAILED = "failed"
    """The run could not go on, usually because a model call failed for good. `Result.reason` says why."""
    REFUSED = "refused"
    """The model refused to answer."""
    CUT_OFF = "cut_off"
    """The model's reply was cut off."""
    LOOPING = "looping"
    """The model repeated its tool calls more often than `Limits.repeats` allows."""
    TOO_MANY_TOOLS = "too_many_tools"
    """One reply had more tool calls than `Limits.parallel` allows."""
    OUT_OF_STEPS = "out_of_steps"
    """The run reached `Limits.steps`."""
    OUT_OF_TOOL_CALLS = "out_of_tool_calls"
    """The run reached `Limits.tool_calls`."""
    OUT_OF_TOKENS = "out_of_tokens"
    """The run reached `Limits.tokens`."""
    OUT_OF_COST = "out_of_cost"
    """The run reached `Limits.cost`."""
    OUT_OF_TIME = "out_of_time"
    """The run reached `Limits.time`."""
    OUT_OF_BUDGET = "out_of_budget"
    """The shared budget has too little left for another model call."""


@dataclass(frozen=True, slots=True)
class Usage:
    """What a run used.

    The tokens and the cost include every attempt, and the model calls of sub-agents, hooks and tools. `steps`
    and `tool_calls` count only the run's own.
    """

    steps: int = 0
    """The number of model replies."""
    tool_calls: int = 0
    """The number of tool calls."""
    input_tokens: int = 0
    """The tokens that were sent to models."""
    output_tokens: int = 0
    """The tokens that models produced."""
    cost: float = 0.0
    """What the model calls cost."""
    estimated: bool = False
    """True if a provider did not report the usage of some call, so that the totals include an estimate."""

    @property
    def tokens(self) -> int:
        """The sum of the input and output tokens."""
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True, slots=True)
class Result:
    """The outcome of a run, or of one turn of a chat."""

    ending: Ending
    """How the run ended."""
    text: str
    """The text of the model's last reply."""
    reason: str
    """A sentence that explains the ending. It is empty if the ending is `DONE`."""
    usage: Usage
    """What the run used."""
    key: str
    """The key that was given to the run, or else a generated one."""
    messages: Sequence[Message] = field(repr=False)
    """The whole conversation, with a result for every tool call. It can be another run's `history`."""
    error: BaseException | None = field(default=None, repr=False)
    """The exception that the model last raised, if the run ended as `FAILED` in this process."""
    output: Any = None
    """The answer as a value of the `output` type. It is None without such a type or without a valid answer.
    """
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The labels that were given to the run."""

    @property
    def ok(self) -> bool:
        """Whether the ending is `DONE`."""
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
