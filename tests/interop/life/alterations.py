"""Changes of the table's columns and partitioning."""

import copy

from . import deliveries, edits
from .model import COLUMNS, Design

PARTITIONINGS = [["part"], ["truncate(16, id)"], ["part", "truncate(16, id)"]]


def new_column(world):
    name = world.fresh_name("column")
    return {"name": name, "id": name, "logicalType": "string"}


def redesign(world):
    columns, partition_by = copy.deepcopy(world.model.design)
    added = columns[len(COLUMNS) :]
    match world.chance.choice(["add", "rename", "drop", "widen", "partition"]):
        case "widen" if columns[0]["physicalType"] == "int":
            columns[0]["physicalType"] = "bigint"
        case "rename":
            world.chance.choice(columns[len(COLUMNS) - 1 :])["name"] = world.fresh_name("column")
        case "drop" if added:
            columns.remove(world.chance.choice(added))
        case "partition":
            partition_by = world.chance.choice([other for other in PARTITIONINGS if other != partition_by])
        case _:
            columns.append(new_column(world))
    return Design(columns, partition_by)


def propose(world, wanted):
    world.log(f"  {[column['name'] for column in wanted.columns]} by {wanted.partition_by}")
    world.model.alteration = (edits.put_in_force(world, wanted, world.model.rules), wanted)


def alter(world):
    design = world.model.design
    if world.happens(0.1):
        # A rejected change is not asked for again by itself, so this is one that no later step can repeat.
        propose(world, Design([*design.columns, new_column(world)], design.partition_by))
        world.note(world.site.decide("reject", world.model.alteration[0]), "rejected")
        world.model.alteration = None
        assert not edits.put_in_force(world, design, world.model.rules)
        return
    wanted = redesign(world)
    propose(world, wanted)
    # The metric files already have the new name of a column that they read, so no export would work meanwhile.
    if wanted.name_of("value") != design.name_of("value") or world.happens(0.6):
        approve_alteration(world)


def approve_alteration(world):
    view, wanted = world.model.alteration
    waiting = None
    if world.happens(0.25):
        waiting, _ = deliveries.send(world, wanted)
        world.site.call("ingest").require(0, 1)
        world.note(world.site.run("show", waiting), "checking")
    world.note(world.site.approve(view), "published")
    world.model.design = wanted
    world.model.alteration = None
    if waiting:
        world.site.insist("ingest").require(0, 1)
        deliveries.note_verdict(world, world.site.run("show", waiting))
