"""The life of files that come in and go out, and of a table that a second site follows."""

import itertools
import random
import shutil

from conftest import Site
from file_site import FileSite, model, tree
from partner_site import csv

from .partner import Insisting


class Life(Insisting):
    def __init__(self, folder, seed, log):
        self.folder, self.log = folder, log
        self.chance = random.Random(seed)
        self.numbers = itertools.count(100)
        # The files of each delivery and of each submission's latest version, and the state of each.
        self.files, self.states = {}, {}
        # The files for which a reviewer has asked for a change, by request.
        self.disputed = {}
        self.released = []

        self.site = site = FileSite(folder / "a site")
        far = {"path": "outbox/far", "label": "RESTRICTED", "raw_tables": True, "feed": "orders"}
        site.settings["destinations"]["far"] = far
        site.start(mode="upsert").add_feed("models", ["safetensors", "text"], folder="models", match="*.safetensors")
        self.far = FileSite(folder / "far site")
        self.far.set_key((site.root / "keys/site.pub").read_bytes())
        self.far.configure(label="RESTRICTED")
        self.row_deliveries = []

    def in_state(self, kind, *states):
        return [id for id, state in self.states.items() if id.startswith(kind) and state in states]

    def newest(self, kind):
        return self.site.run("list", "--kind", kind, "--limit", "1")[0]

    def change(self, *words):
        assert self.decide("approve", self.site.ask(*words))["state"] == "published"

    def deliver(self):
        number = next(self.numbers)
        files = {"m.safetensors": model(note=f"only-in-{number}."), "docs/card.txt": b"The same each time.\n"}
        is_sound = self.chance.random() < 0.8
        if not is_sound:
            files["m.safetensors"] += b"tail"
        self.site.pack("models", [self.site.write(files)], "--out", "inbox")
        self.insist("ingest")
        id = self.newest("import")["id"]
        self.files[id], self.states[id] = files, "pending" if is_sound else "quarantined"

    def decide_delivery(self):
        id, verdict = (
            self.chance.choice(self.in_state("I", "pending")),
            self.chance.choice(["approve"] * 3 + ["reject"]),
        )
        self.decide(verdict, self.site.run("show", id))
        self.states[id] = "published" if verdict == "approve" else "rejected"

    def retract(self):
        id = self.chance.choice(self.in_state("I", "published"))
        self.change("retract", id)
        self.states[id] = "retracted"

    def purge(self):
        id = self.chance.choice(self.purgeable())
        self.change("purge", id)
        self.states[id] = "purged"
        assert not any(self.files[id]["m.safetensors"] in content for content in tree(self.site.root).values())

    def purgeable(self):
        return self.in_state("I", "pending", "published", "retracted", "quarantined", "rejected")

    def new_tables(self, *names):
        return {name: csv("ward,stays", f"north,{next(self.numbers)}") for name in names}

    def submit(self):
        files = self.new_tables("a.csv", "b.csv")
        id = self.site.submit(files)["id"]
        self.files[id], self.states[id], self.disputed[id] = files, "pending", set()

    def send_back(self):
        id, name = self.chance.choice(self.in_state("E", "pending")), self.chance.choice(["a.csv", "b.csv"])
        digest = self.site.run("show", id)["digest"]
        self.insist("vote", id, name, "--change", "again", "--digest", digest, "--key", "reviewer1")
        self.insist("return", id, "--reason", "see the vote", "--key", "reviewer1")
        self.disputed[id].add(name)
        self.states[id] = "returned"

    def revise(self):
        id, name = self.chance.choice(self.in_state("E", "returned")), self.chance.choice(["a.csv", "b.csv"])
        files = self.new_tables(name)
        path = self.site.write(files) / name
        self.insist("submit", path, "--revises", id, "--key", "analyst")
        self.files[id] |= files
        self.disputed[id].discard(name)
        self.states[id] = "pending"

    def release(self):
        id = self.chance.choice(self.in_state("E", "pending"))
        self.decide("approve", self.site.run("show", id))
        if not self.disputed[id]:
            self.states[id] = "released"
            self.released += self.files[id].values()

    def change_rows(self):
        if self.row_deliveries and self.chance.random() < 0.3:
            self.change("retract", self.row_deliveries.pop())
            return
        keys = self.chance.sample(range(1, 9), 3)
        self.row_deliveries.append(self.site.publish(*(f"{key},north,card,{next(self.numbers)}" for key in keys))["id"])

    def transfer(self):
        self.change_rows()
        words = ["table", "export", "sales.orders", "--to", "far", "--purpose", "to follow", "--key", "auditor"]
        if "have not changed" in self.site.attempt(*words).stderr:
            return
        release = self.decide("approve", self.newest("export"))
        self.far.put(
            {path.name: path.read_bytes() for path in self.site.root.glob(f"outbox/far/*-{release['sequence']:06}.*")}
        )
        near, self.site = self.site, self.far
        self.insist("ingest")
        assert self.decide("approve", self.newest("import"))["state"] == "published"
        self.site = near
        assert self.far.rows("sales.orders", "id", "note") == near.rows("sales.orders", "id", "note")
        self.far.verify()

    def maintain(self):
        self.insist("table", "maintain", "--keep", "0s")

    def lose_listing(self):
        paths = sorted(task.file.file_path for task in self.site.table("files.models").scan().plan_files())
        (self.site.root / paths[0].removeprefix("file://")).unlink()
        self.change("table", "repair", "files.models")

    def restore(self):
        self.insist("backup", self.folder / "backup")
        words = ["restore", "backup", "restored", "--key", self.site.root / "auditor"]
        assert Site(self.folder).run(*words)["audit"]["verified"]
        shutil.rmtree(self.folder / "restored")

    def weights(self):
        published, submitted = bool(self.in_state("I", "published")), len(self.in_state("E", "pending"))
        return {
            self.deliver: 6,
            self.decide_delivery: 6 * len(self.in_state("I", "pending")),
            self.retract: 2 * published,
            self.purge: 2 * bool(self.purgeable()),
            self.submit: 4,
            self.send_back: 3 * submitted,
            self.revise: 8 * len(self.in_state("E", "returned")),
            self.release: 3 * submitted,
            self.change_rows: 1,
            self.transfer: 4,
            self.maintain: 2,
            self.lose_listing: 1 * published,
            self.restore: 1,
        }

    def check(self):
        site = self.site
        assert self.states.items() <= {request["id"]: request["state"] for request in site.run("list")}.items()
        published = self.in_state("I", "published")
        expected = {f"{id}/{name}": content for id in published for name, content in self.files[id].items()}
        assert tree(site.root / "models") == expected
        if published:
            latest = published[-1]
            assert tree(site.root / "models/latest") == site.fetched({"id": latest}) == self.files[latest]
            assert sorted("/".join(row) for row in site.rows("files.models", "_delivery", "name")) == sorted(expected)
        left = [content for name, content in tree(site.root / "outbox/journal").items() if name.endswith(".csv")]
        assert sorted(left) == sorted(self.released)
        assert site.inbox() == []
        site.verify()


def live(folder, seed, steps, log):
    Life(folder, seed, log).live(steps)
