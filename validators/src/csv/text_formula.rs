//! Handles formulas such as `="00123"`, which exporters write so that a spreadsheet keeps a value's
//! leading zeros.

use std::borrow::Cow;

use icelock_contracts::{Column, ConversionError, TextFormulas};

use super::Table;

const AMBIGUOUS: &str = "is ambiguous: a spreadsheet would show only the text in its quotes. State \
     `textFormulas` as unwrap to store that, or as keep to store the whole";

/// Returns what a spreadsheet shows for the value, if the value is a formula that consists of one
/// quoted text.
#[inline]
pub fn text_in_formula(value: &str) -> Option<String> {
    let quoted = value.trim_ascii().strip_prefix("=\"")?.strip_suffix('"')?;
    if quoted.replace("\"\"", "").contains('"') {
        return None;
    }
    Some(quoted.replace("\"\"", "\""))
}

impl Table<'_> {
    /// Returns the text that a value stands for. The result is owned exactly if a formula was
    /// unwrapped.
    #[inline]
    pub(super) fn unwrap_formula<'t>(
        &self,
        value: &'t str,
        column: &Column,
    ) -> Result<Cow<'t, str>, ConversionError> {
        let Some(text) = text_in_formula(value) else {
            return Ok(value.into());
        };

        // A sheet's text, a database's export and an escaped release all hold their values as they
        // are.
        let reader = self.reader;
        let is_literal =
            reader.is_sheet() || reader.file.is_escaped || reader.contract.reading.preset.is_some();
        match column.notation.text_formulas {
            Some(TextFormulas::Unwrap) => Ok(text.into()),
            Some(TextFormulas::Keep) => Ok(value.into()),
            None if is_literal => Ok(value.into()),
            None => Err(AMBIGUOUS.into()),
        }
    }
}
