"""A whole table moves between two sites."""

import hashlib
import json
import shutil
import subprocess

import pytest
from conftest import Site
from years import Years

SENDER = 'people.near = { key = "near.pub", roles = ["operator"], clearance = "RESTRICTED" }\ninbox.quiet_time = "0s"'
FEED = '[feeds.far]\ncontract = "contract.yaml"\ntable = "lake.copy"\nlabel = "RESTRICTED"\nsigners = ["near"]\n'


@pytest.fixture
def near(site):
    years = Years(site)
    years.publish("append", [{"id": key, "part": "ab"[key % 2], "value": "first"} for key in range(6)])
    years.hold("court")
    years.columns[2]["name"] = "worth"
    years.alter()
    years.publish("upsert", [{"id": key, "part": "a", "worth": "second"} for key in (0, 8)])
    years.maintain()
    years.publish("append", [{"id": 9, "part": "c"}])
    years.send("append", [{"id": 77, "part": "a", "worth": "pending"}])
    asked = site.run("table", "export", "lake.rows", "--to", "far", "--purpose", "a second enclave", "--key", "auditor")
    assert years.approve(asked)["state"] == "released"
    return years


@pytest.fixture
def far(near, tmp_path):
    (tmp_path / "far").mkdir()
    shutil.copy(near.site.root / "keys/site.pub", tmp_path / "far/near.pub")
    years = Years(Site(tmp_path / "far"), near.columns, "far", SENDER)
    with (years.site.root / "icelock.toml").open("a") as settings:
        settings.write(FEED)
    shutil.copytree(near.site.root / "outbox/far", years.site.root / "inbox", dirs_exist_ok=True)
    return years


def test_an_old_snapshot_is_read_on_the_far_side(near, far, tmp_path):
    (request,) = far.site.run("ingest")
    assert (request["transferred_from"], request["rows"]) == ("near", 8)
    far.restore(tmp_path / "moved meanwhile")
    assert far.approve(request)["state"] == "published"
    theirs, ours = near.site.table(), far.site.table("lake.copy")
    assert [entry.snapshot_id for entry in ours.history()] == [entry.snapshot_id for entry in theirs.history()]
    assert sorted(ours.refs()) == ["court", "main"]
    assert len(ours.snapshots()) == 3
    for snapshot in ours.snapshots():
        sent, taken = (
            table.scan(snapshot_id=snapshot.snapshot_id).to_arrow().sort_by("id") for table in (theirs, ours)
        )
        assert [list(row.values()) for row in taken.to_pylist()] == [
            [*list(row.values())[:3], f"near:{row['_delivery']}", row["_record"]] for row in sent.to_pylist()
        ]
    (traced,) = far.site.run("trace", "lake.copy", "--where", "id=8", "--key", "auditor")["deliveries"]
    assert (traced["id"], traced["origin"]) == ("I-1", "near:I-2")
    far.site.run("table", "maintain", "lake.copy", "--keep", "0s")
    assert far.site.run("audit", "verify")["verified"]
    far.approve(far.ask("retract", "I-1"))
    assert far.site.table("lake.copy").scan().to_arrow().num_rows == 0


def sign_anew(near, inbox):
    """As a sender would who vouches for whatever is there."""
    manifest = inbox / "far-000001.sha256"
    headers = [line for line in manifest.read_text().splitlines() if line.startswith("#")]
    listed = [
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}"
        for path in inbox.iterdir()
        if "sha256" not in path.name
    ]
    manifest.write_text("\n".join(headers + listed) + "\n")
    (inbox / "far-000001.sha256.sig").unlink()
    subprocess.run(
        ["ssh-keygen", "-q", "-Y", "sign", "-n", "file", "-f", near.site.root / "state/site.key", manifest], check=True
    )


def test_an_incomplete_table_is_refused_and_leaves_nothing_behind(near, far):
    inbox = far.site.root / "inbox"
    description = inbox / "far-000001.icelock-table.json"

    def edit(change):
        table = json.loads(description.read_text())
        change(table["history"])
        description.write_text(json.dumps(table))

    faults = [
        ("it is missing", lambda: (inbox / "far-000001.000002.parquet").unlink()),
        ("it lacks 1 file", lambda: (inbox / "far-000001.000002.parquet").unlink()),
        ("its snapshot log", lambda: edit(lambda history: history["log"].pop())),
        ("another number of rows", lambda: edit(lambda history: history["snapshots"][-1]["manifests"].pop())),
        ("did not come with it", lambda: edit(lambda history: history["snapshots"][0]["manifests"].append(999))),
        ("do not fit together", lambda: edit(lambda history: history["refs"].pop("main"))),
        ("does not describe a table", lambda: edit(dict.clear)),
    ]
    for place, (message, spoil) in enumerate(faults):
        shutil.copytree(near.site.root / "outbox/far", inbox, dirs_exist_ok=True)
        spoil()
        if place > 0:
            sign_anew(near, inbox)
        (request,) = far.site.run("ingest", status=1)
        assert message in request["findings"][0]["message"]
        assert [path for path in (far.site.root / "state/warehouse").rglob("*") if path.is_file()] == []
    assert far.site.run("table", "history", "lake.copy") == []


def test_the_far_side_holds_a_table_to_its_own_json_schema(near, far):
    def judge(longest, *command):
        properties = {"id": {"type": "integer"}, "part": {"type": "string"}}
        properties["worth"] = {"type": "string", "maxLength": longest}
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object", "properties": properties}
        (far.site.root / "schema.json").write_text(json.dumps(schema | {"additionalProperties": False}))
        return far.site.run(*command, status=int(longest < 6))[0]

    settings = far.site.root / "icelock.toml"
    settings.write_text(settings.read_text().replace(FEED, FEED.replace("contract.yaml", "schema.json")))
    assert "loosen this feed's contract" in judge(3, "ingest")["findings"][0]["hint"]
    assert judge(6, "recheck", "I-1")["state"] == "pending"


NO_NULLS = {"metric": "nullValues", "mustBe": 0}


@pytest.mark.parametrize(
    ("column", "demand", "state"),
    [
        (2, {"quality": [NO_NULLS]}, "quarantined"),
        (2, {"quality": [NO_NULLS | {"severity": "warning"}]}, "pending"),
        (0, {"quality": [{"type": "sql", "query": "SELECT max(id) FROM {object}", "mustBe": 8}]}, "quarantined"),
        (0, {"relationships": [{"to": "lake.rows.id"}]}, "quarantined"),
    ],
)
def test_the_far_side_runs_its_rules_and_relationships_on_main(far, column, demand, state):
    far.columns[column] |= demand
    contract = {"apiVersion": "v3.1.0", "schema": [{"name": "copy", "properties": far.columns}]}
    (far.site.root / "strict.yaml").write_text(json.dumps(contract))
    settings = far.site.root / "icelock.toml"
    settings.write_text(settings.read_text().replace(FEED, FEED.replace("contract.yaml", "strict.yaml")))
    (request,) = far.site.run("ingest", status=int(state == "quarantined"))
    assert request["state"] == state
    assert {finding["check"] for finding in request["findings"]} & {"quality", "contract"}, request["findings"]
    assert far.site.run("approve", "--feed", "far", "--clean", "--reason", "routine", "--key", "reviewer1") == []


class Follower:
    """The far site, once it has the whole table."""

    def __init__(self, near, far):
        self.near, self.far = near, far
        far.approve(far.site.run("ingest")[0])

    def release(self, *flags):
        asked = self.near.site.run(*EXPORT, *flags)
        return self.near.approve(asked)

    def carry(self, release, status=0):
        for path in (self.near.site.root / "outbox/far").glob(f"far-{release['sequence']:06}.*"):
            shutil.copy(path, self.far.site.root / "inbox")
        (request,) = self.far.site.run("ingest", status=status)
        return request

    def rows(self):
        rows = self.far.site.table("lake.copy").scan().to_arrow().to_pylist()
        return sorted(rows, key=lambda row: (row["_delivery"], row["_record"]))

    def is_level(self):
        return self.rows() == [row | {"_delivery": f"near:{row['_delivery']}"} for row in self.near.rows()]


EXPORT = ["table", "export", "lake.rows", "--to", "far", "--purpose", "to follow", "--key", "auditor"]


def test_later_transfers_send_only_what_is_new(near, far):
    follower = Follower(near, far)
    assert "have not changed since E-1" in near.site.run(*EXPORT, status=1)
    changed = near.publish("upsert", [{"id": key, "part": "b", "worth": "third"} for key in (1, 20)])
    near.maintain()
    request = follower.carry(follower.release())
    assert (request["rows"], request["effect"]["added"], request["effect"]["removed"]) == (2, 2, 1)
    preview = ["sql", "SELECT count(*) AS n FROM result.copy", "--request", request["id"], "--key", "reviewer1"]
    assert far.site.run(*preview) == [{"n": 9}]
    far.approve(request)
    assert follower.is_level()
    for key, transfer in [(20, "I-2"), (8, "I-1")]:
        (traced,) = far.site.run("trace", "lake.copy", "--where", f"id={key}", "--key", "auditor")["deliveries"]
        assert traced["id"] == transfer

    near.approve(near.ask("retract", changed["id"]))
    request = follower.carry(follower.release())
    assert (request["rows"], request["effect"]["removed"]) == (0, 2)
    far.approve(request)
    assert follower.is_level()

    near.publish("append", [{"id": 30, "part": "c"}])
    far.approve(follower.carry(follower.release()))
    far.approve(far.ask("purge", "I-1"))
    assert [row["id"] for row in follower.rows()] == [30]
    assert far.site.run("audit", "verify")["verified"] and near.site.run("audit", "verify")["verified"]


def test_updates_are_published_in_their_order_and_a_missed_one_is_noticed(near, far):
    follower = Follower(near, far)
    releases = []
    for key in range(40, 44):
        near.publish("append", [{"id": key, "part": "c"}])
        releases.append(follower.release())

    first, second = follower.carry(releases[0]), follower.carry(releases[1])
    assert "needs the rows of I-2" in json.dumps(far.approve(second, status=1))
    far.approve(first)
    far.site.run("ingest")
    assert [row["id"] for row in follower.rows()][-2:] == [40, 41]

    after_gap = follower.carry(releases[3], status=1)
    assert "1 row of lake.rows at near would be missing" in json.dumps(after_gap["findings"])
    catching_up = follower.carry(follower.release("--all-rows"))
    assert (catching_up["effect"]["added"], catching_up["effect"]["unchanged"]) == (2, 10)
    far.approve(catching_up)
    assert follower.is_level()
    assert [feed["problems"] for feed in far.site.run("status") if feed["feed"] == "far"] == [[]]
    assert "later state of the table" in json.dumps(follower.carry(releases[2], status=1)["findings"])
    far.approve(far.ask("retract", catching_up["id"]))
    assert len(follower.rows()) == 10


def test_an_update_does_not_bring_back_a_key_that_the_far_side_has_blocked(near, far):
    follower = Follower(near, far)
    far.approve(far.ask("erase", "lake.copy", "--where", "id=8", "--block"))
    near.publish("upsert", [{"id": key, "part": "a", "worth": "third"} for key in (8, 50)])
    request = follower.carry(follower.release())
    assert "1 row left out" in json.dumps(request["findings"])
    far.approve(request)
    assert {row["id"] for row in follower.rows()} == {row["id"] for row in near.rows()} - {8}

    # One erased row does not excuse a missed transfer.
    near.publish("append", [{"id": key, "part": "c"} for key in range(60, 65)])
    follower.release()
    near.publish("append", [{"id": 70, "part": "c"}])
    assert "6 rows of lake.rows" in json.dumps(follower.carry(follower.release(), status=1)["findings"])
