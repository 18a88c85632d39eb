//! One JSON value into a typed column.

use std::borrow::Cow;

use icelock_contracts::{ColumnType, JsonText, Misfit};
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::builder::ColumnBuilder;
use crate::columns::column_named;
use crate::csv::push_string;

/// An object's members in their order. A map would drop a repeated key without a word.
pub struct Members<'a>(pub Vec<(Text<'a>, &'a RawValue)>);

#[derive(Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl<'a> Text<'a> {
    /// `json` is one whole value. `None` unless it is a string of valid Unicode.
    pub fn of(json: &'a str) -> Option<Self> {
        match json.strip_prefix('"')?.strip_suffix('"')? {
            escaped if escaped.contains('\\') => serde_json::from_str(json).ok(),
            plain => Some(Self(plain.into())),
        }
    }
}

/// JSON that stands as text in a cell.
pub fn push_embedded(builder: &mut ColumnBuilder<'_>, text: &str) {
    match serde_json::from_str::<&RawValue>(text).map(RawValue::get) {
        Ok(json) if !json.starts_with('"') => push(builder, json, false),
        _ => builder.push(Err(format!("is not a {} in JSON", builder.column.kind).into()), || text.to_owned()),
    }
}

/// `json` is one whole value. The contract's settings for values hold for a file, and not for JSON that stands in one
/// of its cells.
pub fn push(builder: &mut ColumnBuilder<'_>, json: &str, follows_settings: bool) {
    let kind = builder.column.kind;
    let pushed = match (json.as_bytes().first(), kind) {
        (Some(b'n'), _) => return builder.push_null(),
        (first, ColumnType::Json) if first != Some(&b'"') || builder.column.json_text != JsonText::InString => {
            return builder.push_text(json);
        }
        (Some(b'"'), _) => Text::of(json).ok_or("is not valid Unicode".into()).map(|Text(text)| {
            let is_null = kind != ColumnType::String && !kind.is_bytes() && text.is_empty();
            match (is_null, follows_settings) {
                (true, _) => builder.push_null(),
                (false, true) => push_string(builder, &text),
                (false, false) => builder.push_text(&text),
            }
        }),
        (Some(b'{'), ColumnType::Struct) => push_struct(builder, json, follows_settings),
        (Some(b'{'), ColumnType::Map) => members(json).map(|members| {
            let entries = &mut builder.children[0];
            for (Text(key), value) in members {
                entries.children[0].push_text(&key);
                push(&mut entries.children[1], value.get(), follows_settings);
                entries.close_nested(true);
            }
            builder.close_nested(true);
        }),
        (Some(b'['), ColumnType::List) => {
            serde_json::from_str::<Vec<&RawValue>>(json).map_err(|_| "is not valid JSON".into()).map(|items| {
                items.iter().for_each(|item| push(&mut builder.children[0], item.get(), follows_settings));
                builder.close_nested(true);
            })
        }
        (_, ColumnType::List) => Err("is not a JSON array".into()),
        (_, ColumnType::Struct | ColumnType::Map) => Err("is not a JSON object".into()),
        (Some(b'{' | b'['), _) => Err(format!("is nested, and the column has the type {kind}").into()),
        _ if kind == ColumnType::String || kind.is_bytes() => Err("is not a JSON string".into()),
        _ => return builder.push_text(json),
    };
    if let Err(misfit) = pushed {
        builder.push(Err(misfit), || json.to_owned());
    }
}

fn push_struct(builder: &mut ColumnBuilder<'_>, json: &str, follows_settings: bool) -> Result<(), Misfit> {
    let (fields, mut values) = (&builder.column.children, vec![None; builder.children.len()]);
    for (Text(key), value) in members(json)? {
        let position = column_named(fields, &key).ok_or("has a key that is not in the contract")?;
        if values[position].replace(value.get()).is_some() {
            return Err(format!("has the key {} twice", fields[position].name).into());
        }
    }
    builder
        .children
        .iter_mut()
        .zip(values)
        .for_each(|(field, value)| push(field, value.unwrap_or("null"), follows_settings));
    builder.close_nested(true);
    Ok(())
}

fn members(json: &str) -> Result<Vec<(Text<'_>, &RawValue)>, Misfit> {
    serde_json::from_str(json).map(|Members(members)| members).map_err(|_| "is not valid Unicode".into())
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
