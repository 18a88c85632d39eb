"""The real site: its configuration, its clock, and commands that can be made to die."""

import contextlib
import json
import os
import shlex
import shutil
import sqlite3
import subprocess
import time
from typing import NamedTuple

from conftest import BINARY

from .model import EXPORTS_EXPIRE, HIGH, KEEP, LOW, MODES, RELEASES_HOLD

TABLE = "lake.rows"
# Besides the operator and the analyst, who come and go.
PEOPLE = {
    "reviewer1": "reviewer",
    "reviewer2": "reviewer",
    "junior": "reviewer",
    "auditor": "auditor",
    "agent": "agent",
    "reader": "reader",
}
FORBIDDEN = "forbidden-word"
TIMEOUT = 300
SETTINGS = f"""name = "life"
labels.levels = ["PUBLIC", "{LOW}", "{HIGH}"]
exports.below_floor = ["metrics/open.yaml", "metrics/protected.yaml"]
maintenance = {{ keep = "{KEEP}s", max_snapshots = 4 }}
agents.agent = {{ tools = ["query_metric"], calls_per_minute = 100000, cells = 100000 }}

[destinations.partner]
path = "outbox/partner"
label = "{HIGH}"
approvals = 1
expires_after = "{EXPORTS_EXPIRE}s"
retention = "{RELEASES_HOLD}s"
"""
# The rows have no date, so the filter on the period keeps them all.
REPORT = {"name": "yearly", "destination": "partner", "purpose": "test", "period": "year", "where": ["parity<={year}"]}
REPORT["tables"] = [
    {"name": "parts", "metrics": ["n"], "by": ["part"]},
    {"name": "halves", "metrics": ["total"], "by": ["parity"], "totals": True},
]
PERSON = """
[people.{name}]
key = "keys/{name}.pub"
roles = ["{role}"]
clearance = "{clearance}"
"""
FEED = """
[feeds.{mode}]
mode = "{mode}"
contract = "contract.yaml"
table = "{table}"
label = "{rules.feed_label}"
signers = ["{rules.operator}"]
partition_by = {partition_by}
watermark = "id"
format_version = {version}
"""


class Ran(NamedTuple):
    status: int
    output: object
    errors: str

    def require(self, *statuses):
        assert self.status in statuses, f"exit status {self.status}, not {statuses}: {self.errors}{self.output or ''}"
        return self.output


class Site:
    def __init__(self, folder, log):
        self.folder = folder
        self.log = log
        self.root = folder / "a site"
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("ICELOCK_")}
        self.environment["ICELOCK_TEST_CLOCK"] = str(folder / "clock")
        # While this is set, it gives the failpoint of each command that is attempted.
        self.next_failpoint = None
        self.format_version = 2

    def start(self, design, rules):
        for name in ["keys", "metrics", "rules"]:
            (self.root / name).mkdir(parents=True)
        (self.folder / "keys").mkdir()
        self.set_clock(0)
        for person in [*PEOPLE, rules.operator, rules.analyst]:
            self.add_key(person)
        self.configure(design, rules)
        # The starter rules take longer to compile than most commands take to run.
        (self.root / "rules/starter.yar").write_text(f'rule word {{ strings: $a = "{FORBIDDEN}" condition: $a }}')
        self.run("init")

    def add_key(self, person):
        self.run("keygen", self.key(person))
        shutil.copy(f"{self.key(person)}.pub", self.root / "keys")

    def configure(self, design, rules):
        classification = {"classification": rules.pay_label} if rules.pay_label else {}
        columns = [column | classification if column["id"] == "pay" else column for column in design.columns]
        contract = {"apiVersion": "v3.1.0", "schema": [{"name": "rows", "properties": columns}]}
        (self.root / "contract.yaml").write_text(json.dumps(contract))
        sections = [SETTINGS] if rules.is_reviewed else [SETTINGS, "[review]\npolicy_changes = false\n"]
        for name, role in (PEOPLE | {rules.operator: "operator", rules.analyst: "analyst"}).items():
            clearance = LOW if name in ("junior", "reader") else HIGH
            sections.append(PERSON.format(name=name, role=role, clearance=clearance))
        partition_by = json.dumps(design.partition_by)
        shared = {"table": TABLE, "partition_by": partition_by, "rules": rules, "version": self.format_version}
        sections += [FEED.format(mode=mode, **shared) for mode in MODES]
        (self.root / "icelock.toml").write_text("".join(sections))
        self.write_metric_files(design, rules)

    def write_metric_files(self, design, rules):
        dimensions = [
            {"name": "part"},
            {"name": "value", "expr": design.name_of("value")},
            {"name": "parity", "expr": "id % 2"},
        ]
        # The protected sum has a column of its own, or its threshold would apply to the open figures too.
        files = {
            "open": (1, [{"name": "n", "agg": "count"}, {"name": "total", "agg": "sum", "expr": "amount"}]),
            "protected": (rules.min_units, [{"name": "payroll", "agg": "sum", "expr": "pay"}]),
        }
        for name, (min_units, metrics) in files.items():
            file = {"name": name, "table": TABLE, "label": rules.metric_label}
            file |= {"disclosure": {"min_units": min_units, "unit": "row"}, "dimensions": dimensions}
            file["metrics"] = metrics
            if rules.has_row_filter:
                file["row_filters"] = [{"destinations": ["partner"], "where": "part <> 'c'"}]
            if name == "open":
                file["reports"] = [REPORT]
            (self.root / f"metrics/{name}.yaml").write_text(json.dumps(file))
        if not rules.has_protected_file:
            (self.root / "metrics/protected.yaml").unlink()

    def set_clock(self, offset):
        self.log(f"  the clock's offset is {offset}")
        (self.folder / "clock").write_text(str(offset))

    def key(self, person):
        return self.folder / "keys" / person

    def signed(self, person):
        return ["--key", self.key(person), "--reason", "agreed"]

    def call(self, *words, failpoint=None):
        words = [str(word) for word in words]
        environment = self.environment | ({"ICELOCK_FAILPOINT": failpoint} if failpoint else {})
        started = time.monotonic()
        ran = subprocess.run(
            [BINARY, *words, "--json"],
            cwd=self.root,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            check=False,
        )
        milliseconds = (time.monotonic() - started) * 1000
        line = shlex.join(words).replace(str(self.folder), "..")
        self.log(f"  {line}{f' [{failpoint}]' if failpoint else ''} -> {ran.returncode} in {milliseconds:.0f} ms")
        assert "panicked" not in ran.stderr, ran.stderr
        return Ran(ran.returncode, json.loads(ran.stdout) if ran.stdout and ran.returncode >= 0 else None, ran.stderr)

    def run(self, *words, status=0):
        return self.call(*words).require(status)

    def attempt(self, *words):
        """None if a failpoint cut it short."""
        failpoint = self.next_failpoint() if self.next_failpoint else None
        ran = self.call(*words, failpoint=failpoint)
        if failpoint and ran.status == (-9 if failpoint.startswith("kill") else 3):
            return None
        return ran

    def insist(self, *words):
        """For a command that can simply be run again."""
        return self.attempt(*words) or self.call(*words)

    def open(self, id, *words):
        """Runs a command that opens the request `id`, and again if it died before it had."""
        ran = self.attempt(*words)
        if ran is None and id in self.states():
            return self.run("show", id)
        view = (ran or self.call(*words)).require(0)
        assert view["id"] == id
        return view

    def decide(self, verdict, view, reviewer="reviewer1"):
        words = [verdict, view["id"], *self.signed(reviewer), "--digest", view["digest"]]
        if ran := self.attempt(*words):
            decided = ran.require(0, 1)
            assert decided and ran.status == int(decided["state"] == "quarantined"), ran.errors
            return decided
        # A decision that had been recorded is refused the second time, and carried out all the same.
        self.call(*words).require(0, 1)
        return self.run("show", view["id"])

    def require_stopped(self, view, reasons):
        """That the request cannot be approved, for one of these reasons."""
        ran = self.call("approve", view["id"], *self.signed("reviewer1"), "--digest", view["digest"])
        ran.require(1)
        assert any(reason in ran.errors for reason in reasons), f"{ran.errors} gives none of {reasons}"

    def approve(self, view):
        """By as many as it needs. It is pending afterwards only if it has gone back to them."""
        for reviewer in ["reviewer1", "reviewer2"][: view["approvals"]["needed"]]:
            decided = self.decide("approve", view, reviewer)
        assert decided["state"] != "pending" or decided["digest"] != view["digest"], "the approvals did nothing"
        return decided

    def states(self, root=None):
        """`icelock list` would cost a process, and more with every request."""
        with contextlib.closing(sqlite3.connect((root or self.root) / "state/ledger.db")) as ledger:
            return dict(ledger.execute("SELECT id, state FROM requests"))

    def call_tool(self, name, arguments):
        """As the agent, by the Model Context Protocol on standard input and output."""
        client = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "life", "version": "1"}}
        command = [BINARY, "mcp", "--key", self.key("agent")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=self.root, env=self.environment, text=True, **pipes) as server:

            def send(**message):
                print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

            send(id=1, method="initialize", params=client)
            assert "result" in json.loads(server.stdout.readline())
            send(method="notifications/initialized")
            send(id=2, method="tools/call", params={"name": name, "arguments": arguments})
            answer = json.loads(server.stdout.readline())["result"]["structuredContent"]
        self.log(f"  mcp {name} {json.dumps(arguments)} -> {answer.get('error', 'answered')}")
        return answer
