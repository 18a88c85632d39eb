"""A snapshot lists the files that it removes, as a changelog needs, and keeps no value of a purged row by that."""

import pytest
from pyiceberg.manifest import ManifestEntryStatus
from test_purge import SPILL, having, rows
from years import Years


def live(table, snapshot):
    return {task.file.file_path for task in table.scan(snapshot_id=snapshot).plan_files()}


def deleted(table, snapshot):
    manifests = snapshot.manifests(table.io)
    entries = [entry for listed in manifests for entry in listed.fetch_manifest_entry(table.io, discard_deleted=False)]
    return [entry for entry in entries if entry.status == ManifestEntryStatus.DELETED]


def removals(table):
    """Each snapshot's operation, with the partitions of its deleted entries, which are checked."""
    found = []
    for snapshot in sorted(table.snapshots(), key=lambda snapshot: snapshot.sequence_number):
        entries = deleted(table, snapshot)
        for entry in entries:
            assert entry.snapshot_id == snapshot.snapshot_id
            assert not entry.data_file.lower_bounds and not entry.data_file.upper_bounds
        if entries:
            gone = live(table, snapshot.parent_snapshot_id) - live(table, snapshot.snapshot_id)
            assert {entry.data_file.file_path for entry in entries} == gone
        found.append((snapshot.summary.operation.value, sorted(entry.data_file.partition[0] for entry in entries)))
    return found


def test_corrections_and_retractions_list_their_files_also_after_a_restore(site, tmp_path):
    years = Years(site)
    years.publish("append", rows(range(4), "a", "first") + rows(range(4, 8), "b", "first"))
    years.publish("upsert", rows([0], "a", "second"))
    wrong = years.publish("append", rows([8], "c", "third"))
    years.approve(years.ask("retract", wrong["id"]))
    years.publish("append", rows([9], "b", "fourth"))
    site.run("table", "maintain", "lake.rows")
    expected = [
        ("append", []),
        ("overwrite", ["a"]),
        ("append", []),
        ("delete", ["c"]),
        ("append", []),
        ("replace", []),
    ]
    assert removals(site.table()) == expected
    years.restore(tmp_path / "restored")
    assert removals(site.table()) == expected
    assert site.run("audit", "verify")["verified"]


def test_a_deleted_entry_does_not_keep_its_file(site):
    years = Years(site)
    years.publish("append", rows([1], "a", "fine"))
    wrong = years.publish("append", rows([2], "b", SPILL))
    years.approve(years.ask("retract", wrong["id"]))
    assert len(deleted(site.table(), site.table().current_snapshot())) == 1
    years.maintain()
    assert "state/warehouse.parquet" not in having(site.root)
    assert site.run("audit", "verify")["verified"]


@pytest.mark.parametrize("is_expired", [False, True])
@pytest.mark.parametrize("removal", ["retract", "replace"])
def test_a_purge_reaches_the_partition_values_of_rows_that_were_removed_before(site, removal, is_expired):
    years = Years(site)
    years.publish("append", rows([1], "a", "fine"))
    spill = years.publish("append", rows([2], SPILL, "fine"))
    if removal == "retract":
        years.approve(years.ask("retract", spill["id"]))
    else:
        years.publish("replace", rows([1], "a", "fine"))
    years.hold("court")
    if is_expired:
        years.maintain()
    assert "state/warehouse.avro" in having(site.root)

    years.approve(years.ask("purge", spill["id"]))
    assert having(site.root) == set()
    assert [row["id"] for row in years.rows()] == [row["id"] for row in years.rows("court")] == [1]
    assert site.run("audit", "verify")["verified"]


def test_a_purge_leaves_a_held_snapshot_that_is_older_than_the_spill(site):
    years = Years(site)
    years.publish("append", rows([1], "a", "first"))
    years.publish("upsert", rows([1], "a", "second"))
    years.hold("court")
    years.maintain()
    held = site.table().refs()["court"].snapshot_id
    spill = years.publish("append", rows([2], SPILL, "fine"))
    years.approve(years.ask("purge", spill["id"]))
    assert site.table().refs()["court"].snapshot_id == held
    (entry,) = deleted(site.table(), site.table().current_snapshot())
    assert entry.data_file.partition[0] is None
