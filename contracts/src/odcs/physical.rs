use crate::ColumnType;

/// A `physicalType` such as `decimal(15,2)` or `VARCHAR(40)`.
#[derive(Default)]
pub struct Physical {
    pub name: String,
    pub sizes: Vec<u64>,
}

impl Physical {
    pub fn parse(written: &str) -> Self {
        let written = written.to_lowercase();
        let mut pieces = written.split(['(', ')', '[', ']']);
        let (before, sizes, after) = (pieces.next(), pieces.next(), pieces.next());
        let words = before.into_iter().chain(after).flat_map(str::split_whitespace);
        Self {
            name: words.collect::<Vec<_>>().join(" "),
            sizes: sizes
                .unwrap_or_default()
                .split(',')
                .filter(|size| !size.is_empty())
                .map(|size| size.trim().parse().unwrap_or(u64::MAX))
                .collect(),
        }
    }

    /// For a column that has no logical type, and a physical one that [`Physical::kind`] does not know. Text loses
    /// nothing.
    pub fn fallback(&self) -> ColumnType {
        match self.name.split(['<', ' ']).next().unwrap_or_default() {
            "map" | "struct" | "array" | "record" | "object" => ColumnType::Json,
            "raw" => ColumnType::Binary,
            _ => ColumnType::String,
        }
    }

    /// `None` for a name that only the sender's database knows; the logical type then decides.
    pub fn kind(&self) -> Result<Option<ColumnType>, String> {
        Ok(Some(match (self.name.as_str(), self.sizes.as_slice()) {
            ("decimal" | "numeric" | "number", &[precision, ref scale @ ..]) => {
                let scale = scale.first().copied().unwrap_or(0);
                if !(1..=38).contains(&precision) || scale > precision {
                    return Err(format!("a table cannot hold a {} of this precision and scale", self.name));
                }
                ColumnType::Decimal { precision: precision as u8, scale: scale as u8 }
            }
            ("tinyint" | "smallint" | "int2" | "int" | "int4" | "int32" | "integer" | "serial", _) => ColumnType::Int,
            ("bigint" | "long" | "int8" | "int64" | "bigserial", _) => ColumnType::Long,
            ("float", []) | ("real" | "float4" | "float32", _) => ColumnType::Float,
            ("float" | "double" | "double precision" | "float8" | "float64", _) => ColumnType::Double,
            ("bool" | "boolean", _) => ColumnType::Boolean,
            ("date", _) => ColumnType::Date,
            ("time", _) => ColumnType::Time,
            ("timestamp" | "datetime" | "timestamp_ntz" | "timestamp without time zone", _) => ColumnType::Timestamp,
            ("timestamptz" | "timestamp_tz" | "timestamp_ltz" | "timestamp with time zone", _)
            | ("datetimeoffset" | "timestamp with local time zone", _) => ColumnType::Timestamptz,
            ("string" | "text" | "char" | "varchar" | "nchar" | "nvarchar" | "varchar2" | "character varying", _) => {
                ColumnType::String
            }
            ("uuid" | "uniqueidentifier", _) => ColumnType::Uuid,
            ("json" | "jsonb" | "variant", _) => ColumnType::Json,
            ("fixed" | "binary", &[length]) => match u16::try_from(length) {
                Ok(length @ 1..) => ColumnType::Fixed(length),
                _ => return Err(format!("a table cannot hold a {} of this length", self.name)),
            },
            ("binary" | "varbinary" | "bytea" | "bytes" | "blob", _) => ColumnType::Binary,
            _ => return Ok(None),
        }))
    }
}
