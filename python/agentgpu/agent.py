"""An agent: a model, tools and limits."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, Unpack

from agentgpu import _keys
from agentgpu._flows import launch
from agentgpu._runs.plan import Instructions, Plan, RunOptions
from agentgpu._runs.start import Start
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
    """A model with its tools and limits.

    An agent holds no state, so any number of runs can use it at once, from any thread or event loop.

    Args:
        model: A model from `agentgpu.models`, or any function from a `Request` to a `Reply`.
        tools: The functions, agents and MCP servers that the model may call.
        instructions: The system prompt, or a function that makes it from the run's context.
        output: The type of the answer, which pydantic validates. By default the answer is plain text.
        context: The type of the data that each run is given for its instructions, tools and hooks.
        limits: What each run may use. The default is `Limits()`.
        approver: A function that answers the tool calls that need approval.
        before_model: A hook that takes each `Request` and returns the one to send.
        before_tool: A hook that takes each `ToolCall` before it runs. It returns None to let the call pass,
            or returns a changed call or changed arguments.
        name: The name by which `recover` finds the agent's runs, and by which other agents call it.
        runtime: The daemon and the payload store to use.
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
        if not isinstance(tools, Iterable):
            raise InvalidError(f"tools must be a list of functions, not {tools!r}")
        if runtime is not None and not isinstance(runtime, Runtime):
            raise InvalidError(f"runtime must be a Runtime, such as Runtime('a_folder'), not {runtime!r}")
        functions = (one.as_tool() if isinstance(one, Agent) else one for one in tools)
        self.name = name
        """The name that was given to the agent, if any."""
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
        """The runtime that was given to the agent, or else the process's default runtime."""
        return self._runtime or default_runtime()

    def run(
        self,
        prompt: Prompt,
        *,
        key: str | None = None,
        history: Sequence[Message] = (),
        **options: Unpack[RunOptions],
    ) -> Result:
        """Runs the agent on a prompt and waits for the result.

        A run that fails or reaches a limit raises no exception. Check `Result.ok` or `Result.ending`.

        Args:
            prompt: The user's message, with any images and files.
            key: A name for the run. A run with a key happens once: a second call with that key continues the
                run, or returns its stored result.
            history: Earlier messages, usually the `messages` of an earlier result.
            **options: The fields of `RunOptions`.
        """
        return launch.run(self, self._first_record(prompt, history, options), _keys.checked_if_given(key))

    async def arun(
        self,
        prompt: Prompt,
        *,
        key: str | None = None,
        history: Sequence[Message] = (),
        **options: Unpack[RunOptions],
    ) -> Result:
        """The same as `run`, for asyncio."""
        return await launch.arun(
            self, self._first_record(prompt, history, options), _keys.checked_if_given(key)
        )

    def stream(
        self,
        prompt: Prompt,
        *,
        key: str | None = None,
        history: Sequence[Message] = (),
        **options: Unpack[RunOptions],
    ) -> Iterator[Step | Result]:
        """Runs the agent like `run`. Yields each step as it happens, and then the `Result`."""
        start = self._first_record(prompt, history, options)
        yield from launch.begin(self, start, _keys.checked_if_given(key), True, is_watched=True)._stream()

    async def astream(
        self,
        prompt: Prompt,
        *,
        key: str | None = None,
        history: Sequence[Message] = (),
        **options: Unpack[RunOptions],
    ) -> AsyncIterator[Step | Result]:
        """The same as `stream`, for asyncio."""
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
        """Starts a run and returns at once. The arguments are those of `run`.

        The run uses the caller's event loop if there is one, and otherwise the runtime's.
        """
        start = self._first_record(prompt, history, options)
        return launch.begin(self, start, _keys.checked_if_given(key), blocking=False)

    async def astart(
        self,
        prompt: Prompt,
        *,
        key: str | None = None,
        history: Sequence[Message] = (),
        **options: Unpack[RunOptions],
    ) -> Run:
        """Starts a run like `start`, and returns once it is stored, so that no crash can lose it."""
        return await launch.astart(
            self, self._first_record(prompt, history, options), _keys.checked_if_given(key)
        )

    def chat(
        self, *, key: str | None = None, history: Sequence[Message] = (), **options: Unpack[RunOptions]
    ) -> Chat:
        """Returns a new chat, or the existing chat that has this key.

        The options are the defaults for each of its turns.
        """
        return Chat(self.runtime, self._plan, _keys.checked_if_given(key), history, options)

    def recover(self, *keys: str) -> list[Run]:
        """Continues this agent's unfinished runs and chat turns whose process has gone.

        If keys are given, it continues only the runs with those keys.
        """
        return self.runtime._recover(self._plan, keys)

    def retry(self, key: str, *, limits: Limits | None = None) -> Result:
        """Goes on with a run, or a chat's last turn, that did not end as `DONE`, and waits for the result.

        No finished model call and no tool is repeated. A run that is done gives its stored result.

        Args:
            key: The key of the run or chat.
            limits: Changes to the run's limits. What it has used so far counts towards them.
        """
        return self.runtime._retry(
            self._plan, key, limits, self.runtime._is_chat(key), blocking=True
        ).result()

    async def aretry(self, key: str, *, limits: Limits | None = None) -> Result:
        """The same as `retry`, for asyncio."""
        is_chat = await asyncio.to_thread(self.runtime._is_chat, key)
        return await self.runtime._retry(self._plan, key, limits, is_chat, blocking=False)

    def as_tool(self, **options: Unpack[ToolOptions]) -> Tool[[str], str]:
        """Returns a tool with which another agent can hand a task to this one.

        Each call is a run with this agent's limits, in the calling agent's runtime. Either the agent or the
        options must have a `name`.
        """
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

    def _first_record(self, prompt: Prompt, history: Sequence[Message], options: RunOptions) -> Start:
        if not isinstance(history, Iterable):
            raise InvalidError(f"a history is the `messages` of an earlier result, not {history!r:.80}")
        plan = self._plan.for_run(options)
        return Start.of(plan, (*history, *prompt_messages(prompt)), **plan.options)
