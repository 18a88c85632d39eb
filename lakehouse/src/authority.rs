//! The proofs that a caller must present in order to put rows on a branch, or to move main.
//!
//! | To | A caller needs | Which comes from |
//! |---|---|---|
//! | Stage rows on a branch | [`Checked`] | A report in which every check on a delivery ran and none failed |
//! | Move main, and change its rows | [`Approved`](icelock_ledger::Approved) | The ledger, once it has verified a quorum of signatures |
//! | Move main, and keep its rows | [`Maintenance`] | A compaction that read its new files back and found the same rows |

use icelock_base::{Check, Error, Outcome, Report, Result};

use crate::{Correction, Edit, Written};

/// Every delivery goes through these checks, whatever its contract says.
pub const DELIVERY_CHECKS: [Check; 7] = [
    Check::Signature,
    Check::Sequence,
    Check::Label,
    Check::Checksum,
    Check::Scan,
    Check::Format,
    Check::Contract,
];

/// Data files whose delivery has passed every check. Only these can be
/// [staged](crate::Lakehouse::stage).
pub struct Checked {
    pub(crate) written: Written,
    pub(crate) edit: Edit,
}

/// The authority to move main without a review. Its edit is known to leave the table's rows as they
/// are.
pub struct Maintenance {
    pub(crate) folder: String,
    pub(crate) edit: Edit,
    pub(crate) new_files: usize,
}

impl Checked {
    /// Fails unless `report` shows that each of [`DELIVERY_CHECKS`] ran, and that no check failed.
    /// Without a `correction`, the rows are appended.
    pub fn new(written: Written, correction: Option<Correction>, report: &Report) -> Result<Self> {
        require_passed(report)?;
        let edit = match correction {
            Some(correction) => correction.edit,
            None => Edit::append(&written),
        };
        Ok(Self { written, edit })
    }
}

impl Maintenance {
    /// Returns how many data files the compaction wrote.
    pub fn new_files(&self) -> usize {
        self.new_files
    }
}

fn require_passed(report: &Report) -> Result<()> {
    if let Some(check) = report.failed().first() {
        return Err(Error::fault(format!(
            "rows that failed the check `{check}` cannot be staged"
        )));
    }
    for check in DELIVERY_CHECKS {
        let has_run = report
            .checks
            .iter()
            .any(|record| record.check == check && record.outcome != Outcome::NotRun);
        if !has_run {
            return Err(Error::fault(format!(
                "rows cannot be staged before the check `{check}` has run"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use icelock_base::{Check, Finding, Report};

    use super::{DELIVERY_CHECKS, require_passed};

    fn report_without(skipped: Option<Check>) -> Report {
        let mut report = Report::default();
        for check in DELIVERY_CHECKS {
            if Some(check) == skipped {
                report.not_run(check, "");
            } else {
                report.record_check(
                    check,
                    "",
                    [Finding::warning(check, "a warning stops nothing")],
                );
            }
        }
        report
    }

    #[test]
    fn rows_are_staged_only_after_every_check_has_run_and_none_has_failed() {
        require_passed(&report_without(None)).unwrap();

        for check in DELIVERY_CHECKS {
            let refusal = require_passed(&report_without(Some(check))).unwrap_err();
            assert_eq!(
                refusal.message,
                format!("rows cannot be staged before the check `{check}` has run")
            );
        }

        let mut report = report_without(None);
        report.fail("", Finding::error(Check::Quality, "too few rows"));
        assert_eq!(
            require_passed(&report).unwrap_err().message,
            "rows that failed the check `quality` cannot be staged"
        );
    }
}
