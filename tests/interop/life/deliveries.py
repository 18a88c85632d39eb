"""Deliveries in each mode, and the decisions on them."""

import hashlib
import json
from collections import Counter
from typing import NamedTuple

from .model import MODES, Delivery, Row
from .site import FORBIDDEN

KEYS = range(40)


class File(NamedTuple):
    content: bytes
    # The values of each of its rows.
    records: list
    # The names under which it has them.
    names: dict
    is_sound: bool


def column_names(design):
    return {column["id"]: column["name"] for column in design.columns}


def write_file(world, design, keys, is_sound):
    chance, records, names = world.chance, [], column_names(design)
    on_main = {row.values["id"]: row.values for row in world.model.rows}
    for key in keys:
        # A few rows move to another partition.
        values = {"id": key, "part": chance.choice("abc") if world.happens(0.03) else "abc"[key % 3]}
        values |= {"amount": chance.randint(1, 999), "pay": chance.randint(100, 130)}
        values |= {id: chance.choice(["x", "x", "y", None]) for id in names if id not in values}
        if key in on_main and world.happens(0.4):
            values = {id: on_main[key].get(id) for id in names}
        records.append(values)
    if not is_sound:
        chance.choice(records).update(chance.choice([{"amount": "many"}, {"value": FORBIDDEN}]))
    lines = [json.dumps({names[id]: value for id, value in values.items()}) + "\n" for values in records]
    return File("".join(lines).encode(), records, names, is_sound)


def choose_files(world, design, mode, may_be_unsound):
    """One or two, with no key in common. One may be the very file that an earlier delivery brought."""
    if mode == "upsert" and world.model.rows and world.happens(0.6):
        # So few rows change that most files stay, with a delete file.
        keys = {world.chance.choice(world.model.rows).values["id"] for _ in range(2)}
        return [write_file(world, design, sorted(keys), is_sound=True)]
    files, free = [], list(KEYS)
    earlier = [file for file in world.sent_files[-8:] if file.names == column_names(design) and file.is_sound]
    if earlier and world.happens(0.2):
        files.append(world.chance.choice(earlier))
    if mode == "append" and world.happens(0.85):
        free = sorted(set(free) - {row.values["id"] for row in world.model.rows})
    while not files or (len(files) < 2 and world.happens(0.35)):
        taken = {values["id"] for file in files for values in file.records}
        free = [key for key in free if key not in taken] or [len(KEYS) + next(world.numbers)]
        most = 25 if mode == "replace" else 12
        count = most if not world.model.rows else world.chance.randint(1, most)
        keys = world.chance.sample(free, min(count, len(free)))
        files.append(write_file(world, design, keys, is_sound=not (may_be_unsound and world.happens(0.1))))
    return files


def send(world, design, may_be_unsound=False):
    """Puts a delivery into the inbox. Returns the id that it will get, and whether its files are sound."""
    mode = world.chance.choice([*MODES, "upsert"]) if world.model.rows else "replace"
    files = choose_files(world, design, mode, may_be_unsound)
    world.sent_files += files
    world.sequences[mode] = world.sequences.get(mode, 0) + 1
    paths = [world.folder / f"{number}.jsonl" for number in range(len(files))]
    for path, file in zip(paths, files, strict=True):
        path.write_bytes(file.content)
    headers = ["--feed", mode, "--sequence", world.sequences[mode], "--label", "INTERNAL"]
    sender = world.model.rules.operator
    world.site.run("pack", *headers, "--key", world.site.key(sender), "--out", "inbox", *paths)
    id = world.model.next_id("I")
    records = [values for file in files for values in file.records]
    rows = [Row(id, record, values) for record, values in enumerate(records, 1)]
    digests = [hashlib.sha256(file.content).hexdigest() for file in files]
    world.model.deliveries[id] = Delivery(mode, rows, digests, sender)
    world.model.states[id] = "checking"
    world.log(f"  {id} has the keys {[values['id'] for values in records]}")
    return id, all(file.is_sound for file in files)


def repeats(model, id, *states):
    """Whether it appends only files that deliveries in these states have brought."""
    others = [other for other in model.deliveries_in(*states) if other != id]
    brought = {digest for other in others for digest in model.deliveries[other].files}
    return model.deliveries[id].mode == "append" and set(model.deliveries[id].files) <= brought


def note_verdict(world, view, is_sound=True):
    """For a delivery that has just been staged or quarantined, or staged again."""
    model, id = world.model, view["id"]
    delivery = model.deliveries[id]
    # A published file may come again once corrections have taken its rows, and its keys show when they have not.
    if view["state"] == "duplicate":
        assert repeats(model, id, "pending", "approved", "published"), f"{id} is no duplicate"
        world.note(view, "duplicate")
        return
    assert delivery.view or not repeats(model, id, "pending") or repeats(model, id, "published"), f"{id} is a duplicate"
    effect = world.model.effect(delivery) if is_sound else None
    if world.note(view, "pending" if effect else "quarantined") == "quarantined":
        return
    delivery.view = view
    delivery.seen = effect
    if delivery.mode == "append":
        return
    changed = len({row.values["id"] for row in effect.gone} & {row.values["id"] for row in effect.come})
    real = {"added": len(effect.come) - changed, "changed": changed, "removed": len(effect.gone) - changed}
    real |= {"unchanged": effect.unchanged, "overwrites": Counter(row.delivery for row in effect.gone)}
    assert {name: view["effect"][name] for name in real} == real, f"{view['id']} says {view['effect']}, not {real}"


def follow_restaging(world):
    """A purge or a repair may have staged waiting deliveries again."""
    for id in world.model.deliveries_in("pending"):
        view = world.site.run("show", id)
        if view["state"] != "pending" or view["digest"] != world.model.deliveries[id].view["digest"]:
            note_verdict(world, view)


def note_approval(world, view):
    """For a delivery whose last approval has been acted on."""
    model = world.model
    delivery = model.deliveries[view["id"]]
    effect = model.effect(delivery)
    if not effect or view["state"] == "pending":
        assert not effect or view["digest"] != delivery.view["digest"]
        note_verdict(world, view)
        return
    world.note(view, "published")
    assert model.values_of(effect) == model.values_of(delivery.seen), "it did something else than its reviewer saw"
    model.publications += 1
    delivery.publication = model.publications
    gone = {row.origin for row in effect.gone}
    world.move_main([row for row in model.rows if row.origin not in gone] + effect.come)


def decidable(model):
    return [id for id in model.deliveries_in("pending") if id not in model.concealed()]


def approvable(model):
    return [id for id in decidable(model) if model.deliveries[id].sender == model.rules.operator]


def approve(world, id):
    delivery = world.model.deliveries[id]
    if id not in approvable(world.model):
        world.site.require_stopped(delivery.view, ["is no longer declared"])
        return
    note_approval(world, world.site.approve(delivery.view))
    if world.model.states[id] == "pending" and world.happens(0.5):
        note_approval(world, world.site.approve(delivery.view))
        assert world.model.states[id] == "published", "it went back to its reviewer twice, with nothing in between"


def deliver(world):
    id, is_sound = send(world, world.model.design, may_be_unsound=world.model.main is not None)
    if ran := world.site.attempt("ingest"):
        (view,) = ran.require(0, 1)
        assert (view["id"], ran.status) == (id, int(view["state"] == "quarantined")), ran.errors
    else:
        world.site.call("ingest").require(0, 1)
        view = world.site.run("show", id)
    note_verdict(world, view, is_sound)
    if view["state"] == "pending" and (world.happens(0.5) or not world.model.main):
        approve(world, id)


def decide_delivery(world):
    id = world.chance.choice(decidable(world.model))
    if world.happens(0.85 if id in approvable(world.model) else 0.4):
        approve(world, id)
    else:
        world.note(world.site.decide("reject", world.model.deliveries[id].view), "rejected")
