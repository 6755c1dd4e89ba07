"""Times `agentgpuctl trace` on made-up JSON Lines files, and gives its peak memory."""

import argparse
import itertools
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

EPOCH_NS = 1_760_000_000 * 10**9


def otlp_line(prompt_bytes: int) -> str:
    reply = [{"role": "assistant", "parts": [{"type": "tool_call", "name": "find", "arguments": {"id": 7}}]}]
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.output.messages": json.dumps(reply)}
    if prompt_bytes:
        text = {"type": "text", "content": "Where is my order? It was due on Monday\n" * (prompt_bytes // 40)}
        attributes["gen_ai.input.messages"] = json.dumps([{"role": "user", "parts": [text]}])
    span = {
        "traceId": "%(trace)032x",
        "spanId": "%(span)016x",
        "startTimeUnixNano": "%(start)d",
        "endTimeUnixNano": "%(end)d",
        "attributes": [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()],
    }
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}, separators=(",", ":")) + "\n"


FLAT_LINE = (
    '{"trace_id":"%(trace)032x","span_id":"%(span)016x","start_time":%(start)d,"end_time":%(end)d,'
    '"attributes":{"gen_ai.operation.name":"chat"}}\n'
)
# A line's template, and the calls in a session.
FILES = {"prompts": (otlp_line(8000), 10), "otlp": (otlp_line(0), 10), "flat": (FLAT_LINE, 1)}


def generate(path: Path, template: str, session_calls: int, size: float) -> int:
    """Returns the number of calls."""
    bits = random.Random(1).getrandbits
    written = trace = 0
    with path.open("w") as file:
        for call in itertools.count():
            if written >= size:
                break
            if call % session_calls == 0:
                trace = bits(128)
            start = EPOCH_NS + call * 10**6
            written += file.write(
                template % {"trace": trace, "span": bits(64), "start": start, "end": start + 5000}
            )
        os.fsync(file)
    return call


def measure(ctl: Path, path: Path, calls: int) -> str:
    rows = path.with_suffix(".csv")
    with rows.open("w") as output:
        began = time.monotonic()
        process = subprocess.Popen([ctl, "trace", path], stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - began
    with rows.open("rb") as output:
        if status != 0 or sum(1 for _ in output) != calls + 1:
            raise SystemExit(f"agentgpuctl did not print a row for each of the {calls:,} calls")
    return f"{calls:>10,} calls {seconds:6.1f} s {usage.ru_maxrss * 1024 / 1e6:5.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bin",
        type=Path,
        default=Path(__file__).parents[2] / "build/release/bin",
        help="the folder of agentgpuctl",
    )
    parser.add_argument("--bytes", type=float, default=1e9, help="of each file, which is made in TMPDIR")
    arguments = parser.parse_args()
    for name, (template, session_calls) in FILES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "spans.jsonl"
            calls = generate(path, template, session_calls, arguments.bytes)
            print(f"{name:8}", measure(arguments.bin / "agentgpuctl", path, calls), flush=True)


if __name__ == "__main__":
    main()
