"""Counts the calls that a run's code makes on a framework's model itself, which pass none of its hooks.

So the public methods of the model classes are wrapped. Outside a run, and in a step's own request, each only
calls the original.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import FunctionType
from typing import Any, TypeAlias

from agentgpu._spend import Metered, Spend
from agentgpu.errors import InvalidError
from agentgpu.integrations._steps import ModelCalls, _is_unbilled
from agentgpu.models._price import Price, Tokens

Outer: TypeAlias = ContextVar[Callable[[], None] | None]
outer_embedding: Outer = ContextVar("agentgpu_outer_embedding", default=None)
"""As `outer_request`. The two are apart, since a chat model may embed its prompt for a cache."""
_bases: list[type] = []


class RawCall(Metered):
    """It is no step. Code that runs again sends it again, and pays again.

    Only the innermost call counts, so a fallback, or a method that calls its base class's, adds nothing.
    """

    __slots__ = ("_calls", "_guess", "_lacks_price", "_outer", "is_waived")

    def __init__(self, model: object, calls: ModelCalls, limits_cost: bool, guess: int, outer: Outer) -> None:
        if (waive := outer.get()) is not None:
            waive()
        self._calls, self._guess, self._outer, self.is_waived = calls, guess, outer, False
        self._lacks_price = limits_cost and not calls.is_priced
        if self._lacks_price and not _may_pass_on(model):
            raise self._no_price()
        super().__init__(calls.spend(Tokens(guess), is_estimated=True))

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        if self._lacks_price and not self.is_waived and error[0] is None:
            raise self._no_price()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__(*error)

    def _no_price(self) -> InvalidError:
        name = repr(self._calls.name)
        return InvalidError(
            f"a limit on cost would never be reached, since the model {name} has no price. Add one to "
            f"Durable(price={{{name}: Price(...)}}), which is Price(0, 0) for a model that costs nothing"
        )

    def _waive(self) -> None:
        self.is_waived, self.spend = True, Spend()

    @contextmanager
    def sending(self) -> Iterator[None]:
        token = self._outer.set(self._waive)
        try:
            yield
        except Exception as error:
            if _is_unbilled(error):
                self.spend = Spend()
            raise
        finally:
            self._outer.reset(token)

    def report(self, tokens: Tokens, text: str = "") -> None:
        if self.is_waived:
            return
        if tokens.input or tokens.output:
            self.spend = self._calls.spend(tokens)
        else:
            self.spend = self._calls.spend(Tokens(self._guess, len(text) // 4), is_estimated=True)


def other_calls(name: str, url: str, price: Price | Mapping[str, Price] | None) -> ModelCalls:
    """Of a model that is no chat model. A single `Price` is meant for those, so it is the last resort."""
    listed = ModelCalls(name, url, None) if isinstance(price, Price) else None
    return listed if listed is not None and listed.is_priced else ModelCalls(name, url, price)


def _may_pass_on(model: object) -> bool:
    """It may hold another model, and then needs no price unless it turns out to send the request itself."""
    for field in getattr(model, "__dict__", {}).values():
        parts = field.values() if type(field) is dict else field if type(field) in (list, tuple) else [field]
        if isinstance(next(iter(parts), None), tuple(_bases)):
            return True
    return False


def counted_async(
    call_of: Callable[[Any, tuple[Any, ...], dict[str, Any]], RawCall | None],
    report: Callable[[RawCall, Any], None] | None,
    usual: Any,
) -> Any:
    """Wraps an async method. Without `report`, a call counts as its estimate."""

    @wraps(usual)
    async def method(model: Any, /, *given: Any, **named: Any) -> Any:
        if (call := call_of(model, given, named)) is None:
            return await usual(model, *given, **named)
        async with call:
            with call.sending():
                result = await usual(model, *given, **named)
            if report is not None:
                report(call, result)
        return result

    return method


def wrap_methods(
    base: Any, wrappers: Mapping[str, Callable[[Any], Any]], passes_on: Callable[[type], bool] | None = None
) -> None:
    """Those of all subclasses, whenever they are defined. A provider's are often imported on first use.

    `passes_on` picks the framework's classes that never send a request themselves.
    """
    _bases.append(base)
    usual = vars(base).get("__init_subclass__")

    def wrap(kind: type) -> None:
        if kind.__module__.startswith("agentgpu.") or (passes_on is not None and passes_on(kind)):
            return
        for name, wrapper in wrappers.items():
            owner = next((one for one in kind.__mro__ if name in vars(one)), base)
            is_own = owner is kind or not issubclass(owner, base)  # A mixin may bring it.
            # Anything but a function binds in its own way, or has attributes that a wrapper would hide.
            if is_own and type(method := vars(owner)[name]) is FunctionType:
                setattr(kind, name, wrapper(method))

    def init_subclass(kind: Any, /, **options: Any) -> None:
        (usual.__get__(None, kind) if usual else super(base, kind).__init_subclass__)(**options)
        wrap(kind)

    base.__init_subclass__ = classmethod(init_subclass)
    due = list(base.__subclasses__())
    for kind in due:
        wrap(kind)
        due += [one for one in kind.__subclasses__() if one not in due]
