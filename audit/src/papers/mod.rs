//! What the site writes about itself for others to keep: evidence, reports and receipts. None holds a cell value.

mod evidence;
mod receipt;
mod report;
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
use icelock_trust::{Checksum, Headers, ListedFile, MANIFEST_SUFFIX, Manifest, Namespace, SIGNATURE_SUFFIX};
use serde::Serialize;

pub use self::evidence::evidence;
pub use self::receipt::{Reconciled, receipt, reconcile};
pub use self::report::{Span, report, send_report};
pub use self::verify::{EvidenceSummary, verify_evidence};

const FORMAT: i64 = 1;

/// Files under a manifest that the site key has signed.
pub struct Bundle {
    pub name: String,
    pub files: BTreeMap<String, Vec<u8>>,
}

#[derive(Template)]
#[template(path = "summary.html")]
struct Summary<'a> {
    title: &'a str,
    banner: &'a str,
    facts: &'a [(&'a str, String)],
    sheets: &'a [(String, Sheet)],
}

fn sign_bundle(
    gate: &Gate,
    name: String,
    mut files: BTreeMap<String, Vec<u8>>,
    summary: &Summary<'_>,
) -> Result<Bundle> {
    let made = [("Site", format!("{} ({})", gate.site().name, gate.origin())), ("Written", text::time(clock::now()))];
    let html = Summary { facts: &[summary.facts, &made].concat(), ..*summary }
        .render()
        .or_fault("cannot write the summary")?;
    files.insert("summary.html".to_owned(), text::printable_lines(&html).into_bytes());
    let listed =
        files.iter().map(|(name, content)| ListedFile::new(name.clone(), Checksum::Sha256(Digest::of(content))));
    let headers = Headers { label: Some(summary.banner.to_owned()), ..Headers::default() };
    let manifest = Manifest { headers, files: listed.collect() }.to_text();
    let signature = gate.site().layout.site_key()?.sign(Namespace::Manifest, manifest.as_bytes())?;
    files.extend([
        (format!("{name}{MANIFEST_SUFFIX}"), manifest.into()),
        (format!("{name}{MANIFEST_SUFFIX}{SIGNATURE_SUFFIX}"), signature.into()),
    ]);
    Ok(Bundle { name, files })
}

fn send(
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
    gate.logging_denial(action, caller.person, frozen, |entry| entry)
}

impl Bundle {
    pub fn write(&self, folder: &Path) -> Result<()> {
        if folder.read_dir().map_or(folder.exists(), |mut entries| entries.next().is_some()) {
            return Err(Error::invalid(format!("{} is not an empty folder", folder.display()))
                .hint("name a new one; nothing is overwritten"));
        }
        durable::create_folder(folder)?;
        self.files.iter().try_for_each(|(name, content)| durable::write(&folder.join(name), content))
    }

    /// With its files in a folder of its name.
    pub fn to_tar(&self) -> Result<Vec<u8>> {
        let mut archive = tar::Builder::new(Vec::new());
        for (name, content) in &self.files {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            header.set_mode(0o644);
            header.set_mtime(clock::now().timestamp().unsigned_abs());
            archive.append_data(&mut header, format!("{}/{name}", self.name), content.as_slice())?;
        }
        Ok(archive.into_inner()?)
    }

    pub fn from_tar(bytes: &[u8]) -> Result<Self> {
        let mut bundle = Self { name: String::new(), files: BTreeMap::new() };
        for entry in tar::Archive::new(bytes).entries()? {
            let (mut entry, mut content) = (entry?, Vec::new());
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let (folder, name) = path
                .split_once('/')
                .filter(|(_, name)| text::is_plain_name(name))
                .ok_or_else(|| Error::fault(format!("the server sent a file named {path:?}")))?;
            entry.read_to_end(&mut content)?;
            bundle.name = folder.to_owned();
            bundle.files.insert(name.to_owned(), content);
        }
        Ok(bundle)
    }
}

fn pretty(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok((serde_json::to_string_pretty(value).or_fault("cannot encode a record")? + "\n").into_bytes())
}
