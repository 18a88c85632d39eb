//! Plans the updates that turn an existing table into the one that a design calls for. Field ids
//! are kept, and no data is written again.

use std::collections::HashMap;

use iceberg::TableUpdate;
use iceberg::spec::FormatVersion;
use iceberg::spec::{
    ListType, MapType, NestedField, NestedFieldRef, PartitionField, PrimitiveType, Schema,
    StructType, Type, UnboundPartitionSpec,
};
use icelock_base::{Context, Error, Result, text};
use icelock_contracts::{Column, ColumnType, DELIVERY_COLUMN, RECORD_COLUMN};
use icelock_ledger::Point;

use crate::design::describe_partitioning;
use crate::properties::{COMMIT, FORMAT, LOG_KEEPER, contract_id_property};
use crate::watermark::WATERMARK_VALUES;
use crate::{Design, Table, TableChange, types};

/// The id that stands for the schema or the partition spec that the same commit adds.
const LAST_ADDED: i32 = -1;
const FIRST_PARTITION_FIELD_ID: i32 = 1000;

/// How a table has to change in order to match a design.
pub struct Evolution {
    /// How the columns, the partitioning and the format differ. Descriptions and properties need no
    /// review, and are not among them.
    pub points: Vec<Point>,
    /// The columns that are dropped, by their names in the table.
    pub dropped: Vec<String>,
    /// The name that each remaining column has in the table, by its name in the design.
    pub kept: HashMap<String, String>,
    pub(crate) updates: Vec<TableUpdate>,
}

/// A way of recognising one of the table's fields as one of the contract's columns.
#[derive(Clone, Copy)]
enum MatchRule {
    /// The column has the `id` that the table remembers for the field.
    ContractId,
    /// The column has the field's name.
    Name,
    /// The column's `id` or its physical name is the field's name.
    Alias,
}

struct Planner<'a> {
    table: &'a Table,
    /// The highest field id that is taken.
    last_id: i32,
    /// The properties that the table should have.
    properties: HashMap<String, String>,
    evolution: Evolution,
}

impl Design {
    /// Plans how to make a table match this design. Fails if Iceberg could not do that without
    /// rewriting data.
    pub fn evolution(&self, table: &Table) -> Result<Evolution> {
        let mut planner = Planner {
            table,
            last_id: table.metadata.last_column_id(),
            properties: self.properties.clone(),
            evolution: Evolution {
                points: Vec::new(),
                dropped: Vec::new(),
                kept: HashMap::new(),
                updates: Vec::new(),
            },
        };
        planner.plan_format(self.format_version)?;
        let schema = planner.plan_schema(self)?;
        planner.plan_partitioning(self, &schema)?;
        planner.plan_properties();
        planner.finish()
    }
}

impl Evolution {
    /// Returns whether the table matches the design already, down to its descriptions and
    /// properties.
    pub fn is_empty(&self) -> bool {
        self.updates.is_empty()
    }

    /// Returns the change that carries out this evolution.
    pub fn into_change(self) -> TableChange {
        TableChange::from_updates(self.updates)
    }

    /// Returns the table as it would be after this evolution.
    pub fn applied_to(self, table: &Table) -> Result<Table> {
        table.apply(self.updates)
    }
}

impl Planner<'_> {
    /// Plans the upgrade to a later version of Iceberg's format. There is no way back.
    fn plan_format(&mut self, wanted: FormatVersion) -> Result<()> {
        let current = self.table.metadata.format_version();
        if wanted < current {
            let version = current as u8;
            let problem =
                format!("it is in Iceberg's format version {version}, which cannot be lowered");
            return Err(self
                .mismatch_error(problem)
                .hint(format!("set `format_version = {version}` for its feeds")));
        }

        if wanted > current {
            self.evolution.points.push(Point::breaking(format!(
                "upgrade to Iceberg's format version {}, which older engines cannot read; this \
                 cannot be undone",
                wanted as u8
            )));
            self.evolution
                .updates
                .push(TableUpdate::UpgradeFormatVersion {
                    format_version: wanted,
                });
        }
        Ok(())
    }

    /// Plans the changes of columns, and returns the schema that results.
    fn plan_schema(&mut self, design: &Design) -> Result<Schema> {
        let table = self.table;
        let current = table.metadata.current_schema().as_struct();
        let is_origin = |field: &NestedFieldRef| {
            [DELIVERY_COLUMN, RECORD_COLUMN].contains(&field.name.as_str())
        };
        let (origin_fields, data_fields): (Vec<_>, Vec<_>) =
            current.fields().iter().cloned().partition(is_origin);

        let mut fields = self.plan_struct("", &design.columns, &data_fields)?;
        fields.extend(origin_fields);
        let schema = Schema::builder()
            .with_fields(fields)
            .build()
            .or_invalid(format_args!("cannot change {}", table.name))?;

        if schema.as_struct() != current {
            self.switch_to_schema(&schema);
        }
        Ok(schema)
    }

    /// Plans the fields of one struct. `path` is the struct's name followed by a dot, or is empty
    /// at the top level.
    fn plan_struct(
        &mut self,
        path: &str,
        wanted: &[Column],
        stored: &[NestedFieldRef],
    ) -> Result<Vec<NestedFieldRef>> {
        let (matched, unmatched) = self.match_fields(wanted, stored);
        for field in &unmatched {
            self.drop_field(path, field)?;
        }

        let mut fields = Vec::new();
        for (column, stored) in wanted.iter().zip(matched) {
            let field = match stored {
                Some(stored) => self.keep_field(path, column, &stored)?,
                None => self.add_field(path, column),
            };
            if let Some(contract_id) = &column.id {
                self.properties
                    .insert(contract_id_property(field.id), contract_id.clone());
            }
            fields.push(field);
        }
        Ok(fields)
    }

    /// Returns the stored field, if any, that matches each wanted column, and the stored fields
    /// that match none. Each rule is tried on all columns before the next, weaker rule is.
    fn match_fields(
        &self,
        wanted: &[Column],
        stored: &[NestedFieldRef],
    ) -> (Vec<Option<NestedFieldRef>>, Vec<NestedFieldRef>) {
        let mut matched: Vec<Option<NestedFieldRef>> = vec![None; wanted.len()];
        let mut unmatched = stored.to_vec();
        for rule in [MatchRule::ContractId, MatchRule::Name, MatchRule::Alias] {
            for (column, found) in wanted.iter().zip(&mut matched) {
                if found.is_none()
                    && let Some(position) = unmatched
                        .iter()
                        .position(|field| self.is_match(rule, column, field))
                {
                    *found = Some(unmatched.remove(position));
                }
            }
        }
        (matched, unmatched)
    }

    fn is_match(&self, rule: MatchRule, column: &Column, field: &NestedField) -> bool {
        match rule {
            MatchRule::ContractId => {
                column.id.is_some() && column.id.as_deref() == self.table.contract_id(field.id)
            }
            MatchRule::Name => column.name == field.name,
            MatchRule::Alias => {
                column.id.as_ref() == Some(&field.name)
                    || column.physical_name.as_ref() == Some(&field.name)
            }
        }
    }

    /// Plans a field that stays, under the column's name.
    fn keep_field(
        &mut self,
        path: &str,
        column: &Column,
        stored: &NestedField,
    ) -> Result<NestedFieldRef> {
        let name = format!("{path}{}", column.name);
        if stored.name != column.name {
            self.evolution.points.push(Point::breaking(format!(
                "rename {path}{} to {name}",
                stored.name
            )));
        }
        self.evolution
            .kept
            .insert(name.clone(), format!("{path}{}", stored.name));

        let renamed = NestedField {
            name: column.name.clone(),
            ..stored.clone()
        };
        self.update_field(&name, column, &renamed)
    }

    /// Brings a field's type, description and optionality in line with a column's. A field stays
    /// optional where the contract's column is required, because older rows need not have had a
    /// value.
    fn update_field(
        &mut self,
        name: &str,
        column: &Column,
        stored: &NestedField,
    ) -> Result<NestedFieldRef> {
        if stored.required && !column.required {
            self.evolution
                .points
                .push(Point::breaking(format!("make {name} optional")));
        }
        let field_type = self.update_type(name, column, &stored.field_type)?;
        let field = NestedField {
            field_type: field_type.into(),
            required: stored.required && column.required,
            doc: column.description.clone(),
            ..stored.clone()
        };
        Ok(field.into())
    }

    fn update_type(&mut self, name: &str, column: &Column, stored: &Type) -> Result<Type> {
        match (stored, column.kind, &column.children[..]) {
            (Type::Struct(stored_struct), ColumnType::Struct, children) => {
                let fields =
                    self.plan_struct(&format!("{name}."), children, stored_struct.fields())?;
                Ok(Type::Struct(StructType::new(fields)))
            }
            (Type::List(list), ColumnType::List, [element]) => {
                let element =
                    self.update_field(&format!("{name}.element"), element, &list.element_field)?;
                Ok(Type::List(ListType::new(element)))
            }
            (Type::Map(map), ColumnType::Map, [entry]) => {
                let key =
                    self.update_field(&format!("{name}.key"), &entry.children[0], &map.key_field)?;
                let value = self.update_field(
                    &format!("{name}.value"),
                    &entry.children[1],
                    &map.value_field,
                )?;
                Ok(Type::Map(MapType::new(key, value)))
            }
            _ => self.update_primitive_type(name, column, stored),
        }
    }

    /// Fails unless the stored type is a primitive type that is the column's, or can be widened to
    /// it.
    fn update_primitive_type(
        &mut self,
        name: &str,
        column: &Column,
        stored: &Type,
    ) -> Result<Type> {
        match (stored.as_primitive_type(), types::primitive(column.kind)) {
            (Some(from), Some(to)) if *from == to => Ok(stored.clone()),
            (Some(from), Some(to)) if can_widen(from, &to) => {
                let from = types::describe_type(stored, false);
                self.evolution.points.push(Point::breaking(format!(
                    "widen {name} from {from} to {}",
                    column.kind
                )));
                Ok(Type::Primitive(to))
            }
            _ => {
                let from = types::describe_type(stored, false);
                let error = self.mismatch_error(format!(
                    "{name} is {from}, which cannot become {}",
                    column.type_name()
                ));
                Err(error.hint(
                    "only int widens to long, float to double, and a decimal to more digits; \
                     give the new column another name",
                ))
            }
        }
    }

    /// Plans a new field. It is optional, because the existing rows have no value for it.
    fn add_field(&mut self, path: &str, column: &Column) -> NestedFieldRef {
        let field = types::field(column, &mut self.last_id);
        let optional = NestedField {
            required: false,
            ..NestedField::clone(&field)
        };

        let name = format!("{path}{}", column.name);
        let point = Point::new(format!(
            "add {name} ({}), null in the rows that are there",
            column.type_name()
        ));
        self.evolution.points.push(point);
        optional.into()
    }

    fn drop_field(&mut self, path: &str, field: &NestedField) -> Result<()> {
        let name = format!("{path}{}", field.name);
        let table = self.table;
        let mut partition_fields = table
            .metadata
            .partition_specs_iter()
            .flat_map(|spec| spec.fields());
        if partition_fields.any(|partition| partition.source_id == field.id) {
            return Err(self
                .mismatch_error(format!(
                    "{name} cannot be dropped, since the table is or was partitioned by it"
                ))
                .hint(format!(
                    "keep it as an optional column; to rename it, give the new name `id: {}`",
                    field.name
                )));
        }

        self.evolution
            .points
            .push(Point::breaking(format!("drop {name}")));
        self.evolution.dropped.push(name);
        Ok(())
    }

    /// Makes a schema the current one. A schema that the table has had before is named by its id,
    /// because Iceberg's Java library does not count it as the one that was last added.
    fn switch_to_schema(&mut self, schema: &Schema) {
        let earlier = self
            .table
            .metadata
            .schemas_iter()
            .find(|earlier| earlier.as_struct() == schema.as_struct());
        let updates = &mut self.evolution.updates;
        match earlier {
            Some(earlier) => updates.push(TableUpdate::SetCurrentSchema {
                schema_id: earlier.schema_id(),
            }),
            None => {
                updates.push(TableUpdate::AddSchema {
                    schema: schema.clone(),
                });
                updates.push(TableUpdate::SetCurrentSchema {
                    schema_id: LAST_ADDED,
                });
            }
        }
    }

    /// Plans the change of partitioning, if there is one. `schema` is the table's new schema.
    fn plan_partitioning(&mut self, design: &Design, schema: &Schema) -> Result<()> {
        let before = describe_partitioning(schema, self.table.metadata.default_partition_spec());
        let after = describe_partitioning(&design.schema, &design.spec);
        if before == after {
            return Ok(());
        }

        let fields = self.partition_fields(design, schema)?;
        self.switch_to_spec(fields)?;

        let before = list_or_nothing(&before);
        let after = list_or_nothing(&after);
        self.evolution.points.push(Point::new(format!(
            "partition new files by {after}, not by {before}"
        )));
        Ok(())
    }

    /// Returns the design's partition fields, for the table's new `schema`. Each is given its id
    /// here, because Iceberg's Java library numbers those without one from 1000 again, even if
    /// those ids are taken.
    fn partition_fields(&self, design: &Design, schema: &Schema) -> Result<Vec<PartitionField>> {
        let metadata = &self.table.metadata;
        let earlier: Vec<&PartitionField> = metadata
            .partition_specs_iter()
            .flat_map(|spec| spec.fields())
            .collect();
        let mut last_id = metadata
            .last_partition_id()
            .max(FIRST_PARTITION_FIELD_ID - 1);

        let mut fields = Vec::new();
        for wanted in design.spec.fields() {
            let source_name = design.schema.name_by_field_id(wanted.source_id);
            let Some(source_id) = source_name.and_then(|name| schema.field_id_by_name(name)) else {
                return Err(Error::fault(format!(
                    "{} lacks the column of {}",
                    self.table.name, wanted.name
                )));
            };

            let transform = wanted.transform;
            if let Some(same) = earlier
                .iter()
                .find(|old| old.source_id == source_id && old.transform == transform)
            {
                fields.push(PartitionField::clone(same));
                continue;
            }

            let mut name = wanted.name.clone();
            while earlier.iter().any(|old| old.name == name) {
                name.push('_');
            }
            last_id += 1;
            fields.push(PartitionField {
                source_id,
                field_id: last_id,
                name,
                transform,
            });
        }
        Ok(fields)
    }

    /// Makes a partition spec the default. One that the table has had before is named by its id,
    /// for the same reason as a schema is.
    fn switch_to_spec(&mut self, fields: Vec<PartitionField>) -> Result<()> {
        let earlier = self
            .table
            .metadata
            .partition_specs_iter()
            .find(|spec| spec.fields() == fields.as_slice());
        let updates = &mut self.evolution.updates;
        match earlier {
            Some(earlier) => updates.push(TableUpdate::SetDefaultSpec {
                spec_id: earlier.spec_id(),
            }),
            None => {
                let fields = fields.into_iter().map(PartitionField::into_unbound);
                let builder = UnboundPartitionSpec::builder().add_partition_fields(fields);
                let spec = builder.or_invalid("cannot partition the table")?.build();
                updates.push(TableUpdate::AddSpec { spec });
                updates.push(TableUpdate::SetDefaultSpec {
                    spec_id: LAST_ADDED,
                });
            }
        }
        Ok(())
    }

    /// Plans the changes of icelock's own properties. Those of other tools are left alone.
    fn plan_properties(&mut self) {
        let table = self.table;
        let mut wanted = std::mem::take(&mut self.properties);
        if table.is_ours() {
            wanted.remove(FORMAT);
        }

        let is_stale =
            |name: &String| !wanted.contains_key(name) && !is_independent_of_design(name);
        let removals: Vec<String> = table.properties().into_keys().filter(is_stale).collect();
        if !removals.is_empty() {
            self.evolution
                .updates
                .push(TableUpdate::RemoveProperties { removals });
        }

        wanted.retain(|name, value| {
            name.starts_with("icelock.") && table.property(name) != Some(value.as_str())
        });
        if !wanted.is_empty() {
            self.evolution
                .updates
                .push(TableUpdate::SetProperties { updates: wanted });
        }
    }

    /// Returns the plan, and fails if the iceberg crate refuses its changes of columns or
    /// partitioning.
    fn finish(self) -> Result<Evolution> {
        if !self.evolution.points.is_empty()
            && let Err(cause) = self.table.metadata_after(self.evolution.updates.clone())
        {
            return Err(Error::invalid(format!(
                "{} cannot be changed so: {}",
                self.table.name,
                cause.message()
            ))
            .hint("choose another name, or make the change in two steps")
            .caused_by(cause));
        }
        Ok(self.evolution)
    }

    fn mismatch_error(&self, problem: String) -> Error {
        Error::invalid(format!(
            "the feed no longer matches the table {}: {problem}",
            self.table.name
        ))
    }
}

/// Returns whether a property of ours is set by commits or for the catalog, so that no design has
/// it.
fn is_independent_of_design(property: &str) -> bool {
    [COMMIT, FORMAT, LOG_KEEPER].contains(&property) || WATERMARK_VALUES.contains(&property)
}

/// Returns whether Iceberg can read values that were written as `from` as the wider type `to`.
fn can_widen(from: &PrimitiveType, to: &PrimitiveType) -> bool {
    match (from, to) {
        (PrimitiveType::Int, PrimitiveType::Long)
        | (PrimitiveType::Float, PrimitiveType::Double) => true,
        (
            PrimitiveType::Decimal { precision, scale },
            PrimitiveType::Decimal {
                precision: new_precision,
                scale: new_scale,
            },
        ) => precision < new_precision && scale == new_scale,
        _ => false,
    }
}

fn list_or_nothing(items: &[String]) -> String {
    if items.is_empty() {
        "nothing".to_owned()
    } else {
        text::list(items)
    }
}
