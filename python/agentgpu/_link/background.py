"""The event loop for runs whose callers have none, or block."""

import asyncio
import threading
from contextlib import suppress

from agentgpu._link.link import UNWIND_S


class BackgroundLoop:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="agentgpu", daemon=True)
        self._is_stopping = False
        is_running = threading.Event()
        self.loop.call_soon(is_running.set)
        self._thread.start()
        is_running.wait()

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self._stop)
        if self._thread is not threading.current_thread():
            self._thread.join(UNWIND_S + 1)

    def _stop(self) -> None:
        self._is_stopping = True
        self.loop.stop()

    def _serve(self) -> None:
        loop = self.loop
        while not self._is_stopping:  # A tool may stop the loop, or exit in a callback.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()
        # Tools that were cancelled get to clean up, and models to close their connections.
        if tasks := asyncio.all_tasks(loop):
            loop.run_until_complete(asyncio.wait(tasks, timeout=UNWIND_S))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
