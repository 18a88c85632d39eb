"""What leaves, against a solver and an output checker that share nothing with icelock."""

import itertools
import random
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import sent

DIMENSIONS = ["month", "carrier", "origin", "dest", "part_of_day"]
THRESHOLD = 10
# What each metric adds up. An average reveals its sum.
ADDS = {"flights": "rows", "total_distance": "distance", "mean_distance": "distance"}


def frame(site, *months):
    rows = sent(site, *months).to_pandas()
    return rows.assign(part_of_day=np.where(rows.hour < 12, "morning", "later"), month=rows.month.astype(str), rows=1)


class Recipient:
    """Keeps every released cell as an equation over the finest groups, and sees which small cells they determine."""

    def __init__(self, rows):
        self.groups = rows.groupby([*DIMENSIONS, "is_late"], as_index=False)[["rows", "distance"]].sum()
        self.known = {"rows": [], "distance": []}
        self.asked = {"rows": [], "distance": []}
        self.safe = self.released = 0

    def cells(self, scope, by):
        inside = self.groups[scope]
        for key, members in inside.groupby(by).groups.items() if by else [((), inside.index)]:
            yield (key if isinstance(key, tuple) else (key,)), self.groups.index.isin(members)

    def size(self, cell):
        return self.groups.rows.values[cell].sum()

    def receive(self, metric, by, scope, totals, result):
        figures = {tuple(row[:-1]): float(row[-1]) for row in result["rows"]}
        for kept in subsets(by) if totals else [by]:
            for key, cell in self.cells(scope, kept):
                figure = figures.pop(tuple(dict(zip(kept, key, strict=True)).get(name, "(all)") for name in by), None)
                self.asked[ADDS[metric]].append(cell)
                self.safe += self.size(cell) >= THRESHOLD
                if figure is not None:
                    total = self.groups[ADDS[metric]].values[cell].sum()
                    assert figure == pytest.approx(total / self.size(cell) if metric == "mean_distance" else total)
                    self.known[ADDS[metric]].append(cell)
                    self.released += 1
        assert not figures

    def solved(self, column):
        """How many sensitive cells lie in the span, by their distance from it in floating point."""
        late = self.groups.is_late.values
        scopes = [late | ~late, late, ~late]
        cells = [cell for scope in scopes for by in subsets(DIMENSIONS) for _, cell in self.cells(scope, by)]
        asked = np.unique(np.array(self.asked[column]), axis=0)
        sizes, overlaps = asked @ self.groups.rows.values, (asked * self.groups.rows.values.astype(float)) @ asked.T
        nested = (overlaps == sizes[None, :]) & (sizes[:, None] - sizes[None, :] < THRESHOLD)
        differences = [asked[outer] & ~asked[inner] for outer, inner in np.argwhere(nested)]
        small = [cell for cell in [*cells, *asked, *differences] if 0 < self.size(cell) < THRESHOLD]
        small = np.unique(np.array(small), axis=0).astype(float)
        _, strengths, directions = np.linalg.svd(np.array(self.known[column], dtype=float), full_matrices=False)
        basis = directions[strengths > 1e-8]
        return int((np.linalg.norm(small - small @ basis.T @ basis, axis=1) < 1e-7).sum())


def subsets(names):
    return [list(chosen) for size in range(len(names) + 1) for chosen in itertools.combinations(names, size)]


def attack(site, flights, seed, forgetting):
    """Asks twelve questions, and is sent a delivery of 40 flights after the sixth."""
    metrics = site.root / "metrics/flight_activity.yaml"
    metrics.write_text(metrics.read_text() + "  - {name: mean_distance, agg: average, expr: distance}\n")
    chance, lines = random.Random(seed), (site.root / "2.csv").read_text().splitlines(keepends=True)
    site.decide("reject", flights[1])
    contract = site.root / "contracts/flights.odcs.yaml"
    contract.write_text(
        re.sub(r"(id: (monthly_volume|tailnum_present)),", r"\1, severity: warning,", contract.read_text())
    )
    (site.root / "4.csv").write_text("".join([lines[0], *chance.sample(lines[1:], 40)]))
    recipient = Recipient(pd.concat([frame(site, 1, 3).assign(is_late=False), frame(site, 4).assign(is_late=True)]))
    groups, present = recipient.groups, ~recipient.groups.is_late
    for turn in range(12):
        if turn == 6:
            site.decide("approve", site.deliver("4.csv", feed="flights"))
            present |= True
        metric, by = chance.choice(["flights", *ADDS]), chance.sample(DIMENSIONS, chance.choice([1, 2, 2]))
        question, scope, totals = [metric, "--by", ",".join(by)], present.copy(), chance.random() < 0.25
        if chance.random() < 0.5:
            dimension = chance.choice([name for name in ["carrier", "origin", "dest"] if name not in by])
            value = chance.choice(sorted(set(groups[dimension])))
            question, scope = [*question, "--where", f"{dimension}!={value}"], scope & (groups[dimension] != value)
        export = site.ask(*question, *["--totals"] * totals)
        recipient.receive(metric, by, scope, totals, export["export"]["result"])
        if forgetting:
            site.run("withdraw", export["id"], "--key", "analyst")
    return recipient


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_no_sensitive_cell_can_be_solved_for_and_most_safe_ones_leave(site, flights, seed):
    recipient = attack(site, flights, seed, forgetting=False)
    print(f"{recipient.released} of {recipient.safe} safe cells left")
    assert (recipient.solved("rows"), recipient.solved("distance")) == (0, 0)
    assert recipient.released >= 0.8 * recipient.safe


def test_the_same_solver_succeeds_if_each_export_is_forgotten(site, flights):
    recipient = attack(site, flights, 1, forgetting=True)
    solved = recipient.solved("rows") + recipient.solved("distance")
    print(f"{solved} solved")
    assert solved > 0


def test_the_first_pass_withholds_what_acro_does(site, flights, monkeypatch):
    monkeypatch.chdir(site.root)
    from acro import ACRO

    metrics = site.root / "metrics/flight_activity.yaml"
    metrics.write_text(metrics.read_text() + "  - {name: skewed, agg: sum, expr: 'power(abs(dep_delay), 3) + 1'}\n")
    export = site.ask("skewed", "--by", "dest,carrier")["export"]
    rows = frame(site, 1, 3).dropna(subset="dep_delay")
    theirs = ACRO(suppress=True).crosstab(rows.dest, rows.carrier, values=rows.dep_delay.abs() ** 3 + 1, aggfunc="sum")
    theirs = {key[::-1]: total for key, total in theirs.unstack().dropna().items()}
    assert {(dest, carrier): float(total) for dest, carrier, total in export["result"]["rows"]} == theirs
    reasons = {why.split(": ")[1][:4] for *_, why in export["withheld"]["rows"]}
    assert reasons == {"only", "the "} and len(theirs) > 100


def test_a_parquet_release_has_typed_rows_and_no_statistics(site, flights):
    question = ["flights", "total_distance", "mean_departure_delay", "--by", "month,origin", "--format", "parquet"]
    export = site.ask(*question)
    site.decide("approve", export)
    site.decide("approve", export, "reviewer2")
    assert site.run("verify", "outbox/partner", "--signer", "keys/site.pub")["verified"]
    released = pq.ParquetFile(site.root / "outbox/partner/partner-000001.parquet")
    assert [[str(value) for value in row.values()] for row in released.read().to_pylist()] == export["export"][
        "result"
    ]["rows"]
    assert [str(kind)[:3] for kind in released.schema_arrow.types] == ["int", "str", "int", "dec", "dou"]
    assert not any(released.metadata.row_group(0).column(n).is_stats_set for n in range(5))


def test_another_engines_table_is_followed_through_rewrites_and_holds(site, flights, tmp_path):
    catalog = site.table("aviation.flights").catalog
    catalog.create_namespace("other")
    staff = pa.table({"team": ["a"] * 12 + ["b"] * 12, "pay": [100 + n // 2 for n in range(24)]})
    table = catalog.create_table("other.staff", staff.schema, location=f"file://{tmp_path}/elsewhere")
    pq.write_table(staff.select(["pay", "team"]), tmp_path / "adopted.parquet")
    table.add_files([str(tmp_path / "adopted.parquet")])
    table.manage_snapshots().create_tag(table.current_snapshot().snapshot_id, "year-end").commit()
    definition = "dimensions: [{name: team}]\nmetrics: [{name: pay, agg: sum, expr: pay}]"
    header = "name: staff\ntable: other.staff\nlabel: INTERNAL\ndisclosure: {unit: row}\n"
    (site.root / "metrics/staff.yaml").write_text(header + definition)
    site.run("init")

    def pay(*more):
        return site.ask("pay", "--by", "team", *more)["export"]["result"]["rows"]

    assert pay() == [["a", "1230"], ["b", "1302"]]
    table.overwrite(staff)
    assert pay() == [["a", "1230"], ["b", "1302"]]
    # One person's rise would be the difference between two releases.
    table.overwrite(staff.set_column(1, "pay", pa.array([150, *staff["pay"].to_pylist()[1:]])))
    assert pay() == [["b", "1302"]]
    # Five people's rises are ten rows, old and new, and still only five people's.
    table.overwrite(
        staff.set_column(1, "pay", pa.array([pay + 50 * (n < 5) for n, pay in enumerate(staff["pay"].to_pylist())]))
    )
    assert pay() == [["b", "1302"]]
    assert pay("--as-of", "year-end") == [["a", "1230"], ["b", "1302"]]
    site.run("audit", "verify")
    assert site.run("show", "E-3", "--key", "reviewer2")["export"]["withheld"] is None

    table.update_schema().delete_column("team").commit()
    (site.root / "metrics/staff.yaml").write_text(f"{header}metrics: [{{name: pay, agg: sum, expr: pay}}]")
    stopped = site.run("export", "pay", "--to", "partner", "--purpose", "test", "--key", "analyst", status=1)
    assert '"E-1"' in stopped["findings"][0]["message"] and "`forget`" in stopped["findings"][0]["hint"]
