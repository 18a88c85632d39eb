//! Pushes one JSON value to a typed column.

use std::borrow::Cow;

use icelock_contracts::{ColumnType, ConversionError, JsonText};
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::builder::ColumnBuilder;
use crate::columns::column_named;
use crate::csv::push_string;

/// An object's members, in their order. A map would silently drop a repeated key.
pub struct Members<'a>(pub Vec<(Text<'a>, &'a RawValue)>);

/// A JSON string, which is borrowed unless it has escapes.
#[derive(Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// Where a JSON value stands, which decides whether the contract's settings for values apply to it.
#[derive(Clone, Copy)]
pub enum Origin {
    /// The value is part of a JSON file, and the settings apply.
    File,
    /// The value is part of JSON that stands as text in a cell, and the settings do not apply.
    Embedded,
}

impl<'a> Text<'a> {
    /// Parses `json`, which must be one whole value. Returns `None` unless it is a string of valid
    /// Unicode.
    pub fn from_json(json: &'a str) -> Option<Self> {
        let content = json.strip_prefix('"')?.strip_suffix('"')?;
        if content.contains('\\') {
            return serde_json::from_str(json).ok();
        }
        Some(Self(content.into()))
    }
}

/// Pushes JSON that stands as text in a cell.
pub fn push_embedded(builder: &mut ColumnBuilder<'_>, text: &str) {
    match serde_json::from_str::<&RawValue>(text).map(RawValue::get) {
        Ok(json) if !json.starts_with('"') => push(builder, json, Origin::Embedded),
        _ => builder.push(
            Err(format!("is not a {} in JSON", builder.column.kind).into()),
            || text.to_owned(),
        ),
    }
}

/// Pushes `json`, which must be one whole value, or a misfit if it does not have the column's type.
pub fn push(builder: &mut ColumnBuilder<'_>, json: &str, origin: Origin) {
    let kind = builder.column.kind;
    let pushed = match (json.as_bytes().first(), kind) {
        (Some(b'n'), _) => return builder.push_null(),
        // A JSON column takes the value as it stands, unless the contract says that a string holds
        // the JSON.
        (first, ColumnType::Json)
            if first != Some(&b'"') || builder.column.json_text != JsonText::InString =>
        {
            return builder.push_text(json);
        }
        (Some(b'"'), _) => push_json_string(builder, json, origin),
        (Some(b'{'), ColumnType::Struct) => push_struct(builder, json, origin),
        (Some(b'{'), ColumnType::Map) => push_map(builder, json, origin),
        (Some(b'['), ColumnType::List) => push_list(builder, json, origin),
        (_, ColumnType::List) => Err("is not a JSON array".into()),
        (_, ColumnType::Struct | ColumnType::Map) => Err("is not a JSON object".into()),
        (Some(b'{' | b'['), _) => {
            Err(format!("is nested, and the column has the type {kind}").into())
        }
        _ if kind == ColumnType::String || kind.is_bytes() => Err("is not a JSON string".into()),
        _ => return builder.push_text(json),
    };
    if let Err(misfit) = pushed {
        builder.push(Err(misfit), || json.to_owned());
    }
}

/// Pushes a string. An empty one is a null, except in a column of text or bytes.
#[inline]
fn push_json_string(
    builder: &mut ColumnBuilder<'_>,
    json: &str,
    origin: Origin,
) -> Result<(), ConversionError> {
    let Text(text) = Text::from_json(json).ok_or("is not valid Unicode")?;
    let kind = builder.column.kind;
    if kind != ColumnType::String && !kind.is_bytes() && text.is_empty() {
        builder.push_null();
        return Ok(());
    }

    match origin {
        Origin::File => push_string(builder, &text),
        Origin::Embedded => builder.push_text(&text),
    }
    Ok(())
}

fn push_struct(
    builder: &mut ColumnBuilder<'_>,
    json: &str,
    origin: Origin,
) -> Result<(), ConversionError> {
    let fields = &builder.column.children;
    let mut values = vec![None; builder.children.len()];
    for (Text(key), value) in parse_members(json)? {
        let position = column_named(fields, &key).ok_or("has a key that is not in the contract")?;
        let earlier = values[position].replace(value.get());
        if earlier.is_some() {
            return Err(format!("has the key {} twice", fields[position].name).into());
        }
    }

    for (field, value) in builder.children.iter_mut().zip(values) {
        push(field, value.unwrap_or("null"), origin);
    }
    builder.close_nested(true);
    Ok(())
}

fn push_map(
    builder: &mut ColumnBuilder<'_>,
    json: &str,
    origin: Origin,
) -> Result<(), ConversionError> {
    let members = parse_members(json)?;
    let entries = &mut builder.children[0];
    for (Text(key), value) in members {
        entries.children[0].push_text(&key);
        push(&mut entries.children[1], value.get(), origin);
        entries.close_nested(true);
    }
    builder.close_nested(true);
    Ok(())
}

fn push_list(
    builder: &mut ColumnBuilder<'_>,
    json: &str,
    origin: Origin,
) -> Result<(), ConversionError> {
    let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json) else {
        return Err("is not valid JSON".into());
    };
    for item in items {
        push(&mut builder.children[0], item.get(), origin);
    }
    builder.close_nested(true);
    Ok(())
}

fn parse_members(json: &str) -> Result<Vec<(Text<'_>, &RawValue)>, ConversionError> {
    match serde_json::from_str::<Members<'_>>(json) {
        Ok(Members(members)) => Ok(members),
        Err(_) => Err("is not valid Unicode".into()),
    }
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::with_capacity(24)))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
