//! Parses the SQL that users write, and quotes names and values so that they are never read as SQL.
//!
//! Names are compared without regard to case, quoted or not. A contract has no two columns that
//! differ only by case.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use datafusion::sql::parser::Statement;
use datafusion::sql::resolve::resolve_table_references;
use datafusion::sql::sqlparser::ast::{self, Expr, visit_expressions};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use icelock_base::{Error, Result, text};

use super::QueryFailure;
use super::limits::Limits;

pub const NOT_A_SELECT: &str = "it must be a single SELECT";

/// Quotes a name as an SQL identifier.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Quotes a value as an SQL string.
pub fn string_literal(value: &str) -> String {
    format!("'{}'", value.replace('\'', "''"))
}

/// Returns the name by which the engine knows a table or a column.
pub fn fold_case(name: &str) -> String {
    name.to_lowercase()
}

/// One expression over the columns of one row.
#[derive(Debug, Clone)]
pub struct Expression {
    pub sql: String,
    /// Every column that the expression reads. These decide its label.
    pub columns: BTreeSet<String>,
}

impl Expression {
    /// Parses a column's name, or an expression that reads only these `columns` of its own row.
    pub fn parse(written: &str, columns: &[String]) -> Result<Self> {
        if let Some(column) = find_column(columns, written) {
            return Ok(Self {
                sql: quoted(column),
                columns: BTreeSet::from([column.clone()]),
            });
        }

        let invalid = |cause: String| {
            Error::invalid(format!(
                "{:?} is not one SQL expression: {cause}",
                text::clipped(written)
            ))
            .hint("correct `expr`")
        };
        match Limits::CONFIGURED.check_expression(written) {
            Ok(()) => {}
            Err(QueryFailure::Query(cause)) => return Err(invalid(cause)),
            Err(QueryFailure::Internal(error)) => return Err(error),
        }
        let expression = parse_expression(written)
            .map_err(|cause| invalid(cause.to_string()).caused_by(cause))?;
        let used_columns = columns_read_by(&expression, written, columns)?;

        // The text is kept as written, because printing the parsed form changes some literals.
        let mut sql = written.trim().to_owned();
        if written.contains("--") {
            // A comment at its end must not swallow what follows it in the query.
            sql.push('\n');
        }
        Ok(Self {
            sql,
            columns: used_columns,
        })
    }

    /// Returns a text that is the same for spellings that differ only in spacing, case or the
    /// quoting of names.
    pub fn normal_form(&self) -> String {
        let tokens = Tokenizer::new(&GenericDialect, &self.sql)
            .tokenize()
            .unwrap_or_default();
        let mut words = Vec::new();
        for token in tokens {
            match token {
                Token::Whitespace(_) => {}
                Token::Word(word) => words.push(fold_case(&word.value)),
                other => words.push(other.to_string()),
            }
        }
        words.join(" ")
    }
}

fn find_column<'a>(columns: &'a [String], name: &str) -> Option<&'a String> {
    columns
        .iter()
        .find(|column| fold_case(column) == fold_case(name))
}

/// Parses exactly one expression.
fn parse_expression(written: &str) -> Result<Expr, ParserError> {
    let mut parser = case_folding_parser(written)?;
    let expression = parser.parse_expr()?;
    parser.expect_token(&Token::EOF)?;
    Ok(expression)
}

/// Returns those of `columns` that the expression reads. Fails if it names any other, or reaches
/// beyond its own row.
fn columns_read_by(
    expression: &Expr,
    written: &str,
    columns: &[String],
) -> Result<BTreeSet<String>> {
    let mut used = BTreeSet::new();
    let outcome = visit_expressions(expression, |part| {
        if reaches_beyond_one_row(part) {
            let error = Error::invalid(format!("{written:?} reaches beyond one row"));
            return ControlFlow::Break(
                error.hint("use the row's own columns, by their bare names"),
            );
        }

        if let Expr::Identifier(name) = part {
            let Some(column) = find_column(columns, &name.value) else {
                let error = Error::invalid(format!("the table has no column {}", name.value));
                return ControlFlow::Break(error.hint(text::suggest(
                    &name.value,
                    columns.iter().map(String::as_str),
                )));
            };
            used.insert(column.clone());
        }
        ControlFlow::Continue(())
    });

    match outcome {
        ControlFlow::Continue(()) => Ok(used),
        ControlFlow::Break(error) => Err(error),
    }
}

/// Parses exactly one query.
pub fn parse_query(written: &str) -> Result<Statement, String> {
    let mut parser = case_folding_parser(written).map_err(|cause| cause.to_string())?;
    let mut statements = parser
        .parse_statements()
        .map_err(|cause| cause.to_string())?;

    match statements.pop() {
        Some(mut query @ ast::Statement::Query(_)) if statements.is_empty() => {
            let _ = ast::visit_expressions_mut(&mut query, remove_time_cast);
            Ok(Statement::Statement(Box::new(query)))
        }
        _ => Err(NOT_A_SELECT.to_owned()),
    }
}

/// Parses one expression, with its names in lower case.
pub fn parse_condition(written: &str) -> Result<ast::ExprWithAlias, String> {
    let mut parser = case_folding_parser(written).map_err(|cause| cause.to_string())?;
    let expr = parser.parse_expr().map_err(|cause| cause.to_string())?;
    if parser.peek_token().token != Token::EOF {
        return Err("it must be a single condition".to_owned());
    }
    Ok(ast::ExprWithAlias { expr, alias: None })
}

/// Returns the tables that a query reads, in lower case and as far as it qualifies them. A query
/// that cannot be parsed reads none.
pub fn tables_named_in(query: &str) -> Vec<String> {
    if Limits::CONFIGURED.check_query(query).is_err() {
        return Vec::new();
    }
    let Ok(statement) = parse_query(query) else {
        return Vec::new();
    };
    let Ok((tables, _)) = resolve_table_references(&statement, true) else {
        return Vec::new();
    };
    // A single name with a dot in it, such as that of a file, must not pass for a qualified one.
    let names = tables.iter().filter(|table| !table.table().contains('.'));
    names.map(ToString::to_string).collect()
}

/// Replaces a literal that is cast to `TIME(6)` by the bare literal.
///
/// DataFusion has no `TIME(6)`, and cannot compare its `TIME` with a table's. A bare text takes the
/// other side's type.
fn remove_time_cast(part: &mut Expr) -> ControlFlow<()> {
    if let Expr::Cast {
        expr,
        data_type: ast::DataType::Time(Some(6), _),
        ..
    } = part
        && let Expr::Value(_) = **expr
    {
        *part = *expr.clone();
    }
    ControlFlow::Continue(())
}

/// Returns a parser for `written`, with the case of names folded as [`fold_case`] does.
fn case_folding_parser(written: &str) -> Result<Parser<'static>, ParserError> {
    let mut tokens = Tokenizer::new(&GenericDialect, written).tokenize_with_location()?;
    for token in &mut tokens {
        // The engine folds unquoted ASCII by itself.
        if let Token::Word(word) = &mut token.token
            && (word.quote_style.is_some() || !word.value.is_ascii())
        {
            word.value = fold_case(&word.value);
        }
    }
    Ok(Parser::new(&GenericDialect).with_tokens_with_locations(tokens))
}

fn reaches_beyond_one_row(part: &Expr) -> bool {
    match part {
        // These could read a column without naming it here, and so escape its label.
        Expr::CompoundIdentifier(_)
        | Expr::Subquery(_)
        | Expr::InSubquery { .. }
        | Expr::Exists { .. }
        | Expr::Wildcard(_)
        | Expr::QualifiedWildcard(..) => true,
        Expr::Function(function) => reaches_beyond_its_arguments(function),
        _ => false,
    }
}

/// Returns whether a call has a window, or an argument that is not a plain expression, such as `*`
/// or a subquery.
fn reaches_beyond_its_arguments(function: &ast::Function) -> bool {
    if function.over.is_some() {
        return true;
    }

    let is_plain = |argument: &ast::FunctionArg| {
        matches!(
            argument,
            ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(_))
        )
    };
    match &function.args {
        ast::FunctionArguments::None => false,
        ast::FunctionArguments::Subquery(_) => true,
        ast::FunctionArguments::List(list) => !list.args.iter().all(is_plain),
    }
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
        for written in [
            "(SELECT max(secret) FROM t)",
            "t.secret",
            "concat(*)",
            "hour) FROM t --",
            "lag(hour) OVER ()",
            "nope",
        ] {
            assert!(Expression::parse(written, &columns).is_err(), "{written}");
        }
    }

    #[test]
    fn only_one_select_is_a_query() {
        for written in [
            "DROP TABLE t",
            "SELECT 1; SELECT 2",
            "COPY t TO 'x'",
            "SET a = 1",
            "",
        ] {
            assert!(parse_query(written).is_err(), "{written}");
        }
    }
}
