//! What has been seen of one column.

use std::collections::{BTreeSet, HashMap};

use arrow::datatypes::DataType;
use icelock_contracts::{ColumnType, DEEPEST_NESTING, MOST_FIELDS};
use serde_json::value::RawValue;

use super::DraftColumn;
use super::text::{Texts, Written};
use crate::csv::Spelling;
use crate::json::{Members, Text};
use crate::xml::Element;

/// What the columns settle for the contract as a whole.
#[derive(Default)]
pub struct Shared {
    pub mark: Option<Spelling>,
    pub null_tokens: BTreeSet<String>,
    /// A column of text, and a token that it holds.
    pub doubtful_nulls: Vec<(String, String)>,
}

#[derive(Default)]
pub struct Guess {
    /// Those that were not null.
    values: u64,
    texts: Option<Texts>,
    /// As a file states it.
    stated: Option<ColumnType>,
    /// For what is nested.
    form: Option<ColumnType>,
    is_mixed: bool,
    is_from_json: bool,
    /// In XML, some parent has it more than once.
    is_repeated: bool,
    children: Vec<(String, Guess)>,
    positions: HashMap<String, usize>,
}

impl Guess {
    /// Without values, it only learns the names.
    pub fn see_record(&mut self, names: &[String], values: &[&str]) {
        self.take_form(ColumnType::Struct);
        self.values += u64::from(values.iter().any(|value| !value.trim().is_empty()));
        for (position, name) in names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let column = self.child(name);
            if let Some(text) = values.get(position).filter(|text| !text.trim().is_empty()) {
                column.see_text(text, Written::Cell);
            }
        }
    }

    /// It is no row, so the column never counts as required.
    pub fn see_partition(&mut self, key: &str, value: Option<&str>) {
        let column = self.child(key);
        if let Some(text) = value {
            column.texts.get_or_insert_default().see(text, Written::Cell);
        }
    }

    /// The text of an element that has children too is a field of the element's own name.
    pub fn see_element(&mut self, element: &Element, depth: usize) {
        if (element.children.is_empty() && depth > 0) || depth >= DEEPEST_NESTING {
            if element.has_text() {
                self.see_text(&element.text, Written::Cell);
            }
            return;
        }
        self.take_form(ColumnType::Struct);
        self.values += 1;
        let mut names = BTreeSet::new();
        for child in &element.children {
            let field = self.child(&child.name);
            field.is_repeated |= !names.insert(&child.name);
            field.see_element(child, depth + 1);
        }
        if element.has_text() {
            self.child(&element.name).see_text(&element.text, Written::Cell);
        }
    }

    /// Its own, and those of all that is nested in it.
    pub fn all_texts(&self) -> Vec<&Texts> {
        self.texts.iter().chain(self.children.iter().flat_map(|(_, child)| child.all_texts())).collect()
    }

    pub fn see_json(&mut self, json: &str, depth: usize) {
        match json.as_bytes().first() {
            Some(b'n') => return,
            Some(b'"') => {
                return serde_json::from_str(json)
                    .into_iter()
                    .for_each(|Text(text)| self.see_text(&text, Written::JsonString));
            }
            Some(b'{' | b'[') if depth >= DEEPEST_NESTING => self.is_mixed = true,
            Some(b'{') => {
                self.is_from_json = true;
                self.take_form(ColumnType::Struct);
                for (Text(key), value) in serde_json::from_str(json).map(|Members(members)| members).unwrap_or_default()
                {
                    self.child(&key).see_json(value.get(), depth + 1);
                }
            }
            Some(b'[') => {
                self.take_form(ColumnType::List);
                for item in serde_json::from_str::<Vec<&RawValue>>(json).unwrap_or_default() {
                    self.child("element").see_json(item.get(), depth + 1);
                }
            }
            _ => return self.see_text(json, Written::JsonBare),
        }
        self.values += 1;
    }

    /// A typed file counts as one row, which has a value wherever the file's schema promises one.
    pub fn see_type(&mut self, kind: &DataType, is_nullable: bool, depth: usize) {
        self.values += u64::from(!is_nullable);
        let (form, fields) = match kind {
            DataType::Struct(fields) => (ColumnType::Struct, fields.to_vec()),
            DataType::List(item) => (ColumnType::List, vec![item.clone()]),
            DataType::Map(entry, _) => (
                ColumnType::Map,
                if let DataType::Struct(pair) = entry.data_type() { pair.to_vec() } else { Vec::new() },
            ),
            flat => {
                let stated = match flat {
                    DataType::Null => return,
                    DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::UInt8 | DataType::UInt16 => {
                        Some(ColumnType::Int)
                    }
                    DataType::UInt64 => Some(ColumnType::Decimal { precision: 20, scale: 0 }),
                    DataType::Binary => Some(ColumnType::Binary),
                    DataType::FixedSizeBinary(length) => u16::try_from(*length).ok().map(ColumnType::Fixed),
                    other => ColumnType::holding(other),
                };
                self.stated = self.stated.or(stated);
                return;
            }
        };
        self.take_form(form);
        for (position, field) in fields.iter().enumerate().filter(|_| depth < DEEPEST_NESTING) {
            let name = match form {
                ColumnType::Struct => field.name(),
                ColumnType::List => "element",
                _ => ["key", "value"][position.min(1)],
            };
            self.child(name).see_type(field.data_type(), field.is_nullable() || is_nullable, depth + 1);
        }
    }

    pub fn conclude(mut self, name: String, required: bool, shared: &mut Shared) -> DraftColumn {
        if std::mem::take(&mut self.is_repeated) {
            let children = vec![self.conclude("element".to_owned(), false, shared)];
            return DraftColumn { name, logical_type: "array".to_owned(), children, ..DraftColumn::default() };
        }
        let values = self.values;
        let flat = self.texts.as_ref().map(|texts| texts.conclude(shared.mark));
        let kind = match (self.form, self.stated, &flat) {
            _ if self.is_mixed || (!name.is_empty() && self.has_data_for_keys()) => ColumnType::Json,
            (Some(form), None, None) if !self.children.is_empty() => form,
            (Some(_), ..) => ColumnType::Json,
            (None, Some(stated), _) => stated,
            (None, None, flat) => flat.as_ref().map_or(ColumnType::String, |flat| flat.kind),
        };
        let (format, settings) =
            flat.filter(|flat| flat.kind == kind).map(|flat| (flat.format, flat.settings)).unwrap_or_default();
        let tokens =
            Vec::from_iter(self.texts.iter().flat_map(|texts| &texts.null_tokens).map(|token| token.to_string()));
        let required = required && tokens.is_empty();
        if !settings.iter().any(|setting| setting.name == "nullTokens") {
            for token in tokens {
                // In a column of text, only what databases write is taken for a null by itself.
                if !matches!(kind, ColumnType::String | ColumnType::Json) || token == "NULL" || token == r"\N" {
                    shared.null_tokens.insert(token.clone());
                }
                if kind == ColumnType::String {
                    shared.doubtful_nulls.push((name.clone(), token));
                }
            }
        }
        let child = |(name, guess): (String, Guess)| {
            let required = kind == ColumnType::Struct && values > 0 && guess.values >= values;
            guess.conclude(name, required, shared)
        };
        let children = self.children.into_iter().filter(|_| kind.is_nested()).map(child).collect();
        let (logical, is_said) = match kind {
            ColumnType::Struct => ("object", true),
            ColumnType::List => ("array", true),
            ColumnType::Map => ("map", true),
            ColumnType::Boolean => ("boolean", true),
            ColumnType::Int | ColumnType::Long => ("integer", kind == ColumnType::Long),
            ColumnType::Float | ColumnType::Double | ColumnType::Decimal { .. } => {
                ("number", kind == ColumnType::Double)
            }
            ColumnType::Date => ("date", true),
            ColumnType::Time => ("time", true),
            ColumnType::Timestamp | ColumnType::Timestamptz => ("timestamp", kind == ColumnType::Timestamp),
            ColumnType::Json => ("", false),
            _ => ("string", kind == ColumnType::String),
        };
        let physical = match kind {
            ColumnType::Fixed(length) => format!("fixed({length})"),
            other => other.to_string(),
        };
        DraftColumn {
            name,
            logical_type: logical.to_owned(),
            physical_type: (!is_said).then_some(physical),
            format,
            required,
            settings,
            children,
        }
    }

    /// Keys that seldom repeat, or that no one would give a field, are values and have no place in a contract.
    fn has_data_for_keys(&self) -> bool {
        let (keys, uses) =
            (self.children.len() as u64, self.children.iter().map(|(_, child)| child.values).sum::<u64>());
        let is_name = |key: &str| key.starts_with(|c: char| !c.is_ascii_digit()) && !key.contains(['@', '/', ':']);
        self.is_from_json
            && ((keys > 20 && uses * 10 < keys * self.values) || !self.children.iter().all(|(key, _)| is_name(key)))
    }

    fn see_text(&mut self, text: &str, written: Written) {
        self.values += 1;
        self.texts.get_or_insert_default().see(text, written);
    }

    fn take_form(&mut self, form: ColumnType) {
        self.is_mixed |= *self.form.get_or_insert(form) != form;
    }

    /// Names that differ only by case are one column, as they are to a contract. Beyond any number of fields that a
    /// contract could have, the keys are data, and all share the last.
    fn child(&mut self, name: &str) -> &mut Self {
        let (next, key) = (self.children.len(), name.to_lowercase());
        let position = match self.positions.get(&key) {
            Some(known) => *known,
            None if next > MOST_FIELDS => next - 1,
            None => {
                self.children.push((name.to_owned(), Self::default()));
                *self.positions.entry(key).or_insert(next)
            }
        };
        &mut self.children[position].1
    }
}
