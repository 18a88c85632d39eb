"""Random tables in random dialects are read as they were written, or refused. They never become other rows.

ICELOCK_TEST_DIALECT_SEED is the first file's seed, and ICELOCK_TEST_DIALECT_COUNT the number of files for each test.
"""

import csv
import datetime as dt
import io
import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

from reading import NOTES, contract_for, read

FIRST_SEED = int(os.environ.get("ICELOCK_TEST_DIALECT_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("ICELOCK_TEST_DIALECT_COUNT", "200")))
KINDS = {"name": "string", "note": "string", "qty": "bigint", "amount": "decimal(12,2)", "day": "date"}
TEXTS = NOTES + ["Zürich", "#1", "a\n#b", "a\n\nb", '"open', '"whole"', "it's", "ends\r", "a|", "~", " ", "x,1\ny,2"]
DATES = {"yyyy-MM-dd": "%Y-%m-%d", "dd/MM/yyyy": "%d/%m/%Y", "MM/dd/yyyy": "%m/%d/%Y", "dd.MM.yyyy": "%d.%m.%Y"}
DATES |= {"yyyyMMdd": "%Y%m%d", "dd-MMM-yy": "%d-%b-%y"}
NEGATIVES = {None: "-{}", "trailing-minus": "{}-", "brackets": "({})"}
# Python's name for each, and the setting. A byte-order mark needs none.
ENCODINGS = {"utf-8-sig": None, "utf-16": None, "utf-16-le": "utf-16le", "cp1252": "windows-1252"}
ENCODINGS |= {"mac-roman": "macintosh", "utf-8": "utf-8"}


@dataclass
class Dialect:
    """`field` writes one text. `carries` says whether that text would survive, and `null` is how a null is written."""

    settings: dict
    delimiter: str
    field: Callable = str
    carries: Callable = lambda text: True
    null: str = ""
    is_padded: bool = False


def has_any(text, characters):
    return any(character in text for character in characters)


def escaped(text, escapes):
    return "".join("\\" + escapes[character] if character in escapes else character for character in text)


def python_csv(rng):
    delimiter = rng.choice(",;\t|")
    options, settings = rng.choice(
        [
            ({}, {"quoteChar": '"', "escapeChar": "none"}),
            ({"quoting": csv.QUOTE_ALL}, {"quoteChar": '"', "escapeChar": "none"}),
            ({"quotechar": "'"}, {"quoteChar": "'", "escapeChar": "none"}),
            ({"escapechar": "\\", "doublequote": False}, {"quoteChar": '"', "escapeChar": "\\", "doubleQuote": False}),
            ({"escapechar": "\\", "quoting": csv.QUOTE_NONE}, {"quoteChar": "none", "escapeChar": "\\"}),
        ]
    )

    def field(text):
        # The second field keeps the module from treating an empty text as an empty record.
        csv.writer(line := io.StringIO(), delimiter=delimiter, **options).writerow([text, "x"])
        return line.getvalue().rpartition(delimiter)[0]

    null = rng.choice(["", "", "NULL"])
    settings = settings | {"delimiter": delimiter} | ({"nullSequence": null} if null else {})
    return Dialect(settings, delimiter, field, lambda text: field(text) != null, null)


def long_delimiter(rng):
    delimiter = rng.choice(["|~|", "||", "::", ", ", "§§"])

    def field(text):
        needs_quotes = text in ("", "NA") or has_any(text, delimiter + '"\r\n')
        return '"' + text.replace('"', '""') + '"' if needs_quotes else text

    settings = {"delimiter": delimiter, "quoteChar": '"', "escapeChar": "none", "nullTokens": ["NA"]}
    return Dialect(settings, delimiter, field, null=rng.choice(["", "NA"]))


def mysql(_):
    escapes = {"\\": "\\", "\t": "\t", "\n": "\n"}
    return Dialect({"dialect": "mysql", "lineTerminator": "\n"}, "\t", lambda text: escaped(text, escapes), null="\\N")


def postgres_text(_):
    escapes = {"\\": "\\", "\t": "t", "\n": "n", "\r": "r"}
    return Dialect({"dialect": "postgres-text"}, "\t", lambda text: escaped(text, escapes), null="\\N")


def bcp(_):
    return Dialect({"dialect": "bcp"}, "\t", lambda text: text or "\0", lambda text: not has_any(text, "\t\r\n"))


def spark(_):
    def field(text):
        needs_quotes = text == "" or has_any(text, ',"\r\n')
        return '"' + escaped(text, {"\\": "\\", '"': '"'}) + '"' if needs_quotes else text

    return Dialect({"dialect": "spark"}, ",", field)


def sqlcmd(rng):
    is_padded = rng.random() < 0.5
    delimiter = rng.choice(" ,|" if is_padded else ",|\t")

    def carries(text):
        return text == text.strip() and text != "NULL" and not has_any(text, "\r\n" + ("" if is_padded else delimiter))

    return Dialect({"dialect": "sqlcmd"}, delimiter, str, carries, "NULL", is_padded)


def fixed_widths(_):
    def carries(text):
        return text != "" and text == text.strip() and not has_any(text, "\r\n")

    return Dialect({"fieldWidths": []}, "", str, carries, is_padded=True)


DIALECTS = [python_csv, python_csv, python_csv, long_delimiter, mysql, postgres_text, bcp, spark, sqlcmd, fixed_widths]


class Sample:
    """A table as `rows`, its file as `content`, and the `settings` that state all about that file."""

    def __init__(self, seed, is_stated):
        self.rng = rng = random.Random(seed)
        self.is_stated = is_stated
        self.dialect = rng.choice(DIALECTS)(rng)
        self.settings = dict(self.dialect.settings)
        self.kinds = dict(rng.sample(list(KINDS.items()), rng.randint(2, len(KINDS))))
        self.encoding = self.sometimes(list(ENCODINGS), "utf-8")
        self.point, self.thousands = self.sometimes([(".", ","), (",", ""), (",", ".")], (".", ""))
        self.negative = self.sometimes(list(NEGATIVES), None)
        self.date_format = self.sometimes(list(DATES), "yyyy-MM-dd")
        self.has_comments = self.sometimes([True], False)
        self.state(encoding=ENCODINGS[self.encoding], decimalSeparator=self.point, negativeNumbers=self.negative)
        self.state(dateFormat=self.date_format, twoDigitYearStart=1950)
        self.rows = [self.row() for _ in range(rng.randint(1, 7))]
        self.content = self.joined(self.lines()).encode(self.encoding)

    def sometimes(self, choices, otherwise):
        """Without settings, oddities are rarer, or nearly every file would be refused for one of them."""
        return self.rng.choice(choices) if self.rng.random() < (0.4 if self.is_stated else 0.15) else otherwise

    def state(self, **settings):
        self.settings |= {name: value for name, value in settings.items() if value is not None}

    def row(self):
        while True:
            row = {name: self.value(kind) for name, kind in self.kinds.items()}
            # Only a setting tells a row of nulls from a blank line, and in fixed widths nothing does.
            if any(value is not None for value in row.values()) or (self.is_stated and self.dialect.delimiter):
                return row

    def value(self, kind):
        rng = self.rng
        while True:
            number = rng.choice([1, 1, -1]) * rng.randrange(10 ** rng.randint(1, 9))
            day = dt.date(1950, 1, 1) + dt.timedelta(rng.randrange(36500))
            text = rng.choice(TEXTS) if self.is_stated or rng.random() < 0.4 else "plain"
            values = {"string": text, "bigint": number, "date": day}
            value = None if rng.random() < 0.12 else values.get(kind, Decimal(number).scaleb(-2))
            if self.survives(value) and (self.is_stated or kind != "string" or self.is_evident(value)):
                return value

    def survives(self, value):
        if value is None:
            return True
        text = self.spelled(value)
        is_encodable = text.encode(self.encoding, "replace").decode(self.encoding) == text
        is_comment = self.has_comments and self.dialect.field(text).startswith("#")
        return is_encodable and not is_comment and self.dialect.carries(text)

    def is_evident(self, text):
        """False where the field is also what plain CSV would write for another text, so no reader could tell."""
        if text is None:
            return self.dialect.null == ""
        field = self.dialect.field(text)
        if field == "" or field.endswith("\r") or field.startswith("'"):
            return False
        if len(field) > 1 and field[0] == field[-1] == '"' and field == text:
            return False
        # Beside commas and semicolons, a backslash is taken for text unless it breaks the quoting.
        is_escaped = field.count("\\") > text.count("\\")
        return not is_escaped or self.dialect.delimiter in "\t|" or (field[0] == '"' and '"' in text)

    def spelled(self, value):
        if isinstance(value, str):
            return value
        if isinstance(value, dt.date):
            return value.strftime(DATES[self.date_format])
        digits = f"{abs(value):,}".translate({ord(","): self.thousands, ord("."): self.point})
        return NEGATIVES[self.negative].format(digits) if value < 0 else digits

    def lines(self):
        rng, dialect = self.rng, self.dialect
        is_sqlcmd = self.settings.get("dialect") == "sqlcmd"
        has_header = is_sqlcmd or self.sometimes([False], True)
        records = [list(self.kinds)] + [list(row.values()) for row in self.rows]
        if self.sometimes([True], False):
            position = rng.randint(0, len(self.kinds))
            self.state(ignoreColumns=["extra" if has_header and rng.random() < 0.5 else position + 1])
            for number, record in enumerate(records):
                record.insert(position, self.value("string") if number else "extra")
        records = [[dialect.null if v is None else dialect.field(self.spelled(v)) for v in row] for row in records]
        widths = [max(map(len, column)) + rng.randint(0, 2) for column in zip(*records, strict=True)]
        if is_sqlcmd:
            dashes = widths if dialect.is_padded else map(len, records[0])
            records.insert(1, ["-" * width for width in dashes])
        if dialect.is_padded:
            # sqlcmd sets names and text to the left and other values to the right.
            pads = [str.ljust if KINDS.get(name, "string") == "string" else str.rjust for name in records[0]]
            pads = pads if is_sqlcmd else [rng.choice([str.ljust, str.rjust]) for _ in widths]
            if is_sqlcmd:
                records[0] = list(map(str.ljust, records[0], widths))
            records = [[pad(*cell) for pad, *cell in zip(pads, row, widths, strict=True)] for row in records]
        if "fieldWidths" in self.settings:
            self.state(fieldWidths=widths)
        header, *body = map(dialect.delimiter.join, records)
        if is_sqlcmd:
            return [header, *body, "", f"({len(self.rows)} rows affected)"]
        if self.has_comments:
            self.state(commentChar="#")
            body.insert(rng.randint(0, len(body)), rng.choice(["# checked", '# a 3" pipe', '#"unclosed']))
        titles = self.sometimes([["Stock report"], ["Stock report", "", "Printed on Monday"]], [])
        self.state(header=has_header, skipBlankRows=False if dialect.delimiter else None)
        if has_header:
            self.state(headerRows=[len(titles) + 1])
        elif titles:
            self.state(commentRows=list(range(1, len(titles) + 1)))
        return titles + ([header] if has_header else []) + body + self.trailer()

    def trailer(self):
        count = len(self.rows)
        trailers = [({"trailerRows": 1}, "End of report"), ({"trailerPattern": "TRL|{rows+2}"}, f"TRL|{count + 2:06}")]
        trailers.append(({"trailerPattern": "{rows} rows on {any}"}, f"{count} rows on Monday"))
        for name in ("qty", "amount"):
            if name in self.kinds:
                total = self.spelled(sum(row[name] or 0 for row in self.rows))
                trailers.append(({"trailerPattern": f"Total {{rows}}: {{sum({name})}}"}, f"Total {count}: {total}"))
        settings, line = self.sometimes(trailers, ({"trailerRows": 0}, None))
        self.state(**settings)
        return [line] if line else []

    def joined(self, lines):
        end = self.settings.get("lineTerminator") or self.sometimes(["\r\n", "\r\n", "\r", "^^\r\n"], "\n")
        if end.startswith("^") or self.rng.random() < 0.5:
            self.state(lineTerminator=end)
        return end.join(lines) + self.sometimes([""], end)


def refusals(folder, is_stated):
    """Fails if any file is read as other rows."""
    refused, misread = [], []
    for seed in SEEDS:
        sample = Sample(seed, is_stated)
        settings = sample.settings if is_stated else {}
        (folder / "data").write_bytes(sample.content)
        reading = read(contract_for(sample.kinds, settings), folder / "data")
        account = f"seed {seed}: {sample.content!r}\n{list(sample.kinds)} {settings}\n{reading.said}"
        if reading.rows is None:
            refused.append(account)
        elif reading.rows != sample.rows:
            misread.append(f"{account}written {sample.rows}\nread    {reading.rows}\n")
    assert not misread, "\n".join(misread)
    return refused


def test_a_stated_dialect_gives_the_rows_that_were_written(tmp_path):
    refused = refusals(tmp_path, is_stated=True)
    assert len(refused) <= len(SEEDS) * 0.1, "\n".join(refused)


def test_an_unstated_dialect_never_gives_other_rows(tmp_path):
    refused = refusals(tmp_path, is_stated=False)
    # Most of these files need a setting. The bound only shows that some are compared at all.
    assert len(refused) <= len(SEEDS) * 0.95, "\n".join(refused)
