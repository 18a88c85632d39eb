//! A metric file's `disclosure`.

use std::ops::RangeInclusive;

use icelock_base::{Result, text};
use icelock_disclosure::{Dominance, MOST_DOMINANT, Rules};
use icelock_site::yaml::Node;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Those that UK research enclaves apply.
const USUAL: Rules = Rules { min_units: 10, dominance: Some(Dominance { n: 2, k: 90 }), p_percent: Some(10) };

/// As a `unit`.
pub const EACH_ROW: &str = "row";

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Disclosure {
    #[serde(flatten)]
    pub rules: Rules,
    /// What identifies a person or a firm, or `row` where each row is one. Without it, nothing can be exported.
    pub unit: Option<String>,
    /// Counts and sums are rounded to a multiple of this.
    pub round: Option<u64>,
}

impl Disclosure {
    pub(super) fn parse(node: Option<&Node>) -> Result<Self> {
        let Some(node) = node else { return Ok(Self { rules: USUAL, unit: None, round: None }) };
        node.require_known_keys(&[&["min_units", "unit", "dominance", "p_percent", "round"]])?;
        let min_units = number(node, "min_units", 1..=u32::MAX.into())?.unwrap_or(USUAL.min_units);
        // Whoever lets two units make a cell has accepted that two can dominate it.
        let usual = if min_units > 2 { USUAL } else { USUAL.threshold_only() };
        let is_off = |key| node.get(key).is_some_and(|value| value.flag().is_ok_and(|is_on| !is_on));
        let dominance = |rule: &Node| {
            rule.require_known_keys(&[&["n", "k"]])?;
            let n = number(rule, "n", 1..=MOST_DOMINANT as u64)?.unwrap_or(2) as usize;
            number(rule, "k", 1..=100).map(|k| Dominance { n, k: k.unwrap_or(90) })
        };
        let rules = Rules {
            min_units,
            dominance: if is_off("dominance") {
                None
            } else {
                node.get("dominance").map(dominance).transpose()?.or(usual.dominance)
            },
            p_percent: if is_off("p_percent") { None } else { number(node, "p_percent", 1..=100)?.or(usual.p_percent) },
        };
        Ok(Self {
            rules,
            unit: node.text_of("unit")?.map(str::to_owned),
            round: number(node, "round", 1..=u32::MAX.into())?,
        })
    }

    /// `10 rows`, or `3 units (patient_id)`.
    pub fn units(&self, count: u64) -> String {
        self.unit_column()
            .map_or(text::counted(count, "row"), |unit| format!("{} ({unit})", text::counted(count, "unit")))
    }

    pub(super) fn unit_column(&self) -> Option<&str> {
        self.unit.as_deref().filter(|unit| *unit != EACH_ROW)
    }

    pub fn describe(&self) -> String {
        let Rules { min_units, dominance, p_percent } = self.rules;
        let rules = [
            Some(format!("every figure comes from at least {}", self.units(min_units))),
            dominance.map(|Dominance { n, k }| format!("the largest {n} make up less than {k}% of a sum")),
            p_percent.map(|p| format!("the rest, without the largest 2, is at least {p}% of the largest")),
            self.round.map(|base| format!("counts and sums are rounded to {base}")),
        ];
        Vec::from_iter(rules.into_iter().flatten()).join("; ")
    }
}

fn number(node: &Node, key: &str, allowed: RangeInclusive<u64>) -> Result<Option<u64>> {
    let Some(node) = node.get(key) else { return Ok(None) };
    match node.whole_number()? {
        number if allowed.contains(&number) => Ok(Some(number)),
        0 => Err(node.error(format!("{key} must be at least 1")).hint("give a larger number")),
        _ => Err(node.error(format!("{key} must be at most {}", allowed.end())).hint("give a smaller number")),
    }
}
