//! What a file's name says: that it is no data, or which partition of a table it belongs to.

use icelock_trust::{Check, Finding};

/// Hive's name for a partition of nulls.
const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";
/// A member's name begins with that of its archive, which is no folder.
const ARCHIVE_ENDINGS: [&str; 6] = [".zip", ".tar", ".gz", ".tgz", ".zst", ".xlsx"];

/// A folder called `key=value`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub key: String,
    pub value: Option<String>,
}

/// What file managers and office programs leave beside the real files.
pub fn is_litter(name: &str) -> bool {
    let base = base_name(name).to_lowercase();
    name.split('/').any(|part| part == "__MACOSX")
        || base.starts_with("._")
        || base.starts_with("~$")
        || [".ds_store", "thumbs.db", "desktop.ini"].contains(&&*base)
}

/// What Spark, Hadoop and Databricks write beside the parts of a job's output.
pub fn is_job_marker(name: &str) -> bool {
    let base = base_name(name);
    // `pack` puts the feed's name and any partitions before a file's own.
    let own = base.rsplit(['.', ',']).next().unwrap_or(base);
    ["_SUCCESS", "_metadata", "_common_metadata"].contains(&own)
        || base.ends_with("_$folder$")
        || (base.ends_with(".crc") && (base.starts_with('.') || base.contains("..part-")))
        || commit_marker(name, "_committed_").is_some()
        || commit_marker(name, "_started_").is_some()
}

/// Databricks marks the start and the commit of each write with a file. This gives that write's number.
pub fn commit_marker<'a>(name: &'a str, kind: &str) -> Option<&'a str> {
    let number = base_name(name).rsplit(['.', ',']).next()?.strip_prefix(kind)?;
    number.trim_start_matches("vacuum").bytes().all(|byte| byte.is_ascii_digit()).then_some(number)
}

/// Whether a job called the file so, which writes an empty one for a task that had no rows.
pub fn is_job_part(name: &str) -> bool {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    base_name(name).split(['.', ',']).any(|piece| {
        let is_hives = piece
            .split_once('_')
            .is_some_and(|(task, attempt)| task.len() == 6 && is_digits(task) && is_digits(attempt));
        piece.starts_with("part-") || is_hives
    })
}

/// The refusal for a file in a folder whose files together are not its rows.
pub fn unfinished_table(name: &str) -> Option<Finding> {
    const EXPORT: &str = "write its rows out to a new folder, as Parquet";
    let begins =
        |beginnings: &[&str]| folders(name).any(|folder| beginnings.iter().any(|start| folder.starts_with(start)));
    let is_in = |wanted: &str| folders(name).any(|folder| folder == wanted);
    let is_hive_acid = |folder: &str| {
        let numbers = ["base_", "delta_", "delete_delta_"].iter().find_map(|kind| folder.strip_prefix(kind));
        numbers.is_some_and(|numbers| numbers.bytes().take_while(u8::is_ascii_digit).count() == 7)
    };
    let (problem, hint) = if is_in("_temporary")
        || begins(&[".spark-staging", ".hive-staging"])
        || name.ends_with("._COPYING_")
    {
        ("the job that wrote this folder has not finished", "send its output once it has, without what it left behind")
    } else if is_in("_delta_log") {
        ("this is a Delta Lake table, whose files include deleted rows", EXPORT)
    } else if is_in(".hoodie") {
        ("this is a Hudi table, whose files include replaced rows", EXPORT)
    } else if is_in("metadata") && name.ends_with(".metadata.json") {
        ("this is an Iceberg table, whose files include deleted rows", EXPORT)
    } else if is_in("_spark_metadata") {
        ("this is the output of a Spark stream, whose files include those of failed batches", EXPORT)
    } else if folders(name).any(is_hive_acid) {
        ("this is a transactional Hive table, whose files include replaced rows", EXPORT)
    } else {
        return None;
    };
    Some(Finding::error(Check::Format, problem).in_file(name).hint(hint))
}

/// Those of its folders, and those that [`flat_name`] has kept.
pub fn partitions(name: &str) -> Vec<Partition> {
    let in_folders = partition_folders(name);
    let in_flat_names = name.split(['/', '\\']).flat_map(|part| {
        let pieces = Vec::from_iter(part.split(','));
        let is_packed = |stem: &str| {
            stem.rsplit_once('-')
                .is_some_and(|(_, number)| number.len() >= 6 && number.bytes().all(|byte| byte.is_ascii_digit()))
        };
        match &pieces[..] {
            [stem, kept @ .., _] if is_packed(stem) => kept.to_vec(),
            _ => Vec::new(),
        }
    });
    let decoded =
        |text: &str| percent_encoding::percent_decode_str(text).decode_utf8().map_or(text.to_owned(), String::from);
    let partition = |folder: &str| {
        let (key, value) = folder.split_once('=')?;
        Some(Partition { key: decoded(key), value: (value != NULL_PARTITION).then(|| decoded(value)) })
    };
    in_folders.chain(in_flat_names).filter_map(partition).collect()
}

/// One name for a file of a delivery, without folders and with its partitions. `stem` ends in the sequence number.
pub fn flat_name(stem: &str, path: &str) -> String {
    let kept = Vec::from_iter(partition_folders(path).map(|folder| folder.replace(',', "%2C")));
    let base = path.rsplit('/').next().unwrap_or(path);
    if kept.is_empty() {
        format!("{stem}.{base}")
    } else {
        format!("{stem},{},{}", kept.join(","), base.replace(',', "%2C"))
    }
}

fn partition_folders(name: &str) -> impl Iterator<Item = &str> {
    folders(name).filter(|folder| {
        let is_archive = ARCHIVE_ENDINGS.iter().any(|ending| folder.to_lowercase().ends_with(ending));
        let is_key = |key: &str| !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "_-.% ".contains(c));
        !is_archive && folder.split_once('=').is_some_and(|(key, _)| is_key(key))
    })
}

/// Some archivers on Windows part folders with backslashes.
fn folders(name: &str) -> impl Iterator<Item = &str> {
    name.rsplit_once(['/', '\\']).into_iter().flat_map(|(folders, _)| folders.split(['/', '\\']))
}

fn base_name(name: &str) -> &str {
    name.rsplit(['/', '\\']).next().unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flat_name_has_the_partitions_of_its_path() {
        let path = "out/city=Paris, TX/day=a%2Fb%3D/n=__HIVE_DEFAULT_PARTITION__/part-0,1.csv";
        let found = Vec::from_iter(partitions(path).into_iter().map(|one| (one.key, one.value)));
        let some = |key: &str, value: &str| (key.to_owned(), Some(value.to_owned()));
        assert_eq!(found, [some("city", "Paris, TX"), some("day", "a/b="), ("n".to_owned(), None)]);
        assert_eq!(partitions(&flat_name("orders-000041", path)), partitions(path));
        assert_eq!(partitions(&format!("{}/Sheet1", flat_name("orders-000041", "a=1/b.xlsx"))).len(), 1);
    }

    #[test]
    fn the_name_of_a_file_or_an_archive_is_no_partition() {
        for name in ["a=1.csv", "a=1.zip/b.csv", "orders-000041.a,b=1,c.csv", "x,a=1,b.csv"] {
            assert_eq!(partitions(name), [], "{name}");
        }
    }
}
