//! What this machine gives a site.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use icelock_base::{Error, Monitor, Result, text};
use icelock_site::{Layout, Site, durable};
use icelock_validators::{InputFile, Inspector};
use rustix::fs::{Access, AtFlags, CWD};

use super::{Found, risky};

const GIB: u64 = 1 << 30;
const LEAST_FREE: u64 = 64 << 20;

pub fn site_key(layout: &Layout) -> Result<Found> {
    let (key, mode) = (layout.site_key()?, mode_of(&layout.site_key_path())?);
    let (problem, hint) = (
        format!("state/site.key has the mode {mode:o}"),
        "run `chmod 600 state/site.key`; if others may have read it, run `icelock rotate-key`",
    );
    match mode {
        _ if mode & 0o027 != 0 => Err(Error::refused(problem + ", so others can read or replace it").hint(hint)),
        _ if mode & 0o070 != 0 => Ok(risky(problem + ", so its group can read it", hint)),
        _ => Ok(Found::Sound(format!("{}, for this account alone", key.public().fingerprint()))),
    }
}

pub fn secrets(site: &Site) -> Result<Found> {
    let storage = site.layout.storage().secrets().into_iter().filter_map(|secret| secret.file.clone());
    let console = site
        .console
        .tls
        .iter()
        .map(|tls| tls.key.clone())
        .chain(site.console.oidc.iter().filter_map(|oidc| oidc.client_secret_file.clone()));
    let own = ["ledger.db", "vault", "set-aside", "moved"]
        .map(|name| site.layout.state().join(name))
        .into_iter()
        .filter(|path| path.exists());
    let paths = Vec::from_iter(storage.chain(console).chain(own));
    for path in &paths {
        if mode_of(path)? & 0o007 != 0 {
            return Ok(risky(
                format!("{} is open to every account", path.display()),
                format!("run `chmod o= {}`", path.display()),
            ));
        }
    }
    Ok(Found::Sound(format!("{} closed to other accounts", text::counted(paths.len(), "path"))))
}

pub fn folders(site: &Site) -> Result<Found> {
    let written = written_folders(site);
    for folder in &written {
        rustix::fs::accessat(CWD, folder, Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS)
            .map_err(|cause| {
                Error::fault(format!("cannot write to {}: {cause}", folder.display()))
                    .hint("mount it or run `icelock init`, and give this account access")
            })?;
    }
    let moved = site.layout.state().join("moved");
    Ok(match moved.exists() {
        true => risky(
            "state/moved/ has a copy of the site from before its move, which no purge reaches",
            "delete it once you are content",
        ),
        false => Found::Sound(format!("{} can be written", text::counted(written.len(), "folder"))),
    })
}

/// A delivery lies in the inbox, the vault and the warehouse at once.
pub fn disk(site: &Site) -> Result<Found> {
    let free = |folder: PathBuf| {
        rustix::fs::statvfs(&folder).ok().map(|found| (found.f_bavail.saturating_mul(found.f_frsize), folder))
    };
    let (bytes, folder) = written_folders(site)
        .into_iter()
        .filter_map(free)
        .min()
        .ok_or_else(|| Error::fault("no folder of the site can be measured"))?;
    let (found, hint) = (
        format!("{:.1} GiB are free for {}", bytes as f64 / GIB as f64, folder.display()),
        "free some space: keep three times your largest delivery",
    );
    match bytes {
        ..LEAST_FREE => Err(Error::fault(found).hint(hint)),
        LEAST_FREE..GIB => Ok(risky(found, hint)),
        _ => Ok(Found::Sound(found + ", the fullest")),
    }
}

/// By having it inspect a file.
pub fn sandbox(site: &Site, monitor: &Monitor) -> Result<Found> {
    if site.inspection.memory < 16 << 20 {
        return Err(Error::invalid("the inspector has too little memory for any delivery")
            .hint("raise `memory` under [inspection]"));
    }
    let (_at_work, scratch) = (site.layout.claim_scratch()?, site.layout.scratch());
    let mut sample = durable::draft(&scratch)?;
    std::io::Write::write_all(&mut sample, b"sample")?;
    let file =
        InputFile { name: "sample".to_owned(), path: sample.path().to_owned(), bytes: 6, ..InputFile::default() };
    let inspection = Inspector::plain(&site.inspection, &scratch, monitor).inspect(&[file], None, |_| Ok(()))?;
    match inspection.report.findings.into_iter().find(|finding| finding.is_error()) {
        Some(finding) => {
            Err(Error::fault(finding.problem)
                .hint("check the limits under [inspection], and those of the service's unit"))
        }
        None if inspection.sandboxed => Ok(Found::Sound("the inspector runs under Landlock and seccomp".to_owned())),
        None => Ok(risky(
            "deliveries are parsed without the sandbox",
            "use Linux 5.13 or later with Landlock, and take `allow_unsandboxed` out",
        )),
    }
}

fn written_folders(site: &Site) -> Vec<PathBuf> {
    site.transfer_folders()
        .cloned()
        .chain([site.layout.state(), site.layout.scratch()].into_iter().filter(|folder| folder.exists()))
        .collect()
}

fn mode_of(path: &Path) -> Result<u32> {
    Ok(fs_err::metadata(path)?.permissions().mode() & 0o777)
}
