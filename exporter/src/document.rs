//! The draft of a document that the site writes about itself, which leaves through the same review
//! as an aggregate.

use std::collections::BTreeMap;

use icelock_base::{Check, Finding, Report, Result};
use icelock_ledger::{DocumentKind, Entry, Event, ExportDossier};
use icelock_trust::Label;

use crate::freeze::{Content, Draft};
use crate::pipeline::Order;
use crate::{Exporter, Question, Sheet};

/// A receipt or a report that the site has written about itself. It holds no cell value, unless a
/// reviewer's message quotes one.
pub struct Document {
    pub kind: DocumentKind,
    pub title: String,
    /// What the document covers, such as its feed or its period.
    pub about: BTreeMap<String, String>,
    /// The sheets, each with its name. The first is the release's own CSV file.
    pub sheets: Vec<(String, Sheet)>,
    /// The label of the requests that the document describes. Its reviewers must be cleared for
    /// them.
    pub describes: Label,
}

impl Exporter<'_> {
    /// Drafts the release of a document, which leaves under its destination's label. The reviewers
    /// are warned if that label does not cover what the document describes.
    pub(crate) fn draft_document(
        &self,
        document: Document,
        order: &Order<'_>,
    ) -> Result<Draft<'static>> {
        let Order {
            requester,
            key,
            purpose,
            ..
        } = *order;
        let destination = self.destination(order.destination)?;
        let Document {
            kind,
            title,
            about,
            sheets,
            describes,
        } = document;

        let mut warnings = Vec::new();
        if !destination.label.covers(&describes) {
            let problem = format!(
                "it speaks of deliveries labelled {describes}, and would leave as {}",
                destination.label
            );
            warnings.push(Finding::warning(Check::Label, problem).hint(
                "icelock puts no cell value in it; approve it only if its names, times, states \
                 and reviewers' messages may go there",
            ));
        }
        let mut report = Report::default();
        report.record_check(
            Check::Label,
            format!(
                "{}, the label of the destination {}",
                destination.label, destination.name
            ),
            warnings,
        );

        let question = Question {
            site: self.site.name.clone(),
            purpose: purpose.to_owned(),
            definition: title,
            about,
            ..Question::default()
        };
        let files = Vec::from_iter(
            sheets
                .into_iter()
                .map(|(name, sheet)| (name, sheet.with_formulas_escaped().to_csv())),
        );

        let label = describes.to_string();
        Ok(Draft {
            opening: Entry::new(Event::Requested {
                key,
                destination: destination.name.clone(),
                label,
                is_raw: false,
                report: None,
                has_statistics: false,
            })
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
