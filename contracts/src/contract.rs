use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{Field, Schema, SchemaRef};
use icelock_site::Source;
use icelock_trust::{Label, LabelScheme, Result};

use crate::{Column, QualityRule, odcs};

/// The id of the request that brought a row in.
pub const DELIVERY_COLUMN: &str = "_delivery";
/// A row's position in its delivery, from 1.
pub const RECORD_COLUMN: &str = "_record";

/// What a feed's rows must be.
#[derive(Debug, Clone)]
pub struct Contract {
    pub source: Source,
    pub id: String,
    pub version: String,
    /// The name of the schema object that the rows belong to.
    pub object: String,
    pub columns: Vec<Column>,
    /// Positions in `columns`.
    pub primary_key: Vec<usize>,
    pub quality: Vec<QualityRule>,
    pub reading: Reading,
    /// How often a delivery is promised.
    pub frequency: Option<Duration>,
}

/// How text files are read. It stands in the contract because the sender holds that too.
#[derive(Debug, Clone, Default)]
pub struct Reading {
    pub null_tokens: Vec<String>,
    pub delimiter: Option<u8>,
    pub encoding: Option<&'static encoding_rs::Encoding>,
    pub decimal_comma: Option<bool>,
}

impl Contract {
    /// Fails on any rule that could not be enforced.
    pub fn parse(source: &Source) -> Result<Self> {
        odcs::read(source)
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn names(&self, positions: &[usize]) -> Vec<String> {
        positions.iter().map(|&position| self.columns[position].name.clone()).collect()
    }

    /// The shape of typed rows. Every field is nullable here, because `required` is reported as a finding.
    pub fn arrow_schema(&self) -> SchemaRef {
        let field = |column: &Column| Field::new(&column.name, column.kind.arrow(), true);
        Arc::new(Schema::new(self.columns.iter().map(field).collect::<Vec<_>>()))
    }

    /// The label of each column whose classification restricts who may see it.
    pub fn classified(&self, scheme: &LabelScheme) -> Result<BTreeMap<String, Label>> {
        let mut labels = BTreeMap::new();
        for column in &self.columns {
            let Some(written) = &column.classification else { continue };
            let place = format!("{}: the classification of {}", column.place, column.name);
            let label = scheme.parse(written).map_err(|error| error.at(place))?;
            if !label.is_lowest() {
                labels.insert(column.name.clone(), label);
            }
        }
        Ok(labels)
    }
}
