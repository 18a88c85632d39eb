"""A sender that cannot sign, and has a folder of its own in the inbox."""

import hashlib
import time

import pytest
from partner_site import csv, messages, orders


@pytest.fixture
def legacy(gate):
    gate.configure(unsigned_folder="legacy")
    return gate


def md5(content):
    return hashlib.md5(content).hexdigest()


def test_it_needs_two_approvals_and_is_called_unsigned_everywhere(legacy):
    request = legacy.receive({"legacy/orders.csv": orders()})
    assert (request["unsigned"], request["by"], request["approvals"]["needed"]) == (True, None, 2)
    assert "unsigned" in legacy.text("queue")
    assert "may have been cut short" in messages(request, "warning")
    assert legacy.decide("approve", request)["state"] == "pending"
    assert legacy.decide("approve", request, "reviewer2")["state"] == "published"

    for words in [("list",), ("show", "I-1"), ("trace", "sales.orders", "--where", "id=1"), ("audit", "search")]:
        assert "unsigned" in legacy.text(*words), words
    folder, evidence = legacy.evidence(request)
    assert evidence["unsigned"] and "unsigned" in (folder / "summary.html").read_text()
    assert b"unsigned" in legacy.release("feed", "receipt", "orders")["out-000001.csv"]
    assert b"unsigned" in legacy.release("audit", "report")["out-000002.received.csv"]
    legacy.receive({"legacy/again.csv": orders()}, "duplicate")
    legacy.verify()


@pytest.mark.parametrize(
    "name, line",
    [
        ("orders.csv.md5", lambda content: md5(content).upper() + "\r"),
        ("orders.csv.sha256", lambda content: f"{hashlib.sha256(content).hexdigest()} *orders.csv"),
        ("orders.csv.sha1", lambda content: f"SHA1 (out/orders.csv) = {hashlib.sha1(content).hexdigest()}"),
    ],
    ids=["bare MD5", "sha256sum", "BSD"],
)
def test_a_checksum_file_shows_that_the_file_is_whole(legacy, name, line):
    checksum = {f"legacy/{name}": csv(line(orders()))}
    legacy.refuses({"legacy/orders.csv": orders()[:-12]} | checksum, "changed or cut short")
    legacy.refuses(checksum, "missing")

    legacy.settings["inbox"]["quiet_time"] = "1h"
    legacy.configure()
    for part in [{"legacy/orders.csv": orders()[:-12]}, checksum]:
        legacy.put(part)
        assert legacy.run("ingest") == []
    assert legacy.receive({"legacy/orders.csv": orders()})["rows"] == 3
    legacy.verify()


def test_a_list_makes_one_delivery_of_several_files(legacy):
    listing = csv("# Sequence: 1", "# Rows: 6", f"{md5(orders())}  a.csv", f"{md5(orders(4))}  b.csv")
    request = legacy.receive({"legacy/a.csv": orders(), "legacy/b.csv": orders(4), "legacy/MD5SUMS": listing})
    assert (request["rows"], request["sequence"]) == (6, 1)


def test_nothing_else_is_taken_unsigned(legacy, tmp_path):
    legacy.put({"orders.csv": orders(), "other/orders.csv": orders()})
    assert legacy.run("ingest") == []
    (tmp_path / "media/legacy").mkdir(parents=True)
    (tmp_path / "media/legacy/orders.csv").write_bytes(orders())
    legacy.attempt("ingest", tmp_path / "media")
    assert legacy.run("list") == []

    assert not legacy.receive(legacy.signed("legacy/orders.csv", orders()))["unsigned"]


def test_the_folder_needs_review_and_its_removal_stops_what_waits(gate):
    gate.settings["review"] = {"policy_changes": True}
    gate.configure()
    gate.configure(unsigned_folder="legacy")
    gate.put({"legacy/early.csv": orders()})
    assert gate.run("ingest") == []
    gate.approve_edit()

    request = gate.receive({"legacy/orders.csv": orders()})
    assert "anyone who can write to its folder" in messages(request, "warning")
    gate.configure(unsigned_folder=None)
    assert (
        "no longer takes"
        in gate.run("approve", request["id"], "--key", "reviewer1", "--reason", "fine", status=1)["blocked_on"]
    )


def test_neither_an_endless_list_nor_a_whole_table_is_looked_into(legacy):
    listing = csv(*(f"{md5(b'')}  {number}.csv" for number in range(20000)))
    legacy.refuses({"legacy/MD5SUMS": listing}, "lists more than 10,000 files")
    legacy.refuses({"legacy/a.icelock-table.json": b"{}"}, "it is unsigned")


def test_a_file_waits_for_its_list_while_the_folder_is_being_written(legacy):
    legacy.settings["inbox"]["quiet_time"] = "3s"
    legacy.configure()
    legacy.put({"legacy/a.csv": orders()})
    time.sleep(3)
    legacy.put({"legacy/b.csv.filepart": orders(4), "legacy/night.done": b""})
    assert legacy.run("ingest") == []

    (legacy.root / "inbox/legacy/b.csv.filepart").unlink()
    legacy.put(
        {"legacy/b.csv": orders(4), "legacy/MD5SUMS": csv(f"{md5(orders())}  a.csv", f"{md5(orders(4))}  b.csv")}
    )
    time.sleep(3)
    assert [request["rows"] for request in legacy.run("ingest")] == [6]
