//! The view of a delivery of files: what it has, and how that differs from its feed's last
//! published delivery.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Digest, Result, text, word_enum};
use icelock_landing::{Described, FileSummary};
use icelock_ledger::{EventKind, FileSet, Request, RequestId, Session, TypedFile};
use icelock_validators::{Advisories, Component, Vulnerability};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Gate;
use crate::sight::{Contents, Sight};

word_enum! {
    /// How something compares with the feed's last published delivery.
    Change { Added = "added", Removed = "removed", Changed = "changed", Unchanged = "unchanged" }
}

/// What a delivery of files has.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct FileSetView {
    /// The delivery that it is compared with, which is the feed's last to be published before it.
    pub compared_with: Option<RequestId>,
    /// Its files, and then those that only the other delivery has.
    pub files: Vec<FileView>,
    /// This is set if it has a bill of materials.
    pub software: Option<SoftwareView>,
    /// The OSV records that it brings.
    pub advisories: Option<Advisories>,
    /// This is set if it brings scan rules.
    pub rules: Option<RulesView>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct FileView {
    #[serde(flatten)]
    pub file: TypedFile,
    pub change: Change,
    /// A summary of its content.
    pub details: Vec<Detail>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Detail {
    pub name: String,
    pub value: String,
    /// What the same file, or the only one of its type, had in the other delivery, if that differs.
    pub before: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SoftwareView {
    pub components: u64,
    /// The components that were added, removed or changed.
    pub changes: Vec<ComponentChange>,
    pub licences: Vec<LicenceView>,
    pub vulnerabilities: Vec<Vulnerability>,
    /// The OSV records in which the components were looked up. It is null if there were none.
    pub looked_up_in: Option<Advisories>,
    /// The number of components that have no package URL in an ecosystem of those records.
    pub not_looked_up: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ComponentChange {
    pub name: String,
    pub change: Change,
    /// Each of these lists several if the delivery has the component in several versions.
    pub version: String,
    pub version_before: String,
    pub licence: String,
    pub licence_before: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct LicenceView {
    pub licence: String,
    pub components: u64,
    pub change: Change,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RulesView {
    pub rules: u64,
    /// The names of the rules that were added, removed or changed.
    pub changes: BTreeMap<String, Change>,
    /// What the rules match in published deliveries. Their sender is not shown this.
    pub trial: Option<TrialView>,
}

/// The trial of new rules, as far as it concerns deliveries that the viewer may see.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct TrialView {
    pub tried: u64,
    /// The number of deliveries that were left out, because they are beyond `max_trial_size` or
    /// could not be scanned.
    pub untried: u64,
    pub matching: Vec<TrialMatch>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TrialMatch {
    pub id: RequestId,
    pub feed: Option<String>,
    pub rules: Vec<String>,
}

/// Returns `None` if the viewer may not see what the files hold, or if they were not examined.
pub(super) fn file_set_view(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    set: &FileSet,
) -> Result<Option<FileSetView>> {
    let Some(summary) = contents.file_summary(sight, session)? else {
        return Ok(None);
    };
    let mut compared_with = None;
    let (mut set_before, mut before) = (FileSet::default(), FileSummary::default());
    if let Some(other) = last_published_before(session, &contents.request)? {
        let other = gate.contents(session, &other)?;
        if let Some(set) = other
            .dossier
            .as_ref()
            .and_then(|dossier| dossier.file_set())
            && let Some(summary) = other.file_summary(sight, session)?
        {
            compared_with = Some(other.request.id);
            (set_before, before) = (set.clone(), summary);
        }
    }

    let mut rules = None;
    if !summary.rules.is_empty() {
        rules = Some(RulesView {
            rules: summary.rules.len() as u64,
            changes: changed_rules(&summary.rules, &before.rules),
            trial: contents.trial(sight, session, summary.trial.as_ref())?,
        });
    }
    Ok(Some(FileSetView {
        compared_with,
        files: compare_files(set, &summary, &set_before, &before),
        software: software_view(&summary, &before),
        advisories: summary.advisories,
        rules,
    }))
}

/// While a delivery waits, this is the one in force. Afterwards, it is the one that was in force
/// then, unless that has been taken back.
fn last_published_before(session: &mut Session<'_>, request: &Request) -> Result<Option<Request>> {
    let Some(feed) = request.feed() else {
        return Ok(None);
    };
    let published_at = |session: &mut Session<'_>, id| -> Result<u64> {
        let history = session.history(id)?;
        let entry = history
            .iter()
            .find(|recorded| recorded.entry.event.kind() == EventKind::Published);
        Ok(entry.map_or(u64::MAX, |recorded| recorded.position))
    };
    let own = published_at(session, request.id)?;
    for other in session.published_deliveries(feed)?.into_iter().rev() {
        if published_at(session, other.id)? < own {
            return Ok(Some(other));
        }
    }
    Ok(None)
}

fn change_of<T: PartialEq>(now: Option<T>, before: Option<T>) -> Change {
    match (now, before) {
        (None, _) => Change::Removed,
        (Some(_), None) => Change::Added,
        (Some(now), Some(before)) if now == before => Change::Unchanged,
        (Some(_), Some(_)) => Change::Changed,
    }
}

fn compare_files(
    set: &FileSet,
    summary: &FileSummary,
    set_before: &FileSet,
    before: &FileSummary,
) -> Vec<FileView> {
    let earlier = BTreeMap::from_iter(
        set_before
            .files
            .iter()
            .zip(&before.files)
            .map(|(typed, described)| (&typed.file.name, (typed, described))),
    );
    let mut views = Vec::new();
    for (typed, described) in set.files.iter().zip(&summary.files) {
        let same_name = earlier.get(&typed.file.name);
        // A file's name often has its version in it.
        let mut same_type = earlier
            .values()
            .filter(|(other, _)| other.kind == typed.kind);
        let counterpart =
            same_name.or_else(|| same_type.next().filter(|_| same_type.next().is_none()));
        let details_before = counterpart.map(|(_, described)| details_of(described));
        views.push(FileView {
            change: change_of(
                Some(typed.file.digest),
                same_name.map(|(other, _)| other.file.digest),
            ),
            file: typed.clone(),
            details: compare_details(&details_of(described), details_before.as_deref()),
        });
    }
    let names = BTreeSet::from_iter(set.files.iter().map(|typed| &typed.file.name));
    for typed in set_before
        .files
        .iter()
        .filter(|typed| !names.contains(&typed.file.name))
    {
        views.push(FileView {
            file: typed.clone(),
            change: Change::Removed,
            details: Vec::new(),
        });
    }
    views
}

fn details_of(described: &Described) -> Vec<(String, String)> {
    let mut details = Vec::new();
    for (name, count) in [
        ("files inside", described.members),
        ("programs and libraries", described.executables),
    ] {
        if count > 0 {
            details.push((name.to_owned(), text::thousands(count)));
        }
    }
    if described.is_signed {
        details.push(("cosign signature".to_owned(), "valid".to_owned()));
    }
    details.extend(described.details.iter().cloned());
    details
}

fn compare_details(now: &[(String, String)], before: Option<&[(String, String)]>) -> Vec<Detail> {
    let mut details = Vec::new();
    for entry @ (name, value) in now {
        let before = before
            .filter(|before| !before.contains(entry))
            .map(|before| {
                let same_name = before.iter().find(|(other, _)| other == name);
                same_name.map_or("none", |(_, value)| value).to_owned()
            });
        details.push(Detail {
            name: name.clone(),
            value: value.clone(),
            before,
        });
    }
    for (name, value) in before.unwrap_or_default() {
        if now.iter().all(|(other, _)| other != name) {
            details.push(Detail {
                name: name.clone(),
                value: "none".to_owned(),
                before: Some(value.clone()),
            });
        }
    }
    details
}

fn changed_rules(
    now: &BTreeMap<String, Digest>,
    before: &BTreeMap<String, Digest>,
) -> BTreeMap<String, Change> {
    let changes = now
        .keys()
        .chain(before.keys())
        .map(|name| (name.clone(), change_of(now.get(name), before.get(name))));
    changes
        .filter(|(_, change)| *change != Change::Unchanged)
        .collect()
}

fn software_view(summary: &FileSummary, before: &FileSummary) -> Option<SoftwareView> {
    let components = summary.components.as_deref()?;
    let components_before = before.components.as_deref().unwrap_or_default();

    let (now, then) = (by_name(components), by_name(components_before));
    let mut changes = Vec::new();
    for name in BTreeSet::from_iter(now.keys().chain(then.keys())) {
        let change = change_of(now.get(name), then.get(name));
        let (version, licence) = now.get(name).cloned().unwrap_or_default();
        let (version_before, licence_before) = then.get(name).cloned().unwrap_or_default();
        if change != Change::Unchanged {
            changes.push(ComponentChange {
                name: (*name).clone(),
                change,
                version,
                version_before,
                licence,
                licence_before,
            });
        }
    }

    let (now, then) = (
        count_licences(components),
        count_licences(components_before),
    );
    let licences = BTreeSet::from_iter(now.keys().chain(then.keys()))
        .into_iter()
        .map(|licence| LicenceView {
            licence: (*licence).to_owned(),
            components: now.get(licence).copied().unwrap_or(0),
            change: change_of(now.get(licence).map(drop), then.get(licence).map(drop)),
        });
    let is_covered = |component: &&Component| {
        summary
            .looked_up_in
            .as_ref()
            .is_some_and(|records| records.covers(component))
    };
    Some(SoftwareView {
        components: components.len() as u64,
        changes,
        licences: licences.collect(),
        vulnerabilities: summary.vulnerabilities.clone(),
        not_looked_up: (components.len() - components.iter().filter(is_covered).count()) as u64,
        looked_up_in: summary.looked_up_in.clone(),
    })
}

/// Returns the versions and the licences of the components of each name.
fn by_name(components: &[Component]) -> BTreeMap<&String, (String, String)> {
    let groups = components
        .chunk_by(|one, other| one.name == other.name)
        .map(|group| {
            let versions = BTreeSet::from_iter(group.iter().map(|component| &component.version));
            let licences = BTreeSet::from_iter(
                group
                    .iter()
                    .filter_map(|component| component.licence.as_ref()),
            );
            (&group[0].name, (text::list(versions), text::list(licences)))
        });
    groups.collect()
}

fn count_licences(components: &[Component]) -> BTreeMap<&str, u64> {
    let mut counts = BTreeMap::new();
    for component in components {
        *counts
            .entry(component.licence.as_deref().unwrap_or("not stated"))
            .or_default() += 1;
    }
    counts
}
