//! What can be told from a query's text.

use std::fmt;

use datafusion::sql::TableReference;
use datafusion::sql::resolve::resolve_table_references;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer, Whitespace};
use icelock_base::{Error, Result, text};
use serde::{Deserialize, Serialize};

use crate::QueryFailure;
use crate::sql::limits::Limits;
use crate::sql::names::{NOT_A_SELECT, parse_query};

/// Each query's text is kept on the ledger.
const MAX_QUERY_BYTES: usize = 128 << 10;
/// Functions that stand where a table does.
const TABLE_FUNCTIONS: [&str; 2] = ["generate_series", "range"];

/// The parts of a table's name as a query has it, in lower case.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WrittenName(pub Vec<String>);

impl WrittenName {
    pub fn is_table_function(&self) -> bool {
        matches!(&self.0[..], [name] if TABLE_FUNCTIONS.contains(&name.as_str()))
    }

    pub(super) fn reference(&self) -> TableReference {
        match &self.0[..] {
            [catalog, schema, table] => TableReference::full(&**catalog, &**schema, &**table),
            [schema, table] => TableReference::partial(&**schema, &**table),
            _ => TableReference::bare(self.to_string()),
        }
    }
}

impl fmt::Display for WrittenName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("."))
    }
}

/// Returns the tables that a query names. Fails unless it is one `SELECT` within the limits.
pub fn tables_in(sql: &str) -> Result<Vec<WrittenName>> {
    if sql.len() > MAX_QUERY_BYTES {
        return Err(Error::invalid("the query is longer than 128 KiB").hint("make it shorter"));
    }
    Limits::CONFIGURED.check_query(sql).map_err(into_error)?;

    let statement = parse_query(sql).map_err(|cause| {
        let hint = if cause == NOT_A_SELECT {
            "readers change nothing: rows come in as signed deliveries; `icelock table list` lists \
             the tables, and DESCRIBE their columns"
        } else {
            "correct the query"
        };
        Error::invalid(format!("the query cannot be run: {cause}")).hint(hint)
    })?;
    let (tables, _) = resolve_table_references(&statement, true)
        .map_err(|cause| into_error(QueryFailure::Query(cause.strip_backtrace())))?;
    Ok(tables
        .iter()
        .map(|table| WrittenName(table.to_vec()))
        .collect())
}

/// If a statement is `DESCRIBE` and a table's name, returns that name.
pub fn described_table(sql: &str) -> Option<WrittenName> {
    let (verb, name) = sql.trim().split_once(char::is_whitespace)?;
    if !verb.eq_ignore_ascii_case("describe") {
        return None;
    }
    match &tables_in(&format!("SELECT * FROM {name}")).ok()?[..] {
        [only] => Some(only.clone()),
        _ => None,
    }
}

/// Returns a query with `?` for each value that it spells out, and without its comments.
pub fn without_values(sql: &str) -> String {
    without_values_or_names(sql, |_| false)
}

/// Works like [`without_values`], and also replaces some names. People put a value in double quotes
/// by mistake, or name a column of the result after it.
pub fn without_values_or_names(sql: &str, is_unwanted: impl Fn(&str) -> bool) -> String {
    let tokens = Tokenizer::new(&GenericDialect, sql).tokenize();
    let mut text = String::new();
    for token in tokens.unwrap_or_default() {
        let written = token.to_string();
        match token {
            Token::Whitespace(
                Whitespace::SingleLineComment { .. } | Whitespace::MultiLineComment(_),
            ) => text.push(' '),
            Token::Word(word) if is_unwanted(&word.value) => text.push('?'),
            Token::Word(_) => text += &written,
            // Whatever is no word, no operator and no blank is a literal of some kind.
            _ if written.contains(|c: char| c.is_alphanumeric() || c == '\'') => text.push('?'),
            _ => text += &written,
        }
    }
    text
}

pub(super) fn into_error(failure: QueryFailure) -> Error {
    const MAX_LENGTH: usize = 1000;
    match failure {
        QueryFailure::Internal(error) => error,
        QueryFailure::Query(cause) => {
            let cause = text::printable(&cause[..cause.floor_char_boundary(MAX_LENGTH)]);
            Error::invalid(format!("the query cannot be run: {cause}")).hint("correct the query")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_query_without_its_values_keeps_its_shape() {
        assert_eq!(
            without_values("SELECT a1 FROM t WHERE b IN ('x''y', 4.5, N'z', $$q$$) /* c */-- d"),
            "SELECT a1 FROM t WHERE b IN (?, ?, ?, ?)   "
        );
    }
}
