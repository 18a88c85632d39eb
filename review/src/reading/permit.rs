//! Decides whether a person may read a table, and which of its columns and rows.

use arrow::datatypes::Schema;
use icelock_base::{Error, Result, text};
use icelock_contracts::RECORD_COLUMN;
use icelock_lakehouse::{OffLimits, Table};
use icelock_ledger::Session;
use icelock_site::{SETTINGS, Site, TableName};
use icelock_trust::{Label, Person, Role};

use crate::sight::{Content, Marking, Sight};
use crate::{Gate, Viewer};

/// What one person may read of one version of a table.
pub(super) struct Permit {
    pub table: Table,
    /// The label of the table's rows, apart from their classified columns.
    pub label: Label,
    pub columns: Vec<Column>,
    /// The conditions that a row must meet.
    pub filters: Vec<String>,
    /// This is set for another engine's table.
    pub off_limits: Option<OffLimits>,
}

pub(super) struct Column {
    pub name: String,
    pub field: i32,
    pub label: Label,
    pub is_masked: bool,
}

/// Returns whether the configuration lets a person read a table, or any part of it.
pub(super) fn may_read(site: &Site, person: &Person, name: &TableName) -> bool {
    let Some(label) = site.known_label_of(name) else {
        return false;
    };
    person.is(Role::Reader)
        && site.is_offered_to_readers(name)
        && person.clearance.covers(&label)
        && site.row_filters(name, &person.name).is_some()
}

/// Returns the tables that a person may read, and that have been published.
pub fn readable_tables(gate: &Gate, person: &Person) -> Result<Vec<TableName>> {
    let site = gate.site();
    let managed = site.managed_tables();
    let mut in_catalog = Vec::new();
    if !site.declared_tables.is_empty() {
        in_catalog = gate.lakehouse().names()?;
    }

    let mut session = gate.ledger().read()?;
    let mut readable = Vec::new();
    for name in site.labelled_tables() {
        if !may_read(site, person, name) {
            continue;
        }
        let is_there = if managed.contains(name) {
            is_published(&mut session, name)? && session.dropped(name)?.is_none()
        } else {
            in_catalog.contains(name)
        };
        if is_there {
            readable.push(name.clone());
        }
    }
    Ok(readable)
}

/// Returns the columns of one of a person's [`readable_tables`].
pub fn readable_schema(gate: &Gate, person: &Person, name: &TableName) -> Result<Schema> {
    Permit::load(gate, person, name)?.table.query_schema()
}

impl Permit {
    /// Fails unless the person may read the table now. A table that they may not read gives the
    /// same error as one that does not exist.
    pub fn for_reader(gate: &Gate, person: &Person, name: &TableName) -> Result<Self> {
        let permit = Self::load(gate, person, name)?;
        require_open(&mut gate.ledger().read()?, name)?;
        Ok(permit)
    }

    /// Makes the permit of a delivery's reviewer. `marking_of` gives each column's marking.
    pub fn for_reviewer(
        gate: &Gate,
        person: &Person,
        table: Table,
        marking_of: impl Fn(&str) -> Marking,
    ) -> Self {
        Self::new(gate, person, table, Vec::new(), marking_of)
    }

    pub fn masked(&self) -> Vec<String> {
        let masked = self.columns.iter().filter(|column| column.is_masked);
        masked.map(|column| column.name.clone()).collect()
    }

    fn load(gate: &Gate, person: &Person, name: &TableName) -> Result<Self> {
        let site = gate.site();
        let filters = require_may_read(site, person, name)?;

        let lakehouse = gate.lakehouse();
        let managed = site.managed_tables();
        let mut off_limits = None;
        let table = if managed.contains(name) {
            if !is_published(&mut gate.ledger().read()?, name)? {
                return Err(unknown_table(name));
            }
            lakehouse.find_as_recorded(name, gate.ledger())?
        } else {
            off_limits = Some(lakehouse.off_limits(managed)?);
            lakehouse.find_anywhere(name)?
        };
        let table = table.ok_or_else(|| unknown_table(name))?;

        let of_table = table_marking(site, &table);
        if !Sight::new(site, Viewer::Person(person)).may_see(&of_table) {
            return Err(unknown_table(name));
        }
        let feeds = &gate.configuration.feeds;
        let marking_of = |column: &str| {
            of_table
                .clone()
                .join_stored_labels(&site.labels, feeds.labels_of(name, column))
        };
        Ok(Self {
            off_limits,
            ..Self::new(gate, person, table, filters, marking_of)
        })
    }

    fn new(
        gate: &Gate,
        person: &Person,
        table: Table,
        filters: Vec<String>,
        marking_of: impl Fn(&str) -> Marking,
    ) -> Self {
        let site = gate.site();
        let sight = Sight::new(site, Viewer::Person(person));
        let label_of = |marking: &Marking| {
            marking
                .label()
                .cloned()
                .unwrap_or_else(|| site.labels.top())
        };

        // The table's own record counts too, since it may have been altered a moment ago.
        let classified = table.classified();
        let mut columns = Vec::new();
        for name in table.columns() {
            let marking = marking_of(&name).join_stored_labels(&site.labels, classified.get(&name));
            // The gaps between record numbers would count the rows that a filter hides.
            let counts_hidden_rows = name == RECORD_COLUMN && !filters.is_empty();
            columns.push(Column {
                field: table.field_id(&name).unwrap_or_default(),
                label: label_of(&marking),
                is_masked: counts_hidden_rows || !sight.may_see(&marking),
                name,
            });
        }
        let label = label_of(&table_marking(site, &table));
        Self {
            table,
            label,
            columns,
            filters,
            off_limits: None,
        }
    }
}

/// Returns the person's row filters. Fails unless the configuration lets them read the table.
pub(super) fn require_may_read(
    site: &Site,
    person: &Person,
    name: &TableName,
) -> Result<Vec<String>> {
    require_reader(person)?;
    match site.row_filters(name, &person.name) {
        Some(filters) if may_read(site, person, name) => {
            Ok(filters.into_iter().map(str::to_owned).collect())
        }
        _ => Err(unknown_table(name)),
    }
}

pub(super) fn require_reader(person: &Person) -> Result<()> {
    if person.is(Role::Reader) {
        return Ok(());
    }
    let hint = if person.is(Role::Reviewer) {
        "to query a delivery that you review, name it with --request"
    } else {
        "have that role given to you in icelock.toml"
    };
    Err(Error::refused(format!("{} does not have the role reader", person.name)).hint(hint))
}

/// Fails if a table is dropped, or some of its rows may have to go.
pub(super) fn require_open(session: &mut Session<'_>, name: &TableName) -> Result<()> {
    session.require_not_dropped(name)?;
    match session.open_purge(name)? {
        Some(change) => Err(Error::refused(format!(
            "rows of {name} may have to be deleted, so no one reads it for now"
        ))
        .hint(format!(
            "try again once {change} is decided and carried out"
        ))),
        None => Ok(()),
    }
}

pub(super) fn table_marking(site: &Site, table: &Table) -> Marking {
    Marking::of(site.label_of_table(&table.name))
        .join_stored_labels(&site.labels, table.label())
        .containing(Content::Values)
}

pub(super) fn unknown_table(name: &impl ToString) -> Error {
    let name = text::clipped(&name.to_string());
    Error::unknown(format!(
        "there is no published table {name} that you may read"
    ))
    .hint("`icelock table list` shows yours")
}

fn is_published(session: &mut Session<'_>, name: &TableName) -> Result<bool> {
    let has_main = session
        .last_commit(name)?
        .is_some_and(|commit| commit.main.is_some());
    Ok(has_main && !session.is_deleted(name)?)
}

/// Fails if a row filter does not fit the columns that its feed's contract gives the table.
pub(crate) fn validate_row_filters(
    changer: &icelock_changes::Changer<'_>,
    site: &Site,
) -> Result<()> {
    // While an edit awaits review, the filters of both versions apply. Each was validated with its
    // own version.
    if site.limited_by.is_some() {
        return Ok(());
    }
    for (name, list) in &site.readers {
        for (person, filter) in list {
            if let Some(filter) = filter
                && site.feeds_of(name).next().is_some()
            {
                let place = format!("{SETTINGS}: the row filter of {person} in {name}");
                validate_row_filter(changer, name, filter).map_err(|error| error.at(place))?;
            }
        }
    }
    Ok(())
}

fn validate_row_filter(
    changer: &icelock_changes::Changer<'_>,
    name: &TableName,
    filter: &str,
) -> Result<()> {
    let designed = changer.landing.table_as_designed(name)?;
    let columns = designed
        .columns_of_row_filter(filter)
        .map_err(|error| error.hint("write `where` as a SQL condition on that table's columns"))?;

    // A filter knows a column by its name. If that passed to another column, the filter would admit
    // other rows, and no reviewer would be told.
    let present = changer.landing.lakehouse.find(name)?;
    for column in columns {
        let field_today = present.as_ref().and_then(|table| table.field_id(&column));
        if field_today.is_some_and(|field| Some(field) != designed.field_id(&column)) {
            return Err(Error::invalid(format!(
                "it reads {column}, and the contract gives that name to another column"
            ))
            .hint(
                "first rename or drop the old column, and correct the filter; add the new one \
                 once that is approved",
            ));
        }
    }
    Ok(())
}
