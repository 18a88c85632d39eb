//! A query over registered names, as Trino takes it.
//!
//! The exports' memory keeps generated SQL, so that has one spelling for both engines. The few words of it that Trino
//! lacks are exchanged here. All else is left as it was written.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Statement, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use crate::sql::names::folded;
use crate::{FIRST_DAY_OF, quoted};

const WIDEST_DECIMAL: u8 = 38;
const VARYING_FUNCTIONS: [&str; 6] = ["now", "rand", "random", "uuid", "shuffle", "version"];
const VARYING_WORDS: [&str; 6] =
    ["current_date", "current_time", "current_timestamp", "current_user", "localtime", "localtimestamp"];

/// `views` has a query for each name.
pub fn over(query: &str, views: &BTreeMap<&str, &str>) -> Result<String, String> {
    let (mut text, mut used, mut own_with) = (String::new(), BTreeSet::new(), false);
    let tokens = tokens(query)?;
    let mut rest = &tokens[..];
    while let [token, after @ ..] = rest {
        rest = after;
        match (token, after) {
            (Token::Word(namespace), [Token::Period, Token::Word(table), beyond @ ..])
                if let Some((name, _)) =
                    views.get_key_value(&*folded(&format!("{}.{}", namespace.value, table.value))) =>
            {
                used.insert(*name);
                (text, rest) = (text + &quoted(name), beyond);
            }
            _ if is_word(token, "with") && text.trim().is_empty() && !own_with => own_with = true,
            _ if is_word(token, FIRST_DAY_OF) => text += "date_trunc",
            // Trino's sums fail where they overflow, so they need no wider type.
            (_, [Token::LParen, Token::Number(digits, _), beyond @ ..])
                if is_word(token, "decimal") && digits.parse().is_ok_and(|digits: u8| digits > WIDEST_DECIMAL) =>
            {
                (text, rest) = (text + &format!("DECIMAL({WIDEST_DECIMAL}"), beyond);
            }
            (Token::Whitespace(_) | Token::SemiColon, _) => text.push(' '),
            (Token::Word(word), _) => {
                used.extend(views.get_key_value(&*folded(&word.value)).map(|(name, _)| *name));
                text += &token.to_string();
            }
            _ => text += &token.to_string(),
        }
    }
    require_closed(&format!("{}{text}", if own_with { "WITH " } else { "" }))?;
    let clauses = used.iter().map(|name| format!("{} AS ({})", quoted(name), views[name]));
    let clauses = Vec::from_iter(clauses.chain(own_with.then(String::new))).join(",\n");
    Ok(if used.is_empty() && !own_with { text } else { format!("WITH {clauses}\n{text}") })
}

pub fn varies(query: &str) -> bool {
    let tokens = Vec::from_iter(
        tokens(query).unwrap_or_default().into_iter().filter(|token| !matches!(token, Token::Whitespace(_))),
    );
    let is_called = |pair: &[Token]| matches!(pair, [Token::Word(name), Token::LParen] if VARYING_FUNCTIONS.contains(&&*folded(&name.value)));
    tokens.windows(2).any(is_called) || tokens.iter().any(|token| VARYING_WORDS.iter().any(|word| is_word(token, word)))
}

/// Each prints as it was written.
fn tokens(query: &str) -> Result<Vec<Token>, String> {
    Tokenizer::new(&GenericDialect, query).with_unescape(false).tokenize().map_err(|cause| cause.to_string())
}

fn is_word(token: &Token, wanted: &str) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(wanted))
}

/// Trino may have tables of any label, and a rule's result can show their values.
fn require_closed(query: &str) -> Result<(), String> {
    struct Sources;
    impl Visitor for Sources {
        type Break = String;

        fn pre_visit_table_factor(&mut self, source: &TableFactor) -> ControlFlow<String> {
            match source {
                TableFactor::Table { name, args: None, .. } if name.0.len() == 1 => ControlFlow::Continue(()),
                TableFactor::Derived { .. } | TableFactor::NestedJoin { .. } | TableFactor::UNNEST { .. } => {
                    ControlFlow::Continue(())
                }
                other => ControlFlow::Break(format!("it reads {other}, which is not among the rows that it is given")),
            }
        }
    }
    // `TABLE a.b.c` is a whole query, in which the parser sees no source.
    if tokens(query)?.iter().any(|token| is_word(token, "table")) {
        return Err("it has the word TABLE, which could read other rows than it is given".to_owned());
    }
    match &Parser::parse_sql(&GenericDialect, query).map_err(|cause| cause.to_string())?[..] {
        [statement @ Statement::Query(_)] => statement.visit(&mut Sources).break_value().map_or(Ok(()), Err),
        _ => Err("it must be a single SELECT".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_become_clauses_and_nothing_else_can_be_read() {
        let views = BTreeMap::from([("orders", "SELECT 1"), ("sales.orders", "SELECT 2")]);
        let whole = |query| over(query, &views);
        assert_eq!(
            whole("SELECT 'it''s' FROM Orders;").unwrap(),
            "WITH \"orders\" AS (SELECT 1)\nSELECT 'it''s' FROM Orders "
        );
        assert_eq!(
            whole("-- why\nwith a AS (SELECT x FROM \"sales\".\"orders\") SELECT CAST(x AS DECIMAL(60, 2)) FROM a")
                .unwrap(),
            "WITH \"sales.orders\" AS (SELECT 2),\n\n  a AS (SELECT x FROM \"sales.orders\") SELECT CAST(x AS DECIMAL(38, 2)) FROM a"
        );
        for other in [
            "SELECT * FROM lake.hr.pay",
            "SELECT (SELECT 1 FROM a.b.c)",
            "SELECT (TABLE a.b.c)",
            "SELECT * FROM TABLE(f())",
            "DROP VIEW orders",
        ] {
            assert!(whole(other).is_err(), "{other}");
        }
        assert!(varies("SELECT now ()") && varies("SELECT current_date") && !varies("SELECT uuid, 'now()'"));
    }
}
