//! YAML for contracts and metric files. Every value keeps its line, for messages, and its spelling,
//! so that `0.10` stays exact and the country code `NO` stays text.

use std::collections::HashMap;
use std::sync::Arc;

use icelock_trust::{Error, Result, text};
use saphyr_parser::{Event, Parser, ScalarStyle};

use crate::Source;

const DEEPEST: usize = 64;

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
    pub fn parse(source: &Source) -> Result<Node> {
        let file: Arc<str> = source.name.as_str().into();
        let mut builder = Builder { file, anchors: HashMap::new(), open: Vec::new(), documents: Vec::new() };
        for event in Parser::new_from_str(&without_surrogates(source.text()?)) {
            let (event, span) = event.map_err(|error| {
                Error::invalid(format!("{}:{}: not valid YAML: {}", source.name, error.marker().line(), error.info()))
                    .hint("check the indentation and the quotes on that line and the one before")
            })?;
            builder.take(event, span.start.line())?;
        }
        builder.documents.retain(|document| !document.is_null());
        match builder.documents.as_slice() {
            [document] => Ok(document.clone()),
            [] => Err(Error::invalid(format!("{} is empty", source.name))),
            [_, second, ..] => Err(second.error("a second document begins here").hint("keep one document in a file")),
        }
    }

    /// `file:line`.
    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }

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
            _ => Err(self.error("expected a single value here")),
        }
    }

    pub fn flag(&self) -> Result<bool> {
        self.text()?.to_lowercase().parse().map_err(|_| self.error("expected true or false here"))
    }

    pub fn whole_number(&self) -> Result<u64> {
        self.text()?.parse().map_err(|_| self.error("expected a whole number, 0 or more, here"))
    }

    pub fn list(&self) -> Result<&[Node]> {
        match &*self.value {
            Value::List(items) => Ok(items),
            _ => Err(self.error("expected a list here")),
        }
    }

    /// The value under `key`. A null counts as absent.
    pub fn get(&self, key: &str) -> Option<&Node> {
        let Value::Map(entries) = &*self.value else { return None };
        let found = entries.iter().find(|(name, _)| name.text().is_ok_and(|name| name == key));
        found.map(|(_, value)| value).filter(|value| !value.is_null())
    }

    pub fn require(&self, key: &str) -> Result<&Node> {
        self.get(key).ok_or_else(|| self.error(format!("`{key}` is missing")).hint("add it"))
    }

    pub fn text_of(&self, key: &str) -> Result<Option<&str>> {
        self.get(key).map(Node::text).transpose()
    }

    pub fn flag_of(&self, key: &str) -> Result<Option<bool>> {
        self.get(key).map(Node::flag).transpose()
    }

    pub fn list_of(&self, key: &str) -> Result<&[Node]> {
        self.get(key).map_or(Ok(&[]), Node::list)
    }

    /// The keys and values of a mapping. Anything else has none.
    pub fn entries(&self) -> &[(Node, Node)] {
        if let Value::Map(entries) = &*self.value { entries } else { &[] }
    }

    /// Requires a mapping with none but the `known` keys. A misspelt key would otherwise be a rule that never runs.
    pub fn allow(&self, known: &[&[&str]]) -> Result<()> {
        let Value::Map(entries) = &*self.value else { return Err(self.error("expected `key: value` pairs here")) };
        let known = known.concat();
        for (key, _) in entries {
            let name = key.text()?;
            if !known.contains(&name) {
                let hint = if known.is_empty() { "remove it".to_owned() } else { text::suggest(name, known) };
                return Err(key.error(format!("unknown key `{name}`")).hint(hint));
            }
        }
        Ok(())
    }
}

struct Builder {
    file: Arc<str>,
    anchors: HashMap<usize, Node>,
    open: Vec<Open>,
    documents: Vec<Node>,
}

struct Open {
    line: usize,
    anchor: usize,
    items: Vec<Node>,
}

impl Builder {
    fn take(&mut self, event: Event<'_>, line: usize) -> Result<()> {
        let here = self.node(line, Value::Null);
        let (node, anchor) = match event {
            Event::Scalar(text, style, anchor, _) => {
                let is_null = style == ScalarStyle::Plain && matches!(&*text, "" | "~" | "null" | "Null" | "NULL");
                (
                    if is_null {
                        here
                    } else {
                        Node {
                            is_quoted: style != ScalarStyle::Plain,
                            ..self.node(line, Value::Scalar(text.into_owned()))
                        }
                    },
                    anchor,
                )
            }
            Event::Alias(anchor) => {
                (self.anchors.get(&anchor).cloned().ok_or_else(|| here.error("this alias refers to itself"))?, 0)
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                self.open.push(Open { line, anchor, items: Vec::new() });
                return if self.open.len() > DEEPEST { Err(here.error("this is nested too deeply")) } else { Ok(()) };
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(Open { line, anchor, items }) = self.open.pop() else { return Ok(()) };
                let value = if event == Event::SequenceEnd { Value::List(items) } else { mapping(&items)? };
                (self.node(line, value), anchor)
            }
            _ => return Ok(()),
        };
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        self.open.last_mut().map_or(&mut self.documents, |open| &mut open.items).push(node);
        Ok(())
    }

    fn node(&self, line: usize, value: Value) -> Node {
        Node { file: self.file.clone(), line, is_quoted: false, value: Arc::new(value) }
    }
}

/// Pairs keys with values, and applies `<<` merges beneath the keys that are written out.
fn mapping(items: &[Node]) -> Result<Value> {
    let (mut entries, mut merged) = (Vec::new(), Vec::new());
    let has =
        |entries: &[(Node, Node)], key: &Node| entries.iter().any(|(other, _)| other.text().ok() == key.text().ok());
    for [key, value] in items.as_chunks().0 {
        match (key.text()?, &*value.value) {
            ("<<", Value::Map(inherited)) => merged.extend(inherited.iter().cloned()),
            (name, _) if has(&entries, key) => {
                return Err(key.error(format!("`{name}` stands twice")).hint("remove one"));
            }
            _ => entries.push((key.clone(), value.clone())),
        }
    }
    for entry in merged {
        if !has(&entries, &entry.0) {
            entries.push(entry);
        }
    }
    Ok(Value::Map(entries))
}

/// JSON escapes a character beyond the first plane as two halves, which YAML does not allow.
fn without_surrogates(text: &str) -> String {
    let (mut joined, mut rest) = (String::new(), text);
    while let Some(at) = rest.find('\\').filter(|_| text.trim_start().starts_with('{')) {
        let half = |from: usize| u16::from_str_radix(rest.get(from..from + 6)?.strip_prefix("\\u")?, 16).ok();
        let whole = half(at).zip(half(at + 6)).and_then(|(high, low)| char::decode_utf16([high, low]).next()?.ok());
        let whole = whole.filter(|whole| whole.len_utf16() == 2);
        let kept = if whole.is_some() { at } else { at + 1 + usize::from(rest[at + 1..].starts_with('\\')) };
        joined.push_str(&rest[..kept]);
        joined.extend(whole);
        rest = &rest[if whole.is_some() { at + 12 } else { kept }..];
    }
    joined + rest
}
