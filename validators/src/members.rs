//! Keeps the list of files in an inspection, which grows as workers unpack archives. What a worker
//! sends is stored unread, under names that the parent chooses, and only within the limits.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use icelock_base::{Finding, Result, text};
use icelock_site::Limits;
use tempfile::TempDir;

use crate::protocol::{Item, Made};
use crate::{InputFile, limit, overexpanded};

/// The delivered files, and the members that have been unpacked from them.
pub struct Members<'a> {
    pub items: Vec<Item>,
    limits: &'a Limits,
    scratch: &'a Path,
    /// The folder that holds the members. It is created for the first one.
    folder: Option<TempDir>,
    /// The members that the current worker has sent, each with the position of the item that held
    /// it.
    received: Vec<(usize, Item)>,
    /// The file of the member that is being received.
    current_file: Option<fs_err::File>,
    created_files: u64,
    unpacked_bytes: u64,
    delivered_bytes: u64,
}

impl<'a> Members<'a> {
    pub fn new(files: &[InputFile], limits: &'a Limits, scratch: &'a Path) -> Self {
        let items = files
            .iter()
            .map(|file| Item {
                file: file.clone(),
                made: Made::Delivered,
                within: Vec::new(),
                is_seen: false,
                is_replaced: false,
            })
            .collect();
        let delivered_bytes = files.iter().map(|file| file.bytes).sum();
        Self {
            items,
            limits,
            scratch,
            folder: None,
            received: Vec::new(),
            current_file: None,
            created_files: 0,
            unpacked_bytes: 0,
            delivered_bytes,
        }
    }

    /// Returns the finding for a limit that the delivered files exceed, if there is one.
    pub fn exceeded_limit(&self) -> Option<Finding> {
        self.items
            .iter()
            .find_map(|item| self.limit_exceeded_by(item))
    }

    /// Starts a new member, which came out of the item at position `container`. Returns a finding
    /// if it exceeds a limit.
    pub fn begin(
        &mut self,
        container: usize,
        name: String,
        holds_rows: bool,
        made: Made,
    ) -> Result<Option<Finding>> {
        let folder = match self.folder.take() {
            Some(folder) => folder,
            None => create_private_folder(self.scratch)?,
        };
        let path = folder.path().join(self.created_files.to_string());
        self.created_files += 1;
        self.folder = Some(folder);
        self.current_file = Some(fs_err::File::create(&path)?);

        // A member inherits its container's digest, waivers and wrappings.
        let (inherited, within) = match self.items.get(container) {
            Some(container) => {
                let wrappings = container.layers().filter(|made| **made != Made::Delivered);
                (container.file.clone(), wrappings.cloned().collect())
            }
            None => (InputFile::default(), Vec::new()),
        };
        let file = InputFile {
            name,
            path,
            bytes: 0,
            holds_rows,
            is_scanned: false,
            ..inherited
        };
        self.received.push((
            container,
            Item {
                file,
                made,
                within,
                is_seen: false,
                is_replaced: false,
            },
        ));

        Ok(self.limit_exceeded_by_current())
    }

    /// Appends bytes to the member that was last begun. Returns a finding if it now exceeds a
    /// limit.
    pub fn write(&mut self, bytes: &[u8]) -> Result<Option<Finding>> {
        let Some(file) = &mut self.current_file else {
            return Ok(None);
        };
        let Some((_, item)) = self.received.last_mut() else {
            return Ok(None);
        };

        file.write_all(bytes)?;
        item.file.bytes += bytes.len() as u64;
        self.unpacked_bytes += bytes.len() as u64;

        Ok(self.limit_exceeded_by_current())
    }

    /// Inserts the received members right after the items that held them. The items at the
    /// positions `unpacked` hold no rows themselves from now on.
    pub fn merge_received(&mut self, unpacked: &[usize]) {
        let mut received = std::mem::take(&mut self.received).into_iter().peekable();
        for (position, mut item) in std::mem::take(&mut self.items).into_iter().enumerate() {
            item.is_seen = true;
            if unpacked.contains(&position) {
                item.file.holds_rows = false;
                item.is_replaced = true;
            }
            self.items.push(item);

            while let Some((_, member)) = received.next_if(|(container, _)| *container <= position)
            {
                self.items.push(member);
            }
        }
        self.items.extend(received.map(|(_, member)| member));
        self.current_file = None;
    }

    /// Returns the members that the last worker sent, and the folder that holds them.
    pub fn into_received(self) -> (Vec<InputFile>, Option<TempDir>) {
        let files = self
            .received
            .into_iter()
            .map(|(_, item)| item.file)
            .collect();
        (files, self.folder)
    }

    /// Returns a list of only the members that the last worker sent. The items before them are
    /// done with, so those that are members are deleted.
    pub fn into_next_round(mut self) -> Self {
        for item in self
            .items
            .iter()
            .filter(|item| item.made != Made::Delivered)
        {
            // The whole folder is removed in the end, so a failure here only costs room.
            let _ = fs_err::remove_file(&item.file.path);
        }
        self.items = self.received.drain(..).map(|(_, item)| item).collect();
        self.current_file = None;
        self
    }

    /// Returns the files that were not replaced by what they hold, and the folder of the members.
    pub fn into_leaves(self) -> (Vec<InputFile>, Option<TempDir>) {
        let leaves = self.items.into_iter().filter(|item| !item.is_replaced);
        (leaves.map(|item| item.file).collect(), self.folder)
    }

    fn file_count(&self) -> usize {
        self.items.len() + self.received.len()
    }

    fn limit_exceeded_by_current(&self) -> Option<Finding> {
        let (_, item) = self.received.last()?;
        self.limit_exceeded_by(item)
    }

    fn limit_exceeded_by(&self, item: &Item) -> Option<Finding> {
        let Limits {
            file_size,
            files,
            nesting,
            ..
        } = *self.limits;
        let wrappings = item
            .layers()
            .filter(|made| matches!(made, Made::Unpacked(_)))
            .count() as u64;

        let finding = if item.file.bytes > file_size {
            limit(
                "file_size",
                format!("this file is larger than {}", bytesize::ByteSize(file_size)),
            )
        } else if self.file_count() as u64 > files {
            limit(
                "files",
                format!(
                    "with this one, the delivery has more than {}",
                    text::counted(files, "file")
                ),
            )
        } else if wrappings > nesting {
            let layers = text::counted(nesting, "layer");
            limit(
                "nesting",
                format!("this file is inside more than {layers} of archive or compression"),
            )
        } else if self.unpacked_bytes > self.limits.max_unpacked_bytes(self.delivered_bytes) {
            overexpanded(self.limits)
        } else {
            return None;
        };
        Some(finding.in_file(&item.file.name))
    }
}

fn create_private_folder(scratch: &Path) -> std::io::Result<TempDir> {
    tempfile::Builder::new()
        .prefix("unpacked-")
        .permissions(std::fs::Permissions::from_mode(0o700))
        .tempdir_in(scratch)
}
