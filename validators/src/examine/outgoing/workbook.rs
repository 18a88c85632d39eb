//! Shows the sheets of an xlsx workbook, and finds what else it holds.

use std::collections::HashSet;
use std::io::{BufReader, Read};

use calamine::{Data, Reader, SheetVisible, Xlsx};
use icelock_base::{Check, Finding, text};
use quick_xml::events::Event;
use zip::ZipArchive;

use super::Shown;
use crate::examine::blob::{Blob, unsound};
use crate::unpack::{Failure, UnpackResult, damaged};

/// The beginnings of the names of the parts that hold cells, or only say how those look.
const PLAIN_PARTS: [&str; 12] = [
    "[content_types].xml",
    "_rels/",
    "docprops/app.xml",
    "docprops/core.xml",
    "xl/_rels/",
    "xl/calcchain.xml",
    "xl/sharedstrings.xml",
    "xl/styles.xml",
    "xl/tables/",
    "xl/theme/",
    "xl/workbook.xml",
    "xl/worksheets/",
];

pub fn is_workbook(blob: Blob<'_>) -> UnpackResult<bool> {
    let archive = ZipArchive::new(blob.open()?).map_err(damaged)?;
    Ok(archive.index_for_name("xl/workbook.xml").is_some())
}

pub(super) fn show(blob: Blob<'_>, shown: &mut Shown) -> UnpackResult {
    let sheets = show_sheets(blob, shown)?;

    let mut archive = ZipArchive::new(blob.open()?).map_err(damaged)?;
    let mut sheet_parts = 0;
    for index in 0..archive.len() {
        let part = archive.by_index(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(part.name_raw()).to_lowercase();
        if name.ends_with('/') {
            continue;
        }
        if !PLAIN_PARTS.iter().any(|start| name.starts_with(start)) {
            shown.lacks(format!(
                "it has more than cells, such as {}",
                text::clipped(&name)
            ));
        } else if name == "docprops/core.xml" {
            for (element, value) in texts_in(part, None)? {
                shown.add_metadata(&element, &value);
            }
        } else if name == "xl/sharedstrings.xml" {
            look_for_unused_strings(part, shown)?;
        } else if name.starts_with("xl/worksheets/") && !name.ends_with(".rels") {
            sheet_parts += 1;
            look_for_hidden_cells(part, shown)?;
        }
    }
    if sheet_parts > sheets {
        shown.findings.push(hidden_content(
            "it has a sheet that the workbook does not list".to_owned(),
        ));
    }
    Ok(())
}

/// Shows each sheet's values, and its formulas. Returns the number of sheets.
fn show_sheets(blob: Blob<'_>, shown: &mut Shown) -> UnpackResult<usize> {
    let mut workbook = Xlsx::new(blob.open()?).map_err(unreadable)?;
    for (name, value) in workbook.defined_names() {
        shown.add_metadata(&format!("the name {name}"), value);
    }
    let sheets = workbook.sheets_metadata().to_vec();
    for sheet in &sheets {
        let name = &sheet.name;
        if sheet.visible != SheetVisible::Visible {
            shown.findings.push(hidden_content(format!(
                "its sheet {:?} is hidden",
                text::clipped(name)
            )));
        }
        let values = workbook.worksheet_range(name).map_err(unreadable)?;
        shown.add_table(
            name,
            values.rows().map(|row| row.iter().map(cell_text).collect()),
        );
        let formulas = workbook.worksheet_formula(name).map_err(unreadable)?;
        let listed = formulas
            .used_cells()
            .map(|(.., formula)| vec![format!("={formula}")]);
        if formulas.used_cells().next().is_some() {
            let header = vec!["formula".to_owned()];
            shown.add_table(
                &format!("{name}: formulas"),
                [header].into_iter().chain(listed),
            );
        }
    }
    Ok(sheets.len())
}

fn cell_text(cell: &Data) -> String {
    let Data::DateTime(time) = cell else {
        return cell.to_string();
    };
    match time.to_ymd_hms_milli() {
        (year, month, day, 0, 0, 0, 0) => format!("{year}-{month:02}-{day:02}"),
        (year, month, day, hour, minute, second, _) => {
            format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
        }
    }
}

/// Some libraries keep the text of cells that were deleted.
fn look_for_unused_strings(part: impl Read, shown: &mut Shown) -> UnpackResult {
    let letters = |text: &str| {
        String::from_iter(
            text.replace("_x000D_", "")
                .chars()
                .filter(|c| c.is_alphanumeric()),
        )
    };
    let cells = shown.preview.cells();
    let mut used = HashSet::<String>::from_iter(cells.map(|cell| letters(cell)));
    used.insert(String::new());
    if texts_in(part, Some("si"))?
        .iter()
        .any(|(_, string)| !used.contains(&letters(string)))
    {
        shown.lacks("it has text that is in no cell");
    }
    Ok(())
}

fn look_for_hidden_cells(part: impl Read, shown: &mut Shown) -> UnpackResult {
    let mut has_hidden = false;
    each_event(part, |event| {
        if let Event::Start(element) | Event::Empty(element) = event
            && let Ok(Some(flag)) = element.try_get_attribute("hidden")
        {
            has_hidden |= ["1", "true"].contains(&flag.value.as_ref());
        }
    })?;
    if has_hidden {
        shown
            .warn("it has hidden rows or columns, which are shown here with the others".to_owned());
    }
    Ok(())
}

/// Returns the text of each element with its name. With `unit`, it is the text of all that is in
/// each such element.
fn texts_in(part: impl Read, unit: Option<&str>) -> UnpackResult<Vec<(String, String)>> {
    let mut texts = Vec::<(String, String)>::new();
    each_event(part, |event| match (event, texts.last_mut()) {
        (Event::Start(element), _) => {
            let name = element.local_name().as_ref().to_owned();
            if unit.is_none_or(|unit| unit == name) {
                texts.push((name, String::new()));
            }
        }
        (Event::Text(piece), Some((_, all))) => all.push_str(piece),
        (Event::CData(piece), Some((_, all))) => all.push_str(piece),
        (Event::GeneralRef(reference), Some((_, all))) => {
            all.extend(reference.resolve_char_ref().ok().flatten())
        }
        _ => {}
    })?;
    texts.retain(|(_, value)| !value.trim().is_empty());
    Ok(texts)
}

fn each_event(part: impl Read, mut visit: impl FnMut(&Event<'_>)) -> UnpackResult {
    let mut reader = quick_xml::Reader::from_reader(BufReader::new(part));
    let mut buffer = Vec::new();
    loop {
        match reader.read_event_into(&mut buffer).map_err(unreadable)? {
            Event::Eof => return Ok(()),
            event => visit(&event),
        }
        buffer.clear();
    }
}

fn hidden_content(problem: String) -> Finding {
    Finding::error(Check::Format, problem)
        .hint("delete that sheet or unhide it, or save each table as CSV")
}

fn unreadable(cause: impl ToString) -> Failure {
    unsound("workbook", text::clipped(&cause.to_string()))
}
