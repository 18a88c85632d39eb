//! A column of a contract: its type, its constraints, and how its values are read from text.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use arrow::array::Array;
use arrow::datatypes::{DataType, Field, TimeUnit};

use crate::bytes::BytesEncoding;
use crate::string_format::StringFormat;
use crate::time::TimeText;
use crate::{
    Cell, JsonSchema, JsonText, Notation, OverBudget, Pattern, Shape, Value, ValueSet, extremes,
    json_text, number,
};

/// The zone of a `timestamptz`, as Iceberg's Arrow types spell it.
pub const UTC: &str = "+00:00";

/// The reason why a value cannot be stored, as the rest of a sentence that begins with the value.
pub type ConversionError = Cow<'static, str>;

/// A column of a table, or a field that is nested in one.
#[derive(Debug, Clone)]
pub struct Column {
    pub name: String,
    /// The id by which a relationship may refer to the column.
    pub id: Option<String>,
    /// Another name by which a file may call the column.
    pub physical_name: Option<String>,
    pub description: Option<String>,
    pub kind: ColumnType,
    pub required: bool,
    pub unique: bool,
    /// The classifications of the column and of every field that is nested in it.
    pub classifications: Vec<String>,
    pub constraints: Vec<Constraint>,
    /// The `file:line` at which the contract declares the column.
    pub place: String,
    /// A struct's fields, a list's element, or a map's entry, which is a struct of its key and its
    /// value.
    pub children: Vec<Column>,
    pub shape: Shape,
    pub notation: Notation,
    pub(crate) time_text: TimeText,
    pub(crate) bytes_encoding: BytesEncoding,
    pub json_text: JsonText,
    /// The texts in the column's `enum` in a JSON Schema, which the schema itself enforces.
    pub(crate) listed_texts: Vec<String>,
    /// Whether a JSON Schema requires the column's key, in which case a null stands for JSON's null
    /// and not for absence.
    pub is_kept_as_null: bool,
}

/// The Iceberg type in which a column is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ColumnType {
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Date,
    Time,
    Timestamp,
    Timestamptz,
    /// These two count nanoseconds, and need Iceberg's format version 3.
    TimestampNs,
    TimestamptzNs,
    String,
    /// A UUID is text until it is stored, and again in queries, so whatever holds for a string
    /// holds for it too.
    Uuid,
    /// A value whose structure the contract leaves open. It is stored as a string.
    Json,
    Fixed(u16),
    Binary,
    Struct,
    List,
    Map,
}

/// The message for a value that fails a pattern, when the pattern itself may not be shown.
pub const DOES_NOT_MATCH: &str = "does not match its pattern";

/// A condition on each value of a column.
#[derive(Debug, Clone)]
pub struct Constraint {
    pub(crate) test: Test,
    /// The message for a value that fails the condition, as the rest of a sentence that begins with
    /// the value.
    pub breach: String,
}

/// The condition that a [`Constraint`] tests.
#[derive(Debug, Clone)]
pub(crate) enum Test {
    AtLeast(Value),
    Above(Value),
    AtMost(Value),
    Below(Value),
    MultipleOf(i128),
    /// The shortest decimal spelling of a float must be a multiple of the step. `step` is written
    /// without its decimal point, and has `places` decimal places.
    FloatMultipleOf {
        step: i128,
        places: u8,
    },
    MinLength(u64),
    MaxLength(u64),
    Matches(Pattern),
    InFormat(StringFormat),
    OneOf(ValueSet),
    Fits(JsonSchema),
}

impl Constraint {
    /// Returns a message to show instead of `breach` if that names a pattern or a bound, which
    /// would reveal what values the column has.
    pub fn masked_breach(&self) -> Option<&'static str> {
        match self.test {
            Test::Matches(_) => Some(DOES_NOT_MATCH),
            Test::AtLeast(_) | Test::Above(_) | Test::AtMost(_) | Test::Below(_) => {
                Some("is outside its range")
            }
            Test::MultipleOf(_)
            | Test::FloatMultipleOf { .. }
            | Test::MinLength(_)
            | Test::MaxLength(_)
            | Test::InFormat(_)
            | Test::OneOf(_)
            | Test::Fits(_) => None,
        }
    }

    /// Returns true if this is a bound on integers that the least and the greatest value of `array`
    /// both meet. It is a shortcut: false does not mean that any value fails.
    pub fn is_met_by_extremes(&self, array: &dyn Array) -> bool {
        let (Test::AtLeast(bound) | Test::Above(bound) | Test::AtMost(bound) | Test::Below(bound)) =
            &self.test
        else {
            return false;
        };
        if !matches!(bound, Value::Integer(_)) {
            return false;
        }
        let Ok(Some([min, max])) = extremes(array, |_| true) else {
            return false;
        };
        self.holds(min) && self.holds(max)
    }

    /// Returns whether checking a text costs more than looking it up among those that were checked
    /// before.
    pub fn is_costly(&self) -> bool {
        matches!(
            self.test,
            Test::Matches(_) | Test::InFormat(_) | Test::Fits(_)
        )
    }

    /// Checks a text as [`Constraint::holds`] does, but tells a breach from a pattern that ran out
    /// of budget.
    pub fn check_text(&self, text: &str) -> Result<bool, OverBudget> {
        match &self.test {
            Test::Matches(pattern) => pattern.matches(text),
            Test::Fits(schema) => match serde_json::from_str(text) {
                Ok(value) => schema.accepts(&value),
                Err(_) => Ok(false),
            },
            _ => Ok(self.holds(Cell::Text(text))),
        }
    }

    /// Returns whether a value meets the condition. A pattern that runs out of budget counts as not
    /// met.
    #[inline]
    pub fn holds(&self, cell: Cell<'_>) -> bool {
        match (&self.test, cell) {
            (Test::AtLeast(bound), _) => cell >= bound.as_cell(),
            (Test::Above(bound), _) => cell > bound.as_cell(),
            (Test::AtMost(bound), _) => cell <= bound.as_cell(),
            (Test::Below(bound), _) => cell < bound.as_cell(),
            (Test::MultipleOf(step), Cell::Integer(number)) => number % step == 0,
            (Test::FloatMultipleOf { step, places }, Cell::Float(float)) => {
                is_float_multiple(float, *step, *places)
            }
            (Test::MinLength(min), Cell::Text(text)) => text.chars().count() as u64 >= *min,
            (Test::MaxLength(max), Cell::Text(text)) => {
                // A text has no more characters than bytes, so most texts need not be counted.
                text.len() as u64 <= *max || text.chars().count() as u64 <= *max
            }
            (Test::MinLength(min), Cell::Bytes(bytes)) => bytes.len() as u64 >= *min,
            (Test::MaxLength(max), Cell::Bytes(bytes)) => bytes.len() as u64 <= *max,
            (Test::Fits(_) | Test::Matches(_), Cell::Text(text)) => {
                self.check_text(text) == Ok(true)
            }
            (Test::OneOf(values), _) => values.contains(cell),
            (Test::InFormat(format), Cell::Text(text)) => format.admits(text),
            _ => false,
        }
    }
}

/// Tests [`Test::FloatMultipleOf`].
fn is_float_multiple(float: f64, step: i128, places: u8) -> bool {
    let is_multiple = |written: String| {
        number::scaled(&written, places)
            .is_ok_and(|scaled| scaled.exact && scaled.floor % step == 0)
    };
    if is_multiple(float.to_string()) {
        return true;
    }

    // A 32-bit float has a shorter spelling than the 64-bit one of the same value.
    let narrowed = float as f32;
    f64::from(narrowed) == float && is_multiple(narrowed.to_string())
}

impl Column {
    pub(crate) fn new(name: &str, kind: ColumnType, place: String) -> Self {
        Self {
            name: name.to_owned(),
            id: None,
            physical_name: None,
            description: None,
            kind,
            required: false,
            unique: false,
            classifications: Vec::new(),
            constraints: Vec::new(),
            place,
            children: Vec::new(),
            shape: Shape::default(),
            notation: Notation::default(),
            time_text: TimeText::default(),
            bytes_encoding: BytesEncoding::default(),
            json_text: JsonText::default(),
            listed_texts: Vec::new(),
            is_kept_as_null: false,
        }
    }

    /// Builds the entry of a map, which is a struct of its key and its value.
    pub(crate) fn map_entry(key: Self, value: Self) -> Self {
        let entry = Self::new("entry", ColumnType::Struct, key.place.clone());
        Self {
            required: true,
            children: vec![
                Self {
                    required: true,
                    ..key
                },
                value,
            ],
            ..entry
        }
    }

    /// Returns the column's Arrow field in typed rows. Every field is nullable there, because a
    /// breach of `required` is reported as a finding. For the same reason, a map is a list of its
    /// entries.
    pub fn field(&self) -> Field {
        let kind = match (self.kind, self.children.first()) {
            (ColumnType::Struct, _) => {
                DataType::Struct(self.children.iter().map(Self::field).collect())
            }
            (_, Some(element)) => DataType::List(Arc::new(element.field())),
            (flat, None) => flat.arrow(),
        };
        Field::new(&self.name, kind, true)
    }

    /// Returns the name of the whole type, such as `list<struct<id: long>>`.
    pub fn type_name(&self) -> String {
        let inside = match (self.kind, self.children.first()) {
            (_, None) => return self.kind.to_string(),
            (ColumnType::Map, Some(entry)) => {
                Vec::from_iter(entry.children.iter().map(Self::type_name))
            }
            (ColumnType::List, Some(element)) => vec![element.type_name()],
            _ => Vec::from_iter(
                self.children
                    .iter()
                    .map(|field| format!("{}: {}", field.name, field.type_name())),
            ),
        };
        format!("{}<{}>", self.kind, inside.join(", "))
    }

    /// Returns the column itself, followed by every field that is nested in it.
    pub fn self_and_descendants(&self) -> Vec<&Self> {
        let mut columns = vec![self];
        for child in &self.children {
            columns.extend(child.self_and_descendants());
        }
        columns
    }

    /// Reads a value of a column of bytes. [`Column::read`] cannot, because its result borrows from
    /// the text.
    pub fn read_bytes(&self, text: &str) -> Result<Vec<u8>, ConversionError> {
        self.bytes_encoding.decode(text.trim_ascii())
    }

    /// Returns whether the contract says how the column's bytes are encoded as text.
    pub fn has_bytes_format(&self) -> bool {
        self.bytes_encoding != BytesEncoding::Unstated
    }

    /// Returns whether a zone is assumed for a timestamp that states none.
    pub fn has_default_zone(&self) -> bool {
        self.time_text.assumed_zone.is_some()
    }

    /// Reads a value in its standard spelling, whatever the column's `format`. The column's default
    /// zone still applies.
    pub fn read_standard<'a>(&self, text: &'a str) -> Result<Cell<'a>, ConversionError> {
        let iso = TimeText {
            assumed_zone: self.time_text.assumed_zone,
            ..TimeText::default()
        };
        self.kind.read_as(&iso, text)
    }

    /// Returns whether the column's `enum` has this text.
    pub fn enum_contains(&self, text: &str) -> bool {
        let lists_text = |constraint: &Constraint| match &constraint.test {
            Test::OneOf(values) => values.contains(Cell::Text(text)),
            _ => false,
        };
        self.constraints.iter().any(lists_text)
            || self.listed_texts.iter().any(|listed| listed == text)
    }

    /// Returns the epoch from which numbers in this column of dates or timestamps count, if the
    /// contract states one.
    pub fn epoch(&self) -> Option<crate::Epoch> {
        self.time_text.epoch.map(|(epoch, _)| epoch)
    }

    /// Returns whether the contract says how the column's dates or times are written.
    pub fn has_format(&self) -> bool {
        self.time_text.format.is_some()
    }

    /// Reads a value as this column's contract says it is written. The result is exact, or it is
    /// refused.
    #[inline]
    pub fn read<'a>(&self, text: &'a str) -> Result<Cell<'a>, ConversionError> {
        self.kind.read_as(&self.time_text, text)
    }
}

impl ColumnType {
    /// Reads a value in its standard spelling. The result is exact, or it is refused.
    pub fn read(self, text: &str) -> Result<Cell<'_>, ConversionError> {
        self.read_as(&TimeText::default(), text)
    }

    #[inline]
    pub(crate) fn read_as<'a>(
        self,
        time_text: &TimeText,
        text: &'a str,
    ) -> Result<Cell<'a>, ConversionError> {
        let trimmed = text.trim_ascii();
        Ok(match self {
            Self::String => Cell::Text(text),
            Self::Uuid if StringFormat::Uuid.admits(trimmed) => Cell::Text(trimmed),
            Self::Uuid => {
                return Err("is not a UUID like 53581432-6c55-4ba2-a65f-72344a91553a".into());
            }
            Self::Json => {
                json_text::validate(text)?;
                Cell::Text(text)
            }
            Self::Fixed(_) | Self::Binary | Self::Struct | Self::List | Self::Map => {
                return Err(format!("cannot stand for a value of type {self} here").into());
            }
            Self::Boolean => Cell::Integer(number::boolean(trimmed)?.into()),
            Self::Int => Cell::Integer(number::integer(trimmed, 32)?),
            Self::Long => Cell::Integer(number::integer(trimmed, 64)?),
            Self::Float => Cell::Float(number::float::<f32>(trimmed)?),
            Self::Double => Cell::Float(number::float::<f64>(trimmed)?),
            Self::Decimal { precision, scale } => {
                Cell::Integer(number::decimal(trimmed, precision, scale)?)
            }
            Self::Date => Cell::Integer(time_text.date(trimmed)?.into()),
            Self::Time => Cell::Integer(time_text.time(trimmed)?.into()),
            Self::Timestamp => Cell::Integer(time_text.local(trimmed)?.into()),
            Self::Timestamptz => Cell::Integer(time_text.instant(trimmed)?.into()),
            Self::TimestampNs => Cell::Integer(time_text.local_nanos(trimmed)?.into()),
            Self::TimestamptzNs => Cell::Integer(time_text.instant_nanos(trimmed)?.into()),
        })
    }

    /// Returns the Arrow type of a flat column. A nested type depends on its children, so use
    /// [`Column::field`] for it.
    pub fn arrow(self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int32,
            Self::Long => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal { precision, scale } => {
                DataType::Decimal128(precision, scale.cast_signed())
            }
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Timestamptz => DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())),
            Self::TimestampNs => DataType::Timestamp(TimeUnit::Nanosecond, None),
            Self::TimestamptzNs => DataType::Timestamp(TimeUnit::Nanosecond, Some(UTC.into())),
            Self::String | Self::Uuid | Self::Json => DataType::Utf8,
            Self::Fixed(_) | Self::Binary => DataType::Binary,
            Self::Struct | Self::List | Self::Map => DataType::Null,
        }
    }

    /// Returns the type that can hold every value of an Arrow type, such as the type of a computed
    /// column.
    pub fn from_arrow(arrow: &DataType) -> Option<Self> {
        Some(match arrow {
            DataType::Boolean => Self::Boolean,
            integer if integer.is_integer() => Self::Long,
            DataType::Float32 => Self::Float,
            DataType::Float64 => Self::Double,
            DataType::Decimal128(precision, scale) => Self::Decimal {
                precision: *precision,
                scale: (*scale).try_into().ok()?,
            },
            DataType::Date32 | DataType::Date64 => Self::Date,
            DataType::Time32(_) | DataType::Time64(_) => Self::Time,
            DataType::Timestamp(TimeUnit::Nanosecond, None) => Self::TimestampNs,
            DataType::Timestamp(TimeUnit::Nanosecond, Some(_)) => Self::TimestamptzNs,
            DataType::Timestamp(_, None) => Self::Timestamp,
            DataType::Timestamp(_, Some(_)) => Self::Timestamptz,
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => Self::String,
            _ => return None,
        })
    }

    pub fn is_nested(self) -> bool {
        matches!(self, Self::Struct | Self::List | Self::Map)
    }

    pub fn is_timestamp(self) -> bool {
        matches!(self, Self::Timestamp | Self::Timestamptz) || self.counts_nanoseconds()
    }

    pub fn counts_nanoseconds(self) -> bool {
        matches!(self, Self::TimestampNs | Self::TimestamptzNs)
    }

    pub fn is_bytes(self) -> bool {
        matches!(self, Self::Fixed(_) | Self::Binary)
    }

    pub fn is_numeric(self) -> bool {
        matches!(
            self,
            Self::Int | Self::Long | Self::Float | Self::Double | Self::Decimal { .. }
        )
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(f, "decimal({precision},{scale})"),
            Self::TimestampNs => f.write_str("timestamp_ns"),
            Self::TimestamptzNs => f.write_str("timestamptz_ns"),
            other => f.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}
