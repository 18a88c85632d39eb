//! Tests of how ODCS properties become column types and constraints.

use super::*;
use crate::ColumnType;

fn with_property(property: &str) -> Result<Contract> {
    let text = format!(
        "apiVersion: v3.1.0\nschema:\n  - name: t\n    properties:\n      - {{name: a, \
         {property}}}\n"
    );
    Contract::parse(&Source::new("c.yaml", text.into_bytes()), None)
}

fn admits(property: &str, value: &str) -> bool {
    let column = &with_property(property).unwrap().columns[0];
    column.read(value).is_ok_and(|cell| {
        column
            .constraints
            .iter()
            .all(|constraint| constraint.holds(cell))
    })
}

#[test]
fn logical_and_physical_types_settle_the_stored_type() {
    for (property, kind) in [
        ("logicalType: integer", ColumnType::Long),
        ("logicalType: integer, physicalType: INT", ColumnType::Int),
        (
            "logicalType: number, physicalType: 'DECIMAL(15, 2)'",
            ColumnType::Decimal {
                precision: 15,
                scale: 2,
            },
        ),
        ("logicalType: number", ColumnType::Double),
        (
            "logicalType: date, physicalType: timestamp",
            ColumnType::Timestamp,
        ),
        (
            "logicalType: timestamp, logicalTypeOptions: {timezone: true}",
            ColumnType::Timestamptz,
        ),
        (
            "physicalType: 'timestamp(6) with time zone'",
            ColumnType::Timestamptz,
        ),
        ("logicalType: string, physicalType: uuid", ColumnType::Uuid),
        (
            "logicalType: string, physicalType: bytea",
            ColumnType::Binary,
        ),
        ("physicalType: fixed(4)", ColumnType::Fixed(4)),
        ("logicalType: object", ColumnType::Json),
        (
            "logicalType: array, physicalType: bytes",
            ColumnType::Binary,
        ),
        (
            "logicalType: timestamp, physicalType: datetimeoffset(7)",
            ColumnType::Timestamptz,
        ),
        (
            "logicalType: date, physicalType: timestamp, logicalTypeOptions: {format: date-time}",
            ColumnType::Timestamp,
        ),
        ("physicalType: 'map<string,bigint>'", ColumnType::Json),
        ("physicalType: CLOB", ColumnType::String),
    ] {
        assert_eq!(
            with_property(property).unwrap().columns[0].kind,
            kind,
            "{property}"
        );
    }
}

#[test]
fn bounds_hold_exactly_at_their_edges() {
    for (kind, options, inside, outside) in [
        ("int", "minimum: 0, exclusiveMinimum: true", "1", "0"),
        ("int", "minimum: 0, exclusiveMinimum: false", "0", "-1"),
        ("int", "exclusiveMinimum: 0", "1", "0"),
        ("int", "minimum: -1.5", "-1", "-2"),
        ("int", "exclusiveMaximum: 2.5", "2", "3"),
        ("int", "format: u8", "255", "256"),
        ("smallint", "minimum: 0", "32767", "32768"),
        (
            "bigint",
            "maximum: 9007199254740992",
            "9007199254740992",
            "9007199254740993",
        ),
        ("'decimal(5,2)'", "exclusiveMaximum: 1", "0.99", "1.00"),
        ("'decimal(5,2)'", "multipleOf: 0.05", "1.15", "1.16"),
        ("float", "maximum: 0.1", "0.1", "0.11"),
        ("double", "multipleOf: 0.01", "19.99", "19.995"),
        ("float", "multipleOf: 0.05", "1.15", "1.16"),
        ("bigint", "format: int32", "2147483647", "2147483648"),
        ("double", "minimum: 0", "0", "NaN"),
        (
            "date",
            "minimum: 2020-01-01, format: dd.MM.yyyy",
            "01.01.2020",
            "31.12.2019",
        ),
        ("'varchar(2)'", "minLength: 1", "äö", "abc"),
    ] {
        let property = format!("physicalType: {kind}, logicalTypeOptions: {{{options}}}");
        assert!(
            admits(&property, inside) && !admits(&property, outside),
            "{property}"
        );
    }
}

#[test]
fn a_promised_zone_is_never_assumed() {
    let zoned = |flag| {
        format!(
            "physicalType: timestamptz, logicalTypeOptions: {{timezone: {flag}, defaultTimezone: \
             Etc/UTC}}"
        )
    };
    assert!(!admits(&zoned(true), "2024-01-01T00:00:00"));
    assert!(admits(&zoned(false), "2024-01-01T00:00:00"));
}

#[test]
fn what_cannot_be_enforced_is_refused_with_its_line() {
    for (property, named) in [
        ("requird: true", "unknown key `requird`"),
        ("logicalTypeOptions: {minimum: 1}", "unknown key `minimum`"),
        (
            "logicalTypeOptions: {format: iban}",
            "\"iban\" is not one of email",
        ),
        (
            "quality: [{metric: invalidValues, arguments: {validValue: [x]}, mustBe: 0}]",
            "unknown key `validValue`",
        ),
        ("quality: [{id: r1, metric: nullValues}]", "r1 does not say"),
        (
            "quality: [{id: r2, type: custom, engine: soda}]",
            "r2, of type custom for the engine soda",
        ),
        (
            "quality: [{id: r3, type: text, description: is nice}]",
            "r3, which is prose",
        ),
        ("quality: [{metric: nulValues, mustBe: 0}]", "`nulValues`"),
        (
            "relationships: [{to: [other.a, other.b]}]",
            "does not pair its columns",
        ),
        (
            "items: {logicalType: string}",
            "belongs to the logicalType array",
        ),
    ] {
        let message = with_property(&format!("logicalType: string, {property}"))
            .unwrap_err()
            .message;
        assert!(
            message.starts_with("c.yaml:5: ") && message.contains(named),
            "{message}"
        );
    }
}

#[test]
fn enums_and_string_formats_hold() {
    for (rule, inside, outside) in [
        ("enum: [a, {value: b, label: Bee}]", "b", "c"),
        (
            "logicalTypeOptions: {format: email}",
            "a.b+c@example.org",
            "a..b@example.org",
        ),
        (
            "logicalTypeOptions: {format: uuid}",
            "53581432-6c55-4ba2-a65f-72344a91553a",
            "53581432-6c55-4ba2-a65f-72344a91553",
        ),
        ("logicalTypeOptions: {format: uri}", "urn:a%20b", "urn:a b"),
        (
            "logicalTypeOptions: {format: hostname}",
            "a-1.example",
            "-a.example",
        ),
        (
            "logicalTypeOptions: {format: ipv4}",
            "192.0.2.1",
            "192.0.2.256",
        ),
        (
            "logicalTypeOptions: {format: date-time}",
            "2024-01-31T10:00:00+01:00",
            "2024-01-31",
        ),
        (
            "logicalTypeOptions: {format: date}",
            "2024-02-29",
            "2023-02-29",
        ),
        ("logicalTypeOptions: {format: byte}", "YQ==", "YQ="),
    ] {
        let property = format!("logicalType: string, {rule}");
        assert!(
            admits(&property, inside) && !admits(&property, outside),
            "{rule}"
        );
    }
}
