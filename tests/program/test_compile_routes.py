"""compile_routes, which the build runs on users' programs. The arguments are it and a C++ compiler."""

import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

COMPILE_ROUTES, COMPILER = sys.argv[1:3]


def program(name: str) -> str:
    """The program, its state and its event all have this name."""
    quoted = json.dumps(name, ensure_ascii=False)
    return f"""name = {quoted}
start = {quoted}
vars.n = 0
events.{quoted} = []
states.{quoted}.rules = [{{ on = {quoted}, set.n = "n + 1" }}]
"""


class CompileRoutesTest(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def run_on(self, *texts: str | None) -> subprocess.CompletedProcess[str]:
        files = [f"{i}.toml" for i in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            if text is not None:
                (self.folder / file).write_text(text, encoding="utf-8")
        command = [COMPILE_ROUTES, "out", *files]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)

    def code_of(self, *texts: str) -> str:
        """What a compiler sees of both files."""
        done = self.run_on(*texts)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        lines = [
            line for path in sorted(self.folder.glob("out/*")) for line in path.read_bytes().split(b"\n")
        ]
        own = b"\n".join(line for line in lines if not line.startswith((b"#include", b"#pragma")))
        command = [COMPILER, "-std=c++20", "-E", "-P", "-Wall", "-Werror", "-x", "c++", "-"]
        return subprocess.run(command, input=own, stdout=subprocess.PIPE, check=True).stdout.decode()

    def refusal_of(self, *texts: str | None) -> str:
        done = self.run_on(*texts)
        self.assertEqual(done.returncode, 1)
        self.assertFalse((self.folder / "out").exists())
        return done.stderr

    def test_no_name_changes_the_code(self) -> None:
        plain = self.code_of(program("plain"))
        self.assertIn("vars[0] = arithmetic::add(vars[0], int64_t{1});", plain)
        for name in [
            '"; abort(); "',
            "ends in \\",
            "*/ x /*",
            "??/",
            "{0} {",
            "clé/会話",
            "a\u2028b",
            "\u202eright",
        ]:
            with self.subTest(name):
                self.assertEqual(self.code_of(program(name)), plain)

    def test_programs_with_the_same_routes_are_compiled_once(self) -> None:
        self.assertEqual(self.code_of(program("a"), program("b")), self.code_of(program("a")))
        self.assertIn("run_2", self.code_of(program("a"), program("a").replace("n + 1", "n + 2")))

    def test_a_name_with_a_new_line_is_refused(self) -> None:
        self.assertRegex(self.refusal_of(program("a\n#error")), r"^0\.toml:1: .*control character.*\n\Z")

    def test_a_mistake_is_reported_with_its_file_and_line(self) -> None:
        wrong = program("b").replace("n + 1", "m + 1")
        self.assertRegex(self.refusal_of(program("a"), wrong), r"^1\.toml:5: .*'m'")

    def test_a_missing_file_is_named(self) -> None:
        self.assertEqual(
            self.refusal_of(program("a"), None), "can't read 1.toml: No such file or directory\n"
        )

    def test_too_many_programs_are_refused(self) -> None:
        texts = [program("a").replace("n + 1", f"n + {i + 1}") for i in range(256)]
        self.assertIn("255.toml: a build compiles at most 255 programs", self.refusal_of(*texts))


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
