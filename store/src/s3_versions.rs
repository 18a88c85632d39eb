//! Finds and erases the old versions that a bucket with versioning keeps of deleted or replaced
//! files.

use std::collections::BTreeSet;

use icelock_base::{Error, Result, random_hex, text};
use serde::Deserialize;

use crate::S3;
use crate::http::url_encode;
use crate::s3::parse_xml;

const RIGHTS_HINT: &str = "\
    give the credentials of [storage.s3] the rights s3:ListBucketVersions and \
    s3:DeleteObjectVersion there, and lift any object lock";

/// A version that is not a file's current content, or a delete marker.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OldVersion {
    /// This field comes first, so that delete markers sort last.
    is_marker: bool,
    key: String,
    id: String,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "PascalCase")]
struct Versioning {
    status: String,
}

/// One page of a listing of versions. Versions and markers come mixed, so the elements are read as
/// one list.
#[derive(Deserialize)]
struct Page {
    #[serde(rename = "$value", default)]
    elements: Vec<Element>,
}

#[derive(Deserialize)]
enum Element {
    Version(Listed),
    DeleteMarker(Listed),
    IsTruncated(bool),
    NextKeyMarker(String),
    NextVersionIdMarker(String),
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    key: String,
    version_id: String,
    is_latest: bool,
}

impl S3 {
    /// Returns whether versioning is on, or ever was. Suspending it keeps the versions that exist.
    pub(crate) fn keeps_versions(&self, prefix: &str) -> Result<bool> {
        match self.send_with_any_credentials("", &self.request("GET", "", "versioning="), &[]) {
            Ok(response) => Ok(!parse_xml::<Versioning>(&response)?.status.is_empty()),
            // Credentials that are limited to one prefix are not allowed to ask about the whole
            // bucket.
            Err(_) => self.probe_for_delete_marker(prefix),
        }
    }

    /// Lists the old versions and delete markers under `prefix`.
    pub(crate) fn old_versions(&self, prefix: &str) -> Result<BTreeSet<OldVersion>> {
        let mut old = BTreeSet::new();
        let mut query = format!("prefix={}&versions=", url_encode(prefix));
        loop {
            let response =
                self.send_with_any_credentials(prefix, &self.request("GET", "", &query), &[]);
            let response =
                response.map_err(|error| error.at("cannot list old versions").hint(RIGHTS_HINT))?;

            let mut is_truncated = None;
            let mut next_key = String::new();
            let mut next_id = String::new();
            for element in parse_xml::<Page>(&response)?.elements {
                match element {
                    Element::Version(listed) if !listed.is_latest => {
                        old.insert(OldVersion {
                            is_marker: false,
                            key: listed.key,
                            id: listed.version_id,
                        });
                    }
                    Element::DeleteMarker(listed) => {
                        old.insert(OldVersion {
                            is_marker: true,
                            key: listed.key,
                            id: listed.version_id,
                        });
                    }
                    Element::IsTruncated(answer) => is_truncated = Some(answer),
                    Element::NextKeyMarker(key) => next_key = key,
                    Element::NextVersionIdMarker(id) => next_id = id,
                    Element::Version(_) | Element::Other => {}
                }
            }

            if is_truncated == Some(false) {
                old.retain(|version| version.key.starts_with(prefix));
                return Ok(old);
            }

            let next_query = next_page_query(prefix, &next_key, &next_id);
            if next_key.is_empty() || next_query == query {
                return Err(Error::fault(format!(
                    "S3 gave only part of the versions in s3://{}/{prefix}",
                    self.bucket
                ))
                .hint("check that server with `icelock doctor`"));
            }
            query = next_query;
        }
    }

    /// Deletes the old versions and delete markers under `prefix`, and fails unless they are gone.
    ///
    /// Markers are deleted last. Without its marker, a deleted file that still had a version would
    /// reappear.
    pub(crate) fn erase_old_versions(&self, prefix: &str) -> Result<()> {
        let old = self.old_versions(prefix)?;
        if old.is_empty() {
            return Ok(());
        }

        for version in &old {
            // While versioning is suspended, a file that was written since has taken over its
            // marker's id.
            if version.is_marker && version.id == "null" && self.size(&version.key)?.is_some() {
                continue;
            }
            let request = self.request(
                "DELETE",
                &version.key,
                &format!("versionId={}", url_encode(&version.id)),
            );
            let deleted = self.send_with_any_credentials(&version.key, &request, &[404]);
            deleted.map_err(|error| error.at("cannot delete an old version").hint(RIGHTS_HINT))?;
        }

        let remaining = self.old_versions(prefix)?.intersection(&old).count();
        if remaining > 0 {
            let remaining = text::counted(remaining, "old version");
            return Err(Error::fault(format!(
                "s3://{}/{prefix} still has {remaining} after their deletion",
                self.bucket
            ))
            .hint(RIGHTS_HINT));
        }
        Ok(())
    }

    /// Writes and deletes a small object under `prefix`, and returns whether that left a delete
    /// marker.
    fn probe_for_delete_marker(&self, prefix: &str) -> Result<bool> {
        // A table bucket accepts only names like those of a table's own files.
        let folder = format!("{prefix}data/probe-{}/", random_hex::<16>()?);
        let key = format!("{folder}data/probe.parquet");
        self.put(&key, b"probe")?;

        let delete_response = self.send(&key, &self.request("DELETE", &key, ""), &[], &[])?;
        // While versioning is suspended, MinIO reports the marker only when it is asked for the
        // file.
        let head_response = self.send(&key, &self.request("HEAD", &key, ""), &[], &[404])?;
        let has_marker = [delete_response, head_response]
            .iter()
            .any(|response| response.header("x-amz-delete-marker") == Some("true"));
        if has_marker {
            // A failure is ignored, because the probe holds no data. If the right to delete
            // versions is missing, the operation that needs it reports that.
            let _ = self.erase_old_versions(&folder);
        }
        Ok(has_marker)
    }
}

/// Returns the query for the page of versions that follows this key and version id.
fn next_page_query(prefix: &str, next_key: &str, next_id: &str) -> String {
    let mut query = format!(
        "key-marker={}&prefix={}&",
        url_encode(next_key),
        url_encode(prefix)
    );
    if !next_id.is_empty() {
        query += &format!("version-id-marker={}&", url_encode(next_id));
    }
    query += "versions=";
    query
}

#[cfg(test)]
mod tests {
    use super::{Element, Page};

    #[test]
    fn versions_and_markers_are_read_in_any_order() {
        let entry = |tag: &str, id: &str| {
            format!(
                "<{tag}><Key>a&amp;b</Key><Owner><ID>o</ID></Owner><IsLatest>false</IsLatest>\
                 <VersionId>{id}</VersionId></{tag}>"
            )
        };
        let entries = [
            entry("Version", "1"),
            entry("DeleteMarker", "2"),
            entry("Version", "null"),
        ]
        .join("\n");
        let xml = format!(
            "<ListVersionsResult \
             xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\"><Name>lake</Name><KeyMarker/><NextVersionIdMarker></NextVersionIdMarker>{entries}<IsTruncated>false</IsTruncated></ListVersionsResult>"
        );
        let mut read = Vec::new();
        for element in quick_xml::de::from_reader::<_, Page>(xml.as_bytes())
            .unwrap()
            .elements
        {
            match element {
                Element::Version(listed) => {
                    read.push(format!("version {} {}", listed.key, listed.version_id))
                }
                Element::DeleteMarker(listed) => read.push(format!("marker {}", listed.version_id)),
                Element::IsTruncated(answer) => read.push(format!("truncated {answer}")),
                _ => {}
            }
        }
        assert_eq!(
            read,
            [
                "version a&b 1",
                "marker 2",
                "version a&b null",
                "truncated false"
            ]
        );
    }
}
