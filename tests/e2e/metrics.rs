//! Tests what a metric file can declare.

use serde_json::{Value, json};

use crate::support::{Parcel, Site, orders};

fn declare(site: &Site, more: &str) {
    let unit = if more.contains("disclosure:") {
        ""
    } else {
        "disclosure: {unit: row}\n"
    };
    site.write(
        "metrics/sales.yaml",
        format!("name: sales\ntable: sales.orders\nlabel: PUBLIC\n{unit}{more}"),
    );
}

fn site(more: &str) -> Site {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=24)));
    declare(&site, more);
    site
}

#[test]
fn ratios_filters_grains_and_rounding() {
    let site = site("disclosure: {unit: row, min_units: 3, round: 5}
dimensions: [{name: placed, expr: placed_at, grains: [week, month, quarter]}, {name: year, expr: placed_at, grain: year}]
metrics:
  - {name: northern_share, agg: ratio, numerator: northern, denominator: orders}
  - {name: orders, agg: count}
  - {name: northern, agg: count, filter: region = 'north'}
  - {name: southern_revenue, agg: sum, expr: amount, filter: region = 'south'}");
    assert_eq!(
        site.figures("orders northern northern_share southern_revenue --by year"),
        "2024-01-01,25,10,0.5,160"
    );
    assert_eq!(
        site.figures("orders --by placed.month --where placed.quarter=2024-01-01"),
        "2024-01-01,10; 2024-02-01,10; 2024-03-01,10"
    );
    assert_eq!(
        site.figures("northern_share --by placed.week --where placed.month>=2024-03-01"),
        "2024-03-11,0.5"
    );
}

#[test]
fn grains_take_far_dates_and_nulls_and_times_can_be_filtered() {
    let site = site("disclosure: {unit: row, min_units: 1}
dimensions:
  - {name: due, expr: \"CASE id WHEN 1 THEN DATE '9999-12-31' WHEN 2 THEN DATE '1969-05-04' END\", grains: [day, week, month, quarter, year]}
  - {name: time, expr: \"arrow_cast(placed_at, 'Time64(Microsecond)')\"}
metrics: [{name: orders, agg: count}]");
    let figures = site.figures(
        "orders --by due.day,due.week,due.month,due.quarter,due.year --where time=12:00:00 \
         --where time>=11:00:00",
    );
    assert_eq!(
        figures,
        "1969-05-04,1969-04-28,1969-05-01,1969-04-01,1969-01-01,1; \
         9999-12-31,9999-12-27,9999-12-01,9999-10-01,9999-01-01,1; ,,,,,22"
    );
}

#[test]
fn a_joined_dimension_pins_its_table_and_never_counts_a_row_twice() {
    let site = site(
        "disclosure: {unit: row, min_units: 3}
joins: [{name: regions, table: sales.returns, on: {region: region}}]
dimensions: [{name: manager, join: regions, expr: upper(note)}]
metrics: [{name: orders, agg: count}]",
    );
    let regions = |sequence, rows: String| {
        Parcel::new(sequence, rows)
            .header("orders", "returns")
            .signed_by("outsider")
    };
    site.publish(&regions(1, orders(1..=1).replace("Z,\n", "Z,first\n")));
    let asked = site.ask("orders --by manager");
    assert_eq!(
        asked["export"]["result"]["rows"],
        json!([["FIRST", "12"], [null, "12"]])
    );
    assert_eq!(
        asked["export"]["sources"][1]["snapshot"],
        site.json("show I-2")["snapshot"]
    );
    site.release("E-1");
    site.run("trace sales.returns --where id=1")
        .prints("E-1 to partner");
    site.publish(&regions(2, orders(2..=2).replace("Z,\n", "Z,second\n")));
    assert_eq!(site.figures("orders --where manager=SECOND"), "12");
    site.publish(&regions(3, orders(3..=3)));
    site.run("export orders --by manager --to partner --purpose p --key analyst")
        .exits(1)
        .says("would count rows twice");
    assert_eq!(site.figures("orders"), "24");
}

#[test]
fn labels_and_row_filters_narrow_what_each_person_gets() {
    let site = site("dimensions: [{name: region}, {name: note, label: CONFIDENTIAL}, {name: card}]
row_filters: [{people: [analyst], where: region = 'north'}, {destinations: [partner], where: id <= 22}]
metrics: [{name: orders, agg: count, description: Each order once}, {name: revenue, agg: sum, expr: amount, label: CONFIDENTIAL}]");
    assert_eq!(site.figures("orders"), "11");
    site.json("export orders --to partner --purpose p --key both");
    assert_eq!(
        site.json("show E-2")["export"]["result"]["rows"],
        json!([["22"]])
    );
    site.run("export revenue --to partner --purpose p --key analyst")
        .exits(1)
        .says("no metric \"revenue\"");
    site.run("export orders --by note --to partner --purpose p --key both")
        .exits(1)
        .says("CONFIDENTIAL, because note is");

    let names = |list: &Value| {
        Value::from_iter(
            list.as_array()
                .unwrap()
                .iter()
                .map(|item| item["name"].clone()),
        )
    };
    let [low, high, none] = ["analyst", "both", "operator"]
        .map(|name| site.json(&format!("metrics list --key {name}")));
    assert_eq!(
        [
            names(&low),
            names(&low[0]["dimensions"]),
            names(&high),
            none
        ],
        [
            json!(["orders"]),
            json!(["region"]),
            json!(["orders", "revenue"]),
            json!([])
        ]
    );
    site.run("metrics show orders --key both")
        .prints("Each order once")
        .prints("RESTRICTED")
        .prints("sales.orders as of");
    site.run("metrics show revenue --key analyst").exits(1);
    site.edit(
        "metrics/sales.yaml",
        "description: Each order once",
        "label: CONFIDENTIAL",
    );
    site.run("approve E-1 --key senior --reason fine")
        .exits(1)
        .says("is now classified CONFIDENTIAL");
}

#[test]
fn a_wrong_definition_is_found_when_it_is_loaded() {
    let site = Site::new();
    for (definition, message) in [
        (
            "metrics: [{name: m, agg: max, expr: amount}]",
            "can show a single record",
        ),
        (
            "metrics: [{name: m, agg: sum, expr: max(amount)}]",
            "over one row",
        ),
        (
            "metrics: [{name: m, agg: sum, expr: region}]",
            "the sum of a string has no meaning",
        ),
        (
            "metrics: [{name: m, agg: count, filter: amount}]",
            "not a condition",
        ),
        (
            "metrics: [{name: m, agg: count, filter: placed_at < now()}]",
            "other values at other times",
        ),
        (
            "metrics: [{name: m, agg: count, filter: placed_at < current_date}]",
            "other values at other times",
        ),
        (
            "metrics: [{name: m, agg: ratio, numerator: m, denominator: m}]",
            "not a count or a sum",
        ),
        (
            "metrics: []\ndimensions: [{name: region, grain: month}]",
            "a string has no month",
        ),
        (
            "metrics: []\ndimensions: [{name: note, join: nothing}]",
            "no join",
        ),
        (
            "metrics: []\njoins: [{name: j, table: sales.nothing, on: {id: id}}]",
            "no feed fills",
        ),
        (
            "metrics: []\njoins: [{name: j, table: sales.returns, on: {id: region}}]",
            "join a long to a string",
        ),
        (
            "metrics: []\nrow_filters: [{people: [analist], where: id > 0}]",
            "did you mean `analyst`",
        ),
        (
            "metrics: []\ndisclosure: {unit: customer}",
            "no column customer",
        ),
        (
            "metrics: []\ndisclosure: {dominance: {k: 101}}",
            "at most 100",
        ),
    ] {
        declare(&site, definition);
        site.run("init")
            .exits(2)
            .says("metrics/sales.yaml")
            .says(message);
    }
}

#[test]
fn the_reviewer_sees_stale_data_and_a_changed_definition() {
    let site = site("metrics: [{name: revenue, agg: sum, expr: amount}]\n");
    assert_eq!(site.ask("revenue")["findings"], json!([]));
    site.release("E-1");
    declare(
        &site,
        "stale_after: 1ms\nmetrics: [{name: revenue, agg: sum, expr: amount * 2}]\n",
    );
    site.ask("revenue");
    site.run("show E-2 --key senior")
        .prints("the data is stale")
        .prints("has changed since E-1 left")
        .prints("+metrics: [{name: revenue, agg: sum, expr: amount * 2}]");
}

#[test]
fn text_that_would_run_as_a_formula_stays_text() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=6).replace("Z,\n", "Z,=1+1\n")));
    site.ask("orders --by note");
    site.release("E-1");
    assert_eq!(
        site.read("outbox/partner/partner-000001.csv"),
        "note,orders\n'=1+1,6\n"
    );
}
