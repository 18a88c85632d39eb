use icelock_site::yaml::Node;
use icelock_trust::Result;

use crate::contract::unenforceable;
use crate::time::TimeFormat;

/// How text files are read. It stands in the contract because the sender holds that too.
#[derive(Debug, Clone, Default)]
pub struct Reading {
    pub null_tokens: Vec<String>,
    pub delimiter: Option<u8>,
    pub encoding: Option<&'static encoding_rs::Encoding>,
    pub decimal_comma: Option<bool>,
    pub(crate) date_format: Option<TimeFormat>,
}

impl Reading {
    pub(crate) const SETTINGS: [&str; 5] = ["nullTokens", "delimiter", "dateFormat", "decimalSeparator", "encoding"];

    /// `name` is one of [`Reading::SETTINGS`].
    pub(crate) fn set(&mut self, name: &str, value: &Node) -> Result<()> {
        match name {
            "nullTokens" => {
                for token in value.list().unwrap_or(std::slice::from_ref(value)) {
                    let unquoted_null = || token.error("YAML reads this as no value").hint("put it in quotes: 'NULL'");
                    self.null_tokens.push(token.text().map_err(|_| unquoted_null())?.to_owned());
                }
            }
            "delimiter" => {
                self.delimiter = Some(match value.text()?.as_bytes() {
                    b"tab" | b"\\t" => b'\t',
                    [byte] if !b"\"\r\n".contains(byte) => *byte,
                    _ => {
                        return Err(value
                            .error("this cannot be a delimiter")
                            .hint("give one ASCII character, or `tab`"));
                    }
                });
            }
            "dateFormat" => self.date_format = Some(time_format(value)?),
            "decimalSeparator" => {
                self.decimal_comma = Some(match value.text()? {
                    mark @ ("," | ".") => mark == ",",
                    _ => return Err(value.error("this cannot be a decimal separator").hint("give ',' or '.'")),
                });
            }
            _ => {
                let encoding = encoding_rs::Encoding::for_label_no_replacement(value.text()?.as_bytes());
                self.encoding = Some(encoding.ok_or_else(|| {
                    value
                        .error("this is not an encoding")
                        .hint("give one such as utf-8, utf-16le, windows-1252 or shift_jis")
                })?);
            }
        }
        Ok(())
    }
}

pub(crate) fn time_format(node: &Node) -> Result<TimeFormat> {
    TimeFormat::parse(node.text()?).map_err(|part| {
        unenforceable(node, format_args!("a date format with {part}"))
            .hint("use yyyy, MM, MMM, dd, HH, hh, a, mm, ss, SSS and XXX, with other letters in single quotes")
    })
}
