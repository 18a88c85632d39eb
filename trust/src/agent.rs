//! Signing through ssh-agent, so that a private key need never be in a file that icelock reads.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use icelock_base::{Error, Result, random_hex};

use crate::{Namespace, PublicKey, SecretKey};

/// The message type `SSH_AGENTC_SIGN_REQUEST` of the agent's protocol.
const SIGN_REQUEST: u8 = 13;
/// The message type `SSH_AGENT_SIGN_RESPONSE` of the agent's protocol.
const SIGN_RESPONSE: u8 = 14;
const MAX_RESPONSE_BYTES: u32 = 4096;

/// A person's key, of which they have shown that they hold the private half.
pub enum PersonalKey {
    File(Box<SecretKey>),
    Agent(AgentKey),
}

/// A key whose private half an ssh-agent holds.
pub struct AgentKey {
    socket: PathBuf,
    public: PublicKey,
}

impl PersonalKey {
    /// Opens the key at `path`. `agent` is the socket of the ssh-agent, if one is running.
    ///
    /// If the file is a public key, the agent signs, as it does for ssh-keygen. The agent also
    /// signs for a private key that has a passphrase, if it holds that key.
    pub fn open(
        path: &Path,
        agent: Option<&Path>,
        passphrase: impl FnOnce() -> Result<String>,
    ) -> Result<Self> {
        if let Ok(public) = PublicKey::read(path) {
            let key = AgentKey::open(agent, public).map_err(|error| {
                error
                    .at(format_args!("{} is a public key", path.display()))
                    .hint(
                        "give the private key, without .pub, or add that to the agent with \
                         `ssh-add`",
                    )
            })?;
            return Ok(Self::Agent(key));
        }

        if let Some(public) = SecretKey::read_public_if_encrypted(path)
            && let Ok(key) = AgentKey::open(agent, public)
        {
            return Ok(Self::Agent(key));
        }

        let key = SecretKey::read(path, passphrase)?;
        Ok(Self::File(Box::new(key)))
    }

    pub fn public(&self) -> PublicKey {
        match self {
            Self::File(key) => key.public(),
            Self::Agent(key) => key.public,
        }
    }

    pub fn sign(&self, namespace: Namespace, message: &[u8]) -> Result<String> {
        match self {
            Self::File(key) => key.sign(namespace, message),
            Self::Agent(key) => key.sign(namespace, message),
        }
    }
}

impl AgentKey {
    /// Fails unless an agent is running and holds the private half of `public`.
    fn open(socket: Option<&Path>, public: PublicKey) -> Result<Self> {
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

    fn sign(&self, namespace: Namespace, message: &[u8]) -> Result<String> {
        self.public
            .sign_with(namespace, message, |data| self.sign_raw(data))
    }

    /// Asks the agent for a bare signature of `data`, and verifies it.
    fn sign_raw(&self, data: &[u8]) -> Result<[u8; 64]> {
        let key_blob = [
            length_prefixed(b"ssh-ed25519"),
            length_prefixed(self.public.bytes()),
        ]
        .concat();
        let no_flags = [0_u8; 4];
        let request = [
            &[SIGN_REQUEST][..],
            &length_prefixed(&key_blob),
            &length_prefixed(data),
            &no_flags,
        ]
        .concat();

        let response = self.send(&request).map_err(|cause| {
            Error::invalid(format!(
                "the ssh-agent at {} does not answer: {cause}",
                self.socket.display()
            ))
            .caused_by(cause)
        })?;

        // The signature's bytes come last in the response.
        if let Some(body) = response.strip_prefix(&[SIGN_RESPONSE])
            && let Some(signature) = body.last_chunk::<64>()
            && self.public.verifies_raw(data, signature)
        {
            return Ok(*signature);
        }
        Err(Error::invalid(format!(
            "the ssh-agent does not sign with the key {}",
            self.public.fingerprint()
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
