-- Storage format 2. Apart from deliveries that have failed or been replayed, no row is rewritten.
-- docs/storage.md says what bounds each table.

ALTER TABLE tallies RENAME TO counters;
ALTER TABLE notes RENAME TO metadata;
ALTER TABLE events RENAME COLUMN era TO id_bucket;

-- The total size of the stored bodies of each source.
INSERT INTO counters (counter, name, value) SELECT 'stored_bytes', source, sum(size) FROM events GROUP BY source;

-- The dashboard sessions that were ended by logging out, and whose cookies have not expired yet.
CREATE TABLE ended_sessions (
    id         TEXT PRIMARY KEY,
    expires_at INTEGER NOT NULL
) WITHOUT ROWID;

-- For one order key and one target: `head` is the only delivery that may be sent, and `passed` is the highest
-- sequence that has been delivered. A positive key is an agent's id, and a negative one is a hash.
ALTER TABLE turns RENAME TO order_heads;
ALTER TABLE order_heads RENAME COLUMN agent TO order_key;
-- Set while a bulk replay or an import may still add earlier events of this agent.
ALTER TABLE order_heads ADD COLUMN held_until INTEGER;
CREATE INDEX order_heads_held ON order_heads (held_until) WHERE held_until IS NOT NULL;

ALTER TABLE deliveries RENAME COLUMN round TO generation;
ALTER TABLE deliveries RENAME COLUMN agent TO order_key;
-- NULL: unordered. 0 or more: by agent, waiting this many milliseconds at a gap. Negative: by an expression.
ALTER TABLE deliveries RENAME COLUMN order_wait TO order_rule;
-- 0: available. 1: scheduled. 2: used.
ALTER TABLE deliveries RENAME COLUMN released TO early_retry;
-- The end of the backoff. Unlike due_at, it is kept while the delivery waits behind another of its key.
ALTER TABLE deliveries ADD COLUMN retry_at INTEGER DEFAULT 0;
-- When retry_at or a future due_at was set. If it is in the future, the clock has been set back since.
ALTER TABLE deliveries ADD COLUMN scheduled_at INTEGER;
ALTER TABLE deliveries ADD COLUMN was_unavailable INTEGER DEFAULT 0;
-- 0: the target's filters passed the event. 1: a filter failed on it. 2: `replay --to` bypassed the filters.
ALTER TABLE deliveries ADD COLUMN routing INTEGER DEFAULT 0;
-- A first attempt that succeeded is kept here, and has no row in `attempts`.
ALTER TABLE deliveries ADD COLUMN first_at INTEGER;
ALTER TABLE deliveries ADD COLUMN first_duration_ms INTEGER;
ALTER TABLE deliveries ADD COLUMN first_status INTEGER;
ALTER TABLE deliveries ADD COLUMN first_answer TEXT;

-- In format 1, not_before also held the end of a wait at a gap.
UPDATE deliveries SET
    retry_at = CASE WHEN failures > 0 THEN max(coalesce(due_at, 0), not_before) ELSE 0 END,
    not_before = CASE WHEN failures > 0 THEN not_before ELSE 0 END,
    early_retry = CASE WHEN early_retry = 1 AND due_at > 0 THEN 2 ELSE early_retry END,
    scheduled_at = (SELECT max(at) FROM attempts WHERE attempts.event = deliveries.event AND attempts.target = deliveries.target)
WHERE state <> 'delivered' AND state = 'pending' AND (failures > 0 OR not_before > 0);

-- Format 1 did not record which replays used --to, and none of its replays applied filters.
UPDATE deliveries SET routing = 2 WHERE generation > 0;
UPDATE deliveries SET routing = 1
WHERE state <> 'delivered' AND attempts = 1 AND EXISTS (
    SELECT 1 FROM attempts
    WHERE attempts.event = deliveries.event AND attempts.target = deliveries.target AND error LIKE 'the `when` filter failed%'
);

ALTER TABLE lanes RENAME COLUMN quiet_until TO retry_after_until;
ALTER TABLE lanes RENAME COLUMN stalled_ms TO suspended_ms;
ALTER TABLE lanes RENAME COLUMN stalled_since TO suspended_since;
-- The rule that the target's backlog was last put in order by.
ALTER TABLE lanes ADD COLUMN order_rule INTEGER;
-- 1 from a change of the order rule until the whole backlog is under the new one.
ALTER TABLE lanes ADD COLUMN needs_reorder INTEGER NOT NULL DEFAULT 0;
-- Each cancel or replay raises `revision`. The lane raises `settled_revision` to match, once it has recorded
-- the requests that were in flight for the canceled deliveries.
ALTER TABLE lanes ADD COLUMN revision INTEGER NOT NULL DEFAULT 0;
ALTER TABLE lanes ADD COLUMN settled_revision INTEGER NOT NULL DEFAULT 0;
-- Each resume or replay raises this, to ask for an attempt now in spite of a Retry-After.
ALTER TABLE lanes ADD COLUMN retry_requests INTEGER NOT NULL DEFAULT 0;

INSERT INTO lanes (target, order_rule)
SELECT target, max(order_rule) FROM deliveries WHERE order_key IS NOT NULL GROUP BY target
ON CONFLICT (target) DO UPDATE SET order_rule = excluded.order_rule;

-- For a tool call's update: when the first update of that call was received.
ALTER TABLE events ADD COLUMN series_began_at INTEGER;

-- The indexes of Stage and GiveUp in src/model/delivery.rs. A pending tool call that has been given up on
-- is waiting for its failure to be posted to Omnara.
ALTER TABLE deliveries ADD COLUMN stage INTEGER DEFAULT 0;
ALTER TABLE deliveries ADD COLUMN gave_up INTEGER;
-- After a replay, or after the clock was set back, max_age is counted from this time.
ALTER TABLE deliveries ADD COLUMN replayed_at INTEGER;

-- The lease that a worker of a pull target holds. While it lasts, the delivery is due when it ends.
ALTER TABLE deliveries ADD COLUMN leased_at INTEGER;
ALTER TABLE deliveries ADD COLUMN leased_until INTEGER;
CREATE INDEX deliveries_leased ON deliveries (target, leased_until) WHERE leased_until IS NOT NULL;

-- The result of a tool call. Its body is kept until Omnara has taken it. `note` is what Omnara answered.
CREATE TABLE tool_results (
    event     INTEGER NOT NULL,
    target    TEXT NOT NULL,
    stored_at INTEGER,
    summary   TEXT,
    posted_at INTEGER,
    note      TEXT,
    body      BLOB,
    PRIMARY KEY (event, target)
);

-- When a dead delivery died, so that a confirmed action can leave out those that died after it was shown.
ALTER TABLE deliveries ADD COLUMN died_at INTEGER;

-- The dashboard's recent forms, so that one that is sent twice is applied once. `outcome` is NULL while it runs.
CREATE TABLE submissions (
    id         TEXT PRIMARY KEY,
    started_at INTEGER NOT NULL,
    outcome    TEXT,
    shown      INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

-- The number of attempts that have failed since the last success.
ALTER TABLE lanes ADD COLUMN failure_run INTEGER NOT NULL DEFAULT 0;

-- Set when the event's content is erased. Its row in `bodies` then holds nothing of the request.
ALTER TABLE events ADD COLUMN erased_at INTEGER;

-- The id that a replay gives a delivery is one of its event's keys, so that the event can be found by it.
INSERT OR IGNORE INTO keys (key, source, verified, event)
SELECT new_id, source, verified, id FROM deliveries JOIN events ON id = event WHERE new_id IS NOT NULL;

-- Refused requests, kept for `recover`. They are unverified, so nothing else reads `head` or `body`.
CREATE TABLE rejections (
    id         INTEGER PRIMARY KEY,
    source     TEXT    NOT NULL,
    -- 1 if the request had a signature or a token. Those that had none are dropped first.
    signed     INTEGER NOT NULL,
    -- What the row counts against keep_rejected.
    size       INTEGER NOT NULL,
    at         INTEGER NOT NULL,
    path       TEXT    NOT NULL,
    address    TEXT    NOT NULL,
    webhook_id TEXT,
    code       TEXT    NOT NULL,
    hint       TEXT    NOT NULL,
    head       BLOB    NOT NULL,
    body       BLOB    NOT NULL
);
CREATE INDEX rejections_by_source ON rejections (source, signed, id, size);

-- The latest run of refusals for each source and code. `accepted` is the number of requests that the source
-- had accepted by `last_at`. The source is '' for a path that no source serves.
CREATE TABLE refusal_runs (
    source   TEXT    NOT NULL,
    code     TEXT    NOT NULL,
    requests INTEGER NOT NULL,
    dropped  INTEGER NOT NULL,
    first_at INTEGER NOT NULL,
    last_at  INTEGER NOT NULL,
    path     TEXT    NOT NULL,
    hint     TEXT    NOT NULL,
    accepted INTEGER NOT NULL,
    PRIMARY KEY (source, code)
) WITHOUT ROWID;

-- Who did what. `filter` is a JSON object.
CREATE TABLE audit (
    id     INTEGER PRIMARY KEY,
    at     INTEGER NOT NULL,
    actor  TEXT    NOT NULL,
    action TEXT    NOT NULL,
    filter TEXT    NOT NULL,
    count  INTEGER,
    error  TEXT
);
CREATE INDEX audit_by_action ON audit (action, id);
