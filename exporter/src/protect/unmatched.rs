//! Telling the reviewers of filter values that match no row, which are mostly slips of typing.
//!
//! The requester is not told, because they could then test for any value.

use std::collections::{BTreeSet, HashSet};

use icelock_base::{Check, Finding, text};
use icelock_contracts::ColumnType;

use super::groups::Groups;
use super::together::Answered;
use crate::Filter;
use crate::filter::to_literal;
use crate::inquiry::Condition;

/// Warns of each filter value that no row has, and of filters that leave no row between them.
pub(super) fn warnings(tables: &[Answered<'_>], groups: &Groups) -> Vec<Finding> {
    let mut problems = BTreeSet::new();
    for Answered {
        name,
        plan,
        inquiry,
        ..
    } in tables
    {
        let snapshot = groups.presence_index(inquiry);
        let mut present = Vec::from_iter(0..groups.rows.len() as u32);
        present.retain(|group| groups.is_present(*group, snapshot));

        // The conditions of the requester's filters come first, and in their order.
        let filters = plan
            .query
            .filters
            .iter()
            .zip(&inquiry.conditions)
            .zip(&plan.filter_types);
        let own = Vec::from_iter(filters.filter_map(|((filter, condition), kind)| {
            describe_unmatched(filter, condition, *kind, groups, &present)
        }));
        if own.is_empty() && !plan.query.filters.is_empty() {
            for condition in &inquiry.conditions {
                let meets = groups.meets(&condition.sql);
                present.retain(|group| meets(*group));
            }
            if present.is_empty() {
                let table = text::or_blank(name.map(|name| format!(" of the table {name}")));
                problems.insert(format!("no row meets all the filters{table} together"));
            }
        }
        problems.extend(own);
    }

    let warning = |problem| {
        Finding::warning(Check::Disclosure, problem).hint(
            "if that is a slip, reject the request and say so; its requester is not shown this",
        )
    };
    problems.into_iter().map(warning).collect()
}

fn describe_unmatched(
    filter: &Filter,
    condition: &Condition,
    kind: ColumnType,
    groups: &Groups,
    present: &[u32],
) -> Option<String> {
    if filter.is_range() {
        let meets = groups.meets(&condition.sql);
        if present.iter().any(|group| meets(*group)) {
            return None;
        }
        return Some(format!(
            "no row meets the filter {}",
            text::clipped(&filter.to_string())
        ));
    }

    // Values are compared as literals, so that two spellings of a number or a time are equal.
    let column = &groups.keys[&condition.on.as_ref()?.sql];
    let texts =
        HashSet::<String>::from_iter(present.iter().filter_map(|group| column.text_of(*group)));
    let literals =
        HashSet::<String>::from_iter(texts.iter().filter_map(|text| to_literal(text, kind).ok()));
    let is_unmatched =
        |value: &&String| to_literal(value, kind).is_ok_and(|literal| !literals.contains(&literal));
    let unmatched = Vec::from_iter(
        filter
            .values
            .iter()
            .filter(is_unmatched)
            .map(|value| format!("{value:?}")),
    );
    if unmatched.is_empty() {
        return None;
    }
    Some(format!(
        "no row has the {} {}",
        filter.dimension,
        text::clipped(&unmatched.join(" or "))
    ))
}
