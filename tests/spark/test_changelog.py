"""A copy that is kept from Spark's changelog stays equal to main, or the changelog fails."""

import collections

import pytest
from engines import register
from sites import rows

COLUMNS = ["id", "part", "value"]


class Copy:
    def __init__(self, spark, site):
        self.spark, self.site = spark, site
        self.rows = collections.Counter()
        self.position = None

    def follow(self):
        """Applies the changes since it last did. Returns how many rows were inserted and deleted."""
        table = register(self.spark, self.site)
        start = f", options => map('start-snapshot-id', '{self.position}')" if self.position else ""
        arguments = f"table => '{table}', changelog_view => 'changes'{start}"
        self.spark.sql(f"CALL ice.system.create_changelog_view({arguments})")
        changes = self.spark.table("changes").select("_change_type", *COLUMNS).collect()
        for kind, *row in changes:
            self.rows[tuple(row)] += {"INSERT": 1, "DELETE": -1}[kind]
        assert self.rows == collections.Counter(map(tuple, self.spark.table(table).select(*COLUMNS).collect()))
        self.position = self.spark.sql(f"SELECT snapshot_id FROM {table}.refs WHERE name = 'main'").first()[0]
        kinds = collections.Counter(kind for kind, *_ in changes)
        return kinds["INSERT"], kinds["DELETE"]


@pytest.fixture
def copy(spark, site):
    for mode in ["upsert", "replace"]:
        site.add_feed(mode, "lake.rows", mode=mode, delete_files=False)
    site.init().publish(rows(0))
    copy = Copy(spark, site)
    assert copy.follow() == (6, 0)
    return copy


def test_corrections_and_retractions_are_shown_and_compaction_is_not(site, copy):
    second = site.publish(rows(6))
    site.publish(rows(4, 4, "corrected"), "upsert")
    assert copy.follow() == (10, 4)
    assert site.run("table", "maintain", "lake.rows")["compacted_files"] > 0
    assert copy.follow() == (0, 0)
    site.approve(site.as_auditor("retract", second["id"])["id"])
    assert copy.follow() == (0, 4)
    site.publish(rows(0, 2), "replace")
    assert copy.follow() == (0, 6)


@pytest.mark.parametrize("delete_files", [False, True])
def test_a_small_correction_is_shown_or_stops_the_copy(site, copy, delete_files):
    site.add_feed("upsert", "lake.rows", mode="upsert", delete_files=delete_files)
    site.init().publish(rows(6, 20))
    copy.follow()
    site.publish(rows(6, 1, "corrected"), "upsert")
    if delete_files:
        with pytest.raises(Exception, match="Delete files are currently not supported"):
            copy.follow()
    else:
        assert copy.follow() == (1, 1)


def test_a_rollback_stops_a_copy_that_has_the_undone_rows(site, copy):
    before = copy.position
    site.publish(rows(6))
    copy.follow()
    site.approve(site.as_auditor("table", "rollback", "lake.rows", "--to", before)["id"])
    with pytest.raises(Exception, match="not a parent ancestor"):
        copy.follow()


def test_a_purge_stops_a_copy_that_has_the_purged_rows(site, copy):
    spill = site.publish(rows(6))
    copy.follow()
    site.approve(site.as_auditor("purge", spill["id"])["id"])
    with pytest.raises(Exception, match="NotFoundException"):
        copy.follow()
