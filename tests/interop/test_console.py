"""The console in Debian's Chromium. With ICELOCK_SCREENSHOTS=docs/images, this run makes the manual's pictures."""

import csv
import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import jsonschema
import pytest
from conftest import BINARY, Site, lacking
from openapi_spec_validator import validate
from playwright.sync_api import expect, sync_playwright

FLAGS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


class Console(Site):
    """`icelock demo --serve`, and a browser for each person."""

    def __init__(self, root, story, browser):
        super().__init__(root)
        self.links = dict(re.findall(r"^(\w+)\n(http://\S+)$", story, re.MULTILINE))
        self.url = (root / "state/console.url").read_text()
        self.browser = browser
        self.violations = []

    def page(self):
        page = self.browser.new_context(viewport={"width": 1280, "height": 720}, base_url=self.url).new_page()
        page.on("console", lambda said: "Content Security Policy" in said.text and self.violations.append(said.text))
        return page

    def enter(self, person):
        page = self.page()
        page.goto(self.links[person])
        expect(page.locator("header")).to_contain_text(person)
        return page

    def put_edit_in_force(self):
        self.run("init")
        for reviewer in ["reviewer1", "reviewer2"]:
            page = self.enter(reviewer)
            page.goto("/requests/C-1")
            expect(page.get_by_text("is not in force")).to_be_visible()
            decide(page, "Approve", "as agreed")
            self.links[reviewer] = self.run("login", "--key", f"people/{reviewer}")["url"]

    def picture(self, page, name):
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), f"{name} is wider than the window"
        path = Path(os.environ.get("ICELOCK_SCREENSHOTS", self.root)) / f"{name}.png"
        page.screenshot(path=path, full_page=True, clip={"x": 0, "y": 0, "width": 1280, "height": 1060})


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium") or lacking("chromium"), args=FLAGS)


@pytest.fixture
def console(tmp_path, browser):
    command = [BINARY, "demo", tmp_path, "--serve", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        story = ""
        for line in demo.stdout:
            story += line
            if line.startswith("Stop with"):
                break
        try:
            console = Console(tmp_path, story, browser)
            yield console
        finally:
            demo.terminate()
    assert console.violations == []
    assert console.run("audit", "verify")["verified"]


def decide(page, verdict, reason):
    page.get_by_label("Reason").fill(reason)
    page.get_by_role("button", name=verdict).click()


def tab_to(page, text):
    for _ in range(60):
        page.keyboard.press("Tab")
        name = page.evaluate("(document.activeElement.labels?.[0] ?? document.activeElement).textContent")
        if name.strip() == text:
            return
    raise AssertionError(f"the keyboard does not reach {text}")


def test_a_working_day(console, tmp_path_factory):
    first = console.enter("reviewer1")
    console.picture(first, "queue")

    tab_to(first, "I-6")
    first.keyboard.press("Enter")
    expect(first.get_by_role("heading", level=1)).to_contain_text("Delivery I-6")
    tab_to(first, "Reason")
    first.keyboard.type("March, as agreed")
    tab_to(first, "Approve")
    first.keyboard.press("Enter")
    expect(first.get_by_role("heading", level=1)).to_contain_text("published")

    second = console.enter("reviewer2")
    second.get_by_role("link", name="I-8").click()
    expect(second.get_by_text("40% fewer rows than usual")).to_be_visible()
    expect(second.get_by_role("note")).to_have_text("CONFIDENTIAL")
    assert not re.search(r"P1\d{5}", second.content())
    console.picture(second, "delivery")
    decide(second, "Reject", "the extract stopped early")
    expect(second.get_by_role("heading", level=1)).to_contain_text("rejected")

    first.goto("/requests/E-2")
    decide(first, "Approve", "nothing small is left")
    second.goto("/requests/E-2")
    assert "nothing small is left" not in second.content()
    shown = second.get_by_role("region", name="The exact rows").locator("tr").all_inner_texts()
    console.picture(second, "export")
    decide(second, "Approve", "agreed")
    expect(second.get_by_role("heading", level=1)).to_contain_text("released")
    expect(second.get_by_text("nothing small is left")).to_be_visible()
    released = (console.root / "outbox/health-board/health-board-000002.csv").read_text()
    assert released.splitlines() == [row.replace("\t", ",") for row in shown]

    (console.root / "june.csv").write_text((console.root / "sender/2025-04.csv").read_text().replace(",3,", ",3.5,", 1))
    headers = ["--feed", "admissions", "--sequence", 7, "--label", "CONFIDENTIAL"]
    console.run("pack", *headers, "--key", "people/operator", "--out", "disk", "june.csv")
    console.run("ingest", "disk", status=1)
    operator = console.enter("operator")
    expect(operator.get_by_text("nights [masked] is not an integer")).to_be_visible()
    console.picture(operator, "feeds")

    auditor = console.enter("auditor")
    auditor.get_by_label("Event").select_option("decided")
    auditor.get_by_role("button", name="Search").click()
    expect(auditor.locator("tbody tr")).to_have_count(8)
    console.picture(auditor, "audit")
    with auditor.expect_download() as download:
        auditor.get_by_role("button", name="CSV").click()
    entries = list(csv.DictReader(download.value.path().open()))
    assert [entry["request"] for entry in entries][4:] == ["I-6", "I-8", "E-2", "E-2"]

    auditor.get_by_role("link", name="Trace").click()
    auditor.get_by_label("Column 1").fill("admission_id")
    auditor.get_by_label("Values 1").fill("20007")
    auditor.get_by_role("button", name="Trace").click()
    expect(auditor.get_by_role("row", name="7 admissions-000002.2025-02.csv 8 sha256:")).to_be_visible()
    expect(auditor.get_by_text("E-1 to health-board, E-2 to health-board")).to_be_visible()
    console.picture(auditor, "trace")
    auditor.goto("/tables/hospital.admissions")
    console.picture(auditor, "lineage")

    auditor.get_by_role("link", name="I-6").click()
    with auditor.expect_download() as download:
        auditor.get_by_role("link", name="Download the evidence").click()
    elsewhere = Site(tmp_path_factory.mktemp("elsewhere"))
    tarfile.open(download.value.path()).extractall(elsewhere.root, filter="data")
    verified = elsewhere.run("verify", "evidence-I-6", "--signer", console.root / "keys/site.pub")
    assert verified["manifests"][0]["evidence"]["approvers"] == ["reviewer1"]


def test_an_analyst_asks_for_an_export_and_withdraws_it(console):
    page = console.enter("analyst")
    page.get_by_role("link", name="Metrics").click()
    page.get_by_label("mean_stay").check()
    page.get_by_role("checkbox", name="month").check()
    page.get_by_label("With totals").check()
    page.get_by_label("Purpose").fill("the annual report")
    console.picture(page, "metrics")
    page.get_by_role("button", name="Send for review").click()
    expect(page.get_by_text("a requester sees values only after release")).to_be_visible()
    assert console.run("show", "E-3")["export"]["totals"]
    page.get_by_role("button", name="Withdraw it").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("withdrawn")


def test_several_deliveries_are_decided_together(console):
    page = console.enter("reviewer1")
    expect(page.get_by_label("Select I-8")).to_have_count(0)
    page.get_by_label("Select I-6").check()
    page.get_by_label("Select I-7").check()
    page.get_by_role("button", name="Review the selected together").click()
    expect(page.get_by_text("2,400", exact=True)).to_have_count(1)
    decide(page, "Approve these", "routine")
    expect(page.get_by_text("published")).to_have_count(2)
    assert console.table("hospital.admissions").scan().to_arrow().num_rows == 4800


@pytest.fixture
def provider(console, tmp_path_factory):
    modules = os.environ.get("ICELOCK_TEST_NODE_MODULES") or lacking("ICELOCK_TEST_NODE_MODULES")
    folder = shutil.copytree(Path(__file__).parent / "provider", tmp_path_factory.mktemp("node") / "provider")
    (folder / "node_modules").symlink_to(modules)
    (console.root / "secret").write_text("a secret & more\n")
    command = ["node", "provider.js", f"{console.url}/sign-in/oidc/callback", "a secret & more"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as node:
        issuer = next(line for line in node.stdout if line.startswith("http")).strip()
        yield issuer
        node.terminate()


def test_signing_in_through_an_openid_provider(console, provider):
    settings = console.root / "icelock.toml"
    declared = settings.read_text().replace('key = "keys/reviewer2.pub"', 'key = "keys/reviewer2.pub"\noidc = "r2"')
    oidc = f'\n[console.oidc]\nissuer = "{provider}"\nclient_id = "icelock"\nclient_secret_file = "secret"\n'
    settings.write_text(declared + oidc)
    console.put_edit_in_force()

    def sign_in(name):
        page = console.page()
        page.goto("/")
        page.get_by_role("link", name="organisation's account").click()
        page.locator("[name=login]").fill(name)
        page.locator("[name=password]").fill("any")
        page.get_by_role("button", name="Sign-in").click()
        with page.expect_request("**/sign-in/oidc/callback*") as callback:
            page.get_by_role("button", name="Continue").click()
        return page, callback.value.url

    expect(sign_in("nobody")[0].get_by_text("belongs to no one")).to_be_visible()
    page, callback = sign_in("r2")
    page.get_by_role("link", name="I-6").click()
    decide(page, "Approve", "as agreed")
    decision = console.run("show", "I-6")["decisions"][0]
    assert (decision["by"], decision["signed_in"]["issuer"], decision["signed_in"]["subject"]) == (
        "reviewer2",
        provider,
        "r2",
    )
    assert console.page().goto(callback).status == 401


def test_the_api_answers_as_its_openapi_document_says(console):
    api = console.enter("auditor").request
    document = api.get("/api/v1/openapi.json").json()
    validate(document)
    assert document == console.run("openapi")
    checked = 0
    del document["paths"]["/api/v1/tools"]
    # The demo has no delivery of files. `test_files_out.py` holds this route to its schema.
    del document["paths"]["/api/v1/requests/{id}/files"]
    for template, operations in document["paths"].items():
        content = operations.get("get", {"responses": {"200": {"content": {}}}})["responses"]["200"]["content"]
        for request in ["I-1", "I-4", "I-8", "E-2"] if "application/json" in content else []:
            answer = api.get(
                template.format(id=request, name="mean_stay", feed="admissions", table="hospital.admissions")
            )
            assert answer.ok, template
            schema = content["application/json"]["schema"]
            jsonschema.validate(json.loads(answer.text()), {"allOf": [schema], "components": document["components"]})
            checked += 1
    assert checked >= 40


def test_a_month_is_sent_again_and_its_first_delivery_purged(console):
    settings, month = console.root / "icelock.toml", console.root / "january.csv"
    settings.write_text(settings.read_text().replace("approvals = 1", 'approvals = 1\nmode = "replace_partitions"'))
    console.put_edit_in_force()
    digest = console.run("show", "I-1")["files"][0]["digest"].removeprefix("sha256:")
    header, first, *rest = (console.root / "state/vault" / digest[:2] / digest).read_text().splitlines()
    month.write_text("\n".join([header, first + "readmitted", *rest[:-2]]) + "\n")
    headers = ["--feed", "admissions", "--sequence", 9, "--label", "CONFIDENTIAL"]
    console.run("pack", *headers, "--key", "people/operator", "--out", "again", month)
    (correction,) = console.run("ingest", "again")
    second = console.enter("reviewer2")
    second.goto(f"/requests/{correction['id']}")
    expect(second.get_by_role("region", name="Rows that differ")).to_contain_text("readmitted")
    assert not re.search(r"P1\d{5}", second.content())
    console.picture(second, "correction")
    decide(second, "Approve", "two were entered twice")

    console.run("purge", "I-1", "--key", "people/auditor", "--reason", "it has patients of another trust")
    for page in (second, console.enter("reviewer1")):
        page.goto("/")
        page.get_by_role("link", name="C-2").click()
        expect(page.get_by_text("Releases to recall")).to_be_visible()
        console.picture(page, "change")
        decide(page, "Approve", "confirmed")
    expect(page.get_by_role("heading", level=1)).to_contain_text("published")


def test_a_reviewer_queries_a_delivery_and_attaches_the_query(console):
    page = console.enter("reviewer2")
    page.goto("/requests/I-6")

    def ask(query):
        page.get_by_label("SQL").fill(query)
        page.get_by_role("button", name="Run the query").click()

    ask("SELECT ward, count(*) AS admissions, max(nights) AS longest FROM staged GROUP BY ward ORDER BY ward")
    expect(page.get_by_role("region", name="The query's result")).to_be_visible()
    page.evaluate("scrollTo(0, 0)")
    console.picture(page, "query")
    ask("SELECT nihgts FROM staged")
    expect(page.get_by_role("alert")).to_contain_text("nihgts")
    expect(page.get_by_label("SQL")).to_have_value("SELECT nihgts FROM staged")
    query = "SELECT '<b>' || ward AS ward, count(patient_id) AS known FROM result GROUP BY 1 ORDER BY 1"
    ask(query)
    assert page.get_by_role("region", name="The query's result").locator("tr").all_inner_texts()[1] == "<b>burns\t0"

    page.get_by_role("checkbox", name=query).check()
    decide(page, "Approve", "the wards are as expected")
    expect(page.get_by_role("heading", level=1)).to_contain_text("published")
    expect(page.get_by_text(query)).to_be_visible()
    expect(page.get_by_label("SQL")).to_have_count(0)
