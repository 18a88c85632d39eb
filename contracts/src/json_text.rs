//! Describes and validates JSON that is stored as text.

use std::collections::HashSet;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use crate::ConversionError;

/// The way in which a file holds the JSON of a column whose structure the contract leaves open.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum JsonText {
    /// The value in the file is the JSON itself.
    #[default]
    Value,
    /// The contract calls the column a string, so in a JSON file a string holds the JSON.
    InString,
    /// The column's values may be strings, so a cell that is not JSON is taken as a string.
    ValueOrString,
}

/// Fails unless the text is JSON in which no object has a key twice.
///
/// Readers differ on which value of a repeated key counts, so a rule could pass one and a query use
/// the other.
pub fn validate(text: &str) -> Result<(), ConversionError> {
    match serde_json::from_str::<UniqueKeys>(text) {
        Ok(UniqueKeys) => Ok(()),
        Err(cause) if cause.is_data() => Err("has a key twice".into()),
        Err(_) => Err("is not JSON".into()),
    }
}

/// A type that deserialises from any JSON that has no repeated keys, and keeps none of it.
struct UniqueKeys;

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

/// Defines visitor methods that accept any value of a scalar type.
macro_rules! accept_scalars {
    ($($visit:ident($($kind:ty)?)),+) => { $(fn $visit<E>(self $(, _: $kind)?) -> Result<Self, E> { Ok(self) })+ };
}

impl<'de> Visitor<'de> for UniqueKeys {
    type Value = Self;

    accept_scalars!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("JSON")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self, A::Error> {
        let mut keys = HashSet::new();
        while let Some((key, Self)) = members.next_entry::<String, Self>()? {
            if !keys.insert(key) {
                return Err(A::Error::custom("a repeated key"));
            }
        }
        Ok(self)
    }
}
