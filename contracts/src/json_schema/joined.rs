//! Reads the several schemas that apply to one value as if they were one.

use std::collections::HashSet;

use icelock_site::yaml::Node;

use super::resolve_pointer;
use crate::ColumnType;
use crate::bytes::BytesEncoding;

/// The depth to which choices within choices are followed, since a schema can refer to itself.
/// Beyond it, a value may have any type.
const MAX_CHOICE_DEPTH: usize = 4;
const CHOICE_KEYWORDS: [&str; 2] = ["anyOf", "oneOf"];

/// The schemas that all apply to one value.
pub struct JoinedSchema<'a> {
    /// The whole document, in which references are resolved.
    root: &'a Node,
    parts: Vec<&'a Node>,
}

impl<'a> JoinedSchema<'a> {
    /// Joins `schemas` with those that they imply through `$ref`, `allOf`, or a choice whose only
    /// other branch is null.
    pub fn new(root: &'a Node, schemas: Vec<&'a Node>) -> Self {
        Self {
            root,
            parts: reachable(schemas, |schema| implied_schemas(root, schema)),
        }
    }

    /// Adds every schema that applies only under some condition.
    pub fn with_branches(&self) -> Self {
        let root = self.root;
        Self {
            root,
            parts: reachable(self.parts.clone(), |schema| possible_schemas(root, schema)),
        }
    }

    /// Returns every node that is in these schemas or that they refer to, at any depth.
    pub fn descendants(&self) -> Vec<&'a Node> {
        reachable(self.parts.clone(), |node| {
            let mut next = children(node);
            next.extend(resolve_reference(self.root, node));
            next
        })
    }

    /// Returns the value of `keyword` in each of the schemas that has it.
    pub fn all(&self, keyword: &'static str) -> impl Iterator<Item = &'a Node> {
        self.parts.iter().filter_map(move |part| part.get(keyword))
    }

    pub fn has(&self, keyword: &'static str) -> bool {
        self.all(keyword).next().is_some()
    }

    /// Returns the first value of `keyword`, if that is text.
    pub fn first_text(&self, keyword: &'static str) -> Option<&'a str> {
        self.all(keyword).next()?.text().ok()
    }

    /// Returns the first schema under `keyword` that says something, which `true`, `false` and `{}`
    /// do not.
    pub fn subschema(&self, keyword: &'static str) -> Option<&'a Node> {
        self.all(keyword)
            .find(|schema| !schema.entries().is_empty())
    }

    /// Returns whether any of the schemas lists the property as `required`.
    pub fn requires(&self, property: &str) -> bool {
        let mut required = self.parts.iter().flat_map(|part| list_at(part, "required"));
        required.any(|name| name.text().is_ok_and(|name| name == property))
    }

    /// Returns the JSON types that the value may have, sorted. They are the stated types, or else
    /// those of the listed values or of the choices. The list is empty if the value may have any
    /// type.
    pub fn types(&self) -> Vec<&'a str> {
        let Some(mut types) = self.narrowed_types(MAX_CHOICE_DEPTH) else {
            return Vec::new();
        };
        if self.parts.iter().any(|part| has_null_branch(part)) {
            types.push("null");
        }
        types.sort_unstable();
        types.dedup();
        types
    }

    /// Returns the types to which the schemas restrict the value, or `None` if they do not restrict
    /// it. `depth` is the number of nested choices that may still be followed.
    fn narrowed_types(&self, depth: usize) -> Option<Vec<&'a str>> {
        for &part in &self.parts {
            let types = stated_types(part);
            if !types.is_empty() {
                return Some(types);
            }
        }

        let remaining_depth = depth.checked_sub(1)?;
        let mut all_choices = self.parts.iter().copied().flat_map(choices);
        all_choices.find_map(|branches| self.types_of_choice(&branches, remaining_depth))
    }

    /// Returns the types of all the branches of a choice. A choice narrows the type only if each of
    /// its branches does.
    fn types_of_choice(&self, branches: &[&'a Node], depth: usize) -> Option<Vec<&'a str>> {
        let mut types = Vec::new();
        for &branch in branches {
            // The schema `false` admits no value, so it adds no type.
            if matches!(branch.flag(), Ok(false)) {
                continue;
            }
            types.extend(Self::new(self.root, vec![branch]).narrowed_types(depth)?);
        }
        if types.is_empty() { None } else { Some(types) }
    }

    /// Returns the encoding of a string that holds bytes.
    pub fn bytes_encoding(&self) -> Option<BytesEncoding> {
        match self.first_text("contentEncoding")? {
            "base16" => Some(BytesEncoding::Hex),
            _ => Some(BytesEncoding::Base64),
        }
    }

    /// Chooses the column type for a value that is not stored as a nested one. `types` must not
    /// include null.
    pub fn flat_kind(&self, types: &[&str]) -> ColumnType {
        // These rules are about the text as it was written, which only a string would keep.
        let branches = self.with_branches();
        let spelling_matters = ["pattern", "minLength", "maxLength", "enum", "const"]
            .into_iter()
            .any(|keyword| branches.has(keyword));
        let format = if spelling_matters {
            None
        } else {
            self.first_text("format")
        };

        match (types, format) {
            (["string"], Some("date")) => ColumnType::Date,
            (["string"], Some("date-time")) => ColumnType::Timestamptz,
            (["string"], Some("uuid")) => ColumnType::Uuid,
            (["string"], _) if self.bytes_encoding().is_some() => ColumnType::Binary,
            (["string"], _) => ColumnType::String,
            (["integer"], _) => ColumnType::Long,
            (["number"] | ["integer", "number"], _) => ColumnType::Double,
            (["boolean"], _) => ColumnType::Boolean,
            _ => ColumnType::Json,
        }
    }
}

/// Returns the schemas that apply to every value, other than null, that `schema` applies to.
fn implied_schemas<'a>(root: &'a Node, schema: &'a Node) -> Vec<&'a Node> {
    let mut implied = Vec::from_iter(list_at(schema, "allOf"));
    implied.extend(resolve_reference(root, schema));
    for keyword in CHOICE_KEYWORDS {
        let not_null = Vec::from_iter(
            list_at(schema, keyword)
                .iter()
                .filter(|branch| !is_null_schema(branch)),
        );
        if let [only] = not_null[..] {
            implied.push(only);
        }
    }
    implied
}

/// Returns the schemas that may apply to a value that `schema` applies to.
fn possible_schemas<'a>(root: &'a Node, schema: &'a Node) -> Vec<&'a Node> {
    let mut possible: Vec<&Node> = Vec::new();
    for keyword in ["allOf", "anyOf", "oneOf"] {
        possible.extend(list_at(schema, keyword));
    }
    possible.extend(schema.get("then"));
    possible.extend(schema.get("else"));
    if let Some(dependent) = schema.get("dependentSchemas") {
        possible.extend(dependent.entries().iter().map(|(_, inner)| inner));
    }
    possible.extend(resolve_reference(root, schema));
    possible
}

/// Returns the branches of each choice that a schema makes. `then` and `else` together are a choice
/// too.
fn choices(schema: &Node) -> Vec<Vec<&Node>> {
    let mut choices = Vec::new();
    for keyword in CHOICE_KEYWORDS {
        choices.push(Vec::from_iter(list_at(schema, keyword)));
    }
    if let Some(then) = schema.get("then")
        && let Some(otherwise) = schema.get("else")
    {
        choices.push(vec![then, otherwise]);
    }
    choices
}

fn has_null_branch(schema: &Node) -> bool {
    CHOICE_KEYWORDS
        .into_iter()
        .flat_map(|keyword| list_at(schema, keyword))
        .any(is_null_schema)
}

fn is_null_schema(schema: &Node) -> bool {
    text_at(schema, "type") == Some("null")
}

/// Returns the types that a schema states, or else the types of the values that it lists.
fn stated_types(schema: &Node) -> Vec<&str> {
    match schema.get("type") {
        Some(stated) => {
            let names = stated.list().unwrap_or(std::slice::from_ref(stated));
            names.iter().filter_map(|name| name.text().ok()).collect()
        }
        None => list_at(schema, "enum")
            .iter()
            .chain(schema.get("const"))
            .map(type_of)
            .collect(),
    }
}

/// Returns the `pending` nodes and all that `successors` leads to from them, depth first and each
/// only once.
fn reachable<'a>(
    mut pending: Vec<&'a Node>,
    successors: impl Fn(&'a Node) -> Vec<&'a Node>,
) -> Vec<&'a Node> {
    let mut found = Vec::new();
    let mut seen = HashSet::new();
    pending.reverse();
    while let Some(node) = pending.pop() {
        if seen.insert(std::ptr::from_ref(node)) {
            found.push(node);
            pending.extend(successors(node).into_iter().rev());
        }
    }
    found
}

fn children(node: &Node) -> Vec<&Node> {
    node.entries()
        .iter()
        .map(|(_, value)| value)
        .chain(node.list().unwrap_or_default())
        .collect()
}

/// Returns the schema that a `$ref` or a `$dynamicRef` in `schema` refers to, by a pointer, an id
/// or an anchor.
fn resolve_reference<'a>(root: &'a Node, schema: &Node) -> Option<&'a Node> {
    let target = text_at(schema, "$ref").or(text_at(schema, "$dynamicRef"))?;
    let fragment = target.strip_prefix('#');
    if let Some(pointer) = fragment
        && (pointer.is_empty() || pointer.starts_with('/'))
    {
        return resolve_pointer(root, &pointer.replace("%20", " "));
    }

    reachable(vec![root], children).into_iter().find(|node| {
        let anchor = text_at(node, "$anchor").or(text_at(node, "$dynamicAnchor"));
        text_at(node, "$id") == Some(target) || (fragment.is_some() && anchor == fragment)
    })
}

/// Returns the JSON type of a listed value, with `nested` for both an array and an object.
fn type_of(value: &Node) -> &'static str {
    if value.is_null() {
        return "null";
    }
    match value.text() {
        Ok(_) if value.is_quoted() => "string",
        Ok("true" | "false") => "boolean",
        Ok(number) if number.parse::<i64>().is_ok() => "integer",
        Ok(_) => "number",
        Err(_) => "nested",
    }
}

/// Returns the list under `keyword`, which is empty if the keyword is absent or holds something
/// else.
fn list_at<'a>(schema: &'a Node, keyword: &str) -> &'a [Node] {
    schema.list_of(keyword).unwrap_or_default()
}

/// Returns the text under `keyword`, or `None` if the keyword is absent or holds something else.
fn text_at<'a>(schema: &'a Node, keyword: &str) -> Option<&'a str> {
    schema.text_of(keyword).ok().flatten()
}
