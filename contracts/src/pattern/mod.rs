//! Matches a contract's regular expressions. A pattern is matched in time that is linear in the
//! value's length. A pattern that cannot be, because it looks ahead, looks behind or refers back,
//! is matched under a budget instead.

mod backtrack;
mod program;
mod syntax;

use std::fmt;
use std::sync::Arc;

use self::program::Program;

/// The size limit of the linear engine. `\p{L}{1,255}` needs more than the library's default.
const MAX_AUTOMATON_BYTES: usize = 32 << 20;

/// A regular expression with ECMA-262's meaning, as ODCS prescribes. It may match anywhere in a
/// value.
#[derive(Debug, Clone)]
pub struct Pattern {
    written: String,
    engine: Engine,
}

/// A pattern used up its budget on a value, so it is not known whether the value matches.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct OverBudget;

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.written == other.written
    }
}

#[derive(Debug, Clone)]
enum Engine {
    Linear(regex::Regex),
    Backtracking(Arc<Program>),
}

impl Pattern {
    /// Compiles a pattern. The error says what is wrong with it.
    pub fn parse(written: &str) -> Result<Self, String> {
        let tree = syntax::parse(written)?;
        let engine = match compile_linear(&tree) {
            Some(regex) => Engine::Linear(regex),
            None => Engine::Backtracking(Arc::new(Program::compile(&tree)?)),
        };
        Ok(Self {
            written: written.to_owned(),
            engine,
        })
    }

    /// Returns whether the pattern matches anywhere in the text.
    pub fn matches(&self, text: &str) -> Result<bool, OverBudget> {
        match &self.engine {
            Engine::Linear(regex) => Ok(regex.is_match(text)),
            Engine::Backtracking(program) => program.matches(text),
        }
    }
}

/// Compiles a pattern for the linear engine, or returns `None` if that cannot express it or hold
/// it.
fn compile_linear(tree: &syntax::Tree) -> Option<regex::Regex> {
    let translated = tree.in_rust_dialect()?;
    regex::RegexBuilder::new(&translated)
        .size_limit(MAX_AUTOMATON_BYTES)
        .build()
        .ok()
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_have_their_ecmascript_meaning() {
        for (pattern, text, matches) in [
            (r"^\d+$", "123", true),
            (r"^\d+$", "١٢٣", false),
            (r"^[\w.-]+$", "é", false),
            (r"^[A-Z]{3}$", "JFK\n", false),
            (r"^a.c$", "a\rc", false),
            (r"[0-9]{2}", "ab12cd", true),
            (r"^(?!000)\d{3}$", "000", false),
            (r"^(?!000)\d{3}$", "001", true),
            (r"^\p{Lu}+$", "ÄÖ", true),
            (r"^\u00e9\x41\cJ\0$", "éA\n\0", true),
            (r"^\uD83D\uDE00\u{1F600}$", "😀😀", true),
            (r"^[^\uD800-\uDFFF]$", "a", true),
            (r"^[^\p{Cc}\p{Cs}]\P{Cs}$", "ab", true),
            (r"^(?i:jfk)x$", "JFKx", true),
            (r"^(?i:jfk)x$", "JFKX", false),
            (r"^a{,2}\-\101]$", "a{,2}-A]", true),
        ] {
            assert_eq!(
                Pattern::parse(pattern).unwrap().matches(text),
                Ok(matches),
                "{pattern} on {text:?}"
            );
        }
        assert!(Pattern::parse("(").is_err());
        assert!(Pattern::parse(&format!("{}{}", "(".repeat(50_000), ")".repeat(50_000))).is_err());
    }

    #[test]
    fn both_engines_agree_with_another_implementation() {
        let patterns = r"^(a|ab)*b$ ^(?:a*)*$ a{2,3}?b \ba\b \Ba [^]a []|b ^[a\-é]+$ [\s\S]b ^[^\W]{2}$ (a)|\1b
            ^(?:(a)|b)*\1$ ^(?<x>.)\k<x> (?<=a+)b (?<!^|a)b ^(?=(a+))\1b ^(?!.*(.).*\1) (?<=\1(a))b ^(a?){2,}é ^.+?b$
            ^\p{L}{1,2}-?$ ^[a-b&&-]+$ ^(?:a{1,2}b?){2}$";
        let mut texts = vec![String::new()];
        let mut longest = vec![String::new()];
        for _ in 0..4 {
            longest = Vec::from_iter(
                longest
                    .iter()
                    .flat_map(|text| ['a', 'b', 'é', '-'].map(|c| format!("{text}{c}"))),
            );
            texts.extend(longest.clone());
        }
        for written in patterns.split_whitespace() {
            let reference = regress::Regex::with_flags(written, "u").unwrap();
            let pattern = Pattern::parse(written).unwrap();
            let program = Program::compile(&syntax::parse(written).unwrap()).unwrap();
            for text in &texts {
                let expected = Ok(reference.find(text).is_some());
                assert_eq!(pattern.matches(text), expected, "{written} on {text:?}");
                assert_eq!(
                    program.matches(text),
                    expected,
                    "{written} on {text:?}, by backtracking"
                );
            }
        }
    }

    #[test]
    fn only_a_pattern_that_must_backtrack_can_run_out_of_budget() {
        let name = format!("{}!", "a".repeat(51));
        assert_eq!(
            Pattern::parse(r"^(\p{L}+ ?)+$").unwrap().matches(&name),
            Ok(false)
        );
        assert_eq!(
            Pattern::parse(r"^(?! )(\p{L}+ ?)+$")
                .unwrap()
                .matches(&name),
            Err(OverBudget)
        );
        assert_eq!(
            Pattern::parse(r"^(?!.*b).*$")
                .unwrap()
                .matches(&"a".repeat(1 << 20)),
            Ok(true)
        );
    }
}
