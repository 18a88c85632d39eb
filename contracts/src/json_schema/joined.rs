//! Reading the several schemas that apply to one value as one.

use icelock_site::yaml::Node;

use super::at_pointer;
use crate::ColumnType;
use crate::bytes::BytesText;

/// A schema can refer to itself, so choices within choices are followed only so far. Beyond that, any type will do.
const DEEPEST_CHOICE: usize = 4;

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

    /// Sorted. Those that are stated, or else those of the listed values or of the choices. None if any type will do.
    pub fn types(&self) -> Vec<&'a str> {
        let mut types = self.narrowed_to(DEEPEST_CHOICE).unwrap_or_default();
        if types.is_empty() {
            return types;
        }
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

    /// A choice narrows the type only if each of its branches does. So do `then` and `else`.
    fn narrowed_to(&self, depth: usize) -> Option<Vec<&'a str>> {
        let own = |schema: &&'a Node| {
            let stated = schema.get("type").map(|kind| kind.list().unwrap_or(std::slice::from_ref(kind)));
            let types = match stated {
                Some(stated) => Vec::from_iter(stated.iter().filter_map(|kind| kind.text().ok())),
                None => list(schema, "enum").iter().chain(schema.get("const")).map(type_of).collect(),
            };
            Some(types).filter(|types| !types.is_empty())
        };
        let of_all = |branches: Vec<&'a Node>| {
            let deeper = depth.checked_sub(1)?;
            let possible = branches.into_iter().filter(|branch| !branch.flag().is_ok_and(|admits| !admits));
            let each = possible.map(|branch| Self::of(self.root, vec![branch]).narrowed_to(deeper));
            Some(each.collect::<Option<Vec<_>>>()?.concat()).filter(|types| !types.is_empty())
        };
        let choices = self.parts.iter().flat_map(|part| {
            let outcomes = part.get("then").zip(part.get("else")).map(<[_; 2]>::from);
            let listed = ["anyOf", "oneOf"].map(|keyword| Vec::from_iter(list(part, keyword)));
            listed.into_iter().chain(outcomes.map(Vec::from))
        });
        self.parts.iter().find_map(own).or_else(|| choices.into_iter().find_map(of_all))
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
