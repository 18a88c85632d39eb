//! Records waivers, in which reviewers sign that one scan match in one file is harmless.

use std::collections::BTreeSet;

use icelock_base::{Digest, Error, FileDigest, Result, Severity, text};
use icelock_ledger::{
    Entry, Event, Panel, Request, RequestId, State, Transaction, Verdict, Waived, Waiver,
};
use icelock_trust::Namespace;

use crate::decide::require_visible_if_remote;
use crate::sight::Sight;
use crate::view::{FindingView, RequestView};
use crate::{Caller, Gate, Signing};

/// A waiver that is yet to be signed.
pub struct WaiverRequest<'a> {
    pub request: RequestId,
    /// The rule's whole name, or the part of it before or after a colon.
    pub rule: &'a str,
    /// A delivered file's name or digest. It is needed if the rule matched in several files.
    pub file: Option<&'a str>,
    pub reason: &'a str,
}

/// The name of a rule, and the digest of a delivered file in which it matched.
type ScanMatch<'a> = (&'a str, Digest);

/// Signs and records a waiver. Once every match that quarantined the delivery is waived, the
/// delivery is checked again.
pub fn waive(
    gate: &Gate,
    caller: &Caller<'_>,
    waiver_request: &WaiverRequest<'_>,
    signing: Signing<'_>,
) -> Result<()> {
    if waiver_request.reason.trim().is_empty() {
        return Err(Error::invalid("a waiver needs a reason")
            .hint("say with --reason why the match is harmless")
            .in_field("reason"));
    }
    let id = waiver_request.request;
    let gate = &gate.recorder()?;
    require_visible_if_remote(gate, caller, id, "waive")?;

    let recorded =
        gate.write(|transaction| record_waiver(gate, transaction, caller, waiver_request, signing));
    let is_every_match_waived =
        gate.record_if_refused("waive", caller.person, recorded, |entry| entry)?;
    if !is_every_match_waived {
        return Ok(());
    }

    // The pass may also meet faults of other deliveries, which do not concern this caller.
    let faults = crate::intake::recheck(gate, &[id], None)?.faults;
    match faults.into_iter().find(|(request, _)| *request == Some(id)) {
        Some((_, fault)) => Err(fault),
        None => Ok(()),
    }
}

impl WaiverRequest<'_> {
    /// Returns the rule and the file that this waiver means, among the matches that quarantined the
    /// delivery.
    pub fn match_in<'v>(&self, view: &'v RequestView) -> Result<(&'v str, Digest)> {
        self.select_match(&waivable_matches(&view.findings), &view.files)
    }

    /// Returns the match that this waiver names. Fails unless it names exactly one.
    fn select_match<'m>(
        &self,
        matches: &BTreeSet<ScanMatch<'m>>,
        files: &[FileDigest],
    ) -> Result<ScanMatch<'m>> {
        let id = self.request;
        if matches.is_empty() {
            return Err(Error::refused(format!("nothing that quarantined {id} can be waived")).hint(
                "only a match of a scan rule or a marking can be; never a signature, a checksum \
                 or an unfinished scan",
            ));
        }

        // Part of a rule's name counts only if it is not the whole name of another rule that
        // matched.
        let is_whole_name = matches.iter().any(|(rule, _)| *rule == self.rule);
        let mut named = Vec::new();
        for &(rule, file) in matches {
            let names_rule = if is_whole_name {
                rule == self.rule
            } else {
                self.names_part_of(rule)
            };
            if names_rule && self.names_file(file, files) {
                named.push((rule, file));
            }
        }

        let choices = text::list(
            matches
                .iter()
                .map(|(rule, file)| format!("--rule {rule} --file {file}")),
        );
        let error = match named[..] {
            [only] => return Ok(only),
            [] => Error::refused(format!("that rule and file did not quarantine {id}")),
            _ => Error::invalid(format!(
                "that names several matches of {id}, and a waiver is for one rule on one file"
            )),
        };
        Err(error.hint(format!("choose from: {choices}")))
    }

    /// Returns whether this waiver names the part of `rule` before or after a colon.
    fn names_part_of(&self, rule: &str) -> bool {
        rule.ends_with(&format!(":{}", self.rule)) || rule.starts_with(&format!("{}:", self.rule))
    }

    /// Returns whether this waiver can mean the file that has `digest`. A waiver that names no file
    /// can mean any.
    fn names_file(&self, digest: Digest, files: &[FileDigest]) -> bool {
        let Some(name) = self.file else { return true };
        let is_its_digest = name.parse::<Digest>().is_ok_and(|given| given == digest);
        is_its_digest
            || files
                .iter()
                .any(|file| file.digest == digest && file.name == name)
    }
}

/// Checks that the caller may sign the waiver, and appends it to the ledger. Returns whether every
/// match is now waived.
fn record_waiver(
    gate: &Gate,
    transaction: &mut Transaction<'_>,
    caller: &Caller<'_>,
    waiver_request: &WaiverRequest<'_>,
    signing: Signing<'_>,
) -> Result<bool> {
    let id = waiver_request.request;
    let person = caller.person;
    let request = transaction.request(id)?;

    // Only someone who could approve the delivery may waive a match in it.
    let panel = Panel::empty(gate.site(), &request)?;
    panel.require_may_decide(person, Verdict::Approve)?;
    let countersigned = signing.countersigned(caller);
    if countersigned.is_some() && panel.needs_personal_signatures() {
        return Err(
            Error::refused(format!("a waiver on {id} must be signed with your own key"))
                .hint("use the icelock command, with --server and --key"),
        );
    }
    let (State::Quarantined, Some(feed)) = (request.state, request.feed()) else {
        return Err(Error::refused(format!(
            "{id} is {}, and only a quarantined delivery has a match to waive",
            request.state
        ))
        .hint(format!("see `icelock show {id}`")));
    };

    let dossier = transaction.dossier(&request)?;
    let files: &[FileDigest] = match dossier.import() {
        Some(import) => &import.files,
        None => &[],
    };
    let sight = Sight::new(gate.site(), caller.viewer());
    let findings = gate
        .contents(transaction, &request)?
        .findings(&sight, transaction)?;
    let matches = waivable_matches(&findings);
    let (rule, file) = waiver_request.select_match(&matches, files)?;

    let signed_so_far = transaction.waived(gate.site(), &request, &[file])?;
    match signed_so_far
        .iter()
        .find(|waived| is_waiver_of(waived, (rule, file)))
    {
        // The match was waived for an earlier delivery of the same file.
        Some(waived) if waived.is_in_force() => {}
        Some(waived) if waived.by.contains(&person.name) => {
            return Err(Error::refused(format!(
                "{} has already signed this waiver, and one person counts once",
                person.name
            ))
            .hint("have another reviewer sign it"));
        }
        _ => {
            let reason =
                transaction.attach_salted(Some(id), signing.salt()?, &waiver_request.reason)?;
            let statement = Waiver::text(
                gate.origin(),
                feed,
                rule,
                file,
                reason,
                countersigned.as_ref(),
            );
            let (key, signature) =
                signing.sign(transaction, caller, Namespace::Waiver, &statement)?;
            let waiver = Waiver {
                rule: rule.to_owned(),
                file,
                reason,
                key,
                signature,
                configuration: gate.site().digest,
                countersigned,
            };
            transaction.append(Entry::about(&request, Event::Waived(waiver)).by(&person.name))?;
        }
    }
    are_all_waived(gate, transaction, &request, &matches)
}

/// Returns whether a waiver is in force for each of `matches`.
fn are_all_waived(
    gate: &Gate,
    transaction: &mut Transaction<'_>,
    request: &Request,
    matches: &BTreeSet<ScanMatch<'_>>,
) -> Result<bool> {
    let files = Vec::from_iter(matches.iter().map(|(_, file)| *file));
    let mut waivers = transaction.waived(gate.site(), request, &files)?;
    waivers.retain(|waived| waived.is_in_force());
    Ok(matches.iter().all(|scan_match| {
        waivers
            .iter()
            .any(|waived| is_waiver_of(waived, *scan_match))
    }))
}

/// Returns the scan matches among the findings that quarantined a delivery.
fn waivable_matches(findings: &[FindingView]) -> BTreeSet<ScanMatch<'_>> {
    let mut matches = BTreeSet::new();
    for finding in findings {
        if finding.severity == Severity::Error
            && let Some(rule) = &finding.rule
            && let Some(file) = finding.file_digest
        {
            matches.insert((rule.as_str(), file));
        }
    }
    matches
}

fn is_waiver_of(waived: &Waived, (rule, file): ScanMatch<'_>) -> bool {
    waived.rule == rule && waived.file == file
}
