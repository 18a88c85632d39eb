//! How values are written. A column's own setting replaces the contract's.

use icelock_site::yaml::Node;
use icelock_trust::{Result, word_enum};

use super::{each, items, null_text, word};
use crate::contract::unenforceable;
use crate::epoch::{Epoch, EpochUnit};
use crate::time::TimeText;
use crate::{Column, ColumnType, TimeFormat};

word_enum! {
    /// What `="00123"` stands for: the text in its quotes, or itself.
    TextFormulas { Unwrap = "unwrap", Keep = "keep" }
}

#[derive(Debug, Clone, Default)]
pub struct Notation {
    pub null_tokens: Vec<String>,
    /// The column lists its null tokens itself, so nothing about them is in doubt.
    pub has_own_null_tokens: bool,
    pub decimal_comma: Option<bool>,
    pub has_trailing_minus: bool,
    pub has_brackets: bool,
    pub allows_scientific: bool,
    pub text_formulas: Option<TextFormulas>,
    date_format: Option<TimeFormat>,
    first_year: Option<i32>,
    epoch: Option<Epoch>,
    epoch_unit: Option<EpochUnit>,
}

impl Notation {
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

    /// This one, under a column's own settings.
    pub(crate) fn with(&self, own: &[(&str, &Node)]) -> Result<Self> {
        let mut notation = self.clone();
        for (name, value) in own {
            if *name == "nullTokens" {
                notation.null_tokens.clear();
                notation.has_own_null_tokens = true;
            }
            notation.set(name, value)?;
        }
        Ok(notation)
    }

    /// `name` is one of [`Notation::SETTINGS`].
    pub(super) fn set(&mut self, name: &str, value: &Node) -> Result<()> {
        match name {
            "nullTokens" => self.null_tokens.extend(each(value, null_text)?),
            "decimalSeparator" => self.decimal_comma = Some(is_comma(value)?),
            "negativeNumbers" => self.set_negatives(value)?,
            "scientificNotation" => self.allows_scientific = value.flag()?,
            "textFormulas" => self.text_formulas = Some(word(value)?),
            "dateFormat" => self.date_format = Some(time_format(value)?),
            "twoDigitYearStart" => self.first_year = Some(first_year(value)?),
            "epoch" => self.epoch = Some(Epoch::parse(value)?),
            _ => self.epoch_unit = Some(word(value)?),
        }
        Ok(())
    }

    /// For a column of this type that may have a `format` of its own.
    pub(crate) fn time_text(&self, kind: ColumnType, format: Option<TimeFormat>) -> TimeText {
        let fallback = if kind == ColumnType::Date { self.date_format.clone() } else { None };
        TimeText {
            format: format.or(fallback),
            assumed_zone: None,
            first_year: self.first_year,
            counting: self.epoch.map(|epoch| (epoch, self.epoch_unit.unwrap_or(epoch.usual_unit(kind)))),
        }
    }

    fn set_negatives(&mut self, value: &Node) -> Result<()> {
        self.has_trailing_minus = false;
        self.has_brackets = false;
        for form in items(value) {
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
    pub fn is_null_token(&self, text: &str) -> bool {
        self.notation.null_tokens.iter().any(|token| token == text)
    }

    /// A null token of the whole contract that this column's `enum` lists as a value.
    pub fn is_doubtful_null(&self, text: &str) -> bool {
        !self.notation.has_own_null_tokens && self.is_null_token(text) && self.lists(text)
    }
}

pub(crate) fn time_format(node: &Node) -> Result<TimeFormat> {
    TimeFormat::parse(node.text()?).map_err(|part| {
        unenforceable(node, format_args!("a date format with {part}"))
            .hint("use yyyy, yy, MM, MMM, dd, HH, hh, a, mm, ss, SSS and XXX, with other letters in single quotes")
    })
}

fn is_comma(value: &Node) -> Result<bool> {
    match value.text()? {
        "," => Ok(true),
        "." => Ok(false),
        _ => Err(value.error("this cannot be a decimal separator").hint("give ',' or '.'")),
    }
}

fn first_year(value: &Node) -> Result<i32> {
    match value.whole_number() {
        Ok(year @ 1000..=9900) => Ok(year as i32),
        _ => Err(value.error("expected a year of four digits here").hint("with 1950, 50 is 1950 and 49 is 2049")),
    }
}
