//! Tests that skipping a check or a review does not compile.
//!
//! A `compile_fail` test also passes if its code is wrong for some other reason. So each case has a
//! twin that must compile, and that differs from it in one expression alone.

/// Makes both tests of one case.
macro_rules! does_not_compile {
    ($(#[$what:meta])* $name:ident, $code:literal, use $imports:literal, given $parameters:literal, right $right:literal, wrong $wrong:literal) => {
        $(#[$what])*
        #[doc = concat!("```\nuse {", $imports, "};\nfn case(", $parameters, ") { let _ = ", $right, "; }\n```")]
        #[doc = concat!("```compile_fail,", $code, "\nuse {", $imports, "};\nfn case(", $parameters, ") { let _ = ", $wrong, "; }\n```")]
        mod $name {}
    };
}

does_not_compile! {
    /// Rows that were only written cannot be staged.
    staging, "E0308",
    use "icelock_lakehouse::{Checked, Lakehouse, Table, Written}, icelock_ledger::RequestId",
    given "lakehouse: &Lakehouse, table: &Table, id: RequestId, written: Written, checked: Checked",
    right "lakehouse.stage(table, id, checked)",
    wrong "lakehouse.stage(table, id, written)"
}

does_not_compile! {
    /// `Checked` comes only from a report in which every check has passed.
    forging_checked, "E0451",
    use "icelock_base::Report, icelock_lakehouse::{Checked, Edit, Written}",
    given "written: Written, edit: Edit, report: &Report",
    right "Checked::new(written, None, report)",
    wrong "Checked { written, edit }"
}

does_not_compile! {
    /// `Approved` comes only from the ledger, which verifies the signatures.
    forging_approved, "E0451",
    use "icelock_ledger::{Approved, Dossier, Ledger, Request}, icelock_site::Site",
    given "site: &Site, ledger: &Ledger, request: Request, dossier: Dossier",
    right "Approved::confirm(site, ledger, &request)",
    wrong "Approved { request, dossier }"
}

does_not_compile! {
    /// A delivery is published only with an approval.
    publishing, "E0308",
    use "icelock_lakehouse::{Edit, Table}, icelock_ledger::{Approved, Request, Staging}",
    given "table: &Table, approved: &Approved, request: &Request, staging: &Staging, edit: &Edit",
    right "table.publish(approved, staging, edit)",
    wrong "table.publish(request, staging, edit)"
}

does_not_compile! {
    /// A whole table is published only with an approval.
    publishing_a_table, "E0308",
    use "icelock_base::Monitor, icelock_lakehouse::TableTransaction, icelock_ledger::{Approved, Staging}",
    given "table: &mut TableTransaction, approved: &Approved, staging: &Staging, monitor: &Monitor",
    right "table.publish_whole(approved, monitor)",
    wrong "table.publish_whole(staging, monitor)"
}

does_not_compile! {
    /// Main gets a snapshot with other rows only with an approval.
    advancing, "E0308",
    use "icelock_lakehouse::{Edit, Table}, icelock_ledger::{Approved, Request}",
    given "table: &Table, approved: &Approved, request: &Request, edit: &Edit",
    right "table.advance(approved, \"folder\", edit, &[])",
    wrong "table.advance(request, \"folder\", edit, &[])"
}

does_not_compile! {
    /// Main is rolled back only with an approval, and only to the snapshot that was approved.
    rolling_back, "E0308",
    use "icelock_lakehouse::Table, icelock_ledger::Approved",
    given "table: &Table, approved: &Approved, snapshot: i64",
    right "table.roll_back(approved)",
    wrong "table.roll_back(snapshot)"
}

does_not_compile! {
    /// Maintenance takes only an edit that a compaction has verified.
    maintaining, "E0308",
    use "icelock_lakehouse::{Edit, Maintenance, Table}",
    given "table: &Table, maintenance: &Maintenance, edit: &Edit",
    right "table.maintain(maintenance)",
    wrong "table.maintain(edit)"
}

does_not_compile! {
    /// The edit of a compaction cannot be exchanged.
    forging_maintenance, "E0616",
    use "icelock_lakehouse::{Edit, Maintenance}",
    given "mut maintenance: Maintenance, edit: Edit",
    right "maintenance.new_files()",
    wrong "maintenance.edit = edit"
}

does_not_compile! {
    /// A query is run only once it is permitted.
    querying, "E0308",
    use "icelock_exporter::{Exporter, Permitted, Query}",
    given "exporter: &Exporter, permitted: &Permitted, query: &Query",
    right "exporter.compute(permitted)",
    wrong "exporter.compute(query)"
}

does_not_compile! {
    /// Figures cannot be put into a result after it was protected.
    editing_a_result, "E0616",
    use "icelock_exporter::{Protected, Sheet}",
    given "mut protected: Protected, sheet: Sheet",
    right "protected.sheet()",
    wrong "protected.sheet = sheet"
}

does_not_compile! {
    /// A request is opened only after recovery has run.
    writing, "E0308",
    use "icelock_review::changes::{ChangeBody, propose}, icelock_review::{Caller, Gate}",
    given "gate: &Gate, caller: &Caller, body: &ChangeBody",
    right "propose(&gate.writer().unwrap(), caller, body)",
    wrong "propose(gate, caller, body)"
}
