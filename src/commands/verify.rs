//! Verifying what was signed, on a machine with no site.

use std::path::PathBuf;

use clap::Args;
use icelock_audit::papers::{EvidenceSummary, Reconciled, reconcile, verify_evidence};
use icelock_base::{Check, ErrorKind, Finding, Result, text};
use icelock_landing::offline::{
    SentLog, Verification, {self},
};
use icelock_review::view::FindingView;
use icelock_trust::PublicKey;
use serde::Serialize;
use serde_json::json;

use super::sender::unmasked;
use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Args)]
pub struct VerifyArgs {
    /// A manifest, a folder with manifests, or a bag
    pub path: PathBuf,
    /// The public key that must have signed
    #[arg(long, value_name = "KEY.pub")]
    pub signer: PathBuf,
    /// Hold a feed's receipt against this log, which `pack` keeps
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
}

#[derive(Serialize)]
struct Verified<'a> {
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

pub fn verify(context: &Context, VerifyArgs { path, signer, log }: &VerifyArgs) -> Result<Status> {
    let (signer, sent) = (PublicKey::read(signer)?, log.as_deref().map(SentLog::read).transpose()?);
    let (verifications, unlisted) = offline::verify(path, &signer, &context.monitor)?;
    let manifests = verifications.iter().map(|one| Verified::of(one, &signer)).collect::<Result<Vec<_>>>()?;
    // A release shares its folder with others. Evidence and reports do not, and their summary is what people read.
    let is_bundle = verifications
        .iter()
        .flat_map(|one| &one.files)
        .chain(&unlisted)
        .any(|name| name.rsplit('/').next() == Some("summary.html"));
    let are_signed = manifests.iter().all(|one| one.verified);
    let verified = are_signed && (!is_bundle || unlisted.is_empty());
    let reconciled: Option<Vec<Reconciled>> =
        sent.filter(|_| verified).map(|sent| reconcile(&verifications, &sent)).transpose()?;

    let all = json!({ "verified": verified, "manifests": manifests, "unlisted": unlisted, "reconciled": reconciled });
    context.print(&all, |_| {
        let lines = manifests.iter().filter(|one| one.verified).map(|one| one.lines(&signer));
        lines.chain(reconciled.as_deref().map(render::reconciled)).collect()
    })?;
    for Verified { manifest, findings, .. } in manifests.iter().filter(|one| !one.verified) {
        let details = render::findings(findings, usize::MAX, "");
        let hint =
            if is_bundle { Some("do not rely on this folder; ask for it again") } else { render::first_hint(findings) };
        terminal::error_with_details(&format!("{manifest} is not verified"), &details, hint);
    }
    for name in unlisted.iter().filter(|_| are_signed) {
        let tell = if verified { terminal::warning } else { terminal::error_with_details };
        tell(&format!("no manifest lists {name}, so nothing vouches for it"), "", None);
    }
    let open = reconciled.iter().flatten().filter(|row| row.needs_action).count();
    if open > 0 {
        terminal::error_with_details(
            &format!("the receipt and the log leave {} unsettled", text::counted(open, "delivery")),
            "",
            Some("send again, under the same number, what never arrived or was refused; report what is not in the log"),
        );
    }
    Ok(Status::refused_if(!verified || open > 0))
}

impl<'a> Verified<'a> {
    fn of(verification: &'a Verification, signer: &PublicKey) -> Result<Self> {
        let (Verification { manifest, headers, files, .. }, mut findings) =
            (verification, verification.findings.clone());
        let evidence = match findings.is_empty().then(|| verify_evidence(verification, signer)).transpose() {
            Err(flaw) if flaw.kind == ErrorKind::Refused => {
                findings.push(Finding::error(Check::Signature, flaw.message));
                None
            }
            other => other?.flatten(),
        };
        Ok(Self {
            manifest,
            verified: findings.is_empty(),
            feed: headers.feed.as_deref(),
            sequence: headers.sequence,
            label: headers.label.as_deref(),
            rows: headers.rows,
            files,
            findings: unmasked(findings),
            evidence,
        })
    }

    fn lines(&self, signer: &PublicKey) -> String {
        let stated = [
            self.feed.map(str::to_owned),
            self.sequence.map(|sequence| format!("sequence {sequence}")),
            self.label.map(str::to_owned),
        ];
        let about = text::list(stated.into_iter().flatten().chain([text::counted(self.files.len(), "file")]));
        let line = format!("{} is verified ({about}), signed by {}", self.manifest, signer.fingerprint());
        text::printable(&line) + "\n" + &self.evidence.as_ref().map(render::evidence).unwrap_or_default()
    }
}
