//! Text to numbers, exactly or not at all.

use std::fmt::LowerExp;
use std::str::FromStr;

use crate::Misfit;

pub fn boolean(text: &str) -> Result<bool, Misfit> {
    let is_any = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_any(&["true", "t", "1", "yes", "y"]) {
        Ok(true)
    } else if is_any(&["false", "f", "0", "no", "n"]) {
        Ok(false)
    } else {
        Err("is not true or false".into())
    }
}

#[inline]
pub fn integer(text: &str, bits: u32) -> Result<i128, Misfit> {
    let limit = 1_i128 << (bits - 1);
    match scaled(text, 0) {
        Ok(Scaled { floor, exact: true }) if (-limit..limit).contains(&floor) => Ok(floor),
        Ok(Scaled { exact: false, .. }) | Err(NotScaled::NotANumber) => Err("is not an integer".into()),
        _ => Err(format!("does not fit in a {bits}-bit integer").into()),
    }
}

#[inline]
pub fn decimal(text: &str, precision: u8, scale: u8) -> Result<i128, Misfit> {
    match scaled(text, scale) {
        Ok(Scaled { floor, exact: true }) if floor.unsigned_abs() < 10_u128.pow(precision.into()) => Ok(floor),
        Ok(Scaled { exact: false, .. }) => {
            Err(format!("has more than {scale} decimal places, and would be rounded").into())
        }
        Err(NotScaled::NotANumber) => Err("is not a number".into()),
        _ => Err(format!("does not fit in decimal({precision},{scale})").into()),
    }
}

/// Accepts a text only if the stored number, printed to as many digits, gives the same digits back.
pub fn float<T: FromStr + LowerExp + Into<f64> + Copy>(text: &str) -> Result<f64, Misfit> {
    let stored: T = text.parse().map_err(|_| "is not a number")?;
    let value: f64 = stored.into();
    // What parses as a float but not as a numeral is `NaN` or `inf`, which say what they are.
    let Some(written) = Numeral::parse(text) else { return Ok(value) };
    let (bits, safe_digits) = if size_of::<T>() == 4 { (32, 6) } else { (64, 15) };
    if value.is_infinite() {
        return Err(format!("is too large for a {bits}-bit float").into());
    }
    if written.whole.len() + written.fraction.len() <= safe_digits && written.exponent == 0 {
        return Ok(value);
    }
    let rounded = || format!("would be rounded in a {bits}-bit float").into();
    let digits = written.significant();
    let gives_back = |printed: String| Numeral::parse(&printed).is_some_and(|printed| printed.significant() == digits);
    let places = digits.len().saturating_sub(1).min(800);
    // The zeros at the end of a whole number are digits too.
    let is_whole = written.fraction.is_empty() && written.exponent == 0;
    if is_whole {
        return if gives_back(format!("{value:.0}")) { Ok(value) } else { Err(rounded()) };
    }
    if gives_back(format!("{stored:e}")) || gives_back(format!("{stored:.places$e}")) {
        Ok(value)
    } else {
        Err(rounded())
    }
}

/// A number times a power of ten, rounded down.
#[derive(Debug, PartialEq)]
pub struct Scaled {
    pub floor: i128,
    pub exact: bool,
}

#[derive(Debug, PartialEq)]
pub enum NotScaled {
    NotANumber,
    TooLarge,
}

#[inline]
pub fn scaled(text: &str, scale: u8) -> Result<Scaled, NotScaled> {
    let numeral = Numeral::parse(text).ok_or(NotScaled::NotANumber)?;
    let kept = numeral.whole.len() as i64 + numeral.exponent + i64::from(scale);
    let count = (numeral.whole.len() + numeral.fraction.len()) as i64;
    let (mut magnitude, mut exact) = (0_i128, true);
    if (count..=18).contains(&kept) {
        // The common case fits 64 bits, where multiplying is several times faster.
        let short = numeral.digits().fold(0_u64, |sum, digit| sum * 10 + u64::from(digit));
        magnitude = (short * 10_u64.pow((kept - count) as u32)).into();
    } else {
        let shift = |sum: i128, digit: u8| sum.checked_mul(10)?.checked_add(digit.into());
        for (position, digit) in (0..).zip(numeral.digits()) {
            if position < kept {
                magnitude = shift(magnitude, digit).ok_or(NotScaled::TooLarge)?;
            } else {
                exact &= digit == 0;
            }
        }
        for _ in count..kept.min(count + 40) {
            magnitude = shift(magnitude, 0).ok_or(NotScaled::TooLarge)?;
        }
    }
    let floor = if numeral.negative { -magnitude - i128::from(!exact) } else { magnitude };
    Ok(Scaled { floor, exact })
}

struct Numeral<'a> {
    negative: bool,
    whole: &'a [u8],
    fraction: &'a [u8],
    exponent: i64,
}

impl<'a> Numeral<'a> {
    #[inline]
    fn parse(text: &'a str) -> Option<Self> {
        let leading_digits =
            |bytes: &'a [u8]| bytes.split_at(bytes.iter().take_while(|byte| byte.is_ascii_digit()).count());
        let (negative, rest) = match text.as_bytes() {
            [b'-', rest @ ..] => (true, rest),
            [b'+', rest @ ..] | rest => (false, rest),
        };
        let (whole, rest) = leading_digits(rest);
        let (fraction, rest) = rest.strip_prefix(b".").map_or((&[][..], rest), leading_digits);
        let exponent = match rest {
            [] => 0,
            [b'e' | b'E', exponent @ ..] => {
                let (sign, digits) = match exponent {
                    [b'-', digits @ ..] => (-1, digits),
                    [b'+', digits @ ..] | digits => (1, digits),
                };
                let (digits @ [_, ..], []) = leading_digits(digits) else { return None };
                sign * digits.iter().fold(0_i64, |sum, digit| (sum * 10 + i64::from(digit - b'0')).min(1 << 40))
            }
            _ => return None,
        };
        (!whole.is_empty() || !fraction.is_empty()).then_some(Self { negative, whole, fraction, exponent })
    }

    #[inline]
    fn digits(&self) -> impl Iterator<Item = u8> {
        self.whole.iter().chain(self.fraction).map(|digit| digit - b'0')
    }

    fn significant(&self) -> Vec<u8> {
        let mut digits: Vec<u8> = self.digits().skip_while(|digit| *digit == 0).collect();
        while digits.pop_if(|digit| *digit == 0).is_some() {}
        digits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_are_whole_and_in_range() {
        for (text, value) in [("2.0", 2), ("-007", -7), ("+5", 5), ("1e+05", 100_000), ("-2147483648", i32::MIN)] {
            assert_eq!(integer(text, 32), Ok(value.into()), "{text}");
        }
        for text in ["1.9", "", "-", ".", "5:17", "1 000", "0x10", "1e", "2147483648", "1e99999999999999999999", "١"] {
            assert!(integer(text, 32).is_err(), "{text}");
        }
        assert_eq!(integer("9223372036854775807", 64), Ok(i64::MAX.into()));
        assert!(integer("9223372036854775808", 64).is_err());
    }

    #[test]
    fn decimals_are_never_rounded() {
        for (text, value) in [("1.990", 199), ("-.5", -50), ("12e-2", 12), ("999.99", 99_999), ("0e99", 0)] {
            assert_eq!(decimal(text, 5, 2), Ok(value), "{text}");
        }
        for text in ["1.999", "1000", "1e-3", "NaN", "1,5"] {
            assert!(decimal(text, 5, 2).is_err(), "{text}");
        }
        assert_eq!(decimal(&"9".repeat(38), 38, 0), Ok(10_i128.pow(38) - 1));
        assert_eq!(scaled("-1.5", 0), Ok(Scaled { floor: -2, exact: false }));
    }

    #[test]
    fn floats_keep_every_digit_that_was_written() {
        for text in ["0.1", "0.10000000000000001", "0.30000000000000004", "1.5e300", "5e-324", "0e5", "-inf"] {
            assert_eq!(float::<f64>(text), Ok(text.parse().unwrap()), "{text}");
        }
        for text in ["1e999", "1e-999", "1e-99999999999", "9007199254740993", "0.12345678901234567890", "x"] {
            assert!(float::<f64>(text).is_err(), "{text}");
        }
        assert!(float::<f32>("16777217").is_err() && float::<f32>("123456790").is_err());
        assert_eq!(float::<f32>("0.1"), Ok(0.1_f32.into()));
    }
}
