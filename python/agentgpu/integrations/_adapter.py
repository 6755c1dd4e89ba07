"""What all adapters share: their options, and a framework's run as a flow."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, TypedDict, TypeVar, Unpack

from agentgpu import _keys
from agentgpu._flows import identity, launch
from agentgpu._flows.calls import here
from agentgpu._flows.plan import FlowPlan
from agentgpu._flows.rerun import Rerun
from agentgpu._runs.start import Start
from agentgpu.errors import InvalidError
from agentgpu.flows import FlowOptions, Runner, start_of
from agentgpu.integrations import _plain
from agentgpu.limits import Limits
from agentgpu.models._price import Price
from agentgpu.result import Result
from agentgpu.runtime import Runtime
from agentgpu.tools import ToolOptions, _settings

T = TypeVar("T")

_TOOL_OPTIONS = {"safe_to_repeat", "needs_approval", "polling", "timeout", "attempts", "approval_timeout"}


class AdapterOptions(FlowOptions, total=False):
    """The keyword arguments of an adapter, besides those of `FlowOptions`."""

    tools: Mapping[str, ToolOptions]
    """The options of tools, by name. A tool that is not named here is not safe to repeat."""
    price: Price | Mapping[str, Price] | None
    """What the model charges, or each model by its name. The default is its listed price."""


class AdapterRunOptions(TypedDict, total=False):
    """The keyword arguments that an adapter adds to a framework's run."""

    key: str | None
    """A name for the run. A second call with it continues the run, or returns its result."""
    labels: Mapping[str, str] | None
    """As in `RunOptions`."""
    limits: Limits | None
    """As in `RunOptions`."""
    deltas: bool
    """Whether `Runtime.watch` can show the text of a streamed reply as it is written."""


class Adapter(Runner):
    """`Runtime.serve` takes it, as it does an agent.

    A framework schedules its calls as it likes, and may make others in between. So they are matched by their
    identity, in any order, and a changed agent goes on with the replies and results that are stored.
    """

    def __init__(self, **options: Unpack[AdapterOptions]) -> None:
        given: Any = dict(options)
        self._tools: Mapping[str, ToolOptions] = _checked_tools(given.pop("tools", None) or {})
        self._price: Price | Mapping[str, Price] | None = _checked_price(given.pop("price", None))
        if not given.get("name"):
            raise InvalidError("the agent needs a `name`, by which its runs are found after a crash")
        _plain.note_own_package()
        super().__init__(self._recovered, given, is_ordered=False)

    async def _carry_out(self, inputs: Any) -> Any:
        """Runs the framework on stored inputs, for a run whose caller has gone. Gives the run's `output`."""
        raise NotImplementedError

    async def _recovered(self, inputs: Any) -> Any:
        return await self._carry_out(inputs)

    def _new_run(
        self,
        inputs: Any,
        prompt: str,
        body: Callable[[], Awaitable[T]],
        output: Callable[[T], Any],
        options: AdapterRunOptions,
    ) -> "FrameworkRun[T]":
        """`body` runs the framework on the caller's own objects, of which `inputs` is the JSON."""
        return FrameworkRun(self, inputs, prompt, body, output, options)


class FrameworkRun(Generic[T]):
    """One call of a framework. Its `output` is the JSON that others get as the run's result."""

    def __init__(
        self,
        adapter: Adapter,
        inputs: Any,
        prompt: str,
        body: Callable[[], Awaitable[T]],
        output: Callable[[T], Any],
        options: AdapterRunOptions,
    ) -> None:
        own: Any = dict(options)
        self.key = _keys.checked_if_given(own.pop("key", None))
        self.error: BaseException | None = None
        """What the framework has raised in this process, even if it is no `Exception`."""
        self._adapter, self._body, self._output = adapter, body, output
        self._values: list[T] = []
        plan: FlowPlan = copy.copy(adapter._plan)
        plan.body = self._run_here
        # A run inside a flow is forgotten when it ends, and a replay of that flow needs its steps.
        self._is_nested = plan.hands_over_steps = self.key is None and here() is not None
        self.start: Start = start_of(plan, (inputs,), {}, own, identity.cut(prompt))

    @property
    def _runtime(self) -> Runtime:
        return launch.runtime_of(self._adapter)

    def run(self) -> Result:
        return launch.run(self._adapter, self.start, self.key)

    async def arun(self) -> Result:
        return await launch.arun(self._adapter, self.start, self.key)

    async def value(self, result: Result) -> T:
        """What `body` gives, for a run that is done. If need be, it runs again on the stored steps."""
        assert result.ok
        if self._values:
            return self._values[0]
        if self._is_nested:
            return await Rerun(result.key, result.output["steps"]).acall(self._body)
        rerun = await asyncio.to_thread(Rerun.of_stored, self._runtime.store, result.key)
        return await rerun.acall(self._body)

    def blocking_value(self, result: Result) -> T:
        if self._values:
            return self._values[0]
        loop = self._runtime._executor.background_loop()
        return asyncio.run_coroutine_threadsafe(self.value(result), loop).result()

    async def _run_here(self) -> Any:
        try:
            self._values.append(await self._body())
        except BaseException as error:
            self.error = error
            raise
        assert isinstance(self.start.plan, FlowPlan)
        self.start.plan.body = None  # The cycle would keep the run's messages until a full collection.
        return self._output(self._values[0])


def _checked_tools(tools: Mapping[str, ToolOptions]) -> Mapping[str, ToolOptions]:
    if not isinstance(tools, Mapping) or not all(isinstance(one, Mapping) for one in tools.values()):
        raise InvalidError(f"tools is a dict with a dict of options for each tool's name, not {tools!r:.80}")
    for name, options in tools.items():
        if unknown := options.keys() - _TOOL_OPTIONS:
            known = ", ".join(sorted(_TOOL_OPTIONS))
            raise InvalidError(f"the tool {name!r} has no option {min(unknown)!r}; there are {known}")
        _settings(options)
    return tools


def _checked_price(price: Any) -> Any:
    prices = price.values() if isinstance(price, Mapping) else () if price is None else (price,)
    if not all(isinstance(one, Price) for one in prices):
        raise InvalidError(f"price must be a Price, or a dict of them by model name, not {price!r:.80}")
    return price
