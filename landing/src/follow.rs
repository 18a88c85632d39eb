//! Following another site's table: whether an update is the one that this site's copy needs next.

use icelock_base::{Check, Error, Finding, Result, text};
use icelock_lakehouse::{SenderRows, Table, Transfer, Update, Written};
use icelock_ledger::{Action, ImportDossier, Kind, Request, RequestFilter, RequestId, State};
use icelock_trust::TABLE_SUFFIX;

use crate::Landing;
use crate::admission::LIVE_STATES;

/// How an update fits onto main.
pub enum Succession {
    Checked(Vec<Finding>),
    /// It lacks rows that this earlier transfer, which is not published yet, may bring.
    Follows(RequestId),
}

impl Landing<'_> {
    /// Compares an update with the table's other transfers, and the sender's rows with main's.
    pub(crate) fn check_succession(
        &self,
        request: &Request,
        table: &Table,
        update: &Update,
        delivered: &Written,
        blocked_rows: u64,
    ) -> Result<Succession> {
        let fail = |problem: String, hint: &str| {
            Ok(Succession::Checked(vec![
                Finding::error(Check::Sequence, problem).hint(hint),
            ]))
        };
        let mut unpublished = None;
        let mut erased_rows = blocked_rows;
        for (other, import) in self.other_transfers(request, table)? {
            erased_rows += import
                .transfer
                .as_ref()
                .map_or(0, |transfer| transfer.blocked_rows);
            let site = import.transferred_from.unwrap_or_default();
            let is_same_table = import
                .transfer
                .is_none_or(|transfer| transfer.table == update.table);
            if site != update.site || !is_same_table {
                let problem = format!(
                    "it updates {} of {}, and {} came from another table, with {}",
                    update.table, update.site, table.name, other.id
                );
                return fail(
                    problem,
                    "have each table sent through a destination and a feed of its own",
                );
            }
            match (other.state, other.sequence() < request.sequence()) {
                (State::Published, false) => {
                    return fail(
                        format!(
                            "{} has brought a later state of the table already",
                            other.id
                        ),
                        "nothing is lost without this one",
                    );
                }
                (State::Pending | State::Approved, true) => unpublished = Some(other.id),
                _ => {}
            }
        }

        let Some(missing) = table.count_missing(&update.sender_rows(), delivered)? else {
            return fail(
                "its rows are not those that its description lists".to_owned(),
                "have the release sent again, whole and unchanged",
            );
        };
        if missing == 0 {
            return Ok(Succession::Checked(Vec::new()));
        }
        if let Some(earlier) = unpublished {
            return Ok(Succession::Follows(earlier));
        }
        let problem = format!(
            "{} of {} at {} would be missing here",
            text::counted(missing, "row"),
            update.table,
            update.site
        );
        let mut session = self.ledger.read()?;
        for erasure in session.changes(Action::Erase, Some(&table.name))? {
            if erasure.state == State::Published {
                erased_rows += session
                    .dossier(&erasure)?
                    .change()
                    .and_then(|change| change.rows)
                    .unwrap_or(0);
            }
        }
        if missing <= erased_rows {
            let hint = format!(
                "{} were erased or blocked at this site",
                text::thousands(erased_rows)
            );
            return Ok(Succession::Checked(vec![
                Finding::warning(Check::Sequence, problem).hint(hint),
            ]));
        }
        fail(
            problem,
            "publish the transfers before it and run `icelock recheck`, or have the sender run `icelock table export --all-rows`",
        )
    }

    /// Does the same just before an update is published. It fails while the update has to wait.
    pub(crate) fn recheck_succession(
        &self,
        request: &Request,
        table: &Table,
        import: &ImportDossier,
        delivered: &Written,
    ) -> Result<Vec<Finding>> {
        let Some(update) = self.update_of(import)? else {
            return Ok(Vec::new());
        };
        let blocked_rows = import
            .transfer
            .as_ref()
            .map_or(0, |transfer| transfer.blocked_rows);
        match self.check_succession(request, table, &update, delivered, blocked_rows)? {
            Succession::Checked(findings) => Ok(findings),
            Succession::Follows(earlier) => Err(Error::refused(format!(
                "{} needs the rows of {earlier}, which is not published yet",
                request.id
            ))
            .hint(format!("decide {earlier}, and this one follows by itself"))),
        }
    }

    /// Returns the rows on the sender's main, if a delivery is an update.
    pub fn sender_rows(&self, import: &ImportDossier) -> Result<Option<SenderRows>> {
        Ok(self.update_of(import)?.map(|update| update.sender_rows()))
    }

    fn update_of(&self, import: &ImportDossier) -> Result<Option<Update>> {
        let description = import
            .files
            .iter()
            .find(|file| file.name.ends_with(TABLE_SUFFIX));
        let Some(description) = description.filter(|_| import.is_update()) else {
            return Ok(None);
        };
        match Transfer::parse(&self.vault.read(&description.digest)?)? {
            Transfer::Update(update) => Ok(Some(update)),
            Transfer::Whole(_) => Ok(None),
        }
    }

    /// Returns the table's other transfers that are on main or on their way there.
    fn other_transfers(
        &self,
        request: &Request,
        table: &Table,
    ) -> Result<Vec<(Request, ImportDossier)>> {
        let mut session = self.ledger.read()?;
        let filter = RequestFilter {
            kind: Some(Kind::Import),
            channel: request.feed().cloned(),
            ..RequestFilter::default()
        };
        let mut transfers = Vec::new();
        for other in session.requests(&filter)? {
            if other.id != request.id
                && other.has_table(&table.name)
                && LIVE_STATES.contains(&other.state)
                && let Some(import) = session
                    .dossier(&other)?
                    .import()
                    .filter(|import| import.transferred_from.is_some())
            {
                transfers.push((other, import.clone()));
            }
        }
        Ok(transfers)
    }
}
