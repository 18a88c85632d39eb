"""Public files that other programs wrote."""

import datetime as dt

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.mark.parametrize(
    "name",
    [
        "alltypes_plain",
        "delta_byte_array",
        "fixed_length_decimal_legacy",
        "hadoop_lz4_compressed",
        "nan_in_stats",
        "nested_lists.snappy",
        "nested_maps.snappy",
        "nullable.impala",
    ],
)
def test_a_parquet_file_gives_what_pyarrow_reads(site, shared, name):
    path = shared / f"corpora/parquet-testing/{name}.parquet"
    expected = pq.read_table(path)
    site.declare_as(site.run("contract", "infer", path)["contract"])
    site.decide("approve", site.deliver(path))
    assert site.table().scan().to_arrow().num_rows == expected.num_rows
    stored = site.stored().select(expected.column_names)
    # As text, because NaN equals nothing.
    assert str(stored.to_pydict()) == str(expected.cast(stored.schema).to_pydict())


@pytest.mark.parametrize(
    ("name", "columns", "cause"),
    [
        ("datapage_v1-corrupt-checksum.parquet", {"a": "int", "b": "int"}, "checksum"),
        ("uniform_encryption.parquet.encrypted", {"a": "int"}, "encrypted"),
        ("int96_from_spark.parquet", {"a": "timestamp"}, "outside the years 0 to 9999"),
        ("nested_lists.snappy.parquet", {"a": "string", "b": "int"}, "string in the contract"),
    ],
)
def test_a_parquet_file_that_cannot_be_stored_is_refused_by_name(site, shared, name, columns, cause):
    site.declare([{"name": column, "physicalType": kind} for column, kind in columns.items()])
    request = site.deliver(shared / "corpora/parquet-testing" / name, status=1)
    assert len(request["findings"]) >= 1 and all(cause in finding["message"] for finding in request["findings"])


def test_an_int96_timestamp_is_neither_wrapped_nor_cut(site):
    site.declare([{"name": "at", "physicalType": "timestamp"}])
    far = [dt.datetime(9999, 12, 31, 3), dt.datetime(1500, 1, 1, 0, 0, 0, 1), None]
    for name, values in [("far", pa.array(far)), ("fine", pa.array([1000, 1001], pa.timestamp("ns")))]:
        pq.write_table(pa.table({"at": values}), site.root / name, use_deprecated_int96_timestamps=True)
    site.decide("approve", site.deliver("far"))
    assert site.table().scan().to_arrow()["at"].to_pylist() == far
    [finding] = site.deliver("fine", status=1)["findings"]
    assert finding["line"] == 2 and "finer than a microsecond" in finding["message"]


def test_a_timestamp_without_a_zone_is_read_in_the_contracts_default_one(site):
    zone = {"defaultTimezone": "Europe/Berlin"}
    site.declare([{"name": "at", "physicalType": "timestamptz", "logicalTypeOptions": zone}])
    pq.write_table(pa.table({"at": [dt.datetime(2024, 7, 1, 12)]}), site.root / "rows")
    site.decide("approve", site.deliver("rows"))
    assert site.table().scan().to_arrow()["at"].to_pylist() == [dt.datetime(2024, 7, 1, 10, tzinfo=dt.UTC)]
