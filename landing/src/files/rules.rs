//! Scan rules that come through a feed: their trial on the vault, and those that are in force.

use std::collections::BTreeMap;

use icelock_base::{Check, Digest, Finding, Report, Result, text};
use icelock_ledger::{Kind, Ledger, RequestFilter, RequestId, State};
use icelock_site::{Feed, FileFeed, FileType, Inspection, Source};
use icelock_validators::{Inspector, RuleFile};
use serde::{Deserialize, Serialize};

use crate::Landing;

/// What new rules match in the deliveries that are published already.
///
/// It says something about each of those deliveries, and the rules' sender chose the questions. So
/// no finding depends on it, and each entry is shown only to those who may see its delivery.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Trial {
    /// Each delivery that the rules were tried on, with the names of the rules that match it.
    pub tried: BTreeMap<RequestId, Vec<String>>,
    /// The deliveries that were left out, or whose scan did not finish.
    pub untried: Vec<RequestId>,
}

/// Returns the rule files in the annex of a feed's delivery. Each is named after the feed and its
/// own name, so that a waiver of a rule outlasts the delivery that brought it.
pub fn rule_sources(ledger: &Ledger, feed: &str, annex: &Digest) -> Result<Vec<Source>> {
    let files: Vec<RuleFile> = ledger
        .read()?
        .annex_unless_erased(annex)?
        .unwrap_or_default();
    let source = |file: RuleFile| {
        Source::new(
            format!("feed {feed}: {}", file.name),
            file.text.into_bytes(),
        )
    };
    Ok(files.into_iter().map(source).collect())
}

impl Landing<'_> {
    /// Compiles delivered rules, and runs them over the newest published deliveries. Returns `None`
    /// if they do not compile.
    pub(super) fn try_rules(
        &self,
        feed: &Feed,
        settings: &FileFeed,
        files: &[RuleFile],
        report: &mut Report,
    ) -> Result<Option<Trial>> {
        let scratch = self.site.layout.scratch();
        let without_clamav = Inspection {
            clamav: None,
            ..self.site.inspection.clone()
        };
        let plain = Inspector::plain(&without_clamav, &scratch, self.monitor);
        let rules = match plain.compile_on_trial(files)? {
            Ok(rules) => rules,
            Err(finding) => {
                report.fail("compiling the rules", *finding);
                return Ok(None);
            }
        };
        let inspector = Inspector {
            rules: Some(&rules),
            ..plain
        };

        let filter = RequestFilter {
            kind: Some(Kind::Import),
            state: Some(State::Published),
            ..RequestFilter::default()
        };
        let published = self.ledger.read()?.requests(&filter)?;
        let mut trial = Trial::default();
        let mut budget = settings.max_trial_size;
        for request in published.iter().rev() {
            let dossier = self.ledger.read()?.dossier(request)?;
            // Rules match other rules, and advisories, as a matter of course.
            if dossier.file_set().is_some_and(|set| {
                set.types.contains(&FileType::Yara) || set.types.contains(&FileType::Osv)
            }) {
                continue;
            }
            let bytes = dossier
                .import()
                .into_iter()
                .flat_map(|import| &import.files)
                .map(|file| file.bytes)
                .sum();
            let Some(left) = budget
                .checked_sub(bytes)
                .filter(|_| !request.lacks_originals)
            else {
                trial.untried.push(request.id);
                continue;
            };
            budget = left;
            let findings = self.scan_from_vault(request, &inspector)?;
            // A rule's name has its file's before it, and that of any other waivable finding has not.
            let mut matching =
                Vec::from_iter(findings.iter().filter_map(|finding| {
                    Some(finding.rule.as_ref()?.rsplit_once(':')?.1.to_owned())
                }));
            matching.sort();
            matching.dedup();
            if matching.is_empty() && findings.iter().any(|finding| finding.rule.is_none()) {
                trial.untried.push(request.id);
            } else {
                trial.tried.insert(request.id, matching);
            }
        }
        report.record_check(
            Check::Scan,
            "its rules compile, and were tried on the vault",
            self.warnings_on_rules(feed, rules.count),
        );
        Ok(Some(trial))
    }

    fn warnings_on_rules(&self, feed: &Feed, count: usize) -> Vec<Finding> {
        let problem = format!(
            "approving it puts {} in force for every feed and export, in place of this feed's earlier rules",
            text::counted(count, "scan rule")
        );
        let mut warnings =
            vec![Finding::warning(Check::Scan, problem).hint("look at what they would match")];
        if self
            .site
            .feeds
            .values()
            .any(|other| !other.label.covers(&feed.label))
        {
            let problem = "a rule's name and description are shown wherever it matches, also under lower labels";
            warnings.push(Finding::warning(Check::Scan, problem));
        }
        warnings
    }
}
