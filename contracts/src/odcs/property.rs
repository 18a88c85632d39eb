//! An ODCS property as a column of one Iceberg type.

use icelock_site::yaml::Node;
use icelock_trust::{Result, text};

use super::rules::value_set;
use super::{ELEMENT_KEYS, constraints, refuse_relationships, unenforceable};
use crate::column::Test;
use crate::time::{TimeFormat, TimeText};
use crate::{Column, ColumnType, Constraint};

const PROPERTY_KEYS: &[&str] = &[
    "primaryKey",
    "primaryKeyPosition",
    "logicalTypeOptions",
    "required",
    "unique",
    "partitioned",
    "partitionKeyPosition",
    "classification",
    "encryptedName",
    "transformSourceObjects",
    "transformLogic",
    "transformDescription",
    "examples",
    "criticalDataElement",
    "items",
    "enum",
];
const LOGICAL_TYPES: [&str; 7] = ["string", "integer", "number", "boolean", "date", "timestamp", "time"];

/// A `physicalType` such as `decimal(15,2)` or `VARCHAR(40)`.
#[derive(Default)]
pub struct Physical {
    pub name: String,
    pub sizes: Vec<u64>,
}

pub fn read(node: &Node, date_format: Option<&TimeFormat>) -> Result<Column> {
    node.allow(&[ELEMENT_KEYS, PROPERTY_KEYS])?;
    refuse_relationships(node)?;
    let name = node.require("name")?.text()?;
    let physical = node.text_of("physicalType")?.map(Physical::parse).unwrap_or_default();
    let options = node.get("logicalTypeOptions");
    let option = |key| options.and_then(|options| options.get(key));
    let zone_is_written = option("timezone").map(Node::flag).transpose()? == Some(true);

    let mut kind = kind(node, name, &physical, option("format").map(Node::text).transpose()?)?;
    match kind {
        ColumnType::Timestamp if zone_is_written => kind = ColumnType::Timestamptz,
        ColumnType::Time if zone_is_written => {
            return Err(
                unenforceable(node, "a time of day with a zone").hint("send a timestamp, or a time without a zone")
            );
        }
        _ => {}
    }
    let mut time_text = TimeText::default();
    if matches!(kind, ColumnType::Date | ColumnType::Time | ColumnType::Timestamp | ColumnType::Timestamptz) {
        let fallback = date_format.filter(|_| kind == ColumnType::Date).cloned();
        time_text.format = option("format").map(time_format).transpose()?.or(fallback);
    }
    let zone = option("defaultTimezone").map(time_zone).transpose()?;
    // `timezone: true` promises a zone in every value, so none is assumed for one that lacks it.
    time_text.assumed_zone = zone.filter(|_| !zone_is_written);

    let mut column = Column {
        name: name.to_owned(),
        physical_name: node.text_of("physicalName")?.map(str::to_owned),
        description: node.text_of("description")?.map(str::to_owned),
        required: node.flag_of("required")? == Some(true) || node.flag_of("primaryKey")? == Some(true),
        unique: node.flag_of("unique")? == Some(true),
        classification: node.text_of("classification")?.map(str::to_owned),
        constraints: constraints::read(kind, &physical, options, &time_text, zone)?,
        place: node.place(),
        kind,
        time_text,
    };
    if let Some(values) = node.get("enum").map(|list| value_set(list, &column)).transpose()? {
        let breach = format!("is not one of the {} allowed values", values.count());
        column.constraints.push(Constraint { test: Test::OneOf(values), breach });
    }
    Ok(column)
}

pub fn time_format(node: &Node) -> Result<TimeFormat> {
    TimeFormat::parse(node.text()?).map_err(|part| {
        unenforceable(node, format_args!("a date format with {part}"))
            .hint("use yyyy, MM, MMM, dd, HH, hh, a, mm, ss, SSS and XXX, with other letters in single quotes")
    })
}

fn time_zone(node: &Node) -> Result<chrono_tz::Tz> {
    let name = node.text()?;
    name.parse()
        .map_err(|_| node.error(format!("{name:?} is not a time zone")).hint("use a name such as Europe/Berlin"))
}

fn kind(node: &Node, name: &str, physical: &Physical, format: Option<&str>) -> Result<ColumnType> {
    use ColumnType::{Boolean, Date, Decimal, Double, Float, Int, Long, String, Time, Timestamp, Timestamptz};
    let logical = node.text_of("logicalType")?;
    if matches!(logical, Some("object" | "array")) || node.get("properties").or(node.get("items")).is_some() {
        return Err(unenforceable(node, format_args!("the nested column {name}")).hint("flatten it into plain columns"));
    }
    let stored = physical
        .kind()
        .map_err(|problem| node.error(problem).hint("write it like decimal(15,2), with at most 38 digits"))?;
    Ok(match (logical, stored) {
        (None, Some(kind))
        | (Some("integer"), Some(kind @ (Int | Long | Decimal { scale: 0, .. })))
        | (Some("number"), Some(kind @ (Int | Long | Float | Double | Decimal { .. })))
        // ODCS 3.0 has no logical type for timestamps and times but `date`.
        | (Some("date"), Some(kind @ (Time | Timestamp | Timestamptz)))
        | (Some("timestamp"), Some(kind @ Timestamptz)) => kind,
        (Some("string"), _) => String,
        (Some("integer"), _) if matches!(format, Some("i8" | "i16" | "i32" | "u8" | "u16")) => Int,
        (Some("integer"), _) => Long,
        (Some("number"), _) if format == Some("f32") => Float,
        (Some("number"), _) => Double,
        (Some("boolean"), _) => Boolean,
        (Some("date"), _) => Date,
        (Some("timestamp"), _) => Timestamp,
        (Some("time"), _) => Time,
        (Some(unknown), _) => {
            return Err(node.error(format!("`{unknown}` is not a logicalType")).hint(text::suggest(unknown, LOGICAL_TYPES)));
        }
        (None, None) => {
            let hint = format!("give it a logicalType: {}", text::list(LOGICAL_TYPES));
            return Err(node.error(format!("the column {name} has no type that icelock knows")).hint(hint));
        }
    })
}

impl Physical {
    fn parse(written: &str) -> Self {
        let written = written.to_lowercase();
        let mut pieces = written.split(['(', ')', '[', ']']);
        let (before, sizes, after) = (pieces.next(), pieces.next(), pieces.next());
        let words = before.into_iter().chain(after).flat_map(str::split_whitespace);
        Self {
            name: words.collect::<Vec<_>>().join(" "),
            sizes: sizes
                .unwrap_or_default()
                .split(',')
                .filter(|size| !size.is_empty())
                .map(|size| size.trim().parse().unwrap_or(u64::MAX))
                .collect(),
        }
    }

    /// `None` for a name that only the sender's database knows; the logical type then decides.
    fn kind(&self) -> Result<Option<ColumnType>, String> {
        Ok(Some(match (self.name.as_str(), self.sizes.as_slice()) {
            ("decimal" | "numeric" | "number", &[precision, ref scale @ ..]) => {
                let scale = scale.first().copied().unwrap_or(0);
                if !(1..=38).contains(&precision) || scale > precision {
                    return Err(format!("a table cannot hold a {} of this precision and scale", self.name));
                }
                ColumnType::Decimal { precision: precision as u8, scale: scale as u8 }
            }
            ("tinyint" | "smallint" | "int2" | "int" | "int4" | "int32" | "integer" | "serial", _) => ColumnType::Int,
            ("bigint" | "long" | "int8" | "int64" | "bigserial", _) => ColumnType::Long,
            ("float", []) | ("real" | "float4" | "float32", _) => ColumnType::Float,
            ("float" | "double" | "double precision" | "float8" | "float64", _) => ColumnType::Double,
            ("bool" | "boolean", _) => ColumnType::Boolean,
            ("date", _) => ColumnType::Date,
            ("time", _) => ColumnType::Time,
            ("timestamp" | "datetime" | "timestamp_ntz" | "timestamp without time zone", _) => ColumnType::Timestamp,
            ("timestamptz" | "timestamp_tz" | "timestamp_ltz" | "timestamp with time zone", _) => {
                ColumnType::Timestamptz
            }
            ("string" | "text" | "char" | "varchar" | "nchar" | "nvarchar" | "varchar2" | "character varying", _) => {
                ColumnType::String
            }
            _ => return Ok(None),
        }))
    }
}
