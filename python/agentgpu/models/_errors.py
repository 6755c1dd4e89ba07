"""What a server's error says: its cause, whether to try again, and when."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from agentgpu.errors import ModelError
from agentgpu.models._history import at

MAX_RETRY_AFTER_S = 24 * 60 * 60.0

_TOO_LARGE = "Request too large"  # A 429 of OpenAI or Groq, for more tokens than a whole minute allows.

# These match an error's `code` or `type`.
_OUT_OF_CREDIT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|billing_error|.*_(spend|usage)_limit_(exceeded|reached)"
)
_FILTERED = re.compile(r"content_filter|.*_policy(_violation)?")
_BAD_REQUEST = re.compile(
    r"(invalid|image|unsupported)_.*|context_length_exceeded|(authentication|permission|not_found)_error"
)


class ReportedError(ModelError):
    """An HTTP error, or without a `status` an error inside a 200 or a stream."""

    def __init__(
        self, body: Any, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        headers = headers or {}
        if isinstance(body, list) and body:  # Gemini wraps it in one.
            body = body[0]
        error = at(body, "error") or body
        self.message = _message(error)
        self._codes = at(error, "code"), at(error, "type"), at(error, "details", "error_code")
        self.is_refusal = self._has_code(_FILTERED)
        is_hopeless = self._has_code(_OUT_OF_CREDIT) or self.message.startswith(_TOO_LARGE)
        super().__init__(
            f"HTTP {status}: {self.message}" if status else f"the server reports an error: {self.message}",
            retry=self._may_retry(status, headers) and not is_hopeless,
            retry_after=retry_after_s(headers) or _wait_in_body_s(error),
            status=status,
        )

    def _has_code(self, pattern: re.Pattern[str]) -> bool:
        return any(isinstance(code, str) and pattern.fullmatch(code) for code in self._codes)

    def _may_retry(self, http_status: int | None, headers: Mapping[str, str]) -> bool:
        if (advice := headers.get("x-should-retry")) in ("true", "false"):
            return advice == "true"
        status = http_status or self._codes[0]  # OpenRouter, vLLM and llama.cpp give a status as the code.
        if http_status or (isinstance(status, int) and 400 <= status < 600):
            return bool(status in (408, 409, 429) or status >= 500)
        return not self._has_code(_BAD_REQUEST)


def retry_after_s(headers: Mapping[str, str]) -> float:
    """The first usable wait in the headers, or 0."""
    standard = headers.get("retry-after", "")
    return _usable(
        _number(headers.get("retry-after-ms", "")) / 1000, _number(standard), _seconds_until(standard)
    )


def _message(error: Any) -> str:
    message = str(at(error, "message") or error or "no cause is given")
    raw = at(error, "metadata", "raw")  # OpenRouter's own message is only "Provider returned error".
    return f"{message}: {raw}" if raw else message


def _wait_in_body_s(error: Any) -> float:
    """From Google's RetryInfo, also inside the text of an error that a gateway passes on, or from words."""
    text = str(error)
    if found := re.search(r"retryDelay\W+([\d.]+)s", text):
        return _usable(_number(found[1]))
    if found := re.search(
        r"(?:try again|retry) in (?:(\d+)h)?(?:(\d+)m(?!s))?(?:([\d.]+) ?(ms|s))?", text, re.I
    ):
        hours, minutes, rest = (_number(part or "") for part in found.groups()[:3])
        return _usable(3600 * hours + 60 * minutes + (rest / 1000 if found[4] == "ms" else rest))
    return 0.0


def _usable(*waits_s: float) -> float:
    return next((min(wait_s, MAX_RETRY_AFTER_S) for wait_s in waits_s if 0 < wait_s < math.inf), 0.0)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return 0.0


def _seconds_until(http_date: str) -> float:
    try:
        fields = parsedate_tz(http_date)
        return mktime_tz(fields) - time.time() if fields else 0.0
    except (ValueError, OverflowError):
        return 0.0
