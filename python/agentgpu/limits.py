"""Limits on one run, and budgets that several runs share."""

from dataclasses import KW_ONLY, InitVar, asdict, dataclass, replace
from typing import Any, Self

from agentgpu import _keys
from agentgpu._native import check_key
from agentgpu._units import NO_LIMIT, cost_units, count, milliseconds
from agentgpu.errors import InvalidError

_COPIES_MAX = 256


@dataclass(frozen=True)
class Budget:
    """An amount of tokens or money that runs share, in any process that uses the same daemon.

    Give either `tokens` or `cost`. Each model call reserves part of the budget before it starts, and is
    charged what it really used when it ends.
    """

    name: str
    """Runs that use the same name share the budget."""
    _: KW_ONLY
    reserve: float
    """The amount that each model call reserves. Make it the most that one call can use."""
    tokens: int | None = None
    """The total, for a budget of tokens."""
    cost: float | None = None
    """The total, for a budget of money."""
    hold: float = 600.0
    """The reservation of a process that has died is released after this many seconds, or up to twice as many.
    """

    def __post_init__(self) -> None:
        if (self.tokens is None) == (self.cost is None):
            raise InvalidError("a budget is either of `tokens` or of `cost`")
        if not 0 < self._reserve_units <= self._vars["total"]:
            raise InvalidError(f"reserve must be above 0 and within the budget, not {self.reserve!r}")
        check_key(self._key)

    @property
    def _key(self) -> str:
        return _keys.budget("cost" if self.tokens is None else "tokens", self.name)

    @property
    def _reserve_units(self) -> int:
        return self._units("reserve", self.reserve)

    @property
    def _vars(self) -> dict[str, int]:
        total = self._units("cost", self.cost) if self.tokens is None else self._units("tokens", self.tokens)
        return {"total": total, "hold_ms": milliseconds("hold", self.hold)}

    def _units(self, name: str, amount: float | None) -> int:
        return cost_units(name, amount) if self.tokens is None else count(name, amount)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Balance:
    """The state of a budget at one moment, in tokens or in money."""

    spent: float
    """The amount that has been charged."""
    reserved: float
    """The amount that model calls have reserved, and that has not been charged or released yet."""
    free: float
    """The amount that is left for further calls."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a run may use. The daemon checks the limits before each call.

    Times are in seconds, and None means no limit.
    """

    steps: int | None = 50
    """The most model replies in one run, or in one turn of a chat."""
    tool_calls: int | None = None
    """The most tool calls in the whole run or chat."""
    tokens: int | None = 1_000_000
    """The most input and output tokens in the whole run or chat. The last reply can go past it."""
    cost: float | None = None
    """The most that the whole run or chat may cost. The model needs a price. The last reply can go past it.
    """
    time: float | None = None
    """The most time from the start of the run or chat, including every wait."""
    shared: Budget | None = None
    """A budget that this run shares with others."""
    repeats: int | None = 3
    """The most replies in a row that repeat earlier tool calls and get no new results.

    Cycles of up to 8 replies are detected.
    """
    parallel: int = 128
    """The most tool calls in one reply. It can be up to 256."""
    wrap_up: bool = False
    """Whether the model gets one last call at a limit, without tools, to answer with what it has."""
    attempts: int | None = 5
    """How many times one model call is tried."""
    backoff: float = 0.5
    """The wait before the first retry of a model or a tool. It doubles with each retry."""
    model_timeout: float | None = 600.0
    """The time allowed for each attempt of a model call."""

    _named: InitVar[dict[str, Any] | None] = None
    """Those that were named, with their values. `replace` names all, and passes this on too."""

    def __new__(cls, **given: Any) -> Self:
        limits = super().__new__(cls)
        if (earlier := given.pop("_named", None)) is not None:
            given = {name: one for name, one in given.items() if name in earlier or one != getattr(cls, name)}
        limits.__dict__["_named"] = given
        return limits

    def __post_init__(self, _named: object) -> None:
        if self.shared is not None and not isinstance(self.shared, Budget):
            raise InvalidError(f"shared must be a Budget, not {self.shared!r}")
        self._vars()

    def _changes(self) -> dict[str, Any]:
        """As JSON, those that were named. A run's limits leave the agent's other ones in force."""
        values = asdict(self)
        return {name: _finite(values[name]) for name in vars(self)["_named"]}

    def _with(self, other: "Limits") -> "Limits":
        return Limits(**vars(self)["_named"] | vars(other)["_named"])

    def _changed(self, changes: dict[str, Any]) -> "Limits":
        if changes.get("shared"):
            changes = changes | {"shared": Budget(**changes["shared"])}
        return replace(self, **changes)

    def _vars(self) -> dict[str, int]:
        return {
            "max_steps": count("steps", self.steps),
            "max_tool_calls": count("tool_calls", self.tool_calls),
            "max_tokens": count("tokens", self.tokens),
            "max_cost": cost_units("cost", self.cost),
            "max_ms": milliseconds("time", self.time),
            "reserve": self.shared._reserve_units if self.shared else 0,
            "max_repeats": count("repeats", self.repeats, least=1),
            "max_parallel": count("parallel", self.parallel, most=_COPIES_MAX),
            "wrap_up": int(bool(self.wrap_up)),
            "max_attempts": count("attempts", self.attempts, least=1),
            "backoff_ms": milliseconds("backoff", self.backoff),
            "model_timeout_ms": milliseconds("model_timeout", self.model_timeout),
            "tool_timeout_ms": NO_LIMIT,  # Each tool call has its own.
        }


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {name: _finite(one) for name, one in value.items()}
    return min(value, NO_LIMIT) if isinstance(value, float) else value
