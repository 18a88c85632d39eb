"""A site's console in Debian's Chromium. With ICELOCK_PICTURES=DIR, each picture is kept there, wide and narrow."""

import os
import shutil
import socket
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from sites import COLUMNS, METRICS, rows

FLAGS = ["--disable-quic", "--host-resolver-rules=MAP localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
FORBIDDEN = "forbidden-word"
# The text of two headings, cells or links that lie over each other, and whether the page is wider than its window.
LAYOUT_FAULTS = """() => {
  const faults = document.documentElement.scrollWidth > innerWidth ? ["wider than the window"] : [];
  const boxOf = (element) => {
    const range = document.createRange();
    range.selectNodeContents(element);
    return range.getBoundingClientRect();
  };
  for (const row of document.querySelectorAll("thead tr, header, nav, .head")) {
    const parts = [...row.children].filter((part) => part.innerText.trim() && !part.querySelector(".unseen"));
    for (const [index, first] of parts.entries()) {
      for (const second of parts.slice(index + 1)) {
        const [a, b] = [boxOf(first), boxOf(second)];
        const overlaps = a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 1 && b.top < a.bottom - 1;
        if (overlaps) faults.push(`${first.innerText} over ${second.innerText}`);
      }
    }
  }
  return faults;
}"""


class Console:
    def __init__(self, site, browser):
        self.site, self.browser = site, browser
        self.contexts, self.violations = [], []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        # Browsers allow a passkey only on a host name.
        self.url = f"http://localhost:{self.port}"
        site.settings["console"] = {"url": self.url}
        site.contract["properties"] = [*COLUMNS, {"name": "day", "logicalType": "date"}]
        report = {"name": "monthly", "destination": "partner", "purpose": "returns", "period": "month"}
        report["where"] = ["day={first_day}"]
        report["tables"] = [{"name": "parts", "metrics": ["n"], "by": ["part"]}, {"name": "all", "metrics": ["n"]}]
        dimensions = [{"name": "part"}, {"name": "id"}, {"name": "day"}]
        metrics = [*METRICS["metrics"], {"name": "tiny", "agg": "average", "expr": "0.0002 + id / 1e9"}]
        site.metrics = [METRICS | {"dimensions": dimensions, "metrics": metrics, "reports": [report]}]
        (site.root / "rules").mkdir()
        (site.root / "rules/word.yar").write_text(f'rule word {{ strings: $a = "{FORBIDDEN}" condition: $a }}')

    def serve(self):
        """The inbox is watched from here on, so deliveries come on a disk."""
        worker = self.site.start("serve", "--listen", f"127.0.0.1:{self.port}")
        worker.wait_for(lambda: "Watching" in worker.log.read_text(), "serve to start")

    def deliver(self, records, feed="rows", number=None, key="operator", status=0):
        site = self.site
        disk = site.folder / "disk"
        shutil.rmtree(disk, ignore_errors=True)
        if number:
            site.sequences[feed] = number - 1
        site.pack([{"day": "2025-01-01"} | record for record in records], feed, out=disk, key=key)
        (request,) = site.run("ingest", disk, status=status)
        return request["id"]

    def publish(self, first, count=6, day="2025-01-01"):
        return self.site.approve(self.deliver([record | {"day": day} for record in rows(first, count)]))["id"]

    def enter(self, person, path=None):
        self.contexts.append(self.browser.new_context(viewport={"width": 1280, "height": 720}, base_url=self.url))
        page = self.contexts[-1].new_page()
        page.on("console", lambda said: "Content Security Policy" in said.text and self.violations.append(said.text))
        page.goto(self.site.run("login", "--key", person)["url"])
        expect(page.locator("header")).to_contain_text(person)
        if path:
            page.goto(path)
        return page

    def picture(self, page, name):
        for width in [390, 1280]:
            page.set_viewport_size({"width": width, "height": 720})
            assert page.evaluate(LAYOUT_FAULTS) == [], f"{name} at {width} pixels"
            if folder := os.environ.get("ICELOCK_PICTURES"):
                page.screenshot(path=Path(folder) / f"{name}-{width}.png", full_page=True)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture(params=["embedded", "on servers"])
def console(request, site, browser):
    """Not yet initialised or served."""
    if request.param == "on servers":
        request.getfixturevalue("place").house(site)
    console = Console(site, browser)
    yield console
    for context in console.contexts:
        context.close()
    assert console.violations == []
    site.verify()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def title(page):
    return page.get_by_role("heading", level=1)


def decide(page, verdict, reason="as agreed"):
    page.get_by_label("Reason").fill(reason)
    press(page, verdict)


def send_twice(page, name):
    """As a double click does: the form is sent, and sent again before the browser has left its page."""
    button = page.get_by_role("button", name=name, exact=True)
    action, body = button.evaluate("(b) => [b.form.action, new URLSearchParams(new FormData(b.form, b)).toString()]")
    headers = {"content-type": "application/x-www-form-urlencoded"}
    cookies = "; ".join(f"{cookie['name']}={cookie['value']}" for cookie in page.context.cookies())
    target = action.replace("localhost", "127.0.0.1")
    assert page.request.post(target, data=body, headers=headers | {"cookie": cookies}, max_redirects=0).status == 303
    with page.expect_navigation():
        button.click()
