-- Terms are walked in the order of their bytes, whatever the database's language.
ALTER TABLE entry_terms ALTER COLUMN term TYPE TEXT COLLATE "C";

-- The planner's samples would keep values that a purge cannot reach.
ALTER TABLE annexes ALTER COLUMN body SET STATISTICS 0;

-- The workers' locks.
CREATE TABLE leases (
    name    TEXT PRIMARY KEY,
    holder  TEXT NOT NULL UNIQUE,
    ends_at TIMESTAMPTZ NOT NULL
) WITH (fillfactor = 50);
