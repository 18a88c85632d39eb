//! Reads records of vulnerabilities in the OSV format, and finds those that apply to components.

use std::cmp::Ordering;
use std::collections::HashMap;

use chrono::{DateTime, Utc};
use icelock_base::text;
use packageurl::PackageUrl;
use serde::Deserialize;
use serde_json::Value;

use super::versions::Scheme;
use crate::examine::blob::unsound;
use crate::examine::facts::{Advisories, Component, Facts, Vulnerability};
use crate::unpack::UnpackResult;

/// The components to look up, by their ecosystem and their name in it.
pub struct Lookup<'a>(HashMap<(&'static str, String), Vec<Package<'a>>>);

/// A component as OSV knows it.
struct Package<'a> {
    component: &'a Component,
    ecosystem: &'static str,
    name: String,
    version: String,
    /// The release of the Linux distribution that it belongs to, such as `12`.
    release: Option<String>,
}

#[derive(Deserialize)]
struct Record {
    id: String,
    modified: DateTime<Utc>,
    withdrawn: Option<String>,
    aliases: Option<Vec<String>>,
    summary: Option<String>,
    details: Option<String>,
    affected: Option<Vec<Affected>>,
    #[serde(default)]
    database_specific: Value,
}

#[derive(Deserialize)]
struct Affected {
    package: Option<AffectedPackage>,
    ranges: Option<Vec<Range>>,
    versions: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct AffectedPackage {
    ecosystem: String,
    name: String,
}

#[derive(Deserialize)]
struct Range {
    #[serde(rename = "type")]
    kind: String,
    events: Vec<Event>,
}

#[derive(Deserialize)]
struct Event {
    introduced: Option<String>,
    fixed: Option<String>,
    last_affected: Option<String>,
}

/// Adds the records in a text to the facts. Returns false if it is neither one record nor a list
/// of them.
pub fn read(content: &str, lookup: &Lookup<'_>, facts: &mut Facts) -> UnpackResult<bool> {
    let content = content.trim_start();
    if !content.contains("\"id\"") || !content.contains("\"modified\"") {
        return Ok(false);
    }
    let records = match content.as_bytes().first() {
        Some(b'{') => serde_json::from_str(content).map(|record| vec![record]),
        Some(b'[') => serde_json::from_str::<Vec<Record>>(content),
        _ => return Ok(false),
    };
    for record in
        records.map_err(|cause| unsound("OSV record", text::clipped(&cause.to_string())))?
    {
        let summary = &mut facts.advisories;
        summary.records += 1;
        summary.newest = summary.newest.max(Some(record.modified));
        for affected in record.affected.iter().flatten() {
            let Some(named) = &affected.package else {
                continue;
            };
            let ecosystem = named.ecosystem.split(':').next().unwrap_or_default();
            summary.ecosystems.insert(text::clipped(ecosystem));
            if record.withdrawn.is_none() {
                let packages = lookup
                    .packages(ecosystem, &named.name)
                    .filter(|package| package.is_in(&named.ecosystem));
                facts
                    .vulnerabilities
                    .extend(packages.filter_map(|package| record.apply(affected, package)));
            }
        }
    }
    Ok(true)
}

impl Advisories {
    /// Returns whether there are records for the ecosystem that a component's package URL names.
    pub fn covers(&self, component: &Component) -> bool {
        Package::of(component).is_some_and(|package| self.ecosystems.contains(package.ecosystem))
    }
}

impl<'a> Lookup<'a> {
    pub fn new(components: &'a [Component]) -> Self {
        let mut packages = HashMap::<_, Vec<_>>::new();
        for package in components.iter().filter_map(Package::of) {
            let key = (
                package.ecosystem,
                normal_name(package.ecosystem, &package.name),
            );
            packages.entry(key).or_default().push(package);
        }
        Self(packages)
    }

    fn packages<'s>(
        &'s self,
        ecosystem: &'s str,
        name: &str,
    ) -> impl Iterator<Item = &'s Package<'a>> + use<'s, 'a> {
        let packages: &'s HashMap<(&'s str, String), _> = &self.0;
        packages
            .get(&(ecosystem, normal_name(ecosystem, name)))
            .into_iter()
            .flatten()
    }
}

fn normal_name(ecosystem: &str, name: &str) -> String {
    match ecosystem {
        "PyPI" => name.to_lowercase().replace(['_', '.'], "-"),
        _ => name.to_lowercase(),
    }
}

impl<'a> Package<'a> {
    fn of(component: &'a Component) -> Option<Self> {
        let url: PackageUrl<'_> = component.purl.as_ref()?.parse().ok()?;
        let ecosystem = match (url.ty(), url.namespace()) {
            ("cargo", _) => "crates.io",
            ("pypi", _) => "PyPI",
            ("npm", _) => "npm",
            ("golang", _) => "Go",
            ("maven", _) => "Maven",
            ("gem", _) => "RubyGems",
            ("nuget", _) => "NuGet",
            ("composer", _) => "Packagist",
            ("hex", _) => "Hex",
            ("pub", _) => "Pub",
            ("cran", _) => "CRAN",
            ("deb", Some("debian")) => "Debian",
            ("deb", Some("ubuntu")) => "Ubuntu",
            ("apk", Some("alpine")) => "Alpine",
            _ => return None,
        };
        let mut version = url.version().unwrap_or(&component.version);
        let name = match (url.ty(), url.namespace()) {
            // A distribution's records name the source package.
            ("deb" | "apk", _) => {
                let source = url
                    .qualifiers()
                    .get("upstream")
                    .map_or(url.name(), AsRef::as_ref);
                let (name, source_version) = source.split_once('@').unwrap_or((source, version));
                version = source_version;
                name.to_owned()
            }
            ("maven", Some(group)) => format!("{group}:{}", url.name()),
            (_, Some(namespace)) => format!("{namespace}/{}", url.name()),
            (_, None) => url.name().to_owned(),
        };
        let distribution = url.qualifiers().get("distro");
        let release = distribution.and_then(|name| name.rsplit('-').next());
        Some(Self {
            component,
            ecosystem,
            name,
            version: version.to_owned(),
            release: release
                .filter(|release| release.starts_with(|c: char| c.is_ascii_digit()))
                .map(str::to_owned),
        })
    }

    /// Returns whether an ecosystem such as `Debian:12` is that of the package's release. A package
    /// of an unknown release may be in any.
    fn is_in(&self, ecosystem: &str) -> bool {
        let (Some(release), Some((_, suffix))) = (&self.release, ecosystem.split_once(':')) else {
            return true;
        };
        suffix.split(':').any(|part| {
            let rest = release.strip_prefix(part.trim_start_matches('v'));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        })
    }
}

impl Record {
    /// Returns the vulnerability, unless the package's version is known not to have it.
    fn apply(&self, affected: &Affected, package: &Package<'_>) -> Option<Vulnerability> {
        let listed = affected.versions.as_deref().unwrap_or_default();
        let mut is_certain = listed.contains(&package.version);
        let mut is_possible = false;
        let mut fixed_in = None;
        for range in affected.ranges.iter().flatten() {
            let scheme = match range.kind.as_str() {
                "SEMVER" => Some(Scheme::Semver),
                "ECOSYSTEM" => Scheme::of(package.ecosystem),
                _ => continue,
            };
            match scheme.and_then(|scheme| range.contains(scheme, &package.version)) {
                Some(true) => {
                    is_certain = true;
                    fixed_in = scheme.and_then(|scheme| range.next_fix(scheme, &package.version));
                }
                Some(false) => {}
                // Where icelock knows no order of versions, OSV's own list of them stands for the
                // range.
                None => is_possible |= scheme.is_some() || listed.is_empty(),
            }
        }
        if !is_certain && !is_possible {
            return None;
        }
        let summary = self.summary.as_ref().or(self.details.as_ref());
        Some(Vulnerability {
            component: package.component.name.clone(),
            version: package.component.version.clone(),
            id: text::clipped(&self.id),
            aliases: self
                .aliases
                .iter()
                .flatten()
                .take(5)
                .map(|alias| text::clipped(alias))
                .collect(),
            summary: summary
                .map_or("", String::as_str)
                .chars()
                .take(200)
                .collect(),
            severity: self.database_specific["severity"]
                .as_str()
                .map(|level| text::clipped(level).to_lowercase()),
            fixed_in,
            is_certain,
        })
    }
}

impl Range {
    /// A version is in the range if it is not before some `introduced`, and no end of the range lies
    /// between the two. The events may be in any order. Returns `None` if a version cannot be read.
    fn contains(&self, scheme: Scheme, version: &str) -> Option<bool> {
        let compare = |start: &str, other: &str| match start {
            "0" => Some(Ordering::Less),
            _ => scheme.compare(start, other),
        };
        for start in self
            .events
            .iter()
            .filter_map(|event| event.introduced.as_deref())
        {
            let mut is_affected = compare(start, version)?.is_le();
            for event in &self.events {
                if let Some(fixed) = &event.fixed {
                    is_affected &=
                        compare(start, fixed)?.is_ge() || scheme.compare(version, fixed)?.is_lt();
                }
                if let Some(last) = &event.last_affected {
                    is_affected &=
                        compare(start, last)?.is_gt() || scheme.compare(version, last)?.is_le();
                }
            }
            if is_affected {
                return Some(true);
            }
        }
        Some(false)
    }

    fn next_fix(&self, scheme: Scheme, version: &str) -> Option<String> {
        let fixes = self
            .events
            .iter()
            .filter_map(|event| event.fixed.as_deref());
        let later = fixes.filter(|fix| scheme.compare(fix, version) == Some(Ordering::Greater));
        later
            .min_by(|one, other| scheme.compare(one, other).unwrap_or(Ordering::Equal))
            .map(text::clipped)
    }
}
