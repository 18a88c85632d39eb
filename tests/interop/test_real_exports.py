"""One awkward table, exported by real tools and read back with the settings in docs/reference/reading.md.

Where a writer cannot carry a value, its test says what becomes of it. The comparison itself is always exact.
"""

import datetime as dt
import json
import os
import shutil
import subprocess

import pandas as pd
import polars as pl
import psycopg
import pyarrow as pa
import pytest
from conftest import lacking
from reading import (
    KINDS,
    ZONE,
    MariaDb,
    changed,
    check,
    contract_for,
    fifteen_digits,
    icelock,
    in_arrow,
    read,
    servers,
    sheet_table,
    table,
)

NULL_ROWS = {"skipBlankRows": False}
NO_INDEX = {"ignoreColumns": [""]}


def without_null_row(rows):
    """In a sheet, a row of nulls is no different from a gap."""
    return [row for row in rows if any(value is not None for value in row.values())]


def empty_text_as_null(rows):
    """Spreadsheets and pandas' CSV write the two alike."""
    return changed(rows, "note", lambda text: text or None)


def in_pandas(rows):
    """The index is no plain range, as after a filter, so that Parquet stores it too."""
    nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    frame = in_arrow(rows).to_pandas(types_mapper=nullable.get)
    return frame.set_axis([number * number for number in range(len(rows))])


def in_polars(rows):
    return pl.from_arrow(in_arrow(rows))


def assert_reads_back(path, settings, rows, formats=None):
    reading = read(contract_for({name: KINDS[name] for name in rows[0]}, settings, formats), path)
    assert reading.rows is not None, reading.said
    assert reading.rows == rows
    assert_a_draft_accepts(path)


def assert_a_draft_accepts(path):
    inferred = icelock(path.parent, "contract", "infer", path.name)
    assert inferred.returncode in (0, 1), inferred.stderr
    if inferred.returncode == 0:
        path.with_name("draft.yaml").write_text(inferred.stdout)
        reading = check("draft.yaml", path)
        assert reading.rows is not None, inferred.stdout + reading.said


@pytest.fixture
def path(tmp_path):
    """It has no extension, since content alone decides a format."""
    return tmp_path / "export"


@pytest.fixture(scope="module")
def copy_to():
    if not (servers.CACHE / "servers/bin/postgres").exists():
        lacking("PostgreSQL")
    with servers.Postgres() as server, psycopg.connect(server.url(), autocommit=True) as connection:
        columns = ", ".join(f"{name} {kind}" for name, kind in (KINDS | {"note": "text", "ratio": "float8"}).items())
        connection.execute(f"CREATE TABLE awkward ({columns}); SET TimeZone = '{ZONE}'")
        insert = f"INSERT INTO awkward VALUES ({', '.join(f'%({name})s' for name in KINDS)})"
        connection.cursor().executemany(insert, table())

        def copy_to(options):
            with connection.cursor().copy(f"COPY awkward TO STDOUT ({options})") as copy:
                return b"".join(map(bytes, copy))

        yield copy_to


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("FORMAT text", {"dialect": "postgres-text"}),
        ("FORMAT text, HEADER", {"dialect": "postgres-text"}),
        ("FORMAT csv", {"header": False} | NULL_ROWS),
        ("FORMAT csv, HEADER", NULL_ROWS),
    ],
)
def test_postgresql(copy_to, path, options, settings):
    path.write_bytes(copy_to(options))
    assert b"-00:01:15" in path.read_bytes()
    assert_reads_back(path, settings, table())


def test_a_quarantined_export_is_published_once_the_contract_states_its_dialect(copy_to, site):
    (site.root / "export").write_bytes(copy_to("FORMAT text, HEADER"))
    site.declare_as(json.dumps(contract_for(KINDS, {})))
    quarantined = site.deliver("export", status=1)
    assert "dialect" in json.dumps(quarantined["findings"])
    assert quarantined["state"] == "quarantined"

    (site.root / "contract.yaml").write_text(json.dumps(contract_for(KINDS, {"dialect": "postgres-text"})))
    [request] = site.run("recheck", quarantined["id"])
    site.decide("approve", request)
    assert site.table().scan().to_arrow().sort_by("_record").select(list(KINDS)).to_pylist() == table()


# MariaDB has no zoned type that reaches before 1970, and would write bytes raw, which is no text in any encoding.
MARIADB_QUERY = "SELECT note, big, amount, ratio, ok, day, moment, hex(raw) AS raw FROM awkward"
HEX = {"raw": "hex"}


@pytest.fixture(scope="module")
def mariadb():
    def literal(value):
        if value is None:
            return "NULL"
        if isinstance(value, str | bytes):
            return f"x'{(value.encode() if isinstance(value, str) else value).hex()}'"
        return f"'{value}'" if isinstance(value, dt.date) else str(value)

    kinds = KINDS | {"note": "text", "moment": "datetime(6)", "raw": "blob"}
    columns = ", ".join(f"{name} {kind}" for name, kind in kinds.items() if name != "instant")
    rows = ", ".join(f"({', '.join(map(literal, row.values()))})" for row in table("instant"))
    with MariaDb() as server:
        server.run(f"CREATE TABLE awkward ({columns}); INSERT INTO awkward VALUES {rows}")
        yield server


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", {}),
        ("FIELDS TERMINATED BY ',' ENCLOSED BY '\"'", {"delimiter": ",", "quoteChar": '"'}),
        (
            "FIELDS OPTIONALLY ENCLOSED BY '\"' LINES TERMINATED BY '\\r\\n'",
            {"quoteChar": '"', "lineTerminator": "\r\n"},
        ),
    ],
    ids=["default", "enclosed", "optionally enclosed"],
)
def test_mariadb_into_outfile(mariadb, path, options, settings):
    path.write_bytes(mariadb.outfile(MARIADB_QUERY, options))
    assert_reads_back(path, {"dialect": "mysql"} | settings, table("instant"), HEX)


def test_mariadb_batch(mariadb, path):
    path.write_bytes(mariadb.run(MARIADB_QUERY, "--batch"))
    # The client writes a null and the text NULL alike.
    rows = changed(table("instant"), "note", lambda text: None if text == "NULL" else text)
    assert_reads_back(path, {"dialect": "mysql", "nullTokens": ["NULL"]}, rows, HEX)


def test_mariadb_xml(mariadb, path):
    path.write_bytes(mariadb.run(MARIADB_QUERY, "--xml"))
    # The client writes a CR as it is, which XML defines to be a line feed.
    rows = changed(table("instant"), "note", lambda text: text.replace("\r\n", "\n").replace("\r", "\n"))
    assert_reads_back(path, {"recordElement": "row"}, rows, HEX)


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_pandas_csv(path, delimiter):
    in_pandas(table("raw")).to_csv(path, sep=delimiter)
    # Older versions of Python leave a lone CR unquoted.
    assert_reads_back(path, NO_INDEX | {"lineTerminator": "\n"}, empty_text_as_null(table("raw")))


def test_pandas_parquet(path):
    in_pandas(table()).to_parquet(path)
    assert_reads_back(path, {"ignoreColumns": ["__index_level_0__"]}, table())


def test_pandas_excel(path):
    with path.open("wb") as file:
        in_pandas(sheet_table()).to_excel(file, engine="xlsxwriter")
    assert_reads_back(path, NO_INDEX, empty_text_as_null(sheet_table()))


def test_pandas_xml(path):
    in_pandas(table("raw")).to_xml(path)
    # A null is written as an empty element, like the empty string.
    rows = [row | {"note": row["note"] or ""} for row in table("raw")]
    assert_reads_back(path, {"recordElement": "row", "ignoreColumns": ["index"]}, rows)


def test_pandas_json_lines(path):
    # It writes a decimal as a float with noise in its last digits, and a float with at most 15 decimal places.
    rows = changed(table("raw", "amount"), "ratio", fifteen_digits)
    in_pandas(rows).to_json(path, orient="records", lines=True, date_format="iso", date_unit="us", double_precision=15)
    assert_reads_back(path, {}, rows)


@pytest.mark.parametrize("writer", ["write_parquet", "write_ipc", "write_ipc_stream"])
def test_polars_parquet_and_arrow(path, writer):
    getattr(in_polars(table()), writer)(path)
    assert_reads_back(path, {}, table())


@pytest.mark.parametrize("compression", ["uncompressed", "snappy", "deflate"])
def test_polars_avro(path, compression):
    # Polars cannot write a zoned timestamp to Avro.
    in_polars(table("instant")).write_avro(path, compression)
    assert_reads_back(path, {}, table("instant"))


@pytest.mark.parametrize(("writer", "settings"), [("write_csv", NULL_ROWS), ("write_ndjson", {})])
def test_polars_text(path, writer, settings):
    getattr(in_polars(table("raw")), writer)(path)
    # Polars writes the offset -00:01:15 as -00:01, and so states an instant that is 15 seconds earlier.
    rows = changed(table("raw"), "instant", lambda at: at - dt.timedelta(seconds=15) if at.year == 1800 else at)
    assert_reads_back(path, settings, rows)


def test_polars_excel(path):
    with path.open("wb") as file:
        in_polars(sheet_table()).write_excel(file)
    assert_reads_back(path, {}, without_null_row(empty_text_as_null(sheet_table())))


@pytest.mark.parametrize("target", ["xlsx", "csv:Text - txt - csv (StarCalc):44,34,76"], ids=["xlsx", "csv"])
def test_libreoffice(tmp_path, tmp_path_factory, target):
    soffice = shutil.which("soffice") or lacking("soffice")
    # Its CSV holds what the cells show, so their formats must show every digit.
    formats = {"big": "0", "amount": "0.0000", "ratio": "0.00000000000000E+00", "moment": "yyyy-mm-dd hh:mm:ss.000"}
    in_polars(sheet_table()).write_excel(tmp_path / "sheet.xlsx", column_formats=formats)
    profile = f"-env:UserInstallation={(tmp_path_factory.getbasetemp() / 'libreoffice').as_uri()}"
    convert = [soffice, profile, "--headless", "--convert-to", target, "--outdir", "out", "sheet.xlsx"]
    subprocess.run(convert, cwd=tmp_path, env=os.environ | {"LC_ALL": "C.UTF-8"}, capture_output=True, check=True)
    [path] = (tmp_path / "out").iterdir()
    # LibreOffice turns CRLF into LF when it opens a workbook.
    rows = changed(empty_text_as_null(sheet_table()), "note", lambda text: text.replace("\r\n", "\n"))
    if target == "xlsx":
        assert_reads_back(path, {}, without_null_row(rows))
    else:
        assert_reads_back(path, NULL_ROWS, rows)
