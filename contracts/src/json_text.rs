//! JSON that is stored as text.

use std::collections::HashSet;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use crate::Misfit;

/// Where its JSON comes from, for a column whose structure the contract leaves open.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum JsonText {
    #[default]
    Value,
    /// The contract calls it a string, so in a JSON file a string holds the JSON.
    InString,
    /// A string is among its values, so a cell that is not JSON is one.
    ValueOrString,
}

/// Readers differ on which value of a repeated key counts, so a rule could pass one and a query use the other.
pub fn require_sound(text: &str) -> Result<(), Misfit> {
    serde_json::from_str::<Sound>(text)
        .map(drop)
        .map_err(|cause| if cause.is_data() { "has a key twice" } else { "is not JSON" }.into())
}

struct Sound;

impl<'de> Deserialize<'de> for Sound {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! any_is_sound {
    ($($visit:ident($($kind:ty)?)),+) => { $(fn $visit<E>(self $(, _: $kind)?) -> Result<Self, E> { Ok(self) })+ };
}

impl<'de> Visitor<'de> for Sound {
    type Value = Self;

    any_is_sound!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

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
