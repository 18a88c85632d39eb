//! Receives a form that has files in it. They go to the scratch folder as they arrive.

use std::io::Write;
use std::path::PathBuf;

use axum::body::{Body, Bytes};
use icelock_base::{Context, Error, Hasher, Result, text};
use icelock_review::submissions::Upload;
use tempfile::TempDir;

use crate::dispatch::{BODY_TIMEOUT, MAX_BODY_BYTES};

/// One more than a submission may have, so that the refusal can say so.
const MAX_FILES: usize = 101;

/// Where a person's files are put, and how large they may be together.
pub struct Allowance {
    pub scratch: PathBuf,
    pub max_bytes: u64,
}

/// The files of one request, each with the name of its field. They are deleted when this is
/// dropped.
#[derive(Default)]
pub struct Uploads {
    pub files: Vec<(String, Upload)>,
    _folder: Option<TempDir>,
}

impl Allowance {
    /// Fails if a body of this length must be too large.
    pub fn require_room_for(&self, bytes: u64) -> Result<()> {
        if bytes <= self.max_bytes.saturating_add(2 * MAX_BODY_BYTES as u64) {
            return Ok(());
        }
        let problem = format!(
            "the files have more than {}, which is the most that a destination takes",
            text::counted(self.max_bytes, "byte")
        );
        Err(Error::invalid(problem)
            .hint("submit less, or have the destination's `max_size` raised"))
    }
}

/// Reads a body of `multipart/form-data`. Returns its other fields as an ordinary form's body, and
/// its files.
pub async fn receive(
    content_type: &str,
    body: Body,
    allowance: &Allowance,
) -> Result<(Bytes, Uploads)> {
    let boundary = multer::parse_boundary(content_type).map_err(malformed)?;
    let limit = multer::SizeLimit::new().whole_stream(
        allowance
            .max_bytes
            .saturating_add(4 * MAX_BODY_BYTES as u64),
    );
    let mut parts = multer::Multipart::with_constraints(
        body.into_data_stream(),
        boundary,
        multer::Constraints::new().size_limit(limit),
    );
    let folder = tempfile::tempdir_in(&allowance.scratch)?;
    let mut fields = Vec::new();
    let mut files = Vec::new();
    let mut field_bytes = 0;
    while let Some(mut part) = in_time(parts.next_field()).await? {
        let field = part.name().unwrap_or_default().to_owned();
        field_bytes += field.len() + 1;
        let mut value = Vec::new();
        match part.file_name().map(str::to_owned) {
            // A browser sends a part without a name for a field in which no file was chosen.
            Some(name) if !name.is_empty() => {
                let path = folder.path().join(files.len().to_string());
                let mut file = fs_err::File::create(&path)?;
                let mut hasher = Hasher::default();
                while let Some(chunk) = in_time(part.chunk()).await? {
                    hasher.update(&chunk);
                    file.write_all(&chunk)?;
                }
                // By this, a form that is sent twice is told from one with another file.
                value = hasher.finish().hex().into_bytes();
                files.push((field.clone(), Upload { name, path }));
            }
            Some(_) | None => {
                while field_bytes + value.len() <= MAX_BODY_BYTES
                    && let Some(chunk) = in_time(part.chunk()).await?
                {
                    value.extend(chunk);
                }
            }
        }
        field_bytes += value.len();
        if field_bytes > MAX_BODY_BYTES || files.len() > MAX_FILES {
            return Err(Error::invalid(
                "the form has too many files, or more than 256 KiB besides them",
            )
            .hint("send less"));
        }
        fields.push((field, String::from_utf8_lossy(&value).into_owned()));
    }
    let encoded = serde_urlencoded::to_string(fields).or_fault("cannot encode the form")?;
    Ok((
        encoded.into(),
        Uploads {
            files,
            _folder: Some(folder),
        },
    ))
}

/// A large upload may take any time, as long as it does not stall.
async fn in_time<T>(step: impl Future<Output = multer::Result<T>>) -> Result<T> {
    match tokio::time::timeout(BODY_TIMEOUT, step).await {
        Ok(outcome) => outcome.map_err(malformed),
        Err(_) => Err(Error::invalid("the upload stalled").hint("send it again")),
    }
}

fn malformed(cause: multer::Error) -> Error {
    Error::invalid(format!("the upload cannot be read: {cause}"))
        .hint("send it as multipart/form-data, within the destination's `max_size`")
}
