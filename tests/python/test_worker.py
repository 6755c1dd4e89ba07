"""Workers, against a real daemon."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from agentgpu._daemon.discovery import Daemon
from agentgpu.client import Client
from agentgpu.errors import ClosedError, InvalidError
from agentgpu.worker import Worker
from scripted import ctl

PATIENCE = 60

JOB = """
name = "job"
start = "working"

[vars]
parts = 1
sum = 0
failures = 0

[events]
made = ["amount"]
failed = []
unheard = ["noise"]

[states.working]
call = "make"
count = "parts"
args = { parts = "parts" }
queue = "makers"
rules = [
  { on = "made", set = { sum = "sum + event.amount" } },
  { on = "failed", set = { failures = "failures + 1" } },
  { when = "pending == 0", goto = "done" },
]

[states.done]
final = true
args = { sum = "sum", failures = "failures" }
"""

ORDERS = """
name = "orders"
start = "idle"
vars = { amount = 0 }
events = { order = ["amount"], made = [] }

[states.idle]
rules = [{ on = "order", set = { amount = "event.amount" }, goto = "making" }]

[states.making]
call = "make"
args = { amount = "amount" }
queue = "makers"
rules = [{ on = "made", goto = "idle" }]
"""


@pytest.fixture
def daemon(daemon):
    daemon.load("job.toml", JOB)
    return daemon


@pytest.fixture
def client(daemon):
    with Client(daemon) as connected:
        yield connected


@pytest.fixture
def start(daemon):
    """Runs a worker in a thread, and gives it with the future of its `run`."""
    workers = []

    def start_one(handler, **options):
        workers.append(Worker("makers", handler, socket=daemon.socket, **options))
        return workers[-1], pool.submit(workers[-1].run)

    with ThreadPoolExecutor(4) as pool:
        yield start_one
        for worker in workers:
            worker.stop()


def result_of(client):
    while batch := client.wait(PATIENCE):
        if ended := batch.where(final=True):
            return ended[0].values
    raise AssertionError("the session never ended")


def make(work):
    return "made", {"amount": work.index + 1}


async def make_async(work):
    await asyncio.sleep(0)
    return make(work)


class MakesAsync:
    async def __call__(self, work):
        return make(work)


@pytest.mark.parametrize("handler", [make, make_async, MakesAsync()])
def test_a_handler_answers_every_copy(client, start, handler):
    worker, run = start(handler, capacity=3)
    client.open("a", "job", {"parts": 200})
    assert result_of(client) == {"sum": 200 * 201 // 2, "failures": 0}
    worker.stop()
    assert run.result(PATIENCE) is None


def test_work_says_what_to_do(client, start):
    seen = []
    start(lambda work: seen.append(work) or "made")
    for _ in range(2):
        client.open("é", "job", {"parts": 2})
        result_of(client)
        client.close("é")
    described = [(w.key, w.program, w.effect, w.args, w.index, w.count, w.redelivered) for w in seen]
    assert described == [("é", "job", "make", {"parts": 2}, index, 2, False) for index in (0, 1, 0, 1)]
    assert len({work.idempotency_key for work in seen}) == 4


def test_after_a_restore_only_the_same_work_gets_a_used_key(tmp_path):
    def key_of_order(folder, amount):
        def note(work):
            seen.append(work)
            worker.stop()
            return "made"

        seen = []
        with Daemon(folder=folder) as daemon, Client(daemon) as client:
            client.event("a", "order", {"amount": amount})
            worker = Worker("makers", note, socket=daemon)
            worker.run()
        return seen[0].idempotency_key

    with Daemon(folder=tmp_path / "state") as daemon, Client(daemon) as client:
        daemon.load("orders.toml", ORDERS)
        client.open("a", "orders", keep=True)
        assert client.wait(PATIENCE)[0].status == "applied"
    for copy in "same", "other":
        ctl("--folder", tmp_path / "state", "backup", tmp_path / copy)
    used = key_of_order(tmp_path / "state", 5)
    assert key_of_order(tmp_path / "same", 5) == used != key_of_order(tmp_path / "other", 6)


def test_as_many_run_at_once_as_the_capacity_and_a_stop_finishes_them(client, start):
    entered, release, later = queue.Queue(), threading.Event(), []

    def hold(work):
        entered.put(work.index)
        assert release.wait(PATIENCE)
        return make(work)

    worker, run = start(hold, capacity=3)
    client.open("a", "job", {"parts": 5})
    assert {entered.get(timeout=PATIENCE) for _ in range(3)} == {0, 1, 2}
    worker.stop()
    with pytest.raises(TimeoutError):
        run.result(0.3)
    release.set()
    run.result(PATIENCE)

    start(lambda work: later.append((work.index, work.redelivered)) or make(work))
    assert result_of(client) == {"sum": 15, "failures": 0}
    assert later == [(3, False), (4, False)] and entered.empty()


def raising(error):
    def handler(work):
        raise error

    return handler


@pytest.mark.parametrize(
    "handler", [raising(KeyError("k")), raising(StopIteration()), lambda work: ("made", {"amount": 0.5})]
)
def test_a_failure_is_answered_and_frees_its_place(client, start, caplog, handler):
    _, run = start(handler, failure="failed")
    client.open("a", "job", {"parts": 3})
    assert result_of(client) == {"sum": 0, "failures": 3}
    assert not run.done() and "copy 2 of make for 'a' failed" in caplog.text


@pytest.mark.parametrize(
    ("handler", "failure", "error", "cause"),
    [
        (raising(KeyError("k")), None, KeyError, "k"),
        (raising(SystemExit(3)), "failed", SystemExit, "3"),
        (raising(KeyError("k")), "faild", InvalidError, "unknown event 'faild'"),
        (lambda work: None, None, InvalidError, "returns an event, .* not None"),
        (lambda work: ("made", {"noise": 1}), None, InvalidError, "answer for 'a': unknown field 'noise'"),
        (lambda work: "unheard", None, InvalidError, "no rule of 'working' took the answer for 'a'"),
    ],
)
def test_a_copy_that_got_no_answer_goes_to_the_next_worker(client, start, handler, failure, error, cause):
    seen = []
    _, run = start(lambda work: seen.append(work) or handler(work), failure=failure)
    client.open("a", "job")
    with pytest.raises(error, match=cause):
        run.result(PATIENCE)
    start(lambda work: seen.append(work) or make(work))
    assert result_of(client) == {"sum": 1, "failures": 0}
    assert [work.redelivered for work in seen] == [False, True]
    assert seen[0].idempotency_key == seen[1].idempotency_key


def test_a_session_that_is_closed_meanwhile_is_no_failure(client, start):
    def close_first(work):
        if work.key == "closed":
            with Client(client.socket) as other:
                other.close("closed")
                assert other.wait(PATIENCE)[0].status == "applied"
            has_closed.set()
        return make(work)

    has_closed = threading.Event()
    start(close_first)
    client.open("closed", "job")
    assert has_closed.wait(PATIENCE)
    client.open("next", "job")
    assert result_of(client)["sum"] == 1


def test_cancelling_ends_the_handlers_and_gives_their_copies_back(daemon, client, start):
    async def main():
        entered, ended = asyncio.Event(), asyncio.Event()

        async def hang(work):
            entered.set()
            try:
                await asyncio.Event().wait()
            finally:
                ended.set()

        run = asyncio.create_task(Worker("makers", hang, failure="failed", socket=daemon).arun())
        await asyncio.wait_for(entered.wait(), PATIENCE)
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
        assert ended.is_set()

    client.open("a", "job")
    asyncio.run(main())
    start(make)
    assert result_of(client) == {"sum": 1, "failures": 0}


def test_a_worker_ends_with_its_daemon(daemon, client, start):
    _, run = start(make)
    client.open("a", "job")
    result_of(client)
    daemon.close()
    assert isinstance(run.exception(PATIENCE), ClosedError)


def test_a_worker_that_was_stopped_first_takes_nothing_and_runs_once(daemon, client):
    client.open("a", "job")
    worker = Worker("makers", raising(AssertionError()), socket=daemon)
    worker.stop()
    worker.run()
    with pytest.raises(InvalidError, match="only once"):
        worker.run()


@pytest.mark.parametrize(
    ("name", "capacity", "cause"),
    [
        ("makres", 1, "unknown queue 'makres'"),
        ("job", 1, "cannot serve 'job': unknown queue"),
        ("makers", 0, "1 to 65535, not 0"),
        ("makers", 65536, "1 to 65535, not 65536"),
    ],
)
def test_a_bad_queue_or_capacity_is_refused(daemon, name, capacity, cause):
    with pytest.raises(InvalidError, match=cause):
        Worker(name, make, capacity=capacity, socket=daemon).run()
