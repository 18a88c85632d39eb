//! Running a contract's quality rules of `type: sql`.

use std::collections::BTreeSet;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use icelock_base::{Check, Context, Error, Finding, Report, Result, Severity};
use icelock_contracts::{Contract, Measure, QualityRule, show_cell};
use icelock_lakehouse::{QueryFailure, Rows, Sql, Table, quoted, tables_named_in};

use super::{Delivered, Linked, NewSql, QueryPurpose};

/// The name that `{table}` stands for. That table is main and the delivery together, as on the
/// delivery's branch.
const WHOLE_TABLE: &str = "_table";

/// Returns whether a query reads main as well as the delivery.
pub fn reads_table(query: &str) -> bool {
    query.contains("{table}")
}

/// Returns the other tables that a contract's rules read, as they name them. Such a name is
/// `namespace.table`, or another object of the contract.
pub fn other_tables(contract: &Contract) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for (rule, query) in sql_rules(contract) {
        names.extend(other_tables_in(contract, rule, query)?);
    }
    Ok(names)
}

fn other_tables_in(contract: &Contract, rule: &QualityRule, template: &str) -> Result<Vec<String>> {
    let mut names = tables_named_in(&expand_placeholders(template, contract, rule));
    names.retain(|name| *name != contract.object.to_lowercase() && name != WHOLE_TABLE);
    if !names.is_empty() {
        let objects = Contract::objects(&contract.source)?;
        names.retain(|name| {
            name.contains('.') || objects.iter().any(|object| object.to_lowercase() == *name)
        });
    }
    Ok(names)
}

/// Which of a contract's SQL rules to run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rules {
    All,
    /// Those that read `{table}` and no other table.
    OnMain,
    OnOtherTables,
}

/// Fails if a rule's query could never run. That is a mistake in the contract, and must not
/// quarantine a delivery.
pub fn require_sound_queries(
    contract: &Contract,
    table: &Table,
    linked: Option<Linked<'_>>,
    new_sql: NewSql<'_>,
) -> Result<()> {
    if sql_rules(contract).next().is_none() {
        return Ok(());
    }

    let sql = open_session(
        contract,
        &table.rows(None)?,
        &table.rows(None)?,
        linked,
        new_sql,
    )?;
    for (rule, query) in sql_rules(contract) {
        if linked.is_none() && !other_tables_in(contract, rule, query)?.is_empty() {
            continue;
        }
        let cause = match sql.describe(&expand_placeholders(query, contract, rule)) {
            Ok(schema) => match &schema.fields()[..] {
                [only]
                    if only.data_type().is_numeric() || *only.data_type() == DataType::Boolean =>
                {
                    continue;
                }
                _ => "it must give one column, of numbers or of true and false".to_owned(),
            },
            Err(QueryFailure::Query(cause)) => cause,
            Err(QueryFailure::Internal(error)) => return Err(error),
        };

        let message = format!(
            "{}: the query of the rule {} cannot run: {cause}",
            rule.place, rule.name
        );
        let hint = format!(
            "write one SELECT in {}'s dialect; {{object}} stands for the delivery's rows, \
             {{property}} for the rule's column, and another table has only the columns that the \
             feed's label covers",
            sql.dialect()
        );
        return Err(Error::invalid(message).hint(hint));
    }
    Ok(())
}

pub(super) fn check(delivered: &Delivered<'_>, selected: Rules, report: &mut Report) -> Result<()> {
    let contract = delivered.contract;
    let mut rules = Vec::new();
    for (rule, query) in sql_rules(contract) {
        let reads_others = !other_tables_in(contract, rule, query)?.is_empty();
        let is_selected = match selected {
            Rules::All => true,
            Rules::OnMain => reads_table(query) && !reads_others,
            Rules::OnOtherTables => reads_others,
        };
        if is_selected {
            rules.push((rule, query, reads_others));
        }
    }
    if rules.is_empty() {
        return Ok(());
    }

    let whole_table = match &delivered.main {
        Some(main) => delivered.fresh.clone().with(main),
        None => delivered.fresh.clone(),
    };
    let sql = open_session(
        contract,
        &delivered.rows,
        &whole_table,
        delivered.linked,
        delivered.sql,
    )?;
    for (rule, query, reads_others) in rules {
        if (reads_table(query) && delivered.main.is_none())
            || (reads_others && delivered.linked.is_none())
        {
            report.not_run(Check::Quality, format!("{}: needs the site", rule.name));
        } else {
            let reads_only_delivery = !reads_table(query)
                && !query.contains(WHOLE_TABLE)
                && !reads_others
                && delivered.kept_columns.is_empty();
            check_rule(&sql, contract, rule, query, reads_only_delivery, report)?;
        }
    }
    Ok(())
}

fn check_rule(
    sql: &Sql,
    contract: &Contract,
    rule: &QualityRule,
    template: &str,
    reads_only_delivery: bool,
    report: &mut Report,
) -> Result<()> {
    let query = expand_placeholders(template, contract, rule);

    // A result can be a cell's value, as that of `SELECT max(salary)` is, so it counts as a quote
    // from these columns.
    let source_columns = columns_named_in(&query, contract);
    // The bound that such a result must meet reveals something about a classified column too.
    let is_classified = |name: &String| {
        contract
            .column(name)
            .is_some_and(|column| !column.classifications.is_empty())
    };
    let requirement = if source_columns.iter().any(is_classified) {
        "must meet its bound".to_owned()
    } else {
        rule.requirement()
    };

    let mut finding = match query_single_value(sql, &query) {
        Ok((number, _)) if rule.accepts(number) => None,
        Ok((_, shown)) => Some(out_of_bounds(rule, shown, source_columns)),
        Err(QueryFailure::Query(cause)) => Some(no_result(rule, &cause, source_columns)),
        Err(QueryFailure::Internal(error)) => return Err(error),
    };
    if let Some(finding) = &mut finding
        && let Some(quote) = &mut finding.quote
    {
        quote.is_from_delivery = reads_only_delivery;
    }

    report.record_check(
        Check::Quality,
        format!("{}: SQL; {requirement}", rule.name),
        finding,
    );
    Ok(())
}

fn out_of_bounds(rule: &QualityRule, result: String, source_columns: Vec<String>) -> Finding {
    rule.finding(format!(
        "is the result of the rule {}; it {}",
        rule.name,
        rule.requirement()
    ))
    .quoting(result, source_columns)
    .masked_as(Some(&format!(
        "is the result of the rule {}, and is out of bounds",
        rule.name
    )))
}

/// Returns an error whatever the rule's severity, because a check that could not run is never a
/// pass.
fn no_result(rule: &QualityRule, cause: &str, source_columns: Vec<String>) -> Finding {
    let mut finding = rule.finding(format!("kept the rule {} from giving a result", rule.name));
    finding.severity = Severity::Error;
    finding
        .quoting(format!("{cause:?}"), source_columns)
        .hint("correct the data, or make the query give one value for any rows")
}

/// Returns the contract's columns whose names appear anywhere in a query, in any case.
fn columns_named_in(query: &str, contract: &Contract) -> Vec<String> {
    let query = query.to_lowercase();
    let names = contract.columns.iter().map(|column| &column.name);
    names
        .filter(|name| query.contains(&name.to_lowercase()))
        .cloned()
        .collect()
}

/// Returns each SQL rule with its query.
fn sql_rules(contract: &Contract) -> impl Iterator<Item = (&QualityRule, &str)> {
    contract
        .quality
        .iter()
        .filter_map(|rule| match &rule.measure {
            Measure::Sql { query } => Some((rule, query.as_str())),
            _ => None,
        })
}

/// Starts a session in which the delivery and the whole table have only the contract's columns.
fn open_session(
    contract: &Contract,
    delivered: &Rows,
    whole_table: &Rows,
    linked: Option<Linked<'_>>,
    new_sql: NewSql<'_>,
) -> Result<Sql> {
    let columns: Vec<String> = contract
        .columns
        .iter()
        .map(|column| column.name.clone())
        .collect();
    let mut sql = new_sql(QueryPurpose::Rules)?;
    sql.register(&contract.object, &delivered.select(&columns)?)?;
    sql.register(WHOLE_TABLE, &whole_table.select(&columns)?)?;
    if let Some(Linked { links, tables }) = linked {
        for (name, table) in &links.queried {
            let linked = tables.get(table)?;
            let rows = linked.rows.select(&linked.readable_columns)?;
            if name.contains('.') {
                sql.register_table(table, &rows)?;
            } else {
                sql.register(name, &rows)?;
            }
        }
    }
    Ok(sql)
}

/// Replaces placeholders such as `{object}` and `{property}` with quoted names.
fn expand_placeholders(template: &str, contract: &Contract, rule: &QualityRule) -> String {
    let mut query = template.to_owned();

    // datacontract-cli puts the server's names before the object. Here, the rows are in no schema.
    for qualifier in ["project", "catalog", "database", "dataset", "schema"] {
        for spelling in spellings(qualifier) {
            query = query.replace(&format!("{spelling}."), "");
        }
    }

    let object = Some(contract.object.as_str());
    let column = rule.column.as_deref();
    let replacements = [
        ("object", object),
        ("model", object),
        ("table", Some(WHOLE_TABLE)),
        ("property", column),
        ("column", column),
        ("field", column),
    ];
    for (placeholder, name) in replacements {
        let Some(name) = name else { continue };
        let name = quoted(name);
        for spelling in spellings(placeholder) {
            query = query.replace(&spelling, &name);
        }
    }
    query
}

/// Returns the ways of writing a placeholder. The longest come first, so that no quote or dollar
/// sign is left behind.
fn spellings(placeholder: &str) -> Vec<String> {
    let mut spellings = Vec::new();
    for quote in ["\"", "`", "'", ""] {
        for dollar in ["$", ""] {
            spellings.push(format!("{quote}{dollar}{{{placeholder}}}{quote}"));
        }
    }
    spellings
}

/// Runs a query that must give exactly one value. Returns that value as a number, and as it is
/// shown.
fn query_single_value(sql: &Sql, query: &str) -> Result<(f64, String), QueryFailure> {
    let mut value: Option<ArrayRef> = None;
    sql.run(query, |batch| match (batch.num_rows(), &value) {
        (0, _) => Ok(()),
        (1, None) => {
            value = batch.columns().first().cloned();
            Ok(())
        }
        _ => Err(QueryFailure::Query("it gave more than one row".to_owned())),
    })?;

    let no_value = || QueryFailure::Query("it gave no value".to_owned());
    let value = value.ok_or_else(no_value)?;
    let shown = show_cell(&value, 0)?.ok_or_else(no_value)?;
    let number = cast(&value, &DataType::Float64).or_fault("cannot compare a rule's result")?;
    Ok((number.as_primitive::<Float64Type>().value(0), shown))
}
