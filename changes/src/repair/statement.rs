//! What happened to a table, and what its repair would do, in words. A point that `breaks` loses or removes
//! something, so it is never carried out unless the reviewers saw it.

use icelock_base::{Finding, text};
use icelock_ledger::Point;
use icelock_site::Layout;

use super::replay::Losses;
use super::survey::{Damaged, Survey};
use crate::request::warning;

/// So many findings of one sort are spelt out.
const MOST_NAMED: usize = 10;

impl Survey {
    pub fn statement(&self, losses: &Losses, layout: &Layout) -> (Vec<Point>, Vec<Finding>) {
        let mut points = Vec::new();
        self.state_metadata(layout, &mut points);
        self.state_files(&mut points);
        self.state_losses(losses, &mut points);
        let mut warnings = Vec::new();
        if !self.foreign_snapshots.is_empty() || !self.foreign_files.is_empty() {
            let hint = "take away its right to write, or this happens again; rows come in only as a delivery";
            warnings.push(warning(format!("another engine has written to {}", self.recorded.name)).hint(hint));
        }
        let has_lost_original = self.originals.iter().any(|original| original.copy.is_none());
        if has_lost_original || !losses.is_empty() {
            let hint = "if a backup has them, reject this, mount the backup where it was taken, and ask again";
            warnings
                .push(warning("some files are in no backup that can be reached, and cannot be made again").hint(hint));
            for place in self.out_of_reach.iter().take(MOST_NAMED) {
                warnings
                    .push(warning(format!("the backup in {place} cannot be reached, and may have them")).hint(hint));
            }
        }
        if losses.unreadable_main.is_some() {
            let hint = "after this repair, use `icelock table rollback`, or restore the site from a backup";
            warnings.push(warning("main has lost metadata, and stays unreadable").hint(hint));
        }
        (points, warnings)
    }

    fn state_metadata(&self, layout: &Layout, points: &mut Vec<Point>) {
        let name = &self.recorded.name;
        if !self.differences.is_empty() || !self.foreign_snapshots.is_empty() {
            let main = self.recorded.main_info().map_or("no main".to_owned(), |main| {
                format!("main at snapshot {} ({})", main.id, text::counted(main.total_rows.unwrap_or(0), "row"))
            });
            let point = format!("put {name} back in the catalog as the ledger recorded it, with {main}");
            points.push(Point::new(point));
        }
        points.extend(
            first_few(self.differences.iter().map(|difference| format!("undo this: {difference}"))).map(Point::new),
        );
        let snapshots = self.foreign_snapshots.iter().map(|snapshot| {
            let added = snapshot.added_rows.map(|rows| format!(", adding {}", text::counted(rows, "row")));
            let (id, time) = (snapshot.id, text::time(snapshot.time));
            format!(
                "remove snapshot {id}, which another engine made at {time} ({}{})",
                snapshot.operation,
                text::or_blank(added)
            )
        });
        points.extend(first_few(snapshots).map(Point::breaking));
        if !self.foreign_files.is_empty() {
            let folder = layout.foreign_files(name);
            let folder = folder.strip_prefix(layout.root()).unwrap_or(&folder).display();
            let files = text::counted(self.foreign_files.len(), "data file");
            points.push(Point::breaking(format!("move {files} that icelock did not write to {folder}/")));
        }
    }

    fn state_files(&self, points: &mut Vec<Point>) {
        let found =
            |damaged: &Damaged| format!("{} (from {}), which {}", damaged.file.name, damaged.from, damaged.damage);
        let restored = |damaged: &Damaged| damaged.copy.as_ref().map(|copy| format!("{}, from {copy}", found(damaged)));
        let lost = |damaged: &&Damaged| damaged.copy.is_none();
        let files = self.files.iter().filter_map(restored).map(|file| format!("restore {file}"));
        points.extend(first_few(files).map(Point::new));
        let originals =
            self.originals.iter().filter_map(restored).map(|file| format!("restore the vault's copy of {file}"));
        points.extend(first_few(originals).map(Point::new));
        let files = self.files.iter().filter(lost).map(|file| format!("do without {}", found(file)));
        points.extend(first_few(files).map(Point::new));
        let originals = self.originals.iter().filter(lost);
        let originals = originals.map(|file| format!("give up the vault's copy of {}", found(file)));
        points.extend(first_few(originals).map(Point::breaking));
    }

    fn state_losses(&self, losses: &Losses, points: &mut Vec<Point>) {
        let table = &self.recorded;
        let is_lost = |id: &i64| {
            losses.rows.contains_key(id) || losses.snapshots.contains(id) || losses.unreadable_main == Some(*id)
        };
        let history = table.history();
        let rebuilt =
            history.iter().filter(|snapshot| self.broken.contains_key(&snapshot.id) && !is_lost(&snapshot.id)).count();
        if rebuilt > 0 {
            points.push(Point::new(format!(
                "make {} again from the vault, with the same rows",
                text::counted(rebuilt, "snapshot")
            )));
        }
        let holds = self.claim.holds();
        let described = |id: i64| {
            let names =
                holds.iter().filter(|(_, hold)| hold.snapshot == id).map(|(name, _)| format!("the hold {name}"));
            let main = (table.main() == Some(id)).then(|| "main".to_owned());
            match text::list(main.into_iter().chain(names)) {
                names if names.is_empty() => format!("snapshot {id}"),
                names => format!("snapshot {id} ({names})"),
            }
        };
        for (id, rows) in &losses.rows {
            points.push(Point::breaking(format!(
                "lose {} of {} for good",
                text::counted(*rows, "row"),
                described(*id)
            )));
        }
        points.extend(
            losses.snapshots.union(&self.gone).map(|id| Point::breaking(format!("lose {} for good", described(*id)))),
        );
        for id in &self.without_their_branch - &self.without_their_files {
            points.push(Point::new(format!("stage {id} again, so that it is reviewed anew")));
        }
        for id in &self.without_their_files {
            points.push(Point::new(format!("check {id} again from the vault, since its staged rows are lost")));
        }
    }
}

fn first_few(lines: impl Iterator<Item = String>) -> impl Iterator<Item = String> {
    let mut lines = Vec::from_iter(lines);
    if lines.len() > MOST_NAMED + 1 {
        let more = lines.split_off(MOST_NAMED).len();
        lines.push(format!("the same for {} more", text::thousands(more as u64)));
    }
    lines.into_iter()
}
