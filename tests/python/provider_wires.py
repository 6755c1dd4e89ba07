"""The wire formats of the providers' three APIs: what each answers, and what it rejects."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from functools import partial

from agentgpu.models import Anthropic, OpenAI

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
    edit: object = list
    """Gives the events of a stream from the usual ones. Among them may be HANG, HANG_UP and functions."""


def pieces(text):
    return [text[start : start + 5] for start in range(0, len(text), 5)]


class ChatCompletions:
    model, library, root, path = OpenAI, "openai", "/v1", "/v1/chat/completions"
    clients = ("OpenAI", "AsyncOpenAI")
    no_tools, any_tool, own_choice = "none", "required", "auto"
    history = "messages"
    own_url = "https://api.openai.com/v1"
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
    def events(body):
        def chunk(reason=None, **delta):
            return body | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}], "usage": None}

        choice = body["choices"][0]
        yield chunk(role="assistant", content="")
        for name in "reasoning_content", "content", "refusal":
            yield from (chunk(**{name: piece}) for piece in pieces(choice["message"].get(name) or ""))
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            yield chunk(
                tool_calls=[call | {"index": index, "function": call["function"] | {"arguments": ""}}]
            )
            for piece in pieces(call["function"]["arguments"]):
                yield chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
        yield chunk(choice["finish_reason"])
        yield body | {"choices": []}
        yield b"data: [DONE]\n\n"

    @staticmethod
    def output_format(body):
        return body.get("response_format", {}).get("json_schema")

    @staticmethod
    def results(body):
        return [message["content"] for message in body["messages"] if message["role"] == "tool"]

    @classmethod
    def check(cls, body):
        require(body.get("model") and body.get("messages"), "model and messages are required")
        require(body.get("tools") != [], "tools must not be empty")
        usage = {"include_usage": True} if body.get("stream") else None
        require(body.get("stream_options") == usage, "no usage")
        require("tools" in body or not body.keys() & {"tool_choice", "parallel_tool_calls"}, "no tools")
        for tool in body.get("tools", ()):
            require(tool["type"] == "function" and re.fullmatch(NAME, tool["function"]["name"]), "bad tool")
        unanswered, previous = [], None
        for message in body["messages"]:
            is_text = isinstance(message["content"], str) or message.get("tool_calls")
            require(is_text or message["role"] == "user", "content must be text")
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
        are_valid = all(0 < len(id_) <= 40 or id_.startswith("signed") for id_ in ids)
        require(len(set(ids)) == len(ids) and are_valid, f"bad ids {ids}")
        for call in message.get("tool_calls", ()):
            require(re.fullmatch(NAME, call["function"]["name"]), "bad function name")
            arguments = strict_json(call["function"]["arguments"])  # llama.cpp and vLLM parse these.
            require(isinstance(arguments, dict), "arguments must be an object")
        return ids


class Responses(ChatCompletions):
    model, path = partial(OpenAI, api="responses"), "/v1/responses"
    history = "input"
    cut_off = "max_output_tokens"

    @classmethod
    def reply(cls, text="", calls=(), stop=None, usage=None, before=(), **fields):
        """`calls` are (id, name, arguments), and follow the items `before`."""
        output = [*before, cls.message(text)] if text else [*before]
        for id_, name, arguments in calls:
            call = {"id": f"fc_{id_}", "call_id": id_, "name": name, "arguments": json.dumps(arguments)}
            output.append({"type": "function_call", "status": "completed"} | call)
        usage = usage or {"input_tokens": 10, "output_tokens": 3, "total_tokens": 13}
        head = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "error": None}
        state = {
            "status": "incomplete" if stop else "completed",
            "incomplete_details": stop and {"reason": stop},
        }
        return Answer(head | state | {"output": output, "usage": usage} | fields)

    @staticmethod
    def message(text, **fields):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        head = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
        return head | {"content": content} | fields

    @staticmethod
    def events(body):
        yield {
            "type": "response.created",
            "response": body | {"status": "in_progress", "output": [], "usage": None},
        }
        for item in body["output"]:
            yield {"type": "response.output_item.added", "item": {"type": item["type"], "id": item["id"]}}
            texts = [(part["type"], part.get("text") or part["refusal"]) for part in item.get("content", ())]
            for kind, text in [*texts, ("function_call_arguments", item.get("arguments", ""))]:
                yield from ({"type": f"response.{kind}.delta", "delta": piece} for piece in pieces(text))
            yield {"type": "response.output_item.done", "item": item}
        yield {"type": f"response.{body['status']}", "response": body}

    @staticmethod
    def output_format(body):
        return body.get("text", {}).get("format")

    @staticmethod
    def results(body):
        return [item["output"] for item in body["input"] if item["type"] == "function_call_output"]

    @classmethod
    def check(cls, body):
        require(body.get("model") and body.get("input"), "model and input are required")
        require(body.get("store") is False and "stream_options" not in body, "bad options")
        require("tools" in body or "tool_choice" not in body, "no tools")
        unanswered, ids, items = [], [], body["input"]
        for item, following in zip(items, [*items[1:], {}], strict=True):
            if item["type"] == "function_call":
                require(re.fullmatch(NAME, item["name"]), "bad function name")
                require(0 < len(item["call_id"]) <= 64 and item["call_id"] not in ids, "bad call_id")
                require(isinstance(strict_json(item["arguments"]), dict), "arguments must be an object")
                ids.append(item["call_id"])
                unanswered.append(item["call_id"])
            elif item["type"] == "function_call_output":
                require(item["call_id"] in unanswered, "an output answers no call")
                unanswered.remove(item["call_id"])
            elif item["type"] == "reasoning":
                require(item.get("encrypted_content"), "items are not persisted when store is false")
                require("id" in following, "reasoning came without its required following item")
            else:
                require(not unanswered, f"no output answers {unanswered}")
        require(not unanswered, f"no output answers {unanswered}")


class Messages:
    model, library, root, path = Anthropic, "anthropic", "", "/v1/messages"
    clients = ("Anthropic", "AsyncAnthropic")
    no_tools, any_tool, own_choice = ({"type": kind} for kind in ("none", "any", "auto"))
    history = "messages"
    own_url = "https://api.anthropic.com"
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

    @staticmethod
    def events(body):
        ending = {name: body.get(name) for name in ("stop_reason", "stop_details", "container")}
        usage = body["usage"] and body["usage"] | {"output_tokens": 1}
        yield {
            "type": "message_start",
            "message": body | dict.fromkeys(ending) | {"content": [], "usage": usage},
        }
        yield {"type": "ping"}
        for index, block in enumerate(body["content"]):
            start, deltas = dict(block), []
            for name in block.keys() & {"text", "thinking"}:
                deltas += [{"type": f"{name}_delta", name: piece} for piece in pieces(block[name])]
                start[name] = ""
            if "signature" in block:
                deltas.append({"type": "signature_delta", "signature": start.pop("signature")})
            deltas += [{"type": "citations_delta", "citation": one} for one in start.pop("citations", ())]
            if "input" in block:
                written = pieces(json.dumps(block["input"])) if block["input"] else [""]
                deltas += [{"type": "input_json_delta", "partial_json": piece} for piece in written]
                start["input"] = {}
            yield {"type": "content_block_start", "index": index, "content_block": start}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        usage = body["usage"] and {"input_tokens": None, "output_tokens": body["usage"]["output_tokens"]}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    @staticmethod
    def output_format(body):
        return body.get("output_config", {}).get("format")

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


WIRES = [ChatCompletions, Responses, Messages]


def strict_json(text):
    try:
        return json.loads(text, parse_constant=int)
    except ValueError as error:
        raise RejectedError(f"not JSON: {error}") from error


def server_sent(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()
