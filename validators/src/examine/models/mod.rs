//! The formats in which models travel. Each reader checks a file's structure and sums it up,
//! without reading its weights into memory.

pub mod gguf;
pub mod onnx;
pub mod pickle;
pub mod safetensors;

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Digest, text};

/// The most entries of a model's metadata that its summary has.
const MAX_METADATA: usize = 40;

/// A function that is given each text in a model.
pub type OnText<'a> = &'a mut dyn FnMut(&str);

/// What a model has.
#[derive(Default)]
pub struct Model {
    /// The shape of each tensor, by its name.
    shapes: BTreeMap<String, Vec<u64>>,
    /// The number of parameters of each data type.
    parameters: BTreeMap<String, u64>,
    metadata: Vec<(String, String)>,
    pub warnings: Vec<String>,
    pub weight_files: BTreeSet<String>,
}

impl Model {
    fn add_tensor(&mut self, name: String, data_type: &str, shape: Vec<u64>) {
        let count = self.parameters.entry(data_type.to_owned()).or_default();
        *count = count.saturating_add(elements(&shape).unwrap_or(u64::MAX));
        self.shapes.insert(name, shape);
    }

    fn note(&mut self, name: &str, value: &str) {
        self.metadata
            .push((text::clipped(name), text::clipped(value)));
    }

    /// Returns the summary. Two models with the same `layout` differ only in their weights and
    /// data types.
    pub fn details(self) -> Vec<(String, String)> {
        let total = self
            .parameters
            .values()
            .copied()
            .fold(0, u64::saturating_add);
        let layout = Digest::of(format!("{:?}", self.shapes));
        let mut details = vec![
            (
                "tensors".to_owned(),
                text::thousands(self.shapes.len() as u64),
            ),
            ("parameters".to_owned(), text::thousands(total)),
            ("data types".to_owned(), text::list(self.parameters.keys())),
            ("layout".to_owned(), layout.short()),
        ];
        let omitted = self.metadata.len().saturating_sub(MAX_METADATA);
        details.extend(self.metadata.into_iter().take(MAX_METADATA));
        if omitted > 0 {
            details.push((
                "further metadata".to_owned(),
                text::counted(omitted, "entry"),
            ));
        }
        details
    }
}

/// Returns the number of elements in a tensor of this shape, unless it overflows.
fn elements(shape: &[u64]) -> Option<u64> {
    shape
        .iter()
        .try_fold(1_u64, |all, size| all.checked_mul(*size))
}
