//! Prepares a workbook's zip for calamine, and reads from its XML what calamine does not report.

use std::collections::HashMap;
use std::io::{BufReader, Cursor, Read, Seek};
use std::ops::RangeInclusive;

use quick_xml::XmlVersion;
use quick_xml::events::{BytesStart, Event};
use zip::{ZipArchive, ZipWriter};

use crate::unpack::{UnpackResult, damaged};

/// The row and the column of a cell, both counted from 0.
pub type Place = (u32, u32);

/// A copy of a workbook's zip that calamine can read.
///
/// Excel reads a zip by its directory, and calamine refuses one whose other headers differ from
/// that in any way. So the parts are copied, still compressed, into a zip whose headers agree and
/// whose names are in one spelling.
pub struct Package {
    pub bytes: Vec<u8>,
    /// The name of each sheet's part, by the sheet's name.
    sheets: HashMap<String, String>,
    calculation: Calculation,
}

/// What a workbook says about the stored results of its formulas.
#[derive(Clone, Copy, Default)]
struct Calculation {
    /// Whether the writer asks for every formula to be calculated on opening, because it has not
    /// done so itself.
    has_placeholders: bool,
    /// Whether the workbook was saved before a calculation had finished.
    has_stale_results: bool,
}

/// A rectangle of cells.
#[derive(Clone)]
pub struct Area {
    pub rows: RangeInclusive<u32>,
    pub columns: RangeInclusive<u32>,
}

/// What a sheet has besides its values.
#[derive(Default)]
pub struct Features {
    /// The rows that are hidden or have no height, in order.
    pub hidden_rows: Vec<u32>,
    /// The formulas that have no result that can be trusted, in order.
    pub uncalculated: Vec<Place>,
    /// The formulas that add up cells above them, in order.
    pub sums: Vec<Place>,
    /// The merged areas, in the order of their first rows.
    pub merged: Vec<Area>,
    pub hidden_columns: Vec<RangeInclusive<u32>>,
    /// The Total Rows of the sheet's tables.
    pub total_rows: Vec<Area>,
}

/// A reference from one part of the package to another.
struct Relationship {
    id: String,
    /// The last segment of the relationship's type, such as `styles`.
    kind: String,
    /// The normal name of the part that is referred to.
    part: String,
}

impl Package {
    /// Reads a workbook's list of sheets, and copies its zip.
    pub fn read(archive: &mut ZipArchive<impl Read + Seek>) -> UnpackResult<Self> {
        let mut parts = Parts::new(archive);
        let root_relationships = parts.relationships("")?;
        let workbook_part = match root_relationships
            .iter()
            .find(|related| related.kind == "officeDocument")
        {
            Some(related) => related.part.as_str(),
            None => "xl/workbook.xml",
        };
        let relationships = parts.relationships(workbook_part)?;

        let mut sheets = HashMap::new();
        let mut calculation = Calculation::default();
        parts.each_event(workbook_part, |event| {
            let Event::Start(start) = event else { return };
            match start.local_name().as_ref() {
                "sheet" => {
                    let Some((name, part)) = sheet_name_and_part(start, &relationships) else {
                        return;
                    };
                    sheets.insert(name, part);
                }
                "calcPr" => {
                    calculation.has_placeholders = flag(start, "fullCalcOnLoad") == Some(true);
                    calculation.has_stale_results = flag(start, "calcCompleted") == Some(false);
                }
                _ => {}
            }
        })?;

        let bytes = parts.copy_to_new_zip(workbook_part, &relationships)?;
        Ok(Self {
            bytes,
            sheets,
            calculation,
        })
    }

    /// Reads the features of the sheet with this name.
    pub fn features(&self, sheet: &str) -> UnpackResult<Features> {
        let sheet_part = self
            .sheets
            .get(sheet)
            .ok_or_else(|| damaged("a sheet has no part"))?;
        let mut archive = ZipArchive::new(Cursor::new(&self.bytes)).map_err(damaged)?;
        let mut parts = Parts::new(&mut archive);

        let mut scanner = SheetScanner {
            calculation: self.calculation,
            ..SheetScanner::default()
        };
        parts.each_event(sheet_part, |event| scanner.handle_event(event))?;
        let mut features = scanner.features;

        let relationships = parts.relationships(sheet_part)?;
        for table in relationships
            .iter()
            .filter(|related| related.kind == "table")
        {
            parts.each_event(&table.part, |event| {
                if let Event::Start(start) = event
                    && let Some(row) = total_row(start)
                {
                    features.total_rows.push(row);
                }
            })?;
        }

        features.hidden_rows.sort_unstable();
        features.uncalculated.sort_unstable();
        features.sums.sort_unstable();
        features.merged.sort_by_key(|area| *area.rows.start());
        Ok(features)
    }
}

/// Returns the name and the part of the sheet that a `<sheet>` tag lists.
fn sheet_name_and_part(
    sheet: &BytesStart<'_>,
    relationships: &[Relationship],
) -> Option<(String, String)> {
    let name = attribute(sheet, "name")?;
    let id = attribute(sheet, "id")?;
    let related = relationships.iter().find(|related| related.id == id)?;
    Some((name, related.part.clone()))
}

/// Returns a table's last row, if this is the tag of a table that has a Total Row.
fn total_row(start: &BytesStart<'_>) -> Option<Area> {
    if start.local_name().as_ref() != "table" || attribute(start, "totalsRowCount")? != "1" {
        return None;
    }
    let table = parse_area(&attribute(start, "ref")?)?;
    let last_row = *table.rows.end();
    Some(Area {
        rows: last_row..=last_row,
        columns: table.columns,
    })
}

/// Collects the features of a sheet from its XML. A row or a cell may leave out its place, and then
/// follows the one before it.
#[derive(Default)]
struct SheetScanner {
    calculation: Calculation,
    features: Features,
    /// The current row, and the column of the current cell.
    row: u32,
    column: u32,
    next_row: u32,
    next_column: u32,
    /// Whether the current cell has a formula.
    has_formula: bool,
    /// Whether the current cell holds text, so that an empty result is a result too.
    is_text: bool,
    is_in_value: bool,
    is_in_formula: bool,
    /// The stored result of the current cell's formula.
    result: String,
}

impl SheetScanner {
    fn handle_event(&mut self, event: &Event<'_>) {
        let place = (self.row, self.column);
        let is_in_result = self.is_in_value && self.has_formula;
        match event {
            Event::Start(start) => self.begin_element(start),
            Event::Text(formula) if self.is_in_formula && sums_cells_above(formula, place) => {
                self.features.sums.push(place);
            }
            Event::Text(text) if is_in_result => self.result += text,
            // It only matters that the result is not empty, so the reference is not resolved.
            Event::GeneralRef(_) if is_in_result => self.result += "&",
            Event::End(end) => {
                self.is_in_value = false;
                self.is_in_formula = false;
                if end.local_name().as_ref() == "c" && self.is_uncalculated() {
                    self.features.uncalculated.push(place);
                }
            }
            _ => {}
        }
    }

    fn begin_element(&mut self, start: &BytesStart<'_>) {
        match start.local_name().as_ref() {
            "row" => self.begin_row(start),
            "c" => self.begin_cell(start),
            "f" => {
                self.has_formula = true;
                self.is_in_formula = true;
            }
            "v" | "t" => self.is_in_value = true,
            "col" => self.note_hidden_columns(start),
            "mergeCell" => self.note_merged_area(start),
            _ => {}
        }
    }

    fn begin_row(&mut self, start: &BytesStart<'_>) {
        self.row = index_attribute(start, "r").unwrap_or(self.next_row);
        self.next_row = self.row.saturating_add(1);
        self.next_column = 0;

        if flag(start, "hidden") == Some(true)
            || attribute(start, "ht").is_some_and(|height| height == "0")
        {
            self.features.hidden_rows.push(self.row);
        }
    }

    fn begin_cell(&mut self, start: &BytesStart<'_>) {
        match attribute(start, "r").and_then(|name| parse_place(&name)) {
            Some((row, column)) => {
                self.row = row;
                self.column = column;
            }
            None => self.column = self.next_column,
        }
        self.next_column = self.column.saturating_add(1);

        self.has_formula = false;
        self.is_text =
            attribute(start, "t").is_some_and(|kind| kind == "str" || kind == "inlineStr");
        self.result.clear();
    }

    fn note_hidden_columns(&mut self, start: &BytesStart<'_>) {
        if flag(start, "hidden") == Some(true)
            && let Some(first) = index_attribute(start, "min")
            && let Some(last) = index_attribute(start, "max")
        {
            self.features.hidden_columns.push(first..=last);
        }
    }

    fn note_merged_area(&mut self, start: &BytesStart<'_>) {
        if let Some(range) = attribute(start, "ref")
            && let Some(area) = parse_area(&range)
        {
            self.features.merged.push(area);
        }
    }

    /// Returns whether the current cell has a formula whose stored result is a placeholder, missing
    /// or stale.
    fn is_uncalculated(&self) -> bool {
        if !self.has_formula {
            return false;
        }
        let is_placeholder =
            self.calculation.has_placeholders && matches!(self.result.trim(), "" | "0");
        let is_missing = self.result.is_empty() && !self.is_text;
        is_placeholder || is_missing || self.calculation.has_stale_results
    }
}

/// Returns whether the formula at `place` adds up cells above it, as `SUM(B2:B7)` and
/// `SUBTOTAL(9,B2:B7)` do in B8.
fn sums_cells_above(formula: &str, place: Place) -> bool {
    let Some(area) = summed_area(formula) else {
        return false;
    };
    let (row, column) = place;
    area.columns == (column..=column) && *area.rows.end() < row
}

/// Returns the range that is the last argument of a `SUM` or a `SUBTOTAL`.
fn summed_area(formula: &str) -> Option<Area> {
    let after_name = formula
        .strip_prefix("SUM(")
        .or(formula.strip_prefix("SUBTOTAL("))?;
    let arguments = after_name.strip_suffix(')')?;
    let last_argument = arguments.rsplit(',').next()?;
    if !last_argument.contains(':') {
        return None;
    }
    parse_area(last_argument)
}

/// The files in a workbook's zip.
struct Parts<'a, R> {
    archive: &'a mut ZipArchive<R>,
    /// The index of each part in the archive, by its [`normal_part_name`].
    indices: HashMap<String, usize>,
}

impl<'a, R: Read + Seek> Parts<'a, R> {
    fn new(archive: &'a mut ZipArchive<R>) -> Self {
        let mut indices = HashMap::new();
        for (index, name) in archive.file_names_raw().enumerate() {
            let name = String::from_utf8_lossy(name);
            let is_folder = name.ends_with(['/', '\\']);
            if !is_folder {
                indices.insert(normal_part_name(&name), index);
            }
        }
        Self { archive, indices }
    }

    /// Calls `visit` with each XML event of a part. A part that does not exist has no events.
    fn each_event(&mut self, part: &str, mut visit: impl FnMut(&Event<'_>)) -> UnpackResult {
        let Some(&index) = self.indices.get(part) else {
            return Ok(());
        };
        let content = self.archive.by_index(index).map_err(damaged)?;
        let mut reader = quick_xml::Reader::from_reader(BufReader::new(content));
        reader.config_mut().expand_empty_elements = true;

        let mut buffer = Vec::new();
        loop {
            buffer.clear();
            match reader
                .read_event_into(&mut buffer)
                .map_err(|_| damaged("a part is not well-formed XML"))?
            {
                Event::Eof => return Ok(()),
                event => visit(&event),
            }
        }
    }

    /// Returns the relationships of a part. The empty name gives those of the package itself.
    fn relationships(&mut self, part: &str) -> UnpackResult<Vec<Relationship>> {
        let (folder, file) = part.rsplit_once('/').unwrap_or(("", part));
        let relationships_part = normal_part_name(&format!("{folder}/_rels/{file}.rels"));

        let mut relationships = Vec::new();
        self.each_event(&relationships_part, |event| {
            if let Event::Start(start) = event
                && let Some(relationship) = Relationship::parse(start, folder)
            {
                relationships.push(relationship);
            }
        })?;
        Ok(relationships)
    }

    /// Copies every part, still compressed, into a new zip. `relationships` are those of the
    /// workbook's own part.
    fn copy_to_new_zip(
        &mut self,
        workbook_part: &str,
        relationships: &[Relationship],
    ) -> UnpackResult<Vec<u8>> {
        let mut copy = ZipWriter::new(Cursor::new(Vec::new()));
        for (part, index) in &self.indices {
            let stored = self.archive.by_index_raw(*index).map_err(damaged)?;
            let usual_name = usual_part_name(part, workbook_part, relationships);
            copy.raw_copy_file_rename(stored, usual_name.as_ref().unwrap_or(part))
                .map_err(damaged)?;
        }
        Ok(copy.finish().map_err(damaged)?.into_inner())
    }
}

impl Relationship {
    /// Reads a `<Relationship>` tag, whose target may be relative to `folder`.
    fn parse(start: &BytesStart<'_>, folder: &str) -> Option<Self> {
        let id = attribute(start, "Id")?;
        let type_uri = attribute(start, "Type")?;
        let target = attribute(start, "Target")?;

        let kind = type_uri.rsplit('/').next().unwrap_or_default().to_owned();
        let path = if target.starts_with('/') {
            target
        } else {
            format!("{folder}/{target}")
        };
        Some(Self {
            id,
            kind,
            part: normal_part_name(&path),
        })
    }
}

/// Returns the usual name of a part that holds the shared strings or the styles, and `None` for any
/// other part. calamine looks for these two only under their usual names.
fn usual_part_name(
    part: &str,
    workbook_part: &str,
    relationships: &[Relationship],
) -> Option<String> {
    let related = relationships.iter().find(|related| {
        related.part == part && matches!(related.kind.as_str(), "sharedStrings" | "styles")
    })?;
    let (folder, _) = workbook_part.rsplit_once('/').unwrap_or_default();
    Some(normal_part_name(&format!("{folder}/{}.xml", related.kind)))
}

/// Returns the one spelling of a part's name: with forward slashes, without `.` and `..`, and in
/// lower case, because part names ignore case.
pub fn normal_part_name(name: &str) -> String {
    let mut segments = Vec::new();
    for segment in name.split(['/', '\\']) {
        match segment {
            "" | "." => {}
            ".." => {
                segments.pop();
            }
            _ => segments.push(segment),
        }
    }
    segments.join("/").to_ascii_lowercase()
}

/// Returns the value of the attribute with this name, whatever its prefix.
fn attribute(start: &BytesStart<'_>, name: &str) -> Option<String> {
    let found = start
        .attributes()
        .with_checks(false)
        .flatten()
        .find(|found| found.key.local_name().as_ref() == name)?;
    found
        .normalized_value(XmlVersion::Implicit1_0)
        .ok()
        .map(String::from)
}

/// Returns the value of a boolean attribute.
fn flag(start: &BytesStart<'_>, name: &str) -> Option<bool> {
    attribute(start, name).map(|value| value == "1" || value == "true")
}

/// Reads an attribute that numbers a row or a column from 1, and returns the index from 0.
fn index_attribute(start: &BytesStart<'_>, name: &str) -> Option<u32> {
    let number = attribute(start, name)?.parse::<u32>().ok()?;
    number.checked_sub(1)
}

/// Parses the name of a cell, such as `B3`.
fn parse_place(name: &str) -> Option<Place> {
    let name = name.replace('$', "");
    let first_digit = name.find(|c: char| c.is_ascii_digit())?;
    let (letters, digits) = name.split_at(first_digit);

    let mut column = 0_u32;
    for letter in letters.chars() {
        // In base 36 the letter A is 10, and here it has to be 1.
        let value = letter.to_digit(36)?.checked_sub(9)?;
        column = column.checked_mul(26)?.checked_add(value)?;
    }
    let row = digits.parse::<u32>().ok()?;
    Some((row.checked_sub(1)?, column.checked_sub(1)?))
}

/// Parses a range of cells, such as `B3:C7`, or a single cell.
fn parse_area(range: &str) -> Option<Area> {
    let (first, last) = range.split_once(':').unwrap_or((range, range));
    let (first_row, first_column) = parse_place(first)?;
    let (last_row, last_column) = parse_place(last)?;
    Some(Area {
        rows: first_row..=last_row,
        columns: first_column..=last_column,
    })
}
