//! A delivery of files as headed tables, which a terminal and the console show alike.

use icelock_base::{clock, text};
use icelock_exporter::Sheet;
use icelock_validators::Advisories;

use super::files::{Change, FileSetView, RulesView, SoftwareView};

/// The most rows that a section shows. The JSON has them all.
const MAX_ROWS: usize = 200;

/// A heading, a sentence or two, and a table that may be empty.
pub struct Section {
    pub heading: String,
    pub note: String,
    pub sheet: Sheet,
}

impl Section {
    fn new<const N: usize>(
        heading: &str,
        note: String,
        columns: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        let rows = Vec::from_iter(rows);
        let mut note = note;
        if rows.len() > MAX_ROWS {
            note += &format!(
                " The first {MAX_ROWS} of {} are listed, and `icelock show --json` has all.",
                text::thousands(rows.len() as u64)
            );
        }
        Self {
            heading: heading.to_owned(),
            note: note.trim().to_owned(),
            sheet: Sheet::new(columns, rows.into_iter().take(MAX_ROWS)),
        }
    }
}

impl FileSetView {
    pub fn sections(&self) -> Vec<Section> {
        let note = match self.compared_with {
            Some(other) => {
                format!("Compared with {other}, the feed's last published delivery before it.")
            }
            None => "The feed has no earlier published delivery to compare it with.".to_owned(),
        };
        let files = self.files.iter().map(|view| {
            let file = &view.file.file;
            [
                file.name.clone(),
                text::or_blank(view.file.kind),
                text::thousands(file.bytes),
                view.change.to_string(),
            ]
        });
        let mut sections = vec![Section::new(
            "What it brings",
            note,
            ["file", "type", "bytes", "change"],
            files,
        )];
        sections.extend(self.software.iter().flat_map(SoftwareView::sections));
        sections.extend(self.rules.iter().flat_map(RulesView::sections));
        if let Some(advisories) = &self.advisories {
            let note = format!("It has {}.", describe_advisories(advisories));
            sections.push(Section::new("OSV records", note, [], []));
        }
        for view in self
            .files
            .iter()
            .filter(|view| !view.details.is_empty())
            .take(20)
        {
            let rows = view.details.iter().map(|detail| {
                [
                    detail.name.clone(),
                    change_in(&detail.value, detail.before.as_deref()),
                ]
            });
            sections.push(Section::new(
                &view.file.file.name,
                String::new(),
                ["what", "value"],
                rows,
            ));
        }
        sections
    }
}

impl SoftwareView {
    fn sections(&self) -> [Section; 3] {
        let note = match &self.looked_up_in {
            Some(advisories) => format!(
                "{} found in {}. Of the {}, {} could not be looked up in those.",
                match self.vulnerabilities.len() {
                    0 => "None was".to_owned(),
                    1 => "1 was".to_owned(),
                    count => format!("{} were", text::thousands(count as u64)),
                },
                describe_advisories(advisories),
                text::counted(self.components, "component"),
                text::thousands(self.not_looked_up)
            ),
            None => "Nothing was looked up, because no feed has brought OSV records.".to_owned(),
        };
        let vulnerabilities = self.vulnerabilities.iter().map(|found| {
            let doubt = if found.is_certain {
                ""
            } else {
                "Its version could not be compared. "
            };
            [
                format!("{} {}", found.component, found.version),
                text::list(std::iter::once(&found.id).chain(&found.aliases)),
                text::or_blank(found.severity.as_ref()),
                text::or_blank(found.fixed_in.as_ref()),
                format!("{doubt}{}", found.summary),
            ]
        });
        let vulnerabilities = Section::new(
            "Known vulnerabilities",
            note,
            ["component", "record", "severity", "fixed in", "summary"],
            vulnerabilities,
        );

        let note = format!(
            "{}: {}.",
            text::counted(self.components, "component"),
            count_changes(self.changes.iter().map(|entry| entry.change))
        );
        let changes = self.changes.iter().map(|entry| {
            let compare = |now: &String, before: &String| match entry.change {
                Change::Removed => before.clone(),
                Change::Changed if now != before => change_in(now, Some(before)),
                _ => now.clone(),
            };
            [
                entry.name.clone(),
                entry.change.to_string(),
                compare(&entry.version, &entry.version_before),
                compare(&entry.licence, &entry.licence_before),
            ]
        });
        let licences = self.licences.iter().map(|entry| {
            [
                entry.licence.clone(),
                text::thousands(entry.components),
                entry.change.to_string(),
            ]
        });
        [
            vulnerabilities,
            Section::new(
                "Components",
                note,
                ["component", "change", "version", "licence"],
                changes,
            ),
            Section::new(
                "Licences",
                String::new(),
                ["licence", "components", "change"],
                licences,
            ),
        ]
    }
}

impl RulesView {
    fn sections(&self) -> Vec<Section> {
        let mut sections = Vec::new();
        if let Some(trial) = &self.trial {
            let mut note = format!(
                "They were tried on {} that you may see, and match {}.",
                text::counted(trial.tried, "published delivery"),
                text::thousands(trial.matching.len() as u64)
            );
            if trial.untried > 0 {
                note += &format!(
                    " {} more could not be tried, or were beyond the feed's max_trial_size.",
                    text::thousands(trial.untried)
                );
            }
            let rows = trial.matching.iter().map(|found| {
                [
                    found.id.to_string(),
                    text::or_blank(found.feed.as_ref()),
                    text::list(&found.rules),
                ]
            });
            sections.push(Section::new(
                "What its rules would match",
                note,
                ["delivery", "feed", "rules"],
                rows,
            ));
        }
        let note = format!(
            "{}: {}.",
            text::counted(self.rules, "rule"),
            count_changes(self.changes.values().copied())
        );
        let rows = self
            .changes
            .iter()
            .map(|(name, change)| [name.clone(), change.to_string()]);
        sections.push(Section::new("Scan rules", note, ["rule", "change"], rows));
        sections
    }
}

fn count_changes(changes: impl Iterator<Item = Change> + Clone) -> String {
    text::list(
        [Change::Added, Change::Removed, Change::Changed].map(|kind| {
            let count = changes.clone().filter(|change| *change == kind).count();
            format!("{} {kind}", text::thousands(count as u64))
        }),
    )
}

fn change_in(now: &str, before: Option<&str>) -> String {
    match before {
        Some("") => format!("{now} (was not stated)"),
        Some(before) => format!("{now} (was {before})"),
        None => now.to_owned(),
    }
}

fn describe_advisories(advisories: &Advisories) -> String {
    let mut described = format!(
        "{} for {}",
        text::counted(advisories.records, "OSV record"),
        text::list(&advisories.ecosystems)
    );
    if let Some(newest) = advisories.newest {
        let age = text::counted((clock::now() - newest).num_days().max(0), "day");
        described += &format!(
            ", of which the newest is from {} and {age} old",
            newest.date_naive()
        );
    }
    described
}
