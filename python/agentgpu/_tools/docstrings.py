"""Takes the descriptions of arguments out of a docstring."""

import re
from collections.abc import Collection
from typing import Literal, TypeAlias

_Style: TypeAlias = Literal["google", "numpy", "sphinx"]

# Where a section is. griffe reads it, but can't give the rest of the docstring back as it was written.
_SECTIONS: dict[_Style, str] = {
    "google": (
        r"^(?:keyword |other )?(?:args|arguments|params|parameters): *\n"
        r"(?=( +))(?:\n*\1(?:\S.*:| +\S).*\n)++(?!\n* )"  # Each line is an item, or goes on with one.
    ),
    "numpy": r"^(?:other )?parameters *\n-{3,} *\n(?:(?!.+\n-{3}).*\n)+",
    "sphinx": r"^:(?:param|parameter|arg|argument|key|keyword|type) .*\n(?:\n* +\S.*\n)*",
}


def split(docstring: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """The docstring without its section on the parameters `names`, and what that says of each."""
    for style, pattern in _SECTIONS.items():
        section = re.compile(pattern, re.IGNORECASE | re.MULTILINE)
        if found := [match[0] for match in section.finditer(docstring + "\n")]:
            described = _parse("\n".join(["Summary.\n", *found]), style)
            if not described or not all(name in names for name in described):
                return docstring, described  # Some of its words would be lost.
            return re.sub(r"\n{3,}", "\n\n", section.sub("", docstring + "\n")).strip(), described
    return docstring, {}


def _parse(text: str, style: _Style) -> dict[str, str]:
    import griffe  # It is slow to import, and many programs never need it.

    return {
        parameter.name: parameter.description.strip()
        for section in griffe.Docstring(text).parse(style, warnings=False)
        if isinstance(section, griffe.DocstringSectionParameters | griffe.DocstringSectionOtherParameters)
        for parameter in section.value
    }
