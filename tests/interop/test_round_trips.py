"""Seeded random values of every type, written by other programs, and read back from the table by PyIceberg."""

import base64
import csv
import datetime as dt
import json
import random
import struct
import uuid
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

EPOCH = dt.datetime(1970, 1, 1)


def text(r):
    return r.choice("aZ") + "".join(r.choices(' ,;"\n\t\\é€😀0', k=r.randrange(6))) + "z"


def moment(r):
    return EPOCH + dt.timedelta(microseconds=r.randrange(-(2**55), 2**57))


def maybe(r, make):
    return None if r.random() < 0.15 else make(r)


# For each column: its contract, its Arrow type, and how to make a value.
FLAT = {
    "flag": ("boolean", pa.bool_(), lambda r: r.random() < 0.5),
    "small": ("int", pa.int32(), lambda r: r.choice([-(2**31), 2**31 - 1, r.randrange(-999, 999)])),
    "large": ("bigint", pa.int64(), lambda r: r.choice([-(2**63), 2**63 - 1, r.randrange(-(2**63), 2**63)])),
    "single": ("float", pa.float32(), lambda r: struct.unpack("f", struct.pack("f", r.uniform(-1e3, 1e3)))[0]),
    "real": ("double", pa.float64(), lambda r: r.uniform(-1, 1) * 10.0 ** r.randrange(-300, 300)),
    "exact": ("decimal(38,9)", pa.decimal128(38, 9), lambda r: Decimal(f"{r.randrange(1 - 10**38, 10**38)}e-9")),
    "day": ("date", pa.date32(), lambda r: moment(r).date()),
    "clock": ("time", pa.time64("us"), lambda r: moment(r).time()),
    "local": ("timestamp", pa.timestamp("us"), moment),
    "instant": ("timestamptz", pa.timestamp("us", "UTC"), lambda r: moment(r).replace(tzinfo=dt.UTC)),
    "words": ("string", pa.string(), text),
    "id": ("uuid", pa.uuid(), lambda r: uuid.UUID(int=r.getrandbits(128))),
    "four": ("fixed(4)", pa.binary(4), lambda r: r.randbytes(4)),
    "blob": ("binary", pa.large_binary(), lambda r: r.randbytes(r.randrange(1, 9))),
}
INNER = ["exact", "instant", "words", "blob"]
COLUMNS = {name: ({"physicalType": kind}, arrow, make) for name, (kind, arrow, make) in FLAT.items()}
COLUMNS["blob"][0]["logicalTypeOptions"] = {"format": "byte"}
COLUMNS["rows"] = (
    {"items": {"properties": [{"name": name, **COLUMNS[name][0]} for name in INNER]}},
    pa.large_list(pa.struct([(name, FLAT[name][1]) for name in INNER])),
    lambda r: [maybe(r, lambda r: {name: maybe(r, FLAT[name][2]) for name in INNER}) for _ in range(r.randrange(3))],
)
COLUMNS["lookup"] = (
    {"map": {"key": {"physicalType": "int"}, "value": {"items": {"physicalType": "date"}}}},
    pa.map_(pa.int32(), pa.list_(pa.date32())),
    lambda r: [(key, maybe(r, lambda r: [moment(r).date()])) for key in range(r.randrange(3))],
)


def as_json(name, value):
    def plain(other):
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    return json.loads(json.dumps(dict(value) if name == "lookup" and value is not None else value, default=plain))


def as_cell(name, value):
    written = as_json(name, value)
    return json.dumps(written) if isinstance(written, list | dict) else written


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(rows[0]), *([as_cell(*cell) for cell in row.items()] for row in rows)])


def write_json(path, rows):
    path.write_text("\n".join(json.dumps({name: as_json(name, value) for name, value in row.items()}) for row in rows))


def as_table(rows):
    def column(name):
        values = [row[name] for row in rows]
        return pa.array([value and value.bytes for value in values] if name == "id" else values, COLUMNS[name][1])

    return pa.table({name: column(name) for name in rows[0]})


def write_parquet(path, rows):
    pq.write_table(as_table(rows), path, row_group_size=70)


def write_arrow(path, rows):
    table = as_table(rows)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=70)


def write_xlsx(path, rows):
    book = openpyxl.Workbook()
    book.active.append(list(rows[0]))
    for row in rows:
        # A sheet keeps 15 digits and milliseconds, so what needs more goes as text.
        native = {"flag", "small", "words"}
        book.active.append([v if n in native or v is None else str(as_cell(n, v)) for n, v in row.items()])
    book.save(path)


@pytest.mark.parametrize("write", [write_csv, write_json, write_parquet, write_arrow, write_xlsx])
def test_every_type_comes_back_as_it_was_sent(site, write):
    r = random.Random(write.__name__)
    rows = [{name: maybe(r, make) for name, (_, _, make) in COLUMNS.items()} for _ in range(300)]
    properties = [{"name": name, **contract} for name, (contract, _, _) in COLUMNS.items()]
    site.declare([{**column, "unique": column["name"] == "id"} for column in properties], ["bucket(3, id)"])
    write(site.root / "rows", rows)
    site.decide("approve", site.deliver("rows"))
    table = site.table()
    through_iceberg = table.scan().to_arrow().sort_by("_record").select(list(COLUMNS)).to_pylist()
    for sent, read, stored in zip(rows, through_iceberg, site.stored()["rows"].to_pylist(), strict=True):
        assert {**read, "rows": read["rows"] or None} == {**sent, "rows": sent["rows"] or None}
        assert stored == sent["rows"]
    wanted = next(row for row in rows if row["id"])
    assert table.scan(row_filter=f"id = '{wanted['id']}'").to_arrow()["words"].to_pylist() == [wanted["words"]]
    assert "that main already has" in site.deliver("rows", status=1)["findings"][0]["message"]
    assert site.run("audit", "verify")["verified"]
