"""Readers' engines with nothing but the catalog's URL and their credentials, on each kind of storage."""

import json
import subprocess
import sys

import adbc_driver_flightsql.dbapi
import polars
import pytest
import trino
from pyiceberg.catalog.rest import RestCatalog
from servers import CACHE
from sites import COLUMNS, ids, rows
from twins import add_catalog

# DuckDB downloads its extensions, except in the versions for which PyPI has them.
DUCKDB = [f"duckdb{part}==1.5.5" for part in ["", "-extension-avro", "-extension-httpfs", "-extension-iceberg"]]
DUCKDB_QUERY = """
import glob, json, sys, duckdb
connection = duckdb.connect(config={"autoinstall_known_extensions": False})
for name in ["avro", "httpfs", "iceberg"]:
    connection.load_extension(glob.glob(f"{sys.prefix}/**/{name}.duckdb_extension", recursive=True)[0])
print(json.dumps(connection.execute(sys.stdin.read()).fetchall()))
"""
ALL_ROWS = [list(row.values()) for row in rows(0, 1, "corrected") + rows(1, 23)]


@pytest.fixture
def format_version():
    return 2


def test_a_bucket_that_refuses_deletion_vectors_names_the_remedy(site, place):
    place.house_with_rest(site)
    site.add_feed("rows", "lake.rows", mode="upsert", format_version=3)
    site.init().publish(rows(0, 12))
    site.pack(rows(0, 1, "corrected"))
    assert "delete_files = false" in site.fails("ingest")
    site.settings["feeds"]["rows"]["delete_files"] = False
    site.init().run("ingest")
    site.approve("I-2")
    assert sql(site, "SELECT id, part, value FROM lake.rows ORDER BY id") == ALL_ROWS[:12]


@pytest.fixture(params=["embedded", "postgres", "rest"])
def url(request, site, place, format_version):
    """The table has the ids 0 to 23, a delete file, a hold on the first twelve, and a pending delivery."""
    {"embedded": lambda site: None, "postgres": place.house, "rest": place.house_with_rest}[request.param](site)
    takes_delete_files = (request.param, format_version) != ("rest", 3)
    site.add_feed("rows", "lake.rows", mode="upsert", format_version=format_version, delete_files=takes_delete_files)
    site.init().publish(rows(0, 12))
    site.as_auditor("table", "hold", "lake.rows", "--name", "inquiry", "--for", "7y")
    site.publish(rows(0, 1, "corrected") + rows(12, 12))
    site.stage(rows(24))
    return serve(site)


def serve(site):
    site.serve()
    return (site.root / "state/console.url").read_text()


def token(site, url, *words):
    return site.run("token", "--server", url, "--key", "reader", *words)["token"]


def sql(site, query, *words):
    return [list(row.values()) for row in site.run("sql", query, "--key", "reader", *words)]


def test_pyiceberg_polars_and_sql_read_it_before_and_after_an_erasure(site, url, monkeypatch):
    for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]:
        monkeypatch.delenv(name)
    catalog = RestCatalog("icelock", uri=f"{url}/iceberg", token=token(site, url))
    table = catalog.load_table("lake.rows")
    assert (ids(table), ids(table, "inquiry")) == (list(range(24)), list(range(12)))
    assert any(task.delete_files for task in table.scan().plan_files())
    assert set(table.refs()) == {"main", "inquiry"}
    assert sorted(polars.scan_iceberg(table).collect()["id"]) == list(range(24))
    assert sql(site, "SELECT id, part, value FROM lake.rows ORDER BY id") == ALL_ROWS
    result = site.run("sql", "SELECT count(*) AS n FROM result", "--request", "I-3", "--key", "reviewer1")
    assert result == [{"n": 30}]

    site.approve(site.as_auditor("erase", "lake.rows", "--where", "id=0")["id"])
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        ids(table)
    assert ids(catalog.load_table("lake.rows"), "inquiry") == list(range(1, 12))
    site.verify()


def test_flight_sql_and_the_catalog_share_a_port_with_tls(site, authority):
    authority.server.chmod(0o600)
    site.settings["console"] = {"tls": {"certificate": authority.server, "key": authority.server}}
    site.init().publish(rows(0))
    url = serve(site)
    bearer = token(site, url, "--ca", authority.ca)
    options = {"adbc.flight.sql.authorization_header": f"Bearer {bearer}"}
    options["adbc.flight.sql.client_option.tls_root_certs"] = authority.ca.read_text()
    connection = adbc_driver_flightsql.dbapi.connect(url.replace("https", "grpc+tls"), options, autocommit=True)
    with connection, connection.cursor() as cursor:
        assert cursor.execute("SELECT count(*) FROM lake.rows").fetchall() == [(6,)]

    script = f"""
from pyiceberg.catalog.rest import RestCatalog
table = RestCatalog("icelock", uri="{url}/iceberg", token="{bearer}").load_table("lake.rows")
assert table.scan().to_arrow().num_rows == 6
"""
    trust = {name: str(authority.ca) for name in ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"]}
    subprocess.run([sys.executable, "-c", script], env=site.environment | trust, check=True)


@pytest.mark.trino
@pytest.mark.parametrize("format_version", [2, 3])
def test_duckdb_reads_it(site, url):
    programs = CACHE / "duckdb/bin"
    if not (programs / "pip").exists():
        subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    subprocess.run([programs / "pip", "install", "-q", *DUCKDB], check=True)
    statements = f"""
        CREATE SECRET (TYPE iceberg, TOKEN '{token(site, url)}');
        ATTACH '' AS icelock (TYPE iceberg, ENDPOINT '{url}/iceberg');
        SELECT id, part, value FROM icelock.lake.rows ORDER BY id"""
    options = {"env": {"HOME": str(site.folder)}, "input": statements, "text": True}
    assert json.loads(subprocess.check_output([programs / "python", "-c", DUCKDB_QUERY], **options)) == ALL_ROWS


@pytest.mark.trino
def test_trino_reads_it(site, url, place, server):
    client = site.run("client", "create", "trino", "--key", "reader")
    properties = {
        "iceberg.catalog.type": "rest",
        "iceberg.rest-catalog.uri": f"{url}/iceberg",
        "iceberg.rest-catalog.security": "OAUTH2",
        "iceberg.rest-catalog.oauth2.credential": f"{client['client_id']}:{client['client_secret']}",
        "fs.hadoop.enabled": "false",
        "fs.native-s3.enabled": "true",
        "s3.endpoint": f"{url}/iceberg/s3",
        "s3.region": "us-east-1",
        "s3.path-style-access": "true",
        # This version of Trino takes no vended credentials.
        "s3.aws-access-key": client["client_id"],
        "s3.aws-secret-key": client["client_secret"],
    }
    connection = trino.dbapi.connect(server.url, user="reader", catalog=place.name)

    def query(statement):
        return connection.cursor().execute(statement).fetchall()

    listed = ", ".join(f"\"{key}\" = '{value}'" for key, value in properties.items())
    query(f"CREATE CATALOG {place.name} USING iceberg WITH ({listed})")
    assert query("SHOW TABLES FROM lake") == [["rows"]]
    assert query("SELECT id, part, value FROM lake.rows ORDER BY id") == ALL_ROWS
    assert query("SELECT count(id) FROM lake.rows FOR VERSION AS OF 'inquiry'") == [[12]]
    for refused in ["SELECT * FROM lake.rows FOR VERSION AS OF 'staging_I_3'", "DELETE FROM lake.rows WHERE id = 1"]:
        with pytest.raises(trino.exceptions.TrinoQueryError):
            query(refused)
    site.verify()


@pytest.mark.trino
def test_a_sites_own_trino_runs_queries_under_masks_and_its_tables_are_read_with_their_deletes(site, place, server):
    query = add_catalog(server, place)
    place.house(site).storage["trino"] = {"url": server.url, "catalog": place.name, "user": "icelock"}
    site.contract["properties"] = [*COLUMNS[:2], COLUMNS[2] | {"classification": "RESTRICTED"}]
    site.settings["people"]["reader"]["clearance"] = "INTERNAL"
    site.settings["tables"] = {'"marts.totals"': {"label": "INTERNAL"}}
    site.init().publish(rows(0))
    site.stage(rows(6))
    assert sql(site, "SELECT count(*), max(value), arbitrary(1) FROM lake.rows") == [[6, None, 1]]
    assert sql(site, "SELECT count(*) FROM rows WHERE value = 'v'") == [[0]]
    others = [f"SELECT * FROM {place.name}.lake.rows", "SELECT * FROM system.runtime.queries"]
    others += ["SELECT * FROM lake.rows FOR VERSION AS OF 'staging_I_2'", 'SELECT * FROM lake."rows$files"']
    others += [f"SELECT U&'a'' /* /* */ , (SELECT max(value) FROM {place.name}.lake.rows) -- */ || ''b'"]
    for other in others:
        assert "hint" in site.fails("sql", other, "--key", "reader")

    query("CREATE SCHEMA marts")
    query("CREATE TABLE marts.totals AS SELECT id FROM lake.rows")
    query("DELETE FROM marts.totals WHERE id % 2 = 1")
    assert sql(site, "SELECT id FROM marts.totals ORDER BY id") == [[0], [2], [4]]
    site.settings["tables"]['"marts.totals"']["readers"] = [{"name": "reader", "where": "id > 0"}]
    assert sql(site.init(), "SELECT id FROM marts.totals ORDER BY id") == [[2], [4]]
