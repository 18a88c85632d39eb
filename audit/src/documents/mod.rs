//! The documents that the site writes about itself for others to keep: evidence, reports and
//! receipts. None of them holds a cell value.

mod evidence;
mod reads;
mod receipt;
mod report;
mod roles;
mod verify;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use askama::Template;
use icelock_base::{Context, Digest, Error, Result, clock, text};
use icelock_exporter::{Document, Sheet, pipeline};
use icelock_ledger::RequestId;
use icelock_review::exports::{Sending, begin_export};
use icelock_review::{Caller, Gate, Writer};
use icelock_site::durable;
use icelock_trust::{
    Checksum, Headers, ListedFile, MANIFEST_SUFFIX, Manifest, Namespace, SIGNATURE_SUFFIX,
};
use serde::Serialize;

pub use self::evidence::evidence;
pub use self::receipt::{Reconciled, receipt, reconcile};
pub use self::report::{Span, report, send_report};
pub use self::verify::{EvidenceSummary, verify_evidence};

/// The version of the format of evidence and reports.
const FORMAT: i64 = 1;

const SUMMARY: &str = "summary.html";

/// A set of files, together with a manifest of them that the site key has signed.
pub struct Bundle {
    pub name: String,
    pub files: BTreeMap<String, Vec<u8>>,
}

impl Bundle {
    /// Writes the files into a folder, which must be new or empty.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let is_taken = match folder.read_dir() {
            Ok(mut entries) => entries.next().is_some(),
            Err(_) => folder.exists(),
        };
        if is_taken {
            return Err(
                Error::invalid(format!("{} is not an empty folder", folder.display()))
                    .hint("name a new one; nothing is overwritten"),
            );
        }

        durable::create_folder(folder)?;
        for (name, content) in &self.files {
            durable::write(&folder.join(name), content)?;
        }
        Ok(())
    }

    /// Returns a tar archive that has the files in a folder with the bundle's name.
    pub fn to_tar(&self) -> Result<Vec<u8>> {
        let mut archive = tar::Builder::new(Vec::new());
        for (name, content) in &self.files {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            header.set_mode(0o644);
            header.set_mtime(clock::now().timestamp().unsigned_abs());
            archive.append_data(
                &mut header,
                format!("{}/{name}", self.name),
                content.as_slice(),
            )?;
        }
        Ok(archive.into_inner()?)
    }

    /// Reads an archive that [`Bundle::to_tar`] made. It does not verify the signature.
    ///
    /// Any tool must unpack exactly what is verified. So the archive may have only plain files,
    /// each once, in one folder.
    pub fn from_tar(archive: impl Read) -> Result<Self> {
        let mut bundle = Self {
            name: String::new(),
            files: BTreeMap::new(),
        };
        let mut archive = tar::Archive::new(archive);
        archive.set_ignore_zeros(true);
        let unreadable = "the archive is cut short or damaged";
        for entry in archive.entries().or_invalid(unreadable)? {
            let mut entry = entry.or_invalid(unreadable)?;
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let (folder, name) = path.split_once('/').unwrap_or_default();
            if bundle.name.is_empty() {
                folder.clone_into(&mut bundle.name);
            }
            if entry.header().entry_type().is_dir() && folder == bundle.name && name.is_empty() {
                continue;
            }
            let belongs = entry.header().entry_type().is_file()
                && folder == bundle.name
                && text::is_plain_name(name)
                && !bundle.files.contains_key(name);
            if !belongs {
                return Err(Error::refused(format!(
                    "the archive has {:?}, which icelock did not put there",
                    text::clipped(&path)
                ))
                .hint("do not rely on it; ask for it again"));
            }
            let mut content = Vec::new();
            entry.read_to_end(&mut content).or_invalid(unreadable)?;
            bundle.files.insert(name.to_owned(), content);
        }
        Ok(bundle)
    }

    /// Reads a file, if it is a tar archive with a summary page, as the console's downloads are.
    pub fn read_if_archive(path: &Path) -> Result<Option<Self>> {
        const MAX_BYTES: u64 = 1 << 30;
        if !path
            .metadata()
            .is_ok_and(|file| file.is_file() && file.len() <= MAX_BYTES)
        {
            return Ok(None);
        }
        let open = || fs_err::File::open(path).or_invalid("cannot read what is to be verified");
        let is_summary = |entry: tar::Entry<'_, _>| {
            entry
                .path_bytes()
                .split(|byte| *byte == b'/')
                .skip(1)
                .eq([SUMMARY.as_bytes()])
        };
        if !tar::Archive::new(open()?)
            .entries()?
            .map_while(Result::ok)
            .any(is_summary)
        {
            return Ok(None);
        }
        Self::from_tar(open()?)
            .map(Some)
            .map_err(|error| error.at(path.display()))
    }
}

/// The page that lets a person read a bundle.
#[derive(Template)]
#[template(path = "summary.html")]
struct Summary<'a> {
    title: &'a str,
    banner: &'a str,
    facts: &'a [(&'a str, String)],
    sheets: &'a [(String, Sheet)],
}

/// Adds the summary page to the files, and lists them all in a manifest that the site key signs.
fn sign_bundle(
    gate: &Gate,
    name: String,
    mut files: BTreeMap<String, Vec<u8>>,
    summary: &Summary<'_>,
) -> Result<Bundle> {
    let mut facts = summary.facts.to_vec();
    facts.push(("Site", format!("{} ({})", gate.site().name, gate.origin())));
    facts.push(("Written", text::time(clock::now())));
    let html = Summary {
        facts: &facts,
        ..*summary
    }
    .render()
    .or_fault("cannot write the summary")?;
    files.insert(
        SUMMARY.to_owned(),
        text::printable_lines(&html).into_bytes(),
    );

    let listed = files.iter().map(|(name, content)| {
        ListedFile::new(name.clone(), Checksum::Sha256(Digest::of(content)))
    });
    let headers = Headers {
        label: Some(summary.banner.to_owned()),
        ..Headers::default()
    };
    let manifest = Manifest {
        headers,
        files: listed.collect(),
    }
    .to_text();
    let signature = gate
        .site()
        .layout
        .site_key()?
        .sign(Namespace::Manifest, manifest.as_bytes())?;

    files.insert(format!("{name}{MANIFEST_SUFFIX}"), manifest.into());
    files.insert(
        format!("{name}{MANIFEST_SUFFIX}{SIGNATURE_SUFFIX}"),
        signature.into(),
    );
    Ok(Bundle { name, files })
}

/// Opens an export of a document. A refusal is recorded as a denial of `action`.
fn request_release(
    gate: &Writer<'_>,
    caller: &Caller<'_>,
    action: &str,
    sending: &Sending,
    document: Document,
) -> Result<RequestId> {
    let rules = begin_export(gate, &sending.purpose)?;
    let frozen = pipeline::export_document(
        &gate.exporter(),
        document,
        &caller.order(&sending.destination, &sending.purpose),
        rules,
    );
    gate.record_if_refused(action, caller.person, frozen, |entry| entry)
}

/// Returns the bytes of an indented JSON file.
fn pretty_json(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut json = serde_json::to_string_pretty(value).or_fault("cannot encode a record")?;
    json.push('\n');
    Ok(json.into_bytes())
}
