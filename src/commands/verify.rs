//! The `verify` command, which verifies a signed delivery, release, report or folder of evidence.
//! It needs no site.

use std::path::PathBuf;

use clap::Args;
use icelock_audit::documents::{Bundle, EvidenceSummary, Reconciled, reconcile, verify_evidence};
use icelock_base::{Check, ErrorKind, Finding, Result, text};
use icelock_landing::offline::{self, SentLog, Verification};
use icelock_review::view::FindingView;
use icelock_trust::{PublicKey, VerifyingKey};
use serde::Serialize;
use serde_json::json;

use super::sender::unmasked_views;
use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Args)]
pub struct VerifyArgs {
    /// What to verify: a manifest, a file with its signature beside it, a folder with those, a
    /// BagIt bag, or a tar file that the console gave
    pub path: PathBuf,
    /// The public key of whoever must have signed it
    #[arg(long, value_name = "KEY.pub")]
    pub signer: PathBuf,
    /// The subject of the signer's certificate, if --signer is the certificate of a CA
    #[arg(long, value_name = "NAME")]
    pub subject: Option<String>,
    /// Also compare a feed's receipt with this log of sent deliveries, which `pack` writes
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
}

/// The result for one manifest, as `--json` prints it.
#[derive(Serialize)]
struct ManifestView<'a> {
    manifest: &'a str,
    verified: bool,
    feed: Option<&'a str>,
    sequence: Option<u64>,
    label: Option<&'a str>,
    rows: Option<u64>,
    files: &'a [String],
    findings: Vec<FindingView>,
    evidence: Option<EvidenceSummary>,
}

pub fn verify(context: &Context, arguments: &VerifyArgs) -> Result<Status> {
    let key = VerifyingKey::read(&arguments.signer, arguments.subject.as_deref())?;
    let signer = key.public();
    let sent = match &arguments.log {
        Some(path) => Some(SentLog::read(path)?),
        None => None,
    };

    // The console gives evidence and reports as one file, which is verified as the folder that it
    // holds.
    let mut unpacked = None;
    if let Some(bundle) = Bundle::read_if_archive(&arguments.path)? {
        bundle.write(unpacked.insert(tempfile::tempdir()?).path())?;
    }
    let path = unpacked
        .as_ref()
        .map_or(arguments.path.as_path(), |folder| folder.path());
    let (verifications, unlisted) = offline::verify(path, &key, &context.monitor)?;
    let mut manifests = Vec::new();
    for verification in &verifications {
        manifests.push(ManifestView::new(verification, &signer)?);
    }

    // A release shares its folder with other releases, so it tolerates files that no manifest
    // lists. Evidence and reports have a folder to themselves, and people rely on its summary, so
    // every file there must be listed.
    let is_bundle = has_summary_page(&verifications, &unlisted);
    let all_manifests_verified = manifests.iter().all(|manifest| manifest.verified);
    let verified = all_manifests_verified && (!is_bundle || unlisted.is_empty());

    let reconciled: Option<Vec<Reconciled>> = match sent {
        Some(sent) if verified => Some(reconcile(&verifications, &sent)?),
        _ => None,
    };

    let result = json!({
        "verified": verified,
        "manifests": manifests,
        "unlisted": unlisted,
        "reconciled": reconciled,
    });
    context.print(&result, |_| {
        render_verified(&manifests, &signer, reconciled.as_deref())
    })?;

    for manifest in manifests.iter().filter(|manifest| !manifest.verified) {
        manifest.report_failure(is_bundle);
    }
    if all_manifests_verified {
        for name in &unlisted {
            let message = format!("no manifest lists {name}, so nothing vouches for it");
            if verified {
                terminal::warning(&message, "", None);
            } else {
                terminal::error_with_details(&message, "", None);
            }
        }
    }
    let unsettled = report_unsettled(reconciled.as_deref().unwrap_or_default());

    Ok(Status::refused_if(!verified || unsettled > 0))
}

/// Returns whether any file, listed or not, is the summary page that marks a folder as evidence or
/// a report.
fn has_summary_page(verifications: &[Verification], unlisted: &[String]) -> bool {
    let listed = verifications
        .iter()
        .flat_map(|verification| &verification.files);
    listed
        .chain(unlisted)
        .any(|name| name.rsplit('/').next() == Some("summary.html"))
}

/// Renders the manifests that are verified, and then the comparison of a receipt with the sender's
/// log.
fn render_verified(
    manifests: &[ManifestView<'_>],
    signer: &PublicKey,
    reconciled: Option<&[Reconciled]>,
) -> String {
    let mut output = String::new();
    for manifest in manifests.iter().filter(|manifest| manifest.verified) {
        output += &manifest.render(signer);
    }
    if let Some(deliveries) = reconciled {
        output += &render::reconciled(deliveries);
    }
    output
}

/// Logs an error if the sender must act on any of these deliveries, and returns how many need
/// action.
fn report_unsettled(deliveries: &[Reconciled]) -> usize {
    let unsettled = deliveries
        .iter()
        .filter(|delivery| delivery.needs_action)
        .count();
    if unsettled > 0 {
        terminal::error_with_details(
            &format!(
                "the receipt and the log leave {} unsettled",
                text::counted(unsettled, "delivery")
            ),
            "",
            Some(
                "send again, under the same number, what never arrived or was refused; report \
                 what is not in the log; ask the site before you send again what it has retracted \
                 or purged",
            ),
        );
    }
    unsettled
}

impl<'a> ManifestView<'a> {
    /// Makes the view of a manifest. If the manifest is verified and lists evidence, the evidence
    /// is verified too.
    fn new(verification: &'a Verification, signer: &PublicKey) -> Result<Self> {
        let Verification {
            manifest,
            headers,
            files,
            ..
        } = verification;
        let mut findings = verification.findings.clone();

        let mut evidence = None;
        if findings.is_empty() {
            match verify_evidence(verification, signer) {
                Ok(summary) => evidence = summary,
                Err(error) if error.kind == ErrorKind::Refused => {
                    findings.push(Finding::error(Check::Signature, error.message));
                }
                Err(error) => return Err(error),
            }
        }

        Ok(Self {
            manifest,
            verified: findings.is_empty(),
            feed: headers.feed.as_deref(),
            sequence: headers.sequence,
            label: headers.label.as_deref(),
            rows: headers.rows,
            files,
            findings: unmasked_views(findings),
            evidence,
        })
    }

    /// Renders a manifest that is verified.
    fn render(&self, signer: &PublicKey) -> String {
        let mut facts = Vec::new();
        if let Some(feed) = self.feed {
            facts.push(feed.to_owned());
        }
        if let Some(sequence) = self.sequence {
            facts.push(format!("sequence {sequence}"));
        }
        if let Some(label) = self.label {
            facts.push(label.to_owned());
        }
        facts.push(text::counted(self.files.len(), "file"));

        let line = format!(
            "{} is verified ({}), signed by {}",
            self.manifest,
            text::list(facts),
            signer.fingerprint()
        );
        let mut output = text::printable(&line) + "\n";
        if let Some(evidence) = &self.evidence {
            output += &render::evidence(evidence);
        }
        output
    }

    /// Logs why a manifest is not verified. `is_bundle` says whether its folder is evidence or a
    /// report.
    fn report_failure(&self, is_bundle: bool) {
        let hint = if is_bundle {
            Some("do not rely on this folder; ask for it again")
        } else {
            render::first_hint(&self.findings)
        };
        let headline = format!("{} is not verified", self.manifest);
        terminal::error_with_details(&headline, &render::findings(&self.findings), hint);
    }
}
