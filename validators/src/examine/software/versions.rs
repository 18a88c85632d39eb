//! Compares versions as each packaging system does.

use std::cmp::Ordering;

/// A way of ordering versions.
#[derive(Clone, Copy)]
pub enum Scheme {
    Semver,
    Python,
    Debian,
}

impl Scheme {
    /// Returns the scheme of an ecosystem of OSV, if icelock knows it.
    pub fn of(ecosystem: &str) -> Option<Self> {
        match ecosystem {
            "crates.io" | "npm" | "Go" | "Hex" | "Pub" => Some(Self::Semver),
            "PyPI" => Some(Self::Python),
            "Debian" | "Ubuntu" => Some(Self::Debian),
            _ => None,
        }
    }

    /// Returns `None` if either is not a version in this scheme.
    pub fn compare(self, one: &str, other: &str) -> Option<Ordering> {
        match self {
            Self::Semver => {
                let parse =
                    |version: &str| semver::Version::parse(version.trim_start_matches('v')).ok();
                Some(parse(one)?.cmp_precedence(&parse(other)?))
            }
            Self::Python => {
                let parse = |version: &str| version.parse::<pep440_rs::Version>().ok();
                Some(parse(one)?.cmp(&parse(other)?))
            }
            Self::Debian => {
                let parts = debian_parts(one).into_iter().zip(debian_parts(other));
                let mut orders = parts.map(|(one, other)| compare_debian_part(one, other));
                Some(
                    orders
                        .find(|order| order.is_ne())
                        .unwrap_or(Ordering::Equal),
                )
            }
        }
    }
}

/// Returns the epoch, the upstream version and the revision.
fn debian_parts(version: &str) -> [&str; 3] {
    let (epoch, rest) = version.split_once(':').unwrap_or(("", version));
    let (upstream, revision) = rest.rsplit_once('-').unwrap_or((rest, ""));
    [epoch, upstream, revision]
}

/// Compares runs of other characters and runs of digits in turn, as Debian's policy describes.
fn compare_debian_part(mut one: &str, mut other: &str) -> Ordering {
    while !one.is_empty() || !other.is_empty() {
        let order = take_characters(&mut one).cmp(&take_characters(&mut other));
        let order = order.then(take_number(&mut one).cmp(&take_number(&mut other)));
        if order.is_ne() {
            return order;
        }
    }
    Ordering::Equal
}

/// Takes the characters before the next digit, and returns their ranks. A tilde sorts before even
/// the end of the run, and letters before other characters.
fn take_characters(part: &mut &str) -> Vec<i32> {
    let (run, rest) = part.split_at(
        part.find(|c: char| c.is_ascii_digit())
            .unwrap_or(part.len()),
    );
    *part = rest;
    let rank = |byte: u8| match byte {
        b'~' => -1,
        _ if byte.is_ascii_alphabetic() => i32::from(byte),
        _ => i32::from(byte) + 256,
    };
    run.bytes().map(rank).chain([0]).collect()
}

/// Takes the next digits, and returns them in a form that sorts by value however long they are.
fn take_number<'a>(part: &mut &'a str) -> (usize, &'a str) {
    let (run, rest) = part.split_at(
        part.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(part.len()),
    );
    *part = rest;
    let digits = run.trim_start_matches('0');
    (digits.len(), digits)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `dpkg --compare-versions` gives the same order.
    #[test]
    fn debian_versions_sort_as_dpkg_sorts_them() {
        let sorted = [
            "1.0~~",
            "1.0~rc1",
            "1.0",
            "1.0-1~deb12u1",
            "1.0-1",
            "1.0-1+deb12u2",
            "1.0-1+deb12u10",
            "1.0a",
            "1.0+dfsg",
            "1.0.1",
            "1.9",
            "1.10",
            "1:0.1",
        ];
        for (position, one) in sorted.iter().enumerate() {
            for (other_position, other) in sorted.iter().enumerate() {
                let order = Scheme::Debian.compare(one, other);
                assert_eq!(order, Some(position.cmp(&other_position)), "{one} {other}");
            }
        }
        assert_eq!(
            Scheme::Debian.compare("0:1.01-0", "1.1"),
            Some(Ordering::Equal)
        );
    }
}
