//! Tests that what is stored is exactly what was sent.

use std::fs;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, Float64Array, Int32Array, RecordBatch, StringArray, TimestampNanosecondArray,
};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterProperties;
use serde_json::Value;

use crate::support::{HEADER, Parcel, Site, eicar, orders, test_data};

fn cells(row: &[&str]) -> Vec<Option<String>> {
    row.iter()
        .map(|cell| {
            if *cell == "NULL" {
                None
            } else {
                Some(cell.to_string())
            }
        })
        .collect()
}

#[test]
fn csv_values_are_stored_exactly() {
    let site = Site::new();
    let rows = "1.0,north,1.990,C1,2024-03-01T00:30:00+02:00,\"\"\n\
                2,north,\"\",C2,1969-12-31T23:59:59.5Z,\"two\r\nlines, \"\"quoted\"\"\"\n\
                3,north,+7,C3,2024-03-01 00:00Z,\"NA\"\n\
                4,north,.5,C4,2024-03-01 00:00Z,NA\n\
                5,north,1e2,C5,2024-03-01 00:00Z, 5\" pipe ";
    let id = site.stage(&Parcel::new(1, format!("{HEADER}{rows}")));
    let expected = [
        ["1", "north", "1.99", "C1", "2024-02-29T22:30:00Z", ""],
        [
            "2",
            "north",
            "NULL",
            "C2",
            "1969-12-31T23:59:59.500Z",
            "two\r\nlines, \"quoted\"",
        ],
        ["3", "north", "7.00", "C3", "2024-03-01T00:00:00Z", "NA"],
        ["4", "north", "0.50", "C4", "2024-03-01T00:00:00Z", "NULL"],
        [
            "5",
            "north",
            "100.00",
            "C5",
            "2024-03-01T00:00:00Z",
            " 5\" pipe ",
        ],
    ];
    assert_eq!(site.stored_rows(&id), expected.map(|row| cells(&row)));
}

#[test]
fn a_file_that_cannot_be_split_is_refused_with_its_line() {
    let site = Site::new();
    let broken = |from: &str, to: &str| orders(1..=4).replacen(from, to, 1).into_bytes();
    let latin = orders(1..=4)
        .replace("C2", "C~")
        .replace("C3", "Cé")
        .bytes()
        .map(|byte| if byte == b'~' { 0xe9 } else { byte })
        .collect();
    for (content, message) in [
        (
            broken("2,south", "2,\"south"),
            "orders-1.csv:3  a quote opens in this record and is never closed",
        ),
        (
            broken("2,south", "2,\"so\"uth"),
            "orders-1.csv:3  a quoted value goes on after its closing quote",
        ),
        (
            broken("2,south", "2,south,east"),
            "orders-1.csv:3  this record has 7 fields, and the header has 6",
        ),
        (latin, "orders-1.csv:3  this line is not UTF-8 text"),
        (Vec::new(), "the file is empty"),
        (
            b"PAR1\x15\x00 cut short".to_vec(),
            "the Parquet file cannot be read",
        ),
    ] {
        site.put("inbox", &Parcel::new(1, content));
        site.must_quarantine("format", message);
    }
}

#[test]
fn records_keep_their_order_and_lines_across_chunks_and_files() {
    let site = Site::new();
    site.edit(
        "contracts/orders.yaml",
        "mustBeLessOrEqualTo: 100",
        "mustBe: 3000",
    );
    let with_long_notes =
        |ids| orders(ids).replace("Z,\n", &format!("Z,\"{}\n,\"\n", "x".repeat(1500)));
    let mut parcel = Parcel::new(1, with_long_notes(1..=2000));
    parcel
        .files
        .push(("second.csv".into(), with_long_notes(2001..=3000).into()));
    let stored = site.stored_rows(&site.stage(&parcel));
    assert!(
        stored
            .iter()
            .map(|row| row[0].clone().unwrap())
            .eq((1..=3000).map(|id| id.to_string()))
    );

    parcel.files[1].1 = with_long_notes(2001..=3000)
        .replace("\n2900,", "\n1900,")
        .into();
    site.put("inbox", &parcel.header("Sequence: 1", "Sequence: 2"));
    site.must_quarantine(
        "contract",
        "second.csv:1800  id  (1900) repeats the primary key of orders-1.csv:3800",
    );
}

fn parquet(amounts: [f64; 2], nanos: i64, note: &str) -> Vec<u8> {
    let columns: [(&str, ArrayRef); 6] = [
        ("note", Arc::new(StringArray::from(vec![None, Some(note)]))),
        (
            "placed_at",
            Arc::new(TimestampNanosecondArray::from(vec![0, nanos]).with_timezone("Europe/Berlin")),
        ),
        ("card", Arc::new(StringArray::from(vec!["C1", "C2"]))),
        ("amount", Arc::new(Float64Array::from(amounts.to_vec()))),
        (
            "region",
            Arc::new(StringArray::from(vec!["north", "south"])),
        ),
        ("id", Arc::new(Int32Array::from(vec![1, 2]))),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_max_row_group_row_count(Some(1));
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

#[test]
fn parquet_is_matched_by_name_and_converted_only_without_loss() {
    let site = Site::new();
    for (content, message) in [
        (
            parquet([0.1, 1.999], 0, ""),
            "orders-1.csv:2  amount  \"1.999\" has more than 2 decimal places",
        ),
        (parquet([0.1, f64::NAN], 0, ""), "\"NaN\" is not a number"),
        (parquet([0.1, 2.0], 1001, ""), "is finer than a microsecond"),
    ] {
        site.put("inbox", &Parcel::new(1, content));
        site.must_quarantine("contract", message);
    }
    let id = site.stage(&Parcel::new(1, parquet([0.1, 2.0], 1000, "")));
    let expected = [
        ["1", "north", "0.10", "C1", "1970-01-01T00:00:00Z", "NULL"],
        [
            "2",
            "south",
            "2.00",
            "C2",
            "1970-01-01T00:00:00.000001Z",
            "",
        ],
    ];
    assert_eq!(site.stored_rows(&id), expected.map(|row| cells(&row)));
}

#[test]
fn compression_does_not_hide_a_cell_from_the_scan() {
    let site = Site::new();
    let pieces = eicar().replace('-', " ").repeat(20);
    let content = parquet([1.0, 2.0], 0, &format!("{pieces}{}{pieces}", eicar()));
    assert!(
        !content
            .windows(eicar().len())
            .any(|window| window == eicar().as_bytes())
    );
    site.put("inbox", &Parcel::new(1, content));
    site.must_quarantine("scan", "orders-1.csv:2  note  the rule eicar_test_file");
}

#[test]
fn the_csv_spectrum_corpus_gives_its_right_answers() {
    let Some(corpus) = test_data("corpora/csv-spectrum") else {
        return;
    };
    let cases = crate::support::files_under(&corpus.join("csvs"));
    assert!(!cases.is_empty());
    for case in cases {
        let expected: Vec<Value> = serde_json::from_slice(
            &fs::read(corpus.join("json").join(&case).with_extension("json")).unwrap(),
        )
        .unwrap();
        let columns = expected[0]
            .as_object()
            .unwrap()
            .keys()
            .map(|name| format!("{{name: {name}, logicalType: string}}"));
        let site = Site::new();
        site.edit("icelock.toml", "partition_by = [\"month(placed_at)\"]", "");
        site.write(
            "contracts/orders.yaml",
            format!(
                "apiVersion: v3.1.0\nschema: [{{name: t, properties: [{}]}}]",
                Vec::from_iter(columns).join(",")
            ),
        );
        let stored = site.stored_rows(&site.stage(&Parcel::new(
            1,
            fs::read(corpus.join("csvs").join(&case)).unwrap(),
        )));
        let values = |row: &Value| {
            row.as_object()
                .unwrap()
                .values()
                .map(|value| value.as_str().map(str::to_owned))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            stored,
            Vec::from_iter(expected.iter().map(values)),
            "{case}"
        );
    }
}
