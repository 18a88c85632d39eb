//! Defines how cells that are not text are written in the CSV that is made of a sheet. Text is
//! quoted there, and all other cells are unquoted.

/// The marker of a cell that lies under a merged cell. It is white space, so that it counts as
/// empty in a title or a blank row.
pub const COVERED: &str = "\u{c}";
/// The marker of a formula that has no stored result.
pub const UNCALCULATED: &str = "#UNCALCULATED";
/// The marker of a time that is finer than the millisecond that a sheet holds.
pub const TOO_FINE: &str = "#TOO-FINE";
/// The marker of a date that cannot be converted, such as one before March 1900, which spreadsheets
/// count differently.
pub const NO_DATE: &str = "#NO-DATE";
/// The suffix of a number that is shown through a format.
pub const FORMATTED: char = '~';
/// The suffix of the result of a formula that adds up cells above it.
pub const TOTAL: char = '=';

/// A sheet's cell that is not text.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SheetCell<'a> {
    /// A number, with the leading zeros that its format gives it.
    Number(&'a str),
    FormattedNumber(&'a str),
    Total(&'a str),
    Boolean(&'a str),
    /// A date or a time, in ISO 8601.
    Moment(&'a str),
    /// A cell that lies under a merged cell.
    Covered,
    /// An error such as `#DIV/0!`, or one of our own markers.
    Unusable(&'a str),
}

impl<'a> SheetCell<'a> {
    /// Interprets an unquoted field.
    pub fn parse(bare: &'a str) -> Self {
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

    /// Returns the cell's text without any of our markers.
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
