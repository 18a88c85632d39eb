//! Tests disclosure control within one exported table, and across releases.

use serde_json::json;

use crate::support::{HEADER, Parcel, Site, orders};

/// Creates a site where north has 9 orders, south has 9, and o'hare has 2.
fn site() -> Site {
    let site = Site::new();
    site.publish(&Parcel::new(
        1,
        orders(1..=20)
            .replace("19,north", "19,o'hare")
            .replace("20,south", "20,o'hare"),
    ));
    site
}

/// Creates a site with one order for each region, customer and amount. The customer is stored in
/// `note`.
fn spending(rows: &[(&str, &str, i32)]) -> Site {
    let site = Site::new();
    site.edit("contracts/orders.yaml", "minimum: 0, ", "");
    let row = |((region, customer, amount), id): (&(&str, &str, i32), u32)| {
        format!("{id},{region},{amount},C{id},2024-01-01T00:00:00Z,{customer}\n")
    };
    site.publish(&Parcel::new(
        1,
        HEADER.to_owned() + &rows.iter().zip(1..).map(row).collect::<String>(),
    ));
    site
}

#[test]
fn a_total_and_all_but_a_small_group_do_not_both_leave() {
    let site = site();
    assert_eq!(site.figures("orders"), "20");
    assert_eq!(site.figures("orders --where region!=o'hare"), "");
    site.run("show E-2 --key senior")
        .prints("with E-1 this would reveal a group of 2");
    site.run("show E-2 --key analyst --json").hides("reveal");
    assert_eq!(site.figures("orders --by region"), "south,9");
    assert_eq!(site.figures("orders --where region=north"), "");
    // Withheld counts do not restrict sums, and a repeated question reveals nothing new.
    assert_eq!(
        site.figures("revenue --by region"),
        "north,85.50; south,94.50"
    );
    assert_eq!(
        (site.figures("orders"), site.figures("orders --by region")),
        ("20".into(), "south,9".into())
    );
    assert_eq!(site.figures("mean_amount"), "");
}

#[test]
fn the_memory_spans_destinations_and_metric_files() {
    let site = site();
    site.write(
        "metrics/other.yaml",
        "name: other\ntable: sales.orders\nlabel: INTERNAL\ndisclosure: \
         {min_units: 1, unit: row}\nmetrics: \
         [{name: cents, agg: sum, expr: AMOUNT * 100, filter: length(region) = 5}]",
    );
    site.edit(
        "icelock.toml",
        "[destinations.partner]",
        "[destinations.press]\npath = \"outbox/press\"\nlabel = \"INTERNAL\"\n\
         [destinations.partner]",
    );
    site.json("export revenue --to press --purpose p --key both");
    site.release("E-1");
    assert_eq!(site.figures("cents"), "");
}

#[test]
fn rejection_withdrawal_and_expiry_free_an_exports_cells() {
    for end in [
        "reject E-1 --key senior --reason no",
        "withdraw E-1 --key analyst",
        "",
    ] {
        let site = site();
        site.ask("orders");
        if end.is_empty() {
            site.edit(
                "icelock.toml",
                "approvals = 2",
                "approvals = 2\nexpires_after = \"1ms\"",
            );
        } else {
            site.run("withdraw E-1 --key both")
                .exits(1)
                .says("not an export or a change that both asked for");
            site.run(end).exits(0);
            site.run("withdraw E-1 --key analyst")
                .exits(1)
                .says("only a pending request");
        }
        assert_eq!(site.figures("orders --where region!=o'hare"), "18");
        site.run("audit verify").exits(0);
    }
}

#[test]
fn two_requests_at_once_cannot_slip_past_each_other() {
    let site = site();
    let questions = [
        "orders",
        "orders --where region!=o'hare",
        "orders --where region=north,south",
        "orders",
    ];
    let running = questions.map(|question| {
        site.start(&format!(
            "export {question} --to partner --purpose p --key analyst"
        ))
    });
    for one in running {
        one.finish().exits(0);
    }
    let all = site.json("list --kind export");
    let mut left = Vec::from_iter(
        (1..=4).map(|n| site.json(&format!("show E-{n}"))["export"]["result"]["rows"].to_string()),
    );
    left.sort();
    left.dedup();
    assert_eq!(left.len(), 2, "{all:#}");
    assert_eq!(left[1], "[]");
}

#[test]
fn the_same_question_waits_until_enough_has_changed() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=20)));
    let first = site.main().unwrap();
    assert_eq!(site.figures("orders --by region"), "north,10; south,10");
    site.publish(&Parcel::new(2, orders(21..=25)));
    assert_eq!(site.figures("orders --by region"), "north,13");
    assert_eq!(site.figures("orders"), "");
    assert_eq!(site.figures(&format!("orders --as-of {first}")), "20");
    site.publish(&Parcel::new(3, orders(26..=31)));
    assert_eq!(site.figures("orders --by region"), "north,16; south,15");
    site.run("export orders --as-of 7 --to partner --purpose p --key analyst")
        .exits(1)
        .says("no snapshot or hold");
    site.stage(&Parcel::new(4, orders(40..=50)));
    site.run("export orders --as-of staging_I_4 --to partner --purpose p --key analyst")
        .exits(1);
    site.run(&format!(
        "export orders --as-of {} --to partner --purpose p --key analyst",
        site.refs()[1].1
    ))
    .exits(1);
}

#[test]
fn what_was_given_away_under_a_lower_threshold_is_reported() {
    let site = site();
    site.edit("metrics/sales.yaml", "min_units: 3", "min_units: 1");
    assert_eq!(
        site.figures("orders --by region"),
        "north,9; o'hare,2; south,9"
    );
    site.edit("metrics/sales.yaml", "min_units: 1", "min_units: 3");
    assert_eq!(site.figures("orders"), "20");
    site.run("show E-2 --key senior")
        .prints("already give away")
        .prints("a group of 2");
}

#[test]
fn totals_come_with_secondary_suppression() {
    let site = site();
    assert_eq!(
        site.figures("orders --by region --totals"),
        "south,9; (all),20"
    );
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=18)));
    let figures = site.figures("orders --by region,day --totals");
    assert!(
        figures.starts_with(
            "north,2024-01-15,3; north,2024-02-15,3; north,2024-03-15,3; north,(all),9; south"
        ),
        "{figures}"
    );
    assert!(
        figures.ends_with("(all),2024-03-15,6; (all),(all),18"),
        "{figures}"
    );
}

#[test]
fn thresholds_count_the_units_that_contribute() {
    let site = spending(&[
        ("north", "a", 5),
        ("north", "a", 5),
        ("north", "b", 5),
        ("north", "", 5),
        ("south", "a", 5),
        ("south", "b", 5),
        ("south", "c", 5),
    ]);
    site.edit("metrics/sales.yaml", "unit: row", "unit: note");
    assert_eq!(site.figures("orders revenue --by region"), "south,3,15.00");
    site.run("show E-1 --key senior")
        .prints("only 2 units (note)");
    assert_eq!(site.figures("orders"), "");
}

#[test]
fn a_dominated_sum_is_withheld_whatever_its_sign() {
    let site = spending(&[
        ("north", "a", -900),
        ("north", "b", 50),
        ("north", "c", 40),
        ("south", "d", -50),
        ("south", "e", 40),
        ("south", "f", -30),
    ]);
    assert_eq!(
        site.figures("orders revenue mean_amount --by region"),
        "north,3,,; south,3,-40.00,-13.333333333333334"
    );
    site.run("show E-1 --key senior")
        .prints("the largest contributors dominate");
    site.release("E-1");
    let provenance: serde_json::Value =
        serde_json::from_str(&site.read("outbox/partner/partner-000001.provenance.json")).unwrap();
    assert_eq!(
        (
            &provenance["disclosure"]["dominance"],
            &provenance["disclosure"]["p_percent"]
        ),
        (&json!({ "n": 2, "k": 90 }), &json!(10))
    );
    assert!(
        site.read("outbox/partner/partner-000001.csv")
            .contains("south,3,-40.00,")
    );
}

#[test]
fn a_sum_is_protected_whatever_it_reads_and_whatever_read_its_column_before() {
    let rows = [
        ("north", "900", 900),
        ("north", "50", 50),
        ("north", "40", 40),
        ("south", "9", 9),
        ("south", "9", 9),
        ("south", "9", 9),
    ];
    let site = spending(&rows);
    let more = "  - {name: noted, agg: sum, expr: CAST(note AS INT)}\n  - \
         {name: padded, agg: sum, expr: amount + 5000}\n";
    site.write("metrics/sales.yaml", site.read("metrics/sales.yaml") + more);
    assert_eq!(
        site.figures("padded --by region"),
        "north,15990.00; south,15027.00"
    );
    assert_eq!(site.figures("revenue --by region --totals"), "south,27.00");
    // Once three more customers have each spent as much, the total is no longer dominated.
    let site = spending(&[&rows[..], &[("o'hare", "500", 500); 3]].concat());
    site.write("metrics/sales.yaml", site.read("metrics/sales.yaml") + more);
    site.ask("padded --by region");
    for metric in ["revenue", "noted"] {
        assert_eq!(
            site.figures(&format!("{metric} --by region --totals"))
                .matches(';')
                .count(),
            1,
            "{metric}"
        );
    }
}

#[test]
fn a_sum_and_its_average_do_not_tell_that_few_values_are_missing() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=8).replace("8.50", "")));
    assert_eq!(site.figures("orders mean_amount"), "8,4.5");
    assert_eq!(site.figures("revenue"), "");
}

#[test]
fn an_old_expression_that_fails_on_new_rows_blocks_nothing() {
    let site = Site::new();
    site.edit(
        "metrics/sales.yaml",
        "- name: note",
        "- {name: code, expr: CAST(note AS INT)}",
    );
    site.publish(&Parcel::new(1, orders(1..=6).replace("Z,\n", "Z,7\n")));
    assert_eq!(site.figures("orders --by code"), "7,6");
    site.publish(&Parcel::new(2, orders(7..=7).replace("Z,\n", "Z,n/a\n")));
    assert_eq!(site.figures("orders"), "");
    site.edit("icelock.toml", "[exports]", "[exports]\nforget = [\"E-1\"]");
    assert_eq!(site.figures("orders"), "7");
    site.run("show E-3 --key senior")
        .prints("not protected against E-1");
}

#[test]
fn past_a_limit_a_request_is_refused_with_a_remedy() {
    for (setting, message) in [
        ("max_steps = 100", "`max_steps` raised"),
        ("max_groups = 2", "`max_groups` raised"),
        ("max_rows = 1", "more than 1 row"),
    ] {
        let site = site();
        site.edit(
            "icelock.toml",
            "[exports]",
            &format!("[exports]\n{setting}"),
        );
        site.run("export orders --by region --to partner --purpose p --key analyst")
            .exits(1)
            .says(message);
        assert_eq!(site.json("list --kind export"), json!([]));
    }
}
