"""The whole job on a year's worth of real data: python benches/flights.py BINARY DATA.

DATA has `flights-2013-0N.csv.gz`, and the site is `examples/flights`. The 90 days of flights arrive as daily
deliveries, four times over with the year changed. A correction follows every seventh, and maintenance every tenth. At
each month's end five exports are released under the example's disclosure rules, and each figure in them is held against
pyarrow's.
"""

import argparse
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from gate import Gate, export_words, site_folder

YEARS = [2013, 2014, 2015, 2016]
BETWEEN_CORRECTIONS = 7
BETWEEN_MAINTENANCE = 10
CORRECTED_ROWS = 40
MIN_UNITS = 10
CORRECTIONS = """
[feeds.corrections]
contract = "contracts/flights.odcs.yaml"
table = "aviation.flights"
label = "CONFIDENTIAL"
signers = ["operator"]
mode = "upsert"
partition_by = ["month(time_hour)"]
"""
# The example's contract is for the monthly files of one year. On a day of snow, many flights have no aircraft.
EDITS = {
    "contracts/flights.odcs.yaml": {
        "minimum: 2013, maximum: 2013": f"minimum: {YEARS[0]}, maximum: {YEARS[-1]}",
        "mustBeBetween: [20000, 35000]": "mustBeBetween: [1, 1500]",
        "mustBeLessThan: 3, unit: percent}": "mustBeLessThan: 3, unit: percent, severity: warning}",
    },
    "metrics/flight_activity.yaml": {"dimensions:\n": "dimensions:\n  - name: year\n"},
    "icelock.toml": {"\n[destinations.partner]": CORRECTIONS + "\n[destinations.partner]"},
}
# Each metric's column, and pyarrow's name for its aggregate.
METRICS = {
    "flights": ("flight", "count"),
    "total_distance": ("distance", "sum"),
    "mean_departure_delay": ("dep_delay", "mean"),
}


@dataclass
class Question:
    metrics: list[str]
    by: list[str]
    where: dict[str, int] = field(default_factory=dict)

    def words(self) -> list[str]:
        conditions = [f"--where={name}={value}" for name, value in self.where.items()]
        return [*self.metrics, "--by", ",".join(self.by), *conditions]


@dataclass
class Tally:
    """Of figures: those of at least `MIN_UNITS` flights, and those that left."""

    large: int = 0
    released: int = 0
    misses: int = 0
    seconds: list[float] = field(default_factory=list)


def questions(year: int, month: int) -> list[Question]:
    this_month = {"year": year, "month": month}
    return [
        Question(["flights", "total_distance"], ["carrier"], this_month),
        Question(["flights", "mean_departure_delay"], ["origin", "part_of_day"], this_month),
        Question(["flights", "total_distance"], ["dest"], this_month),
        Question(["total_distance", "mean_departure_delay"], ["month", "origin"], {"year": year}),
        Question(["flights"], ["year", "carrier", "origin"]),
    ]


def make_site(binary: Path, example: Path, root: Path) -> Gate:
    for name, edits in EDITS.items():
        text = (example / name).read_text()
        for old, new in edits.items():
            if old not in text:
                raise SystemExit(f"{example / name} does not have {old!r}")
            text = text.replace(old, new)
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    return Gate(binary, root)


def with_column(rows: pa.Table, name: str, values: Any) -> pa.Table:
    return rows.set_column(rows.schema.get_field_index(name), name, values)


def months(data: Path, years: list[int]) -> Iterator[tuple[int, int, pa.Table]]:
    options = pyarrow.csv.ConvertOptions(
        null_values=["NA"], strings_can_be_null=True, column_types={"time_hour": pa.string()}
    )
    for year in years:
        for month in (1, 2, 3):
            rows = pyarrow.csv.read_csv(data / f"flights-2013-0{month}.csv.gz", convert_options=options)
            rows = with_column(rows, "year", pa.repeat(year, len(rows)))
            yield (
                year,
                month,
                with_column(rows, "time_hour", pc.replace_substring(rows["time_hour"], "2013", str(year))),
            )


def send(gate: Gate, feed: str, rows: pa.Table) -> None:
    file = gate.root / "flights.csv"
    pyarrow.csv.write_csv(rows, file)
    gate.publish(feed, file)


def correct(gate: Gate, days: list[pa.Table], chance: random.Random) -> None:
    """Some flights of one of the last 45 days, which may have been exported, get another delay and distance."""
    place = chance.randrange(max(0, len(days) - 45), len(days))
    chosen = set(chance.sample(range(len(days[place])), CORRECTED_ROWS))
    is_chosen = pa.array(row in chosen for row in range(len(days[place])))
    rows = days[place].filter(is_chosen)
    rows = with_column(rows, "dep_delay", pc.add(rows["dep_delay"], -1))
    rows = with_column(rows, "distance", pc.add(rows["distance"], chance.randint(1, 9)))
    send(gate, "corrections", rows)
    days[place] = pa.concat_tables([days[place].filter(pc.invert(is_chosen)), rows])


def real_figures(rows: pa.Table, question: Question) -> dict[tuple[str, ...], tuple[Any, int]]:
    """By its metric and its dimensions' values: each figure, and how many flights contribute to it."""
    rows = rows.append_column("part_of_day", pc.if_else(pc.less(rows["hour"], 12), "morning", "later"))
    for name, value in question.where.items():
        rows = rows.filter(pc.equal(rows[name], value))
    figures = {}
    for metric in question.metrics:
        column, aggregate = METRICS[metric]
        aggregates = [(column, name) for name in {aggregate, "count"}]
        for cell in rows.group_by(question.by).aggregate(aggregates).to_pylist():
            key = (metric, *(str(cell[name]) for name in question.by))
            figures[key] = (cell[f"{column}_{aggregate}"], cell[f"{column}_count"])
    return figures


def is_same(given: str, real: Any) -> bool:
    if isinstance(real, float):
        return math.isclose(float(given), real, rel_tol=1e-12, abs_tol=1e-12)
    return bool(Decimal(given) == real)


def export(gate: Gate, rows: pa.Table, question: Question, tally: Tally) -> None:
    started = time.monotonic()
    request = gate.run(*export_words(*question.words()))
    tally.seconds.append(time.monotonic() - started)
    real = real_figures(rows, question)
    given = [
        ((metric, *(row[name] for name in question.by)), row[metric])
        for row in gate.release(request)
        for metric in question.metrics
        if row[metric]
    ]
    misses = [] if given else ["no figure has left"]
    for key, figure in given:
        value, flights = real.get(key, (None, 0))
        if flights < MIN_UNITS:
            misses.append(f"{key} has left, with only {flights} flights")
        elif not is_same(figure, value):
            misses.append(f"{key} is {figure}, not {value}")
    for miss in misses:
        print(f"{request['id']} ({' '.join(question.words())}): {miss}")
    tally.misses += len(misses)
    tally.released += len(given)
    tally.large += sum(flights >= MIN_UNITS for _, flights in real.values())


def run(gate: Gate, data: Path, years: list[int]) -> None:
    chance, tally, started = random.Random(1), Tally(), time.monotonic()
    days: list[pa.Table] = []
    for year, month, rows in months(data, years):
        for day in sorted(pc.unique(rows["day"]).to_pylist()):
            days.append(rows.filter(pc.equal(rows["day"], day)))
            send(gate, "flights", days[-1])
            if len(days) % BETWEEN_CORRECTIONS == 0:
                correct(gate, days, chance)
            if len(days) % BETWEEN_MAINTENANCE == 0:
                gate.run("table", "maintain")
        for question in questions(year, month):
            export(gate, pa.concat_tables(days), question, tally)
        slowest = max(tally.seconds[-5:])
        print(f"{year}-{month:02}: {tally.released:,} figures so far; slowest export {slowest:.1f} s", flush=True)
    gate.run("audit", "verify")
    flights, corrections = sum(map(len, days)), gate.sequences["corrections"]
    print(f"{flights:,} flights in {len(days)} deliveries and {corrections} corrections")
    print(f"{gate.releases} exports released, with {tally.released:,} figures and {tally.misses} misses")
    print(f"that is {tally.released / tally.large:.1%} of the {tally.large:,} figures of {MIN_UNITS} flights or more")
    print(f"the slowest export took {max(tally.seconds):.1f} s, and the whole run {time.monotonic() - started:.0f} s")
    if tally.misses:
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("data", type=Path, help="the folder that has the flights")
    parser.add_argument("--years", type=int, choices=range(1, len(YEARS) + 1), default=len(YEARS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="make the site in this new folder, and leave it")
    options = parser.parse_args()
    with site_folder(options.keep) as root:
        run(
            make_site(options.binary, Path(__file__).parents[1] / "examples/flights", root),
            options.data,
            YEARS[: options.years],
        )


if __name__ == "__main__":
    main()
