//! The parser, the planner and the engine all recurse over an expression, and `a + b + c` is as deep as it is long.
//! So SQL is measured before any of them sees it.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Expr, Select, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use icelock_trust::{Context, Error, text};

use super::QueryFailure;

/// Enough to parse and to drop any tree within `most_operators`. Only what is used of it takes memory.
const STACK_BYTES: usize = 512 << 20;
/// Types nest too, and the visitor does not follow them.
const LONGEST_TYPE: usize = 200;
/// The parser's own limit for expressions.
const DEEPEST_PARENTHESES: usize = 50;
const MOST_NESTED_TYPES: usize = 16;

#[derive(Clone, Copy)]
pub struct Bounds {
    most_operators: usize,
    deepest: usize,
    /// Each join, union and `WITH` clause makes the plan deeper.
    most_sources: usize,
}

impl Bounds {
    /// For what someone wrote into the configuration.
    pub const WRITTEN: Self = Self { most_operators: 5_000, deepest: 128, most_sources: 64 };
    /// For a query that we have built around such expressions and a request's filters.
    pub const BUILT: Self = Self { most_operators: 500_000, deepest: 256, most_sources: usize::MAX };

    pub fn check_expression(self, sql: &str) -> Result<(), QueryFailure> {
        self.check(sql, |parser| parser.parse_expr())
    }

    pub fn check_query(self, sql: &str) -> Result<(), QueryFailure> {
        self.check(sql, |parser| parser.parse_statements())
    }

    fn check<T: Visit>(
        self,
        sql: &str,
        parse: fn(&mut Parser<'_>) -> Result<T, ParserError>,
    ) -> Result<(), QueryFailure> {
        let measure = || -> Result<(), String> {
            let tokens = Tokenizer::new(&GenericDialect, sql)
                .tokenize_with_location()
                .map_err(|cause| ParserError::from(cause).to_string())?;
            if tokens.iter().filter(|token| is_operator(&token.token)).count() > self.most_operators {
                let most = text::thousands(self.most_operators as u64);
                return Err(format!("it has more than {most} operators and keywords; list values with IN (...)"));
            }
            if nests_unchecked(&tokens) {
                return Err("its parentheses, types or intervals nest too deeply".to_owned());
            }
            let mut parser = Parser::new(&GenericDialect).with_tokens_with_locations(tokens);
            let tree = parse(&mut parser).map_err(|cause| cause.to_string())?;
            tree.visit(&mut Measure { bounds: self, depth: 0, sources: 0 }).break_value().map_or(Ok(()), Err)
        };
        let measured = std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
            let thread = builder.spawn_scoped(scope, measure).or_fault("cannot start the SQL parser")?;
            thread.join().map_err(|_| Error::fault("the SQL parser failed"))
        });
        measured?.map_err(QueryFailure::Query)
    }
}

/// Whether it can make a tree deeper. Long lists of values and of `CASE` branches cannot.
fn is_operator(token: &Token) -> bool {
    match token {
        Token::Whitespace(_) | Token::Comma | Token::RParen | Token::Number(..) | Token::SingleQuotedString(_) => false,
        Token::Word(word) => !matches!(word.keyword, Keyword::NoKeyword | Keyword::WHEN | Keyword::THEN),
        _ => true,
    }
}

/// The parser does not count how deep it recurses into a type, or into the `INTERVAL` of an `INTERVAL`.
fn nests_unchecked(tokens: &[TokenWithSpan]) -> bool {
    let mut parentheses = 0_usize;
    let mut nested_types = 0;
    let mut previous = Keyword::NoKeyword;
    for token in tokens {
        let keyword = match &token.token {
            Token::Whitespace(_) => continue,
            Token::Word(word) => word.keyword,
            _ => Keyword::NoKeyword,
        };
        match token.token {
            Token::LParen => parentheses += 1,
            Token::RParen => parentheses = parentheses.saturating_sub(1),
            Token::Lt if matches!(previous, Keyword::ARRAY | Keyword::STRUCT) => nested_types += 1,
            _ => {}
        }
        let repeats_interval = previous == Keyword::INTERVAL && keyword == Keyword::INTERVAL;
        if repeats_interval || parentheses > DEEPEST_PARENTHESES || nested_types > MOST_NESTED_TYPES {
            return true;
        }
        previous = keyword;
    }
    false
}

struct Measure {
    bounds: Bounds,
    depth: usize,
    sources: usize,
}

impl Measure {
    fn count_source(&mut self) -> ControlFlow<String> {
        self.sources += 1;
        if self.sources > self.bounds.most_sources {
            return ControlFlow::Break(format!("it has more than {} SELECTs and tables", self.bounds.most_sources));
        }
        ControlFlow::Continue(())
    }
}

impl Visitor for Measure {
    type Break = String;

    fn pre_visit_expr(&mut self, part: &Expr) -> ControlFlow<String> {
        self.depth += 1;
        if self.depth > self.bounds.deepest {
            return ControlFlow::Break(format!(
                "it chains or nests more than {} operations; list values with IN (...), or group terms in parentheses",
                self.bounds.deepest
            ));
        }
        if let Expr::Cast { data_type, .. } = part
            && data_type.to_string().len() > LONGEST_TYPE
        {
            return ControlFlow::Break(format!("it casts to a type of more than {LONGEST_TYPE} characters"));
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, _part: &Expr) -> ControlFlow<String> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, _select: &Select) -> ControlFlow<String> {
        self.count_source()
    }

    fn pre_visit_table_factor(&mut self, _source: &TableFactor) -> ControlFlow<String> {
        self.count_source()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_lists_pass_and_long_chains_do_not() {
        let passes = |sql: String| Bounds::WRITTEN.check_query(&sql).is_ok();
        assert!(passes(format!("SELECT a IN ({}0) FROM t", "1, 'x', ".repeat(10_000))));
        assert!(passes(format!("SELECT CASE {} END FROM t", "WHEN x = 1 THEN 'y' ".repeat(1000))));
        assert!(passes(format!("SELECT 1{}", " + 1".repeat(100))));
        for link in [" + 1", " OR true", " IS NULL", "::INT", " UNION SELECT 1"] {
            for length in [300, 3000, 300_000] {
                assert!(!passes(format!("SELECT 1{}", link.repeat(length))), "{length} of {link}");
            }
        }
        assert!(!passes(format!("SELECT 1 FROM t{}", ", t".repeat(3000))));
        assert!(!passes(format!("SELECT 1::INT{}", "[]".repeat(2000))));
    }
}
