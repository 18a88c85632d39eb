//! Compiles YARA rules. The parent compiles those that are in force. Rules that are delivered and
//! not yet approved are compiled only by a worker.

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use icelock_base::{Check, Context, Digest, Error, Finding, Result, text};
use icelock_site::Source;

use crate::format::UTF_8_MARK;
use crate::protocol::{Message, Purpose, Summary};
use crate::{Inspector, RuleFile};

/// YARA rules, compiled once and handed to each inspection.
#[derive(Debug)]
pub struct RuleSet {
    /// The digest of the rules' source files.
    pub digest: Digest,
    pub count: usize,
    pub compiled: Vec<u8>,
}

impl RuleSet {
    /// Compiles each source into a namespace of its own. Fails if a rule is invalid, or if there
    /// are no rules.
    pub fn compile(sources: &[Source]) -> Result<Self> {
        let mut compiler = compiler();
        for source in sources {
            if let Err(Mistake { line, problem }) = add_source(&mut compiler, source) {
                let place = text::or_blank(line.map(|line| format!(":{line}")));
                return Err(Error::invalid(format!("{}{place}: {problem}", source.name))
                    .hint(HOW_TO_CORRECT));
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

impl Inspector<'_> {
    /// Has a worker compile delivered rules, so that they can be tried. Other workers alone load
    /// what it returns.
    pub fn compile_on_trial(&self, files: &[RuleFile]) -> Result<Result<RuleSet, Box<Finding>>> {
        let mut job = self.job(Vec::new(), Purpose::Compile(files.to_vec()), Vec::new());
        job.memory = self.settings.memory;
        let outcome = self.run_round(&job, None, &mut self.members(&[]), &mut |_| Ok(()))?;
        let mut inspection = outcome.break_value().unwrap_or_default();
        if let Some(finding) = inspection.report.findings.pop() {
            return Ok(Err(finding.into()));
        }
        Ok(Ok(RuleSet {
            digest: Digest::of(&inspection.compiled_rules),
            count: files.iter().map(|file| file.rules.len()).sum(),
            compiled: BASE64
                .decode(inspection.compiled_rules)
                .or_fault("cannot read the compiled rules")?,
        }))
    }
}

/// Does the worker's part of [`Inspector::compile_on_trial`].
pub(crate) fn run_job(files: &[RuleFile]) -> Message {
    let sources = Vec::from_iter(
        files
            .iter()
            .map(|file| Source::new(&file.name, file.text.as_bytes())),
    );
    let mut summary = Summary::default();
    match RuleSet::compile(&sources) {
        Ok(rules) => summary.compiled_rules = BASE64.encode(rules.compiled),
        Err(error) => summary
            .report
            .findings
            .push(Finding::error(Check::Format, error.message).hint(HOW_TO_CORRECT)),
    }
    Message::Finished(summary.into())
}

pub(crate) const HOW_TO_CORRECT: &str =
    "correct the rule; every file in the folder is loaded by itself, so none needs `include`";

/// Why a file of rules does not compile.
pub(crate) struct Mistake {
    pub line: Option<u64>,
    pub problem: String,
}

pub(crate) fn compiler() -> yara_x::Compiler<'static> {
    let mut compiler = yara_x::Compiler::new();
    // An included file would be in force without being under the digest.
    compiler.enable_includes(false).relaxed_re_syntax(true);
    compiler
}

/// Adds a file of rules, in a namespace of its own.
pub(crate) fn add_source(
    compiler: &mut yara_x::Compiler<'_>,
    source: &Source,
) -> Result<(), Mistake> {
    let code = source
        .content
        .strip_prefix(UTF_8_MARK)
        .unwrap_or(&source.content);
    compiler.new_namespace(&source.name);
    let Err(error) = compiler.add_source(yara_x::SourceCode::from(code).with_origin(&source.name))
    else {
        return Ok(());
    };
    let label = error.labels().next();
    let detail = text::or_blank(label.as_ref().map(|label| format!(": {}", label.text())));
    Err(Mistake {
        line: label.map(|label| line_at(code, label.span().start()) as u64),
        problem: format!("{}{detail}", error.title()),
    })
}

/// Returns the number of the line that holds the byte at `offset`, counting from 1.
fn line_at(code: &[u8], offset: usize) -> usize {
    code.iter()
        .take(offset)
        .filter(|byte| **byte == b'\n')
        .count()
        + 1
}
