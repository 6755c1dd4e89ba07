import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from multiprocessing import forkserver
from pathlib import Path

import chromium
import clusters
import provider_server
import pytest
from agentgpu import Budget, Runtime, SqliteStore
from agentgpu._daemon import discovery
from agentgpu._daemon.process import Process
from agentgpu._flows import replay, waits
from agentgpu._runs import service as services
from agentgpu._runs import takeovers
from agentgpu.client import Client
from operated import Operator
from provider_wires import WIRES
from scripted import CTL, sessions, until
from tally import SHARDS, TALLY, Server

# A shell's background jobs ignore Ctrl-C, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks that the tests import stay for good, so the garbage collector need not look at them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _only_our_own_daemons(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AGENTGPU_SOCKET", raising=False)
        patch.setenv("XDG_STATE_HOME", str(home))
        patch.setenv("XDG_RUNTIME_DIR", str(home))
        patch.setattr(discovery, "_conventional_socket", lambda: str(home / "none.sock"))
        start = Process.__init__
        patch.setattr(
            Process,
            "__init__",
            lambda self, folder, flags, *rest, **named: start(self, folder, [*flags, SHARDS], *rest, **named),
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def _closing_stands_for_a_crash():
    """Many tests close a runtime while a tool hangs. One that wants the wait passes `drain`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime.close, "__defaults__", (0,))
        yield


@pytest.fixture(scope="session")
def spare_runtimes():
    yield (spare := [])
    for one in spare:
        one.close()


@pytest.fixture
def runtime(spare_runtimes):
    """The next test gets the same, unless this one has left a run in it."""
    yield (runtime := spare_runtimes.pop() if spare_runtimes else Runtime())
    if runtime._executor.queues or any(
        not one.program.startswith(("budget", "rate")) for one in sessions(runtime)
    ):
        runtime.close()
    else:
        spare_runtimes.append(runtime)


@pytest.fixture(scope="session")
def processes():
    """They fork from one that has the libraries loaded, and so start in milliseconds."""
    context = multiprocessing.get_context("forkserver")
    libraries = ["agentgpu.models", "jsonschema", "openai.resources.chat.chat", "pytest"]
    http = ["anyio._backends._asyncio", "http.server", "httpcore2", "truststore"]
    context.set_forkserver_preload([*libraries, *http, "frozen"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # The server ignores `sys.path`.
        forkserver.ensure_running()
    return context


@pytest.fixture
def durable(tmp_path):
    with Runtime(tmp_path / "state") as runtime:
        yield runtime


@pytest.fixture
def daemon():
    with discovery.Daemon() as private:
        private.load("tally.toml", TALLY)
        yield private


@pytest.fixture
def client(daemon):
    with Client(daemon.socket) as connected:
        yield connected


@pytest.fixture
def server(tmp_path_factory):
    started = Server(tmp_path_factory.mktemp("d"))
    yield started
    started.kill()


@pytest.fixture
def serve():
    """Starts a daemon as an operator would, with these flags, and returns its socket."""
    with ExitStack() as stack:

        def start(*flags, shards=None):
            flags = (f"--shards={shards}" if shards else SHARDS, *flags)
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "socket"
            command = [CTL.with_name("agentgpud"), "--engine=cpu", "--until-stdin-closes", "--socket", path]
            stack.enter_context(subprocess.Popen([*command, *flags], stdin=subprocess.PIPE))
            until(lambda: discovery._answers(str(path)))
            return path

        yield start


@pytest.fixture(params=WIRES)
def wire(request):
    """Each provider API in turn. Parametrize `wire` to test only some."""
    return request.param


@pytest.fixture
def wire_server(wire):
    """A local server that stands for a model provider."""
    with provider_server.Server(wire) as started:
        yield started


@pytest.fixture
def browser():
    """`with browser() as page:` opens a page in Chromium."""
    return chromium.open_page


@pytest.fixture
def tracer_provider(monkeypatch):
    """The SDK's, as the process's own. The API lets that be set only once, and has no way back."""
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    provider = TracerProvider(shutdown_on_exit=False)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    yield provider
    provider.shutdown()


@pytest.fixture
def spans(tracer_provider):
    """Gives the spans that have ended, or those of one name."""
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter = InMemorySpanExporter()
    tracer_provider.add_span_processor(SimpleSpanProcessor(exporter))
    return lambda name=None: [one for one in exporter.get_finished_spans() if name in (None, one.name)]


@pytest.fixture
def budget(request):
    return Budget(request.node.name[-150:], cost=1000, reserve=1)


@pytest.fixture(params=["memory", "durable", "a store of the user's"])
def any_runtime(request, runtime, tmp_path):
    if request.param == "memory":
        yield runtime
        return
    store = None if request.param == "durable" else SqliteStore(tmp_path / "own.sqlite")
    with Runtime(tmp_path / "state", store=store) as durable:
        yield durable


@pytest.fixture
def in_a_hurry(monkeypatch):
    monkeypatch.setattr(services, "_UNLOAD_AFTER_S", 0)
    monkeypatch.setattr(takeovers, "_LOOK_S", 0.02)


@pytest.fixture
def workers(durable):
    """Makes further runtimes on the folder of `durable`, whose daemon outlasts them."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Runtime(os.path.dirname(durable.socket)))


@pytest.fixture
def impatient(monkeypatch, in_a_hurry):
    monkeypatch.setattr(replay, "PATIENCE_S", 0.2)
    monkeypatch.setattr(waits, "SHORT_MS", 0)


@pytest.fixture
def socket(serve):
    return serve()


@pytest.fixture
def service(socket):
    with Runtime(socket=socket) as runtime:
        yield runtime


@pytest.fixture
def operator(socket):
    return Operator("--socket", socket)


@pytest.fixture(scope="session")
def postgres():
    """One for all the tests that leave it running."""
    with clusters.Postgres() as server:
        yield server


@pytest.fixture
def join(postgres):
    """Starts a machine of this test's own cluster, with these flags. The first one leads."""
    with ExitStack() as stack:

        def start(*flags, **options):
            return stack.enter_context(clusters.Machine(start.url, SHARDS, *flags, **options)).await_leader()

        start.url = postgres.url()
        yield start
