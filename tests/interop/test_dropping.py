"""A table's end: its feed is removed, or it is dropped, brought back, and at last deleted."""

import time

from test_purge import having

IDS = "SELECT id FROM sales.orders ORDER BY id"
DROP = ["table", "drop", "sales.orders"]
UNDROP = ["table", "undrop", "sales.orders"]


def states(lake, *words):
    return {table["table"]: table["state"] for table in lake.run("table", "list", *words)}


def test_a_dropped_table_is_closed_and_comes_back_whole(lake):
    first = lake.start().table("sales.orders").current_snapshot().snapshot_id
    lake.publish("4,north,c,plain")
    waiting = lake.stage("5,north,c,plain")
    drop = lake.ask(*DROP)
    assert len(lake.sql(IDS)) == 4
    lake.approve(drop)

    assert states(lake) == {"sales.orders": "dropped"} and states(lake, "--key", "ana") == {}
    assert "table undrop" in lake.refusal(IDS)
    assert "dropped" in lake.attempt("approve", waiting["id"], "--key", "reviewer1", "--reason", "r").stderr
    lake.put(lake.signed("late.csv", b"id,region,card,note\n6,north,c,plain\n"))
    lake.attempt("ingest")
    lake.run("table", "maintain", "sales.orders")
    assert len(lake.rows()) == 4

    lake.change(*UNDROP)
    lake.run("ingest")
    for request in lake.run("list", "--state", "pending"):
        lake.approve(request)
    assert lake.sql(IDS) == [(id,) for id in range(1, 7)]
    assert lake.sql(IDS, "--as-of", first) == [(1,), (2,), (3,)]
    lake.verify()


def test_a_dropped_table_is_deleted_once_its_time_and_its_holds_have_ended(lake, tmp_path):
    lake.settings["maintenance"] = {"dropped": "1s"}
    lake.start().publish("4,north,zq_card4,plain")
    lake.hold("court")
    lake.sql("SELECT id FROM orders WHERE card = 'zq_card1'")
    lake.change(*DROP)
    time.sleep(1)
    lake.run("table", "maintain", "sales.orders")
    assert len(lake.rows()) == 4
    assert "could be brought back only until" in lake.attempt(*UNDROP, "--key", "auditor", "--reason", "r").stderr

    lake.change("table", "lift", "sales.orders", "--name", "court")
    lake.run("table", "maintain", "sales.orders")
    assert lake.rows() == [] and having(lake.root, "zq_") == set()
    assert "no published table" in lake.refusal(IDS)
    lake.verify()
    lake.run("backup", tmp_path / "backup")

    lake.publish("1,north,c,again")
    assert lake.sql("SELECT id, note FROM orders") == [(1, "again")]
    lake.verify()


def test_a_deletion_that_is_killed_at_any_write_is_finished(lake):
    lake.settings["maintenance"] = {"dropped": "1s"}
    lake.start().change(*DROP)
    time.sleep(1)
    for point in lake.each_kill("table", "maintain", "sales.orders"):
        lake.run("table", "maintain", "sales.orders")
        assert lake.rows() == [] and having(lake.root, "zq_") == set(), point
        lake.verify()


def test_a_table_whose_feed_was_removed_stays_listed_traceable_and_masked(lake):
    lake.start()
    lake.settings["feeds"] = {}
    lake.configure()
    assert states(lake, "--key", "auditor") == {"sales.orders": "retired"}
    assert "I-1" in lake.text("trace", "sales.orders", "--where", "id=1", "--key", "auditor")
    assert "I-1" in lake.text("table", "history", "sales.orders", "--key", "auditor")

    assert "no published table" in lake.refusal(IDS, person="cy")
    lake.settings["tables"] = {'"sales.orders"': {"label": "INTERNAL", "readers": ["ben"]}}
    lake.configure()
    assert lake.sql("SELECT count(*), count(card) FROM orders", person="ben") == [(3, 0)]
    assert "no published table" in lake.refusal(IDS)

    lake.change("erase", "sales.orders", "--where", "card=zq_card2")
    assert having(lake.root, "zq_card2") == set()
    lake.change(*DROP)
    assert states(lake) == {"sales.orders": "dropped"}
    lake.verify()
