"""The life of a partner's feed: related tables, a stream of changes and a few bad rows, sent in every way."""

import itertools
import random
import shutil
from dataclasses import dataclass, field

from conftest import Site
from partner_site import PartnerSite, csv, zipped
from partner_tools import age_encrypt, age_keygen, keyring

KILLS = 0.25
CUSTOMERS = [
    {"name": "id", "logicalType": "integer", "primaryKey": True},
    {"name": "op", "logicalType": "string", "required": True},
    {"name": "lsn", "logicalType": "integer", "required": True},
    {"name": "name", "logicalType": "string", "required": True},
]
ORDERS = [
    {"name": "id", "logicalType": "integer", "primaryKey": True},
    {"name": "customer", "logicalType": "integer", "relationships": [{"to": "customers.id"}]},
    {"name": "amount", "logicalType": "integer", "required": True},
]


@dataclass
class Delivery:
    # Rows of each table. A change has a region only if its file has that column.
    changes: list
    orders: list
    # While it is pending: the request as its reviewers saw it, and the orders that were not set aside.
    view: dict = field(default_factory=dict)
    accepted: list = field(default_factory=list)


class Insisting:
    """A life whose commands may be killed. It has `site`, `chance`, `log`, `weights` and `check`."""

    def insist(self, *words):
        """Runs a command that can simply be run again, after it may have been killed."""
        if self.chance.random() < KILLS:
            failpoint = f"kill {self.chance.randint(1, self.chance.choice([15, 40, 80]))}"
            ran = self.site.attempt(*words, ICELOCK_FAILPOINT=failpoint)
            self.log(f"  {words} [{failpoint}] -> {ran.returncode}")
            if ran.returncode != -9:
                assert ran.returncode in (0, 1), ran.stderr
                return
        ran = self.site.attempt(*words)
        self.log(f"  {words} -> {ran.returncode}")
        assert ran.returncode in (0, 1), ran.stderr

    def decide(self, verdict, view):
        for reviewer in ["reviewer1", "reviewer2"][: view["approvals"]["needed"] if verdict == "approve" else 1]:
            self.insist(verdict, view["id"], "--key", reviewer, "--reason", "agreed", "--digest", view["digest"])
        self.insist("ingest")
        return self.site.run("show", view["id"])

    def live(self, steps):
        for number in range(1, steps + 1):
            possible = self.weights()
            (step,) = self.chance.choices(list(possible), list(possible.values()))
            self.log(f"step {number}: {step.__name__}")
            step()
            self.check()


class Life(Insisting):
    def __init__(self, folder, seed, log, gpg):
        self.folder, self.log, self.gpg = folder, log, gpg
        self.chance = random.Random(seed)
        self.numbers = itertools.count(1)
        self.deliveries, self.states = {}, {}
        # The rows of main by their keys, each with the delivery that brought it.
        self.customers, self.orders = {}, {}
        self.has_region = self.has_purged = False
        self.lack_originals = set()

        self.site = site = PartnerSite(folder / "a site")
        site.set_key(gpg.public(gpg.generate("partner")))
        gpg.generate("site", usage="cert")
        gpg.add_subkey("site", "cv25519", "encr")
        (site.root / "site.asc").write_bytes(gpg.secret("site"))
        self.recipient = age_keygen(site.root / "site.age")
        site.settings["decryption"] = {"keys": ["site.asc", "site.age"]}
        site.settings["maintenance"] = {"dropped": "0s"}
        site.objects = [{"name": "customers", "properties": list(CUSTOMERS)}, {"name": "orders", "properties": ORDERS}]
        changes = {"table": "shop.customers", "mode": "upsert", "delete_when": "op = 'D'", "order_by": "lsn"}
        tables = {"customers": changes, "orders": "shop.orders"}
        site.configure(table=None, tables=tables, max_rejected_rows=10, unsigned_folder="legacy")

    def in_state(self, *states):
        return [id for id, state in self.states.items() if state in states]

    def customers_after(self, id):
        customers = dict(self.customers)
        for change in sorted(self.deliveries[id].changes, key=lambda change: change["lsn"]):
            if change["lsn"] < self.customers.get(change["id"], {"lsn": 0})["lsn"]:
                continue
            # A key that comes back after its deletion is a new row, which keeps nothing of the old one.
            before = customers.pop(change["id"], {"region": None})
            if change["op"] != "D":
                customers[change["id"]] = before | change | {"_delivery": id}
        return customers

    def note_staged(self, view):
        delivery, customers = self.deliveries[view["id"]], self.customers_after(view["id"])
        delivery.accepted = [row for row in delivery.orders if row["amount"] != "many" and row["customer"] in customers]
        counts = len(delivery.changes) + len(delivery.orders), len(delivery.orders) - len(delivery.accepted)
        assert (view["state"], view["delivered_rows"], view["rejected_rows"]) == ("pending", *counts), view["findings"]
        delivery.view, self.states[view["id"]] = view, "pending"

    def deliver(self):
        chance, id = self.chance, f"I-{len(self.states) + 1}"
        region = ["region"] if self.has_region and chance.random() < 0.6 else []
        changes = []
        for _ in range(chance.randint(1, 6)):
            op, lsn = chance.choice("UUUUD"), next(self.numbers)
            change = {"id": chance.randrange(6), "op": op, "lsn": lsn, "name": "" if op == "D" else f"name-of-{id}."}
            changes.append(change | {column: chance.choice("xy") for column in region})
        amounts = [chance.choice([1, 2, 3, 4, "many"]) for _ in range(chance.randint(1, 5))]
        orders = [{"id": next(self.numbers), "customer": chance.randrange(6), "amount": amount} for amount in amounts]
        self.deliveries[id] = Delivery(changes, orders)

        def file(rows):
            return csv(",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows))

        archive = zipped({"customers.csv": file(changes), "orders.csv": file(orders)})
        signature = self.gpg.sign("partner", archive)
        forms = [
            {"night.zip": archive, "night.zip.sig": signature},
            {"night.zip.gpg": self.gpg.encrypt("site", archive, signer="partner")},
            {"night.zip.age": age_encrypt(self.recipient, archive), "night.zip.sig": signature},
            {"legacy/night.zip.age": age_encrypt(self.recipient, archive)},
        ]
        self.site.put(chance.choice(forms))
        self.insist("ingest")
        self.note_staged(self.site.run("show", id))
        if chance.random() < 0.5 or len(self.states) == 1:
            self.approve(id)

    def approve(self, id=None):
        id = id or self.chance.choice(self.in_state("pending"))
        delivery, customers = self.deliveries[id], self.customers_after(id)
        view = self.decide("approve", delivery.view)
        if any(order["customer"] not in customers for order in delivery.accepted):
            assert view["state"] == "quarantined", view["state"]
            self.states[id] = "quarantined"
        elif view["state"] == "pending":
            assert view["digest"] != delivery.view["digest"], "the approvals did nothing"
            self.note_staged(view)
        else:
            self.states[id], self.customers = "published", customers
            self.orders |= {order["id"]: order | {"_delivery": id} for order in delivery.accepted}

    def reject(self):
        id = self.chance.choice(self.in_state("pending"))
        self.decide("reject", self.deliveries[id].view)
        self.states[id] = "rejected"

    def check_again(self):
        id = self.chance.choice(self.can_be_checked_again())
        reopen = ["reopen", id, "--key", "reviewer2", "--reason", "after all"]
        self.insist(*(reopen if self.states[id] == "rejected" else ["recheck", id]))
        self.insist("ingest")
        self.note_staged(self.site.run("show", id))

    def change(self, *words):
        asked = self.site.run(*words, "--key", "auditor", "--reason", "needed")
        assert self.decide("approve", asked)["state"] == "published"
        if words[0] == "erase":
            self.lack_originals.update(asked["change"]["deliveries"])
        # A purge or a repair may have had waiting deliveries checked again.
        for id in self.in_state("pending"):
            view = self.site.run("show", id)
            if view["state"] == "quarantined":
                self.states[id] = "quarantined"
            elif view["digest"] != self.deliveries[id].view["digest"]:
                self.note_staged(view)

    def remove(self, action, id):
        self.states[id] = {"retract": "retracted", "purge": "purged"}[action]
        self.customers = {key: row for key, row in self.customers.items() if row["_delivery"] != id}
        self.orders = {key: row for key, row in self.orders.items() if row["_delivery"] != id}
        self.change(action, id)

    def retract(self):
        self.remove("retract", self.chance.choice(self.in_state("published")))

    def purge(self):
        id = self.chance.choice(self.in_state("published", "retracted", "pending", "rejected"))
        self.has_purged = True
        self.remove("purge", id)
        assert self.site.holders_of(f"name-of-{id}.") == []

    def erase(self):
        name = self.chance.choice(list(self.customers.values()))["name"]
        self.customers = {key: row for key, row in self.customers.items() if row["name"] != name}
        self.has_purged = True
        self.change("erase", "shop.customers", "--where", f"name={name}")
        assert self.site.holders_of(name) == []

    def drop(self):
        """Deletes both tables, which the feed then fills anew."""
        for table in ["shop.orders", "shop.customers"]:
            self.change("table", "drop", table)
        self.insist("table", "maintain")
        self.customers, self.orders, self.has_purged = {}, {}, True
        self.lack_originals |= set(self.states)
        self.states |= dict.fromkeys(self.in_state("published"), "retracted")
        assert self.site.holders_of("name-of-") == []
        while not self.in_state("published"):
            self.deliver()

    def can_be_checked_again(self):
        return [id for id in self.in_state("rejected", "quarantined") if id not in self.lack_originals]

    def add_column(self):
        self.site.objects[0]["properties"].append({"name": "region", "logicalType": "string"})
        self.site.configure()
        self.site.approve_edit()
        self.has_region = True

    def maintain(self):
        self.insist("table", "maintain", "--keep", "0s")

    def lose_file(self):
        table = self.chance.choice(["shop.customers", "shop.orders"])
        paths = sorted(task.file.file_path for task in self.site.table(table).scan().plan_files())
        if paths:
            (self.site.root / paths[0].removeprefix("file://")).unlink()
            self.change("table", "repair", table)

    def restore(self):
        self.insist("backup", self.folder / "backup")
        words = ["restore", "backup", "restored", "--key", self.site.root / "auditor"]
        assert Site(self.folder).run(*words)["audit"]["verified"]
        shutil.rmtree(self.folder / "restored")

    def weights(self):
        pending = len(self.in_state("pending"))
        return {
            self.deliver: 10,
            self.approve: 4 * pending,
            self.reject: 2 * pending,
            self.check_again: 3 * len(self.can_be_checked_again()),
            self.retract: 2 * bool(self.in_state("published")),
            self.purge: 1.5 * bool(self.in_state("published")),
            self.erase: 1.5 * bool(self.customers),
            self.drop: 2 * bool(self.in_state("published")) * (not pending),
            self.add_column: 3 * (not self.has_region),
            self.maintain: 2,
            # A correction cannot be replayed without the deliveries before it.
            self.lose_file: 2 * (not self.has_purged),
            self.restore: 1,
        }

    def check(self):
        site = self.site
        assert {request["id"]: request["state"] for request in site.run("list", "--kind", "import")} == self.states
        branches = {f"staging_{id.replace('-', '_')}" for id in self.in_state("pending")}
        customers = ["id", "lsn", "name", "_delivery", *(["region"] if self.has_region else [])]
        for table, rows, columns in [
            ("shop.customers", self.customers, customers),
            ("shop.orders", self.orders, ["id", "customer", "amount", "_delivery"]),
        ]:
            modelled = sorted((tuple(row[column] for column in columns) for row in rows.values()), key=repr)
            assert site.rows(table, *columns) == modelled, table
            assert set(site.table(table).refs()) == {"main", *branches}, table
        assert site.inbox() == []
        site.verify()


def live(folder, seed, steps, log):
    with keyring() as gpg:
        life = Life(folder, seed, log, gpg)
        life.deliver()
        life.live(steps)
