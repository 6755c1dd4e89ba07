"""A local server for both providers' protocols. It plays a script, and rejects what the real ones reject."""

import hashlib
import json
import re
import select
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from agentgpu.models import Anthropic, OpenAI

PATIENCE_S = 30
NAME = r"[a-zA-Z0-9_-]{1,64}"


class RejectedError(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise RejectedError(complaint)


@dataclass
class Answer:
    """A body of bytes is sent as it is, and a function is given the request."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


HANG = Answer("no answer until the client leaves")
DRIP = Answer("a byte now and then until the client leaves")
HANG_UP = Answer("the connection closes")


@dataclass
class Received:
    body: dict
    headers: object
    port: int
    at_s: float


class ChatCompletions:
    model, library, root, path = OpenAI, "openai", "/v1", "/v1/chat/completions"
    clients = ("OpenAI", "AsyncOpenAI")
    no_tools = "none"
    cut_off, refused = "length", "content_filter"

    @staticmethod
    def reply(text="", calls=(), stop=None, usage=None, **fields):
        """`calls` are (id, name, arguments)."""
        message = {"role": "assistant", "content": text or None, "refusal": None}
        if calls:
            message["tool_calls"] = [
                {
                    "id": id_,
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments)},
                }
                for id_, name, arguments in calls
            ]
        reason = stop or ("tool_calls" if calls else "stop")
        choice = {"index": 0, "message": message | fields, "logprobs": None, "finish_reason": reason}
        usage = usage or {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 13}
        head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "m"}
        return Answer(head | {"choices": [choice], "usage": usage})

    @staticmethod
    def error(status, message="no", headers=None, kind="invalid_request_error", code=None):
        error = {"message": message, "type": kind, "param": None, "code": code}
        return Answer({"error": error}, status, headers or {})

    @classmethod
    def out_of_credit(cls):
        return cls.error(429, "no credit left", kind="insufficient_quota", code="credit_balance_exhausted")

    @staticmethod
    def results(body):
        return [message["content"] for message in body["messages"] if message["role"] == "tool"]

    @classmethod
    def check(cls, body):
        require(body.get("model") and body.get("messages"), "model and messages are required")
        require(body.get("tools") != [], "tools must not be empty")
        require("tools" in body or not body.keys() & {"tool_choice", "parallel_tool_calls"}, "no tools")
        for tool in body.get("tools", ()):
            require(tool["type"] == "function" and re.fullmatch(NAME, tool["function"]["name"]), "bad tool")
        unanswered, previous = [], None
        for message in body["messages"]:
            require(isinstance(message["content"], str) or message.get("tool_calls"), "content must be text")
            require(not previous == message["role"] == "user", "the chat template needs alternating roles")
            previous = message["role"]
            if message["role"] == "tool":
                require(message["tool_call_id"] in unanswered, "a tool message answers no call")
                unanswered.remove(message["tool_call_id"])
            else:
                require(not unanswered, f"no tool message answers {unanswered}")
                unanswered = cls.call_ids(message)
        require(not unanswered, f"no tool message answers {unanswered}")

    @staticmethod
    def call_ids(message):
        require(message.get("tool_calls") != [], "tool_calls must not be empty")
        ids = [call["id"] for call in message.get("tool_calls", ())]
        require(len(set(ids)) == len(ids) and all(0 < len(id_) <= 40 for id_ in ids), f"bad ids {ids}")
        for call in message.get("tool_calls", ()):
            require(re.fullmatch(NAME, call["function"]["name"]), "bad function name")
            arguments = strict_json(call["function"]["arguments"])  # llama.cpp and vLLM parse these.
            require(isinstance(arguments, dict), "arguments must be an object")
        return ids


class Messages:
    model, library, root, path = Anthropic, "anthropic", "", "/v1/messages"
    clients = ("Anthropic", "AsyncAnthropic")
    no_tools = {"type": "none"}  # noqa: RUF012
    cut_off, refused = "max_tokens", "refusal"

    @classmethod
    def reply(cls, text="", calls=(), stop=None, usage=None, before=(), **fields):
        """`calls` are (id, name, arguments). Thinking among the blocks `before` them gets signed."""
        content = [*before, {"type": "text", "text": text}] if text else [*before]
        content += [{"type": "tool_use", "id": id_, "name": name, "input": args} for id_, name, args in calls]

        def body(request):
            signed = {"signature": cls.signature(request, cls.blocks(request))}
            return {
                "id": "msg_1",
                "type": "message",
                "role": "assistant",
                "model": "m",
                "content": [block | signed if block["type"] == "thinking" else block for block in content],
                "stop_reason": stop or ("tool_use" if calls else "end_turn"),
                "stop_sequence": None,
                "usage": usage or {"input_tokens": 10, "output_tokens": 3},
            } | fields

        return Answer(body)

    @staticmethod
    def error(status, message="no", headers=None, kind="invalid_request_error", code=None):
        error = {"type": kind, "message": message} | ({"details": {"error_code": code}} if code else {})
        return Answer({"type": "error", "error": error, "request_id": "req_1"}, status, headers or {})

    @classmethod
    def out_of_credit(cls):
        return cls.error(429, "no credit left", kind="rate_limit_error", code="enforced_spend_limit_reached")

    @classmethod
    def results(cls, body):
        return [block["content"] for block in cls.blocks(body) if block["type"] == "tool_result"]

    @staticmethod
    def blocks(body):
        return [block for message in body["messages"] for block in message["content"]]

    @staticmethod
    def signature(body, earlier_blocks):
        prefix = [body.get("system"), body.get("tools"), earlier_blocks]
        return hashlib.sha256(json.dumps(prefix, sort_keys=True).encode()).hexdigest()

    @classmethod
    def check(cls, body):
        require(body.get("model") and body.get("messages") and body.get("max_tokens"), "a field is missing")
        require("tools" in body or "tool_choice" not in body, "tool_choice needs tools")
        for tool in body.get("tools", ()):
            require("type" in tool or tool["input_schema"]["type"] == "object", "bad tool")
        cls.check_turns(body["messages"])
        blocks = cls.blocks(body)
        ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
        require(len(set(ids)) == len(ids), "tool_use ids must be unique")
        for index, block in enumerate(blocks):
            cls.check_block(block)
            if block["type"] == "thinking":
                require(block["signature"] == cls.signature(body, blocks[:index]), "thinking out of context")
            if block["type"] == "server_tool_use" and block not in body["messages"][-1]["content"]:
                require(any(b.get("tool_use_id") == block["id"] for b in blocks), "no server tool result")

    @staticmethod
    def check_turns(messages):
        asked = []
        for message in messages:
            content = message["content"]
            require(message["role"] in ("user", "assistant") and content, "a message is empty or has no role")
            require(content[-1]["type"] != "thinking", "a message ends with thinking")
            results = [block for block in content if block["type"] == "tool_result"]
            require(content[: len(results)] == results, "results must come first")
            require(
                sorted(r["tool_use_id"] for r in results) == sorted(asked), f"one result each for {asked}"
            )
            asked = [block["id"] for block in content if block["type"] == "tool_use"]
        require(not asked, f"one result each for {asked}")

    @staticmethod
    def check_block(block):
        if block["type"] == "text":
            require(block["text"].strip(), "a text block is blank")
        elif block["type"] == "tool_use":
            require(re.fullmatch(NAME, block["id"]) and block["name"], "bad tool_use id or name")
            require(isinstance(block["input"], dict), "input must be an object")
        elif block["type"] == "tool_result":
            require(block["content"] or not block.get("is_error"), "an error result is empty")


def strict_json(text):
    try:
        return json.loads(text, parse_constant=int)
    except ValueError as error:
        raise RejectedError(f"not JSON: {error}") from error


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
            require(server.script, "the script has ended")
            answer = server.script.popleft()
        except RejectedError as error:
            answer = server.wire.error(400, str(error))
        if answer in (HANG, DRIP, HANG_UP):
            self.misbehave(answer)
        else:
            self.send(answer, answer.body(body) if callable(answer.body) else answer.body)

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

    def model(self, *script, name="m", **options):
        self.script.extend(script)
        return self.wire.model(name, base_url=self.url, **options)

    @property
    def last(self):
        return self.received[-1].body
