"""Sites that are driven through the real binary, and read with tools that we did not write."""

import collections
import json
import os
import shutil
import subprocess
from pathlib import Path

from servers import wait_for

ROOT = Path(__file__).parents[2]
BINARY = Path(os.environ.get("ICELOCK_BINARY", ROOT / "target/debug/icelock")).resolve()
PEOPLE = {"operator": "operator", "reviewer1": "reviewer", "reviewer2": "reviewer"}
PEOPLE |= {"analyst": "analyst", "auditor": "auditor", "reader": "reader"}
COLUMNS = [
    {"name": "id", "logicalType": "integer", "primaryKey": True},
    {"name": "part", "logicalType": "string", "required": True},
    {"name": "value", "logicalType": "string"},
]
METRICS = {"name": "m", "table": "lake.rows", "label": "INTERNAL", "disclosure": {"min_units": 3, "unit": "row"}}
METRICS |= {"dimensions": [{"name": "part"}], "metrics": [{"name": "n", "agg": "count"}]}
REFUSED, MISCONFIGURED, FAULT = 1, 2, 3


def rows(first, count=6, value="v"):
    # A partition's value goes into the names of its files, which S3's signatures have to escape.
    return [{"id": key, "part": ["a", "b é+/%"][key % 2], "value": value} for key in range(first, first + count)]


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, default=str)


class Site:
    """Embedded until `settings["storage"]` is filled. Its commands have no environment but `environment`."""

    def __init__(self, folder):
        self.folder, self.root = folder, folder / "a site"
        self.root.mkdir(parents=True)
        self.environment = {"PATH": os.defpath, "HOME": str(folder), "AWS_EC2_METADATA_DISABLED": "true"}
        self.wrapper = []
        self.contract = {"name": "rows", "properties": COLUMNS}
        self.metrics = [METRICS]
        self.settings = {
            "name": "enclave",
            "labels": {"levels": ["PUBLIC", "INTERNAL", "RESTRICTED"]},
            "people": {
                person: {"key": f"keys/{person}.pub", "roles": [role], "clearance": "RESTRICTED"}
                for person, role in PEOPLE.items()
            },
            "destinations": {"partner": {"path": "outbox/partner", "label": "INTERNAL"}},
            "review": {"policy_changes": False},
            "exports": {"floor": 1},
            "feeds": {},
        }
        self.add_feed("rows", "lake.rows")
        self.sequences = collections.Counter()
        self.output = ""
        self.running = []
        (self.root / "keys").mkdir()
        for person in PEOPLE:
            self.run("keygen", person)
            shutil.copy(self.root / f"{person}.pub", self.root / "keys")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for running in self.running:
            running.kill()
            print(f"-- {running.log.name}\n{running.log.read_text()[-4000:]}")

    @property
    def storage(self):
        return self.settings.setdefault("storage", {})

    def add_feed(self, name, table, **more):
        feed = {"contract": "contract.yaml", "table": table, "label": "INTERNAL", "signers": ["operator"]}
        self.settings["feeds"][name] = feed | {"partition_by": ["part"]} | more

    def configure(self):
        (self.root / "contract.yaml").write_text(json.dumps({"apiVersion": "v3.1.0", "schema": [self.contract]}))
        (self.root / "metrics").mkdir(exist_ok=True)
        for file in self.metrics:
            (self.root / f"metrics/{file['name']}.yaml").write_text(json.dumps(file))
        (self.root / "icelock.toml").write_text("".join(f"{key} = {toml(v)}\n" for key, v in self.settings.items()))
        return self

    def init(self):
        self.configure().run("init")
        return self

    def secret(self, name, content):
        """A file outside the site, which ends in a newline as an editor leaves it."""
        draft = self.folder / "draft"
        draft.touch(0o600)
        draft.write_text(content + "\n")
        return draft.replace(self.folder / name)

    def attempt(self, *arguments, **environment):
        command = [*self.wrapper, BINARY, *map(str, arguments), "--json"]
        options = {"cwd": self.root, "env": self.environment | environment, "stdin": subprocess.DEVNULL}
        ran = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
        self.output += ran.stdout + ran.stderr
        return ran

    def run(self, *arguments, status=0, **environment):
        ran = self.attempt(*arguments, **environment)
        assert ran.returncode == status, f"{arguments}: {ran.stderr or ran.stdout}"
        return json.loads(ran.stdout) if ran.stdout else None

    def fails(self, *arguments, status=(REFUSED, MISCONFIGURED, FAULT), **environment):
        """What it says."""
        ran = self.attempt(*arguments, **environment)
        assert ran.returncode in (status if isinstance(status, tuple) else [status]), f"{arguments}: {ran.stderr}"
        return ran.stderr

    def start(self, *arguments, **environment):
        log = self.folder / f"{arguments[0]}-{len(self.running)}.log"
        self.running.append(Running([BINARY, *arguments], self.root, self.environment | environment, log))
        return self.running[-1]

    def serve(self, **environment):
        worker = self.start("serve", "--listen", "127.0.0.1:0", "--json", **environment)
        worker.wait_for(lambda: "Watching" in worker.log.read_text(), "serve to start")
        return worker

    def pack(self, records, feed="rows", out="inbox", key="operator"):
        self.sequences[feed] += 1
        path = self.folder / "rows.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        headers = ["--feed", feed, "--sequence", self.sequences[feed], "--label", "INTERNAL"]
        return self.run("pack", *headers, "--key", key, "--out", out, path)

    def stage(self, records, feed="rows"):
        self.pack(records, feed)
        (request,) = self.run("ingest")
        assert request["state"] == "pending", request
        return request["id"]

    def approve(self, request):
        """By as many as it needs."""
        for reviewer in ["reviewer1", "reviewer2"]:
            decided = self.run("approve", request, "--key", reviewer, "--reason", "fine")
            if decided["state"] != "pending":
                break
        assert decided["state"] in ("published", "released"), decided
        return decided

    def publish(self, records, feed="rows"):
        return self.approve(self.stage(records, feed))

    def export(self, *question):
        """As a reviewer sees it."""
        asked = self.run("export", *question, "--to", "partner", "--purpose", "test", "--key", "analyst")
        return self.run("show", asked["id"], "--key", "reviewer1")

    def as_auditor(self, *words):
        return self.run(*words, "--key", "auditor", "--reason", "as agreed")

    def states(self):
        return {request["id"]: request["state"] for request in self.run("list")}

    def events(self, event):
        """How often each request has it on the ledger."""
        return collections.Counter(entry["request"] for entry in self.run("audit", "search", "--event", event))

    def doctor(self, status=0, **environment):
        return {check["name"]: check for check in self.run("doctor", status=status, **environment)["checks"]}

    def verify(self):
        assert self.run("audit", "verify")["verified"]

    def exercise(self):
        """Reads, writes, lists and deletes a table's files. Leaves the ids 0 to 11 on main."""
        self.publish(rows(0))
        self.publish(rows(6))
        self.run("reject", self.stage(rows(12)), "--key", "reviewer1", "--reason", "not wanted")
        self.run("table", "maintain", "--keep", "0s")
        export = self.export("n", "--by", "part")
        assert [count for _, count in export["export"]["result"]["rows"]] == ["6", "6"]
        self.approve(export["id"])
        assert self.events("published") == {"I-1": 1, "I-2": 1}
        self.verify()


class Running:
    def __init__(self, command, folder, environment, log):
        self.log = log
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.process = subprocess.Popen(command, cwd=folder, env=environment, **streams)

    def wait_for(self, condition, what):
        def holds():
            has_ended = self.process.poll() is not None
            result = condition()
            assert result or not has_ended, f"it ended before {what}:\n{self.log.read_text()}"
            return result

        return wait_for(holds, what)

    def verdicts(self):
        lines = self.log.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]

    def wait_for_verdicts(self, count):
        self.wait_for(lambda: len(self.verdicts()) >= count, f"{count} verdicts")

    def kill(self):
        self.process.kill()
        self.process.wait()


def ids(table, ref="main"):
    """As PyIceberg reads them."""
    return sorted(table.scan(snapshot_id=table.refs()[ref].snapshot_id).to_arrow()["id"].to_pylist())
