"""Another engine's commit, and a lost object, on each kind of server."""

import pyarrow as pa
import pytest
from pyiceberg.catalog.rest import RestCatalog
from servers import BUCKET
from sites import ids, rows


@pytest.fixture(params=["postgres", "rest"])
def housed(request, site, place):
    """A site with two deliveries, and a function that opens its table as another engine does."""
    if request.param == "postgres":
        place.house(site)
        load = place.table
    else:
        request.getfixturevalue("rest")
        catalog = request.getfixturevalue("catalog")

        def load():
            client = RestCatalog("theirs", uri=catalog.uri, warehouse=catalog.warehouse, **place.file_io)
            return client.load_table("lake.rows")

    site.init().publish(rows(0))
    site.publish(rows(6))
    return site, load


def repair(site):
    assert "table repair" in site.fails("audit", "verify")
    site.approve(site.as_auditor("table", "repair", "lake.rows")["id"])
    site.verify()


def test_a_foreign_append_is_set_aside(housed):
    site, load = housed
    row = {"id": 99, "part": "z", "value": "theirs", "_delivery": "notebook", "_record": 1}
    load().append(pa.Table.from_pylist([row], schema=load().schema().as_arrow()))
    repair(site)
    assert len(list((site.root / "state/set-aside").rglob("*.parquet"))) == 1
    site.publish(rows(12))
    assert ids(load()) == list(range(18))


def test_a_foreign_expiry_is_undone(housed):
    site, load = housed
    first = load().history()[0].snapshot_id
    load().maintenance.expire_snapshots().by_id(first).commit()
    repair(site)
    site.approve(site.as_auditor("table", "rollback", "lake.rows", "--to", first)["id"])
    assert ids(load()) == list(range(6))


@pytest.mark.parametrize("has_backup", [True, False])
def test_a_lost_object_comes_back(housed, place, has_backup):
    site, load = housed
    if has_backup:
        site.run("backup", site.folder / "backup")
    place.s3.delete_object(Bucket=BUCKET, Key=min(key for key in place.keys() if key.endswith(".parquet")))
    repair(site)
    assert ids(load()) == list(range(12))
