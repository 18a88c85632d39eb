"""Retractions, rollbacks, purges and the lifting of holds. What each says that it will do must be what it does."""

from . import purges
from .model import KEEP, Change
from .site import TABLE


def holds_with_rows_of(model, deliveries):
    return sorted(name for name, hold in model.holds.items() if hold.version.has_rows_of(deliveries))


def published_since(model, version):
    return [id for id in model.deliveries_in("published") if model.deliveries[id].publication > version.publications]


def can_return_to(model, version):
    is_whole = all(model.states[row.delivery] == "published" for row in version.rows)
    return version in model.versions and version is not model.main and is_whole and not version.is_undone


def effect_now(model, action, subject):
    """In the words of a change's JSON. None if it cannot be carried out."""
    if action == "lift_hold":
        return {} if subject in model.holds else None
    if action == "rollback":
        return {"deliveries": sorted(published_since(model, subject))} if can_return_to(model, subject) else None
    effect = {"deliveries": sorted(subject), "rows": sum(row.delivery in subject for row in model.rows)}
    if action == "purge":
        return effect | {"holds": holds_with_rows_of(model, subject)}
    return effect if model.states[subject[0]] == "published" else None


def note_statement(world, change):
    """For a change that has just been put before its reviewers."""
    world.note(change.view, "pending")
    change.seen = effect_now(world.model, change.action, change.subject)
    change.seen_in = world.step
    said = change.view["change"] | {"rows": change.view["rows"]}
    said = {name: said[name] for name in change.seen}
    said = {name: sorted(value) if isinstance(value, list) else value for name, value in said.items()}
    assert said == change.seen, f"{change.view['id']} says {said}, not {change.seen}"


def ask(world, action, subject, *words):
    id = world.model.next_id("C")
    change = Change(action, subject, world.site.open(id, *words, *world.site.signed("auditor")))
    world.model.changes[id] = change
    note_statement(world, change)
    if world.happens(0.55):
        approve(world, id)


def is_asked_for(model, action, subject):
    return any(change.action == action and change.subject == subject for change in model.changes.values())


def retractable(model):
    published = [id for id in model.deliveries_in("published") if id not in model.concealed()]
    return [id for id in published if not is_asked_for(model, "retract", [id])]


def purgeable(model):
    return [id for id in model.deliveries if model.states[id] != "purged" and id not in model.concealed()]


def liftable(model):
    return [name for name in model.holds if not is_asked_for(model, "lift_hold", name)]


def choose_delivery(world, among):
    """Most deliveries have long lost their rows to later ones, and those that have not matter more."""
    on_main = [id for id in among if world.model.main.has_rows_of([id])]
    return world.chance.choice(on_main if on_main and world.happens(0.5) else among)


def retract(world):
    id = choose_delivery(world, retractable(world.model))
    ask(world, "retract", [id], "retract", id)


def purge(world):
    chosen = [choose_delivery(world, purgeable(world.model)) for _ in range(world.chance.choice([1, 1, 2, 3]))]
    ids = list(dict.fromkeys(chosen))
    ask(world, "purge", ids, "purge", *ids)


def lift(world):
    name = world.chance.choice(liftable(world.model))
    ask(world, "lift_hold", name, "table", "lift", TABLE, "--name", name)


def roll_back(world):
    model, present = world.model, world.table().snapshots

    def must_be_found(version):
        is_recent = version.left_at is None or world.now - version.left_at < KEEP
        return version.snapshot in present or (version.is_promised and is_recent)

    versions = [version for version in model.versions if not is_asked_for(model, "rollback", version)]
    versions = [version for version in versions if must_be_found(version)]
    possible = [version for version in versions if can_return_to(model, version)]
    if not versions:
        return
    version = world.chance.choice(possible if possible and world.happens(0.8) else versions)
    holds = [name for name, hold in model.holds.items() if hold.version is version]
    words = ["table", "rollback", TABLE, "--to", holds[0] if holds else version.snapshot]
    if version in possible:
        ask(world, "rollback", version, *words)
    else:
        world.site.run(*words, *world.site.signed("auditor"), status=1)


def carry_out_rollback(world, target):
    model = world.model
    undone = published_since(model, target)
    for id in undone:
        model.states[id] = "retracted"
        model.retracted.add(id)
    for version in model.versions:
        version.is_undone |= any(model.deliveries[id].publication <= version.publications for id in undone)
    if world.table().main == target.snapshot:
        model.return_to(target, world.now)
    else:
        world.move_main(target.rows)


def carry_out(world, change):
    model = world.model
    match change.action:
        case "retract":
            model.states[change.subject[0]] = "retracted"
            model.retracted.add(change.subject[0])
            world.move_main([row for row in model.rows if row.delivery not in change.subject])
        case "rollback":
            carry_out_rollback(world, change.subject)
        case "lift_hold":
            del model.holds[change.subject]
        case "purge":
            purges.carry_out(world, change.subject)


def approve(world, id):
    change = world.model.changes[id]
    effect = effect_now(world.model, change.action, change.subject)
    view = world.site.approve(change.view)
    if effect is None:
        world.note(view, "withdrawn")
    elif view["state"] == "pending":
        assert change.seen_in != world.step, "it went back to its reviewers, though nothing has happened"
        change.view = view
        note_statement(world, change)
        if world.happens(0.6):
            approve(world, id)
        return
    else:
        world.note(view, "published")
        assert effect == change.seen, f"{id} said {change.seen}, and did {effect}"
        carry_out(world, change)
    del world.model.changes[id]


def decide_change(world):
    id = world.chance.choice(list(world.model.changes))
    if world.happens(0.8):
        approve(world, id)
    elif world.happens(0.5):
        world.note(world.site.decide("reject", world.model.changes.pop(id).view), "rejected")
    else:
        del world.model.changes[id]
        world.note(world.site.run("withdraw", id, "--key", world.site.key("auditor")), "withdrawn")
