"""What `budgets`, `top` and the metrics show of shared amounts."""

import json
import unittest

from harness import encode
from test_metrics import SPACE, Scraped
from watched import ODD_NAME

SHARED = "agentgpu/shared/"
SHOWN_MAX = 256


class Amounts(Scraped):
    def setUp(self):
        super().setUp()
        self.serve("--state-dir", self.folder / "state")
        for preset in "budget", "rate", "claim":
            self.ctl("load", preset)

    def share(self, name, preset, **settings):
        return self.send({"session": SHARED + name, "open": preset, "vars": settings})[0]["run"]

    def shown(self):
        return {row.pop("name"): row for row in self.ctl_json("top", "--interval=50ms")["amounts"]}

    def test_all_three_show_what_is_spent_held_and_waiting(self):
        money = self.share(f"cost/{ODD_NAME}", "budget", total=5 * 10**9, renews=2)
        rate = self.share("rate/provider", "rate", concurrent=1)
        self.send({"session": "plain", "open": "budget", "vars": {"total": 9, "spent": 4}})
        needs = {"amount_1": money, "size_1": 10**9, "amount_2": rate, "size_2": 700}
        spender = self.client(
            *({"session": f"{SHARED}c{n}", "open": "claim", "vars": needs} for n in range(4))
        )
        self.until(self.shown, lambda rows: rows["rate/provider"]["waiting"] == 3)
        used = {"used_1": 25 * 10**7, "used_2": 300}
        spender.stdin.write(encode([{"session": f"{SHARED}c0", "event": "settle", "fields": used}]))

        label = f"{{{SPACE},amount={json.dumps(f'cost/{ODD_NAME}', ensure_ascii=False)}}}"
        expected = {
            f"agentgpu_amount_spent{label}": 0.25,
            f"agentgpu_amount_held{label}": 1,
            f"agentgpu_amount_waiting{label}": 2,
            f'agentgpu_amount_spent{{{SPACE},amount="rate/provider"}}': 300,
            'agentgpu_claims{phase="waiting"}': 2,
            'agentgpu_claims{phase="holding"}': 1,
        }
        self.samples_when(lambda samples: expected.items() <= samples.items())
        self.assertRegex(
            self.ctl("top", "--once", "--interval=50ms"), r"\nrate/provider +\S* *300 +700 +1 +2\n"
        )

        listed = self.ctl_json("budgets")
        costs, plain = listed["budgets"]
        self.assertLessEqual(costs.pop("renews_in_ms"), 86_400_000)
        figures = {"total": 5, "spent": 0.25, "held": 1, "free": 3.75, "per": "day", "calls": 1, "waiting": 2}
        self.assertEqual(costs, {"name": f"cost/{ODD_NAME}", "session": f"{SHARED}cost/{ODD_NAME}"} | figures)
        self.assertEqual((plain["name"], plain["free"]), ("plain", 5))
        self.assertEqual([(one["concurrent"], one["requests"]) for one in listed["rates"]], [(1, 2)])
        text = self.ctl("budgets")
        self.assertRegex(text, r" 5.0000 +day +0.2500 +1.0000 +3.7500 +2\n")
        self.assertRegex(text, r"WAITING +PAUSED FOR\n.* -\n")
        self.assertNotIn("\u202e", text)

        spender.kill()
        self.samples_when(lambda samples: samples['agentgpu_claims{phase="holding"}'] == 0)
        self.daemon.kill()
        self.daemon.wait()
        self.serve("--state-dir", self.folder / "state")
        self.assertEqual(self.shown()["rate/provider"]["spent"], 300)
        self.send({"session": f"{SHARED}rate/provider", "close": True})
        self.until(self.shown, lambda rows: list(rows) == [f"cost/{ODD_NAME}"])

    def test_a_busy_amount_stays_in_view_among_many(self):
        busy = self.share("busy", "budget", total=1)
        self.client({"session": f"{SHARED}c", "open": "claim", "vars": {"amount_1": busy, "size_1": 1}})
        self.until(self.shown, lambda rows: rows["busy"]["held"] == 1)
        self.send(*({"session": f"{SHARED}{n}", "open": "budget"} for n in range(3 * SHOWN_MAX)))
        rows = self.until(self.shown, lambda rows: str(3 * SHOWN_MAX - 1) in rows)
        self.assertEqual((len(rows), next(iter(rows))), (SHOWN_MAX, "busy"))
        self.assertEqual(len(self.ctl_json("budgets")["budgets"]), 3 * SHOWN_MAX + 1)


if __name__ == "__main__":
    unittest.main()
