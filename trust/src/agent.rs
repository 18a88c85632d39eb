//! Signing through ssh-agent, so that a private key need never be in a file that icelock reads.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use crate::{Error, Namespace, PublicKey, Result, SecretKey, random_hex};

const SIGN_REQUEST: u8 = 13;
const SIGN_RESPONSE: u8 = 14;
const LONGEST_ANSWER: u32 = 4096;

/// A person's key, of which they have shown that they hold the private half.
pub enum PersonalKey {
    File(Box<SecretKey>),
    Agent(AgentKey),
}

pub struct AgentKey {
    socket: PathBuf,
    public: PublicKey,
}

impl PersonalKey {
    /// A public key's file means the agent, as it does to ssh-keygen. So does a private key with a passphrase,
    /// if the agent holds it.
    pub fn open(path: &Path, agent: Option<&Path>, passphrase: impl FnOnce() -> Result<String>) -> Result<Self> {
        let in_agent = |public| {
            let socket = agent.ok_or_else(|| Error::invalid("no ssh-agent is running: SSH_AUTH_SOCK is not set"))?;
            let key = AgentKey { socket: socket.to_owned(), public };
            // Anyone has the public half, so the agent must show that it has the other.
            key.sign(Namespace::Possession, random_hex::<32>()?.as_bytes()).map(|_| Self::Agent(key))
        };
        if let Ok(public) = PublicKey::read(path) {
            return in_agent(public).map_err(|error| {
                error
                    .at(format_args!("{} is a public key", path.display()))
                    .hint("give the private key, without .pub, or add that to the agent with `ssh-add`")
            });
        }
        match SecretKey::public_if_locked(path).map(in_agent) {
            Some(Ok(key)) => Ok(key),
            _ => SecretKey::read(path, passphrase).map(|key| Self::File(key.into())),
        }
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
    fn sign(&self, namespace: Namespace, message: &[u8]) -> Result<String> {
        self.public.sign_with(namespace, message, |data| {
            let key = [framed(b"ssh-ed25519"), framed(self.public.bytes())].concat();
            let request = [&[SIGN_REQUEST][..], &framed(&key), &framed(data), &[0; 4]].concat();
            let answer = self.ask(&request).map_err(|cause| {
                Error::invalid(format!("the ssh-agent at {} does not answer: {cause}", self.socket.display()))
            })?;
            // The signature's bytes come last.
            let signature = answer.strip_prefix(&[SIGN_RESPONSE]).and_then(<[u8]>::last_chunk::<64>);
            signature.filter(|signature| self.public.verifies_raw(data, *signature)).copied().ok_or_else(|| {
                Error::invalid(format!("the ssh-agent does not sign with the key {}", self.public.fingerprint()))
                    .hint("add it with `ssh-add`")
            })
        })
    }

    fn ask(&self, request: &[u8]) -> io::Result<Vec<u8>> {
        let (mut stream, mut length, mut answer) = (UnixStream::connect(&self.socket)?, [0; 4], Vec::new());
        stream.write_all(&framed(request))?;
        stream.read_exact(&mut length)?;
        stream.take(u32::from_be_bytes(length).min(LONGEST_ANSWER).into()).read_to_end(&mut answer)?;
        Ok(answer)
    }
}

fn framed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}
