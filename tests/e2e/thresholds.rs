//! Tests what the disclosure thresholds withhold under the default settings.

use std::ops::RangeInclusive;

use serde_json::json;

use crate::support::{HEADER, Parcel, Site};

const METRICS: &str = "metrics/sales.yaml";

fn rows(ids: RangeInclusive<u32>, region: &str, amount: &str, note: &str) -> String {
    ids.map(|id| format!("{id},{region},{amount},C{id},2024-01-15T12:00:00Z,{note}\n"))
        .collect()
}

fn with_rows(rows: &[String]) -> Site {
    let site = Site::new();
    site.publish(&Parcel::new(1, HEADER.to_owned() + &rows.concat()));
    site
}

fn declare(site: &Site, metric: &str) {
    site.write(METRICS, format!("{}  - {metric}\n", site.read(METRICS)));
}

/// Returns the figures of an export and then withdraws it, so that it does not limit the next
/// question.
#[track_caller]
fn figures_alone(site: &Site, question: &str) -> String {
    let figures = site.figures(question);
    let id = site.json("list --kind export --limit 1")[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    site.run(&format!("withdraw {id} --key analyst"));
    figures
}

#[test]
fn without_a_unit_the_site_works_and_that_files_exports_are_refused_with_the_line_to_add() {
    let site = Site::new();
    site.edit(METRICS, ", unit: row", "");
    site.run("init").exits(0).says("unit");
    site.publish(&Parcel::new(
        1,
        HEADER.to_owned() + &rows(1..=12, "north", "900", "one patient"),
    ));
    site.run("export revenue --by region --to partner --purpose p --key analyst")
        .exits(1)
        .says("metrics/sales.yaml")
        .says("unit: row");
    site.edit(METRICS, "min_units: 3", "min_units: 3, unit: note");
    site.publish(&Parcel::new(
        2,
        HEADER.to_owned()
            + &["a", "b", "c"]
                .iter()
                .zip(13..)
                .map(|(note, id)| rows(id..=id, "south", "5", note))
                .collect::<String>(),
    ));
    assert_eq!(site.figures("revenue --by region"), "south,15.00");
}

#[test]
fn a_distinct_count_under_the_threshold_is_withheld() {
    let south: String = (13..=16)
        .map(|id| rows(id..=id, "south", "1", &format!("patient {id}")))
        .collect();
    let site = with_rows(&[rows(1..=12, "north", "1", "one patient"), south]);
    declare(&site, "{name: patients, agg: count_distinct, expr: note}");
    assert_eq!(site.figures("patients --by region"), "south,4");
}

#[test]
fn a_flag_is_a_filtered_count_and_neither_reveals_all_or_all_but_a_few() {
    for (flagged, expected) in [
        (0, None),
        (2, None),
        (3, Some(3)),
        (9, Some(9)),
        (10, None),
        (11, None),
        (12, None),
    ] {
        let north = rows(1..=flagged, "north", "1", "") + &rows(flagged + 1..=12, "north", "0", "");
        let site = with_rows(&[
            north,
            rows(21..=26, "south", "1", ""),
            rows(27..=32, "south", "0", ""),
        ]);
        declare(&site, "{name: flagged, agg: count, filter: amount = 1}");
        declare(&site, "{name: flags, agg: sum, expr: CAST(amount AS INT)}");
        let north = expected
            .map(|count| format!("north,{count}; "))
            .unwrap_or_default();
        for metric in ["flagged", "flags"] {
            assert_eq!(
                figures_alone(&site, &format!("{metric} --by region")),
                format!("{north}south,6"),
                "{flagged}"
            );
        }
        assert_eq!(
            figures_alone(&site, "mean_amount --by region").contains("north"),
            expected.is_some()
        );
    }
}

#[test]
fn a_total_does_not_give_away_a_count_that_takes_in_its_whole_group() {
    let site = with_rows(&[
        rows(1..=12, "north", "1", ""),
        rows(21..=26, "south", "1", ""),
        rows(27..=32, "south", "0", ""),
    ]);
    declare(&site, "{name: flagged, agg: count, filter: amount = 1}");
    assert_eq!(site.figures("flagged --by region"), "south,6");
    assert_eq!(site.figures("flagged"), "");
}

#[test]
fn a_metric_file_goes_below_the_floor_only_where_the_settings_name_it() {
    let site = with_rows(&[
        rows(1..=12, "north", "1", ""),
        rows(13..=16, "south", "1", ""),
    ]);
    site.edit("icelock.toml", "floor = 1", "");
    site.run("export orders --by region --to partner --purpose p --key analyst")
        .exits(1)
        .says("floor of 10")
        .says("below_floor");
    site.edit(METRICS, "min_units: 3", "min_units: 10");
    assert_eq!(figures_alone(&site, "orders --by region"), "north,12");
    site.edit(METRICS, "min_units: 10", "min_units: 3");
    site.edit(
        "icelock.toml",
        "[exports]",
        "[exports]\nbelow_floor = ['metrics/sales.yaml']",
    );
    assert_eq!(site.figures("orders --by region"), "north,12; south,4");
}

#[test]
fn the_cells_that_a_small_purge_changed_are_withheld_and_those_of_a_large_one_are_not() {
    for (spilt, expected) in [(1, "south,36.00"), (5, "north,24.00; south,36.00")] {
        let site = Site::new();
        let spill = rows(31..=30 + spilt, "north", "1.25", "");
        site.publish(&Parcel::new(
            1,
            HEADER.to_owned() + &rows(1..=12, "north", "2", ""),
        ));
        site.publish(&Parcel::new(
            2,
            HEADER.to_owned() + &rows(13..=24, "south", "3", ""),
        ));
        site.publish(&Parcel::new(3, HEADER.to_owned() + &spill));
        site.ask("revenue --by region");
        site.release("E-1");
        site.json("purge I-3 --key auditor --reason spill");
        site.carry_out("C-1");
        assert_eq!(site.figures("revenue --by region"), expected);
        site.run("show E-2")
            .exits(0)
            .hides("protected less exactly");

        site.run("audit verify").exits(0);
    }
}

#[test]
fn an_agent_with_no_budget_left_cannot_tell_a_withheld_group_from_an_empty_one() {
    let site = with_rows(&[
        rows(1..=12, "north", "1", ""),
        rows(13..=13, "south", "1", ""),
    ]);
    let agent = "[people]\nstranger = \
         { key = 'keys/stranger.pub', roles = ['agent'], clearance = 'INTERNAL' }";
    site.edit("icelock.toml", "[people]", agent);
    site.write(
        "icelock.toml",
        site.read("icelock.toml") + "[agents.stranger]\ntools = ['query_metric']\ncells = 1\n",
    );
    let served = site.serve();
    let agent = served.program("stranger");
    let ask = |region: &str| {
        let query = json!({ "metric": "orders", "filters": [format!("region={region}")] });
        let answer = agent.post("/api/v1/tools/query_metric", query);
        (answer.status, answer.body.replace(region, "REGION"))
    };
    let told = ask("north");
    assert_eq!(told.0, 200);
    assert_eq!(ask("south"), ask("west"));
    assert_ne!(ask("south").0, 200);
    assert_eq!(ask("north"), told);
}

#[test]
fn the_apostrophe_keeps_values_apart_and_a_receiving_site_undoes_it() {
    let notes = ["+44", "'+44", "-5 to 0", "'s-Hertogenbosch"];
    let site = with_rows(&Vec::from_iter(
        notes
            .iter()
            .zip([1, 11, 21, 31])
            .map(|(note, id)| rows(id..=id + 3, "north", "1", note)),
    ));
    site.ask("orders --by note");
    site.release("E-1");
    let left = |ending: &str| {
        let name = site
            .files("outbox/partner")
            .into_iter()
            .find(|name| name.ends_with(ending))
            .unwrap();
        site.read(&format!("outbox/partner/{name}"))
    };
    assert_eq!(
        Vec::from_iter(left(".csv").lines()),
        [
            "note,orders",
            "''+44,4",
            "'s-Hertogenbosch,4",
            "'+44,4",
            "'-5 to 0,4"
        ]
    );
    assert!(left(".json").contains("remove its first apostrophe"));

    let receiver = Site::new();
    receiver.write("keys/stranger.pub", site.read("keys/site.pub"));
    receiver
        .run("person add sender keys/stranger.pub --role operator --clearance INTERNAL")
        .exits(0);
    receiver.write("sample.csv", "note,orders\nplain,4\n");
    receiver
        .run(
            "feed add partner --from sample.csv --table sales.counts --label INTERNAL --signer \
         sender",
        )
        .exits(0);
    for name in site.files("outbox/partner") {
        receiver.write(
            &format!("inbox/{name}"),
            site.bytes(&format!("outbox/partner/{name}")),
        );
    }
    assert_eq!(receiver.json("ingest")[0]["state"], "pending");
    let sample = receiver.json("show I-1")["profile"]["sample"]["rows"].clone();
    let stored = Vec::from_iter(
        sample
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row[0].as_str().unwrap()),
    );
    assert_eq!(stored, ["'+44", "'s-Hertogenbosch", "+44", "-5 to 0"]);
}
