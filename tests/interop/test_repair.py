"""Another engine commits to a feed's table."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.expressions import EqualTo
from years import Years

METRICS = {"name": "m", "table": "lake.rows", "label": "INTERNAL", "disclosure": {"min_units": 1, "unit": "row"}}
METRICS |= {"metrics": [{"name": "n", "agg": "count"}]}


def rows(keys):
    return [{"id": key, "part": "a", "value": "ours"} for key in keys]


def append(table, **where):
    row = {"id": 99, "part": "z", "value": "theirs", "_delivery": "notebook", "_record": 1}
    table.append(pa.Table.from_pylist([row], schema=table.schema().as_arrow()), **where)


@pytest.fixture
def years(site):
    years = Years(site)
    (site.root / "metrics/m.yaml").write_text(json.dumps(METRICS))
    years.publish("append", rows(range(3)))
    years.publish("append", rows(range(3, 6)))
    return years


def repair(years):
    asked = years.ask("table", "repair", "lake.rows")
    assert years.approve(asked)["state"] == "published"
    assert years.site.run("audit", "verify")["verified"]
    return " ".join(point["text"] for point in asked["change"]["points"])


def set_aside(site):
    return [pq.read_table(path).to_pylist() for path in (site.root / "state/set-aside").rglob("*.parquet")]


def test_foreign_rows_are_kept_aside_and_what_was_stuck_goes_on(years, tmp_path):
    site, before = years.site, years.rows()
    site.run("backup", tmp_path / "backup")
    stuck, unwanted = years.send("append", rows([6])), years.send("append", rows([7]))
    append(site.table())
    for request in [stuck, unwanted]:
        assert "the ledger does not account for" in years.approve(request, status=1)["blocked_on"]
    assert site.decide("reject", unwanted, "reviewer2")["state"] == "rejected"
    assert "table repair" in site.run("export", "n", "--to", "partner", "--purpose", "p", "--key", "analyst", status=1)

    backup = site.run("backup", tmp_path / "backup", status=1)
    assert (bool(backup["damage"]), backup["flaws"]) == (True, [])
    assert site.run("restore", tmp_path / "backup", tmp_path / "restored", "--key", "auditor")["audit"]["verified"]

    said = repair(years)
    assert "which another engine made" in said and "move 1 data file" in said
    assert years.rows() == before
    assert [[row["value"] for row in file] for file in set_aside(site)] == [["theirs"]]
    site.run("ingest")
    assert site.ask("n")["export"]["result"]["rows"] == [["7"]]
    years.maintain()
    assert len(set_aside(site)) == 1


def test_an_expired_snapshot_comes_back(years):
    table = years.site.table()
    first = table.history()[0].snapshot_id
    table.maintenance.expire_snapshots().by_id(first).commit()
    assert f"snapshot {first} (from I-1) is gone" in repair(years)
    years.approve(years.ask("table", "rollback", "lake.rows", "--to", first))
    assert len(years.rows()) == 3


def test_a_second_foreign_commit_sends_the_repair_back_to_its_reviewers(years):
    append(years.site.table())
    asked = years.ask("table", "repair", "lake.rows")
    append(years.site.table())
    again = years.approve(asked)
    assert (again["state"], "move 2 data files" in str(again["change"]["points"])) == ("pending", True)
    assert years.approve(again)["state"] == "published"


def test_a_purge_reaches_our_rows_in_a_file_that_was_set_aside(years):
    years.site.table().delete(EqualTo("id", 4))
    repair(years)
    assert [[row["id"] for row in file] for file in set_aside(years.site)] == [[3, 5]]
    years.approve(years.ask("purge", "I-1"))
    assert len(set_aside(years.site)) == 1
    purge = years.ask("purge", "I-2")
    assert "into which another engine copied its rows" in str(purge["change"]["points"])
    years.approve(purge)
    assert set_aside(years.site) == []


@pytest.mark.parametrize("change", ["untag", "tag"])
def test_a_tag_is_repaired_after_our_commits_have_gone_on(years, tmp_path, change):
    site, held = years.site, years.hold("court")["snapshot"]
    tags = site.table().manage_snapshots()
    (tags.remove_tag("court") if change == "untag" else tags.create_tag(held, "theirs")).commit()
    years.publish("append", rows([6]))
    assert site.run("backup", tmp_path / "backup", status=1)["flaws"] == []
    repair(years)
    assert (set(site.table().refs()), len(years.rows("court")), len(years.rows())) == ({"main", "court"}, 6, 7)


def test_a_foreign_branch_stops_a_purge_until_its_rows_are_set_aside(years):
    table = years.site.table()
    table.manage_snapshots().create_branch(table.current_snapshot().snapshot_id, "theirs").commit()
    append(years.site.table(), branch="theirs")
    purge = years.ask("purge", "I-1")
    years.site.decide("approve", purge)
    stuck = years.site.run("approve", purge["id"], "--key", "reviewer2", "--reason", "fine", status=1)
    assert "another engine has added a snapshot" in stuck["blocked_on"]
    repair(years)
    years.site.run("ingest")
    assert [row["id"] for row in years.rows()] == [3, 4, 5]
    assert [[row["value"] for row in file] for file in set_aside(years.site)] == [["theirs"]]
