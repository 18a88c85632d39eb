name: sales
table: sales.orders
label: INTERNAL
disclosure: {min_units: 3, unit: row}
dimensions:
  - name: region
  - name: note
  - name: amount
  - name: placed_at
  - {name: day, expr: CAST(placed_at AS DATE)}
  - {name: card_kind, expr: "left(card, 2)"}
metrics:
  - {name: orders, agg: count}
  - {name: revenue, agg: sum, expr: amount}
  - {name: mean_amount, agg: average, expr: amount}
  - {name: regions, agg: count_distinct, expr: region}
  - {name: id_total, agg: sum, expr: id}
  - {name: cards, agg: count_distinct, expr: card}
