//! The defaults for whether edits are reviewed, and by how many people, where the settings do not
//! say.

use icelock_base::{Error, Result, clock, text};
use icelock_ledger::{EventKind, Session};
use icelock_site::Site;
use icelock_trust::{Person, Role};

/// Counts the reviewers who could approve a change of policy now.
pub fn able_reviewers(site: &Site) -> usize {
    let quorum = &site.review.quorum;
    let can_sign = |person: &Person| {
        let has_valid_key = person.has_personal_key(clock::now());
        let can_use_browser = person.oidc.is_some() && !quorum.personal_signatures;
        has_valid_key || can_use_browser
    };

    site.people
        .values()
        .filter(|person| {
            person.is(Role::Reviewer) && quorum.admits_reviewer(&person.name) && can_sign(person)
        })
        .count()
}

/// Returns whether anything has been published or released. Until then there is nothing to protect,
/// so setting up a new site takes no review.
pub(super) fn is_in_use(session: &mut Session<'_>) -> Result<bool> {
    Ok(session.last(EventKind::Published)?.is_some()
        || session.last(EventKind::Released)?.is_some())
}

/// Returns whether edits need review. Unless the settings say otherwise, they do once the site is
/// in use.
pub(super) fn are_edits_reviewed(site: &Site, is_in_use: bool) -> bool {
    site.review.setting.unwrap_or(is_in_use)
}

/// Fills in whatever `[review]` leaves unsaid. `recorded_approvals` is the quorum with which this
/// very version is on the ledger. The version keeps that quorum even when reviewers' keys expire.
pub(super) fn apply_review_defaults(
    mut site: Site,
    is_in_use: bool,
    recorded_approvals: Option<u32>,
) -> Site {
    site.review.policy_changes = are_edits_reviewed(&site, is_in_use);
    if !site.review.has_stated_approvals {
        site.review.quorum.approvals =
            recorded_approvals.unwrap_or_else(|| able_reviewers(&site).clamp(1, 2) as u32);
    }
    site
}

/// Fails if too few reviewers are left for a change of policy, since no one could then approve the
/// edit that adds more.
pub(super) fn require_reviewers(site: &Site) -> Result<()> {
    let able = able_reviewers(site);
    let needed = site.review.quorum.approvals;
    if site.review.policy_changes && able < needed as usize {
        let able = text::counted(able, "reviewer");
        return Err(Error::invalid(format!(
            "icelock.toml: this would leave {able} to approve changes of policy, which need \
             {needed}"
        ))
        .hint("have a new reviewer, or a new key, approved before you remove the old one"));
    }
    Ok(())
}
