"""Exports, the decisions on them, and agents' queries."""

import csv
import shutil

from .model import EXPORTS_EXPIRE, HIGH, RELEASES_HOLD, Export, Hold
from .questions import Question, as_text


def export_words(world, question):
    key = world.site.key(world.model.rules.analyst)
    return ["export", *question.words(), "--to", "partner", "--purpose", "test", "--key", key]


def ask(world):
    """Returns the id of a pending export whose figures are right."""
    model, question = world.model, Question.choose(world)
    words, version = export_words(world, question), model.main
    is_report = world.happens(0.2)
    if is_report:
        # Each run has a period of its own, so that none stands for another.
        world.periods += 1
        question = Question(["n"], ["part"], [], has_totals=False)
        words = ["report", "run", "yearly", "--period", 1000 + world.periods, *words[-2:]]
    elif model.holds and world.happens(0.15):
        name = world.chance.choice(list(model.holds))
        words += ["--as-of", name]
        version = model.holds[name].version
    id = model.next_id("E")
    world.site.open(id, *words)
    view = world.site.run("show", id)
    world.note(view, "pending")
    result = view["export"]["result"]["rows"]
    rows = [row for row in version.rows if not (model.rules.has_row_filter and row.values["part"] == "c")]
    if is_report:
        question.check([row[1:] for row in result], rows, model.rules.min_units)
        further = [row[1:] for row in view["export"]["more"][0]["sheet"]["rows"]]
        Question(["total"], ["parity"], [], has_totals=True).check(further, rows, model.rules.min_units)
    else:
        question.check(result, rows, model.rules.min_units)
    grounds = (question, model.rules, model.design, model.deliveries_in("published"))
    model.exports[id] = Export(view, version, result, world.deadline(EXPORTS_EXPIRE), model.publications, *grounds)
    return id


def objections(model, export):
    """Words from each reason why it may no longer leave."""
    then, now, question = export.rules, model.rules, export.question
    is_protected = question.metrics == ["payroll"]

    def is_high(rules):
        return rules.metric_label == HIGH or (is_protected and rules.pay_label == HIGH)

    read = [id for id in export.published if model.deliveries[id].publication <= export.version.publications]
    reads_value = "value" in question.by or "value!=y" in question.filters
    reasons = {
        "is no longer declared": then.analyst != now.analyst,
        "is now classified": is_high(now) and not is_high(then),
        "has retracted since": any(id in model.retracted for id in read),
        "is no longer in force": is_protected and not now.has_protected_file,
        "has stricter rules now": is_protected and now.min_units > then.min_units,
        "has a row filter": now.has_row_filter and not then.has_row_filter,
        "no longer declares value": reads_value and model.design.name_of("value") != export.design.name_of("value"),
    }
    return [words for words, holds in reasons.items() if holds]


def require_refusal(world, cause):
    ran = world.site.call(*export_words(world, Question.choose(world)))
    ran.require(1)
    assert cause in ran.errors, ran.errors


def withdraw(world, id):
    analyst = world.model.exports.pop(id).rules.analyst
    world.note(world.site.run("withdraw", id, "--key", world.site.key(analyst)), "withdrawn")


def release(world, id):
    model = world.model
    if reasons := objections(model, model.exports[id]):
        world.site.require_stopped(model.exports[id].view, reasons)
        return
    export = model.exports.pop(id)
    world.note(world.site.approve(export.view), "released")
    world.releases += 1
    outbox, stem = world.site.root / "outbox/partner", f"partner-{world.releases:06}"
    name = f"{stem}.parts.csv" if export.view["export"]["report"] else f"{stem}.csv"
    _, *rows = csv.reader((outbox / name).read_text().splitlines())
    assert rows == as_text(export.result), f"{stem} is not what its reviewer saw"
    copies = world.folder / "copies"
    copies.mkdir(exist_ok=True)
    for path in outbox.glob(f"{stem}.*"):
        shutil.copy(path, copies)
    model.holds[f"release_{id.replace('-', '_')}"] = Hold(export.version, world.deadline(RELEASES_HOLD))
    model.told.append(export.version)


def export(world):
    id = ask(world)
    if world.happens(0.45):
        release(world, id)


def decide_export(world):
    id = world.chance.choice(list(world.model.exports))
    if world.happens(0.6) and not world.model.is_export_blocked():
        release(world, id)
    elif world.happens(0.5) or world.model.exports[id].rules.analyst != world.model.rules.analyst:
        world.note(world.site.decide("reject", world.model.exports.pop(id).view), "rejected")
    else:
        withdraw(world, id)


def comment(world):
    """A reviewer asks the requester. The other reviewer, who has yet to decide, does not see it."""
    site, id = world.site, world.chance.choice(list(world.model.exports))
    before = len(site.run("show", id)["comments"])
    ran = site.attempt("comment", id, "what is this for?", "--key", site.key("reviewer1"))
    written = site.run("show", id)["comments"][before:]
    if ran:
        ran.require(0)
        assert [(each["by"], each["text"]) for each in written] == [("reviewer1", "what is this for?")]
    assert len(written) <= 1
    view = site.run("show", id, "--key", site.key("reviewer2"))
    assert view["state"] != "pending" or view["comments"] == []


def follow_expiry(world):
    """Any command that writes expires the exports that have waited too long."""
    states = world.site.states()
    for id, export in list(world.model.exports.items()):
        if world.must_have_passed(export.expires) or (
            world.may_have_passed(export.expires) and states[id] == "expired"
        ):
            world.model.states[id] = "expired"
            del world.model.exports[id]


def query(world):
    model, question = world.model, Question.choose(world, is_for_agent=True)
    arguments = {"metric": question.metrics[0], "dimensions": question.by, "filters": question.filters}
    answer = world.site.call_tool("query_metric", arguments)
    if model.is_export_blocked():
        assert "purged" in answer["error"]["message"]
    elif "error" in answer:
        present = world.table().snapshots
        is_blurred = any(version.is_cleansed or version.snapshot not in present for version in model.told)
        assert is_blurred or model.has_forgotten_releases, answer
        assert "a person must judge" in answer["error"]["message"], answer
    else:
        question.check(answer["rows"], model.rows, model.rules.min_units)
        model.told.append(model.main)
