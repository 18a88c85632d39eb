//! Reads just enough of Thrift's compact protocol to see what sizes a Parquet file claims. The
//! parquet crate cannot be used for this, because it allocates memory for a claimed size before it
//! can be asked what that size is.

use std::io::{self, Read, Take};

/// How deeply a skipped value may nest.
const MAX_DEPTH: usize = 32;

// These are the protocol's codes for the kinds of values.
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

/// A reader of Thrift values that stops after a given number of bytes.
pub struct Thrift<R> {
    source: Take<R>,
    /// Whether some list has claimed more entries than there are bytes left.
    pub has_false_count: bool,
}

impl<R: Read> Thrift<R> {
    pub fn new(source: R, bytes: u64) -> Self {
        Self {
            source: source.take(bytes),
            has_false_count: false,
        }
    }

    pub fn bytes_left(&self) -> u64 {
        self.source.limit()
    }

    /// Reads a struct, and calls `visit` with the id and the kind of each field. `visit` must read
    /// or skip the value.
    pub fn for_each_field(
        &mut self,
        visit: &mut dyn FnMut(&mut Self, i64, u8) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut id = 0_i64;
        loop {
            let header = self.read_byte()?;
            if header == 0 {
                return Ok(());
            }

            // The high four bits are the difference from the previous id. If they are zero, the id
            // follows in full.
            let id_delta = header >> 4;
            let kind = header & 15;
            id = if id_delta == 0 {
                self.read_integer()?
            } else {
                id.saturating_add(i64::from(id_delta))
            };
            visit(self, id, kind)?;
        }
    }

    /// Reads a struct, and returns its 32-bit field with the given id, or 0 if it has none.
    pub fn read_struct_field(&mut self, wanted_id: i64) -> io::Result<i64> {
        let mut found = 0;
        self.for_each_field(&mut |thrift, id, kind| {
            if id != wanted_id || kind != I32 {
                return thrift.skip(kind);
            }
            found = thrift.read_integer()?;
            Ok(())
        })?;
        Ok(found)
    }

    /// Reads the header of a list, and returns the number of its entries and their kind.
    pub fn read_list_header(&mut self) -> io::Result<(u64, u8)> {
        // The high four bits are the count. If they are all set, the count follows in full.
        let header = self.read_byte()?;
        let short_count = header >> 4;
        let count = if short_count == 15 {
            self.read_varint()?
        } else {
            u64::from(short_count)
        };

        if count > self.bytes_left() {
            self.has_false_count = true;
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok((count, header & 15))
    }

    pub fn read_integer(&mut self) -> io::Result<i64> {
        let zigzag = self.read_varint()?;
        Ok((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
    }

    /// Skips one value of the given kind.
    pub fn skip(&mut self, kind: u8) -> io::Result<()> {
        self.skip_within(kind, MAX_DEPTH)
    }

    fn skip_within(&mut self, kind: u8, levels_left: usize) -> io::Result<()> {
        if levels_left == 0 {
            return Err(io::ErrorKind::InvalidData.into());
        }

        match kind {
            // A boolean field has its value in its header.
            TRUE | FALSE => Ok(()),
            BYTE => self.skip_bytes(1),
            I16 | I32 | I64 => {
                self.read_varint()?;
                Ok(())
            }
            DOUBLE => self.skip_bytes(8),
            BINARY => {
                let length = self.read_varint()?;
                self.skip_bytes(length)
            }
            LIST | SET => {
                let (count, entry_kind) = self.read_list_header()?;
                // In a list, each boolean takes one byte.
                if matches!(entry_kind, TRUE | FALSE) {
                    return self.skip_bytes(count);
                }
                for _ in 0..count {
                    self.skip_within(entry_kind, levels_left - 1)?;
                }
                Ok(())
            }
            STRUCT => self
                .for_each_field(&mut |thrift, _, kind| thrift.skip_within(kind, levels_left - 1)),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    fn skip_bytes(&mut self, count: u64) -> io::Result<()> {
        io::copy(&mut self.source.by_ref().take(count), &mut io::sink())?;
        Ok(())
    }

    fn read_varint(&mut self) -> io::Result<u64> {
        let mut number = 0;
        for shift in (0..64_u32).step_by(7) {
            let byte = self.read_byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(io::ErrorKind::InvalidData.into())
    }

    fn read_byte(&mut self) -> io::Result<u8> {
        let mut byte = [0];
        self.source.read_exact(&mut byte)?;
        Ok(byte[0])
    }
}
