//! The diff that the reviewers of an edit are shown, and the label of each file in it.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::text;
use icelock_contracts::Contract;
use icelock_site::{SETTINGS, Site, Source};
use icelock_trust::Label;

use crate::Changer;

const MAX_DIFF_LINES: usize = 1000;
/// The label of a file that cannot be read. No scheme has this label, so it hides the file from
/// everyone.
const UNKNOWN_LABEL: &str = "//";

/// Returns the label of one of the configuration's files, or `None` if there is no such file or it
/// cannot be read.
pub fn label_of_file(changer: &Changer<'_>, name: &str) -> Option<Label> {
    let source = changer.site.sources.get(name)?;
    label_in_version(changer, changer.site, source)
}

/// Returns the lines that differ between two versions, and the label of each file that has any.
pub(super) fn diff_versions(
    changer: &Changer<'_>,
    old: &Site,
    new: &Site,
) -> (Vec<String>, BTreeMap<String, String>) {
    let mut lines = Vec::new();
    let mut labels = BTreeMap::new();
    for name in BTreeSet::from_iter(old.sources.keys().chain(new.sources.keys())) {
        let old_source = old.sources.get(name);
        let new_source = new.sources.get(name);
        if old_source.map(|source| source.digest) == new_source.map(|source| source.digest) {
            continue;
        }

        lines.extend(
            unified_diff(name, old_source, new_source)
                .lines()
                .map(str::to_owned),
        );
        let label = match label_in_both_versions(changer, name, old, new) {
            Some(label) => label.to_string(),
            None => UNKNOWN_LABEL.to_owned(),
        };
        labels.insert(name.clone(), label);
    }

    if lines.len() > MAX_DIFF_LINES {
        let more = text::counted(lines.len() - MAX_DIFF_LINES, "more line");
        lines.truncate(MAX_DIFF_LINES);
        lines.push(format!("... and {more}"));
    }
    (lines, labels)
}

/// Compares two versions of a file. A version that does not exist counts as empty.
fn unified_diff(name: &str, old: Option<&Source>, new: Option<&Source>) -> String {
    let old_text = text::or_blank(old.map(|source| String::from_utf8_lossy(&source.content)));
    let new_text = text::or_blank(new.map(|source| String::from_utf8_lossy(&source.content)));
    let diff = similar::TextDiff::from_lines(&old_text, &new_text);
    diff.unified_diff()
        .context_radius(2)
        .header(name, name)
        .to_string()
}

/// Returns the lowest label that covers a file in each version that has it, or `None` if either
/// cannot be read.
fn label_in_both_versions(
    changer: &Changer<'_>,
    name: &str,
    old: &Site,
    new: &Site,
) -> Option<Label> {
    let mut labels = Vec::new();
    for version in [old, new] {
        if let Some(source) = version.sources.get(name) {
            labels.push(label_in_version(changer, version, source)?);
        }
    }
    labels
        .into_iter()
        .reduce(|highest, label| highest.join(&label))
}

/// Returns the label of a file of `version`, or `None` if the file cannot be read. The label
/// belongs to the scheme that is in force, whose highest level stands for any label that the scheme
/// lacks.
fn label_in_version(changer: &Changer<'_>, version: &Site, source: &Source) -> Option<Label> {
    let is_among = |sources: &[Source]| sources.iter().any(|other| other.name == source.name);

    let mut file_feeds = version
        .feeds
        .values()
        .filter_map(|feed| feed.files.as_ref());
    if source.name == SETTINGS || file_feeds.any(|files| is_among(&files.cosign_keys)) {
        Some(changer.site.labels.lowest())
    } else if is_among(&version.metrics) {
        Some(changer.exporter.label_of_definition(source))
    } else if is_among(&version.rules) {
        // A scan rule names what must not come in or go out, for any feed.
        Some(changer.site.highest_feed_label())
    } else {
        label_of_contract(changer, version, source)
    }
}

/// Returns a label that covers a contract's feeds, tables and columns, because its lists, patterns,
/// bounds and examples are values of those columns.
fn label_of_contract(changer: &Changer<'_>, version: &Site, source: &Source) -> Option<Label> {
    let mut labels = Vec::new();
    for feed in version
        .feeds
        .values()
        .filter(|feed| feed.contract.name == source.name)
    {
        labels.push(feed.label.to_string());
        for table in feed.table_names() {
            labels.extend(
                changer
                    .site
                    .known_label_of(table)
                    .map(|label| label.to_string()),
            );
            if let Some(classified) = changer.configuration.feeds.classified.get(table) {
                labels.extend(classified.values().map(Label::to_string));
            }
        }

        for object in Contract::objects(source).ok()? {
            if let Ok(contract) = Contract::parse(source, Some(&object)) {
                labels.extend(
                    contract
                        .columns
                        .into_iter()
                        .flat_map(|column| column.classifications),
                );
            }
        }
    }
    Some(changer.site.labels.highest(labels))
}
