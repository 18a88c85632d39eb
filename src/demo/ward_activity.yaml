name: ward_activity
description: Admissions and their length, by month and ward.
table: hospital.admissions
label: INTERNAL
disclosure:
  min_units: 10
  unit: patient_id
dimensions:
  - name: month
    expr: to_char(admitted_at, '%Y-%m')
  - name: ward
metrics:
  - name: admissions
    agg: count
  - name: bed_nights
    agg: sum
    expr: nights
  - name: mean_stay
    agg: average
    expr: nights
