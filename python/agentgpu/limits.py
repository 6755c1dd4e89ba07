"""Limits on one run, and the budgets and rates that several runs share."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, InitVar, asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from agentgpu import _keys
from agentgpu._native import check_key
from agentgpu._units import NO_LIMIT, cost_of, cost_units, count, milliseconds
from agentgpu.errors import InvalidError

SHARED_MAX = 6
_COPIES_MAX = 256
_RATE_MAX = 10**12
_PERIODS = (None, "hour", "day", "month")  # As the preset numbers them.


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
    per: Literal["hour", "day", "month"] | None = None
    """What was spent goes back to 0 at the start of each such period, in UTC."""
    lapse: float | None = None
    """The budget is dropped once no run has used it for this many seconds. By default it is kept."""
    hold: float = 600.0
    """A call of a process that hangs keeps its reservation for this many seconds, or past its timeout."""

    def __post_init__(self) -> None:
        _check_name(self.name)
        if (self.tokens is None) == (self.cost is None):
            raise InvalidError("a budget is either of `tokens` or of `cost`")
        if not 0 < self._reserve_units <= self._total:
            raise InvalidError(f"reserve must be above 0 and within the budget, not {self.reserve!r}")
        if self.per not in _PERIODS:
            raise InvalidError(f'per must be "hour", "day" or "month", not {self.per!r}')
        _ = self._hold_ms, self._terms
        check_key(self._key)

    @cached_property
    def _key(self) -> str:
        """Of its session."""
        return _keys.shared("cost" if self.tokens is None else "tokens", self.name)

    @cached_property
    def _account(self) -> str:
        """The key of its sum in the store, by which records name it."""
        return _keys.budget_account(self._key) or ""

    @cached_property
    def _reserve_units(self) -> int:
        return self._units("reserve", self.reserve)

    @cached_property
    def _total(self) -> int:
        return self._units("cost", self.cost) if self.tokens is None else self._units("tokens", self.tokens)

    @cached_property
    def _hold_ms(self) -> int:
        return milliseconds("hold", self.hold)

    @cached_property
    def _terms(self) -> dict[str, int]:
        return {"renews": _PERIODS.index(self.per), "lapse_ms": _lapse_ms(self.lapse)}

    @property
    def _starts_afresh(self) -> bool:
        """Without a session, since the store's sum may be of earlier periods or lives."""
        return self.per is not None or self.lapse is not None

    def _sizes(self, total: float | None) -> dict[str, int]:
        return {"total": self._total if total is None else self._units("total", total)}

    def _balance(self, total: int, spent: int, held: int, waiting: int) -> "Balance":
        free = max(total - spent - held, 0)
        return Balance(*map(self._amount, (spent, held, free)), total=self._amount(total), waiting=waiting)

    def _units(self, name: str, amount: float | None) -> int:
        return cost_units(name, amount) if self.tokens is None else count(name, amount)  # type: ignore[arg-type]

    def _amount(self, units: int) -> float:
        return cost_of(units) if self.tokens is None else units


@dataclass(frozen=True)
class Rate:
    """How fast runs may call a provider, in all processes that use the same daemon.

    Give at least one of the limits. Model calls wait for their turn, and are spaced evenly. A 429 pauses all
    runs that share the rate.
    """

    name: str
    """Runs that use the same name share the rate."""
    _: KW_ONLY
    per_minute: int | None = None
    """The most model calls in a minute."""
    tokens_per_minute: int | None = None
    """The most input and output tokens in a minute. A call is estimated first, and counted when it ends."""
    concurrent: int | None = None
    """The most model calls at once."""
    lapse: float | None = None
    """The rate is dropped once no run has used it for this many seconds. By default it is kept."""

    def __post_init__(self) -> None:
        _check_name(self.name)
        if not any(self._sizes(None).values()):
            raise InvalidError("a rate needs `per_minute`, `tokens_per_minute` or `concurrent`")
        _ = self._terms
        check_key(self._key)

    @cached_property
    def _key(self) -> str:
        return _keys.shared("rate", self.name)

    @cached_property
    def _terms(self) -> dict[str, int]:
        return self._sizes(None) | {"lapse_ms": _lapse_ms(self.lapse)}

    @property
    def _vars(self) -> dict[str, int]:
        return self._terms

    def _sizes(self, per_minute: Any) -> dict[str, int]:
        sizes = {
            "per_minute": self.per_minute if per_minute is None else per_minute,
            "tokens_per_minute": self.tokens_per_minute,
            "concurrent": self.concurrent,
        }
        return {name: 0 if one is None else count(name, one, 1, _RATE_MAX) for name, one in sizes.items()}


@dataclass(frozen=True)
class Balance:
    """The state of a budget at one moment, in tokens or in money. Balances compare by the first three."""

    spent: float
    """The amount that has been charged, in this period if the budget has periods."""
    reserved: float
    """The amount that model calls have reserved, and that has not been charged or released yet."""
    free: float
    """The amount that is left for further calls."""
    total: float = field(default=0, compare=False, kw_only=True)
    """The total that is in force."""
    waiting: int = field(default=0, compare=False, kw_only=True)
    """The number of model calls that need the budget, and wait for their turn."""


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
    shared: Budget | Rate | Sequence[Budget | Rate] | None = None
    """Up to six budgets and rates that this run shares with others. A model call gets them all together."""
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
        if isinstance(self.shared, list):
            self.__dict__["shared"] = vars(self)["_named"]["shared"] = tuple(self.shared)
        _check_shared(self._shared)
        self._vars()

    @property
    def _shared(self) -> tuple[Any, ...]:
        return _as_tuple(self.shared)

    def _changes(self) -> dict[str, Any]:
        """As JSON, those that were named. A run's limits leave the agent's other ones in force."""
        values = asdict(self)
        return {name: _finite(values[name]) for name in vars(self)["_named"]}

    def _with(self, other: "Limits") -> "Limits":
        return Limits(**vars(self)["_named"] | self._keeping_other_kind(vars(other)["_named"]))

    def _changed(self, changes: dict[str, Any]) -> "Limits":
        if changes.get("shared"):
            changes = changes | {"shared": tuple(_stored_shared(changes))}
        return replace(self, **self._keeping_other_kind(changes))

    def _keeping_other_kind(self, changes: dict[str, Any]) -> dict[str, Any]:
        """So that a tenant's budget for one run leaves the agent's rate in force."""
        if not (given := _as_tuple(changes.get("shared"))):
            return changes
        kinds = {isinstance(one, Budget) for one in given}
        return changes | {
            "shared": (*given, *(one for one in self._shared if isinstance(one, Budget) not in kinds))
        }

    def _vars(self) -> dict[str, int]:
        return {
            "max_steps": count("steps", self.steps),
            "max_tool_calls": count("tool_calls", self.tool_calls),
            "max_tokens": count("tokens", self.tokens),
            "max_cost": cost_units("cost", self.cost),
            "max_ms": milliseconds("time", self.time),
            "reserve": getattr(self._shared[0], "_reserve_units", 1) if self.shared else 0,
            "max_repeats": count("repeats", self.repeats, least=1),
            "max_parallel": count("parallel", self.parallel, most=_COPIES_MAX),
            "wrap_up": int(bool(self.wrap_up)),
            "max_attempts": count("attempts", self.attempts, least=1),
            "backoff_ms": milliseconds("backoff", self.backoff),
            "model_timeout_ms": milliseconds("model_timeout", self.model_timeout),
            "tool_timeout_ms": NO_LIMIT,  # Each tool call has its own.
        }


def _stored_shared(changes: dict[str, Any]) -> list[Budget | Rate]:
    """From what `Limits._changes` gives."""
    return [Budget(**one) if "reserve" in one else Rate(**one) for one in _as_tuple(changes.get("shared"))]


def _as_tuple(shared: Any) -> tuple[Any, ...]:
    return tuple(shared) if isinstance(shared, list | tuple) else () if shared is None else (shared,)


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise InvalidError(f"the name of a budget or a rate must be a str, not {name!r:.80}")


def _check_shared(shared: tuple[Any, ...]) -> None:
    for one in shared:
        if not isinstance(one, Budget | Rate):
            raise InvalidError(f"shared must be a Budget, a Rate or a list of them, not {one!r:.80}")
    if len(shared) > SHARED_MAX:
        raise InvalidError(f"a run can share at most {SHARED_MAX} budgets and rates, not {len(shared)}")
    if len({one._key for one in shared}) < len(shared):
        raise InvalidError(f"shared has a budget or a rate twice: {[one.name for one in shared]}")


def _lapse_ms(lapse: float | None) -> int:
    if (lapse_ms := milliseconds("lapse", lapse)) < 100:  # It must last from its open to its first claim.
        raise InvalidError(f"lapse must be at least 0.1 seconds, not {lapse!r}")
    return lapse_ms


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {name: _finite(one) for name, one in value.items()}
    if isinstance(value, tuple):
        return [_finite(one) for one in value]
    return min(value, NO_LIMIT) if isinstance(value, float) else value
