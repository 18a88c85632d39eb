use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, sync_channel};

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};

/// Says when the inbox is worth another look. Events only hurry the periodic scan: they overflow,
/// and on network file systems they never come.
pub struct Watcher {
    inbox: PathBuf,
    events: Option<(RecommendedWatcher, Receiver<()>)>,
}

impl Watcher {
    pub fn new(inbox: &Path) -> Self {
        let (changed, events) = sync_channel(1);
        // Our own reading of the inbox must not count as news.
        let kinds = EventKindMask::CREATE | EventKindMask::MODIFY_NAME | EventKindMask::ACCESS_CLOSE;
        let config = notify::Config::default().with_follow_symlinks(false).with_event_kinds(kinds);
        let watcher = RecommendedWatcher::new(move |_| _ = changed.try_send(()), config)
            .and_then(|mut watcher| watcher.watch(inbox, RecursiveMode::Recursive).map(|()| watcher));
        Self { inbox: inbox.to_owned(), events: watcher.ok().map(|watcher| (watcher, events)) }
    }

    pub fn inbox(&self) -> &Path {
        &self.inbox
    }

    pub fn has_events(&self) -> bool {
        self.events.is_some()
    }

    /// Whether there was an event since this was last asked.
    pub fn has_news(&self) -> bool {
        self.events.as_ref().is_some_and(|(_, events)| events.try_recv().is_ok())
    }
}
