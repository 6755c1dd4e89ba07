"""A real browser for tests: the system's Chromium, driven by Playwright, which downloads none."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from scripted import PATIENCE_S

_PROGRAM = Path(__file__).with_name("chromium_without_ipv6.py")
_LOOPBACK = ("127.0.0.1", "localhost")
# Neither a page nor the browser itself can reach any other host, by name or by address.
_ONLY_LOOPBACK = [
    "--host-resolver-rules=MAP * ~NOTFOUND" + "".join(f", EXCLUDE {host}" for host in _LOOPBACK),
    "--no-proxy-server",
]


@contextmanager
def open_page(**options):
    """Gives a Playwright page, in a context with these options. `page.requested` lists the URLs so far.

    The block fails if a script raised an error, opened a dialog, or asked for something outside loopback.
    Playwright runs an event loop in this thread meanwhile, so `asyncio.run` can't be called in the block.
    """
    from playwright.sync_api import expect, sync_playwright  # Most tests don't need it.

    assert shutil.which("chromium"), "this test needs Chromium, which ./dev test installs"
    problems, requested = [], []
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=_PROGRAM, args=_ONLY_LOOPBACK) as browser,
    ):
        expect.set_options(timeout=PATIENCE_S * 1000)
        context = browser.new_context(**options)
        context.set_default_timeout(PATIENCE_S * 1000)
        context.on("request", lambda request: requested.append(request.url))
        context.on("weberror", lambda failure: problems.append(failure.error.message))
        context.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page = context.new_page()
        page.requested = requested
        yield page
    assert not problems, problems
    outside = [url for url in requested if urlsplit(url).hostname not in (None, *_LOOPBACK)]
    assert not outside, outside
