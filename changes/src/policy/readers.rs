//! Narrowing an edit of who may read a table's rows.

use icelock_site::{ReaderList, Site, TableName};

use super::narrowing::Narrowing;

impl Narrowing {
    pub(super) fn narrow_readers(&mut self, site: &mut Site, before: &Site) {
        // Every list for a table applies, so putting an old one back leaves what both allow.
        for (table, old) in &before.readers {
            let widenings = widenings_beyond(old, site, table);
            if !widenings.is_empty() {
                site.readers.push((table.clone(), old.clone()));
            }
            if site.is_offered_to_readers(table) {
                for widening in widenings {
                    self.record(widening);
                }
            }
        }

        let new_tables = site
            .declared_tables
            .extract_if(.., |table, _| !before.declared_tables.contains_key(table));
        for (table, label) in Vec::from_iter(new_tables) {
            let label = site
                .known_label_of(&table)
                .map_or(label.clone(), |earlier| earlier.join(&label));
            self.record(format!("{table} may be read, labelled {label}"));
            // The table's feed may be kept while its removal awaits review.
            site.readers.push((table, ReaderList::new()));
        }

        for (table, old) in &before.declared_tables {
            if let Some(label) = site.declared_tables.get_mut(table) {
                self.revert_if(!label.covers(old), label, old, |label| {
                    format!("the label of {table} goes from {old} to {label}")
                });
                continue;
            }
            self.record(format!(
                "{table} is no longer under [tables]; if a feed once filled it, the label that it \
                 had then applies again"
            ));
            site.declared_tables.insert(table.clone(), old.clone());
            site.readers.push((table.clone(), ReaderList::new()));
        }
    }
}

/// Describes each way in which `site` lets someone read more of a table than the list `old` did.
/// A row filter is not quoted, because it names values.
fn widenings_beyond(old: &ReaderList, site: &Site, table: &TableName) -> Vec<String> {
    let Some(any_list) = site.reader_lists(table).next() else {
        return vec![format!(
            "every reader who is cleared for {table} may read all its rows"
        )];
    };

    let mut widenings = Vec::new();
    for name in any_list.keys() {
        let Some(filters) = site.row_filters(table, name) else {
            continue;
        };
        match old.get(name) {
            None => widenings.push(format!("{name} may read {table}")),
            Some(Some(filter)) if !filters.contains(&filter.as_str()) => widenings.push(format!(
                "the row filter of {name} in {table} is another, or gone"
            )),
            Some(_) => {}
        }
    }
    widenings
}
