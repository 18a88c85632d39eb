"""`icelock sql`: who reads what, within which limits, and what the ledger says of it."""

import csv
import io
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import BINARY, sent
from partner_tools import ssh_keygen
from reader_site import ReaderSite

ALL = "SELECT id, region, card, note FROM sales.orders ORDER BY id"
IDS = "SELECT id FROM sales.orders ORDER BY id"


def test_each_reader_gets_the_published_rows_and_columns_that_are_theirs(lake):
    lake.start().stage("4,north,zq_card4,zq_pending")
    assert lake.sql(ALL) == [
        (1, "north", "zq_card1", "plain"),
        (2, "south", "zq_card2", "zq_filtered"),
        (3, "north", "zq_card3", "plain"),
    ]
    assert lake.sql("SELECT id, card FROM orders ORDER BY id", person="ben") == [(1, None), (2, None), (3, None)]
    assert "masked in sales.orders, and read as NULL: card" in lake.attempt("sql", ALL, "--key", "ben").stderr
    assert lake.sql(IDS, person="cy") == [(1,), (3,)]

    hidden, absent = (lake.refusal(f"SELECT * FROM sales.{name}", person="dee") for name in ["orders", "others"])
    assert hidden.replace("orders", "others") == absent
    assert lake.run("table", "list", "--key", "dee") == []
    assert [table["table"] for table in lake.run("table", "list", "--key", "cy")] == ["sales.orders"]
    for person in ["analyst", "auditor", "partner", "reviewer1"]:
        assert "does not have the role reader" in lake.refusal(ALL, person=person)

    lake.configure(readers=["ben"])
    assert "no published table sales.orders that you may read" in lake.refusal(ALL)
    lake.configure(readers=None)
    assert lake.sql(IDS, person="cy") == [(1,), (2,), (3,)]
    lake.verify()


@pytest.mark.parametrize(
    ("query", "answer"),
    [
        ("SELECT count(*) FROM orders WHERE card = 'zq' || '_card1'", 0),
        ("SELECT count(*) FROM orders WHERE card >= 'z'", 0),
        ("SELECT count(*) FROM orders WHERE card IS NULL", 2),
        ("SELECT max(card) FROM orders", None),
        ("SELECT count(*) FROM orders a JOIN orders b ON a.card = b.card", 0),
        ("SELECT count(CAST(card AS int)) FROM orders", 0),
        ("SELECT count(*) FROM orders", 2),
        ("SELECT max(note) FROM orders", "plain"),
        ("SELECT count(*) FROM orders WHERE id = 2", 0),
        ("SELECT count(*) FROM orders WHERE 1 / (id - 2) <> 7", 2),
        ("SELECT count(*) FROM orders WHERE CAST(replace(note, 'plain', '1') AS int) = 1", 2),
        ("SELECT count(*) FROM (SELECT id FROM orders LIMIT 2)", 2),
        ("SELECT max(_record) FROM orders", None),
    ],
)
def test_no_predicate_join_error_or_statistic_gets_around_a_mask_or_a_filter(masked_and_filtered, query, answer):
    assert masked_and_filtered.sql(query, person="cy") == [(answer,)]


@pytest.fixture(scope="module")
def masked_and_filtered(tmp_path_factory):
    lake = ReaderSite(tmp_path_factory.mktemp("reading") / "site")
    lake.settings["people"]["cy"]["clearance"] = "INTERNAL"
    return lake.start()


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM sales.orders",
        "INSERT INTO sales.orders (id) VALUES (9)",
        "SELECT * INTO copy FROM sales.orders",
        "COPY (SELECT 1) TO 'out.csv'",
        "CREATE EXTERNAL TABLE t STORED AS CSV LOCATION 'icelock.toml'",
        "SELECT * FROM 'icelock.toml'",
        "SELECT * FROM read_csv('icelock.toml')",
        "SELECT * FROM information_schema.df_settings",
        "SET datafusion.execution.batch_size = 1",
        "SHOW ALL",
        "EXPLAIN ANALYZE SELECT * FROM sales.orders",
        "SELECT 1; SELECT 2",
        "SELECT * FROM staged",
        "SELECT " + "(" * 5000 + "1" + ")" * 5000,
        "",
    ],
    ids=lambda query: query[:30],
)
def test_only_one_select_of_tables_is_run(masked_and_filtered, query):
    assert "hint: " in masked_and_filtered.refusal(query)
    assert not (masked_and_filtered.root / "out.csv").exists()


def test_values_keep_their_digits_and_text_stays_text(masked_and_filtered):
    lake = masked_and_filtered
    query = """SELECT CAST('12345678901234567890.12' AS decimal(38, 2)) AS "Sum", '=1+1' AS text, chr(27) AS escape,
        CAST('NaN' AS double) AS nan, NULL AS nothing, DATE '2026-03-01' AS day, -1 AS negative"""
    printed = lake.text("sql", query, "--key", "ana", "--json")
    assert json.loads(printed, parse_float=str) == [
        {"Sum": "12345678901234567890.12", "text": "=1+1", "escape": "\x1b", "nan": "NaN", "nothing": None}
        | {"day": "2026-03-01", "negative": -1}
    ]
    (row,) = csv.DictReader(io.StringIO(lake.text("sql", query, "--key", "ana", "--format", "csv")))
    assert (row["text"], row["negative"], row["nothing"]) == ("'=1+1", "-1", "")
    assert "\x1b" not in lake.text("sql", query, "--key", "ana")
    assert lake.run("sql", "SELECT id FROM orders WHERE false", "--key", "ana") == []

    for end in ["\r\n", "\r"]:
        saved = f"\ufeffSELECT count(*) AS n FROM sales.orders -- Saved by an editor{end}WHERE id > 1;{end}".encode()
        command = [BINARY, "sql", "-", "--key", "ana", "--json"]
        assert json.loads(subprocess.check_output(command, cwd=lake.root, input=saved)) == [{"n": 2}]


def test_a_sum_is_right_or_an_error(masked_and_filtered):
    lake = masked_and_filtered
    for total in ["sum(id + 9223372036854775000)", "sum(id + 9223372036854775000) OVER (ORDER BY id)"]:
        assert "out of range" in lake.refusal(f"SELECT {total} FROM orders")
    query = "SELECT region, sum(id) / 3, sum(DISTINCT id) FILTER (WHERE id > 1), sum(sum(id)) OVER () FROM orders"
    assert lake.sql(f"{query} GROUP BY ROLLUP (region) HAVING sum(id) > 2 ORDER BY 1") == [
        ("north", 1, 3, 10),
        (None, 2, 5, 10),
    ]
    query = (
        "SELECT (SELECT sum(b.id) FROM orders b WHERE b.region = a.region), sum(id) OVER (ORDER BY id ROWS 1 PRECEDING)"
    )
    assert lake.sql(f"{query} FROM orders a ORDER BY id") == [(4, 1), (2, 3), (4, 5)]


def test_a_table_is_described_with_its_masks(masked_and_filtered):
    assert masked_and_filtered.sql("describe Orders;", person="ben")[:3] == [
        ("id", "long", False),
        ("region", "string", False),
        ("card", "string", True),
    ]
    assert "no published table" in masked_and_filtered.refusal("DESCRIBE sales.orders", person="dee")


def test_real_flights_add_up_as_pyarrow_has_them(site, flights):
    (site.root / "keys/reader.pub").write_bytes(ssh_keygen(site.root / "reader"))
    with (site.root / "icelock.toml").open("a") as settings:
        settings.write('[people.reader]\nkey = "keys/reader.pub"\nroles = ["reader"]\nclearance = "RESTRICTED"\n')
    published = sent(site, 1, 3)
    for condition, kept in [("true", {1, 3}), ("month = 3", {3}), ("month < 3", {1}), ("2 > month", {1})]:
        query = f"SELECT carrier, sum(distance) AS miles FROM flights WHERE {condition} GROUP BY carrier"
        totals = published.filter([month in kept for month in published["month"].to_pylist()])
        totals = totals.group_by("carrier").aggregate([("distance", "sum")]).to_pylist()
        answer = site.run("sql", query, "--key", "reader")
        assert {row["carrier"]: row["miles"] for row in answer} == {r["carrier"]: r["distance_sum"] for r in totals}


def test_a_table_is_read_as_it_was_at_a_time_a_hold_or_a_snapshot(lake):
    lake.start()
    first = lake.table("sales.orders").current_snapshot().snapshot_id
    lake.hold("court")
    between = lake.run("audit", "search")[-1]["time"]
    lake.publish("4,north,c,plain")
    lake.stage("5,north,c,zq_pending")

    for as_of in [first, "court", between]:
        assert lake.sql("SELECT max(id) FROM orders", "--as-of", as_of) == [(3,)]
    assert lake.sql("SELECT max(id) FROM orders", "--as-of", "2999-01-01") == [(4,)]
    refs = lake.table("sales.orders").refs()
    (staging,) = (name for name, ref in refs.items() if name not in ("main", "court"))
    for as_of in [staging, refs[staging].snapshot_id, "2001-01-01", "yesterday"]:
        assert "has no published snapshot as of" in lake.refusal(ALL, "--as-of", as_of)


def test_a_query_ends_at_its_limits_and_the_gate_goes_on(lake):
    lake.settings["reading"] = {"memory": "512MiB", "max_rows": 10, "queries": 1}
    lake.start()
    endless = "SELECT sum(a.value * b.value) FROM range(10000000) a, range(10000000) b"
    assert "more than 10 rows" in lake.refusal("SELECT * FROM range(11)")
    assert len(lake.sql("SELECT * FROM range(10)")) == 10
    assert "more than 512 MiB" in lake.refusal("SELECT length(repeat('x', 1000000000 + id)) FROM orders")

    assert "more than" in lake.refusal("SELECT repeat('x', 30000000) FROM range(10)")

    lake.settings["reading"]["timeout"] = "3s"
    lake.configure()
    waiting = lake.stage("4,north,c,plain")
    with lake.serve() as served, ThreadPoolExecutor() as pool:
        queries = [pool.submit(lake.refusal, endless, "--server", served.url) for _ in range(2)]
        lake.run("approve", waiting["id"], "--server", served.url, "--key", "reviewer1", "--reason", "fine")
        assert all("did not finish within 3 s" in query.result() for query in queries)
        del lake.settings["reading"]["timeout"]
        lake.configure()
        assert lake.sql(IDS, "--server", served.url) == [(1,), (2,), (3,), (4,)]
    assert [path for path in (lake.root / "state/scratch").rglob("*") if path.is_file()] == []


def test_a_filter_that_does_not_fit_its_table_is_refused_when_it_is_written(lake):
    lake.start()
    refusal = lake.configure(status=2, readers=[{"name": "cy", "where": "regoin = 'north'"}])
    assert "the row filter of cy in sales.orders" in refusal and "regoin" in refusal
    assert "analyst" in lake.configure(status=2, readers=["analyst"])


def test_a_filter_is_not_led_to_another_column_by_a_change_of_names(lake):
    columns = lake.objects[0]["properties"]
    columns[1]["id"] = "region"
    lake.start(readers=[{"name": "cy", "where": "coalesce(region, '') <> 'south'"}])
    assert lake.sql(IDS, person="cy") == [(1,), (3,)]
    columns[1]["name"] = "old_region"
    columns.append({"name": "region", "id": "new", "logicalType": "string"})
    assert "gives that name to another column" in lake.configure(status=2)
    assert lake.run("list", "--kind", "change") == []


def test_a_wider_circle_of_readers_waits_for_review_and_a_narrower_one_does_not(lake):
    lake.settings["review"]["policy_changes"] = True
    lake.start()
    lake.configure(readers=["ana", "cy"])
    assert lake.sql(IDS, person="cy") == [(1,), (3,)]
    assert "no published table" in lake.refusal(IDS, person="ben")
    lake.approve_edit()
    assert lake.sql(IDS, person="cy") == [(1,), (2,), (3,)]


def test_the_ledger_the_report_and_a_trace_say_who_read(lake, tmp_path):
    lake.start()
    lake.sql("SELECT id, card FROM orders WHERE note <> 'zq_typed'", person="ben")
    lake.sql("SELECT count(*) FROM orders", person="cy")
    assert "zq_card1" in lake.refusal("SELECT CAST(card AS int) FROM orders ORDER BY id")
    lake.refusal(ALL, person="dee")

    snapshot = lake.table("sales.orders").current_snapshot().snapshot_id
    reads = {entry["actor"]: entry for entry in lake.reads("--table", "sales.orders")}
    assert set(reads) == {"ana", "ben", "cy"}
    (table,) = reads["ben"]["tables"]
    assert (table["snapshot"], table["columns"], table["masked"]) == (snapshot, ["id", "note"], ["card"])
    assert reads["cy"]["tables"][0]["is_filtered"]
    assert "zq_typed" in lake.text("audit", "search", "--event", "read", "--key", "auditor")
    assert [entry["actor"] for entry in lake.run("audit", "search", "--event", "denied")] == ["dee"]

    purge = lake.ask("purge", "I-1")
    assert "may have to be deleted" in lake.refusal(ALL)
    lake.approve(purge)
    assert lake.sql(IDS) == []
    assert lake.holders_of("zq_typed") == []
    lake.run("audit", "report", "--out", tmp_path / "report", "--key", "auditor")
    sheets = {path.stem: list(csv.DictReader(path.open())) for path in (tmp_path / "report").glob("*.csv")}
    assert {row["person"] for row in sheets["reads"]} == {"ana", "ben", "cy"}
    assert {(row["delivery"], row["person"]) for row in sheets["purged-reads"]} == {
        ("I-1", person) for person in ["ana", "ben", "cy"]
    }
    traced = lake.text("trace", "sales.orders", "--where", "id=1", "--key", "auditor")
    assert all(word in traced for word in ["I-1", "ana", "ben", "cy"])
    lake.verify()


def test_a_reviewer_queries_a_correction_against_the_main_of_today(lake):
    lake.settings["people"]["reviewer2"]["clearance"] = "INTERNAL"
    lake.start(mode="upsert")
    correction = lake.stage("2,south,zq_card2,corrected", "4,north,zq_card4,new")
    lake.publish("5,north,zq_card5,later")
    files = set((lake.root / "state/warehouse").rglob("*.parquet"))

    def rows(version, person="reviewer1"):
        return lake.sql(f"SELECT id, note FROM {version} ORDER BY id", "--request", correction["id"], person=person)

    assert rows("staged") == [(2, "corrected"), (4, "new")]
    assert rows("main") == [(1, "plain"), (2, "zq_filtered"), (3, "plain"), (5, "later")]
    result = rows("result")
    assert result == [(1, "plain"), (2, "corrected"), (3, "plain"), (4, "new"), (5, "later")]
    assert files == set((lake.root / "state/warehouse").rglob("*.parquet"))
    for version in ["staged", "main", "result"]:
        assert lake.sql(f"SELECT count(card) FROM {version}", "--request", "I-2", person="reviewer2") == [(0,)]
    for person in ["ana", "auditor", "partner", "analyst"]:
        assert "zq_" not in lake.refusal("SELECT * FROM staged", "--request", "I-2", person=person)

    own, others = (lake.reads("--actor", person)[-1]["position"] for person in ["reviewer1", "reviewer2"])
    deciding = ["approve", "I-2", "--key", "reviewer1", "--reason", "queried"]
    assert "hint" in lake.attempt(*deciding, "--query", others).stderr
    lake.run(*deciding, "--query", own)
    assert lake.sql("SELECT id, note FROM orders ORDER BY id") == result
    assert "FROM result" in lake.text("show", "I-2", "--key", "auditor")
    assert "has no staged rows" in lake.refusal("SELECT * FROM staged", "--request", "I-2", person="reviewer1")
    lake.evidence(correction)
    lake.verify()
