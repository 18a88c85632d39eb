"""What the erasure of one key must take, and what it must leave."""

import hashlib

from . import deliveries, purges
from .site import TABLE
from .table import values_in


def erase(world):
    model, site = world.model, world.site
    key = world.chance.choice(model.rows).values["id"]

    def has_key(holder):
        return any(row.values["id"] == key for row in holder.rows)

    view = site.open(model.next_id("C"), "erase", TABLE, "--where", f"id={key}", *site.signed("auditor"))
    world.note(view, "pending")
    assert view["rows"] == 1
    # A file that breaks the contract may be named because it has the key's number in another column.
    named = set(view["change"]["deliveries"])
    checked = model.deliveries_in("pending", "published", "retracted", "rejected")
    holders = {id for id in checked if has_key(model.deliveries[id])}
    assert holders - model.erased <= named, f"{view['id']} leaves out {holders - model.erased - named}"
    assert named & set(checked) <= holders, f"{view['id']} takes the originals of {named - holders}"

    world.note(site.approve(view), "published")
    model.erased |= named
    for id in named.intersection(model.deliveries_in("pending")):
        model.states[id] = "quarantined"
    first = min(model.deliveries[id].publication for id in holders if model.deliveries[id].publication)
    states = site.states()
    for id, export in list(model.exports.items()):
        if has_key(export.version) or (first <= export.publications and states[id] == "withdrawn"):
            model.states[id] = "withdrawn"
            del model.exports[id]

    table = world.table()
    entries = site.run("audit", "search", "--event", "cleansed", "--request", view["id"])
    copies = {old: new for entry in entries for old, new in entry["replaced"]}
    for version in [version for version in model.versions if has_key(version)]:
        assert version.snapshot not in table.snapshots, f"snapshot {version.snapshot} has outlasted the erasure"
        version.is_cleansed = True
        model.versions.remove(version)
        if version.snapshot in copies:
            rows = [row for row in version.rows if row.values["id"] != key]
            purges.replace(model, version, copies[version.snapshot], rows)
    purges.follow_copies(world, table)
    deliveries.follow_restaging(world)

    for path in (site.root / "state").rglob("*.parquet"):
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() not in model.damaged_files:
            assert key not in values_in(content, "id"), f"{path} has the erased key"
