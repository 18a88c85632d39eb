//! The `disclosure` section of a metric file, which sets the rules of disclosure control.

use std::ops::RangeInclusive;

use icelock_base::{Result, text};
use icelock_disclosure::{Dominance, MOST_DOMINANT, Rules};
use icelock_site::yaml::Node;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The default rules, which are those that UK research enclaves apply.
const DEFAULT_RULES: Rules = Rules {
    min_units: 10,
    dominance: Some(DEFAULT_DOMINANCE),
    p_percent: Some(10),
};
const DEFAULT_DOMINANCE: Dominance = Dominance { n: 2, k: 90 };

/// The value of `unit` that makes each row a unit.
pub const EACH_ROW: &str = "row";

/// A metric file's settings for disclosure control.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Disclosure {
    #[serde(flatten)]
    pub rules: Rules,
    /// The column that identifies a person or a firm, or `row` if each row is one. Without it,
    /// nothing can be exported.
    pub unit: Option<String>,
    /// Counts and sums are rounded to a multiple of this.
    pub round: Option<u64>,
}

impl Disclosure {
    /// Parses the `disclosure` section. A file that has none gets the default rules.
    pub(super) fn parse(node: Option<&Node>) -> Result<Self> {
        let Some(node) = node else {
            return Ok(Self {
                rules: DEFAULT_RULES,
                unit: None,
                round: None,
            });
        };
        node.require_known_keys(&[&["min_units", "unit", "dominance", "p_percent", "round"]])?;

        let min_units = parse_number(node, "min_units", 1..=u32::MAX.into())?
            .unwrap_or(DEFAULT_RULES.min_units);
        // Whoever lets two units make a cell has accepted that two can dominate it.
        let defaults = if min_units > 2 {
            DEFAULT_RULES
        } else {
            DEFAULT_RULES.threshold_only()
        };

        let dominance = if is_switched_off(node, "dominance") {
            None
        } else if let Some(rule) = node.get("dominance") {
            Some(parse_dominance(rule)?)
        } else {
            defaults.dominance
        };
        let p_percent = if is_switched_off(node, "p_percent") {
            None
        } else {
            parse_number(node, "p_percent", 1..=100)?.or(defaults.p_percent)
        };

        Ok(Self {
            rules: Rules {
                min_units,
                dominance,
                p_percent,
            },
            unit: node.text_of("unit")?.map(str::to_owned),
            round: parse_number(node, "round", 1..=u32::MAX.into())?,
        })
    }

    /// Writes a number of units, such as `10 rows` or `3 units (patient_id)`.
    pub fn units(&self, count: u64) -> String {
        match self.unit_column() {
            Some(unit) => format!("{} ({unit})", text::counted(count, "unit")),
            None => text::counted(count, "row"),
        }
    }

    /// Returns the column that identifies a unit, or `None` if each row is a unit or no unit is
    /// set.
    pub(super) fn unit_column(&self) -> Option<&str> {
        self.unit.as_deref().filter(|unit| *unit != EACH_ROW)
    }

    /// Describes the rules in words.
    pub fn describe(&self) -> String {
        let Rules {
            min_units,
            dominance,
            p_percent,
        } = self.rules;

        let mut clauses = vec![format!(
            "every figure comes from at least {}",
            self.units(min_units)
        )];
        if let Some(Dominance { n, k }) = dominance {
            clauses.push(format!("the largest {n} make up less than {k}% of a sum"));
        }
        if let Some(p) = p_percent {
            clauses.push(format!(
                "the rest, without the largest 2, is at least {p}% of the largest"
            ));
        }
        if let Some(base) = self.round {
            clauses.push(format!("counts and sums are rounded to {base}"));
        }
        clauses.join("; ")
    }
}

/// Returns whether a key is set to `false`.
fn is_switched_off(node: &Node, key: &str) -> bool {
    node.get(key)
        .is_some_and(|value| matches!(value.flag(), Ok(false)))
}

fn parse_dominance(rule: &Node) -> Result<Dominance> {
    rule.require_known_keys(&[&["n", "k"]])?;
    let n = parse_number(rule, "n", 1..=MOST_DOMINANT as u64)?
        .map_or(DEFAULT_DOMINANCE.n, |n| n as usize);
    let k = parse_number(rule, "k", 1..=100)?.unwrap_or(DEFAULT_DOMINANCE.k);
    Ok(Dominance { n, k })
}

/// Parses the whole number under a key, if there is one. The range of allowed numbers must begin at
/// 1.
pub(super) fn parse_number(
    node: &Node,
    key: &str,
    allowed: RangeInclusive<u64>,
) -> Result<Option<u64>> {
    let Some(node) = node.get(key) else {
        return Ok(None);
    };
    match node.whole_number()? {
        number if allowed.contains(&number) => Ok(Some(number)),
        0 => Err(node
            .error(format!("{key} must be at least 1"))
            .hint("give a larger number")),
        _ => Err(node
            .error(format!("{key} must be at most {}", allowed.end()))
            .hint("give a smaller number")),
    }
}
