//! Finding the feed that a delivery is for.

use icelock_base::{Check, Finding, text};
use icelock_site::{Feed, NameFacts, NamePattern, Site};
use icelock_trust::Manifest;
use icelock_trust::encryption::inner_name;

use crate::authentication::{Sender, signature_error};
use crate::inbox::folder::beside_manifest;

pub struct FeedChoice<'a> {
    pub feed: &'a Feed,
    /// What the feed's `match` takes from the delivery's name.
    pub facts: NameFacts,
}

/// Returns the feed that the manifest names. Otherwise it is the one of the sender's feeds whose
/// `match` fits, or else their only feed without one. `name` is the delivery's within the inbox.
pub fn choose<'a>(
    site: &'a Site,
    sender: &Sender<'a>,
    name: &str,
    manifest: &Manifest,
) -> Result<FeedChoice<'a>, Box<Finding>> {
    let feeds = match sender {
        Sender::Signer { person, .. } => Vec::from_iter(
            site.feeds
                .values()
                .filter(|feed| feed.signers.contains(&person.name)),
        ),
        Sender::Folder(feed) => vec![*feed],
    };
    let fit = |feed: &'a Feed| {
        Some(FeedChoice {
            feed,
            facts: read_names(feed.name_pattern.as_ref()?, name, manifest)?,
        })
    };
    let without_facts = |feed| FeedChoice {
        feed,
        facts: NameFacts::default(),
    };

    if let Some(stated) = &manifest.headers.feed {
        let Some(feed) = site.feeds.get(stated) else {
            return Err(Box::new(unknown_feed(stated, &feeds)));
        };
        return Ok(fit(feed).unwrap_or(without_facts(feed)));
    }
    let mut candidates = Vec::from_iter(feeds.iter().copied().filter_map(fit));
    if candidates.is_empty() {
        candidates.extend(
            feeds
                .iter()
                .copied()
                .filter(|feed| feed.name_pattern.is_none())
                .map(without_facts),
        );
    }
    if candidates.len() == 1 {
        return Ok(candidates.remove(0));
    }
    Err(Box::new(no_single_feed(&candidates, &feeds)))
}

/// Reads the delivery's own name, or else the names of its data files, which must then all fit.
fn read_names(pattern: &NamePattern, name: &str, manifest: &Manifest) -> Option<NameFacts> {
    let read = |name: &str| {
        std::iter::successors(Some(name), |name| inner_name(name))
            .find_map(|name| pattern.read(name))
    };
    read(name).or_else(|| {
        let data_files = manifest.files.iter().filter(|file| file.holds_rows);
        let all: Option<Vec<NameFacts>> = data_files
            .map(|file| read(&beside_manifest(name, &file.name)))
            .collect();
        all?.first().copied()
    })
}

fn unknown_feed(stated: &str, feeds: &[&Feed]) -> Finding {
    let problem = format!(
        "the manifest names the feed {:?}, which this site does not have",
        text::clipped(stated)
    );
    let hint = format!(
        "{}; if the feed is new, have its change of policy approved, and send the delivery again",
        text::suggest(stated, feeds.iter().map(|feed| feed.name.as_str()))
    );
    signature_error(problem, hint)
}

fn no_single_feed(candidates: &[FeedChoice<'_>], feeds: &[&Feed]) -> Finding {
    if candidates.is_empty() {
        let patterns = text::list(feeds.iter().filter_map(|feed| feed.name_pattern.as_ref()));
        return Finding::error(
            Check::Checksum,
            "the delivery names no feed, and its name fits the `match` of none of its \
             sender's feeds",
        )
        .hint(format!(
            "send it under a name like {patterns}, or have `match` changed and run \
                 `icelock recheck`"
        ));
    }
    let names = text::list(candidates.iter().map(|choice| &choice.feed.name));
    Finding::error(
        Check::Checksum,
        format!(
            "there is no line `# Feed: NAME` in a manifest, and the delivery could be for any \
             of {names}"
        ),
    )
    .hint(
        "give each of these feeds a `match` that fits only its own files, or send a manifest \
         with that line, which a bag has in its bag-info.txt",
    )
}
