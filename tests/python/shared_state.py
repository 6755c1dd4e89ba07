"""A context, or deps, that the tests of the adapters let tools and callbacks change in place."""

from dataclasses import dataclass, field


@dataclass
class Tally:
    count: int = 0
    log: list[str] = field(default_factory=list)

    def add(self, line):
        self.count += 1
        self.log.append(line)


class Basket:
    """Of a plain class."""

    def __init__(self):
        self.items = []


@dataclass
class Shopper:
    basket: Basket = field(default_factory=Basket)


def live_and_replayed(run, make=Tally):
    """Calls `run`, which uses one key, with two new objects. Gives both."""
    both = make(), make()
    for one in both:
        run(one)
    return both
