//! Telling the reviewers what happened to a table, and what its repair would do.
//!
//! A point that `breaks` loses or removes something, so it is never carried out unless the
//! reviewers saw it.

use icelock_base::{Finding, Result, text};
use icelock_lakehouse::SnapshotInfo;
use icelock_ledger::{Action, ChangeDossier, Point};
use icelock_site::{Layout, TableName};

use super::replay::Losses;
use super::survey::{DamagedFile, Survey};
use crate::Changer;
use crate::request::{Plan, plan_for_table, warning};

/// The number of similar lines that are written out before the rest are only counted.
const MAX_SIMILAR_LINES: usize = 10;

/// What the reviewers of a repair are told.
pub(super) struct Statement {
    points: Vec<Point>,
    warnings: Vec<Finding>,
}

impl Statement {
    pub fn new(survey: &Survey, losses: &Losses, layout: &Layout) -> Self {
        let mut points = describe_metadata(survey, layout);
        points.extend(describe_files(survey));
        points.extend(describe_snapshots(survey, losses));
        points.extend(describe_waiting_deliveries(survey));
        Self {
            points,
            warnings: warnings(survey, losses),
        }
    }

    /// Returns whether the repair would lose or remove anything that is not in the change that was
    /// `reviewed`.
    pub fn loses_more_than(&self, reviewed: &ChangeDossier) -> bool {
        self.points
            .iter()
            .any(|point| point.breaks && !reviewed.points.contains(point))
    }

    pub fn into_plan(self, changer: &Changer<'_>, table: &TableName) -> Result<Plan> {
        let change = ChangeDossier {
            points: self.points,
            ..ChangeDossier::default()
        };
        let plan = plan_for_table(changer, Action::Repair, table, change)?;
        Ok(Plan {
            warnings: self.warnings,
            ..plan
        })
    }
}

/// Describes what is undone in the catalog, and which of other engines' snapshots and files are
/// removed.
fn describe_metadata(survey: &Survey, layout: &Layout) -> Vec<Point> {
    let name = &survey.recorded.name;
    let mut points = Vec::new();

    if !survey.differences.is_empty() || !survey.foreign_snapshots.is_empty() {
        let main = match survey.recorded.main_info() {
            Some(main) => {
                format!(
                    "main at snapshot {} ({})",
                    main.id,
                    text::counted(main.total_rows.unwrap_or(0), "row")
                )
            }
            None => "no main".to_owned(),
        };
        points.push(Point::new(format!(
            "put {name} back in the catalog as the ledger recorded it, with {main}"
        )));
    }

    let differences = survey
        .differences
        .iter()
        .map(|difference| format!("undo this: {difference}"));
    points.extend(first_few(differences).map(Point::new));

    let foreign_snapshots = survey
        .foreign_snapshots
        .iter()
        .map(describe_foreign_snapshot);
    points.extend(first_few(foreign_snapshots).map(Point::breaking));

    if !survey.foreign_files.is_empty() {
        let folder = layout.foreign_files(name);
        let folder = folder
            .strip_prefix(layout.root())
            .unwrap_or(&folder)
            .display();
        let files = text::counted(survey.foreign_files.len(), "data file");
        points.push(Point::breaking(format!(
            "move {files} that icelock did not write to {folder}/"
        )));
    }
    points
}

fn describe_foreign_snapshot(snapshot: &SnapshotInfo) -> String {
    let id = snapshot.id;
    let time = text::time(snapshot.time);
    let added = match snapshot.added_rows {
        Some(rows) => format!(", adding {}", text::counted(rows, "row")),
        None => String::new(),
    };
    format!(
        "remove snapshot {id}, which another engine made at {time} ({}{added})",
        snapshot.operation
    )
}

/// Describes which damaged files are restored, and which are given up.
fn describe_files(survey: &Survey) -> Vec<Point> {
    let (restored_files, lost_files) = describe_restored_and_lost(&survey.damaged_files);
    let (restored_originals, lost_originals) =
        describe_restored_and_lost(&survey.damaged_originals);
    let mut points = Vec::new();

    let lines = restored_files.iter().map(|file| format!("restore {file}"));
    points.extend(first_few(lines).map(Point::new));

    let lines = restored_originals
        .iter()
        .map(|file| format!("restore the vault's copy of {file}"));
    points.extend(first_few(lines).map(Point::new));

    let lines = lost_files.iter().map(|file| format!("do without {file}"));
    points.extend(first_few(lines).map(Point::new));

    let lines = lost_originals
        .iter()
        .map(|file| format!("give up the vault's copy of {file}"));
    points.extend(first_few(lines).map(Point::breaking));
    points
}

/// Returns the descriptions of the files that have a sound copy, and then of those that have none.
fn describe_restored_and_lost(files: &[DamagedFile]) -> (Vec<String>, Vec<String>) {
    let mut restored = Vec::new();
    let mut lost = Vec::new();
    for damaged in files {
        let description = format!(
            "{} (from {}), which {}",
            damaged.file.name, damaged.owner, damaged.damage
        );
        match &damaged.copy {
            Some(copy) => restored.push(format!("{description}, from {copy}")),
            None => lost.push(description),
        }
    }
    (restored, lost)
}

/// Describes which snapshots are made again, and which are lost in part or in whole.
fn describe_snapshots(survey: &Survey, losses: &Losses) -> Vec<Point> {
    let mut points = Vec::new();

    let is_rebuilt = |id: i64| survey.broken_snapshots.contains_key(&id) && !losses.affects(id);
    let rebuilt_count = survey
        .recorded
        .history()
        .iter()
        .filter(|snapshot| is_rebuilt(snapshot.id))
        .count();
    if rebuilt_count > 0 {
        let snapshots = text::counted(rebuilt_count, "snapshot");
        points.push(Point::new(format!(
            "make {snapshots} again from the vault, with the same rows"
        )));
    }

    for (id, rows) in &losses.rows {
        let rows = text::counted(*rows, "row");
        points.push(Point::breaking(format!(
            "lose {rows} of {} for good",
            name_snapshot(survey, *id)
        )));
    }
    for id in losses.snapshots.union(&survey.vanished_snapshots) {
        points.push(Point::breaking(format!(
            "lose {} for good",
            name_snapshot(survey, *id)
        )));
    }
    points
}

/// Names a snapshot by its id, and says whether main or any hold stands at it.
fn name_snapshot(survey: &Survey, id: i64) -> String {
    let mut references = Vec::new();
    if survey.recorded.main() == Some(id) {
        references.push("main".to_owned());
    }
    for (name, hold) in survey.claim.holds() {
        if hold.snapshot == id {
            references.push(format!("the hold {name}"));
        }
    }

    if references.is_empty() {
        format!("snapshot {id}")
    } else {
        format!("snapshot {id} ({})", text::list(references))
    }
}

fn describe_waiting_deliveries(survey: &Survey) -> Vec<Point> {
    let mut points = Vec::new();
    for id in survey
        .deliveries_without_branch
        .difference(&survey.deliveries_without_files)
    {
        points.push(Point::new(format!(
            "stage {id} again, so that it is reviewed anew"
        )));
    }
    for id in &survey.deliveries_without_files {
        points.push(Point::new(format!(
            "check {id} again from the vault, since its staged rows are lost"
        )));
    }
    points
}

fn warnings(survey: &Survey, losses: &Losses) -> Vec<Finding> {
    let mut warnings = Vec::new();

    if !survey.foreign_snapshots.is_empty() || !survey.foreign_files.is_empty() {
        let hint =
            "take away its right to write, or this happens again; rows come in only as a delivery";
        warnings.push(
            warning(format!(
                "another engine has written to {}",
                survey.recorded.name
            ))
            .hint(hint),
        );
    }

    let has_lost_original = survey
        .damaged_originals
        .iter()
        .any(|original| original.copy.is_none());
    if has_lost_original || !losses.is_empty() {
        let hint =
            "if a backup has them, reject this, mount the backup where it was taken, and ask again";
        warnings.push(
            warning("some files are in no backup that can be reached, and cannot be made again")
                .hint(hint),
        );
        for path in survey.unreachable_backups.iter().take(MAX_SIMILAR_LINES) {
            warnings.push(
                warning(format!(
                    "the backup in {path} cannot be reached, and may have them"
                ))
                .hint(hint),
            );
        }
    }

    if losses.unreadable_main.is_some() {
        let hint =
            "after this repair, use `icelock table rollback`, or restore the site from a backup";
        warnings.push(warning("main has lost metadata, and stays unreadable").hint(hint));
    }
    warnings
}

/// Keeps the first few lines, and replaces the rest by one line that counts them. A single extra
/// line is kept as it is.
fn first_few(lines: impl Iterator<Item = String>) -> impl Iterator<Item = String> {
    let mut lines = Vec::from_iter(lines);
    if lines.len() > MAX_SIMILAR_LINES + 1 {
        let more = lines.len() - MAX_SIMILAR_LINES;
        lines.truncate(MAX_SIMILAR_LINES);
        lines.push(format!(
            "the same for {} more",
            text::thousands(more as u64)
        ));
    }
    lines.into_iter()
}
