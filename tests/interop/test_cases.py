"""Small files as real senders make them, each with its right result. The shared data's README defines the outcomes."""

import json
import os
from pathlib import Path

import pytest
import yaml
from reading import check, custom_properties, kinds_in, typed

DATA = os.environ.get("ICELOCK_TEST_DATA")
# Without the data, the one placeholder lets the `shared` fixture skip or fail.
CASES = sorted(path.name for path in Path(DATA, "cases").iterdir() if path.is_dir()) if DATA else ["none"]

# A refusal must name the first setting. A name with a dot stands for that column's own setting.
SETTINGS = {
    "accounting-parens": {"negativeNumbers": "brackets"},
    "bcp-nul-for-empty": {"dialect": "bcp"},
    "headerless": {"header": False},
    "multi-char-delimiter": {"delimiter": "|~|"},
    "mysql-backslash-escapes": {"dialect": "mysql"},
    "null-token-per-column": {"cc.nullTokens": []},
    "oracle-dd-mon-yy": {"twoDigitYearStart": 1950},
    "pandas-csv-index": {"ignoreColumns": [""]},
    "pandas-parquet-index": {"ignoreColumns": ["__index_level_0__"]},
    "sap-trailing-minus": {"negativeNumbers": "trailing-minus"},
    "spark-csv-backslash-quote": {"dialect": "spark"},
    "sqlcmd-output": {"dialect": "sqlcmd"},
    "trailer-count": {"trailerPattern": "TRL|{rows}"},
    "trailer-padded-note": {"trailerPattern": "Rows exported: {rows}"},
    "trailer-total-row-csv": {"trailerPattern": "Total,{sum(qty)}"},
    "tsv-leading-quote": {"quoteChar": "none"},
    "tsv-quote-swallows-rows": {"quoteChar": "none"},
}
# What the refusal or the warning must say.
TELLING_WORDS = {
    "csv-excel-scientific-id": "scientific",
    "dst-after-2099": "2099",
    "mac-roman": "encoding",
    "mysql-null-undeclared": "\\N",
    "sas-day-numbers": "epoch",
    "sorted-header-inside": "headerRows",
    "spark-legacy-calendar": "calendar",
    "tab-eu-dot-thousands": "decimalSeparator",
    "xlsx-1904-unformatted": "epoch",
    "xlsx-date-in-string": "date cell",
    "xlsx-formula-placeholder-zero": "never calculated",
    "xlsx-hidden-rows": "hidden",
    "xlsx-merged-cells": "mergedCells",
    "xlsx-microseconds": "roundSheetTimes",
    "xlsx-noise-difference-2": "decimal places",
    "xlsx-sheet-with-typo": "other columns",
    "xlsx-zero-padded-format": "format",
    "yaml-quoted-continuation": "contract.yaml:",
}


class Case:
    def __init__(self, folder):
        self.folder = folder
        [self.data] = folder.glob("data.*")
        self.expected = json.loads((folder / "expect.json").read_text())

    def contract(self):
        return yaml.safe_load((self.folder / "contract.yaml").read_text())

    def assert_rows(self, reading):
        assert reading.rows is not None, reading.said
        kinds = kinds_in(self.contract())
        assert typed(reading.rows, kinds) == typed(self.expected["rows"], kinds)

    def assert_refused(self, reading, word):
        assert reading.rows is None, f"read as {reading.rows}\n{reading.said}"
        assert "would be quarantined" in reading.said
        assert word in reading.said


def with_settings(contract, settings):
    columns = {column["name"]: column for column in contract["schema"][0]["properties"]}
    for key, value in settings.items():
        column, _, name = key.rpartition(".")
        holder = columns[column] if column else contract
        holder.setdefault("customProperties", []).extend(custom_properties({name: value}))
    return contract


def assert_needs_its_setting(case, reading, scratch):
    settings = SETTINGS.get(case.folder.name)
    assert settings, f"add this case to SETTINGS. Without a setting, it gives {reading}"
    stated = case.contract().get("customProperties", [])
    if all(setting in stated for setting in custom_properties(settings)):
        case.assert_rows(reading)
        return
    scratch.write_text(json.dumps(with_settings(case.contract(), settings)))
    case.assert_rows(check(scratch, case.data))
    case.assert_refused(reading, next(iter(settings)).rpartition(".")[2])


@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_its_right_result(shared, tmp_path, name):
    case = Case(shared.resolve() / "cases" / name)
    reading = check("contract.yaml", case.data)
    match case.expected["outcome"]:
        case "rows":
            case.assert_rows(reading)
        case "rows with a warning":
            case.assert_rows(reading)
            assert "warning" in reading.said
            assert TELLING_WORDS.get(name, "") in reading.said
        case "rows or refusal" if reading.rows is not None:
            case.assert_rows(reading)
        case "rows or refusal":
            # Here, it may be the contract that is refused.
            assert TELLING_WORDS.get(name, "error") in reading.said
        case "refusal":
            case.assert_refused(reading, TELLING_WORDS.get(name, ""))
        case "rows with a setting":
            assert_needs_its_setting(case, reading, tmp_path / "contract.yaml")
        case outcome:
            pytest.fail(f"{outcome!r} is no known outcome")
