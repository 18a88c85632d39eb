"""Files in the console: submitted, returned, corrected and released. Embedded, and on PostgreSQL with S3."""

import io

from browsing import decide, press, title
from matplotlib.figure import Figure
from playwright.sync_api import expect

SMALL = b"ward,stays\n<b>north</b>,120\nsouth,2\n"
MERGED = b"ward,stays\nall,122\n"
SCRIPT = b'<svg xmlns="http://www.w3.org/2000/svg" onload="document.title=7*6"><rect width="9" height="9"/></svg>'


def chart():
    figure = Figure(figsize=(5, 2.5))
    figure.subplots().bar(["January", "February", "March"], [120, 85, 140])
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


def choose(page, row, name, content, description):
    upload = {"name": name, "mimeType": "text/html", "buffer": content}
    page.get_by_label(f"File {row}", exact=True).set_input_files(upload)
    page.get_by_label(f"What file {row} shows").fill(description)


def card(page, name):
    return page.locator(f"section[aria-label='{name}']")


def test_files_are_submitted_returned_corrected_and_released(console):
    console.site.settings["destinations"]["partner"]["files"] = True
    console.site.settings["exports"] = {"floor": 5}
    site = console.site.init()
    console.serve()

    analyst = console.enter("analyst")
    analyst.get_by_role("link", name="Submit files").click()
    analyst.get_by_label("Purpose").fill("a paper")
    choose(analyst, 1, "stays.png", chart(), "")
    press(analyst, "Submit for review")
    expect(analyst.locator(".problem")).to_contain_text("stays.png")
    expect(analyst.get_by_label("Purpose")).to_have_value("a paper")
    choose(analyst, 1, "stays.png", chart(), "Stays by month, from lake.rows")
    choose(analyst, 2, "wards.csv", SMALL, "Stays by ward")
    choose(analyst, 3, "draft.svg", SCRIPT, "An earlier drawing")
    analyst.get_by_label("File 3 is supporting").check()
    console.picture(analyst, "submit")
    press(analyst, "Submit for review")
    expect(title(analyst)).to_contain_text("pending")

    reviewer = console.enter("reviewer1", "/requests/E-1")
    expect(card(reviewer, "stays.png").get_by_role("img")).to_have_js_property("naturalWidth", 500)
    expect(card(reviewer, "wards.csv").locator("mark")).to_have_text("2")
    expect(card(reviewer, "wards.csv").get_by_role("cell", name="<b>north</b>")).to_be_visible()
    with reviewer.expect_download() as download:
        card(reviewer, "draft.svg").get_by_role("link", name="Download").click()
    assert download.value.path().read_bytes() == SCRIPT and reviewer.title() != "42"
    press(card(reviewer, "stays.png"), "Accept this file")
    card(reviewer, "wards.csv").get_by_label("What must change").fill("Merge the wards")
    press(card(reviewer, "wards.csv"), "Ask for a change")
    console.picture(reviewer, "submission")
    reviewer.get_by_label("Message for the requester").first.fill("One count is small")
    press(reviewer, "Return it")
    expect(title(reviewer)).to_contain_text("returned")

    analyst.reload()
    expect(card(analyst, "wards.csv")).to_contain_text("Merge the wards")
    console.picture(analyst, "returned")
    choose(analyst, 1, "wards.csv", MERGED, "Stays in all wards")
    press(analyst, "Submit the new version")
    expect(title(analyst)).to_contain_text("pending")

    reviewer.reload()
    expect(card(reviewer, "stays.png").locator(".decision")).to_contain_text("accepted")
    expect(card(reviewer, "wards.csv").locator(".decision")).to_have_count(0)
    decide(reviewer, "Approve")
    second = console.enter("reviewer2", "/requests/E-1")
    decide(second, "Approve")
    expect(title(second)).to_contain_text("released")
    left = {path.read_bytes() for path in (site.root / "outbox/partner").iterdir()}
    assert {chart(), MERGED} <= left and not {SMALL, SCRIPT} & left


def test_a_reviewer_sees_what_a_delivery_of_files_changes(console):
    site = console.site
    label = site.settings["feeds"]["rows"]["label"]
    site.settings["feeds"]["tools"] = {"kind": "files", "types": ["text"], "label": label, "signers": ["operator"]}
    site.init()
    sbom = site.folder / "tool.spdx"
    for number, version in enumerate(["1.0", "2.0"], 1):
        sbom.write_text(f"SPDXVersion: SPDX-2.3\nPackageName: <i>zlib</i>\nPackageVersion: {version}\n")
        site.run(
            "pack",
            "--feed",
            "tools",
            "--sequence",
            number,
            "--label",
            label,
            "--key",
            "operator",
            "--out",
            "inbox",
            sbom,
        )
        (request,) = site.run("ingest")
        if number == 1:
            site.approve(request["id"])
    console.serve()

    page = console.enter("reviewer1", "/requests/I-2")
    expect(page.get_by_role("row").filter(has_text="<i>zlib</i>")).to_contain_text("1.0")
    console.picture(page, "files")
    decide(page, "Approve")
    with page.expect_download() as download:
        page.get_by_role("link", name="tool.spdx").click()
    assert download.value.path().read_bytes() == sbom.read_bytes()
