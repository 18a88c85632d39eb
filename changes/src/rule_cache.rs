//! Keeps compiled scan rules on disk, because a large set takes seconds to compile.
//!
//! A file here holds machine code, and decides what the scan finds. So it is used only if it bears
//! the site's signature, and only by the program and on the kind of processor that made it.

use std::path::Path;

use icelock_base::{Digest, Result};
use icelock_ledger::Ledger;
use icelock_site::{Layout, Source};
use icelock_store::durable;
use icelock_validators::RuleSet;
use serde::{Deserialize, Serialize};

/// The rules in force, those of an edit that awaits review, and the same for a second kind of
/// worker.
const MAX_KEPT: usize = 4;
/// Rules with less text than this are compiled in a few milliseconds.
const MIN_SOURCE_BYTES: usize = 16 << 10;

/// The first line of a file. The compiled rules follow it.
#[derive(Serialize, Deserialize)]
struct Header {
    count: usize,
    seal: String,
}

/// Returns these rules, and compiles them unless that has been done before.
pub(crate) fn compile(sources: &[Source], layout: &Layout, ledger: &Ledger) -> Result<RuleSet> {
    let source_bytes: usize = sources.iter().map(|source| source.content.len()).sum();
    if source_bytes < MIN_SOURCE_BYTES {
        return RuleSet::compile(sources);
    }

    let digest = Source::digest_of_all(sources);
    let name = Digest::of(format!("{digest} {}", describe_compiler()));
    let path = layout.compiled_rules().join(name.hex());
    if let Some(rules) = read(&path, digest, ledger) {
        return Ok(rules);
    }

    let rules = RuleSet::compile(sources)?;
    // Someone who may only read the site cannot keep them, and loses nothing but time.
    let _ = write(&path, &rules, ledger);
    Ok(rules)
}

fn read(path: &Path, digest: Digest, ledger: &Ledger) -> Option<RuleSet> {
    let content = std::fs::read(path).ok()?;
    let (header, compiled) = content.split_at(content.iter().position(|byte| *byte == b'\n')?);
    let Header { count, seal } = serde_json::from_slice(header).ok()?;
    let rules = RuleSet {
        digest,
        count,
        compiled: compiled[1..].to_vec(),
    };

    let session = ledger.read().ok()?;
    session
        .is_valid_cache_seal(describe(path, &rules), &seal)
        .then_some(rules)
}

fn write(path: &Path, rules: &RuleSet, ledger: &Ledger) -> Result<()> {
    let header = Header {
        count: rules.count,
        seal: ledger.read()?.seal_cache(describe(path, rules))?,
    };
    let header = serde_json::to_vec(&header).map_err(std::io::Error::from)?;

    let folder = durable::parent(path);
    durable::create_private_folder(durable::parent(folder))?;
    durable::create_private_folder(folder)?;
    durable::write(path, &[&header[..], b"\n", &rules.compiled].concat())?;

    let mut kept = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        kept.push((entry.metadata()?.modified()?, entry.path()));
    }
    kept.sort();
    for (_, outdated) in kept.iter().rev().skip(MAX_KEPT) {
        durable::remove_file(outdated)?;
    }
    Ok(())
}

/// Returns the digest that is signed. It has the file's name, so that no file can stand in for
/// another.
fn describe(path: &Path, rules: &RuleSet) -> Digest {
    let name = path.file_name().unwrap_or_default().display();
    let heading = format!("rules {name} {}\n", rules.count);
    Digest::of_parts(&[heading.as_bytes(), &rules.compiled])
}

/// Describes the running program, and the instructions that this processor has.
fn describe_compiler() -> String {
    let program = std::fs::metadata("/proc/self/exe").ok();
    let program = program.map(|file| (file.len(), file.modified().ok()));
    let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let features = processors
        .lines()
        .find(|line| line.starts_with("flags") || line.starts_with("Features"));
    format!("{} {program:?} {features:?}", RuleSet::scanner())
}
