//! Checks a tar archive of container images: an OCI layout, or what `docker save` writes.
//!
//! Its layers are scanned like any other members. This checks that they are the ones which the
//! images name, and which cosign signed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};

use icelock_base::{Digest, Task, text};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::cosign::Keys;
use crate::examine::blob::{Blob, unsound};
use crate::unpack::{Failure, UnpackResult, unreadable};

/// The largest manifest, configuration or signature that is read.
const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
const MAX_DEPTH: u8 = 4;

/// What an archive's images are.
pub struct Images {
    pub details: Vec<(String, String)>,
    /// Whether one of the keys signed each of them.
    pub are_signed: bool,
}

/// A file in the archive.
struct Member {
    digest: Digest,
    bytes: u64,
    /// The content of a small file that may be JSON.
    document: Option<Vec<u8>>,
    /// The digest of a layer once it is decompressed, if the archive has no OCI layout.
    content_digest: Digest,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    #[serde(default)]
    media_type: String,
    digest: String,
    size: u64,
    annotations: Option<BTreeMap<String, String>>,
}

/// An index of manifests, or the manifest of an image or another artifact.
#[derive(Deserialize)]
struct Manifest {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// One image in Docker's own `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

struct Archive<'a> {
    members: BTreeMap<String, Member>,
    keys: &'a Keys,
    details: Vec<(String, String)>,
    /// The digests that one of the keys has signed.
    signed: BTreeSet<String>,
    /// The digests of the configuration and the layers of each image that the layout has.
    images: BTreeSet<Vec<Digest>>,
    /// The manifests that have been read, each with whether it is or lists an image.
    visited: BTreeMap<String, bool>,
}

/// Checks a tar archive. Returns `None` if it holds no image.
pub fn read(blob: Blob<'_>, keys: &Keys) -> UnpackResult<Option<Images>> {
    let (has_layout, has_docker_list) = look_for_lists(blob)?;
    if !has_layout && !has_docker_list {
        return Ok(None);
    }
    let mut archive = Archive {
        members: read_members(blob, has_layout)?,
        keys,
        details: Vec::new(),
        signed: BTreeSet::new(),
        images: BTreeSet::new(),
        visited: BTreeMap::new(),
    };
    let are_signed = has_layout && archive.check_layout()?;
    if has_docker_list {
        archive.check_docker_list(has_layout)?;
    }
    archive.details.truncate(100);
    Ok(Some(Images {
        details: archive.details,
        are_signed,
    }))
}

fn damaged(cause: impl std::fmt::Display) -> Failure {
    unsound("image archive", cause)
}

/// Returns a member's name as the tools that load an image take it.
fn member_name(entry: &tar::Entry<'_, impl Read>) -> String {
    let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
    Vec::from_iter(name.split('/').filter(|part| !["", "."].contains(part))).join("/")
}

/// Returns whether the archive has an OCI layout, and whether it has Docker's list of images.
fn look_for_lists(blob: Blob<'_>) -> UnpackResult<(bool, bool)> {
    let (mut has_layout, mut has_docker_list) = (false, false);
    let mut archive = tar::Archive::new(blob.open()?);
    archive.set_ignore_zeros(true);
    for entry in archive.entries_with_seek().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        match member_name(&entry).as_str() {
            "oci-layout" => has_layout = true,
            "manifest.json" => {
                let listed =
                    serde_json::from_reader::<_, Vec<Value>>(entry.take(MAX_DOCUMENT_BYTES));
                has_docker_list |= listed.is_ok_and(|images| images.iter().any(has_layers));
            }
            _ => {}
        }
    }
    Ok((has_layout, has_docker_list))
}

/// Go's JSON reader, which Docker uses, ignores the case of a key.
fn has_layers(image: &Value) -> bool {
    let mut keys = image
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.keys());
    keys.any(|key| key.eq_ignore_ascii_case("layers"))
}

fn read_members(blob: Blob<'_>, has_layout: bool) -> UnpackResult<BTreeMap<String, Member>> {
    let mut members = BTreeMap::new();
    let mut archive = tar::Archive::new(blob.open()?);
    archive.set_ignore_zeros(true);
    for entry in archive.entries().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let name = member_name(&entry);
        let kind = entry.header().entry_type();
        // A loader would follow a link, and find a file that was checked under another name.
        let is_old_layer_link = !has_layout && name.ends_with("/layer.tar");
        if (kind.is_symlink() || kind.is_hard_link()) && !is_old_layer_link {
            return Err(damaged(format_args!("{} is a link", text::clipped(&name))));
        }
        let member = match entry.link_name_bytes() {
            Some(target) => {
                let target = String::from_utf8_lossy(&target);
                match members.get(target.trim_start_matches("../")) {
                    Some(Member {
                        digest,
                        bytes,
                        content_digest,
                        ..
                    }) => Member {
                        digest: *digest,
                        bytes: *bytes,
                        document: None,
                        content_digest: *content_digest,
                    },
                    None => continue,
                }
            }
            None if kind.is_dir() => continue,
            None => read_member(entry, has_layout)?,
        };
        if members.insert(name.clone(), member).is_some() {
            return Err(damaged(format_args!(
                "it has {} twice",
                text::clipped(&name)
            )));
        }
    }
    Ok(members)
}

fn read_member(mut entry: tar::Entry<'_, impl Read>, has_layout: bool) -> UnpackResult<Member> {
    let mut start = Vec::new();
    entry
        .by_ref()
        .take(MAX_DOCUMENT_BYTES)
        .read_to_end(&mut start)
        .map_err(unreadable)?;
    let mut content = start.as_slice().chain(entry);
    let task = Task::unwatched();
    let (digest, bytes, content_digest) = if !has_layout && start.starts_with(b"\x1f\x8b") {
        let mut decoder = flate2::write::MultiGzDecoder::new(HashingWriter::default());
        let hashed = Digest::copy_and_hash(&mut content, &mut decoder, &task);
        let (digest, bytes) =
            hashed.map_err(|_| damaged("one of its layers cannot be decompressed"))?;
        (
            digest,
            bytes,
            decoder.finish().map_err(unreadable)?.0.finish(),
        )
    } else {
        let (digest, bytes) = Digest::copy_and_hash(&mut content, &mut io::sink(), &task)?;
        (digest, bytes, digest)
    };
    let may_be_json =
        matches!(start.trim_ascii_start(), [b'{' | b'[', ..]) && bytes <= MAX_DOCUMENT_BYTES;
    Ok(Member {
        digest,
        bytes,
        document: Some(start).filter(|_| may_be_json),
        content_digest,
    })
}

#[derive(Default)]
struct HashingWriter(icelock_base::Hasher);

impl io::Write for HashingWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Archive<'_> {
    /// Checks every blob and every manifest. Returns whether each image in the index is signed.
    fn check_layout(&mut self) -> UnpackResult<bool> {
        for (name, member) in &self.members {
            if name.starts_with("blobs/")
                && *name != format!("blobs/sha256/{}", member.digest.hex())
            {
                return Err(damaged(format_args!(
                    "{name} does not have the SHA-256 in its name, but {}",
                    member.digest.short()
                )));
            }
        }
        let index: Manifest = self.parse("index.json")?;
        let mut roots = Vec::new();
        for descriptor in index.manifests.unwrap_or_default() {
            if self.check_manifest(&descriptor, 0)? {
                let name = descriptor
                    .annotation("io.containerd.image.name")
                    .or(descriptor.annotation("org.opencontainers.image.ref.name"));
                let value = format!(
                    "{} {}",
                    text::clipped(name.unwrap_or_default()),
                    descriptor.digest
                );
                self.details
                    .insert(roots.len(), ("image".to_owned(), value.trim().to_owned()));
                roots.push(descriptor.digest);
            }
        }
        if roots.is_empty() {
            return Err(damaged("its index lists no image"));
        }
        Ok(roots.iter().all(|root| self.signed.contains(root)))
    }

    /// Checks that everything which a manifest names is there. Returns whether it is or lists
    /// something other than signatures.
    fn check_manifest(&mut self, descriptor: &Descriptor, depth: u8) -> UnpackResult<bool> {
        if let Some(is_image) = self.visited.get(&descriptor.digest) {
            return Ok(*is_image);
        }
        self.blob(descriptor)?;
        let manifest: Manifest = self.parse(&descriptor.path())?;
        let is_image = match manifest {
            Manifest {
                manifests: Some(listed),
                config: None,
                layers: None,
            } if depth < MAX_DEPTH => {
                // An image for several platforms is often saved for only one of them.
                let mut has_any = false;
                for child in listed {
                    if self.members.contains_key(&child.path()) {
                        self.check_manifest(&child, depth + 1)?;
                        has_any = true;
                    }
                }
                if !has_any {
                    return Err(damaged(format_args!(
                        "it has none of the images that {} lists",
                        descriptor.digest
                    )));
                }
                true
            }
            Manifest {
                manifests: None,
                config: Some(config),
                layers,
            } => self.check_image(&config, &layers.unwrap_or_default())?,
            _ => {
                return Err(damaged(format_args!(
                    "{} is neither an index nor an image's manifest",
                    descriptor.digest
                )));
            }
        };
        self.visited.insert(descriptor.digest.clone(), is_image);
        Ok(is_image)
    }

    /// Returns false if the layers are only signatures and attestations, which no runtime runs.
    fn check_image(&mut self, config: &Descriptor, layers: &[Descriptor]) -> UnpackResult<bool> {
        let mut digests = vec![self.blob(config)?.digest];
        let mut is_image = layers.is_empty();
        for layer in layers {
            let member = self.blob(layer)?;
            digests.push(member.digest);
            let Some(document) = member
                .document
                .as_ref()
                .filter(|_| layer.media_type.ends_with("+json"))
            else {
                is_image = true;
                continue;
            };
            let signed = match layer.annotation("dev.cosignproject.cosign/signature") {
                Some(signature) => self.keys.image_in_payload(document, signature),
                None => self.keys.image_in_bundle(document),
            };
            self.signed.extend(signed);
        }
        if is_image {
            self.images.insert(digests);
            self.describe(&config.path(), layers.len());
        }
        Ok(is_image)
    }

    /// Docker loads what its own list names, so beside a layout that must be one of the layout's
    /// images. Without a layout, an image's configuration has the only digests of its layers.
    fn check_docker_list(&mut self, has_layout: bool) -> UnpackResult {
        for image in self.parse::<Vec<DockerImage>>("manifest.json")? {
            let members = std::iter::once(&image.config)
                .chain(&image.layers)
                .map(|name| self.member(name));
            let members = members.collect::<UnpackResult<Vec<_>>>()?;
            if has_layout {
                if !self
                    .images
                    .contains(&Vec::from_iter(members.iter().map(|member| member.digest)))
                {
                    return Err(damaged(
                        "its manifest.json lists an image that its index.json does not",
                    ));
                }
                continue;
            }
            let id = members[0].digest;
            if !image.config.contains(&id.hex()) {
                return Err(damaged(format_args!(
                    "{} does not have the SHA-256 in its name",
                    text::clipped(&image.config)
                )));
            }
            let found = Vec::from_iter(
                members[1..]
                    .iter()
                    .map(|layer| format!("sha256:{}", layer.content_digest.hex())),
            );
            if self.parse::<Value>(&image.config)?["rootfs"]["diff_ids"] != Value::from(found) {
                return Err(damaged(
                    "its layers do not have the digests that the image's configuration states",
                ));
            }
            let tags = text::clipped(&image.repo_tags.unwrap_or_default().join(" "));
            self.details.push((
                "image".to_owned(),
                format!("{tags} sha256:{}", id.hex()).trim().to_owned(),
            ));
            self.describe(&image.config, image.layers.len());
        }
        Ok(())
    }

    /// Notes what an image would run, and as whom.
    fn describe(&mut self, config: &str, layers: usize) {
        let config = self.parse::<Value>(config).unwrap_or_default();
        let text_of = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let run = &config["config"];
        let words = [&run["Entrypoint"], &run["Cmd"]]
            .into_iter()
            .filter_map(Value::as_array)
            .flatten();
        let user = Some(text_of(&run["User"])).filter(|user| !user.is_empty());
        for (name, value) in [
            (
                "platform",
                format!(
                    "{}/{}",
                    text_of(&config["os"]),
                    text_of(&config["architecture"])
                ),
            ),
            ("layers", layers.to_string()),
            ("runs", Vec::from_iter(words.map(text_of)).join(" ")),
            ("runs as", user.unwrap_or_else(|| "root".to_owned())),
        ] {
            if !["", "/"].contains(&value.as_str()) {
                self.details.push((name.to_owned(), text::clipped(&value)));
            }
        }
    }

    fn blob(&self, descriptor: &Descriptor) -> UnpackResult<&Member> {
        let member = self.member(&descriptor.path())?;
        if member.bytes != descriptor.size {
            return Err(damaged(format_args!(
                "{} has another size than its manifest states",
                descriptor.digest
            )));
        }
        Ok(member)
    }

    fn member(&self, name: &str) -> UnpackResult<&Member> {
        self.members.get(name).ok_or_else(|| {
            damaged(format_args!(
                "it lacks {}",
                name.chars().take(100).collect::<String>()
            ))
        })
    }

    fn parse<T: DeserializeOwned>(&self, name: &str) -> UnpackResult<T> {
        let document = self.member(name)?.document.as_deref().unwrap_or_default();
        serde_json::from_slice(document).map_err(|cause| {
            damaged(format_args!(
                "{name} cannot be read: {}",
                text::clipped(&cause.to_string())
            ))
        })
    }
}

impl Descriptor {
    fn path(&self) -> String {
        format!("blobs/{}", self.digest.replacen(':', "/", 1))
    }

    fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(name).map(String::as_str)
    }
}
