"""The mock catalog's namespaces and tables. PyIceberg checks the requirements and applies the updates."""

import json
import uuid

from pyiceberg.exceptions import CommitFailedException
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import CommitTableRequest
from pyiceberg.table.metadata import new_table_metadata
from pyiceberg.table.sorting import SortOrder
from pyiceberg.table.update import update_table_metadata
from servers import BUCKET
from web import Reply


def error(status, kind, message=""):
    return Reply(status, {"error": {"message": message or kind, "type": kind, "code": status}})


def require(requirement, base):
    # PyIceberg also wants a table's first snapshot on main, which neither the specification nor a server does.
    if requirement.type == "assert-ref-snapshot-id" and not base.snapshots and requirement.snapshot_id is None:
        return
    requirement.validate(base)


class Tables:
    """A name is a tuple: the levels of the namespace, and then the table's own."""

    def __init__(self, s3, prefix):
        self.s3, self.prefix = s3, prefix
        self.namespaces = {}
        self.tables = {}
        # As in Lakekeeper, a table that is deleted softly gives up its name and keeps its location.
        self.deletes_softly = False
        self.soft_deleted = []

    def namespace(self, levels):
        if levels not in self.namespaces:
            raise error(404, "NoSuchNamespaceException")
        return {"namespace": levels, "properties": self.namespaces[levels]}

    def create_namespace(self, asked):
        levels = tuple(asked["namespace"])
        if levels in self.namespaces:
            raise error(409, "AlreadyExistsException")
        if levels[:-1]:
            self.namespace(levels[:-1])
        self.namespaces[levels] = asked.get("properties") or {}
        return self.namespace(levels)

    def metadata(self, name):
        if name not in self.tables:
            raise error(404, "NoSuchTableException")
        return self.tables[name][1]

    def load(self, name):
        metadata = json.loads(self.metadata(name).model_dump_json())
        return {"metadata-location": self.tables[name][0], "metadata": metadata}

    def create(self, levels, asked):
        self.namespace(levels)
        name = (*levels, asked["name"])
        if name in self.tables:
            raise error(409, "AlreadyExistsException")
        if asked.get("stage-create"):
            raise error(406, "UnsupportedOperationException")
        # As on real servers, the fields get new ids whatever the client has given them.
        metadata = new_table_metadata(
            Schema.model_validate(asked["schema"]),
            PartitionSpec.model_validate(asked.get("partition-spec") or {}),
            SortOrder.model_validate(asked.get("write-order") or {"order-id": 0}),
            asked.get("location") or f"s3://{BUCKET}/{self.prefix}/{uuid.uuid4()}",
            asked.get("properties") or {},
        )
        wanted = f"{metadata.location}/"
        if any(wanted.startswith(taken) or taken.startswith(wanted) for taken in self.soft_deleted):
            raise error(409, "LocationAlreadyTaken")
        return self.store(name, metadata)

    def commit(self, name, asked):
        return self.store(name, self.updated(name, asked))

    def commit_all(self, changes):
        names = [(*change["identifier"]["namespace"], change["identifier"]["name"]) for change in changes]
        versions = [self.updated(name, change) for name, change in zip(names, changes, strict=True)]
        for name, metadata in zip(names, versions, strict=True):
            self.store(name, metadata)

    def updated(self, name, asked):
        base = self.metadata(name)
        try:
            identifier = {"namespace": name[:-1], "name": name[-1]}
            commit = CommitTableRequest.model_validate(asked | {"identifier": identifier})
            for requirement in commit.requirements:
                require(requirement, base)
            after = update_table_metadata(base, commit.updates, True, self.tables[name][0])
            # PyIceberg forgets a snapshot's parent when that expires. Iceberg's Java and Rust libraries do not.
            added = [update.snapshot for update in commit.updates if update.action == "add-snapshot"]
            as_sent = {snapshot.snapshot_id: snapshot for snapshot in [*base.snapshots, *added]}
            kept = [as_sent[snapshot.snapshot_id] for snapshot in after.snapshots]
            return after.model_copy(update={"snapshots": kept})
        except CommitFailedException as conflict:
            raise error(409, "CommitFailedException", str(conflict)) from None
        except ValueError as mistake:
            raise error(400, "BadRequestException", str(mistake)) from None

    def store(self, name, metadata):
        version = int(self.tables[name][0].rsplit("/", 1)[1][:5]) + 1 if name in self.tables else 0
        location = f"{metadata.location}/metadata/{version:05}-{uuid.uuid4()}.metadata.json"
        self.s3.put_object(Bucket=BUCKET, Key=key_of(location), Body=metadata.model_dump_json().encode())
        self.tables[name] = location, metadata
        return self.load(name)

    def drop(self, name):
        location = self.metadata(name).location
        if self.deletes_softly:
            self.soft_deleted.append(f"{location}/")
        del self.tables[name]


def key_of(location):
    return location.removeprefix(f"s3://{BUCKET}/")
