"""A completion for fish."""

from collections.abc import Iterator

from .usage import Argument, Command


def quote(words: str) -> str:
    return "'" + words.replace("\\", "\\\\").replace("'", "\\'") + "'"


def condition(command: Command) -> str:
    tests = [f"__fish_seen_subcommand_from {word}" for word in command.words[1:]]
    if command.commands:
        tests.append("not __fish_seen_subcommand_from " + " ".join(child.name for child in command.commands))
    return f" -n {quote('; and '.join(tests))}" if tests else ""


def value_of(argument: Argument) -> str:
    if argument.choices:
        return f" -f -a {quote(' '.join(argument.choices))}"
    return " -F" if argument.is_path else " -f"


def rules(command: Command) -> Iterator[str]:
    for option in command.options:
        names = "".join(f" -l {name[2:]}" if name[1] == "-" else f" -s {name[1:]}" for name in option.names)
        yield names + (f" -r{value_of(option)}" if option.value else "") + f" -d {quote(option.description)}"
    yield from map(value_of, command.positionals)
    yield from (f" -a {child.name} -d {quote(child.summary)}" for child in command.commands)


def completion(program: Command) -> str:
    start = f"complete -c {program.name}"
    lines = [start + condition(command) + rule for command in program.walk() for rule in rules(command)]
    return "\n".join([f"# Made from the options of {program.name}.", f"{start} -f", *lines, ""])
