name: flight_activity
description: Scheduled departures from the three New York airports.
table: aviation.flights
label: INTERNAL
disclosure:
  min_units: 10
  unit: row   # each row is one flight
dimensions:
  - name: month
  - name: carrier
  - name: origin
  - name: dest
  - name: part_of_day
    expr: CASE WHEN hour < 12 THEN 'morning' ELSE 'later' END
metrics:
  - name: flights
    agg: count
  - name: total_distance
    agg: sum
    expr: distance
  - name: mean_departure_delay
    agg: average
    expr: dep_delay
