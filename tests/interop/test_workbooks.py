"""What a sheet has besides its values, and workbooks whose zip is unusual."""

import datetime as dt
import io
import zipfile

import openpyxl
import pytest
import xlsxwriter
from reading import contract_for, read

KINDS = {"code": "string", "qty": "integer", "day": "date"}
HEADER = list(KINDS)
DAY = dt.date(2024, 3, 4)


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def reading_of(book, folder, formats=None, **settings):
    book.save(folder / "rows.xlsx")
    return read(contract_for(KINDS, settings, formats), folder / "rows.xlsx")


def values(reading):
    assert reading.rows is not None, reading.said
    return [list(row.values()) for row in reading.rows]


def test_merged_cells_count_only_among_the_rows(tmp_path):
    book = workbook(["Stock"], HEADER, ["a", 1, DAY], [None, 2, DAY])
    book.active.merge_cells("A1:C1")
    assert values(reading_of(book, tmp_path)) == [["a", 1, DAY], [None, 2, DAY]]
    book.active.merge_cells("A3:A4")
    assert "`mergedCells`" in reading_of(book, tmp_path).said
    assert values(reading_of(book, tmp_path, mergedCells="repeat")) == [["a", 1, DAY], ["a", 2, DAY]]
    assert values(reading_of(book, tmp_path, mergedCells="empty")) == [["a", 1, DAY], [None, 2, DAY]]


@pytest.mark.parametrize("formats", [None, {"day": "dd/MM/yyyy"}])
def test_date_cells_among_dates_that_are_text_may_have_been_swapped(tmp_path, formats):
    assert values(reading_of(workbook(HEADER, ["a", 1, DAY]), tmp_path, formats)) == [["a", 1, DAY]]
    mixed = reading_of(workbook(HEADER, ["a", 1, DAY], ["b", 2, "13/04/2024"]), tmp_path, formats)
    assert mixed.rows is None and "swapped its day and its month" in mixed.said


def test_a_number_in_a_text_column_is_read_as_it_is_shown_or_refused(tmp_path):
    book = workbook(HEADER, [1234, 7, DAY])
    book.active["B2"].number_format = book.active["A2"].number_format = "00000"
    assert values(reading_of(book, tmp_path)) == [["01234", 7, DAY]]
    book.active["B2"].number_format = book.active["A2"].number_format = "000-00"
    assert "`ignoreNumberFormats: true`" in reading_of(book, tmp_path).said
    assert values(reading_of(book, tmp_path, ignoreNumberFormats=True)) == [["1234", 7, DAY]]


def test_the_contract_chooses_among_sheets(tmp_path):
    book = workbook(HEADER, ["a", 1, DAY])
    book.create_sheet("Continued").append(["b", 2, DAY])
    assert "`sheetName`" in reading_of(book, tmp_path).said
    chosen = reading_of(book, tmp_path, sheetName="sheet")
    assert values(chosen) == [["a", 1, DAY]] and "warning" not in chosen.said
    assert values(reading_of(book, tmp_path, sheetNumber=2, header=False)) == [["b", 2, DAY]]
    assert 'no sheet "Feb"' in reading_of(book, tmp_path, sheetName="Feb").said


def test_a_hidden_sheet_of_rows_is_neither_loaded_nor_dropped_unasked(tmp_path):
    book = workbook(HEADER, ["a", 1, DAY])
    hidden = book.create_sheet("Earlier")
    hidden.sheet_state = "hidden"
    hidden.append(HEADER)
    assert values(reading_of(book, tmp_path)) == [["a", 1, DAY]]
    hidden.append(["b", 2, DAY])
    refused = reading_of(book, tmp_path)
    assert refused.rows is None and "`sheetName`" in refused.said
    assert values(reading_of(book, tmp_path, sheetName="Sheet")) == [["a", 1, DAY]]
    earlier = reading_of(book, tmp_path, sheetName="Earlier")
    assert values(earlier) == [["b", 2, DAY]]
    assert '"Earlier" is hidden, and was loaded' in earlier.said and '"Sheet" has rows of this table' in earlier.said


def test_a_draft_names_its_sheets_only_if_it_must(site):
    book = workbook(HEADER, ["a", 1, DAY], ["b", 2, DAY])
    other = book.create_sheet("Other")
    other.sheet_state = "hidden"
    for rows, is_named in [([["red"], ["blue"]], False), ([HEADER, ["c", 3, DAY]], True)]:
        for row in rows:
            other.append(row)
        book.save(site.root / "rows.xlsx")
        assert ("sheetName" in site.run("contract", "infer", "rows.xlsx")["contract"]) == is_named


def test_a_total_under_the_rows_is_refused_or_checked(tmp_path):
    book = workbook(HEADER, ["a", 1, DAY], ["b", 2, DAY], [], ["Total", 3])
    assert "looks like a total" in reading_of(book, tmp_path).said
    assert len(values(reading_of(book, tmp_path, trailerPattern="Total,{sum(qty)}"))) == 2
    book.active["B5"] = 4
    assert "add up to another" in reading_of(book, tmp_path, trailerPattern="Total,{sum(qty)}").said


def test_a_formula_that_adds_up_the_rows_above_is_no_row(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "rows.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([HEADER, ["a", 1], ["a", 2], ["both"], ["b", 4]]):
            sheet.write_row(number, 0, row)
        sheet.write_formula("B4", "=SUBTOTAL(9,B2:B3)", value=3)
    assert "adds up the rows above" in read(contract_for(KINDS, {}), tmp_path / "rows.xlsx").said
    assert len(values(read(contract_for(KINDS, {"commentRows": [4]}), tmp_path / "rows.xlsx"))) == 3


def test_a_formula_counts_only_if_it_has_a_result_and_is_loaded(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "rows.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, [*HEADER, "extra"])
        sheet.write_row(1, 0, ["a", None, "2024-03-04", "=B2*2"])
        sheet.write_formula(1, 1, "=2+3", value=5)
        sheet.set_column(0, 0, options={"hidden": True})
    reading = read(contract_for(KINDS, {"ignoreColumns": ["extra"]}), tmp_path / "rows.xlsx")
    assert values(reading) == [["a", 5, DAY]] and "column 1 is hidden" in reading.said
    assert "never calculated" in read(contract_for(KINDS | {"extra": "integer"}, {}), tmp_path / "rows.xlsx").said


class Pipe(io.BytesIO):
    def seek(self, *_):
        raise OSError


@pytest.mark.parametrize(
    "rename",
    [
        lambda text: text.replace("sharedStrings.xml", "texts/all.xml"),
        lambda text: text.replace("xl/", "book/").replace("workbook.xml", "main.xml"),
    ],
)
@pytest.mark.parametrize("spelling", [str, str.upper, lambda name: name.replace("/", "\\"), "/{}".format])
def test_parts_are_found_by_their_relationships(tmp_path, rename, spelling):
    workbook(HEADER, ["a", 1, DAY]).save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(pipe := Pipe(), "w", zipfile.ZIP_DEFLATED) as copy:
        for name in reversed(source.namelist()):
            with copy.open(spelling(rename(name)), "w", force_zip64=True) as member:
                member.write(rename(source.read(name).decode()).encode())
    (tmp_path / "rows.xlsx").write_bytes(pipe.getvalue())
    assert values(read(contract_for(KINDS, {}), tmp_path / "rows.xlsx")) == [["a", 1, DAY]]
