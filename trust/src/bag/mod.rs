//! BagIt (RFC 8493). The signed tag manifest vouches for the tag files, and one of those for the payload.

mod tags;
#[cfg(test)]
mod tests;

use self::tags::Declaration;
use crate::{Check, Checksum, Finding, Listed, Manifest, SIGNATURE_SUFFIXES, Signed, manifest, text};

pub const PAYLOAD_FOLDER: &str = "data/";
pub const DECLARATION: &str = "bagit.txt";
pub const INFO: &str = "bag-info.txt";
const PAYLOAD_MANIFESTS: [&str; 2] = ["manifest-sha256.txt", "manifest-sha512.txt"];
const HOW_TO_MAKE: &str = "make the bag anew with SHA-256 or SHA-512, sign its tag manifest, and send it again";

/// Why a bag has no manifest to go by.
#[derive(Debug)]
pub struct Unread {
    pub finding: Finding,
    /// Otherwise a tag file may still be arriving.
    pub is_final: bool,
}

pub(crate) fn is_tag_file(name: &str) -> bool {
    let name = SIGNATURE_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name);
    let algorithm = name.trim_start_matches("tag").strip_prefix("manifest-").and_then(|rest| rest.strip_suffix(".txt"));
    [DECLARATION, INFO].contains(&name)
        || algorithm.is_some_and(|name| ["md5", "sha1", "sha224", "sha256", "sha384", "sha512"].contains(&name))
}

/// A bag as one manifest of its tag files and its payload. `fetch` gives a tag file's bytes, which are parsed only
/// if they have their signed digest. `fetch.txt` is never followed.
pub fn read(tag_manifest: &Signed, mut fetch: impl FnMut(&Listed) -> Option<Vec<u8>>) -> Result<Manifest, Box<Unread>> {
    // Its encoding is declared in a file that it vouches for, so it is first read only to find that file.
    let bytes = tag_manifest.message();
    let roughly = manifest::decode(bytes).unwrap_or_else(|| String::from_utf8_lossy(bytes).into_owned());
    let mut open = |tags: &[Listed], name: &str| {
        let Some(listed) = tags.iter().find(|tag| tag.name == name) else { return Ok(None) };
        fetch(listed).filter(|content| listed.checksum.matches(content)).map(Some).ok_or_else(|| {
            let problem = format!("the bag's {name} is missing, or does not match the signed tag manifest");
            let finding = Finding::error(Check::Checksum, problem).hint("send the whole bag again");
            Box::new(Unread { finding, is_final: false })
        })
    };
    let unlisted = |what: &str| refusal(format!("the signed tag manifest does not list {what}"));
    let within = |name: &str| {
        let name = name.to_owned();
        move |problem: String| refusal(format!("{name}: {problem}"))
    };

    let tags = files(&Declaration::LENIENT, &roughly, false).map_err(within("the tag manifest"))?;
    let declaration = open(&tags, DECLARATION)?.ok_or_else(|| unlisted(DECLARATION))?;
    let declaration = Declaration::parse(&declaration).map_err(within(DECLARATION))?;
    let tags = declaration.decode(bytes).and_then(|text| files(&declaration, &text, false));
    let tags = tags.map_err(within("the tag manifest"))?;

    let name = PAYLOAD_MANIFESTS.into_iter().find(|name| tags.iter().any(|tag| tag.name == *name));
    let name = name.ok_or_else(|| {
        let weak = [("manifest-md5.txt", "MD5"), ("manifest-sha1.txt", "SHA-1")];
        match weak.iter().find(|(name, _)| tags.iter().any(|tag| tag.name == *name)) {
            Some((_, algorithm)) => refusal(format!("the bag's payload has only {algorithm}, which can be forged")),
            None => unlisted(&PAYLOAD_MANIFESTS.join(" or ")),
        }
    })?;
    let payload = declaration.decode(&open(&tags, name)?.unwrap_or_default());
    let payload = payload.and_then(|text| files(&declaration, &text, true)).map_err(within(name))?;
    let info = open(&tags, INFO)?.map(|info| declaration.headers(&info)).transpose().map_err(within(INFO))?;
    Ok(Manifest { headers: info.unwrap_or_default(), files: [tags, payload].concat() })
}

fn files(declaration: &Declaration, text: &str, is_payload: bool) -> Result<Vec<Listed>, String> {
    let listed = |(name, hex): (String, String)| match Checksum::from_hex(&hex) {
        Ok(checksum) if is_payload => Ok(Listed::new(name, checksum)),
        Ok(checksum) => Ok(Listed { name, checksum, holds_rows: false }),
        Err(weak) => Err(format!("the digest of {} is {}", text::clipped(&name), weak.unwrap_or("malformed".into()))),
    };
    declaration.manifest(text, is_payload)?.into_iter().map(listed).collect()
}

fn refusal(problem: String) -> Box<Unread> {
    Box::new(Unread { finding: Finding::error(Check::Checksum, problem).hint(HOW_TO_MAKE), is_final: true })
}
