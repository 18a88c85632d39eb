"""Drift on real months of flights: what it finds, and how often it cries wolf."""

import numpy as np
from flight_year import month, send, start

WORDS = ["distributed differently", "that the earlier deliveries lack"]


def alarms(site, request):
    """The columns whose distribution is reported."""
    drift = site.run("show", request["id"])["profile"]["drift"]
    return sorted(line.split()[0] for line in drift if any(words in line for words in WORDS))


def in_kilometres(rows, is_chosen):
    return rows.assign(distance=np.where(is_chosen, (rows.distance * 1.609344).round(), rows.distance).astype(int))


def test_a_change_of_unit_is_found_and_real_months_raise_few_alarms(site):
    start(site)
    chance = np.random.default_rng(1)
    false_alarms = {}
    for number in range(1, 13):
        rows = month(number)
        if number in (2, 7):
            for is_chosen in [chance.random(len(rows)) < 0.17, rows.carrier == "UA"]:
                damaged = send(site, in_kilometres(rows, is_chosen))
                assert "distance" in alarms(site, damaged)
                site.decide("reject", damaged)
                site.sequence -= 1
        request = send(site, rows)
        false_alarms |= {number: columns} if (columns := alarms(site, request)) else {}
        site.decide("approve", request)
    print(f"false alarms by month: {false_alarms}")
    assert sum(map(len, false_alarms.values())) <= 5


def test_a_shift_in_numbers_that_never_repeat_is_found(site):
    site.declare([{"name": "weight", "logicalType": "number"}, {"name": "serial", "logicalType": "integer"}])
    chance = np.random.default_rng(2)
    for turn, share_in_pounds in enumerate([0, 0, 0, 0, 0.17]):
        weights = chance.normal(75, 12, 5000)
        weights[: int(5000 * share_in_pounds)] *= 2.2
        lines = [f"{weight:.3f},{turn * 5000 + row}" for row, weight in enumerate(weights)]
        (site.root / "rows.csv").write_text("\n".join(["weight,serial", *lines]) + "\n")
        request = site.deliver("rows.csv")
        assert alarms(site, request) == ["weight"] * bool(share_in_pounds)
        site.decide("approve", request)
