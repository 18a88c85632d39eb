//! The markings for people's queries: of the rows that a reviewer queries, and of a query's text.

use icelock_base::Result;
use icelock_ledger::{Event, Recorded, Session};

use super::{Content, Contents, Marking, Sight};
use crate::Gate;

impl Contents<'_> {
    /// Returns the marking for one column's values, in the delivery and on main.
    pub(crate) fn queried_column_marking(&self, column: &str) -> Marking {
        self.restrict_as_values_from_main(self.column_marking(column))
    }
}

impl Gate {
    /// Returns the text of a recorded query, if it is a query and the viewer may see it. A query
    /// can spell out values of any column that it names, so it gets their labels on top of
    /// `marking`.
    pub fn query_text(
        &self,
        sight: &Sight<'_>,
        session: &mut Session<'_>,
        recorded: &Recorded,
        marking: Marking,
    ) -> Result<Option<String>> {
        let Event::Read(read) = &recorded.entry.event else {
            return Ok(None);
        };
        let Some(annex) = read.query else {
            return Ok(None);
        };

        let site = self.site();
        let mut marking = marking.containing(Content::Values);
        // The entry's label also covers the masked columns that the query named. What its author
        // typed about those is no secret from them.
        if sight.viewer.name() != recorded.entry.actor.as_deref() {
            marking = marking.join_stored_labels(&site.labels, [&read.label]);
        }
        for own in &read.tables {
            let labels_today = own
                .columns
                .iter()
                .flat_map(|column| self.configuration.feeds.labels_of(&own.table, column));
            marking = marking
                .join_label(Some(&site.label_of_table(&own.table)))
                .join_stored_labels(&site.labels, labels_today)
                .concealed_if(session.open_purge(&own.table)?.is_some());
        }
        if let Some(id) = recorded.entry.request {
            let delivery = session.request(id)?;
            marking = marking
                .concealed_if(delivery.concealed_by().is_some())
                .only_for_reviewers_and_auditors()
                .hidden_from_author_of(&delivery);
        }
        sight.reveal_annex(session, marking.attach_to(annex))
    }
}
