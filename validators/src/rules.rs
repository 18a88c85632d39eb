use icelock_site::Source;
use icelock_trust::{Context, Digest, Error, Result};

/// YARA rules, compiled once and handed to each inspection.
#[derive(Debug)]
pub struct RuleSet {
    pub digest: Digest,
    pub count: usize,
    pub(crate) compiled: Vec<u8>,
}

impl RuleSet {
    pub fn compile(sources: &[Source]) -> Result<Self> {
        let mut compiler = yara_x::Compiler::new();
        // An included file would be in force without being under the digest.
        compiler.enable_includes(false).relaxed_re_syntax(true);
        for source in sources {
            let code = source.content.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&source.content);
            compiler.new_namespace(&source.name);
            if let Err(error) = compiler.add_source(yara_x::SourceCode::from(code).with_origin(&source.name)) {
                let label = error.labels().next();
                let line_of = |offset| code.iter().take(offset).filter(|byte| **byte == b'\n').count() + 1;
                let place = label.as_ref().map_or(String::new(), |label| format!(":{}", line_of(label.span().start())));
                let detail = label.map_or(String::new(), |label| format!(": {}", label.text()));
                return Err(Error::invalid(format!("{}{place}: {}{detail}", source.name, error.title()))
                    .hint("correct the rule; every file in the folder is loaded by itself, so none needs `include`"));
            }
        }
        let rules = compiler.build();
        let count = rules.iter().len();
        if count == 0 {
            return Err(Error::invalid("there are no scan rules, and nothing passes unscanned")
                .hint("put .yar files in the rules folder; `icelock init` writes a starter set into an empty one"));
        }
        let compiled = rules.serialize().or_fault("cannot store the compiled rules")?;
        Ok(Self { digest: Source::digest_of_all(sources), count, compiled })
    }

    pub fn scanner() -> String {
        format!("YARA-X {}", yara_x::VERSION)
    }
}
