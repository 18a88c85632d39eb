//! Checks that the parquet crate reads back the values and the bounds that we encode.

use std::collections::HashSet;

use arrow::array::{Array, Float64Array, Int64Array, StringArray};
use arrow::compute::{cast, concat, concat_batches};
use arrow::datatypes::{Field, TimeUnit};
use fastrand::Rng;
use iceberg::spec::PrimitiveType;
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::arrow_reader::{
    ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelector,
};
use parquet::file::metadata::PageIndexPolicy;

use super::*;

/// Writes one column in parts, and requires the crate to read back its values and its bounds.
/// Returns its encodings.
fn round_trip(values: &ArrayRef, random: &mut Rng) -> Vec<Encoding> {
    let is_optional = values.null_count() > 0 || random.bool();
    let schema = Arc::new(Schema::new(vec![Field::new(
        "c",
        values.data_type().clone(),
        is_optional,
    )]));
    let all = RecordBatch::try_new(schema.clone(), vec![values.clone()]).unwrap();
    let step = random.usize(1..=values.len());
    let batches = Vec::from_iter(
        (0..values.len())
            .step_by(step)
            .map(|at| all.slice(at, step.min(values.len() - at))),
    );

    let leaves = ArrowSchemaConverter::new().convert(&schema).unwrap();
    let EncodedRowGroup {
        chunks, statistics, ..
    } = encode(&batches, &schema, &leaves, 20_000).unwrap();
    let mut file =
        SerializedFileWriter::new(Vec::new(), leaves.root_schema_ptr(), Arc::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    for chunk in chunks {
        chunk.append_to(&mut group).unwrap();
    }
    group.close().unwrap();

    let bytes = Bytes::from(file.into_inner().unwrap());
    let options = ArrowReaderOptions::new()
        .with_schema(schema.clone())
        .with_page_index_policy(PageIndexPolicy::Optional);
    let reader = || {
        ParquetRecordBatchReaderBuilder::try_new_with_options(bytes.clone(), options.clone())
            .unwrap()
    };
    for skipped in [0, random.usize(..values.len())] {
        let selection = vec![
            RowSelector::skip(skipped),
            RowSelector::select(values.len() - skipped),
        ];
        let read = Vec::from_iter(
            reader()
                .with_row_selection(selection.into())
                .build()
                .unwrap()
                .map(Result::unwrap),
        );
        assert!(
            concat_batches(&schema, &read).unwrap() == all.slice(skipped, values.len() - skipped)
        );
    }

    let summary = |statistics: &Statistics| {
        let kind = if *values.data_type() == DataType::Utf8 {
            PrimitiveType::String
        } else {
            PrimitiveType::Long
        };
        (
            statistics.nulls,
            statistics.lower(&kind),
            statistics.upper(&kind),
        )
    };
    let summary_of = |arrays: &[&dyn Array]| {
        let mut statistics = Statistics::default();
        statistics.add(&concat(arrays).unwrap()).unwrap();
        summary(&statistics)
    };
    let expected = summary_of(&[values]);
    let footer = reader().metadata().clone();
    assert_eq!(summary(&statistics[0]), expected);

    if values.data_type().is_primitive() {
        let bounds = StatisticsConverter::try_new("c", &schema, &leaves).unwrap();
        let groups = footer.row_groups();
        let columns = footer.column_index().unwrap();
        let offsets = footer.offset_index().unwrap();
        for (lows, highs, nulls) in [
            (
                bounds.row_group_mins(groups),
                bounds.row_group_maxes(groups),
                bounds.row_group_null_counts(groups),
            ),
            (
                bounds.data_page_mins(columns, offsets, &[0]),
                bounds.data_page_maxes(columns, offsets, &[0]),
                bounds.data_page_null_counts(columns, offsets, &[0]),
            ),
        ] {
            let nulls = nulls.unwrap().values().iter().sum();
            let (_, lowest, _) = summary_of(&[&lows.unwrap()]);
            let (_, _, highest) = summary_of(&[&highs.unwrap()]);
            assert_eq!((nulls, lowest, highest), expected);
        }
    }
    footer.row_group(0).column(0).encodings().collect()
}

/// Returns values of `width` bits, in runs or not, with no nulls, some, or nothing else.
fn random_numbers(random: &mut Rng, width: u32) -> Vec<Option<i64>> {
    let rows = [1, 2, 8, 9, 257, 1025, 1089, 1281, 2500, 3000, 45_000][random.usize(..11)];
    let pool = Vec::from_iter(
        (0..[1, 3, 300, rows][random.usize(..4)]).map(|_| random.i64(..) >> (64 - width)),
    );
    let nulls_in_ten = [0, 0, 0, 3, 10][random.usize(..5)];
    let longest_run = [1, 1, 1500][random.usize(..3)];

    let mut values = Vec::new();
    while values.len() < rows {
        let is_null = random.u8(..10) < nulls_in_ten;
        let value = if is_null {
            None
        } else {
            Some(pool[random.usize(..pool.len())])
        };
        values.extend(std::iter::repeat_n(value, random.usize(1..=longest_run)));
    }
    values.truncate(rows);
    values
}

#[test]
fn the_crate_reads_back_every_kind_of_number() {
    let mut random = Rng::with_seed(1);
    let mut seen = HashSet::new();
    for round in 0..512 {
        let width = 1 + round % 64;
        let values = random_numbers(&mut random, width);
        let decimals = |precision| {
            let array = arrow::array::Decimal128Array::from_iter(
                values.iter().map(|value| value.map(i128::from)),
            );
            Arc::new(array.with_precision_and_scale(precision, 2).unwrap()) as ArrayRef
        };
        let cast_through = |kinds: &[DataType]| {
            let integers: ArrayRef = Arc::new(Int64Array::from(values.clone()));
            kinds
                .iter()
                .fold(integers, |array, kind| cast(&array, kind).unwrap())
        };
        let array = match (random.u8(..8), width) {
            (0 | 1, ..=32) => cast_through(&[DataType::Int32]),
            (2, ..=32) => cast_through(&[DataType::Int32, DataType::Date32]),
            (3, ..=29) => decimals(9),
            (4, ..=59) => decimals(18),
            (5, _) => cast_through(&[DataType::Timestamp(TimeUnit::Microsecond, None)]),
            (6, _) => decimals(30),
            _ => cast_through(&[]),
        };
        seen.extend(round_trip(&array, &mut random));
    }
    // Only definition levels are run-length encoded.
    assert_eq!(
        seen,
        HashSet::from([Encoding::PLAIN, Encoding::RLE_DICTIONARY, Encoding::RLE])
    );
}

#[test]
fn rising_numbers_get_a_dictionary_only_if_they_repeat_at_length() {
    let mut random = Rng::with_seed(2);
    for (repeats, has_dictionary) in [(1, false), (4, false), (1000, true)] {
        let values: ArrayRef = Arc::new(Int64Array::from_iter_values(
            (0..30_000).map(|row| row / repeats),
        ));
        assert_eq!(
            round_trip(&values, &mut random).contains(&Encoding::RLE_DICTIONARY),
            has_dictionary,
            "{repeats}"
        );
    }
}

#[test]
fn the_crate_reads_back_texts_and_what_it_encoded_itself() {
    let mut random = Rng::with_seed(3);
    for _ in 0..100 {
        let values = random_numbers(&mut random, 40);
        let text = |value: i64| {
            format!("é{value}")
                .repeat(value as usize % 8)
                .chars()
                .skip(value as usize % 13)
                .collect::<String>()
        };
        round_trip(
            &(Arc::new(StringArray::from_iter(
                values.iter().map(|value| value.map(text)),
            )) as _),
            &mut random,
        );
    }
    let floats = Float64Array::from_iter_values((1..3000).map(f64::from));
    assert!(!round_trip(&(Arc::new(floats) as _), &mut random).contains(&Encoding::RLE_DICTIONARY));
}

#[test]
fn a_column_that_outgrows_its_dictionary_goes_on_without() {
    // Each run of the sample sees the same few values.
    let number = |row: i64| {
        if row % 10_000 < 32 {
            (row % 2) << 50
        } else {
            row
        }
    };
    let texts = StringArray::from_iter_values((0..320_000).map(|row| number(row).to_string()));
    for array in [
        Arc::new(Int64Array::from_iter_values((0..320_000).map(number))) as ArrayRef,
        Arc::new(texts),
    ] {
        assert!(round_trip(&array, &mut Rng::with_seed(4)).contains(&Encoding::RLE_DICTIONARY));
    }
}
