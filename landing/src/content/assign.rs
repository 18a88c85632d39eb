//! Finding the table that each file of a delivery belongs to, when the delivery fills several.

use std::collections::BTreeSet;

use icelock_base::{Check, Finding, Report, Result, text};
use icelock_contracts::Contract;
use icelock_validators::{InputFile, Inspector};

use super::ContentChecker;
use crate::inbox::folder::base_name;

/// Returns the files of each table. A file that fits none, and a table that lacks a file, are
/// errors in `report`.
pub(super) fn assign_files(
    files: &[InputFile],
    tables: &[ContentChecker<'_>],
    report: &mut Report,
) -> Result<Vec<Vec<InputFile>>> {
    let mut assigned = vec![Vec::new(); tables.len()];
    let mut findings = Vec::new();
    let objects = text::list(tables.iter().map(|table| &table.contract.object));
    for file in files.iter().filter(|file| is_table_file(file)) {
        let positions = find_tables(file, tables)?;
        if positions.is_empty() {
            let problem = "neither its name nor its columns show which object this file belongs to";
            let hint = format!("put one of these into its name: {objects}");
            findings.push(
                Finding::error(Check::Contract, problem)
                    .in_file(&file.name)
                    .hint(hint),
            );
        }
        for position in positions {
            assigned[position].push(file.clone());
        }
    }
    findings = Finding::first_few(findings);

    let has_any = assigned.iter().any(|files| !files.is_empty());
    for (table, files) in tables.iter().zip(&assigned) {
        if files.is_empty() && !(table.settings.is_optional && has_any) {
            let problem = format!(
                "the delivery has no file for the object {}",
                table.contract.object
            );
            findings.push(Finding::error(Check::Contract, problem).hint(
                "send a file for each object, if need be with only its header, or give that \
                 entry of `tables` the setting `optional = true`",
            ));
        }
    }
    report.record_check(
        Check::Contract,
        format!("a file for each of {objects}"),
        findings,
    );

    // The other files are read with some table's, which looks for markings and unfinished jobs.
    if let Some(first) = assigned.iter_mut().find(|files| !files.is_empty()) {
        let others = files.iter().filter(|file| !is_table_file(file));
        first.extend(others.map(|file| InputFile {
            holds_rows: file.holds_rows && !is_readme(file),
            ..file.clone()
        }));
    }
    Ok(assigned)
}

/// Returns the positions of the tables that take rows from a file. Only a workbook can have
/// several.
fn find_tables(file: &InputFile, tables: &[ContentChecker<'_>]) -> Result<Vec<usize>> {
    let mut parts = file.name.rsplit('/');
    let file_name = parts.next().unwrap_or_default();
    let named_by = |part: &str| {
        let names = tables.iter().map(|table| {
            table
                .contract
                .object_names()
                .chain([table.settings.name.name()])
        });
        find_named(part, names)
    };
    if let Some(position) = named_by(file_name) {
        return Ok(vec![position]);
    }

    let names_sheets = |position: &usize| {
        let reading = &tables[*position].contract.reading;
        !reading.sheet_names.is_empty() || !reading.sheet_numbers.is_empty()
    };
    let with_sheets = Vec::from_iter((0..tables.len()).filter(names_sheets));
    if is_workbook(file_name) && !with_sheets.is_empty() {
        return Ok(with_sheets);
    }

    // An archive is often named after its feed, and so after one of its tables. Its name counts
    // last.
    let (archives, folders): (Vec<_>, Vec<_>) = parts.partition(|part| part.contains('.'));
    let mut position = folders.into_iter().find_map(named_by);
    if position.is_none() {
        position = find_by_columns(file, tables)?;
    }
    Ok(Vec::from_iter(
        position.or_else(|| archives.into_iter().find_map(named_by)),
    ))
}

/// Returns whether a file must belong to some table. A README is only scanned.
pub fn is_table_file(file: &InputFile) -> bool {
    file.is_data() && !is_readme(file)
}

fn is_readme(file: &InputFile) -> bool {
    let name = base_name(&file.name).to_lowercase();
    ["readme", "readme.txt", "readme.md"].contains(&name.as_str())
}

fn is_workbook(name: &str) -> bool {
    [".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"]
        .iter()
        .any(|ending| name.to_lowercase().ends_with(ending))
}

/// Returns the position of the one table that has a name whose words stand in `text`. A name that
/// is only part of another that fits, as `orders` is of `orders_lines`, does not count.
fn find_named<'n>(
    text: &str,
    names: impl Iterator<Item = impl Iterator<Item = &'n str>>,
) -> Option<usize> {
    let text = spaced_words(text);
    let mut fitting = Vec::new();
    for (position, names) in names.enumerate() {
        let longest = names
            .map(spaced_words)
            .filter(|name| text.contains(name))
            .max_by_key(String::len);
        fitting.extend(longest.map(|name| (position, name)));
    }
    let is_longest = |(_, name): &&(usize, String)| {
        !fitting
            .iter()
            .any(|(_, other)| other != name && other.contains(name))
    };
    match Vec::from_iter(fitting.iter().filter(is_longest))[..] {
        [(position, _)] => Some(*position),
        _ => None,
    }
}

/// Returns the words and the numbers of a name in lower case, each between spaces.
fn spaced_words(name: &str) -> String {
    let characters = Vec::from_iter(name.to_lowercase().chars());
    let runs = characters.chunk_by(|one, next| {
        one.is_alphabetic() == next.is_alphabetic() && one.is_numeric() == next.is_numeric()
    });
    let words = runs
        .filter(|run| run[0].is_alphanumeric())
        .map(String::from_iter);
    format!(" {} ", Vec::from_iter(words).join(" "))
}

/// Returns the position of the table that has all the file's columns, and the fewest others.
fn find_by_columns(file: &InputFile, tables: &[ContentChecker<'_>]) -> Result<Option<usize>> {
    let inspector = Inspector {
        rules: None,
        labelling: None,
        ..tables[0].inspector
    };
    let Some(draft) = inspector
        .draft(std::slice::from_ref(file))?
        .draft
        .filter(|draft| !draft.columns.is_empty())
    else {
        return Ok(None);
    };
    let mut fitting = Vec::new();
    for (position, table) in tables.iter().enumerate() {
        let Contract {
            columns, reading, ..
        } = table.contract;
        let names = columns
            .iter()
            .flat_map(|column| std::iter::once(&column.name).chain(&column.physical_name));
        let known = BTreeSet::from_iter(
            names
                .chain(&reading.ignored_names)
                .map(|name| name.to_lowercase()),
        );
        if draft
            .columns
            .iter()
            .all(|column| known.contains(&column.name.trim().to_lowercase()))
        {
            fitting.push((columns.len(), position));
        }
    }
    fitting.sort_unstable();
    Ok(match fitting[..] {
        [(fewest, _), (next, _), ..] if fewest == next => None,
        [(_, position), ..] => Some(position),
        [] => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_named_after_one_object_or_none() {
        let objects = ["orders", "orders_lines", "planes", "air"];
        let found = |name| {
            find_named(name, objects.iter().map(|object| [*object].into_iter()))
                .map(|position| objects[position])
        };
        assert_eq!(found("ORDERS20260101.csv"), Some("orders"));
        assert_eq!(found("night-orders-lines.csv.gz"), Some("orders_lines"));
        assert_eq!(found("airplanes.csv"), None);
        assert_eq!(found("orders-000001-planes.csv"), None);
    }
}
