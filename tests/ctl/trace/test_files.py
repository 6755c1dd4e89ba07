"""Gzip, folders, CSV, what is refused, and what is printed."""

import csv
import gzip
import io
import json
import os
import subprocess
import unittest

from fixtures import HEADER, SESSION, Span, TraceCase, chat, console_span, lines, otlp, otlp_span
from harness import CTL

MIB = 1 << 20
LINES = lines(otlp([Span(n, 0, n, chat("f"))]) for n in (1, 2, 3)).encode()
ROWS = "".join(f"{SESSION},0.00{n}000,tool:f,10,2,1\n" for n in (1, 2, 3))


def repeated(text, mib):
    """Gzip of that much of the text, made in no time."""
    return gzip.compress(text * (MIB // len(text))) * mib


class Sources(TraceCase):
    def test_gzip_and_standard_input(self):
        members = b"".join(map(gzip.compress, (LINES[:99], b"", LINES[99:])))
        for content in (LINES, gzip.compress(LINES), members, gzip.compress((HEADER + ROWS).encode())):
            self.assertEqual(self.trace(self.save("named.txt", content)), ROWS)
            self.assertEqual(self.trace("-", stdin=content), ROWS)

    def test_a_folder(self):
        first, *rest = LINES.splitlines(keepends=True)
        self.save("runs/a.jsonl", first)
        self.save("runs/deeper/b", gzip.compress(b"".join(rest)))
        foreign = {
            "LICENSE": "Anyone may use this.\n",
            "README.md": "[A link](x)\n" + HEADER + "are the columns.\n",
            "package.json": '{"name": "x", "data": [{"id": 1}]}',
            "prices.csv": "model,price\nm,1\n",
            "settings.toml": "[[runs]]\n",
            "plot.png": b"\x89PNG\0\0",
            "empty.jsonl": "",
        }
        for name, content in foreign.items():
            self.save(f"runs/{name}", content)
        self.save("runs/.cache/broken.json", "{")
        os.mkfifo(self.folder / "runs/pipe")
        (self.folder / "runs/loop").symlink_to(".")
        self.assertEqual(self.trace("runs"), ROWS)
        for name in [*foreign, ".cache", "pipe", "loop"]:
            self.assertIn(f"skipped runs/{name}: ", self.notes)
        for name in foreign:
            self.assertIn(f"runs/{name}:", self.refusal("runs/a.jsonl", f"runs/{name}"))

    def test_any_text_in_a_prompt(self):
        # Half of a surrogate pair is what is left when an exporter cuts a text short.
        prompts = ["\ud83d", "\ude00", "\ud83d\\", "x" * (3 * MIB), '{"spans": [', "\0"]
        spans = [
            Span(n, 0, 1, {"prompt": prompt, **chat("\U0001f600")}) for n, prompt in enumerate(prompts, 1)
        ]
        self.assertEqual(self.rows(otlp(spans)), ["0.001000,tool:\U0001f600,10,2,1"] * len(prompts))

    @unittest.skipIf(os.environ.get("AGENTGPU_SANITIZE"), "a sanitizer maps more than the limit")
    def test_memory_does_not_follow_the_files_size(self):
        span = json.dumps(otlp_span(Span(1, 0, 1, {**chat(), "prompt": "x" * 60_000}))).encode() + b","
        content = gzip.compress(b'{"batches": [{"spans": [') + repeated(span, 96) + gzip.compress(b"{}]}]}")
        limited = ["prlimit", f"--data={48 * MIB}", CTL, "trace", self.write("file", content)]
        done = subprocess.run(limited, capture_output=True, check=False)
        self.assertEqual(
            done.stdout.decode(), f"{HEADER}{SESSION},0.001000,final_or_text,10,2,0\n", done.stderr
        )


class Refusals(TraceCase):
    def check(self, cases):
        self.save("runs/good", LINES)
        for content, cause in cases:
            with self.subTest(cause):
                self.save("runs/bad.json", content)
                self.assertRegex(self.refusal("runs"), r"^agentgpuctl: runs/bad\.json" + cause)

    def test_broken_files(self):
        packed = gzip.compress(LINES)
        span = console_span(Span(1, 0, 1, chat()))
        self.check(
            [
                (LINES[:-30], rf":3:{len(LINES.splitlines()[2]) - 28}: the file ends in the middle"),
                (LINES + b'"cut', ":4:5: the file ends in the middle"),
                (LINES[30:], ":1:"),
                (LINES + b'{"a": NaN}\n', ":4:7: not valid JSON at 'NaN}"),
                (LINES + b"7\n", ":4:.*JSON objects"),
                (LINES * 1000 + b"{]", ":3001:2: not valid JSON"),
                (LINES.decode().encode("utf-16"), ":1:4: .*UTF-8"),
                (packed[:-1], f": the gzip data is truncated at byte {len(packed) - 1}"),
                (packed + packed[:40], ": the gzip data is truncated"),
                (packed[:-8] + bytes(8), ": the gzip data is damaged"),
                (packed + b"?" + packed[1:], ": the gzip data is damaged"),
                (lines([span, {**span, "end_time": "2025-13-01T00:00:00"}]), ":2:.*'end_time' is '2025-13"),
                (lines([{**span, "start_time": 1e30}]), r":1:.*'start_time' is '1e\+30'"),
                (lines([{**span, "context": None}]), ":1:.*no trace id"),
                ({"simulations": [{"start_time": 1, "messages": []}]}, ":1:.*needs 'id'"),
                ("session,time,route\ns,1,a\n", ":1: the header lacks 'time_s'"),
            ]
        )

    def test_limits(self):
        opening = gzip.compress(b'{"prompt": "')
        self.check(
            [
                ("[" * 100_000, ":1:513: nested deeper than the limit of 512"),
                (opening + repeated(b"x", 4096), ":1:.*larger than the limit of 64 MiB"),
                (gzip.compress(b'{"a": [') + repeated(b"0,", 4096), ":1:.*larger than the limit of 64 MiB"),
                (
                    repeated(b"{}".ljust(4096), 4096),
                    ": no span, log entry or row in the 256 MiB before line 1",
                ),
                (otlp([Span(1, 0, 1, chat("f" * 5000))]), ":1:.*longer than the limit of 4096 bytes"),
            ]
        )

    def test_gzip_of_one_row_without_end(self):
        content = gzip.compress(b"session,time_s,route\n") + repeated(b"s,1,a\n", 4096)
        self.assertIn("bomb: the gzip data expands more", self.refusal(self.save("bomb", content)))

    def test_nothing_to_read(self):
        self.assertIn("absent: No such file", self.refusal("absent"))
        error = self.refusal(self.save("http", otlp([Span(1, 0, 1)])))
        self.assertRegex(error, r"http: no finished model calls\n  skipped 1 span: not a model call")
        self.ctl("trace", code=2)


class Tables(TraceCase):
    def test_as_spreadsheets_save_them(self):
        clean = "a,1234.500000,tool:f,12345,6,1\nb,-0.250000,error,,,0\n"
        for content in [
            HEADER + clean,
            "\ufeffsep=;\r\nSession;Time (s);Route;Input tokens;Output tokens;Tool calls\r\n"
            "b;-0,25;error;;;0\r\n;;;;;\r\na;1.234,5;tool:f;12.345;6,00;1",
            HEADER + '"a","1,234.50","tool:f","12,345",6.0,1\rb,-2.5E-01,error,NA,,0\r',
            (HEADER.replace(",", "|") + "a|1\u00a0234,5|tool:f|12\u202f345|6|1\nb|-0,25|error|||0\n"),
        ]:
            with self.subTest(content):
                self.assertEqual(self.trace(self.save("file", content)), clean)

    def test_numbers_that_could_be_either(self):
        for row, cause in [
            ('s,"1,234",a,,,', "'time_s' is '1,234', where the comma"),
            ('s,"1,23.4",a,,,', "'time_s' is '1,23.4'"),
            ('s,1,a,"12,34",,', "'input_tokens' is '12,34'"),
            ("s,1,a,,4294967295,", "'output_tokens' is '4294967295'"),
        ]:
            self.assertIn(f"file:2: {cause}", self.refusal(self.save("file", HEADER + row)))

    def test_what_keeps_a_header_from_being_read_is_named(self):
        ours, more = "session,time_s,route", ",x" * 19_997
        for content, cause in [
            (f"{ours}{more}\ns,1,a{more}\n", "file:1: more cells in a row than the limit of 16,384"),
            (f"A title\n{more},{ours}\n".replace(",", ";"), "file:2: more cells in a row than the limit"),
            (f"{ours}{more.replace('x', 'x' * 60)}\n", "file:1: more cells in a row than the limit"),
            (ours + more[: 2 * 16_382], "file:1: more cells in a row than the limit"),
            (f"{ours}\ns,1,a{more}\n", "file:2: more cells in a row than the limit"),
            (
                f"{ours},{'x' * MIB}\ns,1,a,\n",
                "file:1: no header ends within the limit of the file's first MiB",
            ),
            ("", "file:1: the file is empty"),
            ('session,"time_s,route\ns,1,a\n', "file:1: a quote is misplaced or never closed"),
        ]:
            with self.subTest(cause):
                self.assertIn(cause, self.refusal(self.save("file", content)))
        widest = more[: 2 * 16_381]
        self.assertEqual(self.rows(f"{ours}{widest}\ns,1,a{widest}\n"), ["1.000000,a,,,"])

    def test_rows_across_the_readers_chunks(self):
        head = "session,time_s,route,remark\r\ns,1,a,"
        for shift in range(-9, 2):
            content = head + "x" * (MIB - len(head) + shift) + '\r\n"t",2,b,\r\n'
            self.assertEqual(self.trace(self.save("file", content)), "s,1.000000,a,,,\nt,2.000000,b,,,\n")
            self.assertIn("file:4: 'time_s'", self.refusal(self.save("file", content + "u,?,c,")))


class Printing(TraceCase):
    NAMES = (
        "=1+1",
        "+1",
        "-1",
        "@a",
        " =1",
        "'=1",
        "'quoted",
        'a,"b"',
        "a;=1",
        "two\nlines",
        "\t=1",
        "\x1b[2J\x9b",
    )

    def test_names_stay_text_and_come_back(self):
        spans = [{**otlp_span(Span(1, 0, 1, chat(name))), "traceId": name} for name in self.NAMES]
        table = self.trace(self.save("spans", spans))
        self.assertNotRegex(table, "[\0-\t\v-\x1f\x7f-\x9f]")
        rows = list(csv.reader(io.StringIO(table)))
        self.assertEqual(len(rows), len(self.NAMES))
        for row in rows:
            self.assertNotRegex(row[0], r"^\s*[-+=@]")

        self.assertEqual(self.trace(self.save("table", HEADER + table)), table)
        first, again = self.ctl_json("trace", "spans"), self.ctl_json("trace", "table")
        self.assertEqual(first, again)
        self.assertLessEqual(set(self.NAMES[:-2]), {row["session"] for row in again["rows"]})

    def test_notes_hold_no_escape_codes(self):
        self.save("runs/good", LINES)
        self.save("runs/\x1b[2J", "other")
        self.trace("runs")
        self.assertEqual(self.notes, "agentgpuctl: skipped runs/\\u001b[2J: not a trace\n")

    def test_json(self):
        done = self.run_ctl(
            "trace", "--json", self.save("file", otlp([Span(1, 0, 1500, chat(tokens=None)), Span(2, 0, 1)]))
        )
        answer = json.loads(done.stdout)
        self.assertEqual(
            [f"agentgpuctl: {note}" for note in answer.pop("notes")], done.stderr.decode().splitlines()
        )
        row = dict(
            zip(HEADER.strip().split(","), [SESSION, 1.5, "final_or_text", None, None, 0], strict=True)
        )
        self.assertEqual(answer, {"rows": [row], "sessions": 1, "calls": 1})
        self.assertIn("absent", self.ctl_json("trace", "absent", code=1)["error"])
