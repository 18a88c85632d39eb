//! Drafting a first contract from sample files.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::path::PathBuf;

use icelock_base::{Check, Finding, Monitor, Result};
use icelock_site::Inspection;
use icelock_validators::{Draft, DraftColumn, InputFile, Inspector, Setting};

use super::check::private_temp_dir;
use super::inputs::input_files;
use crate::content::is_table_file;

/// Which draft comes first, where the samples could be one table or several.
#[derive(Clone, Copy, PartialEq)]
pub enum Grouping {
    OneTable,
    /// Files whose names differ in more than their numbers are different tables.
    ByName,
}

/// A draft, or the reason why the files cannot be read.
type Drafted<T> = Result<T, Vec<Finding>>;

/// Returns the texts of contracts that may fit the files, with the best first.
pub fn infer(
    paths: &[PathBuf],
    preference: Grouping,
    allow_unsandboxed: bool,
    monitor: &Monitor,
) -> Result<Drafted<Vec<String>>> {
    let files = input_files(paths)?;
    let settings = Inspection {
        allow_unsandboxed,
        ..Inspection::default()
    };
    let scratch = private_temp_dir()?;
    let inspector = Inspector::plain(&settings, scratch.path(), monitor);

    // The contract is named after the first file.
    let file_name = paths
        .first()
        .and_then(|path| path.file_name())
        .unwrap_or_default()
        .to_string_lossy();
    let name = file_name
        .split('.')
        .find(|part| !part.is_empty())
        .unwrap_or("rows");
    let several = draft_several(&inspector, &files)?.map(|objects| contract_yaml(name, &objects));
    let mut only = match draft_one(&inspector, &files)? {
        Ok(draft) => [(name.to_owned(), draft)],
        Err(findings) => return Ok(several.map(|several| vec![several]).ok_or(findings)),
    };
    let mut drafts = vec![contract_yaml(name, &only)];
    let [(_, draft)] = &mut only;

    // Naming the samples' sheets would shut out the next delivery's, so a draft without them comes
    // first.
    if let Some(place) = draft
        .settings
        .iter()
        .position(|setting| setting.name == "sheetName")
    {
        draft.settings.remove(place);
        drafts.insert(0, contract_yaml(name, &only));
    }
    if let Some(several) = several {
        drafts.insert(
            if preference == Grouping::ByName {
                0
            } else {
                drafts.len()
            },
            several,
        );
    }
    Ok(Ok(drafts))
}

fn draft_one(inspector: &Inspector<'_>, files: &[InputFile]) -> Result<Drafted<Draft>> {
    let inspection = inspector.draft(files)?;
    if inspection.report.has_errors() {
        return Ok(Err(inspection.report.findings));
    }
    let finding = Finding::error(Check::Format, "the files name no column")
        .hint("give files with a header and some rows");
    Ok(inspection
        .draft
        .filter(|draft| !draft.columns.is_empty())
        .ok_or(vec![finding]))
}

/// Drafts an object for each name among the files. Returns `None` unless there are several.
fn draft_several(
    inspector: &Inspector<'_>,
    files: &[InputFile],
) -> Result<Option<Vec<(String, Draft)>>> {
    let unpacked = inspector.open_archives(files)?;
    let mut groups = BTreeMap::<String, Vec<InputFile>>::new();
    for file in unpacked.files.iter().filter(|file| is_table_file(file)) {
        groups
            .entry(object_name(&file.name))
            .or_default()
            .push(file.clone());
    }
    if groups.len() < 2 || unpacked.inspection.report.has_errors() {
        return Ok(None);
    }

    let mut objects = Vec::new();
    for (name, files) in groups {
        let Ok(draft) = draft_one(inspector, &files)? else {
            return Ok(None);
        };
        objects.push((name, draft));
    }
    Ok(Some(objects))
}

/// Returns the words of a file's name without its numbers and endings, or those of its folder if it
/// is one part of a job's output.
fn object_name(path: &str) -> String {
    for part in path
        .rsplit('/')
        .filter(|part| !part.starts_with("part-") && !part.contains('='))
    {
        let stem = match Vec::from_iter(part.split('.'))[..] {
            // The tables of another site's report are named like `partner-000007.wards.csv`.
            [release, table, "csv"] if is_numbered(release) => table,
            [stem, ..] => stem,
            [] => part,
        }
        .to_lowercase();
        let words = Vec::from_iter(
            stem.split(|c: char| !c.is_alphabetic())
                .filter(|word| !word.is_empty()),
        );
        if !words.is_empty() {
            return words.join("_");
        }
    }
    "rows".to_owned()
}

fn is_numbered(name: &str) -> bool {
    name.rsplit_once('-')
        .is_some_and(|(_, number)| number.len() == 6 && number.parse::<u32>().is_ok())
}

fn contract_yaml(name: &str, objects: &[(String, Draft)]) -> String {
    let mut yaml = format!(
        "# A draft from samples. `required` says only that no sample lacked the value: remove it \
         where a delivery may.\n# Add what samples cannot show: the primary key, classifications, \
         ranges and allowed values.\napiVersion: v3.2.0\nkind: DataContract\nid: {}\nversion: \
         0.1.0\nstatus: draft\nschema:\n",
        yaml_scalar(name)
    );
    let indent = if objects.len() == 1 { 0 } else { 4 };
    for (object, draft) in objects {
        let _ = writeln!(yaml, "  - name: {}", yaml_scalar(object));
        write_properties(&mut yaml, &draft.columns, 4);
        if !draft.settings.is_empty() {
            write_line(
                &mut yaml,
                indent,
                "# How the files are read. These are guesses from the samples: check each one.",
            );
        }
        for (column, token) in &draft.doubtful_nulls {
            let column = yaml_scalar(column);
            let note = format!(
                "# {token} is also read as null in {column}, which holds text. If it is a value \
                 there, give that column `nullTokens` of its own."
            );
            write_line(&mut yaml, indent, &note);
        }
        write_custom_properties(&mut yaml, &draft.settings, indent);
    }
    yaml
}

fn write_custom_properties(yaml: &mut String, settings: &[Setting], indent: usize) {
    if !settings.is_empty() {
        let _ = writeln!(yaml, "{:indent$}customProperties:", "");
    }
    for Setting { name, value } in settings {
        let _ = writeln!(
            yaml,
            "{0:indent$}  - property: {name}\n{0:indent$}    value: {value}",
            ""
        );
    }
}

fn write_properties(yaml: &mut String, columns: &[DraftColumn], indent: usize) {
    let _ = writeln!(yaml, "{:indent$}properties:", "");
    for column in columns {
        let _ = writeln!(
            yaml,
            "{:indent$}  - name: {}",
            "",
            yaml_scalar(&column.name)
        );
        write_definition(yaml, column, indent + 4);
    }
}

/// Writes a column's type and settings, and then whatever is nested in it.
fn write_definition(yaml: &mut String, column: &DraftColumn, indent: usize) {
    if !column.logical_type.is_empty() {
        write_line(
            yaml,
            indent,
            &format!("logicalType: {}", column.logical_type),
        );
    }
    if let Some(physical_type) = &column.physical_type {
        write_line(yaml, indent, &format!("physicalType: {physical_type}"));
    }
    if column.required {
        write_line(yaml, indent, "required: true");
    }
    if let Some(format) = &column.format {
        let format = yaml_scalar(format);
        let line = format!(
            "logicalTypeOptions: {{format: {format}}}  # a guess: check the order of day and month"
        );
        write_line(yaml, indent, &line);
    }
    write_custom_properties(yaml, &column.settings, indent);

    match (column.logical_type.as_str(), &column.children[..]) {
        ("array", [items]) => {
            write_line(yaml, indent, "items:");
            write_definition(yaml, items, indent + 2);
        }
        ("map", key_and_value) => {
            write_line(yaml, indent, "map:");
            for part in key_and_value {
                let _ = writeln!(yaml, "{:indent$}  {}:", "", part.name);
                write_definition(yaml, part, indent + 4);
            }
        }
        (_, []) => {}
        (_, fields) => write_properties(yaml, fields, indent),
    }
}

fn write_line(yaml: &mut String, indent: usize, text: &str) {
    let _ = writeln!(yaml, "{:indent$}{text}", "");
}

/// Puts `text` in quotes, unless every YAML reader takes it for a string as it is.
fn yaml_scalar(text: &str) -> String {
    let is_keyword = ["null", "true", "false", "yes", "no", "on", "off", "y", "n"]
        .contains(&&*text.to_lowercase());
    let is_word = text.starts_with(char::is_alphabetic)
        && text
            .chars()
            .all(|c| c.is_alphanumeric() || "_-".contains(c));
    if is_word && !is_keyword {
        text.to_owned()
    } else {
        serde_json::Value::from(text).to_string()
    }
}
