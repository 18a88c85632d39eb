"""The same rows, written by other programs in each format."""

import datetime as dt
import io
import zipfile
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

COLUMNS = {"name": "string", "pay": "decimal(9,2)", "day": "date", "at": "timestamp", "ok": "boolean"}
ROWS = [
    ['Zoë "Z"\nsecond line', Decimal("0.30"), dt.date(2024, 2, 29), dt.datetime(2024, 1, 1, 23, 59, 59), True],
    ["007", Decimal("-1234.50"), None, dt.datetime(1999, 12, 31), None],
]


@pytest.fixture
def declared(site):
    return site.declare([{"name": name, "physicalType": kind} for name, kind in COLUMNS.items()])


def published(site, name):
    request = site.deliver(name)
    site.decide("approve", request)
    rows = site.table().scan().to_arrow().sort_by("_record").select(list(COLUMNS)).to_pylist()
    return [list(row.values()) for row in rows], [finding["message"] for finding in request["findings"]]


def workbook(*extra_rows):
    book = openpyxl.Workbook()
    for row in [list(COLUMNS), [ROWS[0][0], 0.1 + 0.2, *ROWS[0][2:]], [], ROWS[1], *extra_rows]:
        book.active.append(row)
    return book


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("new_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_ipc_inside_zstd(declared, new_writer, compression):
    table = pa.table(list(zip(*ROWS, strict=True)), names=list(COLUMNS))
    table = table.set_column(0, "name", table["name"].cast(pa.large_string()).dictionary_encode())
    with pa.CompressedOutputStream(str(declared.root / "rows"), "zstd") as sink:
        with new_writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
            writer.write_table(table, max_chunksize=1)
    assert published(declared, "rows") == (ROWS, [])


@pytest.mark.parametrize("counts_from_1904", [False, True])
def test_a_workbook_with_a_title_and_a_sheet_of_notes(declared, counts_from_1904):
    book = workbook()
    if counts_from_1904:
        book.epoch = CALENDAR_MAC_1904
    book.active.insert_rows(1, 2)
    book.active.insert_cols(1)
    book.active["A1"] = "Payroll"
    book.create_sheet("Notes", 0)["A1"] = "Read me"
    book.save(declared.root / "rows.xlsx")
    rows, warnings = published(declared, "rows.xlsx")
    assert rows == ROWS
    assert ['"Notes"' in warnings[0], "1 line above the header" in warnings[1]] == [True, True]


@pytest.mark.parametrize(
    ("cell", "value", "line", "message"),
    [
        ("B5", 1.005, 5, "has more than 2 decimal places"),
        ("A5", 1.2345678901234567e19, 5, "more digits than a spreadsheet keeps"),
        ("B5", "=1+1", 5, "a formula that was never calculated"),
        ("B5", "#DIV/0!", 5, "is an error of the spreadsheet"),
        ("XFD1048576", "far off", 1048576, "a value in a column with no name"),
    ],
)
def test_a_cell_that_cannot_be_stored_is_named(declared, cell, value, line, message):
    book = workbook()
    book.active[cell] = value
    book.save(declared.root / "rows.xlsx")
    [finding] = declared.deliver("rows.xlsx", status=1)["findings"]
    assert (finding["line"], message in finding["message"]) == (line, True), finding


@pytest.mark.parametrize("part", ["xl/vbaProject.bin", "xl/embeddings/oleObject1.bin"])
def test_macros_and_embedded_objects_quarantine_a_workbook(declared, part):
    workbook().save(declared.root / "rows.xlsx")
    with zipfile.ZipFile(declared.root / "rows.xlsx", "a") as archive:
        archive.writestr(part, "content")
    [finding] = declared.deliver("rows.xlsx", status=1)["findings"]
    assert (finding["check"], part in finding["message"]) == ("scan", True)


def test_a_hidden_sheet_is_not_loaded_unasked(declared):
    book = workbook()
    book.active.sheet_state = "hidden"
    book.create_sheet("Visible")["A1"] = "Nothing here"
    book.active = 1
    book.save(declared.root / "rows.xlsx")
    assert "is hidden" in declared.deliver("rows.xlsx", status=1)["findings"][0]["message"]


def test_a_zip_that_was_written_as_a_stream(declared):
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError

    with zipfile.ZipFile(pipe := Pipe(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.mkdir("folder")
        for name in "ab":
            with archive.open(f"folder/{name}.jsonl", "w", force_zip64=True) as member:
                member.write(b'{"name": "%s"}' % name.encode())
    (declared.root / "rows.zip").write_bytes(pipe.getvalue())
    assert [row[0] for row in published(declared, "rows.zip")[0]] == ["a", "b"]
