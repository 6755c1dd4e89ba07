"""A restart frees the names and queues of programs that were unloaded, and nobody mixes them up."""

from itertools import count

import pytest
from agentgpu import Agent, Client, ClosedError, Error, InvalidError, Runtime
from scripted import PATIENCE_S, ctl, until
from tally import drain, one


def program(name, states=1, has_queues=False):
    """It has two names of its own in each state, and perhaps a queue."""
    lines = [f"name = '{name}'", f"start = '{name}_0'", "[events]", f"go_{name} = ['field_{name}']"]
    for n in range(states):
        lines += [f"[states.{name}_{n}]", f"call = 'call_{name}_{n}'"]
        lines += [f"queue = 'queue_{name}_{n}'"] * has_queues
        lines.append(f"rules = [{{ on = 'go_{name}', goto = '{name}_{(n + 1) % states}' }}]")
    return "\n".join(lines)


@pytest.fixture
def restart(server, tmp_path):
    def restart():
        server.kill()
        server.start("--state-dir", tmp_path)

    server.start("--state-dir", tmp_path)
    return restart


def unload(server, name):
    ctl("--socket", server.socket, "unload", name)
    until(lambda: name not in str(ctl("--socket", server.socket, "programs")))


def use_up(server, limit, prefix, **options):
    """Loads and unloads programs until none of the limit is left."""
    numbers = count()
    with Client(server.socket) as client:
        for states in 1000, 100, 10, 1:
            with pytest.raises(Error, match=f"limit of {limit}"):
                while True:
                    unload(server, client.load(program(f"{prefix}{next(numbers)}x", states, **options))[0])


def step(client, key, name):
    client.event(key, f"go_{name}", {f"field_{name}": 7})
    return one(client).state


def test_names_are_freed_and_used_again(server, restart, tmp_path):
    with Client(server.socket) as user, Client(server.socket) as rider:
        user.load(program("early", 2))
        user.open("k", "early"), one(user)
        step(user, "k", "early")
        user.close("k"), one(user)
        unload(server, "early")
        rider.load(program("kept", 2))  # Its names are above those that it never uses.
        rider.open("kept", "kept"), one(rider)
        ctl("--socket", server.socket, "unload", "kept")  # Its session keeps it.

        restart()  # With much room left, nothing is freed.
        user.inspect("k")
        assert one(user).status == "refused"
        use_up(server, "32768 names", "a")
        restart()
        with pytest.raises(ClosedError, match="mean something else to this daemon, such as 'early'"):
            user.inspect("k"), drain(user)
        assert step(rider, "kept", "kept") == "kept_1"
        with pytest.raises(InvalidError, match="no loaded program uses that name"):
            rider.event("k", "go_early")

        assert rider.load(program("late", 2)) == ("late", 1)  # It gets the numbers of "early".
        rider.open("k", "late"), one(rider)
        assert step(rider, "k", "late") == "late_1"
        unload(server, rider.load(program("brief"))[0])
        restart()  # There is room again, so the rider keeps what it knows of "brief".
        assert rider.load(program("brief")) == ("brief", 2)
        assert (step(rider, "k", "late"), step(rider, "kept", "kept")) == ("late_0", "kept_0")

    inputs = [one["input"] for one in ctl("--socket", server.socket, "history", "k")["steps"]]
    assert [one["event"] for one in inputs if "event" in one] == ["go_early", "go_late", "go_late"]
    with Runtime(socket=server.socket) as runtime:
        assert Agent(lambda request: "hi", runtime=runtime).run("hi").ok
    server.kill()
    ctl("journal", "verify", tmp_path)
    ctl("journal", "salvage", tmp_path, salvaged := tmp_path / "salvaged")
    server.start("--state-dir", salvaged)
    with Client(server.socket) as client:
        assert step(client, "k", "late") == "late_1"


def test_queues_are_freed_unless_a_worker_has_them(server, restart):
    with Client(server.socket) as worker, Client(server.socket) as owner:
        owner.load(program("served", has_queues=True))
        worker.serve("queue_served_0", 1), one(worker)
        unload(server, "served")
        use_up(server, "4096 queues", "q", has_queues=True)
        for name in "first", "second":
            restart()
            owner.load(program(name, 1000, has_queues=True))
            owner.open(name, name), one(owner)
        owner.load(program("served", has_queues=True))
        owner.open("k", "served"), one(owner)
        assert one(worker).key == "k"
    with Client(server.socket) as worker:
        worker.serve("queue_first_0", 1)
        assert next(one.key for _ in range(2) for one in worker.wait(PATIENCE_S) if one.work) == "first"
