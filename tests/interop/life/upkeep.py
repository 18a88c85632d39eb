"""Holds and maintenance."""

from .model import DAY, Hold
from .site import TABLE


def hold(world):
    model, present = world.model, world.table().snapshots
    name, days = world.fresh_name("hold"), world.chance.choice([10, 90, 2500])
    words, version = ["table", "hold", TABLE, "--name", name, "--for", f"{days}d"], model.main
    if world.happens(0.3):
        version = world.chance.choice([version for version in model.versions if version.snapshot in present])
        words += ["--snapshot", version.snapshot]
    world.site.insist(*words, *world.site.signed("auditor")).require(0)
    model.holds[name] = Hold(version, world.deadline(days * DAY))


def maintain(world):
    model, keeps_nothing = world.model, world.happens(0.4)
    world.site.insist("table", "maintain", TABLE, *["--keep", "0s"] * keeps_nothing).require(0)
    table = world.table()
    world.move_main(model.rows, is_promised=False)
    for name, hold in list(model.holds.items()):
        if world.must_have_passed(hold.until) or (world.may_have_passed(hold.until) and name not in table.tags):
            del model.holds[name]
    if keeps_nothing:
        needed = [model.main, *model.told, *model.recalled, *(hold.version for hold in model.holds.values())]
        needed += [export.version for export in model.exports.values()]
        needed += [change.subject for change in model.changes.values()]
        for version in model.versions:
            version.is_promised &= version is model.main
            assert version in needed or version.snapshot not in table.snapshots, f"{version.snapshot} has not expired"
