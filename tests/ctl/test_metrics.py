"""The daemon's metrics, and the dashboard and alert rules, with a real Prometheus."""

import json
import os
import random
import re
import select
import signal
import socket
import subprocess
import unittest
import urllib.error
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

from harness import DAEMON, HERE, PATIENCE_S
from watched import ODD_NAME, Watched

ROOT = HERE.parents[1]
ALERTS = ROOT / "packaging/monitoring/alerts.yml"
ALERT_CASES = HERE / "alert_cases.yml"
DASHBOARD = ROOT / "packaging/monitoring/dashboard.json"
METRIC = re.compile(r"\b(?:agentgpu|process)_\w+")
SPACE = f'space="uid:{os.geteuid()}"'
APPLIED = 'agentgpu_steps_total{status="applied"}'
NAMES_MAX = 100


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=PATIENCE_S) as answer:
        return answer.read().decode()


def listening_on(pid):
    """Gives the process's TCP addresses that listen, as the kernel writes them."""
    own = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            own.add(os.readlink(descriptor))
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


class Scraped(Watched):
    def serve(self, *flags):
        self.daemon = self.start_daemon("--metrics", 0, *flags)
        line = b""
        while b"serving metrics at" not in line:
            self.assertTrue(select.select([self.daemon.stderr], [], [], PATIENCE_S)[0])
            line = self.daemon.stderr.readline()
        self.url = line.split()[-1].decode()
        self.port = urllib.parse.urlsplit(self.url).port

    def serve_everything(self):
        self.serve("--state-dir", self.folder / "state", "--policy", "cohort", "--deadline", "1ms")
        self.load(ODD_NAME, queue=ODD_NAME)
        self.open(ODD_NAME, "secret_key", "b", "c")
        self.send({"session": "c", "event": "answer"})
        self.client({"serve": ODD_NAME, "capacity": 3})
        return self.samples_when(lambda samples: samples["agentgpu_handed_out_total"] == 3)

    def samples(self):
        lines = (line.rpartition(" ") for line in fetch(self.url).splitlines() if not line.startswith("#"))
        return {name: float(value) for name, _, value in lines}

    def samples_when(self, condition):
        return self.until(self.samples, condition)


class Orphans(Scraped):
    def test_are_counted_and_listed(self):
        self.serve()
        self.ctl("load", ROOT / "program/presets/tool_loop.toml")
        self.send({"session": "left", "open": "tool_loop"}, {"session": "over", "open": "tool_loop"})
        self.send({"session": "over", "event": "cancel"})
        self.samples_when(
            lambda samples: samples[f'agentgpu_program_orphans{{{SPACE},program="tool_loop"}}'] == 1
        )
        self.assertEqual(
            [one["session"] for one in self.ctl_json("sessions", "--orphans")["sessions"]], ["left"]
        )


class Endpoint(Scraped):
    def test_is_off_by_default(self):
        self.assertEqual(listening_on(self.start_daemon().pid), [])

    def test_a_bare_port_is_on_loopback_and_cannot_be_taken_twice(self):
        self.serve()
        self.assertEqual(listening_on(self.daemon.pid), [f"0100007F:{self.port:04X}"])
        second = self.spawn(*DAEMON, "--socket", self.folder / "second", f"--metrics=localhost:{self.port}")
        self.assertRegex(second.stderr.read().decode(), f"cannot serve metrics: .*{self.port}.*in use")
        self.assertEqual(second.wait(PATIENCE_S), 1)

    def test_a_bad_address_is_refused(self):
        ports = ("65536", "-1", "80s", "1,2", "localhost", "127.0.0.1:", "[::1]")
        hosts = (":0", "::1:0", "1.2.3:0", "[::1]:0", "0,localhost:0")
        for cause, addresses in ("a port from 0 to 65535", ports), ("the host must be", hosts):
            for address in addresses:
                daemon = self.spawn(*DAEMON, "--check-config", f"--metrics={address}")
                self.assertIn(cause, daemon.stderr.read().decode(), address)
                self.assertEqual(daemon.wait(PATIENCE_S), 2)

    def test_slow_and_rubbish_clients_harm_nothing(self):
        self.serve()

        def connect(data):
            peer = socket.create_connection(("127.0.0.1", self.port), PATIENCE_S)
            self.addCleanup(peer.close)
            with suppress(ConnectionError):
                peer.sendall(data)
            return peer

        huge_body = b"POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n"
        for data in random.Random(1).randbytes(100_000), b"GET /" + b"a" * 100_000, huge_body, b"\r\n\r\n":
            connect(data).close()
        for _ in range(10):
            connect(b"GET /metrics HTTP/1.1\r\n\r\n").close()  # It does not wait for the answer.
        with self.assertRaisesRegex(urllib.error.HTTPError, "404"):
            fetch(self.url.replace("metrics", "socket.status"))

        for _ in range(12):  # More than there are threads.
            connect(b"GET /metrics HTTP/1.1\r\nHost: ")
        self.assertEqual(self.open("survey", "a")[0]["status"], "applied")
        self.samples_when(lambda samples: samples["agentgpu_sessions"] == 1)
        connect(b"GET /met")
        self.daemon.send_signal(signal.SIGTERM)
        self.assertEqual(self.daemon.wait(PATIENCE_S), 0)


class Values(Scraped):
    def test_they_are_what_happened(self):
        self.serve_everything()
        odd = json.dumps(ODD_NAME, ensure_ascii=False)
        expected = {
            "agentgpu_sessions": 3,
            "agentgpu_sessions_max": 20000,
            "agentgpu_clients": 1,
            "agentgpu_timers": 2,
            "agentgpu_deadline_seconds": 0.001,
            'agentgpu_steps_total{status="refused"}': 0,
            f"agentgpu_space_sessions{{{SPACE}}}": 2,
            f"agentgpu_program_running_sessions{{{SPACE},program={odd}}}": 2,
            f"agentgpu_program_final_sessions{{{SPACE},program={odd}}}": 1,
            f"agentgpu_queue_waiting{{{SPACE},queue={odd}}}": 1,
            f"agentgpu_queue_held{{{SPACE},queue={odd}}}": 3,
            f"agentgpu_queue_workers{{{SPACE},queue={odd}}}": 1,
            f'agentgpu_route_steps_total{{route={odd[:-1]}/asking/poke"}}': 3,
        }
        samples = self.samples_when(lambda samples: expected.items() <= samples.items())
        self.assertNotIn("secret_key", "".join(samples))
        for name in "agentgpu_latency_seconds", "agentgpu_journal_commit_seconds":
            counts = [value for key, value in samples.items() if key.startswith(f"{name}_bucket")]
            self.assertEqual(counts, sorted(counts))
            self.assertEqual(counts[-1], samples[f"{name}_count"])
            self.assertGreater(samples[f"{name}_sum"], 0)

        manual = (ROOT / "docs/reference/metrics.md").read_text()
        documented = set(re.findall(r"`(?:agentgpu_)?(\w+)[`{]", manual))
        served = re.findall(r"^# TYPE (?:agentgpu_|(?=process_))(\w+)", fetch(self.url), re.MULTILINE)
        self.assertEqual(set(served) - documented, set())

    def test_labels_are_bounded_and_counters_never_fall(self):
        self.serve()
        names = [f"p{number}" for number in range(NAMES_MAX + 5)]
        for number, name in enumerate(names):
            self.load(name, queue=name, number=number)
        self.send(*({"session": name, "open": name} for name in names))
        self.send(*({"session": name, "event": "poke"} for name in names))

        def series(samples, name):
            return {key: value for key, value in samples.items() if key.startswith(f"agentgpu_{name}{{")}

        self.samples_when(lambda samples: samples[APPLIED] == 2 * len(names))
        full = self.samples()  # The first may have been taken while the figures were being written.
        for name, each in ("route_steps_total", 2), ("program_running_sessions", 1), ("queue_waiting", 2):
            self.assertEqual(len(series(full, name)), NAMES_MAX + 1, name)
            self.assertEqual(sum(series(full, name).values()), each * len(names), name)

        self.send(*({"session": name, "close": True} for name in names))
        for name in names[-10:]:
            self.ctl("unload", name)
        self.samples_when(lambda samples: samples["agentgpu_program_versions"] == len(names) + 1 - 10)
        self.load("newcomer", number=1000)
        self.open("newcomer", "a")
        expected = series(full, "route_steps_total")
        expected['agentgpu_route_steps_total{route="(other)"}'] += 1
        expected[next(key for key in expected if key.endswith('/open"}'))] += 1
        self.samples_when(lambda samples: series(samples, "route_steps_total") == expected)


class WithPrometheus(Scraped):
    def promtool(self, *arguments, stdin=None):
        command = [self.tool("promtool"), *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def start_prometheus(self):
        job = {"job_name": "agentgpu", "static_configs": [{"targets": [f"127.0.0.1:{self.port}"]}]}
        pace = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
        config = {"global": pace, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
        server = self.spawn(
            self.tool("prometheus"),
            f"--config.file={self.write('prometheus.yml', json.dumps(config))}",
            f"--storage.tsdb.path={self.folder / 'series'}",
            "--web.listen-address=127.0.0.1:0",
            "--log.level=warn",
        )
        (address,) = self.until(lambda: listening_on(server.pid), bool)
        self.api = f"http://127.0.0.1:{int(address.partition(':')[2], 16)}/api/v1"

    def ask_prometheus(self, path, **parameters):
        try:
            return json.loads(fetch(f"{self.api}/{path}?{urllib.parse.urlencode(parameters)}"))["data"]
        except urllib.error.HTTPError as error:
            self.assertEqual(error.code, 503, (parameters, error.read()))  # It is still starting.
            return {"result": []}

    def query(self, expression):
        return self.ask_prometheus("query", query=expression)["result"]

    def test_each_alert_fires_and_is_quiet(self):
        self.promtool("check", "rules", ALERTS)
        self.promtool("test", "rules", ALERT_CASES)
        alerts = set(re.findall(r"alert: Agentgpu(\w+)", ALERTS.read_text()))
        self.assertEqual(set(re.findall(r'alertname="Agentgpu(\w+)"', ALERT_CASES.read_text())), alerts)
        manual = (ROOT / "docs/operating/troubleshooting.md").read_text()
        self.assertEqual({alert for alert in alerts if f"{alert}`" not in manual}, set())

    def test_it_scrapes_all_that_the_dashboard_and_the_alerts_name(self):
        self.serve_everything()
        self.ctl("load", "budget")
        self.send({"session": f"agentgpu/shared/{ODD_NAME}", "open": "budget"})
        self.samples_when(lambda samples: "agentgpu_amount_held" in "".join(samples))
        self.promtool("check", "metrics", stdin=fetch(self.url))
        self.start_prometheus()
        self.until(lambda: self.query("rate(agentgpu_sessions[1m])"), bool)
        self.open(ODD_NAME, "d")  # So that some rates are above 0.

        stored = set(self.ask_prometheus("label/__name__/values"))
        missing = set(METRIC.findall(DASHBOARD.read_text() + ALERTS.read_text())) - stored
        # tests/python/test_cluster_operator.py looks for those of a cluster.
        self.assertEqual({name for name in missing if not name.startswith("agentgpu_cluster_")}, set())
        self.assertIn(ODD_NAME, self.ask_prometheus("label/queue/values"))
        panels = json.loads(DASHBOARD.read_text())["panels"]
        for target in (target for panel in panels for target in panel.get("targets", ())):
            expression = target["expr"].replace("$instance", f"127.0.0.1:{self.port}")
            expression = expression.replace("$__rate_interval", "5m")
            if "agentgpu_cluster_" in expression:
                self.assertEqual(self.query(expression), [])
                continue
            results = self.until(lambda expression=expression: self.query(expression), bool)
            legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
            self.assertLessEqual(legend, results[0]["metric"].keys(), expression)

        (group,) = self.ask_prometheus("rules")["groups"]
        self.assertEqual({rule["health"] for rule in group["rules"]}, {"ok"})
        self.load("p", queue="unserved")
        self.open("p", "e")
        self.until(lambda: self.query('ALERTS{alertname="AgentgpuQueueUnserved", queue="unserved"}'), bool)


if __name__ == "__main__":
    unittest.main(verbosity=2)
