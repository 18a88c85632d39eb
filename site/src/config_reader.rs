//! Turns the values of `icelock.toml` into typed ones, and gives each error its line.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use icelock_trust::{Error, Label, LabelScheme, Result, Role, text};
use toml::Spanned;

use crate::layout::{METRICS, RULES, SETTINGS};
use crate::settings_file::{self as file, SettingsFile, Text};
use crate::sources::{read_folder, read_rules};
use crate::upkeep::DAY;
use crate::{
    Destination, Feed, FileFormat, Inbox, Inspection, Layout, Limits, Mode, Quorum, Review, Site, Source, Storage,
    TableName,
};

impl Site {
    pub fn load(layout: &Layout) -> Result<Self> {
        let (root, metrics) = (layout.root(), Path::new(METRICS));
        let folders = (read_rules(root, Path::new(RULES))?, read_folder(root, metrics, &["yaml", "yml"])?);
        Self::read(layout, &|name| Source::read(root, Path::new(name)), folders)
    }

    /// An earlier version, from all the files that it was made of.
    pub fn from_sources(layout: &Layout, sources: &[Source]) -> Result<Self> {
        let find = |name: &str| {
            let found = sources.iter().find(|source| source.name == name);
            found.cloned().ok_or_else(|| Error::fault(format!("the recorded configuration lacks {name}")))
        };
        let under =
            |folder| sources.iter().filter(|source| Path::new(&source.name).starts_with(folder)).cloned().collect();
        Self::read(layout, &find, (under(RULES), under(METRICS)))
    }

    fn read(layout: &Layout, find: Find<'_>, (rules, metrics): (Vec<Source>, Vec<Source>)) -> Result<Self> {
        let settings = find(SETTINGS)?;
        let written = SettingsFile::parse(&settings)?;
        let reader = Reader { layout, settings: &settings, find };
        let no_one = Quorum { approvals: 1, reviewers: Some(Vec::new()), personal_signatures: false };
        let mut site = Self {
            layout: layout.clone(),
            name: written.name.clone(),
            labels: reader.labels(&written.labels)?,
            inbox: reader.inbox(&written.inbox)?,
            inspection: reader.inspection(&written)?,
            console: reader.console(&written.console)?,
            people: BTreeMap::new(),
            feeds: BTreeMap::new(),
            destinations: BTreeMap::new(),
            exports: written.exports.clone(),
            agents: BTreeMap::new(),
            review: Review { setting: None, policy_changes: false, quorum: no_one, has_stated_approvals: false },
            maintenance: reader.maintenance(&written.maintenance)?,
            monitoring: reader.monitoring(&written.monitoring)?,
            storage: reader.storage(&written)?,
            warehouse_group: written.storage.warehouse_group.clone(),
            rules,
            metrics,
            limited_by: None,
            table_labels: BTreeMap::new(),
            sources: BTreeMap::new(),
            digest: settings.digest,
        };
        let mut sources = vec![settings.clone()];
        for (name, person) in &written.people {
            let person = reader.person(&site, name, person, &mut sources)?;
            site.people.insert(person.name.clone(), person);
        }
        site.review = reader.review(&site, &written.review)?;
        for (name, feed) in &written.feeds {
            let feed = reader.feed(&site, name, feed)?;
            sources.push(feed.contract.clone());
            site.feeds.insert(feed.name.clone(), feed);
        }
        for (name, destination) in &written.destinations {
            let destination = reader.destination(&site, name, destination)?;
            site.destinations.insert(destination.name.clone(), destination);
        }
        for (name, agent) in &written.agents {
            if !site.people.get(name.get_ref()).is_some_and(|person| person.roles.contains(&Role::Agent)) {
                return reader.refuse(
                    name,
                    format!("{} is not a person with the role agent", name.get_ref()),
                    "declare them so under [people]",
                );
            }
            site.agents.insert(name.get_ref().clone(), agent.clone());
        }
        if let Some((path, at)) = site.monitoring.ledger_file.as_ref().zip(written.monitoring.ledger_file.as_ref())
            && site.doors().any(|door| path.starts_with(door))
        {
            return reader.refuse(
                at,
                "this lies in the inbox or a destination".into(),
                "the ledger must not cross unreviewed: choose another place",
            );
        }
        sources.extend(site.rules.iter().chain(&site.metrics).cloned());
        site.sources = sources.into_iter().map(|source| (source.name.clone(), source)).collect();
        site.digest = site.written_digest();
        Ok(site)
    }
}

impl Storage {
    pub(crate) fn read(layout: &Layout) -> Result<Self> {
        let find = |name: &str| Source::read(layout.root(), Path::new(name));
        let settings = find(SETTINGS)?;
        Reader { layout, settings: &settings, find: &find }.storage(&SettingsFile::parse(&settings)?)
    }
}

pub(crate) type Find<'a> = &'a dyn Fn(&str) -> Result<Source>;

pub(crate) struct Reader<'a> {
    pub find: Find<'a>,
    pub layout: &'a Layout,
    pub settings: &'a Source,
}

impl Reader<'_> {
    fn inbox(&self, inbox: &file::Inbox) -> Result<Inbox> {
        let path = match &inbox.path {
            Some(path) => self.door(path)?,
            None => self.layout.root().join("inbox"),
        };
        Ok(Inbox {
            path,
            quiet_time: self.duration(&inbox.quiet_time, Duration::from_secs(600))?,
            scan_every: self.duration(&inbox.scan_every, Duration::from_secs(2))?.max(Duration::from_millis(50)),
        })
    }

    pub fn labels(&self, written: &Spanned<file::Labels>) -> Result<LabelScheme> {
        let file::Labels { levels, preset, categories, aliases } = written.get_ref();
        let mut scheme = match (levels, preset) {
            (Some(levels), None) => self.at(written, LabelScheme::new(levels, categories)),
            (None, Some(preset)) => self.at(written, LabelScheme::preset(*preset, categories)),
            _ => self.refuse(
                written,
                "[labels] needs either `levels` or `preset`".into(),
                "list the levels, lowest first, or choose a preset: tlp, uk or us",
            ),
        }?;
        aliases.iter().try_for_each(|(alias, meant)| self.at(alias, scheme.add_alias(alias.get_ref(), meant)))?;
        Ok(scheme)
    }

    fn inspection(&self, SettingsFile { inspection, limits, clamav, .. }: &SettingsFile) -> Result<Inspection> {
        let Inspection { timeout, memory, limits: usual, .. } = Inspection::default();
        Ok(Inspection {
            timeout: self.duration(&inspection.timeout, timeout)?,
            memory: self.size(&inspection.memory, memory)?,
            allow_unsandboxed: inspection.allow_unsandboxed,
            clamav: clamav.as_ref().map(|clamav| self.layout.root().join(&clamav.config)),
            limits: Limits {
                file_size: self.size(&limits.file_size, usual.file_size)?,
                files: limits.files.map_or(usual.files, u64::from),
                expansion_ratio: limits.expansion_ratio.map_or(usual.expansion_ratio, u64::from),
                nesting: limits.nesting.map_or(usual.nesting, u64::from),
                record_size: self.size(&limits.record_size, usual.record_size)?,
                cell_size: self.size(&limits.cell_size, usual.cell_size)?,
                columns: limits.columns.map_or(usual.columns, u64::from),
                partitions: limits.partitions.map_or(usual.partitions, u64::from),
            },
        })
    }

    fn feed(&self, site: &Site, name: &Text, feed: &file::Feed) -> Result<Feed> {
        let table: TableName = self.at(&feed.table, feed.table.get_ref().parse())?;
        let label = self.label(site, &feed.label)?;
        if let Some(other) = site.feeds_of(&table).find(|other| other.label != label) {
            let problem = format!("the feed {} gives {table} the label {}", other.name, other.label);
            return self.refuse(&feed.label, problem, "feeds that share a table must have the same label");
        }
        if feed.signers.get_ref().is_empty() {
            return self.refuse(&feed.signers, "a feed needs a signer".into(), "name at least one operator");
        }
        if let Some(mode) = &feed.mode
            && *mode.get_ref() == Mode::ReplacePartitions
            && feed.partition_by.is_empty()
        {
            return self.refuse(
                mode,
                "this feed has no partitions to replace".into(),
                "set partition_by, or use the mode replace",
            );
        }
        let partition_by = feed.partition_by.iter().map(|field| self.at(field, field.get_ref().parse()));
        Ok(Feed {
            name: self.name(name)?,
            contract: self.source(&feed.contract)?,
            object: feed.object.clone(),
            label_column: feed.label_column.clone(),
            default_label: feed.default_label.as_ref().map(|label| self.label(site, label)).transpose()?,
            signers: self.people(site, feed.signers.get_ref(), Role::Operator)?,
            quorum: self.quorum(site, &feed.approvals, 1, &feed.reviewers, feed.personal_signatures)?,
            partition_by: partition_by.collect::<Result<_>>()?,
            mode: feed.mode.as_ref().map_or(Mode::Append, |mode| *mode.get_ref()),
            warn_removed: feed.warn_removed.unwrap_or(10),
            allow_repeats: feed.allow_repeats,
            layer: feed.layer.as_ref().map_or(Ok("bronze".to_owned()), |layer| self.name(layer))?,
            watermark: feed.watermark.clone(),
            formats: feed.formats.clone().unwrap_or(FileFormat::ALL.to_vec()),
            table,
            label,
        })
    }

    fn destination(&self, site: &Site, name: &Text, destination: &file::Destination) -> Result<Destination> {
        let path = self.door(&destination.path)?;
        if path.starts_with(&site.inbox.path) {
            let problem = "this destination lies inside the inbox".to_owned();
            return self.refuse(&destination.path, problem, "give it a folder of its own, such as outbox/NAME");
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
            retention: self.duration(&destination.retention, 2557 * DAY)?,
            expires_after: self.duration(&destination.expires_after, 30 * DAY)?,
            feed: self.name(destination.feed.as_ref().unwrap_or(name))?,
        })
    }

    pub fn quorum(
        &self,
        site: &Site,
        approvals: &Option<Spanned<u32>>,
        default: u32,
        reviewers: &Option<Vec<Text>>,
        personal_signatures: bool,
    ) -> Result<Quorum> {
        if let Some(none) = approvals.as_ref().filter(|approvals| *approvals.get_ref() == 0) {
            return self.refuse(none, "nothing passes without review".into(), "set approvals to 1 or more");
        }
        Ok(Quorum {
            personal_signatures,
            approvals: approvals.as_ref().map_or(default, |approvals| *approvals.get_ref()),
            reviewers: reviewers.as_ref().map(|names| self.people(site, names, Role::Reviewer)).transpose()?,
        })
    }

    fn people(&self, site: &Site, names: &[Text], role: Role) -> Result<Vec<String>> {
        let one = |name: &Text| match site.people.get(name.get_ref()) {
            Some(person) if person.is(role) || person.lent.iter().any(|lent| lent.role == role) => {
                Ok(person.name.clone())
            }
            Some(person) => {
                let problem = format!("{} does not have the role {role}", person.name);
                self.refuse(name, problem, format!("add it to roles under [people.{}]", person.name))
            }
            None => {
                let hint = text::suggest(name.get_ref(), site.people.keys().map(String::as_str));
                self.refuse(name, format!("{:?} is not under [people]", name.get_ref()), hint)
            }
        };
        names.iter().map(one).collect()
    }

    /// The inbox or a destination. Files leave the one and appear in the other, so neither may overlap our own.
    pub fn door(&self, written: &Text) -> Result<PathBuf> {
        let mut path = PathBuf::new();
        for component in self.layout.root().join(written.get_ref()).components() {
            match component {
                Component::ParentDir => drop(path.pop()),
                other => path.push(other),
            }
            path = path.canonicalize().unwrap_or(path);
        }
        let own = ["state", "keys", "contracts", RULES, METRICS].map(|folder| self.layout.root().join(folder));
        if own.iter().any(|own| own.starts_with(&path) || path.starts_with(own)) {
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
        self.refuse(name, problem, "begin with a letter or digit, and go on with those and `_ - . @`")
    }

    pub fn label(&self, site: &Site, label: &Text) -> Result<Label> {
        self.at(label, site.labels.parse(label.get_ref()))
    }

    pub fn source(&self, path: &Text) -> Result<Source> {
        let read = (self.find)(path.get_ref());
        self.at(path, read.map_err(|error| error.hint("paths in icelock.toml are relative to the site's folder")))
    }

    pub fn size(&self, written: &Option<Text>, default: u64) -> Result<u64> {
        let Some(written) = written else { return Ok(default) };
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
        const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
        let Some(written) = written else { return Ok(default) };
        match humantime::parse_duration(written.get_ref()) {
            Ok(duration) if duration <= LONGEST => Ok(duration),
            _ => {
                let problem = format!("{:?} is not a length of time", written.get_ref());
                self.refuse(written, problem, "write it like \"30s\", \"10m\" or \"2h\"")
            }
        }
    }

    pub fn refuse<T, U>(&self, written: &Spanned<T>, problem: String, hint: impl Into<String>) -> Result<U> {
        self.at(written, Err(Error::invalid(problem).hint(hint)))
    }

    pub fn at<T, U>(&self, written: &Spanned<T>, result: Result<U>) -> Result<U> {
        result.map_err(|error| error.at(file::place(self.settings, written.span().start)))
    }
}
