"""Which step comes next, and what must hold after each."""

from . import accidents, alterations, backups, changes, clock, deliveries, edits, erasures, exports, readers, upkeep
from .comparison import require_as_modelled, require_same_in_pyiceberg
from .world import World

BETWEEN_SCANS = 10
KILLS = 0.15


def weights(world):
    """Of each step. One that is not possible now has none."""
    model = world.model
    # While the columns wait for review, a delivery can be neither staged nor staged again.
    is_settled = model.alteration is None
    # Another edit would withdraw the change that waits for the last one.
    may_edit = is_settled and model.widening is None
    is_clock_right = not world.ahead
    is_open = bool(model.rows) and not model.concealed()
    return {
        deliveries.deliver: 20 * is_settled,
        deliveries.decide_delivery: 5 * len(deliveries.decidable(model)) * is_settled,
        edits.narrow: 4 * may_edit,
        edits.widen: 3 * may_edit,
        edits.replace_person: 2 * may_edit,
        edits.approve_widening: 12 * (model.widening is not None),
        alterations.alter: 4 * may_edit,
        alterations.approve_alteration: 15 * (not is_settled),
        changes.retract: 3 * bool(changes.retractable(model)) * is_settled,
        changes.roll_back: 4 * is_settled,
        changes.purge: 3 * bool(changes.purgeable(model)) * is_settled,
        erasures.erase: 2 * is_open * is_settled,
        readers.drop_and_undrop: 2 * is_open * is_settled * is_clock_right,
        changes.lift: 2 * bool(changes.liftable(model)) * is_settled,
        # No export works while a purge waits, so it does not wait long.
        changes.decide_change: (5 * len(model.changes) + 20 * model.is_export_blocked()) * is_settled,
        exports.export: 8 * (not model.is_export_blocked()),
        exports.decide_export: 2 * len(model.exports),
        exports.comment: 2 * bool(model.exports) * (not model.is_export_blocked()),
        exports.query: 4,
        upkeep.hold: 3,
        upkeep.maintain: 7,
        backups.back_up: 5,
        backups.restore: 2 * is_clock_right,
        accidents.foreign_commit: 3 * is_settled,
        accidents.damage_file: 4 * is_settled,
        clock.let_time_pass: 2 * is_clock_right,
        clock.set_clock_ahead: 1.5 * is_clock_right,
        clock.put_clock_right: 20 * (not is_clock_right),
        clock.set_clock_behind: 1 * is_clock_right,
    }


def choose_failpoint(chance):
    """Commands pass from a few points to some hundreds. One that has fewer than this just ends."""
    point = chance.randint(1, chance.choice([6, 15, 15, 40, 120]))
    return chance.choice([f"kill {point}"] * 6 + [f"full {point}", "lose after committing"])


def check(world, must_restore):
    model, site = world.model, world.site
    table = world.table()
    world.log("  checks, with delete files:" if table.delete_files(table.main) else "  checks:")
    if model.is_export_blocked():
        exports.require_refusal(world, "purged")
    else:
        exports.withdraw(world, exports.ask(world))
    require_as_modelled(site, site.root, model)
    edits.require_sight_as_labelled(world)
    readers.require_rows_as_modelled(world)
    if world.step % BETWEEN_SCANS == 0:
        require_same_in_pyiceberg(site.root, model)
    assert site.run("audit", "verify")["verified"]
    if must_restore or backups.has_changed(world.backup):
        backups.check_latest(world)


def live(folder, seed, steps, log, restore_every=1):
    """The latest backup is restored whenever any of its files has changed, and also every `restore_every` steps."""
    world = World(folder, seed, log)
    world.model.rules = world.model.rules._replace(is_reviewed=seed % 4 != 3)
    world.site.format_version = 3 if seed % 3 == 2 else 2
    world.site.start(world.model.design, world.model.rules)
    deliveries.deliver(world)
    backups.back_up(world)
    check(world, must_restore=True)
    for world.step in range(1, steps + 1):
        possible = weights(world)
        (step,) = world.chance.choices(list(possible), list(possible.values()))
        log(f"step {world.step}: {step.__name__}")
        if world.happens(KILLS):
            world.site.next_failpoint = lambda: choose_failpoint(world.chance)
        step(world)
        world.site.next_failpoint = None
        check(world, must_restore=world.step % restore_every == 0)
    require_same_in_pyiceberg(world.site.root, world.model)
