//! Adding a person or a feed to the configuration, and saying what that permits.

use std::io::Write;
use std::path::Path;

use icelock_base::{Error, ErrorKind, Result, text, word_enum};
use icelock_ledger::{Action, RequestId};
use icelock_review::changes::follow_configuration;
use icelock_review::{Gate, Viewer};
use icelock_site::{Feed, Layout, LockName, Mode, SETTINGS, Site, Source, durable};
use icelock_trust::{Person, Role};
use serde::Serialize;
use serde_json::Value;

/// The number of times that recording an edit is tried.
const RECORD_ATTEMPTS: usize = 3;

word_enum! { Section { People = "people", Feeds = "feeds" } }

/// A new section of `icelock.toml`, and the file that it names.
pub struct Declaration<'a> {
    pub section: Section,
    pub name: &'a str,
    pub settings: Vec<(&'a str, Value)>,
    pub file: Source,
}

/// The result of a declaration.
#[derive(Serialize)]
pub struct Declared {
    /// The files that were written.
    pub written: Vec<String>,
    /// Sentences that say what the declaration permits.
    pub permits: Vec<String>,
    /// The change of policy that must be approved before any of it is in force, if edits are
    /// reviewed.
    pub change: Option<RequestId>,
}

/// Adds a section to `icelock.toml`, and writes the file that it names. Nothing is written unless
/// the whole configuration is valid with them.
pub fn declare(gate: &mut Gate, declaration: Declaration<'_>) -> Result<Declared> {
    let layout = gate.site().layout.clone();
    let _settings_lock = layout.lock(LockName::Settings)?;
    let before = Site::load(&layout)?;
    let file = &declaration.file;
    let file_path = layout.root().join(&file.name);
    require_new(&before, &declaration, &file_path)?;

    // The edit is tried in memory first.
    let settings = append_section(&before.sources[SETTINGS], &declaration);
    let mut sources = Vec::from_iter(before.sources.values().cloned());
    sources.retain(|source| source.name != SETTINGS && source.name != file.name);
    sources.extend([settings.clone(), file.clone()]);
    let edited = Site::from_sources(&layout, &sources)?;
    let permits = describe_permissions(&edited, &declaration);
    gate.reconfigure(edited)?;

    durable::create_folder(durable::parent(&file_path))?;
    durable::write(&file_path, &file.content)?;
    replace_file(&layout.root().join(SETTINGS), &settings.content)?;
    record_edit(gate, &layout)?;

    let last_change = gate.ledger().read()?.changes(Action::Policy, None)?.pop();
    let change = last_change
        .filter(|change| change.is_open())
        .map(|change| change.id);
    Ok(Declared {
        written: vec![declaration.file.name, SETTINGS.to_owned()],
        permits,
        change,
    })
}

/// Fails if the name is invalid or taken, or if a file with other content is at `file_path`
/// already.
fn require_new(site: &Site, declaration: &Declaration<'_>, file_path: &Path) -> Result<()> {
    let name = declaration.name;
    if !text::is_plain_name(name) {
        return Err(Error::invalid(format!("{name:?} cannot be a name"))
            .hint("begin with a letter or digit, and go on with those and `_ - . @`"));
    }

    let is_taken = match declaration.section {
        Section::People => site.people.contains_key(name),
        Section::Feeds => site.feeds.contains_key(name),
    };
    if is_taken {
        return Err(Error::invalid(format!("{name} is declared already"))
            .hint("edit icelock.toml to change it"));
    }

    let file = &declaration.file;
    if file_path.exists() && fs_err::read(file_path)? != *file.content {
        return Err(
            Error::invalid(format!("{} exists, and is never overwritten", file.name))
                .hint("move it away, or choose another name"),
        );
    }
    Ok(())
}

/// Returns `icelock.toml` with the declaration's section at its end.
fn append_section(settings: &Source, declaration: &Declaration<'_>) -> Source {
    let key = toml_key(declaration.name);

    // A string, a number or an array is written in TOML as it is in JSON.
    let mut section = format!("\n[{}.{key}]\n", declaration.section);
    for (setting, value) in &declaration.settings {
        let Value::Object(entries) = value else {
            section += &format!("{setting} = {value}\n");
            continue;
        };
        for (entry, value) in entries {
            section += &format!("{setting}.{} = {value}\n", toml_key(entry));
        }
    }

    let mut content = settings.content.to_vec();
    content.extend_from_slice(section.as_bytes());
    Source::new(SETTINGS, content)
}

fn toml_key(name: &str) -> String {
    let is_bare = name
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    if is_bare {
        name.to_owned()
    } else {
        Value::from(name).to_string()
    }
}

/// Replaces a file in one step. This follows any symbolic link, and keeps the file's permissions.
fn replace_file(path: &Path, content: &[u8]) -> Result<()> {
    let path = fs_err::canonicalize(path)?;
    let draft = durable::draft(durable::parent(&path))?;
    draft
        .as_file()
        .set_permissions(fs_err::metadata(&path)?.permissions())?;
    draft.as_file().write_all(content)?;
    durable::publish(draft, &path)
}

/// Records the edit on the ledger, and opens the change that it calls for. A running service may
/// record this edit, or the one before it, first. In that case the files are read again for another
/// attempt.
fn record_edit(gate: &mut Gate, layout: &Layout) -> Result<()> {
    for attempt in 1..=RECORD_ATTEMPTS {
        match follow_configuration(gate) {
            Ok(()) if gate.is_current() => break,
            Err(error) if attempt == RECORD_ATTEMPTS || error.kind != ErrorKind::Fault => {
                return Err(error);
            }
            Ok(()) | Err(_) => gate.reconfigure(Site::load(layout)?)?,
        }
    }
    Ok(())
}

/// Says what the declared person or feed is permitted in the `edited` configuration.
fn describe_permissions(edited: &Site, declaration: &Declaration<'_>) -> Vec<String> {
    if declaration.section == Section::People
        && let Some(person) = edited.people.get(declaration.name)
    {
        return person
            .roles
            .iter()
            .map(|role| describe_role(edited, person, *role))
            .collect();
    }

    match edited.feeds.get(declaration.name) {
        Some(feed) => describe_feed(edited, feed),
        None => Vec::new(),
    }
}

fn describe_role(site: &Site, person: &Person, role: Role) -> String {
    let name = &person.name;
    let clearance = &person.clearance;
    let visible_feeds = site
        .feeds
        .values()
        .filter(|feed| Viewer::Person(person).sees_feed(feed));

    match role {
        Role::Operator => format!(
            "{name} may sign deliveries up to {clearance}, for each feed that lists them among \
             its signers: none so far"
        ),
        Role::Reviewer => {
            let feeds = visible_feeds.filter(|feed| feed.quorum.admits_reviewer(name));
            let destinations = site
                .destinations
                .values()
                .filter(|destination| destination.quorum.admits_reviewer(name));
            format!(
                "{name} may see and decide requests up to {clearance}. Feeds: {}. Destinations: {}",
                list_or_none(feeds.map(|feed| &feed.name)),
                list_or_none(destinations.map(|destination| &destination.name))
            )
        }
        Role::Analyst => format!(
            "{name} may see metrics and ask for exports up to {clearance}. Destinations: {}",
            list_or_none(site.destinations.keys())
        ),
        Role::Auditor => format!(
            "{name} may read the ledger, trace rows, place holds and ask for changes, up to \
             {clearance}. Feeds: {}",
            list_or_none(visible_feeds.map(|feed| &feed.name))
        ),
        Role::Reader => {
            let mut tables = site.labelled_tables();
            tables.retain(|table| {
                site.row_filters(table, name).is_some()
                    && clearance.covers(&site.label_of_table(table))
            });
            format!(
                "{name} may query published rows up to {clearance}. Tables: {}",
                list_or_none(tables.into_iter())
            )
        }
        Role::Agent => {
            format!("{name} may call no tool until some are listed under [agents.{name}]")
        }
    }
}

fn describe_feed(site: &Site, feed: &Feed) -> Vec<String> {
    let effect = match feed.tables[0].mode {
        Mode::Append => "add rows to",
        Mode::Replace => "replace all of",
        Mode::ReplacePartitions => "replace partitions of",
        Mode::Upsert => "add and change rows of",
    };

    let cleared_reviewers = site
        .people
        .values()
        .filter(|person| person.is(Role::Reviewer) && Viewer::Person(person).sees_feed(feed));
    let mut reviewers = text::list(cleared_reviewers.map(|person| &person.name));
    if reviewers.is_empty() {
        reviewers = format!(
            "reviewers cleared for {}, of whom there are none",
            feed.label
        );
    }

    let mut permits = vec![
        format!(
            "{} may send deliveries up to {} that {effect} {}",
            text::list(&feed.signers),
            feed.label,
            text::list(feed.table_names())
        ),
        format!(
            "each must keep to {}, which is a draft: read it, and add keys, ranges and \
             classifications",
            feed.contract.name
        ),
        format!(
            "each needs {} from {reviewers}",
            text::counted(feed.quorum.approvals, "approval")
        ),
    ];
    if let Some(label) = &feed.default_label {
        permits.push(format!(
            "a signed file without a manifest is a delivery too, and counts as {label}"
        ));
    }
    permits
}

fn list_or_none(names: impl Iterator<Item = impl std::fmt::Display>) -> String {
    let names = Vec::from_iter(names);
    if names.is_empty() {
        "none so far".to_owned()
    } else {
        text::list(names)
    }
}
