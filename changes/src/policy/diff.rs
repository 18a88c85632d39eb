//! What the reviewers of an edit are shown of its files, and the label of each of those.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::text;
use icelock_contracts::Contract;
use icelock_site::{SETTINGS, Site, Source};
use icelock_trust::Label;

use crate::Changer;

const MOST_LINES: usize = 1000;
/// No scheme has it, so it hides.
const UNKNOWN_LABEL: &str = "//";

/// The lines that differ between two versions, and the label of each file that has any.
pub(crate) fn diff_versions(changer: &Changer<'_>, old: &Site, new: &Site) -> (Vec<String>, BTreeMap<String, String>) {
    let mut lines = Vec::new();
    let mut labels = BTreeMap::new();
    for name in BTreeSet::from_iter(old.sources.keys().chain(new.sources.keys())) {
        let [before, after] = [old, new].map(|site| site.sources.get(name));
        if before.map(|source| source.digest) == after.map(|source| source.digest) {
            continue;
        }
        let [before, after] =
            [before, after].map(|source| text::or_blank(source.map(|source| String::from_utf8_lossy(&source.content))));
        let difference = similar::TextDiff::from_lines(&before, &after)
            .unified_diff()
            .context_radius(2)
            .header(name, name)
            .to_string();
        lines.extend(difference.lines().map(str::to_owned));
        let versions = [old, new].into_iter().filter_map(|site| Some((site, site.sources.get(name)?)));
        let label = versions.map(|(site, source)| label_in(changer, site, source)).reduce(|a, b| Some(a?.join(&b?)));
        labels.insert(name.clone(), label.flatten().map_or(UNKNOWN_LABEL.to_owned(), |label| label.to_string()));
    }
    let rest = lines.split_off(lines.len().min(MOST_LINES)).len();
    lines.extend((rest > 0).then(|| format!("... and {}", text::counted(rest, "more line"))));
    (lines, labels)
}

/// `None` if the configuration has no such file.
pub fn label_of_file(changer: &Changer<'_>, name: &str) -> Option<Label> {
    let site = changer.site;
    label_in(changer, site, site.sources.get(name)?)
}

/// Under the scheme that is in force, whose highest level stands for any label that it lacks. `None` if the file
/// cannot be read.
fn label_in(changer: &Changer<'_>, version: &Site, source: &Source) -> Option<Label> {
    let site = changer.site;
    let is_it = |other: &Source| other.name == source.name;
    if source.name == SETTINGS {
        return Some(site.labels.lowest());
    } else if version.metrics.iter().any(is_it) {
        return Some(changer.exporter.label_of_definition(source));
    } else if version.rules.iter().any(is_it) {
        // A rule names what must not come in or go out, for any feed.
        return Some(site.highest_feed_label());
    }
    // A contract's lists, patterns, bounds and examples are values of its columns.
    let mut labels = Vec::new();
    for feed in version.feeds.values().filter(|feed| is_it(&feed.contract)) {
        labels.push(feed.label.to_string());
        labels.extend(site.known_label_of(&feed.table).map(|label| label.to_string()));
        let today = changer.configuration.feeds.classified.get(&feed.table).into_iter().flatten();
        labels.extend(today.map(|(_, label)| label.to_string()));
        for object in Contract::objects(source).ok()? {
            let columns = Contract::parse(source, Some(&object)).map(|contract| contract.columns).unwrap_or_default();
            labels.extend(columns.into_iter().flat_map(|column| column.classifications));
        }
    }
    Some(site.labels.highest(labels))
}
