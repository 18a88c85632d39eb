"""Sites that are driven through the real binary, and read with tools that we did not write."""

import gzip
import json
import os
import shutil
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from partner_tools import keyring
from pyiceberg.catalog.sql import SqlCatalog

ROOT = Path(__file__).parents[2]
BINARY = Path(os.environ.get("ICELOCK_BINARY", ROOT / "target/debug/icelock")).resolve()
SETTINGS = """
name = "interop"
labels.levels = ["PUBLIC", "INTERNAL", "RESTRICTED"]
review.policy_changes = false
people.operator = {{ key = "keys/operator.pub", roles = ["operator"], clearance = "INTERNAL" }}
people.reviewer1 = {{ key = "keys/reviewer1.pub", roles = ["reviewer"], clearance = "INTERNAL" }}

[feeds.feed]
contract = "contract.yaml"
table = "lake.rows"
label = "INTERNAL"
signers = ["operator"]
partition_by = {partition_by}
allow_repeats = true
"""


class Site:
    def __init__(self, root):
        self.root = root
        self.sequence = 0

    def run(self, *arguments, status=0):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("ICELOCK_")}
        command = [BINARY, *map(str, arguments), "--json"]
        ran = subprocess.run(command, cwd=self.root, env=environment, capture_output=True, text=True, check=False)
        assert ran.returncode == status, ran.stderr
        return json.loads(ran.stdout) if ran.stdout else ran.stderr

    def start(self, people):
        (self.root / "keys").mkdir()
        for person in people:
            self.run("keygen", person)
            shutil.copy(self.root / f"{person}.pub", self.root / "keys")
        self.run("init")
        return self

    def declare(self, properties, partition_by=()):
        contract = {"apiVersion": "v3.1.0", "schema": [{"name": "rows", "properties": properties}]}
        return self.declare_as(json.dumps(contract), partition_by)

    def declare_as(self, contract, partition_by=()):
        (self.root / "contract.yaml").write_text(contract)
        (self.root / "icelock.toml").write_text(SETTINGS.format(partition_by=json.dumps(list(partition_by))))
        return self.start(["operator", "reviewer1"])

    def deliver(self, path, feed="feed", status=0):
        self.sequence += 1
        headers = ["--feed", feed, "--sequence", self.sequence, "--label", "INTERNAL"]
        self.run("pack", *headers, "--key", "operator", "--out", "inbox", path)
        return self.run("ingest", status=status)[0]

    def decide(self, verdict, request, reviewer="reviewer1"):
        return self.run(verdict, request["id"], "--key", reviewer, "--reason", "as agreed")

    def ask(self, *question):
        """As `analyst`. Returns the export as the administrator sees it."""
        asked = self.run("export", *question, "--to", "partner", "--purpose", "test", "--key", "analyst")
        return self.run("show", asked["id"])

    def stored(self):
        """Main's files as pyarrow reads them. PyIceberg turns a null list or map of structs into an empty one."""
        paths = [task.file.file_path.removeprefix("file://") for task in self.table().scan().plan_files()]
        return pa.concat_tables(map(pq.read_table, paths)).sort_by("_record")

    def table(self, name="lake.rows"):
        return SqlCatalog("icelock", uri=f"sqlite:///{self.root}/state/catalog.db").load_table(name)


@pytest.fixture
def site(tmp_path):
    root = tmp_path / "a site"
    root.mkdir()
    return Site(root)


@pytest.fixture
def gate(tmp_path):
    from partner_site import PartnerSite

    return PartnerSite(tmp_path / "a site")


@pytest.fixture
def lake(tmp_path):
    from reader_site import ReaderSite

    return ReaderSite(tmp_path / "a site")


@pytest.fixture
def files(tmp_path):
    from file_site import FileSite

    return FileSite(tmp_path / "a site")


@pytest.fixture
def gpg():
    with keyring() as ring:
        yield ring


@pytest.fixture
def shared():
    return Path(os.environ.get("ICELOCK_TEST_DATA") or lacking("ICELOCK_TEST_DATA"))


def lacking(what):
    assert "ICELOCK_TEST_STRICT" not in os.environ, f"{what} is missing"
    pytest.skip(f"{what} is missing")


@pytest.fixture
def flights(site, shared):
    """January and March are published, out of order. February is pending."""
    shutil.copytree(ROOT / "examples/flights", site.root, dirs_exist_ok=True)
    with (site.root / "icelock.toml").open("a") as settings:
        settings.write("\n[review]\npolicy_changes = false\n")
    site.start(["operator", "reviewer1", "reviewer2", "analyst", "auditor"])
    requests = []
    for month in (1, 2, 3):
        packed = shared / f"data/flights-2013-0{month}.csv.gz"
        (site.root / f"{month}.csv").write_bytes(gzip.decompress(packed.read_bytes()))
        requests.append(site.deliver(f"{month}.csv", feed="flights"))
    assert site.table("aviation.flights").scan().to_arrow().num_rows == 0
    site.decide("approve", requests[2])
    site.decide("approve", requests[0])
    return requests


def sent(site, *months):
    options = pyarrow.csv.ConvertOptions(null_values=["NA"], strings_can_be_null=True)
    return pa.concat_tables(
        pyarrow.csv.read_csv(site.root / f"{month}.csv", convert_options=options) for month in months
    )
