//! Tests edits to the configuration that take effect only through review.

use serde_json::{Value, json};

use crate::support::{Parcel, Site, orders, wait_until};

const NOTE: &str = "{name: note, logicalType: string}";

fn points(site: &Site) -> Vec<String> {
    site.run("ingest").exits(0);
    let pending = site.json("list --kind change --state pending");
    let points = pending
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|change| change["change"]["points"].as_array().unwrap());
    points
        .map(|point| point["text"].as_str().unwrap().to_owned())
        .collect()
}

fn under_policy() -> Site {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "policy_changes = false",
        "policy_changes = true",
    );
    site.publish(&Parcel::new(1, orders(1..=12)));
    site
}

#[test]
fn a_delivery_waits_for_its_change_and_then_goes_on_by_itself() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=12)));
    let served = site.serve();
    site.edit(
        "contracts/orders.yaml",
        NOTE,
        "{name: remark, logicalType: string}",
    );
    site.edit("metrics/sales.yaml", "- name: note", "- name: remark");
    wait_until("the change", || {
        served.run("senior", "show C-1").status == Some(0)
    });
    served
        .run("senior", "show C-1")
        .prints("- drop note  [may break consumers]")
        .prints("- add remark (string)");
    site.edit(
        "contracts/orders.yaml",
        "{name: remark,",
        "{name: remark, id: note,",
    );
    wait_until("the second change", || {
        served.run("senior", "show C-2").status == Some(0)
    });
    site.put(
        "inbox",
        &Parcel::new(2, orders(13..=14).replace("note", "remark")),
    );
    wait_until("the wait", || {
        served
            .run("senior", "show I-2")
            .out
            .contains("waiting for C-2")
    });
    assert_eq!(site.state("C-1"), "withdrawn");
    served
        .run("senior", "approve C-2 --reason fine")
        .exits(0)
        .prints("rename note to remark");
    wait_until("the delivery", || site.state("I-2") == "pending");
    site.run("audit verify").exits(0);
}

#[test]
fn a_rejected_change_is_not_asked_for_again_by_itself() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=12)));
    site.edit("icelock.toml", "month(placed_at)", "region");
    assert_eq!(
        points(&site),
        ["partition new files by region, not by month(placed_at)"]
    );
    site.run("reject C-1 --key senior --reason no").exits(0);
    site.put("disk", &Parcel::new(2, orders(13..=14)));
    site.run("ingest disk")
        .exits(0)
        .says("since C-1 was rejected");
    std::fs::remove_dir_all(site.path("disk")).unwrap();
    site.run("table alter sales.orders --key auditor --reason `on second thought`")
        .exits(0);
    site.run("approve C-2 --key senior --reason yes").exits(0);
    site.run("ingest")
        .exits(0)
        .prints("I-2 (orders, sequence 2) is pending");
    site.run("table alter sales.orders --key auditor --reason more")
        .exits(1)
        .says("already matches");
}

#[test]
fn what_no_change_could_do_is_refused_with_the_way_out() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=12)));
    site.edit(
        "contracts/orders.yaml",
        NOTE,
        "{name: note, logicalType: integer}",
    );
    site.run("init")
        .exits(2)
        .says("note is string, which cannot become long")
        .says("give the new column another name");
}

#[test]
fn earlier_releases_still_protect_after_their_column_is_renamed() {
    let site = Site::new();
    site.publish(&Parcel::new(
        1,
        orders(1..=12)
            .replacen("Z,\n", "Z,rare\n", 1)
            .replace("Z,\n", "Z,usual\n"),
    ));
    assert_eq!(site.figures("orders --where note=usual"), "11");
    site.edit(
        "contracts/orders.yaml",
        NOTE,
        "{name: remark, physicalName: note, logicalType: string}",
    );
    site.run("ingest").exits(0);
    site.run("show C-1")
        .exits(0)
        .prints("a metric file would break");
    site.edit("metrics/sales.yaml", "- name: note", "- name: remark");
    site.run("approve C-1 --key senior --reason fine").exits(0);
    assert_eq!(site.figures("orders"), "");
}

#[test]
fn a_sum_is_the_same_sum_after_its_column_is_renamed() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=12)));
    assert_eq!(site.figures("revenue"), "84.00");
    site.edit(
        "contracts/orders.yaml",
        "name: amount",
        "name: price\n        physicalName: amount",
    );
    site.write(
        "metrics/sales.yaml",
        site.read("metrics/sales.yaml")
            .replace(": amount", ": price"),
    );
    site.run("ingest").exits(0).says("C-1");
    site.run("approve C-1 --key senior --reason fine")
        .exits(0)
        .prints("rename amount to price");
    assert_eq!(site.figures("revenue"), "84.00");
    site.publish(&Parcel::new(2, orders(13..=13).replace("amount", "price")));
    assert_eq!(site.figures("revenue"), "");
}

#[test]
fn a_label_is_raised_at_once_and_lowered_only_by_review() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=12)));
    site.edit(
        "icelock.toml",
        "label = \"CONFIDENTIAL\"",
        "label = \"INTERNAL\"",
    );
    site.edit(
        "contracts/orders.yaml",
        "classification: restricted",
        "classification: internal",
    );
    assert_eq!(
        points(&site),
        [
            "lower the table's label from CONFIDENTIAL to INTERNAL",
            "lower the classification of card from RESTRICTED to INTERNAL"
        ]
    );
    let id = site.stage(&Parcel::new(2, orders(13..=14)));
    site.run(&format!("show {id} --key junior")).exits(1);
    site.run(&format!("show {id} --key reviewer"))
        .exits(0)
        .hides_outside_base64("C13");
    site.run("approve C-1 --key reviewer --reason fine")
        .exits(1)
        .says("does not cover");
    site.run("approve C-1 --key senior --reason fine").exits(0);
    site.run(&format!(
        "show {} --key junior",
        site.stage(&Parcel::new(3, orders(15..=15)))
    ))
    .exits(0)
    .prints("C15");

    site.edit(
        "icelock.toml",
        "label = \"INTERNAL\"",
        "label = \"RESTRICTED\"",
    );
    assert_eq!(points(&site), [""; 0]);
    assert_eq!(
        site.json("table list")[0]["properties"]["icelock.label"],
        "RESTRICTED"
    );
    site.run("audit verify").exits(0);
}

#[test]
fn each_edit_that_widens_access_waits_and_each_that_narrows_it_does_not() {
    let site = under_policy();
    let settings = "icelock.toml";
    let contract = "contracts/orders.yaml";
    let metrics = "metrics/sales.yaml";
    let widenings = [
        (
            settings,
            "keys/junior.pub",
            "keys/stranger.pub",
            "junior has a new key",
        ),
        (
            settings,
            "roles = [\"analyst\"]",
            "roles = [\"analyst\", \"auditor\"]",
            "analyst gains the role auditor",
        ),
        (
            settings,
            "roles = [\"analyst\"]",
            "roles = [\"analyst\"], lent = [{ role = \"reviewer\", until = 2999-01-01 }]",
            "is lent the role",
        ),
        (
            settings,
            "clearance = \"PUBLIC\"",
            "clearance = \"PUBLIC//HR\"",
            "the clearance of trainee goes from PUBLIC to PUBLIC//HR",
        ),
        (
            settings,
            "approvals = 2",
            "approvals = 1",
            "the destination partner needs 1 approval, not 2",
        ),
        (
            settings,
            "approvals = 2",
            "approvals = 2\nraw_tables = true",
            "takes whole tables",
        ),
        (
            settings,
            "approvals = 2",
            "approvals = 2\n[destinations.more]\npath = \"outbox/more\"\nlabel = \"PUBLIC\"",
            "the destination more is new",
        ),
        (
            settings,
            "signers = [\"outsider\"]",
            "signers = [\"outsider\", \"both\"]",
            "both may sign for the feed returns",
        ),
        (
            settings,
            "approvals = 1",
            "approvals = 1\nmode = \"replace\"",
            "its mode is replace",
        ),
        (
            settings,
            "policy_changes = true",
            "policy_changes = false",
            "no longer reviewed",
        ),
        (
            settings,
            "[inspection]",
            "[inspection]\nallow_unsandboxed = true",
            "without the sandbox",
        ),
        (
            settings,
            "floor = 1",
            "floor = 1\nforget = [\"E-1\"]",
            "no longer protected against E-1",
        ),
        (settings, "floor = 1", "floor = 0", "as low as 0"),
        (
            settings,
            "floor = 1",
            "floor = 1\nbelow_floor = [\"metrics/sales.yaml\"]",
            "may have any `min_units`",
        ),
        (
            settings,
            "approvals = 1",
            "approvals = 1\nallow_repeats = true",
            "loads a file again",
        ),
        (
            settings,
            "[\"HR\"]",
            "[\"LEGAL\"]",
            "the levels, categories or aliases are others",
        ),
        (
            contract,
            "exclusiveMaximum: 10000",
            "maximum: 10000",
            "amount may now have a value that",
        ),
        (
            contract,
            "mustBeLessOrEqualTo: 100",
            "mustBeLessThan: 102",
            "the rule volume is weaker",
        ),
        (
            contract,
            "[north, south,",
            "[north, south, east,",
            "the rule known_region is weaker",
        ),
        (
            contract,
            "classification: restricted",
            "classification: internal",
            "the classification of card goes from",
        ),
        (
            settings,
            "[inspection]",
            "[limits]\nfiles = 99999",
            "a limit on deliveries is higher",
        ),
        (metrics, "min_units: 3", "min_units: 2", "its rules go from"),
        (
            metrics,
            "- name: note",
            "- name: id",
            "the dimension id is new",
        ),
        (
            "rules/starter.yar",
            "rule ",
            "private rule ",
            "scan rules in rules/starter.yar are changed",
        ),
    ];
    for (file, from, to, message) in widenings {
        let before = site.read(file);
        site.edit(file, from, to);
        let waiting = points(&site);
        assert!(
            waiting.iter().any(|point| point.contains(message)),
            "{message:?} is not in {waiting:?}"
        );
        site.write(file, before);
        // Whatever an edit took away is given back only by review.
        if !points(&site).is_empty() {
            site.carry_out(
                site.json("list --kind change --state pending")[0]["id"]
                    .as_str()
                    .unwrap(),
            );
        }
    }
    let narrowings = [
        (settings, "junior = ", "# junior = "),
        (
            settings,
            "approvals = 1",
            "approvals = 2\nformats = [\"csv\"]",
        ),
        (contract, "exclusiveMaximum: 10000", "maximum: 9000"),
        (
            contract,
            "mustBeLessOrEqualTo: 100",
            "mustBeBetween: [0, 50]",
        ),
        (contract, "[north, south, \"o'hare\"]", "[north, south]"),
        (metrics, "min_units: 3", "min_units: 30"),
        (metrics, "  - name: note\n", ""),
    ];
    for (file, from, to) in narrowings {
        site.edit(file, from, to);
        assert_eq!(points(&site), [""; 0], "{to}");
    }
    site.run("audit verify").exits(0);
}

#[test]
fn a_new_reviewer_counts_only_once_approved_and_the_same_edit_removes_another_at_once() {
    let site = under_policy();
    let id = site.stage(&Parcel::new(2, orders(13..=14)));
    let served = site.serve();
    site.edit("icelock.toml", "reviewer = {", "# reviewer = {");
    let added =
        site.json("person add stranger keys/stranger.pub --role reviewer --clearance RESTRICTED");
    assert!(
        added["permits"][0]
            .as_str()
            .unwrap()
            .contains("Feeds: orders, returns. Destinations: partner")
    );
    assert_eq!(added["change"], "C-1");
    for key in ["stranger", "reviewer"] {
        site.run(&format!("approve C-1 --key {key} --reason me"))
            .exits(1)
            .says("belongs to no one");
        served.run(key, "queue").exits(1);
    }
    served
        .run("junior", "show C-1")
        .exits(0)
        .prints("stranger is new: reviewer, cleared for RESTRICTED")
        .prints("+[people.stranger]");
    served
        .run("junior", "approve C-1 --reason known")
        .exits(0)
        .prints("is pending");
    site.run("approve C-1 --key senior --reason known")
        .exits(0)
        .prints("is published");
    assert_eq!(
        served.json("stranger", &format!("approve {id} --reason fine"))["state"],
        "published"
    );
    drop(served);
    site.run("audit verify").exits(0);

    site.edit(
        "icelock.toml",
        "policy_changes = true",
        "policy_changes = true\napprovals = 2\nreviewers = [\"senior\"]",
    );
    site.run("ingest")
        .exits(2)
        .says("this would leave 1 reviewer to approve changes of policy");
}

#[test]
fn a_feed_is_added_from_a_sample_and_a_mistake_writes_nothing() {
    let site = Site::new();
    site.write("sample.csv", "code,weight\na,1.5\nb,2.25\n");
    let add = "feed add parcels --from sample.csv --table post.parcels --label INTERNAL --signer";
    let before = site.read("icelock.toml");
    site.run(&format!("{add} analyst"))
        .exits(2)
        .says("analyst does not have the role operator");
    site.run("person add twin keys/senior.pub --role reviewer --clearance PUBLIC")
        .exits(2)
        .says("have the same key");
    assert_eq!(
        (site.read("icelock.toml"), site.files("contracts").len()),
        (before, 1)
    );
    site.run(&format!("{add} operator"))
        .exits(0)
        .prints("operator may send deliveries up to INTERNAL that add rows to post.parcels");
    site.run(&format!("{add} operator"))
        .exits(2)
        .says("is declared already");
    site.run(
        "pack --feed parcels --sequence 1 --label INTERNAL --key operator --out inbox sample.csv",
    )
    .exits(0);
    let judged: Value = site.json("ingest");
    assert_eq!(
        json!([judged[0]["state"], judged[0]["rows"]]),
        json!(["pending", 2])
    );
}

#[test]
fn a_raised_label_outlasts_its_columns_name_its_column_and_its_feed() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=4).replace("Z,\n", "Z,tender\n")));
    let sees = || site.run("show I-1 --key reviewer").out.contains("tender");
    site.write(
        "metrics/sales.yaml",
        site.read("metrics/sales.yaml")
            .replace("  - name: note\n", ""),
    );
    site.edit(
        "contracts/orders.yaml",
        NOTE,
        "{name: remark, id: note, logicalType: string}",
    );
    site.run("ingest").exits(0);
    site.run("approve C-1 --key senior --reason fine").exits(0);
    assert!(sees());

    // The column's label is raised while another change waits, and is lowered again before that
    // change is decided.
    let plain = "{name: remark, id: note, logicalType: string}";
    let classified = "{name: remark, id: note, logicalType: string, classification: restricted}";
    site.edit(
        "contracts/orders.yaml",
        plain,
        &format!("{classified}\n      - {{name: more, logicalType: string}}"),
    );
    assert_eq!(
        points(&site),
        ["add more (string), null in the rows that are there"]
    );
    site.edit("contracts/orders.yaml", classified, plain);
    assert!(
        points(&site)
            .contains(&"lower the classification of remark from RESTRICTED to PUBLIC".to_owned())
            && !sees()
    );

    site.edit("contracts/orders.yaml", &format!("- {plain}"), "");
    assert!(points(&site).contains(&"drop remark".to_owned()));
    site.run("approve C-4 --key reviewer --reason fine")
        .exits(1)
        .says("does not cover");
    site.run("approve C-4 --key senior --reason fine").exits(0);
    assert!(!sees());

    site.edit(
        "icelock.toml",
        "label = \"CONFIDENTIAL\"",
        "label = \"RESTRICTED\"",
    );
    site.run("ingest").exits(0);
    site.edit(
        "icelock.toml",
        "[feeds.orders]\ncontract = \"contracts/orders.yaml\"\ntable = \"sales.orders\"",
        "[feeds.other]\ncontract = \"contracts/orders.yaml\"\ntable = \"sales.other\"",
    );
    site.run("show I-1 --key reviewer").exits(1);
    site.run("show I-1 --key senior").exits(0).prints("tender");
}

#[test]
fn a_rule_is_not_lost_by_a_rename_and_a_quorum_not_by_removing_its_feed() {
    let site = under_policy();
    site.edit(
        "contracts/orders.yaml",
        "- name: region\n        logicalType: string\n        required: true\n        \
         logicalTypeOptions: {minLength: 4,",
        "- name: area\n        id: region\n        logicalType: string\n        required: \
         true\n        logicalTypeOptions: {",
    );
    assert!(
        points(&site)
            .iter()
            .any(|point| point.contains("region may now have a value that"))
    );

    let site = under_policy();
    let strict = "[feeds.strict]\ncontract = \"contracts/orders.yaml\"\ntable = \"sales.orders\"\n\
         label = \"CONFIDENTIAL\"\nsigners = [\"outsider\"]\napprovals = 2\npartition_by = \
         [\"month(placed_at)\"]\n";
    site.write("icelock.toml", site.read("icelock.toml") + strict);
    site.run("table hold sales.orders --name court --for 1y --key auditor --reason case")
        .exits(0);
    site.run("ingest").exits(0);
    site.carry_out("C-1");
    site.edit("icelock.toml", strict, "");
    assert_eq!(
        points(&site),
        ["without the feed strict, changes to sales.orders are more easily approved"]
    );
    site.run("table lift sales.orders --name court --key auditor --reason over")
        .exits(0)
        .prints("it needs 2 approvals");
}
