"""The tools of an MCP server. The `mcp` library is imported when the first `MCP` is made."""

import logging
import os
import re
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

from agentgpu.errors import InvalidError
from agentgpu.tools import DEFAULT_TIMEOUT_S, Tool, ToolOptions, Toolset

if TYPE_CHECKING:
    from mcp import types

__all__ = ["MCP"]

_log = logging.getLogger("agentgpu")
_PREFIX = re.compile(r"[A-Za-z0-9_-]{0,32}")


class MCP(Toolset):
    """The tools of an MCP server. Put it among an agent's tools.

    Give either a `url` or a `command`. It connects when a run first needs it, and all runs share that
    connection. `only`, `exclude` and `per_tool` use the server's own names for its tools.

    Args:
        url: The address of a server that speaks streamable HTTP.
        headers: HTTP headers to send to that server.
        command: A program and its arguments, to run as a server over standard input and output.
        env: Environment variables for that program.
        cwd: The working folder of that program.
        prefix: A text to put before the name of each tool.
        only: The tools to offer to the model. By default, all are offered.
        exclude: The tools to leave out.
        per_tool: Options for single tools, by name. They override `options`.
        trust_hints: Whether a tool is safe to repeat if the server calls it read-only or idempotent.
        **options: The fields of `ToolOptions`, for all of the server's tools.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        command: Sequence[str | os.PathLike[str]] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        prefix: str = "",
        only: Collection[str] | None = None,
        exclude: Collection[str] = (),
        per_tool: Mapping[str, ToolOptions] | None = None,
        trust_hints: bool = False,
        **options: Unpack[ToolOptions],
    ) -> None:
        try:
            from agentgpu._tools.mcp import server, transports
        except ImportError as error:
            raise ImportError(f"MCP needs a library: pip install 'agentgpu[mcp]' ({error})") from error
        if url is not None and command is None and env is None and cwd is None:
            self._server = server.Server(transports.Http(url, headers or {}))
        elif command is not None and url is None and headers is None:
            self._server = server.Server(transports.Stdio(command, env or {}, cwd))
        else:
            raise InvalidError("MCP takes a URL and its `headers`, or a `command` with its `env` and `cwd`")
        if not isinstance(prefix, str) or not _PREFIX.fullmatch(prefix):
            raise InvalidError(f"the prefix {prefix!r} is not up to 32 of A-Z a-z 0-9 _ -")
        per_tool = per_tool or {}
        if not isinstance(per_tool, Mapping) or not all(
            isinstance(one, Mapping) for one in per_tool.values()
        ):
            raise InvalidError(f"`per_tool` has a dict of options for each name, not {per_tool!r}")
        if single := options.keys() & {"name", "description", "parameters"}:
            raise InvalidError(f"{min(single)!r} is for one tool, so it belongs in `per_tool`")
        self._prefix = prefix
        self._only = None if only is None else _names("only", only)
        self._exclude = _names("exclude", exclude)
        self._trusts_hints = trust_hints
        self._options = _checked(options)
        self._per_tool = {name: _checked(one) for name, one in per_tool.items()}
        self._known: tuple[list[types.Tool] | None, Sequence[Tool[..., Any]]] = None, ()
        weakref.finalize(self, self._server.start_closing).atexit = False

    def close(self) -> None:
        """Closes the connection for good. If the server is a child process, this waits for it to end."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<MCP {self._server.name}>"

    async def _list(self) -> Sequence[Tool[..., Any]]:
        listed = await self._server.list_tools()
        source, tools = self._known
        if listed is not source:
            tools = self._choose(listed)
            self._known = listed, tools
        return tools

    def _choose(self, listed: "list[types.Tool]") -> Sequence[Tool[..., Any]]:
        """Nothing that a server lists is an error here, or a change in its tools could end every run."""
        names = {one.name for one in listed}
        for name in sorted({*(self._only or ()), *self._exclude, *self._per_tool} - names):
            _log.warning("%r has no tool %r; it has: %s", self, name, ", ".join(sorted(names)))
        chosen = (names if self._only is None else self._only) - self._exclude
        # A guarded tool that is missing may be there under another name, by a typo or a renaming.
        guarded = {name for name, one in self._per_tool.items() if one.get("needs_approval")}
        is_in_doubt = not names >= (guarded | self._exclude if self._only is None else guarded)
        if is_in_doubt:
            _log.warning(
                "until that is mended, each tool of %r that `per_tool` doesn't name needs approval", self
            )
        tools: dict[str, Tool[..., Any]] = {}
        for one in (one for one in listed if one.name in chosen):
            try:
                made = self._make_tool(one, is_in_doubt)
            except Exception as error:
                _log.warning("the tool %r of %r is left out: %s", one.name, self, error)
                continue
            if tools.setdefault(made.schema.name, made) is not made:
                _log.warning("%r has two tools named %r, and the second is left out", self, made.schema.name)
        return tuple(tools.values())

    def _make_tool(self, listed: "types.Tool", is_in_doubt: bool) -> Tool[..., Any]:
        from agentgpu._tools.mcp import content, remote_tool

        hints = listed.annotations if self._trusts_hints else None
        from_server = ToolOptions(
            name=remote_tool.portable_name(self._prefix + listed.name),
            description=listed.description or listed.title or "",
            safe_to_repeat=bool(hints and (hints.read_only_hint or hints.idempotent_hint)),
        )
        own = self._per_tool.get(listed.name, ToolOptions(needs_approval=True) if is_in_doubt else {})
        options = from_server | self._options | own

        async def call(**arguments: Any) -> Any:
            timeout = options.get("timeout", DEFAULT_TIMEOUT_S)
            return content.value_of(await self._server.call(listed.name, arguments, timeout))

        return remote_tool.RemoteTool(call, listed.input_schema, **options)


def _names(option: str, names: Collection[str]) -> set[str]:
    is_list = isinstance(names, Collection) and not isinstance(names, str)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise InvalidError(f"`{option}` is a list of tools' names, not {names!r}")
    return set(names)


def _checked(options: ToolOptions) -> ToolOptions:
    """Finds mistakes now, though the tools are made later."""
    Tool(lambda: None, **(ToolOptions(name="any") | options | ToolOptions(needs_approval=False)))
    return options.copy()
