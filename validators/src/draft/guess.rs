//! Gathers what the samples show of one column, and concludes the column's type from it.

use std::collections::{BTreeSet, HashMap};

use arrow::datatypes::DataType;
use icelock_contracts::{ColumnType, MAX_CONTRACT_FIELDS, MAX_NESTING_DEPTH};
use serde_json::value::RawValue;

use super::text::{TextGuess, TextSource};
use super::{DraftColumn, Setting};
use crate::csv::Spelling;
use crate::json::{Members, Text};
use crate::xml::Element;

/// The settings that apply to the contract as a whole, to which each column contributes.
#[derive(Default)]
pub struct ContractWide {
    pub decimal_mark: Option<Spelling>,
    pub null_tokens: BTreeSet<String>,
    /// Pairs of a text column and a null token that it holds.
    pub doubtful_nulls: Vec<(String, String)>,
}

/// What has been observed of one column, of a nested field, or of the rows as a whole, which count
/// as a struct.
#[derive(Default)]
pub struct ColumnGuess {
    /// The number of values that were not null.
    value_count: u64,
    /// What its values show, if some were written as text.
    texts: Option<TextGuess>,
    /// The type that a file's schema states.
    stated_type: Option<ColumnType>,
    /// The kind of its first nested value: a struct, a list or a map.
    nested_type: Option<ColumnType>,
    /// Whether its values are nested in different ways, or too deeply, so that only JSON can hold
    /// them.
    is_mixed: bool,
    is_from_json: bool,
    /// Whether some XML element has it more than once.
    is_repeated: bool,
    children: Vec<(String, ColumnGuess)>,
    /// The position of each child, by its name in lower case.
    positions: HashMap<String, usize>,
}

impl ColumnGuess {
    /// Learns from one record of a text file or a sheet. Without values, it only learns the names.
    pub fn observe_record(&mut self, names: &[String], values: &[&str]) {
        self.observe_nesting(ColumnType::Struct);
        if values.iter().any(|value| !value.trim().is_empty()) {
            self.value_count += 1;
        }

        for (position, name) in names
            .iter()
            .enumerate()
            .filter(|(_, name)| !name.is_empty())
        {
            let column = self.child(name);
            if let Some(text) = values.get(position)
                && !text.trim().is_empty()
            {
                column.observe_text(text, TextSource::Cell);
            }
        }
    }

    /// Learns from a folder's name. That is not a row, so the column never counts as required.
    pub fn observe_partition(&mut self, key: &str, value: Option<&str>) {
        let column = self.child(key);
        if let Some(text) = value {
            column
                .texts
                .get_or_insert_default()
                .observe(text, TextSource::Cell);
        }
    }

    /// Learns from an XML element. If it has both text and children, its text is a field of the
    /// element's own name.
    pub fn observe_element(&mut self, element: &Element, depth: usize) {
        let is_leaf = element.children.is_empty() && depth > 0;
        if is_leaf || depth >= MAX_NESTING_DEPTH {
            if element.has_text() {
                self.observe_text(&element.text, TextSource::Cell);
            }
            return;
        }

        self.observe_nesting(ColumnType::Struct);
        self.value_count += 1;

        let mut names = BTreeSet::new();
        for child in &element.children {
            let field = self.child(&child.name);
            let is_first = names.insert(&child.name);
            field.is_repeated |= !is_first;
            field.observe_element(child, depth + 1);
        }
        if element.has_text() {
            self.child(&element.name)
                .observe_text(&element.text, TextSource::Cell);
        }
    }

    /// Returns what is known of its own texts, and of those of all that is nested in it.
    pub fn all_texts(&self) -> Vec<&TextGuess> {
        let nested = self
            .children
            .iter()
            .flat_map(|(_, child)| child.all_texts());
        self.texts.iter().chain(nested).collect()
    }

    /// Learns from one JSON value.
    pub fn observe_json(&mut self, json: &str, depth: usize) {
        match json.as_bytes().first() {
            // It is `null`.
            Some(b'n') => {}
            Some(b'"') => {
                if let Ok(Text(text)) = serde_json::from_str(json) {
                    self.observe_text(&text, TextSource::JsonString);
                }
            }
            Some(b'{' | b'[') if depth >= MAX_NESTING_DEPTH => {
                self.is_mixed = true;
                self.value_count += 1;
            }
            Some(b'{') => {
                self.is_from_json = true;
                self.observe_nesting(ColumnType::Struct);
                self.value_count += 1;
                if let Ok(Members(members)) = serde_json::from_str(json) {
                    for (Text(key), value) in members {
                        self.child(&key).observe_json(value.get(), depth + 1);
                    }
                }
            }
            Some(b'[') => {
                self.observe_nesting(ColumnType::List);
                self.value_count += 1;
                for item in serde_json::from_str::<Vec<&RawValue>>(json).unwrap_or_default() {
                    self.child("element").observe_json(item.get(), depth + 1);
                }
            }
            _ => self.observe_text(json, TextSource::JsonLiteral),
        }
    }

    /// Learns from a typed file's schema. The file counts as one row, which has a value wherever
    /// the schema promises one.
    pub fn observe_type(&mut self, kind: &DataType, is_nullable: bool, depth: usize) {
        if !is_nullable {
            self.value_count += 1;
        }

        let (nested_type, fields) = match kind {
            DataType::Struct(fields) => (ColumnType::Struct, fields.to_vec()),
            DataType::List(item) => (ColumnType::List, vec![item.clone()]),
            DataType::Map(entry, _) => match entry.data_type() {
                DataType::Struct(pair) => (ColumnType::Map, pair.to_vec()),
                _ => (ColumnType::Map, Vec::new()),
            },
            flat => {
                self.stated_type = self.stated_type.or(column_type_for(flat));
                return;
            }
        };
        self.observe_nesting(nested_type);
        if depth >= MAX_NESTING_DEPTH {
            return;
        }

        for (position, field) in fields.iter().enumerate() {
            let name = if nested_type == ColumnType::Struct {
                field.name().as_str()
            } else if nested_type == ColumnType::List {
                "element"
            } else if position == 0 {
                "key"
            } else {
                "value"
            };
            self.child(name).observe_type(
                field.data_type(),
                field.is_nullable() || is_nullable,
                depth + 1,
            );
        }
    }

    /// Turns the observations into a column of the draft. `is_always_present` says that the column
    /// had a value wherever its parent had one.
    pub fn conclude(
        mut self,
        name: String,
        is_always_present: bool,
        contract_wide: &mut ContractWide,
    ) -> DraftColumn {
        if self.is_repeated {
            self.is_repeated = false;
            let children = vec![self.conclude("element".to_owned(), false, contract_wide)];
            return DraftColumn {
                name,
                logical_type: "array".to_owned(),
                children,
                ..DraftColumn::default()
            };
        }

        let from_texts = self
            .texts
            .as_ref()
            .map(|texts| texts.conclude(contract_wide.decimal_mark));
        let kind = self.choose_type(&name, from_texts.as_ref().map(|conclusion| conclusion.kind));
        let (format, settings) = match from_texts {
            Some(conclusion) if conclusion.kind == kind => (conclusion.format, conclusion.settings),
            _ => (None, Vec::new()),
        };

        let mut required = is_always_present;
        if let Some(texts) = &self.texts {
            required &= texts.null_tokens.is_empty();
            if !has_own_null_tokens(&settings) {
                contract_wide.add_null_tokens(&name, kind, &texts.null_tokens);
            }
        }

        let mut children = Vec::new();
        if kind.is_nested() {
            for (child_name, child) in self.children {
                let is_always_present = kind == ColumnType::Struct
                    && self.value_count > 0
                    && child.value_count >= self.value_count;
                children.push(child.conclude(child_name, is_always_present, contract_wide));
            }
        }

        let logical_type = logical_type(kind).to_owned();
        DraftColumn {
            name,
            logical_type,
            physical_type: physical_type(kind),
            format,
            required,
            settings,
            children,
        }
    }

    /// Chooses the column's type. `text_type` is the type that fits its texts, if it had any. The
    /// rows as a whole have an empty `name`.
    fn choose_type(&self, name: &str, text_type: Option<ColumnType>) -> ColumnType {
        if self.is_mixed || (!name.is_empty() && self.has_data_for_keys()) {
            return ColumnType::Json;
        }
        let Some(nested_type) = self.nested_type else {
            return self.stated_type.or(text_type).unwrap_or(ColumnType::String);
        };

        let has_flat_values = self.stated_type.is_some() || text_type.is_some();
        if has_flat_values || self.children.is_empty() {
            ColumnType::Json
        } else {
            nested_type
        }
    }

    /// Keys that seldom repeat, or that no one would give a field, are values and have no place in
    /// a contract.
    fn has_data_for_keys(&self) -> bool {
        if !self.is_from_json {
            return false;
        }

        let keys = self.children.len() as u64;
        let uses: u64 = self
            .children
            .iter()
            .map(|(_, child)| child.value_count)
            .sum();
        let seldom_repeat = keys > 20 && uses * 10 < keys * self.value_count;

        let is_name = |key: &str| {
            key.starts_with(|c: char| !c.is_ascii_digit()) && !key.contains(['@', '/', ':'])
        };
        seldom_repeat || !self.children.iter().all(|(key, _)| is_name(key))
    }

    fn observe_text(&mut self, text: &str, source: TextSource) {
        self.value_count += 1;
        self.texts.get_or_insert_default().observe(text, source);
    }

    fn observe_nesting(&mut self, nested_type: ColumnType) {
        let first_type = *self.nested_type.get_or_insert(nested_type);
        self.is_mixed |= first_type != nested_type;
    }

    /// Returns the child of this name, which is added if it is new. Names that differ only by case
    /// are one column, as they are to a contract. Beyond any number of fields that a contract could
    /// have, the keys are data, and all share the last child.
    fn child(&mut self, name: &str) -> &mut Self {
        let key = name.to_lowercase();
        let count = self.children.len();
        let position = match self.positions.get(&key) {
            Some(known) => *known,
            None if count > MAX_CONTRACT_FIELDS => count - 1,
            None => {
                self.children.push((name.to_owned(), Self::default()));
                self.positions.insert(key, count);
                count
            }
        };
        &mut self.children[position].1
    }
}

impl ContractWide {
    /// Adds the null tokens that a column of this name and type holds.
    fn add_null_tokens(&mut self, column: &str, kind: ColumnType, tokens: &BTreeSet<&'static str>) {
        let holds_text = matches!(kind, ColumnType::String | ColumnType::Json);
        for &token in tokens {
            // In a column of text, only what databases write is taken for a null by itself.
            if !holds_text || token == "NULL" || token == r"\N" {
                self.null_tokens.insert(token.to_owned());
            }
            if kind == ColumnType::String {
                self.doubtful_nulls
                    .push((column.to_owned(), token.to_owned()));
            }
        }
    }
}

fn has_own_null_tokens(settings: &[Setting]) -> bool {
    settings.iter().any(|setting| setting.name == "nullTokens")
}

/// Returns the column type that holds every value of an Arrow type that is not nested.
fn column_type_for(flat: &DataType) -> Option<ColumnType> {
    match flat {
        DataType::Null => None,
        DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::UInt8 | DataType::UInt16 => {
            Some(ColumnType::Int)
        }
        DataType::UInt64 => Some(ColumnType::Decimal {
            precision: 20,
            scale: 0,
        }),
        DataType::Binary => Some(ColumnType::Binary),
        DataType::FixedSizeBinary(length) => u16::try_from(*length).ok().map(ColumnType::Fixed),
        // pandas writes nanoseconds whatever its values are, and few feeds want the format version that
        // they need.
        DataType::Timestamp(_, None) => Some(ColumnType::Timestamp),
        DataType::Timestamp(_, Some(_)) => Some(ColumnType::Timestamptz),
        other => ColumnType::from_arrow(other),
    }
}

/// Returns the contract's `logicalType` for a column type. JSON has none.
fn logical_type(kind: ColumnType) -> &'static str {
    match kind {
        ColumnType::Struct => "object",
        ColumnType::List => "array",
        ColumnType::Map => "map",
        ColumnType::Boolean => "boolean",
        ColumnType::Int | ColumnType::Long => "integer",
        ColumnType::Float | ColumnType::Double | ColumnType::Decimal { .. } => "number",
        ColumnType::Date => "date",
        ColumnType::Time => "time",
        ColumnType::Timestamp
        | ColumnType::Timestamptz
        | ColumnType::TimestampNs
        | ColumnType::TimestamptzNs => "timestamp",
        ColumnType::Json => "",
        ColumnType::String | ColumnType::Uuid | ColumnType::Fixed(_) | ColumnType::Binary => {
            "string"
        }
    }
}

/// Returns the contract's `physicalType` for a column type, or `None` if the logical type implies
/// it.
fn physical_type(kind: ColumnType) -> Option<String> {
    match kind {
        ColumnType::Struct
        | ColumnType::List
        | ColumnType::Map
        | ColumnType::Boolean
        | ColumnType::Long
        | ColumnType::Double
        | ColumnType::Date
        | ColumnType::Time
        | ColumnType::Timestamp
        | ColumnType::String => None,
        ColumnType::Fixed(length) => Some(format!("fixed({length})")),
        ColumnType::Int
        | ColumnType::Float
        | ColumnType::Decimal { .. }
        | ColumnType::Timestamptz
        | ColumnType::TimestampNs
        | ColumnType::TimestamptzNs
        | ColumnType::Json
        | ColumnType::Uuid
        | ColumnType::Binary => Some(kind.to_string()),
    }
}
