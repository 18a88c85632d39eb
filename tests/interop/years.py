"""A site with one table that several feeds fill, each in another mode."""

import copy
import json
import shutil

MODES = ["append", "upsert", "replace", "replace_partitions"]
PEOPLE = {"operator": "operator", "reviewer1": "reviewer", "reviewer2": "reviewer", "auditor": "auditor"}
PEOPLE["analyst"] = "analyst"
COLUMNS = [
    {"name": "id", "id": "id", "logicalType": "integer", "physicalType": "int", "primaryKey": True},
    {"name": "part", "id": "part", "logicalType": "string", "required": True},
    {"name": "value", "id": "value", "logicalType": "string"},
]


class Years:
    def __init__(self, site, columns=COLUMNS, name="near", more="", **feed_settings):
        self.site, self.columns, self.name, self.more = site, copy.deepcopy(columns), name, more
        self.feed_settings = feed_settings
        self.partition_by = ["part"]
        self.sequences = dict.fromkeys(MODES, 0)
        self.configure()
        site.start(PEOPLE)

    def configure(self):
        contract = {"apiVersion": "v3.1.0", "schema": [{"name": "rows", "properties": self.columns}]}
        (self.site.root / "contract.yaml").write_text(json.dumps(contract))
        lines = [f'name = "{self.name}"', 'labels.levels = ["PUBLIC", "INTERNAL", "RESTRICTED"]']
        lines += ["review.policy_changes = false", "exports.floor = 1", self.more]
        for person, role in PEOPLE.items():
            lines += [
                f'people.{person} = {{ key = "keys/{person}.pub", roles = ["{role}"], clearance = "RESTRICTED" }}'
            ]
        has_key = any(column.get("primaryKey") for column in self.columns)
        for mode in (mode for mode in MODES if has_key or mode != "upsert"):
            lines += [f"[feeds.{mode}]", f'mode = "{mode}"', 'contract = "contract.yaml"', 'table = "lake.rows"']
            lines += ['label = "INTERNAL"', 'signers = ["operator"]', f"partition_by = {json.dumps(self.partition_by)}"]
            lines += ['watermark = "id"', *(f"{key} = {json.dumps(v)}" for key, v in self.feed_settings.items())]
        lines += ["[destinations.partner]", 'path = "outbox/partner"', 'label = "INTERNAL"']
        lines += ["[destinations.far]", 'path = "outbox/far"', 'label = "RESTRICTED"', "raw_tables = true"]
        (self.site.root / "icelock.toml").write_text("\n".join(lines) + "\n")

    def send(self, mode, rows, status=0):
        """Returns the request, or None if it has to wait."""
        self.sequences[mode] += 1
        path = self.site.root.parent / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        headers = ["--feed", mode, "--sequence", self.sequences[mode], "--label", "INTERNAL"]
        self.site.run("pack", *headers, "--key", "operator", "--out", "inbox", path)
        path.unlink()
        return next(iter(self.site.run("ingest", status=status)), None)

    def approve(self, request, status=0):
        """By as many as it needs."""
        for reviewer in ["reviewer1", "reviewer2"][: request["approvals"]["needed"]]:
            signed = ["--key", reviewer, "--reason", "fine", "--digest", request["digest"]]
            decided = self.site.run("approve", request["id"], *signed, status=status)
        return decided

    def publish(self, mode, rows):
        published = self.approve(self.send(mode, rows))
        assert published["state"] == "published"
        return published

    def ask(self, *words, status=0):
        return self.site.run(*words, "--key", "auditor", "--reason", "as agreed", status=status)

    def hold(self, name):
        return self.ask("table", "hold", "lake.rows", "--name", name, "--for", "7y")

    def alter(self):
        """Has the table follow the columns and the partitioning as they now are."""
        self.configure()
        self.site.run("ingest")
        (change,) = self.site.run("list", "--kind", "change", "--state", "pending")
        assert self.approve(change)["state"] == "published"
        return change

    def maintain(self):
        return self.site.run("table", "maintain", "lake.rows", "--keep", "0s")

    def restore(self, into):
        """Goes on in a copy, with the original gone."""
        backup, old = into.with_name(into.name + " backup"), self.site.root
        self.site.run("backup", backup)
        assert self.site.run("restore", backup, into, "--key", "auditor")["audit"]["verified"]
        for person in PEOPLE:
            shutil.copy(old / person, into)
        shutil.rmtree(old)
        self.site.root = into

    def rows(self, hold=None):
        """As PyIceberg reads them, in order of their origin."""
        table = self.site.table()
        scan = table.scan() if hold is None else table.scan(snapshot_id=table.refs()[hold].snapshot_id)
        return sorted(scan.to_arrow().to_pylist(), key=lambda row: (row["_delivery"], row["_record"]))
