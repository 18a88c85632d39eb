//! Recognises Python's pickle format, by following its opcodes without running them.
//!
//! The older protocols have no mark, and Python runs each opcode before it reads the next. So a
//! file counts as a pickle as soon as it would call something, however it goes on. Wherever this
//! is simpler than Python's own reader, it accepts more.

use crate::examine::blob::{Blob, Input};
use crate::unpack::{Failure, UnpackResult};

/// What the opcodes so far would have done.
#[derive(Default)]
struct Machine {
    opcodes: u64,
    /// No more values than this are on the stack.
    values: u64,
    marks: u64,
    states_protocol: bool,
    has_import: bool,
    has_memo: bool,
}

/// Returns whether Python would load the file as a pickle, or as a NumPy array that holds one.
pub fn is_pickle(blob: Blob<'_>) -> UnpackResult<bool> {
    let mut input = blob.input("pickle")?;
    let outcome = if blob.head(6)?.starts_with(b"\x93NUMPY") {
        has_objects(&mut input)
    } else {
        Machine::default().run(&mut input)
    };
    match outcome {
        Err(Failure::Refused(_)) => Ok(false),
        other => other,
    }
}

/// NumPy pickles the elements of an array of objects. There are many ways to write that data type,
/// so this asks whether a pickle follows the header.
fn has_objects(input: &mut Input<'_>) -> UnpackResult<bool> {
    let [.., major_version, _] = input.array::<8>()?;
    let length = match major_version {
        1 => u16::from_le_bytes(input.array()?).into(),
        _ => input.u32()?.into(),
    };
    input.skip(length)?;
    Machine::default().run(input)
}

impl Machine {
    fn run(&mut self, input: &mut Input<'_>) -> UnpackResult<bool> {
        loop {
            let opcode = input.byte()?;
            if opcode == b'.' {
                let is_plain_data = input.remaining() == 0 && self.has_memo;
                return Ok(
                    self.values > 0 && (self.states_protocol || self.has_import || is_plain_data)
                );
            }
            if !self.read_argument(opcode, input)? || !self.change_stack(opcode) {
                return Ok(false);
            }
            self.opcodes += 1;
            let is_call = matches!(opcode, b'R' | b'b' | b'i' | b'o' | 0x81 | 0x92);
            if (is_call && self.has_import) || (self.states_protocol && self.opcodes > 4) {
                return Ok(true);
            }
        }
    }

    /// Reads past an opcode's argument. Returns false if Python would stop there.
    fn read_argument(&mut self, opcode: u8, input: &mut Input<'_>) -> UnpackResult<bool> {
        let length = match opcode {
            0x80 => {
                let protocol = input.byte()?;
                self.states_protocol |= self.opcodes == 0 && protocol >= 2;
                return Ok(protocol <= 5);
            }
            b'c' | b'i' => {
                self.has_import = true;
                return Ok(is_python_name(&input.line()?) && is_python_name(&input.line()?));
            }
            b'p' => {
                let index = input.line()?;
                self.has_memo |= !index.is_empty() && index.iter().all(u8::is_ascii_digit);
                0
            }
            b'I' | b'L' | b'S' | b'V' | b'F' | b'g' | b'P' => {
                input.line()?;
                0
            }
            b'q' => {
                self.has_memo |= input.byte()? == 0;
                0
            }
            b'K' | b'h' | 0x82 => 1,
            b'M' | 0x83 => 2,
            b'J' | b'j' | b'r' | 0x84 => 4,
            b'G' | 0x95 => 8,
            b'U' | b'C' | 0x8a | 0x8c => input.byte()?.into(),
            b'T' | b'B' | b'X' | 0x8b => input.u32()?.into(),
            0x8d | 0x8e | 0x96 => input.u64()?,
            _ => 0,
        };
        self.has_import |= opcode == 0x93;
        input.skip(length)?;
        Ok(true)
    }

    /// Applies an opcode to the stack. Returns false if it is none, or lacks its operands.
    fn change_stack(&mut self, opcode: u8) -> bool {
        let (taken, given) = match opcode {
            b'(' => {
                self.marks += 1;
                (0, 1)
            }
            // These take everything above a mark, which is at least the mark itself.
            b'l' | b't' | b'd' | b'i' | b'o' | 0x91 | b'e' | b'u' | b'1' | 0x90 => {
                let Some(marks) = self.marks.checked_sub(1) else {
                    return false;
                };
                self.marks = marks;
                (1, 1)
            }
            0x80 | 0x95 => (0, 0),
            b'0' => (1, 0),
            b'2' => (1, 2),
            b'p' | b'q' | b'r' | b'Q' | 0x85 | 0x94 | 0x98 => (1, 1),
            b'a' | b'R' | b'b' | 0x81 | 0x86 | 0x93 => (2, 1),
            b's' | 0x87 | 0x92 => (3, 1),
            b'I' | b'J' | b'K' | b'M' | b'L' | b'S' | b'T' | b'U' | b'B' | b'C' | b'N' | b'V'
            | b'X' | b'F' | b'G' | b']' | b')' | b'}' | b'g' | b'h' | b'j' | b'c' | b'P' => (0, 1),
            0x82..=0x84 | 0x88..=0x8f | 0x96 | 0x97 => (0, 1),
            _ => return false,
        };
        match self.values.checked_sub(taken) {
            Some(left) => self.values = left + given,
            None => return false,
        }
        true
    }
}

fn is_python_name(name: &[u8]) -> bool {
    let is_allowed =
        |byte: &u8| byte.is_ascii_alphanumeric() || b"_.".contains(byte) || *byte >= 0x80;
    !name.is_empty() && name.iter().all(is_allowed)
}
