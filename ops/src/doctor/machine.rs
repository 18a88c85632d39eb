//! Checking what this machine gives a site: file permissions, disk space and the sandbox.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use icelock_base::{Error, Monitor, Result, text};
use icelock_site::{Layout, Site, durable};
use icelock_validators::{InputFile, Inspector};
use rustix::fs::{Access, AtFlags, CWD};

use super::{Condition, risky};

const GIB: u64 = 1 << 30;
const MIN_FREE_BYTES: u64 = 64 << 20;
const MIN_INSPECTOR_MEMORY: u64 = 16 << 20;

// These are bits of a file's mode.
const GROUP_ACCESS: u32 = 0o070;
const GROUP_WRITE: u32 = 0o020;
const OTHERS_ACCESS: u32 = 0o007;

/// Checks that the site's private key can be read, and only by this account.
pub(super) fn check_site_key(layout: &Layout) -> Result<Condition> {
    let key = layout.site_key()?;
    let mode = mode_of(&layout.site_key_path())?;
    let problem = format!("state/site.key has the mode {mode:o}");
    let hint =
        "run `chmod 600 state/site.key`; if others may have read it, run `icelock rotate-key`";

    if mode & (GROUP_WRITE | OTHERS_ACCESS) != 0 {
        return Err(Error::refused(problem + ", so others can read or replace it").hint(hint));
    }
    if mode & GROUP_ACCESS != 0 {
        return Ok(risky(problem + ", so its group can read it", hint));
    }
    Ok(Condition::Sound(format!(
        "{}, for this account alone",
        key.public().fingerprint()
    )))
}

/// Checks that no secret, and no part of `state/` with delivered data, is open to every account.
pub(super) fn check_secrets(site: &Site) -> Result<Condition> {
    site.decryption.read_keys()?;
    let mut paths = private_paths(site);
    paths.extend(
        site.decryption
            .keys
            .iter()
            .chain(&site.decryption.passphrase_file)
            .cloned(),
    );
    for path in &paths {
        if mode_of(path)? & OTHERS_ACCESS != 0 {
            return Ok(risky(
                format!("{} is open to every account", path.display()),
                format!("run `chmod o= {}`", path.display()),
            ));
        }
    }
    Ok(Condition::Sound(format!(
        "{} closed to other accounts",
        text::counted(paths.len(), "path")
    )))
}

/// Checks that this account can write to each folder that the site writes to.
pub(super) fn check_folders(site: &Site) -> Result<Condition> {
    let folders = written_folders(site);
    for folder in &folders {
        let access = Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK;
        rustix::fs::accessat(CWD, folder, access, AtFlags::EACCESS).map_err(|cause| {
            Error::fault(format!("cannot write to {}: {cause}", folder.display()))
                .hint("mount it or run `icelock init`, and give this account access")
                .caused_by(cause)
        })?;
    }

    if site.layout.state().join("moved").exists() {
        return Ok(risky(
            "state/moved/ has a copy of the site from before its move",
            "delete it once you are satisfied with the move",
        ));
    }
    Ok(Condition::Sound(format!(
        "{} can be written",
        text::counted(folders.len(), "folder")
    )))
}

/// Checks the free space of the site's fullest folder.
pub(super) fn check_disk(site: &Site) -> Result<Condition> {
    let mut measured = Vec::new();
    for folder in written_folders(site) {
        if let Ok(statistics) = rustix::fs::statvfs(&folder) {
            measured.push((
                statistics.f_bavail.saturating_mul(statistics.f_frsize),
                folder,
            ));
        }
    }
    let Some((free_bytes, folder)) = measured.into_iter().min() else {
        return Err(Error::fault("no folder of the site can be measured"));
    };

    // A delivery needs three times its size, because it lies in the inbox, the vault and the
    // warehouse at once.
    let detail = format!(
        "{:.1} GiB are free for {}",
        free_bytes as f64 / GIB as f64,
        folder.display()
    );
    let hint = "free some space: keep three times your largest delivery";
    match free_bytes {
        ..MIN_FREE_BYTES => Err(Error::fault(detail).hint(hint)),
        MIN_FREE_BYTES..GIB => Ok(risky(detail, hint)),
        _ => Ok(Condition::Sound(detail + ", the fullest")),
    }
}

/// Checks the inspector and its sandbox, by having it inspect a small file.
pub(super) fn check_sandbox(site: &Site, monitor: &Monitor) -> Result<Condition> {
    const SAMPLE: &[u8] = b"sample";

    if site.inspection.memory < MIN_INSPECTOR_MEMORY {
        return Err(
            Error::invalid("the inspector has too little memory for any delivery")
                .hint("raise `memory` under [inspection]"),
        );
    }

    let _scratch_claim = site.layout.claim_scratch()?;
    let scratch = site.layout.scratch();
    let mut sample = durable::draft(&scratch)?;
    sample.write_all(SAMPLE)?;
    let file = InputFile {
        name: "sample".to_owned(),
        path: sample.path().to_owned(),
        bytes: SAMPLE.len() as u64,
        ..InputFile::default()
    };

    let inspection =
        Inspector::plain(&site.inspection, &scratch, monitor).inspect(&[file], None, |_| Ok(()))?;
    if let Some(finding) = inspection
        .report
        .findings
        .into_iter()
        .find(|finding| finding.is_error())
    {
        return Err(Error::fault(finding.problem)
            .hint("check the limits under [inspection], and those of the service's unit"));
    }
    if !inspection.sandboxed {
        return Ok(risky(
            "deliveries are parsed without the sandbox",
            "use Linux 5.13 or later with Landlock, and take `allow_unsandboxed` out",
        ));
    }
    Ok(Condition::Sound(
        "the inspector runs under Landlock and seccomp".to_owned(),
    ))
}

/// Returns the files with secrets, and the parts of `state/` that hold delivered data.
fn private_paths(site: &Site) -> Vec<PathBuf> {
    let secrets = site.layout.storage().secrets();
    let mut paths = Vec::from_iter(secrets.into_iter().filter_map(|secret| secret.file.clone()));

    if let Some(tls) = &site.console.tls {
        paths.push(tls.key.clone());
    }
    if let Some(oidc) = &site.console.oidc {
        paths.extend(oidc.client_secret_file.clone());
    }

    for name in ["ledger.db", "vault", "set-aside", "moved"] {
        let path = site.layout.state().join(name);
        if path.exists() {
            paths.push(path);
        }
    }
    paths
}

/// Returns the inbox and the destinations, and the state and scratch folders if they exist.
fn written_folders(site: &Site) -> Vec<PathBuf> {
    let mut folders = Vec::from_iter(site.transfer_folders().cloned());
    for folder in [site.layout.state(), site.layout.scratch()] {
        if folder.exists() {
            folders.push(folder);
        }
    }
    folders
}

fn mode_of(path: &Path) -> Result<u32> {
    Ok(fs_err::metadata(path)?.permissions().mode() & 0o777)
}
