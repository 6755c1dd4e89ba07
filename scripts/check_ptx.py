#!/usr/bin/env python3
"""Checks that a kernel's PTX touches host memory only in ways that are sound over PCIe."""

import argparse
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

# Comments and strings, which may hold anything.
INERT = re.compile(r'//[^\n]*|/\*.*?\*/|"[^"\n]*"', re.DOTALL)
# A dot before the opcode would make it a qualifier, as in `bar.red.popc`.
MEMORY_INSTRUCTION = re.compile(r"(?<![\w.$%])(ldu?|st|atom|red|fence|membar)((?:\.[\w:]+)+)")


@dataclass(frozen=True)
class Instruction:
    line: int
    opcode: str
    qualifiers: tuple[str, ...]

    def has(self, *qualifiers: str) -> bool:
        """Order is ignored: libcu++ writes `atom.add.relaxed.sys`, and nvcc `atom.global.sys.add`."""
        return all(qualifier in self.qualifiers for qualifier in qualifiers)

    def __str__(self) -> str:
        return f"line {self.line}: {'.'.join((self.opcode, *self.qualifiers))}"


@dataclass(frozen=True)
class Rule:
    subject: str
    reason: str
    matches: Callable[[Instruction], bool]
    least: int = 0
    most: int | None = None

    def allows(self, count: int) -> bool:
        return count >= self.least and (self.most is None or count <= self.most)

    def wanted(self) -> str:
        return f"at least {self.least}" if self.most is None else f"exactly {self.most}"


def is_full_system_fence(i: Instruction) -> bool:
    return i.has("sys") and (i.opcode == "membar" or (i.opcode == "fence" and i.has("sc")))


def is_slot_load(i: Instruction) -> bool:
    is_vector = i.has("v2") or i.has("v4")
    is_fresh = i.has("volatile") or i.has("relaxed", "sys")
    return i.opcode == "ld" and is_vector and is_fresh and not i.has("shared") and not i.has("local")


RULES = (
    Rule(
        "read-modify-writes at system scope",
        "PCIe makes only loads and stores atomic; an atomic store of a byte also compiles to one",
        lambda i: i.opcode in ("atom", "red") and i.has("sys"),
        most=0,
    ),
    Rule(
        "non-coherent loads",
        "they may return stale data; look for `const __restrict__` or `__ldg`",
        lambda i: i.opcode == "ldu" or (i.opcode == "ld" and i.has("nc")),
        most=0,
    ),
    Rule(
        "sequentially consistent system fences",
        "parking needs one, and any other slows a round; look for an atomic with the default order",
        is_full_system_fence,
        least=1,
        most=1,
    ),
    Rule(
        "acquires at system scope",
        "the input ring, the decision ring and the log each have an index to read before their slots",
        lambda i: i.opcode in ("ld", "fence") and i.has("acquire", "sys"),
        least=3,
    ),
    Rule(
        "release stores at system scope",
        "a ring's index must be written after its slots",
        lambda i: i.opcode == "st" and i.has("release", "sys"),
        least=1,
    ),
    Rule(
        "volatile or system-scope vector loads",
        "slots must come from the host itself, 16 bytes a lane",
        is_slot_load,
        least=1,
    ),
)


def memory_instructions(ptx: str) -> Iterator[Instruction]:
    code = INERT.sub(lambda inert: " " + "\n" * inert[0].count("\n"), ptx)
    for number, line in enumerate(code.split("\n"), start=1):
        for opcode, qualifiers in MEMORY_INSTRUCTION.findall(line):
            yield Instruction(number, opcode, tuple(qualifiers.split(".")[1:]))


def check(ptx: str) -> bool:
    """Prints each rule's count, and returns whether all of them hold."""
    instructions = list(memory_instructions(ptx))
    sound = True
    for rule in RULES:
        found = list(filter(rule.matches, instructions))
        if rule.allows(len(found)):
            print(f"ok     {len(found)} {rule.subject}")
            continue
        sound = False
        print(f"FAILED {len(found)} {rule.subject}, wanted {rule.wanted()}: {rule.reason}")
        for instruction in found[:10]:
            print(f"       {instruction}")
    return sound


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the kernel's PTX, for one architecture")
    path = parser.parse_args().file
    try:
        ptx = path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {path}: {error}")
    return 0 if check(ptx) else 1


if __name__ == "__main__":
    sys.exit(main())
