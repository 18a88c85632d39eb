//! Parsing what users write in SQL, and spelling names and values so that they are never read as SQL.
//!
//! Names are compared without regard to case, quoted or not. A contract has no two columns that differ only by case.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, Expr, visit_expressions};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use icelock_trust::{Error, Result, text};

use super::QueryFailure;
use super::depth::Bounds;

pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn string_literal(value: &str) -> String {
    format!("'{}'", value.replace('\'', "''"))
}

/// How the engine knows a table or a column.
pub fn folded(name: &str) -> String {
    name.to_lowercase()
}

/// One expression over the columns of one row.
#[derive(Debug, Clone)]
pub struct Expression {
    pub sql: String,
    /// Every column that it reads, which decides its label.
    pub columns: BTreeSet<String>,
}

impl Expression {
    pub fn parse(written: &str, columns: &[String]) -> Result<Self> {
        let find = |name: &str| columns.iter().find(|column| folded(column) == folded(name));
        if let Some(column) = find(written) {
            return Ok(Self { sql: quoted(column), columns: [column.clone()].into() });
        }
        let invalid = |cause: String| {
            Error::invalid(format!("{:?} is not one SQL expression: {cause}", text::clipped(written)))
                .hint("correct `expr`")
        };
        Bounds::WRITTEN.check_expression(written).map_err(|failure| match failure {
            QueryFailure::Query(cause) => invalid(cause),
            QueryFailure::Ours(error) => error,
        })?;
        let parsed = parser(written).and_then(|mut parser| {
            let expression = parser.parse_expr()?;
            parser.expect_token(&Token::EOF).map(|_| expression)
        });
        let expression = parsed.map_err(|cause| invalid(cause.to_string()))?;
        let mut used = BTreeSet::new();
        let refusal = visit_expressions(&expression, |part| match part {
            Expr::Identifier(name) => match find(&name.value) {
                Some(column) => {
                    used.insert(column.clone());
                    ControlFlow::Continue(())
                }
                None => ControlFlow::Break(
                    Error::invalid(format!("the table has no column {}", name.value))
                        .hint(text::suggest(&name.value, columns.iter().map(String::as_str))),
                ),
            },
            // These could read a column without naming it here, and so escape its label.
            Expr::CompoundIdentifier(_)
            | Expr::Subquery(_)
            | Expr::InSubquery { .. }
            | Expr::Exists { .. }
            | Expr::Wildcard(_)
            | Expr::QualifiedWildcard(..) => ControlFlow::Break(beyond_one_row(written)),
            Expr::Function(function) if reaches_beyond_its_arguments(function) => {
                ControlFlow::Break(beyond_one_row(written))
            }
            _ => ControlFlow::Continue(()),
        });
        // The text is kept as written, because printing the parsed form changes some literals.
        // A comment at its end must not swallow what follows it in the query.
        let sql = format!("{}{}", written.trim(), if written.contains("--") { "\n" } else { "" });
        refusal.break_value().map_or(Ok(Self { sql, columns: used }), Err)
    }

    /// The same for spellings that differ only in spacing, case or the quoting of names.
    pub fn normal_form(&self) -> String {
        let word = |token: Token| match token {
            Token::Whitespace(_) => None,
            Token::Word(word) => Some(folded(&word.value)),
            other => Some(other.to_string()),
        };
        Vec::from_iter(
            Tokenizer::new(&GenericDialect, &self.sql).tokenize().unwrap_or_default().into_iter().filter_map(word),
        )
        .join(" ")
    }
}

/// Parses exactly one query.
pub fn query(written: &str) -> Result<Statement, String> {
    let mut statements =
        parser(written).and_then(|mut parser| parser.parse_statements()).map_err(|cause| cause.to_string())?;
    match (statements.pop(), statements.is_empty()) {
        (Some(mut query @ ast::Statement::Query(_)), true) => {
            let _ = ast::visit_expressions_mut(&mut query, untype_time);
            Ok(Statement::Statement(Box::new(query)))
        }
        _ => Err("it must be a single SELECT".to_owned()),
    }
}

/// DataFusion has no `TIME(6)`, and cannot compare its `TIME` with a table's. A bare text takes the other side's type.
fn untype_time(part: &mut Expr) -> ControlFlow<()> {
    if let Expr::Cast { expr, data_type: ast::DataType::Time(Some(6), _), .. } = part
        && let Expr::Value(_) = **expr
    {
        *part = *expr.clone();
    }
    ControlFlow::Continue(())
}

fn parser(written: &str) -> Result<Parser<'static>, ParserError> {
    let mut tokens = Tokenizer::new(&GenericDialect, written).tokenize_with_location()?;
    for token in &mut tokens {
        // The engine folds unquoted ASCII by itself.
        if let Token::Word(word) = &mut token.token
            && (word.quote_style.is_some() || !word.value.is_ascii())
        {
            word.value = folded(&word.value);
        }
    }
    Ok(Parser::new(&GenericDialect).with_tokens_with_locations(tokens))
}

fn reaches_beyond_its_arguments(function: &ast::Function) -> bool {
    let is_plain =
        |argument: &ast::FunctionArg| matches!(argument, ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(_)));
    function.over.is_some()
        || match &function.args {
            ast::FunctionArguments::None => false,
            ast::FunctionArguments::Subquery(_) => true,
            ast::FunctionArguments::List(list) => !list.args.iter().all(is_plain),
        }
}

fn beyond_one_row(written: &str) -> Error {
    Error::invalid(format!("{written:?} reaches beyond one row")).hint("use the row's own columns, by their bare names")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expression_names_every_column_that_it_reads() {
        let columns = ["hour".to_owned(), "Tail No".to_owned(), "Secret".to_owned()];
        let written = "CASE WHEN HOUR < - -12 THEN concat(\"tail no\", 'a''''b') END";
        let parsed = Expression::parse(written, &columns).unwrap();
        assert_eq!(parsed.sql, written);
        assert_eq!(Vec::from_iter(parsed.columns), ["Tail No", "hour"]);
        for written in
            ["(SELECT max(secret) FROM t)", "t.secret", "concat(*)", "hour) FROM t --", "lag(hour) OVER ()", "nope"]
        {
            assert!(Expression::parse(written, &columns).is_err(), "{written}");
        }
    }

    #[test]
    fn only_one_select_is_a_query() {
        for written in ["DROP TABLE t", "SELECT 1; SELECT 2", "COPY t TO 'x'", "SET a = 1", ""] {
            assert!(query(written).is_err(), "{written}");
        }
    }
}
