//! Recognising an export that its requester has asked for a moment ago, as a browser does after
//! Back or in a second tab.

use icelock_base::Result;
use icelock_ledger::{Kind, RequestFilter, RequestId, State};

use crate::pipeline::Order;
use crate::{Exporter, Format, Question};

impl Exporter<'_> {
    /// Returns the requester's pending export that asks the same of the same snapshots, if the
    /// order lets that stand for a new one. A document must also have the same `content`.
    pub(crate) fn find_pending_twin(
        &self,
        order: &Order<'_>,
        question: &Question,
        format: Format,
        content: Option<&str>,
    ) -> Result<Option<RequestId>> {
        if !order.reuses_pending {
            return Ok(None);
        }
        let filter = RequestFilter {
            kind: Some(Kind::Export),
            state: Some(State::Pending),
            channel: Some(order.destination.to_owned()),
            ..RequestFilter::default()
        };
        let mut session = self.ledger.read()?;
        for request in session
            .requests(&filter)?
            .iter()
            .filter(|request| request.is_by(order.requester))
        {
            let dossier = session.dossier(request)?;
            let Some(export) = dossier.export() else {
                continue;
            };
            let is_twin = export.parquet.is_some() == (format == Format::Parquet)
                && Question::of(&mut session, export)?
                    .is_some_and(|earlier| asks_the_same(&earlier, question))
                && (content.is_none()
                    || session
                        .annex_unless_erased::<String>(&export.content)?
                        .as_deref()
                        == content)
                && self.still_permitted(&mut session, request, export).is_ok();
            if is_twin {
                return Ok(Some(request.id));
            }
        }
        Ok(None)
    }
}

fn asks_the_same(first: &Question, second: &Question) -> bool {
    let snapshots =
        |question: &Question| Vec::from_iter(question.sources.iter().map(|source| source.snapshot));
    first.purpose == second.purpose
        && first.definition == second.definition
        && first.sql == second.sql
        && first.about == second.about
        && snapshots(first) == snapshots(second)
}
