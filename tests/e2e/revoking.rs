//! Tests that taking access away works at once, whatever else the edit does, and that granting
//! access needs review by default.

use serde_json::json;

use crate::support::{Parcel, Site, orders, wait_until};

const SETTINGS: &str = "icelock.toml";
const STRANGER: &str = "[people]\nstranger = \
     { key = 'keys/stranger.pub', roles = ['reviewer'], clearance = 'RESTRICTED' }";

fn with_defaults() -> Site {
    let site = Site::new();
    site.edit(SETTINGS, "policy_changes = false\n", "");
    site
}

#[test]
fn people_whom_a_broken_edit_removes_are_gone_at_once_and_it_adds_no_one() {
    let site = Site::new();
    site.stage(&Parcel::new(1, orders(1..=12)).signed_by("both"));
    let served = site.serve();
    let reviewer = served.browser("reviewer");
    let senior = served.browser("senior");
    let good = site.read(SETTINGS);
    // The feed still names the operator.
    let broken = good
        .replace("operator = {", "# operator = {")
        .replace("reviewer = {", "# reviewer = {");
    site.write(SETTINGS, broken.replace("[people]", STRANGER));
    site.run("init").exits(2).says("operator");

    reviewer.get("/requests/I-1").is(401);
    for person in ["reviewer", "stranger"] {
        served.run(person, "approve I-1 --reason fine").exits(1);
    }
    senior.get("/requests").is(200).shows("is not in force");
    assert_eq!(senior.get("/api/v1/me").json()["unapplied_edit"], "broken");
    site.put("inbox", &Parcel::new(2, orders(13..=14)));
    served.wait_for("is quarantined");
    assert_eq!(
        served.json("senior", "approve I-1 --reason fine")["state"],
        "published"
    );

    site.write(SETTINGS, good);
    senior.get("/requests").is(200).hides("is not in force");
    served.run("reviewer", "show I-1").exits(0);
    site.run("audit verify").exits(0);
}

#[test]
fn while_the_people_cannot_be_read_nothing_is_admitted_decided_or_shown() {
    let site = Site::new();
    site.stage(&Parcel::new(1, orders(1..=12)));
    let digest = site.json("show I-1")["digest"].clone();
    let served = site.serve();
    let senior = served.browser("senior");
    let good = site.read(SETTINGS);
    site.edit(SETTINGS, "[people]", "[people");
    site.put("inbox", &Parcel::new(2, orders(13..=14)));
    served.wait_for("nothing is admitted, decided or shown");

    for path in ["/requests/I-1", "/api/v1/requests/I-1", "/feeds"] {
        senior
            .get(path)
            .is(503)
            .shows("is not in force")
            .hides("orders");
    }
    let decision = json!({ "verdict": "approve", "reason": "r", "digest": digest });
    senior
        .post("/api/v1/requests/I-1/decision", decision)
        .is(503);
    assert_eq!(site.files("inbox").len(), 3);

    site.write(SETTINGS, good);
    wait_until("the delivery", || {
        served.run("senior", "show I-2").out.contains("is pending")
    });
    assert_eq!(site.state("I-1"), "pending");
}

#[test]
fn a_broken_edit_still_raises_a_label_and_a_threshold() {
    let site = Site::new();
    site.publish(&Parcel::new(
        1,
        orders(1..=12).replace("Z,\n", "Z,tender\n"),
    ));
    site.ask("orders --by region");
    let served = site.serve();
    served.run("reviewer", "show I-1").exits(0).prints("tender");
    site.edit(SETTINGS, "[inspection]", "[inspection]\nmisspelt = 1");
    site.edit(
        "contracts/orders.yaml",
        "{name: note,",
        "{name: note, classification: restricted,",
    );
    site.edit("metrics/sales.yaml", "min_units: 3", "min_units: 30");
    served.run("reviewer", "show I-1").exits(0).hides("tender");
    served
        .run("senior", "approve E-1 --reason fine")
        .exits(1)
        .says("has stricter rules now");
}

#[test]
fn setting_up_is_immediate_and_once_a_site_has_published_no_one_widens_it_alone() {
    let site = with_defaults();
    site.edit(SETTINGS, "[people]", STRANGER);
    site.run("queue --key stranger").exits(0);
    site.publish(&Parcel::new(1, orders(1..=12)));

    let before = site.read(SETTINGS);
    site.make_key("puppet");
    let puppet = "[people]\npuppet = \
         { key = 'keys/puppet.pub', roles = ['reviewer', 'analyst'], clearance = 'RESTRICTED' }";
    let destination =
        "[destinations.own]\npath = 'outbox/own'\nlabel = 'RESTRICTED'\nraw_tables = true\n";
    for review in [
        "[review]",
        "[review]\npolicy_changes = false",
        "[review]\napprovals = 1",
    ] {
        site.write(
            SETTINGS,
            before
                .replace("[people]", puppet)
                .replace("[review]", review)
                + destination,
        );
        site.run("init").exits(0);
        site.run("queue --key puppet")
            .exits(1)
            .says("belongs to no one");
        site.run("table export sales.orders --to own --purpose p --key auditor")
            .exits(1);
    }
    let change = site.json("list --kind change --state pending")[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    let served = site.serve();
    served
        .browser("senior")
        .get("/requests")
        .is(200)
        .shows("is not in force");
    site.carry_out(&change);
    site.run("queue --key puppet").exits(0);
    site.run("audit verify").exits(0);
}

#[test]
fn a_site_with_one_reviewer_needs_one_approval_and_cannot_lose_that_reviewer() {
    let site = with_defaults();
    site.edit(SETTINGS, "[review]", "[review]\nreviewers = ['senior']");
    site.publish(&Parcel::new(1, orders(1..=12)));
    site.edit(
        SETTINGS,
        "clearance = \"PUBLIC\"",
        "clearance = \"INTERNAL\"",
    );
    site.run("init").exits(0);
    assert_eq!(
        site.json("approve C-1 --key senior --reason fine")["state"],
        "published"
    );

    site.edit(
        SETTINGS,
        "key = \"keys/senior.pub\"",
        "keys = [{ file = \"keys/senior.pub\", revoked = true }]",
    );
    site.run("init")
        .exits(2)
        .says("this would leave 0 reviewers to approve changes of policy");
}

#[test]
fn an_edit_that_awaits_review_is_checked_as_a_whole_first() {
    let site = with_defaults();
    site.publish(&Parcel::new(1, orders(1..=12)));
    site.write(
        "metrics/sales.yaml",
        site.read("metrics/sales.yaml") + "  - {name: more, agg: sum, expr: unknown}\n",
    );
    site.run("init").exits(2).says("unknown");
    site.edit("metrics/sales.yaml", "expr: unknown", "expr: id");
    site.run("init").exits(0);
    assert_eq!(site.json("list --kind change").as_array().unwrap().len(), 1);
}

/// Publishes rows with a note that `reviewer` may read, and leaves the export E-1 pending.
fn with_tender_notes(site: Site) -> Site {
    site.publish(&Parcel::new(
        1,
        orders(1..=12).replace("Z,\n", "Z,tender\n"),
    ));
    site.ask("orders --by note");
    site
}

#[test]
fn a_contract_a_metric_file_or_a_label_that_cannot_be_read_holds_its_table_back() {
    let site = with_tender_notes(Site::new());
    let served = site.serve();
    let slips = [
        (
            "contracts/orders.yaml",
            "{name: note,",
            "{name: note, requird: true,",
            true,
        ),
        (
            "contracts/orders.yaml",
            "{name: note,",
            "{name: note, classification: restrictd,",
            true,
        ),
        (
            SETTINGS,
            "label = \"CONFIDENTIAL\"",
            "label = \"RESTRICTD\"",
            true,
        ),
        (
            "metrics/sales.yaml",
            "dimensions:",
            "descripton: x\ndimensions:",
            false,
        ),
    ];
    for (file, from, to, is_masked) in slips {
        let before = site.read(file);
        site.edit(file, from, to);
        let held_back = format!("an edit of {file} is not in force and may restrict sales.orders");
        served
            .run("senior", "approve E-1 --reason fine")
            .exits(1)
            .says(&held_back);
        served
            .run("analyst", "export orders --to partner --purpose p")
            .exits(1)
            .says(&held_back);
        assert_eq!(
            served
                .run("reviewer", "show I-1")
                .exits(0)
                .out
                .contains("tender"),
            !is_masked
        );
        site.write(file, before);
    }
    served.run("reviewer", "show I-1").exits(0).prints("tender");
    site.release("E-1");
}

#[test]
fn a_new_category_applies_at_once_and_a_clearance_for_it_waits() {
    let site = with_tender_notes(with_defaults());
    site.edit(SETTINGS, "[\"HR\"]", "[\"HR\", \"MED\"]");
    site.edit(
        SETTINGS,
        "[\"reviewer\"], clearance = \"RESTRICTED\"",
        "[\"reviewer\"], clearance = \"RESTRICTED//MED\"",
    );
    site.edit(
        "contracts/orders.yaml",
        "{name: note,",
        "{name: note, classification: INTERNAL//MED,",
    );
    site.run("init").exits(0);
    site.run("show I-1 --key senior").exits(0).hides("tender");
    site.run("approve E-1 --key reviewer --reason fine")
        .exits(1);
    site.carry_out("C-1");
    site.run("show I-1 --key senior").exits(0).prints("tender");
    site.run("audit verify").exits(0);
}

#[test]
fn an_edit_of_the_levels_lists_its_other_widenings_and_holds_back_what_has_a_new_one() {
    let site = with_tender_notes(with_defaults());
    site.edit(
        SETTINGS,
        "\"CONFIDENTIAL\", \"RESTRICTED\"]",
        "\"CONFIDENTIAL\", \"SECRET\", \"RESTRICTED\"]",
    );
    site.edit(
        SETTINGS,
        "[\"reviewer\"], clearance = \"INTERNAL\"",
        "[\"reviewer\"], clearance = \"SECRET\"",
    );
    site.edit(
        "contracts/orders.yaml",
        "{name: note,",
        "{name: note, classification: SECRET,",
    );
    site.edit("contracts/orders.yaml", "minLength: 4, ", "");
    site.run("init").exits(0);
    site.run("show I-1 --key reviewer").exits(0).hides("tender");
    site.run("approve E-1 --key reviewer --reason fine")
        .exits(1)
        .says("may restrict sales.orders");
    let points = site.json("show C-1 --key senior")["change"]["points"].to_string();
    assert!(
        points.contains("junior goes from INTERNAL to SECRET") && points.contains("region"),
        "{points}"
    );
    assert!(
        !points.contains("senior") && !points.contains("label of the feed"),
        "{points}"
    );

    site.json("reject C-1 --key senior --reason no");
    site.run("init")
        .exits(0)
        .says("An edit of the configuration was rejected");
}
