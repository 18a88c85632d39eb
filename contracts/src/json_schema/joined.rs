//! Reading the several schemas that apply to one value as one.

use icelock_site::yaml::Node;

use super::at_pointer;
use crate::ColumnType;
use crate::bytes::BytesText;

pub struct Joined<'a> {
    root: &'a Node,
    /// All of these apply.
    parts: Vec<&'a Node>,
}

impl<'a> Joined<'a> {
    /// Follows `$ref`, `allOf`, and a choice whose only other branch is null.
    pub fn of(root: &'a Node, schemas: Vec<&'a Node>) -> Self {
        let inner = |schema: &'a Node| {
            let only_choices = ["anyOf", "oneOf"].into_iter().filter_map(|keyword| {
                let mut choices = list(schema, keyword).iter().filter(|choice| word(choice, "type") != Some("null"));
                choices.next().filter(|_| choices.next().is_none())
            });
            list(schema, "allOf").iter().chain(referred(root, schema)).chain(only_choices).collect()
        };
        Self { root, parts: reachable(schemas, inner) }
    }

    /// With every schema that may apply, under some condition.
    pub fn with_branches(&self) -> Self {
        let inner = |schema: &'a Node| {
            let listed = ["allOf", "anyOf", "oneOf"].into_iter().flat_map(|keyword| list(schema, keyword));
            let dependent = schema.get("dependentSchemas").into_iter().flat_map(Node::entries).map(|(_, inner)| inner);
            listed
                .chain(["then", "else"].into_iter().filter_map(|keyword| schema.get(keyword)))
                .chain(dependent)
                .chain(referred(self.root, schema))
                .collect()
        };
        Self { root: self.root, parts: reachable(self.parts.clone(), inner) }
    }

    /// Every node in them or reached from them, at any depth.
    pub fn everything(&self) -> Vec<&'a Node> {
        reachable(self.parts.clone(), |node| children(node).into_iter().chain(referred(self.root, node)).collect())
    }

    pub fn all(&self, keyword: &'static str) -> impl Iterator<Item = &'a Node> {
        self.parts.iter().filter_map(move |part| part.get(keyword))
    }

    pub fn has(&self, keyword: &'static str) -> bool {
        self.all(keyword).next().is_some()
    }

    pub fn word(&self, keyword: &'static str) -> Option<&'a str> {
        self.all(keyword).next()?.text().ok()
    }

    /// One that says something: not `true`, `false` or `{}`.
    pub fn schema(&self, keyword: &'static str) -> Option<&'a Node> {
        self.all(keyword).find(|schema| !schema.entries().is_empty())
    }

    pub fn requires(&self, property: &str) -> bool {
        self.parts
            .iter()
            .flat_map(|part| list(part, "required"))
            .any(|name| name.text().is_ok_and(|name| name == property))
    }

    /// Sorted. Those that are stated, or else those of the listed values or of the choices.
    pub fn types(&self) -> Vec<&'a str> {
        let of = |schema: &'a Node| {
            let stated = schema.get("type").map(|kind| kind.list().unwrap_or(std::slice::from_ref(kind)));
            let values = list(schema, "enum").iter().chain(schema.get("const"));
            stated.map_or(values.map(type_of).collect(), |stated| {
                Vec::from_iter(stated.iter().filter_map(|kind| kind.text().ok()))
            })
        };
        let mut types = self.parts.iter().map(|part| of(part)).find(|types| !types.is_empty());
        let choices = self.with_branches();
        let mut types = types.take().unwrap_or_else(|| choices.parts.iter().flat_map(|part| of(part)).collect());
        let may_be_null = self
            .parts
            .iter()
            .flat_map(|part| [list(part, "anyOf"), list(part, "oneOf")])
            .flatten()
            .any(|choice| word(choice, "type") == Some("null"));
        types.extend(may_be_null.then_some("null"));
        types.sort_unstable();
        types.dedup();
        types
    }

    pub fn bytes_text(&self) -> Option<BytesText> {
        self.word("contentEncoding")
            .map(|encoding| if encoding == "base16" { BytesText::Hex } else { BytesText::Base64 })
    }

    /// `types` are without null.
    pub fn flat_kind(&self, types: &[&str]) -> ColumnType {
        // Such a rule is about the text as it was written, which no other type would keep.
        let branches = self.with_branches();
        let minds_spelling =
            ["pattern", "minLength", "maxLength", "enum", "const"].into_iter().any(|keyword| branches.has(keyword));
        match (types, self.word("format").filter(|_| !minds_spelling)) {
            (["string"], Some("date")) => ColumnType::Date,
            (["string"], Some("date-time")) => ColumnType::Timestamptz,
            (["string"], Some("uuid")) => ColumnType::Uuid,
            (["string"], _) if self.bytes_text().is_some() => ColumnType::Binary,
            (["string"], _) => ColumnType::String,
            (["integer"], _) => ColumnType::Long,
            (["number"] | ["integer", "number"], _) => ColumnType::Double,
            (["boolean"], _) => ColumnType::Boolean,
            _ => ColumnType::Json,
        }
    }
}

/// Depth first, each once.
fn reachable<'a>(mut waiting: Vec<&'a Node>, inner: impl Fn(&'a Node) -> Vec<&'a Node>) -> Vec<&'a Node> {
    let (mut found, mut seen) = (Vec::new(), std::collections::HashSet::new());
    waiting.reverse();
    while let Some(node) = waiting.pop() {
        if seen.insert(std::ptr::from_ref(node)) {
            found.push(node);
            waiting.extend(inner(node).into_iter().rev());
        }
    }
    found
}

fn children(node: &Node) -> Vec<&Node> {
    node.entries().iter().map(|(_, value)| value).chain(node.list().unwrap_or_default()).collect()
}

fn referred<'a>(root: &'a Node, schema: &Node) -> Option<&'a Node> {
    let target = word(schema, "$ref").or(word(schema, "$dynamicRef"))?;
    match target.strip_prefix('#') {
        Some(pointer) if pointer.is_empty() || pointer.starts_with('/') => {
            at_pointer(root, &pointer.replace("%20", " "))
        }
        anchor => reachable(vec![root], children).into_iter().find(|node| {
            word(node, "$id") == Some(target)
                || (anchor.is_some() && word(node, "$anchor").or(word(node, "$dynamicAnchor")) == anchor)
        }),
    }
}

fn type_of(value: &Node) -> &'static str {
    match value.text() {
        _ if value.is_null() => "null",
        Ok(_) if value.is_quoted() => "string",
        Ok("true" | "false") => "boolean",
        Ok(number) if number.parse::<i64>().is_ok() => "integer",
        Ok(_) => "number",
        Err(_) => "nested",
    }
}

fn list<'a>(schema: &'a Node, keyword: &str) -> &'a [Node] {
    schema.list_of(keyword).unwrap_or_default()
}

fn word<'a>(schema: &'a Node, keyword: &str) -> Option<&'a str> {
    schema.text_of(keyword).ok().flatten()
}
