//! The files that a configuration is made of.

use std::path::Path;
use std::sync::Arc;

use icelock_base::{Context, Digest, Error, Result};

/// A configuration file, read once, so that the version that is recorded is the version that is
/// used.
#[derive(Debug, Clone)]
pub struct Source {
    /// The path as the user knows it.
    pub name: String,
    pub content: Arc<[u8]>,
    pub digest: Digest,
}

impl Source {
    pub fn new(name: impl Into<String>, content: impl Into<Arc<[u8]>>) -> Self {
        let content = content.into();
        Self {
            name: name.into(),
            digest: Digest::of(&content),
            content,
        }
    }

    /// Reads the file `name`, which is relative to `base`.
    pub fn read(base: &Path, name: &Path) -> Result<Self> {
        let content = std::fs::read(base.join(name))
            .or_invalid(format_args!("cannot read {}", name.display()))?;
        Ok(Self::new(name.to_string_lossy(), content))
    }

    /// Returns the content as text, without a byte order mark.
    pub fn text(&self) -> Result<&str> {
        let text = std::str::from_utf8(&self.content).map_err(|cause| {
            Error::invalid(format!("{} is not UTF-8 text", self.name))
                .hint("save it as UTF-8")
                .caused_by(cause)
        })?;
        Ok(text.trim_start_matches('\u{feff}'))
    }

    /// Returns one digest over several files and their names.
    pub fn digest_of_all<'a>(sources: impl IntoIterator<Item = &'a Source>) -> Digest {
        let lines = sources
            .into_iter()
            .map(|source| format!("{}  {}\n", source.digest.hex(), source.name));
        Digest::of(lines.collect::<String>())
    }
}

/// Reads the YARA rule files in and under `folder`. Their names are relative to `base`.
pub fn read_rules(base: &Path, folder: &Path) -> Result<Vec<Source>> {
    read_folder(base, folder, &["yar", "yara"])
}

/// Reads the files in and under `folder` that have one of the `extensions`, sorted by name. A
/// missing folder has none.
pub(crate) fn read_folder(base: &Path, folder: &Path, extensions: &[&str]) -> Result<Vec<Source>> {
    let start = base.join(folder);
    if !start.exists() {
        return Ok(Vec::new());
    }

    let walk = walkdir::WalkDir::new(&start)
        .follow_links(true)
        .sort_by_file_name();
    let mut sources = Vec::new();
    for entry in walk.into_iter().filter_entry(is_visible) {
        let entry = entry.or_invalid(format_args!("cannot list {}", folder.display()))?;
        let extension = entry
            .path()
            .extension()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase();
        if entry.file_type().is_file() && extensions.contains(&extension.as_str()) {
            let name = entry.path().strip_prefix(base).unwrap_or(entry.path());
            sources.push(Source::read(base, name)?);
        }
    }
    Ok(sources)
}

/// Returns `false` for hidden entries. Editors leave hidden lock and swap files, and mounted
/// volumes have hidden copies of the whole folder.
fn is_visible(entry: &walkdir::DirEntry) -> bool {
    entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.')
}
