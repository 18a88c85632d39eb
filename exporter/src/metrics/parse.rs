//! Reading a metric file from its YAML.

use std::str::FromStr;
use std::time::Duration;

use icelock_base::{Error, Result, text};
use icelock_site::yaml::Node;
use icelock_site::{Site, Source};
use icelock_trust::{Label, Role};

use super::disclosure::parse_number;
use super::{
    Aggregate, Dimension, Disclosure, Grain, Join, Metric, MetricFile, RowFilter, SavedReport,
};

/// The newest version of the format that this icelock reads.
const FORMAT: i64 = 1;

const TOP_LEVEL_KEYS: [&str; 12] = [
    "format",
    "name",
    "description",
    "table",
    "label",
    "stale_after",
    "disclosure",
    "joins",
    "row_filters",
    "dimensions",
    "metrics",
    "reports",
];

impl MetricFile {
    pub(super) fn parse(source: &Source, site: &Site) -> Result<Self> {
        let root = Node::parse(source)?;
        if let Some(format) = root.get("format") {
            icelock_base::refuse_newer(&source.name, format.whole_number()?.cast_signed(), FORMAT)?;
        }
        root.require_known_keys(&[&TOP_LEVEL_KEYS])?;

        let label = root.require("label")?;
        let mut file = Self {
            source: source.clone(),
            name: root.require("name")?.text()?.to_owned(),
            table: parse_text(root.require("table")?)?,
            label: parse_label(label, site)?,
            stale_after: parse_optional(&root, "stale_after", parse_duration)?,
            disclosure: Disclosure::parse(root.get("disclosure"))?,
            joins: root
                .list_of("joins")?
                .iter()
                .map(parse_join)
                .collect::<Result<_>>()?,
            row_filters: root
                .list_of("row_filters")?
                .iter()
                .map(parse_row_filter)
                .collect::<Result<_>>()?,
            is_tightened: false,
            dimensions: Vec::new(),
            metrics: Vec::new(),
            reports: Vec::new(),
        };
        require_unique_join_names(&file.joins)?;

        for node in root.list_of("dimensions")? {
            file.add_dimension(node, site)?;
        }
        let metric_nodes = root.require("metrics")?.list()?;
        for node in metric_nodes {
            file.add_metric(node, site)?;
        }

        // A ratio may name metrics that are declared after it, so its parts are looked up last.
        for (index, node) in metric_nodes.iter().enumerate() {
            if file.metrics[index].agg == Aggregate::Ratio {
                let numerator = file.find_ratio_part(node.require("numerator")?)?;
                let denominator = file.find_ratio_part(node.require("denominator")?)?;
                file.metrics[index].parts = vec![numerator, denominator];
            }
        }
        for node in root.list_of("reports")? {
            file.reports.push(SavedReport::parse(node, &file)?);
        }
        Ok(file)
    }

    /// Adds a dimension. One that lists `grains` becomes a dimension for each grain, named like
    /// `departed.month`.
    fn add_dimension(&mut self, node: &Node, site: &Site) -> Result<()> {
        let grain_key = if node.get("grains").is_some() {
            "grains"
        } else {
            "grain"
        };
        node.require_known_keys(&[
            &["name", "description", "expr", "label", "join"],
            &[grain_key],
        ])?;

        let name = node.require("name")?.text()?;
        let dimension = Dimension {
            name: name.to_owned(),
            description: optional_text(node, "description")?,
            expr: optional_text(node, "expr")?.unwrap_or(name.to_owned()),
            grain: parse_optional(node, "grain", parse_text::<Grain>)?,
            join: optional_text(node, "join")?,
            label: optional_label(node, site)?,
            place: node.place(),
        };
        if let Some(join_name) = &dimension.join
            && self.join_of(&dimension).is_none()
        {
            let known = self.joins.iter().map(|join| join.name.as_str());
            return Err(node
                .error(format!("no join {join_name:?} is declared"))
                .hint(text::suggest(join_name, known)));
        }

        let grains = node
            .list_of("grains")?
            .iter()
            .map(parse_text)
            .collect::<Result<Vec<Grain>>>()?;
        if grains.is_empty() {
            self.require_usable_name(name, node)?;
            self.dimensions.push(dimension);
            return Ok(());
        }
        for grain in grains {
            let name = format!("{name}.{grain}");
            self.require_usable_name(&name, node)?;
            self.dimensions.push(Dimension {
                name,
                grain: Some(grain),
                ..dimension.clone()
            });
        }
        Ok(())
    }

    /// Adds a metric. A ratio does not get its parts yet.
    fn add_metric(&mut self, node: &Node, site: &Site) -> Result<()> {
        let agg: Aggregate = parse_text(node.require("agg")?)
            .map_err(|error| error.hint("use one of those: others can show a single record"))?;

        let further_keys: &[&str] = match agg {
            Aggregate::Ratio => &["numerator", "denominator"],
            Aggregate::Percentile => &["expr", "filter", "percent"],
            _ => &["expr", "filter"],
        };
        node.require_known_keys(&[&["name", "description", "agg", "label"], further_keys])?;
        if !matches!(agg, Aggregate::Count | Aggregate::Ratio) {
            node.require("expr")?;
        }
        let mut percent = None;
        if agg == Aggregate::Percentile {
            node.require("percent")?;
            percent = parse_number(node, "percent", 1..=99)?;
        }

        let name = node.require("name")?.text()?;
        self.require_usable_name(name, node)?;
        self.metrics.push(Metric {
            name: name.to_owned(),
            description: optional_text(node, "description")?,
            agg,
            expr: optional_text(node, "expr")?,
            filter: optional_text(node, "filter")?,
            percent,
            parts: Vec::new(),
            label: optional_label(node, site)?,
            place: node.place(),
        });
        Ok(())
    }

    /// Finds the metric that a ratio names as its numerator or its denominator.
    fn find_ratio_part(&self, node: &Node) -> Result<Metric> {
        let name = node.text()?;
        let counts_and_sums = || {
            self.metrics
                .iter()
                .filter(|metric| metric.agg.is_count_or_sum())
        };

        counts_and_sums()
            .find(|metric| metric.name == name)
            .cloned()
            .ok_or_else(|| {
                node.error(format!("{name:?} is not a count or a sum of this file"))
                    .hint(text::suggest(
                        name,
                        counts_and_sums().map(|metric| metric.name.as_str()),
                    ))
            })
    }

    /// Fails if a name is taken, or could not be used as the heading of a released column and in
    /// `--by` and `--where`.
    fn require_usable_name(&self, name: &str, node: &Node) -> Result<()> {
        if name.trim() != name
            || !name.starts_with(char::is_alphanumeric)
            || name.contains([',', '=', '<', '>', '!'])
        {
            return Err(node
                .error(format!("{name:?} cannot be a name"))
                .hint("begin with a letter or digit, and leave out , = < > and !"));
        }

        let dimension_names = self.dimensions.iter().map(|dimension| &dimension.name);
        let metric_names = self.metrics.iter().map(|metric| &metric.name);
        if dimension_names
            .chain(metric_names)
            .any(|taken| taken.to_lowercase() == name.to_lowercase())
        {
            return Err(node
                .error(format!("the name {name} is used twice"))
                .hint("rename one"));
        }
        Ok(())
    }
}

/// Fails if a row filter or a report names an unknown person or destination. A misspelt name would
/// leave someone unfiltered.
pub(super) fn require_known_names(source: &Source, site: &Site) -> Result<()> {
    let people: Vec<&str> = site.people.keys().map(String::as_str).collect();
    let destinations: Vec<&str> = site.destinations.keys().map(String::as_str).collect();

    let root = Node::parse(source)?;
    let require_known = |node: &Node, what: &str, known: &[&str]| {
        let name = node.text()?;
        if known.contains(&name) {
            return Ok(());
        }
        Err(node
            .error(format!("{name:?} is not among the site's {what}"))
            .hint(text::suggest(name, known.iter().copied())))
    };
    for filter in root.list_of("row_filters")? {
        for (key, known) in [("people", &people), ("destinations", &destinations)] {
            for node in filter.list_of(key)? {
                require_known(node, key, known)?;
            }
        }
    }
    for report in root.list_of("reports")? {
        require_known(
            report.require("destination")?,
            "destinations",
            &destinations,
        )?;
        if let Some(schedule) = report.get("schedule") {
            let analysts = site
                .people
                .iter()
                .filter(|(_, person)| person.is(Role::Analyst));
            let analysts = Vec::from_iter(analysts.map(|(name, _)| name.as_str()));
            require_known(schedule.require("requester")?, "analysts", &analysts)?;
        }
    }
    Ok(())
}

fn require_unique_join_names(joins: &[Join]) -> Result<()> {
    for join in joins {
        let uses = joins.iter().filter(|other| other.name == join.name).count();
        if uses > 1 {
            return Err(Error::invalid(format!(
                "{}: the name {} is used twice",
                join.place, join.name
            ))
            .hint("rename one"));
        }
    }
    Ok(())
}

fn parse_join(node: &Node) -> Result<Join> {
    node.require_known_keys(&[&["name", "table", "on"]])?;
    let pairs = node.require("on")?;
    if pairs.entries().is_empty() {
        return Err(pairs
            .error("this pairs no columns")
            .hint("write it like {own_column: their_column}"));
    }

    let name = node.require("name")?.text()?.to_owned();
    let table = parse_text(node.require("table")?)?;
    let mut on = Vec::new();
    for (key, joined_key) in pairs.entries() {
        on.push([key.text()?.to_owned(), joined_key.text()?.to_owned()]);
    }
    Ok(Join {
        name,
        table,
        on,
        place: node.place(),
    })
}

fn parse_row_filter(node: &Node) -> Result<RowFilter> {
    node.require_known_keys(&[&["people", "destinations", "where"]])?;
    let people = text_list(node, "people")?;
    let destinations = text_list(node, "destinations")?;
    if people.is_empty() && destinations.is_empty() {
        return Err(node
            .error("this row filter is for no one")
            .hint("list `people` or `destinations`"));
    }
    Ok(RowFilter {
        people,
        destinations,
        condition: node.require("where")?.text()?.to_owned(),
        place: node.place(),
    })
}

pub(super) fn parse_duration(node: &Node) -> Result<Duration> {
    humantime::parse_duration(node.text()?).map_err(|cause| {
        node.error("this is not a length of time")
            .hint("write it like 36h or 7d")
            .caused_by(cause)
    })
}

fn parse_label(node: &Node, site: &Site) -> Result<Label> {
    site.labels
        .parse(node.text()?)
        .map_err(|error| error.at(node.place()))
}

/// Parses a node's text, and names the node's place in any error.
fn parse_text<T: FromStr<Err = Error>>(node: &Node) -> Result<T> {
    node.text()?
        .parse()
        .map_err(|error: Error| error.at(node.place()))
}

/// Parses the value under a key, if there is one.
fn parse_optional<T>(
    node: &Node,
    key: &str,
    parse: impl FnOnce(&Node) -> Result<T>,
) -> Result<Option<T>> {
    let Some(value) = node.get(key) else {
        return Ok(None);
    };
    Ok(Some(parse(value)?))
}

/// Returns the `label` of a dimension or a metric, in its canonical spelling.
fn optional_label(node: &Node, site: &Site) -> Result<Option<String>> {
    let label = parse_optional(node, "label", |value| parse_label(value, site))?;
    Ok(label.map(|label| label.to_string()))
}

pub(super) fn optional_text(node: &Node, key: &str) -> Result<Option<String>> {
    Ok(node.text_of(key)?.map(str::to_owned))
}

fn text_list(node: &Node, key: &str) -> Result<Vec<String>> {
    node.list_of(key)?
        .iter()
        .map(|item| item.text().map(str::to_owned))
        .collect()
}
