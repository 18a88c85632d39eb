//! What a bucket with versioning keeps of the files that were deleted or replaced.

use std::collections::BTreeSet;

use icelock_trust::{Error, Result, random_hex, text};
use serde::Deserialize;

use crate::S3;
use crate::http::encoded;
use crate::s3::xml;

const RIGHTS: &str = "give the credentials of [storage.s3] the rights s3:ListBucketVersions and s3:DeleteObjectVersion \
                      there, and lift any object lock";

/// A version that is not a file's current content, or a delete marker.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OldVersion {
    /// It stands first, so that markers sort last.
    is_marker: bool,
    key: String,
    id: String,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "PascalCase")]
struct Versioning {
    status: String,
}

/// Versions and markers come mixed, so the elements are read as one list.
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
    /// Whether versioning is on, or ever was: suspending it keeps the versions that there are.
    pub(crate) fn keeps_versions(&self, prefix: &str) -> Result<bool> {
        match self.send_with_any_credentials("", &self.request("GET", "", "versioning="), &[]) {
            Ok(reply) => Ok(!xml::<Versioning>(&reply)?.status.is_empty()),
            // Credentials for one prefix may not ask about the whole bucket.
            Err(_) => self.deleting_leaves_a_marker(prefix),
        }
    }

    pub(crate) fn old_versions(&self, prefix: &str) -> Result<BTreeSet<OldVersion>> {
        let mut old = BTreeSet::new();
        let mut query = format!("prefix={}&versions=", encoded(prefix));
        loop {
            let reply = self.send_with_any_credentials(prefix, &self.request("GET", "", &query), &[]);
            let reply = reply.map_err(|error| error.at("cannot list old versions").hint(RIGHTS))?;
            let mut is_truncated = None;
            let mut next_key = String::new();
            let mut next_id = String::new();
            for element in xml::<Page>(&reply)?.elements {
                match element {
                    Element::Version(listed) if !listed.is_latest => {
                        old.insert(OldVersion { is_marker: false, key: listed.key, id: listed.version_id });
                    }
                    Element::DeleteMarker(listed) => {
                        old.insert(OldVersion { is_marker: true, key: listed.key, id: listed.version_id });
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
            let mut next = format!("key-marker={}&prefix={}&", encoded(&next_key), encoded(prefix));
            if !next_id.is_empty() {
                next += &format!("version-id-marker={}&", encoded(&next_id));
            }
            next += "versions=";
            if next_key.is_empty() || next == query {
                return Err(Error::fault(format!(
                    "S3 gave only part of the versions in s3://{}/{prefix}",
                    self.bucket
                ))
                .hint("check that server with `icelock doctor`"));
            }
            query = next;
        }
    }

    /// Markers go last. Without its marker, a deleted file that still had a version would be there again.
    pub(crate) fn erase_old_versions(&self, prefix: &str) -> Result<()> {
        let old = self.old_versions(prefix)?;
        if old.is_empty() {
            return Ok(());
        }
        for version in &old {
            // While versioning is suspended, a file that was written since has taken over its marker's id.
            if version.is_marker && version.id == "null" && self.size(&version.key)?.is_some() {
                continue;
            }
            let outgoing = self.request("DELETE", &version.key, &format!("versionId={}", encoded(&version.id)));
            let deleted = self.send_with_any_credentials(&version.key, &outgoing, &[404]);
            deleted.map_err(|error| error.at("cannot delete an old version").hint(RIGHTS))?;
        }
        let left = self.old_versions(prefix)?.intersection(&old).count();
        if left > 0 {
            let left = text::counted(left, "old version");
            return Err(Error::fault(format!("s3://{}/{prefix} still has {left} after their deletion", self.bucket))
                .hint(RIGHTS));
        }
        Ok(())
    }

    fn deleting_leaves_a_marker(&self, prefix: &str) -> Result<bool> {
        // A table bucket takes only names like a table's own.
        let folder = format!("{prefix}data/probe-{}/", random_hex::<16>()?);
        let key = format!("{folder}data/probe.parquet");
        self.put(&key, b"probe")?;
        let deleted = self.send(&key, &self.request("DELETE", &key, ""), &[], &[])?;
        // While versioning is suspended, MinIO tells of the marker only when it is asked for the file.
        let asked = self.send(&key, &self.request("HEAD", &key, ""), &[], &[404])?;
        let has_marker = [deleted, asked].iter().any(|reply| reply.header("x-amz-delete-marker") == Some("true"));
        if has_marker {
            // The probe holds no data. Whoever needs the right to delete versions reports that it is lacking.
            let _ = self.erase_old_versions(&folder);
        }
        Ok(has_marker)
    }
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
        let entries = [entry("Version", "1"), entry("DeleteMarker", "2"), entry("Version", "null")].join("\n");
        let xml = format!(
            "<ListVersionsResult xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\"><Name>lake</Name><KeyMarker/>\
             <NextVersionIdMarker></NextVersionIdMarker>{entries}<IsTruncated>false</IsTruncated></ListVersionsResult>"
        );
        let mut read = Vec::new();
        for element in quick_xml::de::from_reader::<_, Page>(xml.as_bytes()).unwrap().elements {
            match element {
                Element::Version(listed) => read.push(format!("version {} {}", listed.key, listed.version_id)),
                Element::DeleteMarker(listed) => read.push(format!("marker {}", listed.version_id)),
                Element::IsTruncated(answer) => read.push(format!("truncated {answer}")),
                _ => {}
            }
        }
        assert_eq!(read, ["version a&b 1", "marker 2", "version a&b null", "truncated false"]);
    }
}
