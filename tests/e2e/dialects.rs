//! Tests text files as databases and mainframes write them. Each form is refused with the name of a
//! setting, and is read exactly under that setting.

use std::fs;

use crate::support::{Parcel, Ran, Site, eicar, icelock, orders};

const COLUMNS: &str = "{name: site, logicalType: string}, {name: qty, logicalType: integer}, \
     {name: note, logicalType: string}";

/// Builds a contract with these columns. Each of `settings` is a YAML `name: value` pair.
pub fn contract(columns: &str, settings: &[&str]) -> String {
    let property =
        |setting: &&str| format!("{{property: {}}}", setting.replacen(": ", ", value: ", 1));
    let settings = Vec::from_iter(settings.iter().map(property)).join(", ");
    format!(
        "{{apiVersion: v3.1.0, customProperties: [{settings}], schema: [{{name: t, properties: \
         [{columns}]}}]}}"
    )
}

pub fn check_under(contract: &str, content: impl AsRef<[u8]>) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("c.yaml"), contract).unwrap();
    fs::write(folder.path().join("data"), content).unwrap();
    Ran::of(&mut icelock(
        folder.path(),
        "check --contract c.yaml --rows data",
    ))
}

fn check(settings: &[&str], content: impl AsRef<[u8]>) -> Ran {
    check_under(&contract(COLUMNS, settings), content)
}

/// Formats the rows that a command printed, one to a line, with `~` between values and `∅` for a
/// null.
pub fn rows(ran: Ran) -> String {
    let row = |line: &str| {
        let row: serde_json::Map<_, _> = serde_json::from_str(line).unwrap();
        Vec::from_iter(row.values().map(|value| value.as_str().unwrap_or("∅"))).join("~")
    };
    Vec::from_iter(ran.exits(0).out.lines().map(row)).join("\n")
}

#[test]
fn each_form_is_refused_by_the_name_of_its_setting_and_then_read() {
    let two = "north~2~a\nsouth~3~b";
    let cases: [(&str, &str, &[&str], &str); 21] = [
        (
            "site|qty|note\nnorth|2|a|\nsouth|3|b|\n",
            "ends in a delimiter",
            &["ignoreColumns: ['']"],
            two,
        ),
        (
            "site,qty,note\nnorth,2,a\nsouth,3,b\nT0020005\n",
            "`trailerPattern`",
            &["trailerPattern: 'T{rows:3}{sum(qty)}'"],
            two,
        ),
        (
            "north,2,a\nsouth,3,b\n",
            "`header: false`",
            &["header: false"],
            two,
        ),
        (
            "x,north,2,a\ny,south,3,b\n",
            "`header: false`",
            &["header: false", "ignoreColumns: [1]"],
            two,
        ),
        (
            "site~^qty~^note\nnorth~^2~^a\nsouth~^3~^b\n",
            "`delimiter`",
            &["delimiter: '~^'"],
            two,
        ),
        (
            "north   2a \nsouth 003b\n",
            "`fieldWidths`",
            &["fieldWidths: [6, 3, 2]", "header: false"],
            two,
        ),
        (
            "site,qty,note\n# it's 5\"\nnorth,2,a\nsouth,3,b\n",
            "`commentChar`",
            &["commentChar: '#'"],
            two,
        ),
        (
            "Sent,5,today\nsite,qty,note\nnorth,2,a\nsouth,3,b\n",
            "`headerRows: [2]`",
            &["headerRows: [2]"],
            two,
        ),
        (
            "si,q,no\nte,ty,te\nnorth,2,a\nsouth,3,b\n",
            "few or none",
            &["headerRows: [1, 2]", "headerJoin: ''"],
            two,
        ),
        (
            "site,qty,note\n'no,rth',2,'it''s'\n",
            "4 fields",
            &["quoteChar: \"'\""],
            "no,rth~2~it's",
        ),
        (
            "site,qty,note\na\\,b,2,\\\\\n",
            "4 fields",
            &["escapeChar: '\\'"],
            "a,b~2~\\",
        ),
        (
            "north|2|a|\nsouth|3|b|\n",
            "`header: false`",
            &["header: false", "lineTerminator: '|\\n'"],
            two,
        ),
        (
            "\"site\",\"qty\",\"note\"\n\"1\",\"north\",2,\"a\"\n",
            "R's row names",
            &["ignoreColumns: [row.names]"],
            "north~2~a",
        ),
        (
            "site,qty,note\nnorth,2,a\nsouth,3,b\n,5,\n",
            "looks like a total",
            &["trailerRows: 1"],
            two,
        ),
        (
            "site,qty,note\nnorth,2,a\nsouth,3,b\n\nSee page 2,,\n",
            "looks like a note",
            &["trailerRows: 1"],
            two,
        ),
        (
            "site,qty,note\nnorth,2,a\nTotal,3,b\n",
            "`trailerRows: 0`",
            &["trailerRows: 0"],
            "north~2~a\nTotal~3~b",
        ),
        (
            "site,qty,note\n=\"007\",=\"2\",=\"\"\n",
            "`textFormulas`",
            &["textFormulas: unwrap"],
            "007~2~",
        ),
        (
            "site,qty,note\n\"=\"\"0,7\"\"\",=\"\",=A1\n",
            "`textFormulas`",
            &["textFormulas: unwrap"],
            "0,7~∅~=A1",
        ),
        (
            "=\"site\",qty,note\n =\"7\" ,=\"NA\",a\n",
            "`textFormulas`",
            &["textFormulas: unwrap", "nullTokens: [NA]"],
            "7~∅~a",
        ),
        (
            "site,qty,note\n=\"007\",2,a\n",
            "`textFormulas`",
            &["textFormulas: keep"],
            "=\"007\"~2~a",
        ),
        (
            "site\tqty\tnote\n\"Blue\"\t2\ta\nRed\t3\tb\n",
            "`quoteChar`",
            &["quoteChar: none"],
            "\"Blue\"~2~a\nRed~3~b",
        ),
    ];
    for (content, refusal, settings, expected) in cases {
        check(&[], content).exits(1).says(refusal);
        assert_eq!(
            rows(check(settings, content).hides("warning")),
            expected,
            "{content}"
        );
    }
}

#[test]
fn each_preset_has_its_tools_defaults() {
    for (preset, content, expected) in [
        (
            "mysql",
            "a\\\tb\t\\N\t\n\\\\N\t2\tx\\\ny\r\\0\n\\N\t\\N\t\\N\n",
            "a\tb~∅~\n\\N~2~x\ny\r\0\n∅~∅~∅",
        ),
        (
            "postgres-text",
            "site\tqty\tnote\n\"a\\tb\t1\t\\303\\251\\x41\\r\n",
            "\"a\tb~1~éA\r",
        ),
        (
            "bcp",
            "\0\t1\t\"C:\\new\r\n\t\t\r\nb\t2\tx\ny\r\n",
            "~1~\"C:\\new\n∅~∅~∅\nb~2~x\ny",
        ),
        (
            "spark",
            "\"a,\\\"b\\\\\",1,C:\\new\n\"\",,\n",
            "a,\"b\\~1~C:\\new\n~∅~∅",
        ),
        (
            "sqlcmd",
            "site  qty note\r\n----- --- ----\r\n a b    7 NULL\r\n      NULL x   \r\n",
            "",
        ),
        (
            "sqlcmd",
            "site  qty  note\n----- ---- ----\n a b     7 NULL\n      NULL x,y \n\n(2 rows \
             affected)\n",
            " a b~7~∅\n~∅~x,y",
        ),
    ] {
        let ran = check(&[&format!("dialect: {preset}")], content);
        if expected.is_empty() {
            ran.exits(1)
                .says("data:4  this line does not have the length of its fields");
        } else {
            assert_eq!(rows(ran.hides("warning")), expected, "{preset}");
        }
    }
    let lost_row = "site,qty,note\n----,---,----\na,1,b\n\n(2 rows affected)\n";
    check(&["dialect: sqlcmd"], lost_row)
        .exits(1)
        .says("data:5  the trailer's count does not match the file's 1 row");
    assert_eq!(
        rows(check(&["dialect: sqlcmd"], "a   ,   1,NULL  \n")),
        "a~1~∅"
    );
    check(&["lineTerminator: '\\n'"], "site,qty,note\r\na,1,b\r\n")
        .exits(1)
        .says("ends in CRLF");
    check(&["dialect: mysql"], "C:\\Users\t1\ta\n")
        .exits(1)
        .says("an escape that stands for no character");
}

#[test]
fn a_trailer_is_held_against_the_rows() {
    let settings = [
        "trailerPattern: ['TRL|{rows+2}|{sum(qty)}', 'END {any}']",
        "negativeNumbers: trailing-minus",
    ];
    let file = |trailer: &str| format!("site|qty|note\nnorth|2000|a\nsouth|3-|b\n{trailer}");
    assert_eq!(
        rows(check(
            &settings,
            file("TRL|0004|1,997\r\nEND 2024||\n\n\u{1a}")
        )),
        "north~2000~a\nsouth~-3~b"
    );
    for (trailer, refusal) in [
        (
            "TRL|5|1997\nEND x\n",
            "data:4  the trailer's count does not match the file's 2 rows",
        ),
        (
            "TRL|4|2003\nEND x\n",
            "data:4  qty  \"2003\" is the trailer's total, and the rows add up to another",
        ),
        ("TRL|4|1997\n", "is not the trailer"),
    ] {
        check(&settings, file(trailer)).exits(1).says(refusal);
    }
    check(&["trailerRows: 1"], "site,qty,note\nnorth,2,a\nsouth,3,b\n")
        .exits(1)
        .says("data:3")
        .says("reads as a row");
}

#[test]
fn no_setting_lets_a_damaged_file_give_other_rows() {
    for (setting, content, refusal) in [
        (
            "ignoreColumns: ['']",
            "site,qty,note\n1,10,50,a\n",
            "this record has 4 fields",
        ),
        (
            "trailerRows: 1",
            "site,qty,note\nnorth,2,a\nTotal Wine,5,b\n",
            "reads as a row",
        ),
        (
            "trailerRows: 1",
            "site,qty,note\nnorth,2,a\nsou",
            "or the start of one",
        ),
        (
            "trailerRows: 1",
            "site,qty,note\nnorth,2,a\nsouth,3,\"b",
            "or the start of one",
        ),
        (
            "trailerRows: 1",
            "site,qty,note\na,1,\nb,2,\nTotal,3,\nEnd of report\n",
            "before the trailer looks like a total",
        ),
        (
            "dialect: spark",
            "note,7,stie\n",
            "could be a header or a row",
        ),
        (
            "header: false",
            "a,1,b\n\u{feff}c,2,d\n",
            "another file begins on this line",
        ),
        (
            "header: true",
            "site,qty,note\na,1,b\nSite,Qty,Note\n",
            "repeats the header",
        ),
        (
            "header: true",
            "site,qty,note\na,3,b\nc,4,d\nAll,7,\n",
            "looks like a total",
        ),
        (
            "textFormulas: unwrap",
            "site,qty,note\na,2,\nb,3,\n=\"Total\",5,\n",
            "looks like a total",
        ),
        (
            "textFormulas: unwrap",
            "site;qty;note\na;=\"1.000\";b\n",
            "is ambiguous",
        ),
        (
            "decimalSeparator: ','",
            r#"{"qty": "1.5"}"#,
            "is not written with a decimal comma",
        ),
        ("header: true", r#"{"qty": "1.000"}"#, "is ambiguous"),
    ] {
        check(&[setting], content).exits(1).says(refusal);
    }
    check(&["commentChar: '#'"], "site,qty,note\n#red,1,a\n")
        .exits(0)
        .says("`commentChar` skips it");
    check(&["encoding: windows-1252"], "site,qty,note\né,1,a\n")
        .exits(0)
        .says("is valid UTF-8 too");
}

#[test]
fn subtotals_are_refused_under_any_trailer_unless_the_contract_keeps_them() {
    let file = |north: &str, south: &str, end: &str| {
        format!("site,qty,note\nNorth,1,a\n,2,b\n{north}\nSouth,4,a\nSouth,5,b\n{south}\n{end}")
    };
    for (north, south) in [
        ("North Total,3,", "South Total,9,"),
        ("Total for North,3,", "Total (South),9,"),
        ("Subtotal,3,", "Subtotal,9,"),
        ("North,3,Total", "South,9,Total"),
        ("North Ergebnis,3,", "South,1,c"),
    ] {
        for (setting, end) in [
            ("header: true", ""),
            ("trailerRows: 1", ""),
            ("trailerRows: 2", "Grand Total,12,\n"),
        ] {
            check(&[setting], file(north, south, end))
                .exits(1)
                .says("data:4  this line looks like a subtotal");
        }
    }
    let subtotalled = file("North Total,3,", "South Total,9,", "TRL,6\n");
    let kept = check(
        &["keepSubtotals: true", "trailerPattern: 'TRL,{rows}'"],
        &subtotalled,
    );
    assert_eq!(rows(kept).lines().count(), 6);
    let skipped = check(
        &["commentRows: [4, 7]", "trailerPattern: 'TRL,{any}'"],
        &subtotalled,
    );
    assert_eq!(rows(skipped), "North~1~a\n∅~2~b\nSouth~4~a\nSouth~5~b");

    let long_groups = format!(
        "site,qty,note\n{}N Total,500,\n{}S Total,900,\n",
        "N,1,\n".repeat(500),
        "S,3,\n".repeat(300)
    );
    check(&[], long_groups)
        .exits(1)
        .says("data:803  this line looks like a subtotal");
    let pivot = format!(
        "site,qty,note\nS,1,\n{}S Total,300,\nGrand Total,300,\n",
        ",1,\n".repeat(299)
    );
    check(&["trailerRows: 1"], pivot)
        .exits(1)
        .says("data:302  this line looks like a subtotal");
    let products = "site,qty,note\nCrest,3,a\nColgate,4,b\nColgate Total,7,c\nTRL,3\n";
    check(
        &["trailerPattern: 'TRL,{rows}'"],
        products.replace(",7,", ",5,"),
    )
    .exits(0);
    check(
        &["trailerPattern: 'TRL,{rows}'"],
        products.replace("TRL,3", "Elmex,1,d\nTRL,4"),
    )
    .exits(0);
    check(
        &["trailerRows: 1"],
        "site,qty,note\na,0,\nb,1,\nc,2,\nTotal,3,\n",
    )
    .exits(0);
}

#[test]
fn what_only_resembles_a_doubt_is_read_as_it_stands() {
    for (content, expected) in [
        (
            "site\tqty\tnote\na\t1\tC:\\temp\\new\n",
            "a~1~C:\\temp\\new",
        ),
        (
            "site\tqty\tnote\na\\tb\t1\tsee \\Users\n",
            "a\\tb~1~see \\Users",
        ),
        ("site,qty,note\na\\nb,1,\"x\ny,2\"\n", "a\\nb~1~x\ny,2"),
        (
            "site\tqty\tnote\n\"5\"\" pipe\"\t1\t\"x\ny\"\nb\t2\t\"NULL\"\n",
            "5\" pipe~1~x\ny\nb~2~NULL",
        ),
        (
            "site,qty,note\nTotal,1,a\nb,2,c\nTotal Wine,5,d\n",
            "Total~1~a\nb~2~c\nTotal Wine~5~d",
        ),
        ("site,qty,note\n=\"a\"&\"b\",1,c\n", "=\"a\"&\"b\"~1~c"),
        ("site,qty,note\na,1,b\nTR,2,c\n", "a~1~b\nTR~2~c"),
        (
            "site,qty,note\na,1,b\nSparrows Point,,\n",
            "a~1~b\nSparrows Point~∅~∅",
        ),
        (
            "site,qty,note\na,1e+05,1E+5\nlast,,\n",
            "a~100000~1E+5\nlast~∅~∅",
        ),
    ] {
        assert_eq!(rows(check(&[], content).hides("warning")), expected);
    }
}

#[test]
fn three_places_are_in_doubt_only_where_they_could_be_thousands() {
    let check = |kind, content| {
        check_under(
            &contract(
                &format!("{{name: a}}, {{name: n, physicalType: '{kind}'}}"),
                &[],
            ),
            content,
        )
    };
    assert_eq!(rows(check("double", "a,n\nx,12.500\n")), "x~12.5");
    assert_eq!(rows(check("decimal(9,3)", "a\tn\nx\t12.500\n")), "x~12.500");
    assert_eq!(
        rows(check("double", "a\tn\nx\t12.500\ny\t0.250\n")),
        "x~12.5\ny~0.25"
    );
    for (kind, content) in [
        ("double", "a\tn\nx\t12.500\n"),
        ("decimal(9,3)", "a|n\nx|12.500\ny|850\n"),
        ("int", "a|n\nx|1,500\n"),
    ] {
        check(kind, content)
            .exits(1)
            .says("is ambiguous")
            .says("`decimalSeparator`");
    }
    check_under(&contract("{name: a}", &[]), "a\nx\n(1 row)\n")
        .exits(1)
        .says("looks like a note");
}

#[test]
fn a_line_of_delimiters_is_counted_and_is_a_row_only_if_the_contract_says_so() {
    let content = "site,qty,note\n,,\na,1,b\n,,\n";
    assert_eq!(
        rows(check(&[], content).says("data:2  2 lines without a value did not count as data")),
        "a~1~b"
    );
    assert_eq!(
        rows(check(&["skipBlankRows: true"], content).hides("warning")),
        "a~1~b"
    );
    assert_eq!(
        rows(check(&["skipBlankRows: false"], content).hides("warning")),
        "∅~∅~∅\na~1~b\n∅~∅~∅"
    );
}

#[test]
fn doubts_are_found_however_far_into_a_file_they_stand() {
    let filler = "north\t1\tplain\n".repeat(90_000);
    for (last, finding) in [
        (
            "a\t1\tone\\ntwo",
            "data:90002  it is ambiguous whether the backslashes",
        ),
        (
            "a\t1\t1.23457E+11",
            "data:90002  note  \"1.23457E+11\" has lost digits",
        ),
        (
            "a\t1\tNULL",
            "data:90002  note  \"NULL\" was stored as text",
        ),
        (
            "Total\t90000\t",
            "data:90002  the last line looks like a total",
        ),
    ] {
        check(&[], format!("site\tqty\tnote\n{filler}{last}\n")).says(finding);
    }
}

#[test]
fn a_file_that_is_known_and_cannot_be_loaded_is_called_by_its_name() {
    let known: [(&[u8], &str); 7] = [
        (
            b"\x85\x01\x0c\x03\x91\x02\xfe\x17",
            "encrypted with OpenPGP",
        ),
        (
            b"\x8c\x0d\x04\x09\x03\x02\xa1\xb2",
            "encrypted with OpenPGP",
        ),
        (b"-----BEGIN PGP MESSAGE-----\n", "encrypted with OpenPGP"),
        (b"age-encryption.org/v1\n", "encrypted with age"),
        (b"Salted__\x9a\x01", "encrypted with OpenSSL"),
        (b"ORC\x0a\x06\x12\x04\x08\x02\x50\x00", "ORC"),
        (b"<!DOCTYPE html><table>", "a web page"),
    ];
    for (content, name) in known {
        check(&[], content)
            .exits(1)
            .says(&format!("the file is {name}"))
            .hides("UTF-8");
    }
}

#[test]
fn a_setting_that_cannot_be_meant_is_an_error_of_the_contract() {
    for (setting, problem) in [
        ("dialect: oracle", "is not one of mysql"),
        ("ignoreColumns: [qty]", "is also to be ignored"),
        (
            "trailerPattern: '{sum(note)}'",
            "no column of numbers called note",
        ),
        ("trailerPattern: '{count}'", "{count} is not a placeholder"),
        ("header_rows: [1]", "did you mean `headerRows`?"),
        (
            "delimiter: '\"'",
            "has the quote or the escape character in it",
        ),
    ] {
        check(&[setting], "")
            .exits(2)
            .says("c.yaml:1")
            .says(problem);
    }
}

#[test]
fn the_site_states_a_dialect_and_checks_again_and_escapes_hide_nothing_from_the_scan() {
    let site = Site::new();
    let exported = |note: &str| {
        orders(1..=2)
            .replace(',', "\t")
            .replacen("Z\t\n", &format!("Z\t{note}\n"), 1)
    };
    site.put("inbox", &Parcel::new(1, exported("one\\ntwo")));
    site.must_quarantine("format", "whether the backslashes");
    let stated = "customProperties:\n  - {property: dialect, value: postgres-text}\n";
    site.edit("contracts/orders.yaml", "customProperties:\n", stated);
    assert_eq!(site.json("recheck I-1")[0]["state"], "pending");
    assert_eq!(site.stored_rows("I-1")[0][5].as_deref(), Some("one\ntwo"));

    let hidden = eicar().replace('\\', "\\\\").replace('E', "\\105");
    site.put("inbox", &Parcel::new(2, exported(&hidden)));
    site.must_quarantine("scan", "the rule eicar_test_file");
}
