//! The conformance suite's bags are unsigned and most use MD5, so they are read here, below admission.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sha2::Digest as _;

use super::*;
use crate::normal_name;

fn hex_digest(algorithm: &str, content: &[u8]) -> String {
    match algorithm {
        "md5" => hex::encode(md5::Md5::digest(content)),
        "sha1" => hex::encode(sha1::Sha1::digest(content)),
        "sha224" => hex::encode(sha2::Sha224::digest(content)),
        "sha256" => hex::encode(sha2::Sha256::digest(content)),
        _ => hex::encode(sha2::Sha512::digest(content)),
    }
}

fn validate(bag: &Path) -> Result<(), String> {
    let found = walkdir::WalkDir::new(bag).into_iter().map(|entry| entry.unwrap().into_path());
    let files =
        BTreeMap::from_iter(found.filter(|path| path.is_file()).map(|path| {
            (normal_name(path.strip_prefix(bag).unwrap().to_str().unwrap()), std::fs::read(&path).unwrap())
        }));
    let declaration = Declaration::parse(files.get(DECLARATION).ok_or("no declaration")?)?;
    files.get(INFO).map(|info| declaration.headers(info)).transpose()?;
    for (name, content) in files.iter().filter(|(name, _)| is_tag_file(name) && name.contains("manifest-")) {
        let (kind, algorithm) = name.trim_end_matches(".txt").split_once('-').unwrap();
        let listed = declaration.manifest(&declaration.decode(content)?, kind == "manifest")?;
        for (name, hex) in &listed {
            if hex_digest(algorithm, files.get(name).ok_or(format!("{name} is missing"))?) != *hex {
                return Err(format!("{name} differs"));
            }
        }
        if kind == "manifest" && files.keys().filter(|name| name.starts_with(PAYLOAD_FOLDER)).count() > listed.len() {
            return Err("a file is not listed".into());
        }
    }
    Ok(())
}

#[test]
fn the_conformance_suite_gives_its_right_answers() {
    let Some(data) = std::env::var_os("ICELOCK_TEST_DATA") else {
        assert!(std::env::var_os("ICELOCK_TEST_STRICT").is_none());
        return eprintln!("SKIPPED: ICELOCK_TEST_DATA is not set");
    };
    let suite = PathBuf::from(data).join("corpora/bagit-conformance-suite");
    let bags = Vec::from_iter(walkdir::WalkDir::new(suite).min_depth(3).max_depth(3).into_iter().map(Result::unwrap));
    assert!(bags.len() > 40);
    for bag in bags {
        let verdict = validate(bag.path());
        // These two warn of what some file systems do. Here, a file that they list is simply not there.
        let lacks_a_file =
            ["duplicate-file-with-different-case", "special-system-files"].contains(&bag.file_name().to_str().unwrap());
        let is_invalid = bag.path().parent().unwrap().ends_with("invalid");
        assert_eq!(verdict.is_err(), is_invalid || lacks_a_file, "{}: {verdict:?}", bag.path().display());
    }
}

#[test]
fn names_are_unescaped_once_and_stay_in_the_payload() {
    let declaration = Declaration::parse(b"BagIt-Version: 1.0\nTag-File-Character-Encoding: UTF-8\n").unwrap();
    let name = |line: &str| declaration.manifest(&format!("00  {line}"), true).map(|files| files[0].0.clone());
    assert_eq!(name("data/a%0Ab%250A%7E").unwrap(), "data/a\nb%0A%7E");
    for outside in ["data/../bagit.txt", "/data/a", "~/a", "bag-info.txt"] {
        assert!(name(outside).is_err(), "{outside}");
    }
}
