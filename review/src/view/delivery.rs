//! The parts of a request's view that only a delivery has.

use icelock_base::Result;
use icelock_exporter::Sheet;
use icelock_ledger::{Effect, ImportDossier, Session, State};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::files::file_set_view;
use super::profile::profile_view;
use super::request::Depth;
use super::{Details, ProfileView};
use crate::Gate;
use crate::reading::may_fetch;
use crate::sight::{Contents, Sight};

/// What a request brings to one of its several tables.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TablePart {
    pub table: TableName,
    /// The number of rows that were not set aside.
    pub rows: Option<u64>,
    pub rejected_rows: Option<u64>,
    pub effect: Option<Effect>,
    /// The snapshot of the table's main that the request became.
    pub snapshot: Option<i64>,
    /// The number of rows on the table's main today. Lists leave this out, as they do `profile` and
    /// `difference`.
    pub table_rows: Option<u64>,
    pub profile: Option<ProfileView>,
    pub difference: Option<Sheet>,
}

/// A row that was set aside. Its values are only in the delivered file.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RejectedRowView {
    pub table: Option<TableName>,
    pub file: String,
    /// The line, or the row of a file that has no lines.
    pub line: Option<u64>,
    pub reasons: Vec<String>,
}

impl TablePart {
    pub(super) fn named(table: &TableName, snapshot: Option<i64>) -> Self {
        Self {
            table: table.clone(),
            rows: None,
            rejected_rows: None,
            effect: None,
            snapshot,
            table_rows: None,
            profile: None,
            difference: None,
        }
    }
}

impl RejectedRowView {
    /// Returns the file and the line, such as `a.csv:12`.
    pub fn place(&self) -> String {
        match self.line {
            Some(line) => format!("{}:{line}", self.file),
            None => self.file.clone(),
        }
    }
}

pub(super) fn add_delivery(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    import: &ImportDossier,
    depth: Depth,
    details: &mut Details,
) -> Result<()> {
    let request = &contents.request;
    details.rows = import.total_rows();
    details.rejected_rows = Some(import.rejected_rows());
    details.delivered_rows = details.rows.map(|rows| rows + import.rejected_rows());
    details.label.clone_from(&import.label);
    details.files = import
        .files
        .iter()
        .map(|file| contents.file(sight, file))
        .collect();
    details.contract.clone_from(&import.contract);
    details
        .transferred_from
        .clone_from(&import.transferred_from);

    details.waivers = if request.state == State::Quarantined {
        let files = Vec::from_iter(import.files.iter().map(|file| file.digest));
        session.waived(gate.site(), request, &files)?
    } else {
        import.waivers.clone()
    };

    let has_branch = matches!(request.state, State::Pending | State::Approved);
    if has_branch && let Some(staging) = &import.staging {
        details.branch.clone_from(&staging.branch);
    }

    if let Some(set) = &import.file_set {
        details.file_count = Some(set.files.len() as u64);
        if depth == Depth::Whole {
            details.file_set = file_set_view(gate, session, sight, contents, set)?;
            details.can_fetch = may_fetch(gate, session, sight.viewer, request.id);
        }
    }

    let mut shows_values = depth == Depth::Whole && request.concealed_by().is_none();
    shows_values = shows_values
        && match &import.profile {
            Some(annex) => !session.is_erased(annex)?,
            None => false,
        };
    if details.tables.is_empty() {
        details.effect.clone_from(&import.effect);
        if shows_values {
            details.difference = contents.difference(sight, session)?;
            details.profile = Some(profile_view(
                gate,
                session,
                sight,
                std::slice::from_ref(contents),
            )?);
            details.rejected = contents.rejected_rows(sight, session)?;
        }
        return Ok(());
    }

    for (part, own) in details.tables.iter_mut().zip(import.parts()) {
        part.rows = own.rows;
        part.rejected_rows = Some(
            own.rejections
                .as_ref()
                .map_or(0, |rejections| rejections.rows),
        );
        part.effect.clone_from(&own.effect);
        if shows_values && own.has_files() {
            let contents = gate.contents(session, &request.for_table(&part.table))?;
            part.difference = contents.difference(sight, session)?;
            part.profile = Some(profile_view(
                gate,
                session,
                sight,
                std::slice::from_ref(&contents),
            )?);
            details
                .rejected
                .extend(contents.rejected_rows(sight, session)?);
        }
    }
    Ok(())
}
