//! Quality rules of `type: sql`.

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use icelock_base::{Check, Context, Error, Finding, Report, Result, Severity};
use icelock_contracts::{Contract, Measure, QualityRule, show_cell};
use icelock_lakehouse::{QueryFailure, Rows, Sql, Table, quoted};

use super::{Delivered, NewSql, Querying};

/// What `{table}` stands for: main and the delivery together, as on its branch.
const WHOLE_TABLE: &str = "_table";

pub fn reads_table(query: &str) -> bool {
    query.contains("{table}")
}

/// A query that could never run is a fault of the contract, and must not be held against a delivery.
pub fn require_sound_queries(contract: &Contract, table: &Table, new_sql: NewSql<'_>) -> Result<()> {
    if sql_rules(contract).next().is_none() {
        return Ok(());
    }
    let sql = session(contract, &table.rows(None)?, &table.rows(None)?, new_sql)?;
    for (rule, query) in sql_rules(contract) {
        let cause = match sql.describe(&expand(query, contract, rule)) {
            Ok(schema) => match &schema.fields()[..] {
                [only] if only.data_type().is_numeric() || *only.data_type() == DataType::Boolean => continue,
                _ => "it must give one column, of numbers or of true and false".to_owned(),
            },
            Err(QueryFailure::Query(cause)) => cause,
            Err(QueryFailure::Internal(error)) => return Err(error),
        };
        return Err(Error::invalid(format!("{}: the query of the rule {} cannot run: {cause}", rule.place, rule.name))
            .hint(format!("write one SELECT in {}'s dialect; {{object}} stands for the delivery's rows, {{property}} for the rule's column", sql.dialect())));
    }
    Ok(())
}

/// Runs the rules whose query is `wanted`.
pub(super) fn check(delivered: &Delivered<'_>, wanted: fn(&str) -> bool, report: &mut Report) -> Result<()> {
    let contract = delivered.contract;
    let rules = Vec::from_iter(sql_rules(contract).filter(|(_, query)| wanted(query)));
    if rules.is_empty() {
        return Ok(());
    }
    let whole = delivered.main.iter().fold(delivered.fresh.clone(), Rows::with);
    let sql = session(contract, &delivered.rows, &whole, delivered.sql)?;
    for (rule, query) in rules {
        if reads_table(query) && delivered.main.is_none() {
            report.not_run(Check::Quality, format!("{}: needs the site", rule.name));
            continue;
        }
        let is_from_delivery = !reads_table(query) && !query.contains(WHOLE_TABLE);
        let query = expand(query, contract, rule);
        // A result can be a cell's value, as that of `SELECT max(salary)` is.
        let is_named = |name: &&String| query.to_lowercase().contains(&name.to_lowercase());
        let sources = Vec::from_iter(contract.columns.iter().map(|column| &column.name).filter(is_named).cloned());
        // The bound that such a result is held to tells of that column too.
        let is_classified =
            |name: &String| contract.column(name).is_some_and(|column| !column.classifications.is_empty());
        let requirement =
            if sources.iter().any(is_classified) { "must meet its bound".to_owned() } else { rule.requirement() };
        let mut finding = match single_value(&sql, &query) {
            Ok((measured, _)) if rule.accepts(measured) => None,
            Ok((_, shown)) => Some(
                rule.finding(format!("is the result of the rule {}; it {}", rule.name, rule.requirement()))
                    .quoting(shown, sources)
                    .masked_as(Some(&format!("is the result of the rule {}, and is out of bounds", rule.name))),
            ),
            // A check that could not run is never a pass, however mild the rule.
            Err(QueryFailure::Query(cause)) => {
                let stopped = Finding {
                    severity: Severity::Error,
                    ..rule.finding(format!("kept the rule {} from giving a result", rule.name))
                };
                Some(
                    stopped
                        .quoting(format!("{cause:?}"), sources)
                        .hint("correct the data, or make the query give one value for any rows"),
                )
            }
            Err(QueryFailure::Internal(error)) => return Err(error),
        };
        if let Some(quote) = finding.as_mut().and_then(|finding| finding.quote.as_mut()) {
            quote.is_from_delivery = is_from_delivery;
        }
        report.record_check(Check::Quality, format!("{}: SQL; {requirement}", rule.name), finding);
    }
    Ok(())
}

fn sql_rules(contract: &Contract) -> impl Iterator<Item = (&QualityRule, &str)> {
    contract.quality.iter().filter_map(|rule| match &rule.measure {
        Measure::Sql { query } => Some((rule, query.as_str())),
        _ => None,
    })
}

fn session(contract: &Contract, rows: &Rows, whole: &Rows, new_sql: NewSql<'_>) -> Result<Sql> {
    let (own, mut sql) =
        (Vec::from_iter(contract.columns.iter().map(|column| column.name.clone())), new_sql(Querying::Rules)?);
    sql.register(&contract.object, &rows.select(&own)?)?;
    sql.register(WHOLE_TABLE, &whole.select(&own)?)?;
    Ok(sql)
}

fn expand(query: &str, contract: &Contract, rule: &QualityRule) -> String {
    let column = rule.column.as_deref();
    let object = Some(&*contract.object);
    let mut query = query.to_owned();
    // datacontract-cli puts the server's names before the object. Here, the rows stand in no schema.
    for qualifier in ["project", "catalog", "database", "dataset", "schema"] {
        for spelling in spellings(qualifier) {
            query = query.replace(&format!("{spelling}."), "");
        }
    }
    let names = [
        ("object", object),
        ("model", object),
        ("table", Some(WHOLE_TABLE)),
        ("property", column),
        ("column", column),
        ("field", column),
    ];
    for (placeholder, name) in names.into_iter().filter_map(|(placeholder, name)| Some((placeholder, quoted(name?)))) {
        for spelling in spellings(placeholder) {
            query = query.replace(&spelling, &name);
        }
    }
    query
}

/// The longest come first, so that no quote or dollar sign is left behind.
fn spellings(placeholder: &str) -> Vec<String> {
    let in_quotes = |quote| ["$", ""].map(|dollar| format!("{quote}{dollar}{{{placeholder}}}{quote}"));
    ["\"", "`", "'", ""].into_iter().flat_map(in_quotes).collect()
}

/// As a number, and as it is shown.
fn single_value(sql: &Sql, query: &str) -> Result<(f64, String), QueryFailure> {
    let mut value: Option<ArrayRef> = None;
    sql.run(query, |batch| match (batch.num_rows(), &value) {
        (0, _) => Ok(()),
        (1, None) => {
            value = batch.columns().first().cloned();
            Ok(())
        }
        _ => Err(QueryFailure::Query("it gave more than one row".to_owned())),
    })?;
    let shown = value.as_ref().map(|value| show_cell(value, 0)).transpose()?.flatten();
    let (value, shown) = value.zip(shown).ok_or_else(|| QueryFailure::Query("it gave no value".to_owned()))?;
    let number = cast(&value, &DataType::Float64).or_fault("cannot compare a rule's result")?;
    Ok((number.as_primitive::<Float64Type>().value(0), shown))
}
