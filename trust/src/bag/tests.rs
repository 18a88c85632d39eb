//! Tests of the parsers for tag files. The conformance suite's bags are unsigned and most use MD5,
//! so icelock would admit none of them. They are given to the parsers directly instead.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sha2::Digest as _;

use super::*;
use crate::normalised_name;

fn hex_digest(algorithm: &str, content: &[u8]) -> String {
    match algorithm {
        "md5" => hex::encode(md5::Md5::digest(content)),
        "sha1" => hex::encode(sha1::Sha1::digest(content)),
        "sha224" => hex::encode(sha2::Sha224::digest(content)),
        "sha256" => hex::encode(sha2::Sha256::digest(content)),
        _ => hex::encode(sha2::Sha512::digest(content)),
    }
}

/// Returns the content of each file in a bag, by its name inside the bag.
fn read_files(bag: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in walkdir::WalkDir::new(bag) {
        let path = entry.unwrap().into_path();
        if path.is_file() {
            let name = path.strip_prefix(bag).unwrap().to_str().unwrap();
            files.insert(normalised_name(name), std::fs::read(&path).unwrap());
        }
    }
    files
}

/// Checks a bag against each of its manifests, whatever their algorithms.
fn validate(bag: &Path) -> Result<(), String> {
    let files = read_files(bag);
    let declaration = Declaration::parse(files.get(DECLARATION).ok_or("no declaration")?)?;
    if let Some(info) = files.get(INFO) {
        declaration.parse_headers(info)?;
    }

    for (name, content) in files
        .iter()
        .filter(|(name, _)| is_tag_file(name) && name.contains("manifest-"))
    {
        let (prefix, algorithm) = name.trim_end_matches(".txt").split_once('-').unwrap();
        let kind = if prefix == "manifest" {
            ManifestKind::Payload
        } else {
            ManifestKind::Tag
        };
        let listed = declaration.parse_manifest(&declaration.decode(content)?, kind)?;
        for (name, hex) in &listed {
            if hex_digest(
                algorithm,
                files.get(name).ok_or(format!("{name} is missing"))?,
            ) != *hex
            {
                return Err(format!("{name} differs"));
            }
        }

        let payload_count = files
            .keys()
            .filter(|name| name.starts_with(PAYLOAD_FOLDER))
            .count();
        if kind == ManifestKind::Payload && payload_count > listed.len() {
            return Err("a file is not listed".into());
        }
    }
    Ok(())
}

#[test]
fn the_conformance_suite_gives_its_right_answers() {
    let Some(data) = std::env::var_os("ICELOCK_TEST_DATA") else {
        assert!(std::env::var_os("ICELOCK_TEST_STRICT").is_none());
        eprintln!("SKIPPED: ICELOCK_TEST_DATA is not set");
        return;
    };
    let suite = PathBuf::from(data).join("corpora/bagit-conformance-suite");
    let bags = Vec::from_iter(
        walkdir::WalkDir::new(suite)
            .min_depth(3)
            .max_depth(3)
            .into_iter()
            .map(Result::unwrap),
    );
    assert!(bags.len() > 40);
    for bag in bags {
        let verdict = validate(bag.path());
        // These two warn of what some file systems do. Here, a file that they list is simply not
        // there.
        let lacks_a_file = ["duplicate-file-with-different-case", "special-system-files"]
            .contains(&bag.file_name().to_str().unwrap());
        let is_invalid = bag.path().parent().unwrap().ends_with("invalid");
        assert_eq!(
            verdict.is_err(),
            is_invalid || lacks_a_file,
            "{}: {verdict:?}",
            bag.path().display()
        );
    }
}

#[test]
fn names_are_unescaped_once_and_stay_in_the_payload() {
    let declaration =
        Declaration::parse(b"BagIt-Version: 1.0\nTag-File-Character-Encoding: UTF-8\n").unwrap();
    let name = |line: &str| {
        declaration
            .parse_manifest(&format!("00  {line}"), ManifestKind::Payload)
            .map(|files| files[0].0.clone())
    };
    assert_eq!(name("data/a%0Ab%250A%7E").unwrap(), "data/a\nb%0A%7E");
    for outside in ["data/../bagit.txt", "/data/a", "~/a", "bag-info.txt"] {
        assert!(name(outside).is_err(), "{outside}");
    }
}
