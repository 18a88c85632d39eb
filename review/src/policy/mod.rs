//! With `policy_changes`, an edit of the configuration grants nothing new until it is approved. Whatever it takes
//! away is taken at once.

mod channels;
mod people;

use icelock_exporter::Metrics;
use icelock_ledger::{Event, Recorded, Session};
use icelock_site::{Limits, Site, Source, Vault};
use icelock_trust::{Digest, Error, FileDigest, Person, Result, Role, clock, text};

const MOST_DIFF_LINES: usize = 1000;

pub struct Awaiting {
    pub widenings: Vec<String>,
    pub diff: Vec<String>,
}

/// Notes each way in which an edit widens access, and puts that part back as it was.
#[derive(Default)]
struct Narrowing {
    widenings: Vec<String>,
}

pub fn in_force(written: Site, session: &mut Session<'_>, vault: &Vault) -> Result<(Site, Option<Awaiting>)> {
    let basis = match session.last("configured")?.map(|recorded| recorded.entry.event) {
        Some(Event::Configured { files, limited_by, .. }) if is_made_of(&written, &files) => match limited_by {
            None => return Ok((written, None)),
            limit => limit,
        },
        Some(Event::Configured { digest, policy, .. }) if policy.policy_changes => Some(digest),
        _ => None,
    };
    let Some(basis) = basis else { return require_reviewers(&written).map(|()| (written, None)) };
    let (before, approved) = recorded(basis, &written, &session.all("configured", None)?, vault)?;
    let (site, widenings) = narrow(written.clone(), &before);
    require_reviewers(&site).and_then(|()| require_reviewers(&written))?;
    Ok((site, (!widenings.is_empty()).then(|| Awaiting { widenings, diff: diff(&approved, &written) })))
}

/// That version as it was in force, and the last before it that was in force as written.
fn recorded(digest: Digest, like: &Site, all: &[Recorded], vault: &Vault) -> Result<(Site, Site)> {
    let found = all.iter().enumerate().rev().find_map(|(at, recorded)| match &recorded.entry.event {
        Event::Configured { digest: own, files, limited_by, .. } if *own == digest => Some((at, files, limited_by)),
        _ => None,
    });
    let (at, files, limited_by) =
        found.ok_or_else(|| Error::fault(format!("the ledger lacks the configuration {}", digest.short())))?;
    let read = |file: &FileDigest| {
        let unchanged = like.sources.values().find(|source| Digest::of(&source.content) == file.digest);
        let content = unchanged.map_or_else(|| vault.read(&file.digest), |source| Ok(source.content.to_vec()));
        content.map(|content| Source::new(&file.name, content)).map_err(|lost| {
            let name = Vault::name(&file.digest);
            lost.at(format_args!("cannot read the {} that is in force", file.name))
                .hint(format!("copy vault/{name} from a backup into the vault, or put that version of the file back"))
        })
    };
    let sources = files.iter().map(read).collect::<Result<Vec<_>>>()?;
    let written = Site::from_sources(&like.layout, &sources)?;
    let Some(limit) = limited_by else { return Ok((written.clone(), written)) };
    recorded(*limit, like, &all[..at], vault).map(|(before, approved)| (narrow(written, &before).0, approved))
}

fn narrow(mut site: Site, before: &Site) -> (Site, Vec<String>) {
    let (mut narrowing, written) = (Narrowing::default(), site.clone());
    if site.labels == before.labels {
        narrowing.people(&mut site, before);
        narrowing.feeds(&mut site, before);
        narrowing.destinations(&mut site, before);
        narrowing.settings(&mut site, before);
        narrowing.rules(&mut site, before);
        narrowing.metrics(&mut site, &written, before);
    } else {
        // No label of the one can be held against one of the other, so only who may sign is narrowed.
        narrowing.note("the levels, categories or aliases are others, and with them the meaning of every label");
        let mut people = site.people;
        people
            .iter_mut()
            .filter_map(|(name, person)| Some((person, before.people.get(name)?)))
            .for_each(|(new, old)| new.clearance = old.clearance.clone());
        site = Site { people, sources: site.sources, digest: site.digest, ..before.clone() };
        narrowing.people(&mut site, before);
    }
    if !narrowing.widenings.is_empty() {
        (site.digest, site.limited_by) =
            (Digest::of(format!("{} within {}", site.digest, before.digest)), Some(before.digest));
    }
    (site, narrowing.widenings)
}

impl Narrowing {
    fn note(&mut self, widening: impl Into<String>) {
        self.widenings.push(widening.into());
    }

    fn undo<T: Clone>(&mut self, is_wider: bool, new: &mut T, old: &T, widening: impl FnOnce(&T) -> String) {
        if is_wider {
            self.note(widening(new));
            *new = old.clone();
        }
    }

    fn settings(&mut self, site: &mut Site, before: &Site) {
        let (review, was) = (&mut site.review, &before.review);
        self.undo(!review.policy_changes, &mut review.policy_changes, &was.policy_changes, |_| {
            "edits of the configuration are no longer reviewed".to_owned()
        });
        self.quorum("a change of policy", &mut review.quorum, &was.quorum);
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
            self.widenings.extend(new.is_none().then(|| format!("scan rules in {} are changed, or gone", old.name)));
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
            // One that names someone who is not, or no longer, in force gives way to the other.
            let fit = [Some(&new).filter(|_| wider.is_empty()), old]
                .into_iter()
                .flatten()
                .find(|source| Metrics::can_be_read(source, site));
            let is_broken = fit.is_none() && !Metrics::can_be_read(&new, written);
            site.metrics.extend(fit.or(Some(&new).filter(|_| is_broken)).cloned());
            self.widenings.extend(wider.into_iter().map(|widening| format!("{}: {widening}", new.name)));
        }
    }
}

fn is_made_of(site: &Site, files: &[FileDigest]) -> bool {
    site.sources
        .values()
        .map(|source| (&source.name, source.digest))
        .eq(files.iter().map(|file| (&file.name, file.digest)))
}

/// Otherwise no one could ever approve the edit that would mend it.
fn require_reviewers(site: &Site) -> Result<()> {
    let quorum = &site.review.quorum;
    let can_sign = |person: &Person| {
        person.keys.iter().any(|held| held.objection(clock::now()).is_none())
            || (person.oidc.is_some() && !quorum.personal_signatures)
    };
    let able = site
        .people
        .values()
        .filter(|person| person.is(Role::Reviewer) && quorum.names(&person.name) && can_sign(person))
        .count();
    if site.review.policy_changes && able < quorum.approvals as usize {
        let (able, needed) = (text::counted(able, "reviewer"), quorum.approvals);
        return Err(Error::invalid(format!(
            "icelock.toml: this would leave {able} to approve changes of policy, which need {needed}"
        ))
        .hint("have a new reviewer, or a new key, approved before you remove the old one"));
    }
    Ok(())
}

fn diff(old: &Site, new: &Site) -> Vec<String> {
    let text_in = |site: &Site, name: &str| {
        text::or_blank(site.sources.get(name).map(|source| String::from_utf8_lossy(&source.content).into_owned()))
    };
    let of_file = |name: &String| {
        let (before, after) = (text_in(old, name), text_in(new, name));
        similar::TextDiff::from_lines(&before, &after).unified_diff().context_radius(2).header(name, name).to_string()
    };
    let names = std::collections::BTreeSet::from_iter(old.sources.keys().chain(new.sources.keys()));
    let mut lines = Vec::from_iter(String::from_iter(names.into_iter().map(of_file)).lines().map(str::to_owned));
    let rest = lines.split_off(lines.len().min(MOST_DIFF_LINES)).len();
    lines.extend((rest > 0).then(|| format!("... and {}", text::counted(rest, "more line"))));
    lines
}
