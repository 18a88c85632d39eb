//! Parses an ECMAScript pattern into a tree. The regress crate says whether a pattern is valid, but
//! it has no linear matcher and no budget, so it is not used for matching.

use std::ops::Range;

const MAX_GROUP_DEPTH: usize = 50;

// These sets are written as the inside of a character class, in the regex crate's dialect.
const DIGIT: &str = "0-9";
const WORD: &str = "0-9A-Za-z_";
const SPACE: &str =
    r"\t-\r \u{a0}\u{1680}\u{2000}-\u{200a}\u{2028}\u{2029}\u{202f}\u{205f}\u{3000}\u{feff}";
const ANY: &str = r"\u{0}-\u{10ffff}";

/// A parsed pattern.
pub struct Tree {
    pub root: Node,
    /// The name of each capturing group, if it has one.
    pub groups: Vec<Option<String>>,
}

/// One part of a pattern.
pub enum Node {
    /// One character of a set, which is written in the regex crate's dialect.
    Character(String),
    Assertion(Assertion),
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    /// A capturing group and its number. Groups are numbered from 0.
    Capture(usize, Box<Node>),
    Lookaround {
        is_behind: bool,
        is_negated: bool,
        body: Box<Node>,
    },
    Backreference {
        target: Target,
        ignores_case: bool,
    },
    /// A repetition. `groups` are the capturing groups inside the body, which forget their text at
    /// each repetition.
    Repeat {
        body: Box<Node>,
        min: usize,
        max: Option<usize>,
        is_greedy: bool,
        groups: Range<usize>,
    },
}

/// A condition on a position in the text, which consumes no character.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Assertion {
    Start,
    End,
    LineStart,
    LineEnd,
    WordBoundary,
    NotWordBoundary,
}

/// The group that a backreference refers to.
pub enum Target {
    Number(usize),
    Name(String),
}

/// The characters that an escape, or one item of a class, stands for.
enum ClassMember {
    CodePoint(u32),
    Set(String),
}

/// The flags that `(?ims:...)` sets.
#[derive(Clone, Copy, Default)]
struct Flags {
    ignores_case: bool,
    is_multiline: bool,
    dot_matches_all: bool,
}

/// A recursive-descent parser. Its methods return `None` where the pattern cannot be read.
struct Parser<'a> {
    rest: &'a str,
    /// Whether the pattern is valid with the `u` flag. Otherwise it is valid only under the lenient
    /// rules of ECMA-262's Annex B.
    is_unicode: bool,
    outline: Outline,
    flags: Flags,
    groups: Vec<Option<String>>,
}

/// The facts about the whole pattern that must be known before it is parsed.
#[derive(Default)]
struct Outline {
    /// The number of capturing groups.
    groups: usize,
    has_names: bool,
    /// The greatest depth to which groups nest.
    depth: usize,
}

/// Parses a pattern. The error says what is wrong with it.
pub fn parse(written: &str) -> Result<Tree, String> {
    let outline = Outline::scan(written);
    if outline.depth > MAX_GROUP_DEPTH {
        return Err(format!("its groups nest more than {MAX_GROUP_DEPTH} deep"));
    }

    let is_unicode = regress::Regex::with_flags(written, "u").is_ok();
    if !is_unicode {
        regress::Regex::new(written).map_err(|error| error.to_string())?;
    }

    let mut parser = Parser {
        rest: written,
        is_unicode,
        outline,
        flags: Flags::default(),
        groups: Vec::new(),
    };
    match parser.choice() {
        Some(root) if parser.rest.is_empty() => Ok(Tree {
            root,
            groups: parser.groups,
        }),
        _ => Err(format!(
            "it cannot be read after {} bytes",
            written.len() - parser.rest.len()
        )),
    }
}

impl Tree {
    /// Translates the pattern for the regex crate. Returns `None` if it needs a feature that the
    /// crate lacks.
    pub fn in_rust_dialect(&self) -> Option<String> {
        let translated = self.root.in_rust_dialect()?;
        // In that crate, `\B` also holds between the bytes of one character, so the search must
        // step by characters.
        Some(if translated.contains(r"\B") {
            format!("^(?s:.*?){translated}")
        } else {
            translated
        })
    }
}

impl Node {
    fn in_rust_dialect(&self) -> Option<String> {
        let all = |nodes: &[Node]| {
            nodes
                .iter()
                .map(Node::in_rust_dialect)
                .collect::<Option<Vec<String>>>()
        };
        Some(match self {
            Self::Character(set) => set.clone(),
            Self::Assertion(Assertion::Start) => "^".to_owned(),
            Self::Assertion(Assertion::End) => "$".to_owned(),
            Self::Assertion(Assertion::WordBoundary) => r"(?-u:\b)".to_owned(),
            Self::Assertion(Assertion::NotWordBoundary) => r"(?-u:\B)".to_owned(),
            Self::Sequence(nodes) => all(nodes)?.concat(),
            Self::Choice(nodes) => format!("(?:{})", all(nodes)?.join("|")),
            Self::Capture(_, body) => body.in_rust_dialect()?,
            // Greed decides where a match ends, but not whether there is one.
            Self::Repeat { body, min, max, .. } => {
                let max = max.map(|max| max.to_string()).unwrap_or_default();
                format!("(?:{}){{{min},{max}}}", body.in_rust_dialect()?)
            }
            Self::Assertion(Assertion::LineStart | Assertion::LineEnd)
            | Self::Lookaround { .. }
            | Self::Backreference { .. } => return None,
        })
    }
}

impl Outline {
    fn scan(written: &str) -> Self {
        let mut outline = Self::default();
        let mut chars = written.chars();
        let mut depth = 0_usize;
        let mut is_in_class = false;
        while let Some(c) = chars.next() {
            match c {
                '\\' => {
                    chars.next();
                }
                '[' => is_in_class = true,
                ']' => is_in_class = false,
                '(' if !is_in_class => {
                    let rest = chars.as_str();
                    let is_named = rest.starts_with("?<")
                        && !rest.starts_with("?<=")
                        && !rest.starts_with("?<!");
                    outline.has_names |= is_named;
                    outline.groups += usize::from(is_named || !rest.starts_with('?'));
                    depth += 1;
                    outline.depth = outline.depth.max(depth);
                }
                ')' if !is_in_class => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
        outline
    }
}

impl<'a> Parser<'a> {
    fn choice(&mut self) -> Option<Node> {
        let mut alternatives = vec![self.sequence()?];
        while self.eat("|") {
            alternatives.push(self.sequence()?);
        }
        if alternatives.len() == 1 {
            alternatives.pop()
        } else {
            Some(Node::Choice(alternatives))
        }
    }

    fn sequence(&mut self) -> Option<Node> {
        let mut nodes = Vec::new();
        while !self.rest.is_empty() && !self.rest.starts_with(['|', ')']) {
            let first_group = self.groups.len();
            let atom = self.atom()?;
            let Some((min, max)) = self.quantifier() else {
                nodes.push(atom);
                continue;
            };
            let is_greedy = !self.eat("?");
            let groups = first_group..self.groups.len();
            nodes.push(Node::Repeat {
                body: Box::new(atom),
                min,
                max,
                is_greedy,
                groups,
            });
        }
        Some(Node::Sequence(nodes))
    }

    /// Reads the minimum and the maximum of a repetition, if one follows. A brace that begins no
    /// count is left in place, as an ordinary character.
    fn quantifier(&mut self) -> Option<(usize, Option<usize>)> {
        for (sign, min, max) in [("*", 0, None), ("+", 1, None), ("?", 0, Some(1))] {
            if self.eat(sign) {
                return Some((min, max));
            }
        }
        let (counts, rest) = self.rest.strip_prefix('{')?.split_once('}')?;
        let (min, max) = counts.split_once(',').unwrap_or((counts, counts));
        let min = parse_count(min)?;
        let max = if max.is_empty() {
            None
        } else {
            Some(parse_count(max)?)
        };
        self.rest = rest;
        Some((min, max))
    }

    fn atom(&mut self) -> Option<Node> {
        Some(match self.next_char()? {
            '^' => Node::Assertion(if self.flags.is_multiline {
                Assertion::LineStart
            } else {
                Assertion::Start
            }),
            '$' => Node::Assertion(if self.flags.is_multiline {
                Assertion::LineEnd
            } else {
                Assertion::End
            }),
            '.' if self.flags.dot_matches_all => self.any_of(ANY),
            '.' => self.none_of(r"\n\r\u{2028}\u{2029}"),
            '(' => self.group()?,
            '[' => self.class()?,
            '\\' => self.escaped_atom()?,
            literal => self.any_of(&ClassMember::CodePoint(literal.into()).into_class_syntax()),
        })
    }

    /// Reads what follows an opening parenthesis.
    fn group(&mut self) -> Option<Node> {
        for (opening, is_behind, is_negated) in [
            ("?=", false, false),
            ("?!", false, true),
            ("?<=", true, false),
            ("?<!", true, true),
        ] {
            if self.eat(opening) {
                return Some(Node::Lookaround {
                    is_behind,
                    is_negated,
                    body: Box::new(self.group_body()?),
                });
            }
        }

        let name = if self.eat("?<") {
            Some(self.until('>')?.to_owned())
        } else {
            None
        };
        if name.is_some() || !self.eat("?") {
            let number = self.groups.len();
            self.groups.push(name);
            return Some(Node::Capture(number, Box::new(self.group_body()?)));
        }
        self.non_capturing_group()
    }

    /// Reads what follows `(?` in `(?:...)` or `(?ims-ims:...)`. The flags apply only inside the
    /// group.
    fn non_capturing_group(&mut self) -> Option<Node> {
        let outer = self.flags;
        let mut is_on = true;
        for flag in self.until(':')?.chars() {
            match flag {
                'i' => self.flags.ignores_case = is_on,
                'm' => self.flags.is_multiline = is_on,
                's' => self.flags.dot_matches_all = is_on,
                '-' => is_on = false,
                _ => return None,
            }
        }
        let body = self.group_body();
        self.flags = outer;
        body
    }

    fn group_body(&mut self) -> Option<Node> {
        let body = self.choice()?;
        if self.eat(")") { Some(body) } else { None }
    }

    /// Reads what follows an opening square bracket.
    fn class(&mut self) -> Option<Node> {
        let is_negated = self.eat("^");
        let mut members = String::new();
        while !self.eat("]") {
            let first = self.class_member()?;
            if self.rest.starts_with("-]") || !self.eat("-") {
                members += &first.into_class_syntax();
                continue;
            }
            members += &match (first, self.class_member()?) {
                (ClassMember::CodePoint(first), ClassMember::CodePoint(last)) => range(first, last),
                // Beside a set such as `\d`, the dash is a member like any other.
                (first, last) => format!(
                    r"{}\-{}",
                    first.into_class_syntax(),
                    last.into_class_syntax()
                ),
            };
        }
        Some(if is_negated {
            self.none_of(&members)
        } else {
            self.any_of(&members)
        })
    }

    fn class_member(&mut self) -> Option<ClassMember> {
        // Inside a class, `\b` is a backspace.
        if self.eat(r"\b") {
            return Some(ClassMember::CodePoint(8));
        }
        match self.next_char()? {
            '\\' => self.escape(),
            literal => Some(ClassMember::CodePoint(literal.into())),
        }
    }

    /// Reads what follows a backslash outside a class.
    fn escaped_atom(&mut self) -> Option<Node> {
        let ignores_case = self.flags.ignores_case;
        if self.eat("b") {
            return Some(Node::Assertion(Assertion::WordBoundary));
        }
        if self.eat("B") {
            return Some(Node::Assertion(Assertion::NotWordBoundary));
        }
        if self.outline.has_names && self.eat("k<") {
            return Some(Node::Backreference {
                target: Target::Name(self.until('>')?.to_owned()),
                ignores_case,
            });
        }

        // A number is a backreference only if the pattern has so many groups.
        let digit_count = self.rest.bytes().take_while(u8::is_ascii_digit).count();
        let (digits, rest) = self.rest.split_at(digit_count);
        if !digits.starts_with('0')
            && let Ok(number) = digits.parse::<usize>()
            && number <= self.outline.groups
        {
            self.rest = rest;
            return Some(Node::Backreference {
                target: Target::Number(number - 1),
                ignores_case,
            });
        }
        let member = self.escape()?;
        Some(self.any_of(&member.into_class_syntax()))
    }

    /// Reads what follows a backslash, where that means the same inside a class and outside.
    fn escape(&mut self) -> Option<ClassMember> {
        let before = self.rest;
        let escaped = self.next_char()?;
        let code_point = match escaped {
            'd' => return Some(ClassMember::Set(DIGIT.to_owned())),
            'w' => return Some(ClassMember::Set(WORD.to_owned())),
            's' => return Some(ClassMember::Set(SPACE.to_owned())),
            'D' => return Some(ClassMember::Set(format!("[^{DIGIT}]"))),
            'W' => return Some(ClassMember::Set(format!("[^{WORD}]"))),
            'S' => return Some(ClassMember::Set(format!("[^{SPACE}]"))),
            'p' | 'P' if self.is_unicode => return self.property(escaped),
            't' => 9,
            'n' => 10,
            'v' => 11,
            'f' => 12,
            'r' => 13,
            'c' if self.rest.starts_with(|c: char| c.is_ascii_alphabetic()) => {
                u32::from(self.next_char()?) % 32
            }
            'c' => {
                // Without a letter after it, `\c` is a backslash and then an ordinary `c`.
                self.rest = before;
                u32::from('\\')
            }
            'x' => self.hexadecimal(2).unwrap_or(u32::from('x')),
            'u' => self.unicode_escape().unwrap_or(u32::from('u')),
            '0'..='7' => {
                let longest = if escaped <= '3' { 3 } else { 2 };
                let length = before
                    .bytes()
                    .take(longest)
                    .take_while(|byte| (b'0'..=b'7').contains(byte))
                    .count();
                self.rest = &before[length..];
                u32::from_str_radix(&before[..length], 8).ok()?
            }
            other => u32::from(other),
        };
        Some(ClassMember::CodePoint(code_point))
    }

    /// Reads what follows `\p` or `\P`.
    fn property(&mut self, letter: char) -> Option<ClassMember> {
        let name = self.until('}')?.strip_prefix('{')?;
        // No text has a surrogate, and the regex crate does not know their category.
        let is_surrogate = matches!(name.rsplit('=').next(), Some("Cs" | "Surrogate"));
        Some(ClassMember::Set(match (is_surrogate, letter) {
            (true, 'p') => format!("[^{ANY}]"),
            (true, _) => format!("[{ANY}]"),
            (false, _) => format!(r"\{letter}{{{name}}}"),
        }))
    }

    /// Reads what follows `\u`. Two escapes that form a surrogate pair are read as one code point.
    fn unicode_escape(&mut self) -> Option<u32> {
        let before = self.rest;
        if self.eat("{") {
            let code_point = self
                .until('}')
                .and_then(|digits| u32::from_str_radix(digits, 16).ok());
            if code_point.is_none() {
                self.rest = before;
            }
            return code_point;
        }
        let first = self.hexadecimal(4)?;
        let after_first = self.rest;
        if (0xd800..0xdc00).contains(&first)
            && self.eat(r"\u")
            && let Some(second @ 0xdc00..0xe000) = self.hexadecimal(4)
        {
            return Some(0x10000 + ((first - 0xd800) << 10) + (second - 0xdc00));
        }
        self.rest = after_first;
        Some(first)
    }

    fn hexadecimal(&mut self, length: usize) -> Option<u32> {
        let (digits, rest) = self.rest.split_at_checked(length)?;
        let number = digits
            .chars()
            .try_fold(0, |number, digit| Some(number * 16 + digit.to_digit(16)?))?;
        self.rest = rest;
        Some(number)
    }

    /// Returns a node that matches one of `members`.
    fn any_of(&self, members: &str) -> Node {
        // The regex crate has no `[]`.
        self.character(if members.is_empty() {
            format!("[^{ANY}]")
        } else {
            format!("[{members}]")
        })
    }

    /// Returns a node that matches one character that is not among `members`.
    fn none_of(&self, members: &str) -> Node {
        // The regex crate has no `[^]`.
        self.character(if members.is_empty() {
            format!("[{ANY}]")
        } else {
            format!("[^{members}]")
        })
    }

    fn character(&self, set: String) -> Node {
        Node::Character(if self.flags.ignores_case {
            format!("(?i:{set})")
        } else {
            set
        })
    }

    fn next_char(&mut self) -> Option<char> {
        let next = self.rest.chars().next()?;
        self.rest = &self.rest[next.len_utf8()..];
        Some(next)
    }

    /// Consumes `expected` if it comes next, and returns whether it did.
    fn eat(&mut self, expected: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(expected) else {
            return false;
        };
        self.rest = rest;
        true
    }

    /// Consumes everything up to and including `end`, and returns what came before `end`.
    fn until(&mut self, end: char) -> Option<&'a str> {
        let (before, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(before)
    }
}

impl ClassMember {
    /// Writes the member as the inside of a character class in the regex crate's dialect.
    fn into_class_syntax(self) -> String {
        match self {
            Self::CodePoint(only) => range(only, only),
            Self::Set(set) => set,
        }
    }
}

/// Reads a count of repetitions. One that is too large to hold stands for no limit.
fn parse_count(digits: &str) -> Option<usize> {
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    Some(digits.parse().unwrap_or(usize::MAX))
}

/// Writes a range of code points for a character class. Surrogates are left out, because no text
/// has one and the regex crate refuses them.
fn range(first: u32, last: u32) -> String {
    let below_surrogates = (first, last.min(0xd7ff));
    let above_surrogates = (first.max(0xe000), last.min(0x10_ffff));

    let mut written = String::new();
    for (first, last) in [below_surrogates, above_surrogates] {
        if first <= last {
            written += &format!(r"\u{{{first:x}}}-\u{{{last:x}}}");
        }
    }
    written
}
