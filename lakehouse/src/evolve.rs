//! From the table that is there to the one that a design calls for, keeping field ids and rewriting no data.

use std::collections::HashMap;

use iceberg::TableUpdate;
use iceberg::spec::{
    ListType, MapType, NestedField, NestedFieldRef, PartitionField, PrimitiveType, Schema, StructType, Type,
    UnboundPartitionSpec,
};
use icelock_base::{Context, Error, Result, text};
use icelock_contracts::{Column, ColumnType, DELIVERY_COLUMN, RECORD_COLUMN};
use icelock_ledger::Point;

use crate::design::partitioning;
use crate::properties::{COMMIT, CONTRACT_ID, LOG_KEEPER, MARKS};
use crate::{Design, Table, TableChange, types};

/// In place of an id, the schema or spec that the same commit adds.
const LAST_ADDED: i32 = -1;
const FIRST_PARTITION_ID: i32 = 1000;

pub struct Evolution {
    /// How the columns and the partitioning differ. Descriptions and properties need no review, and are not among them.
    pub points: Vec<Point>,
    /// By their names in the table.
    pub dropped: Vec<String>,
    /// Each column's name in the table, by its name in the design.
    pub kept: HashMap<String, String>,
    pub(crate) updates: Vec<TableUpdate>,
}

type IsSame<'a> = &'a dyn Fn(&Column, &NestedField) -> bool;

struct Planner<'a> {
    table: &'a Table,
    last_id: i32,
    properties: HashMap<String, String>,
    evolution: Evolution,
}

impl Design {
    /// Fails where Iceberg could not get there without rewriting data.
    pub fn evolution(&self, table: &Table) -> Result<Evolution> {
        let evolution =
            Evolution { points: Vec::new(), dropped: Vec::new(), kept: HashMap::new(), updates: Vec::new() };
        let mut planner =
            Planner { table, last_id: table.metadata.last_column_id(), properties: self.properties.clone(), evolution };
        let stored = table.metadata.current_schema();
        let is_origin = |field: &&NestedFieldRef| [DELIVERY_COLUMN, RECORD_COLUMN].contains(&&*field.name);
        let (origin, own): (Vec<_>, Vec<_>) = stored.as_struct().fields().iter().partition(is_origin);
        let fields = planner.fields("", &self.columns, &Vec::from_iter(own.into_iter().cloned()))?;
        let schema = Schema::builder().with_fields(fields.into_iter().chain(origin.into_iter().cloned())).build();
        let schema = schema.or_invalid(format_args!("cannot change {}", table.name))?;
        if schema.as_struct() != stored.as_struct() {
            planner.switch_to_schema(&schema);
        }
        planner.partitioning(self, &schema)?;
        planner.finish()
    }
}

impl Evolution {
    pub fn is_empty(&self) -> bool {
        self.updates.is_empty()
    }

    pub fn step(self) -> TableChange {
        TableChange::updating(self.updates)
    }

    /// The table as it would be.
    pub fn applied_to(self, table: &Table) -> Result<Table> {
        table.apply(self.updates)
    }
}

impl Planner<'_> {
    /// `path` leads to the struct that holds them, and ends in a dot.
    fn fields(&mut self, path: &str, wanted: &[Column], stored: &[NestedFieldRef]) -> Result<Vec<NestedFieldRef>> {
        let id_of = |field: &NestedField| self.table.property(&format!("{CONTRACT_ID}{}", field.id));
        let tests: [IsSame<'_>; 3] = [
            &|column, field| column.id.is_some() && column.id.as_deref() == id_of(field),
            &|column, field| column.name == field.name,
            &|column, field| [&column.id, &column.physical_name].into_iter().flatten().any(|name| *name == field.name),
        ];
        let (mut left, mut matched) = (stored.to_vec(), vec![None; wanted.len()]);
        for is_it in tests {
            for (column, found) in wanted.iter().zip(&mut matched).filter(|(_, found)| found.is_none()) {
                *found = left.iter().position(|field| is_it(column, field)).map(|at| left.remove(at));
            }
        }
        for field in &left {
            self.drop_field(path, field)?;
        }
        let mut fields = Vec::new();
        for (column, stored) in wanted.iter().zip(matched) {
            let name = format!("{path}{}", column.name);
            let field = match stored {
                Some(stored) => {
                    if stored.name != column.name {
                        self.evolution.points.push(Point::breaking(format!("rename {path}{} to {name}", stored.name)));
                    }
                    self.evolution.kept.insert(name.clone(), format!("{path}{}", stored.name));
                    self.field(
                        &name,
                        column,
                        &NestedField { name: column.name.clone(), ..NestedField::clone(&stored) },
                    )?
                }
                None => self.add_field(&name, column),
            };
            self.properties.extend(column.id.clone().map(|id| (format!("{CONTRACT_ID}{}", field.id), id)));
            fields.push(field);
        }
        Ok(fields)
    }

    /// A table's column may be optional where the contract's is required: older rows need not have had a value.
    fn field(&mut self, name: &str, column: &Column, stored: &NestedField) -> Result<NestedFieldRef> {
        if stored.required && !column.required {
            self.evolution.points.push(Point::breaking(format!("make {name} optional")));
        }
        let kind = match (&*stored.field_type, column.kind, &column.children[..]) {
            (Type::Struct(stored), ColumnType::Struct, fields) => {
                Type::Struct(StructType::new(self.fields(&format!("{name}."), fields, stored.fields())?))
            }
            (Type::List(list), ColumnType::List, [element]) => {
                Type::List(ListType::new(self.field(&format!("{name}.element"), element, &list.element_field)?))
            }
            (Type::Map(map), ColumnType::Map, [entry]) => {
                let key = self.field(&format!("{name}.key"), &entry.children[0], &map.key_field)?;
                Type::Map(MapType::new(
                    key,
                    self.field(&format!("{name}.value"), &entry.children[1], &map.value_field)?,
                ))
            }
            (kind, ..) => match (kind.as_primitive_type(), types::primitive(column.kind)) {
                (Some(from), Some(to)) if *from == to => kind.clone(),
                (Some(from), Some(to)) if widens(from, &to) => {
                    let from = types::describe_type(kind, false);
                    self.evolution.points.push(Point::breaking(format!("widen {name} from {from} to {}", column.kind)));
                    Type::Primitive(to)
                }
                _ => {
                    let from = types::describe_type(kind, false);
                    return Err(self.impossible(format!("{name} is {from}, which cannot become {}", column.type_name()))
                        .hint("only int widens to long, float to double, and a decimal to more digits; give the new column another name"));
                }
            },
        };
        let (required, doc) = (stored.required && column.required, column.description.clone());
        Ok(NestedField { field_type: kind.into(), required, doc, ..stored.clone() }.into())
    }

    fn add_field(&mut self, name: &str, column: &Column) -> NestedFieldRef {
        let field = NestedField { required: false, ..NestedField::clone(&types::field(column, &mut self.last_id)) };
        let text = format!("add {name} ({}), null in the rows that are there", column.type_name());
        self.evolution.points.push(Point::new(text));
        field.into()
    }

    fn drop_field(&mut self, path: &str, field: &NestedField) -> Result<()> {
        let name = format!("{path}{}", field.name);
        if self
            .table
            .metadata
            .partition_specs_iter()
            .flat_map(|spec| spec.fields())
            .any(|partition| partition.source_id == field.id)
        {
            return Err(self
                .impossible(format!("{name} cannot be dropped, since the table is or was partitioned by it"))
                .hint(format!("keep it as an optional column; to rename it, give the new name `id: {}`", field.name)));
        }
        self.evolution.points.push(Point::breaking(format!("drop {name}")));
        self.evolution.dropped.push(name);
        Ok(())
    }

    /// Iceberg's Java library does not take a schema that the table has had for the one last added, so that one is
    /// named by its id.
    fn switch_to_schema(&mut self, schema: &Schema) {
        let earlier = self.table.metadata.schemas_iter().find(|earlier| earlier.as_struct() == schema.as_struct());
        let updates = &mut self.evolution.updates;
        match earlier {
            Some(earlier) => updates.push(TableUpdate::SetCurrentSchema { schema_id: earlier.schema_id() }),
            None => {
                updates.push(TableUpdate::AddSchema { schema: schema.clone() });
                updates.push(TableUpdate::SetCurrentSchema { schema_id: LAST_ADDED });
            }
        }
    }

    fn partitioning(&mut self, design: &Design, schema: &Schema) -> Result<()> {
        let stored = self.table.metadata.default_partition_spec();
        let (before, after) = (partitioning(schema, stored), partitioning(&design.schema, &design.spec));
        if before == after {
            return Ok(());
        }
        let fields = self.partition_fields(design, schema)?;
        self.switch_to_spec(fields)?;
        let [before, after] =
            [before, after].map(|fields| if fields.is_empty() { "nothing".to_owned() } else { text::list(fields) });
        self.evolution.points.push(Point::new(format!("partition new files by {after}, not by {before}")));
        Ok(())
    }

    /// Each has its id, because Iceberg's Java library numbers those without one from 1000 again, whatever is taken.
    fn partition_fields(&self, design: &Design, schema: &Schema) -> Result<Vec<PartitionField>> {
        let metadata = &self.table.metadata;
        let earlier = Vec::from_iter(metadata.partition_specs_iter().flat_map(|spec| spec.fields()));
        let mut last_id = metadata.last_partition_id().max(FIRST_PARTITION_ID - 1);
        let mut fields = Vec::new();
        for wanted in design.spec.fields() {
            let source = design.schema.name_by_field_id(wanted.source_id);
            let source_id = source
                .and_then(|name| schema.field_id_by_name(name))
                .ok_or_else(|| Error::fault(format!("{} lacks the column of {}", self.table.name, wanted.name)))?;
            let transform = wanted.transform;
            if let Some(same) = earlier.iter().find(|old| old.source_id == source_id && old.transform == transform) {
                fields.push(PartitionField::clone(same));
                continue;
            }
            let mut name = wanted.name.clone();
            while earlier.iter().any(|old| old.name == name) {
                name.push('_');
            }
            last_id += 1;
            fields.push(PartitionField { source_id, field_id: last_id, name, transform });
        }
        Ok(fields)
    }

    /// A spec that the table has had is named by its id, for the same reason as a schema.
    fn switch_to_spec(&mut self, fields: Vec<PartitionField>) -> Result<()> {
        let earlier = self.table.metadata.partition_specs_iter().find(|spec| spec.fields() == fields.as_slice());
        let updates = &mut self.evolution.updates;
        match earlier {
            Some(earlier) => updates.push(TableUpdate::SetDefaultSpec { spec_id: earlier.spec_id() }),
            None => {
                let fields = fields.into_iter().map(PartitionField::into_unbound);
                let builder = UnboundPartitionSpec::builder().add_partition_fields(fields);
                updates.push(TableUpdate::AddSpec { spec: builder.or_invalid("cannot partition the table")?.build() });
                updates.push(TableUpdate::SetDefaultSpec { spec_id: LAST_ADDED });
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Evolution> {
        let (table, updates) = (self.table, &mut self.evolution.updates);
        let is_stale = |name: &String| {
            !self.properties.contains_key(name) && name != COMMIT && name != LOG_KEEPER && !MARKS.contains(&&**name)
        };
        let removals = Vec::from_iter(table.properties().into_keys().filter(is_stale));
        updates.extend((!removals.is_empty()).then_some(TableUpdate::RemoveProperties { removals }));
        self.properties.retain(|name, value| table.property(name) != Some(value) && name.starts_with("icelock."));
        updates
            .extend((!self.properties.is_empty()).then_some(TableUpdate::SetProperties { updates: self.properties }));
        if !self.evolution.points.is_empty() {
            table.metadata_after(updates.clone()).map_err(|cause| {
                Error::invalid(format!("{} cannot be changed so: {}", table.name, cause.message()))
                    .hint("choose another name, or make the change in two steps")
            })?;
        }
        Ok(self.evolution)
    }

    fn impossible(&self, problem: String) -> Error {
        Error::invalid(format!("the feed no longer matches the table {}: {problem}", self.table.name))
    }
}

fn widens(from: &PrimitiveType, to: &PrimitiveType) -> bool {
    match (from, to) {
        (PrimitiveType::Int, PrimitiveType::Long) | (PrimitiveType::Float, PrimitiveType::Double) => true,
        (PrimitiveType::Decimal { precision, scale }, PrimitiveType::Decimal { precision: more, scale: same }) => {
            precision < more && scale == same
        }
        _ => false,
    }
}
