//! Finds the records of an XML file, each as a small tree. No DTD is read, so no entity can be
//! declared.

use std::io::{self, BufRead, BufReader, Read};

use icelock_base::{Check, Finding, text};
use icelock_site::Limits;
use quick_xml::XmlVersion;
use quick_xml::events::{BytesStart, Event};

use crate::limit;

/// How deeply elements may nest.
const MAX_DEPTH: usize = 64;
/// The most elements and attributes that one record may have. An element of four bytes takes about
/// a hundred in memory.
const MAX_VALUES: usize = 1_000_000;

/// An element or an attribute. Names have no prefix.
#[derive(Default)]
pub struct Element {
    pub name: String,
    pub text: String,
    /// Whether an attribute such as `xsi:nil` marks the element as null.
    pub is_nil: bool,
    /// The element's attributes, and then its child elements.
    pub children: Vec<Element>,
    pub is_attribute: bool,
    pub line: u64,
}

/// An element that has been read to its end.
pub enum Found {
    /// An element that is a row, with everything in it.
    Record(Element),
    /// An element that has ended outside every record. It has only its attributes and those
    /// children that are leaves.
    Other(Element),
}

/// A reader that returns the elements of a file as they end.
pub struct Elements<'a, R> {
    reader: quick_xml::Reader<Metered<R>>,
    record_name: &'a str,
    limits: &'a Limits,
    buffer: Vec<u8>,
    /// The elements that have begun and not yet ended, outermost first.
    open: Vec<Element>,
    /// How many elements are around the open record. It is `None` outside a record.
    record_depth: Option<usize>,
    /// How many elements and attributes the open record has so far.
    values: usize,
    has_root: bool,
}

/// A source that counts lines and bytes, and fails where one record or one text is too long to
/// hold.
struct Metered<R> {
    source: BufReader<R>,
    line: u64,
    bytes: u64,
    /// Reading fails once `bytes` is larger than this.
    max_bytes: u64,
}

impl<'a, R: Read> Elements<'a, R> {
    pub fn new(source: R, record_name: &'a str, limits: &'a Limits) -> Self {
        let metered = Metered {
            source: BufReader::with_capacity(1 << 16, source),
            line: 1,
            bytes: 0,
            max_bytes: 0,
        };
        let mut reader = quick_xml::Reader::from_reader(metered);
        reader.config_mut().expand_empty_elements = true;
        Self {
            reader,
            record_name,
            limits,
            buffer: Vec::new(),
            open: Vec::new(),
            record_depth: None,
            values: 0,
            has_root: false,
        }
    }

    pub fn bytes_read(&self) -> u64 {
        self.reader.get_ref().bytes
    }

    /// Returns how many elements are open.
    pub fn depth(&self) -> usize {
        self.open.len()
    }

    /// Reads to the end of the next record or other element. Returns `None` at the end of the file.
    pub fn next(&mut self) -> Result<Option<Found>, Box<Finding>> {
        let mut buffer = std::mem::take(&mut self.buffer);
        let found = self.next_with_buffer(&mut buffer);
        self.buffer = buffer;
        found.map_err(|refusal| refusal.on_line(self.reader.get_ref().line).into())
    }

    fn next_with_buffer(&mut self, buffer: &mut Vec<u8>) -> Result<Option<Found>, Box<Finding>> {
        loop {
            // The limits apply to a whole record, and outside the records to each event by itself.
            if self.record_depth.is_none() {
                let metered = self.reader.get_mut();
                metered.max_bytes = metered.bytes.saturating_add(self.limits.record_size);
                self.values = 0;
            }

            buffer.clear();
            match self
                .reader
                .read_event_into(buffer)
                .map_err(|cause| self.unreadable(&cause))?
            {
                Event::Start(start) => self.begin_element(&start)?,
                Event::End(_) => {
                    if let Some(found) = self.end_element() {
                        return Ok(Some(found));
                    }
                }
                Event::Text(text) => self.add_text(&text.xml10_content())?,
                Event::CData(text) => self.add_text(&text.xml10_content())?,
                Event::GeneralRef(reference) => {
                    let written = format!("&{};", &*reference);
                    let character =
                        quick_xml::escape::unescape(&written).map_err(|_| unknown_entity())?;
                    self.add_text(&character)?;
                }
                Event::DocType(_) => {
                    let refusal = Finding::error(
                        Check::Format,
                        "the XML has a DTD, which could change what its text means",
                    );
                    return Err(refusal
                        .hint("have it written without its DOCTYPE and without entities")
                        .into());
                }
                Event::Eof if self.open.is_empty() && self.has_root => return Ok(None),
                Event::Eof => return Err(malformed("it ends before its elements are closed")),
                Event::Decl(_) | Event::PI(_) | Event::Comment(_) | Event::Empty(_) => {}
            }
        }
    }

    /// Handles a start tag.
    fn begin_element(&mut self, start: &BytesStart<'_>) -> Result<(), Box<Finding>> {
        let mut element = self.element_with_attributes(start)?;
        if start.name().as_ref() == "diffgr:before" {
            let refusal = Finding::error(
                Check::Format,
                "this DiffGram has earlier versions of its rows too",
            );
            return Err(refusal
                .hint("have it written with XmlWriteMode.IgnoreSchema")
                .into());
        }
        // MySQL writes each value as <field name="column">.
        if element.name == "field" && matches!(&element.children[..], [only] if only.name == "name")
        {
            element.name = element.children.remove(0).text;
        }

        self.values += 1 + element.children.len();
        if self.values > MAX_VALUES {
            let problem = format!(
                "this record has more than {}",
                text::counted(MAX_VALUES, "value")
            );
            return Err(Finding::error(Check::Limit, problem)
                .hint("spread them over several records")
                .into());
        }
        if self.open.len() >= MAX_DEPTH {
            let problem = format!("elements nest more than {MAX_DEPTH} deep");
            return Err(Finding::error(Check::Limit, problem)
                .hint("flatten them")
                .into());
        }

        if self.record_depth.is_none() && element.name == self.record_name {
            self.record_depth = Some(self.open.len());
        }
        self.has_root = true;
        self.open.push(element);
        Ok(())
    }

    /// Makes an element of a start tag. The attributes that hold data become its first children.
    fn element_with_attributes(&self, start: &BytesStart<'_>) -> Result<Element, Box<Finding>> {
        let line = self.reader.get_ref().line;
        let mut element = Element {
            name: start.local_name().as_ref().to_owned(),
            line,
            ..Element::default()
        };
        for attribute in start.attributes() {
            let attribute = attribute
                .map_err(|_| malformed("an attribute is repeated, or lacks its quotes"))?;
            let value = attribute
                .normalized_value(XmlVersion::Implicit1_0)
                .map_err(|_| unknown_entity())?;
            let (name, prefix) = attribute.key.decompose();
            match (prefix.as_ref().map(AsRef::as_ref), name.as_ref()) {
                (Some(_), "nil") | (Some("m"), "null") => {
                    element.is_nil = matches!(value.trim(), "true" | "1")
                }
                // These describe the document, and are not data.
                (Some("xmlns" | "xsi"), _)
                | (None, "xmlns")
                | (Some("xml"), "space")
                | (Some("m"), "type") => {}
                (_, name) => {
                    let name = name.to_owned();
                    let text = value.into_owned();
                    element.children.push(Element {
                        name,
                        text,
                        is_attribute: true,
                        line,
                        ..Element::default()
                    });
                }
            }

            if element.children.len() as u64 > self.limits.columns {
                let max = text::counted(self.limits.columns, "attribute");
                return Err(limit("columns", format!("this element has more than {max}")).into());
            }
        }
        Ok(element)
    }

    /// Handles an end tag. Returns the element, unless it becomes a child of its parent.
    fn end_element(&mut self) -> Option<Found> {
        let element = self.open.pop()?;
        if self.record_depth == Some(self.open.len()) {
            self.record_depth = None;
            return Some(Found::Record(element));
        }
        let Some(parent) = self.open.last_mut() else {
            return Some(Found::Other(element));
        };

        // Outside the records, a parent keeps only leaves, and only as many as a record could have
        // columns.
        let is_in_record = self.record_depth.is_some();
        let is_leaf = element.children.is_empty();
        let parent_has_room = (parent.children.len() as u64) < self.limits.columns;
        if is_in_record || (is_leaf && parent_has_room) {
            parent.children.push(element);
            return None;
        }
        Some(Found::Other(element))
    }

    fn add_text(&mut self, text: &str) -> Result<(), Box<Finding>> {
        // A final Ctrl-Z is DOS's end of file.
        let is_space = text
            .trim_matches([' ', '\t', '\r', '\n', '\u{1a}'])
            .is_empty();
        match self.open.last_mut() {
            Some(element) if self.record_depth.is_some() => element.text += text,
            // Outside the records, it only matters whether an element has any text.
            Some(element) if element.text.is_empty() && !is_space => element.text += text,
            None if !is_space => return Err(malformed("there is text outside its elements")),
            _ => {}
        }
        Ok(())
    }

    /// Returns the finding for an error of quick-xml. Its own message is not used, because that can
    /// quote the file.
    fn unreadable(&self, cause: &quick_xml::Error) -> Box<Finding> {
        let metered = self.reader.get_ref();
        if metered.bytes > metered.max_bytes {
            let longest = bytesize::ByteSize(self.limits.record_size);
            return limit(
                "record_size",
                format!("this record is longer than {longest}"),
            )
            .into();
        }

        match cause {
            quick_xml::Error::Encoding(_) => {
                Finding::error(Check::Format, "this line is not UTF-8 text")
                    .hint(crate::format::STATE_ENCODING)
                    .into()
            }
            quick_xml::Error::IllFormed(_) => {
                malformed("its tags do not pair up, or an & stands by itself")
            }
            _ => malformed("a tag is not closed"),
        }
    }
}

fn malformed(cause: &str) -> Box<Finding> {
    let refusal = Finding::error(
        Check::Format,
        format!("this is not well-formed XML: {cause}"),
    );
    refusal
        .hint("the file is damaged or cut short: have it written anew")
        .into()
}

fn unknown_entity() -> Box<Finding> {
    let refusal = Finding::error(
        Check::Format,
        "this line has an entity that is not one of XML's own",
    );
    refusal
        .hint("have the character itself written, or its number, as in &#160;")
        .into()
}

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(into)?;
        self.consume(length);
        Ok(length)
    }
}

impl<R: Read> BufRead for Metered<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.bytes > self.max_bytes {
            return Err(io::Error::other("a record is too long"));
        }
        self.source.fill_buf()
    }

    fn consume(&mut self, length: usize) {
        self.line += memchr::memchr_iter(b'\n', &self.source.buffer()[..length]).count() as u64;
        self.bytes += length as u64;
        self.source.consume(length);
    }
}

impl Element {
    /// Returns whether the element has any text other than white space.
    pub fn has_text(&self) -> bool {
        !self.text.trim_ascii().is_empty()
    }
}
