//! Tests contracts that are more than one flat ODCS object: nested types, JSON Schema,
//! relationships, and drafts that are inferred from samples.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Parcel, Ran, Site, icelock, orders, test_data};

const NESTED: &str = "
apiVersion: v3.2.0
schema:
  - name: t
    properties:
      - {name: id, physicalType: uuid, unique: true}
      - {name: blob, physicalType: binary}
      - {name: tags, items: {logicalType: string, required: true, enum: [a, b]}, logicalTypeOptions: {maxItems: 2, uniqueItems: true}}
      - name: home
        properties:
          - {name: zip, logicalType: integer, required: true, logicalTypeOptions: {maximum: 99}}
          - {name: prices, map: {key: {logicalType: date}, value: {physicalType: 'decimal(5,2)'}}}
      - {name: extra, logicalType: object, logicalTypeOptions: {required: [k]}}
      - {name: point, logicalType: vector, logicalTypeOptions: {dimensions: 2, normalized: true}}
";

const SCHEMA: &str = r##"{
  "$schema": "https://json-schema.org/draft/2020-12/schema",
  "x-icelock": {"primaryKey": ["id"], "nullTokens": ["NA"]},
  "type": "object", "required": ["id", "kind"], "additionalProperties": false,
  "properties": {
    "id": {"type": "integer", "multipleOf": 2},
    "kind": {"enum": ["post", "mail"]},
    "mail": {"type": "string", "format": "email"},
    "day": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
    "tree": {"$ref": "#/$defs/tree"}
  },
  "if": {"properties": {"kind": {"const": "mail"}}}, "then": {"required": ["mail"]},
  "$defs": {"tree": {"type": "object", "properties": {"size": {"type": "number", "minimum": 0}, "next": {"$ref": "#/$defs/tree"}}}}
}"##;

fn run(contract: &str, line: &str, content: impl AsRef<[u8]>) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("c"), contract).unwrap();
    fs::write(folder.path().join("data"), content).unwrap();
    Ran::of(&mut icelock(folder.path(), line))
}

fn check(contract: &str, content: impl AsRef<[u8]>) -> Ran {
    run(contract, "check --contract c --rows data", content)
}

#[test]
fn nested_values_are_read_from_json_and_from_json_in_csv() {
    let id = "53581432-6c55-4ba2-a65f-72344a91553a";
    let record = json!({"id": id, "blob": "AP8=", "tags": ["b", "a"], "home": {"prices": {"2024-01-31": 1.5}, "ZIP": 7}, "extra": {"k": [1]}, "point": [0.6, 0.8]});
    let row = check(NESTED, record.to_string()).exits(0).json();
    assert_eq!(
        json!([row["home"], row["blob"], row["extra"]]),
        json!([
            r#"{"zip":7,"prices":{"2024-01-31":1.5}}"#,
            "AP8=",
            r#"{"k":[1]}"#
        ])
    );
    let quoted = |value: &Value| {
        format!(
            "\"{}\"",
            value
                .as_str()
                .map_or(value.to_string(), str::to_owned)
                .replace('"', "\"\"")
        )
    };
    let cells = Vec::from_iter(record.as_object().unwrap().values().map(quoted))
        .join(",")
        .replace("AP8=", "\\x00ff");
    assert_eq!(
        check(NESTED, format!("id,blob,tags,home,extra,point\n{cells}\n"))
            .exits(0)
            .json(),
        row
    );
}

#[test]
fn every_rule_holds_inside_a_nested_value() {
    for (record, message) in [
        (r#"{"id": "53581432"}"#, "is not a UUID"),
        (r#"{"blob": "00ff00ff"}"#, "looks like hexadecimal"),
        (
            r#"{"tags": ["c"]}"#,
            "\"c\" is not one of the 2 allowed values",
        ),
        (r#"{"tags": [null]}"#, "lacks a required value"),
        (r#"{"tags": ["a", "a"]}"#, "has an item twice"),
        (r#"{"tags": ["a", "b", "a"]}"#, "may have at most 2"),
        (r#"{"tags": "a"}"#, "is not a list in JSON"),
        (r#"{"home": {}}"#, "lacks a required value (in zip)"),
        (
            r#"{"home": {"zip": 1.9}}"#,
            "\"1.9\" is not an integer (in zip)",
        ),
        (
            r#"{"home": {"zip": 100}}"#,
            "is above the maximum of 99 (in zip)",
        ),
        (r#"{"home": {"zip": 1, "zip": 2}}"#, "has the key zip twice"),
        (
            r#"{"home": {"zip": 1, "town": 2}}"#,
            "has a key that is not in the contract",
        ),
        (
            r#"{"home": {"zip": 1, "prices": {"2024-01-01": 1.999}}}"#,
            "would be rounded (in prices.value)",
        ),
        (
            r#"{"home": {"zip": 1, "prices": {"2024-01-01": 1, "2024-01-01": 2}}}"#,
            "has a key twice",
        ),
        (r#"{"extra": {"k": 1, "k": 2}}"#, "has a key twice"),
        (r#"{"extra": {"j": 1}}"#, "meets its logicalTypeOptions"),
        (r#"{"point": [1, 1]}"#, "is not normalised"),
    ] {
        check(NESTED, format!("{{}}\n{record}\n{{}}"))
            .exits(1)
            .says("data:2")
            .says(message)
            .says("in 1 place");
    }
}

#[test]
fn bytes_and_nested_text_are_scanned() {
    let site = Site::new();
    site.write("c", NESTED.replace(", enum: [a, b]", ""));
    for (data, rule) in [
        (
            "id,blob,tags,home,extra,point\n,f0VMRg==,,,,\n",
            "elf_executable",
        ),
        (
            "id,blob,tags,home,extra,point\n,,\"[\"\"\\u003cscript>\"\"]\",,,\n",
            "script",
        ),
        (r#"{"extra": {"k": "\u003cscript>"}}"#, "script"),
    ] {
        site.write("data", data);
        site.run("check --contract c --rules rules data")
            .exits(1)
            .says(&format!("the rule {rule}"));
    }
}

#[test]
fn a_json_schema_is_enforced_in_every_format() {
    run(SCHEMA, "contract lint c", "")
        .exits(0)
        .prints("struct<size: double, next: json>")
        .prints("day     date");
    let from_json = check(
        SCHEMA,
        r#"{"id": 2, "kind": "mail", "mail": "a@example.org", "day": null}"#,
    )
    .exits(0)
    .json();
    assert_eq!(
        check(SCHEMA, "id,kind,mail,day,tree\n2,mail,a@example.org,NA,\n")
            .exits(0)
            .json(),
        from_json
    );
    for (content, message) in [
        (
            r#"{"id": 3, "kind": "post"}"#,
            "3 breaks the schema at /properties/id/multipleOf",
        ),
        (r#"{"id": "2", "kind": "post"}"#, "/properties/id/type"),
        (
            r#"{"id": 2, "kind": "post", "mail": null}"#,
            "/properties/mail/type",
        ),
        (
            r#"{"id": 2, "kind": "post", "tree": {"next": {"next": {"size": -1}}}}"#,
            "minimum",
        ),
        (
            r#"{"id": 2, "kind": "post", "tree": {"Size": -1}}"#,
            "not spelt exactly",
        ),
        (
            "id,kind,mail,day,tree\n2,mail,,,\n",
            "this record lacks \"mail\"",
        ),
        (
            "id,kind,mail,day,tree\n2,mail,nobody,,\n",
            "/properties/mail/format",
        ),
        (
            "id,kind,mail,day,tree\n2,post,,,\n2,post,,,\n",
            "repeats the primary key",
        ),
    ] {
        check(SCHEMA, content).exits(1).says(message);
    }
    for (from, to, message) in [
        (
            "multipleOf",
            "multipleof",
            "c:6: icelock cannot enforce `multipleof`",
        ),
        ("\"email\"", "\"e-mail\"", "e-mail"),
        (
            "\"#/$defs/tree\"}\n",
            "\"other.json\"}\n",
            "must stay inside this file",
        ),
        (
            "https://json-schema.org/draft/2020-12/schema",
            "http://json-schema.org/draft-04/schema#",
            "`if`",
        ),
    ] {
        run(&SCHEMA.replace(from, to), "contract lint c", "")
            .exits(2)
            .says(message);
    }
}

#[test]
fn a_feed_chooses_its_object_and_its_rows_must_refer_to_rows_on_main() {
    let site = Site::new();
    let returns = "  - name: returns
    properties:
      - {name: number, logicalType: integer}
      - {name: of_order, physicalType: int, relationships: [{to: orders.id}]}
      - {name: follows, logicalType: integer}
    relationships: [{from: returns.follows, to: '/schema/returns/properties/number'}]
customProperties:";
    site.edit("contracts/orders.yaml", "customProperties:", returns);
    site.run("init")
        .exits(2)
        .says("several objects")
        .says("orders, returns");
    site.edit(
        "icelock.toml",
        "table = \"sales.orders\"",
        "table = \"sales.orders\"\nobject = \"orders\"",
    );
    site.edit(
        "icelock.toml",
        "table = \"sales.returns\"",
        "table = \"sales.returns\"\nobject = \"returns\"",
    );
    let rows = "number,of_order,follows\n1,2,\n2,,1\n3,4,1\n";
    site.write("rows.csv", rows);
    site.run("check --contract contracts/orders.yaml --object returns rows.csv")
        .exits(0)
        .prints("of_order to orders: needs the site");

    let pending = site.stage(&Parcel::new(1, orders(1..=4)));
    let parcel = |sequence, rows: &str| {
        Parcel::new(sequence, rows)
            .header("orders", "returns")
            .signed_by("outsider")
    };
    site.put("inbox", &parcel(1, rows));
    site.must_quarantine(
        "contract",
        "orders-1.csv:4  of_order  (4) refers to no row of sales.orders (id) on main",
    );
    site.run(&format!("approve {pending} --key senior --reason fine"))
        .exits(0);
    assert_eq!(site.json("recheck I-2")[0]["state"], "pending");
    site.run("approve I-2 --key senior --reason fine").exits(0);
    site.put(
        "inbox",
        &parcel(2, "number,of_order,follows\n4,1,3\n5,1,9\n"),
    );
    assert_eq!(
        site.must_quarantine("contract", "(9) refers to no row of sales.returns")["findings"]
            .as_array()
            .unwrap()
            .len(),
        1
    );

    site.edit(
        "icelock.toml",
        "\"returns\"\nlabel = \"CONFIDENTIAL\"",
        "\"returns\"\nlabel = \"INTERNAL\"",
    );
    site.run("init")
        .exits(2)
        .says("does not cover that of sales.orders");
}

#[test]
fn a_draft_fits_its_samples_and_holds_none_of_their_values() {
    let csv = "Report\n\nzip;Full name;pay;rate;born;at;ok;n\n\
         01234;Zed;1.234,50;0,5;31.01.2024;2024-01-01T00:00:00Z;yes;NA\n\
         99999;NA;7,25;0,125;;2024-01-01T00:00:00Z;no;1\n";
    let json = r#"{"n": 1, "code": "7", "tags": [{"on": true}], "any": 1} {"n": 2, "code": "8", "any": "x", "empty": null}"#;
    for (sample, types) in [
        (
            csv,
            json!([
                "string",
                "string",
                "decimal(18,2)",
                "double",
                "date",
                "timestamptz",
                "boolean",
                "long"
            ]),
        ),
        (
            json,
            json!([
                "long",
                "string",
                "list<struct<on: boolean>>",
                "json",
                "string"
            ]),
        ),
    ] {
        let draft = run("", "contract infer data", sample)
            .exits(0)
            .says("The samples pass")
            .hides("Zed")
            .out;
        let columns =
            run(&draft, "contract lint c --json", "").exits(0).json()["objects"][0]["columns"]
                .clone();
        assert_eq!(
            Value::from_iter(
                columns
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|column| column["type"].clone())
            ),
            types
        );
    }
    run("", "contract infer data", "day\n03/04/2024\n")
        .exits(0)
        .prints("format: \"d/M/yyyy\"")
        .prints("a guess");
    run("", "contract infer data", "id\n1\n1.23457E+11\n")
        .exits(1)
        .says("has lost digits")
        .hides("apiVersion");
    run("", "contract infer data", "%PDF-1.4")
        .exits(1)
        .says("a PDF document");
}

#[test]
fn each_odcs_example_loads_or_is_refused_by_the_name_of_a_rule() {
    let Some(examples) = test_data("corpora/odcs/examples") else {
        return;
    };
    let names = crate::support::files_under(&examples);
    assert_eq!(names.len(), 18);
    for name in names {
        let linted = Ran::of(&mut icelock(&examples, &format!("contract lint {name}")));
        match name.as_str() {
            "quality/column-custom.odcs.yaml" => {
                linted.exits(2).says("icelock cannot enforce the rule")
            }
            _ => linted.exits(0),
        };
    }
}

#[test]
fn the_rules_of_odcs_3_0_and_the_placeholders_of_datacontract_cli_are_enforced() {
    let bounds = "customProperties: [{property: min, value: 0}, {property: max, value: 5}]";
    for (rule, inside, outside) in [
        ("rule: nullCheck".to_owned(), "a,1", "a,"),
        (
            "rule: validValues, validValues: [1, 2]".to_owned(),
            "a,2",
            "a,3",
        ),
        ("rule: uniqueCheck".to_owned(), "a,1\nb,2", "a,1\nb,1"),
        (format!("rule: minCheck, {bounds}"), "a,0", "a,-1"),
        (format!("rule: between, {bounds}"), "a,4", "a,5"),
        (
            "query: 'SELECT max(${field}) FROM ${schema}.${model}', mustBe: 1".to_owned(),
            "a,1",
            "a,2",
        ),
    ] {
        let contract = format!(
            "{{apiVersion: v3.0.2, schema: [{{name: t, properties: [{{name: s, logicalType: string}},
             {{name: n, logicalType: integer, quality: [{{{rule}}}]}}]}}]}}"
        );
        check(&contract, format!("s,n\n{inside}\n")).exits(0);
        check(&contract, format!("s,n\n{outside}\n"))
            .exits(1)
            .says("rule");
    }
    let nested =
        "{apiVersion: v3.1.0, schema: [{name: t, properties: [{name: o, properties: [{name: s, logicalType: string,
        quality: [{metric: invalidValues, arguments: {validValues: [a]}, mustBe: 0}]}]}]}]}";
    check(nested, r#"{"o": {"s": "a"}}"#).exits(0);
    check(nested, r#"{"o": {"s": "b"}}"#)
        .exits(1)
        .says("allowed values");
}

#[test]
fn what_a_schema_admits_is_taken_from_csv_too() {
    for (property, cell, stored) in [
        (r#"{"enum": ["1", "2"]}"#, "1", "1"),
        (
            r#"{"oneOf": [{"const": "x"}, {"const": "y"}], "title": "\ud83d\udc68"}"#,
            "x",
            "x",
        ),
        (r#"{"type": ["string", "integer"]}"#, "abc", "\"abc\""),
        (
            r##"{"$ref": "#word", "$defs": {"w": {"$anchor": "word", "type": "string"}}}"##,
            "abc",
            "abc",
        ),
        (
            r#"{"type": "string", "format": "date-time", "pattern": "\\.000Z$"}"#,
            "2024-01-01T00:00:00.000Z",
            "2024-01-01T00:00:00.000Z",
        ),
        (
            r#"{"type": "string", "contentEncoding": "base64"}"#,
            "AAAAAAAAAAAAAAA0",
            "AAAAAAAAAAAAAAA0",
        ),
        (
            r#"{"type": "object", "required": ["b"], "properties": {"b": {"type": ["null", "integer"]}}}"#,
            r#""{""b"": null}""#,
            r#"{"b":null}"#,
        ),
        (
            r#"{"type": "object", "oneOf": [{"properties": {"b": {"type": "integer"}}}]}"#,
            r#""{""b"": 1}""#,
            r#"{"b":1}"#,
        ),
        (
            r#"{"type": "object", "properties": {"b": {}}, "additionalProperties": true}"#,
            r#""{""c"":1}""#,
            r#"{"c":1}"#,
        ),
    ] {
        assert_eq!(
            check(
                &format!(r#"{{"properties": {{"a": {property}}}}}"#),
                format!("a\n{cell}\n")
            )
            .exits(0)
            .json()["a"],
            stored,
            "{property}"
        );
    }
    for ignored in [
        r#""contentMediaType": "text/html""#,
        r#""additionalItems": false"#,
        r##""$ref": "#/x-lib/n""##,
    ] {
        run(
            &format!(r#"{{"properties": {{"a": {{{ignored}}}}}, "x-lib": {{"n": {{}}}}}}"#),
            "contract lint c",
            "",
        )
        .exits(2)
        .says("cannot enforce");
    }
}

#[test]
fn a_classification_counts_from_any_depth() {
    let schema = r#"{"properties": {"o": {"type": "object", "patternProperties": {"x": {"x-icelock": {"classification": "RESTRICTED"}}}}}}"#;
    run(schema, "contract lint c", "")
        .exits(0)
        .prints("o       json       RESTRICTED");
    run(
        &NESTED.replace("name: zip,", "name: zip, classification: RESTRICTED,"),
        "contract lint c",
        "",
    )
    .exits(0)
    .prints(">>  RESTRICTED");
}

#[test]
fn sql_reaches_into_nested_values_and_json_dates_are_read_where_they_leave_no_doubt() {
    let rule = "    quality: [{type: sql, query: \"SELECT sum(home['zip'] + \
         array_length(tags)) FROM t WHERE tags[1] = 'a'\", mustBe: 9}]";
    check(
        &format!("{NESTED}{rule}"),
        r#"{"tags": ["a", "b"], "home": {"zip": 7}}"#,
    )
    .exits(0);
    let dated =
        "{apiVersion: v3.2.0, schema: [{name: t, properties: [{name: day, logicalType: date}]}]}";
    check(dated, r#"{"day": "31.01.2024"}"#)
        .exits(0)
        .prints("2024-01-31")
        .says("other than the standard");
    check(dated, r#"{"day": "03/04/2024"}"#).exits(1);
}

#[test]
fn a_draft_takes_no_row_for_its_header_and_no_key_that_is_data() {
    run("", "contract infer data", ",a,b\n0,x,1.5\n1,y,2.5\n")
        .exits(0)
        .prints("name: a")
        .prints("ignoreColumns");
    run(
        "",
        "contract infer data",
        r#"{"owed": {"a@example.org": 1}}"#,
    )
    .exits(0)
    .hides("example.org");
    run("", "contract infer data", "c,n\nNA,1\n12E3,NA\n")
        .exits(0)
        .prints("NA is also read as null in c")
        .hides("number");
}
