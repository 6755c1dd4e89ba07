"""A scripted model that meters its calls, and what it is expected to spend."""

import asyncio
import threading
from dataclasses import replace

from agentgpu import (
    Limits,
    ModelError,
    Reply,
)
from agentgpu._spend import Metered, Spend

ESTIMATE = Spend(1000, 0, 8.0, estimated=True)
QUICK = Limits(backoff=0.001)
HANG, NO_REPORT, REFUSE = "hang", "no report", "refuse"


class Provider:
    """Meters its calls as the built-in ones do. Each answer is used once, and the last from there on."""

    _is_metered = True

    def __init__(self, *answers, unpriced=""):
        self.answers, self.unpriced, self.calls = answers, unpriced, 0
        self.hanging = threading.Event()

    async def __call__(self, request):
        async with Metered(ESTIMATE) as call:
            answer = self.answers[min(self.calls, len(self.answers) - 1)]
            self.calls += 1
            if answer == HANG:
                self.hanging.set()
                await asyncio.Event().wait()
            if answer == REFUSE:
                call.spend = Spend()
            if answer in (NO_REPORT, REFUSE):
                raise ModelError(answer)
            call.spend = Spend(10, 1, 0.0 if self.unpriced else 0.25, unpriced=self.unpriced)
            reply = Reply(answer) if isinstance(answer, str) else answer
            return replace(reply, input_tokens=10, output_tokens=1, cost=call.spend.cost)


def spent(reports, estimates=0):
    return 10 * reports + 1000 * estimates, reports, 0.25 * reports + 8.0 * estimates, estimates > 0


def spend_of(result):
    usage = result.usage
    return usage.input_tokens, usage.output_tokens, usage.cost, usage.estimated
