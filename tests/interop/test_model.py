"""Random lives of a table, against a model of it that is only lists of rows."""

import os
import random

import pytest
from years import MODES, Years

SEEDS = range(int(os.environ.get("ICELOCK_TEST_SEEDS", "3")))
STEPS = 45


class Model:
    """A row is its values by the contract's column ids, without nulls, and its origin."""

    def __init__(self, years, chance):
        self.years, self.chance = years, chance
        self.main, self.holds, self.published, self.pending = [], {}, [], []

    def after(self, mode, delivered):
        """Main after a delivery, or None if it would repeat a key."""
        keys = {values["id"]: values for values, _ in delivered}
        parts = {values["part"] for values in keys.values()}
        in_scope = {
            "append": lambda values: False,
            "upsert": lambda values: values["id"] in keys,
            "replace": lambda values: True,
            "replace_partitions": lambda values: values["part"] in parts,
        }[mode]
        same = [row for row in self.main if in_scope(row[0]) and keys.get(row[0]["id"]) == row[0]]
        others = [row for row in self.main if not in_scope(row[0])]
        if any(values["id"] in keys for values, _ in others):
            return None
        return others + same + [row for row in delivered if all(row[0] != values for values, _ in same)]

    def effect(self, mode, delivered):
        after = self.after(mode, delivered)
        return after and (
            [row for row in self.main if row not in after],
            [row for row in after if row not in self.main],
        )

    def deliver(self):
        chance, mode = self.chance, self.chance.choice(MODES)
        taken = {values["id"] for values, _ in self.main} if mode == "append" and chance.random() < 0.8 else ()
        ids = [key for key in chance.sample(range(30), chance.randint(1, 12)) if key not in taken] or [99]
        free = [column["id"] for column in self.years.columns[2:]]
        rows = [{"id": key, "part": "abc"[key % 3]} | {name: chance.choice("xxy") for name in free} for key in ids]
        names = {column["id"]: column["name"] for column in self.years.columns}
        clashes = self.after(mode, [(row, None) for row in rows]) is None
        request = self.years.send(
            mode, [{names[key]: value for key, value in row.items()} for row in rows], int(clashes)
        )
        if not clashes:
            delivered = [(row, (request["id"], record)) for record, row in enumerate(rows, 1)]
            gone, come = self.effect(mode, delivered)
            if effect := request["effect"]:
                assert (effect["removed"] + effect["changed"], effect["added"] + effect["changed"]) == (
                    len(gone),
                    len(come),
                )
            self.pending.append((request, mode, delivered, (gone, come)))

    def approve(self):
        request, mode, delivered, seen = self.pending.pop(self.chance.randrange(len(self.pending)))
        effect = self.effect(mode, delivered)
        decided = self.years.approve(request, status=int(not effect))
        if not effect:
            assert decided["state"] == "quarantined"
        elif decided["state"] == "pending":
            assert decided["digest"] != request["digest"]
            self.pending.append((decided, mode, delivered, effect))
        else:
            assert decided["state"] == "published"
            assert [sorted(str(values) for values, _ in rows) for rows in effect] == [
                sorted(str(values) for values, _ in rows) for rows in seen
            ], "it did something else than its reviewer saw"
            self.main = self.after(mode, delivered)
            self.published.append(request["id"])

    def reject(self):
        self.years.site.decide("reject", self.pending.pop(self.chance.randrange(len(self.pending)))[0])

    def change(self):
        columns, fresh = self.years.columns, f"c{self.chance.randrange(10**6)}"
        match self.chance.choice(["add", "rename", "drop", "widen"]):
            case "widen" if columns[0]["physicalType"] == "int":
                columns[0]["physicalType"] = "bigint"
            case "rename":
                self.chance.choice(columns[2:])["name"] = fresh
            case "drop" if len(columns) > 3:
                dropped = columns.pop(self.chance.randrange(2, len(columns)))["id"]
                waiting = [row for _, _, delivered, _ in self.pending for row in delivered]
                for values, _ in self.main + waiting:
                    values.pop(dropped, None)
            case _:
                columns.append({"name": fresh, "id": fresh, "logicalType": "string"})
        self.years.alter()

    def take_out(self, action):
        gone = self.published.pop(self.chance.randrange(len(self.published)))
        assert self.years.approve(self.years.ask(action, gone))["state"] == "published"
        self.main = [row for row in self.main if row[1][0] != gone]
        return gone

    def retract(self):
        self.take_out("retract")

    def purge(self):
        gone = self.take_out("purge")
        self.holds = {name: [row for row in rows if row[1][0] != gone] for name, rows in self.holds.items()}
        for place, (request, mode, delivered, seen) in reversed(list(enumerate(self.pending))):
            now = self.years.site.run("show", request["id"])
            if now["state"] == "quarantined":
                assert not self.effect(mode, delivered)
                del self.pending[place]
            elif now["digest"] != request["digest"]:
                self.pending[place] = (now, mode, delivered, self.effect(mode, delivered) or seen)

    def hold(self):
        name = f"hold{self.chance.randrange(10**6)}"
        self.years.hold(name)
        self.holds[name] = [({"id": values["id"], "part": values["part"]}, origin) for values, origin in self.main]

    def maintain(self):
        self.years.maintain()

    def restore(self):
        self.years.restore(self.years.site.root.with_name(f"restored {self.chance.randrange(10**6)}"))

    def check(self):
        def as_modelled(rows, columns):
            values = [{column["id"]: row[column["name"]] for column in columns} for row in rows]
            values = [{key: value for key, value in row.items() if value is not None} for row in values]
            return list(zip(values, [(row["_delivery"], row["_record"]) for row in rows], strict=True))

        def by_origin(rows):
            return sorted(rows, key=lambda row: row[1])

        assert as_modelled(self.years.rows(), self.years.columns) == by_origin(self.main)
        for name, rows in self.holds.items():
            assert as_modelled(self.years.rows(name), self.years.columns[:2]) == by_origin(rows), name
        keys = [values["id"] for values, _ in self.main]
        marks = [self.years.site.table().properties.get(f"icelock.watermark.{end}") for end in ("low", "high")]
        assert marks == ([str(min(keys)), str(max(keys))] if keys else [None, None])


@pytest.mark.parametrize("seed", SEEDS)
def test_main_and_every_hold_match_the_model_after_each_step(site, seed):
    chance = random.Random(seed)
    model = Model(Years(site), chance)
    model.deliver()
    model.approve()
    for _ in range(STEPS):
        steps = [model.deliver] * 6 + [model.change, model.hold, model.maintain, model.maintain, model.restore]
        steps += [model.approve] * 8 + [model.reject] if model.pending else []
        steps += [model.retract, model.purge] if model.published else []
        step = chance.choice(steps)
        print(step.__name__)
        step()
        model.check()
    assert site.run("audit", "verify")["verified"]
