-- The outbox, shared by replicas. schema/sqlite explains each table; only `leases` is not there.

CREATE TABLE events (
    id            BIGINT PRIMARY KEY,
    era           BIGINT  NOT NULL,
    source        TEXT    NOT NULL,
    source_kind   TEXT    NOT NULL,
    webhook_id    TEXT    NOT NULL,
    type          TEXT    NOT NULL,
    agent         BIGINT,
    sequence      BIGINT,
    received_at   BIGINT  NOT NULL,
    size          BIGINT  NOT NULL,
    verified      BIGINT  NOT NULL,
    backfilled    BIGINT  NOT NULL,
    urgent        BIGINT  NOT NULL,
    unrouted      BIGINT  NOT NULL,
    duplicates    BIGINT  NOT NULL,
    superseded_at BIGINT,
    moved_id      TEXT,
    CONSTRAINT only_verified_events_hold_a_position CHECK (sequence IS NULL OR (verified = 1 AND agent IS NOT NULL))
);

CREATE UNIQUE INDEX events_by_webhook_id ON events (webhook_id, source, verified);
CREATE INDEX events_by_agent ON events (era, agent, sequence) WHERE agent IS NOT NULL;
CREATE INDEX events_unrouted ON events (id) WHERE unrouted = 1;
CREATE INDEX events_by_moved_id ON events (moved_id) WHERE moved_id IS NOT NULL;

CREATE TABLE bodies (
    event   BIGINT PRIMARY KEY,
    headers TEXT NOT NULL,
    body    BYTEA NOT NULL
);

CREATE TABLE keys (
    key      TEXT    NOT NULL,
    source   TEXT    NOT NULL,
    verified BIGINT  NOT NULL,
    event    BIGINT  NOT NULL,
    PRIMARY KEY (key, source, verified)
);

CREATE INDEX keys_by_event ON keys (event);

CREATE TABLE deliveries (
    event         BIGINT  NOT NULL,
    target        TEXT    NOT NULL,
    state         TEXT    NOT NULL,
    size          BIGINT  NOT NULL,
    urgent        BIGINT  NOT NULL,
    due_at        BIGINT,
    not_before    BIGINT  NOT NULL DEFAULT 0,
    round         BIGINT  NOT NULL,
    attempts      BIGINT  NOT NULL DEFAULT 0,
    failures      BIGINT  NOT NULL DEFAULT 0,
    failing_since BIGINT,
    delayed_at    BIGINT,
    released      BIGINT  NOT NULL DEFAULT 0,
    new_id        TEXT,
    agent         BIGINT,
    sequence      BIGINT,
    order_wait    BIGINT,
    finished_at   BIGINT,
    PRIMARY KEY (event, target),
    CONSTRAINT state_is_known CHECK (state = 'pending' OR state = 'delivered' OR state = 'dead' OR state = 'canceled'),
    CONSTRAINT only_pending_is_due CHECK (state = 'pending' OR (due_at IS NULL AND agent IS NULL)),
    CONSTRAINT pending_is_due_or_waits_its_turn CHECK (state <> 'pending' OR due_at IS NOT NULL OR agent IS NOT NULL),
    CONSTRAINT retention_sees_only_the_finished CHECK ((finished_at IS NULL) = (state = 'pending' OR state = 'dead'))
);

CREATE INDEX deliveries_due ON deliveries (target, due_at, event, size) WHERE due_at IS NOT NULL;
CREATE INDEX deliveries_by_state ON deliveries (state, target, event) WHERE state <> 'delivered';
CREATE INDEX deliveries_delayed ON deliveries (target, delayed_at) WHERE delayed_at IS NOT NULL;
CREATE INDEX deliveries_in_order ON deliveries (agent, target, sequence, event) WHERE agent IS NOT NULL;

CREATE TABLE attempts (
    event       BIGINT  NOT NULL,
    target      TEXT    NOT NULL,
    number      BIGINT  NOT NULL,
    at          BIGINT  NOT NULL,
    duration_ms BIGINT  NOT NULL,
    status      BIGINT,
    error       TEXT,
    answer      TEXT,
    PRIMARY KEY (event, target, number)
);

CREATE TABLE lanes (
    target        TEXT PRIMARY KEY,
    paused        BIGINT  NOT NULL DEFAULT 0,
    holding       BIGINT  NOT NULL DEFAULT 0,
    quiet_until   BIGINT,
    last_error    TEXT,
    last_error_at BIGINT,
    stalled_ms    BIGINT  NOT NULL DEFAULT 0,
    stalled_since BIGINT
);

CREATE TABLE agents (
    id             BIGINT PRIMARY KEY,
    name           TEXT    NOT NULL,
    source         TEXT    NOT NULL,
    highest        BIGINT  NOT NULL,
    first_event    BIGINT  NOT NULL,
    last_event     BIGINT  NOT NULL,
    seen_at        BIGINT  NOT NULL,
    swept_through  BIGINT  NOT NULL DEFAULT 0,
    swept_activity TEXT,
    swept_scope    TEXT
);

CREATE UNIQUE INDEX agents_by_name ON agents (name, source);

CREATE TABLE gaps (
    agent     BIGINT  NOT NULL,
    low       BIGINT  NOT NULL,
    high      BIGINT  NOT NULL,
    source    TEXT    NOT NULL,
    opened_at BIGINT  NOT NULL,
    PRIMARY KEY (agent, low),
    CONSTRAINT gap_is_a_range CHECK (low >= 1 AND low <= high)
);

CREATE INDEX gaps_by_age ON gaps (source, opened_at, agent, low) WHERE low > 1;

CREATE TABLE turns (
    agent  BIGINT  NOT NULL,
    target TEXT    NOT NULL,
    head   BIGINT,
    passed BIGINT  NOT NULL DEFAULT 0,
    PRIMARY KEY (agent, target)
);

CREATE TABLE ready_calls (
    source  TEXT    NOT NULL,
    id      TEXT    NOT NULL,
    seen_at BIGINT  NOT NULL,
    PRIMARY KEY (source, id)
);

CREATE TABLE tallies (
    counter TEXT    NOT NULL,
    name    TEXT    NOT NULL,
    value   BIGINT  NOT NULL,
    PRIMARY KEY (counter, name)
);

CREATE TABLE notes (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

-- Which replica runs a lane, a source's backfill or retention. Times are the database's own.
CREATE TABLE leases (
    name       TEXT PRIMARY KEY,
    holder     TEXT        NOT NULL,
    expires_at TIMESTAMPTZ NOT NULL
);
