//! Recognises a file of YARA rules, and checks that it compiles.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use icelock_base::{Check, Digest, Finding};
use icelock_site::Source;
use regex::Regex;

use crate::examine::facts::RuleFile;
use crate::rules::add_source;
use crate::unpack::{Failure, UnpackResult};

/// The start of a rule, up to its tags or its brace.
static RULE: LazyLock<Regex> = LazyLock::new(|| {
    #[expect(clippy::unwrap_used, reason = "the pattern is a constant")]
    Regex::new(r"(?m)^[ \t]*(?:(?:private|global)\s+)*rule\s+([0-9A-Z_a-z]+)\s*(?:[:{]|//|/\*)")
        .unwrap()
});

/// Returns whether a text is meant to be rules. A README that quotes one is not.
pub fn is_rule_file(content: &str) -> bool {
    let first_words = ["rule", "private", "global", "import", "include", "//", "/*"];
    let start = content.trim_start();
    first_words.iter().any(|word| start.starts_with(word)) && RULE.is_match(content)
}

pub fn read(name: &str, content: &str) -> UnpackResult<RuleFile> {
    let source = Source::new("line", content.as_bytes());
    if let Err(mistake) = add_source(&mut crate::rules::compiler(), &source) {
        let finding = Finding {
            line: mistake.line,
            ..Finding::error(
                Check::Format,
                format!("the rules do not compile: {}", mistake.problem),
            )
        };
        return Err(Failure::Refused(
            finding.hint(crate::rules::HOW_TO_CORRECT).into(),
        ));
    }

    let starts = Vec::from_iter(RULE.captures_iter(content));
    let ends = starts
        .iter()
        .skip(1)
        .map(|next| next.get_match().start())
        .chain([content.len()]);
    let mut rules = BTreeMap::new();
    for (start, end) in starts.iter().zip(ends) {
        // Line ends and indentation are no change to a rule.
        let lines = content[start.get_match().start()..end]
            .lines()
            .map(str::trim);
        rules.insert(start[1].to_owned(), Digest::of(lines.collect::<String>()));
    }
    Ok(RuleFile {
        name: name.to_owned(),
        text: content.to_owned(),
        rules,
    })
}
