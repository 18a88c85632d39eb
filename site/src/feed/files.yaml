apiVersion: v3.1.0
kind: DataContract
id: icelock-files
version: 1.0.0
status: active
schema:
  - name: files
    description: The published files of one feed. `icelock fetch` gives those of a delivery.
    properties:
      - name: name
        physicalType: string
        required: true
        description: The file's path within its delivery
      - name: type
        physicalType: string
        required: true
        description: What the file is, going by its content
      - name: bytes
        physicalType: bigint
        required: true
      - name: sha256
        physicalType: string
        required: true
        description: The digest under which the vault keeps the file, in hex
