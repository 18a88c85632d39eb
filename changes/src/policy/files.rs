//! Narrowing an edit of what a feed of files allows.

use icelock_base::text;
use icelock_site::{Companion, Feed, FileFeed, FileType, Source};

use super::narrowing::Narrowing;

impl Narrowing {
    pub(super) fn narrow_files(&mut self, subject: &str, feed: &mut Feed, before: &Feed) {
        let (Some(new), Some(old)) = (&mut feed.files, &before.files) else {
            if feed.files.is_some() || before.files.is_some() {
                self.record(format!("{subject} is of another kind"));
                feed.files.clone_from(&before.files);
                feed.contract = before.contract.clone();
                feed.tables.clone_from(&before.tables);
            }
            return;
        };
        // A new setting does not compile until it is named here, so none can escape review.
        let FileFeed {
            types,
            max_file_size,
            max_size,
            requires,
            executables,
            cosign_keys,
            folder,
            max_trial_size,
        } = old;

        for kind in new.types.extract_if(.., |kind| !types.contains(kind)) {
            self.record(format!("{subject} takes files of the type {kind}"));
        }
        // A required type is an allowed one too.
        let allowed = old.allowed_types();
        let takes_more = |companion: &mut Companion| matches!(companion, Companion::OfType(kind) if !kind.is_among(&allowed));
        for companion in new.requires.extract_if(.., takes_more) {
            self.record(format!("{subject} takes and requires {companion}"));
        }
        for companion in requires {
            if !new.requires.contains(companion) {
                self.record(format!("{subject} no longer requires {companion}"));
                new.requires.push(companion.clone());
            }
        }
        for kind in protection_of(before) {
            if !new.brings(kind) {
                self.record(format!(
                    "the {kind} files of {subject} are no longer in force"
                ));
                new.types.push(kind);
            }
        }

        for (setting, new, old) in [
            ("max_file_size", &mut new.max_file_size, max_file_size),
            ("max_size", &mut new.max_size, max_size),
        ] {
            let is_raised = new.unwrap_or(u64::MAX) > old.unwrap_or(u64::MAX);
            self.revert_if(is_raised, new, old, |_| {
                format!("{subject}: its {setting} is raised, or gone")
            });
        }
        self.revert_if(
            new.max_trial_size < *max_trial_size,
            &mut new.max_trial_size,
            max_trial_size,
            |_| format!("the rules of {subject} are tried on less of the vault"),
        );
        self.revert_if(
            new.executables && !executables,
            &mut new.executables,
            executables,
            |_| format!("{subject} takes programs and scripts"),
        );
        self.revert_if(
            new.folder.is_some() && new.folder != *folder,
            &mut new.folder,
            folder,
            |folder| {
                format!(
                    "the files of {subject} appear in {}",
                    text::or_blank(folder.as_ref().map(|path| path.display()))
                )
            },
        );

        if !cosign_keys.is_empty() {
            let is_known = |key: &Source| cosign_keys.iter().any(|old| old.digest == key.digest);
            if new.cosign_keys.is_empty() || !new.cosign_keys.iter().all(is_known) {
                self.record(format!(
                    "{subject} takes files that another cosign key has signed, or none"
                ));
                new.cosign_keys.retain(is_known);
                // With no key at all, no signature would be needed.
                if new.cosign_keys.is_empty() {
                    new.cosign_keys.clone_from(cosign_keys);
                }
            }
        }
    }
}

/// Returns the types by which a feed protects the site: scan rules, and records of
/// vulnerabilities.
pub(super) fn protection_of(feed: &Feed) -> impl Iterator<Item = FileType> {
    [FileType::Yara, FileType::Osv]
        .into_iter()
        .filter(|kind| feed.brings(*kind))
}

pub(super) fn describe_files(files: &FileFeed) -> String {
    let mut described = format!("files of the types {}", text::list(files.allowed_types()));
    if files.executables {
        described += ", with programs and scripts";
    }
    if let Some(folder) = &files.folder {
        described += &format!(", which appear in {}", folder.display());
    }
    described
}
