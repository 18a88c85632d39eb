//! The text of a bag's tag files, whatever the algorithm of its digests.

use std::collections::HashMap;

use encoding_rs::{Encoding, UTF_8, UTF_16BE};

use super::PAYLOAD_FOLDER;
use crate::{Headers, name_inside, text};

/// What `bagit.txt` says.
pub struct Declaration {
    /// 1.0 is stricter than the drafts before it, and escapes `%`.
    is_final_version: bool,
    encoding: &'static Encoding,
}

impl Declaration {
    pub const LENIENT: Self = Self { is_final_version: false, encoding: UTF_8 };

    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let content = String::from_utf8_lossy(bytes);
        if content.starts_with('\u{feff}') {
            return Err("it must not begin with a byte-order mark".to_owned());
        }
        let lines = Vec::from_iter(lines(&content).map(|(line, _)| line));
        let value = |position: usize, name: &str| {
            let value = lines.get(position).and_then(|line| line.strip_prefix(name)?.strip_prefix(':'));
            value.map(str::trim).ok_or_else(|| format!("line {} must begin with `{name}:`", position + 1))
        };
        let (version, encoding) = (value(0, "BagIt-Version")?, value(1, "Tag-File-Character-Encoding")?);
        if !["0.93", "0.94", "0.95", "0.96", "0.97", "1.0"].contains(&version) {
            return Err(format!("the version is {:?}, and icelock reads 0.93 to 1.0", text::clipped(version)));
        }
        // Without a byte-order mark, UTF-16 is big-endian everywhere but on the web.
        let known = Some(UTF_16BE).filter(|_| encoding.eq_ignore_ascii_case("UTF-16"));
        let known = known.or(Encoding::for_label_no_replacement(encoding.as_bytes()));
        let encoding = known.ok_or_else(|| format!("{:?} is not an encoding", text::clipped(encoding)))?;
        Ok(Self { is_final_version: version == "1.0", encoding })
    }

    pub fn decode(&self, bytes: &[u8]) -> Result<String, String> {
        match self.encoding.decode(bytes) {
            (text, _, false) => Ok(text.into_owned()),
            (_, encoding, true) => Err(format!("it is not {} text", encoding.name())),
        }
    }

    /// Each file's name and its digest in hex, in the manifest's order.
    pub fn manifest(&self, content: &str, is_payload: bool) -> Result<Vec<(String, String)>, String> {
        let (mut files, mut seen) = (Vec::new(), HashMap::new());
        for (line, number) in lines(content) {
            let fault = |problem: &str| format!("line {number}: {problem}");
            let (hex, name) =
                line.split_once([' ', '\t']).ok_or_else(|| fault("this is not a digest and a file name"))?;
            // md5sum and its kin put a star before the name of a binary file.
            let name = name.strip_prefix('*').unwrap_or(name).trim_start_matches([' ', '\t']);
            let (name, hex) =
                (name_inside(&self.unescape(name)).map_err(|problem| fault(&problem))?, hex.to_lowercase());
            if name.starts_with(PAYLOAD_FOLDER) != is_payload {
                let side = if is_payload { "outside" } else { "inside" };
                return Err(fault(&format!("{:?} is {side} the payload folder", text::clipped(&name))));
            }
            match seen.insert(name.clone(), hex.clone()) {
                None => files.push((name, hex)),
                Some(earlier) if earlier == hex && !self.is_final_version => {}
                Some(_) => return Err(fault(&format!("{:?} is listed twice", text::clipped(&name)))),
            }
        }
        if files.is_empty() { Err("it lists no file".to_owned()) } else { Ok(files) }
    }

    /// From `bag-info.txt`, where an indented line continues the one above.
    pub fn headers(&self, bytes: &[u8]) -> Result<Headers, String> {
        let (content, mut elements) = (self.decode(bytes)?, Vec::<(&str, String)>::new());
        for (line, number) in lines(&content) {
            match (elements.last_mut(), line.split_once(':')) {
                (Some((_, value)), _) if line.starts_with([' ', '\t']) => value.extend([" ", line.trim()]),
                (_, Some((name, value))) => elements.push((name.trim(), value.trim().to_owned())),
                _ => return Err(format!("line {number} is not `Name: value`")),
            }
        }
        let mut headers = Headers::default();
        elements.iter().try_for_each(|(name, value)| headers.set(name, value.trim())).map(|()| headers)
    }

    /// Any other `%` stands for itself, because many tools never escape it.
    fn unescape(&self, name: &str) -> String {
        let breaks = [("%0A", "\n"), ("%0a", "\n"), ("%0D", "\r"), ("%0d", "\r")];
        let name = breaks.iter().fold(name.to_owned(), |name, (escape, plain)| name.replace(escape, plain));
        if self.is_final_version { name.replace("%25", "%") } else { name }
    }
}

/// Those that are not blank, with their numbers. Any of CR, LF and CRLF ends one.
fn lines(content: &str) -> impl Iterator<Item = (&str, usize)> {
    content.lines().flat_map(|line| line.split('\r')).zip(1..).filter(|(line, _)| !line.trim().is_empty())
}
