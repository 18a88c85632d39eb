"""What a release has offered and stored must hold in every later one. See tests/promises/README.md."""

import json
import os
import re
import shutil
import subprocess
from datetime import date
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from conftest import BINARY, lacking

PROMISES = Path(__file__).parents[1] / "promises"
ENVIRONMENT = {"PATH": os.environ["PATH"], "COLUMNS": "100"}
BY = "--reason fine --key people/"
# In this order, on the demo's site.
COMMANDS = f"""init
keygen people/newcomer
contract lint contracts/admissions.odcs.yaml
check --contract contracts/admissions.odcs.yaml sender/2025-01.csv
pack --feed admissions --sequence 5 --label INTERNAL --key people/operator --out inbox sender/2025-01.csv
verify outbox/health-board --signer keys/site.pub
ingest
recheck I-5
status
doctor
list
queue --key people/reviewer1
show I-6
show I-5
show E-1
metrics list
metrics show admissions
approve I-6 {BY}reviewer1
export admissions --by ward --to health-board --purpose planning --key people/analyst
withdraw E-2 --key people/analyst
feed receipt admissions --to health-board --key people/operator
reject E-3 {BY}reviewer1
trace hospital.admissions --where _record=1
rescan
table hold hospital.admissions --name inquiry --for 7y {BY}auditor
table lift hospital.admissions --name inquiry {BY}auditor
table list
table history hospital.admissions
table maintain
retract I-1 {BY}auditor
sql SELECT(1)AS/**/n --key people/reader
client create notebook --key people/reader
client list
audit search
audit verify
audit checkpoint
audit evidence I-1 --out evidence
audit report --out report
backup ../copy
backup ../copy --verify
restore ../copy ../restored --key people/auditor
clock
purge I-2 {BY}auditor
erase hospital.admissions --where admission_id=20007 {BY}auditor
table drop hospital.admissions {BY}auditor
rotate-key --reason yearly""".splitlines()


def printed(line, folder=None):
    ran = subprocess.run([BINARY, *line.split()], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert ran.returncode in (0, 1) and ran.stdout, (line, ran.stderr)
    return ran.stdout


def assert_unchanged(name, text):
    if "ICELOCK_UPDATE_SNAPSHOTS" in os.environ:
        (PROMISES / name).write_text(text)
    assert text.splitlines() == (PROMISES / name).read_text().splitlines()


def test_the_help():
    def pages(words):
        page = printed(f"{words} -h")
        commands = re.findall(r"^  (\S+)", "".join(re.findall(r"Commands:\n(.*?)\n\n", page, re.DOTALL)), re.MULTILINE)
        # The global options are the same everywhere.
        own = page.split("Global options:")[0] if words else page
        below = [pages(f"{words} {command}") for command in commands if command != "help"]
        return f"== icelock{words}\n{own.rstrip()}\n\n" + "".join(below)

    assert_unchanged("help.txt", re.sub(r" +$", "", pages(""), flags=re.MULTILINE).replace(BINARY.name, "icelock"))


def test_the_openapi_document():
    assert_unchanged("openapi.json", printed("openapi"))


def shape(value, path=""):
    """Each path to a value, and that value's type."""
    if isinstance(value, dict):
        # Such a key is a name from the site, not a field.
        return {
            leaf for key, item in value.items() for leaf in shape(item, f"{path}.{key if key.isidentifier() else '*'}")
        }
    if isinstance(value, list):
        return {leaf for item in value for leaf in shape(item, f"{path}[]")} or {f"{path}[]"}
    return {f"{path} {type(value).__name__.replace('NoneType', 'null')}"}


def test_the_json(tmp_path):
    printed("demo site", tmp_path)
    # The very same file would be a duplicate, which has fewer fields than a quarantined delivery.
    with (tmp_path / "site/sender/2025-01.csv").open("a") as again:
        again.write("\n")
    text = ""
    for line in COMMANDS:
        fields = sorted(shape(json.loads(printed(f"{line} --json", tmp_path / "site"))))
        text += f"== icelock {line}\n" + "".join(f"{field}\n" for field in fields)
    assert_unchanged("json.txt", text)


def is_within(then, now):
    """A later release may add fields."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and is_within(item, now[key]) for key, item in then.items())
    if isinstance(then, list):
        return isinstance(now, list) and len(then) == len(now) and all(map(is_within, then, now))
    return then == now


def unpacked(archive, folder):
    """Returns a function that runs a command in the archive's site."""
    subprocess.run(["tar", "-xpzf", archive, "--no-same-owner"], cwd=folder, check=True)
    unshare = [shutil.which("unshare") or lacking("unshare"), "--map-root-user", "--mount", "sh", "-c"]

    def run(line, site="site", status=0):
        # Iceberg stores absolute paths.
        script = f'mount --bind "$0" /srv && cd /srv/{site} && exec "$@"'
        ran = subprocess.run(
            [*unshare, script, folder, BINARY, *line.split(), "--json"], env=ENVIRONMENT, capture_output=True
        )
        assert ran.returncode == status, (line, ran.stderr.decode())
        return json.loads(ran.stdout)

    return run


@pytest.mark.parametrize("archive", sorted(PROMISES.glob("site-*.tar.gz")), ids=lambda path: path.name)
def test_a_released_site_opens_whole(archive, tmp_path):
    run = unpacked(archive, tmp_path)
    run("init")
    for line, then in json.loads((tmp_path / "answers.json").read_text()).items():
        now = run(line)
        assert is_within(then, now[: len(then)] if line == "audit search" else now), line
    run("audit verify --checkpoint ../checkpoint.txt")
    for signed in ["outbox/health-board", "../report", *(f"../{path.name}" for path in tmp_path.glob("evidence*"))]:
        run(f"verify {signed} --signer keys/site.1.pub")
    assert run("backup ../backup --verify")["audit"]["verified"]
    assert run("restore ../backup ../restored --key people/auditor")["audit"]["verified"]

    assert [request["state"] for request in run("ingest")] == ["pending"]
    digest = run("show I-6")["digest"]
    assert run(f"approve I-6 --digest {digest} {BY}reviewer1")["state"] == "published"
    metric_file = tmp_path / "site/metrics/ward_activity.yaml"
    if "unit:" not in metric_file.read_text():
        # The upgrade step.
        metric_file.write_text(metric_file.read_text().replace("min_units: 10", "min_units: 10\n  unit: row"))
    export = run("export admissions --by ward --to health-board --purpose planning --key people/analyst")
    assert export["state"] == "pending"
    run("table maintain --keep 0s")
    assert run("table list")[0]["rows"] == 2400
    assert run("audit verify")["verified"]


def test_a_site_with_partners_own_keys_opens_whole(tmp_path):
    run = unpacked(PROMISES / "partner-site.tar.gz", tmp_path)
    run("init")
    for line, then in json.loads((tmp_path / "answers.json").read_text()).items():
        assert is_within(then, run(line)), line
    run("audit verify --checkpoint ../checkpoint.txt")
    for signed in ["outbox/board", "../evidence-I-1", "../evidence-I-2", "../evidence-I-3"]:
        run(f"verify {signed} --signer keys/site.pub")
    assert run("restore ../backup ../restored --key auditor")["audit"]["verified"]

    by = "--reason fine --key reviewer1"
    assert run(f"approve I-4 --digest {run('show I-4')['digest']} {by}")["state"] == "published"
    assert [request["state"] for request in run("ingest")] == ["pending"]
    assert run(f"approve I-5 {by}")["state"] == "published"
    rows = {table["table"]: table["rows"] for table in run("table list")}
    assert rows == {"shop.customers": 3, "shop.orders": 3, "depot.stock": 1, "mainframe.stock": 1}
    assert run("rescan --key auditor")["matching"] == []
    assert run("audit verify")["verified"]


def test_a_site_with_readers_an_erasure_and_a_drop_opens_whole(tmp_path):
    run = unpacked(PROMISES / "reader-site.tar.gz", tmp_path)
    run("init")
    answers = json.loads((tmp_path / "answers.json").read_text())
    # The stored answer credits the erasure with its copy of a snapshot, but the copy stands for the delivery.
    by_delivery = {"request": "I-1", "feed": "orders", "sequence": 1, "approvers": ["reviewer1"]}
    answers["table history sales.orders"][0] |= by_delivery | {"event": "published", "added_rows": None}
    for line, then in answers.items():
        assert is_within(then, run(line)), line
    run("audit verify --checkpoint ../checkpoint.txt")
    run("verify ../evidence-I-1 --signer keys/site.pub")
    assert run("restore ../backup ../restored --key auditor")["audit"]["verified"]

    (refused,) = run("ingest", status=1)
    assert "C-1 erased and blocked" in str(refused["findings"])
    assert run("sql SELECT(id),card/**/FROM/**/orders --key ben") == [{"id": 3, "card": None}]
    (client,) = run("client list")
    assert run(f"client renew {client['client_id']} --key ana")["state"] == "valid"
    run("table undrop sales.returns --reason fine --key auditor")
    run("approve C-3 --reason fine --key reviewer1")
    assert run("sql SELECT(card)FROM/**/returns --key ana") == [{"card": "g"}]
    assert run("audit verify")["verified"]


def test_a_site_with_a_report_messages_and_a_passkey_opens_whole(tmp_path):
    run = unpacked(PROMISES / "report-site.tar.gz", tmp_path)
    run("init")
    for line, then in json.loads((tmp_path / "answers.json").read_text()).items():
        assert is_within(then, run(line)), line
    run("audit verify --checkpoint ../checkpoint.txt")
    for signed in ["outbox/board", "../evidence-I-1", "../evidence-E-1"]:
        run(f"verify {signed} --signer keys/site.pub")
    assert run("restore ../backup ../restored --key auditor")["audit"]["verified"]

    assert run("show E-2 --key reviewer1")["export"]["since_last"]["id"] == "E-1"
    assert run("approve E-2 --reason fine --key reviewer1")["state"] == "released"
    # January's total has left, so this would give the rare ward away.
    asked = run("export stays --where day.month=2025-01-01 --where ward!=rare --to board --purpose p --key analyst")
    assert run(f"show {asked['id']}")["export"]["result"]["rows"] == []
    assert run("audit verify")["verified"]


def test_a_site_with_files_and_a_follower_opens_whole(tmp_path):
    run = unpacked(PROMISES / "file-site.tar.gz", tmp_path)
    run("init")
    for line, then in json.loads((tmp_path / "answers.json").read_text()).items():
        assert is_within(then, run(line)), line
    run("audit verify --checkpoint ../checkpoint.txt")
    for signed in ["outbox/journal", "outbox/annex", "../evidence-I-3", "../evidence-E-3"]:
        run(f"verify {signed} --signer keys/site.pub")
    assert run("restore ../backup ../restored --key auditor")["audit"]["verified"]

    run("approve I-4 --reason fine --key reviewer1")
    run("fetch I-3 --out fetched --key analyst")
    assert "1.2" in (tmp_path / "site/fetched/tool.spdx").read_text()
    assert "1.3" in (tmp_path / "site/tools/latest/tool.spdx").read_text()
    (tmp_path / "site/b.csv").write_text("ward,stays\nsouth,85\n")
    run("submit b.csv --revises E-4 --key analyst")
    revised = run("show E-4")
    assert [len(file["votes"]) for file in revised["export"]["submission"]["files"]] == [1, 0]
    assert revised["inspection"]["rules"] == 2
    assert run("audit verify")["verified"]

    assert run("approve I-2 --reason fine --key reviewer1", "annex")["state"] == "published"
    assert run("trace care.stays --where id=2 --key auditor", "annex")["deliveries"][0]["id"] == "I-2"


def test_a_site_with_delete_files_opens_whole(tmp_path):
    run = unpacked(PROMISES / "delete-site.tar.gz", tmp_path)
    run("init")
    for line, then in json.loads((tmp_path / "answers.json").read_text()).items():
        assert is_within(then, run(line)), line
    run("audit verify --checkpoint ../checkpoint.txt")
    assert run("restore ../backup ../restored --key auditor")["audit"]["verified"]

    def notes(table):
        found = run(f"sql SELECT(note),count(*)n/**/FROM/**/{table}/**/GROUP/**/BY(1) --key ana")
        return {row["note"]: row["n"] for row in found}

    for table, pending in [("positions", "I-3"), ("vectors", "I-6")]:
        assert notes(table) == {"first": 2990, "second": 10}
        assert run(f"approve {pending} --reason fine --key reviewer")["state"] == "published"
        assert notes(table) == {"first": 2985, "second": 5, "third": 10}
        run(f"table maintain lake.{table} --keep 0s")
        assert notes(table) == {"first": 2985, "second": 5, "third": 10}
    assert "12:00:00.000000001" in str(run('sql SELECT(max("at"))FROM/**/vectors --key ana'))
    assert run("audit verify")["verified"]


def test_what_a_release_read_by_guessing_is_read_again_under_todays_settings(tmp_path):
    run = unpacked(PROMISES / "guessed-site.tar.gz", tmp_path)
    contract = tmp_path / "site/contract.yaml"
    as_released = contract.read_text()

    def state(**settings):
        properties = [{"property": name, "value": value} for name, value in settings.items()]
        contract.write_text(f"{as_released}customProperties: {json.dumps(properties)}\n")

    def data_files():
        return list((tmp_path / "site/state/warehouse").rglob("*.parquet"))

    def rows():
        return {tuple(row.values()) for path in data_files() for row in pq.read_table(path).to_pylist()}

    def ask_for_repair():
        asked = run(f"table repair lake.visits {by}auditor")
        return asked["id"], " ".join(point["text"] for point in asked["change"]["points"])

    by = "--reason fine --key "
    run("init")
    before = rows()
    assert {("Zürich", date(2024, 1, 30), "I-1", 1), ("Bern", date(2024, 2, 1), "I-2", 1)} < before
    unread = run("rescan --key auditor", status=1)["matching"]
    assert ["`encoding" in str(unread[0]), "`epoch" in str(unread[1])] == [True, True]
    state(encoding="windows-1252", epoch="excel")
    assert run("rescan --key auditor")["matching"] == []

    for path in data_files():
        path.unlink()
    # Each of these reads every row, and gives values that no reviewer saw.
    for encoding, epoch in [("macintosh", "excel"), ("windows-1252", "excel-1904")]:
        state(encoding=encoding, epoch=epoch)
        request, points = ask_for_repair()
        assert "for good" in points
        run(f"reject {request} {by}reviewer")
    state(encoding="windows-1252", epoch="excel")
    request, points = ask_for_repair()
    assert "for good" not in points
    assert run(f"approve {request} {by}reviewer")["state"] == "published"
    assert rows() == before
    assert run("audit verify")["verified"]
