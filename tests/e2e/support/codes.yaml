apiVersion: v3.1.0
kind: DataContract
id: codes
version: 1.0.0
status: active
schema:
  - name: codes
    properties:
      - {name: code, logicalType: string}
      - {name: meaning, logicalType: string}
