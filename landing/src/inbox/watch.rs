//! Noticing that files have come into the inbox, sooner than the next periodic pass would.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, sync_channel};

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};
use walkdir::WalkDir;

use super::folder::Stamp;

/// Says when the inbox is worth another pass.
///
/// Events only bring the periodic pass forward. They cannot replace it, because their queue can
/// overflow, and on network file systems they never come.
pub struct Watcher {
    inbox: PathBuf,
    /// The subscription and its channel, or `None` if the inbox cannot be watched.
    events: Option<(RecommendedWatcher, Receiver<()>)>,
}

impl Watcher {
    pub fn new(inbox: &Path) -> Self {
        Self {
            inbox: inbox.to_owned(),
            events: subscribe(inbox).ok(),
        }
    }

    pub fn inbox(&self) -> &Path {
        &self.inbox
    }

    /// Returns whether the operating system agreed to report changes in the inbox.
    pub fn is_subscribed(&self) -> bool {
        self.events.is_some()
    }

    /// Returns when each folder of the inbox last gained or lost a file. That is far quicker to find
    /// out than what the files are, and works on network file systems too.
    pub fn folder_times(&self) -> Vec<Stamp> {
        let folders = WalkDir::new(&self.inbox)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_dir());
        folders
            .filter_map(|folder| Some(Stamp::of(&folder.metadata().ok()?)))
            .collect()
    }

    /// Returns whether there has been an event since the last call.
    pub fn take_event(&self) -> bool {
        self.events
            .as_ref()
            .is_some_and(|(_, receiver)| receiver.try_recv().is_ok())
    }
}

fn subscribe(inbox: &Path) -> notify::Result<(RecommendedWatcher, Receiver<()>)> {
    // One waiting event is enough to start a pass, so any more are dropped.
    let (sender, receiver) = sync_channel(1);

    // Our own reading of the inbox must not count as an event.
    let kinds = EventKindMask::CREATE | EventKindMask::MODIFY_NAME | EventKindMask::ACCESS_CLOSE;
    let config = notify::Config::default()
        .with_follow_symlinks(false)
        .with_event_kinds(kinds);

    let mut watcher = RecommendedWatcher::new(move |_| _ = sender.try_send(()), config)?;
    watcher.watch(inbox, RecursiveMode::Recursive)?;
    Ok((watcher, receiver))
}
