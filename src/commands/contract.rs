//! Writing contracts. Needs no site.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use icelock_base::{Result, Severity, text};
use icelock_contracts::Contract;
use icelock_landing::offline;
use icelock_site::Source;
use serde_json::{Value, json};

use super::sender::{InspectionArgs, precheck, read_contract, unmasked};
use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Subcommand)]
pub enum ContractCommand {
    /// Show the table that a contract makes, or its first mistake
    Lint {
        file: PathBuf,
        /// Only this object of the contract
        #[arg(long, value_name = "NAME")]
        object: Option<String>,
    },
    /// Print a draft of a contract that sample files fit
    Infer {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Go on where the kernel has no Landlock or seccomp
        #[arg(long)]
        allow_unsandboxed: bool,
    },
}

pub fn lint(context: &Context, file: &Path, object: Option<&str>) -> Result<Status> {
    let objects = offline::lint(&read_contract(file)?, object, context.runtime(), &context.monitor)?;
    let view = json!({ "objects": Vec::from_iter(objects.iter().map(described)) });
    context.print(&view, |_| Vec::from_iter(objects.iter().map(table)).join("\n"))?;
    terminal::note(match objects.len() {
        0 => "The contract is sound, but describes no columns, so no feed can use it.",
        _ => "Every rule can be enforced. Only the site can check classifications and relationships.",
    });
    Ok(Status::Done)
}

pub fn infer(context: &Context, files: &[PathBuf], allow_unsandboxed: bool) -> Result<Status> {
    let Some(draft) = draft(context, files, allow_unsandboxed)? else { return Ok(Status::Refused) };
    context.print(&json!({ "contract": draft }), |_| draft.clone()).map(|()| Status::Done)
}

/// `None` unless the draft accepts its own samples.
pub fn draft(context: &Context, files: &[PathBuf], allow_unsandboxed: bool) -> Result<Option<String>> {
    context.stop_on_signals()?;
    let drafts = match offline::infer(files, allow_unsandboxed, &context.monitor)?.map_err(unmasked) {
        Ok(drafts) => drafts,
        Err(findings) => {
            terminal::error_with_details(
                "no contract can be drafted from these files",
                &render::findings(&findings, usize::MAX, ""),
                render::first_hint(&findings),
            );
            return Ok(None);
        }
    };
    let inspection = InspectionArgs { object: None, rules: None, allow_unsandboxed };
    let mut refusals = Vec::new();
    for draft in drafts {
        let checked = precheck(context, &Source::new("the draft", draft.as_bytes()), &inspection, files, None)?;
        if checked.passed {
            terminal::note("The samples pass this draft.");
            terminal::say(&render::findings(&checked.findings, usize::MAX, ""));
            return Ok(Some(draft));
        }
        refusals = checked.findings;
    }
    refusals.retain(|finding| finding.severity == Severity::Error);
    terminal::error_with_details(
        "no draft accepts these samples",
        &render::findings(&refusals, usize::MAX, ""),
        render::first_hint(&refusals).or(Some("correct the samples, or draft from others and edit that")),
    );
    Ok(None)
}

fn described(contract: &Contract) -> Value {
    let columns = contract.columns.iter().map(|column| {
        json!({ "name": column.name, "type": column.type_name(), "required": column.required, "classifications": column.classifications })
    });
    json!({
        "id": contract.id, "version": contract.version, "object": contract.object, "columns": Vec::from_iter(columns),
        "primary_key": contract.names(&contract.primary_key), "quality": Vec::from_iter(contract.quality.iter().map(|rule| &rule.name)),
    })
}

fn table(contract: &Contract) -> String {
    let rows = contract.columns.iter().enumerate().map(|(position, column)| {
        let flags = [
            (contract.primary_key.contains(&position), "primary key"),
            (column.required, "required"),
            (column.unique, "unique"),
        ];
        let flags = flags.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.to_owned());
        let refers = contract.relationships.iter().filter(|relationship| relationship.columns.contains(&position));
        let notes = flags
            .chain(refers.map(|relationship| format!("refers to {}", relationship.target)))
            .chain(column.classifications.clone());
        [column.name.clone(), column.type_name(), text::list(notes)]
    });
    let counts =
        [text::counted(contract.columns.len(), "column"), text::counted(contract.quality.len(), "quality rule")];
    format!(
        "{}: {}\n{}",
        text::printable(&contract.object),
        text::list(counts),
        render::headed(["COLUMN", "STORED AS", "NOTES"], rows)
    )
}
