//! Tests that a decision is carried out only while everything that it rests on still holds.

use serde_json::json;

use crate::support::{Parcel, Site, orders};

const SETTINGS: &str = "icelock.toml";
const METRICS: &str = "metrics/sales.yaml";

/// Creates a site where the export E-1 lacks one approval.
fn nearly_released() -> Site {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=12)));
    site.publish(&Parcel::new(2, orders(13..=24)));
    site.ask("orders --by region");
    site.json("approve E-1 --key senior --reason fine");
    site
}

#[track_caller]
fn must_be_stopped(site: &Site, reason: &str) {
    site.run("show E-1 --key reviewer").exits(0).prints(reason);
    site.run("approve E-1 --key reviewer --reason fine")
        .exits(1)
        .says(reason);
    assert_eq!(
        (site.state("E-1").as_str(), site.files("outbox").len()),
        ("pending", 0)
    );
}

#[test]
fn each_edit_that_an_export_would_not_pass_today_stops_it_with_the_reason() {
    let site = nearly_released();
    let filter = "row_filters: [{destinations: [partner], where: region <> 'north'}]\ndimensions:";
    let analyst = "roles = [\"analyst\"], clearance = \"INTERNAL\"";
    let edits = [
        (
            METRICS,
            "min_units: 3",
            "min_units: 30",
            "has stricter rules now",
        ),
        (METRICS, "unit: row", "unit: card", "has stricter rules now"),
        (
            METRICS,
            "dimensions:",
            filter,
            "has a row filter that E-1 was computed without",
        ),
        (
            METRICS,
            "  - name: region\n",
            "",
            "no longer declares region",
        ),
        (
            METRICS,
            "agg: count}",
            "agg: count, filter: id > 3}",
            "no longer declares orders",
        ),
        (SETTINGS, "floor = 1", "floor = 5", "floor"),
        (
            SETTINGS,
            "analyst = {",
            "# analyst = {",
            "analyst, who asked for E-1, is no longer declared",
        ),
        (
            SETTINGS,
            analyst,
            "roles = [\"operator\"], clearance = \"INTERNAL\"",
            "no longer has a role that may",
        ),
        (
            SETTINGS,
            analyst,
            "roles = [\"analyst\"], clearance = \"PUBLIC\"",
            "is no longer cleared for it",
        ),
        (
            SETTINGS,
            "label = \"INTERNAL\"",
            "label = \"PUBLIC\"",
            "no longer covers the label",
        ),
    ];
    for (file, from, to, reason) in edits {
        let before = site.read(file);
        site.edit(file, from, to);
        must_be_stopped(&site, reason);
        site.write(file, before);
    }
    let metrics = site.read(METRICS);
    site.remove(METRICS);
    must_be_stopped(&site, "metrics/sales.yaml is no longer in force");

    site.write(METRICS, metrics + "  - {name: unrelated, agg: count}\n");
    assert_eq!(
        site.json("approve E-1 --key reviewer --reason fine")["state"],
        "released"
    );
    site.run("audit verify").exits(0);
}

#[test]
fn a_stricter_metric_file_stops_an_export_although_the_rest_of_its_edit_awaits_review() {
    let site = nearly_released();
    site.edit(SETTINGS, "policy_changes = false", "");
    site.run("init").exits(0);
    site.edit(METRICS, "min_units: 3", "min_units: 30");
    site.write(
        METRICS,
        site.read(METRICS) + "  - {name: more, agg: count}\n",
    );
    site.run("init").exits(0);
    assert_eq!(site.state("C-1"), "pending");
    must_be_stopped(&site, "has stricter rules now");
}

#[test]
fn a_retraction_and_a_rollback_list_the_exports_that_wait_and_stop_them() {
    for is_rollback in [false, true] {
        let site = nearly_released();
        let first = site.json("table history sales.orders")[0]["snapshot"].clone();
        let line = if is_rollback {
            format!("table rollback sales.orders --to {first}")
        } else {
            "retract I-2".into()
        };
        site.json(&format!("{line} --key auditor --reason wrong"));
        site.run("show C-1 --key senior").exits(0).prints("E-1");
        site.json("approve C-1 --key senior --reason fine");
        must_be_stopped(
            &site,
            "E-1 read the rows of I-2, which C-1 has retracted since",
        );

        site.json("reject E-1 --key reviewer --reason retracted");
        assert_eq!(site.figures("orders --by region"), "north,6; south,6");
        site.release("E-2");
        site.run("audit verify").exits(0);
    }
}

#[test]
fn an_export_that_was_approved_and_has_not_left_is_stopped_too() {
    let site = nearly_released();
    std::fs::remove_dir_all(site.path("outbox/partner")).unwrap();
    site.write("outbox/partner", "");
    site.run("approve E-1 --key reviewer --reason fine");
    assert_eq!(site.state("E-1"), "approved");
    site.edit(METRICS, "min_units: 3", "min_units: 30");
    site.remove("outbox/partner");
    site.run("ingest");
    assert_eq!(site.files("outbox"), [""; 0]);
    site.run("show E-1 --key senior")
        .exits(0)
        .prints("has stricter rules now");
    assert_eq!(
        site.json("reject E-1 --key senior --reason stricter")["state"],
        "rejected"
    );
    site.run("audit verify").exits(0);
}

#[test]
fn a_delivery_whose_sender_has_lost_their_standing_must_be_signed_anew() {
    let site = Site::new();
    site.stage(&Parcel::new(1, orders(1..=12)));
    let before = site.read(SETTINGS);
    let unnamed = before.replace("signers = [\"operator\", ", "signers = [");
    let edits = [
        (
            before.replace(
                "key = \"keys/operator.pub\"",
                "keys = [{ file = \"keys/operator.pub\", revoked = true }]",
            ),
            "was revoked",
        ),
        (
            unnamed.replace("operator = {", "# operator = {"),
            "operator, who sent I-1, is no longer declared",
        ),
        (unnamed, "no longer signs for orders"),
        (
            before.replace("keys/operator.pub", "keys/stranger.pub"),
            "the key with which operator sent I-1 is no longer",
        ),
    ];
    for (settings, reason) in edits {
        site.write(SETTINGS, settings);
        site.run("approve I-1 --key senior --reason fine")
            .exits(1)
            .says(reason);
    }
    assert_eq!(
        site.json("reject I-1 --key senior --reason gone")["state"],
        "rejected"
    );
    site.publish(&Parcel::new(1, orders(1..=12)).signed_by("both"));

    site.run("audit verify").exits(0);
}

#[test]
fn an_operator_whose_loan_has_ended_neither_delivers_nor_reads() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=12)));
    let lent = "roles = [], lent = [{ role = \"operator\", until = 2020-01-01 }]";
    site.edit(SETTINGS, "roles = [\"operator\"]", lent);
    site.run("show I-1 --key operator")
        .exits(1)
        .hides("orders-1.csv");
    assert_eq!(site.json("status --key operator"), json!([]));
    site.put("inbox", &Parcel::new(2, orders(13..=14)));
    site.run("ingest")
        .exits(1)
        .says("is quarantined")
        .says("operator");
}

#[test]
fn no_one_approves_without_a_digest_what_has_changed_since_they_saw_it() {
    let site = Site::new();
    site.edit(SETTINGS, "approvals = 1", "mode = \"replace\"");
    site.stage(&Parcel::new(1, orders(1..=40)));
    site.stage(&Parcel::new(2, orders(41..=42)));
    let served = site.serve();
    site.run("show I-2 --key reviewer")
        .exits(0)
        .prints("0 removed");
    served
        .run("senior", "show I-2")
        .exits(0)
        .prints("0 removed");
    site.json("approve I-1 --key senior --reason fine");
    // This approval finds that main has changed, and has the delivery staged again.
    site.run("approve I-2 --key both --reason fine");
    assert_eq!(site.state("I-2"), "pending");

    let changed = "I-2 has changed since you may have seen it";
    site.run("approve I-2 --key reviewer --reason fine")
        .exits(1)
        .says(changed);
    served
        .run("senior", "approve I-2 --reason fine")
        .exits(1)
        .says(changed);
    assert_eq!(site.rows_on_main(), 40);
    served
        .run("senior", "show I-2")
        .exits(0)
        .prints("40 removed");
    assert_eq!(
        served.json("senior", "approve I-2 --reason fine")["state"],
        "published"
    );
}

#[test]
fn a_delivery_is_not_published_once_the_rows_that_it_refers_to_are_gone() {
    let site = Site::new();
    let contract = site
        .read("contracts/orders.yaml")
        .replace("name: orders", "name: returns")
        .replace(
            "{name: id, logicalType: integer, primaryKey: true}",
            "{name: id, logicalType: integer, relationships: [{to: orders.id}]}",
        );
    site.write("contracts/returns.yaml", contract);
    site.edit(
        SETTINGS,
        "orders.yaml\"\ntable = \"sales.returns\"",
        "returns.yaml\"\ntable = \"sales.returns\"",
    );
    site.publish(&Parcel::new(1, orders(1..=12)));
    site.stage(
        &Parcel::new(1, orders(3..=4))
            .header("orders", "returns")
            .signed_by("outsider"),
    );
    site.json("retract I-1 --key auditor --reason wrong");
    site.json("approve C-1 --key senior --reason fine");
    site.run("approve I-2 --key senior --reason fine");
    assert_eq!(site.state("I-2"), "quarantined");
}

#[test]
fn a_retraction_after_a_restore_does_not_stop_an_export_that_never_read_those_rows() {
    let site = Site::embedded();
    site.publish(&Parcel::new(1, orders(1..=12)));
    site.ask("orders --by region");
    site.publish(&Parcel::new(2, orders(13..=24)));
    let elsewhere = tempfile::tempdir().unwrap();
    let [backup, restored] =
        ["backup", "restored"].map(|name| elsewhere.path().join(name).display().to_string());
    site.run(&format!("backup {backup}")).exits(0);
    site.run(&format!("restore {backup} {restored} --key auditor"))
        .exits(0);
    let run = |line: &str| site.run(&format!("--site {restored} {line}")).exits(0);
    run("reconcile --accept --reason none");
    run("retract I-2 --key auditor --reason wrong").hides("E-1");
    run("approve C-1 --key senior --reason fine");
    run("approve E-1 --key senior --reason fine");
    run("approve E-1 --key reviewer --reason fine").prints("is released");
}
