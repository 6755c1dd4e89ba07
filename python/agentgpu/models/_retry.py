"""What an HTTP error says about trying again."""

import math
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

MAX_RETRY_AFTER_S = 24 * 60 * 60.0


def may_retry(status: int, headers: Mapping[str, str]) -> bool:
    if (advice := headers.get("x-should-retry")) in ("true", "false"):
        return advice == "true"
    return status in (408, 409, 429) or status >= 500


def retry_after_s(headers: Mapping[str, str]) -> float:
    """The first usable wait in the headers, or 0."""
    standard = headers.get("retry-after", "")
    waits_s = (_number(headers.get("retry-after-ms", "")) / 1000, _number(standard), _seconds_until(standard))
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
