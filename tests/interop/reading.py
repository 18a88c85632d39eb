"""Reads files with `icelock check --rows`, and holds the awkward table and the tools that export it."""

import base64
import datetime as dt
import itertools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal

import pyarrow as pa
from conftest import BINARY, ROOT, lacking

sys.path.append(str(ROOT / "tests/enclave"))
import servers  # noqa: E402

PARSERS = {
    "string": str,
    "bigint": int,
    "integer": int,
    "decimal": Decimal,
    "double": float,
    "number": float,
    "boolean": {"true": True, "false": False}.__getitem__,
    "date": dt.date.fromisoformat,
    "timestamp": dt.datetime.fromisoformat,
    "timestamptz": dt.datetime.fromisoformat,
    "bytea": lambda text: base64.b64decode(text, validate=True),
}

ZONE = "Europe/London"
KINDS = {
    "note": "string",
    "big": "bigint",
    "amount": "decimal(20,4)",
    "ratio": "double",
    "ok": "boolean",
    "day": "date",
    "moment": "timestamp",
    "instant": "timestamptz",
    "raw": "bytea",
}
ARROW_TYPES = [pa.string(), pa.int64(), pa.decimal128(20, 4), pa.float64(), pa.bool_(), pa.date32()]
ARROW_TYPES += [pa.timestamp("us"), pa.timestamp("us", ZONE), pa.binary()]
NOTES = ["plain", "a\ttab", "a\nline", "a\rreturn", "a\r\nboth", '"quoted" start', 'mid"dle', 'inches 24"', '"', "007"]
NOTES += [
    "C:\\dir\\new",
    "ends in \\",
    '\\"',
    "\\N",
    "NULL",
    "NA",
    "",
    None,
    " padded ",
    "a,b;c|d",
    "<a> & 'b'",
    "Zoë 😀𝄞",
]
BIGS = [0, -(2**63), 2**63 - 1, None, 2**53 + 1, -1, 999_999_999_999_999]
AMOUNTS = ["1.5", "-9999999999999999.9999", "0.0001", "1234.5678", None, "0", "-0.25"]
RATIOS = [0.1, 0.1 + 0.2, None, -1.5e300, 2.5e-300, 1e15, 5e-324, 1.7976931348623157e308]
DAYS = ["2024-02-29", "0001-01-01", "9999-12-31", "1582-10-10", "1899-12-31", None, "1900-03-01", "1969-12-31"]
MOMENTS = ["2024-01-31 23:59:59.999999", None, "1969-12-31 23:59:59.000001", "9999-12-31 23:59:59.5"]
MOMENTS += ["1500-06-15 12:00:00", "2024-03-31 01:30:00.125", "2000-01-01 00:00:00"]
# In 1800, London was 1 minute and 15 seconds behind Greenwich. The two in October read the same on its clocks.
INSTANTS = ["1800-01-01 12:00:00Z", "2024-10-27 00:30:00.000001Z", "2024-10-27 01:30:00.000001Z", None]
RAWS = [b"\x00\xff", b"", None, b'\\N\t\r\n"', b"abc"]


def table(*left_out):
    """The awkward table, whose shorter columns repeat. One row in the middle is null throughout."""

    def parsed(parse, texts):
        return [text and parse(text) for text in texts]

    others = [BIGS, parsed(Decimal, AMOUNTS), RATIOS, [True, False, None], parsed(dt.date.fromisoformat, DAYS)]
    others += [parsed(dt.datetime.fromisoformat, MOMENTS), parsed(dt.datetime.fromisoformat, INSTANTS), RAWS]
    rows = [dict(zip(KINDS, row, strict=True)) for row in zip(NOTES, *map(itertools.cycle, others), strict=False)]
    rows.insert(10, dict.fromkeys(KINDS))
    return [{name: row[name] for name in KINDS if name not in left_out} for row in rows]


def changed(rows, column, change):
    return [row if row[column] is None else row | {column: change(row[column])} for row in rows]


def fifteen_digits(number):
    """The largest and the smallest double have no such spelling."""
    return float(f"{number:.15g}") if 1e-307 < abs(number) < 1e308 else None


def sheet_table():
    """A sheet has no zones or bytes. It keeps 15 digits and milliseconds, and tools disagree before March 1900."""
    rows = table("instant", "raw")
    rows = changed(rows, "big", lambda number: number if abs(number) < 10**15 else None)
    rows = changed(rows, "amount", lambda number: number if abs(number) < 10**11 else None)
    rows = changed(rows, "ratio", fifteen_digits)
    rows = changed(rows, "day", lambda day: day if day >= dt.date(1900, 3, 1) else None)
    rows = changed(rows, "moment", lambda at: at if at >= dt.datetime(1900, 3, 1) else None)
    return changed(rows, "moment", lambda at: at.replace(microsecond=at.microsecond // 1000 * 1000))


def in_arrow(rows):
    types = dict(zip(KINDS, ARROW_TYPES, strict=True))
    return pa.Table.from_pylist(rows, pa.schema({name: types[name] for name in rows[0]}))


@dataclass
class Reading:
    """`rows` is None if the file or the contract is refused. `said` holds the errors, warnings and hints."""

    rows: list | None
    said: str


def icelock(folder, *arguments):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("ICELOCK_")}
    return subprocess.run([BINARY, *arguments], cwd=folder, env=environment, capture_output=True, encoding="utf-8")


def check(contract, data):
    """The rows' values are still text."""
    # Only the file's own name is passed, so that no word of its folder's name can satisfy a test of the message.
    ran = icelock(data.parent, "check", "--rows", "--contract", contract, data.name)
    assert ran.returncode in (0, 1, 2), ran.stderr
    assert "panicked" not in ran.stderr, ran.stderr
    if ran.returncode != 0:
        return Reading(None, ran.stderr)
    # `splitlines` would also split at U+2028 and its like, which JSON leaves as they are.
    return Reading([json.loads(line) for line in ran.stdout.split("\n") if line], ran.stderr)


def read(contract, data):
    """Writes the contract beside the data, and gives each value its column's type."""
    path = data.with_name("contract.yaml")
    path.write_text(json.dumps(contract, indent=1))
    reading = check(path, data)
    assert reading.rows is not None or "would be quarantined" in reading.said, reading.said
    return Reading(reading.rows and typed(reading.rows, kinds_in(contract)), reading.said)


def contract_for(kinds, settings, formats=None):
    properties = [{"name": name, "physicalType": kind} for name, kind in kinds.items()]
    for column in properties:
        if formats and column["name"] in formats:
            column["logicalTypeOptions"] = {"format": formats[column["name"]]}
    schema = [{"name": "rows", "properties": properties}]
    return {"apiVersion": "v3.1.0", "customProperties": custom_properties(settings), "schema": schema}


def custom_properties(settings):
    return [{"property": name, "value": value} for name, value in settings.items()]


def kinds_in(contract):
    """Empty for a JSON Schema."""
    columns = contract["schema"][0]["properties"] if "schema" in contract else []
    return {column["name"]: column.get("physicalType") or column["logicalType"] for column in columns}


def typed(rows, kinds):
    """A value whose type is not known here stays text."""

    def parse(name, text):
        kind = kinds.get(name, "string").partition("(")[0]
        return None if text is None else PARSERS.get(kind, str)(text)

    return [{name: parse(name, text) for name, text in row.items()} for row in rows]


class MariaDb(servers.Server):
    """Listens only on a socket in its own folder, so it needs no accounts."""

    def prepare(self):
        self.server = shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin") or lacking("mariadbd")
        self.client = shutil.which("mariadb") or lacking("mariadb")
        self.socket = self.folder / "socket"
        (self.folder / "data/lake").mkdir(parents=True)

    def spawn(self, **options):
        settings = [f"--datadir={self.folder}/data", f"--socket={self.socket}", f"--secure-file-priv={self.folder}"]
        settings += ["--skip-networking", "--skip-grant-tables", "--skip-innodb", "--default-storage-engine=MyISAM"]
        settings += ["--character-set-server=utf8mb4"]
        if os.geteuid() == 0:
            settings.append("--user=root")
        return subprocess.Popen([self.server, "--no-defaults", *settings], **options)

    def command(self, sql, *options):
        connection = ["--no-defaults", f"--socket={self.socket}", "--default-character-set=utf8mb4"]
        return [self.client, *connection, *options, "--execute", sql, "lake"]

    def ready(self):
        return subprocess.run(self.command("SELECT 1"), capture_output=True).returncode == 0

    def run(self, sql, *options):
        return subprocess.run(self.command(sql, *options), stdout=subprocess.PIPE, check=True).stdout

    def outfile(self, query, options=""):
        path = self.folder / "outfile"
        path.unlink(missing_ok=True)
        self.run(f"{query} INTO OUTFILE '{path}' CHARACTER SET utf8mb4 {options}")
        return path.read_bytes()
