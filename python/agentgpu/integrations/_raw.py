"""Counts the calls that a run's code makes on a framework's model itself, which pass none of its hooks.

So the public methods of the model classes are wrapped. Outside a run, and in a step's own request, each only
calls the original.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from agentgpu._runs.plan import no_price
from agentgpu._spend import Metered, Spend
from agentgpu.errors import InvalidError
from agentgpu.integrations._steps import ModelCalls, _is_unbilled
from agentgpu.models._price import Price, Tokens

is_embedding: ContextVar[bool] = ContextVar("agentgpu_is_embedding", default=False)
"""As `is_requesting`. The two are apart, since a chat model may embed its prompt for a cache."""


class RawCall(Metered):
    """It is no step. Code that runs again sends it again, and pays again."""

    __slots__ = ("_calls", "_guess")

    def __init__(self, calls: ModelCalls, limits_cost: bool, guess: int) -> None:
        if limits_cost and not calls.is_priced:
            raise InvalidError(no_price(repr(calls.name)))
        super().__init__(calls.spend(Tokens(guess), is_estimated=True))
        self._calls, self._guess = calls, guess

    @contextmanager
    def sending(self, flag: ContextVar[bool]) -> Iterator[None]:
        """`flag` keeps the methods that this one calls, such as a base class's, from counting it again."""
        token = flag.set(True)
        try:
            yield
        except Exception as error:
            if _is_unbilled(error):
                self.spend = Spend()
            raise
        finally:
            flag.reset(token)

    def report(self, tokens: Tokens, text: str = "") -> None:
        if tokens.input or tokens.output:
            self.spend = self._calls.spend(tokens)
        else:
            self.spend = self._calls.spend(Tokens(self._guess, len(text) // 4), is_estimated=True)


def other_calls(name: str, url: str, price: Price | Mapping[str, Price] | None) -> ModelCalls:
    """Of a model that is no chat model. A single `Price` is meant for those, so it is the last resort."""
    listed = ModelCalls(name, url, None) if isinstance(price, Price) else None
    return listed if listed is not None and listed.is_priced else ModelCalls(name, url, price)


def passes_on(model: object, base: type) -> bool:
    """It holds other models, as a cache or a fallback does, and their calls are the ones to count."""
    for field in getattr(model, "__dict__", {}).values():
        parts = field.values() if type(field) is dict else field if type(field) in (list, tuple) else [field]
        if isinstance(next(iter(parts), None), base):
            return True
    return False


def wrap_methods(base: Any, wrappers: Mapping[str, Callable[[Any], Any]], but: Collection[type] = ()) -> None:
    """Those of all subclasses, whenever they are defined. A provider's are often imported on first use."""
    usual = vars(base).get("__init_subclass__")

    def wrap(kind: type) -> None:
        if any(issubclass(kind, one) for one in but):
            return
        for name, wrapper in wrappers.items():
            owner = next((one for one in kind.__mro__ if name in vars(one)), base)
            is_own = owner is kind or not issubclass(owner, base)  # A mixin may bring it.
            if is_own and callable(method := vars(owner)[name]) and not isinstance(method, staticmethod):
                setattr(kind, name, wrapper(method))

    def init_subclass(kind: Any, /, **options: Any) -> None:
        (usual.__get__(None, kind) if usual else super(base, kind).__init_subclass__)(**options)
        wrap(kind)

    base.__init_subclass__ = classmethod(init_subclass)
    due = list(base.__subclasses__())
    for kind in due:
        wrap(kind)
        due += [one for one in kind.__subclasses__() if one not in due]
