//! Checking that those settings of a feed which name columns fit its contract.

use icelock_base::{Error, Result, text};
use icelock_contracts::{ColumnType, Contract};
use icelock_site::{Feed, FeedTable, Mode};

use crate::content::parse_delete_when;

pub(super) fn require_fit(feed: &Feed, table: &FeedTable, contract: &Contract) -> Result<()> {
    require_label_column(feed, table, contract)?;
    require_key_for_upserts(feed, table, contract)?;
    require_order_column(feed, table, contract)?;
    if let Some(written) = &table.delete_when {
        parse_delete_when(written, contract)
            .map_err(|error| error.at(format_args!("icelock.toml: the feed {}", feed.name)))?;
    }
    Ok(())
}

/// Fails if the feed names a `label_column` that is not one of its contract's columns of strings.
fn require_label_column(feed: &Feed, table: &FeedTable, contract: &Contract) -> Result<()> {
    let Some(name) = &table.label_column else {
        return Ok(());
    };
    if contract
        .column(name)
        .is_some_and(|column| column.kind == ColumnType::String)
    {
        return Ok(());
    }
    let message = format!(
        "icelock.toml: the label_column of the feed {} is {name:?}, and its contract has no such \
         column of strings",
        feed.name
    );
    let strings = contract
        .columns
        .iter()
        .filter(|column| column.kind == ColumnType::String);
    Err(Error::invalid(message).hint(text::suggest(
        name,
        strings.map(|column| column.name.as_str()),
    )))
}

fn require_key_for_upserts(feed: &Feed, table: &FeedTable, contract: &Contract) -> Result<()> {
    if table.mode == Mode::Upsert && contract.primary_key.is_empty() {
        let message = format!(
            "icelock.toml: the feed {} upserts, and {} has no primary key for {}",
            feed.name, feed.contract.name, contract.object
        );
        return Err(Error::invalid(message).hint("mark the key's columns with `primaryKey: true`"));
    }
    Ok(())
}

/// Fails unless `order_by` names a column in which every row has an exact, ordered value. Text is
/// refused because `9` sorts after `10`.
fn require_order_column(feed: &Feed, table: &FeedTable, contract: &Contract) -> Result<()> {
    let Some(name) = &table.order_by else {
        return Ok(());
    };
    let refuse = |problem: &str| {
        Error::invalid(format!(
            "icelock.toml: the order_by of the feed {} is {name:?}, {problem}",
            feed.name
        ))
    };
    let Some(column) = contract.column(name) else {
        let names = contract.columns.iter().map(|column| column.name.as_str());
        return Err(refuse("and its contract has no such column").hint(text::suggest(name, names)));
    };
    let is_ordered = matches!(
        column.kind,
        ColumnType::Int | ColumnType::Long | ColumnType::Decimal { .. } | ColumnType::Date
    ) || column.kind.is_timestamp();
    if !is_ordered {
        return Err(refuse(&format!("which is {}", column.kind))
            .hint("name a column of integers, decimals, dates or timestamps"));
    }
    if !column.required {
        return Err(refuse("which may be null").hint("give that column `required: true`"));
    }
    if contract.names(&contract.primary_key).contains(name) {
        return Err(refuse("which is part of the primary key")
            .hint("let the key name the row, and this column its version"));
    }
    Ok(())
}
