"""Small inputs that would take hours, gigabytes or the whole stack, and large honest ones that must still pass."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import socket
import struct
import subprocess
import sys
import tarfile
import urllib.request
import zipfile
from base64 import b64encode
from urllib.parse import urlsplit

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import BINARY
from partner_site import zipped

MIB = 1 << 20
PROGRAM = b"\x7fELF\x02\x01\x01" + bytes(200)
NAME = "a" * 51 + "!"
TEXT = [{"name": "a", "physicalType": "string"}]
BYTES = [{"name": "a", "physicalType": "binary"}]
NUMBER = [{"name": "a", "physicalType": "bigint"}]
NUMBERS = [{"name": "a", "logicalType": "array", "items": {"physicalType": "bigint"}}]
TWO_COLUMNS = [*TEXT, {"name": "b", "physicalType": "string"}]


def declare(site, contract):
    """`contract` is a JSON Schema, or the properties of an ODCS contract. An inspection that runs away is cut short."""
    if isinstance(contract, dict):
        site.declare_as(json.dumps(contract))
    else:
        site.declare(contract)
    with (site.root / "icelock.toml").open("a") as settings:
        settings.write('\n[inspection]\ntimeout = "5m"\n')


def ingest(site, content):
    """Returns the request, having required that no process took 1 GB."""
    (site.root / "rows").write_bytes(content)
    site.sequence += 1
    headers = ["--feed", "feed", "--sequence", site.sequence, "--label", "INTERNAL"]
    site.run("pack", *headers, "--key", "operator", "--out", "inbox", "rows")
    # A child's peak starts from its parent's, so a small process stands between this one and icelock.
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    command = [sys.executable, "-c", measure, BINARY, "ingest", "--json"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("ICELOCK_")}
    ran = subprocess.run(command, cwd=site.root, env=environment, capture_output=True, text=True, check=True)
    printed, _, peak_kib = ran.stdout.strip().rpartition("\n")
    [request] = json.loads(printed)
    assert int(peak_kib) * 1024 < 10**9, request["findings"]
    return request


def refusal(site, content, check="limit"):
    request = ingest(site, content)
    assert request["state"] == "quarantined"
    finding = request["findings"][0]
    assert finding["check"] == check, request["findings"]
    return finding


def require_pending(site, content):
    request = ingest(site, content)
    assert request["state"] == "pending", request["findings"]


def parquet(column, **options):
    sink = io.BytesIO()
    options = {"compression": "zstd", "write_statistics": False, "store_schema": False} | options
    pq.write_table(pa.table({"a": column}), sink, row_group_size=64 << 20, **options)
    return sink.getvalue()


def arrow(column):
    sink = io.BytesIO()
    table = pa.table({"a": column})
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    return sink.getvalue()


def repeated(value, times):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), times), pa.array([value]))


def with_footer(footer):
    return b"PAR1" + footer + struct.pack("<I", len(footer)) + b"PAR1"


def tar(content):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        member = tarfile.TarInfo("member")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return sink.getvalue()


def with_pattern(kind, pattern):
    if kind == "schema":
        return {"properties": {"a": {"type": "string", "pattern": pattern}}}
    if kind == "option":
        return [{"name": "a", "logicalType": "string", "logicalTypeOptions": {"pattern": pattern}}]
    rule = {"metric": "invalidValues", "arguments": {"pattern": pattern}, "mustBe": 0}
    return [{"name": "a", "logicalType": "string", "quality": [rule]}]


@pytest.mark.parametrize(("kind", "check"), [("option", "contract"), ("rule", "quality"), ("schema", "contract")])
def test_nested_repetition_is_judged(site, kind, check):
    declare(site, with_pattern(kind, r"^(\p{L}+ ?)+$"))
    refusal(site, f"a\nZoë Smith\n{NAME}\n".encode(), check)
    require_pending(site, "a\nZoë Smith\n".encode())


@pytest.mark.parametrize("kind", ["option", "rule", "schema"])
def test_a_pattern_that_must_backtrack_names_the_cell_that_exhausts_it(site, kind):
    declare(site, with_pattern(kind, r"^(\p{L}+ ?)+(?<! )\1?$"))
    names = "".join(f"{NAME}{number}\n" for number in range(50_000))
    finding = refusal(site, f"a\nZoë\n{names}".encode())
    assert (finding["line"], finding["column"]) == (3, "a")
    assert "too many steps" in finding["message"]
    require_pending(site, "a\nZoë Smith\n".encode())


def deep_schema():
    """3,000 groups, each the only child of the one before."""
    group = b"\x35\x00\x18\x01a\x15\x02\x00"
    leaf = b"\x15\x04\x25\x00\x18\x01a\x00"
    return with_footer(b"\x15\x02\x19\xfc\xb9\x17" + group * 3000 + leaf + b"\x16\x00\x19\x0c\x00")


def deep_arrow_schema():
    """pyarrow writes a schema of any depth, but no rows of it."""
    kind = pa.int64()
    for _ in range(100):
        kind = pa.list_(kind)
    return pa.schema({"a": kind}).serialize().to_pybytes()


def long_list():
    return pa.ListArray.from_arrays([0, 30_000_000], pa.nulls(30_000_000, pa.int64()))


def workbook_with_texts(texts):
    sink = io.BytesIO()
    book = openpyxl.Workbook()
    book.active.append(["a"])
    book.save(sink)
    with zipfile.ZipFile(sink) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    return zipped(parts | {"xl/sharedStrings.xml": b"<sst>" + texts + b"</sst>"})


BOMBS = {
    "parquet page": (TEXT, lambda: parquet(["x" * 50 * MIB], use_dictionary=False), "cell_size"),
    "parquet dictionary": (TEXT, lambda: parquet(repeated("x" * MIB, 2000)), "expansion_ratio"),
    "parquet list": (NUMBERS, lambda: parquet(long_list()), "4,000,000 values"),
    "parquet schema": (NUMBER, deep_schema, "nest more than"),
    "parquet count": (NUMBER, lambda: with_footer(b"\x15\x02\x19\xfc\xff\xff\xff\xff\x07\x00"), "claims more"),
    "arrow dictionary": (TEXT, lambda: arrow(repeated("x" * MIB, 2000)), "expansion_ratio"),
    "arrow runs": (NUMBER, lambda: arrow(pa.RunEndEncodedArray.from_arrays([2_000_000_000], [7])), "expansion_ratio"),
    "arrow schema": (NUMBER, deep_arrow_schema, "nest more than"),
    "csv commas": (TWO_COLUMNS, lambda: b"a,b\n" + b"," * 1_000_000 + b"\n", "columns"),
    "csv header": (TWO_COLUMNS, lambda: b"," * 100_000, "columns"),
    "csv list": (NUMBERS, lambda: b'a\n"[' + b"0," * 4_000_000 + b'0]"\n', "4,000,000 values"),
    "json list": (NUMBERS, lambda: b'{"a":[' + b"0," * 4_000_000 + b"0]}\n", "4,000,000 values"),
    "json keys": (NUMBER, lambda: b"{" + b",".join(b'"%d":0' % key for key in range(50_000)) + b"}\n", "columns"),
    "xlsx texts": (TEXT, lambda: workbook_with_texts(b"<" * 32 * MIB), "texts and styles"),
    "xlsx text": (TEXT, lambda: workbook_with_texts(b"<si><t>" + b"a" * 50 * MIB + b"</t></si>"), "cell_size"),
    "packed cell": (BYTES, lambda: parquet([gzip.compress(bytes(MIB)) * 1000]), "cell_size"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_file_that_would_take_gigabytes_meets_a_limit(site, name):
    contract, content, cause = BOMBS[name]
    declare(site, contract)
    finding = refusal(site, content())
    assert cause in finding["message"] + finding["hint"]


def test_a_page_that_hides_its_size_meets_the_memory_limit(site):
    declare(site, TEXT)
    with (site.root / "icelock.toml").open("a") as settings:
        settings.write('memory = "256MiB"\n')
    with pa.CompressedOutputStream(str(site.root / "bomb"), "brotli") as stream:
        for _ in range(300):
            stream.write(bytes(MIB))
    bomb = (site.root / "bomb").read_bytes()
    # The bomb takes the place of a page's body, and the header still states the honest size.
    options = {"compression": "brotli", "use_dictionary": False, "data_page_version": "1.0"}
    honest = parquet([os.urandom(2 * len(bomb)).hex()], **options)
    end_of_header = b"\x15\x06\x15\x06\x1c\x00\x00\x00"
    body = honest.index(end_of_header) + len(end_of_header)
    assert "memory limit" in refusal(site, honest[:body] + bomb + honest[body + len(bomb) :])["message"]


@pytest.mark.parametrize("write", [parquet, arrow])
def test_large_values_and_long_lists_still_pass(site, write):
    declare(site, [{"name": "a", "logicalType": "array", "items": {"physicalType": "string"}}])
    require_pending(site, write([["x" * 9 * MIB], ["y"] * 200_000, *[["z"]] * 1000]))


def test_a_spreadsheets_empty_columns_still_pass(site):
    declare(site, TWO_COLUMNS)
    require_pending(site, b"a,b" + b"," * 16_382 + b"\nx,y" + b"," * 16_382 + b"\n")


PACKINGS = {
    "tar.gz": lambda content: gzip.compress(tar(content)),
    "zip in zstd": lambda content: pa.compress(zipped({"member": content}), "zstd", asbytes=True),
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("holder", ["parquet", "arrow", "csv", "nested"])
def test_an_archive_in_a_cell_is_scanned(site, holder, packing):
    def rows(content):
        cells = [b"plain", PACKINGS[packing](content)]
        if holder == "csv":
            return b"\n".join([b"a", *map(b64encode, cells)])
        if holder == "nested":
            return parquet([[cell] for cell in cells])
        return parquet(cells) if holder == "parquet" else arrow(cells)

    nested = [{"name": "a", "logicalType": "array", "items": {"physicalType": "binary"}}]
    declare(site, nested if holder == "nested" else BYTES)
    finding = refusal(site, rows(PROGRAM), "scan")
    assert "elf_executable" in finding["message"]
    assert (finding["line"], finding["column"]) == (3 if holder == "csv" else 2, "a")
    require_pending(site, rows(b"minutes of the meeting"))


def test_a_cell_that_cannot_be_unpacked_is_refused_unless_it_only_begins_like_an_archive(site):
    declare(site, BYTES)
    assert "cannot be unpacked" in refusal(site, parquet([gzip.compress(os.urandom(1000))[:500]]), "format")["message"]
    layers = b"deep"
    for _ in range(5):
        layers = gzip.compress(layers)
    assert "nesting" in refusal(site, parquet([layers]))["hint"]
    # An unusual operating system in the header does not excuse the archive inside.
    packed = gzip.compress(tar(os.urandom(2000))[:1000])
    refusal(site, parquet([packed[:9] + b"\x64" + packed[10:]]), "format")
    digest = hashlib.sha256().digest()
    require_pending(site, parquet([b"\x1f\x8b" + digest[2:], b"\x1f\x8b" + digest * 10]))


def with_rule(query):
    return [{"name": "a", "physicalType": "bigint", "quality": [{"type": "sql", "query": query, "mustBe": 0}]}]


def counting(condition):
    return f"SELECT count(*) FROM {{object}} WHERE {condition}"


LONG_QUERIES = {
    "sum": counting("a" + " + 1" * 3000 + " < 0"),
    "alternatives": counting("a = 0" + " OR a = 0" * 100_000),
    "unions": "SELECT 0" + " UNION SELECT 0" * 2000,
    "values": "VALUES (0)" + " UNION VALUES (0)" * 1500,
    "pipes": "SELECT 0" + " |> LIMIT 1" * 2000,
    "copies": counting("coalesce(" * 12 + "a" + " + 1, 1)" * 12 + " < 0"),
    "clauses": "WITH t0 AS (SELECT 0 AS a)"
    + "".join(f", t{number + 1} AS (SELECT x.a FROM t{number} x, t{number} y)" for number in range(10))
    + " SELECT a FROM t10",
    "tables": "SELECT count(*) FROM {object}" + "".join(f", {{object}} t{number}" for number in range(2000)),
    "intervals": counting("a < " + "INTERVAL " * 4000 + "1"),
    "types": counting("CAST(a AS " + "ARRAY<" * 2000 + "INT" + " >" * 2000 + ") IS NULL"),
}


@pytest.mark.parametrize("name", LONG_QUERIES)
def test_a_rule_that_is_too_deep_is_an_error_of_the_contract(site, name):
    (site.root / "rows.csv").write_text("a\n1\n")
    contract = {"apiVersion": "v3.1.0", "schema": [{"name": "rows", "properties": with_rule(LONG_QUERIES[name])}]}
    (site.root / "contract.yaml").write_text(json.dumps(contract))
    said = str(site.run("check", "--contract", "contract.yaml", "rows.csv", status=2))
    assert "contract.yaml:1" in said and "cannot run" in said


def test_a_long_rule_within_the_limits_runs(site):
    listed = ", ".join(map(str, range(10, 1000)))
    declare(site, with_rule(counting("a" + " < 0" + " OR a = 0" * 120 + f" OR a IN ({listed})")))
    require_pending(site, b"a\n1\n")
    refusal(site, b"a\n77\n", "quality")


@contextlib.contextmanager
def serving(site):
    command = [BINARY, "serve", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, cwd=site.root, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr.readline().startswith("The console is at")
            yield server, (site.root / "state/console.url").read_text()
        finally:
            server.terminate()


@pytest.mark.parametrize(
    "beginning", [b"", b"GET / HTTP/1.1\r\nHo", b"POST /sign-in HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nx"]
)
def test_slow_clients_make_way_for_a_request(site, beginning):
    declare(site, NUMBER)
    with serving(site) as (_, url), contextlib.ExitStack() as stack:
        address = urlsplit(url)
        slow = [stack.enter_context(socket.create_connection((address.hostname, address.port))) for _ in range(520)]
        for client in slow:
            with contextlib.suppress(ConnectionError):
                client.sendall(beginning)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/sign-in", timeout=60) as page:
            assert page.status == 200
        # One that came halfway is still connected, so the answer did not wait for the timeouts.
        with pytest.raises(BlockingIOError):
            slow[300].recv(1, socket.MSG_DONTWAIT)


def test_a_metric_that_is_too_deep_is_an_error_of_its_file(site):
    declare(site, NUMBER)
    site.decide("approve", ingest(site, b"a\n1\n"))
    metrics = [{"name": "total", "agg": "sum", "expr": "a" + " + 1" * 100_000}]
    (site.root / "metrics").mkdir(exist_ok=True)
    declared = {"name": "deep", "table": "lake.rows", "label": "INTERNAL", "metrics": metrics}
    (site.root / "metrics/deep.yaml").write_text(json.dumps(declared))
    said = str(site.run("metrics", "list", status=2))
    assert "deep.yaml:1" in said and "operators" in said and len(said) < 1000
