//! Tests the folders of files that Spark and Hive write.

use crate::support::{HEADER, Parcel, Site};

const NORTH: &str = "out/region=north/part-00000.csv";

/// Returns a CSV file of one order, without the column `region`.
fn part(id: u32) -> String {
    format!(
        "{}{id},1.50,C{id},2024-01-15T12:00:00Z,\n",
        HEADER.replace("region,", "")
    )
}

fn files() -> Vec<(String, Vec<u8>)> {
    let files = [
        ("out/_SUCCESS", Vec::new()),
        ("out/._SUCCESS.crc", b"crc\0\0\0\x02\0".to_vec()),
        (
            "out/region=north/.part-00000.csv.crc",
            b"crc\0\0\0\x02\0\xfe\x81\x03\x11".to_vec(),
        ),
        (NORTH, part(1).into()),
        ("out/region=north/part-00001.csv", Vec::new()),
        ("out/region=sout%68/part-00000.csv", part(2).into()),
    ];
    Vec::from_iter(files.map(|(name, content)| (name.to_owned(), content)))
}

fn regions(site: &Site, id: &str) -> Vec<Option<String>> {
    site.stored_rows(id)
        .into_iter()
        .map(|row| row[1].clone())
        .collect()
}

#[test]
fn a_folder_keeps_its_partition_values_in_a_manifest_and_through_pack() {
    let expected = [Some("north".to_owned()), Some("south".to_owned())];
    let listed = Site::new();
    let id = listed.stage(&Parcel {
        files: files(),
        ..Parcel::new(1, "")
    });
    assert_eq!(regions(&listed, &id), expected);
    assert_eq!(
        listed.json(&format!("show {id}"))["findings"],
        serde_json::json!([])
    );

    let packed = Site::new();
    for (name, content) in files() {
        packed.write(&name, content);
    }
    packed
        .run("contract infer out")
        .exits(0)
        .prints("name: region");
    let pack = "pack --feed orders --sequence 1 --label CONFIDENTIAL --key operator --contract \
         contracts/orders.yaml";
    packed
        .run(&format!("{pack} --out inbox out"))
        .exits(0)
        .prints("orders-000001,region=north,part-00000.csv");
    assert_eq!(packed.json("ingest")[0]["state"], "pending");
    assert_eq!(regions(&packed, "I-1"), expected);
}

#[test]
fn the_same_bytes_in_another_partition_are_no_duplicate() {
    let site = Site::new();
    site.edit(
        "contracts/orders.yaml",
        "primaryKey: true",
        "required: true",
    );
    site.edit(
        "contracts/orders.yaml",
        "          - {id: card_once, metric: duplicateValues, mustBe: 0}\n",
        "",
    );
    for (sequence, region, state) in [
        (1, "north", "pending"),
        (2, "south", "pending"),
        (3, "south", "duplicate"),
    ] {
        let files = vec![(format!("out/region={region}/part-0.csv"), part(1).into())];
        site.put(
            "inbox",
            &Parcel {
                files,
                ..Parcel::new(sequence, "")
            },
        );
        assert_eq!(site.run("ingest --json").json()[0]["state"], state);
    }
}

#[test]
fn a_folder_that_would_give_wrong_rows_is_refused() {
    let site = Site::new();
    let with_region = format!("{HEADER}1,south,1.50,C1,2024-01-15T12:00:00Z,\n");
    for (name, content, check, refusal) in [
        (
            NORTH,
            with_region,
            "contract",
            "\"south\" is not what the file's folder says",
        ),
        (
            "out/region=north/day=1/part-0.csv",
            part(1),
            "contract",
            "folder gives a value to this column",
        ),
        (
            "out/region=north/amount=x/part-0.csv",
            part(1),
            "contract",
            "in the name of the file's folder",
        ),
        (
            "out/region=north/_temporary/0/part-0.csv",
            part(1),
            "format",
            "has not finished",
        ),
        (
            "out/.spark-staging-1/region=north/part-0.csv",
            part(1),
            "format",
            "has not finished",
        ),
        (
            "out/region=north/_started_7",
            String::new(),
            "format",
            "never committed",
        ),
        (
            "out/_delta_log/0.json",
            "{}".to_owned(),
            "format",
            "a Delta Lake table",
        ),
        (
            "out/region=north/orders.csv",
            String::new(),
            "format",
            "the file is empty",
        ),
    ] {
        site.put(
            "inbox",
            &Parcel {
                files: vec![(name.to_owned(), content.into())],
                ..Parcel::new(1, "")
            },
        );
        site.must_quarantine(check, refusal);
    }
    let commit = (
        "out/region=north/_committed_7".to_owned(),
        br#"{"added": [], "removed": ["part-00000.csv"]}"#.to_vec(),
    );
    site.put(
        "inbox",
        &Parcel {
            files: vec![commit, (NORTH.to_owned(), part(1).into())],
            ..Parcel::new(1, "")
        },
    );
    site.must_quarantine("format", "a later write has removed this part");
}
