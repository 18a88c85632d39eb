"""Tables change in a catalog that is built on Iceberg's Java library, as Polaris is."""

import pytest
from sites import COLUMNS, rows

DAY = {"name": "d", "logicalType": "date"}


def publish(site, first):
    site.publish([row | {"d": "2025-03-04"} for row in rows(first)])


def alter(site):
    site.configure().run("ingest")
    (change,) = site.run("list", "--kind", "change", "--state", "pending")
    site.approve(change["id"])


def default_spec(java):
    metadata = java.metadata()
    (spec,) = [spec for spec in metadata["partition-specs"] if spec["spec-id"] == metadata["default-spec-id"]]
    return spec["spec-id"], [(field["field-id"], field["transform"]) for field in spec["fields"]]


MONTH = (["month(d)"], (0, [(1000, "month")]))
NOTHING = ([], (1, []))
HISTORIES = {
    "month to day": [MONTH, (["day(d)"], (1, [(1001, "day")]))],
    "one more field": [MONTH, (["part", "month(d)"], (1, [(1001, "identity"), (1000, "month")]))],
    "back to an earlier spec": [MONTH, NOTHING, MONTH, NOTHING],
}


@pytest.mark.parametrize("history", HISTORIES)
def test_each_partition_field_keeps_an_id_of_its_own(site, java, history):
    site.contract["properties"] = [*COLUMNS, DAY]
    for step, (partition_by, spec) in enumerate(HISTORIES[history]):
        site.add_feed("rows", "lake.rows", partition_by=partition_by)
        if step == 0:
            site.init()
        else:
            alter(site)
        publish(site, 6 * step)
        assert default_spec(java) == spec
    site.run("table", "maintain", "--keep", "0s")
    assert site.export("n")["export"]["result"]["rows"] == [[str(6 * len(HISTORIES[history]))]]
    site.verify()


@pytest.mark.parametrize("format_version", [2, 3])
def test_a_table_has_delete_files(site, java, format_version):
    site.add_feed("rows", "lake.rows", mode="upsert", format_version=format_version)
    site.init().publish(rows(0, 40))
    pending = site.stage(rows(2, 1, "corrected"))
    site.publish(rows(0, 1, "corrected"))
    site.approve(pending)
    metadata = java.metadata()
    (main,) = [each for each in metadata["snapshots"] if each["snapshot-id"] == metadata["current-snapshot-id"]]
    assert (metadata["format-version"], main["summary"]["total-position-deletes"]) == (format_version, "2")
    assert site.export("n")["export"]["result"]["rows"] == [["40"]]
    site.run("table", "maintain", "--keep", "0s")
    site.verify()


def test_a_table_returns_to_an_earlier_schema(site, java):
    site.contract["properties"] = [*COLUMNS, DAY]
    publish(site.init(), 0)
    for name, schema_id in [("day", 1), ("d", 0)]:
        site.contract["properties"] = [*COLUMNS, DAY | {"name": name, "id": "d"}]
        alter(site)
        assert java.metadata()["current-schema-id"] == schema_id
    publish(site, 6)
    site.verify()
