"""What a purge must take, and what it must leave."""

import dataclasses
import hashlib

from . import deliveries
from .table import deliveries_in


def carry_out(world, ids):
    model, table = world.model, world.table()
    states = world.site.states()
    for id, export in list(model.exports.items()):
        # One that was asked for after the rows came is withdrawn, even if they had left main again by then.
        may_go = any(0 < model.deliveries[purged].publication <= export.publications for purged in ids)
        if export.version.has_rows_of(ids) or (may_go and states[id] == "withdrawn"):
            model.states[id] = "withdrawn"
            del model.exports[id]
    for id in ids:
        model.states[id] = "purged"
    refs = {hold.version: name for name, hold in model.holds.items()} | {model.main: "main"}
    for version in [version for version in model.versions if version.has_rows_of(ids)]:
        assert version.snapshot not in table.snapshots, f"snapshot {version.snapshot} has outlasted the purge"
        version.is_cleansed = True
        model.versions.remove(version)
        if version in refs:
            rows = [row for row in version.rows if row.delivery not in ids]
            replace(model, version, table.refs[refs[version]], rows)
    follow_copies(world, table)
    deliveries.follow_restaging(world)
    require_gone(model, world.site.root / "state")


def follow_copies(world, table):
    """A snapshot that removed the rows may name their partitions, so it gives way to a copy with the same rows."""
    model = world.model
    entries = world.site.run("audit", "search", "--event", "cleansed")
    copies = {old: new for entry in entries for old, new in entry["replaced"] if old in entry.get("whole", [])}
    for version in [version for version in model.versions if version.snapshot in copies]:
        assert version.snapshot not in table.snapshots
        for change in model.changes.values():
            if change.subject is version:
                change.subject = dataclasses.replace(version)
        version.snapshot = copies[version.snapshot]


def replace(model, version, snapshot, rows):
    """Main and the holds move to a copy. A pending rollback does not, since its snapshot is gone."""
    cleansed = dataclasses.replace(version, snapshot=snapshot, rows=rows, is_cleansed=False)
    model.versions.append(cleansed)
    if model.main is version:
        model.main = cleansed
    for hold in model.holds.values():
        if hold.version is version:
            hold.version = cleansed
    # The copy is now the nearest to what was told, so maintenance keeps it.
    for remembered in (model.told, model.recalled):
        if version in remembered:
            remembered.append(cleansed)


def require_gone(model, folder):
    """That no file under a site's state or a backup is a purged original, or a data file with purged rows."""
    purged = set(model.deliveries_in("purged"))
    needed = {digest for id in model.deliveries.keys() - purged for digest in model.deliveries[id].files}
    originals = {digest for id in purged for digest in model.deliveries[id].files} - needed
    for path in (path for path in folder.rglob("*") if path.is_file()):
        content = path.read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        assert digest not in originals, f"{path} is a file of a purged delivery"
        if digest in model.damaged_files:
            assert not model.damaged_files[digest] & purged, f"the damaged file {path} has purged rows"
        elif content.startswith(b"PAR1"):
            assert not deliveries_in(content) & purged, f"{path} has purged rows"
