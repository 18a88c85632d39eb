//! Turns the values of `icelock.toml` into typed ones, and gives each error its line.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use icelock_base::{Error, Result, text};
use icelock_trust::encryption::Recipients;
use icelock_trust::{Label, LabelScheme, Role};
use toml::Spanned;

use crate::layout::{METRICS, RULES, SETTINGS};
use crate::settings_file::{self as file, OneOrMany, SettingsFile, Text};
use crate::sources::{read_folder, read_rules};
use crate::upkeep::DAY;
use crate::{
    Decryption, Destination, Inbox, Inspection, Layout, Limits, Quorum, Review, Site, Source,
    Storage,
};

impl Site {
    /// Reads the configuration from the site's folder.
    pub fn load(layout: &Layout) -> Result<Self> {
        let root = layout.root();
        let rules = read_rules(root, Path::new(RULES))?;
        let metrics = read_folder(root, Path::new(METRICS), &["yaml", "yml"])?;
        Self::read(
            layout,
            &|name| Source::read(root, Path::new(name)),
            rules,
            metrics,
        )
    }

    /// Rebuilds an earlier version of the configuration from all the files that it was made of.
    pub fn from_sources(layout: &Layout, sources: &[Source]) -> Result<Self> {
        let find = |name: &str| {
            let found = sources.iter().find(|source| source.name == name);
            found
                .cloned()
                .ok_or_else(|| Error::fault(format!("the recorded configuration lacks {name}")))
        };
        Self::read(
            layout,
            &find,
            sources_under(sources, RULES),
            sources_under(sources, METRICS),
        )
    }

    fn read(
        layout: &Layout,
        find: FindSource<'_>,
        rules: Vec<Source>,
        metrics: Vec<Source>,
    ) -> Result<Self> {
        let settings = find(SETTINGS)?;
        let written = SettingsFile::parse(&settings)?;
        let reader = Reader {
            layout,
            settings: &settings,
            find,
        };
        let mut site = reader.base_site(&written, rules, metrics)?;
        let mut sources = vec![settings.clone()];

        // People come first, because the sections after them name people.
        for (name, person) in &written.people {
            let person = reader.person(&site, name, person, &mut sources)?;
            site.people.insert(person.name.clone(), person);
        }
        site.review = reader.review(&site, &written.review)?;
        for (name, feed) in &written.feeds {
            let readers = reader.feed_readers(&site, name, feed)?;
            site.readers.extend(readers);
            let feed = reader.feed(&site, name, feed)?;
            sources.extend(feed.sources());
            site.feeds.insert(feed.name.clone(), feed);
        }
        for (name, table) in &written.tables {
            let (table, label, readers) = reader.declared_table(&site, name, table)?;
            site.readers
                .extend(readers.map(|list| (table.clone(), list)));
            site.declared_tables.insert(table, label);
        }
        for (name, destination) in &written.destinations {
            let destination = reader.destination(&site, name, destination, &mut sources)?;
            site.destinations
                .insert(destination.name.clone(), destination);
        }
        for (name, agent) in &written.agents {
            reader.check_agent_role(&site, name)?;
            site.agents.insert(name.get_ref().clone(), agent.clone());
        }
        reader.check_ledger_file(&site, &written.monitoring)?;

        sources.extend(site.rules.iter().chain(&site.metrics).cloned());
        site.sources = sources
            .into_iter()
            .map(|source| (source.name.clone(), source))
            .collect();
        site.digest = site.written_digest();
        Ok(site)
    }
}

fn sources_under(sources: &[Source], folder: &str) -> Vec<Source> {
    sources
        .iter()
        .filter(|source| Path::new(&source.name).starts_with(folder))
        .cloned()
        .collect()
}

impl Storage {
    /// Reads only the storage settings, which a [`Layout`] needs before the rest can be read.
    pub(crate) fn read(layout: &Layout, settings: &Source) -> Result<Self> {
        let find = |name: &str| Source::read(layout.root(), Path::new(name));
        let written = SettingsFile::parse(settings)?;
        let reader = Reader {
            layout,
            settings,
            find: &find,
        };
        reader.storage(&written)
    }
}

/// A function that returns a configuration file by its name, either from disk or from a recorded
/// version.
pub(crate) type FindSource<'a> = &'a dyn Fn(&str) -> Result<Source>;

/// The context for reading one version of `icelock.toml`. Each method reads the kind of value that
/// it is named after. The methods for the larger sections are in the files of those sections.
pub(crate) struct Reader<'a> {
    pub find: FindSource<'a>,
    pub layout: &'a Layout,
    pub settings: &'a Source,
}

impl Reader<'_> {
    /// Reads the sections that refer to no person. [`Site::read`] fills in the rest, and the
    /// sources and the digest.
    fn base_site(
        &self,
        written: &SettingsFile,
        rules: Vec<Source>,
        metrics: Vec<Source>,
    ) -> Result<Site> {
        let no_reviewers = Quorum {
            approvals: 1,
            reviewers: Some(Vec::new()),
            personal_signatures: false,
        };
        Ok(Site {
            layout: self.layout.clone(),
            name: written.name.clone(),
            labels: self.labels(&written.labels)?,
            inbox: self.inbox(&written.inbox)?,
            inspection: self.inspection(written)?,
            decryption: Decryption {
                keys: written
                    .decryption
                    .keys
                    .iter()
                    .map(|path| self.layout.root().join(path))
                    .collect(),
                passphrase_file: self.optional_path(&written.decryption.passphrase_file),
            },
            console: self.console(&written.console)?,
            people: BTreeMap::new(),
            feeds: BTreeMap::new(),
            destinations: BTreeMap::new(),
            exports: written.exports.clone(),
            agents: BTreeMap::new(),
            review: Review {
                setting: None,
                policy_changes: false,
                quorum: no_reviewers,
                has_stated_approvals: false,
            },
            maintenance: self.maintenance(&written.maintenance)?,
            monitoring: self.monitoring(&written.monitoring)?,
            reading: self.reading(&written.reading)?,
            readers: Vec::new(),
            declared_tables: BTreeMap::new(),
            storage: self.storage(written)?,
            warehouse_group: written.storage.warehouse_group.clone(),
            rules,
            metrics,
            limited_by: None,
            table_labels: BTreeMap::new(),
            sources: BTreeMap::new(),
            digest: self.settings.digest,
        })
    }

    fn check_agent_role(&self, site: &Site, name: &Text) -> Result<()> {
        let person = site.people.get(name.get_ref());
        if person.is_some_and(|person| person.roles.contains(&Role::Agent)) {
            return Ok(());
        }
        let problem = format!("{} is not a person with the role agent", name.get_ref());
        self.refuse(name, problem, "declare them so under [people]")
    }

    /// Fails if the copy of the ledger would be written into the inbox or a destination.
    fn check_ledger_file(&self, site: &Site, monitoring: &file::Monitoring) -> Result<()> {
        if let Some(path) = &site.monitoring.ledger_file
            && let Some(written) = &monitoring.ledger_file
            && site
                .transfer_folders()
                .any(|folder| path.starts_with(folder))
        {
            let hint = "the ledger must not cross unreviewed: choose another place";
            return self.refuse(
                written,
                "this lies in the inbox or a destination".into(),
                hint,
            );
        }
        Ok(())
    }

    fn inbox(&self, inbox: &file::Inbox) -> Result<Inbox> {
        let path = match &inbox.path {
            Some(path) => self.external_path(path)?,
            None => self.layout.root().join("inbox"),
        };
        let quiet_time = self.duration(&inbox.quiet_time, Duration::from_secs(600))?;
        let scan_every = self.duration(&inbox.scan_every, Duration::from_secs(2))?;
        Ok(Inbox {
            path,
            quiet_time,
            scan_every: scan_every.max(Duration::from_millis(50)),
        })
    }

    pub fn labels(&self, written: &Spanned<file::Labels>) -> Result<LabelScheme> {
        let file::Labels {
            levels,
            preset,
            categories,
            aliases,
        } = written.get_ref();
        let mut scheme = match (levels, preset) {
            (Some(levels), None) => self.at(written, LabelScheme::new(levels, categories)),
            (None, Some(preset)) => self.at(written, LabelScheme::preset(*preset, categories)),
            _ => self.refuse(
                written,
                "[labels] needs either `levels` or `preset`".into(),
                "list the levels, lowest first, or choose a preset: tlp, uk or us",
            ),
        }?;

        for (alias, target) in aliases {
            self.at(alias, scheme.add_alias(alias.get_ref(), target))?;
        }
        Ok(scheme)
    }

    fn inspection(&self, written: &SettingsFile) -> Result<Inspection> {
        let SettingsFile {
            inspection,
            limits,
            clamav,
            ..
        } = written;
        let defaults = Inspection::default();
        Ok(Inspection {
            timeout: self.duration(&inspection.timeout, defaults.timeout)?,
            memory: self.size(&inspection.memory, defaults.memory)?,
            allow_unsandboxed: inspection.allow_unsandboxed,
            clamav: clamav
                .as_ref()
                .map(|clamav| self.layout.root().join(&clamav.config)),
            limits: Limits {
                file_size: self.size(&limits.file_size, defaults.limits.file_size)?,
                files: limits.files.map_or(defaults.limits.files, u64::from),
                expansion_ratio: limits
                    .expansion_ratio
                    .map_or(defaults.limits.expansion_ratio, u64::from),
                nesting: limits.nesting.map_or(defaults.limits.nesting, u64::from),
                record_size: self.size(&limits.record_size, defaults.limits.record_size)?,
                cell_size: self.size(&limits.cell_size, defaults.limits.cell_size)?,
                columns: limits.columns.map_or(defaults.limits.columns, u64::from),
                partitions: limits
                    .partitions
                    .map_or(defaults.limits.partitions, u64::from),
            },
        })
    }

    fn destination(
        &self,
        site: &Site,
        name: &Text,
        destination: &file::Destination,
        sources: &mut Vec<Source>,
    ) -> Result<Destination> {
        let path = self.external_path(&destination.path)?;
        if path.starts_with(&site.inbox.path) {
            let problem = "this destination lies inside the inbox".to_owned();
            return self.refuse(
                &destination.path,
                problem,
                "give it a folder of its own, such as outbox/NAME",
            );
        }

        if site
            .published_folders()
            .any(|folder| folder.starts_with(&path) || path.starts_with(folder))
        {
            let problem = "this destination overlaps a feed's `folder`".to_owned();
            let hint = "give each its own, so that nothing leaves unreviewed";
            return self.refuse(&destination.path, problem, hint);
        }
        Ok(Destination {
            name: self.name(name)?,
            path,
            label: self.label(site, &destination.label)?,
            quorum: self.quorum(
                site,
                &destination.approvals,
                2,
                &destination.reviewers,
                destination.personal_signatures,
            )?,
            max_rows: destination.max_rows,
            raw_tables: destination.raw_tables,
            files: destination.files,
            types: destination.types.clone(),
            max_size: self.size(&destination.max_size, 1 << 30)?,
            encrypt_to: self.recipients(&destination.encrypt_to, sources)?,
            retention: self.duration(&destination.retention, 2557 * DAY)?,
            expires_after: self.duration(&destination.expires_after, 30 * DAY)?,
            feed: self.name(destination.feed.as_ref().unwrap_or(name))?,
        })
    }

    /// Reads `encrypt_to`, and adds the files that it names to `sources`.
    fn recipients(
        &self,
        written: &Option<Spanned<OneOrMany>>,
        sources: &mut Vec<Source>,
    ) -> Result<Option<Recipients>> {
        let Some(written) = written else {
            return Ok(None);
        };
        if written.get_ref().items().is_empty() {
            return self.refuse(
                written,
                "`encrypt_to` names no key".into(),
                "name one, or remove it",
            );
        }
        let mut recipients = Recipients::default();
        for key in written.get_ref().items() {
            let is_inline = key.starts_with("ssh-") && key.contains(' ')
                || key.starts_with("age1") && !key.contains(['.', '/']);
            if is_inline {
                self.at(written, recipients.add(key.as_bytes()))?;
                continue;
            }
            let source = self.source(&Spanned::new(written.span(), key.clone()))?;
            let added = recipients.add(&source.content);
            self.at(written, added.map_err(|error| error.at(&source.name)))?;
            sources.push(source);
        }
        Ok(Some(recipients))
    }

    pub fn quorum(
        &self,
        site: &Site,
        approvals: &Option<Spanned<u32>>,
        default_approvals: u32,
        reviewers: &Option<Vec<Text>>,
        personal_signatures: bool,
    ) -> Result<Quorum> {
        let approvals = match approvals {
            Some(written) if *written.get_ref() == 0 => {
                return self.refuse(
                    written,
                    "nothing passes without review".into(),
                    "set approvals to 1 or more",
                );
            }
            Some(written) => *written.get_ref(),
            None => default_approvals,
        };
        let reviewers = match reviewers {
            Some(names) => Some(self.people_with_role(site, names, Role::Reviewer)?),
            None => None,
        };
        Ok(Quorum {
            approvals,
            reviewers,
            personal_signatures,
        })
    }

    pub fn people_with_role(&self, site: &Site, names: &[Text], role: Role) -> Result<Vec<String>> {
        names
            .iter()
            .map(|name| self.person_with_role(site, name, role))
            .collect()
    }

    /// Returns the name, if it is that of a person who has the role or to whom the role is lent at
    /// any time.
    fn person_with_role(&self, site: &Site, name: &Text, role: Role) -> Result<String> {
        let Some(person) = site.people.get(name.get_ref()) else {
            let hint = text::suggest(name.get_ref(), site.people.keys().map(String::as_str));
            return self.refuse(
                name,
                format!("{:?} is not under [people]", name.get_ref()),
                hint,
            );
        };

        let has_role = person.is(role) || person.lent.iter().any(|lent| lent.role == role);
        if !has_role {
            let problem = format!("{} does not have the role {role}", person.name);
            return self.refuse(
                name,
                problem,
                format!("add it to roles under [people.{}]", person.name),
            );
        }
        Ok(person.name.clone())
    }

    /// Resolves the path of the inbox, a destination or the ledger's copy. Files are removed from
    /// the first and appear in the others, so none of them may overlap the site's own folders.
    pub fn external_path(&self, written: &Text) -> Result<PathBuf> {
        // The path may not exist yet, so links are resolved one component at a time, as far as it
        // does exist.
        let mut path = PathBuf::new();
        for component in self.layout.root().join(written.get_ref()).components() {
            match component {
                Component::ParentDir => {
                    path.pop();
                }
                other => path.push(other),
            }
            path = path.canonicalize().unwrap_or(path);
        }

        let site_folders = ["state", "keys", "contracts", RULES, METRICS]
            .map(|folder| self.layout.root().join(folder));
        if site_folders
            .iter()
            .any(|folder| folder.starts_with(&path) || path.starts_with(folder))
        {
            let problem = format!("{:?} overlaps the site's own files", written.get_ref());
            return self.refuse(written, problem, "give it a folder of its own");
        }
        Ok(path)
    }

    pub fn name(&self, name: &Text) -> Result<String> {
        if text::is_plain_name(name.get_ref()) {
            return Ok(name.get_ref().clone());
        }
        let problem = format!("{:?} cannot be a name", name.get_ref());
        self.refuse(
            name,
            problem,
            "begin with a letter or digit, and go on with those and `_ - . @`",
        )
    }

    pub fn label(&self, site: &Site, label: &Text) -> Result<Label> {
        self.at(label, site.labels.parse(label.get_ref()))
    }

    /// Reads the file that a setting names.
    pub fn source(&self, path: &Text) -> Result<Source> {
        let read = (self.find)(path.get_ref());
        self.at(
            path,
            read.map_err(|error| {
                error.hint("paths in icelock.toml are relative to the site's folder")
            }),
        )
    }

    /// Resolves an optional path against the site's folder.
    pub fn optional_path(&self, written: &Option<String>) -> Option<PathBuf> {
        written.as_ref().map(|path| self.layout.root().join(path))
    }

    /// Reads a size like `64MiB`, and returns it in bytes.
    pub fn size(&self, written: &Option<Text>, default: u64) -> Result<u64> {
        let Some(written) = written else {
            return Ok(default);
        };
        match written.get_ref().parse::<bytesize::ByteSize>() {
            Ok(size) => Ok(size.as_u64()),
            Err(_) => self.refuse(
                written,
                format!("{:?} is not a size", written.get_ref()),
                "write it like \"64MiB\" or \"4GiB\"",
            ),
        }
    }

    pub fn duration(&self, written: &Option<Text>, default: Duration) -> Result<Duration> {
        const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
        let Some(written) = written else {
            return Ok(default);
        };
        match humantime::parse_duration(written.get_ref()) {
            Ok(duration) if duration <= MAX_DURATION => Ok(duration),
            _ => {
                let problem = format!("{:?} is not a length of time", written.get_ref());
                self.refuse(written, problem, "write it like \"30s\", \"10m\" or \"2h\"")
            }
        }
    }

    /// Fails with an error that points at the line of `written`.
    pub fn refuse<T, U>(
        &self,
        written: &Spanned<T>,
        problem: String,
        hint: impl Into<String>,
    ) -> Result<U> {
        self.at(written, Err(Error::invalid(problem).hint(hint)))
    }

    /// Adds the line of `written` to the error in `result`, if there is one.
    pub fn at<T, U>(&self, written: &Spanned<T>, result: Result<U>) -> Result<U> {
        result.map_err(|error| error.at(file::place(self.settings, written.span().start)))
    }
}
