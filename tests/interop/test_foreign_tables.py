"""Tables that another engine keeps in the site's catalog."""

import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import manifest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import ForbiddenError
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate
from pyiceberg.typedef import Record
from reader_site import ids

IDS = "SELECT id FROM marts.totals ORDER BY id"
ROWS = pa.table({"id": [1, 2, 3, 4], "name": ["a", "b", None, "d"]})
# The specification reserves these field ids for a file of position deletes.
FILE_PATH, POSITION = 2147483546, 2147483545


class DeleteManifest(manifest.ManifestWriterV2):
    def content(self):
        return manifest.ManifestContent.DELETES

    @property
    def _meta(self):
        return super()._meta | {"content": "deletes"}


def commit_deletes(table, columns, **file):
    """PyIceberg reads delete files and writes none, so this puts its parts together."""
    parent = table.current_snapshot()
    id, sequence = parent.snapshot_id // 2, parent.sequence_number + 1
    fields = [pa.field(name, values.type, metadata={"PARQUET:field_id": str(id)}) for name, id, values in columns]
    rows = pa.table([values for _, _, values in columns], pa.schema(fields))
    uri = f"{table.location()}/data/deletes-{sequence}.parquet"
    pq.write_table(rows, uri.removeprefix("file://"))
    file |= {"file_path": uri, "file_format": manifest.FileFormat.PARQUET, "partition": Record()}
    file |= {"record_count": rows.num_rows, "file_size_in_bytes": len(table.io.new_input(uri))}

    output = table.io.new_output(f"{table.location()}/metadata/deletes-{sequence}.avro")
    with DeleteManifest(table.spec(), table.schema(), output, id, "deflate") as writer:
        entry = {"status": manifest.ManifestEntryStatus.ADDED, "snapshot_id": id}
        writer.add_entry(manifest.ManifestEntry.from_args(**entry, data_file=manifest.DataFile.from_args(**file)))
    output = table.io.new_output(f"{table.location()}/metadata/snap-{id}.avro")
    with manifest.write_manifest_list(2, output, id, parent.snapshot_id, sequence, "deflate") as listing:
        listing.add_manifests([writer.to_manifest_file(), *parent.manifests(table.io)])

    snapshot = {"snapshot_id": id, "parent_snapshot_id": parent.snapshot_id, "sequence_number": sequence}
    snapshot |= {"timestamp_ms": int(time.time() * 1000), "manifest_list": output.location, "schema_id": 0}
    updates = (
        AddSnapshotUpdate(snapshot=Snapshot(**snapshot, summary=Summary(Operation.DELETE))),
        SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=id),
    )
    table.catalog.commit_table(table, (), updates)
    return table.refresh()


@pytest.fixture
def derived(lake):
    lake.start()
    state = lake.root / "state"
    catalog = SqlCatalog("icelock", uri=f"sqlite:///{state}/catalog.db", warehouse=f"file://{state}/warehouse")
    catalog.create_namespace("marts")
    return catalog.create_table("marts.totals", ROWS.schema)


def declare(lake, **settings):
    lake.settings["tables"] = {'"marts.totals"': {"label": "INTERNAL"} | settings}
    lake.configure()


def test_it_is_read_under_the_label_that_the_site_gives_it(lake, derived):
    derived.append(ROWS)
    assert "no published table" in lake.refusal(IDS)
    assert ("marts.totals", "foreign") in [(table["table"], table["state"]) for table in lake.run("table", "list")]

    declare(lake, readers=["ana", "dee", {"name": "cy", "where": "id < 3"}])
    assert lake.sql("SELECT t.name FROM totals t JOIN orders USING (id) ORDER BY id") == [("a",), ("b",), (None,)]
    assert lake.sql(IDS, person="cy") == [(1,), (2,)]
    for person in ["ben", "dee"]:
        assert "no published table" in lake.refusal(IDS, person=person)
    with lake.serve() as served:
        assert ids(served.catalog("ana").load_table("marts.totals")) == [1, 2, 3, 4]
        derived.append(ROWS.slice(3))
        assert ids(served.catalog("ana").load_table("marts.totals")) == [1, 2, 3, 4, 4]
    lake.verify()


def test_its_delete_files_are_honoured(lake, derived):
    derived.append(ROWS)
    declare(lake)
    (task,) = derived.scan().plan_files()
    positions = [("file_path", FILE_PATH, pa.array([task.file.file_path])), ("pos", POSITION, pa.array([0]))]
    commit_deletes(derived, positions, content=manifest.DataFileContent.POSITION_DELETES)
    assert ids(derived) == [2, 3, 4]
    assert lake.sql(IDS) == [(2,), (3,), (4,)]
    assert lake.sql("SELECT count(*) FROM totals") == [(3,)]
    with lake.serve() as served:
        assert ids(served.catalog("ana").load_table("marts.totals")) == [2, 3, 4]

    # A row whose value is null equals no value, and a delete does not reach the rows that come after it.
    equality = {"content": manifest.DataFileContent.EQUALITY_DELETES, "equality_ids": [2]}
    commit_deletes(derived, [("name", 2, pa.array(["b"]))], **equality)
    assert lake.sql(IDS) == [(3,), (4,)]
    commit_deletes(derived, [("name", 2, pa.array([None], pa.string()))], **equality)
    derived.append(pa.table({"id": [5], "name": ["b"]}))
    assert lake.sql(IDS) == [(4,), (5,)]
    assert lake.sql("SELECT count(*) FROM totals") == [(2,)]


def test_it_does_not_lead_to_the_files_of_a_staged_delivery(lake, derived):
    published = set((lake.root / "state/warehouse").rglob("*.parquet"))
    lake.stage("4,north,zq_card4,zq_pending")
    (staged,) = set((lake.root / "state/warehouse").rglob("*.parquet")) - published
    file = {"file_path": f"file://{staged}", "file_format": manifest.FileFormat.PARQUET, "partition": Record()}
    file |= {"content": manifest.DataFileContent.DATA, "record_count": 1, "file_size_in_bytes": staged.stat().st_size}
    with derived.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(manifest.DataFile.from_args(**file))

    declare(lake)
    assert "names files that belong to one of icelock's tables" in lake.refusal("SELECT * FROM totals")
    with lake.serve() as served, pytest.raises(ForbiddenError, match="names files that belong"):
        served.catalog("ana").load_table("marts.totals")
