//! Limits the size and the depth of SQL.
//!
//! The parser, the planner and the engine all recurse over an expression, and `a + b + c` is as
//! deep as it is long. So SQL is measured before any of them sees it.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Expr, Query, Select, SetExpr, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use icelock_base::{Context, Error, text};

use super::QueryFailure;

/// A stack of this size is enough to parse and to drop any tree within `max_operators`. Only the
/// part that is used takes memory.
const STACK_BYTES: usize = 512 << 20;
/// Types nest too, and the visitor does not follow them, so the length of their text is limited
/// instead.
const MAX_TYPE_LENGTH: usize = 200;
/// The parser's own limit for expressions.
const MAX_PARENTHESES_DEPTH: usize = 50;
const MAX_NESTED_TYPES: usize = 16;
/// Once each `WITH` clause is written out, a query may read this many times `max_sources` tables.
const MAX_REUSE_FACTOR: usize = 8;

/// The largest and deepest SQL that is accepted.
#[derive(Clone, Copy)]
pub struct Limits {
    max_operators: usize,
    max_depth: usize,
    /// The most `SELECT`s and tables. Each join, union and `WITH` clause makes the plan deeper.
    max_sources: usize,
    /// The deepest nesting of expressions for which `duplicates_operand` holds. Each of them can
    /// double the plan.
    max_duplicating_depth: usize,
}

impl Limits {
    /// The limits for SQL that someone wrote into the configuration.
    pub const CONFIGURED: Self = Self {
        max_operators: 5_000,
        max_depth: 128,
        max_sources: 64,
        max_duplicating_depth: 8,
    };
    /// The limits for a query that we have built around such expressions and a request's filters.
    pub const GENERATED: Self = Self {
        max_operators: 500_000,
        max_depth: 256,
        max_sources: usize::MAX,
        max_duplicating_depth: usize::MAX,
    };

    pub fn check_expression(self, sql: &str) -> Result<(), QueryFailure> {
        self.check(sql, |parser| parser.parse_expr())
    }

    pub fn check_query(self, sql: &str) -> Result<(), QueryFailure> {
        self.check(sql, |parser| parser.parse_statements())
    }

    /// Measures `sql` on a thread of its own, which has a large enough stack.
    fn check<T: Visit>(
        self,
        sql: &str,
        parse: fn(&mut Parser<'_>) -> Result<T, ParserError>,
    ) -> Result<(), QueryFailure> {
        let outcome = std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
            let thread = builder
                .spawn_scoped(scope, || self.measure(sql, parse))
                .or_fault("cannot start the SQL parser")?;
            thread
                .join()
                .map_err(|_| Error::fault("the SQL parser failed"))
        })?;
        outcome.map_err(QueryFailure::Query)
    }

    /// Checks the tokens first, to be sure that they are safe to parse, and then the tree. It needs
    /// a large stack.
    fn measure<T: Visit>(
        self,
        sql: &str,
        parse: fn(&mut Parser<'_>) -> Result<T, ParserError>,
    ) -> Result<(), String> {
        let tokens = Tokenizer::new(&GenericDialect, sql)
            .tokenize_with_location()
            .map_err(|cause| ParserError::from(cause).to_string())?;
        if count_operators(&tokens) > self.max_operators {
            let most = text::thousands(self.max_operators as u64);
            return Err(format!(
                "it has more than {most} operators and keywords; list values with IN (...)"
            ));
        }
        if nests_too_deeply(&tokens) {
            return Err("its parentheses, types or intervals nest too deeply".to_owned());
        }

        let mut parser = Parser::new(&GenericDialect).with_tokens_with_locations(tokens);
        let tree = parse(&mut parser).map_err(|cause| cause.to_string())?;

        let mut checker = LimitChecker {
            limits: self,
            depth: 0,
            duplicating_depth: 0,
            sources: 0,
            reads: TableReads::default(),
        };
        match tree.visit(&mut checker) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(problem) => Err(problem),
        }
    }
}

/// Counts the tokens that can make a tree deeper. The sign or the type that begins a value in a
/// list is not counted.
fn count_operators(tokens: &[TokenWithSpan]) -> usize {
    let mut count = 0;
    let mut follows_comma = false;
    for TokenWithSpan { token, .. } in tokens {
        if matches!(token, Token::Whitespace(_)) {
            continue;
        }

        let begins_value =
            follows_comma && matches!(token, Token::Minus | Token::Plus | Token::Word(_));
        if is_operator(token) && !begins_value {
            count += 1;
        }
        follows_comma = *token == Token::Comma;
    }
    count
}

/// Returns whether the token can make a tree deeper. Long lists of values and of `CASE` branches
/// cannot.
fn is_operator(token: &Token) -> bool {
    match token {
        Token::Whitespace(_)
        | Token::Comma
        | Token::RParen
        | Token::Number(..)
        | Token::SingleQuotedString(_) => false,
        Token::Word(word) => !matches!(
            word.keyword,
            Keyword::NoKeyword | Keyword::WHEN | Keyword::THEN
        ),
        _ => true,
    }
}

/// Finds nesting that the parser would not stop: it does not count how deep it recurses into a
/// type, or into the `INTERVAL` of an `INTERVAL`.
fn nests_too_deeply(tokens: &[TokenWithSpan]) -> bool {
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
        if repeats_interval
            || parentheses > MAX_PARENTHESES_DEPTH
            || nested_types > MAX_NESTED_TYPES
        {
            return true;
        }
        previous = keyword;
    }
    false
}

/// Returns whether the planner rewrites the expression into a form that has an operand twice.
fn duplicates_operand(part: &Expr) -> bool {
    match part {
        Expr::Between { .. } | Expr::InList { .. } => true,
        Expr::Function(function) => {
            let name = function.name.to_string().to_lowercase();
            matches!(name.trim_matches(['"', '`']), "coalesce" | "ifnull" | "nvl")
        }
        _ => false,
    }
}

/// Walks a syntax tree, and stops with a message at the first limit that is exceeded.
struct LimitChecker {
    limits: Limits,
    depth: usize,
    duplicating_depth: usize,
    sources: usize,
    reads: TableReads,
}

/// The number of tables that a query reads once its `WITH` clauses are written out.
///
/// The planner copies a `WITH` clause for each use, so a chain of them can double the plan at each
/// link.
#[derive(Default)]
struct TableReads {
    total: usize,
    /// For each query that is being visited, the total at its start.
    starts: Vec<usize>,
    /// The names of the clauses that have yet to be counted, by the address of their query.
    names: HashMap<*const Query, String>,
    /// The number of tables that each counted clause reads, by its name.
    by_clause: HashMap<String, usize>,
}

impl LimitChecker {
    fn count_source(&mut self) -> ControlFlow<String> {
        self.sources += 1;
        if self.sources > self.limits.max_sources {
            return ControlFlow::Break(format!(
                "it has more than {} SELECTs and tables",
                self.limits.max_sources
            ));
        }
        ControlFlow::Continue(())
    }
}

impl Visitor for LimitChecker {
    type Break = String;

    fn pre_visit_expr(&mut self, part: &Expr) -> ControlFlow<String> {
        self.depth += 1;
        if self.depth > self.limits.max_depth {
            return ControlFlow::Break(format!(
                "it chains or nests more than {} operations; list values with IN (...), or group \
                 terms in parentheses",
                self.limits.max_depth
            ));
        }

        if duplicates_operand(part) {
            self.duplicating_depth += 1;
        }
        if self.duplicating_depth > self.limits.max_duplicating_depth {
            return ControlFlow::Break(format!(
                "it nests COALESCE, BETWEEN and IN more than {} deep; one COALESCE takes any \
                 number of values",
                self.limits.max_duplicating_depth
            ));
        }

        if let Expr::Cast { data_type, .. } = part
            && data_type.to_string().len() > MAX_TYPE_LENGTH
        {
            return ControlFlow::Break(format!(
                "it casts to a type of more than {MAX_TYPE_LENGTH} characters"
            ));
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, part: &Expr) -> ControlFlow<String> {
        self.depth -= 1;
        if duplicates_operand(part) {
            self.duplicating_depth -= 1;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<String> {
        self.reads.starts.push(self.reads.total);
        if let Some(with) = &query.with {
            for clause in &with.cte_tables {
                let address = std::ptr::from_ref::<Query>(&clause.query);
                self.reads
                    .names
                    .insert(address, clause.alias.name.value.to_lowercase());
            }
        }

        // A step after `|>`, and `VALUES` in a union, deepen the plan without a `SELECT`.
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
            self.reads
                .by_clause
                .insert(name, (self.reads.total - start).max(1));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, _select: &Select) -> ControlFlow<String> {
        self.count_source()
    }

    fn pre_visit_table_factor(&mut self, source: &TableFactor) -> ControlFlow<String> {
        if let TableFactor::Table { name, .. } = source {
            let name = name.to_string().to_lowercase();
            let reads = self
                .reads
                .by_clause
                .get(name.trim_matches(['"', '`']))
                .copied()
                .unwrap_or(1);
            self.reads.total = self.reads.total.saturating_add(reads);
        }

        let max_reads = self.limits.max_sources.saturating_mul(MAX_REUSE_FACTOR);
        if self.reads.total > max_reads {
            return ControlFlow::Break(format!(
                "through its WITH clauses it reads more than {max_reads} tables"
            ));
        }
        self.count_source()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_lists_pass_and_long_chains_do_not() {
        let passes = |sql: String| Limits::CONFIGURED.check_query(&sql).is_ok();
        assert!(passes(format!(
            "SELECT a IN ({}0) FROM t",
            "1, -2, 'x', DATE '2024-01-01', ".repeat(10_000)
        )));
        assert!(passes(format!(
            "SELECT CASE {} END FROM t",
            "WHEN x = 1 THEN 'y' ".repeat(1000)
        )));
        assert!(passes(format!("SELECT 1{}", " + 1".repeat(100))));
        for link in [
            " + 1",
            " OR true",
            " IS NULL",
            "::INT",
            " UNION SELECT 1",
            " UNION VALUES (1)",
            " |> LIMIT 1",
        ] {
            for length in [300, 3000, 300_000] {
                assert!(
                    !passes(format!("SELECT 1{}", link.repeat(length))),
                    "{length} of {link}"
                );
            }
        }
        assert!(!passes(format!("SELECT 1 FROM t{}", ", t".repeat(3000))));
        assert!(!passes(format!("SELECT 1::INT{}", "[]".repeat(2000))));
    }
}
