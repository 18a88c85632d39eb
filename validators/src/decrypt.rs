//! Opening an OpenPGP message or an age file. The worker parses it, and has only that file's own
//! key.

use std::fs::File;
use std::path::Path;

use icelock_base::{Check, Error, Finding, Result};
use icelock_trust::encryption::{self, DecryptionFailure, DecryptionKeys, SessionKey};
use tempfile::TempDir;

use crate::members::Members;
use crate::protocol::{self, InputFile, Job, Made, Message, Purpose, Summary};
use crate::{Inspection, Inspector};

/// The content of a file that was decrypted. It is deleted when this is dropped.
pub struct Decrypted {
    pub file: InputFile,
    /// The OpenPGP signatures that the file had inside, as a detached signature. They are not
    /// verified, and this is empty if there were none.
    pub signatures: Vec<u8>,
    _folder: Option<TempDir>,
}

/// Returns whether a file's name and first bytes are those of an OpenPGP message or an age file.
pub fn is_wrapped(name: &str, path: &Path) -> Result<bool> {
    if encryption::inner_name(name).is_none() {
        return Ok(false);
    }
    Ok(encryption::is_message(fs_err::File::open(path)?)?)
}

impl Inspector<'_> {
    /// Takes one layer of encryption off a file. The inner error says why it cannot be opened.
    pub fn decrypt(
        &self,
        file: &InputFile,
        keys: &DecryptionKeys,
    ) -> Result<Result<Decrypted, Box<Finding>>> {
        let refuse = |finding: Finding| Ok(Err(Box::new(finding.in_file(&file.name))));
        let (header, _) = self.run_on(file, Purpose::ReadWrappedKeys)?;
        if let Some(finding) = first_error(&header) {
            return refuse(finding);
        }
        let wrapped = header.wrapped_keys.ok_or_else(no_answer)?;
        let key = match keys.unwrap(&wrapped) {
            Ok(key) => key,
            Err(problem) => {
                return refuse(Finding::error(Check::Format, format!("this file {problem}")).hint(
                    "add its private key to `keys` under [decryption] and run `icelock recheck`, \
                     or have the file encrypted to one of the site's keys",
                ));
            }
        };

        let (body, members) = self.run_on(file, Purpose::Decrypt(key))?;
        if let Some(finding) = first_error(&body) {
            return refuse(finding);
        }
        let (mut received, folder) = members.into_received();
        let content = received.pop().ok_or_else(no_answer)?;
        // The name inside an OpenPGP message is not signed, so the file's own name is used.
        let name = encryption::inner_name(&file.name)
            .unwrap_or(&file.name)
            .to_owned();
        Ok(Ok(Decrypted {
            file: InputFile { name, ..content },
            signatures: body.signatures,
            _folder: folder,
        }))
    }

    fn run_on(&self, file: &InputFile, purpose: Purpose) -> Result<(Inspection, Members<'_>)> {
        let mut members = self.members(std::slice::from_ref(file));
        if let Some(exceeded) = members.exceeded_limit() {
            return Ok((
                Inspection::failed("the size of the file", exceeded, true),
                members,
            ));
        }
        let job = self.job(members.items.clone(), purpose, Vec::new());
        let outcome = self.run_round(&job, None, &mut members, &mut |_| Ok(()))?;
        Ok((outcome.break_value().ok_or_else(no_answer)?, members))
    }
}

/// Does the worker's part. Without a `key`, it reads only the wrapped keys.
pub(crate) fn run_job(job: &Job, key: Option<&SessionKey>, output: &mut File) -> Result<Message> {
    let item = job.items.first().ok_or_else(no_answer)?;
    protocol::write_json(
        output,
        &Message::Beginning {
            check: Check::Format,
            file: 0,
        },
    )?;
    let (file, _) = fs_err::File::open(&item.file.path)?.into_parts();

    let mut summary = Summary::default();
    let outcome = match key {
        None => encryption::read_wrapped_keys(file).map(|keys| summary.wrapped_keys = Some(keys)),
        Some(key) => {
            let member = Message::Member {
                of: 0,
                name: item.file.name.clone(),
                holds_rows: item.file.holds_rows,
                made: Made::Delivered,
            };
            protocol::write_json(output, &member)?;
            let mut send = |bytes: &[u8]| protocol::write_frame(output, protocol::BYTES, bytes);
            encryption::decrypt(file, key, &mut send)
                .map(|signatures| summary.signatures = signatures)
        }
    };
    match outcome {
        Ok(()) => {}
        Err(DecryptionFailure::Io(error)) => return Err(error.into()),
        Err(DecryptionFailure::Refused(problem)) => {
            let finding = Finding::error(Check::Format, format!("this file {problem}"))
                .hint("have it encrypted to one of the site's keys, and sent again");
            summary.report.fail("decryption", finding);
        }
    }
    Ok(Message::Finished(summary.into()))
}

fn first_error(inspection: &Inspection) -> Option<Finding> {
    inspection
        .report
        .findings
        .iter()
        .find(|finding| finding.is_error())
        .cloned()
}

fn no_answer() -> Error {
    Error::fault("the inspector decrypted nothing, and gave no reason")
}
