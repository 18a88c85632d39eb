//! The change of policy: the request that shows an edit to its reviewers, and puts it in force once
//! they approve.

use icelock_base::{Error, Result};
use icelock_ledger::{Action, Approved, ChangeDossier, Entry, Event};
use icelock_site::Site;

use super::diff::diff_versions;
use super::quorum::{apply_review_defaults, is_in_use};
use crate::Changer;
use crate::request::{EDITED_AGAIN, Plan, supersede};

/// Plans the change of policy for the edit that awaits review. Returns `None` if there is no such
/// edit.
pub(crate) fn plan_policy(changer: &Changer<'_>) -> Option<Plan> {
    let pending_edit = changer.configuration.awaiting.as_ref()?;
    let wanted = changer.configuration.wanted.as_ref()?;

    let (diff, file_labels) = diff_versions(changer, &pending_edit.last_approved, &wanted.site);
    let change = ChangeDossier {
        points: pending_edit.widenings.clone(),
        diff,
        file_labels,
        configuration_wanted: Some(changer.site.written_digest()),
        ..ChangeDossier::default()
    };

    Some(Plan {
        new_key: None,
        action: Action::Policy,
        tables: Vec::new(),
        feed: None,
        label: changer.site.labels.lowest(),
        change,
        warnings: Vec::new(),
    })
}

/// Records the whole of an approved edit as the configuration in force. If the files have been
/// edited again since the reviewers saw them, the change is withdrawn instead.
pub(crate) fn put_in_force(
    changer: &Changer<'_>,
    approved: &Approved,
    change: &ChangeDossier,
) -> Result<()> {
    let written = Site::load(&changer.site.layout)?;
    if Some(written.digest) != change.configuration_wanted {
        return supersede(changer, approved.request(), EDITED_AGAIN, None);
    }

    let is_in_use = is_in_use(&mut changer.ledger.read()?)?;
    let site = apply_review_defaults(written, is_in_use, None);
    let configured = Entry::configured(&site, changer.vault)?;

    changer.ledger.write(|transaction| {
        if transaction.configuration_in_force()? != Some(changer.site.digest) {
            return Err(
                Error::fault("the configuration changed while this was under way")
                    .hint("run the command again"),
            );
        }
        transaction.append(Entry::about(approved.request(), Event::Published))?;
        transaction.append(configured)
    })
}
