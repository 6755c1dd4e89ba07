"""Charges a shared budget for spend whose run has ended. Its link and event loop may be gone by then."""

import logging
import threading
import time

from agentgpu import _keys
from agentgpu._runs import charges
from agentgpu._runs.control import Control
from agentgpu._spend import Spend
from agentgpu._storage import records, requests
from agentgpu.errors import ClosedError, Error

_log = logging.getLogger("agentgpu")
_RECEIPT_MS = 86_400_000  # Far longer than a request is sent again after a restart.
_CLOSE_PATIENCE_S = 35.0  # A charge gives up on a missing daemon after 30 s.


class LateCharges:
    _threads: list[threading.Thread]

    def __init__(self, control: Control) -> None:
        self._control = control
        self._is_closed = False
        self.after_fork()

    def add(self, account: str, spend: Spend) -> None:
        """Returns at once, since its caller may be an event loop."""
        thread = threading.Thread(target=self._charge, args=[account, spend], name="agentgpu-late-charge")
        thread.daemon = True
        with self._lock:
            if self._is_closed:
                return _warn(account, ClosedError("the runtime was closed"))
            thread.start()
            self._threads = [one for one in self._threads if one.is_alive()] + [thread]
        return None

    def close(self) -> None:
        """Waits for those under way. One that was in native code as the interpreter ended would abort it."""
        with self._lock:
            self._is_closed = True
        deadline = time.monotonic() + _CLOSE_PATIENCE_S
        for thread in self._threads:
            if thread is not threading.current_thread():  # A finalizer may run on any thread.
                thread.join(deadline - time.monotonic())

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._threads = []

    def _charge(self, account: str, spend: Spend) -> None:
        key = _keys.late_charge(records.new_token())
        ((_, charge),) = charges.of_spend(key, "late", [account], spend)
        try:
            self._control.charge(account, charge, (requests.EXPIRE, key, "", b"", _RECEIPT_MS))
        except Error as error:
            _warn(account, error)


def _warn(account: str, error: Error) -> None:
    _log.warning("a late reply could not be charged to %r: %s", _keys.budget_name(account), error)
