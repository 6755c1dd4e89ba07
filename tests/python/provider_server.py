"""A local server for the providers' three APIs. It plays a script, and rejects what the real ones reject."""

import asyncio
import importlib
import json
import select
import threading
import time
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from agentgpu._spend import current_account
from agentgpu.errors import ModelError
from agentgpu.messages import Request, ToolSchema, UserMessage
from agentgpu.models._transport import http_of
from provider_wires import Answer, RejectedError, require, server_sent

PATIENCE_S = 30
ADD = ToolSchema("add", "Adds.", {"type": "object"})
HELLO = UserMessage("hello")


HANG = Answer("no answer until the client leaves")
DRIP = Answer("a byte now and then until the client leaves")
HANG_UP = Answer("the connection closes")


@dataclass
class Received:
    body: dict
    headers: object
    port: int
    at_s: float


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.received.append(Received(body, self.headers, self.client_address[1], time.monotonic()))
        server.asked.release()
        try:
            require(self.path == server.wire.path, f"no such path {self.path}")
            server.wire.check(body)
            answer = server.respond(body)
        except RejectedError as error:
            answer = server.wire.error(400, str(error))
        if answer in (HANG, DRIP, HANG_UP):
            self.misbehave(answer)
            return
        content = answer.body(body) if callable(answer.body) else answer.body
        if body.get("stream") and answer.status == 200:
            self.stream(answer.edit(list(server.wire.events(content))))
        else:
            self.send(answer, content)

    def stream(self, events):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for event in events:
            if event in (HANG, HANG_UP):
                self.misbehave(event)
                return
            if callable(event):
                event()
            else:
                data = event if isinstance(event, bytes) else server_sent(event)
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def send(self, answer, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_head(answer.status, len(data), answer.headers)
        self.wfile.write(data)

    def send_head(self, status, length, headers):
        self.send_response(status)
        for name, value in ({"content-type": "application/json", "content-length": length} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def misbehave(self, answer):
        self.close_connection = True
        if answer is DRIP:
            self.send_head(200, 1_000_000, {})
        while answer is not HANG_UP and not select.select([self.connection], [], [], 0.02)[0]:
            if self.server.stopping:
                return
            if answer is DRIP:
                self.wfile.write(b" ")

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            pass
        finally:
            self.server.disconnected.release()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, wire):
        super().__init__(("127.0.0.1", 0), Handler)
        self.wire = wire
        self.url = f"http://127.0.0.1:{self.server_port}{wire.root}"
        self.script = deque()
        self.received = []
        self.asked = threading.Semaphore(0)
        self.disconnected = threading.Semaphore(0)
        self.stopping = False
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.stopping = True
        self.shutdown()
        self.server_close()

    def respond(self, body):
        require(self.script, "the script has ended")
        return self.script.popleft()

    def model(self, *script, name="m", **options):
        self.script.extend(script)
        return self.wire.model(name, base_url=self.url, **options)

    def client(self, is_async, **settings):
        kind = getattr(importlib.import_module(self.wire.library), self.wire.clients[is_async])
        return kind(**{"base_url": self.url, "api_key": "theirs"} | settings)

    @property
    def last(self):
        return self.received[-1].body


def hosted(wire, *script, name="m", url=None, **options):
    """A model at the provider's own address, and the bodies that it sends. None leaves the process."""
    library = importlib.import_module(wire.library)
    http = http_of(library)
    sent = []

    def answer(request):
        sent.append(json.loads(request.content))
        wire.check(sent[-1])
        given = script[len(sent) - 1]
        return http.Response(given.status, json=given.body(sent[-1]) if callable(given.body) else given.body)

    mock = http.AsyncClient(transport=http.MockTransport(answer), trust_env=False)
    client = getattr(library, wire.clients[True])(
        base_url=url or wire.own_url, api_key="none", http_client=mock
    )
    return wire.model(name, client=client, **options), sent


class Account:
    """Stands for a run's. It has the first estimate of each request, and what was counted in the end."""

    def __init__(self):
        self.estimates, self.spends = [], []

    def begin(self, estimate, so_far):
        self.estimates.append(estimate)
        return str(len(self.estimates))

    async def stored(self):
        pass

    def end(self, call, spend):
        self.spends.append(spend)


@contextmanager
def metered():
    token = current_account.set(account := Account())
    try:
        yield account
    finally:
        current_account.reset(token)


def request(*messages, instructions="Be brief.", tools=(ADD,), timeout=PATIENCE_S, **fields):
    return Request(instructions, messages or [HELLO], tools, timeout=timeout, **fields)


def ask(model, *messages, **fields):
    return asyncio.run(model(request(*messages, **fields)))


def failure(model, *messages, **fields):
    with pytest.raises(ModelError) as raised:
        ask(model, *messages, **fields)
    return raised.value
