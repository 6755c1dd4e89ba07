"""The life of a process that uses the folder. The driver forks it, and gives it orders by signals."""

import asyncio
import faulthandler
import logging
import os
import select
import signal
import threading
import time
import traceback
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from pathlib import Path
from typing import Any, NoReturn

from agentgpu import NoDaemonError, Runtime
from event_log import EventLog
from load import Load

_THREADS = 32
"""More than jobs, so that those which block leave some to answer their approvals."""
_DRIVER = os.pidfd_open(os.getpid())


class Order(IntEnum):
    """Real-time signals, which queue. They are blocked, and so wait until a worker has started."""

    FORK_AND_KEEP_RUNTIME = signal.SIGRTMIN
    FORK_AND_OPEN_RUNTIME = signal.SIGRTMIN + 1
    CLOSE = signal.SIGRTMIN + 2
    """At once, with runs under way."""
    FINISH = signal.SIGRTMIN + 3


SHOW_STACKS = signal.SIGUSR1


def work(folder: Path, log: EventLog) -> None:
    _report_to(log)
    _obey(_open(folder), folder, log)


def audit(folder: Path, log: EventLog, keys: Iterable[str]) -> None:
    _report_to(log)
    with Runtime(folder) as runtime:
        _run(Load(runtime, log).audit(keys))


def live(life: Callable[[], None], log: EventLog) -> NoReturn:
    """A forked process must not return into its parent's frames."""
    threading.Thread(target=_end_with_driver, daemon=True).start()
    try:
        life()
        log.write("exit")
    except BaseException:
        log.write("error", job="process", error=traceback.format_exc())
    finally:
        os._exit(0)


def _end_with_driver() -> None:
    select.select([_DRIVER], [], [])
    os._exit(1)


def _open(folder: Path) -> Runtime:
    """Runs wait for room on a full disk, but a program that is only starting is told."""
    while True:
        try:
            return Runtime(folder)
        except NoDaemonError as error:
            if "exit code 4" not in str(error):
                raise
        time.sleep(0.05)


def _obey(runtime: Runtime, folder: Path, log: EventLog) -> None:
    load = Load(runtime, log)
    thread = threading.Thread(target=_run, args=[load.work()])
    thread.start()
    while (order := Order(signal.sigwait(Order))) not in (Order.CLOSE, Order.FINISH):
        if os.fork() == 0:
            log.write("forked", order=order.name.lower())
            keeps = order is Order.FORK_AND_KEEP_RUNTIME
            live(lambda keeps=keeps: _obey(runtime if keeps else _open(folder), folder, log), log)
    load.is_finishing = True
    if order is Order.FINISH:
        thread.join()
    else:
        log.write("closing")
    load.is_closing = True
    runtime.close()
    thread.join()


def _run(jobs: Coroutine[Any, Any, None]) -> None:
    with asyncio.Runner() as runner:
        runner.get_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        runner.run(jobs)


def _report_to(log: EventLog) -> None:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno >= logging.ERROR:
                log.write("error", job="logging", error=self.format(record))
            elif "waits for approval" not in record.msg:
                log.write("warning", text=self.format(record))

    logging.getLogger().addHandler(Handler())
    threading.excepthook = lambda raised: log.write("error", job="thread", error=repr(raised.exc_value))
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS)
