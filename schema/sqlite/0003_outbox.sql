-- Storage format 3. docs/storage.md says what bounds each table.

-- Set for a duplicate that is stored because its body differs from its original's. It is the original's public id.
-- Until it is replayed, such an event has no delivery, and so has `unrouted` set.
ALTER TABLE events ADD COLUMN duplicate_of TEXT;
CREATE INDEX events_by_original ON events (duplicate_of) WHERE duplicate_of IS NOT NULL;

-- For a batch whose elements differ in type: each of those types, with a line feed before and after it.
ALTER TABLE events ADD COLUMN element_types TEXT;
UPDATE events SET element_types = (
    SELECT char(10) || group_concat(name, char(10)) || char(10) FROM (
        SELECT DISTINCT element.value ->> CASE source_kind WHEN 'hubspot' THEN 'subscriptionType' WHEN 'line' THEN 'type' ELSE 'event' END AS name
        FROM bodies, json_each(
            CASE WHEN json_valid(CAST(body AS TEXT)) THEN CAST(body AS TEXT) END,
            CASE source_kind WHEN 'line' THEN '$.events' ELSE '$' END
        ) element
        WHERE event = events.id AND element.type = 'object'
    )
)
WHERE type = 'batch' AND source_kind IN ('hubspot', 'line', 'sendgrid');

-- A JSON object that gives, for each replay or import that holds the queue, when its hold ends. `held_until` is the latest.
ALTER TABLE order_heads ADD COLUMN holds TEXT;
UPDATE order_heads SET holds = '{"0":' || held_until || '}' WHERE held_until IS NOT NULL;

-- The dead deliveries that a replay canceled, because their target's filters exclude them.
ALTER TABLE audit ADD COLUMN canceled INTEGER;

-- The events that an action touched: the public ids of the first ones, and the row ids of all, as in "5-9 12-12".
ALTER TABLE audit ADD COLUMN events TEXT;
ALTER TABLE audit ADD COLUMN ranges TEXT;

-- How a row's blobs are encoded. NULL: as they came. Otherwise the sum of 1 for zstd and 2 for encryption.
-- src/store/codec.rs lists the columns that hold content.
ALTER TABLE bodies RENAME TO contents;
ALTER TABLE contents ADD COLUMN encoding INTEGER;
ALTER TABLE tool_results ADD COLUMN encoding INTEGER;
ALTER TABLE rejections ADD COLUMN encoding INTEGER;

-- 1 if the answer or the error was given for several events at once, and so may quote any of them.
ALTER TABLE attempts ADD COLUMN is_shared INTEGER;
UPDATE attempts SET is_shared = 1 WHERE answer IS NOT NULL AND (target, at, duration_ms, length(answer)) IN (
    SELECT target, at, duration_ms, length(answer) FROM attempts WHERE answer IS NOT NULL GROUP BY 1, 2, 3, 4 HAVING count(*) > 1);
CREATE INDEX attempts_shared ON attempts (target, at) WHERE is_shared = 1;

-- A keyed hash of each event's webhook id. The relay fills this table, and src/store/sqlite/key_index.rs says how.
DROP INDEX events_by_webhook_id;
ALTER TABLE keys RENAME TO other_keys;
CREATE TABLE keys (
    hash  INTEGER NOT NULL,
    event INTEGER NOT NULL,
    PRIMARY KEY (hash, event)
) STRICT, WITHOUT ROWID;

CREATE TABLE key_index (
    id              INTEGER PRIMARY KEY CHECK (id = 1),
    secret          BLOB    NOT NULL,
    -- Every event up to this one is in `keys`.
    indexed_through INTEGER NOT NULL,
    -- Retention has deleted no event after this one.
    deleted_through INTEGER NOT NULL
) STRICT;
INSERT INTO key_index VALUES (1, randomblob(16), 0, 0);

-- The pending deliveries. The state is one of blocked, ready, urgent (which is ready, and goes first), backing_off, leased,
-- started, awaiting_result and awaiting_post.
CREATE TABLE queue (
    event      INTEGER NOT NULL,
    target     TEXT    NOT NULL,
    state      TEXT    NOT NULL,
    size       INTEGER NOT NULL,
    -- Deliveries that are ready take turns by this. It is empty for one that has been replayed.
    fair_key   TEXT    NOT NULL,
    -- When the lease or the wait ends, or when a result that Omnara failed on is posted again.
    due_at     INTEGER,
    attempts   INTEGER,
    -- When it last failed, while the target's next success may still cut its backoff short.
    delayed_at INTEGER,
    -- The sender of a live delivery cannot use an answer after this time, so the lane does not send it then.
    expires_at INTEGER,
    -- An agent's id, or the hash of a value.
    order_key  INTEGER,
    sequence   INTEGER,
    -- A JSON object, which src/store/tables/details.rs describes. It is NULL for the usual delivery.
    details    TEXT,
    PRIMARY KEY (target, event),
    CONSTRAINT only_a_wait_or_a_lease_ends CHECK (state = 'awaiting_post' OR (due_at IS NOT NULL) = (state = 'backing_off' OR state = 'leased')),
    CONSTRAINT blocked_has_an_order_key CHECK (state <> 'blocked' OR order_key IS NOT NULL)
) STRICT, WITHOUT ROWID;

-- The finished deliveries. A replay moves a row back to `queue`.
CREATE TABLE outcomes (
    event             INTEGER NOT NULL,
    target            TEXT    NOT NULL,
    state             TEXT    NOT NULL,
    size              INTEGER NOT NULL,
    finished_at       INTEGER NOT NULL,
    attempts          INTEGER,
    -- A first attempt that delivered the event is kept here, and has no row in `attempts`.
    first_at          INTEGER,
    first_duration_ms INTEGER,
    first_status      INTEGER,
    first_answer      TEXT,
    expires_at        INTEGER,
    details           TEXT,
    PRIMARY KEY (event, target),
    CONSTRAINT state_is_finished CHECK (state = 'delivered' OR state = 'dead' OR state = 'canceled')
) STRICT, WITHOUT ROWID;

INSERT INTO attempts (event, target, number, at, duration_ms, status, answer)
SELECT event, target, 1, first_at, coalesce(first_duration_ms, 0), first_status, first_answer
FROM deliveries WHERE state <> 'delivered' AND first_at IS NOT NULL ON CONFLICT DO NOTHING;

-- Only ready tool calls are urgent. An attempt may have run the tool, unless its status says that it did not.
ALTER TABLE deliveries ADD COLUMN runs INTEGER;
ALTER TABLE deliveries ADD COLUMN is_closed INTEGER;
UPDATE deliveries SET runs = (
    SELECT nullif(count(*), 0) FROM attempts a
    WHERE a.event = deliveries.event AND a.target = deliveries.target AND coalesce(status, 0) NOT IN (401, 403, 404, 405, 429, 503)
) WHERE urgent = 1 AND state <> 'delivered'
    AND CASE state WHEN 'pending' THEN attempts > 0 ELSE coalesce(routing, 0) <> 1 AND coalesce(gave_up, -1) <> 0 END;
UPDATE deliveries SET is_closed = 1 WHERE urgent = 1 AND state <> 'pending' AND (stage = 3 OR coalesce(gave_up, -1) <> 0 AND EXISTS (
    SELECT 1 FROM tool_results r WHERE r.event = deliveries.event AND r.target = deliveries.target AND posted_at IS NOT NULL));

CREATE VIEW named_deliveries AS SELECT *,
    CASE WHEN state <> 'pending' THEN state WHEN stage = 2 OR gave_up IS NOT NULL THEN 'awaiting_post'
         WHEN stage = 1 THEN 'awaiting_result' WHEN leased_until IS NOT NULL THEN 'leased' WHEN due_at IS NULL THEN 'blocked'
         WHEN due_at > 0 THEN 'backing_off' WHEN urgent = 1 THEN 'urgent' ELSE 'ready' END AS state_name,
    CASE routing WHEN 1 THEN 'filter_failed' WHEN 2 THEN 'forced' END AS routing_name,
    CASE stage WHEN 1 THEN 'accepted' WHEN 2 THEN 'answered' WHEN 3 THEN 'skipped' END AS stage_name,
    CASE gave_up WHEN 0 THEN 'permanent' WHEN 1 THEN 'status' WHEN 2 THEN 'failed_too_long' WHEN 3 THEN 'max_attempts'
                 WHEN 4 THEN 'max_age' WHEN 5 THEN 'timed_out' WHEN 6 THEN 'result_refused' END AS gave_up_name
FROM deliveries;

INSERT INTO queue (event, target, state, size, fair_key, due_at, attempts, delayed_at, order_key, sequence, details)
SELECT event, target, state_name, size, coalesce((SELECT source FROM events WHERE id = event), ''),
       CASE state_name WHEN 'leased' THEN leased_until WHEN 'backing_off' THEN due_at END,
       nullif(attempts, 0), delayed_at, order_key, CASE WHEN order_key IS NOT NULL THEN sequence END,
       nullif(json_patch('{}', json_object(
           'urgent', CASE WHEN urgent = 1 THEN jsonb('true') END, 'routing', routing_name, 'generation', nullif(generation, 0),
           'new_id', new_id, 'replayed_at', replayed_at, 'gave_up', gave_up_name, 'stage', stage_name, 'runs', runs,
           'leased_at', leased_at, 'leased_until', leased_until,
           'scheduled_at', scheduled_at, 'failures', nullif(failures, 0), 'failing_since', failing_since,
           'retry_at', nullif(retry_at, 0), 'not_before', nullif(not_before, 0),
           'early_retry', CASE early_retry WHEN 1 THEN 'scheduled' WHEN 2 THEN 'used' END,
           'was_unavailable', CASE WHEN was_unavailable = 1 THEN jsonb('true') END,
           'gap_wait_ms', CASE WHEN order_rule >= 0 THEN order_rule END,
           'order_expression', CASE WHEN order_rule < 0 THEN -1 - order_rule END,
           'heard_at', CASE state_name WHEN 'awaiting_result' THEN
               coalesce((SELECT max(at) FROM attempts a WHERE a.event = d.event AND a.target = d.target), 0) END)), '{}')
FROM named_deliveries d WHERE state <> 'delivered' AND state = 'pending';

INSERT INTO outcomes (event, target, state, size, finished_at, attempts, first_at, first_duration_ms, first_status, first_answer, details)
SELECT event, target, state, size,
       coalesce(finished_at, died_at, (SELECT max(at) FROM attempts a WHERE a.event = d.event AND a.target = d.target),
                (SELECT received_at FROM events WHERE id = d.event), 0),
       nullif(attempts, 0),
       CASE state WHEN 'delivered' THEN first_at END, CASE state WHEN 'delivered' THEN first_duration_ms END,
       CASE state WHEN 'delivered' THEN first_status END, CASE state WHEN 'delivered' THEN first_answer END,
       nullif(json_patch('{}', json_object(
           'urgent', CASE WHEN urgent = 1 THEN jsonb('true') END, 'routing', routing_name, 'generation', nullif(generation, 0),
           'new_id', new_id, 'replayed_at', replayed_at, 'gave_up', gave_up_name, 'stage', stage_name, 'runs', runs,
           'leased_at', leased_at, 'leased_until', leased_until, 'is_closed', CASE WHEN is_closed = 1 THEN jsonb('true') END)), '{}')
FROM named_deliveries d WHERE state <> 'pending';

-- The id of the call, while this delivery may have run it. The index keeps a second delivery of that call from running.
ALTER TABLE tool_results ADD COLUMN call TEXT;
CREATE UNIQUE INDEX tool_results_by_call ON tool_results (call) WHERE call IS NOT NULL;
INSERT INTO tool_results (event, target, call)
SELECT event, target, substr(key, 7) FROM (
    SELECT ran.event, ran.target, key, row_number() OVER (PARTITION BY key ORDER BY ran.event, ran.target) AS place
    FROM (SELECT event, target FROM deliveries WHERE state <> 'delivered' AND runs > 0 AND is_closed IS NULL) ran
    JOIN metadata ON name = 'results ' || ran.target
    JOIN other_keys k ON k.event = ran.event AND key LIKE 'ready' || char(10) || '%' AND key NOT LIKE '%' || char(10) || '%' || char(10) || '%'
) owners WHERE place = 1
ON CONFLICT (event, target) DO UPDATE SET call = excluded.call;
-- The words of the failure that was posted. Format 2 did not store them.
ALTER TABLE tool_results ADD COLUMN failure TEXT;
UPDATE tool_results SET failure = (
    SELECT CASE WHEN gave_up < 2 THEN 'The tool''s server refused the call.'
                WHEN gave_up < 4 THEN 'The tool''s server kept failing, so the call was abandoned.'
                WHEN gave_up = 4 THEN 'The tool gave no result in time. It may or may not have done its work.'
                WHEN gave_up = 5 THEN 'The tool timed out. It may or may not have done its work.'
                WHEN gave_up = 6 THEN 'The tool ran, but its result is too large or not valid.' END
    FROM deliveries d WHERE d.event = tool_results.event AND d.target = tool_results.target
) WHERE posted_at IS NOT NULL AND EXISTS (
    SELECT 1 FROM deliveries d
    WHERE d.event = tool_results.event AND d.target = tool_results.target AND state <> 'pending' AND gave_up IS NOT NULL);

DROP VIEW named_deliveries;
DROP TABLE deliveries;

-- Ready calls for which no tool ran. `cause` is the index of Miss in src/model/tool_call.rs. A row goes when an event
-- with the key `ended_by` arrives.
CREATE TABLE missed_calls (
    event     INTEGER PRIMARY KEY,
    tool      TEXT NOT NULL,
    cause     INTEGER NOT NULL,
    missed_at INTEGER NOT NULL,
    ended_by  TEXT
) STRICT;
CREATE INDEX missed_calls_by_key ON missed_calls (ended_by);
CREATE INDEX missed_calls_by_time ON missed_calls (cause, missed_at);

CREATE INDEX queue_by_state ON queue (target, state, due_at, fair_key, event, size);
CREATE INDEX queue_delayed ON queue (target, delayed_at) WHERE delayed_at IS NOT NULL;
CREATE INDEX queue_in_order ON queue (order_key, target, sequence, event) WHERE order_key IS NOT NULL;
CREATE INDEX outcomes_undelivered ON outcomes (state, target, event) WHERE state <> 'delivered';

-- Finds an event's rows with one lookup for each target, which spares the queue an index. A target's counter is written
-- with its first delivery, and is never deleted.
CREATE VIEW queue_by_event AS SELECT queue.* FROM counters CROSS JOIN queue ON target = name WHERE counter = 'pending';

ALTER TABLE lanes RENAME COLUMN order_rule TO gap_wait_ms;
ALTER TABLE lanes ADD COLUMN order_expression INTEGER;
UPDATE lanes SET order_expression = -1 - gap_wait_ms, gap_wait_ms = NULL WHERE gap_wait_ms < 0;

-- The deduplication keys of finished events that were removed early, to make room. `digest` is set on the row of an event's
-- webhook id, and identifies its body. It is 0 if the event had been erased.
CREATE TABLE evicted_keys (
    key         TEXT    NOT NULL,
    source      TEXT    NOT NULL,
    verified    INTEGER NOT NULL,
    event       INTEGER NOT NULL,
    received_at INTEGER NOT NULL,
    digest      INTEGER,
    PRIMARY KEY (key, source, verified)
) STRICT, WITHOUT ROWID;
CREATE INDEX evicted_keys_by_event ON evicted_keys (event);

-- Format 1 did not record when a tool call began. For an update that came after the call's end, that end is the best guess.
UPDATE events SET series_began_at = superseded_at WHERE superseded_at IS NOT NULL AND series_began_at IS NULL;

CREATE INDEX queue_expiring ON queue (target, expires_at) WHERE expires_at IS NOT NULL;

-- The answer that a target gave for a waiting sender, which a retry of the event gets too.
CREATE TABLE replies (
    event    INTEGER PRIMARY KEY,
    status   INTEGER NOT NULL,
    headers  TEXT NOT NULL,
    encoding INTEGER,
    body     BLOB NOT NULL
) STRICT;

-- What the lane last reported: its limit on requests in flight, and their number.
ALTER TABLE lanes ADD COLUMN concurrency INTEGER;
ALTER TABLE lanes ADD COLUMN in_flight INTEGER;

-- The dedupe keys of a tenant's event have "source/tenant" as their source.
ALTER TABLE events ADD COLUMN tenant TEXT;

-- The tenant in a refused request's path, after a "?" if it had no secret.
ALTER TABLE rejections ADD COLUMN tenant TEXT;
CREATE INDEX rejections_by_tenant ON rejections (source, tenant, id, size) WHERE tenant IS NOT NULL;

-- 1 if `recover` accepted the event from a refused request.
ALTER TABLE events ADD COLUMN recovered INTEGER;

-- How many deliveries the lane's requests in flight hold.
ALTER TABLE lanes ADD COLUMN sending INTEGER;

-- Counts for a period of `span` milliseconds. src/store/tables/stats.rs describes the columns. A tenant's events are counted
-- in rows of its own, and again with those of all tenants.
CREATE TABLE stats (
    by_tenant INTEGER NOT NULL,
    span      INTEGER NOT NULL,
    start     INTEGER NOT NULL,
    source    TEXT    NOT NULL,
    type      TEXT    NOT NULL,
    tenant    TEXT    NOT NULL,
    target    TEXT    NOT NULL,
    accepted  INTEGER NOT NULL,
    delivered INTEGER NOT NULL,
    dead      INTEGER NOT NULL,
    backlog   INTEGER NOT NULL,
    latencies TEXT    NOT NULL,
    PRIMARY KEY (by_tenant, span, start, source, type, tenant, target)
) STRICT, WITHOUT ROWID;

-- What the latest transactions have counted, for a minute each. The relay moves it to `stats` within seconds.
CREATE TABLE stats_journal (
    id        INTEGER PRIMARY KEY,
    start     INTEGER NOT NULL,
    source    TEXT    NOT NULL,
    type      TEXT    NOT NULL,
    tenant    TEXT    NOT NULL,
    target    TEXT    NOT NULL,
    accepted  INTEGER NOT NULL,
    delivered INTEGER NOT NULL,
    dead      INTEGER NOT NULL,
    backlog   INTEGER NOT NULL,
    latencies TEXT    NOT NULL
) STRICT;

-- The counts begin with the events that are stored. Their delays are rounded, so that many share a row.
INSERT INTO stats_journal (start, source, type, tenant, target, accepted, delivered, dead, backlog, latencies)
SELECT at / 60000 * 60000, source, substr(type, 1, 200), '', target, sum(accepted), count(delay), sum(dead), sum(backlog),
       coalesce(delay || ':' || count(delay) || ' ', '')
FROM (
    SELECT received_at AS at, source, type, '' AS target, 1 AS accepted, 0 AS dead, 0 AS backlog, CAST(NULL AS BIGINT) AS delay FROM events
    UNION ALL
    SELECT received_at, source, type, target, 1, 0, 1, NULL
    FROM (SELECT event, target FROM queue UNION ALL SELECT event, target FROM outcomes) routed JOIN events ON id = event
    UNION ALL
    SELECT finished_at, source, type, target, 0, CASE state WHEN 'dead' THEN 1 ELSE 0 END, -1,
           CASE WHEN state <> 'delivered' THEN NULL WHEN took < 0 THEN 0 WHEN took < 100 THEN took
                WHEN took < 10000 THEN took / 50 * 50 ELSE took / 5000 * 5000 END
    FROM (SELECT finished_at, source, type, target, state, finished_at - coalesce(CAST(jsonb(details) ->> 'replayed_at' AS BIGINT), received_at) AS took
          FROM outcomes JOIN events ON id = event) finished
) changes
GROUP BY 1, 2, 3, target, delay;
