//! Tests that files as people save them give either the same rows as clean files, or a refusal that
//! names the setting.

use std::fs;

use crate::support::{Ran, icelock};

const CONTRACT: &str = "
apiVersion: v3.1.0
schema:
  - name: t
    properties:
      - {name: full_name, logicalType: string, required: true}
      - {name: born, logicalType: date}
      - {name: pay, physicalType: 'decimal(9,3)'}
      - {name: units, logicalType: integer}
      - {name: active, logicalType: boolean}
";
const HEADER: &str = "full_name,born,pay,units,active\n";
const CLEAN: &str = "full_name,born,pay,units,active\n\"Zoë, €\",2024-04-03,1234.5,1200,true\n\
     Al,2024-01-31,-0.25,,false\n";
const ROWS: &str = concat!(
    r#"{"full_name":"Zoë, €","born":"2024-04-03","pay":"1234.500","units":"1200","active":"true"}"#,
    "\n",
    r#"{"full_name":"Al","born":"2024-01-31","pay":"-0.250","units":null,"active":"false"}"#,
    "\n"
);

fn check(custom_property: &str, content: impl AsRef<[u8]>) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("c.yaml"),
        format!("{CONTRACT}customProperties: [{custom_property}]"),
    )
    .unwrap();
    fs::write(folder.path().join("data"), content).unwrap();
    Ran::of(&mut icelock(
        folder.path(),
        "check --contract c.yaml --rows data",
    ))
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

fn windows_1252(text: &str) -> Vec<u8> {
    text.chars()
        .map(|c| {
            if c == '€' {
                0x80
            } else {
                u8::try_from(c).unwrap()
            }
        })
        .collect()
}

#[test]
fn what_leaves_no_doubt_is_read_without_a_warning() {
    let split_at = |delimiter: &str| {
        CLEAN
            .replace(", ", "~")
            .replace(',', delimiter)
            .replace('~', ", ")
    };
    let lines = r#"{"full_name": "Zo\u00eb, €", "born": "2024-04-03", "pay": 1.2345e3, "units": 1200.0, "active": true}
                   {"active": false, "pay": "-0.25", "born": "2024-01-31", "Full Name": "Al"}"#;
    let texts = [
        CLEAN.to_owned(),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace('\n', "\r"),
        format!("\n{},,,,\n", CLEAN.replace('\n', "\n\n")),
        CLEAN.replace('\n', ",\n"),
        CLEAN
            .replace("full_name,born", "\" Full Name\",BORN ")
            .replace("true", "Yes")
            .replace("false", "0"),
        "units,active,pay,born,full_name\n1200,true,1234.5,2024-04-03,\"Zoë, €\"\n\
         ,false,-0.25,2024-01-31,Al"
            .to_owned(),
        split_at("\t"),
        split_at("|"),
        split_at(", "),
        format!("sep=^\r\n{}", split_at("^")),
        lines.to_owned(),
        format!("\u{feff}[\n{}\n]\n", lines.replace("}\n", "},\n")),
    ];
    let encoded = [
        utf16(&format!("\u{feff}{CLEAN}"), u16::to_be_bytes),
        utf16(&format!("\u{feff}{lines}"), u16::to_le_bytes),
    ];
    for content in texts.map(String::into_bytes).into_iter().chain(encoded) {
        assert_eq!(
            check("", &content).exits(0).hides("warning").out,
            ROWS,
            "{}",
            String::from_utf8_lossy(&content)
        );
    }
}

#[test]
fn what_was_inferred_is_told_to_the_reviewer() {
    let german = "full_name;born;pay;units;active\nZoë, €;03.04.2024;1.234,5;1.200;1\n\
         Al;31.01.2024;-0,25;;0\n";
    let dated = |first, second| {
        CLEAN
            .replace("2024-04-03", first)
            .replace("2024-01-31", second)
            .into_bytes()
    };
    for (content, warning) in [
        (
            german.into(),
            "units  the values were read with a decimal comma",
        ),
        (
            CLEAN.replace("1234.5,1200", "\"1,234.5\",\"1,200\"").into(),
            "thousands separators",
        ),
        (
            dated("3/4/2024", "31/1/2024"),
            "with the day before the month",
        ),
        (
            dated("4/3/2024 0:00", "1/31/2024 0:00"),
            "with the month before the day",
        ),
        (
            dated("3 Apr 2024", "\"January 31, 2024\""),
            "a spelling other than the standard one",
        ),
        (
            format!("Payroll, April\nborn,before 2025\n\n{CLEAN}").into(),
            "data:4  2 lines above the header",
        ),
    ] {
        assert_eq!(
            check("", content).exits(0).says(warning).out,
            ROWS,
            "{warning}"
        );
    }
}

#[test]
fn what_is_ambiguous_is_refused_until_the_contract_settles_it() {
    let semicolons = |row: &str| {
        format!("{HEADER}{row}\n")
            .replace(',', ";")
            .replace('~', ",")
            .into_bytes()
    };
    let cyrillic = [HEADER.as_bytes(), b"\xc8\xe2\xe0\xed\xee\xe2,,,,\n"].concat();
    for (content, refusal, setting, read) in [
        (
            semicolons("a,03/04/2024,,,"),
            "whether the day or the month comes first",
            "dateFormat, value: MM/dd/yyyy",
            "2024-03-04",
        ),
        (
            semicolons("a,,1~234,,"),
            "`decimalSeparator`",
            "decimalSeparator, value: ','",
            "1.234",
        ),
        (
            semicolons("a,,,1.000,"),
            "\"1.000\" is ambiguous",
            "decimalSeparator, value: ','",
            "\"1000\"",
        ),
        (
            cyrillic,
            "state its `encoding`",
            "encoding, value: windows-1251",
            "Иванов",
        ),
        (
            windows_1252(CLEAN),
            "state its `encoding`",
            "encoding, value: windows-1252",
            "Zoë, €",
        ),
        (
            utf16(CLEAN, u16::to_le_bytes),
            "`encoding: utf-16le`",
            "encoding, value: utf-16le",
            "Zoë, €",
        ),
        (
            semicolons("a,45385,,,"),
            "state the `epoch`",
            "epoch, value: excel",
            "2024-04-03",
        ),
        (
            semicolons("a,23406,,,"),
            "state the `epoch`",
            "epoch, value: sas",
            "2024-01-31",
        ),
        (
            semicolons("a,,,1.5E+12,"),
            "has lost digits",
            "scientificNotation, value: true",
            "1500000000000",
        ),
    ] {
        check("", &content).exits(1).says(refusal);
        check(&format!("{{property: {setting}}}"), &content)
            .exits(0)
            .hides("warning")
            .prints(read);
    }
}

#[test]
fn a_value_that_fits_no_spelling_of_its_column_is_refused() {
    for (rows, message) in [
        ("a,,1.9999,,\n", "has more than 3 decimal places"),
        ("a,,\"1,5\",,\nb,,1.5,,\n", "\"1,5\" is not a number"),
        ("a,13/01/2024,,,\nb,01/13/2024,,,\n", "is not a date"),
        ("a,03/04/24,,,\n", "is not a date"),
        ("a,,,25.000,\n", "\"25.000\" is ambiguous"),
        (
            &format!("a,,,,\n{HEADER}"),
            "data:3  this line repeats the header",
        ),
        ("a,31/01/2024 10:30,,,\n", "has a time of day"),
    ] {
        check("", format!("{HEADER}{rows}")).exits(1).says(message);
    }
    check(
        "{property: decimalSeparator, value: ','}",
        format!("{HEADER}a,,1.5,,\n"),
    )
    .exits(1)
    .says("is not written with a decimal comma");
    check(
        "",
        CLEAN
            .replace("active\n", "active,\n")
            .replace("true", "true,lost")
            .replace("false", "false,"),
    )
    .exits(1)
    .says("a value in a column with no name");
}

#[test]
fn json_loses_no_key_and_no_digit() {
    for (second, message) in [
        (
            r#"{"full_name": "b", "units": 1.9}"#,
            "data:2  units  \"1.9\" is not an integer",
        ),
        (
            r#"{"full_name": "b", "units": 1.2346e+11}"#,
            "has lost digits",
        ),
        (r#"{"full_name": "b", "unit": 1}"#, "did you mean `units`?"),
        (
            r#"{"full_name": "b", "full_name": "c"}"#,
            "this key stands twice",
        ),
        (r#"{"full_name": 7}"#, "is not a JSON string"),
        (
            r#"{"full_name": "b", "pay": NaN}"#,
            "data:2  this is not valid JSON",
        ),
        (r#"{"full_name": "b""#, "the file ends before this object"),
    ] {
        check("", format!("{{\"full_name\": \"a\"}}\n{second}\n"))
            .exits(1)
            .says(message);
    }
    check("", r#"{"full_name": "", "units": 9007199254740993}"#)
        .exits(0)
        .prints(r#""full_name":"","born":null,"pay":null,"units":"9007199254740993""#);
}

#[test]
fn no_row_is_taken_for_an_empty_line_or_a_title() {
    check("", format!("{HEADER}\"\",\"\",,,\n"))
        .exits(0)
        .prints(r#""full_name":"","born":null"#);
    check(
        "",
        format!("{}a,,,,\n{HEADER}b,,,,\n", HEADER.replace("pay", "wage")),
    )
    .exits(1)
    .says("wage  this column is not in the contract");
}

#[test]
fn an_ambiguous_number_far_into_a_file_is_refused_too() {
    let rows = format!("{};;1;;\n", "x".repeat(10_000)).repeat(1000);
    check(
        "",
        format!("{}{rows}last;;25.125;;\n", HEADER.replace(',', ";")),
    )
    .exits(1)
    .says("data:1002  pay  \"25.125\" is ambiguous");
}
