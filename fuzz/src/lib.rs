//! Defines what each fuzz target does with its input. None may panic, and some also assert what
//! must hold for any input. `cargo test` runs them on their seeds.
#![allow(clippy::unwrap_used)]

mod examined;
mod files;

use std::sync::LazyLock;

use icelock_base::{Digest, clock};
use icelock_contracts::Contract;
use icelock_exporter::Filter;
use icelock_lakehouse::Expression;
use icelock_ledger::{Checkpoint, RequestId};
use icelock_site::{PartitionField, Source, TableName};
use icelock_trust::{
    LabelScheme, Manifest, Markings, Namespace, Preset, PublicKey, SecretKey, Signed, VerifyingKey,
    bag,
};

pub use self::examined::{image, model, software, submission};
pub use self::files::{archive, csv, json};

static KEY: LazyLock<SecretKey> = LazyLock::new(|| SecretKey::generate().unwrap());

fn sign(message: &[u8]) -> Signed {
    let signature = KEY.sign(Namespace::Manifest, message).unwrap();
    Signed::verify(Namespace::Manifest, message.to_vec(), signature.as_bytes()).unwrap()
}

/// Reads the input as a list of checksums. If it has form feeds, they split it into a bag's
/// declaration, its information and its payload manifest instead. No accepted file name may lead
/// out of its folder.
pub fn manifest(input: &[u8]) {
    const FORM_FEED: u8 = 0x0c;
    let tag_names = ["bagit.txt", "bag-info.txt", "manifest-sha256.txt"];
    let tags: Vec<(&str, &[u8])> = tag_names
        .into_iter()
        .zip(input.split(|byte| *byte == FORM_FEED))
        .collect();

    let manifest = if tags.len() == 1 {
        Manifest::parse(&sign(input)).ok()
    } else {
        read_bag(&tags)
    };
    let Some(manifest) = manifest else { return };
    for file in &manifest.files {
        assert!(
            file.name
                .split('/')
                .all(|part| !["", ".", ".."].contains(&part))
        );
    }
}

/// Reads a bag from the names and contents of its tag files, under a tag manifest that is correct
/// and signed.
fn read_bag(tags: &[(&str, &[u8])]) -> Option<Manifest> {
    let listed: String = tags
        .iter()
        .map(|(name, content)| format!("{}  {name}\n", Digest::of(content).hex()))
        .collect();
    let manifest = bag::read(&sign(listed.as_bytes()), |tag| {
        let (_, content) = tags.iter().find(|(name, _)| *name == tag.name)?;
        Some(content.to_vec())
    });
    manifest.ok()
}

/// Reads the input as a signature, a checkpoint and a public key. No input can be a signature by a
/// key that was made after it.
pub fn signature(input: &[u8]) {
    let signer = Signed::verify_manifest(
        b"a manifest".to_vec(),
        input,
        &[&KEY.public().into()],
        clock::now(),
    );
    assert!(signer.is_err() || signer.is_ok_and(|signed| *signed.key() != KEY.public()));

    // A decision may be signed by a passkey, whose signature has a parser of its own.
    let decision = Signed::verify(Namespace::Decision, b"a decision".to_vec(), input);
    assert!(!decision.is_ok_and(|signed| *signed.key() == KEY.public()));

    let text = String::from_utf8_lossy(input);
    assert!(Checkpoint::verify(&text, &KEY.public()).is_err());
    if let Ok(key) = VerifyingKey::parse(input, None) {
        let key = key.public();
        assert_eq!(PublicKey::try_from(key.to_string()).unwrap(), key);
    }
}

/// Reads the first line as a label, and searches all of the input for markings as content under
/// that label.
pub fn label(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for (preset, lowest) in [
        (Preset::Us, "CUI//SI//REL TO A"),
        (Preset::Tlp, "TLP:GREEN"),
        (Preset::Uk, "OFFICIAL"),
    ] {
        let scheme = LabelScheme::preset(preset, &["TWO WORDS".to_owned()]).unwrap();
        let first_line = text.lines().next().unwrap_or_default();
        let label = scheme
            .parse(first_line)
            .or_else(|_| scheme.parse(lowest))
            .unwrap();
        assert_eq!(scheme.parse(&label.to_string()).unwrap(), label);
        assert!(
            Markings::above(&scheme, &label)
                .find(input)
                .iter()
                .all(|(at, _)| *at < input.len())
        );
    }
}

/// Reads the input as ODCS or JSON Schema, with their patterns and date formats. Each column then
/// reads the last line.
pub fn contract(input: &[u8]) {
    let source = Source::new("contract", input);
    let text = String::from_utf8_lossy(input);
    let value = text
        .lines()
        .last()
        .unwrap_or_default()
        .trim_start_matches('#');

    for object in Contract::objects(&source).unwrap_or_default() {
        let Ok(contract) = Contract::parse(&source, Some(&object)) else {
            continue;
        };
        assert_eq!(
            contract.arrow_schema().fields().len(),
            contract.columns.len()
        );
        for column in contract
            .columns
            .iter()
            .flat_map(|column| column.self_and_descendants())
        {
            let _ = column.read(value);
        }
    }
}

/// Reads the input as each kind of expression that people type in the configuration and on the
/// command line.
pub fn expression(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = text.parse::<Filter>();
    let _ = text.parse::<PartitionField>();
    let _ = text.parse::<TableName>();
    let _ = text.parse::<RequestId>();

    if let Ok(expression) = Expression::parse(&text, &["a".to_owned(), "B c".to_owned()]) {
        assert!(expression.columns.len() <= 2);
    }
}

#[test]
fn every_seed_passes_its_target() {
    type Target = fn(&[u8]);
    let targets: [(&str, Target); 12] = [
        ("manifest", manifest),
        ("signature", signature),
        ("label", label),
        ("contract", contract),
        ("expression", expression),
        ("csv", csv),
        ("json", json),
        ("archive", archive),
        ("model", model),
        ("software", software),
        ("image", image),
        ("submission", submission),
    ];
    for (name, target) in targets {
        let mut seed_count = 0;
        for seed in std::fs::read_dir(format!("seeds/{name}")).unwrap() {
            target(&std::fs::read(seed.unwrap().path()).unwrap());
            seed_count += 1;
        }
        assert!(seed_count > 0);
    }
}
