"""An agent: a model, tools and limits."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, Unpack

from agentgpu import _keys
from agentgpu._runs.opening import Start
from agentgpu._runs.plan import Instructions, Plan, RunOptions
from agentgpu._storage.records import prompt_messages
from agentgpu.chat import Chat
from agentgpu.errors import InvalidError, ToolError
from agentgpu.limits import Limits
from agentgpu.messages import Message, Model, Prompt, Request
from agentgpu.result import Result
from agentgpu.run import Run
from agentgpu.runtime import Runtime, default_runtime
from agentgpu.steps import Approver, Step
from agentgpu.tools import Tool, ToolOptions, Toolset


class Agent:
    """It holds no state, so any number of runs can use it at once, from any thread or event loop.

    A run with a `key` happens once. Asking for it again goes on from where it was, or gives its result.
    """

    def __init__(
        self,
        model: Model,
        tools: Iterable["Callable[..., Any] | Agent | Toolset"] = (),
        *,
        instructions: Instructions = "",
        output: Any = None,
        context: Any = None,
        limits: Limits | None = None,
        approver: Approver | None = None,
        before_model: Callable[..., Request | Awaitable[Request]] | None = None,
        before_tool: Callable[..., Any] | None = None,
        name: str | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        """`output` is the type of the answer, and `context` that of the data which each run is given."""
        if not isinstance(tools, Iterable):
            raise InvalidError(f"tools must be a list of functions, not {tools!r}")
        if runtime is not None and not isinstance(runtime, Runtime):
            raise InvalidError(f"runtime must be a Runtime, such as Runtime('a_folder'), not {runtime!r}")
        functions = (one.as_tool() if isinstance(one, Agent) else one for one in tools)
        self.name = name
        self._plan = Plan(
            model,
            functions,
            instructions,
            limits or Limits(),
            approver,
            name,
            output=output,
            context=context,
            before_model=before_model,
            before_tool=before_tool,
        )
        self._runtime = runtime

    @property
    def runtime(self) -> Runtime:
        return self._runtime or default_runtime()

    def run(
        self,
        prompt: Prompt,
        *,
        key: str | None = None,
        history: Sequence[Message] = (),
        **options: Unpack[RunOptions],
    ) -> Result:
        run = self._start(prompt, key, history, options, blocking=True)
        try:
            return run.result()
        finally:
            run._leave()

    async def arun(
        self,
        prompt: Prompt,
        *,
        key: str | None = None,
        history: Sequence[Message] = (),
        **options: Unpack[RunOptions],
    ) -> Result:
        run = self._start(prompt, key, history, options, blocking=False)
        try:
            return await run
        finally:
            run._leave()

    def stream(
        self,
        prompt: Prompt,
        *,
        key: str | None = None,
        history: Sequence[Message] = (),
        **options: Unpack[RunOptions],
    ) -> Iterator[Step | Result]:
        """Each step as it happens, and last the result."""
        yield from self._start(prompt, key, history, options, blocking=True, is_watched=True)._stream()

    async def astream(
        self,
        prompt: Prompt,
        *,
        key: str | None = None,
        history: Sequence[Message] = (),
        **options: Unpack[RunOptions],
    ) -> AsyncIterator[Step | Result]:
        run = self.start(prompt, key=key, history=history, **options)
        try:
            async for step in run:
                yield step
            yield await run
        finally:
            run._leave()

    def start(
        self,
        prompt: Prompt,
        *,
        key: str | None = None,
        history: Sequence[Message] = (),
        **options: Unpack[RunOptions],
    ) -> Run:
        """Returns at once. The run uses the caller's event loop if there is one, and else the runtime's."""
        return self._start(prompt, key, history, options, blocking=False)

    def chat(
        self, *, key: str | None = None, history: Sequence[Message] = (), **options: Unpack[RunOptions]
    ) -> Chat:
        """A new chat or, if the key names one, that chat. The options are the defaults of its turns."""
        return Chat(self.runtime, self._plan, None if key is None else _keys.checked(key), history, options)

    def recover(self, *keys: str) -> list[Run]:
        """Goes on with this agent's runs and turns whose process has gone: all, or those with these keys."""
        return self.runtime._recover(self._plan, keys)

    def as_tool(self, **options: Unpack[ToolOptions]) -> Tool[[str], str]:
        """For another agent's tools. Each call is a run with this agent's limits, in the caller's runtime."""
        if not (name := options.get("name") or self.name):
            raise InvalidError("an agent that is a tool needs a `name`")

        def delegate(task: str) -> str:
            result = self.run(task)
            if not result.ok:
                raise ToolError(result.reason)
            return result.text

        description = f"Hands a task to the agent {name}. {self._plan.instructions}".strip()
        # Running it again only goes on with its run.
        defaults = ToolOptions(
            name=name, description=description, safe_to_repeat=True, timeout=None, attempts=1
        )
        sub_agent = Tool(delegate, **(defaults | options))
        sub_agent._sub_agent = self._plan
        return sub_agent

    def _start(
        self,
        prompt: Prompt,
        key: str | None,
        history: Sequence[Message],
        options: RunOptions,
        blocking: bool,
        is_watched: bool = False,
    ) -> Run:
        if not isinstance(history, Iterable):
            raise InvalidError(f"a history is the `messages` of an earlier result, not {history!r:.80}")
        plan = self._plan.for_run(options)
        start = Start.of(plan, (*history, *prompt_messages(prompt)), **plan.options)
        key = None if key is None else _keys.checked(key)
        return self.runtime._run(plan, key, start, blocking, is_watched)
