//! Settling how a file writes its numbers and dates, from the values themselves. What they leave open is refused.

use icelock_contracts::{Column, ColumnType, Contract};
use icelock_trust::{Check, Finding};

use super::spelling::Spelling;

/// What the values of one column say about its two rival spellings.
#[derive(Default, Clone)]
pub struct Evidence {
    /// For each rival: some value can be read in that way alone.
    proves: [bool; 2],
    /// The first value that the rivals read differently, and its line.
    ambiguous: Option<(String, u64)>,
    /// Some value is not in the standard spelling, and some rival can read it.
    is_unusual: bool,
    has_serials: bool,
}

/// How each column is to be read, and what to tell the reviewer.
#[derive(Default)]
pub struct Spellings {
    pub of_column: Vec<Option<Spelling>>,
    /// Some number shows that the point is a decimal mark, so `1.000` in an integer column is 1.
    pub point_is_proven: bool,
    pub warnings: Vec<Finding>,
    pub refusals: Vec<Finding>,
}

impl Evidence {
    /// Only a value's form counts. `1.999` in a column of cents is a value to refuse, and no sign of a decimal comma.
    pub fn weigh(&mut self, column: &Column, text: &str, line: u64) {
        let Some(rivals) = Spelling::rivals(column.kind).filter(|_| !column.has_format()) else { return };
        let is_plain = match column.kind.is_numeric() {
            true => {
                // Once the point is proven, another value that only it can read adds nothing.
                let is_proof = |(_, places): &(&str, &str)| {
                    self.proves[0]
                        && matches!(places.len(), 1 | 2 | 4..)
                        && places.bytes().all(|byte| byte.is_ascii_digit())
                };
                let whole = text.split_once('.').filter(is_proof).map_or(text, |(whole, _)| whole);
                whole.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-')
            }
            false => column.read(text).is_ok(),
        };
        if is_plain {
            return;
        }
        let readings = rivals.map(|spelling| spelling.respell(text, column.kind));
        match &readings {
            [None, None] => {
                self.has_serials |= !column.kind.is_numeric() && Spelling::Serial.respell(text, column.kind).is_some()
            }
            [Some(one), Some(other)] if one != other => {
                _ = self.ambiguous.get_or_insert_with(|| (text.to_owned(), line))
            }
            [Some(_), Some(_)] => {}
            [one, _] => self.proves[usize::from(one.is_none())] = true,
        }
        let is_standard = column.kind.is_numeric() && text.parse::<f64>().is_ok();
        self.is_unusual |= !is_standard && readings.iter().any(Option::is_some);
    }

    pub fn has_doubts(&self) -> bool {
        self.is_unusual || self.has_serials || self.ambiguous.is_some()
    }

    /// A column's own values decide, and where they cannot, the file's other columns of its kind.
    fn proven(all: &[Self], columns: &[Column], position: usize) -> Option<Spelling> {
        let rivals = Spelling::rivals(columns[position].kind)?;
        let alike = || {
            all.iter()
                .zip(columns)
                .filter(|(_, column)| Spelling::rivals(column.kind) == Some(rivals))
                .map(|(evidence, _)| evidence)
        };
        let in_file = [0, 1].map(|rival| alike().any(|evidence| evidence.proves[rival]));
        match (all[position].proves, in_file) {
            ([true, false], _) | ([false, false], [true, false]) => Some(rivals[0]),
            ([false, true], _) | ([false, false], [false, true]) => Some(rivals[1]),
            _ => None,
        }
    }
}

impl Spellings {
    /// Semicolons are what spreadsheets use where the comma is the decimal mark, so there `1.234` is in doubt.
    pub fn settle(contract: &Contract, evidence: &[Evidence], has_semicolons: bool, allows_serials: bool) -> Self {
        let proves_point = |(column, evidence): (&Column, &Evidence)| column.kind.is_numeric() && evidence.proves[0];
        let mut settled =
            Self { point_is_proven: contract.columns.iter().zip(evidence).any(proves_point), ..Self::default() };
        for (position, (column, own)) in contract.columns.iter().zip(evidence).enumerate() {
            let is_number = column.kind.is_numeric();
            let stated = contract
                .reading
                .decimal_comma
                .filter(|_| is_number)
                .map(|comma| if comma { Spelling::DecimalComma } else { Spelling::DecimalPoint });
            if stated.is_some() || !own.has_doubts() {
                settled.of_column.push(stated);
                continue;
            }
            let spelling = match (Evidence::proven(evidence, &contract.columns, position), &own.ambiguous) {
                _ if own.has_serials && !own.is_unusual => Some(Spelling::Serial).filter(|_| allows_serials),
                (Some(proven), _) => Some(proven),
                // With proof of both, the column is read strictly, and each value that is not standard is reported.
                _ if own.proves == [true, true] => None,
                (None, Some(_)) if is_number && !own.is_unusual && !has_semicolons => None,
                (None, Some((value, _)))
                    if matches!(column.kind, ColumnType::Int | ColumnType::Long)
                        && value.contains(',')
                        && !has_semicolons =>
                {
                    Some(Spelling::DecimalPoint)
                }
                (None, Some((value, line))) => {
                    settled.refusals.push(ambiguity(column, value).on_line(*line));
                    None
                }
                (None, None) => Spelling::rivals(column.kind).map(|rivals| rivals[0]),
            };
            // Standard values that were only in doubt need no respelling.
            let spelling = spelling.filter(|spelling| own.is_unusual || *spelling != Spelling::DecimalPoint);
            if let Some(spelling) = spelling {
                let was_a_choice =
                    own.ambiguous.is_some() || own.proves.contains(&true) || spelling == Spelling::Serial;
                let how =
                    if was_a_choice { spelling.describe() } else { "from a spelling other than the standard one" };
                settled.warnings.push(
                    Finding::warning(Check::Format, format!("the values were read {how}"))
                        .in_column(&column.name)
                        .hint(setting(column)),
                );
            }
            settled.of_column.push(spelling);
        }
        settled
    }
}

fn ambiguity(column: &Column, value: &str) -> Finding {
    let doubt = if column.kind.is_numeric() {
        "the mark is a decimal mark or separates thousands"
    } else {
        "the day or the month comes first"
    };
    let problem = format!("is ambiguous: no value in the file shows whether {doubt}");
    Finding::error(Check::Format, problem).of_cell(&column.name, value).hint(setting(column))
}

fn setting(column: &Column) -> &'static str {
    match column.kind.is_numeric() {
        true => "state `decimalSeparator` in the contract's customProperties",
        false => "state the column's `format` under logicalTypeOptions in the contract, such as dd/MM/yyyy",
    }
}
