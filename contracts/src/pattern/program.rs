//! Compiles a pattern's syntax tree to the instructions that the backtracking matcher runs.

use std::collections::HashMap;
use std::ops::Range;

use super::syntax::{Assertion, Node, Target, Tree};

/// A capturing group has three registers: where it was last entered, and the start and the end of
/// what it captured.
const REGISTERS_PER_GROUP: usize = 3;

/// A pattern that has been compiled to instructions.
#[derive(Debug)]
pub struct Program {
    pub(super) instructions: Vec<Instruction>,
    pub(super) sets: Vec<CharacterSet>,
    /// The number of registers. Those of the groups come first, and then two for each loop.
    pub(super) registers: usize,
}

#[derive(Debug)]
pub(super) enum Instruction {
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
pub(super) struct CharacterSet {
    /// One bit for each ASCII character, so that those need no regular expression.
    pub(super) ascii: u128,
    pub(super) all: regex::Regex,
}

struct Compiler<'a> {
    program: Program,
    names: &'a [Option<String>],
    /// The index of each character class that has been compiled.
    known_sets: HashMap<&'a str, usize>,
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
