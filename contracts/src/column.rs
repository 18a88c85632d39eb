use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use arrow::array::Array;
use arrow::datatypes::{DataType, Field, TimeUnit};

use crate::bytes::BytesText;
use crate::string_format::StringFormat;
use crate::time::TimeText;
use crate::{
    Cell, JsonSchema, JsonText, Notation, OverBudget, Pattern, Shape, Value, ValueSet, extremes, json_text, number,
};

/// How Iceberg's Arrow types spell the zone of a `timestamptz`.
pub const UTC: &str = "+00:00";

/// Why a value cannot be stored, as the rest of a sentence that begins with the value.
pub type Misfit = Cow<'static, str>;

#[derive(Debug, Clone)]
pub struct Column {
    pub name: String,
    /// By which a relationship may refer to it.
    pub id: Option<String>,
    /// Another name by which a file may call it.
    pub physical_name: Option<String>,
    pub description: Option<String>,
    pub kind: ColumnType,
    pub required: bool,
    pub unique: bool,
    /// With those of all that is nested in it.
    pub classifications: Vec<String>,
    pub constraints: Vec<Constraint>,
    /// `file:line` in the contract.
    pub place: String,
    /// A struct's fields, a list's element, or a map's entry, which is a struct of its key and its value.
    pub children: Vec<Column>,
    pub shape: Shape,
    pub notation: Notation,
    pub(crate) time_text: TimeText,
    pub(crate) bytes_text: BytesText,
    pub json_text: JsonText,
    /// The `enum` of a JSON Schema, which the schema itself enforces.
    pub(crate) listed_texts: Vec<String>,
    /// A JSON Schema requires its key, so a null in it stands for JSON's null and not for absence.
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
    String,
    /// Text until it is stored, and again in queries, so that all that holds for a string holds for it.
    Uuid,
    /// A value whose structure the contract leaves open. It is stored as a string.
    Json,
    Fixed(u16),
    Binary,
    Struct,
    List,
    Map,
}

pub const DOES_NOT_MATCH: &str = "does not match its pattern";

/// A condition on each value of a column.
#[derive(Debug, Clone)]
pub struct Constraint {
    pub(crate) test: Test,
    /// What is said of a value that fails it.
    pub breach: String,
}

#[derive(Debug, Clone)]
pub(crate) enum Test {
    AtLeast(Value),
    Above(Value),
    AtMost(Value),
    Below(Value),
    MultipleOf(i128),
    /// Of a float, as it is written most briefly. The step is without its point.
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
    /// Stands for `breach` where that names a pattern or a bound, which tells what values the column has.
    pub fn masked_breach(&self) -> Option<&'static str> {
        match self.test {
            Test::Matches(_) => Some(DOES_NOT_MATCH),
            Test::AtLeast(_) | Test::Above(_) | Test::AtMost(_) | Test::Below(_) => Some("is outside its range"),
            _ => None,
        }
    }

    /// A quick yes, for a bound on whole numbers. A no says nothing.
    pub fn is_met_by_extremes(&self, array: &dyn Array) -> bool {
        use Test::{Above, AtLeast, AtMost, Below};
        matches!(
            self.test,
            AtLeast(Value::Whole(_)) | Above(Value::Whole(_)) | AtMost(Value::Whole(_)) | Below(Value::Whole(_))
        ) && extremes(array, |_| true)
            .is_ok_and(|ends| ends.is_some_and(|ends| ends.iter().all(|end| self.holds(*end))))
    }

    /// Whether judging a text costs more than looking it up among those that were judged before.
    pub fn is_costly(&self) -> bool {
        matches!(self.test, Test::Matches(_) | Test::InFormat(_) | Test::Fits(_))
    }

    /// Like [`Constraint::holds`], but tells a breach from a pattern that ran out of budget.
    pub fn judge(&self, text: &str) -> Result<bool, OverBudget> {
        match &self.test {
            Test::Matches(pattern) => pattern.matches(text),
            Test::Fits(schema) => serde_json::from_str(text).map_or(Ok(false), |value| schema.judge(&value)),
            _ => Ok(self.holds(Cell::Text(text))),
        }
    }

    #[inline]
    pub fn holds(&self, cell: Cell<'_>) -> bool {
        match (&self.test, cell) {
            (Test::AtLeast(bound), _) => cell >= bound.as_cell(),
            (Test::Above(bound), _) => cell > bound.as_cell(),
            (Test::AtMost(bound), _) => cell <= bound.as_cell(),
            (Test::Below(bound), _) => cell < bound.as_cell(),
            (Test::MultipleOf(step), Cell::Whole(number)) => number % step == 0,
            (Test::FloatMultipleOf { step, places }, Cell::Float(float)) => {
                // A 32-bit float has a shorter spelling than the 64-bit one of the same value.
                let is_multiple = |written: String| {
                    number::scaled(&written, *places).is_ok_and(|scaled| scaled.exact && scaled.floor % step == 0)
                };
                is_multiple(float.to_string())
                    || (f64::from(float as f32) == float && is_multiple((float as f32).to_string()))
            }
            (Test::MinLength(least), Cell::Text(text)) => text.chars().count() as u64 >= *least,
            (Test::MaxLength(most), Cell::Text(text)) => {
                text.len() as u64 <= *most || text.chars().count() as u64 <= *most
            }
            (Test::MinLength(least), Cell::Bytes(bytes)) => bytes.len() as u64 >= *least,
            (Test::MaxLength(most), Cell::Bytes(bytes)) => bytes.len() as u64 <= *most,
            (Test::Fits(_) | Test::Matches(_), Cell::Text(text)) => self.judge(text) == Ok(true),
            (Test::OneOf(values), _) => values.contains(cell),
            (Test::InFormat(format), Cell::Text(text)) => format.admits(text),
            _ => false,
        }
    }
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
            bytes_text: BytesText::default(),
            json_text: JsonText::default(),
            listed_texts: Vec::new(),
            is_kept_as_null: false,
        }
    }

    pub(crate) fn entry_of(key: Self, value: Self) -> Self {
        let entry = Self::new("entry", ColumnType::Struct, key.place.clone());
        Self { required: true, children: vec![Self { required: true, ..key }, value], ..entry }
    }

    /// As typed rows have it. Every field is nullable there, because `required` is reported as a finding,
    /// and so a map is a list of its entries.
    pub fn field(&self) -> Field {
        let kind = match (self.kind, self.children.first()) {
            (ColumnType::Struct, _) => DataType::Struct(self.children.iter().map(Self::field).collect()),
            (_, Some(element)) => DataType::List(Arc::new(element.field())),
            (flat, None) => flat.arrow(),
        };
        Field::new(&self.name, kind, true)
    }

    /// `list<struct<id: long>>`.
    pub fn type_name(&self) -> String {
        let inside = match (self.kind, self.children.first()) {
            (_, None) => return self.kind.to_string(),
            (ColumnType::Map, Some(entry)) => Vec::from_iter(entry.children.iter().map(Self::type_name)),
            (ColumnType::List, Some(element)) => vec![element.type_name()],
            _ => Vec::from_iter(self.children.iter().map(|field| format!("{}: {}", field.name, field.type_name()))),
        };
        format!("{}<{}>", self.kind, inside.join(", "))
    }

    /// Itself, and all that is nested in it.
    pub fn family(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.children.iter().flat_map(Self::family)).collect()
    }

    /// For a column of bytes, which [`Column::read`] cannot borrow from the text.
    pub fn read_bytes(&self, text: &str) -> Result<Vec<u8>, Misfit> {
        self.bytes_text.decode(text.trim_ascii())
    }

    pub fn has_bytes_format(&self) -> bool {
        self.bytes_text != BytesText::Unstated
    }

    pub fn has_default_zone(&self) -> bool {
        self.time_text.assumed_zone.is_some()
    }

    /// Like [`Column::read`], whatever the column's `format`.
    pub fn read_standard<'a>(&self, text: &'a str) -> Result<Cell<'a>, Misfit> {
        self.kind.read_as(&TimeText { assumed_zone: self.time_text.assumed_zone, ..TimeText::default() }, text)
    }

    /// Whether the column's `enum` has this text.
    pub fn lists(&self, text: &str) -> bool {
        let has_it = |constraint: &Constraint| match &constraint.test {
            Test::OneOf(values) => values.contains(Cell::Text(text)),
            _ => false,
        };
        self.constraints.iter().any(has_it) || self.listed_texts.iter().any(|listed| listed == text)
    }

    /// What the contract says that numbers in this column of dates or timestamps count from.
    pub fn epoch(&self) -> Option<crate::Epoch> {
        self.time_text.counting.map(|(epoch, _)| epoch)
    }

    /// Whether the contract says how its dates or times are written.
    pub fn has_format(&self) -> bool {
        self.time_text.format.is_some()
    }

    /// Reads a value as this column's contract says it is written. The result is exact, or it is refused.
    #[inline]
    pub fn read<'a>(&self, text: &'a str) -> Result<Cell<'a>, Misfit> {
        self.kind.read_as(&self.time_text, text)
    }
}

impl ColumnType {
    /// Reads a value in its standard spelling. The result is exact, or it is refused.
    pub fn read(self, text: &str) -> Result<Cell<'_>, Misfit> {
        self.read_as(&TimeText::default(), text)
    }

    #[inline]
    pub(crate) fn read_as<'a>(self, time_text: &TimeText, text: &'a str) -> Result<Cell<'a>, Misfit> {
        let trimmed = text.trim_ascii();
        Ok(match self {
            Self::String => Cell::Text(text),
            Self::Uuid if StringFormat::Uuid.admits(trimmed) => Cell::Text(trimmed),
            Self::Uuid => return Err("is not a UUID like 53581432-6c55-4ba2-a65f-72344a91553a".into()),
            Self::Json => json_text::require_sound(text).map(|()| Cell::Text(text))?,
            Self::Fixed(_) | Self::Binary | Self::Struct | Self::List | Self::Map => {
                return Err(format!("cannot stand for a value of type {self} here").into());
            }
            Self::Boolean => Cell::Whole(number::boolean(trimmed)?.into()),
            Self::Int => Cell::Whole(number::integer(trimmed, 32)?),
            Self::Long => Cell::Whole(number::integer(trimmed, 64)?),
            Self::Float => Cell::Float(number::float::<f32>(trimmed)?),
            Self::Double => Cell::Float(number::float::<f64>(trimmed)?),
            Self::Decimal { precision, scale } => Cell::Whole(number::decimal(trimmed, precision, scale)?),
            Self::Date => Cell::Whole(time_text.date(trimmed)?.into()),
            Self::Time => Cell::Whole(time_text.time(trimmed)?.into()),
            Self::Timestamp => Cell::Whole(time_text.local(trimmed)?.into()),
            Self::Timestamptz => Cell::Whole(time_text.instant(trimmed)?.into()),
        })
    }

    /// A nested type needs its children: see [`Column::field`].
    pub fn arrow(self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int32,
            Self::Long => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(precision, scale.cast_signed()),
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Timestamptz => DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())),
            Self::String | Self::Uuid | Self::Json => DataType::Utf8,
            Self::Fixed(_) | Self::Binary => DataType::Binary,
            Self::Struct | Self::List | Self::Map => DataType::Null,
        }
    }

    /// The type that holds every value of an Arrow type, as computed columns have them.
    pub fn holding(arrow: &DataType) -> Option<Self> {
        Some(match arrow {
            DataType::Boolean => Self::Boolean,
            integer if integer.is_integer() => Self::Long,
            DataType::Float32 => Self::Float,
            DataType::Float64 => Self::Double,
            DataType::Decimal128(precision, scale) => {
                Self::Decimal { precision: *precision, scale: (*scale).try_into().ok()? }
            }
            DataType::Date32 | DataType::Date64 => Self::Date,
            DataType::Time32(_) | DataType::Time64(_) => Self::Time,
            DataType::Timestamp(_, None) => Self::Timestamp,
            DataType::Timestamp(_, Some(_)) => Self::Timestamptz,
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => Self::String,
            _ => return None,
        })
    }

    pub fn is_nested(self) -> bool {
        matches!(self, Self::Struct | Self::List | Self::Map)
    }

    pub fn is_bytes(self) -> bool {
        matches!(self, Self::Fixed(_) | Self::Binary)
    }

    pub fn is_numeric(self) -> bool {
        matches!(self, Self::Int | Self::Long | Self::Float | Self::Double | Self::Decimal { .. })
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(f, "decimal({precision},{scale})"),
            other => f.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}
