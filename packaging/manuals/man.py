"""A program's man page, with all its commands."""

import os
import re
import time
from collections.abc import Iterator

from .usage import Argument, Command

SECTIONS = {"agentgpuctl": 1, "agentgpud": 8}
FILES = {
    "/etc/agentgpu/agentgpud.toml": "The settings of the system's service.",
    "/etc/agentgpu/programs/": "Its programs. After a change, run: systemctl reload agentgpu",
    "/run/agentgpu/agentgpu.sock": "Its socket, for the members of the group agentgpu-clients.",
    "/var/lib/agentgpu/": "Its journal.",
    "/usr/share/doc/agentgpu/": "The manual. Start with index.md.",
}
ESCAPES = str.maketrans({"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga", "^": r"\(ha", "~": r"\(ti"})


def text(words: str) -> str:
    escaped = re.sub(r"[^\0-\x7f]", lambda found: rf"\[u{ord(found[0]):04X}]", words.translate(ESCAPES))
    return re.sub(r"(?m)^\.", r"\\&.", escaped)


def sentence(words: str) -> str:
    return text(words.removesuffix(".") + ".")


def entry(argument: Argument) -> Iterator[str]:
    label = ", ".join(rf"\fB{text(name)}\fR" for name in argument.names)
    value = "|".join(argument.choices) or argument.value
    if value and value not in argument.names:
        label += rf" \fI{text(value)}\fR"
    yield from (".TP", label + (" ..." if argument.repeats else ""))
    bounds = argument.bounds and f"From {argument.bounds}"
    default = argument.default and f"Default: {argument.default}"
    yield from map(sentence, filter(None, (argument.description, bounds, default, argument.relations)))


def verbatim(lines: list[str]) -> list[str]:
    return [".PP", ".RS 4", ".EX", *map(text, lines), ".EE", ".RE"] if lines else []


def notes(command: Command) -> Iterator[str]:
    for note in command.notes:
        yield from (".PP", text(note))


def subsection(command: Command, common: list[Argument]) -> Iterator[str]:
    yield from (f".SS {text(command.usage)}", sentence(command.summary))
    for argument in command.positionals + command.options:
        if argument not in common:
            yield from entry(argument)
    yield from notes(command)
    if not command.commands:
        yield from verbatim(command.examples)


def body(program: Command) -> Iterator[str]:
    name, summary = program.name, program.summary
    yield from (".SH NAME", rf"{name} \- {text(summary[0].lower() + summary[1:].removesuffix('.'))}")
    yield from (".SH SYNOPSIS", rf"\fB{name}\fR{text(program.usage.removeprefix(name))}")
    yield from (".SH DESCRIPTION", sentence(summary), *notes(program), ".SH OPTIONS")
    for option in program.options:
        yield from entry(option)
    if program.commands:
        yield ".SH COMMANDS"
        for command in list(program.walk())[1:]:
            yield from subsection(command, program.options)
    elif program.examples:
        yield from (".SH EXAMPLES", *verbatim(program.examples))
    yield ".SH FILES"
    for path, purpose in FILES.items():
        yield from (".TP", f".I {text(path)}", text(purpose))
    yield ".SH SEE ALSO"
    yield from (f".BR {other} ({section})" for other, section in SECTIONS.items() if other != name)


def page(program: Command, version: str) -> str:
    date = time.strftime("%Y-%m-%d", time.gmtime(int(os.environ.get("SOURCE_DATE_EPOCH", time.time()))))
    title = f'.TH {program.name.upper()} {SECTIONS[program.name]} {date} "{version}" "agentgpu manual"'
    return "\n".join([title, ".nh", ".ad l", *body(program), ""])
