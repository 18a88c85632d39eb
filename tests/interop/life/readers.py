"""What a reader gets, and a drop that is reversed in time."""

from . import exports, upkeep
from .comparison import modelled, require_same
from .model import HIGH
from .site import TABLE


def require_rows_as_modelled(world):
    """For a reader who is cleared for the lower label only."""
    model, site = world.model, world.site
    words, version = [], model.main
    if model.holds and world.happens(0.3):
        name = world.chance.choice(list(model.holds))
        words, version = ["--as-of", name], model.holds[name].version
    query = f"SELECT _delivery, _record, id, pay FROM {TABLE} ORDER BY 1, 2"
    ran = site.call("sql", query, *words, "--key", site.key("reader"))
    if model.is_export_blocked() or model.rules.feed_label == HIGH:
        assert not ran.require(1, 2)
        return
    expected = modelled(version.rows, ["id", "masked" if model.rules.pay_label == HIGH else "pay"])
    require_same("the reader's answer", [tuple(row.values()) for row in ran.require(0)], expected)


def change(world, action):
    view = world.site.open(world.model.next_id("C"), "table", action, TABLE, *world.site.signed("auditor"))
    world.note(world.site.approve(view), "published")


def drop_and_undrop(world):
    change(world, "drop")
    exports.require_refusal(world, "dropped")
    assert not world.site.call("sql", f"SELECT * FROM {TABLE}", "--key", world.site.key("reader")).require(1, 2)
    if world.happens(0.5):
        upkeep.maintain(world)
    change(world, "undrop")
