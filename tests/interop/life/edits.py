"""Edits of people, labels and metric files, while requests wait."""

from .model import HIGH, LOW


def narrowings(world):
    rules = world.model.rules
    return [
        rules._replace(min_units=min(rules.min_units + 1, 6)),
        rules._replace(has_row_filter=True),
        rules._replace(has_protected_file=False),
        rules._replace(metric_label=HIGH),
        rules._replace(feed_label=HIGH),
        rules._replace(pay_label=HIGH),
    ]


def widenings(world):
    rules = world.model.rules
    return [
        rules._replace(min_units=3) if rules.has_protected_file else rules,
        rules._replace(has_row_filter=False),
        rules._replace(has_protected_file=True),
        rules._replace(metric_label=LOW),
    ]


def apply(world, design, rules):
    """Writes the files and has the site read them. Returns the changes that it opens for them."""
    model, site = world.model, world.site
    site.configure(design, rules)
    site.insist("ingest").require(0)
    states = site.states()
    opened = [site.run("show", id) for id in states if id not in model.states]
    for view in opened:
        world.note(view, "pending")
    return opened


def put_in_force(world, design, rules):
    """Approves whatever the edit widens. Returns the change of the table that then waits, if there is one."""
    opened = apply(world, design, rules)
    policy = [view for view in opened if view["change"]["action"] == "policy"]
    assert world.model.rules.is_reviewed or not policy
    for view in policy:
        world.note(world.site.approve(view), "published")
        opened += apply(world, design, rules)
    world.model.rules = rules
    waiting = None
    for view in opened:
        view = world.site.run("show", view["id"])
        if world.note(view, "pending", "published", "withdrawn") == "pending":
            assert not waiting, f"both {waiting['id']} and {view['id']} wait"
            waiting = view
    return waiting


def narrow(world):
    """It takes no one's approval."""
    model = world.model
    wanted = world.chance.choice(narrowings(world))
    world.log(f"  {wanted}")
    assert not apply(world, model.design, wanted)
    model.rules = wanted


def widen(world):
    model = world.model
    wanted = world.chance.choice([rules for rules in widenings(world) if rules != model.rules] or [model.rules])
    world.log(f"  {wanted}")
    opened = apply(world, model.design, wanted)
    if model.rules.is_reviewed and wanted != model.rules:
        (view,) = opened
        model.widening = (view, wanted)
    else:
        assert not opened
        model.rules = wanted


def approve_widening(world):
    view, wanted = world.model.widening
    world.note(world.site.approve(view), "published")
    world.model.rules = wanted
    world.model.widening = None


def replace_person(world):
    role = world.chance.choice(["analyst", "operator"])
    name = world.fresh_name(role)
    world.site.add_key(name)
    assert not put_in_force(world, world.model.design, world.model.rules._replace(**{role: name}))


def require_sight_as_labelled(world):
    """The junior reviewer is cleared for the lower label only."""
    model, site = world.model, world.site
    id = next(reversed(model.deliveries))
    shown = site.call("show", id, "--key", site.key("junior"))
    view = shown.require(int(model.rules.feed_label == HIGH))
    if shown.status == 0 and view["profile"] and id not in model.concealed():
        place = view["profile"]["sample"]["columns"].index("pay")
        masked = {row[place] == "[masked]" for row in view["profile"]["sample"]["rows"]}
        assert masked <= {model.rules.pay_label == HIGH}, view["profile"]["sample"]
