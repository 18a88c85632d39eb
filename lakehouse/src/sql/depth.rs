//! The parser, the planner and the engine all recurse over an expression, and `a + b + c` is as deep as it is long.
//! So SQL is measured before any of them sees it.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Expr, Query, Select, SetExpr, TableFactor, Visit, Visitor};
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
/// How many times `most_sources` the tables may be once each `WITH` clause is written out.
const MOST_REUSE: usize = 8;

#[derive(Clone, Copy)]
pub struct Bounds {
    most_operators: usize,
    deepest: usize,
    /// Each join, union and `WITH` clause makes the plan deeper.
    most_sources: usize,
    /// Of expressions for which `is_copying` holds, each of which can double the plan.
    deepest_copying: usize,
}

impl Bounds {
    /// For what someone wrote into the configuration.
    pub const WRITTEN: Self = Self { most_operators: 5_000, deepest: 128, most_sources: 64, deepest_copying: 8 };
    /// For a query that we have built around such expressions and a request's filters.
    pub const BUILT: Self =
        Self { most_operators: 500_000, deepest: 256, most_sources: usize::MAX, deepest_copying: usize::MAX };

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
            if operators(&tokens) > self.most_operators {
                let most = text::thousands(self.most_operators as u64);
                return Err(format!("it has more than {most} operators and keywords; list values with IN (...)"));
            }
            if nests_unchecked(&tokens) {
                return Err("its parentheses, types or intervals nest too deeply".to_owned());
            }
            let mut parser = Parser::new(&GenericDialect).with_tokens_with_locations(tokens);
            let tree = parse(&mut parser).map_err(|cause| cause.to_string())?;
            tree.visit(&mut Measure { bounds: self, depth: 0, copying: 0, sources: 0, reads: Reads::default() })
                .break_value()
                .map_or(Ok(()), Err)
        };
        let measured = std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
            let thread = builder.spawn_scoped(scope, measure).or_fault("cannot start the SQL parser")?;
            thread.join().map_err(|_| Error::fault("the SQL parser failed"))
        });
        measured?.map_err(QueryFailure::Query)
    }
}

/// The sign or the type that begins a value in a list is not counted.
fn operators(tokens: &[TokenWithSpan]) -> usize {
    let mut count = 0;
    let mut follows_comma = false;
    for token in tokens.iter().map(|token| &token.token).filter(|token| !matches!(token, Token::Whitespace(_))) {
        let begins_value = follows_comma && matches!(token, Token::Minus | Token::Plus | Token::Word(_));
        count += usize::from(is_operator(token) && !begins_value);
        follows_comma = *token == Token::Comma;
    }
    count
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

/// Whether the planner rewrites it into a form that has an operand twice.
fn is_copying(part: &Expr) -> bool {
    match part {
        Expr::Between { .. } | Expr::InList { .. } => true,
        Expr::Function(function) => {
            let name = function.name.to_string().to_lowercase();
            matches!(name.trim_matches(['"', '`']), "coalesce" | "ifnull" | "nvl")
        }
        _ => false,
    }
}

struct Measure {
    bounds: Bounds,
    depth: usize,
    copying: usize,
    sources: usize,
    reads: Reads,
}

/// The planner copies a `WITH` clause for each use, so a chain of them can double the plan at each link.
#[derive(Default)]
struct Reads {
    total: usize,
    /// For each query that is being visited, the total at its start.
    starts: Vec<usize>,
    /// Of the clauses that have yet to be counted.
    names: HashMap<*const Query, String>,
    of_clause: HashMap<String, usize>,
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
        self.copying += usize::from(is_copying(part));
        if self.copying > self.bounds.deepest_copying {
            return ControlFlow::Break(format!(
                "it nests COALESCE, BETWEEN and IN more than {} deep; one COALESCE takes any number of values",
                self.bounds.deepest_copying
            ));
        }
        if let Expr::Cast { data_type, .. } = part
            && data_type.to_string().len() > LONGEST_TYPE
        {
            return ControlFlow::Break(format!("it casts to a type of more than {LONGEST_TYPE} characters"));
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, part: &Expr) -> ControlFlow<String> {
        self.depth -= 1;
        self.copying -= usize::from(is_copying(part));
        ControlFlow::Continue(())
    }

    /// A step after `|>`, and `VALUES` in a union, deepen the plan without a `SELECT`.
    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<String> {
        self.reads.starts.push(self.reads.total);
        for clause in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.reads.names.insert(std::ptr::from_ref::<Query>(&clause.query), clause.alias.name.value.to_lowercase());
        }
        for _ in &query.pipe_operators {
            self.count_source()?;
        }
        let mut pending: Vec<&SetExpr> = vec![&*query.body];
        while let Some(part) = pending.pop() {
            match part {
                SetExpr::SetOperation { left, right, .. } => pending.extend([&**left, &**right]),
                SetExpr::Select(_) | SetExpr::Query(_) => {}
                _ => self.count_source()?,
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &Query) -> ControlFlow<String> {
        let start = self.reads.starts.pop().unwrap_or(0);
        if let Some(name) = self.reads.names.remove(&std::ptr::from_ref(query)) {
            self.reads.of_clause.insert(name, (self.reads.total - start).max(1));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, _select: &Select) -> ControlFlow<String> {
        self.count_source()
    }

    fn pre_visit_table_factor(&mut self, source: &TableFactor) -> ControlFlow<String> {
        if let TableFactor::Table { name, .. } = source {
            let name = name.to_string().to_lowercase();
            let reads = self.reads.of_clause.get(name.trim_matches(['"', '`'])).copied().unwrap_or(1);
            self.reads.total = self.reads.total.saturating_add(reads);
        }
        let most_reads = self.bounds.most_sources.saturating_mul(MOST_REUSE);
        if self.reads.total > most_reads {
            return ControlFlow::Break(format!("through its WITH clauses it reads more than {most_reads} tables"));
        }
        self.count_source()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_lists_pass_and_long_chains_do_not() {
        let passes = |sql: String| Bounds::WRITTEN.check_query(&sql).is_ok();
        assert!(passes(format!("SELECT a IN ({}0) FROM t", "1, -2, 'x', DATE '2024-01-01', ".repeat(10_000))));
        assert!(passes(format!("SELECT CASE {} END FROM t", "WHEN x = 1 THEN 'y' ".repeat(1000))));
        assert!(passes(format!("SELECT 1{}", " + 1".repeat(100))));
        for link in [" + 1", " OR true", " IS NULL", "::INT", " UNION SELECT 1", " UNION VALUES (1)", " |> LIMIT 1"] {
            for length in [300, 3000, 300_000] {
                assert!(!passes(format!("SELECT 1{}", link.repeat(length))), "{length} of {link}");
            }
        }
        assert!(!passes(format!("SELECT 1 FROM t{}", ", t".repeat(3000))));
        assert!(!passes(format!("SELECT 1::INT{}", "[]".repeat(2000))));
    }
}
