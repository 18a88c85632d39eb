"""A site whose partner sends files without a manifest, and whose settings a test changes as it goes."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import zipfile

from conftest import BINARY, Site
from partner_tools import ssh_keygen, ssh_sign

STAFF = {"reviewer1": "reviewer", "reviewer2": "reviewer", "auditor": "auditor", "analyst": "analyst"}
FORBIDDEN = "forbidden-word"
ORDERS = {
    "name": "orders",
    "properties": [
        {"name": "id", "logicalType": "integer", "primaryKey": True},
        {"name": "amount", "logicalType": "integer", "required": True, "logicalTypeOptions": {"minimum": 0}},
        {"name": "note", "logicalType": "string"},
    ],
}


def orders(first=1, count=3):
    return csv("id,amount,note", *(f"{id},{id * 10},plain" for id in range(first, first + count)))


def csv(*lines):
    return "".join(f"{line}\n" for line in lines).encode()


def zipped(files):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
        for name, content in files.items():
            writer.writestr(name, content)
    return archive.getvalue()


def toml(value):
    if isinstance(value, dict):
        entries = (f"{key} = {toml(item)}" for key, item in value.items() if item is not None)
        return "{ " + ", ".join(entries) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value)


def messages(request, severity="error"):
    return "\n".join(finding["message"] for finding in request["findings"] if finding["severity"] == severity)


class PartnerSite(Site):
    """The partner has an OpenSSH key until `set_key` gives it another."""

    def __init__(self, root):
        super().__init__(root)
        for folder in ["keys", "rules"]:
            (root / folder).mkdir(parents=True)
        # The starter rules take longer to compile than most commands take to run.
        (root / "rules/starter.yar").write_text(f'rule word {{ strings: $a = "{FORBIDDEN}" condition: $a }}')
        people = {}
        for name, role in (STAFF | {"partner": "operator"}).items():
            (root / f"keys/{name}.pub").write_bytes(ssh_keygen(root / name))
            people[name] = {"key": f"keys/{name}.pub", "roles": [role], "clearance": "RESTRICTED"}
        self.objects = [json.loads(json.dumps(ORDERS))]
        self.feed = {"contract": "contract.yaml", "table": "sales.orders", "signers": ["partner"]}
        self.feed |= {"label": "INTERNAL", "default_label": "INTERNAL"}
        self.settings = {
            "name": "partners",
            "labels": {"levels": ["PUBLIC", "INTERNAL", "RESTRICTED"]},
            "inbox": {"quiet_time": "0s"},
            "review": {"policy_changes": False},
            "people": people,
            "feeds": {"orders": self.feed},
            "destinations": {"out": {"path": "outbox/out", "label": "RESTRICTED", "approvals": 1}},
        }

    def configure(self, status=0, **feed):
        self.feed |= feed
        (self.root / "contract.yaml").write_text(json.dumps({"apiVersion": "v3.1.0", "schema": self.objects}))
        (self.root / "icelock.toml").write_text("".join(f"{key} = {toml(v)}\n" for key, v in self.settings.items()))
        return self.run("init", status=status)

    def set_key(self, content, **settings):
        (self.root / "keys/partner.pub").write_bytes(content)
        self.settings["people"]["partner"] |= settings

    def put(self, files):
        for name, content in files.items():
            (self.root / "inbox" / name).parent.mkdir(exist_ok=True)
            (self.root / "inbox" / name).write_bytes(content)

    def signed(self, name, content):
        return {name: content, f"{name}.sig": ssh_sign(self.root / "partner", content)}

    def with_manifest(self, files, *headers):
        self.sequence += 1
        lines = [f"# {header}" for header in ["Feed: orders", f"Sequence: {self.sequence}", *headers]]
        lines += [f"{hashlib.sha256(content).hexdigest()}  {name}" for name, content in files.items()]
        return files | self.signed(f"{self.sequence}.sha256", csv(*lines))

    def receive(self, files, state="pending"):
        """Returns the whole view of the one request that the files make."""
        self.put(files)
        (request,) = self.run("ingest", status=int(state == "quarantined"))
        assert request["state"] == state, request["findings"]
        assert state == "checking" or self.inbox() == []
        return self.run("show", request["id"])

    def send(self, content, name="orders.csv", state="pending"):
        return self.receive(self.signed(name, content), state)

    def refuses(self, files, cause):
        """That the files are quarantined for this cause, and kept as they came."""
        request = self.receive(files, "quarantined")
        assert cause in messages(request)
        assert all(self.vault_has(content) for content in files.values())
        return request

    def approve(self, request, state="published"):
        for reviewer in ["reviewer1", "reviewer2"][: request["approvals"]["needed"]]:
            words = ["--key", reviewer, "--reason", "fine", "--digest", request["digest"]]
            decided = self.run("approve", request["id"], *words, status=int(state == "quarantined"))
        assert decided["state"] == state, decided["findings"]
        return decided

    def change(self, *words):
        return self.approve(self.run(*words, "--key", "auditor", "--reason", "needed"))

    def approve_edit(self):
        (change,) = self.run("list", "--kind", "change", "--state", "pending")
        return self.approve(change)

    def rows(self, name="sales.orders", *columns):
        table = self.table(name).scan().to_arrow()
        columns = columns or [column for column in table.column_names if not column.startswith("_")]
        return sorted((tuple(row.values()) for row in table.select(columns).to_pylist()), key=repr)

    def inbox(self):
        return sorted(path.name for path in (self.root / "inbox").rglob("*") if path.is_file())

    def vault_has(self, content):
        digest = hashlib.sha256(content).hexdigest()
        return (self.root / "state/vault" / digest[:2] / digest).exists()

    def holders_of(self, word):
        """The files of the site's state that have this word as it is."""
        files = [path for path in (self.root / "state").rglob("*") if path.is_file()]
        return [path for path in files if word.encode() in path.read_bytes()]

    def attempt(self, *words, **environment):
        own = {key: value for key, value in os.environ.items() if not key.startswith("ICELOCK_")}
        options = {"cwd": self.root, "env": own | environment, "stdin": subprocess.DEVNULL}
        return subprocess.run([BINARY, *map(str, words)], capture_output=True, text=True, check=False, **options)

    def text(self, *words, **environment):
        ran = self.attempt(*words, **environment)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    def release(self, *words):
        """Returns the files that a receipt or a report puts into the outbox, by their names."""
        before = set((self.root / "outbox").rglob("*.*"))
        self.approve(self.run(*words, "--to", "out", "--purpose", "asked for", "--key", "auditor"), "released")
        return {path.name: path.read_bytes() for path in set((self.root / "outbox").rglob("*.*")) - before}

    def evidence(self, request):
        """Returns the evidence's folder, and what `verify` says of it away from the site."""
        folder = self.root.parent / f"evidence of {request['id']}"
        self.run("audit", "evidence", request["id"], "--out", folder, "--key", "auditor")
        shutil.copy(self.root / "keys/site.pub", self.root.parent)
        (manifest,) = Site(self.root.parent).run("verify", folder, "--signer", "site.pub")["manifests"]
        return folder, manifest["evidence"]

    def verify(self):
        assert self.run("audit", "verify")["verified"]

    def each_kill(self, *words):
        """Runs a command from the site's present state, killed at each of its writes in turn."""
        saved = self.root.parent / "saved"
        shutil.copytree(self.root, saved)
        for point in range(1, 1000):
            ran = self.attempt(*words, ICELOCK_FAILPOINT=f"kill {point}")
            if ran.returncode != -9:
                assert point > 5 and ran.returncode == 0, ran.stderr
                break
            yield point
            shutil.rmtree(self.root)
            shutil.copytree(saved, self.root)
        shutil.rmtree(saved)
