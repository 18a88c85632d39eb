//! Matches the names of a file's columns to the contract's.

use icelock_base::{Check, Finding, text};
use icelock_contracts::{Column, Contract};
use icelock_trust::normalised_name;

use crate::block::Reader;

/// The number of title rows that may stand above a header.
pub const HEADER_SEARCH_RECORDS: usize = 50;
/// R's name for the first field of its rows, which its header leaves out.
pub const ROW_NAMES: &str = "row.names";
/// The hint for a file whose first column is an unnamed index.
pub const INDEX_HINT: &str = "\
    the first column is the index that pandas and R write: state `ignoreColumns: ['']` in the \
    contract's customProperties, or write the file with index=False or row.names=FALSE";

/// Returns the position of the contract's column that a file means by `name`. Case and surrounding
/// spaces do not matter. Nor do spaces, `_` and `-` between words, where only one column fits.
pub fn column_named(columns: &[Column], name: &str) -> Option<usize> {
    if let Some(position) = columns.iter().position(|column| column.name == name) {
        return Some(position);
    }

    let folded = fold_case(name);
    if let Some(position) = only_position(columns, |column| fold_case(&column.name) == folded) {
        return Some(position);
    }

    let has_physical_name = |column: &Column| {
        column
            .physical_name
            .as_deref()
            .is_some_and(|physical| fold_case(physical) == folded)
    };
    if let Some(position) = only_position(columns, has_physical_name) {
        return Some(position);
    }

    let joined = without_separators(name);
    if joined.is_empty() {
        return None;
    }
    only_position(columns, |column| without_separators(&column.name) == joined)
}

/// Returns the position of the column that `is_match` accepts, if there is exactly one.
fn only_position(columns: &[Column], is_match: impl Fn(&Column) -> bool) -> Option<usize> {
    let position = columns.iter().position(&is_match)?;
    let is_ambiguous = columns[position + 1..].iter().any(is_match);
    if is_ambiguous { None } else { Some(position) }
}

fn fold_case(name: &str) -> String {
    normalised_name(name.trim()).to_lowercase()
}

fn without_separators(name: &str) -> String {
    fold_case(name).replace(|c: char| c.is_whitespace() || c == '_' || c == '-', "")
}

/// Returns whether the contract says that a file's column of this name is not loaded.
pub fn is_ignored(contract: &Contract, name: &str) -> bool {
    contract
        .reading
        .ignored_names
        .iter()
        .any(|ignored| ignored.to_lowercase() == name.trim().to_lowercase())
}

/// Returns, for each of a file's columns, its position in the contract, or `None` if it is ignored.
/// The file must have every column that its folder does not give, and no other, unless it has an
/// earlier shape.
pub fn match_columns(
    reader: &Reader<'_>,
    names: &[&str],
) -> Result<Vec<Option<usize>>, Vec<Finding>> {
    let Reader {
        contract, limits, ..
    } = reader;
    if names.len() as u64 > limits.columns {
        let problem = format!(
            "the file has more than {}",
            text::counted(limits.columns, "column")
        );
        return Err(vec![crate::limit("columns", problem)]);
    }

    let columns = &contract.columns;
    let positions: Vec<Option<usize>> = names
        .iter()
        .map(|name| column_named(columns, name))
        .collect();
    let mut unknown_names = Vec::new();
    for (name, position) in names.iter().zip(&positions) {
        if position.is_none() && !is_ignored(contract, name) {
            unknown_names.push(*name);
        }
    }

    let known_count = positions.iter().flatten().count();
    let possible_count = (known_count + unknown_names.len()).min(reader.columns_in_file().count());
    if known_count == 0 || known_count * 2 < possible_count {
        return Err(vec![unrecognised_header(columns)]);
    }

    let mut problems = Vec::new();
    let mut is_present = vec![false; columns.len()];
    for position in positions.iter().flatten().copied() {
        if is_present[position] {
            let repeated = Finding::error(Check::Contract, "this column stands twice");
            problems.push(
                repeated
                    .in_column(&columns[position].name)
                    .hint("remove one"),
            );
        }
        is_present[position] = true;
    }

    let mut missing_names: Vec<&str> = reader
        .columns_in_file()
        .filter(|(position, _)| !is_present[*position])
        .map(|(_, column)| column.name.as_str())
        .collect();
    for name in unknown_names {
        problems.push(undeclared_column(name, missing_names.iter().copied()));
    }
    if reader.is_earlier_shape(&missing_names) {
        missing_names.clear();
    }
    for name in missing_names {
        let missing = Finding::error(Check::Contract, "the file lacks this column");
        problems.push(
            missing
                .in_column(name)
                .hint("send every column of the contract, also an empty one"),
        );
    }

    if problems.is_empty() {
        Ok(positions)
    } else {
        Err(problems)
    }
}

/// Returns the finding for a header that names too few of the contract's columns. It does not
/// repeat the file's names, because they may be a row of data.
fn unrecognised_header(columns: &[Column]) -> Finding {
    let expected = text::clipped(&text::list(columns.iter().map(|column| &column.name)));
    let hint = format!(
        "begin the file with a header that names them: {expected}. Or describe it in the \
         contract's customProperties, with `header: false`, `delimiter`, `fieldWidths` or \
         `dialect`"
    );
    Finding::error(
        Check::Contract,
        "the file names few or none of the contract's columns",
    )
    .hint(hint)
}

/// Returns whether `name` is what pandas or R call an unnamed index, when they write it or read it
/// back.
pub fn is_index_name(name: &str) -> bool {
    let level = name
        .strip_prefix("__index_level_")
        .and_then(|rest| rest.strip_suffix("__"));
    level.is_some_and(|level| level.parse::<u8>().is_ok())
        || ["Unnamed: 0", "...1", ROW_NAMES].contains(&name)
}

/// Returns the finding for a column that the contract does not have. Its hint may suggest one of
/// `dialect_candidates`, and repeats `name` only where that cannot be a value.
pub fn undeclared_column<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Finding {
    let hint = if is_index_name(name) {
        format!(
            "this is the index that pandas and R write: state `ignoreColumns: ['{name}']` in the \
             contract's customProperties, or write the file with index=False or row.names=FALSE"
        )
    } else if !name.contains(char::is_alphanumeric) {
        "if this is part of the file's delimiter, state the whole `delimiter` in the contract's \
         customProperties"
            .to_owned()
    } else if let Some(meant) = text::nearest(name, candidates) {
        format!("did you mean `{meant}`?")
    } else {
        "remove the column, or have it added to the contract or to its `ignoreColumns`".to_owned()
    };

    let refusal = Finding::error(Check::Contract, "this column is not in the contract");
    Finding {
        is_undeclared: true,
        ..refusal
    }
    .in_column(text::clipped(name))
    .hint(hint)
}
