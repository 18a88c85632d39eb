//! A workbook's zip, and what its XML says that the library does not tell.

use std::collections::HashMap;
use std::io::{BufReader, Cursor, Read, Seek};
use std::ops::RangeInclusive;

use quick_xml::XmlVersion;
use quick_xml::events::{BytesStart, Event};
use zip::{ZipArchive, ZipWriter};

use crate::unpack::{Unpacked, damaged};

/// A row and a column, from 0.
pub type Place = (u32, u32);

/// Excel reads a zip by its directory, and the library refuses one whose other headers differ from that in any way.
/// So the parts are copied, still compressed, into a zip whose headers agree and whose names are in one spelling.
pub struct Package {
    pub bytes: Vec<u8>,
    /// Each sheet's part, by the sheet's name.
    sheets: HashMap<String, String>,
    /// The writer asks for every formula to be calculated on opening, because it has not done so.
    has_placeholders: bool,
    has_stale_results: bool,
}

#[derive(Clone)]
pub struct Area {
    pub rows: RangeInclusive<u32>,
    pub columns: RangeInclusive<u32>,
}

/// What a sheet has besides its values.
#[derive(Default)]
pub struct Features {
    /// Each of these lists is in order.
    pub hidden_rows: Vec<u32>,
    pub uncalculated: Vec<Place>,
    /// Formulas that add up cells above them.
    pub sums: Vec<Place>,
    pub merged: Vec<Area>,
    pub hidden_columns: Vec<RangeInclusive<u32>>,
    /// The Total Rows of its tables.
    pub totals: Vec<Area>,
}

struct Relationship {
    id: String,
    kind: String,
    part: String,
}

impl Package {
    pub fn of(archive: &mut ZipArchive<impl Read + Seek>) -> Unpacked<Self> {
        let parts = &mut Parts::of(archive);
        let root = parts.relationships("")?;
        let workbook = root.iter().find(|one| one.kind == "officeDocument").map_or("xl/workbook.xml", |one| &one.part);
        let related = parts.relationships(workbook)?;
        let mut package =
            Self { bytes: Vec::new(), sheets: HashMap::new(), has_placeholders: false, has_stale_results: false };
        parts.each_event(workbook, |event| match event {
            Event::Start(start) if start.local_name().as_ref() == "sheet" => {
                let id = attribute(start, "id");
                let part = related.iter().find(|one| Some(&one.id) == id.as_ref()).map(|one| one.part.clone());
                package.sheets.extend(attribute(start, "name").zip(part));
            }
            Event::Start(start) if start.local_name().as_ref() == "calcPr" => {
                package.has_placeholders = flag(start, "fullCalcOnLoad") == Some(true);
                package.has_stale_results = flag(start, "calcCompleted") == Some(false);
            }
            _ => {}
        })?;

        // The library looks for these two under their usual names alone.
        let folder = &workbook[..workbook.rfind('/').map_or(0, |slash| slash + 1)];
        let usual_name = |part: &str| {
            let one =
                related.iter().find(|one| one.part == part && ["sharedStrings", "styles"].contains(&&*one.kind))?;
            Some(normal_name(&format!("{folder}{}.xml", one.kind)))
        };
        let mut copy = ZipWriter::new(Cursor::new(Vec::new()));
        for (part, index) in &parts.indices {
            let stored = parts.archive.by_index_raw(*index).map_err(damaged)?;
            copy.raw_copy_file_rename(stored, usual_name(part).as_ref().unwrap_or(part)).map_err(damaged)?;
        }
        package.bytes = copy.finish().map_err(damaged)?.into_inner();
        Ok(package)
    }

    pub fn features(&self, sheet: &str) -> Unpacked<Features> {
        let part = self.sheets.get(sheet).ok_or_else(|| damaged("a sheet has no part"))?;
        let mut archive = ZipArchive::new(Cursor::new(&self.bytes)).map_err(damaged)?;
        let parts = &mut Parts::of(&mut archive);
        let mut outline = Outline::default();
        parts.each_event(part, |event| outline.see(event, self))?;
        let mut features = outline.features;
        for table in parts.relationships(part)?.iter().filter(|one| one.kind == "table") {
            parts.each_event(&table.part, |event| {
                if let Event::Start(start) = event
                    && start.local_name().as_ref() == "table"
                    && attribute(start, "totalsRowCount").is_some_and(|count| count == "1")
                    && let Some(area) = attribute(start, "ref").and_then(|range| area(&range))
                {
                    features.totals.push(Area { rows: *area.rows.end()..=*area.rows.end(), ..area });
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

/// Follows a sheet's XML. Rows and cells may leave out their places, and then follow the one before.
#[derive(Default)]
struct Outline {
    features: Features,
    next_row: u32,
    place: Place,
    next_column: u32,
    has_formula: bool,
    is_text: bool,
    is_in_value: bool,
    is_in_formula: bool,
    /// Of a cell with a formula.
    result: String,
}

impl Outline {
    fn see(&mut self, event: &Event<'_>, package: &Package) {
        match event {
            Event::Start(start) => self.begin(start),
            Event::Text(formula) if self.is_in_formula && adds_up_above(formula, self.place) => {
                self.features.sums.push(self.place)
            }
            Event::Text(text) if self.is_in_value && self.has_formula => self.result += text,
            Event::GeneralRef(_) if self.is_in_value && self.has_formula => self.result += "&",
            Event::End(end) => {
                self.is_in_value = false;
                self.is_in_formula = false;
                let is_placeholder = package.has_placeholders && ["", "0"].contains(&self.result.trim());
                let is_missing = self.result.is_empty() && !self.is_text;
                if end.local_name().as_ref() == "c"
                    && self.has_formula
                    && (is_placeholder || is_missing || package.has_stale_results)
                {
                    self.features.uncalculated.push(self.place);
                }
            }
            _ => {}
        }
    }

    fn begin(&mut self, start: &BytesStart<'_>) {
        let number = |name| attribute(start, name)?.parse::<u32>().ok()?.checked_sub(1);
        match start.local_name().as_ref() {
            "row" => {
                self.place.0 = number("r").unwrap_or(self.next_row);
                self.next_row = self.place.0.saturating_add(1);
                self.next_column = 0;
                if flag(start, "hidden") == Some(true) || attribute(start, "ht").is_some_and(|height| height == "0") {
                    self.features.hidden_rows.push(self.place.0);
                }
            }
            "c" => {
                self.place =
                    attribute(start, "r").and_then(|name| place(&name)).unwrap_or((self.place.0, self.next_column));
                self.next_column = self.place.1.saturating_add(1);
                self.has_formula = false;
                self.is_text = attribute(start, "t").is_some_and(|kind| kind == "str" || kind == "inlineStr");
                self.result.clear();
            }
            "f" => {
                self.has_formula = true;
                self.is_in_formula = true;
            }
            "v" | "t" => self.is_in_value = true,
            "col" if flag(start, "hidden") == Some(true) => {
                self.features.hidden_columns.extend(number("min").zip(number("max")).map(|(first, last)| first..=last));
            }
            "mergeCell" => self.features.merged.extend(attribute(start, "ref").and_then(|range| area(&range))),
            _ => {}
        }
    }
}

/// `SUM(B2:B7)` or `SUBTOTAL(9,B2:B7)` in the column B, further down.
fn adds_up_above(formula: &str, (row, column): Place) -> bool {
    let arguments =
        formula.strip_prefix("SUM(").or(formula.strip_prefix("SUBTOTAL(")).and_then(|rest| rest.strip_suffix(')'));
    let range = arguments.and_then(|arguments| arguments.rsplit(',').next()).filter(|range| range.contains(':'));
    range.and_then(area).is_some_and(|area| area.columns == (column..=column) && *area.rows.end() < row)
}

struct Parts<'a, R> {
    archive: &'a mut ZipArchive<R>,
    /// By [`normal_name`].
    indices: HashMap<String, usize>,
}

impl<'a, R: Read + Seek> Parts<'a, R> {
    fn of(archive: &'a mut ZipArchive<R>) -> Self {
        let names = archive.file_names_raw().map(|name| String::from_utf8_lossy(name));
        let files = names.zip(0..).filter(|(name, _)| !name.ends_with(['/', '\\']));
        let indices = files.map(|(name, index)| (normal_name(&name), index)).collect();
        Self { archive, indices }
    }

    /// A part that is not there has no events.
    fn each_event(&mut self, part: &str, mut visit: impl FnMut(&Event<'_>)) -> Unpacked {
        let Some(&index) = self.indices.get(part) else { return Ok(()) };
        let mut reader = quick_xml::Reader::from_reader(BufReader::new(self.archive.by_index(index).map_err(damaged)?));
        reader.config_mut().expand_empty_elements = true;
        let mut buffer = Vec::new();
        loop {
            buffer.clear();
            match reader.read_event_into(&mut buffer).map_err(|_| damaged("a part is not well-formed XML"))? {
                Event::Eof => return Ok(()),
                event => visit(&event),
            }
        }
    }

    /// Those of the package itself for the empty name.
    fn relationships(&mut self, part: &str) -> Unpacked<Vec<Relationship>> {
        let (folder, file) = part.rsplit_once('/').unwrap_or(("", part));
        let mut relationships = Vec::new();
        self.each_event(&normal_name(&format!("{folder}/_rels/{file}.rels")), |event| {
            if let Event::Start(start) = event
                && let [Some(id), Some(kind), Some(target)] =
                    ["Id", "Type", "Target"].map(|name| attribute(start, name))
            {
                let path = if target.starts_with('/') { target } else { format!("{folder}/{target}") };
                let kind = kind.rsplit('/').next().unwrap_or_default().to_owned();
                relationships.push(Relationship { id, kind, part: normal_name(&path) });
            }
        })?;
        Ok(relationships)
    }
}

/// Part names ignore case.
pub fn normal_name(name: &str) -> String {
    let mut steps = Vec::new();
    for step in name.split(['/', '\\']) {
        match step {
            "" | "." => {}
            ".." => _ = steps.pop(),
            _ => steps.push(step),
        }
    }
    steps.join("/").to_ascii_lowercase()
}

fn attribute(start: &BytesStart<'_>, name: &str) -> Option<String> {
    let found = start.attributes().with_checks(false).flatten().find(|one| one.key.local_name().as_ref() == name)?;
    found.normalized_value(XmlVersion::Implicit1_0).ok().map(String::from)
}

fn flag(start: &BytesStart<'_>, name: &str) -> Option<bool> {
    attribute(start, name).map(|value| value == "1" || value == "true")
}

/// `B3`.
fn place(name: &str) -> Option<Place> {
    let name = name.replace('$', "");
    let (letters, digits) = name.split_at(name.find(|c: char| c.is_ascii_digit())?);
    let column = letters
        .chars()
        .try_fold(0_u32, |so_far, letter| so_far.checked_mul(26)?.checked_add(letter.to_digit(36)?.checked_sub(9)?))?;
    Some((digits.parse::<u32>().ok()?.checked_sub(1)?, column.checked_sub(1)?))
}

/// `B3:C7`.
fn area(range: &str) -> Option<Area> {
    let (first, last) = range.split_once(':').unwrap_or((range, range));
    let (first, last) = (place(first)?, place(last)?);
    Some(Area { rows: first.0..=last.0, columns: first.1..=last.1 })
}
