//! Deliveries of one signed file, without a manifest. It comes in one of these forms:
//!
//! - `orders.csv` with `orders.csv.asc`, `.sig`, `.p7s` or `.minisig`. The file may be encrypted.
//! - `orders.csv.age` or `orders.csv.gpg`, with a signature of `orders.csv`.
//! - `orders.csv.gpg` alone, with its signature inside.
//!
//! In the last two, the sandbox decrypts the file first. Its content is only hashed until the
//! signature holds.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use icelock_base::{Finding, Result, clock};
use icelock_site::durable;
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
        let has_signature_suffix = signed_name(name).is_some();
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
        let mut set_aside = None;
        for name in self.unclaimed_files() {
            if self.is_taken(&name) || bags.iter().any(|bag| name.starts_with(bag)) {
                continue;
            }
            let found = SignedFile::find(&self.folder, &name);
            let Some(found) = self.ok_or_record_fault(None, found) else {
                continue;
            };
            if found.as_ref().is_none_or(|file| file.signature.is_none())
                && self.media.is_none()
                && self.are_quiet([&name])
            {
                let reunited = self.reunite(&name, &mut set_aside);
                if let Some(delivery) = self.ok_or_record_fault(None, reunited).flatten() {
                    self.claim(&delivery);
                    deliveries.push(delivery);
                    continue;
                }
            }
            let Some(file) = found else {
                continue;
            };
            if file.signature.is_none() && self.unsigned_feed_of(&name).is_some() {
                continue;
            }

            let mut names = vec![name];
            names.extend(file.signature.clone());
            names.extend(self.checksum_files_of(&file.name));
            let open = |runner: &Self, is_final| {
                runner.open_signed_file(&file, &names[1..], None, is_final)
            };
            deliveries.extend(self.take_files(&names, open));
        }
        deliveries
    }

    /// Returns the delivery that a lone file or signature makes with its other half, if that came
    /// so much earlier that it was set aside. `set_aside` is filled when it is first needed.
    fn reunite(
        &self,
        name: &str,
        set_aside: &mut Option<HashMap<String, PathBuf>>,
    ) -> Result<Option<Delivery<'a>>> {
        if self.folder.regular_file(name).is_none() {
            return Ok(None);
        }
        let set_aside = match set_aside {
            Some(known) => known,
            None => set_aside.insert(self.landing.recently_set_aside()?),
        };
        let mut pairs =
            Vec::from_iter(signature_names(name).map(|signature| (name.to_owned(), signature)));
        pairs.extend(signed_name(name).map(|signed| (signed.to_owned(), name.to_owned())));
        for (signed, signature) in pairs {
            let other = if signed == name { &signature } else { &signed };
            let Some(path) = set_aside
                .get(other)
                .filter(|path| path.is_file() && !self.folder.entries.contains_key(other))
            else {
                continue;
            };
            if ManifestName::of(base_name(&signed)).is_some() {
                continue;
            }
            let file_name = PathBuf::from(path.file_name().unwrap_or_default());
            let earlier = Folder::from_files(durable::parent(path), [(other.clone(), file_name)])?;
            let file = SignedFile {
                name: signed,
                signature: Some(signature.clone()),
                is_signed_inside: false,
            };
            if let Opened::Delivery(delivery) =
                self.open_signed_file(&file, &[signature], Some(&earlier), false)?
            {
                return Ok(Some(*delivery));
            }
        }
        Ok(None)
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

    /// `earlier` lists any of the files that is not in this pass's folder.
    fn open_signed_file(
        &self,
        file: &SignedFile,
        companions: &[String],
        earlier: Option<&Folder>,
        is_final: bool,
    ) -> Result<Opened<'a>> {
        let landing = &self.landing;
        let site = landing.site;
        let folder_of = |name: &str| {
            earlier
                .filter(|folder| folder.entries.contains_key(name))
                .unwrap_or(&self.folder)
        };
        let mut copies = Copies::new(&file.name);
        let Some(path) = copies.copy(
            landing,
            folder_of(&file.name),
            &file.name,
            !file.is_signed_inside,
        )?
        else {
            return Ok(Opened::still_changing());
        };
        let mut signature = None;
        for name in companions {
            let Some(copy) = copies.copy(landing, folder_of(name), name, false)? else {
                return Ok(Opened::still_changing());
            };
            if file.signature.as_ref() == Some(name) {
                signature = Some(read_signature(&copy)?);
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

        let keys = site.verifying_keys();
        let now = clock::now();
        let signature_bytes = signature.as_deref().unwrap_or_default();
        let verify =
            |signed: &Path| Proof::verify(&Content::of_file(signed), signature_bytes, &keys, now);
        let (content, verified) = match &decrypted {
            Some(Decrypted { file, .. }) => {
                let task = landing.monitor.task("copying to the vault", file.bytes);
                let (copy, verified) = landing.vault.move_in(&file.path, &task, verify)?;
                (Some((&file.name, copy)), verified)
            }
            None => (None, verify(&path)),
        };
        let sender = verified?
            .map_err(|fault| Unauthenticated::for_fault(site, THE_FILE, &fault))
            .and_then(|proof| Ok((accept_signer(site, THE_FILE, &proof, now)?, proof)));
        let (person, proof) = match sender {
            Ok(sender) => sender,
            // A file that was set aside may be another of the same name, so its refusal says
            // nothing.
            Err(refusal) if earlier.is_some() => {
                return Ok(Opened::Waiting(refusal.finding.problem));
            }
            Err(refusal) => return copies.into_refusal(refusal, signature, is_final),
        };

        // Without a default label the file cannot be a delivery, so its manifest is probably on its
        // way.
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
        if let Some((name, copy)) = content {
            copies.add(name, copy, Stamp::default(), true);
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
    for candidate in signature_names(name) {
        if folder.regular_file(&candidate).is_some()
            && !(inner_name(&candidate).is_some() && is_message(folder, &candidate)?)
        {
            return Ok(Some(candidate));
        }
    }
    Ok(None)
}

/// Returns the names that a file's signature may have. Mainframes write them in upper case.
fn signature_names(name: &str) -> impl Iterator<Item = String> {
    SIGNATURE_SUFFIXES.into_iter().flat_map(move |suffix| {
        [
            format!("{name}{suffix}"),
            format!("{name}{}", suffix.to_uppercase()),
        ]
    })
}

/// Returns the name of the file that a signature of this name is for.
fn signed_name(signature: &str) -> Option<&str> {
    SIGNATURE_SUFFIXES.iter().find_map(|suffix| {
        signature
            .strip_suffix(suffix)
            .or(signature.strip_suffix(&suffix.to_uppercase()))
    })
}

fn is_message(folder: &Folder, name: &str) -> Result<bool> {
    let Some(entry) = folder.regular_file(name) else {
        return Ok(false);
    };
    match folder.open(entry)? {
        Some((file, _)) => Ok(encryption::is_message(file)?),
        None => Ok(false),
    }
}

fn read_signature(path: &Path) -> Result<Vec<u8>> {
    let mut signature = Vec::new();
    fs_err::File::open(path)?
        .take(MAX_SIGNATURE_BYTES)
        .read_to_end(&mut signature)?;
    Ok(signature)
}
