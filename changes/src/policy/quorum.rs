//! Whether edits are reviewed, and by how many, where the settings do not say.

use icelock_base::{Error, Result, clock, text};
use icelock_ledger::{EventKind, Session};
use icelock_site::Site;
use icelock_trust::{Person, Role};

/// Setting up a new site takes no review. Once anything has crossed its gate, there is something to protect.
pub fn is_in_use(session: &mut Session<'_>) -> Result<bool> {
    Ok(session.last(EventKind::Published)?.is_some() || session.last(EventKind::Released)?.is_some())
}

pub fn is_reviewed(site: &Site, is_in_use: bool) -> bool {
    site.review.setting.unwrap_or(is_in_use)
}

/// `recorded` is the quorum with which this very version is on the ledger. It stays that, although keys run out.
pub fn settle(mut site: Site, is_in_use: bool, recorded: Option<u32>) -> Site {
    site.review.policy_changes = is_reviewed(&site, is_in_use);
    if !site.review.has_stated_approvals {
        site.review.quorum.approvals = recorded.unwrap_or_else(|| able_reviewers(&site).clamp(1, 2) as u32);
    }
    site
}

/// Otherwise no one could ever approve the edit that would mend it.
pub fn require_reviewers(site: &Site) -> Result<()> {
    let (able, needed) = (able_reviewers(site), site.review.quorum.approvals);
    if site.review.policy_changes && able < needed as usize {
        let able = text::counted(able, "reviewer");
        return Err(Error::invalid(format!(
            "icelock.toml: this would leave {able} to approve changes of policy, which need {needed}"
        ))
        .hint("have a new reviewer, or a new key, approved before you remove the old one"));
    }
    Ok(())
}

pub fn able_reviewers(site: &Site) -> usize {
    let quorum = &site.review.quorum;
    let can_sign = |person: &Person| {
        person.keys.iter().any(|held| held.objection(clock::now()).is_none())
            || (person.oidc.is_some() && !quorum.personal_signatures)
    };
    let is_able =
        |person: &&Person| person.is(Role::Reviewer) && quorum.admits_reviewer(&person.name) && can_sign(person);
    site.people.values().filter(is_able).count()
}
