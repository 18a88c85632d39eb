//! Metric files: the only questions that may be asked of a table.

use icelock_site::yaml::Node;
use icelock_site::{Site, Source, TableName};
use icelock_trust::{Error, Label, Result, text, word_enum};
use serde::{Deserialize, Serialize};

/// The threshold that UK research enclaves apply by default.
const DEFAULT_MIN_UNITS: u64 = 10;

pub struct Metrics(Vec<MetricFile>);

pub struct MetricFile {
    pub source: Source,
    pub name: String,
    pub table: TableName,
    pub label: Label,
    pub min_units: u64,
    pub dimensions: Vec<Dimension>,
    pub metrics: Vec<Metric>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Dimension {
    pub name: String,
    pub expr: String,
    #[serde(skip)]
    pub(crate) place: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Metric {
    pub name: String,
    pub agg: Aggregate,
    /// `None` counts rows.
    pub expr: Option<String>,
    #[serde(skip)]
    pub(crate) place: String,
}

word_enum! {
    /// None of these shows a single record, as a minimum or a maximum would.
    Aggregate { Count = "count", CountDistinct = "count_distinct", Sum = "sum", Average = "average" }
}

impl Metrics {
    pub fn load(site: &Site) -> Result<Self> {
        let mut files: Vec<MetricFile> = Vec::new();
        for source in &site.metrics {
            let file = MetricFile::parse(source, site)?;
            if let Some(other) = files.iter().find(|other| other.name == file.name) {
                return Err(Error::invalid(format!(
                    "{} and {} are both named {}",
                    other.source.name, source.name, file.name
                ))
                .hint("rename one"));
            }
            files.push(file);
        }
        Ok(Self(files))
    }

    pub(crate) fn files(&self) -> &[MetricFile] {
        &self.0
    }

    /// The one file that declares all these metrics, among those whose label `clearance` covers.
    /// A name may be given as `file.metric`.
    pub(crate) fn find(&self, names: &[String], clearance: &Label) -> Result<(&MetricFile, Vec<Metric>)> {
        let visible = || self.0.iter().filter(|file| clearance.covers(&file.label));
        if let Some(unknown) = names.iter().find(|name| visible().all(|file| file.metric(name).is_none())) {
            let known = visible().flat_map(|file| &file.metrics).map(|metric| metric.name.as_str());
            return Err(Error::refused(format!(
                "no metric {:?} is declared within your clearance",
                text::clipped(unknown)
            ))
            .hint(text::suggest(unknown, known)));
        }
        let mut complete = visible().filter_map(|file| {
            Some((file, names.iter().map(|name| file.metric(name).cloned()).collect::<Option<Vec<_>>>()?))
        });
        match (complete.next(), complete.next()) {
            (Some(only), None) => Ok(only),
            (Some((first, metrics)), Some((second, _))) => {
                Err(Error::refused(format!("both {} and {} declare {}", first.name, second.name, text::list(names)))
                    .hint(format!(
                        "name the file too, as in {}.{}",
                        first.name,
                        metrics.first().map_or("METRIC", |metric| &metric.name)
                    )))
            }
            (None, _) => Err(Error::refused(format!("{} are declared in different metric files", text::list(names)))
                .hint("make one export for each file")),
        }
    }
}

impl MetricFile {
    pub fn dimension(&self, name: &str) -> Result<&Dimension> {
        self.dimensions.iter().find(|dimension| dimension.name == name).ok_or_else(|| {
            Error::refused(format!("{} declares no dimension {:?}", self.name, text::clipped(name)))
                .hint(text::suggest(name, self.dimensions.iter().map(|dimension| dimension.name.as_str())))
        })
    }

    fn metric(&self, name: &str) -> Option<&Metric> {
        let bare = name.strip_prefix(&format!("{}.", self.name)).unwrap_or(name);
        self.metrics.iter().find(|metric| metric.name == bare)
    }

    fn parse(source: &Source, site: &Site) -> Result<Self> {
        let root = Node::parse(source)?;
        if let Some(format) = root.get("format") {
            icelock_trust::refuse_newer(&source.name, format.whole_number()?.cast_signed(), 1)?;
        }
        root.allow(&[&["format", "name", "description", "table", "label", "disclosure", "dimensions", "metrics"]])?;
        let (table, label) = (root.require("table")?, root.require("label")?);
        let mut file = Self {
            source: source.clone(),
            name: root.require("name")?.text()?.to_owned(),
            table: table.text()?.parse().map_err(|error: Error| error.at(table.place()))?,
            label: site.labels.parse(label.text()?).map_err(|error| error.at(label.place()))?,
            min_units: min_units(root.get("disclosure"))?,
            dimensions: Vec::new(),
            metrics: Vec::new(),
        };
        for node in root.list_of("dimensions")? {
            node.allow(&[&["name", "description", "expr"]])?;
            let name = file.new_name(node)?;
            file.dimensions.push(Dimension {
                expr: node.text_of("expr")?.unwrap_or(&name).to_owned(),
                name,
                place: node.place(),
            });
        }
        for node in root.require("metrics")?.list()? {
            node.allow(&[&["name", "description", "agg", "expr"]])?;
            let agg = node.require("agg")?;
            let agg: Aggregate = agg.text()?.parse().map_err(|error: Error| {
                error.at(agg.place()).hint("use one of those: others can show a single record")
            })?;
            let expr =
                if agg == Aggregate::Count { node.text_of("expr")? } else { Some(node.require("expr")?.text()?) };
            let metric = Metric { name: file.new_name(node)?, agg, expr: expr.map(str::to_owned), place: node.place() };
            file.metrics.push(metric);
        }
        Ok(file)
    }

    /// Names head the released columns, and stand in `--by` and `--where`.
    fn new_name(&self, node: &Node) -> Result<String> {
        let name = node.require("name")?.text()?;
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
        Ok(name.to_owned())
    }
}

fn min_units(disclosure: Option<&Node>) -> Result<u64> {
    let Some(disclosure) = disclosure else { return Ok(DEFAULT_MIN_UNITS) };
    disclosure.allow(&[&["min_units"]])?;
    match disclosure.get("min_units") {
        Some(node) if node.whole_number()? == 0 => {
            Err(node.error("min_units must be at least 1").hint("1 withholds nothing"))
        }
        Some(node) => node.whole_number(),
        None => Ok(DEFAULT_MIN_UNITS),
    }
}
