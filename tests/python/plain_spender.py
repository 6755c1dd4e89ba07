"""A plain agent for another process. Its module imports no framework, so that the process starts quickly."""

import agentgpu
from agentgpu import Ending, Limits, Runtime


def spend_as_a_plain_agent(state, url, budget, started):
    def tick(n: int):
        return n

    with Runtime(state) as runtime:
        model = agentgpu.models.OpenAI("m", base_url=url, api_key="none")
        started.set()
        result = agentgpu.Agent(model, [tick], limits=Limits(shared=budget), runtime=runtime).run("plain")
    assert result.ending is Ending.OUT_OF_BUDGET
