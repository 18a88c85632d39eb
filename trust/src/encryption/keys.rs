//! The site's private keys for encrypted deliveries. They unwrap a file's session key, and see
//! nothing else of the file.

use std::path::Path;

use age::secrecy::ExposeSecret;
use age_core::format::Stanza;
use icelock_base::{Context, Error, Result, text};
use pgp::composed::{Deserializable, PlainSessionKey, SignedSecretKey};
use pgp::packet::{Packet, PacketParser, PublicKeyEncryptedSessionKey};
use pgp::types::{DecryptionKey, EskType, Password, PkeskVersion};

use super::{SessionKey, WrappedKeys};

const KINDS: &str = "give what `gpg --export-secret-keys`, `age-keygen` or `ssh-keygen` wrote";

/// The private keys with which a site opens encrypted files.
pub struct DecryptionKeys {
    openpgp: Vec<SignedSecretKey>,
    age: Vec<Box<dyn age::Identity + Send + Sync>>,
    passphrase: Password,
}

impl DecryptionKeys {
    /// Reads the keys' files. `passphrase` opens the OpenPGP keys that have one.
    pub fn read(paths: &[impl AsRef<Path>], passphrase: Option<&str>) -> Result<Self> {
        let mut keys = Self {
            openpgp: Vec::new(),
            age: Vec::new(),
            passphrase: Password::from(passphrase.unwrap_or_default()),
        };
        for path in paths {
            let file = fs_err::read(path).or_invalid("cannot read a key under [decryption]")?;
            keys.add(&file)
                .map_err(|error| error.at(path.as_ref().display()))?;
        }
        Ok(keys)
    }

    /// Returns a file's session key. The error says for whom the file is encrypted instead, and
    /// continues a sentence that begins with the file.
    pub fn unwrap(&self, wrapped: &WrappedKeys) -> Result<SessionKey, String> {
        match wrapped {
            WrappedKeys::None => Ok(SessionKey::None),
            WrappedKeys::OpenPgp(packets) => self.unwrap_openpgp(packets),
            WrappedKeys::Age(stanzas) => self.unwrap_age(stanzas),
        }
    }

    fn add(&mut self, file: &[u8]) -> Result<()> {
        let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
        let has = |text: &str| memchr::memmem::find(file, text.as_bytes()).is_some();
        let unreadable = || Error::invalid("not a private key that can decrypt").hint(KINDS);
        if has("AGE-SECRET-KEY-") {
            let parsed = age::IdentityFile::from_buffer(file).map_err(|_| unreadable())?;
            self.age
                .extend(parsed.into_identities().map_err(|_| unreadable())?);
            return Ok(());
        }
        if has("BEGIN OPENSSH PRIVATE KEY") || has("BEGIN RSA PRIVATE KEY") {
            let identity = age::ssh::Identity::from_buffer(file, None).map_err(|_| unreadable())?;
            if !matches!(identity, age::ssh::Identity::Unencrypted(_)) {
                return Err(
                    unreadable().hint("age needs an Ed25519 or RSA key without a passphrase")
                );
            }
            self.age.push(Box::new(identity));
            return Ok(());
        }

        let count_before = self.openpgp.len();
        let (keys, _) = SignedSecretKey::from_reader_many(file).map_err(|_| unreadable())?;
        for key in keys {
            let key = key.map_err(|_| unreadable())?;
            self.require_passphrase_of(&key)?;
            self.openpgp.push(key);
        }
        if self.openpgp.len() == count_before {
            return Err(unreadable());
        }
        Ok(())
    }

    /// A key that cannot be unlocked must stop the site's work, and not quarantine deliveries.
    fn require_passphrase_of(&self, key: &SignedSecretKey) -> Result<()> {
        let passphrase = &self.passphrase;
        let mut subkeys = key.secret_subkeys.iter();
        let opens = subkeys.any(|subkey| subkey.key.unlock(passphrase, |_, _| Ok(())).is_ok())
            || key.primary_key.unlock(passphrase, |_, _| Ok(())).is_ok();
        if opens {
            return Ok(());
        }
        Err(
            Error::invalid("this OpenPGP key has a passphrase, and the site's does not open it")
                .hint("put it into a file, and name that as `passphrase_file` under [decryption]"),
        )
    }

    fn unwrap_openpgp(&self, packets: &[Vec<u8>]) -> Result<SessionKey, String> {
        let mut recipients = Vec::new();
        for packet in packets {
            let parsed = PacketParser::new(packet.as_slice()).next();
            let Some(Ok(Packet::PublicKeyEncryptedSessionKey(wrapped))) = parsed else {
                continue;
            };
            for key in &self.openpgp {
                let mut unwrapped = None;
                if wrapped.match_identity(&key.primary_key) {
                    unwrapped = self.unwrap_with(&key.primary_key, &wrapped);
                }
                for subkey in &key.secret_subkeys {
                    if unwrapped.is_none() && wrapped.match_identity(&subkey.key) {
                        unwrapped = self.unwrap_with(&subkey.key, &wrapped);
                    }
                }
                if let Some(session_key) = unwrapped {
                    return Ok(session_key);
                }
            }
            recipients.extend(wrapped.id().ok().map(hex::encode_upper));
        }
        Err(format!(
            "is encrypted to the OpenPGP key {}, and no key under [decryption] opens it",
            text::clipped(&text::list(recipients))
        ))
    }

    fn unwrap_with(
        &self,
        key: &impl DecryptionKey,
        wrapped: &PublicKeyEncryptedSessionKey,
    ) -> Option<SessionKey> {
        let kind = match wrapped.version() {
            PkeskVersion::V3 => EskType::V3_4,
            _ => EskType::V6,
        };
        let plain = key
            .decrypt(&self.passphrase, wrapped.values().ok()?, kind)
            .ok()?
            .ok()?;
        let (PlainSessionKey::V3_4 { key, .. }
        | PlainSessionKey::V5 { key }
        | PlainSessionKey::V6 { key }) = &plain;
        Some(SessionKey::OpenPgp {
            cipher: plain.sym_algorithm().map(u8::from),
            key: key.as_ref().to_vec(),
        })
    }

    fn unwrap_age(&self, stanzas: &[(String, Vec<String>, Vec<u8>)]) -> Result<SessionKey, String> {
        let stanzas = Vec::from_iter(stanzas.iter().cloned().map(|(tag, args, body)| Stanza {
            tag,
            args,
            body,
        }));
        for identity in &self.age {
            if let Some(Ok(key)) = identity.unwrap_stanzas(&stanzas) {
                return Ok(SessionKey::Age(*key.expose_secret()));
            }
        }
        Err("is encrypted with age, and no key under [decryption] opens it".to_owned())
    }
}
