//! Reads the YAML of contracts and metric files. Every value keeps its line, for messages, and its
//! spelling, so that `0.10` stays exact and the country code `NO` stays text.

use std::collections::HashMap;
use std::sync::Arc;

use icelock_base::{Error, Result, text};
use saphyr_parser::{Event, Parser, ScalarStyle};

use crate::Source;

const MAX_DEPTH: usize = 64;
/// The id that the parser gives for a node without an anchor.
const NO_ANCHOR: usize = 0;
/// The length of a `\uXXXX` escape.
const ESCAPE_LENGTH: usize = 6;

/// A YAML value, with the file and line that it comes from. Clones share the value.
#[derive(Debug, Clone)]
pub struct Node {
    file: Arc<str>,
    line: usize,
    is_quoted: bool,
    value: Arc<Value>,
}

#[derive(Debug)]
enum Value {
    Null,
    Scalar(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl Node {
    /// Parses a file, which must hold exactly one document.
    pub fn parse(source: &Source) -> Result<Node> {
        let file: Arc<str> = source.name.as_str().into();
        let mut builder = Builder {
            file,
            anchors: HashMap::new(),
            open: Vec::new(),
            documents: Vec::new(),
        };
        for event in Parser::new_from_str(&join_surrogate_pairs(source.text()?)) {
            let (event, span) = event.map_err(|error| {
                Error::invalid(format!(
                    "{}:{}: not valid YAML: {}",
                    source.name,
                    error.marker().line(),
                    error.info()
                ))
                .hint("check the indentation and the quotes on that line and the one before")
                .caused_by(error)
            })?;
            builder.handle_event(event, span.start.line())?;
        }

        builder.documents.retain(|document| !document.is_null());
        match builder.documents.as_slice() {
            [document] => Ok(document.clone()),
            [] => Err(Error::invalid(format!("{} is empty", source.name))),
            [_, second, ..] => Err(second
                .error("a second document begins here")
                .hint("keep one document in a file")),
        }
    }

    /// Returns the position of the node as `file:line`.
    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }

    /// Makes an error that points at this node.
    pub fn error(&self, problem: impl Into<String>) -> Error {
        Error::invalid(problem).at(self.place())
    }

    pub fn is_null(&self) -> bool {
        matches!(*self.value, Value::Null)
    }

    pub fn is_quoted(&self) -> bool {
        self.is_quoted
    }

    pub fn text(&self) -> Result<&str> {
        match &*self.value {
            Value::Scalar(text) => Ok(text),
            Value::Null | Value::List(_) | Value::Map(_) => {
                Err(self.error("expected a single value here"))
            }
        }
    }

    pub fn flag(&self) -> Result<bool> {
        let text = self.text()?.to_lowercase();
        text.parse::<bool>()
            .map_err(|cause| self.error("expected true or false here").caused_by(cause))
    }

    pub fn whole_number(&self) -> Result<u64> {
        self.text()?.parse::<u64>().map_err(|cause| {
            self.error("expected a whole number, 0 or more, here")
                .caused_by(cause)
        })
    }

    pub fn list(&self) -> Result<&[Node]> {
        match &*self.value {
            Value::List(items) => Ok(items),
            Value::Null | Value::Scalar(_) | Value::Map(_) => {
                Err(self.error("expected a list here"))
            }
        }
    }

    /// Returns the value under `key`. A null counts as absent.
    pub fn get(&self, key: &str) -> Option<&Node> {
        let Value::Map(entries) = &*self.value else {
            return None;
        };
        let (_, value) = entries
            .iter()
            .find(|(name, _)| name.text().is_ok_and(|name| name == key))?;
        if value.is_null() {
            return None;
        }
        Some(value)
    }

    /// Returns the value under `key`, and fails if it is absent.
    pub fn require(&self, key: &str) -> Result<&Node> {
        self.get(key)
            .ok_or_else(|| self.error(format!("`{key}` is missing")).hint("add it"))
    }

    /// Returns the text under `key`, or `None` if it is absent.
    pub fn text_of(&self, key: &str) -> Result<Option<&str>> {
        let Some(value) = self.get(key) else {
            return Ok(None);
        };
        Ok(Some(value.text()?))
    }

    /// Returns the boolean under `key`, or `None` if it is absent.
    pub fn flag_of(&self, key: &str) -> Result<Option<bool>> {
        let Some(value) = self.get(key) else {
            return Ok(None);
        };
        Ok(Some(value.flag()?))
    }

    /// Returns the list under `key`, which is empty if it is absent.
    pub fn list_of(&self, key: &str) -> Result<&[Node]> {
        let Some(value) = self.get(key) else {
            return Ok(&[]);
        };
        value.list()
    }

    /// Returns the keys and values of a mapping. Any other node has none.
    pub fn entries(&self) -> &[(Node, Node)] {
        if let Value::Map(entries) = &*self.value {
            entries
        } else {
            &[]
        }
    }

    /// Fails unless this is a mapping with only the `known` keys. A misspelt key would otherwise be
    /// a rule that never runs.
    pub fn require_known_keys(&self, known: &[&[&str]]) -> Result<()> {
        let Value::Map(entries) = &*self.value else {
            return Err(self.error("expected `key: value` pairs here"));
        };
        let known = known.concat();
        for (key, _) in entries {
            let name = key.text()?;
            if !known.contains(&name) {
                let hint = if known.is_empty() {
                    "remove it".to_owned()
                } else {
                    text::suggest(name, known)
                };
                return Err(key.error(format!("unknown key `{name}`")).hint(hint));
            }
        }
        Ok(())
    }
}

/// The state of building a tree of nodes from the parser's events.
struct Builder {
    file: Arc<str>,
    anchors: HashMap<usize, Node>,
    /// The lists and mappings that have begun and not yet ended, outermost first.
    open: Vec<OpenCollection>,
    documents: Vec<Node>,
}

/// A list or mapping whose end has not been read yet. In a mapping, the items are keys and values
/// in turn.
struct OpenCollection {
    line: usize,
    anchor: usize,
    items: Vec<Node>,
}

impl Builder {
    fn handle_event(&mut self, event: Event<'_>, line: usize) -> Result<()> {
        match event {
            Event::Scalar(text, style, anchor, _) => {
                let node = self.scalar(text.into_owned(), style, line);
                self.add(node, anchor);
            }
            Event::Alias(anchor) => {
                // An anchor is known only once its node is complete.
                let Some(node) = self.anchors.get(&anchor).cloned() else {
                    return Err(self.error(line, "this alias refers to itself"));
                };
                self.add(node, NO_ANCHOR);
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                self.open.push(OpenCollection {
                    line,
                    anchor,
                    items: Vec::new(),
                });
                if self.open.len() > MAX_DEPTH {
                    return Err(self.error(line, "this is nested too deeply"));
                }
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(OpenCollection {
                    line,
                    anchor,
                    items,
                }) = self.open.pop()
                else {
                    return Ok(());
                };
                let value = if event == Event::SequenceEnd {
                    Value::List(items)
                } else {
                    build_mapping(&items)?
                };
                let node = self.node(line, value);
                self.add(node, anchor);
            }
            _ => {}
        }
        Ok(())
    }

    /// Adds a complete node to the innermost open collection, or as a document if none is open.
    fn add(&mut self, node: Node, anchor: usize) {
        if anchor != NO_ANCHOR {
            self.anchors.insert(anchor, node.clone());
        }
        match self.open.last_mut() {
            Some(collection) => collection.items.push(node),
            None => self.documents.push(node),
        }
    }

    fn scalar(&self, text: String, style: ScalarStyle, line: usize) -> Node {
        let is_quoted = style != ScalarStyle::Plain;
        if !is_quoted && matches!(text.as_str(), "" | "~" | "null" | "Null" | "NULL") {
            return self.node(line, Value::Null);
        }
        Node {
            is_quoted,
            ..self.node(line, Value::Scalar(text))
        }
    }

    fn error(&self, line: usize, problem: &str) -> Error {
        self.node(line, Value::Null).error(problem)
    }

    fn node(&self, line: usize, value: Value) -> Node {
        Node {
            file: self.file.clone(),
            line,
            is_quoted: false,
            value: Arc::new(value),
        }
    }
}

/// Pairs keys with values, and applies `<<` merges. A key that is written out wins over a merged
/// one.
fn build_mapping(items: &[Node]) -> Result<Value> {
    let mut entries = Vec::new();
    let mut merged = Vec::new();
    for [key, value] in items.as_chunks().0 {
        let name = key.text()?;
        if name == "<<"
            && let Value::Map(inherited) = &*value.value
        {
            merged.extend(inherited.iter().cloned());
            continue;
        }
        if has_key(&entries, key) {
            return Err(key
                .error(format!("`{name}` stands twice"))
                .hint("remove one"));
        }
        entries.push((key.clone(), value.clone()));
    }

    for (key, value) in merged {
        if !has_key(&entries, &key) {
            entries.push((key, value));
        }
    }
    Ok(Value::Map(entries))
}

fn has_key(entries: &[(Node, Node)], key: &Node) -> bool {
    entries
        .iter()
        .any(|(other, _)| other.text().ok() == key.text().ok())
}

/// Replaces each escaped surrogate pair in a JSON document by its character. JSON escapes a
/// character beyond the first plane of Unicode as two halves, which YAML does not allow. Text that
/// is not JSON is left as it is.
fn join_surrogate_pairs(text: &str) -> String {
    let is_json = text.trim_start().starts_with('{');
    if !is_json {
        return text.to_owned();
    }

    let mut joined = String::new();
    let mut rest = text;
    while let Some(backslash) = rest.find('\\') {
        joined.push_str(&rest[..backslash]);
        let escape = &rest[backslash..];

        if let Some(character) = leading_surrogate_pair(escape) {
            joined.push(character);
            rest = &escape[2 * ESCAPE_LENGTH..];
        } else {
            // An escaped backslash is copied whole, so that its second half does not begin another
            // escape.
            let length = if escape[1..].starts_with('\\') { 2 } else { 1 };
            joined.push_str(&escape[..length]);
            rest = &escape[length..];
        }
    }
    joined + rest
}

/// Decodes the pair of escapes at the start of `text`, if they are the two halves of one character.
fn leading_surrogate_pair(text: &str) -> Option<char> {
    let high = escaped_code_unit(text, 0)?;
    let low = escaped_code_unit(text, ESCAPE_LENGTH)?;
    let character = char::decode_utf16([high, low]).next()?.ok()?;
    if character.len_utf16() != 2 {
        return None;
    }
    Some(character)
}

/// Reads the UTF-16 code unit of the `\uXXXX` escape at the offset `start`.
fn escaped_code_unit(text: &str, start: usize) -> Option<u16> {
    let digits = text
        .get(start..start + ESCAPE_LENGTH)?
        .strip_prefix("\\u")?;
    u16::from_str_radix(digits, 16).ok()
}
