//! Matching the names of a file's columns to the contract's.

use icelock_contracts::{Column, Contract};
use icelock_trust::{Check, Finding, normal_name, text};

use crate::block::Reader;

/// How many title rows may stand above a header.
pub const HEADER_SEARCH_RECORDS: usize = 50;
/// R's name for the first field of its rows, which its header leaves out.
pub const ROW_NAMES: &str = "row.names";
pub const INDEX_HINT: &str = "the first column is the index that pandas and R write: state `ignoreColumns: \
                              ['']` in the contract's customProperties, or write the file with index=False or \
                              row.names=FALSE";

/// The contract's column that a file means by `name`. Case and surrounding spaces do not matter. Nor do spaces,
/// `_` and `-` between words, where only one column fits.
pub fn column_named(columns: &[Column], name: &str) -> Option<usize> {
    let only = |is_meant: &dyn Fn(&Column) -> bool| {
        let mut meant = columns.iter().enumerate().filter(|(_, column)| is_meant(column));
        meant.next().filter(|_| meant.next().is_none()).map(|(position, _)| position)
    };
    let fold = |name: &str| normal_name(name.trim()).to_lowercase();
    let squeeze = |name: &str| fold(name).replace(|c: char| c.is_whitespace() || c == '_' || c == '-', "");
    columns.iter().position(|column| column.name == name).or_else(|| {
        let (folded, squeezed) = (fold(name), squeeze(name));
        only(&|column| fold(&column.name) == folded)
            .or_else(|| {
                only(&|column| column.physical_name.as_deref().is_some_and(|physical| fold(physical) == folded))
            })
            .or_else(|| only(&|column| !squeezed.is_empty() && squeeze(&column.name) == squeezed))
    })
}

/// Whether the contract says that a file's column of this name is not loaded.
pub fn is_ignored(contract: &Contract, name: &str) -> bool {
    contract.reading.ignored_names.iter().any(|ignored| ignored.to_lowercase() == name.trim().to_lowercase())
}

/// For each of a file's columns, its position in the contract, or `None` if it is ignored. The file must have every
/// column that its folder does not give, and no other.
pub fn match_columns(reader: &Reader<'_>, names: &[&str]) -> Result<Vec<Option<usize>>, Vec<Finding>> {
    let Reader { contract, limits, .. } = reader;
    if names.len() as u64 > limits.columns {
        let problem = format!("the file has more than {}", text::counted(limits.columns, "column"));
        return Err(vec![crate::limit("columns", problem)]);
    }
    let columns = &contract.columns;
    let found: Vec<Option<usize>> = names.iter().map(|name| column_named(columns, name)).collect();
    let is_unknown = |(name, found): &(&&str, &Option<usize>)| found.is_none() && !is_ignored(contract, name);
    let unknown = Vec::from_iter(names.iter().zip(&found).filter(is_unknown).map(|(name, _)| *name));
    let problem = |problem: &str| Finding::error(Check::Contract, problem);
    let known = found.iter().flatten().count();
    if known == 0 || known * 2 < (known + unknown.len()).min(reader.columns_in_file().count()) {
        // These names are not repeated, because they may be a row of data.
        let expected = text::clipped(&text::list(columns.iter().map(|column| &column.name)));
        let hint = format!(
            "begin the file with a header that names them: {expected}. Or describe it in the contract's \
             customProperties, with `header: false`, `delimiter`, `fieldWidths` or `dialect`"
        );
        return Err(vec![problem("the file names few or none of the contract's columns").hint(hint)]);
    }
    let mut problems = Vec::new();
    let mut seen = vec![false; columns.len()];
    for position in found.iter().flatten().copied() {
        if std::mem::replace(&mut seen[position], true) {
            problems.push(problem("this column stands twice").in_column(&columns[position].name).hint("remove one"));
        }
    }
    let missing =
        || reader.columns_in_file().filter(|(position, _)| !seen[*position]).map(|(_, column)| column.name.as_str());
    problems.extend(unknown.into_iter().map(|name| undeclared(name, missing())));
    let absent = |name| {
        problem("the file lacks this column")
            .in_column(name)
            .hint("send every column of the contract, also an empty one")
    };
    problems.extend(missing().map(absent));
    if problems.is_empty() { Ok(found) } else { Err(problems) }
}

/// What pandas and R call an index that has no name, when they write it or read it back.
pub fn is_index_name(name: &str) -> bool {
    let level = name.strip_prefix("__index_level_").and_then(|rest| rest.strip_suffix("__"));
    level.is_some_and(|level| level.parse::<u8>().is_ok()) || ["Unnamed: 0", "...1", ROW_NAMES].contains(&name)
}

/// A hint names the column only where that is no value.
pub fn undeclared<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Finding {
    let hint = match text::nearest(name, candidates) {
        _ if is_index_name(name) => format!(
            "this is the index that pandas and R write: state `ignoreColumns: ['{name}']` in the contract's \
             customProperties, or write the file with index=False or row.names=FALSE"
        ),
        _ if !name.contains(char::is_alphanumeric) => {
            "if this is part of the file's delimiter, state the whole `delimiter` in the contract's customProperties"
                .to_owned()
        }
        Some(meant) => format!("did you mean `{meant}`?"),
        None => "remove the column, or have it added to the contract or to its `ignoreColumns`".to_owned(),
    };
    let refusal = Finding::error(Check::Contract, "this column is not in the contract");
    Finding { is_undeclared: true, ..refusal }.in_column(text::clipped(name)).hint(hint)
}
