"""examples/python/service, under load and in a browser, while its workers are replaced and killed."""

import faulthandler
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
from agentgpu import Budget, Runtime
from playwright.sync_api import expect
from scripted import PATIENCE_S, outcomes, sessions, until

EXAMPLE = Path(__file__).parents[2] / "examples" / "python" / "service"
DEPLOYS = int(os.environ.get("AGENTGPU_DEPLOYS", "2"))
CUSTOMERS = 20
NUMBERED = ["UserMessage", "Reply", "ToolResult", "Reply", "ToolResult", "Reply", "Result"]


class Uvicorn:
    def __init__(self, folder, listener):
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._log = folder / "log"
        flags = ["--workers=2", f"--fd={listener.fileno()}", f"--timeout-worker-healthcheck={PATIENCE_S}"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "uvicorn",
                    "app:app",
                    f"--app-dir={EXAMPLE}",
                    "--no-access-log",
                    *flags,
                ],
                cwd=folder,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        self._gone = set()

    @property
    def log(self):
        return self._log.read_text()

    def workers(self):
        """Those that are ready, oldest first. None while one is starting or stopping."""
        log = self.log
        started = re.findall(r"Started server process \[(\d+)\]", log)
        living = [int(pid) for pid in started if f"Finished server process [{pid}]" not in log]
        living = [pid for pid in living if pid not in self._gone]
        return living if len(living) == 2 and log.count("startup complete") == len(started) else None

    def restart(self):
        old = set(until(self.workers))
        self.process.send_signal(signal.SIGHUP)
        until(lambda: not old & set(self.workers() or old))

    def kill_oldest(self):
        """It runs the private daemon as often as not, which then goes too."""
        self._gone.add(oldest := until(self.workers)[0])
        os.kill(oldest, signal.SIGKILL)
        until(self.workers)


@contextmanager
def running(folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        uvicorn = Uvicorn(folder, listener)
        try:
            until(uvicorn.workers)
            yield uvicorn
            uvicorn.process.terminate()
            uvicorn.process.wait(PATIENCE_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(uvicorn.process.pid, signal.SIGKILL)
            uvicorn.process.wait()
            print(uvicorn.log)


def persist(request):
    deadline = time.monotonic() + PATIENCE_S
    while True:
        with suppress(httpx2.TransportError):
            if result := request():
                return result
        assert time.monotonic() < deadline
        time.sleep(0.05)


def ask_for_refund(http, key, order):
    """Does what the page does, and returns the numbered steps as they came."""
    ticket, steps, draft = f"/tickets/{key}", [], []

    def put(url, body):
        persist(lambda: http.put(url, json=body).raise_for_status())

    def follow():
        with http.stream("GET", f"{ticket}/steps", headers={"Last-Event-ID": str(len(steps))}) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("id: "):
                    number = int(line[4:])
                elif line.startswith("data: ") and hear(number, json.loads(line[6:])):
                    return True
        return False

    def hear(number, step):
        if step["kind"] == "Approval":
            put(f"{ticket}/approvals/{step['id']}", {"approve": True})
        elif step["kind"] == "TextDelta":
            draft.append(step["text"])
        else:
            assert step["kind"] != "Reply" or step["text"].startswith("".join(draft))
            draft.clear()
        if step["kind"] in NUMBERED:
            steps.append(step)
        assert number == len(steps)
        return step["kind"] == "Result"

    put(ticket, {"text": f"Order {order} is broken."})
    persist(follow)
    return steps


@contextmanager
def under_load(url, orders):
    """Gives the steps of each ticket by its key and order, once the block has ended."""
    seen, stop = {}, threading.Event()

    def customer(tenant):
        with httpx2.Client(base_url=url, timeout=PATIENCE_S, trust_env=False) as http:
            while not stop.is_set():
                key = f"tenant-{tenant}/{(order := next(orders))}"
                seen[key, order] = ask_for_refund(http, key, order)

    with ThreadPoolExecutor(CUSTOMERS) as pool:
        customers = [pool.submit(customer, tenant) for tenant in range(CUSTOMERS)]
        try:
            yield seen
        finally:
            stop.set()
        for one in customers:
            one.result()


def refund_in_browser(page, order, meanwhile):
    page.get_by_label("Message").fill(f"<b>Order</b> {order} is broken.")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#approval")).to_contain_text(f'"order": {order}')
    meanwhile()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("li.Result")).to_have_text("done")
    steps = page.locator("li").evaluate_all(
        "all => all.map(li => ({kind: li.className, text: li.textContent}))"
    )
    return {(page.url.partition("#")[2], order): steps}


def judge(runtime, folder, seen):
    """Returns how the refunds have ended."""
    paid = Counter(json.loads(line)["order"] for line in (folder / "refunds.jsonl").read_text().splitlines())
    endings = Counter()
    for (key, order), steps in seen.items():
        run = runtime.get(key)
        assert run.ending == "done", run.reason
        assert [step["kind"] for step in steps] == NUMBERED
        assert all(
            step["text"].endswith(stored.text) for step, stored in zip(steps, run.messages, strict=False)
        )
        looked_up, refunded = outcomes(run)
        assert looked_up == "succeeded" and paid[order] in ((1,) if refunded == "succeeded" else (0, 1))
        endings[refunded] += 1
    return endings


def test_rolling_restarts_fail_nothing_and_kills_lose_or_double_no_step(tmp_path, browser):
    if "AGENTGPU_DEPLOYS" in os.environ:
        faulthandler.cancel_dump_traceback_later()  # It may take longer than any other test is given.
    orders, seen = itertools.count(1), {}
    with running(tmp_path) as uvicorn, browser() as page:
        page.goto(uvicorn.url)
        page.evaluate(
            "new MutationObserver(() => window.drafted ||= draft.textContent).observe(draft, {childList: 1})"
        )
        for fault in uvicorn.restart, uvicorn.kill_oldest:
            with under_load(uvicorn.url, orders) as by_load:
                in_browser = {}
                for _ in range(DEPLOYS):
                    in_browser |= refund_in_browser(page, next(orders), fault)
            seen[fault] = by_load | in_browser
        assert "Let me look that order up.".startswith(page.evaluate("drafted"))
        assert sum(url.endswith("/steps") for url in page.requested) >= 3 * DEPLOYS  # It has reconnected.
        page.reload()
        expect(page.locator("li")).to_have_count(len(NUMBERED))

    with Runtime(tmp_path / "state") as runtime:
        restarted, killed = (judge(runtime, tmp_path, tickets) for tickets in seen.values())
        print(f"{DEPLOYS} restarts: {dict(restarted)}; {DEPLOYS} kills: {dict(killed)}")
        assert restarted.keys() == {"succeeded"} and killed.keys() <= {"succeeded", "unknown"}
        assert not sessions(runtime, "tool_loop") and not sessions(runtime, "tool_call")
        assert runtime.balance(Budget("daily/acme", tokens=1_000_000, reserve=1000, per="day")).spent > 0
    assert [line for line in uvicorn.log.splitlines() if not line.startswith("INFO:")] == []
