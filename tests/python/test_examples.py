import re
import subprocess
import sys
from pathlib import Path

import pytest
from scripted import PATIENCE_S

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "python"


@pytest.fixture
def configured(serve, monkeypatch, tmp_path_factory):
    """Keeps a child process from using a daemon that this machine may have."""
    monkeypatch.setenv("AGENTGPU_SOCKET", str(serve("--state-dir", tmp_path_factory.mktemp("daemon"))))


def python(*arguments, cwd=None):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, cwd=cwd, check=False)
    assert done.returncode == 0, done.stderr
    return done


def test_the_quick_start_is_the_readmes_and_prints_only_its_answer(configured):
    done = python(EXAMPLES / "quick_start.py")
    assert (done.stdout, done.stderr) == ("done: It is 18 °C and sunny in Lisbon.\n", "")
    in_readme = re.findall(r"```python.*?\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    assert (EXAMPLES / "quick_start.py").read_text().endswith(in_readme)


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("streaming.py", "It is 18 °C and sunny in Lisbon. [done]\n"),
        ("mcp_tools.py", "done: It is 18 °C and sunny in Lisbon.\n"),
        ("typed_output.py", "Forecast(city='Lisbon', celsius=18)\n"),
    ],
)
def test_a_short_example_prints_its_answer(configured, name, printed):
    done = python(EXAMPLES / name)
    assert (done.stdout, done.stderr) == (printed, "")


def test_an_approval_comes_from_a_second_process_after_the_first_was_killed(tmp_path):
    def ask():
        process = subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True, cwd=tmp_path)
        assert "waits" in process.stdout.readline()
        return process

    script = EXAMPLES / "approval.py"
    with ask() as killed:
        killed.kill()
    with ask() as asker:
        assert python(script, "approve", cwd=tmp_path).stdout.startswith("approve refund")
        assert asker.communicate(timeout=PATIENCE_S)[0].startswith("done: 'paid 49.90 euros for order 17")


def test_rollouts_end_and_show_their_progress(configured):
    done = python(EXAMPLES / "rollouts.py", "100")
    assert sum(int(line.split()[0]) for line in done.stdout.splitlines()) == 100
    assert "done" in done.stdout and "100/100" in done.stderr
