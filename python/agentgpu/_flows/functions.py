"""A user's function with its arguments, as a step."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import pydantic

from agentgpu._flows import identity, values
from agentgpu._flows.calls import Attempt, Spec
from agentgpu._link.jobs import is_async
from agentgpu._runs import outcomes
from agentgpu._storage.flow_log import MODEL, STEP
from agentgpu._storage.records import Record
from agentgpu._tools import callables
from agentgpu._tools.hints import Namespace
from agentgpu._tools.signature import KEY_PARAMETER
from agentgpu.errors import InvalidError
from agentgpu.messages import Reply
from agentgpu.result import Usage
from agentgpu.tools import Tool, ToolOptions, _settings

OPTIONS = frozenset(
    {
        "name",
        "safe_to_repeat",
        "needs_approval",
        "timeout",
        "attempts",
        "approval_timeout",
        "polling",
        "usage",
    }
)
_USUAL_NAMES = frozenset({"name", "timeout", "attempts", "usage"})  # A function with ** may well take these.
_NAME_CHARS_MAX = 200
_WRAPPERS = Tool, partial


class _Description(NamedTuple):
    """What all the steps with one function have in common."""

    name: str
    origin: str
    held: str
    positional: tuple[str, ...]
    known: frozenset[str]
    awaits: bool
    dump: Callable[[Any], Record]
    load: Callable[[Record], Any]


def _describe(function: Callable[..., Any], given_name: str | None) -> _Description:
    name, (origin, held) = given_name or callables.name(function), identity.of_function(function)
    if given_name:
        origin = ""
    elif name == "<lambda>":
        name = f"<lambda with {origin}>"[:_NAME_CHARS_MAX]
    hint = partial(hint_of, function, "return")
    dump, load = partial(_dump, name, hint), partial(values.load, hint=hint)
    return _Description(name, origin, held, *_parameters(function), is_async(function), dump, load)


# Not for a local function or a lambda, which may hold a user's data.
_describe_once = lru_cache(4096)(_describe)


def spec_of(function: Callable[..., Any], given: tuple[Any, ...], named: dict[str, Any]) -> Spec:
    """`named` has the function's keyword arguments and the step's options."""
    options: Any = {name: named.pop(name) for name in OPTIONS.intersection(named)} if named else {}
    fixed: dict[str, Any] = {}
    written = options.keys()
    while isinstance(function, _WRAPPERS):
        if isinstance(function, Tool):
            options, function = function._options | options, function.function
        else:
            given, fixed, function = (*function.args, *given), function.keywords | fixed, function.func
    if not callable(function):
        raise InvalidError(
            f"a step takes a function and its arguments, as in step(f, 1), not {function!r:.80}"
        )
    name = options.get("name")
    if name is not None and not isinstance(name, str):
        raise InvalidError(f"a step's name must be a str, not {name!r:.80}")
    is_lasting = (
        type(function) is FunctionType and not function.__closure__ and "<" not in function.__qualname__
    )
    name, origin, held, positional, known, awaits, dump, load = (
        _describe_once(function, name) if is_lasting else _describe(function, name)
    )
    named = fixed | named
    if both := written and (written & known) - named.keys() - set(positional[: len(given)]):
        raise InvalidError(
            f"{min(both)!r} is an option of steps, but may be meant for {name!r}. Pass the argument with "
            "functools.partial, or the option with agentgpu.tool"
        )
    arguments = dict(zip(positional, given, strict=False)) | named
    if len(given) > len(positional):
        arguments["*"] = given[len(positional) :]
    text = identity.of_arguments(given, named)
    if options.get("needs_approval"):
        shown = identity.shown(identity.as_text(_defaults(function) | arguments), is_whole=True)
    elif len(text) > identity.SHOWN_CHARS_MAX:
        shown = identity.cut(text)
    elif values.SCALARS.issuperset(map(type, arguments.values())) and text.startswith("["):
        shown = arguments  # The bracket shows that they have a JSON form, as a huge integer has not.
    else:
        shown = identity.shown(identity.as_text(arguments))
    wants_key = KEY_PARAMETER in known and KEY_PARAMETER not in arguments
    call = partial(_call, function, given, named, positional, wants_key)
    spec = Spec(name, identity.digest(name, origin, held, text), shown, STEP, call, awaits, {}, dump, load)
    if options:
        _add_options(spec, function, arguments, options)
    return spec


def hint_of(function: Callable[..., Any], parameter: str) -> Any:
    """None if it has none."""
    signature = callables.signature(function)
    found = signature.parameters.get(parameter)
    hint = signature.return_annotation if parameter == "return" else found and found.annotation
    if hint is signature.empty or hint is None:
        return function if parameter == "return" and isinstance(function, type) else None
    return Namespace(callables.global_names(function)).evaluate(hint)


def _dump(name: str, hint: values.Hint, value: Any) -> Record:
    return values.dump(f"the step {name!r} has run, but its result", value, hint)


def _add_options(spec: Spec, function: Callable[..., Any], arguments: dict[str, Any], options: Any) -> None:
    tool_options: ToolOptions = options
    spec.settings, spec.is_polling = _settings(tool_options), bool(options.get("polling"))
    if approval := options.get("needs_approval"):
        spec.schema = partial(_schema, function, list(_defaults(function) | arguments))
        if callable(approval):
            spec.needs_approval = lambda: ask(approval, _defaults(function) | arguments)
    if (usage := options.get("usage")) is not None:
        if not callable(usage):
            raise InvalidError(f"usage is a function from a step's result to its Usage, not {usage!r:.80}")
        spec.kind, spec.reply = MODEL, partial(_reply, usage)
        spec.model = getattr(function, "_pace", None) or (spec.name, getattr(function, "__module__", ""))
        spec.tokens = lambda: len(identity.as_text(arguments)) // 4


def _reply(usage: Callable[[Any], Any], value: Any) -> Reply:
    used = usage(value)
    if not isinstance(used, Usage | Reply):
        raise InvalidError(f"usage must return a Usage, not {used!r:.80}")
    text = value.text if isinstance(value, Reply) else value if isinstance(value, str) else ""
    reply = Reply(text, (), used.input_tokens, used.output_tokens, used.cost, estimated=used.estimated)
    outcomes.reply_fields(reply)
    return reply


def _call(
    function: Callable[..., Any],
    given: tuple[Any, ...],
    named: dict[str, Any],
    positional: tuple[str, ...],
    wants_key: bool,
    attempt: Attempt,
) -> Any:
    if attempt.edits:
        edits = {name: _validated(function, name, one) for name, one in attempt.edits.items()}
        edited = (edits.pop(name, one) for name, one in zip(positional, given, strict=False))
        given = *edited, *given[len(positional) :]
        named = named | edits
    if wants_key:
        return function(*given, **named, **{KEY_PARAMETER: attempt.idempotency_key()})
    return function(*given, **named)


def _validated(function: Callable[..., Any], parameter: str, edit: Any) -> Any:
    hint = hint_of(function, parameter)
    return edit if hint is None else values.adapter(hint).validate_python(edit)


def _schema(function: Callable[..., Any], names: list[str]) -> Mapping[str, Any]:
    fields: dict[str, Any] = {}
    for name in names:
        with suppress(Exception):  # A handle has no schema.
            if (hint := hint_of(function, name)) is not None and values.adapter(hint).json_schema():
                fields[f"field_{len(fields)}"] = hint, pydantic.Field(alias=name)
    schema: Mapping[str, Any] = pydantic.create_model("arguments", **fields).model_json_schema()
    return schema


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        parameters = callables.signature(function).parameters.values()
    except (TypeError, ValueError):  # A builtin may have no signature.
        return {}
    return {
        one.name: one.default
        for one in parameters
        if one.default is not one.empty and one.name != KEY_PARAMETER
    }


def ask(approval: Callable[..., Any], offered: dict[str, Any]) -> Any:
    """A function for `needs_approval` takes any of the arguments by name, or one dict of them all."""
    wanted = callables.parameters(approval)[0]
    if len(wanted) == 1 and not wanted.keys() & offered.keys():
        return approval(offered)
    return approval(**{name: offered[name] for name in wanted if name in offered})


def _parameters(function: Callable[..., Any]) -> tuple[tuple[str, ...], frozenset[str]]:
    """The names of those that may be given by position, and of all."""
    inner = function.__func__ if isinstance(function, MethodType) else function
    if type(inner) is FunctionType and not inner.__dict__:
        return _parameters_in(inner.__code__, inner is not function)
    try:
        found = callables.signature(function).parameters
    except (TypeError, ValueError):  # A builtin may have no signature.
        return (), frozenset()
    positional = tuple(name for name, one in found.items() if one.kind < inspect.Parameter.VAR_POSITIONAL)
    takes_any = any(one.kind is one.VAR_KEYWORD for one in found.values())
    return positional, frozenset(found).union(_USUAL_NAMES if takes_any else ())


@lru_cache(4096)
def _parameters_in(code: CodeType, is_method: bool) -> tuple[tuple[str, ...], frozenset[str]]:
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    takes_any = code.co_flags & inspect.CO_VARKEYWORDS
    return names[is_method : code.co_argcount], frozenset(names[is_method:]).union(
        _USUAL_NAMES if takes_any else ()
    )
