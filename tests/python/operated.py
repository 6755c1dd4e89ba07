"""agentgpuctl as an operator runs it, and agents that give it something to show."""

import json
import subprocess
from itertools import count

from agentgpu import Agent, Approval, Limits, ModelError, Reply, ToolCall, TryAgainError, tool
from scripted import CTL, PATIENCE_S, Script, calls

# Markup, escape codes, a change of direction, a line break and a format string.
_MARKUP = "</title></style></pre>\"'><script>alert(1)</script><img src=x onerror=alert(2)>"
AWKWARD = _MARKUP + "\x1b]0;t\x07\x9b\u202e\n{}&amp;"
QUICK = Limits(backoff=0.01)


class Operator:
    def __init__(self, *target):
        self._target = target

    def start(self, *arguments):
        command = [CTL, *self._target, *map(str, arguments)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8")

    def text(self, *arguments, code=0):
        process = self.start(*arguments)
        printed = process.communicate(timeout=PATIENCE_S)[0]
        assert process.returncode == code, printed
        return printed

    def __call__(self, *arguments, code=0):
        return json.loads(self.text(*arguments, "--json", code=code))


def asked(run):
    return next(step for step in run if isinstance(step, Approval))


def priced(reply):
    reply.input_tokens, reply.output_tokens, reply.cost = 100, 7, 0.25
    return reply


@tool(needs_approval=True)
def refund(euros: int = 250):
    return f"refunded {euros}"


def refunder(runtime, tool=refund, name="support", **arguments):
    model = Script(priced(calls(tool.schema.name, **arguments)), priced(Reply("done")))
    return Agent(model, [tool], name=name, runtime=runtime)


def eventful(runtime, limits=QUICK, **options):
    """Its model and a tool each fail once. Then it has a sub-agent, whose tool waits for approval."""
    attempts = count()

    def lookup(order: int):
        if next(attempts) == 0:
            raise TryAgainError("the database is busy")
        return "shipped"

    script = Script(
        priced(Reply("Let me see.", [ToolCall("lookup", {"order": 17}), ToolCall("missing", {})])),
        priced(calls("clerk", task="pay it back")),
        priced(Reply("All done.")),
    )

    async def model(request):
        if len(request.messages) == 1 and request.attempt == 1:
            raise ModelError("overloaded")
        return await script(request)

    clerk = refunder(runtime, name="clerk")
    return Agent(model, [lookup, clerk], name="desk", limits=limits, runtime=runtime, **options)


def awkward(runtime):
    """An agent with `AWKWARD` wherever a text can be. Its call waits for approval, and then fails."""

    @tool(needs_approval=True)
    def send(note: str):
        raise ValueError(note)

    replies = Script(
        Reply(AWKWARD, [ToolCall("send", {"note": AWKWARD}), ToolCall(AWKWARD, AWKWARD, AWKWARD)])
    )

    async def model(request):
        if len(request.messages) > 1:
            raise ModelError(AWKWARD, retry=False)
        return await replies(request)

    agent = Agent(model, [send], name=AWKWARD, runtime=runtime)
    return agent.start(AWKWARD, key=AWKWARD, labels={"tenant": AWKWARD})
