//! Reads the `[feeds]` of `icelock.toml`.

use icelock_base::{Result, text};
use icelock_trust::{Label, Role};
use toml::Spanned;

use super::{Feed, FeedKind, FeedTable, FileFeed, Mode, RejectionLimit};
use crate::config_reader::Reader;
use crate::settings_file::{self as file, Text};
use crate::{FileFormat, PartitionField, Site, TableName};

impl Reader<'_> {
    /// Reads one feed. `site` has the people, and the feeds that were read before.
    pub(crate) fn feed(&self, site: &Site, name: &Text, feed: &file::Feed) -> Result<Feed> {
        let files = self.file_feed(site, name, feed)?;
        let (contract, tables) = match (&files, &feed.contract) {
            (Some(_), _) => (
                FileFeed::listing_contract(),
                vec![self.listing_table(name, feed)?],
            ),
            (None, Some(path)) => (self.source(path)?, self.feed_tables(name, feed)?),
            (None, None) => {
                let problem = "this section needs the key `contract`".to_owned();
                return self.refuse(name, problem, "add it, or set `kind = \"files\"`");
            }
        };
        let label = self.label(site, &feed.label)?;
        self.check_shared_tables(site, feed, &tables, &label)?;

        let default_label = match &feed.default_label {
            Some(written) => Some(self.label(site, written)?),
            None => None,
        };
        let name_pattern = match &feed.name_pattern {
            Some(written) => Some(self.at(written, written.get_ref().parse())?),
            None => None,
        };
        let max_rejected_rows = match &feed.max_rejected_rows {
            Some(written) => self.at(written, RejectionLimit::parse(written.get_ref()))?,
            None => RejectionLimit::NONE,
        };
        let layer = match &feed.layer {
            Some(written) => self.name(written)?,
            None => "bronze".to_owned(),
        };
        Ok(Feed {
            name: self.name(name)?,
            contract,
            files,
            tables,
            label,
            default_label,
            signers: self.signers(site, name, feed)?,
            name_pattern,
            unsigned_folder: self.unsigned_folder(site, feed)?,
            quorum: self.quorum(
                site,
                &feed.approvals,
                1,
                &feed.reviewers,
                feed.personal_signatures,
            )?,
            formats: feed.formats.clone().unwrap_or(FileFormat::ALL.to_vec()),
            max_rejected_rows,
            warn_removed: feed.warn_removed.unwrap_or(10),
            // An earlier version of a program or a model may well be sent again.
            allow_repeats: feed.allow_repeats || feed.kind == Some(FeedKind::Files),
            layer,
        })
    }

    fn signers(&self, site: &Site, name: &Text, feed: &file::Feed) -> Result<Vec<String>> {
        let names: &[Text] = feed.signers.as_ref().map_or(&[], |names| names.get_ref());
        if names.is_empty() && feed.unsigned_folder.is_none() {
            let span = feed.signers.as_ref().map_or(name.span(), Spanned::span);
            let hint = "name at least one operator in `signers`";
            return self.refuse(
                &Spanned::new(span, ()),
                "a feed needs a signer".into(),
                hint,
            );
        }
        self.people_with_role(site, names, Role::Operator)
    }

    fn unsigned_folder(&self, site: &Site, feed: &file::Feed) -> Result<Option<String>> {
        let Some(written) = &feed.unsigned_folder else {
            return Ok(None);
        };
        let folder = written.get_ref();
        if !text::is_plain_name(folder) {
            let problem = format!("{folder:?} is not the name of a folder in the inbox");
            return self.refuse(written, problem, "write only its name, such as \"legacy\"");
        }
        if let Some(other) = site
            .feeds
            .values()
            .find(|other| other.unsigned_folder.as_ref() == Some(folder))
        {
            let problem = format!("the feed {} has the same unsigned_folder", other.name);
            return self.refuse(written, problem, "give each feed its own");
        }
        if feed.default_label.is_none() {
            let problem = "an unsigned delivery states no label".to_owned();
            return self.refuse(written, problem, "give the feed a `default_label`");
        }
        Ok(Some(folder.clone()))
    }

    /// Reads either `table` or `tables`.
    fn feed_tables(&self, name: &Text, feed: &file::Feed) -> Result<Vec<FeedTable>> {
        let several = match (&feed.table, &feed.tables) {
            (Some(table), None) => {
                let only = file::FeedTable {
                    partition_by: feed.partition_by.clone(),
                    watermark: feed.watermark.clone(),
                    ..file::FeedTable::named(table.clone())
                };
                return Ok(vec![self.feed_table(feed, feed.object.clone(), &only)?]);
            }
            (None, Some(several)) if !several.get_ref().is_empty() => several,
            _ => {
                let hint = "write `table = \"namespace.table\"`, or `tables = { OBJECT = \
                            \"namespace.table\" }` for several";
                return self.refuse(name, "a feed needs either `table` or `tables`".into(), hint);
            }
        };
        if feed.object.is_some() || !feed.partition_by.is_empty() || feed.watermark.is_some() {
            let problem = "`object`, `partition_by` and `watermark` are for one table".to_owned();
            let hint = "put them into its entry, like `tables = { OBJECT = { table = \
                        \"namespace.table\", partition_by = [\"COLUMN\"] } }`";
            return self.refuse(several, problem, hint);
        }

        let mut tables = Vec::<FeedTable>::new();
        for (object, entry) in several.get_ref() {
            let written = match entry.get_ref() {
                file::TableEntry::Name(table) => {
                    &file::FeedTable::named(Spanned::new(entry.span(), table.clone()))
                }
                file::TableEntry::Settings(settings) => &**settings,
            };
            let table = self.feed_table(feed, Some(object.clone()), written)?;
            if tables.iter().any(|other| other.name == table.name) {
                let problem = format!("two objects go into {}", table.name);
                return self.refuse(entry, problem, "give each a table of its own");
            }
            tables.push(table);
        }
        tables.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(tables)
    }

    /// Reads one table's settings. Those that it does not state are the feed's.
    fn feed_table(
        &self,
        feed: &file::Feed,
        object: Option<String>,
        written: &file::FeedTable,
    ) -> Result<FeedTable> {
        let name: TableName = self.at(&written.table, written.table.get_ref().parse())?;
        let mut partition_by = Vec::new();
        for field in &written.partition_by {
            partition_by.push(self.at(field, field.get_ref().parse::<PartitionField>())?);
        }

        let written_mode = written.mode.as_ref().or(feed.mode.as_ref());
        let mode = written_mode.map_or(Mode::Append, |mode| *mode.get_ref());
        if let Some(written_mode) = written_mode
            && mode == Mode::ReplacePartitions
            && partition_by.is_empty()
        {
            let hint = "set partition_by, or use the mode replace";
            return self.refuse(
                written_mode,
                "this feed has no partitions to replace".into(),
                hint,
            );
        }

        // A table with a mode of its own does not take over the settings of the feed's mode.
        let takes_feeds = written.mode.is_none() || mode == Mode::Upsert;
        let for_upserts = |own: &Option<Text>, feeds: &Option<Text>| match own
            .as_ref()
            .or(feeds.as_ref().filter(|_| takes_feeds))
        {
            Some(setting) if mode != Mode::Upsert => {
                let problem = "`delete_when` and `order_by` are for upserts".to_owned();
                self.refuse(setting, problem, "set `mode = \"upsert\"`")
            }
            setting => Ok(setting.map(|setting| setting.get_ref().clone())),
        };
        let format_version = match written
            .format_version
            .as_ref()
            .or(feed.format_version.as_ref())
        {
            None => 2,
            Some(version) if matches!(version.get_ref(), 2 | 3) => *version.get_ref() as u8,
            Some(version) => {
                let problem = "this is not a version of Iceberg's format that icelock writes";
                return self.refuse(version, problem.to_owned(), "write 2 or 3");
            }
        };

        Ok(FeedTable {
            name,
            object,
            mode,
            partition_by,
            label_column: written.label_column.clone().or(feed.label_column.clone()),
            watermark: written.watermark.clone(),
            delete_when: for_upserts(&written.delete_when, &feed.delete_when)?,
            order_by: for_upserts(&written.order_by, &feed.order_by)?,
            format_version,
            uses_delete_files: written.delete_files.or(feed.delete_files).unwrap_or(true),
            is_optional: written.optional,
        })
    }

    /// Fails if a feed that was read before gives one of these tables another label, or
    /// if it is a list of files.
    fn check_shared_tables(
        &self,
        site: &Site,
        feed: &file::Feed,
        tables: &[FeedTable],
        label: &Label,
    ) -> Result<()> {
        for FeedTable { name, .. } in tables {
            let is_files = feed.kind == Some(FeedKind::Files);
            if let Some(other) = site
                .feeds_of(name)
                .find(|other| is_files || other.files.is_some())
            {
                let problem = format!("the feed {} fills {name} too", other.name);
                let hint = "give a feed of files a `table` of its own";
                return self.refuse(&feed.label, problem, hint);
            }
            if let Some(other) = site.feeds_of(name).find(|other| other.label != *label) {
                let problem = format!(
                    "the feed {} gives {name} the label {}",
                    other.name, other.label
                );
                let hint = "feeds that share a table must have the same label";
                return self.refuse(&feed.label, problem, hint);
            }
        }
        Ok(())
    }
}
