//! What contract some sample files would fit. A draft holds names and types, and no value.

mod guess;
mod text;

use arrow::datatypes::DataType;
use icelock_site::FileFormat;
use icelock_trust::{Finding, Result};
use serde::{Deserialize, Serialize};

use self::guess::Guess;
use crate::columnar::{arrow_ipc, parquet};
use crate::format::{is_litter, sniff};
use crate::protocol::{Job, Made};
use crate::{csv, json, limit};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Draft {
    pub columns: Vec<DraftColumn>,
    pub null_tokens: Vec<String>,
    /// A column of text, and a null token that it holds and may mean as text.
    pub doubtful_nulls: Vec<(String, String)>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct DraftColumn {
    pub name: String,
    pub logical_type: String,
    pub physical_type: Option<String>,
    pub required: bool,
    /// An object's properties, an array's items, or a map's key and value.
    pub children: Vec<DraftColumn>,
}

impl Draft {
    pub(crate) fn of(job: &Job, findings: &mut Vec<Finding>) -> Result<Self> {
        let mut rows = Guess::default();
        for item in job.items.iter().filter(|item| item.file.holds_rows && !is_litter(&item.file.name)) {
            let (file, is_sheet) = (&item.file, matches!(item.made, Made::Sheet { .. }));
            let mut take_schema = |schema: &arrow::datatypes::SchemaRef| {
                rows.see_type(&DataType::Struct(schema.fields().clone()), false, 0)
            };
            let refusal = match if is_sheet { Ok(FileFormat::Csv) } else { sniff(file)? } {
                Err(refusal) => Some(refusal),
                Ok(FileFormat::Parquet) => parquet::open(file)?.map(|metadata| take_schema(metadata.schema())).err(),
                Ok(FileFormat::Arrow) => arrow_ipc::open(file)?.map(|(_, schema)| take_schema(&schema)).err(),
                Ok(FileFormat::Json) => json::sample(file, &job.limits, |object| rows.see_json(object, 0))?,
                Ok(_) => csv::sample(file, is_sheet, &job.limits, |names, values| rows.see_record(names, values))?,
            };
            findings.extend(refusal.map(|refusal| refusal.in_file(&file.name)));
        }
        let mut draft = Self::default();
        draft.columns = rows.conclude(String::new(), false, &mut draft).children;
        if draft.columns.len() as u64 > job.limits.columns {
            findings.push(limit("columns", format!("the files have more than {} columns", job.limits.columns)));
        }
        draft.null_tokens.sort();
        draft.null_tokens.dedup();
        draft.doubtful_nulls.retain(|(_, token)| draft.null_tokens.contains(token));
        Ok(draft)
    }
}
