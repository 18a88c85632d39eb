"""A recipient who knows which routes exist, and narrows each withheld count with SciPy's linear programming."""

import math

import numpy as np
import pandas as pd
import pytest
from flight_year import month, send, start, with_dimensions
from partner_site import messages
from scipy.optimize import linprog
from scipy.sparse import csr_array

ROUTES = ["month", "carrier", "origin", "dest"]
DIMENSIONS = [*ROUTES, "part_of_day"]
THRESHOLD = 10
GROUPINGS = {
    "routes": ["dest", "carrier", "origin", "dest,origin", "carrier,origin", "month,dest", "month,carrier",
               "dest,carrier", "dest,part_of_day"],
    "fine first": ["dest,carrier", "month,dest,origin", "carrier,origin,part_of_day", "month,carrier", "dest,origin",
                   "month,dest", "dest", "carrier", "month"],
}  # fmt: skip
# The first sequence names the part of the day only in its last export, when it is too late to allow for it.
LEFT_AGAINST_ALL_DIMENSIONS = {"routes": 0, "fine first": 1}


class Recipient:
    def __init__(self, rows):
        self.groups = with_dimensions(rows).groupby(DIMENSIONS).size().reset_index(name="rows").astype({"month": str})
        self.released, self.small, self.safe = [], [], 0

    def receive(self, by, result):
        figures = {tuple(row[:-1]): int(row[-1]) for row in result}
        for key, members in self.groups.groupby(by).groups.items():
            cell = self.groups.index.isin(members)
            figure = figures.pop(key if isinstance(key, tuple) else (key,), None)
            if self.size(cell) < THRESHOLD:
                assert figure is None
                self.small.append(cell)
                continue
            self.safe += 1
            if figure is not None:
                assert figure == self.size(cell)
                self.released.append(cell)
        assert not figures

    def size(self, cell):
        return self.groups.rows.values[cell].sum()

    def intervals(self, knows):
        """Of each small cell, for one who knows which combinations of these dimensions have rows."""
        combinations = self.groups.groupby(knows).ngroup().values
        exists = csr_array((np.ones(len(combinations)), (combinations, np.arange(len(combinations)))))
        at_least_one = {"A_ub": -exists, "b_ub": -np.ones(exists.shape[0])}
        known = csr_array(np.array(self.released, dtype=float))
        counts = known @ self.groups.rows.values
        found = []
        for cell in np.unique(np.array(self.small), axis=0).astype(float):
            low, high = (linprog(sign * cell, A_eq=known, b_eq=counts, **at_least_one) for sign in (1, -1))
            assert low.status == 0 and high.status in (0, 3), (low.message, high.message)
            found.append((math.ceil(low.fun - 1e-6), math.inf if high.status else math.floor(1e-6 - high.fun)))
        return found


def attack(site, groupings, forgetting):
    start(site)
    rows = [month(1), month(2), month(3)]
    for part in rows:
        site.decide("approve", send(site, part))
    recipient = Recipient(pd.concat(rows))
    told = []
    for by in groupings:
        export = site.ask("flights", "--by", by)
        recipient.receive(by.split(","), export["export"]["result"]["rows"])
        told += filter(None, [export["export"]["narrowest_interval"]])
        if forgetting:
            site.run("withdraw", export["id"], "--key", "analyst")
    return recipient, told


def narrowest(intervals):
    return min(high - low for low, high in intervals)


@pytest.mark.parametrize("groupings", GROUPINGS)
def test_no_small_count_is_pinned_and_most_safe_cells_leave(site, groupings):
    recipient, told = attack(site, GROUPINGS[groupings], forgetting=False)
    intervals = recipient.intervals(ROUTES)
    print(f"{len(recipient.released)} of {recipient.safe} safe cells left, and {len(intervals)} are small")
    assert all(low < high for low, high in intervals)
    assert len(recipient.released) >= 0.85 * recipient.safe
    # Reviewers are told what is left against a recipient who knows the part of the day too.
    assert narrowest(told) == narrowest(recipient.intervals(DIMENSIONS)) == LEFT_AGAINST_ALL_DIMENSIONS[groupings]


def test_the_same_recipient_succeeds_if_each_export_is_forgotten(site):
    recipient, _ = attack(site, GROUPINGS["routes"], forgetting=True)
    assert any(low == high for low, high in recipient.intervals(ROUTES))


def test_a_memory_too_large_for_the_full_check_blocks_nothing_and_reviewers_are_told(site):
    start(site)
    with (site.root / "icelock.toml").open("a") as settings:
        settings.write("\n[exports]\nmax_steps = 20_000_000\n")
    site.decide("approve", send(site, month(1)))
    first = site.ask("flights", "--by", "carrier")
    assert "too large" not in messages(first, "warning")
    site.ask("flights", "--by", "dest,origin")
    last = site.ask("flights", "--by", "dest,part_of_day")
    assert last["state"] == "pending" and last["export"]["result"]["rows"]
    assert "too large for a full check of the bounds" in messages(last, "warning")
    assert last["export"]["narrowest_interval"] is None
