"""How this machine joins a cluster, and where the processes that join it alike find their daemon."""

import hmac
import os
import secrets
import socket
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agentgpu import _urls
from agentgpu.errors import InvalidError, NoDaemonError

URL_VARIABLE = "AGENTGPU_CLUSTER"
# As in daemon/settings/cluster_flags.cpp and client/reconnector.cpp.
_LEASE_MS_MIN, _LEASE_MS_MAX = 200, 60_000
_RECONNECT_MS = 3_600_000
_TRUTHS = {"": False, "0": False, "false": False, "1": True, "true": True}


@dataclass(frozen=True, slots=True)
class Cluster:
    url: str = field(repr=False)
    flags: tuple[str, ...]

    @staticmethod
    def of(
        url: str,
        namespace: str | None = None,
        advertise: str | None = None,
        never_lead: bool | None = None,
        lease: float | None = None,
    ) -> "Cluster":
        """An option that is None comes from the environment. The daemon checks the texts."""
        if "\0" in url:
            raise InvalidError("the cluster's URL has a NUL character")
        flags = [
            *_text_flag("namespace", namespace),
            *_text_flag("advertise", advertise),
            *_lease_flag(lease),
        ]
        return Cluster(url, (*flags, *_never_lead_flag(never_lead)))

    @staticmethod
    def from_environment(*options: Any) -> "Cluster | None":
        if not (text := os.environ.get(URL_VARIABLE)):
            return None
        if (url := _urls.cluster_url(text)) is None:
            raise InvalidError(f"${URL_VARIABLE} must begin with postgresql://")
        return Cluster.of(url, *options)

    def folder(self) -> Path:
        """Its name is keyed with a secret, since errors show it, and a plain hash would betray a password."""
        home = _home()
        for_libpq = sorted(item for item in os.environ.items() if item[0].startswith("PG"))
        identity = ascii((self.url, self.flags, for_libpq, socket.gethostname()))
        return home / hmac.new(_secret_in(home), identity.encode(), "sha256").hexdigest()[:20]


def has_no_leader(error: NoDaemonError) -> bool:
    """Whether that is the refusal of a cluster's daemon, in daemon/cluster/gateway.cpp."""
    return "the cluster has no leader" in str(error)


def patience_s() -> float:
    """For a takeover, or an outage of the database."""
    text = os.environ.get("AGENTGPU_RECONNECT_MS", "")
    return (int(text) if text.isdecimal() else _RECONNECT_MS) / 1000


def _text_flag(name: str, value: str | None) -> list[str]:
    if value is None:
        value = os.environ.get(f"AGENTGPU_{name.upper()}") or None
    elif not isinstance(value, str) or not value or "\0" in value:
        raise InvalidError(f"`{name}` is a text that is not empty, unlike {value!r:.80}")
    return [] if value is None else [f"--{name}={value}"]


def _never_lead_flag(never_lead: bool | None) -> list[str]:
    if never_lead is None:
        text = os.environ.get("AGENTGPU_NEVER_LEAD", "")
        if (never_lead := _TRUTHS.get(text.lower())) is None:
            raise InvalidError(f"$AGENTGPU_NEVER_LEAD is 1, true, 0 or false, not {text!r:.80}")
    elif not isinstance(never_lead, bool):
        raise InvalidError(f"`never_lead` is True or False, not {never_lead!r:.80}")
    return ["--never-lead"] if never_lead else []


def _lease_flag(lease: float | None) -> list[str]:
    if lease is not None:
        is_number = isinstance(lease, int | float) and not isinstance(lease, bool)
        if not (is_number and _LEASE_MS_MIN <= lease * 1000 <= _LEASE_MS_MAX):
            bounds = f"{_LEASE_MS_MIN / 1000:g} to {_LEASE_MS_MAX / 1000:g}"
            raise InvalidError(f"`lease` is {bounds} seconds, not {lease!r:.80}")
        return [f"--lease-ms={round(lease * 1000)}"]
    if not (text := os.environ.get("AGENTGPU_LEASE_MS")):
        return []
    if not (text.isdecimal() and _LEASE_MS_MIN <= int(text) <= _LEASE_MS_MAX):
        raise InvalidError(f"$AGENTGPU_LEASE_MS is {_LEASE_MS_MIN} to {_LEASE_MS_MAX}, not {text!r:.80}")
    return [f"--lease-ms={int(text)}"]


def _home() -> Path:
    user, runtime = os.geteuid(), os.environ.get("XDG_RUNTIME_DIR", "")
    if os.path.isdir(runtime) and os.stat(runtime).st_uid == user:
        home = Path(runtime, "agentgpu-clusters").absolute()
    else:
        home = Path(tempfile.gettempdir(), f"agentgpu-clusters-{user}")
    with suppress(FileExistsError):
        home.mkdir(mode=0o700)
    status = home.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != user or status.st_mode & 0o077:
        raise NoDaemonError(
            f"{home} must be a folder that only this user can open; remove it, or set $XDG_RUNTIME_DIR"
        )
    return home


def _secret_in(home: Path) -> bytes:
    """A link is made in one step, with its text, so all who race get the same."""
    with suppress(FileExistsError):
        os.symlink(secrets.token_hex(32), home / "secret")
    return os.fsencode(os.readlink(home / "secret"))
