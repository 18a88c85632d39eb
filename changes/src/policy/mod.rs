//! Reviewing edits of the configuration.
//!
//! With `policy_changes`, an edit grants nothing new until it is approved, but whatever it takes
//! away is taken at once. Each thing that an edit newly permits is a *widening*. The version in
//! force is the edited one, *narrowed* by putting each widening back as it was.

mod change;
mod channels;
mod diff;
mod feeds;
mod files;
mod narrowing;
mod people;
mod quorum;
mod readers;
mod settings;

use icelock_base::{Digest, Error, FileDigest, Result};
use icelock_ledger::{Event, EventKind, Point, Recorded, Session};
use icelock_site::{Site, Source, Vault};

pub(crate) use self::change::{plan_policy, put_in_force};
pub use self::diff::label_of_file;
use self::narrowing::narrow;
pub use self::narrowing::restricted;
pub use self::quorum::able_reviewers;
use self::quorum::{apply_review_defaults, are_edits_reviewed, is_in_use, require_reviewers};

/// An edit of the configuration that widens access, and so awaits review.
pub struct PendingEdit {
    pub widenings: Vec<Point>,
    /// The last version that was in force exactly as it was written.
    pub last_approved: Site,
}

/// A version of the configuration that is on the ledger.
struct RecordedVersion {
    /// That version as it was in force, without whatever awaited review.
    in_force: Site,
    /// That version or the last one before it, whichever was last in force exactly as it was
    /// written.
    last_approved: Site,
}

/// Reads the files of the version that the ledger recorded last. A file that `at_hand` has too is
/// taken from there, instead of from the vault.
pub fn last_recorded(at_hand: &Site, session: &mut Session<'_>, vault: &Vault) -> Result<Site> {
    let last = session
        .last(EventKind::Configured)?
        .map(|recorded| recorded.entry.event);
    let Some(Event::Configured { files, .. }) = last else {
        return Err(Error::fault("the ledger has no configuration"));
    };
    read_files(&files, at_hand, vault)
}

/// Returns the part of the `written` configuration that is in force, and the edit that awaits
/// review, if any.
pub(crate) fn site_in_force(
    written: Site,
    session: &mut Session<'_>,
    vault: &Vault,
) -> Result<(Site, Option<PendingEdit>)> {
    let is_in_use = is_in_use(session)?;

    // `baseline` is the version beyond which these files may grant nothing. `recorded_approvals` is
    // set if the ledger has these very files already.
    let mut baseline = None;
    let mut recorded_approvals = None;
    let last = session
        .last(EventKind::Configured)?
        .map(|recorded| recorded.entry.event);
    if let Some(Event::Configured {
        digest,
        files,
        limited_by,
        policy,
        ..
    }) = last
    {
        if is_made_of(&written, &files) {
            recorded_approvals = Some(policy.review.approvals);
            if limited_by.is_none() {
                return Ok((
                    apply_review_defaults(written, is_in_use, recorded_approvals),
                    None,
                ));
            }
            baseline = limited_by;
        } else if policy.policy_changes || is_in_use {
            baseline = Some(digest);
        }
    }

    let mut earlier = None;
    if let Some(baseline) = baseline {
        let entries = session.all(EventKind::Configured, None)?;
        earlier = Some(read_version(
            baseline, &written, &entries, vault, is_in_use,
        )?);
    }

    // Where edits are not reviewed, the files are in force as they are written.
    let as_written = apply_review_defaults(written.clone(), is_in_use, None);
    let Some(earlier) = earlier.filter(|earlier| are_edits_reviewed(&earlier.in_force, is_in_use))
    else {
        require_reviewers(&as_written)?;
        return Ok((as_written, None));
    };

    let (narrowed, widenings) = narrow(written, &earlier.in_force, is_in_use);
    let site = apply_review_defaults(narrowed, is_in_use, recorded_approvals);
    let is_new_edit = recorded_approvals.is_none();
    if is_new_edit {
        require_reviewers(&site)?;
        require_reviewers(&as_written)?;
    }

    if widenings.is_empty() {
        return Ok((site, None));
    }
    Ok((
        site,
        Some(PendingEdit {
            widenings,
            last_approved: earlier.last_approved,
        }),
    ))
}

/// Rebuilds the version with this digest. `entries` are the ledger's records of the configuration,
/// oldest first.
fn read_version(
    digest: Digest,
    at_hand: &Site,
    entries: &[Recorded],
    vault: &Vault,
    is_in_use: bool,
) -> Result<RecordedVersion> {
    for (index, recorded) in entries.iter().enumerate().rev() {
        let Event::Configured {
            digest: recorded_digest,
            files,
            limited_by,
            ..
        } = &recorded.entry.event
        else {
            continue;
        };
        if *recorded_digest != digest {
            continue;
        }

        let written = read_files(files, at_hand, vault)?;
        let Some(baseline) = limited_by else {
            return Ok(RecordedVersion {
                in_force: written.clone(),
                last_approved: written,
            });
        };
        let earlier = read_version(*baseline, at_hand, &entries[..index], vault, is_in_use)?;
        let (narrowed, _) = narrow(written, &earlier.in_force, is_in_use);

        // The version keeps the digest that it has on the ledger, even if a later icelock finds
        // other widenings in it.
        let in_force = Site {
            digest,
            limited_by: *limited_by,
            ..narrowed
        };
        return Ok(RecordedVersion {
            in_force,
            last_approved: earlier.last_approved,
        });
    }

    Err(Error::fault(format!(
        "the ledger lacks the configuration {}",
        digest.short()
    )))
}

/// Reads a version of the configuration from its files. Those that `at_hand` lacks come from the
/// vault.
fn read_files(files: &[FileDigest], at_hand: &Site, vault: &Vault) -> Result<Site> {
    let mut sources = Vec::new();
    for file in files {
        let content = match at_hand
            .sources
            .values()
            .find(|source| source.digest == file.digest)
        {
            Some(unchanged) => unchanged.content.to_vec(),
            None => read_from_vault(file, vault)?,
        };
        sources.push(Source::new(&file.name, content));
    }
    Site::from_sources(&at_hand.layout, &sources)
}

fn read_from_vault(file: &FileDigest, vault: &Vault) -> Result<Vec<u8>> {
    vault.read(&file.digest).map_err(|error| {
        let name = Vault::name(&file.digest);
        error
            .at(format_args!(
                "cannot read the {} that is in force",
                file.name
            ))
            .hint(format!(
                "copy vault/{name} from a backup into the vault, or put that version of the \
                 file back"
            ))
    })
}

/// Returns whether `site` was read from exactly these files.
fn is_made_of(site: &Site, files: &[FileDigest]) -> bool {
    let site_files = site
        .sources
        .values()
        .map(|source| (&source.name, source.digest));
    site_files.eq(files.iter().map(|file| (&file.name, file.digest)))
}
