"""What counts as a provider's 429, and the rate that stands in for a `Rate` after one."""

import hashlib
import re
from dataclasses import dataclass

from agentgpu import _keys
from agentgpu.errors import ModelError
from agentgpu.messages import Model

PAUSE_MAX_MS = 5000
"""Without a `Rate`, nobody has said that a model's runs share one limit. So the others try again soon."""
_LASTS_MS = 60_000
_WORDS = re.compile(r"\b429\b|rate.?limit|too many requests", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class ModelPace:
    """A rate with no limits of its own, which ends a while after its model's last 429."""

    name: str
    _key: str

    @staticmethod
    def of(model: Model, agent: str) -> "ModelPace":
        """Its key is the same in each process that has the model."""
        name, identity = getattr(model, "_pace", None) or _named(model, agent)
        digest = hashlib.blake2b(ascii((name, identity)).encode(), digest_size=8).hexdigest()
        shown = re.sub(r"[^\w.:-]", "_", name[-60:], flags=re.ASCII)
        return ModelPace(name, _keys.shared("model", f"{shown}-{digest}"))

    @property
    def _terms(self) -> dict[str, int]:
        return {}

    @property
    def _vars(self) -> dict[str, int]:
        return {"temporary": 1, "lapse_ms": _LASTS_MS}


def is_rate_limit(error: BaseException, words: str) -> bool:
    if not isinstance(error, ModelError) or not getattr(error, "retry", True):
        return False
    if (status := getattr(error, "status", None)) is not None:
        return bool(status == 429)
    return bool(getattr(error, "retry_after", 0) or _WORDS.search(words))


def _named(model: Model, agent: str) -> tuple[str, str]:
    """Closures and objects of one name may be different models, so they are told apart by their agent."""
    name = str(getattr(model, "__qualname__", ""))
    if name.isidentifier():
        return name, str(getattr(model, "__module__", ""))
    return name or type(model).__qualname__, agent
