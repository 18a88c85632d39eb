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
        let signature = [&key_id(&origin, &key.public())[..], &key.sign_raw(body.as_bytes())].concat();
        let note = format!("{body}\n\u{2014} {origin} {}\n", BASE64.encode(signature));
        Self { origin, size, root, note }
    }

    /// Reads a note, provided that `key` signed it. Signatures by others, such as witnesses, are ignored.
    pub fn verify(note: &str, key: &PublicKey) -> Result<Self> {
        // A checkpoint is kept elsewhere for years, often by way of mail or Windows.
        let note = format!("{}\n", note.replace("\r\n", "\n").trim_start_matches('\u{feff}').trim());
        let malformed =
            || Error::refused("this is not a checkpoint").hint("give a file that `icelock audit checkpoint` printed");
        let end = note.rfind("\n\n").ok_or_else(malformed)? + 1;
        let (body, origin) = (&note[..end], note.lines().next().unwrap_or_default().to_owned());
        let is_ours = |line: &str| {
            let signature = line.strip_prefix(&format!("\u{2014} {origin} ")).and_then(|text| BASE64.decode(text).ok());
            let signature = signature.as_ref().and_then(|bytes| bytes.strip_prefix(&key_id(&origin, key)));
            signature.is_some_and(|signature| key.verifies_raw(body.as_bytes(), signature))
        };
        if !note[end..].lines().any(is_ours) {
            return Err(Error::refused("the checkpoint is not signed by this site's key")
                .hint("it was altered or belongs to another site, or keys/site.pub was replaced"));
        }
        let mut lines = body.lines().skip(1);
        let size = lines.next().and_then(|size| size.parse().ok()).ok_or_else(malformed)?;
        let root =
            lines.next().and_then(|root| <[u8; 32]>::try_from(BASE64.decode(root).ok()?).ok()).ok_or_else(malformed)?;
        Ok(Self { origin, size, root: root.into(), note })
    }

    /// Derived from the site's first key, so that it is unique and survives a renaming of the site.
    pub fn origin_of(key: &PublicKey) -> String {
        format!("icelock/{}", &Digest::of(key.bytes()).hex()[..32])
    }
}

fn key_id(name: &str, key: &PublicKey) -> [u8; 4] {
    const ED25519: u8 = 1;
    let [a, b, c, d, ..] = *Digest::of_parts(&[name.as_bytes(), &[b'\n', ED25519], key.bytes()]).bytes();
    [a, b, c, d]
}
