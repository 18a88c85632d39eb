"""What the console's pages state is true, embedded and on PostgreSQL with S3."""

import csv
import io
import shutil
import tarfile

from browsing import FORBIDDEN, decide, press, title
from playwright.sync_api import expect
from sites import PEOPLE, rows


def test_a_feed_is_healthy_only_when_nothing_is_amiss(console):
    site = console.site.init()
    console.serve()
    page = console.enter("operator")

    def health():
        page.goto("/feeds")
        shown = [chip.split(" ", 1)[1] for chip in page.locator("h2 .chip").all_inner_texts()]
        (status,) = site.run("status", "--key", "operator")
        assert shown == (status["problems"] or ["healthy"])
        return shown, status["missing"]

    assert health() == (["no delivery yet"], [])
    console.publish(0)
    assert health() == (["healthy"], [])

    site.run("keygen", "unknown")
    stray = console.deliver(rows(10), key="unknown", status=1)
    assert health() == (["may have quarantines"], [])
    expect(page.get_by_text("signed by an unknown key")).to_be_visible()
    expect(page.get_by_role("link", name=stray)).to_have_count(0)

    site.pack(rows(10), out=site.folder / "unsigned")
    next((site.folder / "unsigned").glob("*.sig")).unlink()
    site.run("ingest", site.folder / "unsigned", status=1)
    health()
    expect(page.get_by_text("its .sig file is missing")).to_be_visible()

    second = console.deliver(rows(10), number=2)
    assert health() == (["healthy"], [])
    site.run("reject", second, "--key", "reviewer1", "--reason", "no")
    assert "awaits a replacement" in health()[0]
    second = site.approve(console.deliver(rows(20), number=2))["id"]
    site.approve(site.as_auditor("retract", second)["id"])
    assert health() == (["has gaps", "may have quarantines", "awaits a replacement"], [[2, 2]])
    console.picture(page, "feeds")
    site.approve(console.deliver(rows(30), number=2))
    assert health() == (["healthy"], [])

    for number in [3, *range(2000, 2011)]:
        console.deliver(rows(number, value=FORBIDDEN), number=number, status=1)
    assert health() == (["has gaps", "has quarantines"], [[3, 3]])
    expect(page.get_by_role("link", name="2 more are quarantined")).to_be_visible()

    shutil.copy(site.root / "unknown.pub", site.root / "keys")
    site.settings["people"]["successor"] = site.settings["people"]["operator"] | {"key": "keys/unknown.pub"}
    site.settings["feeds"]["rows"]["signers"] = ["successor"]
    (status,) = site.init().run("status", "--key", "unknown")
    assert (status["missing"], status["more_quarantined"]) == ([[3, 3]], 2)


def test_a_table_and_its_exports(console):
    site = console.site
    site.settings["destinations"]["partner"]["approvals"] = 1
    site.init()
    console.publish(0, count=1100)
    for _ in range(13):
        site.approve(site.run("export", "n", "--to", "partner", "--purpose", "p", "--key", "analyst")["id"])
    console.serve()

    page = console.enter("auditor", "/tables/lake.rows")
    expect(page.get_by_role("link", name="I-1")).to_be_visible()
    expect(page.locator(".lineage").get_by_role("link", name="E-")).to_have_count(13)
    console.picture(page, "table")

    page.goto("/requests/E-3")
    earlier = page.locator("section", has_text="Earlier releases").get_by_role("link")
    assert earlier.all_inner_texts() == ["E-2", "E-1"]

    page.goto(f"/requests/{site.export('n', '--by', 'id')['id']}")
    expect(page.get_by_text("Only the first 1,000 of 1,100 are listed.")).to_be_visible()
    expect(page.get_by_text("costs this export")).to_have_count(0)

    page.goto(f"/requests/{site.export('tiny', '--by', 'part', '--where', 'part!=surgery')['id']}")
    assert page.locator(".bars .figure").all_inner_texts() == ["0.000201", "0.000201"]
    expect(page.get_by_text('no row has the part "surgery"')).to_be_visible()
    assert "no row has" not in console.enter("analyst", page.url).content()

    page.goto("/requests")
    expect(page.get_by_text("test (where part!=surgery)")).to_be_visible()
    console.picture(page, "requests")


def test_decisions_the_queue_and_a_batch_of_upserts(console):
    site = console.site
    site.add_feed("fixes", "lake.rows", mode="upsert", approvals=2)
    site.init()
    console.publish(0, count=20)
    first, second = (console.deliver(rows(start, 3, value=f"new {start}"), "fixes") for start in (0, 2))
    third = console.deliver(rows(19, 2, value="new"), "fixes")
    console.serve()

    page = console.enter("reviewer1", "/feeds/fixes/batch")
    tiles = dict(tile.split("\n") for tile in page.locator(".tiles > div").all_inner_texts())
    assert (tiles["Added"], tiles["Changed"], tiles["Rows they bring"]) == ("1", "7", "8")
    expect(page.get_by_role("region", name="Rows that differ")).to_contain_text("new 2")
    console.picture(page, "batch")
    page.get_by_label(f"Include {third}").uncheck()
    decide(page, "Approve these")

    page.goto("/")
    expect(page.locator(".count")).to_have_text("1")
    console.picture(page, "queue")

    # The first changes a row that the second changes too, so what was approved is no longer what would happen.
    for id in [first, second]:
        site.run("approve", id, "--key", "reviewer2", "--reason", "fine")
    page.goto(f"/requests/{second}")
    expect(title(page)).to_contain_text("pending")
    expect(page.locator("#decision .chip")).to_have_text(["– lapsed", "– lapsed"])  # noqa: RUF001
    expect(page.locator("#decision .chip.good")).to_have_count(0)
    console.picture(page, "lapsed")
    page.goto("/")
    expect(page.locator(".count")).to_have_text("2")


def test_downloads_cover_what_was_typed_and_can_be_verified(console):
    site = console.site.init()
    console.publish(0)
    console.serve()
    page = console.enter("auditor")

    def download(click):
        with page.expect_download() as started:
            click()
        started.value.save_as(site.folder / started.value.suggested_filename)
        return site.folder / started.value.suggested_filename

    page.get_by_label("Since").fill("2020-01-01")
    page.get_by_label("Until").fill("2020-01-31")
    report = download(lambda: press(page, "Signed report of this period"))
    assert site.run("verify", report, "--signer", "keys/site.pub")["verified"]
    with tarfile.open(report) as archive:
        summary = next(member for member in archive if member.name.endswith("summary.html"))
        assert b"2020-01-01" in archive.extractfile(summary).read()
    assert list(csv.DictReader(download(lambda: press(page, "CSV")).open())) == []

    page.goto("/requests/I-1")
    evidence = download(page.get_by_role("link", name="Download the evidence").click)
    assert site.run("verify", evidence, "--signer", "keys/site.pub")["manifests"][0]["evidence"]["state"] == "published"
    # Unpacking would let a second copy of a file replace the one that was verified.
    with tarfile.open(evidence, "a") as archive:
        archive.addfile(tarfile.TarInfo("evidence-I-1/summary.html"), io.BytesIO())
    assert "did not put there" in site.fails("verify", evidence, "--signer", "keys/site.pub", status=1)


def test_every_link_leads_somewhere_for_the_person_who_is_shown_it(console):
    site = console.site.init()
    console.publish(0)
    site.approve(site.export("n", "--by", "part")["id"])
    site.as_auditor("retract", console.publish(10))
    console.deliver(rows(20, value=FORBIDDEN), status=1)
    site.run("report", "run", "monthly", "--period", "2025-01", "--key", "analyst")
    console.serve()
    for person in set(PEOPLE) - {"reviewer2"}:
        page = console.enter(person)
        seen, waiting = set(), [page.url]
        while waiting:
            url = waiting.pop()
            if url in seen or "/api/" in url:
                continue
            seen.add(url)
            assert page.goto(url).status == 200, f"{person} is shown {url}"
            waiting += page.eval_on_selector_all("a[href]", "(all) => all.map((link) => link.href.split('#')[0])")
            console.picture(page, f"{person}{url.removeprefix(console.url).replace('/', '-').split('?')[0]}")
        assert len(seen) > 2
