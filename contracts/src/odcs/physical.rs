//! Reads a property's `physicalType`, which is the name of a type in the sender's database.

use crate::ColumnType;

/// A `physicalType` such as `decimal(15,2)` or `VARCHAR(40)`.
#[derive(Default)]
pub struct PhysicalType {
    /// The name in lower case, without the sizes.
    pub name: String,
    /// The numbers in brackets. One that cannot be read, such as `max`, is `u64::MAX`.
    pub sizes: Vec<u64>,
}

impl PhysicalType {
    pub fn parse(written: &str) -> Self {
        let written = written.to_lowercase();
        let mut pieces = written.split(['(', ')', '[', ']']);
        let before = pieces.next().unwrap_or_default();
        let inside = pieces.next().unwrap_or_default();
        let after = pieces.next().unwrap_or_default();

        // The name may continue after the sizes, as in `timestamp(6) with time zone`.
        let words: Vec<&str> = before
            .split_whitespace()
            .chain(after.split_whitespace())
            .collect();
        let sizes = inside.split(',').filter(|size| !size.is_empty());
        Self {
            name: words.join(" "),
            sizes: sizes
                .map(|size| size.trim().parse().unwrap_or(u64::MAX))
                .collect(),
        }
    }

    /// Returns the type for a column that has no logical type, and whose physical type
    /// [`PhysicalType::kind`] does not know. The default is a string, because text loses nothing.
    pub fn fallback(&self) -> ColumnType {
        match self.name.split(['<', ' ']).next().unwrap_or_default() {
            "map" | "struct" | "array" | "record" | "object" => ColumnType::Json,
            "raw" => ColumnType::Binary,
            _ => ColumnType::String,
        }
    }

    /// Returns the column type that this type stands for. It is `None` for a name that only the
    /// sender's database knows, and the logical type then decides. Fails if a table cannot hold a
    /// type of these sizes.
    pub fn kind(&self) -> Result<Option<ColumnType>, String> {
        Ok(Some(match (self.name.as_str(), self.sizes.as_slice()) {
            ("decimal" | "numeric" | "number", &[precision, ref scale @ ..]) => {
                let scale = scale.first().copied().unwrap_or(0);
                if !(1..=38).contains(&precision) || scale > precision {
                    return Err(format!(
                        "a table cannot hold a {} of this precision and scale",
                        self.name
                    ));
                }
                ColumnType::Decimal {
                    precision: precision as u8,
                    scale: scale as u8,
                }
            }
            (
                "tinyint" | "smallint" | "int2" | "int" | "int4" | "int32" | "integer" | "serial",
                _,
            ) => ColumnType::Int,
            ("bigint" | "long" | "int8" | "int64" | "bigserial", _) => ColumnType::Long,
            ("float", []) | ("real" | "float4" | "float32", _) => ColumnType::Float,
            ("float" | "double" | "double precision" | "float8" | "float64", _) => {
                ColumnType::Double
            }
            ("bool" | "boolean", _) => ColumnType::Boolean,
            ("date", _) => ColumnType::Date,
            ("time", _) => ColumnType::Time,
            ("timestamp" | "datetime" | "timestamp_ntz" | "timestamp without time zone", _) => {
                ColumnType::Timestamp
            }
            ("timestamptz" | "timestamp_tz" | "timestamp_ltz" | "timestamp with time zone", _)
            | ("datetimeoffset" | "timestamp with local time zone", _) => ColumnType::Timestamptz,
            ("timestamp_ns", _) => ColumnType::TimestampNs,
            ("timestamptz_ns", _) => ColumnType::TimestamptzNs,
            (
                "string" | "text" | "char" | "varchar" | "nchar" | "nvarchar" | "varchar2"
                | "character varying",
                _,
            ) => ColumnType::String,
            ("uuid" | "uniqueidentifier", _) => ColumnType::Uuid,
            ("json" | "jsonb" | "variant", _) => ColumnType::Json,
            ("fixed" | "binary", &[length]) => match u16::try_from(length) {
                Ok(length @ 1..) => ColumnType::Fixed(length),
                _ => {
                    return Err(format!(
                        "a table cannot hold a {} of this length",
                        self.name
                    ));
                }
            },
            ("binary" | "varbinary" | "bytea" | "bytes" | "blob", _) => ColumnType::Binary,
            _ => return Ok(None),
        }))
    }
}
