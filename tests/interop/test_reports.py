"""Saved reports, and the statistics that they can have."""

import json
import shutil
import subprocess
import time
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from conftest import BINARY, Site
from flight_year import month, release, released_table, send, start, with_dimensions
from partner_site import PartnerSite, csv
from scipy.optimize import linprog

MONTHLY = """
reports:
  - name: monthly
    destination: partner
    purpose: the monthly return
    period: month
    where: ["month={month}"]
    tables:
      - {name: carriers, metrics: [flights, total_distance], by: [carrier]}
      - {name: airports, metrics: [flights, mean_departure_delay], by: [origin, part_of_day]}
      - {name: destinations, metrics: [flights, total_distance], by: [dest]}
      - {name: months, metrics: [total_distance, mean_departure_delay], by: [month, origin], where: ["month<={month}"]}
      - {name: so_far, metrics: [flights], by: [carrier, origin], where: []}
"""
TABLES = {
    "carriers": ["carrier"],
    "airports": ["origin", "part_of_day"],
    "destinations": ["dest"],
    "months": ["month", "origin"],
    "so_far": ["carrier", "origin"],
}


def run(site, period, name="monthly", status=0):
    return site.run("report", "run", name, "--period", period, "--key", "analyst", status=status)


def true_figures(rows, by):
    groups = with_dimensions(rows).astype({"month": str}).groupby(by)
    sums = {"flights": ("flight", "size"), "total_distance": ("distance", "sum")}
    return groups.agg(**sums, mean_departure_delay=("dep_delay", "mean")).reset_index().set_index(by, drop=False)


def test_a_year_of_five_tables_takes_twelve_requests_and_every_total_can_leave(site):
    start(site, MONTHLY)
    months, left, safe = [], 0, 0
    for number in range(1, 13):
        months.append(month(number))
        site.decide("approve", send(site, months[-1]))
        assert release(site, run(site, f"2013-{number:02}"))["state"] == "released"
        for name, by in TABLES.items():
            true = true_figures(pd.concat(months) if name in ("months", "so_far") else months[-1], by)
            table = released_table(site, number, name)
            for row in table:
                assert row.pop("period") == f"2013-{number:02}"
                key = tuple(row.pop(dimension) for dimension in by)
                real = true.loc[key if len(by) > 1 else key[0]]
                assert real.flights >= 10
                assert all(float(figure) == pytest.approx(real[metric]) for metric, figure in row.items() if figure)
            left, safe = left + len(table), safe + (true.flights >= 10).sum()
    print(f"{left} of {safe} cells of ten flights or more left")
    assert [request["id"] for request in site.run("list", "--kind", "export")] == [f"E-{n}" for n in range(1, 13)]

    totals = site.ask("flights", "total_distance", "--by", "month")["export"]["result"]["rows"]
    assert totals == [[str(n), str(len(rows)), f"{rows.distance.sum()}.00"] for n, rows in enumerate(months, 1)]
    assert site.run("audit", "verify")["verified"]


def test_the_same_table_outside_a_report_costs_its_total(site):
    """January has a carrier with one flight."""
    start(site)
    site.decide("approve", send(site, month(1)))
    first = site.ask("flights", "--by", "carrier")
    total = site.ask("flights")["export"]
    assert total["result"]["rows"] == []
    assert total["costs"] == [{"request": first["id"], "was_pending": True, "cells": 1}]


@pytest.fixture
def shop(gate):
    """Orders of three months in 2025, with a report on them."""
    gate.objects[0]["properties"] += [{"name": "day", "logicalType": "date"}]
    report = {"name": "monthly", "destination": "out", "purpose": "returns", "period": "month"}
    report["where"] = ["day.month={first_day}"]
    report["tables"] = [{"name": "notes", "metrics": ["n", "sum"], "by": ["note"]}, {"name": "all", "metrics": ["n"]}]
    gate.metrics = {"name": "m", "table": "sales.orders", "label": "INTERNAL", "disclosure": {"unit": "row"}}
    gate.metrics["dimensions"] = [{"name": "note"}, {"name": "day", "grains": ["month"]}]
    gate.metrics["metrics"] = [{"name": "n", "agg": "count"}, {"name": "sum", "agg": "sum", "expr": "amount"}]
    gate.metrics["reports"] = [report]
    declare(gate)
    sizes = {"01": {"a": 30, "b": 12, "rare": 1}, "02": {"a": 45, "b": 12, "c": 20}, "03": {"a": 20}}
    rows = [(note, number) for number, notes in sizes.items() for note, n in notes.items() for _ in range(n)]
    lines = [f"{id},10,{note},2025-{number}-15" for id, (note, number) in enumerate(rows)]
    gate.decide("approve", gate.send(csv("id,amount,note,day", *lines)))
    return gate


def declare(site, status=0):
    (site.root / "metrics").mkdir(exist_ok=True)
    (site.root / "metrics/m.yaml").write_text(json.dumps(site.metrics))
    return site.configure(status=status)


def test_a_reviewer_sees_what_changed_and_the_requester_nothing_early(shop):
    first = run(shop, "2025-01")
    assert run(shop, "2025-01")["id"] == first["id"]
    january = shop.run("show", first["id"], "--key", "reviewer1")["export"]
    assert january["result"]["rows"] == [["2025-01", "a", "30", "300"]]
    assert january["more"][0]["sheet"]["rows"] == [["2025-01", "43"]]
    assert [row[:2] for row in january["withheld"]["rows"]] == [["notes", "b"], ["notes", "rare"]]
    shop.decide("approve", first)

    second = run(shop, "2025-02")
    since = shop.run("show", second["id"], "--key", "reviewer1")["export"]["since_last"]
    assert (since["id"], since["tables"]["rows"][0]) == (first["id"], ["notes", "3, and 1 last time; 2 new (b, c)"])
    assert ["notes", "a", "n", "30", "45", "+50.0%"] in since["largest_changes"]["rows"]
    own = shop.run("show", second["id"], "--key", "analyst")
    assert (own["rows"], own["export"]["more"], own["export"]["since_last"]) == (None, [], None)
    shop.decide("approve", second)
    assert shop.run("show", run(shop, "2024-12")["id"], "--key", "reviewer1")["export"]["since_last"] is None
    assert "has left before, as E-1" in str(shop.run("show", run(shop, "2025-01")["id"])["findings"])


def test_a_receiving_site_takes_every_table(shop, tmp_path):
    far = PartnerSite(tmp_path / "far")
    text, number = {"logicalType": "string"}, {"logicalType": "integer"}
    columns = {
        "notes": {"period": text, "note": text, "n": number, "sum": number},
        "all": {"period": text, "n": number},
    }
    far.objects = [
        {"name": name, "properties": [{"name": column} | kind for column, kind in own.items()]}
        for name, own in columns.items()
    ]
    far.feed |= {"table": None, "tables": {"notes": "far.notes", "all": "far.all"}}
    far.settings["feeds"] = {"out": far.feed}
    far.set_key((shop.root / "keys/site.pub").read_bytes())
    far.configure()
    for sequence, period in enumerate(["2025-01", "2025-02"], 1):
        shop.decide("approve", run(shop, period))
        files = {path.name: path.read_bytes() for path in (shop.root / "outbox/out").glob(f"out-{sequence:06}.*")}
        far.decide("approve", far.receive(files))
    assert sorted(far.table("far.all").scan().to_arrow()["n"].to_pylist()) == [43, 77]
    assert far.table("far.notes").scan().to_arrow().num_rows == 4
    draft = far.run("contract", "infer", *sorted((shop.root / "outbox/out").glob("out-000002.*.csv")))["contract"]
    assert "- name: notes" in draft and "- name: all" in draft


def test_a_restored_site_recalls_every_table(shop, tmp_path):
    shop.run("backup", tmp_path / "backup")
    shop.decide("approve", run(shop, "2025-01"))
    shop.run("restore", tmp_path / "backup", tmp_path / "restored", "--key", "auditor")
    restored = Site(tmp_path / "restored")
    shutil.copy(shop.root / "analyst", restored.root)
    assert restored.run("reconcile", shop.root / "outbox/out")["recalled"] == ["out-000001"]
    question = ["n", "--where", "note=b", "--where", "day.month=2025-01-01", "--to", "out", "--purpose", "p"]
    asked = restored.run("export", *question, "--key", "analyst")
    assert restored.run("show", asked["id"])["export"]["result"]["rows"] == []


BY_AUDITOR = ["--reason", "a spill", "--key", "auditor"]


def approve_twice(site, request):
    site.decide("approve", request)
    site.decide("approve", request, "reviewer2")
    assert site.run("audit", "verify")["verified"]


def purge(site, delivery):
    approve_twice(site, site.run("purge", delivery["id"], *BY_AUDITOR))


def files_with(site, marker):
    return [path for path in (site.root / "state").rglob("*") if path.is_file() and marker in path.read_bytes()]


def test_a_purge_erases_what_only_its_rows_named(shop):
    lines = [f"{id},10,zqsecret,2025-03-15" for id in range(1000, 1015)]
    spill = shop.send(csv("id,amount,note,day", *lines), name="spill.csv")
    shop.decide("approve", spill)
    shop.metrics["reports"][0]["tables"].reverse()
    declare(shop)
    report = run(shop, "2025-03")
    shop.run("comment", report["id"], "is zqsecret meant?", "--key", "reviewer1")
    shop.decide("approve", report)
    purge(shop, spill)
    assert files_with(shop, b"zqsecret") == []


@pytest.mark.parametrize("remedy", ["purge", "erase"])
def test_a_message_for_the_sender_goes_from_receipts_with_its_delivery(shop, remedy):
    spill = shop.send(csv("id,amount,note,day", "1000,1,zqsecret,2025-03-15"), name="spill.csv")
    shop.run("reject", spill["id"], "--reason", "no", "--message", "zqsecret is wrong", "--key", "reviewer1")
    ask = ["feed", "receipt", spill["feed"], "--to", "out", "--purpose", "p", "--key", "auditor"]
    released = shop.decide("approve", shop.run(*ask))
    assert b"zqsecret" in (shop.root / "outbox/out/out-000001.csv").read_bytes()
    waiting = shop.run(*ask)
    if remedy == "purge":
        purge(shop, spill)
    else:
        approve_twice(shop, shop.run("erase", "sales.orders", "--where", "note=zqsecret", *BY_AUDITOR))
    assert [shop.run("show", receipt["id"])["state"] for receipt in (released, waiting)] == ["released", "withdrawn"]
    shop.run(*ask)
    assert files_with(shop, b"zqsecret") == []


def serve_until_there_are_exports(shop, count):
    command = [BINARY, "serve", "--listen", "127.0.0.1:0"]
    workers = [subprocess.Popen(command, cwd=shop.root) for _ in range(2)]
    try:
        deadline = time.monotonic() + 120
        while len(shop.run("list", "--kind", "export")) < count:
            assert time.monotonic() < deadline
    finally:
        for worker in workers:
            worker.terminate()
            worker.wait()
    return shop.run("list", "--kind", "export")


def test_a_schedule_asks_once_for_the_last_period_and_again_if_a_purge_withdraws_that(shop):
    shop.metrics["reports"][0]["schedule"] = {"requester": "analyst", "after": "0s"}
    declare(shop)
    spill = shop.send(csv("id,amount,note,day", "1000,1,a,2025-03-15"), name="spill.csv")
    shop.decide("approve", spill)
    last_month = f"{datetime.now(UTC).replace(day=1) - timedelta(days=1):%Y-%m}"
    (request,) = serve_until_there_are_exports(shop, 1)
    assert (request["by"], request["state"]) == ("analyst", "pending")
    assert request["export"]["report"]["period"] == last_month and request["export"]["report"]["is_scheduled"]
    assert shop.run("report", "list")[0]["last_run"]["id"] == request["id"]

    purge(shop, spill)
    assert [request["state"] for request in serve_until_there_are_exports(shop, 2)] == ["withdrawn", "pending"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"where": ["day.month=2025-01-01"]}, "depends on its period"),
        ({"where": ["day.month={moon}"]}, "unknown placeholder"),
        ({"where": ["day.month={period}"]}, "give a value of type date"),
        ({"where": ["day.month=={first_day}"]}, "sign of comparison"),
        ({"destination": "oot"}, "did you mean `out`"),
        ({"tables": [{"name": "t", "metrics": ["summ"]}]}, "did you mean `sum`"),
        ({"tables": [{"name": "a.b", "metrics": ["n"]}]}, "cannot be a name"),
        ({"schedule": {"requester": "reviewer1", "after": "5d"}}, "not among the site's analysts"),
        ({"period": "fortnight"}, "not one of day, week, month"),
    ],
)
def test_a_faulty_report_is_refused_with_its_place(shop, edit, cause):
    shop.metrics["reports"][0] |= edit
    said = str(declare(shop, status=2))
    assert cause in said and "metrics/m.yaml" in said


def test_a_mistyped_period_or_name_is_refused(shop):
    assert "write it like" in str(run(shop, "2025-1", status=2))
    assert "has not begun" in str(run(shop, "2999-01", status=2))
    assert "did you mean `monthly`" in str(run(shop, "2025-01", name="montly", status=1))
    assert shop.run("list", "--kind", "export") == []


STATISTICS = """  - {name: median_delay, agg: median, expr: dep_delay}
  - {name: p90_delay, agg: percentile, percent: 90, expr: dep_delay}
  - {name: sd_delay, agg: standard_deviation, expr: dep_delay}
"""


def test_statistics_agree_with_numpy(site):
    start(site, STATISTICS)
    rows = month(1)
    site.decide("approve", send(site, rows))
    export = site.ask("median_delay", "p90_delay", "sd_delay", "--by", "origin,carrier", "--totals")["export"]
    exact = 0
    for origin, carrier, median, p90, deviation in export["result"]["rows"]:
        chosen = ((rows.origin == origin) | (origin == "(all)")) & ((rows.carrier == carrier) | (carrier == "(all)"))
        delays = rows.dep_delay[chosen].dropna().to_numpy(float)
        spread = np.subtract(*np.percentile(delays, [75, 25]))
        for figure, percent in [(median, 50), (p90, 90)]:
            if figure is not None:
                assert len(delays) * min(percent, 100 - percent) >= 1000
                assert abs(float(figure) - np.percentile(delays, percent)) <= spread / 2
                exact += float(figure) == pytest.approx(np.percentile(delays, percent))
        assert deviation is None or float(deviation) == pytest.approx(delays.std(ddof=1))
    assert exact > 50 and all(export["result"]["rows"][-1])


def test_no_statistic_shows_one_record(gate):
    metrics = [{"name": agg, "agg": agg, "expr": "amount"} for agg in ["median", "standard_deviation"]]
    gate.objects[0]["properties"] += [{"name": "person", "logicalType": "integer"}]
    gate.metrics = {"name": "m", "table": "sales.orders", "label": "INTERNAL", "disclosure": {"unit": "person"}}
    gate.metrics |= {"dimensions": [{"name": "note"}], "metrics": metrics}
    declare(gate)
    pay = [40_000 + 137 * n for n in range(41)]
    cells = {
        "distinct": list(enumerate(pay)),
        "equal": [(person, 7) for person in range(30)],
        "few": list(enumerate(pay[:19])),
        "one busy person": [(0, 42_741)] * 100 + list(enumerate(pay, 1)),
        "outlier": [*enumerate(pay), (99, 90_000)],
    }
    rows = [(note, person, amount) for note, own in cells.items() for person, amount in own]
    lines = [f"{id},{amount},{note},{person}" for id, (note, person, amount) in enumerate(rows)]
    gate.decide("approve", gate.send(csv("id,amount,note,person", *lines)))

    question = ["median", "standard_deviation", "--by", "note", "--to", "out", "--purpose", "p", "--key", "analyst"]
    export = gate.run("show", gate.run("export", *question)["id"])["export"]
    figures = {note: (median, deviation is not None) for note, median, deviation in export["result"]["rows"]}
    assert figures == {
        "distinct": ("42500.0", True),
        "equal": ("7.0", False),
        "few": (None, True),
        "one busy person": (None, True),
        "outlier": ("43000.0", False),
    }


def figures_of(gate, request):
    return gate.run("show", request["id"])["export"]["result"]["rows"]


def test_a_total_gives_no_withheld_standard_deviation_away(gate):
    gate.metrics = {"name": "m", "table": "sales.orders", "label": "INTERNAL", "disclosure": {"unit": "row"}}
    gate.metrics["dimensions"] = [{"name": "note"}]
    gate.metrics["metrics"] = [{"name": "sd", "agg": "standard_deviation", "expr": "amount"}]
    declare(gate)
    rows = [("equal", 1000)] * 20 + [("varied", 1000 + 7 * n) for n in range(30)]
    gate.decide("approve", gate.send(csv("id,note,amount", *(f"{id},{a},{b}" for id, (a, b) in enumerate(rows)))))
    ask = ["export", "sd", "--to", "out", "--purpose", "p", "--key", "analyst"]
    assert [row[0] for row in figures_of(gate, gate.run(*ask, "--by", "note"))] == ["varied"]
    assert figures_of(gate, gate.run(*ask)) == []


def test_the_totals_of_a_report_pin_none_of_its_small_cells(shop):
    """Only `a` has the amounts 1 and 2. If all its other rows are known, its single rows of 3 and 4 are too."""
    shop.metrics["dimensions"].append({"name": "amount"})
    shop.metrics["reports"][0]["tables"] = [{"name": "t", "metrics": ["n"], "by": ["note", "amount"], "totals": True}]
    declare(shop)
    sizes = {("a", 1): 50, ("a", 2): 50, ("a", 3): 1, ("a", 4): 1, ("b", 3): 40, ("b", 4): 40}
    rows = [cell for cell, n in sizes.items() for _ in range(n)]
    lines = [f"{id},{amount},{note},2025-04-15" for id, (note, amount) in enumerate(rows, 1000)]
    shop.decide("approve", shop.send(csv("id,amount,note,day", *lines), name="april.csv"))
    cells = list(sizes)
    known = [
        ([note in (cell[0], "(all)") and amount in (str(cell[1]), "(all)") for cell in cells], int(n))
        for _, note, amount, n in figures_of(shop, run(shop, "2025-04"))
    ]
    most = linprog([0, 0, -1, 0, 0, 0], A_eq=[row for row, _ in known], b_eq=[n for _, n in known], bounds=(1, None))
    assert len(known) >= 4 and (most.status == 3 or -most.fun >= 2)
