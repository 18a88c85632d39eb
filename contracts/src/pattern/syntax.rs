//! An ECMAScript pattern as a tree. regress says whether the pattern is valid, but has no linear matcher and no budget.

use std::ops::Range;

const DEEPEST_GROUP: usize = 50;
const DIGIT: &str = "0-9";
const WORD: &str = "0-9A-Za-z_";
const SPACE: &str = r"\t-\r \u{a0}\u{1680}\u{2000}-\u{200a}\u{2028}\u{2029}\u{202f}\u{205f}\u{3000}\u{feff}";
const ANY: &str = r"\u{0}-\u{10ffff}";

pub struct Tree {
    pub root: Node,
    /// For each capturing group, its name if it has one.
    pub groups: Vec<Option<String>>,
}

pub enum Node {
    /// One character of a set, which is written in the regex crate's dialect.
    Character(String),
    Edge(Edge),
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    /// Groups are numbered from 0.
    Capture(usize, Box<Node>),
    Look {
        is_behind: bool,
        is_negated: bool,
        body: Box<Node>,
    },
    Reference {
        target: Target,
        ignores_case: bool,
    },
    /// `groups` are those inside the body, which forget their text at each repetition.
    Repeat {
        body: Box<Node>,
        least: usize,
        most: Option<usize>,
        is_greedy: bool,
        groups: Range<usize>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Edge {
    Start,
    End,
    LineStart,
    LineEnd,
    Word,
    NotWord,
}

pub enum Target {
    Number(usize),
    Name(String),
}

/// What an escape, or a place in a class, stands for.
enum Member {
    CodePoint(u32),
    Set(String),
}

/// As `(?ims:...)` sets them.
#[derive(Clone, Copy, Default)]
struct Flags {
    ignores_case: bool,
    is_multiline: bool,
    dot_is_all: bool,
}

struct Parser<'a> {
    rest: &'a str,
    /// Otherwise the pattern is valid only under the lenient rules of ECMA-262's Annex B.
    is_unicode: bool,
    outline: Outline,
    flags: Flags,
    groups: Vec<Option<String>>,
}

/// What must be known of the whole pattern before it is parsed.
#[derive(Default)]
struct Outline {
    groups: usize,
    has_names: bool,
    depth: usize,
}

pub fn parse(written: &str) -> Result<Tree, String> {
    let outline = Outline::of(written);
    if outline.depth > DEEPEST_GROUP {
        return Err(format!("its groups nest more than {DEEPEST_GROUP} deep"));
    }
    let is_unicode = regress::Regex::with_flags(written, "u").is_ok();
    if !is_unicode {
        regress::Regex::new(written).map_err(|error| error.to_string())?;
    }
    let mut parser = Parser { rest: written, is_unicode, outline, flags: Flags::default(), groups: Vec::new() };
    match parser.choice() {
        Some(root) if parser.rest.is_empty() => Ok(Tree { root, groups: parser.groups }),
        _ => Err(format!("it cannot be read after {} bytes", written.len() - parser.rest.len())),
    }
}

impl Tree {
    /// `None` if the pattern needs what the regex crate lacks.
    pub fn in_rust_dialect(&self) -> Option<String> {
        let translated = self.root.in_rust_dialect()?;
        // There, `\B` also holds between the bytes of one character, so the search must step by characters.
        Some(if translated.contains(r"\B") { format!("^(?s:.*?){translated}") } else { translated })
    }
}

impl Node {
    fn in_rust_dialect(&self) -> Option<String> {
        let all = |nodes: &[Node]| nodes.iter().map(Node::in_rust_dialect).collect::<Option<Vec<String>>>();
        Some(match self {
            Self::Character(set) => set.clone(),
            Self::Edge(Edge::Start) => "^".to_owned(),
            Self::Edge(Edge::End) => "$".to_owned(),
            Self::Edge(Edge::Word) => r"(?-u:\b)".to_owned(),
            Self::Edge(Edge::NotWord) => r"(?-u:\B)".to_owned(),
            Self::Sequence(nodes) => all(nodes)?.concat(),
            Self::Choice(nodes) => format!("(?:{})", all(nodes)?.join("|")),
            Self::Capture(_, body) => body.in_rust_dialect()?,
            // Greed decides where a match ends, but not whether there is one.
            Self::Repeat { body, least, most, .. } => {
                let most = most.map(|most| most.to_string()).unwrap_or_default();
                format!("(?:{}){{{least},{most}}}", body.in_rust_dialect()?)
            }
            Self::Edge(Edge::LineStart | Edge::LineEnd) | Self::Look { .. } | Self::Reference { .. } => return None,
        })
    }
}

impl Outline {
    fn of(written: &str) -> Self {
        let mut outline = Self::default();
        let mut chars = written.chars();
        let mut depth = 0_usize;
        let mut is_in_class = false;
        while let Some(c) = chars.next() {
            match c {
                '\\' => _ = chars.next(),
                '[' => is_in_class = true,
                ']' => is_in_class = false,
                '(' if !is_in_class => {
                    let rest = chars.as_str();
                    let is_named = rest.starts_with("?<") && !rest.starts_with("?<=") && !rest.starts_with("?<!");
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
        if alternatives.len() == 1 { alternatives.pop() } else { Some(Node::Choice(alternatives)) }
    }

    fn sequence(&mut self) -> Option<Node> {
        let mut nodes = Vec::new();
        while !self.rest.is_empty() && !self.rest.starts_with(['|', ')']) {
            let first_group = self.groups.len();
            let atom = self.atom()?;
            let Some((least, most)) = self.quantifier() else {
                nodes.push(atom);
                continue;
            };
            let is_greedy = !self.eat("?");
            let groups = first_group..self.groups.len();
            nodes.push(Node::Repeat { body: Box::new(atom), least, most, is_greedy, groups });
        }
        Some(Node::Sequence(nodes))
    }

    /// A brace that begins no count is left in place, as an ordinary character.
    fn quantifier(&mut self) -> Option<(usize, Option<usize>)> {
        for (sign, least, most) in [("*", 0, None), ("+", 1, None), ("?", 0, Some(1))] {
            if self.eat(sign) {
                return Some((least, most));
            }
        }
        let (counts, rest) = self.rest.strip_prefix('{')?.split_once('}')?;
        let count = |digits: &str| {
            let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
            is_number.then(|| digits.parse().unwrap_or(usize::MAX))
        };
        let (least, most) = counts.split_once(',').unwrap_or((counts, counts));
        let bounds = (count(least)?, if most.is_empty() { None } else { Some(count(most)?) });
        self.rest = rest;
        Some(bounds)
    }

    fn atom(&mut self) -> Option<Node> {
        Some(match self.next_char()? {
            '^' => Node::Edge(if self.flags.is_multiline { Edge::LineStart } else { Edge::Start }),
            '$' => Node::Edge(if self.flags.is_multiline { Edge::LineEnd } else { Edge::End }),
            '.' if self.flags.dot_is_all => self.character(ANY, false),
            '.' => self.character(r"\n\r\u{2028}\u{2029}", true),
            '(' => self.group()?,
            '[' => self.class()?,
            '\\' => self.escaped_atom()?,
            literal => self.character(&Member::CodePoint(literal.into()).spelling(), false),
        })
    }

    fn group(&mut self) -> Option<Node> {
        for (opening, is_behind, is_negated) in
            [("?=", false, false), ("?!", false, true), ("?<=", true, false), ("?<!", true, true)]
        {
            if self.eat(opening) {
                return Some(Node::Look { is_behind, is_negated, body: Box::new(self.group_body()?) });
            }
        }
        let name = if self.eat("?<") { Some(self.until('>')?.to_owned()) } else { None };
        if name.is_some() || !self.eat("?") {
            let number = self.groups.len();
            self.groups.push(name);
            return Some(Node::Capture(number, Box::new(self.group_body()?)));
        }
        let outer = self.flags;
        let mut is_on = true;
        for flag in self.until(':')?.chars() {
            match flag {
                'i' => self.flags.ignores_case = is_on,
                'm' => self.flags.is_multiline = is_on,
                's' => self.flags.dot_is_all = is_on,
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
        self.eat(")").then_some(body)
    }

    fn class(&mut self) -> Option<Node> {
        let is_negated = self.eat("^");
        let mut members = String::new();
        while !self.eat("]") {
            let first = self.class_member()?;
            if self.rest.starts_with("-]") || !self.eat("-") {
                members += &first.spelling();
                continue;
            }
            members += &match (first, self.class_member()?) {
                (Member::CodePoint(first), Member::CodePoint(last)) => range(first, last),
                // Beside a set such as `\d`, the dash is a member like any other.
                (first, last) => format!(r"{}\-{}", first.spelling(), last.spelling()),
            };
        }
        Some(self.character(&members, is_negated))
    }

    fn class_member(&mut self) -> Option<Member> {
        if self.eat(r"\b") {
            return Some(Member::CodePoint(8));
        }
        match self.next_char()? {
            '\\' => self.escape(),
            literal => Some(Member::CodePoint(literal.into())),
        }
    }

    fn escaped_atom(&mut self) -> Option<Node> {
        let ignores_case = self.flags.ignores_case;
        if self.eat("b") {
            return Some(Node::Edge(Edge::Word));
        }
        if self.eat("B") {
            return Some(Node::Edge(Edge::NotWord));
        }
        if self.outline.has_names && self.eat("k<") {
            return Some(Node::Reference { target: Target::Name(self.until('>')?.to_owned()), ignores_case });
        }
        let (digits, rest) = self.rest.split_at(self.rest.bytes().take_while(u8::is_ascii_digit).count());
        if !digits.starts_with('0')
            && let Ok(number) = digits.parse::<usize>()
            && number <= self.outline.groups
        {
            self.rest = rest;
            return Some(Node::Reference { target: Target::Number(number - 1), ignores_case });
        }
        let member = self.escape()?;
        Some(self.character(&member.spelling(), false))
    }

    /// What follows a backslash, where that means the same inside a class and outside.
    fn escape(&mut self) -> Option<Member> {
        let before = self.rest;
        let escaped = self.next_char()?;
        let code_point = match escaped {
            'd' => return Some(Member::Set(DIGIT.to_owned())),
            'w' => return Some(Member::Set(WORD.to_owned())),
            's' => return Some(Member::Set(SPACE.to_owned())),
            'D' => return Some(Member::Set(format!("[^{DIGIT}]"))),
            'W' => return Some(Member::Set(format!("[^{WORD}]"))),
            'S' => return Some(Member::Set(format!("[^{SPACE}]"))),
            'p' | 'P' if self.is_unicode => return self.property(escaped),
            't' => 9,
            'n' => 10,
            'v' => 11,
            'f' => 12,
            'r' => 13,
            'c' if self.rest.starts_with(|c: char| c.is_ascii_alphabetic()) => u32::from(self.next_char()?) % 32,
            'c' => {
                self.rest = before;
                u32::from('\\')
            }
            'x' => self.hexadecimal(2).unwrap_or(u32::from('x')),
            'u' => self.unicode_escape().unwrap_or(u32::from('u')),
            '0'..='7' => {
                let longest = if escaped <= '3' { 3 } else { 2 };
                let length = before.bytes().take(longest).take_while(|byte| (b'0'..=b'7').contains(byte)).count();
                self.rest = &before[length..];
                u32::from_str_radix(&before[..length], 8).ok()?
            }
            other => u32::from(other),
        };
        Some(Member::CodePoint(code_point))
    }

    /// What follows `\p` or `\P`.
    fn property(&mut self, letter: char) -> Option<Member> {
        let name = self.until('}')?.strip_prefix('{')?;
        // No text has a surrogate, and the regex crate does not know their category.
        let is_surrogate = matches!(name.rsplit('=').next(), Some("Cs" | "Surrogate"));
        Some(Member::Set(match (is_surrogate, letter) {
            (true, 'p') => format!("[^{ANY}]"),
            (true, _) => format!("[{ANY}]"),
            (false, _) => format!(r"\{letter}{{{name}}}"),
        }))
    }

    fn unicode_escape(&mut self) -> Option<u32> {
        let before = self.rest;
        if self.eat("{") {
            let code_point = self.until('}').and_then(|digits| u32::from_str_radix(digits, 16).ok());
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
        let number = digits.chars().try_fold(0, |number, digit| Some(number * 16 + digit.to_digit(16)?))?;
        self.rest = rest;
        Some(number)
    }

    fn character(&self, members: &str, is_negated: bool) -> Node {
        // The regex crate has no `[]` and no `[^]`.
        let set = match (members, is_negated) {
            ("", false) => format!("[^{ANY}]"),
            ("", true) => format!("[{ANY}]"),
            (_, false) => format!("[{members}]"),
            (_, true) => format!("[^{members}]"),
        };
        Node::Character(if self.flags.ignores_case { format!("(?i:{set})") } else { set })
    }

    fn next_char(&mut self) -> Option<char> {
        let next = self.rest.chars().next()?;
        self.rest = &self.rest[next.len_utf8()..];
        Some(next)
    }

    fn eat(&mut self, expected: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(expected) else { return false };
        self.rest = rest;
        true
    }

    fn until(&mut self, end: char) -> Option<&'a str> {
        let (before, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(before)
    }
}

impl Member {
    fn spelling(self) -> String {
        match self {
            Self::CodePoint(only) => range(only, only),
            Self::Set(set) => set,
        }
    }
}

/// Surrogates are left out, because no text has one and the regex crate refuses them.
fn range(first: u32, last: u32) -> String {
    let mut spelling = String::new();
    for (first, last) in [(first, last.min(0xd7ff)), (first.max(0xe000), last.min(0x10_ffff))] {
        if first <= last {
            spelling += &format!(r"\u{{{first:x}}}-\u{{{last:x}}}");
        }
    }
    spelling
}
