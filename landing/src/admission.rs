//! Deciding whether a feed accepts an authenticated delivery: its signer, its sequence number and
//! its label.

use chrono::NaiveDate;
use icelock_base::{Check, Finding, Report, Result, text};
use icelock_ledger::{Kind, Request, RequestFilter, RequestId, Session, State};
use icelock_site::Feed;

use crate::authentication::{Authenticated, Sender, signature_error};

/// The states of a delivery that is on main or on its way there. Such a delivery holds its sequence
/// number.
pub const LIVE_STATES: [State; 3] = [State::Pending, State::Approved, State::Published];

/// A feed's answer to an authenticated delivery.
pub enum Admission<'a> {
    Admitted(Admitted<'a>),
    /// The same manifest came before, with this request.
    Duplicate(RequestId),
    /// A check failed, and the report says why.
    Refused,
}

/// A delivery whose signer, sequence number and label its feed accepts.
pub struct Admitted<'a> {
    feed: &'a Feed,
    stated_rows: Option<u64>,
}

impl<'a> Authenticated<'a> {
    /// Checks that the feed accepts the signer, the sequence number and the label, and notes each
    /// check in `report`.
    ///
    /// The caller holds the feed's lock, so no other delivery can take the sequence number
    /// meanwhile.
    pub fn admit(&self, session: &mut Session<'_>, report: &mut Report) -> Result<Admission<'a>> {
        let Some(feed) = self.check_sender(report) else {
            return Ok(Admission::Refused);
        };

        // The same manifest must not have come before.
        if let Some(original) = self.find_original(session)? {
            let detail = format!("a duplicate of {}", original.id);
            report.record_check(Check::Sequence, detail, [duplicate_warning(&original)]);
            return Ok(Admission::Duplicate(original.id));
        }

        // The sequence number must be free.
        let mut detail = match self.manifest().headers.sequence {
            Some(sequence) => format!("number {sequence} of the feed {}", feed.name),
            None => "no number".to_owned(),
        };
        let mut findings = Vec::from_iter(self.sequence_finding(feed, session)?);
        if let Some(date) = self.date() {
            detail += &format!(", dated {date}");
            findings.extend(date_finding(session, feed, date)?);
        }
        if !report.record_check(Check::Sequence, detail, findings) {
            return Ok(Admission::Refused);
        }

        // The feed's label and the signer's clearance must both cover the delivery's label.
        let declared = match self.label() {
            Some(label) => text::clipped(&label),
            None => "no label".to_owned(),
        };
        let detail = format!("{declared}, for a feed labelled {}", feed.label);
        if !report.record_check(Check::Label, detail, self.label_finding(feed)) {
            return Ok(Admission::Refused);
        }

        Ok(Admission::Admitted(Admitted {
            feed,
            stated_rows: self.manifest().headers.rows,
        }))
    }

    /// Returns the delivery's feed, unless there is none or it does not take deliveries from this
    /// sender.
    fn check_sender(&self, report: &mut Report) -> Option<&'a Feed> {
        let detail = match self.sender() {
            Sender::Signer { person, proof } => {
                format!("signed by {} with {}", person.name, proof.key.fingerprint())
            }
            Sender::Folder(feed) => format!(
                "unsigned, from the folder {}",
                text::or_blank(feed.unsigned_folder.as_ref())
            ),
        };
        let feed = match self.feed_choice() {
            Ok(feed) => feed,
            Err(finding) => {
                report.fail(detail, finding.clone());
                return None;
            }
        };
        let finding = match self.sender() {
            Sender::Signer { person, .. } if feed.signers.contains(&person.name) => None,
            Sender::Signer { person, .. } => Some(signature_error(
                format!("{} is not a signer of the feed {}", person.name, feed.name),
                format!("have it signed by one of: {}", text::list(&feed.signers)),
            )),
            Sender::Folder(_) => Some(
                Finding::warning(
                    Check::Signature,
                    "this delivery is unsigned: anyone who can write to its folder may have \
                     made it",
                )
                .hint("confirm it with the sender by other means before you approve it"),
            ),
        };
        if !report.record_check(Check::Signature, detail, finding) {
            return None;
        }
        Some(feed)
    }

    /// Returns the earlier request for the same manifest that makes this delivery a duplicate, if
    /// there is one.
    fn find_original(&self, session: &mut Session<'_>) -> Result<Option<Request>> {
        let filter = RequestFilter {
            manifest: Some(self.digest()),
            ..RequestFilter::default()
        };
        let same_manifest = session.requests(&filter)?;

        // A manifest that was quarantined is checked afresh, and so is one that was rejected under
        // another key.
        let is_original = |other: &Request| match other.state {
            State::Checking | State::Quarantined | State::Duplicate => false,
            State::Rejected => other.by_key.is_none() || other.by_key == self.key(),
            State::Pending
            | State::Approved
            | State::Published
            | State::Retracted
            | State::Purged
            | State::Withdrawn
            | State::Expired
            | State::Returned
            | State::Released => true,
        };
        Ok(same_manifest.into_iter().find(is_original))
    }

    /// Returns an error if the sequence number is missing or taken, and a warning if it leaves a
    /// gap.
    fn sequence_finding(&self, feed: &Feed, session: &mut Session<'_>) -> Result<Option<Finding>> {
        let headers = &self.manifest().headers;
        let Some(sequence) = headers.sequence else {
            // A bare list of checksums names no feed and needs no number. Its replay is still a
            // duplicate, but a gap cannot be seen.
            if headers.feed.is_none() {
                return Ok(None);
            }
            return Ok(Some(
                self.missing_header(Check::Sequence, "Sequence: NUMBER"),
            ));
        };

        if let Some(finding) = taken_sequence_finding(session, feed, sequence)? {
            return Ok(Some(finding));
        }
        gap_finding(session, feed, sequence)
    }

    /// Returns an error if the label is missing or unreadable, or is too high for the feed or for
    /// the signer.
    fn label_finding(&self, feed: &Feed) -> Option<Finding> {
        let Some(written) = self.label() else {
            if self.without_manifest().is_some() {
                let problem = format!(
                    "a file without a manifest states no label, and the feed {} has no \
                     `default_label`",
                    feed.name
                );
                let hint = "give the feed a `default_label`, and run `icelock recheck`";
                return Some(Finding::error(Check::Label, problem).hint(hint));
            }
            return Some(self.missing_header(Check::Label, "Label: LEVEL"));
        };

        let label = match self.site.labels.parse(&written) {
            Ok(label) => label,
            Err(error) => {
                let problem = format!("the label cannot be read: {error}");
                return Some(
                    Finding::error(Check::Label, problem).hint(error.hint.unwrap_or_default()),
                );
            }
        };

        if !feed.label.covers(&label) {
            let problem = format!(
                "the delivery is labelled {label}, which the feed's label {} does not cover",
                feed.label
            );
            return Some(
                Finding::error(Check::Label, problem)
                    .hint("send it through a feed whose label covers it"),
            );
        }
        if let Some(signer) = self.signer()
            && !signer.clearance.covers(&label)
        {
            let problem = format!(
                "the delivery is labelled {label}, which the clearance of {} ({}) does not cover",
                signer.name, signer.clearance
            );
            return Some(
                Finding::error(Check::Label, problem)
                    .hint("have it signed by someone who is cleared for it"),
            );
        }
        None
    }

    /// Returns an error that tells the sender where to add a header. That differs between a bag and
    /// a plain manifest.
    fn missing_header(&self, check: Check, header: &str) -> Finding {
        let (problem, remedy) = if self.tags().is_empty() {
            (
                format!("the manifest has no line `# {header}`"),
                "add it above the checksums",
            )
        } else {
            (
                format!("the bag's signed bag-info.txt has no line `{header}`"),
                "add it, make the tag manifest anew",
            )
        };
        Finding::error(check, problem)
            .hint(format!("{remedy}, sign again, and send the delivery again"))
    }
}

impl<'a> Admitted<'a> {
    pub fn feed(&self) -> &'a Feed {
        self.feed
    }

    /// Returns the number of rows that the manifest states, if it states one.
    pub fn stated_rows(&self) -> Option<u64> {
        self.stated_rows
    }
}

/// Returns an error if a live delivery of the feed already has this sequence number.
fn taken_sequence_finding(
    session: &mut Session<'_>,
    feed: &Feed,
    sequence: u64,
) -> Result<Option<Finding>> {
    let filter = RequestFilter::with_sequence(&feed.name, sequence);
    let same_sequence = session.requests(&filter)?;
    let Some(holder) = same_sequence
        .iter()
        .find(|other| LIVE_STATES.contains(&other.state))
    else {
        return Ok(None);
    };

    let highest = session.last_sequence(Kind::Import, &feed.name, &LIVE_STATES, u64::MAX)?;
    let next = highest.unwrap_or(sequence) + 1;
    let problem = format!(
        "sequence {sequence} is already used by {}, which is {} and has another manifest",
        holder.id, holder.state
    );
    let hint = format!("send this delivery under a free number, such as {next}");
    Ok(Some(Finding::error(Check::Sequence, problem).hint(hint)))
}

/// Returns a warning if numbers are missing just before this one.
fn gap_finding(session: &mut Session<'_>, feed: &Feed, sequence: u64) -> Result<Option<Finding>> {
    let previous = session.last_sequence(Kind::Import, &feed.name, &LIVE_STATES, sequence)?;
    let first_missing = previous.unwrap_or(0) + 1;

    let missing = match sequence.saturating_sub(first_missing) {
        0 => return Ok(None),
        1 => format!("sequence {first_missing}"),
        _ => format!("sequences {first_missing} to {}", sequence - 1),
    };
    let problem = format!(
        "there is a gap at {missing}: what belongs there has not arrived, was refused, \
         or was taken back"
    );
    Ok(Some(
        Finding::warning(Check::Sequence, problem).hint("what is missing can still be sent later"),
    ))
}

/// Returns a warning unless the date in a delivery's name is the latest that its feed has had.
fn date_finding(
    session: &mut Session<'_>,
    feed: &Feed,
    date: NaiveDate,
) -> Result<Option<Finding>> {
    let filter = RequestFilter {
        kind: Some(Kind::Import),
        channel: Some(feed.name.clone()),
        ..RequestFilter::default()
    };
    let mut live = session.requests(&filter)?;
    live.retain(|other| LIVE_STATES.contains(&other.state));
    let same = live.iter().rfind(|other| other.date() == Some(date));
    let problem = match (same, live.iter().max_by_key(|other| other.date())) {
        (Some(same), _) => format!("{} has the same date, {date}", same.id),
        (None, Some(latest)) if latest.date() > Some(date) => {
            format!(
                "its date, {date}, is before that of {}, {}",
                latest.id,
                text::or_blank(latest.date())
            )
        }
        (None, _) => return Ok(None),
    };
    let hint = "make sure that it is a late or a further delivery, and not an old one sent again";
    Ok(Some(Finding::warning(Check::Sequence, problem).hint(hint)))
}

fn duplicate_warning(original: &Request) -> Finding {
    let what = if original.has_manifest() {
        "manifest"
    } else {
        "file"
    };
    let problem = format!(
        "this is the same {what} as {}, which is {}",
        original.id, original.state
    );
    let finding = Finding::warning(Check::Sequence, problem);
    match original.state {
        State::Rejected => finding.hint(format!(
            "a reviewer can have it reviewed again with `icelock reopen {}`",
            original.id
        )),
        State::Retracted if original.has_manifest() => finding
            .hint("to have the same files reviewed again, send them under another number or name"),
        State::Retracted => {
            finding.hint("to have the same file reviewed again, send it with a signed manifest")
        }
        _ => finding,
    }
}
