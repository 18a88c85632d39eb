-- What icelock's service role needs. It can add to the ledger, and can neither change nor remove an entry.
--
-- Run this as the owner of icelock's tables, after `icelock init` and after each upgrade:
--     psql "$OWNER_URL" -v service=icelock_service -f grants.sql
-- The role must exist, and have the same search_path as the owner.

\set ON_ERROR_STOP on
BEGIN;

SELECT current_schema() AS schema, current_setting('server_version_num')::int >= 170000 AS has_maintain \gset

GRANT USAGE ON SCHEMA :"schema" TO :"service";
REVOKE ALL ON entries, entry_terms, checkpoints, icelock_versions FROM :"service";
GRANT SELECT ON icelock_versions TO :"service";
GRANT SELECT, INSERT ON entries, entry_terms, checkpoints TO :"service";
GRANT SELECT, INSERT, UPDATE ON requests, annexes, cursors TO :"service";
GRANT SELECT, INSERT, UPDATE, DELETE ON head, intents, leases TO :"service";

-- A site with a REST catalog has no such tables.
SELECT to_regclass('iceberg_tables') IS NOT NULL AS has_catalog \gset
\if :has_catalog
GRANT SELECT, INSERT, UPDATE ON iceberg_tables, iceberg_namespace_properties TO :"service";
\endif

-- A purge writes `annexes` anew. Before PostgreSQL 17 only its owner can, and only a member of a role can give it a table.
\if :has_maintain
GRANT MAINTAIN ON annexes TO :"service";
\else
GRANT CREATE ON SCHEMA :"schema" TO :"service";
ALTER TABLE annexes OWNER TO :"service";
REVOKE CREATE ON SCHEMA :"schema" FROM :"service";
\endif

COMMIT;
