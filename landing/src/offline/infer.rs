//! A first contract, drafted from sample files.

use std::fmt::Write as _;
use std::path::PathBuf;

use icelock_base::{Check, Finding, Monitor, Result};
use icelock_site::Inspection;
use icelock_validators::{Draft, DraftColumn, Inspector, Setting};

use super::check::private_folder;
use super::inputs::input_files;

/// The texts of contracts that may fit, the best first, or why the files cannot be read.
pub fn infer(
    paths: &[PathBuf],
    allow_unsandboxed: bool,
    monitor: &Monitor,
) -> Result<Result<Vec<String>, Vec<Finding>>> {
    let files = input_files(paths)?;
    let (settings, scratch) = (Inspection { allow_unsandboxed, ..Inspection::default() }, private_folder()?);
    let inspection = Inspector::plain(&settings, scratch.path(), monitor).draft(&files)?;
    let mut draft = match inspection.draft {
        _ if inspection.report.has_errors() => return Ok(Err(inspection.report.findings)),
        Some(draft) if !draft.columns.is_empty() => draft,
        _ => {
            return Ok(Err(vec![
                Finding::error(Check::Format, "the files name no column")
                    .hint("give files with a header and some rows"),
            ]));
        }
    };
    let file_name = paths.first().and_then(|path| path.file_name()).unwrap_or_default().to_string_lossy();
    let name = scalar(file_name.split('.').find(|part| !part.is_empty()).unwrap_or("rows"));
    let mut drafts = vec![contract(&name, &draft)];
    // Naming the samples' sheets would shut out the next delivery's, so that is done only if it must be.
    if let Some(place) = draft.settings.iter().position(|setting| setting.name == "sheetName") {
        draft.settings.remove(place);
        drafts.insert(0, contract(&name, &draft));
    }
    Ok(Ok(drafts))
}

fn contract(name: &str, draft: &Draft) -> String {
    let mut yaml = format!(
        "# A draft from samples. `required` says only that no sample lacked the value: remove it where a delivery may.\n\
         # Add what samples cannot show: the primary key, classifications, ranges and allowed values.\n\
         apiVersion: v3.2.0\nkind: DataContract\nid: {name}\nversion: 0.1.0\nstatus: draft\nschema:\n  - name: {name}\n"
    );
    properties(&mut yaml, &draft.columns, 4);
    if !draft.settings.is_empty() {
        yaml += "# How the files are read. These are guesses from the samples: check each one.\n";
    }
    for (column, token) in &draft.doubtful_nulls {
        let column = scalar(column);
        let _ = writeln!(
            yaml,
            "# {token} is also read as null in {column}, which holds text. If it is a value there, give that \
             column `nullTokens` of its own."
        );
    }
    custom_properties(&mut yaml, &draft.settings, 0);
    yaml
}

fn custom_properties(yaml: &mut String, settings: &[Setting], indent: usize) {
    if !settings.is_empty() {
        let _ = writeln!(yaml, "{:indent$}customProperties:", "");
    }
    for Setting { name, value } in settings {
        let _ = writeln!(yaml, "{0:indent$}  - property: {name}\n{0:indent$}    value: {value}", "");
    }
}

fn properties(yaml: &mut String, columns: &[DraftColumn], indent: usize) {
    let _ = writeln!(yaml, "{:indent$}properties:", "");
    for column in columns {
        let _ = writeln!(yaml, "{:indent$}  - name: {}", "", scalar(&column.name));
        definition(yaml, column, indent + 4);
    }
}

fn definition(yaml: &mut String, column: &DraftColumn, indent: usize) {
    let mut line = |text: String| _ = writeln!(yaml, "{:indent$}{text}", "");
    if !column.logical_type.is_empty() {
        line(format!("logicalType: {}", column.logical_type));
    }
    column.physical_type.iter().for_each(|physical| line(format!("physicalType: {physical}")));
    if column.required {
        line("required: true".to_owned());
    }
    if let Some(format) = &column.format {
        line(format!(
            "logicalTypeOptions: {{format: {}}}  # a guess: check the order of day and month",
            scalar(format)
        ));
    }
    custom_properties(yaml, &column.settings, indent);
    let mut line = |text: String| _ = writeln!(yaml, "{:indent$}{text}", "");
    match (column.logical_type.as_str(), &column.children[..]) {
        ("array", [items]) => {
            line("items:".to_owned());
            definition(yaml, items, indent + 2);
        }
        ("map", pair) => {
            line("map:".to_owned());
            for part in pair {
                let _ = writeln!(yaml, "{:indent$}  {}:", "", part.name);
                definition(yaml, part, indent + 4);
            }
        }
        (_, []) => {}
        (_, fields) => properties(yaml, fields, indent),
    }
}

/// In quotes, unless every YAML reader takes it for text as it is.
fn scalar(text: &str) -> String {
    let is_keyword = ["null", "true", "false", "yes", "no", "on", "off", "y", "n"].contains(&&*text.to_lowercase());
    let is_word =
        text.starts_with(char::is_alphabetic) && text.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
    if is_word && !is_keyword { text.to_owned() } else { serde_json::Value::from(text).to_string() }
}
