//! The settings that say how single values are written. A column's own setting replaces the
//! contract's.

use icelock_base::{Result, word_enum};
use icelock_site::yaml::Node;

use super::{as_list, null_text, parse_each, parse_word};
use crate::contract::unenforceable;
use crate::epoch::{Epoch, EpochUnit};
use crate::time::TimeText;
use crate::{Column, ColumnType, TimeFormat};

word_enum! {
    /// The meaning of a field like `="00123"`: either the text in its quotes, or the field as it
    /// stands.
    TextFormulas { Unwrap = "unwrap", Keep = "keep" }
}

/// The way in which a column's nulls, numbers and dates are written.
#[derive(Debug, Clone, Default)]
pub struct Notation {
    /// Further texts that mean null, such as `NA`.
    pub null_tokens: Vec<String>,
    /// Whether the column lists its null tokens itself, in which case none of them is ambiguous.
    pub has_own_null_tokens: bool,
    /// Whether the decimal separator is a comma, or `None` if the contract does not say.
    pub decimal_comma: Option<bool>,
    /// Whether a negative number may be written like `12.50-`.
    pub has_trailing_minus: bool,
    /// Whether a negative number may be written like `(12.50)`.
    pub has_brackets: bool,
    pub allows_scientific: bool,
    pub text_formulas: Option<TextFormulas>,
    date_format: Option<TimeFormat>,
    /// The first of the hundred years that two digits can mean.
    first_year: Option<i32>,
    epoch: Option<Epoch>,
    epoch_unit: Option<EpochUnit>,
}

impl Notation {
    /// The names of the settings, which a contract or a single column may state.
    pub(crate) const SETTINGS: &[&str] = &[
        "nullTokens",
        "decimalSeparator",
        "negativeNumbers",
        "scientificNotation",
        "textFormulas",
        "dateFormat",
        "twoDigitYearStart",
        "epoch",
        "epochUnit",
    ];

    /// Returns a copy of this notation with a column's own settings applied.
    pub(crate) fn with_overrides(&self, overrides: &[(&str, &Node)]) -> Result<Self> {
        let mut notation = self.clone();
        for (name, value) in overrides {
            if *name == "nullTokens" {
                notation.null_tokens.clear();
                notation.has_own_null_tokens = true;
            }
            notation.set(name, value)?;
        }
        Ok(notation)
    }

    /// Applies one setting. `name` must be one of [`Notation::SETTINGS`].
    pub(super) fn set(&mut self, name: &str, value: &Node) -> Result<()> {
        match name {
            "nullTokens" => self.null_tokens.extend(parse_each(value, null_text)?),
            "decimalSeparator" => self.decimal_comma = Some(is_comma(value)?),
            "negativeNumbers" => self.set_negatives(value)?,
            "scientificNotation" => self.allows_scientific = value.flag()?,
            "textFormulas" => self.text_formulas = Some(parse_word(value)?),
            "dateFormat" => self.date_format = Some(time_format(value)?),
            "twoDigitYearStart" => self.first_year = Some(first_year(value)?),
            "epoch" => self.epoch = Some(Epoch::parse(value)?),
            _ => self.epoch_unit = Some(parse_word(value)?),
        }
        Ok(())
    }

    /// Returns how dates and times are written in a column of this type, which may have a `format`
    /// of its own.
    pub(crate) fn time_text(&self, kind: ColumnType, format: Option<TimeFormat>) -> TimeText {
        let fallback = if kind == ColumnType::Date {
            self.date_format.clone()
        } else {
            None
        };
        TimeText {
            format: format.or(fallback),
            assumed_zone: None,
            first_year: self.first_year,
            epoch: self
                .epoch
                .map(|epoch| (epoch, self.epoch_unit.unwrap_or(epoch.default_unit(kind)))),
        }
    }

    fn set_negatives(&mut self, value: &Node) -> Result<()> {
        self.has_trailing_minus = false;
        self.has_brackets = false;
        for form in as_list(value) {
            match form.text()? {
                "trailing-minus" => self.has_trailing_minus = true,
                "brackets" => self.has_brackets = true,
                _ => {
                    let unknown = form.error("this is not a way to write negative numbers");
                    return Err(unknown.hint("give trailing-minus, brackets, or a list of both"));
                }
            }
        }
        Ok(())
    }
}

impl Column {
    /// Returns whether the contract says that this text means null in this column.
    pub fn is_null_token(&self, text: &str) -> bool {
        self.notation.null_tokens.iter().any(|token| token == text)
    }

    /// Returns whether the text is a null token of the whole contract that this column's `enum`
    /// also lists as a value.
    pub fn is_ambiguous_null(&self, text: &str) -> bool {
        !self.notation.has_own_null_tokens && self.is_null_token(text) && self.enum_contains(text)
    }
}

/// Reads a date or time format from a contract.
pub(crate) fn time_format(node: &Node) -> Result<TimeFormat> {
    TimeFormat::parse(node.text()?).map_err(|part| {
        unenforceable(node, format_args!("a date format with {part}")).hint(
            "use yyyy, yy, MM, MMM, dd, HH, hh, a, mm, ss, SSS and XXX, with other \
                 letters in single quotes",
        )
    })
}

fn is_comma(value: &Node) -> Result<bool> {
    match value.text()? {
        "," => Ok(true),
        "." => Ok(false),
        _ => Err(value
            .error("this cannot be a decimal separator")
            .hint("give ',' or '.'")),
    }
}

fn first_year(value: &Node) -> Result<i32> {
    match value.whole_number() {
        Ok(year @ 1000..=9900) => Ok(year as i32),
        _ => Err(value
            .error("expected a year of four digits here")
            .hint("with 1950, 50 is 1950 and 49 is 2049")),
    }
}
