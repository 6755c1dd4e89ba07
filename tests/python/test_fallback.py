"""Fallback, on a clock that the tests move."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from agentgpu.errors import InvalidError, ModelError
from agentgpu.messages import Reply
from agentgpu.models import Fallback, _fallback
from provider_server import PATIENCE_S, Server, ask, failure, metered, request
from provider_wires import ChatCompletions, Messages


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(_fallback, "time", clock)
    return clock


class Scripted:
    """Raises or returns each outcome in turn, and then repeats the last."""

    def __init__(self, *outcomes):
        self.outcomes, self.requests = outcomes, []

    def __call__(self, request):
        self.requests.append(request)
        outcome = self.outcomes[min(len(self.requests), len(self.outcomes)) - 1]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


async def hanging(request):
    await asyncio.Event().wait()


@pytest.mark.parametrize("error", [ModelError("busy"), ConnectionError(), TimeoutError()])
def test_a_failing_model_is_passed_over_and_left_alone_for_a_while(clock, error):
    model = Fallback(Scripted(error, "first"), Scripted("second"))
    for clock.now, answer in (0, "second"), (29, "second"), (30, "first"):
        assert ask(model) == answer


def test_a_longer_retry_after_is_respected(clock):
    model = Fallback(Scripted(ModelError("busy", retry_after=60), "first"), Scripted("second"), rest=1)
    for clock.now, answer in (0, "second"), (59, "second"), (60, "first"):
        assert ask(model) == answer


@pytest.mark.parametrize("error", [ModelError("bad key", retry=False), KeyError("a bug")])
def test_any_other_failure_is_final(error):
    second = Scripted("second")
    with pytest.raises(type(error)) as raised:
        ask(Fallback(Scripted(error), second))
    assert raised.value is error and not second.requests


def test_a_refusal_is_an_answer():
    assert ask(Fallback(Scripted(Reply(stop="refused")), Scripted("second"))).stop == "refused"


def test_when_all_have_failed_they_are_still_tried():
    model = Fallback(Scripted(ModelError("down")), Scripted(TimeoutError(), "second"))
    error = failure(model)
    assert (str(error), error.retry, error.retry_after) == ("down; TimeoutError", True, 0)
    assert ask(model) == "second"


def test_when_all_have_asked_for_a_wait_the_least_is_passed_on(clock):
    first, second = (
        Scripted(ModelError("a", retry_after=20)),
        Scripted(ModelError("b", retry_after=5), "second"),
    )
    model = Fallback(first, second)
    assert failure(model).retry_after == 5
    clock.now = 4
    assert failure(model).retry_after == 1
    clock.now = 5
    assert (ask(model), len(first.requests), len(second.requests)) == ("second", 1, 2)


def test_the_time_that_is_left_is_shared_among_the_models_that_are_left(clock):
    def slow(request):
        clock.now += request.timeout / 2
        raise TimeoutError

    second, third = Scripted(TimeoutError()), Scripted("third")
    ask(Fallback(slow, second, third), timeout=600)
    assert (second.requests[0].timeout, third.requests[0].timeout) == (250, 500)


def test_a_model_that_hangs_leaves_time_for_the_next():
    async def second(request):
        return "second"

    assert ask(Fallback(hanging, second), timeout=0.02) == "second"


@pytest.mark.parametrize(("waited", "answer"), [(1, "first"), (299, "second")])
def test_only_a_late_cancel_is_held_against_a_model(clock, waited, answer):
    calls = []

    async def first(request):
        calls.append(request)
        return await hanging(request) if len(calls) == 1 else "first"

    async def cancel():
        call = asyncio.create_task(model(request(timeout=600)))
        await asyncio.sleep(0)
        clock.now = waited
        call.cancel()

    model = Fallback(first, Scripted("second"))
    asyncio.run(cancel())
    assert ask(model) == answer


def test_after_text_was_emitted_only_a_new_attempt_goes_to_the_next():
    def stuttering(request):
        request.emit("Hel")
        raise ModelError("broke off")

    model, deltas = Fallback(stuttering, lambda request: request.emit("Hi") or "Hi"), []
    assert failure(model, emit=deltas.append).retry and deltas == ["Hel"]
    assert ask(model, emit=deltas.append) == "Hi" and deltas == ["Hel", "Hi"]


def test_a_model_that_was_given_up_can_no_longer_emit():
    first, deltas = Scripted(TimeoutError()), []
    ask(Fallback(first, lambda request: first.requests[0].emit("late") or "second"), emit=deltas.append)
    assert not deltas


def test_a_plain_model_runs_in_a_thread_and_may_return_an_awaitable():
    here = threading.current_thread()
    assert ask(Fallback(lambda request: asyncio.sleep(0, threading.current_thread()))) is not here
    assert ask(Fallback(lambda request: repr(request.emit)), timeout=None) == "None"


def test_providers_behind_it_are_all_counted():
    with Server(ChatCompletions) as down, Server(Messages) as up, metered() as account:
        first = down.model(down.wire.error(504), price=(1, 1))
        model = Fallback(first, up.model(up.wire.reply("hi")))
        assert ask(model, timeout=PATIENCE_S).text == "hi"
    assert [spend.estimated for spend in account.spends] == [True, False]
    assert not model.priced and Fallback(first, hanging).priced


def test_mistakes_are_named_at_once():
    for models, rest in ((), 1), (([hanging],), 1), ((hanging,), -1), ((hanging,), "long"):
        with pytest.raises(InvalidError, match=r"one or more models|rest must be"):
            Fallback(*models, rest=rest)
