//! Looking up a delivery's components in the OSV records that other feeds have brought.

use chrono::TimeDelta;
use icelock_base::{Check, Error, Finding, Report, Result, clock, text};
use icelock_ledger::{FileSet, Request};
use icelock_site::{Feed, FileType};
use icelock_validators::{
    Advisories, Brief, Component, Facts, InputFile, Inspector, Vulnerability,
};

use super::FileSummary;
use crate::Landing;

/// Records older than this get a warning.
const MAX_AGE: TimeDelta = TimeDelta::days(30);

/// The number of vulnerabilities that each get a warning of their own.
const LISTED_WARNINGS: usize = 10;

impl Landing<'_> {
    /// Fills in the known vulnerabilities of a delivery that has a bill of materials.
    pub(super) fn look_up_components(
        &self,
        feed: &Feed,
        set: &mut FileSet,
        summary: &mut FileSummary,
        report: &mut Report,
    ) -> Result<()> {
        let Some(components) = &summary.components else {
            return Ok(());
        };
        let databases = self.advisories_in_force(feed)?;
        set.looked_up_in = databases.iter().map(|(request, _)| request.id).collect();
        if databases.is_empty() {
            report.not_run(
                Check::Scan,
                "known vulnerabilities: no feed at or below this label has brought OSV records",
            );
            return Ok(());
        }

        let facts = self.search_advisories(&databases, components)?;
        let covered = components
            .iter()
            .filter(|component| facts.advisories.covers(component))
            .count();
        let detail = format!(
            "known vulnerabilities of {} of {}, in {} of {}",
            text::thousands(covered as u64),
            text::counted(components.len(), "component"),
            text::counted(facts.advisories.records, "OSV record"),
            text::list(&set.looked_up_in)
        );
        let warnings = age_warning(&facts.advisories)
            .into_iter()
            .chain(warnings_on(&facts.vulnerabilities));
        report.record_check(Check::Scan, detail, warnings);
        summary.vulnerabilities = facts.vulnerabilities;
        summary.looked_up_in = Some(facts.advisories);
        Ok(())
    }

    /// Looks a delivery's components up again, if other OSV records are in force than when it was
    /// checked. Returns its summary as it then is, with a warning for each new vulnerability.
    pub(crate) fn look_up_again(
        &self,
        request: &Request,
        set: &mut FileSet,
    ) -> Result<Option<(FileSummary, Vec<Finding>)>> {
        let Some(feed) = request.feed().and_then(|name| self.site.feeds.get(name)) else {
            return Ok(None);
        };
        let databases = self.advisories_in_force(feed)?;
        if databases
            .iter()
            .all(|(database, _)| set.looked_up_in.contains(&database.id))
        {
            return Ok(None);
        }
        let Some(mut summary) = self.file_summary(set)? else {
            return Ok(None);
        };
        let known = summary.vulnerabilities.clone();
        self.look_up_components(feed, set, &mut summary, &mut Report::default())?;
        let mut new = summary.vulnerabilities.clone();
        new.retain(|found| !known.iter().any(|other| found.is_same_as(other)));
        Ok(Some((summary, warnings_on(&new))))
    }

    /// Returns the latest delivery of each feed of OSV records that this feed's people may see.
    fn advisories_in_force(&self, feed: &Feed) -> Result<Vec<(Request, FileSet)>> {
        let mut session = self.ledger.read()?;
        let mut databases = Vec::new();
        for source in self.site.feeds.values() {
            if source.brings(FileType::Osv) && feed.label.covers(&source.label) {
                databases.extend(session.files_in_force(&source.name)?);
            }
        }
        Ok(databases)
    }

    fn search_advisories(
        &self,
        databases: &[(Request, FileSet)],
        components: &[Component],
    ) -> Result<Facts> {
        let unusable = |cause: String| {
            Error::fault(format!("the OSV records in force cannot be read: {cause}"))
                .hint("run `icelock audit verify`, or have the records sent again")
        };
        let mut files = Vec::new();
        let mut copies = Vec::new();
        for file in databases
            .iter()
            .flat_map(|(_, set)| &set.files)
            .map(|typed| &typed.file)
        {
            let task = self.monitor.task("verifying the vault", file.bytes);
            if let Some(damage) = self.vault.find_damage(&file.digest, &task)? {
                return Err(unusable(format!("a file {damage}")));
            }
            let copy = self.vault.fetch(&file.digest, &task)?;
            files.push(InputFile {
                name: file.name.clone(),
                path: copy.path.clone(),
                bytes: file.bytes,
                ..InputFile::default()
            });
            copies.push(copy);
        }
        let scratch = self.site.layout.scratch();
        let brief = Brief {
            types: vec![FileType::Osv],
            look_up: components.to_vec(),
            ..Brief::default()
        };
        let inspection = Inspector::plain(&self.site.inspection, &scratch, self.monitor)
            .examine(&files, &brief)?;
        // A finding with a rule was waived when the records came.
        match inspection
            .report
            .findings
            .into_iter()
            .find(|finding| finding.is_error() && finding.rule.is_none())
        {
            Some(finding) => Err(unusable(finding.problem)),
            None => Ok(inspection.facts),
        }
    }
}

fn age_warning(advisories: &Advisories) -> Option<Finding> {
    let newest = advisories
        .newest
        .filter(|newest| clock::now() - *newest > MAX_AGE)?;
    let problem = format!(
        "the newest OSV record is from {}, so no later vulnerability is known here",
        newest.date_naive()
    );
    Some(Finding::warning(Check::Scan, problem).hint("have newer records sent"))
}

fn warnings_on(vulnerabilities: &[Vulnerability]) -> Vec<Finding> {
    let warning = |found: &Vulnerability| {
        let verb = if found.is_certain { "has" } else { "may have" };
        let name = text::clipped(&format!("{} {}", found.component, found.version));
        Finding {
            hint: found
                .fixed_in
                .as_ref()
                .map(|version| format!("it is fixed in {version}")),
            ..Finding::warning(
                Check::Scan,
                format!("{name} {verb} the known vulnerability {}", found.id),
            )
        }
    };
    let mut warnings = Vec::from_iter(vulnerabilities.iter().take(LISTED_WARNINGS).map(warning));
    if let Some(next) = vulnerabilities.get(LISTED_WARNINGS) {
        warnings.push(warning(next).and_more((vulnerabilities.len() - LISTED_WARNINGS) as u64));
    }
    warnings
}
