"""An embedded site goes to PostgreSQL and S3 with its history."""

import shutil

import pytest
from pyiceberg.catalog.sql import SqlCatalog
from servers import BUCKET
from sites import ids, rows


def history(table):
    snapshots = {(s.snapshot_id, s.parent_snapshot_id, s.sequence_number, s.timestamp_ms) for s in table.snapshots()}
    read = {ref: ids(table, ref) for ref in table.refs()}
    return table.metadata.table_uuid, snapshots, table.refs(), table.history(), read


class Past:
    """Gives a site two published deliveries, a hold, a release and a pending delivery, and remembers them."""

    def __init__(self, site):
        self.site = site
        site.init().publish(rows(0))
        site.as_auditor("table", "hold", "lake.rows", "--name", "inquiry", "--for", "7y")
        site.publish(rows(6))
        site.approve(site.export("n", "--by", "part")["id"])
        site.stage(rows(12))
        self.states, self.entries = site.states(), site.run("audit", "search")
        with SqlCatalog("icelock", uri=f"sqlite:///{site.root}/state/catalog.db") as catalog:
            self.history = history(catalog.load_table("lake.rows"))
        assert set(self.history[-1]) == {"main", "inquiry", "release_E_1", "staging_I_3"}

    def assert_goes_on_in(self, place):
        site = self.site
        shutil.rmtree(site.root / "state/moved")
        assert not list(site.root.glob("state/*.db"))
        site.verify()
        assert site.states() == self.states
        assert site.run("audit", "search")[: len(self.entries)] == self.entries
        assert history(place.table()) == self.history
        site.approve("I-3")
        site.publish(rows(18))
        assert site.export("n", "--by", "part")["id"] == "E-2"
        site.run("table", "maintain", "--keep", "0s")
        site.verify()
        assert (ids(place.table()), ids(place.table(), "inquiry")) == (list(range(24)), list(range(6)))


@pytest.fixture
def past(site):
    return Past(site)


def test_everything_moves(past, site, place):
    assert "icelock move" in place.house(site).configure().fails("list")
    site.run("move")
    assert place.table().location().startswith(site.storage["warehouse"])
    past.assert_goes_on_in(place)
    assert not list(site.root.glob("state/**/*.parquet"))


def test_the_database_alone_can_move(past, site, place):
    site.storage["database"] = place.url()
    site.configure().run("move")
    past.assert_goes_on_in(place)


def test_a_move_that_is_killed_is_finished_by_the_next(past, site, place, front):
    place.house(site, front).configure()
    for method, part in [("PUT", "/vault/"), ("PUT", ".parquet"), ("PUT", ".metadata.json"), ("GET", ".parquet")]:
        hold = front.hold(method, part)
        move = site.start("move")
        move.wait_for(lambda hold=hold: hold.request, f"{method} {part}")
        move.kill()
        hold.drop()
        for command in ["list", "ingest", "init"]:
            assert "icelock move" in site.fails(command), (method, part)
    site.run("move")
    past.assert_goes_on_in(place)


def test_a_prefix_that_is_in_use_is_refused_and_the_site_stays_whole(past, site, place):
    key = f"{place.name}/vault/theirs"
    place.s3.put_object(Bucket=BUCKET, Key=key, Body=b"theirs")
    assert "empty" in place.house(site).configure().fails("move")
    assert place.keys() == {key}
    del site.settings["storage"]
    site.configure().verify()
    assert site.states() == past.states


def test_a_backup_of_a_site_on_servers_restores_as_an_embedded_one(site, place):
    place.house(site).init().exercise()
    site.run("backup", site.folder / "backup")
    assert site.run("restore", site.folder / "backup", site.folder / "restored", "--key", "auditor")["audit"][
        "verified"
    ]
    with SqlCatalog("icelock", uri=f"sqlite:///{site.folder}/restored/state/catalog.db") as catalog:
        restored = catalog.load_table("lake.rows")
    assert restored.location().startswith("file:")
    assert history(restored) == history(place.table())


def test_a_purge_reaches_what_the_move_left_behind(site, place):
    site.init().publish(rows(0))
    site.publish([row | {"part": "zz-spilled"} for row in rows(6)])
    place.house(site).configure().run("move")

    def having():
        files = (path for path in (site.root / "state").rglob("*") if path.is_file())
        return {path.relative_to(site.root).parts[:3] for path in files if b"zz-spilled" in path.read_bytes()}

    assert having() == {("state", "moved", name) for name in ["ledger.db", "vault", "warehouse"]}
    purge = site.as_auditor("purge", "I-2")
    assert "delete state/moved/ledger.db" in str(purge["change"]["points"])
    site.approve(purge["id"])
    assert (having(), b"zz-spilled" in place.everything()) == (set(), False)
    site.verify()
