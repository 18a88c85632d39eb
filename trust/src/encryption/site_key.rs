//! Encrypts a private key so that only certain people can open it. The result is an age file, so
//! `age -d -i KEY` opens it too.

use std::io::Write;

use icelock_base::{Context, Error, Result};

use crate::{PublicKey, SecretKey};

impl SecretKey {
    /// Encrypts this key so that the private key of any one of the recipients opens it.
    #[expect(
        deprecated,
        reason = "people hold only their Ed25519 keys, and the crate would have post-quantum ones"
    )]
    pub fn encrypt_to(&self, recipients: &[PublicKey]) -> Result<Vec<u8>> {
        let mut keys = Vec::new();
        for recipient in recipients {
            let Ok(key) = recipient.to_string().parse::<age::ssh::Recipient>() else {
                return Err(Error::invalid(format!(
                    "cannot encrypt to {}",
                    recipient.fingerprint()
                )));
            };
            keys.push(key);
        }

        let failed = "cannot encrypt the key";
        let encryptor =
            age::Encryptor::with_recipients(keys.iter().map(|key| key as &dyn age::Recipient))
                .or_fault(failed)?;
        let mut writer = encryptor.wrap_output(Vec::new()).or_fault(failed)?;
        writer
            .write_all(self.to_openssh()?.as_bytes())
            .or_fault(failed)?;
        writer.finish().or_fault(failed)
    }

    /// Opens what [`SecretKey::encrypt_to`] made. Returns `None` if it was not encrypted to this
    /// key.
    pub fn decrypt(&self, encrypted: &[u8]) -> Result<Option<Vec<u8>>> {
        let identity = age::ssh::Identity::from_buffer(self.to_openssh()?.as_bytes(), None)?;
        match age::decrypt(&identity, encrypted) {
            Ok(content) => Ok(Some(content)),
            Err(age::DecryptError::NoMatchingKeys) => Ok(None),
            Err(cause) => Err(
                Error::refused(format!("the encrypted key is damaged: {cause}")).caused_by(cause),
            ),
        }
    }
}
