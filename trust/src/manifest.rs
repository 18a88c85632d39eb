//! Reads and writes manifests: the signed lists of a delivery's or a release's files, with their
//! digests.

use std::collections::HashSet;
use std::fmt::Write as _;

use icelock_base::{Check, Digest, FileDigest, Finding, text};
use unicode_normalization::UnicodeNormalization;

use crate::{Checksum, Signed, bag};

pub const MANIFEST_SUFFIX: &str = ".sha256";
/// A signature's name is the manifest's whole name followed by this.
pub const SIGNATURE_SUFFIX: &str = ".sig";
/// The suffixes that a signature may have. The first is ours, and the others are those of
/// minisign, of GnuPG's armour and of CMS.
pub const SIGNATURE_SUFFIXES: [&str; 4] = [SIGNATURE_SUFFIX, ".minisig", ".asc", ".p7s"];
/// The suffix of the file that makes a delivery a whole table.
pub const TABLE_SUFFIX: &str = ".icelock-table.json";

/// The newest version of the manifest format that this icelock reads.
const FORMAT_VERSION: u64 = 2;
/// A number in a header must be less than this.
const HEADER_NUMBER_LIMIT: u64 = 1 << 53;
/// The algorithms that a manifest's name can state, in order of preference.
const ALGORITHMS: [&str; 6] = ["sha256", "sha512", "sha384", "sha224", "sha1", "md5"];
/// The number of algorithms, from the start of [`ALGORITHMS`], that icelock accepts.
const ACCEPTED_ALGORITHMS: usize = 2;
/// The stem of names such as `tagmanifest-sha256.txt`. No file's own stem can equal it, because it
/// has a slash.
const BAG_STEM: &str = "/bag";
/// The stem of names such as `SHA256SUMS`.
const SUMS_STEM: &str = "/sums";

/// A list of files with their digests. As text, it is what `sha256sum` prints, under comments that
/// hold the headers.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Manifest {
    pub headers: Headers,
    pub files: Vec<ListedFile>,
}

/// What a manifest states about its files as a whole.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Headers {
    pub feed: Option<String>,
    pub sequence: Option<u64>,
    pub label: Option<String>,
    pub rows: Option<u64>,
    /// Whether the values in the CSV files are escaped by [`icelock_base::formula::escape`].
    pub is_escaped: bool,
    /// The number of discs over which the files are spread. The site waits for all of them.
    pub discs: Option<u64>,
    pub joined: Vec<JoinedFile>,
}

/// A file that travels in parts. Those are the listed files whose names begin with its own and
/// `.part`, in the order of their names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JoinedFile {
    pub name: String,
    /// The SHA-256 of the whole file.
    pub digest: Digest,
}

impl JoinedFile {
    pub fn has_part(&self, name: &str) -> bool {
        name.strip_prefix(&self.name)
            .is_some_and(|rest| rest.starts_with(".part"))
    }

    fn parse(line: &str) -> Result<Self, String> {
        match parse_file_line(line) {
            Ok(ListedFile {
                name,
                checksum: Checksum::Sha256(digest),
                ..
            }) => Ok(Self { name, digest }),
            _ => Err("Join must have a SHA-256 digest and the name of the whole file".to_owned()),
        }
    }
}

/// A file that a manifest lists.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ListedFile {
    /// The file's path relative to the manifest. It stays inside the manifest's folder, and is in
    /// Unicode normal form C.
    pub name: String,
    pub checksum: Checksum,
    /// Whether the file holds rows. A file that does not is only scanned and kept.
    pub holds_rows: bool,
}

/// What the name of a manifest's file says about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ManifestName<'a> {
    /// Manifests in one folder with the same stem list the same delivery, in several algorithms.
    pub stem: &'a str,
    /// The algorithm's place in the order of preference, where 0 is the most preferred.
    pub rank: usize,
    /// Whether it is the tag manifest of a BagIt bag.
    pub is_bag: bool,
}

/// Returns a name without the suffix of a signature, or as it is if it has none.
pub fn without_signature_suffix(name: &str) -> &str {
    SIGNATURE_SUFFIXES
        .iter()
        .find_map(|suffix| name.strip_suffix(suffix))
        .unwrap_or(name)
}

impl From<&FileDigest> for ListedFile {
    fn from(file: &FileDigest) -> Self {
        Self::new(file.name.clone(), Checksum::Sha256(file.digest))
    }
}

impl ListedFile {
    /// Lists a file, which is taken to hold rows unless its name is that of an attachment.
    pub fn new(name: String, checksum: Checksum) -> Self {
        let holds_rows = !Self::is_attachment(&name);
        Self {
            name,
            checksum,
            holds_rows,
        }
    }

    /// Returns whether a name is that of an attachment. Attachments are scanned and kept, but hold
    /// no rows.
    pub fn is_attachment(name: &str) -> bool {
        let file_name = name.rsplit('/').next().unwrap_or(name);
        name.ends_with(".provenance.json")
            || name.ends_with(TABLE_SUFFIX)
            || bag::is_tag_file(file_name)
    }
}

impl<'a> ManifestName<'a> {
    /// Reads a name such as `january.sha256`, `SHA256SUMS` or `tagmanifest-sha256.txt`. Returns
    /// `None` if it is not the name of a manifest.
    pub fn of(file_name: &'a str) -> Option<Self> {
        let without_txt = file_name.strip_suffix(".txt").unwrap_or(file_name);
        let (stem, algorithm) = if let Some(algorithm) = without_txt.strip_prefix("tagmanifest-") {
            (BAG_STEM, algorithm)
        } else if let Some(algorithm) = without_txt.strip_suffix("SUMS") {
            (SUMS_STEM, algorithm)
        } else {
            file_name.rsplit_once('.')?
        };

        let rank = ALGORITHMS
            .iter()
            .position(|known| known.eq_ignore_ascii_case(algorithm))?;
        Some(Self {
            stem,
            rank,
            is_bag: stem == BAG_STEM,
        })
    }

    /// Returns whether the algorithm is SHA-256 or SHA-512.
    pub fn is_accepted_algorithm(self) -> bool {
        self.rank < ACCEPTED_ALGORITHMS
    }
}

/// Returns a name in Unicode normal form C. File systems differ in how they store accents, so names
/// are compared in this one form.
pub fn normalised_name(name: &str) -> String {
    if name.is_ascii() {
        name.to_owned()
    } else {
        name.nfc().collect()
    }
}

impl Manifest {
    /// Parses a manifest. It takes [`Signed`] bytes, so that the parser never sees unauthenticated
    /// ones.
    pub fn parse(signed: &Signed) -> Result<Self, Box<Finding>> {
        let Some(content) = decode(signed.message()) else {
            return Err(Box::new(refusal(
                "the manifest is not UTF-8 or UTF-16 text",
            )));
        };

        let mut manifest = Self::default();
        let mut listed_names = HashSet::new();
        for (line, number) in content.lines().zip(1..) {
            if line.trim().is_empty() {
                continue;
            }
            manifest
                .add_line(line, &mut listed_names)
                .map_err(|problem| refusal(&problem).on_line(number))?;
        }

        if manifest.files.is_empty() {
            return Err(Box::new(refusal("the manifest lists no file")));
        }
        Ok(manifest)
    }

    /// Adds the header or the file that one line states. `listed_names` holds the names of the
    /// files so far.
    fn add_line(&mut self, line: &str, listed_names: &mut HashSet<String>) -> Result<(), String> {
        if let Some(comment) = line.strip_prefix('#') {
            return self.headers.read_comment(comment);
        }

        let file = parse_file_line(line)?;
        if !listed_names.insert(file.name.clone()) {
            return Err(format!("{:?} is listed twice", text::clipped(&file.name)));
        }
        self.files.push(file);
        Ok(())
    }

    /// Writes the manifest in the form that `sha256sum --check` reads.
    pub fn to_text(&self) -> String {
        let mut out = String::new();

        let Headers {
            feed,
            sequence,
            label,
            rows,
            is_escaped,
            discs,
            joined,
        } = &self.headers;
        // An icelock that knows nothing of parts must not take each for a file.
        if discs.is_some() || !joined.is_empty() {
            write_header(&mut out, "Manifest-Format", Some(FORMAT_VERSION));
        }
        write_header(&mut out, "Feed", feed.as_deref());
        write_header(&mut out, "Sequence", *sequence);
        write_header(&mut out, "Label", label.as_deref());
        write_header(&mut out, "Rows", *rows);
        if *is_escaped {
            write_header(&mut out, "Escaping", Some(icelock_base::formula::SCHEME));
        }

        write_header(&mut out, "Discs", *discs);
        for JoinedFile { name, digest } in joined {
            write_header(&mut out, "Join", Some(format!("{}  {name}", digest.hex())));
        }
        for file in &self.files {
            // As in sha256sum's output, a backslash before the digest says that the name is
            // escaped.
            let escaped = file
                .name
                .replace('\\', "\\\\")
                .replace('\n', "\\n")
                .replace('\r', "\\r");
            let mark = if escaped == file.name { "" } else { "\\" };
            let _ = writeln!(out, "{mark}{}  {escaped}", file.checksum.hex());
        }
        out
    }
}

impl Headers {
    /// Sets the header that a comment states. A comment that is not one of our headers is ignored.
    pub(crate) fn read_comment(&mut self, comment: &str) -> Result<(), String> {
        match comment.split_once(':') {
            Some((name, value)) => self.set(name.trim(), value.trim()),
            None => Ok(()),
        }
    }

    /// Sets a header by its name, in any case, and ignores a name that is not ours. Fails if the
    /// value is invalid, or if the header was set already.
    pub(crate) fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let was_set = match name.to_lowercase().as_str() {
            "feed" => self.feed.replace(value.to_owned()).is_some(),
            "sequence" => self
                .sequence
                .replace(parse_header_number(name, value)?)
                .is_some(),
            "label" => self.label.replace(value.to_owned()).is_some(),
            "rows" => self
                .rows
                .replace(parse_header_number(name, value)?)
                .is_some(),
            "escaping" if value == icelock_base::formula::SCHEME => {
                std::mem::replace(&mut self.is_escaped, true)
            }
            // A comment of an older manifest may begin with either word, and is still no header.
            "discs" if value.parse::<u64>().is_ok() => self
                .discs
                .replace(parse_header_number(name, value)?)
                .is_some(),
            "join" if value.get(..32).is_some_and(is_hex) => {
                self.joined.push(JoinedFile::parse(value)?);
                false
            }
            "manifest-format" => return check_format_version(name, value),
            _ => return Ok(()),
        };

        if was_set {
            return Err(format!("the {name} header stands twice"));
        }
        Ok(())
    }
}

/// Writes a header's line, if the header has a value.
fn write_header(out: &mut String, name: &str, value: Option<impl std::fmt::Display>) {
    if let Some(value) = value {
        let _ = writeln!(out, "# {name}: {value}");
    }
}

fn parse_header_number(name: &str, value: &str) -> Result<u64, String> {
    // `parse` alone would also take a leading `+`.
    let is_digits = value.bytes().all(|byte| byte.is_ascii_digit());
    match value.parse::<u64>() {
        Ok(number) if is_digits && number < HEADER_NUMBER_LIMIT => Ok(number),
        _ => Err(format!(
            "{name} is {:?}, which is not a whole number",
            text::clipped(value)
        )),
    }
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn check_format_version(name: &str, value: &str) -> Result<(), String> {
    if parse_header_number(name, value)? > FORMAT_VERSION {
        return Err(format!(
            "the manifest has format version {value}, and this icelock reads up to {FORMAT_VERSION}"
        ));
    }
    Ok(())
}

fn refusal(problem: &str) -> Finding {
    let hint = "write the manifest with `icelock pack`, or with `sha256sum` under `# Feed:`, `# \
         Sequence:` and `# Label:` lines";
    Finding::error(Check::Checksum, problem).hint(hint)
}

/// Decodes UTF-8, or UTF-16 with a byte-order mark, which is what PowerShell's `>` writes.
pub(crate) fn decode(bytes: &[u8]) -> Option<String> {
    match bytes {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] => String::from_utf8(rest.to_vec()).ok(),
        _ => String::from_utf8(bytes.to_vec()).ok(),
    }
}

fn decode_utf16(bytes: &[u8], to_code_unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, odd_byte) = bytes.as_chunks::<2>();
    if !odd_byte.is_empty() {
        return None;
    }
    let code_units = pairs.iter().copied().map(to_code_unit);
    char::decode_utf16(code_units)
        .collect::<Result<String, _>>()
        .ok()
}

/// Parses a line that lists a file with its digest.
fn parse_file_line(line: &str) -> Result<ListedFile, String> {
    let unreadable = || "this line is not a SHA-256 or SHA-512 digest and a file name".to_owned();

    let is_name_escaped = line.starts_with('\\');
    let line = line.strip_prefix('\\').unwrap_or(line);
    let (hex, name) = split_digest_and_name(line).ok_or_else(unreadable)?;

    let checksum = match Checksum::from_hex(hex) {
        Ok(checksum) => checksum,
        Err(Some(weak_algorithm)) => return Err(format!("this digest is {weak_algorithm}")),
        Err(None) => return Err(unreadable()),
    };
    let name = if is_name_escaped {
        unescape(name).ok_or_else(unreadable)?
    } else {
        name.to_owned()
    };
    Ok(ListedFile::new(safe_relative_name(&name)?, checksum))
}

/// Returns the digest and the name in a line, which has either the form `SHA256 (name) = digest` or
/// `digest  name`.
pub(crate) fn split_digest_and_name(line: &str) -> Option<(&str, &str)> {
    let tags = ["SHA256", "SHA2-256", "SHA512", "SHA2-512", "SHA1", "MD5"];
    let after_tag = tags.iter().find_map(|tag| {
        line.strip_prefix(tag)?
            .trim_start_matches(' ')
            .strip_prefix('(')
    });
    if let Some(after_tag) = after_tag {
        let (name, hex) = after_tag.rsplit_once('=')?;
        let name = name.trim_end().strip_suffix(')')?;
        return Some((hex.trim(), name));
    }

    // A second space marks a text file, and a star a binary one.
    let (hex, name) = line.split_once([' ', '\t'])?;
    Some((hex, name.strip_prefix([' ', '*']).unwrap_or(name)))
}

/// Returns a relative file name in its canonical spelling. Fails unless the name stays inside its
/// folder.
pub fn safe_relative_name(name: &str) -> Result<String, String> {
    let parts: Vec<&str> = name.split('/').filter(|part| *part != ".").collect();
    if parts.is_empty()
        || parts
            .iter()
            .any(|part| part.is_empty() || *part == ".." || part.contains('\0'))
    {
        return Err(format!(
            "{:?} is not a file inside the manifest's folder",
            text::clipped(name)
        ));
    }
    Ok(normalised_name(&parts.join("/")))
}

/// Undoes sha256sum's escapes in a file name. Returns `None` if the name has an escape that
/// sha256sum does not write.
fn unescape(name: &str) -> Option<String> {
    let mut plain = String::new();
    let mut chars = name.chars();
    while let Some(c) = chars.next() {
        if c != '\\' {
            plain.push(c);
            continue;
        }
        match chars.next()? {
            '\\' => plain.push('\\'),
            'n' => plain.push('\n'),
            'r' => plain.push('\r'),
            _ => return None,
        }
    }
    Some(plain)
}

#[cfg(test)]
mod tests {
    use icelock_base::Digest;

    use super::*;
    use crate::{Namespace, SecretKey};

    fn parse(bytes: impl Into<Vec<u8>>) -> Result<Manifest, Box<Finding>> {
        let bytes = bytes.into();
        let signature = SecretKey::generate()
            .unwrap()
            .sign(Namespace::Manifest, &bytes)
            .unwrap();
        Manifest::parse(&Signed::verify(Namespace::Manifest, bytes, signature.as_bytes()).unwrap())
    }

    #[test]
    fn every_usual_spelling_gives_the_same_manifest() {
        let hex = Digest::of("x").hex();
        let plain = format!("# Feed: f\n# Sequence: 7\n{hex}  é b.csv\n");
        let expected = parse(plain.clone()).unwrap();
        assert_eq!(
            expected.files,
            [ListedFile::new(
                "é b.csv".into(),
                Checksum::Sha256(Digest::of("x"))
            )]
        );
        assert_eq!(expected.to_text(), plain);
        for line in [
            format!("{}  é b.csv\r", hex.to_uppercase()),
            format!("{hex} é b.csv"),
            format!("{hex} *./é b.csv"),
            format!("SHA256 (é b.csv) = {hex}"),
            format!("{hex}  e\u{301} b.csv"),
        ] {
            assert_eq!(
                parse(format!(
                    "\u{feff}#feed:f\n# a note\n\n# SEQUENCE: 007\n{line}\n"
                ))
                .unwrap(),
                expected
            );
        }
        let utf16: Vec<u8> = format!("\u{feff}{plain}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        assert_eq!(parse(utf16).unwrap(), expected);
    }

    #[test]
    fn any_manifest_survives_a_round_trip() {
        let mut random = fastrand::Rng::with_seed(3);
        let pieces = [
            "a", "é", " ", "*", "#", "\\", "\\n", "\n", "\r", "\t", "(", ") = ", "x/y", "SHA256 (",
        ];
        for _ in 0..300 {
            let files = Vec::from_iter((0..random.usize(1..5)).map(|number| {
                let name: String = (0..random.usize(..6))
                    .map(|_| random.choice(pieces).unwrap())
                    .collect();
                let checksum = if random.bool() {
                    Checksum::Sha256(Digest::of(&name))
                } else {
                    Checksum::Sha512([random.u8(..); 64])
                };
                ListedFile::new(format!("{name}{number}"), checksum)
            }));
            let headers = Headers {
                feed: if random.bool() {
                    Some("a.feed".into())
                } else {
                    None
                },
                sequence: if random.bool() {
                    Some(random.u64(..1 << 53))
                } else {
                    None
                },
                label: if random.bool() {
                    Some("TLP:AMBER//X".into())
                } else {
                    None
                },
                rows: if random.bool() {
                    Some(random.u64(..1000))
                } else {
                    None
                },
                is_escaped: random.bool(),
                ..Headers::default()
            };
            let manifest = Manifest { headers, files };
            let text = if random.bool() {
                manifest.to_text()
            } else {
                manifest.to_text().replace('\n', "\r\n")
            };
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
            "# Manifest-Format: 3".to_owned(),
        ] {
            let refusal = parse(format!("# Feed: f\n{hex}  good.csv\n{line}\n")).unwrap_err();
            assert_eq!(refusal.line, Some(3), "{line}");
        }
    }
}
