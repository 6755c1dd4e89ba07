"""Stands for OpenAI and Anthropic. It is also the pages' HTTP proxy, and as such refuses every request."""

import json

import provider_server
from provider_wires import WIRES, ChatCompletions, RejectedError

ANSWER = "Hello from the mock model."


class Handler(provider_server.Handler):
    def do_POST(self):  # noqa: N802
        wire = next((wire for wire in WIRES if wire.path == self.path.partition("?")[0]), None)
        if wire is None:
            self.refuse()
            return
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        try:
            wire.check(request)
            answer = wire.reply(ANSWER)
        except RejectedError as error:
            answer = wire.error(400, str(error))
        body = answer.body(request) if callable(answer.body) else answer.body
        if request.get("stream") and answer.status == 200:
            self.stream(wire.events(body))
        else:
            self.send(answer, body)

    def refuse(self):
        if not self.path.startswith("/"):  # Only a request to a proxy names a host.
            self.server.refused_hosts.append(self.path)
        self.send_error(403)

    do_CONNECT = do_GET = do_HEAD = refuse  # noqa: N815


class MockProvider(provider_server.Server):
    def __init__(self):
        super().__init__(ChatCompletions)
        self.RequestHandlerClass = Handler
        self.refused_hosts = []

    def environment(self):
        address = f"http://127.0.0.1:{self.server_port}"
        return {
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": "mock",
            "ANTHROPIC_BASE_URL": address,
            "ANTHROPIC_API_KEY": "mock",
            "http_proxy": address,
            "https_proxy": address,
            "no_proxy": "localhost,127.0.0.1",
        }
