"""The table as other programs read it: PyIceberg decodes the manifests, and pyarrow the data files.

A scan by PyIceberg costs more than most steps do, so each file is decoded once for each content that it has had.
"""

import contextlib
import functools
import json
import sqlite3
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.manifest import DataFileContent, read_manifest_list
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.puffin import PuffinFile

from .site import TABLE

FILES = PyArrowFileIO()
ORIGIN = ["_delivery", "_record"]


def local(location):
    return Path(location.removeprefix("file://"))


@functools.lru_cache(4096)
def _manifests(location, _content):
    return list(read_manifest_list(FILES.new_input(location)))


@functools.lru_cache(4096)
def _files(manifest, _content):
    """Each file's path, and whether it is a delete file."""
    files = [entry.data_file for entry in manifest.fetch_manifest_entry(FILES)]
    return [(local(file.file_path), file.content != DataFileContent.DATA) for file in files]


@functools.lru_cache(4096)
def _deleted_rows(content):
    """The data file and the position of each row that a delete file names."""
    if content.startswith(b"PFA1"):
        (vector,) = deletion_vectors_from_puffin_file(PuffinFile(content))
        return {(local(vector.referenced_data_file), position) for position in vector.to_vector().to_pylist()}
    rows = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False).to_pylist()
    return {(local(row["file_path"]), row["pos"]) for row in rows}


@functools.lru_cache(4096)
def _columns(content):
    """Each column's name, field id and values."""
    rows = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    return [
        (field.name, int(field.metadata[b"PARQUET:field_id"]), rows[field.name].to_pylist()) for field in rows.schema
    ]


def values_in(content, column):
    return {value for name, _, values in _columns(content) if name == column for value in values}


def deliveries_in(content):
    """Those that have rows in a data file."""
    return values_in(content, "_delivery")


class Table:
    def __init__(self, root):
        self.root = root
        with contextlib.closing(sqlite3.connect(root / "state/catalog.db")) as catalog:
            (location,) = catalog.execute("SELECT metadata_location FROM iceberg_tables").fetchone()
        self.metadata_file = local(location)
        self.metadata = json.loads(self.metadata_file.read_bytes())
        self.snapshots = {snapshot["snapshot-id"]: snapshot for snapshot in self.metadata["snapshots"]}
        self.refs = {name: ref["snapshot-id"] for name, ref in self.metadata["refs"].items()}
        self.tags = {name for name, ref in self.metadata["refs"].items() if ref["type"] == "tag"}
        self.branches = self.refs.keys() - self.tags - {"main"}
        self.main = self.refs.get("main")
        schema = self.current("schemas", "schema-id", "current-schema-id")
        self.fields = {field["name"]: field for field in schema["fields"]}

    def current(self, among, id, chosen_by):
        return next(each for each in self.metadata[among] if each[id] == self.metadata[chosen_by])

    def partition_by(self):
        """As a feed's settings write it."""
        names = {field["id"]: name for name, field in self.fields.items()}
        spellings = {"identity": "{}", "truncate[16]": "truncate(16, {})"}
        spec = self.current("partition-specs", "spec-id", "default-spec-id")
        return [spellings[field["transform"]].format(names[field["source-id"]]) for field in spec["fields"]]

    def manifest_list(self, snapshot):
        return self.snapshots[snapshot]["manifest-list"]

    def manifests(self, snapshot):
        location = self.manifest_list(snapshot)
        return _manifests(location, local(location).read_bytes())

    def files(self, snapshot):
        manifests = self.manifests(snapshot)
        return [file for each in manifests for file in _files(each, local(each.manifest_path).read_bytes())]

    def data_files(self, snapshot):
        return [path for path, is_delete_file in self.files(snapshot) if not is_delete_file]

    def delete_files(self, snapshot):
        return [path for path, is_delete_file in self.files(snapshot) if is_delete_file]

    def rows(self, snapshot, names):
        """Under today's columns. Each is its origin and then the named cells, and they are in order of their origin."""
        rows = []
        deleted = {row for path in self.delete_files(snapshot) for row in _deleted_rows(path.read_bytes())}
        for path in self.data_files(snapshot):
            assert path.is_relative_to(self.root), f"{path} lies outside the site"
            columns = {id: values for _, id, values in _columns(path.read_bytes())}
            nulls = [None] * len(columns[self.fields["_record"]["id"]])
            stored = zip(*(columns.get(self.fields[name]["id"], nulls) for name in ORIGIN + names), strict=True)
            rows += [row for position, row in enumerate(stored) if (path, position) not in deleted]
        return sorted(rows, key=lambda row: row[:2])


@contextlib.contextmanager
def in_pyiceberg(root):
    """Its catalog and its table."""
    with SqlCatalog("icelock", uri=f"sqlite:///{root}/state/catalog.db") as catalog:
        yield catalog, catalog.load_table(TABLE)


def scan(root, snapshot, names):
    """As `Table.rows`, but all by PyIceberg, which reads an older snapshot under the column names that it had."""
    with in_pyiceberg(root) as (_, table):
        rows = table.scan(snapshot_id=snapshot).to_arrow().to_pylist()
    return sorted((tuple(row[name] for name in ORIGIN + names) for row in rows), key=lambda row: row[:2])
