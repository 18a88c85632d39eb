//! Files that have come before. Loaded again, they would double their rows, and lift a small group over a threshold.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Check, Digest, FileDigest, Finding, Report, Result, text};
use icelock_ledger::{EventKind, ImportDossier, Request, RequestId, Search, Session, State};
use icelock_site::{Feed, Mode};
use icelock_validators::{Partition, is_job_marker, partitions};

use crate::Landing;
use crate::admission::HOLDING;
use crate::case::Case;
use crate::seal::Sealed;

const IF_REAL: &str = "if such repeats are new rows, set `allow_repeats = true` on the feed, and have it sent again";

/// The same bytes in the folder of another partition are other rows.
type Identity = (Digest, Vec<Partition>);

/// An earlier delivery of the same file to the same table.
struct Earlier {
    id: RequestId,
    /// No correction has taken any of its rows off main.
    is_whole: bool,
}

/// A sealed delivery that is not a duplicate of an earlier one.
pub struct Fresh<'a>(Sealed<'a>);

pub enum Novelty<'a> {
    Fresh(Fresh<'a>),
    /// All its files came with this earlier delivery.
    Duplicate(RequestId),
}

impl<'a> Fresh<'a> {
    pub fn into_sealed(self) -> Sealed<'a> {
        self.0
    }
}

/// A delivery that repeats only some files is fresh, and gets a warning for each of them.
pub fn check<'a>(landing: &Landing<'_>, request: &Request, sealed: Sealed<'a>, case: &mut Case) -> Result<Novelty<'a>> {
    match find_original(landing, request, sealed.admitted().feed(), &case.import, &mut case.report)? {
        Some(original) => Ok(Novelty::Duplicate(original)),
        None => Ok(Novelty::Fresh(Fresh(sealed))),
    }
}

fn find_original(
    landing: &Landing<'_>,
    request: &Request,
    feed: &Feed,
    import: &ImportDossier,
    report: &mut Report,
) -> Result<Option<RequestId>> {
    let mut session = landing.ledger.read()?;
    if let Some(of) = unnumbered_twin(&mut session, request, import)? {
        let problem = format!("these are the same files as those of {of}, and neither has a sequence number");
        report.record_check(
            Check::Sequence,
            format!("a duplicate of {of}"),
            [Finding::warning(Check::Sequence, problem)],
        );
        return Ok(Some(of));
    }
    if feed.mode != Mode::Append || feed.allow_repeats {
        return Ok(None);
    }

    let mut earlier = BTreeMap::new();
    for file in identities(import) {
        earlier.extend(last_delivery_of(&mut session, request, &file)?.map(|found| (file, found)));
    }
    let originals = BTreeSet::from_iter(earlier.values().map(|found| found.id));
    let is_all_there = earlier.len() == identities(import).len() && earlier.values().all(|found| found.is_whole);
    if is_all_there && let Some(of) = originals.first() {
        let problem = format!("all its files came with {} already", text::clipped(&text::list(&originals)));
        let finding = Finding::warning(Check::Sequence, problem).hint(IF_REAL);
        report.record_check(Check::Sequence, format!("a duplicate of {of}"), [finding]);
        return Ok(Some(*of));
    }

    let mut seen = BTreeSet::new();
    let mut warnings = Vec::new();
    for file in data_files(import) {
        let is_first = seen.insert(identity(file));
        let problem = match earlier.get(&identity(file)) {
            Some(found) => format!("this file came with {} already, so its rows would count twice", found.id),
            None if !is_first => "this file is a copy of another here, so its rows would count twice".to_owned(),
            None => continue,
        };
        let hint = "reject the delivery, unless the file has no rows or they are really new";
        warnings.push(Finding::warning(Check::Sequence, problem).in_file(&file.name).hint(hint));
    }
    if !warnings.is_empty() {
        report.record_check(Check::Sequence, "files that have come before", Finding::first_few(warnings));
    }
    Ok(None)
}

fn data_files(import: &ImportDossier) -> impl Iterator<Item = &FileDigest> {
    let has_rows = |file: &&FileDigest| file.bytes > 0 && !is_job_marker(&file.name);
    import.files.iter().filter(has_rows).filter(|file| !import.attachments.contains(&file.name))
}

fn identity(file: &FileDigest) -> Identity {
    (file.digest, partitions(&file.name))
}

fn identities(import: &ImportDossier) -> BTreeSet<Identity> {
    data_files(import).map(identity).collect()
}

/// The deliveries to the same table that brought this file, and that are on main or on their way there. Newest first.
fn holding(session: &mut Session<'_>, request: &Request, file: Digest) -> Result<Vec<(Request, ImportDossier)>> {
    let table = request.table.as_ref().map(ToString::to_string);
    let verdicts = session.search(&Search { file: Some(file), table, ..Search::default() })?;
    let mut holding = Vec::new();
    for id in BTreeSet::from_iter(verdicts.into_iter().filter_map(|recorded| recorded.entry.request)).into_iter().rev()
    {
        let other = session.request(id)?;
        if HOLDING.contains(&other.state)
            && let Some(import) = session.dossier(&other)?.import()
        {
            holding.push((other, import.clone()));
        }
    }
    Ok(holding)
}

/// Without a number, nothing else keeps files from loading once for each list of checksums that names them.
fn unnumbered_twin(session: &mut Session<'_>, request: &Request, import: &ImportDossier) -> Result<Option<RequestId>> {
    let own = identities(import);
    let (Some((first, _)), None) = (own.first(), request.sequence()) else { return Ok(None) };
    let is_twin = |(other, theirs): &(Request, ImportDossier)| {
        other.feed() == request.feed() && other.sequence().is_none() && identities(theirs) == own
    };
    Ok(holding(session, request, *first)?.into_iter().rfind(is_twin).map(|(other, _)| other.id))
}

fn last_delivery_of(session: &mut Session<'_>, request: &Request, file: &Identity) -> Result<Option<Earlier>> {
    for (other, import) in holding(session, request, file.0)? {
        // A feed that has nothing to report sends the same header day after day.
        let rows = import.rows.unwrap_or(0);
        let overwritten = overwritten_rows(session, &other)?;
        if rows > overwritten && identities(&import).contains(file) {
            return Ok(Some(Earlier { id: other.id, is_whole: overwritten == 0 }));
        }
    }
    Ok(None)
}

/// How many of a delivery's rows the corrections since have changed or removed.
fn overwritten_rows(session: &mut Session<'_>, delivery: &Request) -> Result<u64> {
    let published = session.all(EventKind::Published, delivery.table.as_ref())?;
    let since = published.iter().filter_map(|recorded| recorded.entry.request).skip_while(|id| *id != delivery.id);
    let mut rows = 0;
    for id in since.skip(1) {
        let later = session.request(id)?;
        if later.state == State::Published
            && let Some(effect) = session.dossier(&later)?.import().and_then(|import| import.effect.as_ref())
        {
            rows += effect.overwrites.get(&delivery.id.to_string()).unwrap_or(&0);
        }
    }
    Ok(rows)
}
