apiVersion: v3.1.0
kind: DataContract
id: orders
version: 2.0.0
status: active
schema:
  - name: orders
    properties:
      - {name: id, logicalType: integer, primaryKey: true}
      - name: region
        logicalType: string
        required: true
        logicalTypeOptions: {minLength: 4, maxLength: 12}
        quality:
          - {id: known_region, metric: invalidValues, arguments: {validValues: [north, south, "o'hare"]}, mustBe: 0}
      - name: amount
        logicalType: number
        physicalType: decimal(7,2)
        logicalTypeOptions: {minimum: 0, exclusiveMaximum: 10000}
        quality:
          - {id: amount_present, metric: nullValues, mustBeLessThan: 50, unit: percent, severity: warning}
      - name: card
        logicalType: string
        classification: restricted
        logicalTypeOptions: {pattern: '^C\d+$'}
        quality:
          - {id: card_present, metric: missingValues, arguments: {missingValues: [C0]}, mustBe: 0}
          - {id: card_once, metric: duplicateValues, mustBe: 0}
      - {name: placed_at, logicalType: timestamp, required: true, logicalTypeOptions: {timezone: true}}
      - {name: note, logicalType: string}
    quality:
      - {id: volume, metric: rowCount, mustBeLessOrEqualTo: 100}
      - {id: no_future, type: sql, query: "SELECT count(*) FROM {object} WHERE placed_at > '2100-01-01'", mustBe: 0}
customProperties:
  - {property: nullTokens, value: [NA]}
