"""Every transform on every type that it applies to: PyIceberg finds each row, with and without pruning."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.expressions import EqualTo, IsNull
from pyiceberg.expressions.literals import literal

MOMENTS = [
    dt.datetime(1969, 12, 31, 23, 59, 59, 500_000),
    dt.datetime(1969, 12, 31, 0, 0, 0),
    dt.datetime(1969, 12, 30, 23, 59, 59, 999_999),
    dt.datetime(1970, 1, 1),
    dt.datetime(2024, 2, 29, 13, 5),
]
TIME_UNITS = ["year({})", "month({})", "day({})", "hour({})"]
BUCKET, TRUNCATE = "bucket(4, {})", "truncate(10, {})"
TYPES = {
    "boolean": (pa.bool_(), [True, False], []),
    "int": (pa.int32(), [-11, -10, -1, 0, 9, 2**31 - 1], [BUCKET, TRUNCATE]),
    "bigint": (pa.int64(), [-(2**62), -1, 0, 2**63 - 1], [BUCKET, TRUNCATE]),
    "decimal(7,2)": (pa.decimal128(7, 2), [Decimal(v) for v in ("-1.28", "-0.01", "0.00", "1.28")], [BUCKET, TRUNCATE]),
    "decimal(38,2)": (pa.decimal128(38, 2), [Decimal("-1.00"), Decimal("1" * 25 + ".25")], [BUCKET, TRUNCATE]),
    "string": (pa.string(), ["", "a/b=c", "ü" * 11, "x" * 100 + "a", "x" * 100 + "z"], [BUCKET, TRUNCATE]),
    "date": (pa.date32(), [moment.date() for moment in MOMENTS], [BUCKET, *TIME_UNITS[:3]]),
    "time": (pa.time64("us"), [moment.time() for moment in MOMENTS], [BUCKET]),
    "timestamp": (pa.timestamp("us"), MOMENTS, [BUCKET, *TIME_UNITS]),
    "timestamptz": (pa.timestamp("us", "UTC"), [at.replace(tzinfo=dt.UTC) for at in MOMENTS], [BUCKET, *TIME_UNITS]),
}
CASES = [(kind, transform) for kind, (_, _, transforms) in TYPES.items() for transform in ["{}", *transforms]]
COLUMN = "2nd value (ü)"


def publish(site, kind, arrow_type, values, partition_by):
    site.declare([{"name": COLUMN, "physicalType": kind}], partition_by)
    pq.write_table(pa.table({COLUMN: pa.array(values, arrow_type)}), site.root / "rows.parquet")
    site.decide("approve", site.deliver("rows.parquet"))
    return site.table()


def found(table, **scan):
    return table.scan(**scan).to_arrow().sort_by("_record")[COLUMN].to_pylist()


@pytest.mark.parametrize(("kind", "transform"), CASES)
def test_each_row_is_in_its_partition(site, kind, transform):
    arrow_type, values, _ = TYPES[kind]
    table = publish(site, kind, arrow_type, [*values, None], [transform.format(COLUMN)])
    assert found(table) == [*values, None]
    assert found(table, row_filter=IsNull(COLUMN)) == [None]
    for value in set(values):
        assert found(table, row_filter=EqualTo(COLUMN, value)) == [value] * values.count(value)

    column_type = table.schema().find_type(COLUMN)
    expected = table.spec().fields[0].transform.transform(column_type)
    for task in table.scan().plan_files():
        for value in pq.read_table(task.file.file_path.removeprefix("file://"))[COLUMN].to_pylist():
            assert task.file.partition[0] == (None if value is None else expected(literal(value).to(column_type).value))
    site.run("audit", "verify")


@pytest.mark.parametrize("kind", ["string", "decimal(7,2)", "decimal(38,2)", "timestamptz", "double"])
def test_the_bounds_of_one_file_enclose_all_its_values(site, kind):
    arrow_type, values, _ = TYPES.get(kind, (pa.float64(), [-1.5, 0.0, 1e300], []))
    table = publish(site, kind, arrow_type, values, [])
    for value in values:
        assert found(table, row_filter=EqualTo(COLUMN, value)) == [value]


def test_several_fields_and_a_delivery_with_no_rows(site):
    columns = [{"name": "a", "physicalType": "int"}, {"name": "a_bucket_2", "physicalType": "decimal(5,1)"}]
    site.declare(columns, ["bucket(2, a)", "a_bucket_2", "truncate(5, a_bucket_2)"])
    for name, content in [("none.csv", "a,a_bucket_2\n"), ("some.csv", "a,a_bucket_2\n1,0.5\n2,0.5\n1,1.5\n1,0.5\n")]:
        (site.root / name).write_text(content)
        site.decide("approve", site.deliver(name))
    rows = site.table().scan(row_filter="a = 1 AND a_bucket_2 = 0.5").to_arrow()
    assert sorted(rows["_record"].to_pylist()) == [1, 4]
    site.run("audit", "verify")
