//! Fuzzes the readers of files that cross the gate as they are.

use std::io::Write;

use icelock_base::Monitor;
use icelock_site::{FileType, Inspection};
use icelock_trust::{LabelScheme, Preset};
use icelock_validators::{Brief, Component, InputFile, Inspector, KnownValues, Labelling, worker};

use crate::files::workbook_with_sheet;

/// Reads safetensors, GGUF, ONNX and pickles.
pub fn model(input: &[u8]) {
    examine(
        input,
        &Brief {
            types: vec![FileType::Onnx],
            ..Brief::default()
        },
    );
}

/// Reads packages, bills of materials, OSV records with their versions, and scan rules.
pub fn software(input: &[u8]) {
    let component = |purl: &str| Component {
        name: "a".to_owned(),
        version: "1.2.3".to_owned(),
        purl: Some(purl.to_owned()),
        licence: None,
    };
    let purls = [
        "pkg:pypi/a@1.2.3",
        "pkg:cargo/a@1.2.3",
        "pkg:deb/debian/a@1:1.2.3-4",
        "pkg:rpm/redhat/a@1.2.3-4",
        "pkg:maven/a/a@1.2.3",
    ];
    examine(
        input,
        &Brief {
            types: vec![FileType::Osv, FileType::Yara],
            look_up: purls.map(component).into(),
            ..Brief::default()
        },
    );
}

/// Reads the input as an image's index, with what follows each form feed as a blob. A blob is named
/// by its digest, which takes the place of `@1`, `@2` and so on in whatever comes before it.
pub fn image(input: &[u8]) {
    let mut parts = Vec::from_iter(
        String::from_utf8_lossy(input)
            .split('\x0c')
            .map(str::to_owned),
    );
    let mut archive = tar::Builder::new(Vec::new());
    let mut add = |name: &str, content: &str| {
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        archive
            .append_data(&mut header, name, content.as_bytes())
            .unwrap();
    };
    add("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
    parts.truncate(9);
    while let Some(part) = parts.pop() {
        if parts.is_empty() {
            add("index.json", &part);
            break;
        }
        let digest = icelock_base::Digest::of(&part);
        add(&format!("blobs/sha256/{}", digest.hex()), &part);
        let placeholder = format!("@{}", parts.len());
        let described = format!(r#""digest":"{digest}","size":{}"#, part.len());
        for earlier in &mut parts {
            *earlier = earlier.replacen(&placeholder, &described, 2);
        }
    }
    examine(&archive.into_inner().unwrap(), &Brief::default());
}

/// Reads images, tables and text as they are shown to reviewers. Checksums would stop almost any
/// change, so those of a PNG are mended, and an input that begins as a sheet is put in a workbook.
pub fn submission(input: &[u8]) {
    let mut known = KnownValues::default();
    known.add(0, "P-10023");
    let mut file = tempfile::NamedTempFile::new().unwrap();
    known.write(&mut file).unwrap();

    let content = match input {
        [0x89, b'P', ..] => with_png_checksums(input),
        [b'<', b'w', ..] => workbook_with_sheet(input),
        _ => input.to_vec(),
    };
    examine(
        &content,
        &Brief {
            outgoing: Some(file.path().to_owned()),
            ..Brief::default()
        },
    );
}

fn with_png_checksums(input: &[u8]) -> Vec<u8> {
    let mut png = input.to_vec();
    let mut start = 8;
    while let Some(length) = png.get(start..).and_then(<[u8]>::first_chunk) {
        let end = start + 8 + u32::from_be_bytes(*length) as usize;
        if end + 4 > png.len() {
            break;
        }
        let checksum = crc32fast::hash(&png[start + 4..end]);
        png[end..end + 4].copy_from_slice(&checksum.to_be_bytes());
        start = end + 4;
    }
    png
}

/// Panics if the worker returns an error, since whatever is wrong with a file must be a finding.
fn examine(content: &[u8], brief: &Brief) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(content).unwrap();
    let labelling = Labelling {
        scheme: LabelScheme::preset(Preset::Us, &[]).unwrap(),
        label: "CUI".to_owned(),
        column: None,
    };
    let (inspection, monitor) = (Inspection::default(), Monitor::default());
    let inspector = Inspector {
        labelling: Some(&labelling),
        ..Inspector::plain(&inspection, file.path(), &monitor)
    };
    let input = InputFile {
        name: "f".to_owned(),
        path: file.path().to_owned(),
        bytes: content.len() as u64,
        ..InputFile::default()
    };
    let mut output = std::fs::File::create("/dev/null").unwrap();
    worker::examine_unconfined(&inspector, input, brief, &mut output).unwrap();
}
