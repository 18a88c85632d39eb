"""Backups, restoring them to see that they are whole, and going on from one after the site is lost."""

import copy
import shutil
from dataclasses import dataclass
from pathlib import Path

from . import clock, exports, purges
from .comparison import require_as_modelled
from .model import Model


@dataclass
class Backup:
    place: Path
    model: Model
    # How many releases had left by then.
    releases: int
    # Its files, as they were when it was last restored, and how many entries its ledger had.
    listing: dict | None = None
    entries: int | None = None


def listing(place):
    statuses = {path: path.stat() for path in place.rglob("*")}
    return {path: (status.st_ino, status.st_size, status.st_ctime_ns) for path, status in statuses.items()}


def restore_into(world, folder):
    """Returns how many entries the backup's ledger has."""
    words = ["restore", world.backup.place, folder, "--key", world.site.key("auditor")]
    ran = world.site.attempt(*words)
    if ran is None and (folder / "icelock.toml").exists() and not (folder / "unfinished-restore").exists():
        # It died with only its audit left to do, and nothing is ever restored over a whole site.
        shutil.rmtree(folder)
    restored = (ran or world.site.call(*words)).require(0)
    assert restored["audit"]["verified"], restored
    return restored["backup"]["entries"]


def check_latest(world, may_be_newer=False):
    """After a backup that was cut short or found damage, the place holds either that one or the one before."""
    folder = world.folder / "restored to check"
    entries = restore_into(world, folder)
    if may_be_newer and entries != world.backup.entries:
        world.backup = Backup(world.backup.place, copy.deepcopy(world.model), world.releases)
    require_as_modelled(world.site, folder, world.backup.model)
    world.backup.entries = entries
    world.backup.listing = listing(world.backup.place)
    shutil.rmtree(folder)


def has_changed(backup):
    return backup.listing != listing(backup.place)


def back_up(world):
    # A restored site is another copy, and may not back up over the original.
    place = world.folder / f"backup {world.chance.choice([1, 1, 2])} of {world.site.root.name}"
    ran = world.site.attempt("backup", place)
    if ran is None and place == world.backup.place:
        check_latest(world, may_be_newer=True)
    (ran or world.site.call("backup", place)).require(0)
    world.backup = Backup(place, copy.deepcopy(world.model), world.releases)
    purges.require_gone(world.model, place)
    if world.happens(0.3):
        world.site.run("backup", place, "--verify")


def back_up_damaged_site(world):
    ran = world.site.call("backup", world.backup.place)
    ran.require(1)
    assert ran.errors, "it names no damage"
    check_latest(world, may_be_newer=True)


def restore(world):
    """The site is lost, with all that has happened since its latest backup."""
    if world.happens(0.5):
        back_up(world)
    site, lost = world.site, world.site.root
    site.root = world.folder
    shutil.rmtree(lost)
    folder = world.folder / world.fresh_name("site ")
    restore_into(world, folder)
    site.root = folder
    world.model = copy.deepcopy(world.backup.model)
    if not world.model.is_export_blocked():
        exports.require_refusal(world, "reconcile")
    # The backup knows nothing of the time that has passed since.
    clock.confirm(world)
    copies = [world.folder / "copies"] if world.releases else []
    # What the agent was told is always a gap, and only `--accept` goes past one.
    assert site.run("reconcile", *copies, "--accept", "--reason", "agreed")["exports_go_on"]
    recalled = {entry["snapshot"] for entry in site.run("audit", "search", "--event", "recalled")}
    world.model.recalled += [version for version in world.model.versions if version.snapshot in recalled]
    world.model.has_forgotten_releases |= world.releases > world.backup.releases
    back_up(world)
