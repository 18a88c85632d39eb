"""What a site should hold. A backup is a copy of this."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

DAY = 24 * 3600
KEEP = 30 * DAY
EXPORTS_EXPIRE = 30 * DAY
RELEASES_HOLD = 365 * DAY
LOW, HIGH = "INTERNAL", "CONFIDENTIAL"
MODES = ["append", "upsert", "replace", "replace_partitions"]
COLUMNS = [
    {"name": "id", "id": "id", "logicalType": "integer", "physicalType": "int", "primaryKey": True},
    {"name": "part", "id": "part", "logicalType": "string", "required": True},
    {"name": "amount", "id": "amount", "logicalType": "integer", "required": True},
    {"name": "pay", "id": "pay", "logicalType": "integer", "required": True},
    {"name": "value", "id": "value", "logicalType": "string"},
]
PARTITION_FIELDS = {"part": lambda values: values["part"], "truncate(16, id)": lambda values: values["id"] // 16}


class Row(NamedTuple):
    delivery: str
    record: int
    # By the contract's column ids. It may still have columns that were dropped since.
    values: dict

    @property
    def origin(self):
        return self.delivery, self.record


class Design(NamedTuple):
    columns: list
    partition_by: list

    def name_of(self, column_id):
        return next(column["name"] for column in self.columns if column["id"] == column_id)

    def cells(self, row):
        return tuple(row.values.get(column["id"]) for column in self.columns)

    def partition(self, row):
        return tuple(PARTITION_FIELDS[name](row.values) for name in self.partition_by)


class Rules(NamedTuple):
    """What the configuration says, apart from the table's design."""

    # Whether `policy_changes` is left on.
    is_reviewed: bool = True
    operator: str = "operator"
    analyst: str = "analyst"
    feed_label: str = LOW
    pay_label: str | None = None
    metric_label: str = LOW
    min_units: int = 3
    has_protected_file: bool = True
    # It keeps the part `c` from the destination.
    has_row_filter: bool = False


class Effect(NamedTuple):
    """Of a delivery on main."""

    gone: list
    come: list
    unchanged: int


@dataclass(eq=False)
class Version:
    """A snapshot that main is or was."""

    snapshot: int
    rows: list
    # How many deliveries had been published when it was made.
    publications: int
    left_at: int | None = None
    # Whether a rollback must find it. One that is not promised may still be there.
    is_promised: bool = True
    # It lacks rows that a purge took.
    is_cleansed: bool = False
    # It has the effect of a delivery that was rolled back.
    is_undone: bool = False

    def has_rows_of(self, deliveries):
        return any(row.delivery in deliveries for row in self.rows)


@dataclass
class Delivery:
    mode: str
    rows: list
    # The SHA-256 of each of its files.
    files: list
    sender: str
    # Its place among the publications, from 1.
    publication: int = 0
    # While it is pending: the request as its reviewer saw it, and the effect that it had then.
    view: dict | None = None
    seen: Effect | None = None


@dataclass
class Change:
    """A pending retraction, purge, rollback or lifting."""

    action: str
    # Deliveries' ids, a version or a hold's name.
    subject: object
    view: dict
    # The effect that its reviewers were told of, and the step in which they were.
    seen: object = None
    seen_in: int = 0


@dataclass
class Deadline:
    at: int
    # One that was set while the clock was wrong may end later.
    is_exact: bool


@dataclass
class Hold:
    version: Version
    until: Deadline


@dataclass
class Export:
    """A pending one."""

    view: dict
    version: Version
    # The rows of its result, as its reviewer saw them.
    result: list
    expires: Deadline
    publications: int
    # What it was asked for under, and the deliveries that were published then.
    question: object
    rules: Rules
    design: Design
    published: list


@dataclass
class Model:
    design: Design = Design(COLUMNS, ["part"])
    # The change that waits to give the table another design, and that design.
    alteration: tuple | None = None
    rules: Rules = Rules()
    # The change that waits to put other rules in force, and those rules.
    widening: tuple | None = None
    # Of every request, by its id.
    states: dict = field(default_factory=dict)
    deliveries: dict = field(default_factory=dict)
    # The deliveries that were ever retracted. A purge does not take them off this list.
    retracted: set = field(default_factory=set)
    # The deliveries whose originals an erasure took.
    erased: set = field(default_factory=set)
    changes: dict = field(default_factory=dict)
    exports: dict = field(default_factory=dict)
    holds: dict = field(default_factory=dict)
    main: Version | None = None
    versions: list = field(default_factory=list)
    publications: int = 0
    # The versions from which figures have left, and whether any left that a restored site cannot place.
    told: list = field(default_factory=list)
    has_forgotten_releases: bool = False
    # The versions that stand for releases which left after the backup that the site was restored from.
    recalled: list = field(default_factory=list)
    # The deliveries whose rows each damaged data file had, by the SHA-256 of its damaged bytes.
    damaged_files: dict = field(default_factory=dict)

    @property
    def rows(self):
        return self.main.rows if self.main else []

    def next_id(self, letter):
        return f"{letter}-{1 + sum(id.startswith(letter) for id in self.states)}"

    def deliveries_in(self, *states):
        return [id for id in self.deliveries if self.states[id] in states]

    def concealed(self):
        return [id for change in self.changes.values() if change.action == "purge" for id in change.subject]

    def is_export_blocked(self):
        return any(self.deliveries[id].publication for id in self.concealed())

    def effect(self, delivery):
        """None if it would repeat a key."""
        sent = {row.values["id"]: row for row in delivery.rows}
        # An upsert leaves alone the columns that were added after it was sent.
        for row in self.rows if delivery.mode == "upsert" else []:
            if new := sent.get(row.values["id"]):
                sent[row.values["id"]] = new._replace(values=row.values | new.values)
        partitions = {self.design.partition(row) for row in delivery.rows}
        gone, same = [], set()
        for row in self.rows:
            key = row.values["id"]
            is_in_scope = {
                "append": False,
                "upsert": key in sent,
                "replace": True,
                "replace_partitions": self.design.partition(row) in partitions,
            }[delivery.mode]
            if not is_in_scope:
                if key in sent:
                    return None
            elif key in sent and self.design.cells(sent[key]) == self.design.cells(row):
                same.add(key)
            else:
                gone.append(row)
        return Effect(gone, [row for key, row in sent.items() if key not in same], len(same))

    def values_of(self, effect):
        """What goes and what comes, whichever deliveries brought it."""
        return [Counter(map(self.design.cells, rows)) for rows in (effect.gone, effect.come)]

    def move_main(self, snapshot, rows, now, is_promised=True):
        if self.main and self.main.snapshot == snapshot:
            assert sorted(row.origin for row in rows) == sorted(row.origin for row in self.rows), "main has not moved"
            return
        version = Version(snapshot, rows, self.publications, is_promised=is_promised)
        self.versions.append(version)
        self.return_to(version, now)

    def return_to(self, version, now):
        if self.main:
            self.main.left_at = now
        version.left_at = None
        self.main = version
