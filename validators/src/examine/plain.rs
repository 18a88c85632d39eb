//! The checks on each kind of file that holds no others.

use icelock_base::{Check, Finding};
use icelock_site::FileType;
use serde::de::IgnoredAny;

use super::models::{Model, gguf, onnx, safetensors};
use super::outgoing;
use super::search::TextSearch;
use super::software::{cosign, osv, rule_file, sbom};
use super::walk::{Visit, Walk, waivable};
use crate::unpack::{Failure, UnpackResult};

impl Walk<'_> {
    /// Checks a file that begins like `kind`, and returns what it has turned out to be.
    pub(super) fn check_plain_file(
        &mut self,
        visit: Visit<'_>,
        kind: FileType,
    ) -> UnpackResult<FileType> {
        let mut search = self.text_search();
        let found = self.check_as(visit, kind, &mut search);
        self.record_search(visit, search);
        found
    }

    fn check_as(
        &mut self,
        visit: Visit<'_>,
        kind: FileType,
        search: &mut TextSearch<'_>,
    ) -> UnpackResult<FileType> {
        let blob = visit.blob;
        let is_outgoing = self.brief.outgoing.is_some();
        let on_text = &mut |text: &str| search.add(text);
        let model = match kind {
            FileType::Safetensors => safetensors::read(blob, is_outgoing, on_text)?,
            FileType::Gguf => gguf::read(blob, on_text)?,
            FileType::Onnx => match onnx::read(blob, on_text) {
                // Other Protocol Buffers begin in the same way.
                Err(Failure::Refused(_)) if !self.brief.types.contains(&kind) => {
                    return self.check_as(visit, FileType::Binary, search);
                }
                read => read?,
            },
            FileType::Text => {
                search.add_text_file(blob)?;
                return self.check_text(visit, search);
            }
            FileType::Parquet => {
                self.search_parquet(visit, search)?;
                return Ok(kind);
            }
            _ => {
                if kind == FileType::Pickle {
                    self.record(visit, self.pickle_finding());
                }
                self.file(visit).executables += u64::from(kind == FileType::Executable);
                if is_outgoing {
                    outgoing::search_binary(blob, kind, search)?;
                }
                return Ok(kind);
            }
        };
        self.record_model(visit, model);
        Ok(kind)
    }

    fn record_model(&mut self, visit: Visit<'_>, mut model: Model) {
        for warning in std::mem::take(&mut model.warnings) {
            self.record(visit, Finding::warning(Check::Format, warning));
        }
        if visit.place.archives == 0 {
            self.file(visit).weight_files = std::mem::take(&mut model.weight_files);
        }
        if !visit.place.is_in_image {
            self.describe(visit, model.details());
        }
    }

    fn pickle_finding(&self) -> Finding {
        let problem = "the file is a pickle, and loading one runs whatever code it names";
        if self.brief.types.contains(&FileType::Pickle) {
            return Finding::warning(Check::Format, problem);
        }
        waivable(
            Finding::error(Check::Format, problem),
            "pickle",
            "save it as safetensors, GGUF or ONNX",
        )
    }

    /// A Parquet file's cells are compressed, so a scan of its bytes does not see them.
    fn search_parquet(&mut self, visit: Visit<'_>, search: &mut TextSearch<'_>) -> UnpackResult {
        let mut matches = Vec::new();
        outgoing::each_parquet_text(visit.blob, self.brief.outgoing.is_some(), |cells| {
            search.add(cells);
            if let Some(scanner) = &mut self.scanner {
                matches.extend(scanner.scan_cells(cells.as_bytes()));
                matches.dedup();
            }
        })?;
        self.record_all(visit, matches);
        Ok(())
    }

    /// Returns which kind of text a file is, and reads the kinds that icelock knows.
    fn check_text(
        &mut self,
        visit: Visit<'_>,
        search: &mut TextSearch<'_>,
    ) -> UnpackResult<FileType> {
        let Visit { blob, name, place } = visit;
        let types = &self.brief.types;
        let (takes_rules, takes_advisories) = (
            types.contains(&FileType::Yara),
            types.contains(&FileType::Osv),
        );
        let may_be_sbom = place.archives <= 1 && !place.is_in_image;
        let is_outgoing = self.brief.outgoing.is_some();
        if !may_be_sbom && !takes_rules && !takes_advisories && !is_outgoing {
            return Ok(FileType::Text);
        }
        let Some(whole) = blob.whole()? else {
            return Ok(FileType::Text);
        };
        let (content, ..) = encoding_rs::UTF_8.decode(&whole);

        if takes_rules && rule_file::is_rule_file(&content) {
            self.facts.rule_files.push(rule_file::read(name, &content)?);
            return Ok(FileType::Yara);
        }
        if may_be_sbom
            && !is_outgoing
            && let Some(components) = sbom::read(&content)?
        {
            self.file(visit)
                .components
                .get_or_insert_default()
                .extend(components);
            return Ok(FileType::Sbom);
        }
        if takes_advisories && osv::read(&content, &self.lookup, &mut self.facts)? {
            return Ok(FileType::Osv);
        }
        if place.wrappings == 0
            && !is_outgoing
            && let Some(signature) = cosign::detached_signature(&content)
        {
            self.signatures.push(signature);
            return Ok(FileType::Signature);
        }

        let start = content.trim_start();
        Ok(if start.starts_with(['{', '[']) && is_json(start) {
            // An escape hides a character from the search of the text.
            if start.contains("\\u") {
                crate::screen::strings_in(start)
                    .iter()
                    .for_each(|string| search.add(string));
            }
            FileType::Json
        } else if start.starts_with('<')
            && start[..start.floor_char_boundary(1024)].contains("<svg")
        {
            FileType::Svg
        } else if outgoing::delimiter_of(&content).is_some() {
            FileType::Csv
        } else {
            FileType::Text
        })
    }
}

/// JSON Lines counts as JSON.
fn is_json(content: &str) -> bool {
    serde_json::Deserializer::from_str(content)
        .into_iter::<IgnoredAny>()
        .all(|value| value.is_ok())
}
