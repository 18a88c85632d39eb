"""Deliveries with a few bad rows, streams of changes, files of an earlier shape, and reopened rejections."""

import io
import json

import pandas as pd
import pytest
from partner_site import FORBIDDEN, csv, messages, orders, zipped

HEADER = "id,amount,note"


def places(request):
    return [(row["file"], row["line"]) for row in request["rejected"]]


def lose_and_repair(gate, table="sales.orders"):
    before = gate.rows(table, *gate.table(table).schema().column_names)
    for path in (gate.root / "state/warehouse").rglob("*.parquet"):
        path.unlink()
    gate.change("table", "repair", table)
    assert gate.rows(table, *gate.table(table).schema().column_names) == before
    gate.verify()


def test_three_bad_rows_in_30000_are_set_aside_and_accounted_for(gate):
    lines = orders(count=30000).decode().splitlines()
    lines[5], lines[17000], lines[30000] = "5,many,plain", "17000,-1,plain", "30000,,plain"
    gate.configure()
    refused = gate.receive(gate.with_manifest({"orders.csv": csv(*lines)}, "Rows: 30000"), "quarantined")
    for limit in [2, "0.009%"]:
        gate.configure(max_rejected_rows=limit)
        (again,) = gate.run("recheck", refused["id"], status=1)
        assert "3 rows would be set aside" in messages(again)

    gate.configure(max_rejected_rows="0.01%")
    gate.run("recheck", refused["id"])
    request = gate.run("show", refused["id"], "--key", "reviewer1")
    assert (request["delivered_rows"], request["rows"], request["rejected_rows"]) == (30000, 29997, 3)
    assert places(request) == [("orders.csv", line) for line in (6, 17001, 30001)]
    assert "orders.csv:17001" in gate.text("show", request["id"])
    assert gate.run("approve", "--feed", "orders", "--clean", "--dry-run", "--key", "reviewer1")["requests"] == []
    gate.approve(request)
    assert {id for (id,) in gate.rows("sales.orders", "id")} == set(range(1, 30001)) - {5, 17000, 30000}
    (traced,) = gate.run("trace", "sales.orders", "--where", "id=17001")["deliveries"]
    assert traced["rows"][0]["line"] == 17002

    receipt = gate.release("feed", "receipt", "orders")
    assert b"30000 rows delivered, 29997 published, 3 rejected" in receipt["out-000001.csv"]
    assert list(pd.read_csv(io.BytesIO(receipt["out-000001.rejected.csv"])).line) == [6, 17001, 30001]
    assert b"many" not in b"".join(receipt.values())
    received = pd.read_csv(io.BytesIO(gate.release("audit", "report")["out-000002.received.csv"]))
    assert received[["delivered_rows", "published_rows", "rejected_rows"]].values.tolist() == [[30000, 29997, 3]]
    assert "3 more, of 30,000 delivered" in (gate.evidence(request)[0] / "summary.html").read_text()
    assert gate.run("rescan")["matching"] == []


@pytest.mark.parametrize(
    "line, check",
    [(f"4,-1,{FORBIDDEN}", "scan"), ("4,1,a,b", "format"), ('4,1,"open', "format"), ("4,-1,RESTRICTED", "label")],
)
def test_other_failures_never_qualify(gate, line, check):
    gate.configure(max_rejected_rows=100, label_column="note" if check == "label" else None)
    request = gate.send(csv(HEADER, "1,1,INTERNAL", line), state="quarantined")
    assert check in [finding["check"] for finding in request["findings"] if finding["severity"] == "error"]


@pytest.mark.parametrize("name", ["orders.csv", "orders.jsonl", "orders.parquet"])
def test_rows_that_break_a_key_are_set_aside_too(gate, name):
    gate.configure(max_rejected_rows=4)
    gate.approve(gate.send(orders(1, 1)))
    frame = pd.DataFrame({"id": [1, 2, 3, 3, 4, 5], "amount": [1, -2, 3, 4, 5, 6], "note": "plain"})
    content = {"csv": frame.to_csv(index=False).encode(), "parquet": frame.to_parquet()}
    content["jsonl"] = frame.to_json(orient="records", lines=True).encode()
    request = gate.send(content[name.split(".")[1]], name)
    reasons = [row["reasons"][0] for row in request["rejected"]]
    assert ["main already has" in reasons[0], "amount" in reasons[1], "shares its primary key" in reasons[2]] == [
        True
    ] * 3
    assert (request["rejected_rows"], request["profile"]["rows"]) == (4, 2)
    gate.approve(request)
    assert gate.rows("sales.orders", "id", "amount") == [(1, 10), (4, 5), (5, 6)]
    assert len(list((gate.root / "state/warehouse").rglob("*.parquet"))) == 2
    lose_and_repair(gate)


def test_a_row_that_refers_to_one_that_was_set_aside_follows_it(gate):
    parent = {"name": "order", "logicalType": "integer", "relationships": [{"to": "orders.id"}]}
    gate.objects.append({"name": "lines", "properties": [parent]})
    gate.configure(table=None, tables={"orders": "sales.orders", "lines": "sales.lines"}, max_rejected_rows=3)
    files = {"orders.csv": csv(HEADER, "1,1,a", "2,2,a", "2,3,a"), "lines.csv": csv("order", "1", "2")}
    request = gate.send(zipped(files), "night.zip")
    assert places(request) == [("night.zip/lines.csv", 3), ("night.zip/orders.csv", 3), ("night.zip/orders.csv", 4)]
    gate.approve(request)
    assert (gate.rows("sales.orders", "id"), gate.rows("sales.lines")) == ([(1,)], [(1,)])


def test_a_higher_limit_needs_review(gate):
    gate.settings["review"] = {"policy_changes": True}
    gate.configure()
    gate.configure(max_rejected_rows=1)
    refused = gate.send(csv(HEADER, "1,1,a", "2,-1,a"), state="quarantined")
    gate.approve_edit()
    assert [again["rejected_rows"] for again in gate.run("recheck", refused["id"])] == [1]


@pytest.fixture
def stream(gate):
    gate.objects[0]["properties"] += [
        {"name": "op", "logicalType": "string", "required": True},
        {"name": "lsn", "logicalType": "integer", "required": True},
    ]
    gate.configure(mode="upsert", delete_when="op = 'D'", order_by="lsn")
    return gate


def changes(*lines):
    return csv("op,lsn,id,amount,note", *lines)


def test_the_latest_change_to_each_key_wins(stream):
    stream.approve(stream.send(changes("I,1,1,10,a", "I,2,2,20,a", "I,3,3,30,a", "I,4,4,40,a")))
    request = stream.send(
        changes(
            "U,9,1,12,a", "U,8,1,11,a", "D,10,2,,", "D,11,3,,", "I,12,3,31,a", "I,13,5,50,a", "D,14,5,,", "U,2,4,0,a"
        )
    )
    effect = request["effect"]
    assert [effect[count] for count in ["added", "changed", "removed", "superseded"]] == [0, 2, 1, 4]
    stream.approve(request)
    assert stream.rows("sales.orders", "id", "amount") == [(1, 12), (3, 31), (4, 40)]
    assert stream.run("rescan")["matching"] == []
    lose_and_repair(stream)


def test_changes_that_wait_together_may_be_approved_in_any_order(stream):
    stream.approve(stream.send(changes("I,1,1,10,a", "I,2,2,20,a")))
    older, newer = stream.send(changes("U,3,1,11,a", "D,4,2,,")), stream.send(changes("U,5,1,12,a"))
    stream.approve(newer)
    stream.run("table", "maintain", "sales.orders", "--keep", "0s")
    stream.approve(stream.approve(older, "pending"))
    assert stream.rows("sales.orders", "id", "amount") == [(1, 12)]
    stream.verify()


def test_only_a_deletion_may_lack_required_values(stream):
    lacking = changes("I,1,1,10,a", "U,2,2,,a", "D,,3,,")
    assert [finding["line"] for finding in stream.send(lacking, state="quarantined")["findings"]] == [3, 4]
    assert "repeats the primary key and order" in messages(
        stream.send(changes("U,1,1,1,a", "D,1,1,,"), state="quarantined")
    )
    stream.configure(max_rejected_rows=2)
    stream.approve(stream.send(lacking))
    assert stream.rows("sales.orders", "id") == [(1,)]
    lose_and_repair(stream)


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"delete_when": "operation = 'D'"}, "operation"),
        ({"delete_when": "lsn + 1"}, "true or false"),
        ({"order_by": "op"}, "which is string"),
        ({"mode": "append"}, "for upserts"),
    ],
)
def test_unusable_settings_are_named(stream, settings, cause):
    assert cause in stream.configure(status=2, **settings)


@pytest.mark.parametrize("name", ["orders.csv", "orders.jsonl", "orders.parquet"])
def test_an_upsert_in_the_earlier_shape_keeps_the_new_column(gate, name):
    gate.configure(mode="upsert")
    gate.approve(gate.send(orders(1, 1)))
    gate.objects[0]["properties"].append({"name": "region", "logicalType": "string"})
    gate.configure()
    gate.approve_edit()
    gate.approve(gate.send(csv(f"{HEADER},region", "1,10,plain,north", "2,20,plain,south")))

    frame = pd.DataFrame({"id": [1, 2, 3], "amount": [11, 20, 30], "note": "plain"})
    content = {"csv": frame.to_csv(index=False).encode(), "parquet": frame.to_parquet()}
    content["jsonl"] = frame.to_json(orient="records", lines=True).encode()
    request = gate.send(content[name.split(".")[1]], name)
    assert "earlier shape of the contract, without region" in messages(request, "warning")
    assert [request["effect"][count] for count in ["added", "changed", "unchanged"]] == [1, 1, 1]
    gate.approve(request)
    assert gate.rows("sales.orders", "id", "amount", "region") == [(1, 11, "north"), (2, 20, "south"), (3, 30, None)]

    assert "lacks this column" in messages(gate.send(csv("id,amount,region", "4,4,east"), state="quarantined"))
    lose_and_repair(gate)
    purge = gate.run("purge", "I-2", "--key", "auditor", "--reason", "spill")
    assert f"{request['id']} changed some of these rows in an earlier shape" in json.dumps(purge["findings"])


def test_a_reviewer_reopens_a_rejection(gate):
    gate.configure()
    files = gate.with_manifest({"orders.csv": orders()})
    request = gate.receive(files)
    reopen = ["reopen", request["id"], "--reason", "it was right after all", "--key"]
    assert "only a rejected delivery" in gate.run(*reopen, "reviewer2", status=1)
    gate.decide("reject", request)
    assert f"icelock reopen {request['id']}" in gate.receive(files, "duplicate")["findings"][0]["hint"]
    for person in ["partner", "auditor"]:
        gate.run(*reopen, person, status=1)

    again = gate.run(*reopen, "reviewer2")
    assert (again["state"], again["approvals"]["given"]) == ("pending", [])
    assert "reviewer2 has reopened it" in messages(again, "warning")
    shown = gate.text("show", request["id"], "--key", "reviewer2")
    assert "reviewer2  it was right after all" in shown and "reject (lapsed)  as agreed" in shown
    gate.approve(again)
    assert len(gate.rows()) == 3
    gate.evidence(request)
    gate.verify()


def test_a_rejection_whose_number_was_used_again_stays_closed(gate):
    gate.configure(match="orders_{sequence}.csv")
    request = gate.send(orders(), "orders_1.csv")
    gate.decide("reject", request)
    gate.send(orders(4), "orders_1.csv")
    assert "has its sequence number" in gate.run("reopen", "I-1", "--reason", "why not", "--key", "reviewer1", status=1)


def test_the_sender_learns_no_value_that_an_upsert_keeps(stream):
    stream.approve(stream.send(changes("I,1,1,10,a")))
    stream.objects[0]["properties"].append({"name": "salary", "logicalType": "integer", "unique": True})
    stream.configure()
    stream.approve_edit()
    stream.approve(stream.send(csv("op,lsn,id,amount,note,salary", "U,2,1,10,a,987654")))

    stream.objects[0]["quality"] = [{"type": "sql", "query": "SELECT max(salary) FROM {object}", "mustBe": 0}]
    stream.objects[0]["properties"][-1]["relationships"] = [{"to": "orders.id"}]
    stream.configure()
    refused = stream.send(changes("U,3,1,11,a"), state="quarantined")
    assert "keeps from main refers to no row" in messages(refused)
    assert "987654" in stream.text("show", refused["id"], "--key", "reviewer1")
    assert "987654" not in stream.text("show", refused["id"], "--key", "partner")


def test_a_key_that_is_deleted_and_inserted_again_keeps_nothing(stream):
    stream.approve(stream.send(changes(*(f"I,{id},{id},10,a" for id in range(1, 21)))))
    stream.objects[0]["properties"].append({"name": "tier", "logicalType": "string"})
    stream.configure()
    stream.approve_edit()
    stream.approve(stream.send(csv("op,lsn,id,amount,note,tier", "U,30,1,10,a,gold", "U,31,2,10,a,gold")))

    request = stream.send(changes("D,40,1,,", "I,41,1,11,a", "D,25,2,,", "U,42,2,12,a", "D,43,3,,"))
    assert "removes" not in messages(request, "warning")
    stream.approve(request)
    assert {(1, None), (2, "gold")} < set(stream.rows("sales.orders", "id", "tier"))
    assert "2 of the 19 rows in the table" in messages(stream.send(changes("D,50,4,,", "D,51,5,,")), "warning")
