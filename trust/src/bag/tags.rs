//! Parses the text of a bag's tag files, whatever the algorithm of its digests.

use std::collections::HashMap;

use encoding_rs::{Encoding, UTF_8, UTF_16BE};
use icelock_base::text;

use super::PAYLOAD_FOLDER;
use crate::{Headers, safe_relative_name};

/// The content of `bagit.txt`, which says how the other tag files are to be read.
pub struct Declaration {
    /// Whether the version is 1.0, which is stricter than the drafts before it, and escapes `%`.
    is_final_version: bool,
    encoding: &'static Encoding,
}

/// The two kinds of manifest in a bag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ManifestKind {
    /// It lists only files outside the payload folder.
    Tag,
    /// It lists only files inside the payload folder.
    Payload,
}

impl Declaration {
    /// The declaration that is assumed until the bag's own has been read.
    pub const LENIENT: Self = Self {
        is_final_version: false,
        encoding: UTF_8,
    };

    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let content = String::from_utf8_lossy(bytes);
        if content.starts_with('\u{feff}') {
            return Err("it must not begin with a byte-order mark".to_owned());
        }

        let lines = Vec::from_iter(numbered_lines(&content).map(|(line, _)| line));
        let version = declared_value(&lines, 0, "BagIt-Version")?;
        let encoding_name = declared_value(&lines, 1, "Tag-File-Character-Encoding")?;

        if !["0.93", "0.94", "0.95", "0.96", "0.97", "1.0"].contains(&version) {
            return Err(format!(
                "the version is {:?}, and icelock reads 0.93 to 1.0",
                text::clipped(version)
            ));
        }
        let Some(encoding) = encoding_named(encoding_name) else {
            return Err(format!(
                "{:?} is not an encoding",
                text::clipped(encoding_name)
            ));
        };
        Ok(Self {
            is_final_version: version == "1.0",
            encoding,
        })
    }

    /// Decodes a tag file from the declared encoding.
    pub fn decode(&self, bytes: &[u8]) -> Result<String, String> {
        let (text, encoding, had_errors) = self.encoding.decode(bytes);
        if had_errors {
            return Err(format!("it is not {} text", encoding.name()));
        }
        Ok(text.into_owned())
    }

    /// Returns each file's name and its digest in hex, in the manifest's order.
    pub fn parse_manifest(
        &self,
        content: &str,
        kind: ManifestKind,
    ) -> Result<Vec<(String, String)>, String> {
        let mut files = Vec::new();
        let mut hex_by_name = HashMap::new();

        for (line, number) in numbered_lines(content) {
            let at_line = |problem: String| format!("line {number}: {problem}");
            let (name, hex) = self.parse_manifest_line(line, kind).map_err(at_line)?;

            match hex_by_name.insert(name.clone(), hex.clone()) {
                None => files.push((name, hex)),
                // The drafts allow a file to be listed again with the same digest.
                Some(earlier) if earlier == hex && !self.is_final_version => {}
                Some(_) => {
                    return Err(at_line(format!(
                        "{:?} is listed twice",
                        text::clipped(&name)
                    )));
                }
            }
        }

        if files.is_empty() {
            return Err("it lists no file".to_owned());
        }
        Ok(files)
    }

    /// Returns the file's name, and its digest in lower-case hex.
    fn parse_manifest_line(
        &self,
        line: &str,
        kind: ManifestKind,
    ) -> Result<(String, String), String> {
        let Some((hex, name)) = line.split_once([' ', '\t']) else {
            return Err("this is not a digest and a file name".to_owned());
        };

        // md5sum and similar tools put a star before the name of a binary file.
        let name = name
            .strip_prefix('*')
            .unwrap_or(name)
            .trim_start_matches([' ', '\t']);
        let name = safe_relative_name(&self.unescape(name))?;

        let expects_payload = kind == ManifestKind::Payload;
        if name.starts_with(PAYLOAD_FOLDER) != expects_payload {
            let side = if expects_payload { "outside" } else { "inside" };
            return Err(format!(
                "{:?} is {side} the payload folder",
                text::clipped(&name)
            ));
        }
        Ok((name, hex.to_lowercase()))
    }

    /// Parses `bag-info.txt`, in which an indented line continues the one above.
    pub fn parse_headers(&self, bytes: &[u8]) -> Result<Headers, String> {
        let content = self.decode(bytes)?;

        let mut elements = Vec::<(&str, String)>::new();
        for (line, number) in numbered_lines(&content) {
            if line.starts_with([' ', '\t'])
                && let Some((_, value)) = elements.last_mut()
            {
                value.push(' ');
                value.push_str(line.trim());
                continue;
            }

            let Some((name, value)) = line.split_once(':') else {
                return Err(format!("line {number} is not `Name: value`"));
            };
            elements.push((name.trim(), value.trim().to_owned()));
        }

        let mut headers = Headers::default();
        for (name, value) in &elements {
            headers.set(name, value.trim())?;
        }
        Ok(headers)
    }

    /// Decodes the escapes for line breaks and, in version 1.0, for `%`. Any other `%` stands for
    /// itself, because many tools never escape it.
    fn unescape(&self, name: &str) -> String {
        let mut name = name.to_owned();
        for (escape, line_break) in [("%0A", "\n"), ("%0a", "\n"), ("%0D", "\r"), ("%0d", "\r")] {
            name = name.replace(escape, line_break);
        }
        if self.is_final_version {
            name.replace("%25", "%")
        } else {
            name
        }
    }
}

/// Returns the value of the line at `index`, which must have the form `name: value`.
fn declared_value<'a>(lines: &[&'a str], index: usize, name: &str) -> Result<&'a str, String> {
    if let Some(&line) = lines.get(index)
        && let Some(after_name) = line.strip_prefix(name)
        && let Some(value) = after_name.strip_prefix(':')
    {
        return Ok(value.trim());
    }
    Err(format!("line {} must begin with `{name}:`", index + 1))
}

fn encoding_named(name: &str) -> Option<&'static Encoding> {
    // Without a byte-order mark, UTF-16 is big-endian everywhere but on the web, whose rules
    // encoding_rs follows.
    if name.eq_ignore_ascii_case("UTF-16") {
        return Some(UTF_16BE);
    }
    Encoding::for_label_no_replacement(name.as_bytes())
}

/// Returns the lines that are not blank, with their numbers. A line ends at CR, LF or CRLF.
fn numbered_lines(content: &str) -> impl Iterator<Item = (&str, usize)> {
    content
        .lines()
        .flat_map(|line| line.split('\r'))
        .zip(1..)
        .filter(|(line, _)| !line.trim().is_empty())
}
