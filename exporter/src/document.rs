//! What the site writes about itself leaves through the same review as an aggregate.

use std::collections::BTreeMap;

use icelock_ledger::{DocumentKind, Entry, Event, ExportDossier, RequestId};
use icelock_trust::{Check, Finding, Label, Person, PublicKey, Report, Result};
use icelock_validators::RuleSet;

use crate::freeze::Frozen;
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
    pub fn freeze_document(
        &self,
        document: Document,
        (requester, key): (&Person, Option<PublicKey>),
        destination: &str,
        purpose: &str,
        rules: &RuleSet,
    ) -> Result<RequestId> {
        let (destination, Document { kind, title, about, sheets, describes }) =
            (self.destination(destination)?, document);
        let mut report = Report::default();
        let lowered = (!destination.label.covers(&describes)).then(|| {
            Finding::warning(
                Check::Label,
                format!("it speaks of deliveries labelled {describes}, and would leave as {}", destination.label),
            )
            .hint("it holds no cell value; approve it only if its names, times and states may go there")
        });
        report.ran(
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
        let mut files = Vec::from_iter(sheets.into_iter().map(|(name, sheet)| (name, sheet.defused().to_csv())));
        let inspected =
            self.scan(&files.iter().map(|(_, csv)| csv.as_str()).collect::<String>(), &question, rules, &mut report)?;
        let label = describes.to_string();
        let frozen = Frozen {
            opening: Entry::new(Event::Requested { key, destination: destination.name.clone(), label, is_raw: false })
                .by(&requester.name),
            export: ExportDossier {
                document: Some(kind),
                is_escaped: true,
                ..ExportDossier::to(destination.name.clone(), destination.label.to_string())
            },
            question: &question,
            csv: if files.is_empty() { String::new() } else { files.remove(0).1 },
            more: files,
            protected: None,
            parquet: None,
            classified: BTreeMap::new(),
        };
        self.record(frozen, Some(inspected), report)
    }
}
