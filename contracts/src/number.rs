//! Converts text to numbers and booleans, exactly or not at all.

use std::fmt::LowerExp;
use std::str::FromStr;

use crate::ConversionError;

pub fn boolean(text: &str) -> Result<bool, ConversionError> {
    let is_any = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_any(&["true", "t", "1", "yes", "y"]) {
        Ok(true)
    } else if is_any(&["false", "f", "0", "no", "n"]) {
        Ok(false)
    } else {
        Err("is not true or false".into())
    }
}

/// Reads a signed integer that must fit in `bits` bits.
#[inline]
pub fn integer(text: &str, bits: u32) -> Result<i128, ConversionError> {
    let limit = 1_i128 << (bits - 1);
    match scaled(text, 0) {
        Ok(Scaled { floor, exact: true }) if (-limit..limit).contains(&floor) => Ok(floor),
        Ok(Scaled { exact: false, .. }) | Err(NotScaled::NotANumber) => {
            Err("is not an integer".into())
        }
        _ => Err(format!("does not fit in a {bits}-bit integer").into()),
    }
}

/// Reads a decimal, and returns its digits without the decimal point.
#[inline]
pub fn decimal(text: &str, precision: u8, scale: u8) -> Result<i128, ConversionError> {
    match scaled(text, scale) {
        Ok(Scaled { floor, exact: true })
            if floor.unsigned_abs() < 10_u128.pow(precision.into()) =>
        {
            Ok(floor)
        }
        Ok(Scaled { exact: false, .. }) => {
            Err(format!("has more than {scale} decimal places, and would be rounded").into())
        }
        Err(NotScaled::NotANumber) => Err("is not a number".into()),
        _ => Err(format!("does not fit in decimal({precision},{scale})").into()),
    }
}

/// Reads a float of type `T`. The text is accepted only if the stored number, printed to as many
/// digits, gives the same digits back.
pub fn float<T: FromStr + LowerExp + Into<f64> + Copy>(text: &str) -> Result<f64, ConversionError> {
    let stored: T = text.parse().map_err(|_| "is not a number")?;
    let value: f64 = stored.into();
    // A text that parses as a float but not as a numeral is `NaN` or `inf`, and those have no
    // digits to lose.
    let Some(written) = Numeral::parse(text) else {
        return Ok(value);
    };

    let (bits, safe_digits) = if size_of::<T>() == 4 {
        (32, 6)
    } else {
        (64, 15)
    };
    if value.is_infinite() {
        return Err(format!("is too large for a {bits}-bit float").into());
    }
    if written.digit_count() <= safe_digits && written.exponent == 0 {
        return Ok(value);
    }

    let digits = written.significant_digits();
    let has_same_digits = |printed: String| {
        Numeral::parse(&printed).is_some_and(|printed| printed.significant_digits() == digits)
    };
    let is_integer = written.fraction.is_empty() && written.exponent == 0;
    let round_trips = if is_integer {
        // The zeros at the end of an integer are digits too.
        has_same_digits(format!("{value:.0}"))
    } else {
        let places = digits.len().saturating_sub(1).min(800);
        has_same_digits(format!("{stored:e}")) || has_same_digits(format!("{stored:.places$e}"))
    };
    if !round_trips {
        return Err(format!("would be rounded in a {bits}-bit float").into());
    }
    Ok(value)
}

/// A number times a power of ten, rounded down.
#[derive(Debug, PartialEq)]
pub struct Scaled {
    pub floor: i128,
    /// Whether the rounding lost nothing.
    pub exact: bool,
}

/// The reason why [`scaled`] has no result.
#[derive(Debug, PartialEq)]
pub enum NotScaled {
    NotANumber,
    TooLarge,
}

/// Reads a number, multiplies it by ten to the power of `scale`, and rounds it down to an integer.
#[inline]
pub fn scaled(text: &str, scale: u8) -> Result<Scaled, NotScaled> {
    let numeral = Numeral::parse(text).ok_or(NotScaled::NotANumber)?;
    // This is the number of digits that stand before the decimal point once the number is scaled.
    let result_digits = numeral.integer.len() as i64 + numeral.exponent + i64::from(scale);
    let written_digits = numeral.digit_count() as i64;

    let mut magnitude = 0_i128;
    let mut exact = true;
    if (written_digits..=18).contains(&result_digits) {
        // The common case fits 64 bits, where multiplying is several times faster.
        let unscaled = numeral
            .digits()
            .fold(0_u64, |sum, digit| sum * 10 + u64::from(digit));
        magnitude = (unscaled * 10_u64.pow((result_digits - written_digits) as u32)).into();
    } else {
        let append_digit = |sum: i128, digit: u8| sum.checked_mul(10)?.checked_add(digit.into());
        for (position, digit) in (0..).zip(numeral.digits()) {
            if position < result_digits {
                magnitude = append_digit(magnitude, digit).ok_or(NotScaled::TooLarge)?;
            } else {
                exact &= digit == 0;
            }
        }
        // Forty more zeros overflow any number but zero, so a huge exponent needs no more than
        // that.
        for _ in written_digits..result_digits.min(written_digits + 40) {
            magnitude = append_digit(magnitude, 0).ok_or(NotScaled::TooLarge)?;
        }
    }

    let floor = if numeral.negative {
        -magnitude - i128::from(!exact)
    } else {
        magnitude
    };
    Ok(Scaled { floor, exact })
}

/// The parts of a number as it is written, such as `-12.50e3`.
struct Numeral<'a> {
    negative: bool,
    /// The ASCII digits before the decimal point.
    integer: &'a [u8],
    /// The ASCII digits after the decimal point.
    fraction: &'a [u8],
    exponent: i64,
}

impl<'a> Numeral<'a> {
    #[inline]
    fn parse(text: &'a str) -> Option<Self> {
        let (negative, rest) = split_sign(text.as_bytes());
        let (integer, rest) = split_digits(rest);
        let (fraction, rest) = match rest.strip_prefix(b".") {
            Some(after_point) => split_digits(after_point),
            None => (&[][..], rest),
        };
        let exponent = match rest {
            [] => 0,
            [b'e' | b'E', exponent @ ..] => parse_exponent(exponent)?,
            _ => return None,
        };

        if integer.is_empty() && fraction.is_empty() {
            return None;
        }
        Some(Self {
            negative,
            integer,
            fraction,
            exponent,
        })
    }

    #[inline]
    fn digit_count(&self) -> usize {
        self.integer.len() + self.fraction.len()
    }

    /// Returns the value of each digit, before and after the decimal point.
    #[inline]
    fn digits(&self) -> impl Iterator<Item = u8> {
        self.integer
            .iter()
            .chain(self.fraction)
            .map(|digit| digit - b'0')
    }

    /// Returns the digits without the zeros at either end.
    fn significant_digits(&self) -> Vec<u8> {
        let mut digits: Vec<u8> = self.digits().skip_while(|digit| *digit == 0).collect();
        while digits.last() == Some(&0) {
            digits.pop();
        }
        digits
    }
}

/// Reads what follows the `e` of a number. A huge exponent is capped, so that sums with it cannot
/// overflow.
#[inline]
fn parse_exponent(bytes: &[u8]) -> Option<i64> {
    let (negative, unsigned) = split_sign(bytes);
    let (digits, rest) = split_digits(unsigned);
    if digits.is_empty() || !rest.is_empty() {
        return None;
    }
    let magnitude = digits.iter().fold(0_i64, |sum, digit| {
        (sum * 10 + i64::from(digit - b'0')).min(1 << 40)
    });
    Some(if negative { -magnitude } else { magnitude })
}

/// Returns whether the bytes begin with a minus sign, and what follows the sign if there is one.
#[inline]
fn split_sign(bytes: &[u8]) -> (bool, &[u8]) {
    match bytes {
        [b'-', rest @ ..] => (true, rest),
        [b'+', rest @ ..] | rest => (false, rest),
    }
}

/// Splits the bytes into their leading ASCII digits and the rest.
#[inline]
pub fn split_digits(bytes: &[u8]) -> (&[u8], &[u8]) {
    let count = bytes
        .iter()
        .take_while(|byte| byte.is_ascii_digit())
        .count();
    bytes.split_at(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_are_whole_and_in_range() {
        for (text, value) in [
            ("2.0", 2),
            ("-007", -7),
            ("+5", 5),
            ("1e+05", 100_000),
            ("-2147483648", i32::MIN),
        ] {
            assert_eq!(integer(text, 32), Ok(value.into()), "{text}");
        }
        for text in [
            "1.9",
            "",
            "-",
            ".",
            "5:17",
            "1 000",
            "0x10",
            "1e",
            "2147483648",
            "1e99999999999999999999",
            "١",
        ] {
            assert!(integer(text, 32).is_err(), "{text}");
        }
        assert_eq!(integer("9223372036854775807", 64), Ok(i64::MAX.into()));
        assert!(integer("9223372036854775808", 64).is_err());
    }

    #[test]
    fn decimals_are_never_rounded() {
        for (text, value) in [
            ("1.990", 199),
            ("-.5", -50),
            ("12e-2", 12),
            ("999.99", 99_999),
            ("0e99", 0),
        ] {
            assert_eq!(decimal(text, 5, 2), Ok(value), "{text}");
        }
        for text in ["1.999", "1000", "1e-3", "NaN", "1,5"] {
            assert!(decimal(text, 5, 2).is_err(), "{text}");
        }
        assert_eq!(decimal(&"9".repeat(38), 38, 0), Ok(10_i128.pow(38) - 1));
        assert_eq!(
            scaled("-1.5", 0),
            Ok(Scaled {
                floor: -2,
                exact: false
            })
        );
    }

    #[test]
    fn floats_keep_every_digit_that_was_written() {
        for text in [
            "0.1",
            "0.10000000000000001",
            "0.30000000000000004",
            "1.5e300",
            "5e-324",
            "0e5",
            "-inf",
        ] {
            assert_eq!(float::<f64>(text), Ok(text.parse().unwrap()), "{text}");
        }
        for text in [
            "1e999",
            "1e-999",
            "1e-99999999999",
            "9007199254740993",
            "0.12345678901234567890",
            "x",
        ] {
            assert!(float::<f64>(text).is_err(), "{text}");
        }
        assert!(float::<f32>("16777217").is_err() && float::<f32>("123456790").is_err());
        assert_eq!(float::<f32>("0.1"), Ok(0.1_f32.into()));
    }
}
