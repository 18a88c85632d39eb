use std::collections::{BTreeMap, BTreeSet, HashMap};

use iceberg::spec::{
    FormatVersion, NestedField, PartitionSpec, PrimitiveType, Schema, SortOrder, TableMetadataBuilder, Transform, Type,
};
use icelock_base::{Context, Error, Result, text};
use icelock_contracts::{Column, ColumnType, Contract, DELIVERY_COLUMN, RECORD_COLUMN};
use icelock_site::{Feed, PartitionField, TableName};
use icelock_store::Store;
use icelock_trust::Label;
use tokio::runtime::Handle;

use crate::properties::{CLASSIFICATION, FORMAT, FORMAT_VERSION, HIGHEST_LABEL, LABEL, WATERMARK};
use crate::table::location_of;
use crate::{Table, types};

/// The table that a contract and a partitioning call for.
#[derive(Debug, Clone)]
pub struct Design {
    pub(crate) columns: Vec<Column>,
    pub(crate) schema: Schema,
    pub(crate) spec: PartitionSpec,
    pub(crate) properties: HashMap<String, String>,
}

#[derive(Debug, Clone)]
pub struct Labels {
    pub table: Label,
    /// Of each classified column. Its values stay out of the table's metadata.
    pub columns: BTreeMap<String, Label>,
}

impl Labels {
    pub fn highest(&self) -> Label {
        self.columns.values().fold(self.table.clone(), |highest, label| highest.join(label))
    }
}

impl Design {
    /// For rows that are only checked and thrown away.
    pub fn unpartitioned(contract: &Contract) -> Result<Self> {
        Self::of_columns(contract.columns.clone()).map_err(|error| error.at(&contract.source.name))
    }

    fn of_columns(columns: Vec<Column>) -> Result<Self> {
        let origin = [
            (DELIVERY_COLUMN, PrimitiveType::String, "The icelock request that brought this row in."),
            (RECORD_COLUMN, PrimitiveType::Long, "This row's position in its delivery, from 1."),
        ];
        let origin = origin
            .into_iter()
            .zip(1..)
            .map(|((name, kind, doc), id)| NestedField::required(id, name, Type::Primitive(kind)).with_doc(doc).into());
        let mut last_id = 2;
        let fields = columns.iter().map(|column| types::field(column, &mut last_id)).chain(origin);
        let properties = [
            (FORMAT, &*FORMAT_VERSION.to_string()),
            ("write.parquet.compression-codec", "zstd"),
            ("write.metadata.previous-versions-max", "10"),
        ];
        Ok(Self {
            schema: Schema::builder().with_fields(fields).build().or_invalid("cannot lay out the columns")?,
            spec: PartitionSpec::unpartition_spec(),
            properties: properties.map(|(key, value)| (key.to_owned(), value.to_owned())).into(),
            columns,
        })
    }

    pub fn of_feed(feed: &Feed, contract: &Contract, labels: &Labels) -> Result<Self> {
        let described = |column: &Column| {
            let label = labels.columns.get(&column.name).map(|label| format!("[classification: {label}]"));
            let words = Vec::from_iter(column.description.clone().into_iter().chain(label));
            let mut described = column.clone();
            described.description = Some(words.join(" ")).filter(|words| !words.is_empty());
            described
        };
        let mut design = Self::of_columns(contract.columns.iter().map(described).collect())?;
        let facts = [
            (LABEL, labels.table.to_string()),
            (HIGHEST_LABEL, labels.highest().to_string()),
            ("icelock.contract.id", contract.id.clone()),
            ("icelock.contract.version", contract.version.clone()),
            ("icelock.layer", feed.layer.clone()),
        ];
        design.properties.extend(facts.map(|(name, value)| (name.to_owned(), value)));
        let classified = labels.columns.iter().filter(|(column, _)| contract.column(column).is_some());
        design
            .properties
            .extend(classified.map(|(column, label)| (format!("{CLASSIFICATION}{column}"), label.to_string())));
        design.properties.extend(watermark(feed, contract, labels)?.map(|column| (WATERMARK.to_owned(), column)));
        let place = format!("icelock.toml: partition_by of the feed {}", feed.name);
        let (mut spec, mut names) = (PartitionSpec::builder(design.schema.clone()), Vec::new());
        for field in &feed.partition_by {
            let transform = design.transform(field, contract).map_err(|error| error.at(&place))?;
            let name = design.partition_name(&field.column, transform, &names);
            spec = spec.add_partition_field(&field.column, &name, transform).map_err(|cause| {
                Error::invalid(format!("{place}: {field}: {}", cause.message()))
                    .hint("partition a column by one unit of time only")
            })?;
            names.push(name);
        }
        design.spec = spec.build().or_invalid(place)?;
        Ok(design)
    }

    pub fn columns(&self) -> impl Iterator<Item = String> {
        self.schema.as_struct().fields().iter().map(|field| field.name.clone())
    }

    /// A table in `files` that no catalog knows.
    pub(crate) fn draft(&self, name: &TableName, files: Store, runtime: &Handle) -> Result<Table> {
        let (schema, spec, properties) = (self.schema.clone(), self.spec.clone(), self.properties.clone());
        let builder = TableMetadataBuilder::new(
            schema,
            spec,
            SortOrder::unsorted_order(),
            location_of(&files)?,
            FormatVersion::V2,
            properties,
        );
        let metadata =
            builder.and_then(TableMetadataBuilder::build).or_invalid(format_args!("cannot lay out {name}"))?.metadata;
        let bare = Table::new(name, metadata, files, runtime);
        // Only now are the fields' ids known.
        bare.apply(self.evolution(&bare)?.updates)
    }

    /// A table in a folder, for rows that are only checked and thrown away.
    pub fn scratch_table(&self, folder: &std::path::Path, runtime: &Handle) -> Result<Table> {
        self.draft(&"check.rows".parse()?, Store::Folder(fs_err::canonicalize(folder)?), runtime)
    }

    /// Whether they call for the same columns and partitioning.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let lines = |design: &Self| {
            let columns = design.schema.as_struct().fields().iter().map(|field| types::describe_field(field, false));
            BTreeSet::from_iter(columns.chain(partitioning(&design.schema, &design.spec)))
        };
        lines(self) == lines(other)
    }

    fn transform(&self, field: &PartitionField, contract: &Contract) -> Result<Transform> {
        use ColumnType::{Boolean, Date, Decimal, Double, Float, Int, Long, String, Timestamp, Timestamptz};
        use icelock_site::Transform as Asked;
        let column = contract.column(&field.column).ok_or_else(|| {
            Error::invalid(format!("`{}` is neither a column of the contract nor a transform of one", field.column))
                .hint(text::suggest(&field.column, contract.columns.iter().map(|column| column.name.as_str())))
        })?;
        if self.properties.contains_key(&format!("{CLASSIFICATION}{}", column.name))
            && !matches!(field.transform, Asked::Bucket(_))
        {
            return Err(Error::invalid(format!(
                "{field} would copy values of a classified column into the table's metadata"
            ))
            .hint("partition by another column, or by a bucket of this one"));
        }
        Ok(match (field.transform, column.kind) {
            (
                Asked::Identity,
                Boolean | Int | Long | Decimal { .. } | Date | ColumnType::Time | Timestamp | Timestamptz | String,
            ) => Transform::Identity,
            (Asked::Year, Date | Timestamp | Timestamptz) => Transform::Year,
            (Asked::Month, Date | Timestamp | Timestamptz) => Transform::Month,
            (Asked::Day, Date | Timestamp | Timestamptz) => Transform::Day,
            (Asked::Hour, Timestamp | Timestamptz) => Transform::Hour,
            (Asked::Bucket(count), kind) if !matches!(kind, Float | Double | Boolean) && !kind.is_nested() => {
                Transform::Bucket(count)
            }
            (Asked::Truncate(width), Int | Long | Decimal { .. } | String) => Transform::Truncate(width),
            (_, kind) => {
                return Err(Error::invalid(format!("{field} does not apply to a column of type {kind}"))
                    .hint("year, month, day and hour need a date or timestamp, truncate a text or an exact number; a UUID or bytes can only be bucketed; floats and nested types cannot partition"));
            }
        })
    }

    /// The name reaches Avro as it is, so it must be an Avro name. It must also not be another column's.
    fn partition_name(&self, column: &str, transform: Transform, taken: &[String]) -> String {
        let escape = |c: char| {
            if c.is_ascii_alphanumeric() || c == '_' { c.to_string() } else { format!("_x{:X}", u32::from(c)) }
        };
        let mut name: String = column.chars().map(escape).collect();
        if name.starts_with(|c: char| c.is_ascii_digit()) {
            name.insert(0, '_');
        }
        if transform != Transform::Identity {
            name = format!("{name}_{}", transform.to_string().replace('[', "_").replace(']', ""));
        }
        while taken.contains(&name) || (name != column && self.schema.field_by_name(&name).is_some()) {
            name.push('_');
        }
        name
    }
}

/// `month(placed_at)`.
pub(crate) fn partitioning(schema: &Schema, spec: &PartitionSpec) -> Vec<String> {
    let each = spec
        .fields()
        .iter()
        .map(|field| (field.transform, schema.name_by_field_id(field.source_id).unwrap_or_default()));
    each.map(
        |(transform, column)| {
            if transform == Transform::Identity { column.to_owned() } else { format!("{transform}({column})") }
        },
    )
    .collect()
}

fn watermark(feed: &Feed, contract: &Contract, labels: &Labels) -> Result<Option<String>> {
    use ColumnType::{Date, Decimal, Int, Long, Timestamp, Timestamptz};
    let fit = contract.columns.iter().filter(|column| {
        matches!(column.kind, Int | Long | Decimal { .. } | Date | Timestamp | Timestamptz)
            && !labels.columns.contains_key(&column.name)
    });
    match &feed.watermark {
Some(name) if fit.clone().all(|column| column.name != *name) => Err(Error::invalid(format!(
"icelock.toml: the watermark of the feed {} is {name:?}, which is no unclassified column of dates, timestamps or exact numbers", feed.name
)).hint(text::suggest(name, fit.map(|column| column.name.as_str())))),
chosen => Ok(chosen.clone()),
}
}
