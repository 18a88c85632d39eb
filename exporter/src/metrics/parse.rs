use icelock_base::{Error, Result, text};
use icelock_site::yaml::Node;
use icelock_site::{Site, Source};

use super::{Aggregate, Dimension, Disclosure, Grain, Join, Metric, MetricFile, RowFilter};

const KEYS: [&str; 11] = [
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
];

impl MetricFile {
    pub(super) fn parse(source: &Source, site: &Site) -> Result<Self> {
        let root = Node::parse(source)?;
        if let Some(format) = root.get("format") {
            icelock_base::refuse_newer(&source.name, format.whole_number()?.cast_signed(), 1)?;
        }
        root.require_known_keys(&[&KEYS])?;
        let (label, duration) = (root.require("label")?, |node: &Node| {
            humantime::parse_duration(node.text()?)
                .map_err(|_| node.error("this is not a length of time").hint("write it like 36h or 7d"))
        });
        let mut file = Self {
            source: source.clone(),
            name: root.require("name")?.text()?.to_owned(),
            table: parsed(root.require("table")?)?,
            label: site.labels.parse(label.text()?).map_err(|error| error.at(label.place()))?,
            stale_after: root.get("stale_after").map(duration).transpose()?,
            disclosure: Disclosure::parse(root.get("disclosure"))?,
            joins: root.list_of("joins")?.iter().map(join).collect::<Result<_>>()?,
            row_filters: root.list_of("row_filters")?.iter().map(row_filter).collect::<Result<_>>()?,
            is_tightened: false,
            dimensions: Vec::new(),
            metrics: Vec::new(),
        };
        if let Some(twice) =
            file.joins.iter().find(|join| file.joins.iter().filter(|other| other.name == join.name).count() > 1)
        {
            return Err(
                Error::invalid(format!("{}: the name {} is used twice", twice.place, twice.name)).hint("rename one")
            );
        }
        root.list_of("dimensions")?.iter().try_for_each(|node| file.add_dimension(node, site))?;
        let metrics = root.require("metrics")?.list()?;
        metrics.iter().try_for_each(|node| file.add_metric(node, site))?;
        for (place, node) in metrics.iter().enumerate() {
            if file.metrics[place].agg == Aggregate::Ratio {
                file.metrics[place].parts =
                    vec![file.part(node.require("numerator")?)?, file.part(node.require("denominator")?)?];
            }
        }
        Ok(file)
    }

    /// One with several `grains` stands for one dimension for each, named like `departed.month`.
    fn add_dimension(&mut self, node: &Node, site: &Site) -> Result<()> {
        node.require_known_keys(&[
            &["name", "description", "expr", "label", "join"],
            if node.get("grains").is_some() { &["grains"] } else { &["grain"] },
        ])?;
        let name = node.require("name")?.text()?;
        let dimension = Dimension {
            name: name.to_owned(),
            description: owned(node, "description")?,
            expr: owned(node, "expr")?.unwrap_or(name.to_owned()),
            grain: node.get("grain").map(parsed).transpose()?,
            join: owned(node, "join")?,
            label: label(node, site)?,
            place: node.place(),
        };
        if let Some(unknown) = dimension.join.as_ref().filter(|_| self.join_of(&dimension).is_none()) {
            let known = self.joins.iter().map(|join| join.name.as_str());
            return Err(node.error(format!("no join {unknown:?} is declared")).hint(text::suggest(unknown, known)));
        }
        let grains = node.list_of("grains")?.iter().map(parsed).collect::<Result<Vec<Grain>>>()?;
        let at_grain =
            |grain: &Grain| Dimension { name: format!("{name}.{grain}"), grain: Some(*grain), ..dimension.clone() };
        for one in grains.iter().map(at_grain).chain(grains.is_empty().then(|| dimension.clone())) {
            self.require_new(&one.name, node)?;
            self.dimensions.push(one);
        }
        Ok(())
    }

    fn add_metric(&mut self, node: &Node, site: &Site) -> Result<()> {
        let agg = parsed(node.require("agg")?)
            .map_err(|error| error.hint("use one of those: others can show a single record"))?;
        node.require_known_keys(&[
            &["name", "description", "agg", "label"],
            if agg == Aggregate::Ratio { &["numerator", "denominator"] } else { &["expr", "filter"] },
        ])?;
        if ![Aggregate::Count, Aggregate::Ratio].contains(&agg) {
            node.require("expr")?;
        }
        let name = node.require("name")?.text()?;
        self.require_new(name, node)?;
        self.metrics.push(Metric {
            name: name.to_owned(),
            description: owned(node, "description")?,
            agg,
            expr: owned(node, "expr")?,
            filter: owned(node, "filter")?,
            parts: Vec::new(),
            label: label(node, site)?,
            place: node.place(),
        });
        Ok(())
    }

    fn part(&self, node: &Node) -> Result<Metric> {
        let (name, plain) = (node.text()?, || {
            self.metrics.iter().filter(|metric| ![Aggregate::Ratio, Aggregate::Average].contains(&metric.agg))
        });
        plain().find(|metric| metric.name == name).cloned().ok_or_else(|| {
            node.error(format!("{name:?} is not a count or a sum of this file"))
                .hint(text::suggest(name, plain().map(|metric| metric.name.as_str())))
        })
    }

    /// Names head the released columns, and stand in `--by` and `--where`.
    fn require_new(&self, name: &str, node: &Node) -> Result<()> {
        if name.trim() != name || !name.starts_with(char::is_alphanumeric) || name.contains([',', '=', '<', '>', '!']) {
            return Err(node
                .error(format!("{name:?} cannot be a name"))
                .hint("begin with a letter or digit, and leave out , = < > and !"));
        }
        let mut taken = self
            .dimensions
            .iter()
            .map(|dimension| &dimension.name)
            .chain(self.metrics.iter().map(|metric| &metric.name));
        if taken.any(|other| other.to_lowercase() == name.to_lowercase()) {
            return Err(node.error(format!("the name {name} is used twice")).hint("rename one"));
        }
        Ok(())
    }
}

fn join(node: &Node) -> Result<Join> {
    node.require_known_keys(&[&["name", "table", "on"]])?;
    let on = node.require("on")?;
    if on.entries().is_empty() {
        return Err(on.error("this pairs no columns").hint("write it like {own_column: their_column}"));
    }
    let pair = |(own, theirs): &(Node, Node)| Ok([own.text()?.to_owned(), theirs.text()?.to_owned()]);
    Ok(Join {
        name: node.require("name")?.text()?.to_owned(),
        table: parsed(node.require("table")?)?,
        on: on.entries().iter().map(pair).collect::<Result<_>>()?,
        place: node.place(),
    })
}

/// A misspelt name would leave someone unfiltered.
pub(super) fn require_known_names(source: &Source, site: &Site) -> Result<()> {
    let people = Vec::from_iter(site.people.keys());
    let destinations = Vec::from_iter(site.destinations.keys());
    for filter in Node::parse(source)?.list_of("row_filters")? {
        for (key, known) in [("people", &people), ("destinations", &destinations)] {
            for node in filter.list_of(key)? {
                let name = node.text()?;
                if known.iter().all(|known| *known != name) {
                    return Err(node
                        .error(format!("{name:?} is not among the site's {key}"))
                        .hint(text::suggest(name, known.iter().map(|known| known.as_str()))));
                }
            }
        }
    }
    Ok(())
}

fn row_filter(node: &Node) -> Result<RowFilter> {
    node.require_known_keys(&[&["people", "destinations", "where"]])?;
    let names =
        |key: &str| node.list_of(key)?.iter().map(|name| Ok(name.text()?.to_owned())).collect::<Result<Vec<_>>>();
    let people = names("people")?;
    let destinations = names("destinations")?;
    if people.is_empty() && destinations.is_empty() {
        return Err(node.error("this row filter is for no one").hint("list `people` or `destinations`"));
    }
    Ok(RowFilter { people, destinations, condition: node.require("where")?.text()?.to_owned(), place: node.place() })
}

fn label(node: &Node, site: &Site) -> Result<Option<String>> {
    let parse = |node: &Node| {
        site.labels.parse(node.text()?).map(|label| label.to_string()).map_err(|error| error.at(node.place()))
    };
    node.get("label").map(parse).transpose()
}

fn owned(node: &Node, key: &str) -> Result<Option<String>> {
    Ok(node.text_of(key)?.map(str::to_owned))
}

fn parsed<T: std::str::FromStr<Err = Error>>(node: &Node) -> Result<T> {
    node.text()?.parse().map_err(|error: Error| error.at(node.place()))
}
