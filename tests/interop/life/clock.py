"""Time that passes, and a clock that is wrong."""

from . import exports, upkeep
from .model import DAY
from .site import TABLE


def confirm(world):
    world.site.insist("clock", "--confirm", "--reason", "agreed").require(0)
    world.site.run("ingest")
    exports.follow_expiry(world)


def let_time_pass(world):
    # The extra minutes keep the clock clear of every deadline, all of which are whole days away.
    world.now += world.chance.choice([3, 3, 12, 12, 40, 400]) * DAY + 300
    world.site.set_clock(world.now)
    confirm(world)


def set_clock_ahead(world):
    """It stays wrong for some steps, in which nothing may expire early."""
    world.ahead = world.chance.choice([45, 400, 4000]) * DAY
    world.site.set_clock(world.now + world.ahead)
    upkeep.maintain(world)


def put_clock_right(world):
    world.ahead = 0
    world.site.set_clock(world.now)
    world.site.run("ingest")
    exports.follow_expiry(world)


def set_clock_behind(world):
    """A little skew is tolerated. With more, nothing changes until the clock is right again."""
    if world.happens(0.5):
        world.site.set_clock(world.now - 20)
        upkeep.hold(world)
    else:
        world.site.set_clock(world.now - world.chance.choice([600, 400 * DAY]))
        words = ["table", "hold", TABLE, "--name", "never", "--for", "1d", *world.site.signed("auditor")]
        world.site.run(*words, status=3)
    world.site.set_clock(world.now)
