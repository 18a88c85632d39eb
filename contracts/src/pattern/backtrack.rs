//! A backtracking matcher that follows ECMA-262 and counts every step. The libraries either count
//! nothing, or count only the times that they backtrack, each of which may cost a pass over the
//! whole value.

use std::collections::HashMap;
use std::ops::Range;

use super::OverBudget;
use super::syntax::{Assertion, Node, Target, Tree};

/// The budget for one value is this many steps, and `STEPS_PER_BYTE` more for each of its bytes.
const BASE_STEPS: usize = 200_000;
const STEPS_PER_BYTE: usize = 64;
/// The limit of the backtracking stack. So many frames take 128 MiB.
const MAX_FRAMES: usize = 1 << 22;
/// The value of a register that holds nothing.
const UNSET: usize = usize::MAX;
/// A capturing group has three registers: where it was last entered, and the start and the end of
/// what it captured.
const REGISTERS_PER_GROUP: usize = 3;

/// A pattern that has been compiled to instructions.
#[derive(Debug)]
pub struct Program {
    instructions: Vec<Instruction>,
    sets: Vec<CharacterSet>,
    /// The number of registers. Those of the groups come first, and then two for each loop.
    registers: usize,
}

#[derive(Debug)]
enum Instruction {
    /// Matches one character of the set with this index.
    Character {
        set: usize,
        is_backward: bool,
    },
    /// Matches a greedy repetition of one character, which needs only one frame however long it
    /// gets.
    Run {
        set: usize,
        min: usize,
        max: usize,
    },
    Assertion(Assertion),
    /// Continues with the next instruction, and tries the instruction at this address if that
    /// fails.
    Fork(usize),
    Jump(usize),
    /// Puts the position in this register.
    SavePosition(usize),
    Zero(usize),
    Unset(Range<usize>),
    /// Ends the group whose registers begin here.
    CloseGroup(usize),
    /// Matches what a group captured. `groups` has the first register of each candidate, because
    /// groups in different alternatives may share a name.
    Backreference {
        groups: Vec<usize>,
        ignores_case: bool,
        is_backward: bool,
    },
    /// Looks ahead or behind. The instructions of its body follow, up to the address `end`.
    Lookaround {
        is_negated: bool,
        end: usize,
    },
    /// Decides whether to run the loop's body, which follows, or to leave the loop for the address
    /// `end`.
    Loop {
        counter: usize,
        min: usize,
        max: usize,
        is_greedy: bool,
        end: usize,
    },
    /// Counts a repetition and returns to the `Loop` at `head`. The register after the counter has
    /// the position at which this repetition began.
    EndLoop {
        counter: usize,
        min: usize,
        head: usize,
    },
    Match,
}

#[derive(Debug)]
struct CharacterSet {
    /// One bit for each ASCII character, so that those need no regular expression.
    ascii: u128,
    all: regex::Regex,
}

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

struct Compiler<'a> {
    program: Program,
    names: &'a [Option<String>],
    /// The index of each character class that has been compiled.
    known_sets: HashMap<&'a str, usize>,
}

struct Matcher<'a> {
    program: &'a Program,
    text: &'a str,
    registers: Vec<usize>,
    frames: Vec<Frame>,
    steps_left: usize,
}

impl Program {
    pub fn compile(tree: &Tree) -> Result<Self, String> {
        let registers = tree.groups.len() * REGISTERS_PER_GROUP;
        let program = Self {
            instructions: Vec::new(),
            sets: Vec::new(),
            registers,
        };
        let mut compiler = Compiler {
            program,
            names: &tree.groups,
            known_sets: HashMap::new(),
        };
        compiler.node(&tree.root, false)?;
        compiler.add(Instruction::Match);
        Ok(compiler.program)
    }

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

impl<'a> Compiler<'a> {
    /// Compiles one node. Inside a look-behind, the text is read backward.
    fn node(&mut self, node: &'a Node, is_backward: bool) -> Result<(), String> {
        match node {
            Node::Character(class) => {
                let set = self.set(class)?;
                self.add(Instruction::Character { set, is_backward });
            }
            Node::Assertion(assertion) => {
                self.add(Instruction::Assertion(*assertion));
            }
            Node::Sequence(nodes) if is_backward => nodes
                .iter()
                .rev()
                .try_for_each(|node| self.node(node, true))?,
            Node::Sequence(nodes) => nodes.iter().try_for_each(|node| self.node(node, false))?,
            Node::Choice(alternatives) => self.choice(alternatives, is_backward)?,
            Node::Capture(group, body) => {
                self.add(Instruction::SavePosition(group * REGISTERS_PER_GROUP));
                self.node(body, is_backward)?;
                self.add(Instruction::CloseGroup(group * REGISTERS_PER_GROUP));
            }
            Node::Lookaround {
                is_behind,
                is_negated,
                body,
            } => {
                let look = self.reserve();
                self.node(body, *is_behind)?;
                let end = self.add(Instruction::Match) + 1;
                self.program.instructions[look] = Instruction::Lookaround {
                    is_negated: *is_negated,
                    end,
                };
            }
            Node::Backreference {
                target,
                ignores_case,
            } => {
                let is_meant = |group: &usize| match target {
                    Target::Number(number) => number == group,
                    Target::Name(name) => self.names[*group].as_ref() == Some(name),
                };
                let groups = (0..self.names.len())
                    .filter(is_meant)
                    .map(|group| group * REGISTERS_PER_GROUP)
                    .collect();
                self.add(Instruction::Backreference {
                    groups,
                    ignores_case: *ignores_case,
                    is_backward,
                });
            }
            Node::Repeat {
                body,
                min,
                max,
                is_greedy,
                groups,
            } => {
                self.repeat(
                    body,
                    *min,
                    max.unwrap_or(usize::MAX),
                    *is_greedy,
                    groups,
                    is_backward,
                )?;
            }
        }
        Ok(())
    }

    /// Compiles a repetition as a counted loop. `groups` are the capturing groups inside its body.
    fn repeat(
        &mut self,
        body: &'a Node,
        min: usize,
        max: usize,
        is_greedy: bool,
        groups: &Range<usize>,
        is_backward: bool,
    ) -> Result<(), String> {
        if let Node::Character(class) = body
            && is_greedy
            && !is_backward
        {
            let set = self.set(class)?;
            self.add(Instruction::Run { set, min, max });
            return Ok(());
        }

        let counter = self.program.registers;
        self.program.registers += 2;
        self.add(Instruction::Zero(counter));

        let head = self.reserve();
        self.add(Instruction::SavePosition(counter + 1));
        self.add(Instruction::Unset(
            groups.start * REGISTERS_PER_GROUP..groups.end * REGISTERS_PER_GROUP,
        ));
        self.node(body, is_backward)?;
        let end = self.add(Instruction::EndLoop { counter, min, head }) + 1;
        self.program.instructions[head] = Instruction::Loop {
            counter,
            min,
            max,
            is_greedy,
            end,
        };
        Ok(())
    }

    fn choice(&mut self, alternatives: &'a [Node], is_backward: bool) -> Result<(), String> {
        let Some((last, others)) = alternatives.split_last() else {
            return Ok(());
        };
        let mut jumps = Vec::new();
        for alternative in others {
            let fork = self.reserve();
            self.node(alternative, is_backward)?;
            let jump = self.reserve();
            self.program.instructions[fork] = Instruction::Fork(jump + 1);
            jumps.push(jump);
        }
        self.node(last, is_backward)?;
        let end = self.program.instructions.len();
        for jump in jumps {
            self.program.instructions[jump] = Instruction::Jump(end);
        }
        Ok(())
    }

    /// Compiles a character class unless it is known already, and returns its index.
    fn set(&mut self, class: &'a str) -> Result<usize, String> {
        if let Some(known) = self.known_sets.get(class) {
            return Ok(*known);
        }
        let all = regex::Regex::new(class)
            .map_err(|_| format!("the characters {class} are not known here"))?;
        let mut ascii = 0_u128;
        for byte in 0..128_u8 {
            ascii |= u128::from(all.is_match(char::from(byte).encode_utf8(&mut [0; 4]))) << byte;
        }
        let number = self.program.sets.len();
        self.program.sets.push(CharacterSet { ascii, all });
        self.known_sets.insert(class, number);
        Ok(number)
    }

    /// Appends an instruction and returns its address.
    fn add(&mut self, instruction: Instruction) -> usize {
        self.program.instructions.push(instruction);
        self.program.instructions.len() - 1
    }

    /// Keeps a place for an instruction that needs a later address.
    fn reserve(&mut self) -> usize {
        self.add(Instruction::Match)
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
