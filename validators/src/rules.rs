//! Compiles the site's YARA rules. This runs in the parent, because the rules are configuration and
//! are not delivered.

use icelock_base::{Context, Digest, Error, Result};
use icelock_site::Source;

/// YARA rules, compiled once and handed to each inspection.
#[derive(Debug)]
pub struct RuleSet {
    /// The digest of the rules' source files.
    pub digest: Digest,
    pub count: usize,
    pub(crate) compiled: Vec<u8>,
}

impl RuleSet {
    /// Compiles each source into a namespace of its own. Fails if a rule is invalid, or if there
    /// are no rules.
    pub fn compile(sources: &[Source]) -> Result<Self> {
        let mut compiler = yara_x::Compiler::new();
        // An included file would be in force without being under the digest.
        compiler.enable_includes(false).relaxed_re_syntax(true);

        for source in sources {
            let code = source
                .content
                .strip_prefix(b"\xef\xbb\xbf")
                .unwrap_or(&source.content);
            compiler.new_namespace(&source.name);
            if let Err(error) =
                compiler.add_source(yara_x::SourceCode::from(code).with_origin(&source.name))
            {
                let mut place = String::new();
                let mut detail = String::new();
                if let Some(label) = error.labels().next() {
                    place = format!(":{}", line_at(code, label.span().start()));
                    detail = format!(": {}", label.text());
                }
                return Err(Error::invalid(format!(
                    "{}{place}: {}{detail}",
                    source.name,
                    error.title()
                ))
                .hint(
                    "correct the rule; every file in the folder is loaded by itself, so \
                         none needs `include`",
                ));
            }
        }

        let rules = compiler.build();
        let count = rules.iter().len();
        if count == 0 {
            return Err(
                Error::invalid("there are no scan rules, and nothing passes unscanned").hint(
                    "put .yar files in the rules folder; `icelock init` writes a starter set \
                     into an empty one",
                ),
            );
        }

        let compiled = rules
            .serialize()
            .or_fault("cannot store the compiled rules")?;
        Ok(Self {
            digest: Source::digest_of_all(sources),
            count,
            compiled,
        })
    }

    /// Returns the name and the version of the scanner.
    pub fn scanner() -> String {
        format!("YARA-X {}", yara_x::VERSION)
    }
}

/// Returns the number of the line that holds the byte at `offset`, counting from 1.
fn line_at(code: &[u8], offset: usize) -> usize {
    code.iter()
        .take(offset)
        .filter(|byte| **byte == b'\n')
        .count()
        + 1
}
