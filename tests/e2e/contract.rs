//! Tests each way in which rows can break a contract.

use serde_json::json;

use crate::support::{HEADER, Parcel, Site, orders};

fn site() -> Site {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=4)));
    site
}

#[test]
fn each_breach_by_a_value_names_its_file_line_and_column() {
    let site = site();
    for (from, to, column, message) in [
        ("6,south", "6.5,south", "id", "\"6.5\" is not an integer"),
        (
            "6,south",
            ",south",
            "id",
            "has no value, and one is required",
        ),
        (
            "6,south",
            "6,NA",
            "region",
            "has no value, and one is required",
        ),
        (
            "6,south",
            "6,so",
            "region",
            "\"so\" is shorter than 4 characters",
        ),
        (
            "6,south",
            "6,south-south-west",
            "region",
            "is longer than 12 characters",
        ),
        (
            "6.50",
            "6.505",
            "amount",
            "\"6.505\" has more than 2 decimal places",
        ),
        (
            "6.50",
            "-0.01",
            "amount",
            "\"-0.01\" is below the minimum of 0",
        ),
        ("6.50", "10000", "amount", "is not below 10000"),
        ("C6", "c6", "card", "\"c6\" does not match ^C\\d+$"),
        (
            "C6,2024-01-15T12:00:00Z",
            "C6,2024-01-15T12:00:00",
            "placed_at",
            "has no time zone",
        ),
        (
            "6,south",
            "5,south",
            "id",
            "(5) repeats the primary key of orders-2.csv:2",
        ),
        (
            "6,south",
            "3,south",
            "id",
            "(3) is a primary key that main already has, from I-1",
        ),
    ] {
        site.put(
            "inbox",
            &Parcel::new(2, orders(5..=8).replacen(from, to, 1)),
        );
        let finding = &site.must_quarantine("contract", message)["findings"][0];
        assert_eq!(
            json!([finding["file"], finding["line"], finding["column"]]),
            json!(["orders-2.csv", 3, column])
        );
    }
}

#[test]
fn the_columns_must_be_exactly_the_contracts() {
    let site = site();
    for (content, message) in [
        (
            orders(5..=8).replace("amount", "amuont"),
            "did you mean `amount`?",
        ),
        (
            orders(5..=8).replace(",\n", "\n").replace(",note", ""),
            "note  the file lacks this column",
        ),
        (
            orders(5..=8).replace('\n', ",extra\n"),
            "extra  this column is not in the contract",
        ),
        (
            orders(5..=8).replace("note", "ID"),
            "this column stands twice",
        ),
        (
            orders(5..=8).replace(HEADER, ""),
            "the file names few or none of the contract's columns",
        ),
    ] {
        site.put("inbox", &Parcel::new(2, content));
        site.must_quarantine("contract", message);
    }
}

#[test]
fn each_kind_of_quality_rule_quarantines() {
    let site = site();
    for (content, message) in [
        (
            orders(5..=8).replacen("south", "west", 1),
            "\"west\" is not one of the 3 allowed values",
        ),
        (
            orders(5..=8).replace("C6", "C0").replace("C7", ""),
            "rule card_present: 2 missing values; must be 0",
        ),
        (
            orders(5..=8).replace("C6", "C5"),
            "rule card_once: 1 duplicate; must be 0",
        ),
        (
            orders(5..=105),
            "rule volume: 101 rows; must be at most 100",
        ),
        (
            orders(5..=8).replacen("2024", "2124", 2),
            "2 is the result of the rule no_future; it must be 0",
        ),
    ] {
        site.put("inbox", &Parcel::new(2, content));
        site.must_quarantine("quality", message);
    }
}

#[test]
fn only_the_severity_warning_reaches_the_reviewer() {
    let site = site();
    let half_without_amounts = orders(5..=8).replace("5.50", "NA").replace("6.50", "");
    let id = site.stage(&Parcel::new(2, half_without_amounts.clone()));
    site.run(&format!("show {id} --key reviewer"))
        .exits(0)
        .prints("Warnings\n  amount  rule amount_present: 2 nulls (50.00%); must be less than 50%");

    site.run(&format!("reject {id} --key senior --reason gaps"))
        .exits(0);
    site.edit(
        "contracts/orders.yaml",
        "severity: warning",
        "severity: info",
    );
    site.put("inbox", &Parcel::new(3, half_without_amounts));
    site.must_quarantine("quality", "rule amount_present");
}

#[test]
fn a_query_that_fails_on_the_rows_is_no_pass_even_as_a_warning() {
    let site = site();
    site.edit(
        "contracts/orders.yaml",
        "count(*) FROM {object} WHERE placed_at > '2100-01-01'\"",
        "max(1 / (id - 6)) FROM {object}\", severity: warning",
    );
    site.put("inbox", &Parcel::new(2, orders(5..=8)));
    site.must_quarantine("quality", "kept the rule no_future from giving a result");
}

#[test]
fn a_query_can_only_read_the_rows_that_it_is_given() {
    let site = Site::new();
    site.write("rows.csv", orders(1..=4));
    let contract = site.read("contracts/orders.yaml");
    for query in [
        "COPY (SELECT 1) TO 'leak.csv'",
        "CREATE TABLE t AS SELECT 1",
        "SELECT count(*) FROM 'rows.csv'",
        "SELECT count(nope) FROM {object}",
    ] {
        site.write(
            "other.yaml",
            contract.replace(
                "SELECT count(*) FROM {object} WHERE placed_at > '2100-01-01'",
                query,
            ),
        );
        site.run("check --contract other.yaml rows.csv")
            .exits(2)
            .says("other.yaml:33: the query of the rule no_future cannot run");
    }
    assert!(!site.path("leak.csv").exists());
}

#[test]
fn a_rule_on_the_whole_table_sees_main_and_is_run_again_before_publishing() {
    let site = site();
    site.edit(
        "contracts/orders.yaml",
        "count(*) FROM {object} WHERE placed_at > '2100-01-01'\", mustBe: 0",
        "count(ID) FROM {table}\", mustBeLessThan: 10",
    );
    site.write("rows.csv", orders(1..=40));
    site.run("check --contract contracts/orders.yaml rows.csv")
        .exits(0)
        .prints("no_future: needs the site");

    let first = site.stage(&Parcel::new(2, orders(5..=8)));
    let second = site.stage(&Parcel::new(3, orders(9..=12)));
    site.run(&format!("approve {first} --key senior --reason fine"))
        .exits(0);
    site.run(&format!("approve {second} --key senior --reason fine"))
        .exits(1)
        .says("12 is the result of the rule no_future");
    assert_eq!(site.rows_on_main(), 8);
}

#[test]
fn a_unique_column_may_have_many_nulls_and_no_value_twice() {
    let site = site();
    site.edit(
        "contracts/orders.yaml",
        "{name: note, ",
        "{name: note, unique: true, ",
    );
    site.publish(&Parcel::new(2, orders(5..=8).replacen("Z,", "Z,once", 1)));
    site.put(
        "inbox",
        &Parcel::new(3, orders(9..=12).replacen("Z,", "Z,once", 1)),
    );
    site.must_quarantine(
        "contract",
        "(once) is a unique value that main already has, from I-2",
    );
}

#[test]
fn many_bad_rows_make_a_short_report_with_a_true_count() {
    let site = Site::new();
    site.put(
        "inbox",
        &Parcel::new(1, orders(1..=40_000).replace(".50", "x")),
    );
    let request = site.must_quarantine("contract", "40,000");
    assert!(request["findings"].as_array().unwrap().len() < 10);
    assert!(
        site.pointer().is_none() || site.is_rest(),
        "a quarantined first delivery left a table behind"
    );
}

#[test]
fn arithmetic_in_a_query_never_wraps_and_names_match_in_any_case() {
    let site = Site::new();
    let check = |query: &str| {
        let columns =
            "{name: Record, physicalType: int, primaryKey: true}, {name: Total, physicalType: int}";
        site.write(
            "c.yaml",
            format!(
                "apiVersion: v3.1.0\nschema: [{{name: Sales, properties: [{columns}], quality: \
             [{{id: r, query: '{query}', mustBe: 0}}]}}]"
            ),
        );
        site.write("rows.csv", "Record,Total\n50000,50000\n");
        site.run("check --contract c.yaml rows.csv")
    };
    check("SELECT count(*) FROM {object} WHERE record * TOTAL > 100000000")
        .exits(1)
        .says("1 is the result");
    check("SELECT count(*) FROM Sales WHERE total * total * total * total * total = 1")
        .exits(1)
        .says("verflow");
    check(
        "SELECT max(total) - 50001 FROM (SELECT sum(\"Total\" + 1) AS Total FROM {object} \
         GROUP BY record * 2) x",
    )
    .exits(0);
}

#[test]
fn a_warning_that_arises_only_at_publishing_goes_back_to_the_reviewers() {
    let site = Site::new();
    site.edit(
        "contracts/orders.yaml",
        "{object} WHERE placed_at > '2100-01-01'\", mustBe: 0",
        "{table}\", mustBeLessThan: 5, severity: warning",
    );
    site.stage(&Parcel::new(1, orders(1..=4)));
    site.publish(&Parcel::new(2, orders(5..=8)));
    site.run("approve I-1 --key senior --reason fine")
        .exits(0)
        .prints("is pending")
        .says("8 is the result of the rule no_future");
    site.approve_after_looking("I-1", "senior")
        .exits(0)
        .prints("is published");
    site.run("audit verify").exits(0);
}
