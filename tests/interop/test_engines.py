"""Readers' own engines, through the catalog at /iceberg and by Flight SQL."""

import contextlib
import io
import re

import fastavro
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from adbc_driver_manager import Error as AdbcError
from botocore.exceptions import ClientError
from pyiceberg.exceptions import ForbiddenError, NoSuchTableError, OAuthError
from reader_site import fetch, ids

IDS = "SELECT id FROM sales.orders ORDER BY id"


def is_refused(s3, uri):
    with pytest.raises(ClientError, match="AccessDenied"):
        fetch(s3, uri)
    return True


def data_file(served, person="ana"):
    return next(iter(served.catalog(person).load_table("sales.orders").scan().plan_files())).file.file_path


def test_pyiceberg_and_polars_read_main_its_history_and_its_holds(lake):
    lake.start(partition_by=["region"]).hold("court")
    lake.publish("4,a b/c+é%,c,plain")
    lake.stage("5,north,c,zq_pending")
    with lake.serve() as served:
        catalog = served.catalog("ana")
        assert catalog.list_namespaces() == [("sales",)]
        assert catalog.list_tables("sales") == [("sales", "orders")]
        table = catalog.load_table("sales.orders")
        assert ids(table) == [1, 2, 3, 4]
        assert ids(table, row_filter="region = 'north'") == [1, 3]
        assert set(table.refs()) == {"main", "court"}
        assert ids(table, snapshot_id=table.refs()["court"].snapshot_id) == [1, 2, 3]
        assert [ids(table, snapshot_id=each.snapshot_id) for each in table.snapshots()] == [[1, 2, 3], [1, 2, 3, 4]]
        assert sorted(polars.scan_iceberg(table).collect()["id"]) == [1, 2, 3, 4]

    (read,) = lake.reads()
    assert (read["actor"], read["via"]) == ("ana", "catalog")
    assert read["tables"][0]["snapshot"] == table.current_snapshot().snapshot_id
    lake.verify()


def test_credentials_reach_only_the_published_files_of_their_table(lake):
    lake.settings["feeds"]["other"] = lake.feed | {"table": "sales.other"}
    lake.configure()
    packing = ["--label", "INTERNAL", "--key", "partner", "--out", "inbox", "rows.csv"]
    for feed in ["orders", "other"]:
        (lake.root / "rows.csv").write_text("id,region,card,note\n1,north,c,plain\n")
        lake.run("pack", "--feed", feed, "--sequence", 1, *packing)
        lake.approve(*lake.run("ingest"))
    (lake.root / "rows.csv").write_text("id,region,card,note\n2,north,c,zq_pending\n")
    lake.run("pack", "--feed", "orders", "--sequence", 2, *packing)
    (waiting,) = lake.run("ingest")

    with lake.serve() as served:
        loaded = served.load(served.token("ana")).json()
        s3 = served.s3(loaded["config"])
        assert str(lake.root) not in str(loaded)

        def fetch_all():
            contents = {}
            warehouse = lake.root / "state/warehouse"
            for path in filter(lambda path: path.is_file(), warehouse.rglob("*")):
                try:
                    contents[path] = fetch(s3, f"s3://icelock/{path.relative_to(warehouse)}")
                except ClientError as refusal:
                    assert "AccessDenied" in str(refusal)
            return contents

        contents = fetch_all()
        assert sorted(path.suffix for path in contents) == [".avro", ".avro", ".parquet"]
        (rows,) = (pq.read_table(io.BytesIO(content)) for content in contents.values() if content[:4] == b"PAR1")
        assert rows["note"].to_pylist() == ["plain"]
        uri = data_file(served)
        assert fetch(s3, uri, Range="bytes=-4") == b"PAR1"
        assert is_refused(s3, "s3://icelock/sales/orders/../../../ledger.db")
        assert is_refused(served.s3(loaded["config"] | {"s3.secret-access-key": "guessed"}), uri)
        for write in [s3.put_object, s3.delete_object]:
            with pytest.raises(ClientError, match="only reads"):
                write(Bucket="icelock", Key=uri.removeprefix("s3://icelock/"))
        with pytest.raises(ClientError, match="AccessDenied"):
            s3.list_objects_v2(Bucket="icelock")

        # The ledger says which snapshots this load reaches, so one that is published later is not among them.
        lake.approve(waiting)
        assert fetch_all().keys() == contents.keys()


def test_whoever_has_a_mask_or_a_filter_is_sent_to_sql_and_a_writer_to_the_inbox(lake):
    with lake.start().serve() as served:
        for person, cause in [("ben", "a column above your clearance"), ("cy", "a row filter")]:
            with pytest.raises(ForbiddenError, match=f"{cause}.*icelock sql"):
                served.catalog(person).load_table("sales.orders")
        for person in ["dee", "analyst", "reviewer1"]:
            assert served.catalog(person).list_namespaces() == []
        with pytest.raises(NoSuchTableError):
            served.catalog("dee").load_table("sales.orders")

        catalog = served.catalog("ana")
        writes = [
            lambda: catalog.create_table("sales.mine", pa.schema({"id": pa.int64()})),
            lambda: catalog.drop_table("sales.orders"),
            lambda: catalog.load_table("sales.orders").transaction().set_properties(a="b").commit_transaction(),
        ]
        for write in writes:
            with pytest.raises(ForbiddenError, match="only reads.*icelock pack"):
                write()
    assert [read["actor"] for read in lake.reads()] == ["ana"]


def test_client_credentials_are_renewed_and_revoked_and_do_nothing_but_read(lake):
    lake.settings["people"]["ana"]["roles"].append("auditor")
    with lake.start().serve() as served:
        client = lake.run("client", "create", "notebook", "--for", "0s", "--key", "ana", "--server", served.url)
        id, secret = client["client_id"], client["client_secret"]
        with pytest.raises(OAuthError, match="expired.*client renew"):
            served.catalog(credential=f"{id}:{secret}")
        assert "you have no client" in lake.attempt("client", "renew", id, "--key", "ben").stderr
        assert lake.run("client", "list", "--key", "ben") == []
        lake.run("client", "renew", id, "--key", "ana")
        with pytest.raises(OAuthError, match="no client's id and secret"):
            served.catalog(credential=f"{id}:guessed")

        # An engine that takes no vended credentials signs with the client's own, once it has loaded the table.
        uri = data_file(served)
        static = {"s3.endpoint": f"{served.url}/iceberg/s3", "s3.region": "any"}
        static = served.s3(static | {"s3.access-key-id": id, "s3.secret-access-key": secret})
        assert is_refused(static, uri)
        assert ids(served.catalog(credential=f"{id}:{secret}").load_table("sales.orders")) == [1, 2, 3]
        assert fetch(static, uri).startswith(b"PAR1")
        assert served.flight_rows(IDS, username=id, password=secret) == [(1,), (2,), (3,)]
        assert [read["client"] for read in lake.reads()[-2:]] == [id, id]

        token = served.client_token(client)
        vended = served.s3(served.load(token).json()["config"])
        assert served.call(token, "/api/v1/audit/entries").status_code == 401

        lake.run("client", "revoke", id, "--key", "auditor")
        assert served.load(token).status_code == 401
        assert is_refused(static, uri) and is_refused(vended, uri)
        assert "is revoked" in lake.attempt("client", "renew", id, "--key", "ana").stderr
    assert lake.holders_of(secret) == []
    lake.verify()


@pytest.mark.parametrize("end", ["expiry", "removal", "filter", "purge", "drop"])
def test_access_that_was_given_ends_by_every_way_at_once(lake, end):
    with lake.start().serve() as served:
        uri = data_file(served)
        token = served.token("ana")
        if end == "expiry":
            # The token of a session ends by the machine's uptime, which a test cannot skip.
            token = served.client_token(lake.run("client", "create", "c", "--key", "ana"))
        s3 = served.s3(served.load(token).json()["config"])
        assert fetch(s3, uri).startswith(b"PAR1")

        match end:
            case "expiry":
                served.let_access_expire()
            case "removal":
                del lake.settings["people"]["ana"]
                lake.configure(readers=["ben"])
            case "filter":
                lake.configure(readers=[{"name": "ana", "where": "false"}])
            case "purge":
                lake.ask("purge", "I-1")
            case "drop":
                lake.change("table", "drop", "sales.orders")

        assert is_refused(s3, uri)
        assert served.load(token).status_code in (401, 403)
        query = "SELECT * FROM sales.orders"
        answer = served.call(token, "/api/v1/sql", "POST", json={"sql": query})
        if end == "filter":
            assert answer.json()["rows"] == [] and served.flight_rows(query, token) == []
        else:
            assert answer.status_code in (401, 403)
            with pytest.raises(AdbcError, match="UNAUTHENTICATED|UNAUTHORIZED"):
                served.flight_rows(query, token)


def test_the_adbc_driver_queries_under_masks_and_lists_only_what_may_be_read(lake):
    lake.start().hold("court")
    lake.publish("4,north,c,plain")
    lake.stage("5,north,c,zq_pending")
    with lake.serve() as served:
        tokens = {person: served.token(person) for person in ["ana", "ben", "cy", "dee"]}
        assert served.flight_rows(IDS, tokens["cy"]) == [(1,), (3,), (4,)]
        assert served.flight_rows("SELECT count(*), max(card) FROM orders", tokens["ben"]) == [(4, None)]
        as_of = {"adbc.flight.sql.rpc.call_header.icelock-as-of": "court"}
        assert served.flight_rows(IDS, tokens["ana"], **as_of) == [(1,), (2,), (3,)]
        assert [(read["actor"], read["via"]) for read in lake.reads()] == [
            (person, "flight_sql") for person in ["cy", "ben", "ana"]
        ]

        for person, listed in [("ben", True), ("dee", False)]:
            with served.flight(tokens[person]) as connection:
                assert ("orders" in str(connection.adbc_get_objects().read_all().to_pylist())) == listed
        with served.flight(tokens["ana"]) as connection, connection.cursor() as cursor:
            assert connection.adbc_get_info()["vendor_name"] == "icelock"
            assert connection.adbc_get_table_schema("orders").names[:4] == ["id", "region", "card", "note"]
            cursor.execute("SELECT value, repeat('x', 100) AS text FROM range(200000)")
            assert cursor.fetch_arrow_table().num_rows == 200000
            with pytest.raises(AdbcError, match="readers change nothing"):
                cursor.execute("DELETE FROM sales.orders")
        with pytest.raises(AdbcError, match="UNAUTHENTICATED"):
            served.flight_rows(IDS)


def test_no_marker_reaches_a_reader_who_may_not_see_it_by_any_way(lake):
    """Each way is tried with every token, and every file of the warehouse with any credentials that a load gives."""
    lake.start().stage("4,north,zq_card4,zq_pending")
    warehouse = lake.root / "state/warehouse"
    uris = [f"s3://icelock/{path.relative_to(warehouse)}" for path in warehouse.rglob("*.*")]
    query = "SELECT * FROM sales.orders"

    def markers(served, token):
        loaded = served.load(token)
        outputs = [loaded.text, served.call(token, "/api/v1/sql", "POST", json={"sql": query}).text]
        try:
            outputs.append(served.flight_rows(query, token))
        except AdbcError as refusal:
            outputs.append(refusal)
        for uri in uris if loaded.ok else []:
            with contextlib.suppress(ClientError):
                content = io.BytesIO(fetch(served.s3(loaded.json()["config"]), uri))
                outputs += fastavro.reader(content) if uri.endswith(".avro") else pq.read_table(content).to_pylist()
        return set(re.findall(r"zq_[a-z]+[0-9]?", str(outputs)))

    cards = {"zq_card1", "zq_card2", "zq_card3"}
    allowed = {"ana": cards | {"zq_filtered"}, "ben": {"zq_filtered"}, "cy": cards - {"zq_card2"}}
    with lake.serve() as served:
        tokens = {person: served.token(person) for person in lake.settings["people"]}
        for person, token in tokens.items():
            assert markers(served, token) == allowed.get(person, set()), person

        del lake.settings["people"]["cy"]
        lake.configure(readers=["ana"])
        assert markers(served, tokens["cy"]) == set()
        clients_token = served.client_token(lake.run("client", "create", "c", "--key", "ana"))
        served.let_access_expire()
        assert markers(served, clients_token) == set()
