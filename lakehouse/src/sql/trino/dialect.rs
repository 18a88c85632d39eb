//! Translates a query over registered names into one that Trino accepts.
//!
//! The exports' memory keeps generated SQL, so that has one spelling for both engines. The few
//! words of it that Trino lacks are exchanged here. All else is left as it was written.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Statement, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use crate::sql::names::fold_case;
use crate::{FIRST_DAY_OF, quoted};

const WIDEST_DECIMAL: u8 = 38;
const VOLATILE_FUNCTIONS: [&str; 6] = ["now", "rand", "random", "uuid", "shuffle", "version"];
const VOLATILE_KEYWORDS: [&str; 6] = [
    "current_date",
    "current_time",
    "current_timestamp",
    "current_user",
    "localtime",
    "localtimestamp",
];

/// Translates a query, and puts a `WITH` clause before it for each view that it uses. `views` has a
/// query for each name.
pub fn translate(query: &str, views: &BTreeMap<&str, &str>) -> Result<String, String> {
    let Rewritten {
        text,
        used_views,
        had_leading_with,
    } = rewrite_tokens(&tokenize(query)?, views);

    let leading_with = if had_leading_with { "WITH " } else { "" };
    require_one_reading(&text)?;
    require_only_given_tables(&format!("{leading_with}{text}"))?;

    let mut clauses = Vec::from_iter(
        used_views
            .iter()
            .map(|name| format!("{} AS ({})", quoted(name), views[name])),
    );
    if had_leading_with {
        // This puts a comma between our clauses and the query's own.
        clauses.push(String::new());
    }
    if clauses.is_empty() {
        return Ok(text);
    }

    let clauses = clauses.join(",\n");
    Ok(format!("WITH {clauses}\n{text}"))
}

/// A query in Trino's words, before the clauses for its views are added.
struct Rewritten<'a> {
    text: String,
    used_views: BTreeSet<&'a str>,
    /// Whether the query began with `WITH`. That word is left out of `text`.
    had_leading_with: bool,
}

fn rewrite_tokens<'a>(tokens: &[Token], views: &BTreeMap<&'a str, &str>) -> Rewritten<'a> {
    let find_view = |name: &str| {
        views
            .get_key_value(fold_case(name).as_str())
            .map(|(name, _)| *name)
    };
    let mut text = String::new();
    let mut used_views = BTreeSet::new();
    let mut had_leading_with = false;

    let mut rest = tokens;
    while let [token, after @ ..] = rest {
        rest = after;
        match (token, after) {
            // A clause cannot have a namespace, so `namespace.table` becomes one quoted name.
            (Token::Word(namespace), [Token::Period, Token::Word(table), beyond @ ..])
                if let Some(name) = find_view(&format!("{}.{}", namespace.value, table.value)) =>
            {
                used_views.insert(name);
                text += &quoted(name);
                rest = beyond;
            }
            _ if is_word(token, "with") && text.trim().is_empty() && !had_leading_with => {
                had_leading_with = true
            }
            _ if is_word(token, FIRST_DAY_OF) => text += "date_trunc",
            // Trino's sums fail where they overflow, so they need no wider type.
            (_, [Token::LParen, Token::Number(digits, _), beyond @ ..])
                if is_word(token, "decimal")
                    && digits
                        .parse()
                        .is_ok_and(|digits: u8| digits > WIDEST_DECIMAL) =>
            {
                text += &format!("DECIMAL({WIDEST_DECIMAL}");
                rest = beyond;
            }
            (Token::Whitespace(_) | Token::SemiColon, _) => text.push(' '),
            (Token::Word(word), _) => {
                if let Some(name) = find_view(&word.value) {
                    used_views.insert(name);
                }
                text += &token.to_string();
            }
            _ => text += &token.to_string(),
        }
    }

    Rewritten {
        text,
        used_views,
        had_leading_with,
    }
}

/// Returns whether the query uses a function or a keyword whose value can change between runs.
pub fn is_volatile(query: &str) -> bool {
    let mut tokens = tokenize(query).unwrap_or_default();
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));

    let is_volatile_call = |pair: &[Token]| match pair {
        [Token::Word(name), Token::LParen] => {
            VOLATILE_FUNCTIONS.contains(&fold_case(&name.value).as_str())
        }
        _ => false,
    };
    let is_volatile_keyword = |token: &Token| {
        VOLATILE_KEYWORDS
            .iter()
            .any(|keyword| is_word(token, keyword))
    };
    tokens.windows(2).any(is_volatile_call) || tokens.iter().any(is_volatile_keyword)
}

/// Splits a query into tokens. Ordinary strings and names print exactly as they were written.
fn tokenize(query: &str) -> Result<Vec<Token>, String> {
    Tokenizer::new(&GenericDialect, query)
        .with_unescape(false)
        .tokenize()
        .map_err(|cause| cause.to_string())
}

/// Returns whether the token is this word, without quotes and in any case.
fn is_word(token: &Token, wanted: &str) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(wanted))
}

/// Fails unless Trino would find the same strings and names in this text as our parser does. The
/// two disagree on where comments and unusual strings end, which could hide a source from us.
fn require_one_reading(query: &str) -> Result<(), String> {
    let tokens = tokenize(query)?;
    let mut outside_quotes = String::new();
    for token in &tokens {
        match token {
            Token::SingleQuotedString(_) => outside_quotes.push(' '),
            Token::Word(word) if word.quote_style == Some('"') => outside_quotes.push(' '),
            Token::HexStringLiteral(content) | Token::UnicodeStringLiteral(content) => {
                outside_quotes += content
            }
            other => outside_quotes += &other.to_string(),
        }
    }

    let is_printed_as_written = String::from_iter(tokens.iter().map(Token::to_string)) == query;
    let has_unusual_quotes = outside_quotes.contains(['\'', '"', '`', '$', '\\']);
    let has_comment = outside_quotes.contains("--") || outside_quotes.contains("/*");
    if !is_printed_as_written || has_unusual_quotes || has_comment {
        return Err(
            "it has a string or a name in a form that Trino may read differently; write \
             strings in plain single quotes"
                .to_owned(),
        );
    }
    Ok(())
}

/// Fails unless the query is one `SELECT` that can read only the rows that it is given. Trino may
/// have tables of any label, and a rule's result can show their values.
fn require_only_given_tables(query: &str) -> Result<(), String> {
    // `TABLE a.b.c` is a translated query, in which the parser sees no source.
    if tokenize(query)?.iter().any(|token| is_word(token, "table")) {
        return Err(
            "it has the word TABLE, which could read other rows than it is given".to_owned(),
        );
    }

    let statements =
        Parser::parse_sql(&GenericDialect, query).map_err(|cause| cause.to_string())?;
    let [statement @ Statement::Query(_)] = statements.as_slice() else {
        return Err("it must be a single SELECT".to_owned());
    };
    match statement.visit(&mut SourceChecker) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(problem) => Err(problem),
    }
}

/// Stops with a message at the first source that is not a bare name, a subquery, a join or
/// `UNNEST`.
struct SourceChecker;

impl Visitor for SourceChecker {
    type Break = String;

    fn pre_visit_table_factor(&mut self, source: &TableFactor) -> ControlFlow<String> {
        match source {
            TableFactor::Table {
                name, args: None, ..
            } if name.0.len() == 1 => ControlFlow::Continue(()),
            TableFactor::Derived { .. }
            | TableFactor::NestedJoin { .. }
            | TableFactor::UNNEST { .. } => ControlFlow::Continue(()),
            other => ControlFlow::Break(format!(
                "it reads {other}, which is not among the rows that it is given"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_become_clauses_and_nothing_else_can_be_read() {
        let views = BTreeMap::from([("orders", "SELECT 1"), ("sales.orders", "SELECT 2")]);
        let translated = |query| translate(query, &views);
        assert_eq!(
            translated("SELECT 'it''s' FROM Orders;").unwrap(),
            "WITH \"orders\" AS (SELECT 1)\nSELECT 'it''s' FROM Orders "
        );
        assert_eq!(
            translated(
                "-- why\nwith a AS (SELECT x FROM \"sales\".\"orders\") SELECT CAST(x AS \
                 DECIMAL(60, 2)) FROM a"
            )
            .unwrap(),
            "WITH \"sales.orders\" AS (SELECT 2),\n\n  a AS (SELECT x FROM \"sales.orders\") \
             SELECT CAST(x AS DECIMAL(38, 2)) FROM a"
        );
        for other in [
            "SELECT * FROM lake.hr.pay",
            "SELECT (SELECT 1 FROM a.b.c)",
            "SELECT (TABLE a.b.c)",
            "SELECT * FROM TABLE(f())",
            "DROP VIEW orders",
            // Trino ends a comment at the first `*/`, and our parser at the last.
            "SELECT U&'a'' /* /* */ , (SELECT 1 FROM a.b.c) -- */ || ''b'",
            "SELECT $$ , (SELECT 1 FROM a.b.c) $$",
        ] {
            assert!(translated(other).is_err(), "{other}");
        }
        assert!(
            is_volatile("SELECT now ()")
                && is_volatile("SELECT current_date")
                && !is_volatile("SELECT uuid, 'now()'")
        );
    }
}
