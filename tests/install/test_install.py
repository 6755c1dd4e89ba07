"""What `cmake --install` has put under AGENTGPU_PREFIX. zsh and fish are tried where they are installed."""

import os
import pty
import re
import select
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
PREFIX = Path(os.environ["AGENTGPU_PREFIX"])
SHARE = PREFIX / "share"

sys.path.insert(0, str(SOURCE / "packaging"))
from manuals import man, usage  # noqa: E402


def run(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    if done.returncode != 0 or done.stderr:
        raise AssertionError(f"{command} exited with {done.returncode}: {done.stderr}")
    return done.stdout


def help_of(program, *words):
    return run(PREFIX / "bin" / program, *words, "--help")


def flags_in(text):
    return re.findall(r"(?m)^  (?:-\w,)?(--[\w-]+)", text)


def commands():
    return re.findall(r"(?m)^  (\S+)", help_of("agentgpuctl").split("Subcommands:")[1].split("\n\n")[0])


class Library(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.libraries = next(PREFIX.rglob("libagentgpu.so")).parent

    def check_runs(self, program):
        """With no daemon, an example that has found the library says so."""
        socket = str(self.folder / "none.sock")
        with self.assertRaisesRegex(AssertionError, f"exited with 1: one_agent: .*{re.escape(socket)}"):
            run(program, AGENTGPU_SOCKET=socket, LD_LIBRARY_PATH=str(self.libraries))

    def test_pkg_config(self):
        found = {"PKG_CONFIG_LIBDIR": str(self.libraries / "pkgconfig")}
        version = run("pkg-config", "--modversion", "agentgpu", **found)
        self.assertEqual(f"agentgpud {version}", run(PREFIX / "bin/agentgpud", "--version"))
        flags = run("pkg-config", "--cflags", "--libs", "agentgpu", **found).split()
        run("cc", SOURCE / "examples/one_agent.c", *flags, "-o", self.folder / "one_agent")
        self.check_runs(self.folder / "one_agent")

    def test_find_package(self):
        (self.folder / "CMakeLists.txt").write_text(f"""
            cmake_minimum_required(VERSION 3.16)
            project(consumer C)
            find_package(agentgpu 0.1 REQUIRED)
            add_executable(one_agent "{SOURCE}/examples/one_agent.c")
            target_link_libraries(one_agent agentgpu::agentgpu)""")
        run("cmake", "-S", self.folder, "-B", self.folder / "b", "-GNinja", f"-DCMAKE_PREFIX_PATH={PREFIX}")
        run("cmake", "--build", self.folder / "b")
        self.check_runs(self.folder / "b/one_agent")


class ManPages(unittest.TestCase):
    def render(self, page):
        return run("groff", "-man", "-Tascii", "-ww", "-P-cbou", "-rLL=300n", SHARE / "man" / page)

    def test_the_daemon_has_every_flag(self):
        page = self.render("man8/agentgpud.8")
        for flag in flags_in(help_of("agentgpud")):
            self.assertRegex(page, rf"(?m)^ +(-\w, )?{flag}\s")
        self.assertRegex(page, r"--max-sessions \w+\s+The size .* From 1 to 67108864\. +Default: 2097152\.")
        self.assertIn("--metrics [HOST:]PORT", page)

    def test_the_tool_has_every_command_with_its_flags_and_example(self):
        page = self.render("man1/agentgpuctl.1")
        common = flags_in(help_of("agentgpuctl"))
        for command in commands():
            with self.subTest(command):
                section = "".join(
                    re.findall(rf"(?m)^   agentgpuctl {command} .*\n(?:(?: {{4}}.*)?\n)*", page)
                )
                text = help_of("agentgpuctl", command)
                examples = re.findall(r"(?m)^  (.*agentgpuctl .*)", text.partition("\nExample")[2])
                self.assertTrue(examples)
                for wanted in [*set(flags_in(text)).difference(common), *examples]:
                    self.assertIn(wanted, section)

    def test_text_is_never_a_request(self):
        self.assertEqual(man.text(".so x\n'a \\n µs"), "\\&.so x\n\\(aqa \\en \\[u00B5]s")

    def test_checks_are_read_from_the_type(self):
        self.assertEqual(usage.split_type("UINT:INT in [1 - 1024]"), ("UINT", [], "1 to 1024"))
        self.assertEqual(usage.split_type("TEXT:{auto,cpu}"), ("TEXT", ["auto", "cpu"], ""))
        self.assertEqual(usage.split_type("[HOST:]PORT"), ("[HOST:]PORT", [], ""))


class Completions:
    """What each shell must make of a line and a Tab."""

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.folder / "my_agent.toml").touch()
        self.environment = {"HOME": str(self.folder), "PATH": f"{PREFIX}/bin:{os.defpath}", "TERM": "dumb"}

    def test_completions(self):
        for typed, rest in [
            ("agentgpuctl simu", "late"),
            ("agentgpuctl --json journal sal", "vage"),
            ("agentgpuctl --socket /a/b calib", "rate"),
            ("agentgpuctl bench --seco", "nds"),
            ("agentgpuctl status --seco", ""),
            ("agentgpuctl replay --clock vi", "rtual"),
            ("agentgpuctl check my_", "agent.toml"),
            ("agentgpuctl session my_", ""),
            ("agentgpud --engine=cp", "u"),
            ("agentgpud --log-level de", "bug"),
            ("agentgpud --no-park --config my_", "agent.toml"),
            ("agentgpud --max-sessions my_", ""),
        ]:
            with self.subTest(typed):
                self.assertEqual(self.complete(typed).rstrip(" ="), typed + rest)


class AtATerminal(Completions):
    def start(self, command, setup):
        self.terminal, child = pty.openpty()
        self.addCleanup(os.close, self.terminal)
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], child)
        shell = subprocess.Popen(
            ["setsid", "--ctty", *command], cwd=self.folder, env=self.environment, **streams
        )
        os.close(child)
        self.addCleanup(shell.wait)
        self.addCleanup(shell.kill)
        self.type(f"{setup}; PS1=ready$((1 + 1))\n", "ready2")

    def type(self, keys, pattern):
        os.write(self.terminal, keys.encode())
        shown = ""
        while not (found := re.search(pattern, shown, re.DOTALL)):
            self.assertTrue(select.select([self.terminal], [], [], 60)[0], f"the shell shows {shown!r}")
            shown += os.read(self.terminal, 4096).decode()
        return found

    def complete(self, typed):
        # Ctrl-A goes to the line's start, where a command is put that prints it.
        return self.type(f"{typed}\t\x01echo got$((1 + 1)) \n", r"got2 ([^\r\n]*).*ready2")[1]


class Bash(AtATerminal, unittest.TestCase):
    def setUp(self):
        super().setUp()
        self.start(["bash", "--norc", "-i"], f"for f in {SHARE}/bash-completion/completions/*; do . $f; done")


@unittest.skipUnless(shutil.which("zsh"), "there is no zsh")
class Zsh(AtATerminal, unittest.TestCase):
    def setUp(self):
        super().setUp()
        setup = f"bindkey -e; fpath+={SHARE}/zsh/site-functions; autoload compinit; compinit -uD"
        self.start(["zsh", "-fi"], setup)


@unittest.skipUnless(shutil.which("fish"), "there is no fish")
class Fish(Completions, unittest.TestCase):
    def complete(self, typed):
        script = f"set -p fish_complete_path {SHARE}/fish/vendor_completions.d; cd; complete -C $argv[1]"
        offers = run("fish", "--no-config", "-c", script, typed, **self.environment).splitlines()
        start, _, word = typed.rpartition(" ")
        words = {offer.split("\t")[0] for offer in offers if offer.startswith(word)}
        return f"{start} {words.pop()}" if len(words) == 1 else typed


if __name__ == "__main__":
    unittest.main()
