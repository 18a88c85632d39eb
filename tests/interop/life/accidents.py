"""Damage from outside: another engine's commits, and files that are lost or altered. Each step ends with its repair."""

import hashlib
import time

import pyarrow as pa
import time_machine
from pyiceberg.expressions import EqualTo
from pyiceberg.types import StringType

from . import backups, deliveries, upkeep
from .site import TABLE
from .table import deliveries_in, in_pyiceberg, local


def foreign_rows(world, table):
    design = world.model.design
    row = {"id": 9999, "part": "z", "amount": 1, "pay": 1, design.name_of("value"): "foreign"}
    return pa.Table.from_pylist([row | {"_delivery": "foreign", "_record": 1}], schema=table.schema().as_arrow())


def commit_from_outside(world, offset):
    """By an engine whose clock is so many seconds ahead."""
    model, ours = world.model, world.table()
    past = [version.snapshot for version in model.versions if version.snapshot in ours.snapshots]
    unreferenced = [snapshot for snapshot in past if snapshot not in ours.refs.values()]
    branches = [f"staging_{id.replace('-', '_')}" for id in model.deliveries_in("pending")]
    kinds = ["append", "append", "expire", "expire", "delete", "tag", "untag", "branch", "unbranch", "alter", "drop"]
    if world.site.format_version == 3:
        # PyIceberg cannot write a table of this version.
        kinds = ["drop"]
    kind = world.chance.choice(kinds)
    with time_machine.travel(time.time() + offset), in_pyiceberg(world.site.root) as (catalog, table):
        if kind == "expire" and unreferenced:
            table.maintenance.expire_snapshots().by_id(world.chance.choice(unreferenced)).commit()
        elif kind == "delete" and model.rows:
            table.delete(EqualTo("id", world.chance.choice(model.rows).values["id"]))
        elif kind == "untag" and model.holds:
            table.manage_snapshots().remove_tag(world.chance.choice(list(model.holds))).commit()
        elif kind == "tag":
            table.manage_snapshots().create_tag(ours.main, "foreign").commit()
        elif kind == "branch":
            table.manage_snapshots().create_branch(ours.main, "foreign").commit()
            catalog.load_table(TABLE).append(foreign_rows(world, table), branch="foreign")
        elif kind == "unbranch" and branches:
            table.manage_snapshots().remove_branch(world.chance.choice(branches)).commit()
        elif kind == "alter":
            table.update_schema().add_column("foreign", StringType()).commit()
        elif kind == "drop":
            catalog.drop_table(TABLE)
        else:
            kind = "append"
            table.append(foreign_rows(world, table))
    world.log(f"  PyIceberg: {kind}")
    return kind


def foreign_commit(world):
    world.site.run("table", "repair", TABLE, *world.site.signed("auditor"), status=1)
    before = data_files(world.site.root / "state/warehouse")
    # An engine whose clock is behind the table's writes metadata that Iceberg refuses to read.
    is_behind = world.happens(0.1)
    offset = max(world.now + world.ahead, world.table().metadata["last-updated-ms"] / 1000 - time.time())
    kind = commit_from_outside(world, 0 if is_behind else offset)
    foreign = data_files(world.site.root / "state/warehouse") - before
    if kind in ("tag", "untag") and not is_behind and world.happens(0.5):
        # Our commits go on after a change of tags, and carry it along.
        upkeep.hold(world)
    repair(world, stops_commits=kind in ("append", "branch"))
    assert foreign <= data_files(world.site.root / "state/set-aside"), "foreign rows were not kept aside"


def data_files(folder):
    """Their contents."""
    return {path.read_bytes() for path in folder.rglob("*.parquet")}


def can_be_rebuilt(world, path):
    """Rows are rebuilt by replaying deliveries. A correction cannot be replayed without those before it."""
    purged = [world.model.deliveries[id] for id in world.model.deliveries_in("purged")]
    first = min((delivery.publication for delivery in purged if delivery.publication), default=None)
    corrections = [delivery for delivery in world.model.deliveries.values() if delivery.mode != "append"]
    can_replay = first is None or all(correction.publication < first for correction in corrections)
    if can_replay and not world.model.erased:
        return True
    return any(copy.read_bytes() == path.read_bytes() for copy in world.backup.place.rglob(path.name))


def choose_file(world):
    """One that main, a hold, a waiting delivery or an older snapshot needs."""
    model, table = world.model, world.table()
    past = [version.snapshot for version in model.versions if version.snapshot in table.snapshots]
    branches = [table.refs[f"staging_{id.replace('-', '_')}"] for id in model.deliveries_in("pending")]
    snapshot = table.main if world.happens(0.6) else world.chance.choice(past + branches)
    paths = {
        "data": table.data_files(snapshot),
        "deletes": table.delete_files(snapshot),
        "manifest": [local(manifest.manifest_path) for manifest in table.manifests(snapshot)],
        "list": [local(table.manifest_list(snapshot))],
        "metadata": [],
        "catalog": [world.site.root / "state/catalog.db"],
    }
    kinds = ["data", "data", "data", "manifest", "manifest", "list", "metadata", "catalog"]
    kind = "deletes" if world.happens(0.3) and paths["deletes"] else world.chance.choice(kinds)
    if kind == "catalog":
        return paths[kind][0]
    candidates = [path for path in paths[kind] if can_be_rebuilt(world, path)]
    # One draw whatever the number of files, which can differ between two runs of a seed.
    place = world.chance.random()
    return candidates[int(place * len(candidates))] if candidates else table.metadata_file


def damage_file(world):
    path = choose_file(world)
    is_pointer = path.suffix in (".db", ".json")
    content = bytearray(path.read_bytes())
    # Most bits of the catalog are in empty space, and some of the metadata's change nothing that matters.
    place = 0 if is_pointer else int(world.chance.random() * len(content))
    if world.happens(0.5):
        world.log(f"  lost: {path}")
        for each in path.parent.glob(f"{path.name}*"):
            each.unlink()
    else:
        world.log(f"  flipped: byte {place} of {path}")
        had = deliveries_in(bytes(content)) if path.suffix == ".parquet" else None
        content[place] ^= 1 << world.chance.randrange(8)
        path.write_bytes(content)
        if had is not None:
            world.model.damaged_files[hashlib.sha256(content).hexdigest()] = had
    repair(world, stops_commits=is_pointer)


def get_stuck(world):
    """Approves a delivery that cannot be published yet. Returns its id, unless it is then rejected."""
    id = world.chance.choice(deliveries.approvable(world.model))
    digest = world.model.deliveries[id].view["digest"]
    world.site.call("approve", id, *world.site.signed("reviewer1"), "--digest", digest).require(1, 3)
    assert world.site.states()[id] == "approved"
    world.model.states[id] = "approved"
    if world.happens(0.6):
        return id
    # Its branch cannot be removed yet either, which may be reported.
    world.site.call("reject", id, *world.site.signed("reviewer2")).require(0, 1, 3)
    assert world.site.states()[id] == "rejected"
    world.model.states[id] = "rejected"
    return None


def repair(world, stops_commits):
    model, site = world.model, world.site
    audit = site.call("audit", "verify")
    assert audit.status != 0, "the audit has not noticed"
    if world.happens(0.5):
        backups.back_up_damaged_site(world)
    stuck = waiting = None
    if stops_commits and deliveries.approvable(model) and world.happens(0.5):
        stuck = get_stuck(world)
    elif stops_commits and world.happens(0.5):
        waiting, _ = deliveries.send(world, model.design)
        site.call("ingest").require(0, 1, 3)
        assert site.states()[waiting] == "checking"

    view = site.open(model.next_id("C"), "table", "repair", TABLE, *site.signed("auditor"))
    world.note(view, "pending")
    world.log(f"  {[point['text'] for point in view['change']['points']]}")
    world.note(site.approve(view), "published")
    site.insist("ingest").require(0, 1)
    deliveries.follow_restaging(world)
    if stuck:
        deliveries.note_approval(world, site.run("show", stuck))
    if waiting:
        deliveries.note_verdict(world, site.run("show", waiting))
