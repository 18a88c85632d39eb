//! Deliveries from a sender that cannot sign, in the `unsigned_folder` of their feed.
//!
//! A checksum file makes one delivery of the files that it lists, and shows when they are complete.
//! Any other file is a delivery by itself once its folder has been quiet.

use std::collections::HashMap;

use icelock_base::{Check, Finding, Result, text};
use icelock_site::Feed;
use icelock_trust::{ChecksumFile, ManifestName};

use super::PassRunner;
use super::handover::{Copies, Opened};
use crate::authentication::{Sender, Unauthenticated};
use crate::inbox::folder::{base_name, beside_manifest};
use crate::inbox::receive::Delivery;

/// How many quiet times a file waits for the rest of its delivery, in a folder that is never quiet
/// or for a file that does not come.
const LONGEST_WAIT: u32 = 6;

/// The endings that upload tools give a file until it is complete, and those of signatures.
const NOT_DATA: [&str; 8] = [
    ".filepart",
    ".part",
    ".partial",
    ".tmp",
    ".crdownload",
    ".sig",
    ".minisig",
    ".p7s",
];

impl<'a> PassRunner<'a> {
    /// Returns the feed in whose `unsigned_folder` a file of the inbox lies.
    pub(super) fn unsigned_feed_of(&self, name: &str) -> Option<&'a Feed> {
        if self.media.is_some() {
            return None;
        }
        let (folder, _) = name.split_once('/')?;
        self.landing
            .site
            .feeds
            .values()
            .find(|feed| feed.unsigned_folder.as_deref() == Some(folder))
    }

    /// Returns the deliveries in the unsigned folders. Those that do not match their checksum file
    /// are quarantined here.
    pub(super) fn find_unsigned_files(&mut self) -> Vec<Delivery<'a>> {
        let mut files = Vec::new();
        for name in self.unclaimed_files() {
            // An empty file, such as `night.done`, only marks that others are complete.
            let may_be_data = self
                .folder
                .regular_file(&name)
                .is_some_and(|entry| entry.stamp.bytes > 0)
                && !NOT_DATA
                    .iter()
                    .any(|ending| name.to_lowercase().ends_with(ending));
            if let Some(feed) = self.unsigned_feed_of(&name)
                && may_be_data
                && !self.is_taken(&name)
            {
                files.push((name, feed));
            }
        }
        let (checksum_files, others): (Vec<_>, Vec<_>) = files
            .into_iter()
            .partition(|(name, _)| ManifestName::of(base_name(name)).is_some());

        let mut deliveries = Vec::new();
        for (name, feed) in &checksum_files {
            if !self.claims.contains(name) {
                deliveries.extend(self.take_listed_files(name, feed));
            }
        }
        let mut quiet_folders = HashMap::new();
        for (name, feed) in others {
            if self.claims.contains(&name) {
                continue;
            }
            // While the sender is still writing, a checksum file that lists this one may follow.
            let folder = format!("{}/", text::or_blank(feed.unsigned_folder.as_ref()));
            let is_quiet = *quiet_folders.entry(&feed.name).or_insert_with(|| {
                self.are_quiet(
                    self.folder
                        .entries
                        .keys()
                        .filter(|other| other.starts_with(&folder)),
                )
            }) || self.has_waited_longest(&name);
            let open = |runner: &Self, _| {
                let mut copies = Copies::new(&name);
                copies.sent().is_unsigned = true;
                if !is_quiet {
                    return Ok(Opened::Waiting(
                        "it is unsigned, and has no checksum file, so it waits for its folder to \
                         be quiet"
                            .to_owned(),
                    ));
                }
                match copies.copy(&runner.landing, &runner.folder, &name, true)? {
                    Some(_) => {
                        copies.into_delivery(runner.landing.site, Sender::Folder(feed), None, None)
                    }
                    None => Ok(Opened::still_changing()),
                }
            };
            deliveries.extend(self.take_files(std::slice::from_ref(&name), open));
        }
        deliveries
    }

    fn has_waited_longest(&self, name: &str) -> bool {
        self.folder
            .stamp_of(name)
            .is_some_and(|stamp| self.had_reached_quiet_time(stamp.age() / LONGEST_WAIT))
    }

    fn take_listed_files(&mut self, name: &str, feed: &'a Feed) -> Option<Delivery<'a>> {
        let read = self.folder.read_small(name);
        let content = self
            .ok_or_record_fault(None, read)?
            .map(|(content, _)| content)
            .unwrap_or_default();
        let stem = ManifestName::of(base_name(name))?.stem;
        let mut stated = ChecksumFile::parse(&content, stem);
        let most_files = self.landing.site.inspection.limits.files;
        if stated
            .as_ref()
            .is_ok_and(|stated| stated.files.len() as u64 > most_files)
        {
            stated = Err(format!(
                "the checksum file lists more than {}",
                text::counted(most_files, "file")
            ));
        }

        // A checksum of the one file that it is named after may have been made under another path.
        let data_name = beside_manifest(name, stem);
        let mut is_for_one_file = false;
        if let Ok(ChecksumFile { files, .. }) = &mut stated
            && let [only] = &mut files[..]
            && base_name(&only.name) == stem
        {
            only.name = stem.to_owned();
            is_for_one_file = true;
        }

        let mut names = vec![name.to_owned()];
        names.extend(self.folder.companions(name));
        match &stated {
            Ok(stated) => names.extend(
                stated
                    .files
                    .iter()
                    .map(|file| beside_manifest(name, &file.name))
                    .filter(|listed| listed != name),
            ),
            Err(_) => names.push(data_name.clone()),
        }
        if is_for_one_file && self.folder.regular_file(&data_name).is_some() {
            names.rotate_right(1);
        }

        // Only the quiet time shows that a list of several files is complete.
        let may_grow = !is_for_one_file && !self.are_quiet([&name.to_owned()]);
        let is_alone = names
            .iter()
            .all(|other| other == name || !self.folder.entries.contains_key(other));
        let may_come = stated.is_ok() && is_alone && !self.has_waited_longest(name);
        let open = |runner: &Self, is_final| {
            if may_come {
                return Ok(Opened::Waiting(
                    "the files that it lists have not come".to_owned(),
                ));
            }
            if may_grow {
                return Ok(Opened::Waiting(
                    "it is an unsigned list of files, so it waits for the quiet time".to_owned(),
                ));
            }
            runner.open_listed_files(&names, name, &stated, feed, is_final)
        };
        self.take_files(&names, open)
    }

    /// Copies the files in `names`, and compares them with what the checksum file `list` states.
    fn open_listed_files(
        &self,
        names: &[String],
        list: &str,
        stated: &Result<ChecksumFile, String>,
        feed: &'a Feed,
        is_final: bool,
    ) -> Result<Opened<'a>> {
        let mut copies = Copies::new(&names[0]);
        copies.sent().is_unsigned = true;
        let files = stated.iter().flat_map(|stated| &stated.files);
        let mut listed =
            HashMap::<_, _>::from_iter(files.map(|file| (beside_manifest(list, &file.name), file)));
        listed.remove(list);
        let mut problem = stated.as_ref().err().cloned();
        for name in names {
            let checksum = listed.get(name);
            if self.folder.regular_file(name).is_none() {
                problem = problem.or(checksum.map(|file| {
                    format!("the checksum file lists {}, which is missing", file.name)
                }));
                continue;
            }
            let Some(path) = copies.copy(&self.landing, &self.folder, name, checksum.is_some())?
            else {
                return Ok(Opened::still_changing());
            };
            if let Some(checksum) = checksum
                && !checksum.matches(fs_err::File::open(path)?)?
            {
                problem.get_or_insert(format!(
                    "{} does not match its checksum file: it was changed or cut short",
                    checksum.name
                ));
            }
        }

        let site = self.landing.site;
        match (stated, problem) {
            (Ok(ChecksumFile { headers, .. }), None) => {
                copies.sent().label = headers.label.clone();
                copies.sent().rows = headers.rows;
                copies.into_delivery(site, Sender::Folder(feed), None, headers.sequence)
            }
            (_, problem) => {
                let finding = Finding::error(Check::Checksum, problem.unwrap_or_default())
                    .hint("send the files and their checksum file again");
                let mut refusal = Unauthenticated::by(site, finding, None, false);
                refusal.feed = Some(feed);
                copies.into_refusal(refusal, None, is_final)
            }
        }
    }
}
