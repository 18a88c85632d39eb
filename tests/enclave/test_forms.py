"""The console's forms: sent twice, mistyped, and signed with a passkey. Embedded, and on PostgreSQL with S3."""

import csv
import subprocess

from browsing import FORBIDDEN, decide, press, send_twice, title
from playwright.sync_api import expect
from sites import rows


def open_section(page, summary):
    page.locator("summary", has_text=summary).click()


def test_every_form_is_safe_to_send_twice_and_back_works(console):
    site = console.site.init()
    console.publish(0)
    single, *batch = (console.deliver(rows(first)) for first in (10, 20, 30))
    console.serve()

    analyst = console.enter("analyst", "/metrics")
    for _ in range(2):
        analyst.get_by_role("checkbox", name="n Count").check()
        analyst.get_by_label("Purpose").fill("planning")
        send_twice(analyst, "Send for review")
        expect(title(analyst)).to_contain_text("E-1")
        analyst.go_back()
    analyst.get_by_label("Period").fill("2025-01")
    send_twice(analyst, "Run the report")
    send_twice(analyst, "Withdraw it")
    expect(title(analyst)).to_contain_text("withdrawn")
    assert site.events("requested") == {"E-1": 1, "E-2": 1}

    reviewer = console.enter("reviewer1", f"/requests/{single}")
    other_tab = reviewer.context.new_page()
    other_tab.goto(reviewer.url)
    reviewer.get_by_label("SQL").fill("SELECT count(*) AS staged_rows FROM staged")
    with reviewer.expect_navigation():
        press(reviewer, "Run the query")
    reviewer.reload()
    expect(reviewer.get_by_role("columnheader", name="staged_rows")).to_be_visible()
    reviewer.get_by_label("Reason").fill("fine")
    send_twice(reviewer, "Approve")
    decide(other_tab, "Approve")
    for page in [reviewer, other_tab]:
        expect(title(page)).to_contain_text("published")
        expect(page.get_by_role("alert")).to_have_count(0)

    reviewer.goto("/feeds/rows/batch")
    reviewer.get_by_label("Reason").fill("routine")
    send_twice(reviewer, "Approve these")
    reviewer.reload()
    expect(reviewer.locator("td .chip")).to_have_text(["✓ published"] * len(batch))
    assert site.events("denied") == {}

    auditor = console.enter("auditor", "/trace")
    auditor.get_by_label("Column 1").fill("id")
    auditor.get_by_label("Values 1").fill("12")
    press(auditor, "Trace")
    assert "12" not in auditor.url.split("form=")[0].removeprefix(console.url)
    auditor.get_by_role("link", name=single).click()
    auditor.go_back()
    expect(auditor.get_by_text("Main has 1 such row")).to_be_visible()
    expect(auditor.get_by_label("Values 1")).to_have_value("12")
    console.picture(auditor, "trace")


def test_a_slip_is_refused_beside_its_field_and_nothing_typed_is_lost(console):
    site = console.site.init()
    console.publish(0)
    waiting = console.deliver(rows(10))
    console.serve()

    page = console.enter("analyst", "/metrics")
    page.get_by_role("checkbox", name="n Count").check()
    page.get_by_label("Purpose").fill("planning")
    page.get_by_label("Dimension 1").select_option("part")
    for typed, cause in [("=a", "sign of comparison"), ('"a"', "quotation mark"), ("", "a value is missing")]:
        page.get_by_label("Values 1").fill(typed)
        press(page, "Send for review")
        expect(page.locator(".conditions + .problem")).to_contain_text(cause)
        expect(page.get_by_label("Values 1")).to_have_value(typed)
        expect(page.get_by_label("Purpose")).to_have_value("planning")
        expect(page.get_by_role("checkbox", name="n Count")).to_be_checked()
    console.picture(page, "slip")
    for written in ["part==a", "day=>2025-01-01", 'part="a"', "part=a,", "part<>a"]:
        site.fails("export", "n", "--where", written, "--to", "partner", "--purpose", "p", "--key", "analyst", status=2)
    assert site.events("requested") == {}
    assert site.export("n", "--where", r"part=\>65,a")["export"]["filters"] == [r"part=\>65,a"]

    page = console.enter("reviewer1", f"/requests/{waiting}")
    decide(page, "Approve", " ")
    expect(page.locator("#decision .problem")).to_have_text("A decision needs a reason.")
    site.run("reject", waiting, "--key", "reviewer2", "--reason", "no")
    decide(page, "Approve", "a long argument")
    expect(page.get_by_role("alert")).to_contain_text("is rejected")
    expect(page.get_by_role("alert")).to_contain_text("a long argument")
    assert "icelock show" not in page.content()
    console.picture(page, "overtaken")

    page = console.enter("auditor")
    page.get_by_label("Actor").fill("Reviewer1")
    press(page, "Search")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean `reviewer1`?")
    expect(page.get_by_text("No entry matches")).to_have_count(0)
    console.picture(page, "audit")
    page.get_by_label("Actor").fill("reviewer1 ")
    page.get_by_label("Event").select_option("decided")
    press(page, "Search")
    expect(page.get_by_role("rowheader", name="decided")).to_have_count(1)
    for flag, typed in [("event", "approve"), ("feed", "row"), ("table", "rows"), ("metric", "N"), ("request", "I-99")]:
        site.fails("audit", "search", f"--{flag}", typed, status=2)
    assert "did you mean `rows`" in site.fails("list", "--feed", "Rows", status=2)
    assert site.run("audit", "search", "--actor", "reader") == []


def test_reviewers_and_the_operator_write_without_breaking_blind_review(console):
    site = console.site
    site.settings["feeds"]["rows"]["approvals"] = 2
    site.init()
    id = console.deliver(rows(0))
    console.serve()
    first, second, operator = (
        console.enter(name, f"/requests/{id}") for name in ["reviewer1", "reviewer2", "operator"]
    )

    open_section(first, "Write to")
    first.get_by_label("Your message").fill("<b>Why</b> so few?")
    send_twice(first, "Send")
    operator.reload()
    expect(operator.get_by_text("<b>Why</b> so few?")).to_have_count(1)
    operator.get_by_label("Your message").fill("A holiday.")
    with operator.expect_navigation():
        press(operator, "Send")
    site.run("comment", id, "More comes tomorrow.", "--to", "all", "--key", "operator")
    first.reload()
    expect(first.locator("#messages blockquote")).to_have_count(3)
    console.picture(first, "messages")
    second.reload()
    expect(second.locator("#messages blockquote")).to_have_text(["More comes tomorrow."])
    assert "neither an author nor a reviewer" in site.fails("comment", id, "hello", "--key", "auditor", status=1)

    open_section(second, "Tell the sender")
    second.get_by_label("Message for the sender").fill("=Please send the whole month.")
    decide(second, "Reject", "between ourselves, it looks careless")
    expect(second.locator("#messages blockquote")).to_have_count(3)

    site.approve(site.run("feed", "receipt", "rows", "--to", "partner", "--key", "operator")["id"])
    receipt = (site.root / "outbox/partner/partner-000001.csv").read_text()
    assert next(csv.DictReader(receipt.splitlines()))["reasons"] == "'=Please send the whole month."
    assert "careless" not in receipt

    open_section(second, "Reopen")
    second.get_by_label("Why it should be reviewed again").fill("it was a holiday")
    send_twice(second, "Have it checked and reviewed again")
    expect(title(second)).to_contain_text("pending")


def test_a_waiver_a_hold_a_retraction_and_a_report(console):
    site = console.site.init()
    id = console.deliver(rows(0, value=FORBIDDEN), status=1)
    console.serve()
    for name in ["reviewer1", "reviewer2"]:
        page = console.enter(name, f"/requests/{id}")
        open_section(page, "Waive the match")
        page.get_by_label("Why the match is harmless").fill("a product's name")
        console.picture(page, "waiver")
        send_twice(page, "Sign the waiver")
    expect(title(page)).to_contain_text("pending")
    decide(page, "Approve")
    site.run("audit", "evidence", id, "--out", site.folder / "evidence")
    assert site.run("verify", site.folder / "evidence", "--signer", "keys/site.pub")["verified"]

    console.publish(10, count=10, day="2025-02-01")
    site.approve(site.run("report", "run", "monthly", "--period", "2025-01", "--key", "analyst")["id"])
    page.goto(f"/requests/{site.run('report', 'run', 'monthly', '--period', '2025-02', '--key', 'analyst')['id']}")
    expect(page.get_by_role("region", name="The largest changes")).to_contain_text("+66.7%")
    console.picture(page, "report")

    auditor = console.enter("auditor", "/tables/lake.rows")
    open_section(auditor, "Place a hold")
    auditor.get_by_label("Name").fill("case_7")
    auditor.get_by_label("Length").fill("seven years")
    auditor.get_by_label("Why it must be kept").fill("a dispute")
    press(auditor, "Place the hold")
    expect(auditor.get_by_role("alert")).to_contain_text("is not a length of time")
    console.picture(auditor, "hold")
    auditor.get_by_label("Length").fill("7y")
    send_twice(auditor, "Place the hold")
    open_section(auditor, "Lift a hold")
    auditor.locator("select[name=hold]").select_option("case_7")
    auditor.get_by_label("Why it is no longer needed").fill("settled")
    send_twice(auditor, "Ask for it to be lifted")
    expect(title(auditor)).to_contain_text("C-1")

    operator = console.enter("operator", f"/requests/{id}")
    open_section(operator, "Retract")
    operator.get_by_label("Why its rows should be removed").fill("the wrong month")
    send_twice(operator, "Ask for the retraction")
    expect(title(operator)).to_contain_text("C-2")
    operator.go_back()
    expect(operator.get_by_text("C-2 asks to retract it")).to_be_visible()
    assert site.events("proposed") == {"C-1": 1, "C-2": 1}


def make_passkey(page):
    """In Chromium's own virtual authenticator. Returns the line of its public key."""
    devtools = page.context.new_cdp_session(page)
    devtools.send("WebAuthn.enable")
    abilities = {"hasResidentKey": True, "hasUserVerification": True, "isUserVerified": True}
    options = {"protocol": "ctap2", "transport": "internal"} | abilities
    devtools.send("WebAuthn.addVirtualAuthenticator", {"options": options})
    page.goto("/passkey")
    press(page, "Make a passkey")
    return page.locator("#public-key").inner_text()


def test_a_passkey_signs_where_personal_signatures_are_needed(console):
    site = console.site
    site.settings["feeds"]["rows"] |= {"personal_signatures": True, "approvals": 1}
    site.init()
    id, matched = console.deliver(rows(0)), console.deliver(rows(10, value=FORBIDDEN), status=1)
    console.serve()
    page = console.enter("reviewer1", f"/requests/{id}")
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    line = make_passkey(page)
    console.picture(page, "passkey")
    (site.root / "keys/passkey.pub").write_text(line)
    site.settings["people"]["reviewer1"]["keys"] = [{"file": "keys/passkey.pub"}]
    site.init()

    # Another passkey in the same person's session signs nothing.
    thief = console.enter("reviewer1")
    make_passkey(thief)
    thief.goto(f"/requests/{id}")
    decide(thief, "Approve")
    press(thief, "Sign with your passkey")
    expect(thief.get_by_role("alert")).to_contain_text("by a passkey that is declared for reviewer1")

    # Nor does a signature hold for anything but the statement that was shown.
    page.goto(f"/requests/{id}")
    decide(page, "Reject")
    page.locator("input[name=verdict]").evaluate("(field) => field.value = 'approve'")
    press(page, "Sign with your passkey")
    expect(page.get_by_role("alert")).to_contain_text("not a signature of this statement")

    decide(page, "Approve", "all\nis well")
    statement = page.locator("#statement").text_content()
    assert f"digest: {site.run('show', id)['digest']}\n" in statement
    console.picture(page, "signing")
    press(page, "Sign with your passkey")
    expect(title(page)).to_contain_text("published")

    (decision,) = site.run("audit", "search", "--event", "decided")
    assert (decision["countersigned"], decision["format"]) == (None, 5)
    (site.folder / "signers").write_text(f"reviewer1 {line}\n")
    (site.folder / "decision.sig").write_text(decision["signature"])
    verify = ["ssh-keygen", "-Y", "verify", "-f", "signers", "-I", "reviewer1", "-n", "icelock-decision"]
    subprocess.run([*verify, "-s", "decision.sig"], cwd=site.folder, input=statement.encode(), check=True)

    page.goto(f"/requests/{matched}")
    open_section(page, "Waive the match")
    page.get_by_label("Why the match is harmless").fill("a product's name")
    press(page, "Sign the waiver")
    press(page, "Sign with your passkey")
    expect(page.get_by_text("by reviewer1; it needs a second reviewer")).to_be_visible()
