//! Parsing and decrypting a file. The bytes are not authenticated yet, so only the sandbox may call
//! this.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use age::armor::ArmoredReader;
use age::{DecryptError, Decryptor, Identity};
use age_core::format::{FileKey, Stanza};
use pgp::composed::{DecryptionOptions, Esk, Message, PlainSessionKey, TheRing};
use pgp::packet::PacketTrait;
use pgp::ser::Serialize;
use pgp::types::Seipdv1ReadMode;

use super::{SessionKey, WrappedKeys};

const BUFFER_BYTES: usize = 1 << 20;
/// The most recipients of a file that are looked at, since each may cost an operation with a key.
const MAX_RECIPIENTS: usize = 100;
const DAMAGED: &str =
    "cannot be decrypted: it was changed or cut short, or it is not an OpenPGP or age file";

/// The reason why a file could not be decrypted.
pub enum DecryptionFailure {
    /// What is wrong with the file. It continues a sentence that begins with the file.
    Refused(&'static str),
    /// The operating system failed, which says nothing about the file.
    Io(io::Error),
}

type Outcome<T> = Result<T, DecryptionFailure>;

/// Reads the session key from the beginning of a file, as it is encrypted for each recipient.
pub fn read_wrapped_keys(file: File) -> Outcome<WrappedKeys> {
    let mut source = BufReader::new(file);
    if is_age(source.fill_buf()?) {
        let decryptor = Decryptor::new_buffered(ArmoredReader::new(source)).map_err(damaged)?;
        if decryptor.is_scrypt() {
            return Err(under_passphrase());
        }
        let collector = StanzaCollector::default();
        // The collector unwraps nothing, so this always fails.
        let _ = decryptor.decrypt(std::iter::once(&collector as &dyn Identity));
        return Ok(WrappedKeys::Age(collector.0.take()));
    }

    let Message::Encrypted { esk, .. } = parse_openpgp(source)? else {
        return Ok(WrappedKeys::None);
    };
    let mut packets = Vec::new();
    for wrapped in esk.iter().take(MAX_RECIPIENTS) {
        if let Esk::PublicKeyEncryptedSessionKey(_) = wrapped {
            packets.push(wrapped.to_bytes().map_err(damaged)?);
        }
    }
    if packets.is_empty() {
        return Err(under_passphrase());
    }
    Ok(WrappedKeys::OpenPgp(packets))
}

/// Gives `sink` the file's content, a piece at a time. Returns the OpenPGP signatures that were
/// inside the file, as a detached signature, unverified. It is empty if there were none.
///
/// Damage may show only at the end, so all that `sink` was given must be dropped after an error.
pub fn decrypt(
    file: File,
    key: &SessionKey,
    sink: &mut dyn FnMut(&[u8]) -> io::Result<()>,
) -> Outcome<Vec<u8>> {
    let source = BufReader::with_capacity(BUFFER_BYTES, file);
    let mut message = match key {
        SessionKey::Age(key) => {
            let decryptor = Decryptor::new_buffered(ArmoredReader::new(source)).map_err(damaged)?;
            let identity = KnownFileKey(*key);
            let identities = std::iter::once(&identity as &dyn Identity);
            copy(&mut decryptor.decrypt(identities).map_err(damaged)?, sink)?;
            return Ok(Vec::new());
        }
        SessionKey::OpenPgp { cipher, key } => {
            decrypt_openpgp(parse_openpgp(source)?, *cipher, key)?
        }
        SessionKey::None => parse_openpgp(source)?,
    };
    // The first call opens compression around the signatures, and the second that inside them.
    message = message.decompress().map_err(damaged)?;
    message = message.decompress().map_err(damaged)?;

    // The content is read beneath the signatures, where it is not hashed. The caller has to hash it
    // anyway, because it cannot take the sandbox's word for a signature.
    let content = match &mut message {
        Message::Signed { reader, .. } => reader.get_mut()?,
        unsigned => unsigned,
    };
    let Message::Literal { reader, .. } = content else {
        return Err(DecryptionFailure::Refused(
            "has more layers of OpenPGP than GnuPG writes",
        ));
    };
    copy(reader, sink)?;
    // This reads the signatures, and verifies that the file is whole and ends here.
    copy(&mut message, sink)?;

    let mut signatures = Vec::new();
    if let Message::Signed { reader, .. } = &message {
        for packet in reader.signatures()?.unwrap_or_default() {
            packet
                .signature()
                .to_writer_with_header(&mut signatures)
                .map_err(damaged)?;
        }
    }
    Ok(signatures)
}

pub(super) fn is_age(start: &[u8]) -> bool {
    begins_with(start, "age-encryption.org/") || begins_with(start, "-----BEGIN AGE ENCRYPTED FILE")
}

pub(super) fn begins_with(start: &[u8], text: &str) -> bool {
    start.trim_ascii_start().starts_with(text.as_bytes())
}

fn parse_openpgp(source: BufReader<File>) -> Outcome<Message<'static>> {
    let (message, _) = Message::from_reader(source).map_err(damaged)?;
    Ok(message)
}

fn decrypt_openpgp(
    message: Message<'static>,
    cipher: Option<u8>,
    key: &[u8],
) -> Outcome<Message<'static>> {
    if let Message::Encrypted { edata, .. } = &message
        && edata.tag()? == pgp::types::Tag::SymEncryptedData
    {
        return Err(DecryptionFailure::Refused(
            "is encrypted without integrity protection, as only very old programs write it",
        ));
    }
    let session_key = match cipher {
        Some(cipher) => PlainSessionKey::V3_4 {
            sym_alg: cipher.into(),
            key: key.into(),
        },
        None => PlainSessionKey::V6 { key: key.into() },
    };
    // By default the library keeps a whole message in memory until it has checked its integrity.
    let decrypt_options = DecryptionOptions::new()
        .enable_gnupg_aead()
        .set_seipdv1_read_mode(Seipdv1ReadMode::Streaming);
    let ring = TheRing {
        session_keys: vec![session_key],
        decrypt_options,
        ..TheRing::default()
    };
    let (decrypted, _) = message.decrypt_the_ring(ring, true).map_err(damaged)?;
    Ok(decrypted)
}

fn copy(source: &mut impl Read, sink: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> Outcome<()> {
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    while source.take(BUFFER_BYTES as u64).read_to_end(&mut buffer)? > 0 {
        sink(&buffer).map_err(DecryptionFailure::Io)?;
        buffer.clear();
    }
    Ok(())
}

/// An age identity that unwraps nothing, and notes what it was asked to unwrap.
#[derive(Default)]
struct StanzaCollector(RefCell<Vec<super::AgeStanza>>);

impl Identity for StanzaCollector {
    fn unwrap_stanza(&self, stanza: &Stanza) -> Option<Result<FileKey, DecryptError>> {
        let mut stanzas = self.0.borrow_mut();
        if stanzas.len() < MAX_RECIPIENTS {
            stanzas.push((stanza.tag.clone(), stanza.args.clone(), stanza.body.clone()));
        }
        None
    }
}

/// An age identity that has the file's key already.
struct KnownFileKey([u8; 16]);

impl Identity for KnownFileKey {
    fn unwrap_stanza(&self, _: &Stanza) -> Option<Result<FileKey, DecryptError>> {
        Some(Ok(FileKey::new(Box::new(self.0))))
    }
}

fn damaged<E>(_: E) -> DecryptionFailure {
    DecryptionFailure::Refused(DAMAGED)
}

fn under_passphrase() -> DecryptionFailure {
    DecryptionFailure::Refused("is encrypted with a passphrase, and not to a key of this site")
}

impl From<io::Error> for DecryptionFailure {
    fn from(error: io::Error) -> Self {
        if error.raw_os_error().is_some() {
            Self::Io(error)
        } else {
            Self::Refused(DAMAGED)
        }
    }
}
