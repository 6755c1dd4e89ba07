"""The jobs that a worker does, as an application would."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from agentgpu import Agent, Approval, Client, Result, Retry, Run, Runtime
from event_log import EventLog
from script import ALL, TENANTS, Prompt, new_id, new_note, prompt_of_run, summary
from tenants import agent_of, budget_of, caller, rate_of

# The log's size is the clock by which all processes move on to new keys together.
_LOG_BYTES_PER_RUN = 20_000
_LOG_BYTES_PER_CHAT = 50_000
_KEYS_IN_USE = 5
_JOBS_AT_ONCE = 4
_AUDITS_AT_ONCE = 16


class Load:
    def __init__(self, runtime: Runtime, log: EventLog) -> None:
        self.is_finishing = False
        self.is_closing = False
        self._runtime = runtime
        self._log = log
        self._agents = {tenant: agent_of(tenant, runtime, log) for tenant in TENANTS}

    async def work(self) -> None:
        """Until `is_finishing` is set, and the jobs under way have ended."""
        await self._with_approvals(asyncio.gather(*(self._do_jobs() for _ in range(_JOBS_AT_ONCE))))

    async def audit(self, keys: Iterable[str]) -> None:
        """Recovers everything, and logs what the folder then holds. No other process may be at work."""
        await self._with_approvals(asyncio.gather(*(self._try(self._recover, one) for one in TENANTS)))
        unread = iter(keys)
        await self._with_approvals(asyncio.gather(*(self._read(unread) for _ in range(_AUDITS_AT_ONCE))))
        with Client(self._runtime.socket) as client:
            left = [(one.key, one.state) for one in client.sessions()]
        names = *TENANTS, ALL
        ours = {limit._key for name in names for limit in (budget_of(name), rate_of(name))}
        balances = {name: self._runtime.balance(budget_of(name)) for name in names}
        rates = {name: self._runtime._control.inspect(rate_of(name)._key).values for name in names}
        self._log.write(
            "audit",
            spent={name: one.spent for name, one in balances.items()},
            held=[one.reserved + one.waiting + rates[name].get("calls", 0) for name, one in balances.items()],
            tokens={name: one.get("tokens", 0) for name, one in rates.items()},
            requests={name: one.get("requests", 0) for name, one in rates.items()},
            sessions=[one for one in left if one[0] not in ours],
        )

    async def _do_jobs(self) -> None:
        while not self.is_finishing:
            run, chat = self._key("run", _LOG_BYTES_PER_RUN), self._key("chat", _LOG_BYTES_PER_CHAT)
            # `resume` would answer a note as its own caller, and nothing in the chat would say who that was.
            gets_notes = chat[-1] in "02468"
            jobs = [
                (3, self._run_with_key, run),
                (3, self._run_without_key, random.choice(TENANTS)),
                (4, self._say, chat),
                (1, self._send if gets_notes else self._resume, chat),
                (1, self._send, run),
                (1, self._cancel, random.choice((run, chat))),
                (4, self._recover, random.choice(TENANTS)),
            ]
            ((_, job, argument),) = random.choices(jobs, [weight for weight, *_ in jobs])
            await self._try(job, argument)

    async def _read(self, keys: Iterator[str]) -> None:
        for key in keys:
            await self._try(self._say if key.startswith("chat") else self._run_with_key, key)

    async def _run_with_key(self, key: str) -> None:
        await self._run(prompt_of_run(key), key)

    async def _run_without_key(self, tenant: str) -> None:
        name = f"keyless-{new_id()}"
        await self._run(Prompt(tenant, name, name), None)

    async def _run(self, prompt: Prompt, key: str | None) -> None:
        agent = self._ask_as(prompt)
        if random.random() < 0.3:
            result = await self._watch(await asyncio.to_thread(agent.start, str(prompt), key=key))
        else:
            result = await _either(agent.run, agent.arun, str(prompt), key=key)
        self._log_result(result, prompt)

    async def _say(self, key: str) -> None:
        prompt = Prompt(random.choice(TENANTS), key, f"turn-{new_id()}")
        chat = self._ask_as(prompt).chat(key=key)
        self._log_result(await _either(chat.say, chat.asay, str(prompt)), prompt)

    async def _resume(self, key: str) -> None:
        chat = self._recover_as(random.choice(TENANTS)).chat(key=key)
        if result := await _either(chat.resume, chat.aresume):
            self._log_result(result)

    async def _recover(self, tenant: str) -> None:
        async def follow(run: Run) -> None:
            self._log_result(await self._watch(run))

        runs = await asyncio.to_thread(self._recover_as(tenant).recover)
        await asyncio.gather(*(self._try(follow, run, name="recover") for run in runs))

    async def _send(self, key: str) -> None:
        self._log.write("interruption", key=key)
        if await asyncio.to_thread(self._runtime.send, key, note := new_note()):
            self._log.write("sent", key=key, note=note)

    async def _cancel(self, key: str) -> None:
        self._log.write("interruption", key=key, cancels=True)
        if await asyncio.to_thread(self._runtime.cancel, key):
            self._log.write("cancelled", key=key)

    async def _answer_approvals(self, approvals: Callable[[], list[Approval]]) -> None:
        for approval in await asyncio.to_thread(approvals):
            approves = random.random() < 0.8
            self._log.write("answer", id=approval.id, call=approval.arguments["call"], approves=approves)
            answer = approval.approve if approves else lambda one=approval: one.deny(new_id())
            if await asyncio.to_thread(answer):
                self._log.write("answered", call=approval.arguments["call"], approves=approves)

    async def _with_approvals(self, work: Awaitable[object]) -> None:
        task = asyncio.ensure_future(work)
        while not task.done():
            await self._try(self._answer_approvals, self._runtime.approvals)
            await asyncio.wait([task], timeout=0.05)
        await task

    async def _watch(self, run: Run) -> Result:
        async for step in run:
            if not isinstance(step, Approval | Retry):
                self._log.write("step", message=summary(step))
        return await run

    async def _try(self, job: Callable[[Any], Awaitable[None]], argument: object, name: str = "") -> None:
        try:
            await job(argument)
        except Exception as error:
            if not self.is_closing:
                self._log.write("error", job=name or job.__name__.strip("_"), error=repr(error))

    def _ask_as(self, prompt: Prompt) -> Agent:
        self._log.write("ask", prompt=prompt)
        caller.set((prompt.tenant, prompt.turn))
        return self._agents[prompt.tenant]

    def _recover_as(self, tenant: str) -> Agent:
        caller.set((tenant, None))
        return self._agents[tenant]

    def _log_result(self, result: Result, prompt: Prompt | None = None) -> None:
        messages = [summary(one) for one in result.messages]
        self._log.write("result", asked=prompt, ending=result.ending, reason=result.reason, messages=messages)

    def _key(self, kind: str, log_bytes_each: int) -> str:
        return f"{kind}-{self._log.size() // log_bytes_each + random.randrange(_KEYS_IN_USE)}"


async def _either(
    blocking: Callable[..., Any], awaited: Callable[..., Any], *values: Any, **named: Any
) -> Any:
    if random.random() < 0.5:
        return await asyncio.to_thread(blocking, *values, **named)
    return await awaited(*values, **named)
