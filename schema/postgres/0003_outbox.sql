-- Storage format 3. schema/sqlite/0003_outbox.sql explains the columns.

ALTER TABLE events ADD COLUMN duplicate_of TEXT, ADD COLUMN element_types TEXT;
CREATE INDEX events_by_original ON events (duplicate_of) WHERE duplicate_of IS NOT NULL;

DO $$
DECLARE
    batch RECORD;
BEGIN
    FOR batch IN SELECT id, source_kind FROM events WHERE type = 'batch' AND source_kind IN ('hubspot', 'line', 'sendgrid') LOOP
        DECLARE
            list  JSON;
            types TEXT;
        BEGIN
            BEGIN
                SELECT convert_from(body, 'UTF8')::json INTO list FROM bodies WHERE event = batch.id;
                SELECT string_agg(DISTINCT element ->> CASE batch.source_kind WHEN 'hubspot' THEN 'subscriptionType' WHEN 'line' THEN 'type' ELSE 'event' END, E'\n')
                INTO types FROM json_array_elements(CASE batch.source_kind WHEN 'line' THEN list -> 'events' ELSE list END) element;
            EXCEPTION WHEN data_exception THEN
                -- The body is erased, compressed or not JSON.
                CONTINUE;
            END;
            UPDATE events SET element_types = E'\n' || types || E'\n' WHERE id = batch.id;
        END;
    END LOOP;
END $$;

ALTER TABLE order_heads ADD COLUMN holds TEXT;
UPDATE order_heads SET holds = '{"0":' || held_until || '}' WHERE held_until IS NOT NULL;

ALTER TABLE audit ADD COLUMN canceled BIGINT, ADD COLUMN events TEXT, ADD COLUMN ranges TEXT;

-- A body that is worth compressing is compressed already.
ALTER TABLE bodies RENAME TO contents;
ALTER TABLE contents ADD COLUMN encoding BIGINT, ALTER COLUMN body SET STORAGE EXTERNAL;
ALTER TABLE tool_results ADD COLUMN encoding BIGINT, ALTER COLUMN body SET STORAGE EXTERNAL;
ALTER TABLE rejections ADD COLUMN encoding BIGINT;

ALTER TABLE attempts ADD COLUMN is_shared BIGINT;
UPDATE attempts SET is_shared = 1 WHERE answer IS NOT NULL AND (target, at, duration_ms, length(answer)) IN (
    SELECT target, at, duration_ms, length(answer) FROM attempts WHERE answer IS NOT NULL GROUP BY 1, 2, 3, 4 HAVING count(*) > 1);
CREATE INDEX attempts_shared ON attempts (target, at) WHERE is_shared = 1;

-- Replicas share no memory, so webhook ids keep their unique index on `events`, and there is no table `keys`.
ALTER TABLE keys RENAME TO other_keys;

CREATE TABLE queue (
    event      BIGINT  NOT NULL,
    target     TEXT    NOT NULL,
    state      TEXT    NOT NULL,
    size       BIGINT  NOT NULL,
    fair_key   TEXT    NOT NULL COLLATE "C",
    due_at     BIGINT,
    attempts   BIGINT,
    delayed_at BIGINT,
    expires_at BIGINT,
    order_key  BIGINT,
    sequence   BIGINT,
    details    TEXT,
    PRIMARY KEY (event, target),
    CONSTRAINT only_a_wait_or_a_lease_ends CHECK (state = 'awaiting_post' OR (due_at IS NOT NULL) = (state = 'backing_off' OR state = 'leased')),
    CONSTRAINT blocked_has_an_order_key CHECK (state <> 'blocked' OR order_key IS NOT NULL)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);

CREATE TABLE outcomes (
    event             BIGINT  NOT NULL,
    target            TEXT    NOT NULL,
    state             TEXT    NOT NULL,
    size              BIGINT  NOT NULL,
    finished_at       BIGINT  NOT NULL,
    attempts          BIGINT,
    first_at          BIGINT,
    first_duration_ms BIGINT,
    first_status      BIGINT,
    first_answer      TEXT,
    expires_at        BIGINT,
    details           TEXT,
    PRIMARY KEY (event, target),
    CONSTRAINT state_is_finished CHECK (state = 'delivered' OR state = 'dead' OR state = 'canceled')
);

INSERT INTO attempts (event, target, number, at, duration_ms, status, answer)
SELECT event, target, 1, first_at, coalesce(first_duration_ms, 0), first_status, first_answer
FROM deliveries WHERE state <> 'delivered' AND first_at IS NOT NULL ON CONFLICT DO NOTHING;

ALTER TABLE deliveries ADD COLUMN runs BIGINT;
ALTER TABLE deliveries ADD COLUMN is_closed BIGINT;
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
       nullif(json_strip_nulls(json_build_object(
           'urgent', nullif(urgent = 1, false), 'routing', routing_name, 'generation', nullif(generation, 0),
           'new_id', new_id, 'replayed_at', replayed_at, 'gave_up', gave_up_name, 'stage', stage_name, 'runs', runs,
           'leased_at', leased_at, 'leased_until', leased_until,
           'scheduled_at', scheduled_at, 'failures', nullif(failures, 0), 'failing_since', failing_since,
           'retry_at', nullif(retry_at, 0), 'not_before', nullif(not_before, 0),
           'early_retry', CASE early_retry WHEN 1 THEN 'scheduled' WHEN 2 THEN 'used' END,
           'was_unavailable', nullif(was_unavailable = 1, false),
           'gap_wait_ms', CASE WHEN order_rule >= 0 THEN order_rule END,
           'order_expression', CASE WHEN order_rule < 0 THEN -1 - order_rule END,
           'heard_at', CASE state_name WHEN 'awaiting_result' THEN
               coalesce((SELECT max(at) FROM attempts a WHERE a.event = d.event AND a.target = d.target), 0) END))::text, '{}')
FROM named_deliveries d WHERE state <> 'delivered' AND state = 'pending';

INSERT INTO outcomes (event, target, state, size, finished_at, attempts, first_at, first_duration_ms, first_status, first_answer, details)
SELECT event, target, state, size,
       coalesce(finished_at, died_at, (SELECT max(at) FROM attempts a WHERE a.event = d.event AND a.target = d.target),
                (SELECT received_at FROM events WHERE id = d.event), 0),
       nullif(attempts, 0),
       CASE state WHEN 'delivered' THEN first_at END, CASE state WHEN 'delivered' THEN first_duration_ms END,
       CASE state WHEN 'delivered' THEN first_status END, CASE state WHEN 'delivered' THEN first_answer END,
       nullif(json_strip_nulls(json_build_object(
           'urgent', nullif(urgent = 1, false), 'routing', routing_name, 'generation', nullif(generation, 0),
           'new_id', new_id, 'replayed_at', replayed_at, 'gave_up', gave_up_name, 'stage', stage_name, 'runs', runs,
           'leased_at', leased_at, 'leased_until', leased_until, 'is_closed', nullif(is_closed = 1, false)))::text, '{}')
FROM named_deliveries d WHERE state <> 'pending';

ALTER TABLE tool_results ADD COLUMN call TEXT;
CREATE UNIQUE INDEX tool_results_by_call ON tool_results (call) WHERE call IS NOT NULL;
INSERT INTO tool_results (event, target, call)
SELECT event, target, substr(key, 7) FROM (
    SELECT ran.event, ran.target, key, row_number() OVER (PARTITION BY key ORDER BY ran.event, ran.target) AS place
    FROM (SELECT event, target FROM deliveries WHERE state <> 'delivered' AND runs > 0 AND is_closed IS NULL) ran
    JOIN metadata ON name = 'results ' || ran.target
    JOIN other_keys k ON k.event = ran.event AND key LIKE 'ready' || chr(10) || '%' AND key NOT LIKE '%' || chr(10) || '%' || chr(10) || '%'
) owners WHERE place = 1
ON CONFLICT (event, target) DO UPDATE SET call = excluded.call;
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

CREATE INDEX tool_results_unposted ON tool_results (event) WHERE body IS NOT NULL;

CREATE TABLE missed_calls (
    event     BIGINT PRIMARY KEY,
    tool      TEXT NOT NULL,
    cause     BIGINT NOT NULL,
    missed_at BIGINT NOT NULL,
    ended_by  TEXT
);
CREATE INDEX missed_calls_by_key ON missed_calls (ended_by);
CREATE INDEX missed_calls_by_time ON missed_calls (cause, missed_at);

-- The statistics of a queue are always out of date. Each index has a condition that only its own statements imply, so that
-- the planner cannot choose it for another, and read a whole backlog.
CREATE INDEX queue_by_state ON queue (target, state, due_at, fair_key, event, size) WHERE state <> 'blocked';
CREATE INDEX queue_by_target ON queue (target, event) WHERE size >= 0;
CREATE INDEX queue_delayed ON queue (target, delayed_at) WHERE delayed_at IS NOT NULL;
CREATE INDEX queue_in_order ON queue (order_key, target, sequence, event) WHERE order_key IS NOT NULL;
CREATE INDEX outcomes_undelivered ON outcomes (state, target, event) WHERE state <> 'delivered';

-- SQLite needs a view for this lookup, and both stores run the same statements.
CREATE VIEW queue_by_event AS SELECT * FROM queue;

ALTER TABLE lanes RENAME COLUMN order_rule TO gap_wait_ms;
ALTER TABLE lanes ADD COLUMN order_expression BIGINT;
UPDATE lanes SET order_expression = -1 - gap_wait_ms, gap_wait_ms = NULL WHERE gap_wait_ms < 0;

-- The deduplication keys of finished events that were removed early, to make room. `digest` is set on the row of an event's
-- webhook id, and identifies its body. It is 0 if the event had been erased.
CREATE TABLE evicted_keys (
    key         TEXT    NOT NULL,
    source      TEXT    NOT NULL,
    verified    BIGINT  NOT NULL,
    event       BIGINT  NOT NULL,
    received_at BIGINT  NOT NULL,
    digest      BIGINT,
    PRIMARY KEY (key, source, verified)
);
CREATE INDEX evicted_keys_by_event ON evicted_keys (event);

-- What a replica tells the others about its config, as JSON.
ALTER TABLE replicas ADD COLUMN report TEXT;

-- Format 1 did not record when a tool call began. For an update that came after the call's end, that end is the best guess.
UPDATE events SET series_began_at = superseded_at WHERE superseded_at IS NOT NULL AND series_began_at IS NULL;

-- Each write of this version sets hookhold.format. A replica of an older version that is still running can therefore write
-- to none of the tables that have kept their names. A person can, with psql.
CREATE FUNCTION refuse_older_replica() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'the store has been upgraded to storage format 3: upgrade this replica';
END $$;

DO $$
DECLARE
    name TEXT;
BEGIN
    FOREACH name IN ARRAY '{agents,attempts,audit,counters,ended_sessions,events,gaps,lanes,metadata,order_heads,ready_calls,
                            refusal_runs,rejections,replicas,submissions,tool_results,work_leases}'::text[] LOOP
        EXECUTE format($trigger$
            CREATE TRIGGER refuse_older_replica BEFORE INSERT OR UPDATE OR DELETE ON %I FOR EACH STATEMENT
            WHEN (current_setting('hookhold.format', true) IS DISTINCT FROM '3' AND current_setting('application_name') <> 'psql')
            EXECUTE FUNCTION refuse_older_replica()$trigger$, name);
    END LOOP;
END $$;

CREATE INDEX queue_expiring ON queue (target, expires_at) WHERE expires_at IS NOT NULL;

-- The answer that a target gave for a waiting sender, which a retry of the event gets too.
CREATE TABLE replies (
    event    BIGINT PRIMARY KEY,
    status   BIGINT NOT NULL,
    headers  TEXT NOT NULL,
    encoding BIGINT,
    body     BYTEA NOT NULL
);

-- What the lane last reported: its limit on requests in flight, and their number.
ALTER TABLE lanes ADD COLUMN concurrency BIGINT;
ALTER TABLE lanes ADD COLUMN in_flight BIGINT;

-- The dedupe keys of a tenant's event have "source/tenant" as their source.
ALTER TABLE events ADD COLUMN tenant TEXT;
-- `text_pattern_ops` compares bytes, which is quicker than comparing by the database's locale.
DROP INDEX events_by_webhook_id;
CREATE UNIQUE INDEX events_by_webhook_id ON events (webhook_id text_pattern_ops, (source || coalesce('/' || tenant, '')), verified);

-- The tenant in a refused request's path, after a "?" if it had no secret.
ALTER TABLE rejections ADD COLUMN tenant TEXT;
CREATE INDEX rejections_by_tenant ON rejections (source, tenant, id, size) WHERE tenant IS NOT NULL;

-- 1 if `recover` accepted the event from a refused request.
ALTER TABLE events ADD COLUMN recovered BIGINT;

-- How many deliveries the lane's requests in flight hold.
ALTER TABLE lanes ADD COLUMN sending BIGINT;

-- Counts for a period of `span` milliseconds. src/store/tables/stats.rs describes the columns. A tenant's events are counted
-- in rows of its own, and again with those of all tenants.
CREATE TABLE stats (
    by_tenant BIGINT  NOT NULL,
    span      BIGINT  NOT NULL,
    start     BIGINT  NOT NULL,
    source    TEXT    NOT NULL,
    type      TEXT    NOT NULL,
    tenant    TEXT    NOT NULL,
    target    TEXT    NOT NULL,
    accepted  BIGINT  NOT NULL,
    delivered BIGINT  NOT NULL,
    dead      BIGINT  NOT NULL,
    backlog   BIGINT  NOT NULL,
    latencies TEXT    NOT NULL,
    PRIMARY KEY (by_tenant, span, start, source, type, tenant, target)
);

-- What the latest transactions have counted, for a minute each. The relay moves it to `stats` within seconds.
CREATE TABLE stats_journal (
    id        BIGINT  GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    start     BIGINT  NOT NULL,
    source    TEXT    NOT NULL,
    type      TEXT    NOT NULL,
    tenant    TEXT    NOT NULL,
    target    TEXT    NOT NULL,
    accepted  BIGINT  NOT NULL,
    delivered BIGINT  NOT NULL,
    dead      BIGINT  NOT NULL,
    backlog   BIGINT  NOT NULL,
    latencies TEXT    NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);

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
