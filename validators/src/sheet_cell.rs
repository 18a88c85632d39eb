//! How a sheet's cell that is not text stands in the CSV that is made of the sheet. Text is quoted there, and these are
//! bare.

/// It is white space, so that it counts as empty in a title or a blank row.
pub const COVERED: &str = "\u{c}";
pub const UNCALCULATED: &str = "#UNCALCULATED";
pub const TOO_FINE: &str = "#TOO-FINE";
pub const NO_DATE: &str = "#NO-DATE";
/// Follows a number that is shown through a format.
pub const FORMATTED: char = '~';
/// Follows the result of a formula that adds up cells above it.
pub const TOTAL: char = '=';

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SheetCell<'a> {
    /// With the leading zeros that its format gives it.
    Number(&'a str),
    FormattedNumber(&'a str),
    Total(&'a str),
    Boolean(&'a str),
    /// A date or a time, in ISO 8601.
    Moment(&'a str),
    /// It lies under a merged cell.
    Covered,
    /// An error such as `#DIV/0!`, or one of our own marks.
    Unusable(&'a str),
}

impl<'a> SheetCell<'a> {
    pub fn of(bare: &'a str) -> Self {
        match bare.as_bytes() {
            _ if bare == COVERED => Self::Covered,
            [b'#', ..] => Self::Unusable(bare),
            [b't' | b'f', ..] => Self::Boolean(bare),
            _ if let Some(total) = bare.strip_suffix(TOTAL) => Self::Total(total),
            _ if let Some(number) = bare.strip_suffix(FORMATTED) => Self::FormattedNumber(number),
            [_, rest @ ..] if rest.contains(&b'-') || rest.contains(&b':') => Self::Moment(bare),
            _ => Self::Number(bare),
        }
    }

    pub fn shown(self) -> &'a str {
        match self {
            Self::Number(text)
            | Self::FormattedNumber(text)
            | Self::Total(text)
            | Self::Boolean(text)
            | Self::Moment(text) => text,
            Self::Unusable(UNCALCULATED | TOO_FINE | NO_DATE) | Self::Covered => "",
            Self::Unusable(error) => error,
        }
    }
}
