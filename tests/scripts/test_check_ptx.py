"""Each rule of the PTX check can fail. The instructions are spelled as nvcc 13 spells them."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_ptx.py"

ACQUIRE = "ld.acquire.sys.b32 %r6,[%rd4];"
RELEASE = "st.release.sys.b32 [%rd5],%r6;"
SLOT_LOAD = "ld.relaxed.sys.v2.u64 {%rd24,%rd25}, [%rd3];"
FENCE = "fence.sc.sys;"
ACQUIRE_FENCE = "fence.acquire.sys;"
SOUND = (ACQUIRE, ACQUIRE, ACQUIRE_FENCE, RELEASE, SLOT_LOAD, FENCE)


def run(path):
    return subprocess.run([sys.executable, SCRIPT, path], capture_output=True, text=True, check=False)


def check(*lines):
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write("\n".join(lines))
        file.flush()
        return run(file.name)


def replacing(old, new):
    return [new if line == old else line for line in SOUND]


class CheckPtx(unittest.TestCase):
    def assert_breaks_only(self, subject, lines):
        with self.subTest(lines=lines):
            result = check(*lines)
            failures = [line for line in result.stdout.splitlines() if line.startswith("FAILED")]
            self.assertEqual(result.returncode, 1)
            self.assertEqual(len(failures), 1, result.stdout)
            self.assertIn(subject, failures[0])

    def test_harmless_neighbours_pass(self):
        result = check(
            *SOUND,
            "atom.global.add.u32 \t%r24, [%rd1], 1;",
            "atom.shared.min.u32 \t%r27, [%r26], %r23;",
            "bar.red.popc.u32 %r1, 0, %p1;",
            "fence.acq_rel.sys;",
            "fence.sc.gpu; membar.gl;",
            "// membar.sys;",
            "/* ld.global.nc.u32\n fence.sc.sys; */",
            '.file 1 "membar.sys"',
        )
        self.assertEqual(result.returncode, 0, result.stdout)

    def test_a_volatile_slot_load_will_do(self):
        result = check(*replacing(SLOT_LOAD, "ld.volatile.global.v4.u32 {%r1,%r2,%r3,%r4}, [%rd3];"))
        self.assertEqual(result.returncode, 0, result.stdout)

    def test_read_modify_write(self):
        for line in (
            "atom.add.relaxed.sys.u32 %r8,[%rd6],%r9;",
            "atom.global.sys.add.u32 \t%r21, [%rd17], 1;",
            "@%p1 red.relaxed.sys.add.u32 [%rd6],%r9;",
            "{.reg .b32 t;atom.cas.relaxed.sys.b32 t,[%rd11],%r46,%r44;}",
        ):
            self.assert_breaks_only("read-modify-writes", [*SOUND, line])

    def test_non_coherent_load(self):
        for line in (
            "ld.global.nc.v4.u32 {%r16,%r17,%r18,%r19}, [%rd10];",
            "ld.global.ca.nc.L2::128B.u32 %r1, [%rd10];",
            "ldu.global.u32 %r1, [%rd10];",
        ):
            self.assert_breaks_only("non-coherent", [*SOUND, line])

    def test_a_second_full_fence(self):
        for line in (FENCE, "membar.sys;"):
            self.assert_breaks_only("2 sequentially consistent", [*SOUND, line])

    def test_a_weaker_instruction_is_no_substitute(self):
        for subject, strong, weak in (
            ("0 sequentially consistent", FENCE, "fence.acq_rel.sys;"),
            ("0 sequentially consistent", FENCE, "// fence.sc.sys;"),
            ("2 acquires", ACQUIRE_FENCE, "fence.release.sys;"),
            ("acquires", ACQUIRE, "ld.acquire.gpu.b32 %r6,[%rd4];"),
            ("acquires", ACQUIRE, "ld.relaxed.sys.b32 %r6,[%rd4];"),
            ("release stores", RELEASE, "st.release.gpu.b32 [%rd5],%r6;"),
            ("release stores", RELEASE, "st.relaxed.sys.b32 [%rd5],%r6;"),
            ("vector loads", SLOT_LOAD, "ld.global.v2.u64 {%rd24,%rd25}, [%rd3];"),
            ("vector loads", SLOT_LOAD, "ld.relaxed.sys.b64 %rd24, [%rd3];"),
            ("vector loads", SLOT_LOAD, "ld.volatile.shared.v2.u64 {%rd24,%rd25}, [%r3];"),
        ):
            self.assert_breaks_only(subject, replacing(strong, weak))

    def test_a_failure_names_its_line(self):
        self.assertIn("line 9: membar.sys", check("/* two\nlines */", *SOUND, "membar.sys;").stdout)

    def test_an_empty_file_fails(self):
        self.assertEqual(check().returncode, 1)

    def test_a_missing_file_is_named(self):
        result = run("no-such.ptx")
        self.assertEqual(result.returncode, 2)
        self.assertIn("cannot read no-such.ptx", result.stderr)
