"""A site, its model, and what lies outside both and so outlasts a restore."""

import itertools
import random

from .model import Deadline, Model
from .site import Site
from .table import Table


class World:
    def __init__(self, folder, seed, log):
        self.folder = folder
        self.log = log
        self.chance = random.Random(seed)
        self.site = Site(folder, log)
        self.model = Model()
        self.step = 0
        # The seconds that have really been skipped, and those by which the clock is wrongly ahead of that.
        self.now = 0
        self.ahead = 0
        self.numbers = itertools.count(1)
        self.sequences = {}
        self.sent_files = []
        self.releases = 0
        self.periods = 0
        self.backup = None

    def table(self):
        return Table(self.site.root)

    def fresh_name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def happens(self, probability):
        return self.chance.random() < probability

    def deadline(self, seconds):
        return Deadline(self.now + seconds, is_exact=not self.ahead)

    def may_have_passed(self, deadline):
        return deadline.at <= self.now

    def must_have_passed(self, deadline):
        return deadline.at <= self.now and deadline.is_exact and not self.ahead

    def move_main(self, rows, is_promised=True):
        """Main should now have these rows, in whichever snapshot."""
        self.model.move_main(self.table().main, rows, self.now, is_promised)

    def note(self, view, *states):
        """Requires that a request is in one of these states, and has the model remember which."""
        causes = [view["blocked_on"], *(finding["message"] for finding in view["findings"])]
        assert view["state"] in states, f"{view['id']} is {view['state']}, not {states}: {causes}"
        self.model.states[view["id"]] = view["state"]
        return view["state"]
