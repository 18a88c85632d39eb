//! A backtracking matcher that follows ECMA-262 and counts every step. The libraries either count
//! nothing, or count only the times that they backtrack, each of which may cost a pass over the
//! whole value.

use super::OverBudget;
use super::program::{CharacterSet, Instruction, Program};
use super::syntax::Assertion;

/// The budget for one value is this many steps, and `STEPS_PER_BYTE` more for each of its bytes.
const BASE_STEPS: usize = 200_000;
const STEPS_PER_BYTE: usize = 64;
/// The limit of the backtracking stack. So many frames take 128 MiB.
const MAX_FRAMES: usize = 1 << 22;
/// The value of a register that holds nothing.
const UNSET: usize = usize::MAX;

/// An entry of the backtracking stack, which says what to do when the matcher backtracks to it.
enum Frame {
    /// Tries another alternative.
    Resume { address: usize, position: usize },
    /// Resumes one character before `position`, and so on down to `earliest`.
    ShortenRun {
        address: usize,
        earliest: usize,
        position: usize,
    },
    /// Undoes a write to a register.
    Restore { register: usize, value: usize },
}

struct Matcher<'a> {
    program: &'a Program,
    text: &'a str,
    registers: Vec<usize>,
    frames: Vec<Frame>,
    steps_left: usize,
}

impl Program {
    /// Returns whether the pattern matches anywhere in the text.
    pub fn matches(&self, text: &str) -> Result<bool, OverBudget> {
        let mut matcher = Matcher {
            program: self,
            text,
            registers: vec![UNSET; self.registers],
            frames: Vec::new(),
            steps_left: BASE_STEPS + STEPS_PER_BYTE * text.len(),
        };

        let is_anchored = matches!(
            self.instructions.first(),
            Some(Instruction::Assertion(Assertion::Start))
        );
        let last_start = if is_anchored { 0 } else { text.len() };
        for start in (0..=last_start).filter(|start| text.is_char_boundary(*start)) {
            if matcher.run(0, start)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl<'a> Matcher<'a> {
    /// Runs from `address` until the program matches or no alternative is left. After a failure,
    /// the frames and the registers are as they were.
    fn run(&mut self, mut address: usize, mut position: usize) -> Result<bool, OverBudget> {
        let base = self.frames.len();
        while !matches!(self.program.instructions[address], Instruction::Match) {
            self.spend(1)?;
            let next = match self.step(address, position)? {
                Some(next) => Some(next),
                None => self.backtrack(base),
            };
            let Some(next) = next else { return Ok(false) };
            (address, position) = next;
        }
        Ok(true)
    }

    /// Executes one instruction. Returns the next address and position, or `None` if this
    /// alternative fails.
    fn step(
        &mut self,
        address: usize,
        position: usize,
    ) -> Result<Option<(usize, usize)>, OverBudget> {
        let program = self.program;
        let next = address + 1;
        match &program.instructions[address] {
            Instruction::Character { set, is_backward } => {
                return Ok(self
                    .match_character(&program.sets[*set], position, *is_backward)
                    .map(|after| (next, after)));
            }
            Instruction::Run { set, min, max } => {
                let end = self.match_run(&program.sets[*set], *min, *max, next, position)?;
                return Ok(end.map(|end| (next, end)));
            }
            Instruction::Assertion(assertion) if !self.is_at(*assertion, position) => {
                return Ok(None);
            }
            Instruction::Assertion(_) | Instruction::Match => {}
            Instruction::Fork(other) => self.frames.push(Frame::Resume {
                address: *other,
                position,
            }),
            Instruction::Jump(target) => return Ok(Some((*target, position))),
            Instruction::SavePosition(register) => self.store(*register, position),
            Instruction::Zero(register) => self.store(*register, 0),
            Instruction::Unset(registers) => {
                self.spend(registers.len())?;
                for register in registers.clone() {
                    self.store(register, UNSET);
                }
            }
            Instruction::CloseGroup(group) => {
                let entered = self.registers[*group];
                self.store(group + 1, entered.min(position));
                self.store(group + 2, entered.max(position));
            }
            Instruction::Backreference {
                groups,
                ignores_case,
                is_backward,
            } => {
                let captured = self.captured_text(groups);
                self.spend(captured.len())?;
                return Ok(self
                    .match_text(captured, position, *ignores_case, *is_backward)
                    .map(|after| (next, after)));
            }
            Instruction::Lookaround { is_negated, end } => {
                if self.look_around(next, position)? == *is_negated {
                    return Ok(None);
                }
                return Ok(Some((*end, position)));
            }
            Instruction::Loop {
                counter,
                min,
                max,
                is_greedy,
                end,
            } => {
                let count = self.registers[*counter];
                if count >= *max {
                    return Ok(Some((*end, position)));
                }
                if count >= *min {
                    let (first, second) = if *is_greedy {
                        (next, *end)
                    } else {
                        (*end, next)
                    };
                    self.frames.push(Frame::Resume {
                        address: second,
                        position,
                    });
                    return Ok(Some((first, position)));
                }
            }
            Instruction::EndLoop { counter, min, head } => {
                let count = self.registers[*counter];
                // A repetition that is not required may not be empty.
                if count >= *min && self.registers[counter + 1] == position {
                    return Ok(None);
                }
                self.store(*counter, count + 1);
                return Ok(Some((*head, position)));
            }
        }
        Ok(Some((next, position)))
    }

    /// Matches as many characters of the set as it may, and returns the position after them. If
    /// fewer would do, it leaves a frame that tries those at the address `next`.
    #[inline]
    fn match_run(
        &mut self,
        set: &CharacterSet,
        min: usize,
        max: usize,
        next: usize,
        position: usize,
    ) -> Result<Option<usize>, OverBudget> {
        let mut count = 0;
        let mut earliest = position;
        let mut end = position;
        while count < max
            && let Some(after) = self.match_character(set, end, false)
        {
            count += 1;
            end = after;
            if count == min {
                earliest = end;
            }
        }

        self.spend(count)?;
        if count < min {
            return Ok(None);
        }
        if end > earliest {
            self.frames.push(Frame::ShortenRun {
                address: next,
                earliest,
                position: end,
            });
        }
        Ok(Some(end))
    }

    /// Returns the text of the first of these groups that has captured any. Each is given by its
    /// first register.
    fn captured_text(&self, groups: &[usize]) -> &'a str {
        let text = self.text;
        match groups
            .iter()
            .find(|group| self.registers[**group + 1] != UNSET)
        {
            Some(group) => &text[self.registers[group + 1]..self.registers[group + 2]],
            // A group that has captured nothing matches the empty text.
            None => "",
        }
    }

    /// Returns whether the body of a lookaround, which begins at the address `body`, matches at
    /// this position.
    fn look_around(&mut self, body: usize, position: usize) -> Result<bool, OverBudget> {
        let base = self.frames.len();
        let is_found = self.run(body, position)?;
        // No other way through the body is ever tried, but what it captured must be undone on
        // backtracking.
        let inner = self.frames.split_off(base);
        self.frames.extend(
            inner
                .into_iter()
                .filter(|frame| matches!(frame, Frame::Restore { .. })),
        );
        Ok(is_found)
    }

    /// Unwinds the stack, no further than `base`, and returns the address and position of the next
    /// alternative.
    fn backtrack(&mut self, base: usize) -> Option<(usize, usize)> {
        while self.frames.len() > base {
            match self.frames.pop()? {
                Frame::Restore { register, value } => self.registers[register] = value,
                Frame::Resume { address, position } => return Some((address, position)),
                Frame::ShortenRun {
                    address,
                    earliest,
                    position,
                } => {
                    let position = position - self.text[..position].chars().next_back()?.len_utf8();
                    if position > earliest {
                        self.frames.push(Frame::ShortenRun {
                            address,
                            earliest,
                            position,
                        });
                    }
                    return Some((address, position));
                }
            }
        }
        None
    }

    /// Returns the position beyond the next character, if that character is in the set.
    fn match_character(
        &self,
        set: &CharacterSet,
        position: usize,
        is_backward: bool,
    ) -> Option<usize> {
        let (found, beyond) = self.next_char(position, is_backward)?;
        let is_in = if found.is_ascii() {
            (set.ascii >> u32::from(found)) & 1 == 1
        } else {
            set.all.is_match(found.encode_utf8(&mut [0; 4]))
        };
        if is_in { Some(beyond) } else { None }
    }

    /// Returns the position beyond `wanted`, if that text comes next.
    fn match_text(
        &self,
        wanted: &str,
        mut position: usize,
        ignores_case: bool,
        is_backward: bool,
    ) -> Option<usize> {
        let mut wanted = wanted.chars();
        while let Some(expected) = if is_backward {
            wanted.next_back()
        } else {
            wanted.next()
        } {
            let (found, beyond) = self.next_char(position, is_backward)?;
            let is_same = found == expected
                || (ignores_case && found.to_lowercase().eq(expected.to_lowercase()));
            if !is_same {
                return None;
            }
            position = beyond;
        }
        Some(position)
    }

    /// Returns the next character in the direction of reading, and the position beyond it.
    fn next_char(&self, position: usize, is_backward: bool) -> Option<(char, usize)> {
        if is_backward {
            self.text[..position]
                .chars()
                .next_back()
                .map(|found| (found, position - found.len_utf8()))
        } else {
            self.text[position..]
                .chars()
                .next()
                .map(|found| (found, position + found.len_utf8()))
        }
    }

    fn is_at(&self, assertion: Assertion, position: usize) -> bool {
        let before = self.text[..position].chars().next_back();
        let after = self.text[position..].chars().next();
        let is_word =
            |side: Option<char>| side.is_some_and(|c| c.is_ascii_alphanumeric() || c == '_');
        let ends_line =
            |side: Option<char>| matches!(side, None | Some('\n' | '\r' | '\u{2028}' | '\u{2029}'));
        match assertion {
            Assertion::Start => before.is_none(),
            Assertion::End => after.is_none(),
            Assertion::LineStart => ends_line(before),
            Assertion::LineEnd => ends_line(after),
            Assertion::WordBoundary => is_word(before) != is_word(after),
            Assertion::NotWordBoundary => is_word(before) == is_word(after),
        }
    }

    /// Writes to a register in a way that backtracking undoes.
    fn store(&mut self, register: usize, value: usize) {
        let earlier = std::mem::replace(&mut self.registers[register], value);
        self.frames.push(Frame::Restore {
            register,
            value: earlier,
        });
    }

    /// Takes steps from the budget. Fails if too few are left, or if the stack is full.
    fn spend(&mut self, steps: usize) -> Result<(), OverBudget> {
        if steps > self.steps_left || self.frames.len() >= MAX_FRAMES {
            return Err(OverBudget);
        }
        self.steps_left -= steps;
        Ok(())
    }
}
