-- The leaves of the Merkle tree. The exact bytes of `body` are what is hashed.
CREATE TABLE entries (
    position BIGINT PRIMARY KEY CHECK (position >= 0),
    time_ms  BIGINT NOT NULL,
    body     TEXT NOT NULL
);
CREATE INDEX entries_by_time ON entries (time_ms, position);

-- The search index, with terms such as 'feed=flights'.
CREATE TABLE entry_terms (
    term     TEXT NOT NULL,
    position BIGINT NOT NULL,
    PRIMARY KEY (term, position)
);
CREATE INDEX entry_terms_by_position ON entry_terms (position);

-- One row: the tree as of the last transaction, signed.
CREATE TABLE head (
    frontier TEXT NOT NULL,
    note     TEXT NOT NULL
);

-- The checkpoints that were handed out.
CREATE TABLE checkpoints (
    size BIGINT PRIMARY KEY,
    note TEXT NOT NULL
);

-- Whatever can quote data. Entries name it by salted digest, so it can be erased while the tree still verifies.
CREATE TABLE annexes (
    digest  TEXT PRIMARY KEY,
    request TEXT,
    salt    TEXT NOT NULL,
    body    TEXT NOT NULL
);

CREATE INDEX annexes_by_request ON annexes (request);

-- What the entries of each request add up to. `channel` is the feed or the destination.
-- `seal` is the site's signature over `body`, so that an edited row is never acted on.
CREATE TABLE requests (
    id         TEXT PRIMARY KEY,
    opened     BIGINT NOT NULL UNIQUE,
    kind       TEXT NOT NULL,
    number     BIGINT NOT NULL,
    state      TEXT NOT NULL,
    channel    TEXT,
    sequence   BIGINT,
    manifest   TEXT,
    made_by    TEXT,
    body       TEXT NOT NULL,
    seal       TEXT NOT NULL,
    blocked_on TEXT,
    UNIQUE (kind, number)
);
CREATE INDEX requests_by_state ON requests (state, opened);
CREATE INDEX requests_by_kind ON requests (kind, opened);
CREATE INDEX requests_by_channel ON requests (channel, kind, state, opened);
CREATE INDEX requests_by_sequence ON requests (kind, channel, sequence, state);
CREATE INDEX requests_by_manifest ON requests (manifest);

-- Work outside the database that was begun, so that the next process can finish it.
CREATE TABLE intents (
    kind    TEXT NOT NULL,
    request TEXT NOT NULL,
    body    TEXT NOT NULL,
    PRIMARY KEY (kind, request)
);

-- How many entries each of the log's followers has been given.
CREATE TABLE cursors (
    name     TEXT PRIMARY KEY,
    position BIGINT NOT NULL
);
