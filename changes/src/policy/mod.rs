//! With `policy_changes`, an edit of the configuration grants nothing new until it is approved. Whatever it takes
//! away is taken at once.

mod channels;
mod diff;
mod people;
mod quorum;

use icelock_base::{Digest, Error, FileDigest, Result, text};
use icelock_exporter::Metrics;
use icelock_ledger::{Event, EventKind, Point, Recorded, Session};
use icelock_site::{Limits, Site, Source, Vault};
use icelock_trust::Label;

pub(crate) use self::diff::diff_versions;
pub use self::diff::label_of_file;
pub use self::quorum::able_reviewers;
use self::quorum::{is_in_use, is_reviewed, require_reviewers, settle};

pub struct Awaiting {
    pub widenings: Vec<Point>,
    /// The last version that was in force as it was written.
    pub approved: Site,
}

/// Notes each way in which an edit widens access, and puts that part back as it was.
#[derive(Default)]
struct Narrowing {
    widenings: Vec<Point>,
    is_in_use: bool,
}

pub fn in_force(written: Site, session: &mut Session<'_>, vault: &Vault) -> Result<(Site, Option<Awaiting>)> {
    let is_in_use = is_in_use(session)?;
    let (basis, approvals) = match session.last(EventKind::Configured)?.map(|recorded| recorded.entry.event) {
        Some(Event::Configured { files, limited_by, policy, .. }) if is_made_of(&written, &files) => {
            let approvals = Some(policy.review.approvals);
            if limited_by.is_none() {
                return Ok((settle(written, is_in_use, approvals), None));
            }
            (limited_by, approvals)
        }
        Some(Event::Configured { digest, policy, .. }) if policy.policy_changes || is_in_use => (Some(digest), None),
        _ => (None, None),
    };
    let earlier =
        basis.map(|basis| recorded(basis, &written, &session.all(EventKind::Configured, None)?, vault, is_in_use));
    let settled = settle(written.clone(), is_in_use, None);
    let Some((before, approved)) = earlier.transpose()?.filter(|(before, _)| is_reviewed(before, is_in_use)) else {
        return require_reviewers(&settled).map(|()| (settled, None));
    };
    let (site, widenings) = narrow(written, &before, is_in_use);
    let site = settle(site, is_in_use, approvals);
    if approvals.is_none() {
        require_reviewers(&site)?;
        require_reviewers(&settled)?;
    }
    Ok((site, (!widenings.is_empty()).then_some(Awaiting { widenings, approved })))
}

/// For a version that has been approved as a whole.
pub fn approved(written: Site, session: &mut Session<'_>) -> Result<Site> {
    Ok(settle(written, is_in_use(session)?, None))
}

/// The files of the version that the ledger has last. `like` may have some of them at hand.
pub fn last_recorded(like: &Site, session: &mut Session<'_>, vault: &Vault) -> Result<Site> {
    match session.last(EventKind::Configured)?.map(|recorded| recorded.entry.event) {
        Some(Event::Configured { files, .. }) => from_vault(&files, like, vault),
        _ => Err(Error::fault("the ledger has no configuration")),
    }
}

/// The version in force, less whatever `edited` takes away.
pub fn restricted(in_force: &Site, mut edited: Site) -> Site {
    Narrowing::default().access(&mut edited, in_force);
    edited
}

/// That version as it was in force, and the last before it that was in force as written.
fn recorded(digest: Digest, like: &Site, all: &[Recorded], vault: &Vault, is_in_use: bool) -> Result<(Site, Site)> {
    let found = all.iter().enumerate().rev().find_map(|(at, recorded)| match &recorded.entry.event {
        Event::Configured { digest: own, files, limited_by, .. } if *own == digest => Some((at, files, limited_by)),
        _ => None,
    });
    let (at, files, limited_by) =
        found.ok_or_else(|| Error::fault(format!("the ledger lacks the configuration {}", digest.short())))?;
    let written = from_vault(files, like, vault)?;
    let Some(limit) = limited_by else { return Ok((written.clone(), written)) };
    let (before, approved) = recorded(*limit, like, &all[..at], vault, is_in_use)?;
    // Its name on the ledger stands, even where a later icelock finds other widenings in it.
    let site = Site { digest, limited_by: *limited_by, ..narrow(written, &before, is_in_use).0 };
    Ok((site, approved))
}

fn from_vault(files: &[FileDigest], like: &Site, vault: &Vault) -> Result<Site> {
    let read = |file: &FileDigest| {
        let unchanged = like.sources.values().find(|source| source.digest == file.digest);
        let content = unchanged.map_or_else(|| vault.read(&file.digest), |source| Ok(source.content.to_vec()));
        content.map(|content| Source::new(&file.name, content)).map_err(|lost| {
            let name = Vault::name(&file.digest);
            lost.at(format_args!("cannot read the {} that is in force", file.name))
                .hint(format!("copy vault/{name} from a backup into the vault, or put that version of the file back"))
        })
    };
    Site::from_sources(&like.layout, &files.iter().map(read).collect::<Result<Vec<_>>>()?)
}

fn narrow(mut site: Site, before: &Site, is_in_use: bool) -> (Site, Vec<Point>) {
    let mut narrowing = Narrowing { widenings: Vec::new(), is_in_use };
    let written = site.clone();
    if site.labels.extends(&before.labels) {
        narrowing.access(&mut site, before);
        narrowing.rules(&mut site, before);
        narrowing.metrics(&mut site, &written, before);
    } else {
        narrowing.other_labels(&written, before);
        // No label of the one can be held against one of the other, so the edit is read in the old scheme's words.
        let edited = before
            .with_access_of(&written)
            .map_or_else(|_| Site { people: Default::default(), ..before.clone() }, |edited| edited.site);
        site = Site { sources: site.sources, digest: site.digest, ..restricted(before, edited) };
        site.metrics.retain(|old| written.metrics.iter().any(|new| new.name == old.name));
    }
    if !narrowing.widenings.is_empty() {
        (site.digest, site.limited_by) =
            (Digest::of(format!("{} within {}", site.digest, before.digest)), Some(before.digest));
    }
    for point in &mut narrowing.widenings {
        point.label.get_or_insert_with(|| before.labels.lowest().to_string());
    }
    (site, narrowing.widenings)
}

impl Narrowing {
    fn note(&mut self, widening: impl Into<String>) {
        self.widenings.push(Point::new(widening));
    }

    /// For one that may quote a contract or a metric file.
    fn note_labelled(&mut self, widening: String, label: &Label) {
        self.widenings.push(Point { label: Some(label.to_string()), ..Point::new(widening) });
    }

    fn access(&mut self, site: &mut Site, before: &Site) {
        self.people(site, before);
        self.feeds(site, before);
        self.destinations(site, before);
        self.settings(site, before);
    }

    /// Notes all that an edit with another scheme of labels widens, under the meanings that it gives them.
    fn other_labels(&mut self, written: &Site, before: &Site) {
        self.note(
            "the levels, categories or aliases are others; whatever was stored under a name that is gone is hidden from everyone, unless that name stays as an alias",
        );
        let scheme = &written.labels;
        let reread =
            |label: &mut Label, otherwise: Label| *label = scheme.parse(&label.to_string()).unwrap_or(otherwise);
        let mut earlier = Site { labels: scheme.clone(), ..before.clone() };
        earlier.people.values_mut().for_each(|person| reread(&mut person.clearance, scheme.lowest()));
        earlier.destinations.values_mut().for_each(|destination| reread(&mut destination.label, scheme.lowest()));
        for feed in earlier.feeds.values_mut() {
            reread(&mut feed.label, scheme.top());
            feed.default_label.iter_mut().for_each(|label| reread(label, scheme.top()));
        }
        let mut edited = written.clone();
        self.access(&mut edited, &earlier);
        self.rules(&mut edited, &earlier);
        self.metrics(&mut edited, written, &earlier);
        // Its reviewers have clearances in the old words.
        for label in self.widenings.iter_mut().filter_map(|point| point.label.as_mut()) {
            *label = before.labels.highest([&*label]).to_string();
        }
    }

    fn undo<T: Clone>(&mut self, is_wider: bool, new: &mut T, old: &T, widening: impl FnOnce(&T) -> String) {
        if is_wider {
            self.note(widening(new));
            *new = old.clone();
        }
    }

    fn settings(&mut self, site: &mut Site, before: &Site) {
        let is_switched_off = is_reviewed(before, self.is_in_use) && !is_reviewed(site, self.is_in_use);
        let (review, was) = (&mut site.review, &before.review);
        self.undo(is_switched_off, &mut review.setting, &was.setting, |_| {
            "edits of the configuration are no longer reviewed".to_owned()
        });
        if was.has_stated_approvals && !review.has_stated_approvals && was.quorum.approvals > 1 {
            self.note("a change of policy needs fewer approvals whenever there are fewer reviewers");
            review.has_stated_approvals = true;
            review.quorum.approvals = was.quorum.approvals;
        } else if review.quorum.approvals < was.quorum.approvals {
            review.has_stated_approvals = was.has_stated_approvals;
        }
        self.quorum("a change of policy", &mut review.quorum, &was.quorum);
        if site.warehouse_group.is_some() && site.warehouse_group != before.warehouse_group {
            let group = text::or_blank(site.warehouse_group.take());
            self.note(format!("the members of the group {group} may read the warehouse"));
        }
        self.undo(site.console != before.console, &mut site.console, &before.console, |_| {
            "the console is reached, or signed in to, in another way".to_owned()
        });
        self.undo(site.monitoring != before.monitoring, &mut site.monitoring, &before.monitoring, |_| {
            "the ledger, the metrics or notices go elsewhere".to_owned()
        });

        let (inspection, was) = (&mut site.inspection, &before.inspection);
        self.undo(
            inspection.allow_unsandboxed && !was.allow_unsandboxed,
            &mut inspection.allow_unsandboxed,
            &false,
            |_| "deliveries may be parsed without the sandbox".to_owned(),
        );
        self.undo(was.clamav.is_some() && inspection.clamav != was.clamav, &mut inspection.clamav, &was.clamav, |_| {
            "ClamAV is another, or gone".to_owned()
        });
        let each = |limits: &Limits| {
            [
                limits.file_size,
                limits.files,
                limits.expansion_ratio,
                limits.nesting,
                limits.record_size,
                limits.cell_size,
                limits.columns,
                limits.partitions,
            ]
        };
        let is_higher = each(&inspection.limits).iter().zip(each(&was.limits)).any(|(new, old)| *new > old);
        self.undo(is_higher, &mut inspection.limits, &was.limits, |_| "a limit on deliveries is higher".to_owned());
        self.undo(site.inbox.path != before.inbox.path, &mut site.inbox.path, &before.inbox.path, |path| {
            format!("the inbox is at {}", path.display())
        });
        let (exports, was) = (&mut site.exports, &before.exports);
        self.undo(exports.max_rows > was.max_rows, &mut exports.max_rows, &was.max_rows, |rows| {
            format!("a release may have {}", text::counted(*rows, "row"))
        });
        self.undo(exports.floor < was.floor, &mut exports.floor, &was.floor, |floor| {
            format!("a metric file may have a `min_units` as low as {floor}")
        });
        for file in exports.below_floor.extract_if(.., |file| !was.below_floor.contains(file)) {
            self.note(format!("{file} may have any `min_units`"));
        }
        for forgotten in exports.forget.extract_if(.., |id| !was.forget.contains(id)) {
            self.note(format!("exports are no longer protected against {forgotten}"));
        }
        let (kept, was) = (&mut site.maintenance, &before.maintenance);
        let keeps_less = kept.keep < was.keep
            || kept.max_snapshots < was.max_snapshots
            || kept.vault.is_some_and(|new| was.vault.is_none_or(|old| new < old));
        self.undo(keeps_less, kept, was, |_| "maintenance deletes snapshots or originals sooner".to_owned());
    }

    /// Only rules that are added are known to find no less. A global one could switch the others off.
    fn rules(&mut self, site: &mut Site, before: &Site) {
        let only_adds = |new: &Source, old: &[u8]| {
            new.content.strip_prefix(old).is_some_and(|added| !added.windows(6).any(|word| word == b"global"))
        };
        let mut rules = Vec::new();
        for old in &before.rules {
            let new = site.rules.iter().find(|new| new.name == old.name).filter(|new| only_adds(new, &old.content));
            if new.is_none() {
                self.note(format!("scan rules in {} are changed, or gone", old.name));
            }
            rules.push(new.unwrap_or(old).clone());
        }
        for new in site.rules.iter().filter(|new| before.rules.iter().all(|old| old.name != new.name)) {
            if only_adds(new, b"") {
                rules.push(new.clone())
            } else {
                self.note(format!("{} may have a global rule", new.name))
            }
        }
        rules.sort_by_key(|source| {
            site.rules.iter().position(|written| written.name == source.name).unwrap_or(usize::MAX)
        });
        site.rules = rules;
    }

    fn metrics(&mut self, site: &mut Site, written: &Site, before: &Site) {
        for new in std::mem::take(&mut site.metrics) {
            let old = before.metrics.iter().find(|old| old.name == new.name);
            let wider = match old {
                Some(old) if old.digest == new.digest => Vec::new(),
                Some(old) => Metrics::wider_than((&new, written), (old, before)),
                None => vec!["it is new".to_owned()],
            };
            // The names of its metrics and dimensions are as sensitive as the highest label that it declares.
            let label = Metrics::highest_label([Some(&new), old].into_iter().flatten(), written);
            for widening in &wider {
                self.note_labelled(format!("{}: {widening}", new.name), &label);
            }
            site.metrics.extend(if wider.is_empty() { Some(new) } else { old.cloned() });
        }
    }
}

fn is_made_of(site: &Site, files: &[FileDigest]) -> bool {
    site.sources
        .values()
        .map(|source| (&source.name, source.digest))
        .eq(files.iter().map(|file| (&file.name, file.digest)))
}
