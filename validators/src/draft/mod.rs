//! Infers a draft of the contract that some sample files would fit. A draft holds names, types and
//! settings, but no values.

mod guess;
mod text;

use std::collections::BTreeSet;

use arrow::datatypes::{DataType, SchemaRef};
use icelock_base::{Finding, Result};
use icelock_site::{FileFormat, Limits};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::guess::{ColumnGuess, ContractWide};
use crate::columnar::{arrow_ipc, avro, parquet};
use crate::columns::is_index_name;
use crate::csv::{Sample, Spelling};
use crate::format::sniff;
use crate::names::partitions;
use crate::protocol::{Item, Job, Made};
use crate::{InputFile, json, limit, xml};

/// The columns and settings of an inferred contract.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Draft {
    pub columns: Vec<DraftColumn>,
    pub settings: Vec<Setting>,
    /// Pairs of a text column and a null token that it holds, where the token may be meant as text.
    pub doubtful_nulls: Vec<(String, String)>,
}

/// One column of a draft, or a field nested in one.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct DraftColumn {
    pub name: String,
    pub logical_type: String,
    /// The physical type, unless the logical type implies it.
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
    rows: ColumnGuess,
    /// The settings that describe the layout of each text file or sheet.
    layouts: Vec<Vec<Setting>>,
    /// The settings that follow from the other formats, and from how files are packed.
    settings: Vec<Setting>,
    /// Whether some sample is split at semicolons, which suggests a decimal comma.
    has_semicolons: bool,
}

impl Setting {
    pub(crate) fn new(name: &str, value: impl Into<Value>) -> Self {
        Self {
            name: name.to_owned(),
            value: value.into(),
        }
    }

    fn of_decimal_mark(mark: Spelling) -> Self {
        Self::new(
            "decimalSeparator",
            if mark == Spelling::DecimalComma {
                ","
            } else {
                "."
            },
        )
    }
}

impl Draft {
    /// Infers a draft from the job's data files. What stands in the way is added to `findings`.
    pub(crate) fn infer(job: &Job, findings: &mut Vec<Finding>) -> Result<Self> {
        let mut samples = Samples::default();
        for item in job.items.iter().filter(|item| item.file.is_data()) {
            if let Some(refusal) = samples.observe_item(item, &job.limits)? {
                findings.push(refusal.in_file(&item.file.name));
            }
        }

        let mut contract_wide = ContractWide {
            decimal_mark: samples.decimal_mark(),
            ..ContractWide::default()
        };
        let mut settings = samples.layout_settings();
        settings.extend(samples.settings);
        settings.extend(sheet_names(job));
        settings.extend(contract_wide.decimal_mark.map(Setting::of_decimal_mark));

        let mut columns = samples
            .rows
            .conclude(String::new(), false, &mut contract_wide)
            .children;
        if columns.len() as u64 > job.limits.columns {
            findings.push(limit(
                "columns",
                format!("the files have more than {} columns", job.limits.columns),
            ));
        }

        let indexes: Vec<String> = columns
            .extract_if(.., |column| is_index_name(&column.name))
            .map(|index| index.name)
            .collect();
        if !indexes.is_empty() {
            settings.push(Setting::new("ignoreColumns", indexes));
        }

        let ContractWide {
            null_tokens,
            mut doubtful_nulls,
            ..
        } = contract_wide;
        if !null_tokens.is_empty() {
            settings.push(Setting::new("nullTokens", json!(null_tokens)));
        }
        doubtful_nulls.retain(|(_, token)| null_tokens.contains(token));

        // Where samples disagree, the first one's setting stands. Checking the others against the
        // draft reveals that.
        let mut seen = BTreeSet::new();
        settings.retain(|setting| seen.insert(setting.name.clone()));

        Ok(Self {
            columns,
            settings,
            doubtful_nulls,
        })
    }
}

impl Samples {
    /// Learns from one file. Returns a refusal if the file cannot be read.
    fn observe_item(&mut self, item: &Item, limits: &Limits) -> Result<Option<Finding>> {
        if let Made::Decoded {
            encoding,
            is_marked: false,
        } = &item.made
        {
            self.settings
                .push(Setting::new("encoding", encoding.to_lowercase()));
        }

        let refusal = if matches!(item.made, Made::Sheet { .. }) {
            self.observe_csv(item, limits)?
        } else {
            match sniff(&item.file)? {
                Ok(format) => self.observe_content(item, format, limits)?,
                Err(refusal) => Some(refusal),
            }
        };

        for partition in partitions(&item.file.name) {
            self.rows
                .observe_partition(&partition.key, partition.value.as_deref());
        }
        Ok(refusal)
    }

    fn observe_content(
        &mut self,
        item: &Item,
        format: FileFormat,
        limits: &Limits,
    ) -> Result<Option<Finding>> {
        let file = &item.file;
        let schema: Result<SchemaRef, Finding> = match format {
            FileFormat::Parquet => parquet::open(file)?.map(|metadata| metadata.schema().clone()),
            FileFormat::Arrow => arrow_ipc::open(file)?.map(|(_, schema)| schema),
            FileFormat::Avro => avro::open(file)?.map(|container| container.schema.clone()),
            FileFormat::Json => {
                return json::sample(file, limits, |object| self.rows.observe_json(object, 0));
            }
            FileFormat::Xml => return self.observe_xml(file, limits),
            FileFormat::Csv
            | FileFormat::Xlsx
            | FileFormat::Gzip
            | FileFormat::Zstd
            | FileFormat::Zip
            | FileFormat::Tar => return self.observe_csv(item, limits),
        };

        match schema {
            Ok(schema) => {
                self.rows
                    .observe_type(&DataType::Struct(schema.fields().clone()), false, 0);
                Ok(None)
            }
            Err(refusal) => Ok(Some(refusal)),
        }
    }

    fn observe_xml(&mut self, file: &InputFile, limits: &Limits) -> Result<Option<Finding>> {
        match xml::sample(file, limits, |record| self.rows.observe_element(record, 0))? {
            Ok(record_name) => {
                self.settings
                    .push(Setting::new("recordElement", record_name));
                Ok(None)
            }
            Err(refusal) => Ok(Some(refusal)),
        }
    }

    /// Learns from a text file, or from the CSV that was made of a sheet.
    fn observe_csv(&mut self, item: &Item, limits: &Limits) -> Result<Option<Finding>> {
        let is_sheet = matches!(item.made, Made::Sheet { .. });
        let mut sample = match Sample::of(&item.file, is_sheet, limits)? {
            Ok(sample) => sample,
            Err(refusal) => return Ok(Some(refusal)),
        };

        self.rows.observe_record(&sample.names, &[]);
        let refusal = sample.for_each_record(&item.file, limits, |names, values| {
            self.rows.observe_record(names, values)
        })?;

        self.has_semicolons |= sample.delimiter == ";";
        self.layouts.push(sample.settings);
        Ok(refusal)
    }

    /// Returns the settings of all layouts. icelock finds a header by itself, so the header's line
    /// is stated only if all samples have it there.
    fn layout_settings(&self) -> Vec<Setting> {
        let is_stated = |setting: &&Setting| {
            setting.name != "headerRows"
                || self.layouts.iter().all(|layout| layout.contains(setting))
        };
        self.layouts
            .iter()
            .flatten()
            .filter(is_stated)
            .cloned()
            .collect()
    }

    /// Returns the decimal mark that the contract should state, or `None` if every number is
    /// standard beyond doubt.
    fn decimal_mark(&self) -> Option<Spelling> {
        let columns = self.rows.all_texts();
        if !columns.iter().any(|column| column.needs_a_mark()) {
            return None;
        }

        let is_proven = |mark| {
            columns
                .iter()
                .any(|column| column.proven_mark() == Some(mark))
        };
        let is_comma = is_proven(Spelling::DecimalComma)
            || (self.has_semicolons && !is_proven(Spelling::DecimalPoint));
        Some(if is_comma {
            Spelling::DecimalComma
        } else {
            Spelling::DecimalPoint
        })
    }
}

/// Returns the setting that names the sheets that were read, if a workbook has other sheets too.
fn sheet_names(job: &Job) -> Option<Setting> {
    let mut names = Vec::new();
    let mut has_unread_sheets = false;
    for sheet in job
        .items
        .iter()
        .filter(|item| matches!(item.made, Made::Sheet { .. }))
    {
        if !sheet.file.holds_rows {
            has_unread_sheets = true;
        } else if let Some(name) = sheet.file.name.rsplit('/').next()
            && !names.contains(&name)
        {
            names.push(name);
        }
    }

    if has_unread_sheets {
        Some(Setting::new("sheetName", names))
    } else {
        None
    }
}
