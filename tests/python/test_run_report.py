"""`agentgpuctl run KEY --report`, as a browser shows it."""

import stat

import pytest
from agentgpu import Agent, Limits, Reply, Runtime, ToolCall
from operated import AWKWARD, Operator, asked, awkward, eventful
from scripted import PATIENCE_S, Script

# All that the page is made of.
TAGS = "A ARTICLE B BDI BODY CODE DETAILS DIV H1 H2 HEAD HEADER HTML I LI META P PRE SECTION SPAN"
TAGS += " STYLE SUMMARY TITLE UL"
ATTRIBUTES = "charset class content href http-equiv id lang name open style title"


@pytest.fixture
def service(serve):
    with Runtime(socket=serve()) as runtime:
        yield runtime


@pytest.fixture
def report(service, tmp_path):
    def write(key, name):
        Operator("--socket", service.socket).text("run", key, "--report", tmp_path / name)
        return tmp_path / name

    return write


def check_page(page, path):
    page.requested.clear()
    page.goto(path.as_uri())
    elements = page.evaluate(
        "[...document.querySelectorAll('*')].map(e => [e.tagName, e.getAttributeNames()])"
    )
    assert {tag for tag, _ in elements} <= set(TAGS.split())
    assert {name for _, names in elements for name in names} <= set(ATTRIBUTES.split())
    assert page.evaluate("[...document.links].every(a => document.querySelector(a.getAttribute('href')))")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.requested == [path.as_uri()]


def check_timeline(page, waiting, ended):
    check_page(page, waiting)
    assert page.inner_text("#status") == "waiting"
    assert "so far" in page.get_attribute(".row .approval", "title")

    check_page(page, ended)
    rows = page.evaluate(
        "[...document.querySelectorAll('.row')].map(row => [row.firstChild.textContent, "
        "...[...row.querySelectorAll('i')].map(bar => bar.className)].join(' '))"
    )
    assert rows == [
        "model failed backoff model",
        "lookup failed backoff tool",
        "missing failed",
        "model model",
        "clerk tool delegated",
        "model model",
        "refund approval tool",
        "model model",
        "model model",
    ]
    lefts = [bar.bounding_box()["x"] for bar in page.locator(".row .model").all()]
    assert lefts == sorted(lefts) and lefts[-1] - lefts[0] > 100
    page.click(".row:has-text('refund')")
    assert "answered by billing" in (step := page.inner_text(":target")) and "refunded 250" in step

    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        return int(
            page.evaluate("getComputedStyle(document.body).backgroundColor").strip("rgb(").split(",")[0]
        )

    assert brightness("dark") < 50 < 200 < brightness("light")


def check_awkward(page, path):
    page.set_viewport_size({"width": 400, "height": 800})
    check_page(page, path)
    lines = AWKWARD.replace("\x1b", r"\u001b").replace("\x07", r"\u0007").replace("\x9b", r"\u009b")
    name = lines.replace("\u202e", r"\u202e").replace("\n", r"\u000a")
    assert (page.text_content("h1"), page.title()) == (name, f"{name} · agentgpu")
    assert page.text_content(".label") == f"tenant={name}"
    assert page.locator(".step header b").all_text_contents() == ["user", "model", "send", name, "end"]
    texts = page.locator(".step .text").all_text_contents()
    assert texts[:3] == [lines, lines, f"Error: ValueError: {lines}"] and texts[-1].endswith(lines)
    assert page.locator(".row i").last.get_attribute("title").endswith(name)


def check_long(page, path):
    assert path.stat().st_size < 2_000_000
    check_page(page, path)
    assert page.locator(".step").count() == 2011 and page.locator(".step:visible").count() == 11
    page.click("#timeline .part:first-of-type > summary")
    page.click(".row[href='#step-3']")
    page.click(":target summary")
    assert "9.90 MB more are left out" in page.inner_text(":target")


def test_reports_in_a_browser(service, report, browser):
    """In one test, since the browser takes seconds to start."""
    run = eventful(service).start("Refund 17.", key="job")
    approval = asked(run)
    waiting = report("job", "waiting.html")
    approval.approve(by="billing")
    assert run.result(PATIENCE_S).ok

    run = awkward(service)
    asked(run).approve(by=AWKWARD)
    run.result(PATIENCE_S)

    async def fetch(n: int):
        return "x" * (10 if n else 10_000_000)

    replies = [
        Reply(tool_calls=[ToolCall("fetch", {"n": 250 * step + n}) for n in range(250)]) for step in range(8)
    ]
    agent = Agent(Script(*replies, "done"), [fetch], limits=Limits(parallel=250), runtime=service)
    assert agent.run("go", key="long").ok

    with browser() as page:
        check_timeline(page, waiting, report("job", "ended.html"))
        check_long(page, report("long", "long.html"))
        check_awkward(page, report(AWKWARD, "awkward.html"))


def test_the_file_is_private_and_replaces_only_a_report(service, report, tmp_path):
    operator = Operator("--socket", service.socket)
    Agent(Script("done"), runtime=service).run("go", key="job")
    for name in "old.html", "notes.txt":
        (tmp_path / name).write_text("kept" * 10_000)
    (tmp_path / "link.html").symlink_to("notes.txt")

    assert "does not end in .html" in operator.text("run", "job", "--report", tmp_path / "notes.txt", code=2)
    assert "is a link" in operator.text("run", "job", "--report", tmp_path / "link.html", code=1)
    assert "cannot create" in operator.text("run", "job", "--report", tmp_path / "no" / "a.html", code=1)
    for name in "old.html", "new.html":
        operator.text("run", "unknown", "--report", tmp_path / name, code=1)
    assert (tmp_path / "notes.txt").read_text() == (tmp_path / "old.html").read_text() == "kept" * 10_000
    assert not (tmp_path / "new.html").exists()

    for path in report("job", "old.html"), report("job", "new.html"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600 and path.read_text().endswith("</html>\n")
