apiVersion: v3.1.0
kind: DataContract
id: hospital-admissions
version: 1.0.0
status: active
description:
  purpose: One row for each admission, one delivery for each month. The data is generated.
slaProperties:
  - {property: frequency, value: 31, unit: d}
schema:
  - name: admissions
    properties:
      - {name: admission_id, logicalType: integer, primaryKey: true}
      - name: patient_id
        logicalType: string
        required: true
        classification: restricted
        logicalTypeOptions: {pattern: '^P[0-9]{6}$'}
      - {name: admitted_at, logicalType: timestamp, required: true, logicalTypeOptions: {timezone: true}}
      - name: ward
        logicalType: string
        required: true
        quality:
          - id: known_ward
            metric: invalidValues
            arguments: {validValues: [burns, cardiology, maternity, surgery]}
            mustBe: 0
      - {name: nights, logicalType: integer, physicalType: int, required: true, logicalTypeOptions: {minimum: 0, maximum: 365}}
      - {name: note, logicalType: string, logicalTypeOptions: {maxLength: 200}}
    quality:
      - {id: usual_volume, metric: rowCount, mustBeBetween: [1000, 2000], severity: warning}
      - id: one_month
        type: sql
        query: SELECT count(DISTINCT date_trunc('month', admitted_at)) FROM {object}
        mustBe: 1
