//! Reads BagIt bags (RFC 8493). The signed tag manifest vouches for the tag files, and one of
//! those, the payload manifest, vouches for the payload.

mod tags;
#[cfg(test)]
mod tests;

use icelock_base::{Check, Finding, text};

use self::tags::{Declaration, ManifestKind};
use crate::manifest::without_signature_suffix;
use crate::{Checksum, Headers, ListedFile, Manifest, Signed, manifest};

pub const PAYLOAD_FOLDER: &str = "data/";
pub const DECLARATION: &str = "bagit.txt";
pub const INFO: &str = "bag-info.txt";
/// The payload manifests that icelock reads, in order of preference.
const PAYLOAD_MANIFESTS: [&str; 2] = ["manifest-sha256.txt", "manifest-sha512.txt"];
/// What messages call the tag manifest, whatever its file name.
const TAG_MANIFEST: &str = "the tag manifest";
const REMAKE_HINT: &str =
    "make the bag anew with SHA-256 or SHA-512, sign its tag manifest, and send it again";

/// The reason why a delivery has no usable manifest.
#[derive(Debug)]
pub struct UnreadableManifest {
    pub finding: Finding,
    /// Whether waiting cannot help. If this is false, a tag file may still be arriving.
    pub is_final: bool,
}

/// Returns whether a name is that of one of a bag's standard tag files, or of a signature of one.
pub(crate) fn is_tag_file(name: &str) -> bool {
    let name = without_signature_suffix(name);
    if name == DECLARATION || name == INFO {
        return true;
    }

    let Some(rest) = name.trim_start_matches("tag").strip_prefix("manifest-") else {
        return false;
    };
    let algorithms = ["md5", "sha1", "sha224", "sha256", "sha384", "sha512"];
    rest.strip_suffix(".txt")
        .is_some_and(|algorithm| algorithms.contains(&algorithm))
}

/// Reads a bag as one manifest that lists both its tag files and its payload.
///
/// `fetch` returns a tag file's bytes, which are parsed only if they have their signed digest. The
/// bag's own `fetch.txt` is never followed.
pub fn read(
    tag_manifest: &Signed,
    mut fetch: impl FnMut(&ListedFile) -> Option<Vec<u8>>,
) -> Result<Manifest, Box<UnreadableManifest>> {
    let tag_manifest = tag_manifest.message();
    let declaration = read_declaration(tag_manifest, &mut fetch)?;

    let tag_text = declaration
        .decode(tag_manifest)
        .map_err(|problem| refusal_in(TAG_MANIFEST, &problem))?;
    let tag_files = listed_files(&declaration, &tag_text, ManifestKind::Tag)
        .map_err(|problem| refusal_in(TAG_MANIFEST, &problem))?;

    let payload_manifest = choose_payload_manifest(&tag_files)?;
    let payload_bytes =
        fetch_verified(&tag_files, payload_manifest, &mut fetch)?.unwrap_or_default();
    let payload_text = declaration
        .decode(&payload_bytes)
        .map_err(|problem| refusal_in(payload_manifest, &problem))?;
    let payload_files = listed_files(&declaration, &payload_text, ManifestKind::Payload)
        .map_err(|problem| refusal_in(payload_manifest, &problem))?;

    let headers = match fetch_verified(&tag_files, INFO, &mut fetch)? {
        Some(info) => declaration
            .parse_headers(&info)
            .map_err(|problem| refusal_in(INFO, &problem))?,
        None => Headers::default(),
    };
    Ok(Manifest {
        headers,
        files: [tag_files, payload_files].concat(),
    })
}

/// Finds and parses `bagit.txt`.
///
/// The tag manifest's encoding is declared in that file, for which the tag manifest itself vouches.
/// So the tag manifest is first read leniently, only to find that file.
fn read_declaration(
    tag_manifest: &[u8],
    fetch: &mut impl FnMut(&ListedFile) -> Option<Vec<u8>>,
) -> Result<Declaration, Box<UnreadableManifest>> {
    let text = manifest::decode(tag_manifest)
        .unwrap_or_else(|| String::from_utf8_lossy(tag_manifest).into_owned());
    let tag_files = listed_files(&Declaration::LENIENT, &text, ManifestKind::Tag)
        .map_err(|problem| refusal_in(TAG_MANIFEST, &problem))?;

    let Some(content) = fetch_verified(&tag_files, DECLARATION, fetch)? else {
        return Err(refusal_for_unlisted(DECLARATION));
    };
    Declaration::parse(&content).map_err(|problem| refusal_in(DECLARATION, &problem))
}

/// Returns the name of the preferred payload manifest among the tag files. Fails if none has a
/// strong algorithm.
fn choose_payload_manifest(
    tag_files: &[ListedFile],
) -> Result<&'static str, Box<UnreadableManifest>> {
    let is_listed = |name: &str| tag_files.iter().any(|file| file.name == name);

    if let Some(name) = PAYLOAD_MANIFESTS.into_iter().find(|name| is_listed(name)) {
        return Ok(name);
    }
    for (name, algorithm) in [("manifest-md5.txt", "MD5"), ("manifest-sha1.txt", "SHA-1")] {
        if is_listed(name) {
            return Err(refusal(format!(
                "the bag's payload has only {algorithm}, which can be forged"
            )));
        }
    }
    Err(refusal_for_unlisted(&PAYLOAD_MANIFESTS.join(" or ")))
}

/// Fetches a tag file and checks it against its signed digest. Returns `None` if the tag manifest
/// does not list it.
fn fetch_verified(
    tag_files: &[ListedFile],
    name: &str,
    fetch: &mut impl FnMut(&ListedFile) -> Option<Vec<u8>>,
) -> Result<Option<Vec<u8>>, Box<UnreadableManifest>> {
    let Some(listed) = tag_files.iter().find(|file| file.name == name) else {
        return Ok(None);
    };
    if let Some(content) = fetch(listed)
        && listed.checksum.matches(&content)
    {
        return Ok(Some(content));
    }

    let problem = format!("the bag's {name} is missing, or does not match the signed tag manifest");
    let finding = Finding::error(Check::Checksum, problem).hint("send the whole bag again");
    Err(Box::new(UnreadableManifest {
        finding,
        is_final: false,
    }))
}

/// Parses one of a bag's manifests. Fails if a digest is malformed or has an algorithm that is not
/// accepted.
fn listed_files(
    declaration: &Declaration,
    text: &str,
    kind: ManifestKind,
) -> Result<Vec<ListedFile>, String> {
    let mut files = Vec::new();
    for (name, hex) in declaration.parse_manifest(text, kind)? {
        let checksum = Checksum::from_hex(&hex).map_err(|weak_algorithm| {
            let description = weak_algorithm.as_deref().unwrap_or("malformed");
            format!("the digest of {} is {description}", text::clipped(&name))
        })?;
        files.push(match kind {
            ManifestKind::Payload => ListedFile::new(name, checksum),
            ManifestKind::Tag => ListedFile {
                name,
                checksum,
                holds_rows: false,
            },
        });
    }
    Ok(files)
}

fn refusal_for_unlisted(name: &str) -> Box<UnreadableManifest> {
    refusal(format!("the signed tag manifest does not list {name}"))
}

fn refusal_in(file: &str, problem: &str) -> Box<UnreadableManifest> {
    refusal(format!("{file}: {problem}"))
}

/// Refuses the bag for good: no file that is still arriving can mend it.
fn refusal(problem: String) -> Box<UnreadableManifest> {
    let finding = Finding::error(Check::Checksum, problem).hint(REMAKE_HINT);
    Box::new(UnreadableManifest {
        finding,
        is_final: true,
    })
}
