"""The manual's links lead somewhere, and the README lists every page."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from conftest import ROOT

DOCS = sorted((ROOT / "docs").rglob("*.md"))
OTHER_PAGES = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "examples/README.md", "tests/promises/README.md"]
PAGES = [ROOT / name for name in OTHER_PAGES] + DOCS

FENCED_BLOCK = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`[^`]*`")
HEADING = re.compile(r"^#{1,6} +(.+)$", re.MULTILINE)
# The target of `[text](target)` or of a picture, and of the definition `[name]: target`.
INLINE_TARGET = re.compile(r"\]\(\s*([^)\s]+)[^)]*\)")
DEFINED_TARGET = re.compile(r"^\[[^\]]+\]: +(\S+)", re.MULTILINE)


def prose(page):
    return FENCED_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    found = set()
    earlier = Counter()
    for heading in HEADING.findall(prose(page)):
        text = INLINE_TARGET.sub("]", heading).strip().lower()
        anchor = re.sub(r"[^\w\- ]", "", text).replace(" ", "-")
        found.add(f"{anchor}-{earlier[anchor]}" if earlier[anchor] else anchor)
        earlier[anchor] += 1
    return found


def relative_links(page):
    """Yields each link as it is written, with the path that it leads to and its anchor."""
    text = CODE_SPAN.sub("code", prose(page))
    for link in INLINE_TARGET.findall(text) + DEFINED_TARGET.findall(text):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        yield link, target.resolve(), unquote(url.fragment)


def broken_links(page):
    broken = []
    for link, target, anchor in relative_links(page):
        if not target.exists():
            broken.append(f"{link}: no such file")
        elif anchor and (target.suffix != ".md" or anchor not in anchors(target)):
            broken.append(f"{link}: no such heading")
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    broken = broken_links(page)
    assert not broken, "\n".join(broken)


def test_the_readme_links_to_every_page():
    linked = {target for _, target, _ in relative_links(ROOT / "README.md")}
    unlisted = [str(page.relative_to(ROOT)) for page in DOCS if page.resolve() not in linked]
    assert not unlisted, "\n".join(unlisted)


def test_broken_links_are_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# The `x-icelock` key\n\n## Limits\n\n## Limits\n\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# A site's folder\n\n"
        "[Good](#a-sites-folder), [`good`](other.md#the-x-icelock-key), [good](other.md#limits-1),\n"
        "[outside](https://example.org/gone.md), `[code](gone.md)`, ![picture](gone.png), [two\n"
        "lines](other.md#comment), [here](#limits).\n"
    )
    assert broken_links(page) == [
        "gone.png: no such file",
        "other.md#comment: no such heading",
        "#limits: no such heading",
    ]
