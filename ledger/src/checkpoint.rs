//! Checkpoints, which are signed statements of the ledger's size and root hash.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use icelock_base::{Digest, Error, Result};
use icelock_trust::{PublicKey, SecretKey};
use schemars::JsonSchema;

/// The size and root of the log, signed by the site key as a C2SP signed note.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize, JsonSchema)]
pub struct Checkpoint {
    /// The log's name, which is also the name of the key.
    pub origin: String,
    pub size: u64,
    pub root: Digest,
    pub note: String,
}

impl Checkpoint {
    pub(crate) fn sign(origin: &str, size: u64, root: Digest, key: &SecretKey) -> Self {
        let origin = origin.to_owned();
        let body = format!("{origin}\n{size}\n{}\n", BASE64.encode(root.bytes()));
        let signature = [
            &key_id(&origin, &key.public())[..],
            &key.sign_raw(body.as_bytes()),
        ]
        .concat();
        let note = format!("{body}\n\u{2014} {origin} {}\n", BASE64.encode(signature));
        Self {
            origin,
            size,
            root,
            note,
        }
    }

    /// Reads a note, provided that `key` signed it. Signatures by others, such as witnesses, are
    /// ignored.
    pub fn verify(note: &str, key: &PublicKey) -> Result<Self> {
        // A checkpoint is kept elsewhere for years, and mail or Windows may have changed its line
        // endings on the way.
        let note = format!(
            "{}\n",
            note.replace("\r\n", "\n")
                .trim_start_matches('\u{feff}')
                .trim()
        );

        // A blank line separates the signed body from the signatures.
        let blank_line = note.rfind("\n\n").ok_or_else(malformed)?;
        let (body, signatures) = note.split_at(blank_line + 1);
        let mut lines = body.lines();
        let origin = lines.next().unwrap_or_default().to_owned();

        if !signatures
            .lines()
            .any(|line| is_signature_by(line, key, &origin, body))
        {
            return Err(
                Error::refused("the checkpoint is not signed by this site's key").hint(
                    "it was altered or belongs to another site, or keys/site.pub was replaced",
                ),
            );
        }

        let size = lines
            .next()
            .and_then(|line| line.parse().ok())
            .ok_or_else(malformed)?;
        let root = lines.next().and_then(parse_root).ok_or_else(malformed)?;
        Ok(Self {
            origin,
            size,
            root,
            note,
        })
    }

    /// Returns the origin of a ledger whose first key is `key`. An origin that is derived from the
    /// key is unique, and survives a renaming of the site.
    pub fn origin_of(key: &PublicKey) -> String {
        format!("icelock/{}", &Digest::of(key.bytes()).hex()[..32])
    }
}

/// Returns whether a line of a note is the signature of `body` by `key`.
fn is_signature_by(line: &str, key: &PublicKey, origin: &str, body: &str) -> bool {
    let Some(encoded) = line.strip_prefix(&format!("\u{2014} {origin} ")) else {
        return false;
    };
    let Ok(bytes) = BASE64.decode(encoded) else {
        return false;
    };
    let Some(signature) = bytes.strip_prefix(&key_id(origin, key)) else {
        return false;
    };
    key.verifies_raw(body.as_bytes(), signature)
}

fn parse_root(line: &str) -> Option<Digest> {
    let bytes = BASE64.decode(line).ok()?;
    let hash = <[u8; 32]>::try_from(bytes).ok()?;
    Some(hash.into())
}

fn malformed() -> Error {
    Error::refused("this is not a checkpoint")
        .hint("give a file that `icelock audit checkpoint` printed")
}

/// Returns the four bytes by which a signed note identifies a key.
fn key_id(name: &str, key: &PublicKey) -> [u8; 4] {
    const ED25519: u8 = 1;
    let [a, b, c, d, ..] =
        *Digest::of_parts(&[name.as_bytes(), &[b'\n', ED25519], key.bytes()]).bytes();
    [a, b, c, d]
}
