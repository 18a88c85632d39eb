//! The commands that set things up: `init`, `keygen`, `man` and `completions`.

use std::path::Path;

use clap::CommandFactory;
use icelock_base::{Error, Result, text};
use icelock_review::Gate;
use icelock_site::durable;
use icelock_trust::SecretKey;
use serde_json::json;

use super::intake::configuration_reminders;
use crate::cli::Cli;
use crate::context::{Context, Status};
use crate::terminal;

/// Creates whatever the site in `folder` lacks, and checks its configuration.
pub fn init(context: &Context, folder: &Path) -> Result<Status> {
    context.require_no_server()?;
    let created_paths = icelock_ops::init::init(folder, context.runtime())?;
    let created: Vec<String> = created_paths
        .iter()
        .map(|path| path.display().to_string())
        .collect();
    context.print_if_json(&json!({ "site": folder.to_string_lossy(), "created": created }))?;

    let gate = Gate::open(folder, context.runtime(), context.monitor.clone())?;
    for reminder in configuration_reminders(&gate)? {
        terminal::note(&reminder);
    }
    for refusal in gate.unusable_metrics() {
        terminal::warn_of_error(&refusal);
    }

    if created.is_empty() {
        terminal::note(&format!(
            "The site in {} is complete, and its configuration is sound.",
            folder.display()
        ));
        return Ok(Status::Done);
    }

    terminal::note(&format!(
        "Created in {}: {}",
        folder.display(),
        text::list(&created)
    ));
    if created.iter().any(|path| path.ends_with("starter.yar")) {
        terminal::note("rules/starter.yar is only a start: add a maintained rule set beside it.");
    }
    if created.iter().any(|path| path == "icelock.toml") {
        terminal::note(
            "Next: declare people, feeds and destinations in icelock.toml, then run `icelock \
             init` again to check them.",
        );
    } else {
        terminal::note("The configuration is sound.");
    }
    Ok(Status::Done)
}

/// Writes a new private key to `path`, and its public key beside it. Fails if either file exists.
pub fn keygen(context: &Context, path: &Path, with_passphrase: bool) -> Result<Status> {
    let public_path = path.with_added_extension("pub");
    if let Some(taken) = [path, &public_path]
        .into_iter()
        .find(|path| path.symlink_metadata().is_ok())
    {
        return Err(Error::invalid(format!(
            "{} exists, and a key is never overwritten",
            taken.display()
        ))
        .hint("choose another path"));
    }
    let passphrase = if with_passphrase {
        Some(ask_new_passphrase()?)
    } else {
        None
    };

    let key = SecretKey::generate()?;
    durable::create_folder(durable::parent(path))?;
    key.write(path, passphrase.as_deref())?;
    durable::write(&public_path, format!("{}\n", key.public()).as_bytes())?;

    let fingerprint = key.public().fingerprint();
    context.print(
        &json!({
            "key": path.to_string_lossy(),
            "public_key": key.public(),
            "fingerprint": fingerprint,
        }),
        |_| format!("{fingerprint}\n"),
    )?;
    terminal::note(&format!(
        "Keep {} to yourself, and give {} to the site's administrator.",
        path.display(),
        public_path.display()
    ));
    Ok(Status::Done)
}

/// Asks for a new passphrase twice. Fails if it is empty, or if the two differ.
fn ask_new_passphrase() -> Result<String> {
    let passphrase = terminal::ask_secret("New passphrase: ")?;
    if passphrase.is_empty() || passphrase != terminal::ask_secret("The same again: ")? {
        return Err(
            Error::invalid("the passphrase was empty, or not the same twice")
                .hint("run the command again"),
        );
    }
    Ok(passphrase)
}

pub fn write_man_pages(folder: &Path) -> Result<Status> {
    durable::create_folder(folder)?;
    clap_mangen::generate_to(Cli::command(), folder)
        .map_err(|cause| Error::from(cause).at(folder.display()))?;
    Ok(Status::Done)
}

pub fn print_completions(shell: clap_complete::Shell) -> Result<Status> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "icelock", &mut script);
    terminal::print(&String::from_utf8_lossy(&script))?;
    Ok(Status::Done)
}
