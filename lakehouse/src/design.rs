//! Works out the Iceberg schema, partitioning and properties that a feed and its contract call for.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use iceberg::spec::{
    FormatVersion, NestedField, NestedFieldRef, PartitionSpec, PrimitiveType, Schema, SortOrder,
    TableMetadataBuilder, Transform, Type,
};
use icelock_base::{Context, Error, Result, text};
use icelock_contracts::{Column, ColumnType, Contract, DELIVERY_COLUMN, RECORD_COLUMN};
use icelock_site::Mode;
use icelock_site::{Feed, FeedTable, PartitionField, TableName};
use icelock_store::Store;
use icelock_trust::Label;
use tokio::runtime::Handle;

use crate::properties::{
    FIRST_FORMAT_VERSION, FORMAT, HIGHEST_LABEL, LABEL, PAGE_ROWS, PAGE_ROWS_FOR_UPSERTS,
    WATERMARK_COLUMN, classification_property,
};
use crate::table::location_of;
use crate::{Table, types};

const DELIVERY_FIELD_ID: i32 = 1;
const RECORD_FIELD_ID: i32 = 2;

/// The table that a contract and a partitioning call for.
#[derive(Debug, Clone)]
pub struct Design {
    pub(crate) columns: Vec<Column>,
    pub(crate) schema: Schema,
    pub(crate) spec: PartitionSpec,
    pub(crate) properties: HashMap<String, String>,
    pub(crate) format_version: FormatVersion,
}

/// The labels of a table and of its columns.
#[derive(Debug, Clone)]
pub struct Labels {
    pub table: Label,
    /// The label of each classified column. Such a column's values stay out of the table's
    /// metadata.
    pub columns: BTreeMap<String, Label>,
}

impl Labels {
    /// Returns the lowest label that covers the table and each of its columns.
    pub fn highest(&self) -> Label {
        self.columns
            .values()
            .fold(self.table.clone(), |highest, label| highest.join(label))
    }
}

impl Design {
    /// Returns a design with only the contract's columns, for rows that are checked and then thrown
    /// away.
    pub fn unpartitioned(contract: &Contract) -> Result<Self> {
        let mut design = Self::from_columns(contract.columns.clone())
            .map_err(|error| error.at(&contract.source.name))?;
        if nanosecond_column(contract).is_some() {
            design.format_version = FormatVersion::V3;
        }
        Ok(design)
    }

    /// Returns the design of one of a feed's tables.
    pub fn for_feed(
        feed: &Feed,
        table: &FeedTable,
        contract: &Contract,
        labels: &Labels,
    ) -> Result<Self> {
        let columns = contract
            .columns
            .iter()
            .map(|column| with_label_in_description(column, labels));
        let mut design = Self::from_columns(columns.collect())?;
        design.format_version = format_version(feed, table, contract)?;
        design.add_feed_properties(feed, table, contract, labels)?;
        design.spec = design.build_partition_spec(feed, table, contract)?;
        Ok(design)
    }

    /// Returns the names of the columns, including those that record a row's origin.
    pub fn columns(&self) -> impl Iterator<Item = String> {
        self.schema
            .as_struct()
            .fields()
            .iter()
            .map(|field| field.name.clone())
    }

    /// Returns a table in a local folder, for rows that are checked and then thrown away.
    pub fn scratch_table(&self, folder: &Path, runtime: &Handle) -> Result<Table> {
        let name: TableName = "check.rows".parse()?;
        self.draft(&name, Store::Folder(fs_err::canonicalize(folder)?), runtime)
    }

    /// Returns whether two designs call for the same columns, partitioning and format.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.describe() == other.describe() && self.format_version == other.format_version
    }

    /// Returns an empty table that is located in `files`, and that no catalog knows.
    pub(crate) fn draft(&self, name: &TableName, files: Store, runtime: &Handle) -> Result<Table> {
        let builder = TableMetadataBuilder::new(
            self.schema.clone(),
            self.spec.clone(),
            SortOrder::unsorted_order(),
            location_of(&files)?,
            self.format_version,
            self.properties.clone(),
        );
        let built = builder
            .and_then(TableMetadataBuilder::build)
            .or_invalid(format_args!("cannot lay out {name}"))?;
        let table = Table::new(name, built.metadata, files, runtime);

        // Some properties name fields by their ids, which are known only now.
        let mut updates = self.evolution(&table)?.updates;
        updates.extend(table.format_update());
        table.apply(updates)
    }

    fn from_columns(columns: Vec<Column>) -> Result<Self> {
        let mut last_id = RECORD_FIELD_ID;
        let mut fields: Vec<NestedFieldRef> = Vec::new();
        for column in &columns {
            fields.push(types::field(column, &mut last_id));
        }
        fields.extend(origin_fields());
        let schema = Schema::builder()
            .with_fields(fields)
            .build()
            .or_invalid("cannot lay out the columns")?;

        let properties = HashMap::from([
            (FORMAT.to_owned(), FIRST_FORMAT_VERSION.to_string()),
            (
                "write.parquet.compression-codec".to_owned(),
                "zstd".to_owned(),
            ),
            (
                "write.metadata.previous-versions-max".to_owned(),
                "10".to_owned(),
            ),
        ]);
        Ok(Self {
            columns,
            schema,
            spec: PartitionSpec::unpartition_spec(),
            properties,
            format_version: FormatVersion::V2,
        })
    }

    fn add_feed_properties(
        &mut self,
        feed: &Feed,
        table: &FeedTable,
        contract: &Contract,
        labels: &Labels,
    ) -> Result<()> {
        let properties = &mut self.properties;
        properties.insert(LABEL.to_owned(), labels.table.to_string());
        properties.insert(HIGHEST_LABEL.to_owned(), labels.highest().to_string());
        properties.insert("icelock.contract.id".to_owned(), contract.id.clone());
        properties.insert(
            "icelock.contract.version".to_owned(),
            contract.version.clone(),
        );
        properties.insert("icelock.layer".to_owned(), feed.layer.clone());

        if table.mode == Mode::Upsert {
            properties.insert(PAGE_ROWS.to_owned(), PAGE_ROWS_FOR_UPSERTS.to_string());
        }
        for (column, label) in &labels.columns {
            if contract.column(column).is_some() {
                properties.insert(classification_property(column), label.to_string());
            }
        }
        if let Some(column) = watermark_column(feed, table, contract, labels)? {
            properties.insert(WATERMARK_COLUMN.to_owned(), column);
        }
        Ok(())
    }

    fn build_partition_spec(
        &self,
        feed: &Feed,
        table: &FeedTable,
        contract: &Contract,
    ) -> Result<PartitionSpec> {
        let place = format!("icelock.toml: partition_by of the feed {}", feed.name);
        let mut builder = PartitionSpec::builder(self.schema.clone());
        let mut names = Vec::new();
        for field in &table.partition_by {
            let transform = self
                .partition_transform(field, contract)
                .map_err(|error| error.at(&place))?;
            let name = self.partition_name(&field.column, transform, &names);
            builder = builder
                .add_partition_field(&field.column, &name, transform)
                .map_err(|cause| {
                    Error::invalid(format!("{place}: {field}: {}", cause.message()))
                        .hint("partition a column by one unit of time only")
                        .caused_by(cause)
                })?;
            names.push(name);
        }
        builder.build().or_invalid(place)
    }

    /// Returns Iceberg's transform for a feed's partition field. Fails if the column cannot be
    /// partitioned in that way.
    fn partition_transform(
        &self,
        field: &PartitionField,
        contract: &Contract,
    ) -> Result<Transform> {
        let Some(column) = contract.column(&field.column) else {
            let known = contract.columns.iter().map(|column| column.name.as_str());
            return Err(Error::invalid(format!(
                "`{}` is neither a column of the contract nor a transform of one",
                field.column
            ))
            .hint(text::suggest(&field.column, known)));
        };

        let is_classified = self
            .properties
            .contains_key(&classification_property(&column.name));
        if is_classified && !matches!(field.transform, icelock_site::Transform::Bucket(_)) {
            return Err(Error::invalid(format!(
                "{field} would copy values of a classified column into the table's metadata"
            ))
            .hint("partition by another column, or by a bucket of this one"));
        }

        let kind = column.kind;
        to_iceberg_transform(field.transform, kind).ok_or_else(|| {
            Error::invalid(format!("{field} does not apply to a column of type {kind}")).hint(
                "year, month, day and hour need a date or timestamp, truncate a text or \
                     an exact number; a UUID or bytes can only be bucketed; nanoseconds take only a unit of time; \
                 floats and nested \
                     types cannot partition",
            )
        })
    }

    /// Chooses a partition field's name. It reaches Avro as it is, so it must be a valid Avro name.
    /// It must also differ from the names of the other columns, and from those that are `taken`.
    fn partition_name(&self, column: &str, transform: Transform, taken: &[String]) -> String {
        let mut name = to_avro_name(column);
        if transform != Transform::Identity {
            let suffix = transform.to_string().replace('[', "_").replace(']', "");
            name = format!("{name}_{suffix}");
        }

        let is_another_column =
            |name: &str| name != column && self.schema.field_by_name(name).is_some();
        while taken.contains(&name) || is_another_column(&name) {
            name.push('_');
        }
        name
    }

    /// Describes each column and each partition field.
    fn describe(&self) -> BTreeSet<String> {
        let columns = self
            .schema
            .as_struct()
            .fields()
            .iter()
            .map(|field| types::describe_field(field, false));
        columns
            .chain(describe_partitioning(&self.schema, &self.spec))
            .collect()
    }
}

/// Describes each field of a partition spec, for example as `month(placed_at)`.
pub(crate) fn describe_partitioning(schema: &Schema, spec: &PartitionSpec) -> Vec<String> {
    let mut descriptions = Vec::new();
    for field in spec.fields() {
        let column = schema.name_by_field_id(field.source_id).unwrap_or_default();
        descriptions.push(match field.transform {
            Transform::Identity => column.to_owned(),
            transform => format!("{transform}({column})"),
        });
    }
    descriptions
}

/// Returns the version of Iceberg's format that a feed chooses for a table. Fails if that cannot
/// hold the contract's columns.
fn format_version(feed: &Feed, table: &FeedTable, contract: &Contract) -> Result<FormatVersion> {
    if table.format_version == 3 {
        return Ok(FormatVersion::V3);
    }
    let Some(column) = nanosecond_column(contract) else {
        return Ok(FormatVersion::V2);
    };

    let problem = format!(
        "{}: {} is a {}, which needs Iceberg's format version 3",
        column.place, column.name, column.kind
    );
    Err(Error::invalid(problem).hint(format!(
        "set `format_version = 3` for the feed {}, or write the type without `_ns`",
        feed.name
    )))
}

fn nanosecond_column(contract: &Contract) -> Option<&Column> {
    let mut columns = contract
        .columns
        .iter()
        .flat_map(Column::self_and_descendants);
    columns.find(|column| column.kind.counts_nanoseconds())
}

/// Returns the two columns that record where each row came from.
fn origin_fields() -> [NestedFieldRef; 2] {
    let delivery = NestedField::required(
        DELIVERY_FIELD_ID,
        DELIVERY_COLUMN,
        Type::Primitive(PrimitiveType::String),
    )
    .with_doc("The icelock request that brought this row in.");
    let record = NestedField::required(
        RECORD_FIELD_ID,
        RECORD_COLUMN,
        Type::Primitive(PrimitiveType::Long),
    )
    .with_doc("This row's position in its delivery, from 1.");
    [delivery.into(), record.into()]
}

/// Returns a column whose description ends with its classification, if it has one.
fn with_label_in_description(column: &Column, labels: &Labels) -> Column {
    let mut parts = Vec::new();
    if let Some(description) = &column.description {
        parts.push(description.clone());
    }
    if let Some(label) = labels.columns.get(&column.name) {
        parts.push(format!("[classification: {label}]"));
    }
    let description = parts.join(" ");

    let mut column = column.clone();
    column.description = if description.is_empty() {
        None
    } else {
        Some(description)
    };
    column
}

/// Returns Iceberg's transform for one of the configuration's, or `None` if that does not apply to
/// a column's type.
fn to_iceberg_transform(
    configured: icelock_site::Transform,
    kind: ColumnType,
) -> Option<Transform> {
    use ColumnType::{
        Boolean, Date, Decimal, Double, Float, Int, Long, String, Time, Timestamp, Timestamptz,
    };
    use icelock_site::Transform as Configured;

    let has_day = kind == Date || kind.is_timestamp();
    match (configured, kind) {
        (
            Configured::Identity,
            Boolean | Int | Long | Decimal { .. } | Date | Time | Timestamp | Timestamptz | String,
        ) => Some(Transform::Identity),
        (Configured::Year, _) if has_day => Some(Transform::Year),
        (Configured::Month, _) if has_day => Some(Transform::Month),
        (Configured::Day, _) if has_day => Some(Transform::Day),
        (Configured::Hour, _) if kind.is_timestamp() => Some(Transform::Hour),
        (Configured::Bucket(count), kind)
            if !matches!(kind, Float | Double | Boolean)
                && !kind.is_nested()
                && !kind.counts_nanoseconds() =>
        {
            Some(Transform::Bucket(count))
        }
        (Configured::Truncate(width), Int | Long | Decimal { .. } | String) => {
            Some(Transform::Truncate(width))
        }
        _ => None,
    }
}

/// Escapes whatever Avro does not allow in a name.
fn to_avro_name(column: &str) -> String {
    let mut name = String::new();
    for character in column.chars() {
        if character.is_ascii_alphanumeric() || character == '_' {
            name.push(character);
        } else {
            name.push_str(&format!("_x{:X}", u32::from(character)));
        }
    }
    if name.starts_with(|first: char| first.is_ascii_digit()) {
        name.insert(0, '_');
    }
    name
}

/// Returns the feed's watermark column, if it has one. Fails if that column cannot be a watermark.
fn watermark_column(
    feed: &Feed,
    table: &FeedTable,
    contract: &Contract,
    labels: &Labels,
) -> Result<Option<String>> {
    use ColumnType::{Date, Decimal, Int, Long};

    let Some(name) = &table.watermark else {
        return Ok(None);
    };
    let eligible: Vec<&str> = contract
        .columns
        .iter()
        .filter(|column| {
            matches!(column.kind, Int | Long | Decimal { .. } | Date) || column.kind.is_timestamp()
        })
        .filter(|column| !labels.columns.contains_key(&column.name))
        .map(|column| column.name.as_str())
        .collect();
    if eligible.contains(&name.as_str()) {
        return Ok(Some(name.clone()));
    }

    let problem = format!(
        "icelock.toml: the watermark of the feed {} is {name:?}, which is no unclassified column \
         of dates, timestamps or exact numbers",
        feed.name
    );
    Err(Error::invalid(problem).hint(text::suggest(name, eligible)))
}
