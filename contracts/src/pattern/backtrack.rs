//! Matching as ECMA-262 describes it, with every step counted. The libraries either count nothing, or count only
//! the times that they go back, each of which may cost a pass over the whole value.

use std::collections::HashMap;
use std::ops::Range;

use super::OverBudget;
use super::syntax::{Edge, Node, Target, Tree};

const FREE_STEPS: usize = 200_000;
const STEPS_FOR_EACH_BYTE: usize = 64;
/// So many take 128 MiB.
const MOST_FRAMES: usize = 1 << 22;
const UNSET: usize = usize::MAX;
/// Where the group was last entered, and the start and the end of what it holds.
const REGISTERS_OF_A_GROUP: usize = 3;

#[derive(Debug)]
pub struct Program {
    instructions: Vec<Instruction>,
    sets: Vec<Set>,
    registers: usize,
}

#[derive(Debug)]
enum Instruction {
    Character {
        set: usize,
        is_backward: bool,
    },
    /// A greedy repetition of one character, which needs one frame however long it gets.
    Run {
        set: usize,
        least: usize,
        most: usize,
    },
    Edge(Edge),
    /// Goes on, and tries the instruction at this address if that fails.
    Fork(usize),
    Jump(usize),
    /// Puts the position in this register.
    Mark(usize),
    Zero(usize),
    Unset(Range<usize>),
    /// Ends the group whose registers begin here.
    Close(usize),
    /// Groups in different alternatives may share a name.
    Reference {
        groups: Vec<usize>,
        ignores_case: bool,
        is_backward: bool,
    },
    /// Its body follows, up to `end`.
    Look {
        is_negated: bool,
        end: usize,
    },
    Loop {
        counter: usize,
        least: usize,
        most: usize,
        is_greedy: bool,
        end: usize,
    },
    /// The register after the counter has the position at which this repetition began.
    Again {
        counter: usize,
        least: usize,
        head: usize,
    },
    Match,
}

#[derive(Debug)]
struct Set {
    ascii: u128,
    all: regex::Regex,
}

/// What to do on going back.
enum Frame {
    Resume {
        address: usize,
        position: usize,
    },
    /// Resumes one character before `position`, and so on down to `earliest`.
    GiveBack {
        address: usize,
        earliest: usize,
        position: usize,
    },
    Restore {
        register: usize,
        value: usize,
    },
}

struct Compiler<'a> {
    program: Program,
    names: &'a [Option<String>],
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
        let registers = tree.groups.len() * REGISTERS_OF_A_GROUP;
        let program = Self { instructions: Vec::new(), sets: Vec::new(), registers };
        let mut compiler = Compiler { program, names: &tree.groups, known_sets: HashMap::new() };
        compiler.node(&tree.root, false)?;
        compiler.add(Instruction::Match);
        Ok(compiler.program)
    }

    pub fn matches(&self, text: &str) -> Result<bool, OverBudget> {
        let mut matcher = Matcher {
            program: self,
            text,
            registers: vec![UNSET; self.registers],
            frames: Vec::new(),
            steps_left: FREE_STEPS + STEPS_FOR_EACH_BYTE * text.len(),
        };
        let is_anchored = matches!(self.instructions.first(), Some(Instruction::Edge(Edge::Start)));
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
    /// Inside a look-behind, the text is read backward.
    fn node(&mut self, node: &'a Node, is_backward: bool) -> Result<(), String> {
        match node {
            Node::Character(spelling) => {
                let set = self.set(spelling)?;
                self.add(Instruction::Character { set, is_backward });
            }
            Node::Edge(edge) => _ = self.add(Instruction::Edge(*edge)),
            Node::Sequence(nodes) if is_backward => nodes.iter().rev().try_for_each(|node| self.node(node, true))?,
            Node::Sequence(nodes) => nodes.iter().try_for_each(|node| self.node(node, false))?,
            Node::Choice(alternatives) => self.choice(alternatives, is_backward)?,
            Node::Capture(group, body) => {
                self.add(Instruction::Mark(group * REGISTERS_OF_A_GROUP));
                self.node(body, is_backward)?;
                self.add(Instruction::Close(group * REGISTERS_OF_A_GROUP));
            }
            Node::Look { is_behind, is_negated, body } => {
                let look = self.reserve();
                self.node(body, *is_behind)?;
                let end = self.add(Instruction::Match) + 1;
                self.program.instructions[look] = Instruction::Look { is_negated: *is_negated, end };
            }
            Node::Reference { target, ignores_case } => {
                let is_meant = |group: &usize| match target {
                    Target::Number(number) => number == group,
                    Target::Name(name) => self.names[*group].as_ref() == Some(name),
                };
                let groups = (0..self.names.len()).filter(is_meant).map(|group| group * REGISTERS_OF_A_GROUP).collect();
                self.add(Instruction::Reference { groups, ignores_case: *ignores_case, is_backward });
            }
            Node::Repeat { body, least, most, is_greedy, groups } => {
                let least = *least;
                let most = most.unwrap_or(usize::MAX);
                if let Node::Character(spelling) = &**body
                    && *is_greedy
                    && !is_backward
                {
                    let set = self.set(spelling)?;
                    self.add(Instruction::Run { set, least, most });
                    return Ok(());
                }
                let counter = self.program.registers;
                self.program.registers += 2;
                self.add(Instruction::Zero(counter));
                let head = self.reserve();
                self.add(Instruction::Mark(counter + 1));
                self.add(Instruction::Unset(groups.start * REGISTERS_OF_A_GROUP..groups.end * REGISTERS_OF_A_GROUP));
                self.node(body, is_backward)?;
                let end = self.add(Instruction::Again { counter, least, head }) + 1;
                self.program.instructions[head] =
                    Instruction::Loop { counter, least, most, is_greedy: *is_greedy, end };
            }
        }
        Ok(())
    }

    fn choice(&mut self, alternatives: &'a [Node], is_backward: bool) -> Result<(), String> {
        let Some((last, others)) = alternatives.split_last() else { return Ok(()) };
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

    fn set(&mut self, spelling: &'a str) -> Result<usize, String> {
        if let Some(known) = self.known_sets.get(spelling) {
            return Ok(*known);
        }
        let all = regex::Regex::new(spelling).map_err(|_| format!("the characters {spelling} are not known here"))?;
        let mut ascii = 0_u128;
        for byte in 0..128_u8 {
            ascii |= u128::from(all.is_match(char::from(byte).encode_utf8(&mut [0; 4]))) << byte;
        }
        let number = self.program.sets.len();
        self.program.sets.push(Set { ascii, all });
        self.known_sets.insert(spelling, number);
        Ok(number)
    }

    /// Returns its address.
    fn add(&mut self, instruction: Instruction) -> usize {
        self.program.instructions.push(instruction);
        self.program.instructions.len() - 1
    }

    /// Keeps a place for an instruction that needs a later address.
    fn reserve(&mut self) -> usize {
        self.add(Instruction::Match)
    }
}

impl Matcher<'_> {
    /// After a failure, the frames and the registers are as they were.
    fn run(&mut self, mut address: usize, mut position: usize) -> Result<bool, OverBudget> {
        let base = self.frames.len();
        while !matches!(self.program.instructions[address], Instruction::Match) {
            self.spend(1)?;
            let Some(next) = self.step(address, position)?.or_else(|| self.go_back(base)) else { return Ok(false) };
            (address, position) = next;
        }
        Ok(true)
    }

    /// Returns the next address and position, or `None` if this way fails.
    fn step(&mut self, address: usize, position: usize) -> Result<Option<(usize, usize)>, OverBudget> {
        let program = self.program;
        let next = address + 1;
        match &program.instructions[address] {
            Instruction::Character { set, is_backward } => {
                return Ok(self.past(&program.sets[*set], position, *is_backward).map(|after| (next, after)));
            }
            Instruction::Run { set, least, most } => {
                let mut count = 0;
                let mut earliest = position;
                let mut end = position;
                while count < *most
                    && let Some(after) = self.past(&program.sets[*set], end, false)
                {
                    count += 1;
                    end = after;
                    if count == *least {
                        earliest = end;
                    }
                }
                self.spend(count)?;
                if count < *least {
                    return Ok(None);
                }
                if end > earliest {
                    self.frames.push(Frame::GiveBack { address: next, earliest, position: end });
                }
                return Ok(Some((next, end)));
            }
            Instruction::Edge(edge) if !self.is_at(*edge, position) => return Ok(None),
            Instruction::Edge(_) | Instruction::Match => {}
            Instruction::Fork(other) => self.frames.push(Frame::Resume { address: *other, position }),
            Instruction::Jump(target) => return Ok(Some((*target, position))),
            Instruction::Mark(register) => self.store(*register, position),
            Instruction::Zero(register) => self.store(*register, 0),
            Instruction::Unset(registers) => {
                self.spend(registers.len())?;
                registers.clone().for_each(|register| self.store(register, UNSET));
            }
            Instruction::Close(group) => {
                let entered = self.registers[*group];
                self.store(group + 1, entered.min(position));
                self.store(group + 2, entered.max(position));
            }
            Instruction::Reference { groups, ignores_case, is_backward } => {
                let text = self.text;
                // A group that holds nothing matches the empty text.
                let held = match groups.iter().find(|group| self.registers[**group + 1] != UNSET) {
                    Some(group) => &text[self.registers[group + 1]..self.registers[group + 2]],
                    None => "",
                };
                self.spend(held.len())?;
                return Ok(self.past_text(held, position, *ignores_case, *is_backward).map(|after| (next, after)));
            }
            Instruction::Look { is_negated, end } => {
                let base = self.frames.len();
                let is_found = self.run(next, position)?;
                // No other way through the body is ever tried, but what it captured must be undone on going back.
                let inner = self.frames.split_off(base);
                self.frames.extend(inner.into_iter().filter(|frame| matches!(frame, Frame::Restore { .. })));
                return Ok((is_found != *is_negated).then_some((*end, position)));
            }
            Instruction::Loop { counter, least, most, is_greedy, end } => {
                let count = self.registers[*counter];
                if count >= *most {
                    return Ok(Some((*end, position)));
                }
                if count >= *least {
                    let (first, second) = if *is_greedy { (next, *end) } else { (*end, next) };
                    self.frames.push(Frame::Resume { address: second, position });
                    return Ok(Some((first, position)));
                }
            }
            Instruction::Again { counter, least, head } => {
                let count = self.registers[*counter];
                // A repetition that is not required may not be empty.
                if count >= *least && self.registers[counter + 1] == position {
                    return Ok(None);
                }
                self.store(*counter, count + 1);
                return Ok(Some((*head, position)));
            }
        }
        Ok(Some((next, position)))
    }

    fn go_back(&mut self, base: usize) -> Option<(usize, usize)> {
        while self.frames.len() > base {
            match self.frames.pop()? {
                Frame::Restore { register, value } => self.registers[register] = value,
                Frame::Resume { address, position } => return Some((address, position)),
                Frame::GiveBack { address, earliest, position } => {
                    let position = position - self.text[..position].chars().next_back()?.len_utf8();
                    if position > earliest {
                        self.frames.push(Frame::GiveBack { address, earliest, position });
                    }
                    return Some((address, position));
                }
            }
        }
        None
    }

    /// The position beyond the next character, if that is in the set.
    fn past(&self, set: &Set, position: usize, is_backward: bool) -> Option<usize> {
        let (found, beyond) = self.next_char(position, is_backward)?;
        let is_in = if found.is_ascii() {
            (set.ascii >> u32::from(found)) & 1 == 1
        } else {
            set.all.is_match(found.encode_utf8(&mut [0; 4]))
        };
        is_in.then_some(beyond)
    }

    fn past_text(&self, wanted: &str, mut position: usize, ignores_case: bool, is_backward: bool) -> Option<usize> {
        let mut wanted = wanted.chars();
        while let Some(expected) = if is_backward { wanted.next_back() } else { wanted.next() } {
            let (found, beyond) = self.next_char(position, is_backward)?;
            let is_same = found == expected || (ignores_case && found.to_lowercase().eq(expected.to_lowercase()));
            if !is_same {
                return None;
            }
            position = beyond;
        }
        Some(position)
    }

    fn next_char(&self, position: usize, is_backward: bool) -> Option<(char, usize)> {
        if is_backward {
            self.text[..position].chars().next_back().map(|found| (found, position - found.len_utf8()))
        } else {
            self.text[position..].chars().next().map(|found| (found, position + found.len_utf8()))
        }
    }

    fn is_at(&self, edge: Edge, position: usize) -> bool {
        let before = self.text[..position].chars().next_back();
        let after = self.text[position..].chars().next();
        let is_word = |side: Option<char>| side.is_some_and(|c| c.is_ascii_alphanumeric() || c == '_');
        let ends_line = |side: Option<char>| matches!(side, None | Some('\n' | '\r' | '\u{2028}' | '\u{2029}'));
        match edge {
            Edge::Start => before.is_none(),
            Edge::End => after.is_none(),
            Edge::LineStart => ends_line(before),
            Edge::LineEnd => ends_line(after),
            Edge::Word => is_word(before) != is_word(after),
            Edge::NotWord => is_word(before) == is_word(after),
        }
    }

    fn store(&mut self, register: usize, value: usize) {
        let earlier = std::mem::replace(&mut self.registers[register], value);
        self.frames.push(Frame::Restore { register, value: earlier });
    }

    fn spend(&mut self, steps: usize) -> Result<(), OverBudget> {
        if steps > self.steps_left || self.frames.len() >= MOST_FRAMES {
            return Err(OverBudget);
        }
        self.steps_left -= steps;
        Ok(())
    }
}
