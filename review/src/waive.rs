//! Signing that a match is harmless.

use std::collections::BTreeSet;

use icelock_landing::Pass;
use icelock_ledger::{Entry, Event, Panel, Request, RequestId, State, Transaction, Verdict, Waiver};
use icelock_trust::{Digest, Error, Finding, Person, PersonalKey, Result, text};

use crate::Gate;

/// A waiver that is yet to be signed.
pub struct Plea<'a> {
    pub request: RequestId,
    /// With or without the name of its file.
    pub rule: &'a str,
    /// A delivered file's name or digest, where the rule matched in several.
    pub file: Option<&'a str>,
    pub reason: &'a str,
}

impl Gate {
    /// Once every match that quarantined the delivery is waived, it is checked again, and this gives that pass.
    pub fn waive(&self, key: &PersonalKey, plea: &Plea<'_>) -> Result<Option<Pass>> {
        if plea.reason.trim().is_empty() {
            return Err(Error::invalid("a waiver needs a reason").hint("say with --reason why the match is harmless"));
        }
        self.begin_writing()?;
        let person = self.identify(key, "waive")?;
        let recorded = self.ledger.write(|transaction| self.record_waiver(transaction, key, person, plea));
        let is_all_waived = self.logging_denial("waive", person, recorded, |entry| entry)?;
        is_all_waived.then(|| self.recheck(&[plea.request], None)).transpose()
    }

    fn record_waiver(
        &self,
        transaction: &mut Transaction<'_>,
        key: &PersonalKey,
        person: &Person,
        plea: &Plea<'_>,
    ) -> Result<bool> {
        let (request, id) = (transaction.request(plea.request)?, plea.request);
        Panel::empty(self.site(), &request)?.admit(person, Verdict::Approve)?;
        let (State::Quarantined, Some(feed)) = (request.state, &request.feed) else {
            return Err(Error::refused(format!(
                "{id} is {}, and only a quarantined delivery has a match to waive",
                request.state
            ))
            .hint(format!("see `icelock show {id}`")));
        };
        let dossier = transaction.dossier(&request)?;
        let mut errors: Vec<Finding> = transaction.annex(&dossier.findings)?;
        errors.retain(Finding::is_error);
        let names_file = |digest: Digest, name: &str| {
            name.parse().is_ok_and(|given: Digest| given == digest)
                || dossier
                    .import()
                    .into_iter()
                    .flat_map(|import| &import.files)
                    .any(|file| file.digest == digest && file.name == name)
        };
        let (rule, file) = only_match(&request, &errors, plea, names_file)?;
        let is_theirs = |waived: &icelock_ledger::Waived| waived.rule == rule && waived.by.contains(&person.name);
        if transaction.waived(self.site(), &request, &[file])?.iter().any(is_theirs) {
            return Err(Error::refused(format!(
                "{} has already signed this waiver, and one person counts once",
                person.name
            ))
            .hint("have another reviewer sign it"));
        }
        let reason = transaction.attach(Some(id), &plea.reason)?;
        let waiver = Waiver::sign(transaction.origin(), feed, (rule, file), reason, key, self.site().digest)?;
        transaction.append(Entry::about(&request, Event::Waived(waiver)).by(&person.name))?;
        let waived = transaction.waived(
            self.site(),
            &request,
            &Vec::from_iter(errors.iter().filter_map(|error| error.file_digest)),
        )?;
        let is_waived = |(rule, file): (&str, Digest)| {
            waived.iter().any(|waived| waived.is_in_force() && waived.rule == rule && waived.file == file)
        };
        Ok(errors.iter().filter_map(matched).all(is_waived))
    }
}

fn matched(finding: &Finding) -> Option<(&str, Digest)> {
    finding.rule.as_deref().zip(finding.file_digest)
}

fn only_match<'a>(
    request: &Request,
    errors: &'a [Finding],
    plea: &Plea<'_>,
    names_file: impl Fn(Digest, &str) -> bool,
) -> Result<(&'a str, Digest)> {
    let (id, all) = (request.id, BTreeSet::from_iter(errors.iter().filter_map(matched)));
    let is_meant = |(rule, file): &&(&str, Digest)| {
        (*rule == plea.rule || rule.ends_with(&format!(":{}", plea.rule)))
            && plea.file.is_none_or(|name| names_file(*file, name))
    };
    let choices = || text::list(all.iter().map(|(rule, file)| format!("--rule {rule} --file {file}")));
    match Vec::from_iter(all.iter().filter(is_meant))[..] {
        [only] => Ok(*only),
        _ if all.is_empty() => Err(Error::refused(format!("nothing that quarantined {id} can be waived")).hint(
            "only a match of a scan rule or a marking can be; never a signature, a checksum or an unfinished scan",
        )),
        [] => Err(Error::refused(format!("that rule and file did not quarantine {id}"))
            .hint(format!("choose from: {}", choices()))),
        _ => {
            Err(Error::invalid(format!("that names several matches of {id}, and a waiver is for one rule on one file"))
                .hint(format!("choose from: {}", choices())))
        }
    }
}
