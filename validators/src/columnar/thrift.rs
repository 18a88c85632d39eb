//! Just enough of Thrift's compact protocol to see what a Parquet file claims. The parquet crate sets aside memory
//! for a claim before it can be asked what the claim is.

use std::io::{self, Read, Take};

const DEEPEST: usize = 32;

// The kinds of values.
const TRUE: u8 = 1;
const FALSE: u8 = 2;
const BYTE: u8 = 3;
const I16: u8 = 4;
pub const I32: u8 = 5;
const I64: u8 = 6;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
pub const LIST: u8 = 9;
const SET: u8 = 10;
pub const STRUCT: u8 = 12;

pub struct Thrift<R> {
    source: Take<R>,
    /// Some list has claimed more entries than there are bytes left.
    pub has_false_count: bool,
}

impl<R: Read> Thrift<R> {
    pub fn new(source: R, bytes: u64) -> Self {
        Self { source: source.take(bytes), has_false_count: false }
    }

    pub fn bytes_left(&self) -> u64 {
        self.source.limit()
    }

    /// Gives `visit` the id and the kind of each field of a struct. It must read or skip the value.
    pub fn fields(&mut self, visit: &mut dyn FnMut(&mut Self, i64, u8) -> io::Result<()>) -> io::Result<()> {
        let mut id = 0_i64;
        loop {
            let header = self.byte()?;
            if header == 0 {
                return Ok(());
            }
            id = if header >> 4 == 0 { self.integer()? } else { id.saturating_add(i64::from(header >> 4)) };
            visit(self, id, header & 15)?;
        }
    }

    /// Reads a struct, and returns its 32-bit field with this id, or 0.
    pub fn field_of_struct(&mut self, wanted: i64) -> io::Result<i64> {
        let mut found = 0;
        self.fields(&mut |thrift, id, kind| {
            if id != wanted || kind != I32 {
                return thrift.skip(kind);
            }
            found = thrift.integer()?;
            Ok(())
        })?;
        Ok(found)
    }

    /// The number of a list's entries, and their kind.
    pub fn list(&mut self) -> io::Result<(u64, u8)> {
        let header = self.byte()?;
        let count = if header >> 4 == 15 { self.varint()? } else { u64::from(header >> 4) };
        if count > self.bytes_left() {
            self.has_false_count = true;
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok((count, header & 15))
    }

    pub fn integer(&mut self) -> io::Result<i64> {
        let zigzag = self.varint()?;
        Ok((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
    }

    pub fn skip(&mut self, kind: u8) -> io::Result<()> {
        self.skip_within(kind, DEEPEST)
    }

    fn skip_within(&mut self, kind: u8, levels: usize) -> io::Result<()> {
        match kind {
            _ if levels == 0 => Err(io::ErrorKind::InvalidData.into()),
            TRUE | FALSE => Ok(()),
            BYTE => self.skip_bytes(1),
            I16 | I32 | I64 => self.varint().map(drop),
            DOUBLE => self.skip_bytes(8),
            BINARY => {
                let length = self.varint()?;
                self.skip_bytes(length)
            }
            LIST | SET => match self.list()? {
                (count, TRUE | FALSE) => self.skip_bytes(count),
                (count, kind) => (0..count).try_for_each(|_| self.skip_within(kind, levels - 1)),
            },
            STRUCT => self.fields(&mut |thrift, _, kind| thrift.skip_within(kind, levels - 1)),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    fn skip_bytes(&mut self, count: u64) -> io::Result<()> {
        io::copy(&mut self.source.by_ref().take(count), &mut io::sink()).map(drop)
    }

    fn varint(&mut self) -> io::Result<u64> {
        let mut number = 0;
        for shift in (0..64_u32).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(io::ErrorKind::InvalidData.into())
    }

    fn byte(&mut self) -> io::Result<u8> {
        let mut byte = [0];
        self.source.read_exact(&mut byte)?;
        Ok(byte[0])
    }
}
