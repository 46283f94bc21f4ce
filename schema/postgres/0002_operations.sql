-- Storage format 2. schema/sqlite/0002_operations.sql explains the columns that both stores have.
--
-- Every write of a format-1 replica uses a name that changes here. One that is still running therefore
-- fails each write, and answers 503.

ALTER TABLE leases RENAME TO work_leases;
ALTER TABLE tallies RENAME TO counters;
ALTER TABLE notes RENAME TO metadata;
ALTER TABLE events RENAME COLUMN era TO id_bucket;

-- The replicas that are running, and the leases that each of them could take.
CREATE TABLE replicas (
    id      TEXT PRIMARY KEY,
    wanted  TEXT[]      NOT NULL,
    seen_at TIMESTAMPTZ NOT NULL
);

CREATE TABLE ended_sessions (
    id         TEXT PRIMARY KEY,
    expires_at BIGINT NOT NULL
);

CREATE SEQUENCE event_ids MINVALUE 0 OWNED BY events.id;
CREATE SEQUENCE agent_ids MINVALUE 0 OWNED BY agents.id;
SELECT setval('event_ids', coalesce((SELECT value FROM counters WHERE counter = 'last_event'), 0)),
       setval('agent_ids', coalesce((SELECT value FROM counters WHERE counter = 'last_agent'), 0));
DELETE FROM counters WHERE counter IN ('last_event', 'last_agent');

-- A counter is the sum of its shards, so that concurrent transactions seldom update the same row.
ALTER TABLE counters ADD COLUMN shard BIGINT NOT NULL DEFAULT 0;
ALTER TABLE counters DROP CONSTRAINT tallies_pkey, ADD PRIMARY KEY (counter, name, shard);
INSERT INTO counters (counter, name, value) SELECT 'stored_bytes', source, sum(size) FROM events GROUP BY source;

-- Free space in each page lets an update stay in its page without touching the indexes.
ALTER TABLE agents SET (fillfactor = 70);

ALTER TABLE turns RENAME TO order_heads;
ALTER TABLE order_heads RENAME COLUMN agent TO order_key;
ALTER TABLE order_heads ADD COLUMN held_until BIGINT;
CREATE INDEX order_heads_held ON order_heads (held_until) WHERE held_until IS NOT NULL;

ALTER TABLE deliveries RENAME COLUMN round TO generation;
ALTER TABLE deliveries RENAME COLUMN agent TO order_key;
ALTER TABLE deliveries RENAME COLUMN order_wait TO order_rule;
ALTER TABLE deliveries RENAME COLUMN released TO early_retry;
ALTER TABLE deliveries
    ADD COLUMN retry_at          BIGINT DEFAULT 0,
    ADD COLUMN scheduled_at      BIGINT,
    ADD COLUMN was_unavailable   BIGINT DEFAULT 0,
    ADD COLUMN routing           BIGINT DEFAULT 0,
    ADD COLUMN first_at          BIGINT,
    ADD COLUMN first_duration_ms BIGINT,
    ADD COLUMN first_status      BIGINT,
    ADD COLUMN first_answer      TEXT;

UPDATE deliveries SET
    retry_at = CASE WHEN failures > 0 THEN greatest(due_at, not_before) ELSE 0 END,
    not_before = CASE WHEN failures > 0 THEN not_before ELSE 0 END,
    early_retry = CASE WHEN early_retry = 1 AND due_at > 0 THEN 2 ELSE early_retry END,
    scheduled_at = (SELECT max(at) FROM attempts WHERE attempts.event = deliveries.event AND attempts.target = deliveries.target)
WHERE state = 'pending' AND (failures > 0 OR not_before > 0);

UPDATE deliveries SET routing = 2 WHERE generation > 0;
UPDATE deliveries SET routing = 1
WHERE state <> 'delivered' AND attempts = 1 AND EXISTS (
    SELECT 1 FROM attempts
    WHERE attempts.event = deliveries.event AND attempts.target = deliveries.target AND error LIKE 'the `when` filter failed%'
);

ALTER TABLE lanes RENAME COLUMN quiet_until TO retry_after_until;
ALTER TABLE lanes RENAME COLUMN stalled_ms TO suspended_ms;
ALTER TABLE lanes RENAME COLUMN stalled_since TO suspended_since;
ALTER TABLE lanes
    ADD COLUMN order_rule       BIGINT,
    ADD COLUMN needs_reorder    BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN revision         BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN settled_revision BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN retry_requests   BIGINT NOT NULL DEFAULT 0;

INSERT INTO lanes (target, order_rule)
SELECT target, max(order_rule) FROM deliveries WHERE order_key IS NOT NULL GROUP BY target
ON CONFLICT (target) DO UPDATE SET order_rule = excluded.order_rule;

ALTER TABLE events ADD COLUMN series_began_at BIGINT;

ALTER TABLE deliveries ADD COLUMN stage BIGINT DEFAULT 0;
ALTER TABLE deliveries ADD COLUMN gave_up BIGINT;
ALTER TABLE deliveries ADD COLUMN replayed_at BIGINT;

ALTER TABLE deliveries ADD COLUMN leased_at BIGINT;
ALTER TABLE deliveries ADD COLUMN leased_until BIGINT;
CREATE INDEX deliveries_leased ON deliveries (target, leased_until) WHERE leased_until IS NOT NULL;

CREATE TABLE tool_results (
    event     BIGINT NOT NULL,
    target    TEXT NOT NULL,
    stored_at BIGINT,
    summary   TEXT,
    posted_at BIGINT,
    note      TEXT,
    body      BYTEA,
    PRIMARY KEY (event, target)
);

ALTER TABLE deliveries ADD COLUMN died_at BIGINT;

CREATE TABLE submissions (
    id         TEXT PRIMARY KEY,
    started_at BIGINT NOT NULL,
    outcome    TEXT,
    shown      BIGINT NOT NULL DEFAULT 0
);

ALTER TABLE lanes ADD COLUMN failure_run BIGINT NOT NULL DEFAULT 0;

ALTER TABLE events ADD COLUMN erased_at BIGINT;

INSERT INTO keys (key, source, verified, event)
SELECT new_id, source, verified, id FROM deliveries JOIN events ON id = event WHERE new_id IS NOT NULL
ON CONFLICT DO NOTHING;

CREATE TABLE rejections (
    id         BIGINT PRIMARY KEY,
    source     TEXT   NOT NULL,
    signed     BIGINT NOT NULL,
    size       BIGINT NOT NULL,
    at         BIGINT NOT NULL,
    path       TEXT   NOT NULL,
    address    TEXT   NOT NULL,
    webhook_id TEXT,
    code       TEXT   NOT NULL,
    hint       TEXT   NOT NULL,
    head       BYTEA  NOT NULL,
    body       BYTEA  NOT NULL
);
CREATE INDEX rejections_by_source ON rejections (source, signed, id, size);

CREATE TABLE refusal_runs (
    source   TEXT   NOT NULL,
    code     TEXT   NOT NULL,
    requests BIGINT NOT NULL,
    dropped  BIGINT NOT NULL,
    first_at BIGINT NOT NULL,
    last_at  BIGINT NOT NULL,
    path     TEXT   NOT NULL,
    hint     TEXT   NOT NULL,
    accepted BIGINT NOT NULL,
    PRIMARY KEY (source, code)
);

CREATE TABLE audit (
    id     BIGINT GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY,
    at     BIGINT NOT NULL,
    actor  TEXT   NOT NULL,
    action TEXT   NOT NULL,
    filter TEXT   NOT NULL,
    count  BIGINT,
    error  TEXT
);
CREATE INDEX audit_by_action ON audit (action, id);
