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
