use std::collections::HashSet;
use std::fmt::Write as _;

use unicode_normalization::UnicodeNormalization;

use crate::{Check, Checksum, Finding, Signed, bag, text};

pub const MANIFEST_SUFFIX: &str = ".sha256";
/// Follows the manifest's whole name.
pub const SIGNATURE_SUFFIX: &str = ".sig";
/// The first is ours; the second is minisign's default.
pub const SIGNATURE_SUFFIXES: [&str; 2] = [SIGNATURE_SUFFIX, ".minisig"];
/// Of the file that makes a delivery a whole table.
pub const TABLE_SUFFIX: &str = ".icelock-table.json";
const FORMAT: u64 = 1;

/// What `sha256sum` prints, under header comments.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Manifest {
    pub headers: Headers,
    pub files: Vec<Listed>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Headers {
    pub feed: Option<String>,
    pub sequence: Option<u64>,
    pub label: Option<String>,
    pub rows: Option<u64>,
    /// Values in its CSV files are escaped by [`crate::formula::escape`].
    pub is_escaped: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listed {
    /// Relative to the manifest, inside its folder, in Unicode normal form C.
    pub name: String,
    pub checksum: Checksum,
    /// Otherwise it is only scanned and kept.
    pub holds_rows: bool,
}

/// What a file's name says about the manifest that it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ManifestName<'a> {
    /// Manifests in one folder with the same stem list the same delivery, in several algorithms.
    pub stem: &'a str,
    /// Lowest for the algorithm that is preferred.
    pub rank: usize,
    pub is_bag: bool,
}

impl Listed {
    pub fn new(name: String, checksum: Checksum) -> Self {
        Self { holds_rows: !Self::is_attachment(&name), name, checksum }
    }

    /// Attachments are scanned and kept, but hold no rows.
    pub fn is_attachment(name: &str) -> bool {
        name.ends_with(".provenance.json")
            || name.ends_with(TABLE_SUFFIX)
            || bag::is_tag_file(name.rsplit('/').next().unwrap_or(name))
    }
}

impl<'a> ManifestName<'a> {
    pub fn of(file_name: &'a str) -> Option<Self> {
        let algorithms = ["sha256", "sha512", "sha384", "sha224", "sha1", "md5"];
        let rank = |algorithm: &str| algorithms.iter().position(|known| known.eq_ignore_ascii_case(algorithm));
        let bare = file_name.strip_suffix(".txt").unwrap_or(file_name);
        let (stem, algorithm) = match (bare.strip_prefix("tagmanifest-"), bare.strip_suffix("SUMS")) {
            (Some(algorithm), _) => ("/bag", algorithm),
            (_, Some(algorithm)) => ("/sums", algorithm),
            _ => file_name.rsplit_once('.')?,
        };
        Some(Self { stem, rank: rank(algorithm)?, is_bag: stem == "/bag" })
    }

    pub fn is_accepted_algorithm(self) -> bool {
        self.rank < 2
    }
}

/// File systems differ in how they store accents, so names are compared in one normal form.
pub fn normal_name(name: &str) -> String {
    if name.is_ascii() { name.to_owned() } else { name.nfc().collect() }
}

impl Manifest {
    /// Takes [`Signed`] bytes, so that this parser never sees unauthenticated ones.
    pub fn parse(signed: &Signed) -> Result<Self, Box<Finding>> {
        let refusal = |problem: String| {
            Finding::error(Check::Checksum, problem)
                .hint("write the manifest with `icelock pack`, or with `sha256sum` under `# Feed:`, `# Sequence:` and `# Label:` lines")
        };
        let content =
            decode(signed.message()).ok_or_else(|| refusal("the manifest is not UTF-8 or UTF-16 text".into()))?;
        let (mut manifest, mut names) = (Self::default(), HashSet::new());
        for (line, number) in content.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
            let read = match line.strip_prefix('#') {
                Some(comment) => manifest.headers.read(comment),
                None => listed(line).and_then(|file| {
                    if !names.insert(file.name.clone()) {
                        return Err(format!("{:?} is listed twice", text::clipped(&file.name)));
                    }
                    manifest.files.push(file);
                    Ok(())
                }),
            };
            read.map_err(|problem| refusal(problem).on_line(number))?;
        }
        if manifest.files.is_empty() {
            return Err(refusal("the manifest lists no file".into()).into());
        }
        Ok(manifest)
    }

    pub fn to_text(&self) -> String {
        let Headers { feed, sequence, label, rows, is_escaped } = self.headers.clone();
        let number = |number: Option<u64>| number.map(|number| number.to_string());
        let mut out = String::new();
        let escaping = is_escaped.then(|| crate::formula::SCHEME.to_owned());
        for (name, value) in [
            ("Feed", feed),
            ("Sequence", number(sequence)),
            ("Label", label),
            ("Rows", number(rows)),
            ("Escaping", escaping),
        ] {
            if let Some(value) = value {
                let _ = writeln!(out, "# {name}: {value}");
            }
        }
        for file in &self.files {
            let escaped = file.name.replace('\\', "\\\\").replace('\n', "\\n").replace('\r', "\\r");
            let mark = if escaped == file.name { "" } else { "\\" };
            let _ = writeln!(out, "{mark}{}  {escaped}", file.checksum.hex());
        }
        out
    }
}

impl Headers {
    /// A comment that is not one of our headers is just a comment.
    fn read(&mut self, comment: &str) -> Result<(), String> {
        comment.split_once(':').map_or(Ok(()), |(name, value)| self.set(name.trim(), value.trim()))
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let number = || {
            let digits = value.bytes().all(|byte| byte.is_ascii_digit());
            let number = value.parse::<u64>().ok().filter(|number| digits && *number < 1 << 53);
            number.ok_or_else(|| format!("{name} is {:?}, which is not a whole number", text::clipped(value)))
        };
        let repeated = match name.to_lowercase().as_str() {
            "feed" => self.feed.replace(value.to_owned()).is_some(),
            "sequence" => self.sequence.replace(number()?).is_some(),
            "label" => self.label.replace(value.to_owned()).is_some(),
            "rows" => self.rows.replace(number()?).is_some(),
            "escaping" if value == crate::formula::SCHEME => std::mem::replace(&mut self.is_escaped, true),
            "manifest-format" if number()? > FORMAT => {
                return Err(format!("the manifest has format version {value}, and this icelock reads up to {FORMAT}"));
            }
            _ => false,
        };
        if repeated { Err(format!("the {name} header stands twice")) } else { Ok(()) }
    }
}

/// PowerShell's `>` writes UTF-16.
pub(crate) fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>().ok(),
        _ => None,
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}

fn listed(line: &str) -> Result<Listed, String> {
    let unreadable = || "this line is not a SHA-256 or SHA-512 digest and a file name".to_owned();
    let (escaped, line) = line.strip_prefix('\\').map_or((false, line), |rest| (true, rest));
    let tags = ["SHA256", "SHA2-256", "SHA512", "SHA2-512", "SHA1", "MD5"];
    let tagged = tags.iter().find_map(|tag| line.strip_prefix(tag)?.trim_start_matches(' ').strip_prefix('('));
    let (hex, name) = match tagged {
        Some(tagged) => {
            let (name, hex) = tagged.rsplit_once('=').ok_or_else(unreadable)?;
            (hex.trim(), name.trim_end().strip_suffix(')').ok_or_else(unreadable)?)
        }
        None => {
            let (hex, name) = line.split_once([' ', '\t']).ok_or_else(unreadable)?;
            (hex, name.strip_prefix([' ', '*']).unwrap_or(name))
        }
    };
    let checksum = Checksum::from_hex(hex)
        .map_err(|weak| weak.map_or_else(unreadable, |weak| format!("this digest is {weak}")))?;
    let name = if escaped { unescape(name).ok_or_else(unreadable)? } else { name.to_owned() };
    Ok(Listed::new(name_inside(&name)?, checksum))
}

/// A relative name in its one spelling, provided that it stays inside its folder.
pub fn name_inside(name: &str) -> Result<String, String> {
    let parts: Vec<&str> = name.split('/').filter(|part| *part != ".").collect();
    if parts.is_empty() || parts.iter().any(|part| part.is_empty() || *part == ".." || part.contains('\0')) {
        return Err(format!("{:?} is not a file inside the manifest's folder", text::clipped(name)));
    }
    Ok(normal_name(&parts.join("/")))
}

fn unescape(name: &str) -> Option<String> {
    let (mut plain, mut chars) = (String::new(), name.chars());
    while let Some(c) = chars.next() {
        plain.push(match c {
            '\\' => match chars.next()? {
                '\\' => '\\',
                'n' => '\n',
                'r' => '\r',
                _ => return None,
            },
            other => other,
        });
    }
    Some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Digest, Namespace, SecretKey};

    fn parse(bytes: impl Into<Vec<u8>>) -> Result<Manifest, Box<Finding>> {
        let bytes = bytes.into();
        let signature = SecretKey::generate().unwrap().sign(Namespace::Manifest, &bytes).unwrap();
        Manifest::parse(&Signed::verify(Namespace::Manifest, bytes, signature.as_bytes()).unwrap())
    }

    #[test]
    fn every_usual_spelling_gives_the_same_manifest() {
        let hex = Digest::of("x").hex();
        let plain = format!("# Feed: f\n# Sequence: 7\n{hex}  é b.csv\n");
        let expected = parse(plain.clone()).unwrap();
        assert_eq!(expected.files, [Listed::new("é b.csv".into(), Checksum::Sha256(Digest::of("x")))]);
        assert_eq!(expected.to_text(), plain);
        for line in [
            format!("{}  é b.csv\r", hex.to_uppercase()),
            format!("{hex} é b.csv"),
            format!("{hex} *./é b.csv"),
            format!("SHA256 (é b.csv) = {hex}"),
            format!("{hex}  e\u{301} b.csv"),
        ] {
            assert_eq!(parse(format!("\u{feff}#feed:f\n# a note\n\n# SEQUENCE: 007\n{line}\n")).unwrap(), expected);
        }
        let utf16: Vec<u8> = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(parse(utf16).unwrap(), expected);
    }

    #[test]
    fn any_manifest_survives_a_round_trip() {
        let mut random = fastrand::Rng::with_seed(3);
        let pieces = ["a", "é", " ", "*", "#", "\\", "\\n", "\n", "\r", "\t", "(", ") = ", "x/y", "SHA256 ("];
        for _ in 0..300 {
            let files = Vec::from_iter((0..random.usize(1..5)).map(|number| {
                let name: String = (0..random.usize(..6)).map(|_| random.choice(pieces).unwrap()).collect();
                let checksum = match random.bool() {
                    true => Checksum::Sha256(Digest::of(&name)),
                    false => Checksum::Sha512([random.u8(..); 64]),
                };
                Listed::new(format!("{name}{number}"), checksum)
            }));
            let headers = Headers {
                feed: random.bool().then(|| "a.feed".into()),
                sequence: random.bool().then(|| random.u64(..1 << 53)),
                label: random.bool().then(|| "TLP:AMBER//X".into()),
                rows: random.bool().then(|| random.u64(..1000)),
                is_escaped: random.bool(),
            };
            let manifest = Manifest { headers, files };
            let text = if random.bool() { manifest.to_text() } else { manifest.to_text().replace('\n', "\r\n") };
            assert_eq!(parse(text).unwrap(), manifest);
        }
    }

    #[test]
    fn one_bad_line_refuses_the_manifest() {
        let hex = Digest::of("x").hex();
        for line in [
            format!("{hex}  ../up.csv"),
            format!("{hex}  /etc/passwd"),
            format!("{hex}  good.csv"),
            format!("{}  short.csv", &hex[1..]),
            "# Sequence: -1".to_owned(),
            "# Feed: other".to_owned(),
            "# Manifest-Format: 2".to_owned(),
        ] {
            let refusal = parse(format!("# Feed: f\n{hex}  good.csv\n{line}\n")).unwrap_err();
            assert_eq!(refusal.line, Some(3), "{line}");
        }
    }
}
