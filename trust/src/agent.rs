//! A person's own key. It signs from its file, or through ssh-agent, which can also reach a
//! security key or a smart card.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use icelock_base::{Context, Error, Result, random_hex};
use ssh_key::{Algorithm, PrivateKey};

use crate::signature::ssh;
use crate::{Namespace, PublicKey, Signed, VerifyingKey};

/// The message type `SSH_AGENTC_SIGN_REQUEST` of the agent's protocol.
const SIGN_REQUEST: u8 = 13;
/// The message type `SSH_AGENT_SIGN_RESPONSE` of the agent's protocol.
const SIGN_RESPONSE: u8 = 14;
/// The flag `SSH_AGENT_RSA_SHA2_512`, without which an agent signs with SHA-1.
const RSA_SHA2_512: u32 = 4;
const MAX_RESPONSE_BYTES: u32 = 16 << 10;

/// A person's key, of which they have shown that they hold the private half.
pub enum PersonalKey {
    File(Box<PrivateKey>),
    Agent(Box<AgentKey>),
}

/// A key whose private half an ssh-agent holds.
pub struct AgentKey {
    socket: PathBuf,
    public: ssh_key::PublicKey,
}

impl PersonalKey {
    /// Opens the key at `path`. `agent` is the socket of the ssh-agent, if one is running.
    ///
    /// If the file is a public key or a security key's handle, the agent signs, as it does for
    /// ssh-keygen. The agent also signs for a private key that has a passphrase, if it holds that
    /// key.
    pub fn open(
        path: &Path,
        agent: Option<&Path>,
        passphrase: impl FnOnce() -> Result<String>,
    ) -> Result<Self> {
        if let Some(public) = read_public_key(path)? {
            let key = AgentKey::open(agent, public).map_err(|error| {
                error.at(format_args!("{} is a public key", path.display())).hint(
                    "give the private key, without .pub, or add that to the agent with `ssh-add`",
                )
            })?;
            return Ok(Self::Agent(key.into()));
        }

        let private = ssh::read_private_key(path)?;
        let public = private.public_key().clone();
        if matches!(
            public.algorithm(),
            Algorithm::SkEd25519 | Algorithm::SkEcdsaSha2NistP256
        ) {
            let key = AgentKey::open(agent, public).map_err(|error| {
                error
                    .at(format_args!("{} is on a security key", path.display()))
                    .hint("plug it in, and add it to the agent with `ssh-add`")
            })?;
            return Ok(Self::Agent(key.into()));
        }
        if private.is_encrypted()
            && let Ok(key) = AgentKey::open(agent, public)
        {
            return Ok(Self::Agent(key.into()));
        }
        Ok(Self::File(ssh::unlock(private, path, passphrase)?.into()))
    }

    pub fn public(&self) -> PublicKey {
        match self {
            Self::File(key) => PublicKey::of_ssh(key.public_key().key_data()),
            Self::Agent(key) => PublicKey::of_ssh(key.public.key_data()),
        }
    }

    pub fn sign(&self, namespace: Namespace, message: &[u8]) -> Result<String> {
        match self {
            Self::File(key) => ssh::sign(key, namespace, message),
            Self::Agent(key) => key.sign(namespace, message),
        }
    }
}

/// Returns `None` unless the file is a public key.
fn read_public_key(path: &Path) -> Result<Option<ssh_key::PublicKey>> {
    let Ok(key) = VerifyingKey::read(path, None) else {
        return Ok(None);
    };
    let text = String::from_utf8_lossy(key.file());
    let line = if key.public().is_ed25519() {
        key.public().to_string()
    } else {
        text.trim_start_matches('\u{feff}').trim().to_owned()
    };
    let public = ssh_key::PublicKey::from_openssh(&line).map_err(|cause| {
        Error::invalid(format!(
            "{} is a key that can sign only deliveries",
            path.display()
        ))
        .hint("use an OpenSSH key here")
        .caused_by(cause)
    })?;
    Ok(Some(public))
}

impl AgentKey {
    /// Fails unless an agent is running and holds the private half of `public`.
    fn open(socket: Option<&Path>, public: ssh_key::PublicKey) -> Result<Self> {
        let Some(socket) = socket else {
            return Err(Error::invalid(
                "no ssh-agent is running: SSH_AUTH_SOCK is not set",
            ));
        };
        let key = Self {
            socket: socket.to_owned(),
            public,
        };
        // Anyone can have the public half, so the agent must show that it has the private one.
        let challenge = random_hex::<32>()?;
        key.sign(Namespace::Possession, challenge.as_bytes())?;
        Ok(key)
    }

    /// Has the agent sign, and verifies its signature.
    fn sign(&self, namespace: Namespace, message: &[u8]) -> Result<String> {
        let key = self.public.key_data();
        let signature = ssh::sign_with(key, namespace, message, |data| self.sign_bare(data))?;
        match Signed::verify(namespace, message.to_vec(), signature.as_bytes()) {
            Ok(_) => Ok(signature),
            Err(fault) => Err(Error::invalid(format!("the ssh-agent's signature {fault}"))
                .hint("use a current ssh-agent, and a key that is strong enough")),
        }
    }

    fn sign_bare(&self, data: &[u8]) -> Result<ssh_key::Signature> {
        let key_blob = self.public.to_bytes().or_fault("cannot encode the key")?;
        let flags = if self.public.key_data().is_rsa() {
            RSA_SHA2_512
        } else {
            0
        };
        let request = [
            &[SIGN_REQUEST][..],
            &length_prefixed(&key_blob),
            &length_prefixed(data),
            &flags.to_be_bytes(),
        ]
        .concat();
        let response = self.send(&request).map_err(|cause| {
            Error::invalid(format!(
                "the ssh-agent at {} does not answer: {cause}",
                self.socket.display()
            ))
            .caused_by(cause)
        })?;

        // The signature follows the message type and its own length.
        if let [SIGN_RESPONSE, _, _, _, _, blob @ ..] = response.as_slice()
            && let Ok(signature) = ssh_key::Signature::try_from(blob)
        {
            return Ok(signature);
        }
        Err(Error::invalid(format!(
            "the ssh-agent does not sign with the key {}",
            PublicKey::of_ssh(self.public.key_data()).fingerprint()
        ))
        .hint("add it with `ssh-add`"))
    }

    /// Sends one request to the agent, and returns its response.
    fn send(&self, request: &[u8]) -> io::Result<Vec<u8>> {
        let mut stream = UnixStream::connect(&self.socket)?;
        stream.write_all(&length_prefixed(request))?;

        let mut length_bytes = [0; 4];
        stream.read_exact(&mut length_bytes)?;
        let length = u32::from_be_bytes(length_bytes).min(MAX_RESPONSE_BYTES);

        let mut response = Vec::new();
        stream.take(u64::from(length)).read_to_end(&mut response)?;
        Ok(response)
    }
}

/// Encodes bytes as SSH does: after their length, as four big-endian bytes.
fn length_prefixed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}
