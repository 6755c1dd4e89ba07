"""Tells a cluster's URL from a path. A URL may hold a password, so no error here shows one."""

import os
import re

from agentgpu.errors import InvalidError

# SQLAlchemy names a driver after the plus.
_POSTGRESQL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
# A `Path` drops the second slash. The last form is libpq's other way to name a database.
_NO_PATH = re.compile(r"\w://|^\W*postgres(?:ql)?(?:\+\w+)?:/|^\s*\w+=.*\s(?:host|dbname|user|password)=")


def cluster_url(place: object) -> str | None:
    """As libpq takes it, if that is a URL of PostgreSQL's."""
    if not isinstance(place, str) or not (scheme := _POSTGRESQL.match(text := place.strip())):
        return None
    return "postgresql://" + text[scheme.end() :]


def checked_path(path: str | os.PathLike[str], what: str, advice: str) -> str:
    if _NO_PATH.search(os.fsdecode(path)):
        raise InvalidError(f"{what} is a path, and not a URL or a connection string; {advice}")
    return os.fspath(path)
