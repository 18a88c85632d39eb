//! The `contract` command, which helps people to write contracts. It needs no site.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use icelock_base::{Result, Severity, text};
use icelock_contracts::Contract;
use icelock_landing::offline;
use icelock_landing::offline::Grouping;
use icelock_site::Source;
use serde_json::{Value, json};

use super::sender::{InspectionArgs, check_files, read_contract, unmasked_views};
use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Subcommand)]
pub enum ContractCommand {
    /// Check a contract, and show the table that it describes or else its first mistake
    Lint {
        /// The contract's file
        file: PathBuf,
        /// Check only this object (table) of the contract
        #[arg(long, value_name = "NAME")]
        object: Option<String>,
    },
    /// Draft a contract that fits some sample files, and print it
    Infer {
        /// The sample data files
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Read the files without the sandbox if the kernel lacks Landlock or seccomp
        #[arg(long)]
        allow_unsandboxed: bool,
    },
}

pub fn lint(context: &Context, file: &Path, object: Option<&str>) -> Result<Status> {
    let objects = offline::lint(
        &read_contract(file)?,
        object,
        context.runtime(),
        &context.monitor,
    )?;

    let descriptions: Vec<Value> = objects.iter().map(describe_as_json).collect();
    context.print(&json!({ "objects": descriptions }), |_| {
        let descriptions: Vec<String> = objects.iter().map(describe_as_text).collect();
        descriptions.join("\n")
    })?;

    if objects.is_empty() {
        terminal::note("The contract is sound, but describes no columns, so no feed can use it.");
    } else {
        terminal::note(
            "Every rule can be enforced. Only the site can check classifications and \
             relationships.",
        );
    }
    Ok(Status::Done)
}

pub fn infer(context: &Context, samples: &[PathBuf], allow_unsandboxed: bool) -> Result<Status> {
    let Some(draft) = draft_contract(context, samples, Grouping::OneTable, allow_unsandboxed)?
    else {
        return Ok(Status::Refused);
    };
    context.print(&json!({ "contract": draft }), |_| draft.clone())?;
    Ok(Status::Done)
}

/// Returns the text of the best draft contract that the samples pass. If there is none, logs why
/// and returns `None`.
pub fn draft_contract(
    context: &Context,
    samples: &[PathBuf],
    preference: Grouping,
    allow_unsandboxed: bool,
) -> Result<Option<String>> {
    context.stop_on_signals()?;
    let drafts = match offline::infer(samples, preference, allow_unsandboxed, &context.monitor)? {
        Ok(drafts) => drafts,
        Err(findings) => {
            let findings = unmasked_views(findings);
            terminal::error_with_details(
                "no contract can be drafted from these files",
                &render::findings(&findings),
                render::first_hint(&findings),
            );
            return Ok(None);
        }
    };

    let inspection = InspectionArgs {
        object: None,
        rules: None,
        allow_unsandboxed,
    };
    let mut last_findings = Vec::new();
    for draft in drafts {
        let checked = check_files(
            context,
            &Source::new("the draft", draft.as_bytes()),
            &inspection,
            samples,
            None,
        )?;
        if checked.passed {
            terminal::note("The samples pass this draft.");
            terminal::print_to_stderr(&render::findings(&checked.findings));
            return Ok(Some(draft));
        }
        last_findings = checked.findings;
    }

    last_findings.retain(|finding| finding.severity == Severity::Error);
    let hint = render::first_hint(&last_findings)
        .unwrap_or("correct the samples, or draft from others and edit that");
    terminal::error_with_details(
        "no draft accepts these samples",
        &render::findings(&last_findings),
        Some(hint),
    );
    Ok(None)
}

fn describe_as_json(contract: &Contract) -> Value {
    let mut columns = Vec::new();
    for column in &contract.columns {
        columns.push(json!({
            "name": column.name,
            "type": column.type_name(),
            "required": column.required,
            "classifications": column.classifications,
        }));
    }
    let quality_rules: Vec<_> = contract.quality.iter().map(|rule| &rule.name).collect();

    json!({
        "id": contract.id,
        "version": contract.version,
        "object": contract.object,
        "columns": columns,
        "primary_key": contract.names(&contract.primary_key),
        "quality": quality_rules,
    })
}

fn describe_as_text(contract: &Contract) -> String {
    let mut rows = Vec::new();
    for (position, column) in contract.columns.iter().enumerate() {
        let mut notes = Vec::new();
        if contract.primary_key.contains(&position) {
            notes.push("primary key".to_owned());
        }
        if column.required {
            notes.push("required".to_owned());
        }
        if column.unique {
            notes.push("unique".to_owned());
        }
        for relationship in &contract.relationships {
            if relationship.columns.contains(&position) {
                notes.push(format!("refers to {}", relationship.target));
            }
        }
        notes.extend(column.classifications.iter().cloned());

        rows.push([column.name.clone(), column.type_name(), text::list(notes)]);
    }

    let counts = [
        text::counted(contract.columns.len(), "column"),
        text::counted(contract.quality.len(), "quality rule"),
    ];
    let table = render::text_table(["COLUMN", "STORED AS", "NOTES"], rows);
    format!(
        "{}: {}\n{table}",
        text::printable(&contract.object),
        text::list(counts)
    )
}
