//! Interprets a file's name: whether the file is not data, or which partition of a table it belongs
//! to.

use icelock_base::{Check, Finding};

/// Hive's name for a partition of nulls.
const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";
/// The endings of archives. A member's name begins with that of its archive, which does not count
/// as a folder.
const ARCHIVE_ENDINGS: [&str; 6] = [".zip", ".tar", ".gz", ".tgz", ".zst", ".xlsx"];

/// A folder called `key=value`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub key: String,
    /// The value, or `None` in a partition of nulls.
    pub value: Option<String>,
}

/// Returns whether this is a file that file managers and office programs leave beside the real
/// ones.
pub fn is_litter(name: &str) -> bool {
    let base = base_name(name).to_lowercase();
    name.split('/').any(|part| part == "__MACOSX")
        || base.starts_with("._")
        || base.starts_with("~$")
        || [".ds_store", "thumbs.db", "desktop.ini"].contains(&base.as_str())
}

/// Returns whether this is a file that Spark, Hadoop or Databricks write beside the parts of a
/// job's output.
pub fn is_job_marker(name: &str) -> bool {
    let base = base_name(name);
    // `pack` puts the feed's name and any partitions before a file's own name.
    let original_name = base.rsplit(['.', ',']).next().unwrap_or(base);
    let is_checksum = base.ends_with(".crc") && (base.starts_with('.') || base.contains("..part-"));

    ["_SUCCESS", "_metadata", "_common_metadata"].contains(&original_name)
        || base.ends_with("_$folder$")
        || is_checksum
        || commit_marker(name, "_committed_").is_some()
        || commit_marker(name, "_started_").is_some()
}

/// Databricks marks the start and the commit of each write with a file. Returns the number of the
/// write, if `name` is such a marker and has this prefix.
pub fn commit_marker<'a>(name: &'a str, prefix: &str) -> Option<&'a str> {
    let original_name = base_name(name).rsplit(['.', ',']).next()?;
    let number = original_name.strip_prefix(prefix)?;
    if has_only_digits(number.trim_start_matches("vacuum")) {
        Some(number)
    } else {
        None
    }
}

/// Returns whether the file is named like a part of a job's output. A job writes an empty part for
/// a task that had no rows.
pub fn is_job_part(name: &str) -> bool {
    base_name(name)
        .split(['.', ','])
        .any(|piece| piece.starts_with("part-") || is_hive_part(piece))
}

/// Hive names a part after its task and its attempt, as in `000012_0`.
fn is_hive_part(name: &str) -> bool {
    let Some((task, attempt)) = name.split_once('_') else {
        return false;
    };
    task.len() == 6 && has_only_digits(task) && !attempt.is_empty() && has_only_digits(attempt)
}

/// Returns a refusal if the file lies in a folder whose files together are not exactly its rows:
/// the output of an unfinished job, or a table that also keeps deleted rows.
pub fn unfinished_table(name: &str) -> Option<Finding> {
    const EXPORT: &str = "write its rows out to a new folder, as Parquet";
    let is_in = |wanted: &str| folders(name).any(|folder| folder == wanted);
    let is_staging =
        |folder: &str| folder.starts_with(".spark-staging") || folder.starts_with(".hive-staging");
    let is_unfinished =
        is_in("_temporary") || folders(name).any(is_staging) || name.ends_with("._COPYING_");

    let (problem, hint) = if is_unfinished {
        (
            "the job that wrote this folder has not finished",
            "send its output once it has, without what it left behind",
        )
    } else if is_in("_delta_log") {
        (
            "this is a Delta Lake table, whose files include deleted rows",
            EXPORT,
        )
    } else if is_in(".hoodie") {
        (
            "this is a Hudi table, whose files include replaced rows",
            EXPORT,
        )
    } else if is_in("metadata") && name.ends_with(".metadata.json") {
        (
            "this is an Iceberg table, whose files include deleted rows",
            EXPORT,
        )
    } else if is_in("_spark_metadata") {
        (
            "this is the output of a Spark stream, whose files include those of failed batches",
            EXPORT,
        )
    } else if folders(name).any(is_hive_acid_folder) {
        (
            "this is a transactional Hive table, whose files include replaced rows",
            EXPORT,
        )
    } else {
        return None;
    };
    Some(
        Finding::error(Check::Format, problem)
            .in_file(name)
            .hint(hint),
    )
}

fn is_hive_acid_folder(folder: &str) -> bool {
    let numbers = ["base_", "delta_", "delete_delta_"]
        .iter()
        .find_map(|kind| folder.strip_prefix(kind));
    numbers.is_some_and(|numbers| numbers.bytes().take_while(u8::is_ascii_digit).count() == 7)
}

/// Returns a file's partitions: those of its folders, and then those that [`flat_name`] has kept in
/// its name.
pub fn partitions(name: &str) -> Vec<Partition> {
    let in_folders = partition_folders(name);
    let in_flat_names = name.split(['/', '\\']).flat_map(folders_in_flat_name);
    in_folders
        .chain(in_flat_names)
        .filter_map(parse_partition)
        .collect()
}

/// Returns the folders in a name of the form `STEM,FOLDER,FOLDER,FILE`, as [`flat_name`] writes it.
fn folders_in_flat_name(name: &str) -> Vec<&str> {
    let pieces: Vec<&str> = name.split(',').collect();
    match pieces.as_slice() {
        [stem, folders @ .., _] if ends_in_sequence_number(stem) => folders
            .iter()
            .copied()
            .filter(|folder| is_partition_folder(folder))
            .collect(),
        _ => Vec::new(),
    }
}

fn ends_in_sequence_number(stem: &str) -> bool {
    stem.rsplit_once('-')
        .is_some_and(|(_, number)| number.len() >= 6 && has_only_digits(number))
}

fn parse_partition(folder: &str) -> Option<Partition> {
    let (key, value) = folder.split_once('=')?;
    let value = if value == NULL_PARTITION {
        None
    } else {
        Some(percent_decode(value))
    };
    Some(Partition {
        key: percent_decode(key),
        value,
    })
}

/// Decodes `%XX` escapes. Text that would not decode to UTF-8 is kept as it is.
fn percent_decode(text: &str) -> String {
    match percent_encoding::percent_decode_str(text).decode_utf8() {
        Ok(decoded) => decoded.into_owned(),
        Err(_) => text.to_owned(),
    }
}

/// Returns the name of a file in a delivery, which has no folders. It keeps the partitions of
/// `path`, and its last `depth` folders. `stem` ends in the sequence number.
pub fn flat_name(stem: &str, path: &str, depth: usize) -> String {
    let all = Vec::from_iter(folders(path));
    let (outer, inner) = all.split_at(all.len().saturating_sub(depth));
    let partitions = outer.iter().filter(|folder| is_partition_folder(folder));
    let kept = Vec::from_iter(
        partitions
            .chain(inner)
            .map(|folder| folder.replace(',', "%2C")),
    );
    let base = path.rsplit('/').next().unwrap_or(path);
    if kept.is_empty() {
        format!("{stem}.{base}")
    } else {
        format!("{stem},{},{}", kept.join(","), base.replace(',', "%2C"))
    }
}

/// Undoes [`flat_name`], if the manifest and the file have its stem. Any other name is returned as
/// it is.
pub fn unflattened_name(manifest: &str, name: &str) -> String {
    let stem = manifest
        .trim_end_matches(".sha256")
        .trim_end_matches(".encrypted");
    let rest = name
        .strip_prefix(stem)
        .filter(|_| ends_in_sequence_number(stem));
    match rest.and_then(|rest| rest.split_at_checked(1)) {
        Some((".", base)) => base.to_owned(),
        Some((",", path)) => path.replace(',', "/").replace("%2C", ","),
        _ => name.to_owned(),
    }
}

fn partition_folders(name: &str) -> impl Iterator<Item = &str> {
    folders(name).filter(|folder| is_partition_folder(folder))
}

fn is_partition_folder(folder: &str) -> bool {
    let Some((key, _)) = folder.split_once('=') else {
        return false;
    };
    let is_key = !key.is_empty()
        && key
            .chars()
            .all(|c| c.is_alphanumeric() || "_-.% ".contains(c));
    let is_archive = ARCHIVE_ENDINGS
        .iter()
        .any(|ending| folder.to_lowercase().ends_with(ending));
    is_key && !is_archive
}

/// Returns the folders of a path, outermost first. Some archivers on Windows separate them with
/// backslashes.
fn folders(name: &str) -> impl Iterator<Item = &str> {
    let mut parts = name.split(['/', '\\']);
    // The last part is the file itself.
    parts.next_back();
    parts
}

fn base_name(name: &str) -> &str {
    name.rsplit(['/', '\\']).next().unwrap_or(name)
}

/// The empty text passes too.
fn has_only_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flat_name_has_the_partitions_of_its_path() {
        let path = "out/city=Paris, TX/day=a%2Fb%3D/n=__HIVE_DEFAULT_PARTITION__/part-0,1.csv";
        let found = Vec::from_iter(partitions(path).into_iter().map(|one| (one.key, one.value)));
        let some = |key: &str, value: &str| (key.to_owned(), Some(value.to_owned()));
        assert_eq!(
            found,
            [
                some("city", "Paris, TX"),
                some("day", "a/b="),
                ("n".to_owned(), None)
            ]
        );
        assert_eq!(
            partitions(&flat_name("orders-000041", path, 0)),
            partitions(path)
        );
        assert_eq!(
            partitions(&format!(
                "{}/Sheet1",
                flat_name("orders-000041", "a=1/b.xlsx", 0)
            ))
            .len(),
            1
        );
    }

    #[test]
    fn the_name_of_a_file_or_an_archive_is_no_partition() {
        for name in [
            "a=1.csv",
            "a=1.zip/b.csv",
            "orders-000041.a,b=1,c.csv",
            "x,a=1,b.csv",
        ] {
            assert_eq!(partitions(name), [], "{name}");
        }
    }
}
