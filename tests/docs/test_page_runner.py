"""The runner passes a correct page, and names the line of a wrong one."""

from pathlib import Path

import pytest
from manual import PageError
from page_runner import matches, run_page


def block(info, text, marker=None):
    return (f"<!-- {marker} -->\n" if marker else "") + f"```{info}\n{text}\n```\n"


def output(text):
    return block("text", text, "output")


@pytest.fixture
def run(tmp_path):
    def run(*parts, **options):
        (tmp_path / "page.md").write_text("".join(parts))
        run_page(tmp_path / "page.md", **options)

    return run


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        (block("sh", "echo one") + output("two"), "5: the output differs"),
        (block("python", "print(1); print(2)") + output("1"), "5: the output differs"),
        (block("sh", "true") + block("sh", "false\ntrue"), "4: the block failed"),
        (block("sh", "sleep 100 &\nfalse"), "1: the block failed"),
        (block("python", "\n1 / 0"), "1: the block failed.*line 3.*ZeroDivisionError"),
        (block("python", "raise SystemExit"), "1: the block failed"),
        (block("sh", "true", "fails"), "2: the block succeeded"),
        (block("sh", "true", "skip"), "1: unknown marker 'skip'"),
        (block("sh", "true", "not run"), "1: unknown marker"),
        ("<!-- fails -->\nText.\n", "1: no code block follows"),
        (block("bash", "true"), "1: unknown language 'bash'"),
        (block("", "true"), "1: the block has no language"),
        ("Text.\n\n    true\n", "3: an indented block has no language"),
        (block("c", "int x;"), "1: a C or C.. block needs a title"),
        (block('text title="../file"', "x"), "1: a title must name a file"),
        (block("python", "def f(:", "not run: a reason"), "2: the block is not valid python"),
        (block("sh", "if true", "not run: a reason"), "2: the block is not valid sh"),
        (block("sh", "true", "not run: a reason") + output(""), "6: output must .* follow a block that runs"),
        (block("toml", "a ="), "1: the block is not valid toml"),
        (block("json", "{"), "1: the block is not valid json"),
        ("- Item\n\n    ```sh\n    false\n    ```\n", "3: the block failed"),
        # This raises the event that a look-up would, and looks nothing up.
        (
            block("python", "import sys; sys.audit('socket.getaddrinfo', 'host.invalid')", "fails"),
            "2: the block tried to reach the network.*host.invalid",
        ),
    ],
)
def test_a_wrong_page_fails_at_its_line(run, page, complaint):
    with pytest.raises(PageError, match=f"(?s)page.md:{complaint}"):
        run(page)


def test_a_block_that_hangs_fails(run):
    with pytest.raises(PageError, match=r"page\.md:1: the block did not end within"):
        run(block("sh", "sleep 100"), timeout_s=0.1)


def test_blocks_share_their_files_and_variables_and_a_daemon(run):
    run(
        block('text title="notes/one.txt"', "one"),
        block("python", "text = open('notes/one.txt').read()"),
        block("python", "1 / 0", "fails"),
        block("python", "print(text)"),
        output("one"),
        block("sh", "cd notes; name=one.txt; agentgpuctl status; pkg-config --libs agentgpu"),
        block("sh", "echo no >&2; false; true", "fails"),
        output("no"),
        block("sh", "cat $name"),
        output("one"),
        block("sh", "false", "not run: a reason"),
    )


def test_a_page_can_do_without_the_daemon(run):
    run("<!-- no daemon -->\n", block("sh", "[[ ! -v AGENTGPU_SOCKET ]]"))


def test_nothing_outlives_its_page(run, tmp_path):
    run(block("sh", f"(setsid sleep 100 & echo $! >{tmp_path}/pid)"))
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()


def test_the_providers_libraries_reach_the_mock(run):
    script = """from agentgpu import Agent, models
for model in models.OpenAI("m"), models.OpenAI("m", api="responses"), models.Anthropic("m"):
    print(Agent(model).run("Hello").text)"""
    run(block("python", script), output("Hello from the mock model.\n" * 3))


@pytest.mark.parametrize(
    ("expected", "printed", "is_match"),
    [
        ("took ... ms", "took 3 ms  \n", True),
        ("a\n...\nz", "a\nb\nc\nz\n", True),
        ("a\n...\nz", "a\nz\n", True),
        ("a\n...\nz", "a\nb\n", False),
        ("a.c", "abc\n", False),
        ("a", "", False),
    ],
)
def test_dots_match_anything(expected, printed, is_match):
    assert matches(expected, printed) == is_match
