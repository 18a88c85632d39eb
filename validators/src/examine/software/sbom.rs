//! Reads the components in a software bill of materials: CycloneDX in JSON or XML, and SPDX 2 in
//! JSON or as tags and values.

use icelock_base::text;
use serde::Deserialize;

use crate::examine::blob::unsound;
use crate::examine::facts::Component;
use crate::unpack::UnpackResult;

/// Returns the components, sorted, or `None` if the text is no bill of materials.
pub fn read(content: &str) -> UnpackResult<Option<Vec<Component>>> {
    let content = content.trim_start();
    let mut components = Vec::new();
    if content.starts_with('{')
        && (content.contains("\"bomFormat\"") || content.contains("\"spdxVersion\""))
    {
        let document: JsonDocument = serde_json::from_str(content).map_err(damaged)?;
        if document.bom_format.as_deref() != Some("CycloneDX") && document.spdx_version.is_none() {
            return Ok(None);
        }
        let subject = document.metadata.and_then(|metadata| metadata.component);
        for entry in subject
            .into_iter()
            .chain(document.components.unwrap_or_default())
        {
            entry.add_to(&mut components);
        }
        components.extend(
            document
                .packages
                .into_iter()
                .flatten()
                .filter_map(SpdxPackage::into_component),
        );
    } else if is_cyclonedx_xml(content) {
        let document: XmlDocument = quick_xml::de::from_str(content).map_err(damaged)?;
        let subject = document.metadata.and_then(|metadata| metadata.component);
        for entry in subject.into_iter().chain(document.components.component) {
            entry.add_to(&mut components);
        }
    } else if content
        .lines()
        .take(20)
        .any(|line| line.starts_with("SPDXVersion:"))
    {
        components = read_tags(content);
    } else {
        return Ok(None);
    }
    components.sort();
    components.dedup();
    Ok(Some(components))
}

fn damaged(cause: impl ToString) -> crate::unpack::Failure {
    unsound("SBOM", text::clipped(&cause.to_string()))
}

fn is_cyclonedx_xml(content: &str) -> bool {
    let start = &content[..content.floor_char_boundary(2048)];
    start.starts_with('<')
        && start.contains("bom")
        && start.contains("http://cyclonedx.org/schema/bom/")
}

/// The parts of both formats' JSON that list components.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct JsonDocument {
    bom_format: Option<String>,
    metadata: Option<Metadata<JsonComponent>>,
    components: Option<Vec<JsonComponent>>,
    spdx_version: Option<String>,
    packages: Option<Vec<SpdxPackage>>,
}

#[derive(Deserialize)]
struct Metadata<C> {
    component: Option<C>,
}

#[derive(Deserialize)]
struct JsonComponent {
    #[serde(rename = "type")]
    kind: Option<String>,
    group: Option<String>,
    name: String,
    version: Option<String>,
    purl: Option<String>,
    licenses: Option<Vec<JsonLicence>>,
    components: Option<Vec<Self>>,
}

#[derive(Deserialize)]
struct JsonLicence {
    license: Option<Licence>,
    expression: Option<String>,
}

#[derive(Deserialize)]
struct Licence {
    id: Option<String>,
    name: Option<String>,
}

impl JsonComponent {
    fn add_to(self, components: &mut Vec<Component>) {
        // A scanner also lists the files in which it found the packages.
        if self.kind.as_deref() != Some("file") {
            let licences = self.licenses.into_iter().flatten().filter_map(|entry| {
                entry.expression.or(entry
                    .license
                    .and_then(|licence| licence.id.or(licence.name)))
            });
            components.push(Component {
                name: match self.group.filter(|group| !group.is_empty()) {
                    Some(group) => format!("{group}/{}", self.name),
                    None => self.name,
                },
                version: self.version.unwrap_or_default(),
                purl: self.purl,
                licence: stated(Vec::from_iter(licences).join(" AND ")),
            });
        }
        for part in self.components.into_iter().flatten() {
            part.add_to(components);
        }
    }
}

#[derive(Deserialize)]
struct XmlDocument {
    metadata: Option<Metadata<XmlComponent>>,
    #[serde(default)]
    components: XmlComponents,
}

#[derive(Deserialize, Default)]
struct XmlComponents {
    #[serde(default)]
    component: Vec<XmlComponent>,
}

#[derive(Deserialize)]
struct XmlComponent {
    #[serde(rename = "@type")]
    kind: Option<String>,
    group: Option<String>,
    name: String,
    version: Option<String>,
    purl: Option<String>,
    #[serde(default)]
    licenses: XmlLicences,
    #[serde(default)]
    components: XmlComponents,
}

#[derive(Deserialize, Default)]
struct XmlLicences {
    #[serde(default)]
    license: Vec<Licence>,
    expression: Option<String>,
}

impl XmlComponent {
    fn add_to(self, components: &mut Vec<Component>) {
        let named = self
            .licenses
            .license
            .into_iter()
            .map(|licence| JsonLicence {
                license: Some(licence),
                expression: None,
            });
        let expression = JsonLicence {
            license: None,
            expression: self.licenses.expression,
        };
        let own = JsonComponent {
            kind: self.kind,
            group: self.group,
            name: self.name,
            version: self.version,
            purl: self.purl,
            licenses: Some(named.chain([expression]).collect()),
            components: None,
        };
        own.add_to(components);
        for part in self.components.component {
            part.add_to(components);
        }
    }
}

#[derive(Deserialize, Default)]
#[serde(rename_all = "camelCase")]
struct SpdxPackage {
    name: String,
    version_info: Option<String>,
    license_concluded: Option<String>,
    license_declared: Option<String>,
    external_refs: Option<Vec<SpdxReference>>,
    primary_package_purpose: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SpdxReference {
    reference_locator: String,
}

impl SpdxPackage {
    fn into_component(self) -> Option<Component> {
        // A scanner also lists the folder that it has scanned.
        if self.primary_package_purpose.as_deref() == Some("FILE") && self.external_refs.is_none() {
            return None;
        }
        let mut locators = self
            .external_refs
            .into_iter()
            .flatten()
            .map(|reference| reference.reference_locator);
        Some(Component {
            name: self.name,
            version: self.version_info.unwrap_or_default(),
            purl: locators.find(|locator| locator.starts_with("pkg:")),
            licence: self
                .license_concluded
                .and_then(stated)
                .or(self.license_declared.and_then(stated)),
        })
    }
}

fn read_tags(content: &str) -> Vec<Component> {
    let mut packages = Vec::<SpdxPackage>::new();
    let mut is_in_text = false;
    for line in content.split(['\r', '\n']) {
        // Free text can run over several lines, and those can look like tags.
        let was_in_text = is_in_text;
        is_in_text = (is_in_text || line.contains("<text>")) && !line.contains("</text>");
        let Some((tag, value)) = line.split_once(':').filter(|_| !was_in_text) else {
            continue;
        };
        let value = value.trim().to_owned();
        match (tag.trim(), packages.last_mut()) {
            ("PackageName", _) => packages.push(SpdxPackage {
                name: value,
                ..SpdxPackage::default()
            }),
            ("PackageVersion", Some(package)) => package.version_info = Some(value),
            ("PackageLicenseConcluded", Some(package)) => package.license_concluded = Some(value),
            ("PackageLicenseDeclared", Some(package)) => package.license_declared = Some(value),
            ("PrimaryPackagePurpose", Some(package)) => {
                package.primary_package_purpose = Some(value)
            }
            ("ExternalRef", Some(package)) => {
                let reference_locator = value.rsplit(' ').next().unwrap_or_default().to_owned();
                package
                    .external_refs
                    .get_or_insert_default()
                    .push(SpdxReference { reference_locator });
            }
            _ => {}
        }
    }
    packages
        .into_iter()
        .filter_map(SpdxPackage::into_component)
        .collect()
}

fn stated(licence: String) -> Option<String> {
    Some(licence).filter(|licence| !["", "NOASSERTION", "NONE"].contains(&licence.as_str()))
}
