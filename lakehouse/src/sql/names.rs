//! Parsing what users write in SQL, and spelling names and values so that they are never read as SQL.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, Expr, Ident, visit_expressions_mut};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use icelock_trust::{Error, Result, text};

pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn string_literal(value: &str) -> String {
    format!("'{}'", value.replace('\'', "''"))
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
        if let Some(column) = columns.iter().find(|column| *column == written) {
            return Ok(Self { sql: quoted(column), columns: [column.clone()].into() });
        }
        let parsed = Parser::new(&GenericDialect).try_with_sql(written).and_then(|mut parser| {
            let expression = parser.parse_expr()?;
            parser.expect_token(&Token::EOF).map(|_| expression)
        });
        let mut expression =
            parsed.map_err(|cause| Error::invalid(format!("{written:?} is not one SQL expression: {cause}")))?;
        let mut used = BTreeSet::new();
        let refusal = visit_expressions_mut(&mut expression, |part| match part {
            Expr::Identifier(name) => match respell(name, columns) {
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
        match refusal {
            ControlFlow::Break(error) => Err(error),
            ControlFlow::Continue(()) => Ok(Self { sql: expression.to_string(), columns: used }),
        }
    }
}

/// Parses one query. An unquoted name finds its column in any case, as in most databases.
pub fn query(written: &str, columns: &[String]) -> Result<Statement, String> {
    let mut statements = Parser::parse_sql(&GenericDialect, written).map_err(|cause| cause.to_string())?;
    let (Some(mut query @ ast::Statement::Query(_)), true) = (statements.pop(), statements.is_empty()) else {
        return Err("it must be a single SELECT".to_owned());
    };
    let _ = visit_expressions_mut(&mut query, |part| {
        let name = match part {
            Expr::Identifier(name) => Some(name),
            Expr::CompoundIdentifier(path) => path.last_mut(),
            _ => None,
        };
        name.and_then(|name| respell(name, columns));
        ControlFlow::<()>::Continue(())
    });
    Ok(Statement::Statement(Box::new(query)))
}

fn respell<'a>(name: &mut Ident, columns: &'a [String]) -> Option<&'a String> {
    let is_meant = |column: &&String| {
        **column == name.value || (name.quote_style.is_none() && column.to_lowercase() == name.value.to_lowercase())
    };
    let column = columns.iter().find(is_meant)?;
    *name = Ident::with_quote('"', column);
    Some(column)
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
        let parsed = Expression::parse("CASE WHEN HOUR < 12 THEN upper(\"Tail No\") END", &columns).unwrap();
        assert_eq!(parsed.sql, "CASE WHEN \"hour\" < 12 THEN upper(\"Tail No\") END");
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
            assert!(query(written, &[]).is_err(), "{written}");
        }
    }
}
