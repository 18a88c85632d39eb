"""Kills icelock under concurrent deliveries and decisions, and compares the tables with what was approved.

usage: ICELOCK_BINARY=PATH python tests/interop/soak.py [KILLS [SEED]]

The seed fixes the deliveries, the decisions and the delays. It cannot fix what a process has reached by then.
"""

import collections
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conftest import BINARY, Site

# The last two correct one row of their first delivery each time, which takes a delete file.
FEEDS = {
    "first": "",
    "second": "",
    "deletes": 'mode = "upsert"\n',
    "vectors": 'mode = "upsert"\nformat_version = 3\n',
}
COLUMNS = [{"name": "id", "logicalType": "integer", "primaryKey": True}, {"name": "part", "logicalType": "string"}]
COLUMNS += [{"name": "sequence", "logicalType": "integer"}]
SETTINGS = """name = "soak"
labels.levels = ["INTERNAL"]
people.operator = { key = "keys/operator.pub", roles = ["operator"], clearance = "INTERNAL" }
people.reviewer1 = { key = "keys/reviewer1.pub", roles = ["reviewer"], clearance = "INTERNAL" }
"""
FEED = """[feeds.{0}]
contract = "contract.yaml"
table = "lake.{0}"
label = "INTERNAL"
signers = ["operator"]
partition_by = ["part"]
{1}"""
ROWS = 4
FIRST_ROWS = 2000
MOST_OPEN = 4


class Soak:
    def __init__(self, root, kills, seed):
        self.site, self.wanted, self.seed = Site(root), kills, seed
        (root / "icelock.toml").write_text(SETTINGS + "".join(FEED.format(*feed) for feed in FEEDS.items()))
        contract = {"apiVersion": "v3.1.0", "schema": [{"name": "rows", "properties": COLUMNS}]}
        (root / "contract.yaml").write_text(json.dumps(contract))
        self.site.start(["operator", "reviewer1"])
        self.kills, self.lock, self.is_over = collections.Counter(), threading.Lock(), threading.Event()
        self.sent = dict.fromkeys(FEEDS, 0)
        # About how long each command takes, so that kills fall anywhere in it.
        self.lengths = collections.defaultdict(lambda: 0.1)

    def verdict(self, feed, sequence):
        if sequence == 1:
            return "approve"
        return "reject" if random.Random(f"{self.seed} {feed} {sequence}").random() < 0.25 else "approve"

    def keys(self, feed, sequence):
        if not FEEDS[feed]:
            return range(sequence * ROWS, (sequence + 1) * ROWS)
        return range(FIRST_ROWS) if sequence == 1 else [sequence]

    def attack(self, chance, *words):
        """Only a kill that met a living process counts."""
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        process, name = subprocess.Popen([BINARY, *words], cwd=self.site.root, **streams), words[0]
        try:
            _, said = process.communicate(timeout=chance.uniform(0, 1.5) * self.lengths[name])
        except subprocess.TimeoutExpired:
            process.kill()
            _, said = process.communicate()
        # Another process may have decided it first.
        assert process.returncode in ([0, -9, 1] if name in ("approve", "reject") else [0, -9]), (words, said)
        with self.lock:
            self.kills[name] += process.returncode == -9
            self.lengths[name] *= 1.05 if process.returncode == -9 else 0.9
            if self.kills.total() >= self.wanted:
                self.is_over.set()

    def send(self, chance):
        requests = self.site.run("list")
        if sum(self.sent.values()) - sum(r["state"] in ("published", "rejected") for r in requests) >= MOST_OPEN:
            return time.sleep(0.1)
        self.pack(chance.choice(list(FEEDS)))

    def pack(self, feed):
        self.sent[feed] += 1
        sequence, path = self.sent[feed], self.site.root / "rows.csv"
        lines = (f"{key},{'ab'[key % 2]},{sequence}\n" for key in self.keys(feed, sequence))
        path.write_text("id,part,sequence\n" + "".join(lines))
        headers = ["--feed", feed, "--sequence", self.sent[feed], "--label", "INTERNAL"]
        self.site.run("pack", *headers, "--key", "operator", "--out", "inbox", path)

    def watch(self, chance):
        words = chance.choices([["ingest"], ["table", "maintain", "--keep", "0s"], None], [6, 1, 1])[0]
        # `serve` never ends by itself, so it is given the time of a pass.
        self.lengths["serve"] = self.lengths["ingest"] * 2
        self.attack(chance, *(words or ["serve", "--listen", "127.0.0.1:0"]))

    def decisions(self):
        for request in self.site.run("list", "--state", "pending"):
            verdict = self.verdict(request["feed"], request["sequence"])
            yield verdict, request["id"], "--key", "reviewer1", "--reason", "soak"

    def decide(self, chance):
        decisions = list(self.decisions())
        return self.attack(chance, *chance.choice(decisions)) if decisions else time.sleep(0.05)

    def run(self):
        def repeat(numbered):
            number, step = numbered
            chance = random.Random(f"{self.seed} {number}")
            try:
                while not self.is_over.is_set():
                    step(chance)
            finally:
                self.is_over.set()

        for feed in FEEDS:
            self.pack(feed)
        self.finish()
        steps = [self.send, self.watch, self.decide, self.decide]
        with ThreadPoolExecutor(len(steps)) as pool:
            list(pool.map(repeat, enumerate(steps)))
        self.finish()
        self.site.run("table", "maintain", "--keep", "0s")
        return self.compare()

    def finish(self):
        self.site.run("ingest")
        for decision in self.decisions():
            self.site.run(*decision)

    def compare(self):
        site, ends = self.site, {"approve": "published", "reject": "rejected"}
        sent = [(feed, sequence) for feed in sorted(FEEDS) for sequence in range(1, self.sent[feed] + 1)]
        requests = site.run("list")
        found = sorted((request["feed"], request["sequence"], request["state"]) for request in requests)
        assert found == [(*delivery, ends[self.verdict(*delivery)]) for delivery in sent]
        for feed in FEEDS:
            table = site.table(f"lake.{feed}")
            own = [request for request in requests if (request["feed"], request["state"]) == (feed, "published")]
            rows = sorted((row["id"], row["_delivery"]) for row in table.scan().to_arrow().to_pylist())
            own.sort(key=lambda request: request["sequence"])
            assert rows == sorted({key: r["id"] for r in own for key in self.keys(feed, r["sequence"])}.items())
            assert set(table.refs()) <= {"main"}
            read = {task.file.file_path.removeprefix("file://") for task in table.scan().plan_files()}
            assert read == set(map(str, site.root.glob(f"state/warehouse/lake/{feed}/data/*/*")))
        assert site.run("audit", "verify")["verified"]
        left = [site.root.rglob("*.part"), *(site.root.glob(f"{name}/*") for name in ["inbox", "state/scratch"])]
        assert [path for paths in left for path in paths] == []
        return collections.Counter(request["state"] for request in requests)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder), *map(int, sys.argv[1:] + ["1000", "1"][len(sys.argv) - 1 :]))
        print(f"The tables are what was approved. Deliveries: {dict(soak.run())}. Kills: {dict(soak.kills)}.")
