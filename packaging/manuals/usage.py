"""Reads a program's commands and options from the JSON that its --option-tree prints."""

import json
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Argument:
    """An option, or with a name that has no dash, a positional."""

    names: list[str]
    description: str
    value: str  # Such as FILE. Empty for a flag.
    choices: list[str]
    bounds: str
    default: str
    is_required: bool
    repeats: bool
    relations: str

    @property
    def is_path(self) -> bool:
        return bool(re.search(r"PATH|FILE|FOLDER|DIR|PROGRAM|TRACE", self.value))


@dataclass
class Command:
    words: tuple[str, ...]
    summary: str
    positionals: list[Argument]
    options: list[Argument]
    commands: list["Command"]
    examples: list[str]
    notes: list[str]

    @property
    def name(self) -> str:
        return self.words[-1]

    @property
    def usage(self) -> str:
        parts = [*self.words, "[OPTIONS]"]
        for positional in self.positionals:
            name = positional.value + "..." * positional.repeats
            parts.append(name if positional.is_required else f"[{name}]")
        return " ".join(parts + ["[SUBCOMMAND]"] * bool(self.commands))

    def walk(self) -> Iterator["Command"]:
        yield self
        for command in self.commands:
            yield from command.walk()


def output_of(program: Path, *arguments: str) -> str:
    return subprocess.check_output([program, *arguments], encoding="utf-8")


def split_type(text: str) -> tuple[str, list[str], str]:
    """The value's name, its choices and its bounds.

    CLI11 tells of an option's checks only in its type, as in "TEXT:{a,b}" and "UINT:INT in [1 - 9]".
    """
    name = re.split(r":(?!\])", text)[0]  # A colon starts a check, except in [HOST:]PORT.
    choices = re.search(r"\{(.*)\}", text)
    bounds = re.search(r"\[(\S+) - (\S+)\]", text)
    return name, choices[1].split(",") if choices else [], f"{bounds[1]} to {bounds[2]}" if bounds else ""


def argument_of(option: dict[str, Any]) -> Argument:
    value, choices, bounds = split_type("" if option["is_flag"] else option["type"])
    relations = [f"{key.title()}: {' '.join(option[key])}" for key in ("needs", "excludes") if option[key]]
    return Argument(
        names=option["names"],
        description=option["description"],
        value=option["names"][0] if option["is_positional"] else value,
        choices=choices,
        bounds=bounds,
        default="" if option["is_flag"] else option["default"],
        is_required=option["is_required"],
        repeats=option["repeats"],
        relations=" ".join(relations),
    )


def command_of(tree: dict[str, Any], *parents: str) -> Command:
    words = (*parents, tree["name"])
    examples: list[str] = []
    notes = []
    for paragraph in filter(None, tree["footer"].strip().split("\n\n")):
        if paragraph.startswith("Example"):
            examples += [line.strip() for line in paragraph.splitlines()[1:]]
        else:
            notes.append(paragraph)
    return Command(
        words=words,
        summary=tree["description"],
        positionals=[argument_of(option) for option in tree["options"] if option["is_positional"]],
        options=[argument_of(option) for option in tree["options"] if not option["is_positional"]],
        commands=[command_of(child, *words) for child in tree["commands"]],
        examples=examples,
        notes=notes,
    )


def read_command(program: Path) -> Command:
    return command_of(json.loads(output_of(program, "--option-tree")))
