//! Recognising files that have come before. Loading one again would double its rows, and could lift
//! a small group over a disclosure threshold.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Check, Digest, FileDigest, Finding, Report, Result, text};
use icelock_ledger::{EventKind, ImportDossier, Request, RequestId, Search, Session, State};
use icelock_site::{Feed, Mode};
use icelock_trust::TABLE_SUFFIX;
use icelock_validators::{Partition, is_job_marker, partitions};

use crate::Landing;
use crate::admission::LIVE_STATES;
use crate::case::Case;
use crate::content::Outcome;
use crate::seal::Sealed;

const HOW_TO_ALLOW_REPEATS: &str =
    "if such repeats are new rows, set `allow_repeats = true` on the feed, and have it sent again";

/// A file's content and its partitions. The same bytes in the folder of another partition are other
/// rows.
type FileIdentity = (Digest, Vec<Partition>);

/// An earlier delivery of the same file to the same table.
struct EarlierDelivery {
    id: RequestId,
    /// Whether all its rows are still there, because no correction has changed or removed any.
    is_intact: bool,
}

/// A sealed delivery that is not a duplicate of an earlier one.
pub struct Fresh<'a>(Sealed<'a>, RepeatedFiles);

/// The warnings on those of a delivery's files that have come before, each with the file's digest.
#[derive(Default)]
pub struct RepeatedFiles(Vec<(Digest, Finding)>);

/// Whether a delivery brings anything new.
pub enum Novelty<'a> {
    Fresh(Fresh<'a>),
    /// All its files came with this earlier delivery.
    Duplicate(RequestId),
}

impl<'a> Fresh<'a> {
    pub fn into_parts(self) -> (Sealed<'a>, RepeatedFiles) {
        (self.0, self.1)
    }
}

impl RepeatedFiles {
    /// Records the warnings. A delivery of several tables has none for a file whose rows replace
    /// their earlier versions.
    pub fn report(self, feed: &Feed, outcome: &Outcome, report: &mut Report) {
        let is_appended = |digest: Digest| {
            feed.tables.iter().zip(&outcome.tables).any(|(table, own)| {
                table.mode == Mode::Append
                    && own
                        .members
                        .iter()
                        .flatten()
                        .any(|file| file.delivered == Some(digest))
            })
        };
        let warnings = self
            .0
            .into_iter()
            .filter(|(digest, _)| feed.tables.len() == 1 || is_appended(*digest));
        let warnings = Vec::from_iter(warnings.map(|(_, warning)| warning));
        if !warnings.is_empty() {
            report.record_check(
                Check::Sequence,
                "files that have come before",
                Finding::first_few(warnings),
            );
        }
    }
}

/// Compares a delivery's files with those of earlier deliveries. A delivery that repeats only some
/// files is fresh, and gets a warning for each of them.
pub fn check<'a>(
    landing: &Landing<'_>,
    request: &Request,
    sealed: Sealed<'a>,
    case: &mut Case,
) -> Result<Novelty<'a>> {
    let mut repeated = RepeatedFiles::default();
    match find_original(
        landing,
        request,
        sealed.admitted().feed(),
        &case.import,
        &mut repeated,
        &mut case.report,
    )? {
        Some(original) => Ok(Novelty::Duplicate(original)),
        None => Ok(Novelty::Fresh(Fresh(sealed, repeated))),
    }
}

/// Returns the earlier delivery of which this one is a duplicate, if there is one. Otherwise it
/// fills `repeated`.
fn find_original(
    landing: &Landing<'_>,
    request: &Request,
    feed: &Feed,
    import: &ImportDossier,
    repeated: &mut RepeatedFiles,
    report: &mut Report,
) -> Result<Option<RequestId>> {
    let mut session = landing.ledger.read()?;
    if let Some(original) = find_unnumbered_original(&mut session, request, import)? {
        let problem = format!(
            "these are the same files as those of {original}, and neither has a sequence number"
        );
        let finding = Finding::warning(Check::Sequence, problem);
        report.record_check(
            Check::Sequence,
            format!("a duplicate of {original}"),
            [finding],
        );
        return Ok(Some(original));
    }

    // The rows of a transfer have an identity, so they cannot be loaded twice.
    let is_transfer = import
        .files
        .iter()
        .any(|file| file.name.ends_with(TABLE_SUFFIX));
    if feed.tables.iter().all(|table| table.mode != Mode::Append)
        || feed.allow_repeats
        || is_transfer
    {
        return Ok(None);
    }

    let files = identities(import);
    let file_count = files.len();
    let mut earlier = BTreeMap::new();
    for file in files {
        if let Some(delivery) = last_delivery_of(&mut session, request, &file)? {
            earlier.insert(file, delivery);
        }
    }

    let originals: BTreeSet<RequestId> = earlier.values().map(|delivery| delivery.id).collect();
    let repeats_all =
        earlier.len() == file_count && earlier.values().all(|delivery| delivery.is_intact);
    // The same file does change a table that it replaces, if another has replaced it since.
    let only_appends = feed.tables.iter().all(|table| table.mode == Mode::Append);
    if repeats_all
        && only_appends
        && let Some(original) = originals.first()
    {
        let problem = format!(
            "all its files came with {} already",
            text::clipped(&text::list(&originals))
        );
        let finding = Finding::warning(Check::Sequence, problem).hint(HOW_TO_ALLOW_REPEATS);
        report.record_check(
            Check::Sequence,
            format!("a duplicate of {original}"),
            [finding],
        );
        return Ok(Some(*original));
    }

    repeated.0 = repeated_file_warnings(import, &earlier);
    Ok(None)
}

/// Returns a warning for each file that came with an earlier delivery, or that is a copy of another
/// in this one.
fn repeated_file_warnings(
    import: &ImportDossier,
    earlier: &BTreeMap<FileIdentity, EarlierDelivery>,
) -> Vec<(Digest, Finding)> {
    let mut seen = BTreeSet::new();
    let mut warnings = Vec::new();
    for file in data_files(import) {
        let is_first = seen.insert(identity(file));
        let problem = match earlier.get(&identity(file)) {
            Some(delivery) => format!(
                "this file came with {} already, so its rows would count twice",
                delivery.id
            ),
            None if !is_first => {
                "this file is a copy of another here, so its rows would count twice".to_owned()
            }
            None => continue,
        };
        let hint = "reject the delivery, unless the file has no rows or they are really new";
        warnings.push((
            file.digest,
            Finding::warning(Check::Sequence, problem)
                .in_file(&file.name)
                .hint(hint),
        ));
    }
    warnings
}

/// If this delivery has no sequence number, returns the oldest live delivery of its feed that has
/// the same files and no number either. Nothing else keeps such files from being loaded once for
/// each list of checksums that names them.
fn find_unnumbered_original(
    session: &mut Session<'_>,
    request: &Request,
    import: &ImportDossier,
) -> Result<Option<RequestId>> {
    if request.sequence().is_some() {
        return Ok(None);
    }
    let files = identities(import);
    let Some((first_digest, _)) = files.first() else {
        return Ok(None);
    };

    let newest_first = live_deliveries_of(session, request, *first_digest)?;
    for (other, other_import) in newest_first.iter().rev() {
        if other.feed() == request.feed()
            && other.sequence().is_none()
            && identities(other_import) == files
        {
            return Ok(Some(other.id));
        }
    }
    Ok(None)
}

/// Returns the newest live delivery that brought this file, and that still has some of its rows.
fn last_delivery_of(
    session: &mut Session<'_>,
    request: &Request,
    file: &FileIdentity,
) -> Result<Option<EarlierDelivery>> {
    let (digest, _) = file;
    for (other, import) in live_deliveries_of(session, request, *digest)? {
        // A delivery without rows does not count. A feed that has nothing to report sends the same
        // header day after day.
        let rows = import.total_rows().unwrap_or(0);
        let mut overwritten = 0;
        for part in other.parts() {
            overwritten += count_overwritten_rows(session, &part)?;
        }
        if rows > overwritten && identities(&import).contains(file) {
            return Ok(Some(EarlierDelivery {
                id: other.id,
                is_intact: overwritten == 0,
            }));
        }
    }
    Ok(None)
}

/// Returns the deliveries to the same table that brought this file, and that are on main or on
/// their way there. The newest comes first.
fn live_deliveries_of(
    session: &mut Session<'_>,
    request: &Request,
    file: Digest,
) -> Result<Vec<(Request, ImportDossier)>> {
    let table = request.table.as_ref().map(ToString::to_string);
    let entries = session.search(&Search {
        file: Some(file),
        table,
        ..Search::default()
    })?;
    let ids: BTreeSet<RequestId> = entries
        .into_iter()
        .filter_map(|recorded| recorded.entry.request)
        .collect();

    let mut deliveries = Vec::new();
    for id in ids.into_iter().rev() {
        let other = session.request(id)?;
        if LIVE_STATES.contains(&other.state)
            && let Some(import) = session.dossier(&other)?.import()
        {
            deliveries.push((other, import.clone()));
        }
    }
    Ok(deliveries)
}

/// Returns how many of a delivery's rows later corrections have changed or removed.
fn count_overwritten_rows(session: &mut Session<'_>, delivery: &Request) -> Result<u64> {
    let Some(table) = &delivery.table else {
        return Ok(0);
    };
    let publications = session.all(EventKind::Published, Some(table))?;
    let published_ids = publications
        .iter()
        .filter_map(|recorded| recorded.entry.request);
    let published_later = published_ids.skip_while(|id| *id != delivery.id).skip(1);

    let mut rows = 0;
    for id in published_later {
        let later = session.request(id)?.for_table(table);
        if later.state == State::Published
            && let Some(effect) = session
                .dossier(&later)?
                .import()
                .and_then(|import| import.effect.as_ref())
        {
            rows += effect
                .overwrites
                .get(&delivery.id.to_string())
                .unwrap_or(&0);
        }
    }
    Ok(rows)
}

/// Returns the files that can hold rows, which leaves out empty files, job markers and attachments.
fn data_files(import: &ImportDossier) -> impl Iterator<Item = &FileDigest> {
    let may_have_rows = |file: &&FileDigest| file.bytes > 0 && !is_job_marker(&file.name);
    import
        .files
        .iter()
        .filter(may_have_rows)
        .filter(|file| !import.attachments.contains(&file.name))
}

fn identity(file: &FileDigest) -> FileIdentity {
    (file.digest, partitions(&file.name))
}

fn identities(import: &ImportDossier) -> BTreeSet<FileIdentity> {
    data_files(import).map(identity).collect()
}
