//! What contract some sample files would fit. A draft holds names, types and settings, and no value.

mod guess;
mod text;

use std::collections::BTreeSet;

use arrow::datatypes::{DataType, SchemaRef};
use icelock_site::FileFormat;
use icelock_trust::{Finding, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::guess::{Guess, Shared};
use crate::columnar::{arrow_ipc, avro, parquet};
use crate::columns::is_index_name;
use crate::csv::{Sample, Spelling};
use crate::format::sniff;
use crate::names::partitions;
use crate::protocol::{Item, Job, Made};
use crate::{json, limit, xml};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Draft {
    pub columns: Vec<DraftColumn>,
    pub settings: Vec<Setting>,
    /// A column of text, and a null token that it holds and may mean as text.
    pub doubtful_nulls: Vec<(String, String)>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct DraftColumn {
    pub name: String,
    pub logical_type: String,
    pub physical_type: Option<String>,
    pub format: Option<String>,
    pub required: bool,
    pub settings: Vec<Setting>,
    /// An object's properties, an array's items, or a map's key and value.
    pub children: Vec<DraftColumn>,
}

/// A custom property that says how files are read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub name: String,
    pub value: Value,
}

/// What the samples have shown so far.
#[derive(Default)]
struct Samples {
    rows: Guess,
    /// For each text file or sheet.
    layouts: Vec<Vec<Setting>>,
    /// From the other formats, and from how files are packed.
    settings: Vec<Setting>,
    has_semicolons: bool,
}

impl Setting {
    pub(crate) fn new(name: &str, value: impl Into<Value>) -> Self {
        Self { name: name.to_owned(), value: value.into() }
    }

    fn of_decimal_mark(mark: Spelling) -> Self {
        Self::new("decimalSeparator", if mark == Spelling::DecimalComma { "," } else { "." })
    }
}

impl Draft {
    pub(crate) fn of(job: &Job, findings: &mut Vec<Finding>) -> Result<Self> {
        let mut samples = Samples::default();
        for item in job.items.iter().filter(|item| item.file.is_data()) {
            findings.extend(samples.see(item, job)?.map(|refusal| refusal.in_file(&item.file.name)));
        }
        let mut shared = Shared { mark: samples.decimal_mark(), ..Shared::default() };
        let mut settings = samples.settled_layout();
        settings.extend(samples.settings);
        settings.extend(sheet_names(job));
        settings.extend(shared.mark.map(Setting::of_decimal_mark));
        let mut columns = samples.rows.conclude(String::new(), false, &mut shared).children;
        if columns.len() as u64 > job.limits.columns {
            findings.push(limit("columns", format!("the files have more than {} columns", job.limits.columns)));
        }
        let indexes =
            Vec::from_iter(columns.extract_if(.., |column| is_index_name(&column.name)).map(|index| index.name));
        settings.extend((!indexes.is_empty()).then(|| Setting::new("ignoreColumns", indexes)));
        settings
            .extend((!shared.null_tokens.is_empty()).then(|| Setting::new("nullTokens", json!(shared.null_tokens))));
        // Where samples disagree, the first one's setting stands, and holding the others against it says so.
        let mut seen = BTreeSet::new();
        settings.retain(|setting| seen.insert(setting.name.clone()));
        shared.doubtful_nulls.retain(|(_, token)| shared.null_tokens.contains(token));
        Ok(Self { columns, settings, doubtful_nulls: shared.doubtful_nulls })
    }
}

impl Samples {
    /// Returns why the file cannot be read, if so.
    fn see(&mut self, item: &Item, job: &Job) -> Result<Option<Finding>> {
        let (file, limits) = (&item.file, &job.limits);
        if let Made::Decoded { encoding, is_marked: false } = &item.made {
            self.settings.push(Setting::new("encoding", encoding.to_lowercase()));
        }
        let is_sheet = matches!(item.made, Made::Sheet { .. });
        let rows = &mut self.rows;
        let mut see_schema = |schema: &SchemaRef| rows.see_type(&DataType::Struct(schema.fields().clone()), false, 0);
        let refusal = match if is_sheet { Ok(FileFormat::Csv) } else { sniff(file)? } {
            Err(refusal) => Some(refusal),
            Ok(FileFormat::Parquet) => parquet::open(file)?.map(|metadata| see_schema(metadata.schema())).err(),
            Ok(FileFormat::Arrow) => arrow_ipc::open(file)?.map(|(_, schema)| see_schema(&schema)).err(),
            Ok(FileFormat::Avro) => avro::open(file)?.map(|container| see_schema(&container.schema)).err(),
            Ok(FileFormat::Json) => json::sample(file, limits, |object| rows.see_json(object, 0))?,
            Ok(FileFormat::Xml) => {
                let record_name = xml::sample(file, limits, |record| rows.see_element(record, 0))?;
                record_name.map(|name| self.settings.push(Setting::new("recordElement", name))).err()
            }
            Ok(_) => match Sample::of(file, is_sheet, limits)? {
                Ok(mut sample) => {
                    rows.see_record(&sample.names, &[]);
                    let refusal = sample.each_record(file, limits, |names, values| rows.see_record(names, values))?;
                    self.has_semicolons |= sample.delimiter == ";";
                    self.layouts.push(sample.settings);
                    refusal
                }
                Err(refusal) => Some(refusal),
            },
        };
        for partition in partitions(&file.name) {
            self.rows.see_partition(&partition.key, partition.value.as_deref());
        }
        Ok(refusal)
    }

    /// The gate finds a header by itself, so its line is stated only if all samples have it there.
    fn settled_layout(&self) -> Vec<Setting> {
        let is_settled = |setting: &&Setting| {
            setting.name != "headerRows" || self.layouts.iter().all(|layout| layout.contains(setting))
        };
        self.layouts.iter().flatten().filter(is_settled).cloned().collect()
    }

    /// `None` if every number is standard beyond doubt.
    fn decimal_mark(&self) -> Option<Spelling> {
        let texts = self.rows.all_texts();
        let proves = |mark| texts.iter().any(|column| column.proven_mark() == Some(mark));
        let is_comma = proves(Spelling::DecimalComma) || (self.has_semicolons && !proves(Spelling::DecimalPoint));
        let mark = if is_comma { Spelling::DecimalComma } else { Spelling::DecimalPoint };
        texts.iter().any(|column| column.needs_a_mark()).then_some(mark)
    }
}

/// The sheets that were read, if a workbook has others too.
fn sheet_names(job: &Job) -> Option<Setting> {
    let sheets = || job.items.iter().filter(|item| matches!(item.made, Made::Sheet { .. }));
    let read = sheets().filter(|item| item.file.holds_rows).filter_map(|item| item.file.name.rsplit('/').next());
    let mut names = Vec::new();
    for name in read {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    sheets().any(|item| !item.file.holds_rows).then(|| Setting::new("sheetName", names))
}
