//! `logicalTypeOptions` as conditions on each value.

use icelock_site::yaml::Node;
use icelock_trust::{Result, text};

use super::physical::Physical;
use crate::column::Test;
use crate::contract::unenforceable;
use crate::number::{Scaled, scaled};
use crate::string_format::StringFormat;
use crate::time::TimeText;
use crate::{ColumnType, Constraint, Pattern, Value};

const RANGE_KEYS: &[&str] = &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "format"];

pub fn read(
    kind: ColumnType,
    physical: &Physical,
    options: Option<&Node>,
    time_text: &TimeText,
    zone: Option<chrono_tz::Tz>,
) -> Result<Vec<Constraint>> {
    let mut constraints = Vec::new();
    if let (ColumnType::String, true, &[length]) = (kind, physical.name.contains("char"), physical.sizes.as_slice()) {
        constraints.push(at_most_long(length));
    }
    match (kind, physical.name.as_str()) {
        (ColumnType::Int, "smallint" | "int2") => constraints.extend(within(-32_768, 32_767, "a smallint")),
        (ColumnType::Fixed(length), _) => constraints.extend(bytes_long(Some(length.into()), Some(length.into()))),
        (ColumnType::Binary, _) => constraints.extend(bytes_long(None, physical.sizes.first().copied())),
        // It is signed in some databases, and unsigned in others.
        (ColumnType::Int, "tinyint") => constraints.extend(within(-128, 255, "a tinyint")),
        _ => {}
    }
    let Some(options) = options else { return Ok(constraints) };
    match kind {
        ColumnType::Boolean => options.allow(&[])?,
        bytes if bytes.is_bytes() => {
            options.allow(&[&["minLength", "maxLength", "format"]])?;
            if let Some(format) =
                options.text_of("format")?.filter(|format| !["byte", "binary", "hex"].contains(format))
            {
                return Err(unenforceable(options, format_args!("the format `{format}` on bytes"))
                    .hint("use byte, for Base64, or hex"));
            }
            let length = |key| options.get(key).map(Node::whole_number).transpose();
            constraints.extend(bytes_long(length("minLength")?, length("maxLength")?));
        }
        ColumnType::String | ColumnType::Uuid | ColumnType::Json => {
            options.allow(&[&["minLength", "maxLength", "pattern", "format"]])?;
            constraints.extend(of_text(options)?);
        }
        number if number.is_numeric() => {
            options.allow(&[RANGE_KEYS, &["multipleOf"]])?;
            constraints.extend(range(options, |bound| number_bound(kind, bound))?);
            constraints.extend(options.get("multipleOf").map(|step| multiple_of(kind, step)).transpose()?);
            constraints
                .extend(options.get("format").map(|format| width(kind, format)).transpose()?.into_iter().flatten());
        }
        _ => {
            options.allow(&[RANGE_KEYS, &["timezone", "defaultTimezone"]])?;
            let iso = TimeText { assumed_zone: zone.or(Some(chrono_tz::UTC)), ..TimeText::default() };
            constraints.extend(range(options, |bound| {
                let written = bound.text()?;
                let cell = kind.read_as(time_text, written).or_else(|_| kind.read_as(&iso, written));
                Ok((cell.map_err(|misfit| bound.error(format!("{written:?} {misfit}")))?.to_value(), true))
            })?);
        }
    }
    Ok(constraints)
}

pub fn pattern(node: &Node) -> Result<Pattern> {
    Pattern::parse(node.text()?).map_err(|cause| {
        node.error(format!("this pattern is not a regular expression: {cause}")).hint("write it as ECMAScript does")
    })
}

fn of_text(options: &Node) -> Result<Vec<Constraint>> {
    let mut constraints = Vec::new();
    if let Some(node) = options.get("format") {
        let format: StringFormat = node.text()?.parse().map_err(|unknown| {
            unenforceable(node, format_args!("this string format: {unknown}")).hint("use a `pattern`")
        })?;
        constraints
            .push(Constraint { test: Test::InFormat(format), breach: format!("does not have the format {format}") });
    }
    if let Some(least) = options.get("minLength").map(Node::whole_number).transpose()? {
        let breach = format!("is shorter than {}", text::counted(least, "character"));
        constraints.push(Constraint { test: Test::MinLength(least), breach });
    }
    constraints.extend(options.get("maxLength").map(Node::whole_number).transpose()?.map(at_most_long));
    if let Some(pattern) = options.get("pattern").map(pattern).transpose()? {
        constraints.push(Constraint { breach: format!("does not match {pattern}"), test: Test::Matches(pattern) });
    }
    Ok(constraints)
}

fn bytes_long(least: Option<u64>, most: Option<u64>) -> impl Iterator<Item = Constraint> {
    let constraint = |test, relation, length| Constraint {
        test,
        breach: format!("is {relation} than {}", text::counted(length, "byte")),
    };
    let least = least.map(|least| constraint(Test::MinLength(least), "shorter", least));
    least.into_iter().chain(most.map(|most| constraint(Test::MaxLength(most), "longer", most)))
}

fn at_most_long(most: u64) -> Constraint {
    Constraint { test: Test::MaxLength(most), breach: format!("is longer than {}", text::counted(most, "character")) }
}

/// `read` gives a bound rounded down to the column's type, and whether that was exact.
fn range(options: &Node, read: impl Fn(&Node) -> Result<(Value, bool)>) -> Result<Vec<Constraint>> {
    let mut constraints = Vec::new();
    for (inclusive_key, exclusive_key, is_lower) in
        [("minimum", "exclusiveMinimum", true), ("maximum", "exclusiveMaximum", false)]
    {
        // In ODCS 3.0 the exclusive key is a flag on the inclusive one; from 3.1 it is a bound itself.
        let bounds = match options.get(exclusive_key).map(|node| (node, node.flag())) {
            Some((_, Ok(true))) => vec![(options.require(inclusive_key)?, true)],
            Some((node, Err(_))) => {
                options.get(inclusive_key).map(|node| (node, false)).into_iter().chain([(node, true)]).collect()
            }
            _ => options.get(inclusive_key).map(|node| (node, false)).into_iter().collect(),
        };
        for (node, exclusive) in bounds {
            let (bound, exact) = read(node)?;
            let test = match (is_lower, exclusive, exact) {
                (true, false, true) => Test::AtLeast(bound),
                (true, _, _) => Test::Above(bound),
                (false, true, true) => Test::Below(bound),
                (false, _, _) => Test::AtMost(bound),
            };
            let relation = match (is_lower, exclusive) {
                (true, false) => "below the minimum of",
                (true, true) => "not above",
                (false, false) => "above the maximum of",
                (false, true) => "not below",
            };
            constraints.push(Constraint { test, breach: format!("is {relation} {}", node.text()?) });
        }
    }
    Ok(constraints)
}

fn scale_of(kind: ColumnType) -> Option<u8> {
    match kind {
        ColumnType::Int | ColumnType::Long => Some(0),
        ColumnType::Decimal { scale, .. } => Some(scale),
        _ => None,
    }
}

fn number_bound(kind: ColumnType, node: &Node) -> Result<(Value, bool)> {
    let written = node.text()?;
    let bound = match (kind, scale_of(kind)) {
        (_, Some(scale)) => scaled(written, scale).ok().map(|bound| (Value::Whole(bound.floor), bound.exact)),
        // The bound is rounded as the values are, or `0.1` would be above a maximum of 0.1.
        (ColumnType::Float, _) => written.parse::<f32>().ok().map(|bound| (Value::Float(bound.into()), true)),
        _ => written.parse().ok().map(|bound| (Value::Float(bound), true)),
    };
    bound.ok_or_else(|| node.error(format!("{written:?} is not a number that can bound a column of type {kind}")))
}

fn multiple_of(kind: ColumnType, node: &Node) -> Result<Constraint> {
    let written = node.text()?;
    let breach = format!("is not a multiple of {written}");
    let is_exact = |places: &u8| scaled(written, *places).is_ok_and(|step| step.exact);
    let places = scale_of(kind).or_else(|| (0..=15).find(is_exact));
    match places.map(|places| (places, scaled(written, places))) {
        Some((_, Ok(Scaled { floor: step @ 1.., exact: true }))) if scale_of(kind).is_some() => {
            Ok(Constraint { test: Test::MultipleOf(step), breach })
        }
        Some((places, Ok(Scaled { floor: step @ 1.., exact: true }))) => {
            Ok(Constraint { test: Test::FloatMultipleOf { step, places }, breach })
        }
        _ => Err(unenforceable(node, format_args!("multipleOf {written} on a column of type {kind}"))
            .hint("use a positive step, and a physicalType such as decimal(15,2) that can hold it")),
    }
}

/// ODCS names number formats as Rust names its types. datacontract-cli passes OpenAPI's names on.
fn width(kind: ColumnType, node: &Node) -> Result<Vec<Constraint>> {
    let format = &match node.text()? {
        "float" => "f32".to_owned(),
        "double" => "f64".to_owned(),
        other => other.replacen("uint", "u", 1).replacen("int", "i", 1),
    };
    let bits =
        format.get(1..).and_then(|bits| bits.parse::<u32>().ok()).filter(|bits| [8, 16, 32, 64, 128].contains(bits));
    // No column holds more than 64 bits, so a wider format restricts only the sign.
    let (low, high) = match (format.chars().next(), bits.map(|bits| bits.min(64)), scale_of(kind)) {
        (Some('f'), Some(32 | 64), _) => return Ok(Vec::new()),
        (Some('i'), Some(bits), Some(0)) => (-(1 << (bits - 1)), (1 << (bits - 1)) - 1),
        (Some('u'), Some(bits), Some(0)) => (0, (1 << bits) - 1),
        _ => {
            return Err(unenforceable(node, format_args!("the format `{format}` on a column of type {kind}"))
                .hint("use i8 to i64 or u8 to u64 for integers, and f32 or f64 for other numbers"));
        }
    };
    Ok(within(low, high, &format!("the format {format}")).into())
}

pub fn within(low: i128, high: i128, what: &str) -> [Constraint; 2] {
    [Test::AtLeast(Value::Whole(low)), Test::AtMost(Value::Whole(high))]
        .map(|test| Constraint { test, breach: format!("does not fit {what}") })
}
