//! Fuzzes data files through all that the worker does with one: against a contract of every type,
//! and for a draft.

use std::io::{Cursor, Write};

use icelock_base::Monitor;
use icelock_site::{Inspection, Source};
use icelock_trust::{LabelScheme, Preset};
use icelock_validators::{InputFile, Inspector, Labelling, worker};
use zip::write::SimpleFileOptions;

/// The columns of a contract with flat types.
const FLAT: &str = "{name: i, physicalType: int}, {name: d, physicalType: 'decimal(9,2)'}, {name: f, physicalType: float},
    {name: day, physicalType: date}, {name: at, physicalType: timestamptz}, {name: t, physicalType: time}, {name: s, physicalType: string}";
/// Further columns, with nested and encoded types.
const NESTED: &str = "{name: u, physicalType: uuid}, {name: b, physicalType: binary}, {name: j, physicalType: json},
    {name: l, items: {properties: [{name: x, physicalType: bigint, required: true}]}, logicalTypeOptions: {uniqueItems: true}},
    {name: m, map: {key: {physicalType: int}, value: {items: {physicalType: boolean}}}}";
/// The members of a minimal workbook, except for its sheet.
const WORKBOOK: [(&str, &str); 3] = [
    (
        "_rels/.rels",
        r#"<Relationships><Relationship Id="r" Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument" Target="xl/workbook.xml"/></Relationships>"#,
    ),
    (
        "xl/workbook.xml",
        r#"<workbook xmlns:r="r"><sheets><sheet name="S" sheetId="1" r:id="r1"/></sheets></workbook>"#,
    ),
    (
        "xl/_rels/workbook.xml.rels",
        r#"<Relationships><Relationship Id="r1" Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/worksheet" Target="worksheets/s.xml"/></Relationships>"#,
    ),
];

/// Settings for reading CSV, of which one is chosen by the input's length.
const SETTINGS: [&str; 8] = [
    "{property: dialect, value: mysql}, {property: quoteChar, value: '\"'}",
    "{property: dialect, value: postgres-text}",
    "{property: dialect, value: bcp}, {property: ignoreColumns, value: [2]}",
    "{property: dialect, value: sqlcmd}",
    "{property: dialect, value: spark}, {property: commentChar, value: '#'}",
    "{property: fieldWidths, value: [1, 2, 3, 4, 5, 6, 7]}, {property: header, value: false}",
    "{property: delimiter, value: '||'}, {property: headerRows, value: [1, 2]}, \
     {property: epoch, value: excel}",
    "{property: trailerPattern, value: 'T,{rows},{sum(d)}'}, \
     {property: negativeNumbers, value: [brackets, trailing-minus]}",
];

pub fn csv(input: &[u8]) {
    inspect(input, Some(FLAT));
    inspect_with_settings(input, Some(FLAT), SETTINGS[input.len() % SETTINGS.len()]);
    inspect(input, None);
}

pub fn json(input: &[u8]) {
    inspect(input, Some(&format!("{FLAT}, {NESTED}")));
    inspect(input, None);
}

/// Checksums and compression would stop almost any change, so an input that begins as XML is made a
/// workbook's sheet.
pub fn archive(input: &[u8]) {
    if input.starts_with(b"<") {
        inspect(&workbook_with_sheet(input), Some(FLAT));
    } else {
        inspect(input, Some(FLAT));
    }
}

pub fn workbook_with_sheet(sheet: &[u8]) -> Vec<u8> {
    let mut members = Vec::from(WORKBOOK.map(|(name, xml)| (name, xml.as_bytes())));
    members.push(("xl/worksheets/s.xml", sheet));

    let mut workbook = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in members {
        let uncompressed =
            SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        workbook.start_file(name, uncompressed).unwrap();
        workbook.write_all(content).unwrap();
    }
    workbook.finish().unwrap().into_inner()
}

/// Reads the content against a contract with these properties, or drafts a contract if there are
/// none.
fn inspect(content: &[u8], properties: Option<&str>) {
    inspect_with_settings(content, properties, "{property: recordElement, value: row}");
}

/// Panics if the worker returns an error. Whatever is wrong with a file must be a finding, because
/// an error would have the site try the file again for ever.
fn inspect_with_settings(content: &[u8], properties: Option<&str>, settings: &str) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(content).unwrap();

    let contract = properties.map(|properties| {
        let schema = format!("[{{name: t, properties: [{properties}]}}]");
        let text =
            format!("{{apiVersion: v3.2.0, customProperties: [{settings}], schema: {schema}}}");
        Source::new("c", text.into_bytes())
    });

    let labelling = Labelling {
        scheme: LabelScheme::preset(Preset::Us, &[]).unwrap(),
        label: "CUI".to_owned(),
        column: Some("s".to_owned()),
    };
    let inspection = Inspection::default();
    let monitor = Monitor::default();
    let inspector = Inspector {
        labelling: Some(&labelling),
        ..Inspector::plain(&inspection, file.path(), &monitor)
    };

    let input = InputFile {
        name: "f".to_owned(),
        path: file.path().to_owned(),
        bytes: content.len() as u64,
        holds_rows: true,
        ..InputFile::default()
    };
    let mut output = std::fs::File::create("/dev/null").unwrap();
    worker::work_unconfined(&inspector, input, contract.as_ref(), &mut output).unwrap();
}
