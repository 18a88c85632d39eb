//! Deliveries of one signed file, without a manifest. It comes in one of these forms:
//!
//! - `orders.csv` with `orders.csv.asc`, `.sig`, `.p7s` or `.minisig`. The file may be encrypted.
//! - `orders.csv.age` or `orders.csv.gpg`, with a signature of `orders.csv`.
//! - `orders.csv.gpg` alone, with its signature inside.
//!
//! In the last two, the sandbox decrypts the file first. Its content is only hashed until the
//! signature holds.

use std::io::Read;
use std::path::PathBuf;

use icelock_base::{Error, Finding, Result, clock};
use icelock_trust::encryption::{self, inner_name};
use icelock_trust::{Content, ManifestName, Proof, SIGNATURE_SUFFIXES, bag};
use icelock_validators::{Decrypted, InputFile};

use super::PassRunner;
use super::handover::{Copies, Opened};
use crate::authentication::{Sender, Unauthenticated, accept_signer, signature_error};
use crate::inbox::folder::{Folder, Stamp, base_name, beside_manifest};
use crate::inbox::receive::Delivery;

const THE_FILE: &str = "the file";

/// The endings of the checksum files that senders put beside a signed file.
const CHECKSUM_SUFFIXES: [&str; 4] = [".sha256", ".sha512", ".sha1", ".md5"];

/// A file that has a signature beside it, or may have one inside.
pub(crate) struct SignedFile {
    pub name: String,
    /// The name of the detached signature.
    pub signature: Option<String>,
    /// Whether the signature is over the file's content, and not over its encrypted bytes.
    pub is_signed_inside: bool,
}

impl SignedFile {
    /// Returns the file `name` with its signature, if it is one of the forms above.
    pub fn find(folder: &Folder, name: &str) -> Result<Option<Self>> {
        let has_signature_suffix = SIGNATURE_SUFFIXES
            .iter()
            .any(|suffix| name.ends_with(suffix));
        let is_message = inner_name(name).is_some() && is_message(folder, name)?;
        if (has_signature_suffix && !is_message)
            || ManifestName::of(base_name(name)).is_some()
            || folder.regular_file(name).is_none()
        {
            return Ok(None);
        }
        let file = |signature, is_signed_inside| {
            Ok(Some(Self {
                name: name.to_owned(),
                signature,
                is_signed_inside,
            }))
        };
        if let Some(signature) = find_signature(folder, name)? {
            return file(Some(signature), false);
        }
        match inner_name(name) {
            Some(inner) if is_message && !folder.entries.contains_key(inner) => {
                file(find_signature(folder, inner)?, true)
            }
            Some(_) if is_message => file(None, true),
            _ => Ok(None),
        }
    }
}

impl<'a> PassRunner<'a> {
    /// Returns the authenticated deliveries among the unclaimed files. Those that are refused are
    /// quarantined here.
    pub(super) fn find_signed_files(&mut self) -> Vec<Delivery<'a>> {
        let mut deliveries = Vec::new();
        let bags = self.bag_folders();
        for name in self.unclaimed_files() {
            if self.is_taken(&name) || bags.iter().any(|bag| name.starts_with(bag)) {
                continue;
            }
            let found = SignedFile::find(&self.folder, &name);
            let Some(file) = self.ok_or_record_fault(None, found).flatten() else {
                continue;
            };
            if file.signature.is_none() && self.unsigned_feed_of(&name).is_some() {
                continue;
            }

            let mut names = vec![name];
            names.extend(file.signature.clone());
            names.extend(self.checksum_files_of(&file.name));
            let open =
                |runner: &Self, is_final| runner.open_signed_file(&file, &names[1..], is_final);
            deliveries.extend(self.take_files(&names, open));
        }
        deliveries
    }

    /// Returns the payload folder of each bag. A bag's files are never deliveries by themselves.
    fn bag_folders(&self) -> Vec<String> {
        let declarations = self
            .folder
            .entries
            .keys()
            .filter(|name| base_name(name) == bag::DECLARATION);
        declarations
            .map(|name| beside_manifest(name, bag::PAYLOAD_FOLDER))
            .collect()
    }

    /// Returns the unsigned checksum files that are named after a file. The signature makes them
    /// needless, and they must not be taken for manifests that lack one.
    fn checksum_files_of(&self, name: &str) -> Vec<String> {
        let is_present = |name: &String| self.folder.regular_file(name).is_some();
        let is_signed = |name: &String| {
            SIGNATURE_SUFFIXES
                .iter()
                .any(|suffix| is_present(&format!("{name}{suffix}")))
        };
        CHECKSUM_SUFFIXES
            .iter()
            .map(|suffix| format!("{name}{suffix}"))
            .filter(|name| is_present(name) && !is_signed(name))
            .collect()
    }

    fn open_signed_file(
        &self,
        file: &SignedFile,
        companions: &[String],
        is_final: bool,
    ) -> Result<Opened<'a>> {
        let landing = &self.landing;
        let site = landing.site;
        let mut copies = Copies::new(&file.name);
        let Some(path) = copies.copy(landing, &self.folder, &file.name, !file.is_signed_inside)?
        else {
            return Ok(Opened::still_changing());
        };
        let mut signature = None;
        for name in companions {
            let Some(copy) = copies.copy(landing, &self.folder, name, false)? else {
                return Ok(Opened::still_changing());
            };
            if file.signature.as_ref() == Some(name) {
                signature = Some(read_start(fs_err::File::open(copy)?, MAX_SIGNATURE_BYTES)?);
            }
        }

        let mut decrypted = None;
        if file.is_signed_inside {
            match self.decrypt(&file.name, path.clone(), &mut signature)? {
                Ok(content) => decrypted = Some(content),
                Err(finding) => {
                    return copies.into_refusal(
                        Unauthenticated::by(site, *finding, None, false),
                        signature,
                        is_final,
                    );
                }
            }
        }
        let signed_path = decrypted
            .as_ref()
            .map_or(&path, |content| &content.file.path);

        // The content is copied for the vault while it is hashed for the signature.
        let keys = site.verifying_keys();
        let now = clock::now();
        let signature_bytes = signature.as_deref().unwrap_or_default();
        let (verified, content_copy) = std::thread::scope(|scope| {
            let verifying = scope.spawn(|| {
                Proof::verify(&Content::of_file(signed_path), signature_bytes, &keys, now)
            });
            let copy = decrypted.as_ref().map(|content| {
                let task = landing
                    .monitor
                    .task("copying to the vault", content.file.bytes);
                landing
                    .vault
                    .copy_in(fs_err::File::open(&content.file.path)?, false, &task)
            });
            (verifying.join(), copy)
        });
        let sender = verified
            .map_err(|_| Error::fault("a signature could not be verified"))??
            .map_err(|fault| Unauthenticated::for_fault(site, THE_FILE, &fault))
            .and_then(|proof| Ok((accept_signer(site, THE_FILE, &proof, now)?, proof)));
        let (person, proof) = match sender {
            Ok(sender) => sender,
            Err(refusal) => return copies.into_refusal(refusal, signature, is_final),
        };

        // Without a default label the file cannot be a delivery, so its manifest is probably on its way.
        let mut feeds = site
            .feeds
            .values()
            .filter(|feed| feed.signers.contains(&person.name));
        if !is_final && feeds.all(|feed| feed.default_label.is_none()) {
            return Ok(Opened::Waiting(format!(
                "no manifest lists it, and no feed of {} has a `default_label`",
                person.name
            )));
        }
        if let (Some(content), Some(copy)) = (&decrypted, content_copy) {
            copies.add(&content.file.name, copy?, Stamp::default(), true);
        }
        copies.into_delivery(site, Sender::Signer { person, proof }, signature, None)
    }

    /// Opens the layers that lie over the signature. If there is no detached `signature`, this sets
    /// it to the one that the file has inside.
    fn decrypt(
        &self,
        name: &str,
        path: PathBuf,
        signature: &mut Option<Vec<u8>>,
    ) -> Result<Result<Decrypted, Box<Finding>>> {
        let bytes = fs_err::metadata(&path)?.len();
        let file = InputFile {
            name: name.to_owned(),
            path,
            bytes,
            holds_rows: true,
            ..InputFile::default()
        };
        let keys = self.landing.site.decryption.read_keys()?;
        let is_signed_layer =
            |layer: &Decrypted| signature.is_some() || !layer.signatures.is_empty();
        let content = match self.landing.unwrap_layers(&file, &keys, is_signed_layer)? {
            Ok(content) => content,
            Err(finding) => return Ok(Err(finding)),
        };
        if !is_signed_layer(&content) {
            let hint = format!(
                "use `gpg --sign --encrypt`, or send a signature beside it, such as {}.sig",
                base_name(name)
            );
            return Ok(Err(Box::new(signature_error(
                "the file is encrypted, but it is not signed",
                hint,
            ))));
        }
        signature.get_or_insert_with(|| content.signatures.clone());
        Ok(Ok(content))
    }
}

/// A longer signature is cut short, and so refused.
const MAX_SIGNATURE_BYTES: u64 = 16 << 20;

/// Returns the name of the detached signature of `name`. GnuPG gives an armoured message the same
/// ending as a signature.
pub(super) fn find_signature(folder: &Folder, name: &str) -> Result<Option<String>> {
    for suffix in SIGNATURE_SUFFIXES {
        let candidate = format!("{name}{suffix}");
        if folder.regular_file(&candidate).is_some()
            && !(inner_name(&candidate).is_some() && is_message(folder, &candidate)?)
        {
            return Ok(Some(candidate));
        }
    }
    Ok(None)
}

fn is_message(folder: &Folder, name: &str) -> Result<bool> {
    let Some(entry) = folder.regular_file(name) else {
        return Ok(false);
    };
    match folder.open(entry)? {
        Some((file, _)) => Ok(encryption::is_message(&read_start(file, 64)?)),
        None => Ok(false),
    }
}

fn read_start(file: impl Read, length: u64) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    file.take(length).read_to_end(&mut start)?;
    Ok(start)
}
