"""A completion for zsh, with a function for each command."""

import re
from collections.abc import Iterator
from shlex import quote

from .usage import Argument, Command


def escaped(words: str) -> str:
    return re.sub(r"([\\\[\]:])", r"\\\1", words)


def value_of(argument: Argument) -> str:
    action = f"({' '.join(argument.choices)})" if argument.choices else "_files" if argument.is_path else " "
    return f":{escaped(argument.value)}:{action}"


def specifications(command: Command) -> Iterator[str]:
    for option in command.options:
        repeats, description = "*" * option.repeats, f"[{escaped(option.description)}]"
        for name in option.names:
            yield repeats + name + (f"={description}{value_of(option)}" if option.value else description)
    for positional in command.positionals:
        yield "*" * positional.repeats + value_of(positional)
    if command.commands:
        yield from (":command:->command", "*::argument:->argument")


def function(command: Command) -> str:
    name = "_" + "_".join(command.words)
    arguments = " \\\n    ".join(map(quote, specifications(command)))
    if not command.commands:
        return f"{name}() {{\n  _arguments \\\n    {arguments}\n}}\n"
    commands = "\n    ".join(quote(f"{child.name}:{child.summary}") for child in command.commands)
    return f"""{name}() {{
  local curcontext=$curcontext state state_descr line
  local -A opt_args
  local commands=(
    {commands}
  )
  _arguments -C \\
    {arguments} && return
  case $state in
    command) _describe command commands ;;
    argument) (( $+functions[{name}_$words[1]] )) && {name}_$words[1] ;;
  esac
}}
"""


def completion(program: Command) -> str:
    head = f"#compdef {program.name}\n# Made from the options of {program.name}.\n"
    return "\n".join([head, *map(function, program.walk()), f'_{program.name} "$@"\n'])
