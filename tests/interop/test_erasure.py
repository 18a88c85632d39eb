"""`icelock erase` removes one key's rows from every copy, and keeps all other rows."""

import json
import os
import shutil
import signal
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest
from conftest import BINARY
from partner_site import csv, messages
from reader_site import ids
from test_purge import having

KEY = "zq_card2"
ERASE = ["erase", "sales.orders", "--where", f"card={KEY}"]
IDS = "SELECT id FROM sales.orders ORDER BY id"


def test_a_key_leaves_every_copy_and_the_other_rows_keep_their_history(lake, tmp_path):
    lake.settings["destinations"]["out"]["raw_tables"] = True
    lake.start(partition_by=["region"]).hold("court")
    lake.publish("4,south,zq_card4,plain")
    lake.publish(f"5,east,{KEY},plain", "6,east,zq_card6,plain")
    lake.run("table", "maintain", "sales.orders")
    release = lake.run("table", "export", "sales.orders", "--to", "out", "--purpose", "p", "--key", "auditor")
    lake.approve(lake.run("show", release["id"]), "released")
    with_key, without = lake.stage(f"7,north,{KEY},plain"), lake.stage("8,north,zq_card8,plain")
    refused = lake.stage(f"9,north,{KEY},plain", "bad,north,zq_card9,plain", state="quarantined")
    lake.sql(f"SELECT id FROM orders WHERE card = '{KEY}'")
    lake.refusal(f'SELECT id AS {KEY} FROM orders WHERE card = "{KEY}"')
    history = [(step["request"], step["approvers"]) for step in lake.run("table", "history", "sales.orders")]
    lake.run("backup", tmp_path / "backup")

    erasure = lake.ask(*ERASE)
    told = lake.text("show", erasure["id"], "--key", "reviewer1")
    assert all(word in told for word in ["the 2 rows", "I-1, I-3, I-4, I-6", "court", release["id"], "backup", KEY])
    assert lake.sql(IDS) == [(id,) for id in range(1, 7)]
    assert erasure["approvals"]["needed"] == 2
    lake.approve(erasure)

    assert having(lake.root, KEY) <= {"outbox/out"}
    assert KEY not in lake.text("show", erasure["id"]) + lake.text("audit", "search", "--json")
    assert lake.sql(IDS) == [(1,), (3,), (4,), (6,)]
    assert history == [(step["request"], step["approvers"]) for step in lake.run("table", "history", "sales.orders")]
    assert lake.sql(IDS, "--as-of", "court") == [(1,), (3,)]
    assert lake.sql("SELECT _delivery, _record FROM orders WHERE id = 6") == [("I-3", 2)]
    states = {request["id"]: request["state"] for request in lake.run("list", "--kind", "import")}
    assert [states[request["id"]] for request in (with_key, without, refused)] == [
        "quarantined",
        "pending",
        "quarantined",
    ]
    assert [states[id] for id in ["I-1", "I-2", "I-3"]] == ["published"] * 3
    assert lake.vault_has(csv("id,region,card,note", "4,south,zq_card4,plain"))

    # Everything else goes on with the deliveries that have lost their originals.
    lake.approve(lake.run("show", without["id"]))
    lake.change("retract", "I-3")
    assert lake.sql(IDS) == [(1,), (3,), (4,), (8,)]
    assert "I-1" in lake.text("trace", "sales.orders", "--where", "id=1", "--key", "auditor")
    lake.evidence({"id": "I-1"})
    lake.evidence(erasure)
    lake.run("rescan", "--key", "auditor")
    lake.run("backup", tmp_path / "later")
    assert having(tmp_path / "later", KEY) == set()
    lake.verify()


def test_a_key_that_was_overwritten_or_set_aside_is_found_in_the_originals(lake):
    lake.start(mode="upsert", max_rejected_rows=1)
    first_moment = datetime.now(UTC).isoformat()
    lake.publish("2,south,another,corrected")
    lake.publish("4,north,zq_card4,plain", f"bad,north,{KEY},plain")
    assert lake.sql(f"SELECT count(*) FROM orders WHERE upper(card) = '{KEY.upper()}'") == [(0,)]
    lake.change(*ERASE)
    assert having(lake.root, KEY) == set()
    assert lake.sql(IDS) == [(1,), (2,), (3,), (4,)]
    assert lake.sql(IDS, "--as-of", first_moment) == [(1,), (3,)]
    lake.verify()


@pytest.mark.parametrize(
    ("conditions", "cause"),
    [
        (["card=nobody"], "has such a row"),
        (["crad=x"], "crad"),
        (["id=two"], "id"),
        (["id>1"], "COLUMN=VALUE"),
        (["card="], "COLUMN=VALUE"),
    ],
)
def test_a_mistyped_key_erases_nothing(lake, conditions, cause):
    words = [word for condition in conditions for word in ["--where", condition]]
    ran = lake.start().attempt("erase", "sales.orders", *words, "--key", "auditor", "--reason", "r")
    assert ran.returncode != 0 and cause in ran.stderr and "hint: " in ran.stderr
    assert lake.run("list", "--kind", "change") == []


def test_nobody_probes_a_column_above_their_clearance_with_an_erasure(lake):
    lake.settings["people"]["auditor"]["clearance"] = "INTERNAL"
    lake.start()
    asking = ["--key", "auditor", "--reason", "r"]
    present, absent = (lake.attempt("erase", "sales.orders", "--where", f"card={card}", *asking) for card in [KEY, "x"])
    assert present.returncode == 1 and present.stderr == absent.stderr
    assert having(lake.root, KEY) == {"state/ledger.db", "state/vault", "state/warehouse.parquet"}


def test_a_blocked_key_stays_out_without_being_stored_until_it_is_unblocked(lake):
    erasure = lake.start().change(*ERASE, "--block")
    assert having(lake.root, KEY) == set()
    refused = lake.stage("4,north,zq_card4,plain", f"5,north,{KEY},plain", state="quarantined")
    assert erasure["id"] in messages(refused) and KEY not in json.dumps(refused)

    lake.configure(max_rejected_rows=1)
    lake.publish("6,north,zq_card6,plain", f"7,north,{KEY},plain")
    assert lake.sql(IDS) == [(1,), (3,), (6,)]

    lake.change("unblock", erasure["id"])
    lake.publish(f"8,north,{KEY},plain")
    assert lake.sql(IDS) == [(1,), (3,), (6,), (8,)]
    lake.verify()


def test_rows_that_come_during_the_review_send_the_erasure_back_to_its_reviewers(lake):
    erasure = lake.start().ask(*ERASE)
    lake.publish(f"4,north,{KEY},plain")
    for reviewer in ["reviewer1", "reviewer2"]:
        lake.attempt("approve", erasure["id"], "--key", reviewer, "--reason", "fine")
    assert lake.sql(IDS) == [(1,), (2,), (3,), (4,)]
    lake.approve_edit()
    assert lake.sql(IDS) == [(1,), (3,)]
    assert having(lake.root, KEY) == set()


def test_an_erasure_that_is_killed_at_any_write_is_finished(lake):
    erasure = lake.start().ask(*ERASE)
    lake.run("approve", erasure["id"], "--key", "reviewer1", "--reason", "fine")
    last = ["approve", erasure["id"], "--key", "reviewer2", "--reason", "fine"]
    for point in lake.each_kill(*last):
        lake.run("ingest")
        if lake.run("show", erasure["id"])["state"] == "pending":
            lake.run(*last)
        assert lake.run("show", erasure["id"])["state"] == "published", point
        assert lake.rows("sales.orders", "id") == [(1,), (3,)] and having(lake.root, KEY) == set(), point
        lake.verify()


def test_a_repair_after_an_erasure_rebuilds_the_other_deliveries_and_not_the_key(lake, tmp_path):
    lake.start().publish("4,north,zq_card4,plain")
    lake.run("backup", tmp_path / "backup")
    lake.change(*ERASE)
    shutil.rmtree(tmp_path / "backup")
    (task,) = lake.table("sales.orders").scan(row_filter="id = 4").plan_files()
    os.remove(task.file.file_path.removeprefix("file://"))
    lake.change("table", "repair", "sales.orders")
    assert lake.sql(IDS) == [(1,), (3,), (4,)] and having(lake.root, KEY) == set()
    lake.verify()


def test_an_engine_travels_in_time_as_sql_does_after_an_erasure(lake):
    times = []
    lake.configure()
    for rows in [["1,north,c,plain"], [f"2,north,{KEY},plain", "3,north,c,plain"], ["4,north,c,plain"]]:
        lake.publish(*rows)
        times.append(datetime.now(UTC))
    lake.change(*ERASE)
    with lake.serve() as served:
        table = served.catalog("ana").load_table("sales.orders")
        for time, expected in zip(times, [[1], [1, 3], [1, 3, 4]], strict=True):
            snapshot = table.snapshot_as_of_timestamp(int(time.timestamp() * 1000))
            assert ids(table, snapshot_id=snapshot.snapshot_id) == expected
            assert lake.sql(IDS, "--as-of", time.isoformat()) == [(id,) for id in expected]


def test_a_short_key_takes_nothing_from_the_files_and_queries_that_only_resemble_it(lake):
    lake.start(max_rejected_rows=1)
    waiting = lake.stage("12,north,c,plain", "bad,north,c,120")
    for id in [2, 12]:
        lake.sql(f"SELECT note FROM orders WHERE id = {id}")
    lake.change("erase", "sales.orders", "--where", "id=2")
    assert [read["explanation"][-6:] for read in lake.reads()] == ["id = ?", "d = 12"]
    lake.approve(lake.run("show", waiting["id"]))
    assert lake.sql(IDS) == [(1,), (3,), (12,)]


def has_child(process):
    try:
        return any(path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/children"))
    except (FileNotFoundError, ProcessLookupError):
        # A thread has ended since it was listed.
        return False


def test_a_query_that_began_before_an_erasure_gives_no_rows_after_it(lake):
    erasure = lake.start().ask(*ERASE)
    slow = "SELECT card, (SELECT sum(value % 7) FROM range(30000000)) FROM orders"
    command = [BINARY, "sql", slow, "--key", "ana"]
    with subprocess.Popen(command, cwd=lake.root, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as query:
        while not has_child(query):
            assert query.poll() is None
        # The query's process goes on to its end, while the one that would record the answer is held.
        query.send_signal(signal.SIGSTOP)
        lake.approve(erasure)
        query.send_signal(signal.SIGCONT)
        rows, message = query.communicate()
    assert rows == "" and "deleted while it was being read" in message


def test_an_erasure_waits_for_a_delivery_that_is_still_being_checked(lake):
    lake.start().objects[0]["properties"].append({"name": "extra", "logicalType": "string"})
    lake.configure()
    lake.put(lake.signed("early.csv", csv("id,region,card,note", f"4,north,{KEY},plain", "5,north,zq_card5,plain")))
    lake.attempt("ingest")
    asking = ["--key", "auditor", "--reason", "r"]
    assert "waits for I-2" in lake.attempt("erase", "sales.orders", "--where", "card=zq_card5", *asking).stderr

    erasure = lake.ask(*ERASE)
    assert "I-2" in messages(erasure, "warning")
    for reviewer in ["reviewer1", "reviewer2"]:
        lake.attempt("approve", erasure["id"], "--key", reviewer, "--reason", "fine")
    assert "waits for I-2" in lake.run("show", erasure["id"])["blocked_on"]
    lake.approve(lake.run("show", "C-1"))
    for _ in range(2):
        lake.attempt("ingest")
    lake.approve_edit()
    assert lake.sql(IDS) == [(1,), (3,)] and having(lake.root, KEY) == set()
    assert "its files were deleted" in lake.attempt("recheck", "I-2").stderr
