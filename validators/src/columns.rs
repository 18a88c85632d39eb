//! Matching a file's columns to the contract's, by name and never by position.

use icelock_contracts::{Column, Contract};
use icelock_site::Limits;
use icelock_trust::{Check, Finding, normal_name, text};

/// How many title rows may stand above a header.
pub const HEADER_SEARCH_RECORDS: usize = 50;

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

/// For each of a file's columns, its position in the contract. Both must have exactly the same columns.
pub fn match_columns(contract: &Contract, limits: &Limits, names: &[&str]) -> Result<Vec<usize>, Vec<Finding>> {
    if names.len() as u64 > limits.columns {
        return Err(vec![crate::limit(
            "columns",
            format!("the file has more than {}", text::counted(limits.columns, "column")),
        )]);
    }
    let columns = &contract.columns;
    let found: Vec<Option<usize>> = names.iter().map(|name| column_named(columns, name)).collect();
    let problem = |problem: &str| Finding::error(Check::Contract, problem);
    let known = found.iter().flatten().count();
    if known == 0 || known * 2 < names.len().min(columns.len()) {
        // These names are not repeated, because they may be a row of data.
        let expected = text::clipped(&text::list(columns.iter().map(|column| &column.name)));
        let hint = format!("begin the file with a header that names them: {expected}");
        return Err(vec![problem("the file names few or none of the contract's columns").hint(hint)]);
    }
    let (mut problems, mut seen) = (Vec::new(), vec![false; columns.len()]);
    for position in found.iter().flatten().copied() {
        if std::mem::replace(&mut seen[position], true) {
            problems.push(problem("this column stands twice").in_column(&columns[position].name).hint("remove one"));
        }
    }
    let missing = || columns.iter().zip(&seen).filter(|(_, seen)| !**seen).map(|(column, _)| column.name.as_str());
    problems.extend(
        names.iter().zip(&found).filter(|(_, found)| found.is_none()).map(|(name, _)| undeclared(name, missing())),
    );
    let absent = |name| {
        problem("the file lacks this column")
            .in_column(name)
            .hint("send every column of the contract, also an empty one")
    };
    problems.extend(missing().map(absent));
    if problems.is_empty() { Ok(found.into_iter().flatten().collect()) } else { Err(problems) }
}

pub fn undeclared<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Finding {
    Finding { is_undeclared: true, ..Finding::error(Check::Contract, "this column is not in the contract") }
        .in_column(text::clipped(name))
        .hint(match text::nearest(name, candidates) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None => "remove the column, or have it added to the contract".to_owned(),
        })
}
