"""Exports from another engine's table whose files lack some of its columns, as after Spark's `add_files`."""

import datetime as dt
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.table.name_mapping import create_mapping_from_schema
from pyiceberg.typedef import Record
from years import Years

SCHEMA = pa.schema({"amount": pa.int64(), "bonus": pa.int64(), "region": pa.string(), "day": pa.date32()})
METRICS = {"name": "sales", "table": "other.sales", "label": "INTERNAL", "disclosure": {"unit": "row"}}
METRICS["dimensions"] = [{"name": "region"}, {"name": "day"}]
METRICS["metrics"] = [
    {"name": "total", "agg": "sum", "expr": "amount"},
    {"name": "sales", "agg": "count"},
    {"name": "unrewarded", "agg": "sum", "expr": "amount", "filter": "bonus IS NULL"},
]


@pytest.fixture
def result(site, tmp_path):
    Years(site).publish("append", [{"id": 1, "part": "a"}])
    catalog = site.table().catalog
    catalog.create_namespace("other")
    table = catalog.create_table("other.sales", SCHEMA, location=f"file://{tmp_path}/elsewhere")
    with table.update_spec() as spec:
        spec.add_identity("region").add_identity("day")
    with table.transaction() as transaction:
        mapping = create_mapping_from_schema(table.schema()).model_dump_json()
        transaction.set_properties({"schema.name-mapping.default": mapping})
        with transaction.update_snapshot().fast_append() as append:
            for region, day, amount in [("north", dt.date(2024, 5, 1), 10), ("south", dt.date(2025, 6, 2), 20)]:
                path = tmp_path / f"{region}.parquet"
                pq.write_table(pa.table({"amount": [amount] * 10}), path)
                file = DataFile.from_args(
                    content=DataFileContent.DATA,
                    file_path=f"file://{path}",
                    file_format=FileFormat.PARQUET,
                    partition=Record(region, (day - dt.date(1970, 1, 1)).days),
                    record_count=10,
                    file_size_in_bytes=path.stat().st_size,
                )
                file.spec_id = table.spec().spec_id
                append.append_data_file(file)
    (site.root / "metrics/sales.yaml").write_text(json.dumps(METRICS))
    site.run("init")
    return lambda *question: site.ask(*question)["export"]["result"]["rows"]


def test_a_missing_column_is_taken_from_its_identity_partition(result):
    assert result("total", "--by", "region") == [["north", "100"], ["south", "200"]]
    assert result("sales", "--by", "day") == [["2024-05-01", "10"], ["2025-06-02", "10"]]


def test_a_missing_column_is_not_read_from_another_of_its_type(result):
    assert result("unrewarded") == [["300"]]
