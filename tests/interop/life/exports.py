"""Exports, the decisions on them, and agents' queries."""

import csv
import shutil

from .model import EXPORTS_EXPIRE, RELEASES_HOLD, Export, Hold
from .questions import Question, as_text


def export_words(world, question):
    return ["export", *question.words(), "--to", "partner", "--purpose", "test", "--key", world.site.key("analyst")]


def ask(world):
    """Returns the id of a pending export whose figures are right."""
    model, question = world.model, Question.choose(world)
    words, version = export_words(world, question), model.main
    if model.holds and world.happens(0.15):
        name = world.chance.choice(list(model.holds))
        words += ["--as-of", name]
        version = model.holds[name].version
    id = model.next_id("E")
    world.site.open(id, *words)
    view = world.site.run("show", id)
    world.note(view, "pending")
    result = view["export"]["result"]["rows"]
    question.check(result, version.rows)
    model.exports[id] = Export(view, version, result, world.deadline(EXPORTS_EXPIRE), model.publications)
    return id


def require_refusal(world, cause):
    ran = world.site.call(*export_words(world, Question.choose(world)))
    ran.require(1)
    assert cause in ran.errors, ran.errors


def withdraw(world, id):
    del world.model.exports[id]
    world.note(world.site.run("withdraw", id, "--key", world.site.key("analyst")), "withdrawn")


def release(world, id):
    model = world.model
    export = model.exports.pop(id)
    world.note(world.site.approve(export.view), "released")
    world.releases += 1
    outbox, stem = world.site.root / "outbox/partner", f"partner-{world.releases:06}"
    _, *rows = csv.reader((outbox / f"{stem}.csv").read_text().splitlines())
    assert rows == as_text(export.result), f"{stem} is not what its reviewer saw"
    copies = world.folder / "copies"
    copies.mkdir(exist_ok=True)
    for path in outbox.glob(f"{stem}.*"):
        shutil.copy(path, copies)
    model.holds[f"release_{id.replace('-', '_')}"] = Hold(export.version, world.deadline(RELEASES_HOLD))
    model.told.append(export.version)


def export(world):
    id = ask(world)
    if world.happens(0.6):
        release(world, id)


def decide_export(world):
    id = world.chance.choice(list(world.model.exports))
    if world.happens(0.6) and not world.model.is_export_blocked():
        release(world, id)
    elif world.happens(0.5):
        world.note(world.site.decide("reject", world.model.exports.pop(id).view), "rejected")
    else:
        withdraw(world, id)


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
        question.check(answer["rows"], model.rows)
        model.told.append(model.main)
