use std::collections::HashSet;
use std::fmt::Write as _;

use unicode_normalization::UnicodeNormalization;

use crate::{Check, Digest, Finding, Signed, text};

pub const MANIFEST_SUFFIX: &str = ".sha256";
/// Follows the manifest's whole name.
pub const SIGNATURE_SUFFIX: &str = ".sig";
/// The first is ours; the second is minisign's default.
pub const SIGNATURE_SUFFIXES: [&str; 2] = [SIGNATURE_SUFFIX, ".minisig"];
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
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listed {
    /// Relative to the manifest, inside its folder, in Unicode normal form C.
    pub name: String,
    pub digest: Digest,
}

impl Listed {
    /// Attachments are scanned and kept, but hold no rows.
    pub fn is_attachment(name: &str) -> bool {
        name.ends_with(".provenance.json")
    }
}

/// File systems differ in how they store accents, so names are compared in one normal form.
pub fn normal_name(name: &str) -> String {
    name.nfc().collect()
}

impl Manifest {
    pub fn is_name_of_one(file_name: &str) -> bool {
        file_name.ends_with(MANIFEST_SUFFIX) || ["SHA256SUMS", "SHA256SUMS.txt"].contains(&file_name)
    }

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
        let Headers { feed, sequence, label, rows } = self.headers.clone();
        let number = |number: Option<u64>| number.map(|number| number.to_string());
        let mut out = String::new();
        for (name, value) in [("Feed", feed), ("Sequence", number(sequence)), ("Label", label), ("Rows", number(rows))]
        {
            if let Some(value) = value {
                let _ = writeln!(out, "# {name}: {value}");
            }
        }
        for file in &self.files {
            let escaped = file.name.replace('\\', "\\\\").replace('\n', "\\n").replace('\r', "\\r");
            let mark = if escaped == file.name { "" } else { "\\" };
            let _ = writeln!(out, "{mark}{}  {escaped}", file.digest.hex());
        }
        out
    }
}

impl Headers {
    /// A comment that is not one of our headers is just a comment.
    fn read(&mut self, comment: &str) -> Result<(), String> {
        let Some((name, value)) = comment.split_once(':') else { return Ok(()) };
        let (name, value) = (name.trim(), value.trim());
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
            "manifest-format" if number()? > FORMAT => {
                return Err(format!("the manifest has format version {value}, and this icelock reads up to {FORMAT}"));
            }
            _ => false,
        };
        if repeated { Err(format!("the {name} header stands twice")) } else { Ok(()) }
    }
}

/// PowerShell's `>` writes UTF-16.
fn decode(bytes: &[u8]) -> Option<String> {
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
    let unreadable = || "this line is not a SHA-256 digest and a file name".to_owned();
    let (escaped, line) = line.strip_prefix('\\').map_or((false, line), |rest| (true, rest));
    let (hex, name) = match line.strip_prefix("SHA256 (").or_else(|| line.strip_prefix("SHA256(")) {
        Some(tagged) => {
            let (name, hex) = tagged.rsplit_once('=').ok_or_else(unreadable)?;
            (hex.trim(), name.trim_end().strip_suffix(')').ok_or_else(unreadable)?)
        }
        None => {
            let (hex, name) = line.split_once([' ', '\t']).ok_or_else(unreadable)?;
            (hex, name.strip_prefix([' ', '*']).unwrap_or(name))
        }
    };
    let digest =
        Digest::from_hex(hex).ok_or_else(|| match (hex.len(), hex.bytes().all(|byte| byte.is_ascii_hexdigit())) {
            (32, true) => "this digest is MD5, which can be forged".to_owned(),
            (40, true) => "this digest is SHA-1, which can be forged".to_owned(),
            _ => unreadable(),
        })?;
    let name = if escaped { unescape(name).ok_or_else(unreadable)? } else { name.to_owned() };
    let parts: Vec<&str> = name.split('/').filter(|part| *part != ".").collect();
    if parts.is_empty() || parts.iter().any(|part| part.is_empty() || *part == ".." || part.contains('\0')) {
        return Err(format!("{:?} is not a file inside the manifest's folder", text::clipped(&name)));
    }
    Ok(Listed { name: normal_name(&parts.join("/")), digest })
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
    use crate::{Namespace, SecretKey};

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
        assert_eq!(expected.files, [Listed { name: "é b.csv".into(), digest: Digest::of("x") }]);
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
    fn awkward_names_survive_a_round_trip() {
        let files = vec![Listed { name: "a\\b\nc".into(), digest: Digest::of("x") }];
        let manifest = Manifest { files, ..Manifest::default() };
        assert_eq!(parse(manifest.to_text()).unwrap(), manifest);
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
