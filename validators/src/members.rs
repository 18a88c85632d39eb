//! The files of an inspection, as they grow by what the workers unpack. What a worker sends is stored unread,
//! under names of our own, and only within the limits.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use icelock_site::Limits;
use icelock_trust::{Finding, Result, text};
use tempfile::TempDir;

use crate::protocol::{Item, Made};
use crate::{InputFile, limit, overexpanded};

pub struct Members<'a> {
    pub items: Vec<Item>,
    limits: &'a Limits,
    scratch: &'a Path,
    folder: Option<TempDir>,
    /// From the present worker, each with the position of the file that held it.
    fresh: Vec<(usize, Item)>,
    open: Option<fs_err::File>,
    unpacked_bytes: u64,
    delivered_bytes: u64,
}

impl<'a> Members<'a> {
    pub fn new(files: &[InputFile], limits: &'a Limits, scratch: &'a Path) -> Self {
        let items = files
            .iter()
            .map(|file| Item { file: file.clone(), made: Made::Delivered, within: Vec::new(), is_seen: false })
            .collect();
        let delivered_bytes = files.iter().map(|file| file.bytes).sum();
        Self { items, limits, scratch, folder: None, fresh: Vec::new(), open: None, unpacked_bytes: 0, delivered_bytes }
    }

    /// The limit that the delivered files are beyond, if any.
    pub fn excess(&self) -> Option<Finding> {
        self.items.iter().find_map(|item| self.excess_of(item))
    }

    pub fn begin(&mut self, of: usize, name: String, holds_rows: bool, made: Made) -> Result<Option<Finding>> {
        let private = || {
            tempfile::Builder::new()
                .prefix("unpacked-")
                .permissions(std::fs::Permissions::from_mode(0o700))
                .tempdir_in(self.scratch)
        };
        let folder = self.folder.take().map_or_else(private, Ok)?;
        let path = self.folder.insert(folder).path().join((self.items.len() + self.fresh.len()).to_string());
        self.open = Some(fs_err::File::create(&path)?);
        let within = self
            .items
            .get(of)
            .into_iter()
            .flat_map(|holder| holder.within.iter().chain([&holder.made]))
            .filter(|made| **made != Made::Delivered);
        let item = Item {
            file: InputFile {
                name,
                path,
                bytes: 0,
                holds_rows,
                ..self.items.get(of).map(|holder| holder.file.clone()).unwrap_or_default()
            },
            made,
            within: within.cloned().collect(),
            is_seen: false,
        };
        self.fresh.push((of, item));
        Ok(self.fresh.last().and_then(|(_, item)| self.excess_of(item)))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<Option<Finding>> {
        let (Some(file), Some((_, item))) = (&mut self.open, self.fresh.last_mut()) else { return Ok(None) };
        file.write_all(bytes)?;
        item.file.bytes += bytes.len() as u64;
        self.unpacked_bytes += bytes.len() as u64;
        Ok(self.fresh.last().and_then(|(_, item)| self.excess_of(item)))
    }

    /// Puts what was unpacked right after the files that held it, which from now on hold no rows themselves.
    pub fn take_in(&mut self, unpacked: &[usize]) {
        let mut fresh = std::mem::take(&mut self.fresh).into_iter().peekable();
        for (position, mut item) in std::mem::take(&mut self.items).into_iter().enumerate() {
            item.is_seen = true;
            item.file.holds_rows &= !unpacked.contains(&position);
            self.items.push(item);
            self.items
                .extend(std::iter::from_fn(|| fresh.next_if(|(of, _)| *of <= position)).map(|(_, member)| member));
        }
        self.items.extend(fresh.map(|(_, member)| member));
        self.open = None;
    }

    /// What the last worker sent, and the folder that holds it.
    pub fn into_fresh(self) -> (Vec<InputFile>, Option<TempDir>) {
        (self.fresh.into_iter().map(|(_, item)| item.file).collect(), self.folder)
    }

    fn excess_of(&self, item: &Item) -> Option<Finding> {
        let Limits { file_size, files, nesting, .. } = *self.limits;
        let wrappings =
            item.within.iter().chain([&item.made]).filter(|made| matches!(made, Made::Unpacked(_))).count() as u64;
        let finding = if item.file.bytes > file_size {
            limit("file_size", format!("this file is larger than {}", bytesize::ByteSize(file_size)))
        } else if (self.items.len() + self.fresh.len()) as u64 > files {
            limit("files", format!("with this one, the delivery has more than {}", text::counted(files, "file")))
        } else if wrappings > nesting {
            limit(
                "nesting",
                format!("this file is inside more than {} of archive or compression", text::counted(nesting, "layer")),
            )
        } else if self.unpacked_bytes > self.limits.most_unpacked(self.delivered_bytes) {
            overexpanded(self.limits)
        } else {
            return None;
        };
        Some(finding.in_file(&item.file.name))
    }
}
