//! What each fuzz target does with its input. None may panic, and some also assert what must hold for any input.
//! `cargo test` runs them on their seeds.
#![allow(clippy::unwrap_used)]

mod files;

use std::sync::LazyLock;

use icelock_contracts::Contract;
use icelock_exporter::Filter;
use icelock_lakehouse::Expression;
use icelock_ledger::{Checkpoint, RequestId};
use icelock_site::{PartitionField, Source, TableName};
use icelock_trust::{Digest, LabelScheme, Manifest, Markings, Namespace, Preset, PublicKey, SecretKey, Signed, bag};

pub use self::files::{archive, csv, json};

static KEY: LazyLock<SecretKey> = LazyLock::new(|| SecretKey::generate().unwrap());

fn signed(message: &[u8]) -> Signed {
    Signed::verify(Namespace::Manifest, message.to_vec(), KEY.sign(Namespace::Manifest, message).unwrap().as_bytes())
        .unwrap()
}

/// A list of checksums or, split at form feeds, a bag's declaration, its information and its payload manifest.
pub fn manifest(input: &[u8]) {
    let tags = Vec::from_iter(
        ["bagit.txt", "bag-info.txt", "manifest-sha256.txt"].into_iter().zip(input.split(|byte| *byte == 0x0c)),
    );
    let manifest = if tags.len() == 1 {
        Manifest::parse(&signed(input)).ok()
    } else {
        let listed: String =
            tags.iter().map(|(name, content)| format!("{}  {name}\n", Digest::of(content).hex())).collect();
        bag::read(&signed(listed.as_bytes()), |tag| Some(tags.iter().find(|(name, _)| *name == tag.name)?.1.to_vec()))
            .ok()
    };
    for file in manifest.iter().flat_map(|manifest| &manifest.files) {
        assert!(file.name.split('/').all(|part| !["", ".", ".."].contains(&part)));
    }
}

/// No input is a signature of a key that was made after it.
pub fn signature(input: &[u8]) {
    let signer = Signed::verify_manifest(b"a manifest".to_vec(), input, [KEY.public()]);
    assert!(signer.is_err() || signer.is_ok_and(|signed| *signed.key() != KEY.public()));
    let text = String::from_utf8_lossy(input);
    assert!(Checkpoint::verify(&text, &KEY.public()).is_err());
    if let Ok(key) = PublicKey::parse(&text) {
        assert_eq!(PublicKey::parse(&key.to_string()).unwrap(), key);
    }
}

/// A label on the first line, and all of the input as content that travels under it.
pub fn label(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for (preset, lowest) in [(Preset::Us, "CUI//SI//REL TO A"), (Preset::Tlp, "TLP:GREEN"), (Preset::Uk, "OFFICIAL")] {
        let scheme = LabelScheme::preset(preset, &["TWO WORDS".to_owned()]).unwrap();
        let label = scheme.parse(text.lines().next().unwrap_or_default()).or_else(|_| scheme.parse(lowest)).unwrap();
        assert_eq!(scheme.parse(&label.to_string()).unwrap(), label);
        assert!(Markings::above(&scheme, &label).find(input).iter().all(|(at, _)| *at < input.len()));
    }
}

/// ODCS or JSON Schema, with their patterns and date formats. Each column then reads the last line.
pub fn contract(input: &[u8]) {
    let (source, text) = (Source::new("contract", input), String::from_utf8_lossy(input));
    let value = text.lines().last().unwrap_or_default().trim_start_matches('#');
    for object in Contract::objects(&source).unwrap_or_default() {
        let Ok(contract) = Contract::parse(&source, Some(&object)) else { continue };
        assert_eq!(contract.arrow_schema().fields().len(), contract.columns.len());
        contract.columns.iter().flat_map(|column| column.family()).for_each(|column| drop(column.read(value)));
    }
}

/// What people type in the configuration and on the command line.
pub fn expression(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    drop((
        text.parse::<Filter>(),
        text.parse::<PartitionField>(),
        text.parse::<TableName>(),
        text.parse::<RequestId>(),
    ));
    if let Ok(expression) = Expression::parse(&text, &["a".to_owned(), "B c".to_owned()]) {
        assert!(expression.columns.len() <= 2);
    }
}

#[test]
fn every_seed_passes_its_target() {
    type Target = fn(&[u8]);
    let targets: [(&str, Target); 8] = [
        ("manifest", manifest),
        ("signature", signature),
        ("label", label),
        ("contract", contract),
        ("expression", expression),
        ("csv", csv),
        ("json", json),
        ("archive", archive),
    ];
    for (name, target) in targets {
        let seeds = std::fs::read_dir(format!("seeds/{name}")).unwrap();
        assert!(seeds.map(|seed| target(&std::fs::read(seed.unwrap().path()).unwrap())).count() > 0);
    }
}
