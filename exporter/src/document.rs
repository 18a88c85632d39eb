//! What the site writes about itself leaves through the same review as an aggregate.

use std::collections::BTreeMap;

use icelock_base::{Check, Finding, Report, Result};
use icelock_ledger::{DocumentKind, Entry, Event, ExportDossier};
use icelock_trust::Label;

use crate::freeze::{Content, Draft};
use crate::pipeline::Order;
use crate::{Exporter, Question, Sheet};

/// It holds no cell value.
pub struct Document {
    pub kind: DocumentKind,
    pub title: String,
    pub about: BTreeMap<String, String>,
    /// Each with its name. The first is the release's own CSV file.
    pub sheets: Vec<(String, Sheet)>,
    /// Of the requests that it speaks of. Its reviewers must be cleared for them.
    pub describes: Label,
}

impl Exporter<'_> {
    /// It leaves under its destination's label. Where that is lower than what it describes, the reviewers are told.
    pub(crate) fn draft_document(&self, document: Document, order: &Order<'_>) -> Result<Draft<'static>> {
        let Order { requester, key, purpose, .. } = *order;
        let destination = self.destination(order.destination)?;
        let Document { kind, title, about, sheets, describes } = document;
        let mut report = Report::default();
        let lowered = (!destination.label.covers(&describes)).then(|| {
            Finding::warning(
                Check::Label,
                format!("it speaks of deliveries labelled {describes}, and would leave as {}", destination.label),
            )
            .hint("it holds no cell value; approve it only if its names, times and states may go there")
        });
        report.record_check(
            Check::Label,
            format!("{}, the label of the destination {}", destination.label, destination.name),
            lowered,
        );
        let question = Question {
            site: self.site.name.clone(),
            purpose: purpose.to_owned(),
            definition: title,
            about,
            ..Question::default()
        };
        let files = Vec::from_iter(sheets.into_iter().map(|(name, sheet)| (name, sheet.defused().to_csv())));

        let label = describes.to_string();
        Ok(Draft {
            opening: Entry::new(Event::Requested { key, destination: destination.name.clone(), label, is_raw: false })
                .by(&requester.name),
            export: ExportDossier {
                document: Some(kind),
                is_escaped: true,
                ..ExportDossier::to(destination.name.clone(), destination.label.to_string())
            },
            question,
            content: Content::Document(files),
            classified: BTreeMap::new(),
            report,
        })
    }
}
