use std::collections::HashMap;
use std::path::Path;

use iceberg::spec::{
    FormatVersion, NestedField, PartitionSpec, PrimitiveType, Schema, SortOrder, TableMetadataBuilder, Transform, Type,
};
use icelock_contracts::{ColumnType, Contract, DELIVERY_COLUMN, RECORD_COLUMN};
use icelock_site::{Feed, PartitionField, TableName};
use icelock_trust::{Context, Error, LabelScheme, Result, text};
use tokio::runtime::Handle;

use crate::table::{FORMAT, FORMAT_PROPERTY, LABEL_PROPERTY, location_of};
use crate::{Table, types};

/// The table that a contract and a partitioning call for.
#[derive(Debug, Clone)]
pub struct Design {
    schema: Schema,
    spec: PartitionSpec,
    properties: HashMap<String, String>,
    /// Columns whose values must stay out of the table's metadata.
    pub(crate) classified: Vec<String>,
}

impl Design {
    /// For rows that are only checked and thrown away.
    pub fn unpartitioned(contract: &Contract) -> Result<Self> {
        let origin = [
            (DELIVERY_COLUMN, PrimitiveType::String, "The icelock request that brought this row in."),
            (RECORD_COLUMN, PrimitiveType::Long, "This row's position in its delivery, from 1."),
        ];
        let origin = origin
            .into_iter()
            .zip(1..)
            .map(|((name, kind, doc), id)| NestedField::required(id, name, Type::Primitive(kind)).with_doc(doc).into());
        let mut last_id = 2;
        let fields = contract.columns.iter().map(|column| types::field(column, &mut last_id)).chain(origin);
        let properties = [(FORMAT_PROPERTY, &*FORMAT.to_string()), ("write.parquet.compression-codec", "zstd")];
        Ok(Self {
            schema: Schema::builder().with_fields(fields).build().or_invalid(&contract.source.name)?,
            spec: PartitionSpec::unpartition_spec(),
            properties: properties.map(|(key, value)| (key.to_owned(), value.to_owned())).into(),
            classified: Vec::new(),
        })
    }

    pub fn of_feed(feed: &Feed, contract: &Contract, labels: &LabelScheme) -> Result<Self> {
        let mut design = Self::unpartitioned(contract)?;
        design.classified = contract.classified(labels)?.into_keys().collect();
        design.properties.insert(LABEL_PROPERTY.to_owned(), feed.label.to_string());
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

    /// A table in `folder` that no catalog knows.
    pub fn draft(&self, name: &TableName, folder: &Path, runtime: &Handle) -> Result<Table> {
        let (schema, spec, properties) = (self.schema.clone(), self.spec.clone(), self.properties.clone());
        let builder = TableMetadataBuilder::new(
            schema,
            spec,
            SortOrder::unsorted_order(),
            location_of(folder)?,
            FormatVersion::V2,
            properties,
        );
        let metadata =
            builder.and_then(TableMetadataBuilder::build).or_invalid(format_args!("cannot lay out {name}"))?.metadata;
        Ok(Table::new(name, metadata, None, runtime))
    }

    /// Staging never changes a schema, because all branches share it.
    pub(crate) fn require_match(&self, table: &Table) -> Result<()> {
        let stored = table.metadata.current_schema();
        let (wanted, present) =
            (describe(&self.schema, &self.spec), describe(stored, table.metadata.default_partition_spec()));
        let only_in = |a: &[String], b: &[String], side: &str| {
            let only: Vec<&String> = a.iter().filter(|line| !b.contains(line)).collect();
            (!only.is_empty()).then(|| format!("only the {side} has {}", text::list(only)))
        };
        let differences: Vec<String> =
            only_in(&wanted, &present, "feed").into_iter().chain(only_in(&present, &wanted, "table")).collect();
        if differences.is_empty() {
            return Ok(());
        }
        Err(Error::invalid(format!("the feed no longer matches the table {}: {}", table.name, differences.join("; ")))
            .hint("put the contract and partition_by back as they were, or give the feed a new table"))
    }

    fn transform(&self, field: &PartitionField, contract: &Contract) -> Result<Transform> {
        use ColumnType::{Boolean, Date, Decimal, Double, Float, Int, Long, String, Timestamp, Timestamptz};
        use icelock_site::Transform as Asked;
        let column = contract.column(&field.column).ok_or_else(|| {
            Error::invalid(format!("`{}` is neither a column of the contract nor a transform of one", field.column))
                .hint(text::suggest(&field.column, contract.columns.iter().map(|column| column.name.as_str())))
        })?;
        if self.classified.contains(&column.name) && !matches!(field.transform, Asked::Bucket(_)) {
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

fn describe(schema: &Schema, spec: &PartitionSpec) -> Vec<String> {
    let columns = schema.as_struct().fields().iter().map(|field| types::spelt(field, false));
    let partitions = spec.fields().iter().map(|field| {
        format!(
            "partitions by {} of {}",
            field.transform,
            schema.name_by_field_id(field.source_id).unwrap_or("a dropped column")
        )
    });
    columns.chain(partitions).collect()
}
