//! Signing that a match is harmless.

use std::collections::BTreeSet;

use icelock_base::{Digest, Error, FileDigest, Result, Severity, text};
use icelock_ledger::{Entry, Event, Panel, RequestId, State, Transaction, Verdict, Waived, Waiver};
use icelock_trust::Namespace;

use crate::decide::require_visible_if_remote;
use crate::sight::Sight;
use crate::view::RequestView;
use crate::{Caller, Gate, Signing};

/// A waiver that is yet to be signed.
pub struct WaiverRequest<'a> {
    pub request: RequestId,
    /// Whole, or the part of it before or after a colon.
    pub rule: &'a str,
    /// A delivered file's name or digest, where the rule matched in several.
    pub file: Option<&'a str>,
    pub reason: &'a str,
}

/// Once every match that quarantined the delivery is waived, it is checked again.
pub fn waive(gate: &Gate, caller: &Caller<'_>, waiver_request: &WaiverRequest<'_>, signing: Signing<'_>) -> Result<()> {
    if waiver_request.reason.trim().is_empty() {
        return Err(Error::invalid("a waiver needs a reason").hint("say with --reason why the match is harmless"));
    }
    let gate = &gate.recorder()?;
    require_visible_if_remote(gate, caller, waiver_request.request, "waive")?;
    let recorded = gate.write(|transaction| record_waiver(gate, transaction, caller, waiver_request, signing));
    if !gate.logging_denial("waive", caller.person, recorded, |entry| entry)? {
        return Ok(());
    }
    let faults = crate::intake::recheck(gate, &[waiver_request.request], None)?.faults;
    faults
        .into_iter()
        .find(|(request, _)| *request == Some(waiver_request.request))
        .map_or(Ok(()), |(_, fault)| Err(fault))
}

/// Returns whether every match is now waived.
fn record_waiver(
    gate: &Gate,
    transaction: &mut Transaction<'_>,
    caller: &Caller<'_>,
    waiver_request: &WaiverRequest<'_>,
    signing: Signing<'_>,
) -> Result<bool> {
    let (request, id, person) = (transaction.request(waiver_request.request)?, waiver_request.request, caller.person);
    Panel::empty(gate.site(), &request)?.admit(person, Verdict::Approve)?;
    let (State::Quarantined, Some(feed)) = (request.state, request.feed()) else {
        return Err(Error::refused(format!(
            "{id} is {}, and only a quarantined delivery has a match to waive",
            request.state
        ))
        .hint(format!("see `icelock show {id}`")));
    };
    let dossier = transaction.dossier(&request)?;
    let sight = Sight::new(gate.site(), caller.viewer());
    let contents = gate.contents(transaction, &request)?;
    let findings = contents.findings(&sight, transaction)?;
    let matches = BTreeSet::from_iter(
        findings
            .iter()
            .filter(|finding| finding.severity == Severity::Error)
            .filter_map(|error| error.rule.as_deref().zip(error.file_digest)),
    );
    let (rule, file) = waiver_request.only_match(&matches, dossier.import().map_or(&[], |import| &import.files))?;
    let is_this = |waived: &Waived| waived.rule == rule && waived.file == file;
    match transaction.waived(gate.site(), &request, &[file])?.into_iter().find(is_this) {
        // It was waived for an earlier delivery of the same file.
        Some(waived) if waived.is_in_force() => {}
        Some(waived) if waived.by.contains(&person.name) => {
            return Err(Error::refused(format!(
                "{} has already signed this waiver, and one person counts once",
                person.name
            ))
            .hint("have another reviewer sign it"));
        }
        _ => {
            let reason = transaction.attach_salted(Some(id), signing.salt()?, &waiver_request.reason)?;
            let (key, signature) = signing.sign(
                transaction,
                caller,
                Namespace::Waiver,
                &Waiver::text(gate.origin(), feed, rule, file, reason),
            )?;
            let waiver =
                Waiver { rule: rule.to_owned(), file, reason, key, signature, configuration: gate.site().digest };
            transaction.append(Entry::about(&request, Event::Waived(waiver)).by(&person.name))?;
        }
    }
    let waived = transaction.waived(gate.site(), &request, &Vec::from_iter(matches.iter().map(|(_, file)| *file)))?;
    Ok(matches.iter().all(|(rule, file)| {
        waived.iter().any(|waived| waived.is_in_force() && waived.rule == *rule && waived.file == *file)
    }))
}

impl WaiverRequest<'_> {
    /// The rule and the file that it means, among those that quarantine its delivery.
    pub fn match_in<'v>(&self, view: &'v RequestView) -> Result<(&'v str, Digest)> {
        let errors = view.findings.iter().filter(|finding| finding.severity == Severity::Error);
        self.only_match(&errors.filter_map(|error| error.rule.as_deref().zip(error.file_digest)).collect(), &view.files)
    }

    fn only_match<'m>(&self, matches: &BTreeSet<(&'m str, Digest)>, files: &[FileDigest]) -> Result<(&'m str, Digest)> {
        let names_file = |digest: Digest, name: &str| {
            name.parse().is_ok_and(|given: Digest| given == digest)
                || files.iter().any(|file| file.digest == digest && file.name == name)
        };
        let is_exact = matches.iter().any(|(rule, _)| *rule == self.rule);
        let names_rule = |rule: &str| {
            rule == self.rule
                || (!is_exact
                    && (rule.ends_with(&format!(":{}", self.rule)) || rule.starts_with(&format!("{}:", self.rule))))
        };
        let meant = Vec::from_iter(
            matches
                .iter()
                .filter(|(rule, file)| names_rule(rule) && self.file.is_none_or(|name| names_file(*file, name))),
        );
        let (id, choices) =
            (self.request, text::list(matches.iter().map(|(rule, file)| format!("--rule {rule} --file {file}"))));
        match meant[..] {
            [only] => Ok(*only),
            _ if matches.is_empty() => Err(Error::refused(format!("nothing that quarantined {id} can be waived"))
                .hint("only a match of a scan rule or a marking can be; never a signature, a checksum or an unfinished scan")),
            [] => Err(Error::refused(format!("that rule and file did not quarantine {id}")).hint(format!("choose from: {choices}"))),
            _ => Err(Error::invalid(format!("that names several matches of {id}, and a waiver is for one rule on one file")).hint(format!("choose from: {choices}"))),
        }
    }
}
