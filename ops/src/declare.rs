//! Adding a person or a feed to the configuration, and saying what that permits.

use std::path::Path;

use icelock_base::{Error, ErrorKind, Result, text};
use icelock_ledger::{Action, RequestId};
use icelock_review::{Gate, Viewer};
use icelock_site::{Feed, LockName, Mode, SETTINGS, Site, Source, durable};
use icelock_trust::{Person, Role};
use serde::Serialize;
use serde_json::Value;

/// A new section of `icelock.toml`, and the file that it names.
pub struct Declaration<'a> {
    /// `people` or `feeds`.
    pub section: &'a str,
    pub name: &'a str,
    pub settings: Vec<(&'a str, Value)>,
    pub file: Source,
}

#[derive(Serialize)]
pub struct Declared {
    pub written: Vec<String>,
    pub permits: Vec<String>,
    /// With `policy_changes`, none of it is in force before this is approved.
    pub change: Option<RequestId>,
}

/// Nothing is written unless the whole configuration is sound with it.
pub fn declare(gate: &mut Gate, Declaration { section, name, settings, file }: Declaration<'_>) -> Result<Declared> {
    let layout = gate.site().layout.clone();
    let _editing = layout.lock(LockName::Settings)?;
    let (before, path) = (Site::load(&layout)?, layout.root().join(&file.name));
    let is_taken = if section == "people" { before.people.contains_key(name) } else { before.feeds.contains_key(name) };
    if !text::is_plain_name(name) {
        return Err(Error::invalid(format!("{name:?} cannot be a name"))
            .hint("begin with a letter or digit, and go on with those and `_ - . @`"));
    } else if is_taken {
        return Err(Error::invalid(format!("{name} is declared already")).hint("edit icelock.toml to change it"));
    } else if path.exists() && fs_err::read(&path)? != *file.content {
        return Err(Error::invalid(format!("{} exists, and is never overwritten", file.name))
            .hint("move it away, or choose another name"));
    }
    // A JSON string, number or array is the same in TOML.
    let lines = String::from_iter(settings.iter().map(|(key, value)| [*key, " = ", &value.to_string(), "\n"].concat()));
    let key = if name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
        name.to_owned()
    } else {
        Value::from(name).to_string()
    };
    let edited = Source::new(
        SETTINGS,
        [&before.sources[SETTINGS].content, format!("\n[{section}.{key}]\n{lines}").as_bytes()].concat(),
    );
    let others = before.sources.values().filter(|source| source.name != SETTINGS && source.name != file.name).cloned();
    let written = Site::from_sources(&layout, &Vec::from_iter(others.chain([edited.clone(), file.clone()])))?;
    let permits = match written.people.get(name).filter(|_| section == "people") {
        Some(person) => of_person(&written, person),
        None => written.feeds.get(name).map(|feed| of_feed(&written, feed)).unwrap_or_default(),
    };
    gate.reconfigure(written)?;
    durable::create_folder(durable::parent(&path))?;
    durable::write(&path, &file.content)?;
    replace(&layout.root().join(SETTINGS), &edited.content)?;
    // A running service may record this edit, or the one before it, first.
    for is_last in [false, false, true] {
        match icelock_review::changes::follow_configuration(gate) {
            Ok(()) if gate.is_current() => break,
            Err(error) if is_last || error.kind != ErrorKind::Fault => return Err(error),
            _ => gate.reconfigure(Site::load(&layout)?)?,
        }
    }
    let change = gate
        .ledger()
        .read()?
        .changes(Action::Policy, None)?
        .pop()
        .filter(|change| change.is_open())
        .map(|change| change.id);
    Ok(Declared { written: vec![file.name, SETTINGS.to_owned()], permits, change })
}

/// Through any link, and with the permissions that it has.
fn replace(path: &Path, content: &[u8]) -> Result<()> {
    let path = fs_err::canonicalize(path)?;
    let draft = durable::draft(durable::parent(&path))?;
    draft.as_file().set_permissions(fs_err::metadata(&path)?.permissions())?;
    std::io::Write::write_all(&mut draft.as_file(), content)?;
    durable::publish(draft, &path)
}

fn of_person(site: &Site, person: &Person) -> Vec<String> {
    let (name, clearance) = (&person.name, &person.clearance);
    let or_none = |names: Vec<&String>| if names.is_empty() { "none so far".to_owned() } else { text::list(names) };
    let feeds = || site.feeds.values().filter(|feed| Viewer::Person(person).sees_feed(feed));
    let of_role = |role: &Role| match role {
        Role::Operator => format!(
            "{name} may sign deliveries up to {clearance}, for each feed that lists them among its signers: none so far"
        ),
        Role::Reviewer => {
            let destinations =
                site.destinations.values().filter(|to| to.quorum.admits_reviewer(name)).map(|to| &to.name);
            let feeds = feeds().filter(|feed| feed.quorum.admits_reviewer(name)).map(|feed| &feed.name);
            format!(
                "{name} may see and decide requests up to {clearance}. Feeds: {}. Destinations: {}",
                or_none(feeds.collect()),
                or_none(destinations.collect())
            )
        }
        Role::Analyst => format!(
            "{name} may see metrics and ask for exports up to {clearance}. Destinations: {}",
            or_none(site.destinations.keys().collect())
        ),
        Role::Auditor => format!(
            "{name} may read the ledger, trace rows, place holds and ask for changes, up to {clearance}. Feeds: {}",
            or_none(feeds().map(|feed| &feed.name).collect())
        ),
        Role::Agent => format!("{name} may call no tool until some are listed under [agents.{name}]"),
    };
    person.roles.iter().map(of_role).collect()
}

fn of_feed(site: &Site, feed: &Feed) -> Vec<String> {
    let does = match feed.mode {
        Mode::Append => "add rows to",
        Mode::Replace => "replace all of",
        Mode::ReplacePartitions => "replace partitions of",
        Mode::Upsert => "add and change rows of",
    };
    let reviewers = site
        .people
        .values()
        .filter(|person| person.is(Role::Reviewer) && Viewer::Person(person).sees_feed(feed))
        .map(|person| &person.name);
    let reviewers = Some(text::list(reviewers))
        .filter(|names| !names.is_empty())
        .unwrap_or(format!("reviewers cleared for {}, of whom there are none", feed.label));
    vec![
        format!("{} may send deliveries up to {} that {does} {}", text::list(&feed.signers), feed.label, feed.table),
        format!(
            "each must keep to {}, which is a draft: read it, and add keys, ranges and classifications",
            feed.contract.name
        ),
        format!("each needs {} from {reviewers}", text::counted(feed.quorum.approvals, "approval")),
    ]
}
