"""Data files have only the encodings that old engines read, and the types that Iceberg specifies."""

import tarfile
import uuid
from pathlib import Path

import pyarrow.parquet as pq
from conftest import Site
from years import COLUMNS, Years

# RLE stands for the definition levels here. The footer does not tell it from booleans that are encoded so.
PORTABLE = {"PLAIN", "RLE_DICTIONARY", "RLE"}
DECIMALS = {1: "INT32", 9: "INT32", 10: "INT64", 18: "INT64", 19: "FIXED_LEN_BYTE_ARRAY"}
OTHERS = {"key": "uuid", "day": "date", "real": "double", "flag": "boolean"}
TYPED = [
    *({"name": f"digits_{digits}", "physicalType": f"decimal({digits},0)"} for digits in DECIMALS),
    *({"name": name, "physicalType": kind} for name, kind in OTHERS.items()),
    {"name": "inner", "items": {"properties": [{"name": "key", "physicalType": "uuid"}]}},
]
# A backup that version 0.1.0 made of `Years(site, COLUMNS + TYPED)` with `rows(1100, "a") + rows(5, "b", 2000)`.
OLD_BACKUP = Path(__file__).parents[1] / "promises/delta-encoded-backup.tar.gz"


def rows(count, part, first=0):
    def row(number):
        key = str(uuid.UUID(int=number))
        values = {"id": number, "part": part, "key": key, "day": "2025-01-02", "real": number, "flag": number % 3 == 0}
        return values | {f"digits_{digits}": number % 10 for digits in DECIMALS} | {"inner": [{"key": key}]}

    return [row(number) for number in range(first, first + count)]


def data_files(site):
    return [task.file for task in site.table().scan().plan_files()]


def footer_of(file):
    return pq.read_metadata(file.file_path.removeprefix("file://"))


def chunks(footer):
    groups = map(footer.row_group, range(footer.num_row_groups))
    return [group.column(at) for group in groups for at in range(group.num_columns)]


def encodings(file):
    return {encoding for chunk in chunks(footer_of(file)) for encoding in chunk.encodings}


def assert_portable(file):
    footer = footer_of(file)
    leaves = {leaf.path: leaf for leaf in map(footer.schema.column, range(footer.num_columns))}
    assert encodings(file) <= PORTABLE
    assert {digits: leaves[f"digits_{digits}"].physical_type for digits in DECIMALS} == DECIMALS
    assert [leaves[path].logical_type.type for path in ["key", "inner.list.element.key"]] == ["UUID", "UUID"]
    assert "PLAIN" in next(chunk for chunk in chunks(footer) if chunk.path_in_schema == "flag").encodings
    first = chunks(footer)[:: footer.num_columns]
    assert file.split_offsets == [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in first]


def test_new_files_are_portable_and_are_not_written_again(site, tmp_path):
    years = Years(site, COLUMNS + TYPED)
    years.publish("append", rows(3000, "a") + rows(5, "b", 3000))
    assert len(data_files(site)) == 2
    for file in data_files(site):
        assert_portable(file)
    assert [(row["key"].int, row["digits_1"]) for row in years.rows()] == [(n, n % 10) for n in range(3005)]
    years.restore(tmp_path / "restored")
    assert years.maintain()["compacted_files"] == 0


def test_maintenance_writes_older_files_again_once(tmp_path):
    with tarfile.open(OLD_BACKUP) as archive:
        archive.extractall(tmp_path, filter="data")
    Site(tmp_path).run("restore", tmp_path / "backup", tmp_path / "site")
    site = Site(tmp_path / "site")
    assert ["DELTA_BINARY_PACKED" in encodings(file) for file in data_files(site)].count(True) == 1
    before = site.table().scan().to_arrow().sort_by("id").to_pylist()

    assert site.run("table", "maintain", "lake.rows")["compacted_files"] == 2
    for file in data_files(site):
        assert_portable(file)
    assert site.table().scan().to_arrow().sort_by("id").to_pylist() == before
    assert site.table().current_snapshot().summary.operation.value == "replace"
    assert site.run("table", "maintain", "lake.rows")["compacted_files"] == 0
    assert site.run("audit", "verify")["verified"]
