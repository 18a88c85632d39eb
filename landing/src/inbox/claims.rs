//! Keeping track of which files in the folder belong to a delivery.
//!
//! Claims answer two questions. A file that was never claimed is a stray, which is set aside in
//! time. A file that an unchecked delivery still needs must stay in the inbox, even if another
//! delivery has finished with it.

use std::collections::HashMap;

use super::PassRunner;
use super::envelope::Envelope;
use super::receive::Delivery;

/// For each claimed file, the number of unchecked deliveries that need it. A name stays here when
/// that reaches zero.
#[derive(Default)]
pub(super) struct Claims(HashMap<String, usize>);

impl Claims {
    /// Claims a file for one more delivery that needs it.
    pub(super) fn add(&mut self, name: String) {
        *self.0.entry(name).or_default() += 1;
    }

    /// Claims a file so that it is not taken for a stray, although no delivery needs it.
    pub(super) fn mark_known(&mut self, name: String) {
        self.0.entry(name).or_default();
    }

    /// Notes that one of the deliveries that needed this file has been checked.
    pub(super) fn release(&mut self, name: &str) {
        if let Some(count) = self.0.get_mut(name) {
            *count -= 1;
        }
    }

    /// Returns whether the file was ever claimed.
    pub(super) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Returns whether an unchecked delivery still needs the file.
    pub(super) fn is_needed(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|count| *count > 0)
    }
}

impl PassRunner<'_> {
    /// Claims a delivery's files, and the versions of its manifest in other algorithms.
    pub(super) fn claim(&mut self, delivery: &Delivery<'_>) {
        for name in delivery.file_names() {
            self.claims.add(name);
        }
        if delivery.envelope.handover.is_none() {
            for name in self.folder.companions(&delivery.envelope.name) {
                self.claims.mark_known(name);
            }
        }
    }

    /// Claims a manifest that is not authenticated, with its signature and its versions in other
    /// algorithms. The files that it lists are unknown, because it has not been parsed.
    pub(super) fn claim_unauthenticated(&mut self, envelope: &Envelope) {
        for name in self.folder.companions(&envelope.name) {
            self.claims.mark_known(name);
        }
        for name in envelope.file_names() {
            self.claims.mark_known(name);
        }
    }

    /// Returns the names of the files in the folder that nothing has claimed.
    pub(super) fn unclaimed_files(&self) -> Vec<String> {
        self.folder
            .entries
            .keys()
            .filter(|name| !self.claims.contains(name))
            .cloned()
            .collect()
    }
}
