//! Reads a property's `logicalTypeOptions`, and the sizes of its physical type, as conditions on
//! each value.

use icelock_base::{Result, text};
use icelock_site::yaml::Node;

use super::physical::PhysicalType;
use super::whole_number_of;
use crate::column::Test;
use crate::contract::unenforceable;
use crate::number::{Scaled, scaled};
use crate::string_format::StringFormat;
use crate::time::TimeText;
use crate::{ColumnType, Constraint, Pattern, Value};

const RANGE_KEYS: &[&str] = &[
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "format",
];

/// A bound of a range, converted to the column's type.
struct Bound {
    /// The bound, rounded down to a value that the column can hold.
    value: Value,
    /// Whether the rounding lost nothing.
    is_exact: bool,
}

/// One end of a range.
#[derive(Clone, Copy)]
enum Side {
    Lower,
    Upper,
}

/// Whether a range includes its bound.
#[derive(Clone, Copy)]
enum Limit {
    Inclusive,
    Exclusive,
}

/// Reads all the constraints of a flat column. `default_zone` is the column's `defaultTimezone`.
pub fn read(
    kind: ColumnType,
    physical: &PhysicalType,
    options: Option<&Node>,
    time_text: &TimeText,
    default_zone: Option<chrono_tz::Tz>,
) -> Result<Vec<Constraint>> {
    let mut constraints = physical_constraints(kind, physical);
    let Some(options) = options else {
        return Ok(constraints);
    };
    match kind {
        ColumnType::Boolean => options.require_known_keys(&[])?,
        ColumnType::Fixed(_) | ColumnType::Binary => {
            constraints.extend(bytes_constraints(options)?)
        }
        ColumnType::String | ColumnType::Uuid | ColumnType::Json => {
            constraints.extend(text_constraints(options)?)
        }
        number if number.is_numeric() => constraints.extend(number_constraints(kind, options)?),
        _ => constraints.extend(time_constraints(kind, options, time_text, default_zone)?),
    }
    Ok(constraints)
}

/// Reads a regular expression from a contract.
pub fn pattern(node: &Node) -> Result<Pattern> {
    Pattern::parse(node.text()?).map_err(|cause| {
        node.error(format!("this pattern is not a regular expression: {cause}"))
            .hint("write it as ECMAScript does")
    })
}

/// Builds the constraints that an integer must lie from `low` to `high`. `what` names the type that
/// has this range.
pub fn integer_range(low: i128, high: i128, what: &str) -> [Constraint; 2] {
    [
        Test::AtLeast(Value::Integer(low)),
        Test::AtMost(Value::Integer(high)),
    ]
    .map(|test| Constraint {
        test,
        breach: format!("does not fit {what}"),
    })
}

/// Returns the limits that the physical type has and the column's type lacks, such as the length of
/// a `varchar(40)`.
fn physical_constraints(kind: ColumnType, physical: &PhysicalType) -> Vec<Constraint> {
    match (kind, physical.name.as_str(), physical.sizes.as_slice()) {
        (ColumnType::String, name, &[length]) if name.contains("char") => {
            vec![max_characters(length)]
        }
        (ColumnType::Int, "smallint" | "int2", _) => {
            integer_range(-32_768, 32_767, "a smallint").into()
        }
        // A tinyint is signed in some databases, and unsigned in others.
        (ColumnType::Int, "tinyint", _) => integer_range(-128, 255, "a tinyint").into(),
        (ColumnType::Fixed(length), _, _) => {
            vec![min_bytes(length.into()), max_bytes(length.into())]
        }
        (ColumnType::Binary, _, &[length, ..]) => vec![max_bytes(length)],
        _ => Vec::new(),
    }
}

fn bytes_constraints(options: &Node) -> Result<Vec<Constraint>> {
    options.require_known_keys(&[&["minLength", "maxLength", "format"]])?;
    if let Some(format) = options.text_of("format")?
        && !["byte", "binary", "hex"].contains(&format)
    {
        let what = format!("the format `{format}` on bytes");
        return Err(unenforceable(options, what).hint("use byte, for Base64, or hex"));
    }

    let mut constraints = Vec::new();
    if let Some(length) = whole_number_of(options, "minLength")? {
        constraints.push(min_bytes(length));
    }
    if let Some(length) = whole_number_of(options, "maxLength")? {
        constraints.push(max_bytes(length));
    }
    Ok(constraints)
}

fn text_constraints(options: &Node) -> Result<Vec<Constraint>> {
    options.require_known_keys(&[&["minLength", "maxLength", "pattern", "format"]])?;

    let mut constraints = Vec::new();
    if let Some(node) = options.get("format") {
        let format: StringFormat = node.text()?.parse().map_err(|unknown| {
            unenforceable(node, format_args!("this string format: {unknown}"))
                .hint("use a `pattern`")
        })?;
        let breach = format!("does not have the format {format}");
        constraints.push(Constraint {
            test: Test::InFormat(format),
            breach,
        });
    }
    if let Some(length) = whole_number_of(options, "minLength")? {
        constraints.push(min_characters(length));
    }
    if let Some(length) = whole_number_of(options, "maxLength")? {
        constraints.push(max_characters(length));
    }
    if let Some(node) = options.get("pattern") {
        let pattern = pattern(node)?;
        constraints.push(Constraint {
            breach: format!("does not match {pattern}"),
            test: Test::Matches(pattern),
        });
    }
    Ok(constraints)
}

fn number_constraints(kind: ColumnType, options: &Node) -> Result<Vec<Constraint>> {
    options.require_known_keys(&[RANGE_KEYS, &["multipleOf"]])?;

    let mut constraints = range_constraints(options, |bound| number_bound(kind, bound))?;
    if let Some(step) = options.get("multipleOf") {
        constraints.push(multiple_of(kind, step)?);
    }
    if let Some(format) = options.get("format") {
        constraints.extend(number_format_constraints(kind, format)?);
    }
    Ok(constraints)
}

/// Reads the range of a column of dates, times or timestamps. A bound may be written as the
/// column's values are, or in ISO 8601.
fn time_constraints(
    kind: ColumnType,
    options: &Node,
    time_text: &TimeText,
    default_zone: Option<chrono_tz::Tz>,
) -> Result<Vec<Constraint>> {
    options.require_known_keys(&[RANGE_KEYS, &["timezone", "defaultTimezone"]])?;

    let iso = TimeText {
        assumed_zone: Some(default_zone.unwrap_or(chrono_tz::UTC)),
        ..TimeText::default()
    };
    range_constraints(options, |bound| {
        let written = bound.text()?;
        match kind
            .read_as(time_text, written)
            .or_else(|_| kind.read_as(&iso, written))
        {
            Ok(cell) => Ok(Bound {
                value: cell.to_value(),
                is_exact: true,
            }),
            Err(problem) => Err(bound.error(format!("{written:?} {problem}"))),
        }
    })
}

fn min_bytes(length: u64) -> Constraint {
    Constraint {
        test: Test::MinLength(length),
        breach: format!("is shorter than {}", text::counted(length, "byte")),
    }
}

fn max_bytes(length: u64) -> Constraint {
    Constraint {
        test: Test::MaxLength(length),
        breach: format!("is longer than {}", text::counted(length, "byte")),
    }
}

fn min_characters(length: u64) -> Constraint {
    let breach = format!("is shorter than {}", text::counted(length, "character"));
    Constraint {
        test: Test::MinLength(length),
        breach,
    }
}

fn max_characters(length: u64) -> Constraint {
    let breach = format!("is longer than {}", text::counted(length, "character"));
    Constraint {
        test: Test::MaxLength(length),
        breach,
    }
}

/// Reads `minimum`, `maximum` and their exclusive forms. `read_bound` converts one bound to the
/// column's type.
fn range_constraints(
    options: &Node,
    read_bound: impl Fn(&Node) -> Result<Bound>,
) -> Result<Vec<Constraint>> {
    let mut constraints = Vec::new();
    for side in [Side::Lower, Side::Upper] {
        for (node, limit) in stated_bounds(options, side)? {
            let Bound { value, is_exact } = read_bound(node)?;
            // A bound that was rounded down lies just above `value`, so it is passed by the same
            // values whether it is inclusive or not.
            let test = match (side, limit) {
                (Side::Lower, Limit::Inclusive) if is_exact => Test::AtLeast(value),
                (Side::Lower, _) => Test::Above(value),
                (Side::Upper, Limit::Exclusive) if is_exact => Test::Below(value),
                (Side::Upper, _) => Test::AtMost(value),
            };
            let relation = match (side, limit) {
                (Side::Lower, Limit::Inclusive) => "below the minimum of",
                (Side::Lower, Limit::Exclusive) => "not above",
                (Side::Upper, Limit::Inclusive) => "above the maximum of",
                (Side::Upper, Limit::Exclusive) => "not below",
            };
            constraints.push(Constraint {
                test,
                breach: format!("is {relation} {}", node.text()?),
            });
        }
    }
    Ok(constraints)
}

/// Returns the bounds that `options` states for one end of a range. There may be an inclusive and
/// an exclusive one.
fn stated_bounds(options: &Node, side: Side) -> Result<Vec<(&Node, Limit)>> {
    let (inclusive_key, exclusive_key) = match side {
        Side::Lower => ("minimum", "exclusiveMinimum"),
        Side::Upper => ("maximum", "exclusiveMaximum"),
    };

    let mut bounds = Vec::new();
    if let Some(inclusive) = options.get(inclusive_key) {
        bounds.push((inclusive, Limit::Inclusive));
    }
    // In ODCS 3.0 the exclusive key is a flag on the inclusive one; from 3.1 it is a bound itself.
    if let Some(exclusive) = options.get(exclusive_key) {
        match exclusive.flag() {
            Ok(true) => return Ok(vec![(options.require(inclusive_key)?, Limit::Exclusive)]),
            Ok(false) => {}
            Err(_) => bounds.push((exclusive, Limit::Exclusive)),
        }
    }
    Ok(bounds)
}

/// Returns the number of decimal places of an integer or a decimal type, or `None` for any other
/// type.
fn scale_of(kind: ColumnType) -> Option<u8> {
    match kind {
        ColumnType::Int | ColumnType::Long => Some(0),
        ColumnType::Decimal { scale, .. } => Some(scale),
        _ => None,
    }
}

fn number_bound(kind: ColumnType, node: &Node) -> Result<Bound> {
    let written = node.text()?;
    let float_bound = |bound: f64| Bound {
        value: Value::Float(bound),
        is_exact: true,
    };
    let bound = if let Some(scale) = scale_of(kind) {
        scaled(written, scale).ok().map(|bound| Bound {
            value: Value::Integer(bound.floor),
            is_exact: bound.exact,
        })
    } else if kind == ColumnType::Float {
        // The bound is rounded as the values are, or `0.1` would be above a maximum of 0.1.
        written.parse::<f32>().ok().map(f64::from).map(float_bound)
    } else {
        written.parse::<f64>().ok().map(float_bound)
    };
    bound.ok_or_else(|| {
        node.error(format!(
            "{written:?} is not a number that can bound a column of type {kind}"
        ))
    })
}

fn multiple_of(kind: ColumnType, node: &Node) -> Result<Constraint> {
    let written = node.text()?;
    let Some(test) = multiple_test(kind, written) else {
        let what = format!("multipleOf {written} on a column of type {kind}");
        return Err(unenforceable(node, what).hint(
            "use a positive step, and a physicalType such as decimal(15,2) that can hold it",
        ));
    };
    Ok(Constraint {
        test,
        breach: format!("is not a multiple of {written}"),
    })
}

/// Returns the test for a step, or `None` if the step is not positive or the column's type cannot
/// hold it.
fn multiple_test(kind: ColumnType, written: &str) -> Option<Test> {
    if let Some(scale) = scale_of(kind) {
        return Some(Test::MultipleOf(exact_step(written, scale)?));
    }

    // A float has no scale, so the step is given the fewest decimal places that hold it.
    for places in 0..=15 {
        if let Some(step) = exact_step(written, places) {
            return Some(Test::FloatMultipleOf { step, places });
        }
    }
    None
}

/// Returns a step without its decimal point, if it is positive and so many places hold it exactly.
fn exact_step(written: &str, places: u8) -> Option<i128> {
    match scaled(written, places) {
        Ok(Scaled {
            floor: step @ 1..,
            exact: true,
        }) => Some(step),
        _ => None,
    }
}

/// Reads a number's `format`, such as `u8`, as the range that it can hold.
fn number_format_constraints(kind: ColumnType, node: &Node) -> Result<Vec<Constraint>> {
    // ODCS names number formats as Rust names its types, but datacontract-cli passes OpenAPI's
    // names on.
    let format = match node.text()? {
        "float" => "f32".to_owned(),
        "double" => "f64".to_owned(),
        other => other.replacen("uint", "u", 1).replacen("int", "i", 1),
    };
    let bits = match format.get(1..).map(str::parse::<u32>) {
        // No column holds more than 64 bits, so a wider format restricts only the sign.
        Some(Ok(bits @ (8 | 16 | 32 | 64 | 128))) => Some(bits.min(64)),
        _ => None,
    };

    let holds_integers = scale_of(kind) == Some(0);
    let (low, high) = match (format.chars().next(), bits) {
        (Some('f'), Some(32 | 64)) => return Ok(Vec::new()),
        (Some('i'), Some(bits)) if holds_integers => (-(1 << (bits - 1)), (1 << (bits - 1)) - 1),
        (Some('u'), Some(bits)) if holds_integers => (0, (1 << bits) - 1),
        _ => {
            let what = format!("the format `{format}` on a column of type {kind}");
            let hint = "use i8 to i64 or u8 to u64 for integers, and f32 or f64 for other numbers";
            return Err(unenforceable(node, what).hint(hint));
        }
    };
    Ok(integer_range(low, high, &format!("the format {format}")).into())
}
