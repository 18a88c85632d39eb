"""What can be asked of the metrics, and the figures that the model gives."""

import itertools
from collections import defaultdict
from typing import NamedTuple

DIMENSIONS = {
    "part": lambda values: values["part"],
    "value": lambda values: values.get("value") or "",
    "parity": lambda values: str(values["id"] % 2),
}
METRICS = {
    "n": len,
    "total": lambda rows: sum(values["amount"] for values in rows),
    "payroll": lambda rows: sum(values["pay"] for values in rows),
}
FILTERS = {
    "part=a,b": lambda values: values["part"] in "ab",
    "value!=y": lambda values: values.get("value") != "y",
    "parity>=1": lambda values: values["id"] % 2 == 1,
}


class Question(NamedTuple):
    metrics: list
    by: list
    filters: list
    has_totals: bool

    @classmethod
    def choose(cls, world, is_for_agent=False):
        chance = world.chance
        choices = [["n"], ["total"]] + [["payroll"]] * world.model.rules.has_protected_file
        metrics = chance.choice(choices + ([] if is_for_agent else [["n", "total"]] * 2))
        by = chance.sample(list(DIMENSIONS), chance.choice([0, 1, 1, 2]))
        filters = chance.sample(list(FILTERS), chance.choice([0, 0, 1]))
        return cls(metrics, by, filters, has_totals=bool(by) and not is_for_agent and world.happens(0.3))

    def words(self):
        words = list(self.metrics)
        if self.by:
            words += ["--by", ",".join(self.by)]
        for condition in self.filters:
            words += ["--where", condition]
        return words + ["--totals"] * self.has_totals

    def cells(self, rows):
        cells = defaultdict(list)
        for row in rows:
            if all(FILTERS[condition](row.values) for condition in self.filters):
                choices = [[DIMENSIONS[name](row.values)] + ["(all)"] * self.has_totals for name in self.by]
                for key in itertools.product(*choices):
                    cells[key].append(row.values)
        return cells

    def check(self, result, rows, min_units):
        """Open figures must all be there. Protected ones may be withheld, and those of few rows must be."""
        cells = self.cells(rows)
        real = {key: [str(METRICS[name](values)) for name in self.metrics] for key, values in cells.items()}
        given = {tuple(row[: len(self.by)]): row[len(self.by) :] for row in as_text(result)}
        assert len(given) == len(result), f"a cell stands twice in {result}"
        if self.metrics == ["payroll"]:
            real = {key: figures for key, figures in real.items() if key in given and len(cells[key]) >= min_units}
        assert given == real, f"{self} gave {given}, not {real}"


def as_text(result):
    """As CSV has it."""
    return [[cell or "" for cell in row] for row in result]
