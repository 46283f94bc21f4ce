-- Makes the rows that `hookhold salvage` copied consistent with each other again. It is not a migration.
-- `undelivered` holds the entries of the damaged database's indexes of undelivered deliveries.

BEGIN;

CREATE TEMP TABLE report (recreated_deliveries, lost_events, lost_deliveries, unrouted_events, events);
INSERT INTO report DEFAULT VALUES;

-- A pending delivery whose details cannot be read is recreated, as one in a damaged page is.
INSERT INTO undelivered SELECT state, target, event FROM queue WHERE NOT json_valid(details) EXCEPT SELECT * FROM undelivered;
DELETE FROM queue WHERE NOT json_valid(details);
UPDATE outcomes SET details = NULL WHERE NOT json_valid(details);

CREATE TEMP VIEW deliveries AS
SELECT event, target, 'pending' AS state, size FROM queue UNION ALL SELECT event, target, state, size FROM outcomes;
DELETE FROM undelivered WHERE (event, target) IN (SELECT event, target FROM deliveries);
UPDATE report SET recreated_deliveries = (SELECT count(*) FROM undelivered);

CREATE TEMP VIEW recreated AS
SELECT event, target, state, coalesce(size, 0) AS size, urgent, CASE urgent WHEN 1 THEN '{"urgent":true}' END AS details,
       (SELECT max(number) FROM attempts a WHERE a.event = undelivered.event AND a.target = undelivered.target) AS attempts
FROM undelivered LEFT JOIN events ON id = event;
-- A tool call that has reached its app must not be run again, so it waits for a result.
INSERT OR IGNORE INTO queue (event, target, state, size, fair_key, attempts, details)
SELECT event, target, CASE WHEN has_run THEN 'awaiting_result' WHEN urgent = 1 THEN 'urgent' ELSE 'ready' END, size, '', attempts,
       CASE WHEN has_run THEN json_set(coalesce(details, '{}'), '$.stage', 'accepted', '$.runs', 1, '$.heard_at', unixepoch() * 1000)
            ELSE details END
FROM (SELECT *, state = 'started' OR state LIKE 'awaiting%' AS has_run FROM recreated) WHERE state NOT IN ('dead', 'canceled');
INSERT OR IGNORE INTO outcomes (event, target, state, size, attempts, details, finished_at)
SELECT event, target, state, size, attempts, details, unixepoch() * 1000 FROM recreated WHERE state IN ('dead', 'canceled');

-- A tool call whose result survived must not be run again.
UPDATE queue SET state = 'awaiting_post', due_at = NULL, details = json_set(coalesce(details, '{}'), '$.stage', 'answered')
WHERE (event, target) IN (SELECT event, target FROM tool_results WHERE body IS NOT NULL);

-- The relay indexes the webhook ids again when it starts.
DELETE FROM keys;
UPDATE key_index SET indexed_through = 0;

-- An event is lost if either its row or its body is.
CREATE TEMP TABLE lost (event INTEGER PRIMARY KEY);
INSERT INTO lost
SELECT id FROM events UNION SELECT event FROM contents UNION SELECT event FROM deliveries
EXCEPT SELECT id FROM events JOIN contents ON event = id;
UPDATE report SET
    lost_events = (SELECT count(*) FROM lost),
    lost_deliveries = (SELECT count(*) FROM deliveries WHERE event IN lost AND state IN ('pending', 'dead'));

-- The ids of lost events and agents must not be used again.
INSERT INTO counters (counter, name, value)
SELECT 'last_event', '', coalesce(max(id), 0) FROM (SELECT id FROM events UNION ALL SELECT event FROM lost) WHERE true
UNION ALL
SELECT 'last_agent', '', coalesce(max(id), 0) FROM (SELECT id FROM agents UNION ALL SELECT agent FROM events) WHERE true
ON CONFLICT (counter, name) DO UPDATE SET value = max(value, excluded.value);

DELETE FROM events WHERE id IN lost;
DELETE FROM contents WHERE event IN lost;
DELETE FROM queue WHERE event IN lost;
DELETE FROM outcomes WHERE event IN lost;
DELETE FROM other_keys WHERE event NOT IN (SELECT id FROM events);
DELETE FROM attempts WHERE (event, target) NOT IN (SELECT event, target FROM deliveries);
DELETE FROM tool_results WHERE (event, target) NOT IN (SELECT event, target FROM deliveries);
DELETE FROM replies WHERE event NOT IN (SELECT id FROM events);
DELETE FROM missed_calls WHERE event NOT IN (SELECT id FROM events);
DELETE FROM gaps WHERE agent NOT IN (SELECT id FROM agents);

UPDATE events SET unrouted = 1 WHERE unrouted = 0 AND id NOT IN (SELECT event FROM deliveries);
UPDATE report SET unrouted_events = changes();
UPDATE report SET events = (SELECT count(*) FROM events);

-- Each ordered lane puts its backlog in order again before it sends anything.
UPDATE queue SET due_at = details ->> 'retry_at',
    state = CASE WHEN details ->> 'retry_at' IS NOT NULL THEN 'backing_off' WHEN details ->> 'urgent' THEN 'urgent' ELSE 'ready' END
WHERE order_key IS NOT NULL AND state IN ('blocked', 'backing_off');
UPDATE queue SET order_key = NULL, sequence = NULL, details = nullif(json_remove(details, '$.gap_wait_ms', '$.order_expression'), '{}');
DELETE FROM order_heads WHERE order_key NOT IN (SELECT id FROM agents);
UPDATE order_heads SET head = NULL, held_until = NULL, holds = NULL;
UPDATE lanes SET gap_wait_ms = NULL, order_expression = NULL;

DELETE FROM counters WHERE counter NOT IN ('accepted', 'duplicates', 'backfilled', 'replied', 'unreplied', 'arrived', 'last_event', 'last_agent');
INSERT INTO counters (counter, name, value)
SELECT 'stored', source, count(*) FROM events GROUP BY source
UNION ALL SELECT 'stored_bytes', source, sum(size) FROM events GROUP BY source
UNION ALL SELECT 'unrouted', source, sum(unrouted AND duplicate_of IS NULL) FROM events GROUP BY source
UNION ALL SELECT 'kept_duplicates', source, sum(unrouted AND duplicate_of IS NOT NULL) FROM events GROUP BY source
UNION ALL SELECT 'gaps', source, count(*) FROM gaps WHERE low > 1 GROUP BY source
UNION ALL SELECT 'missing', source, sum(min(high - low + 1, 2147483647)) FROM gaps WHERE low > 1 GROUP BY source
UNION ALL SELECT state, target, count(*) FROM deliveries GROUP BY state, target
UNION ALL SELECT 'held_bytes', target, sum(size) FROM deliveries WHERE state IN ('pending', 'dead') GROUP BY target;

INSERT INTO counters (counter, name, value)
SELECT 'rejected', source, count(*) FROM rejections GROUP BY source
UNION ALL SELECT 'rejected_bytes', source, sum(size) FROM rejections GROUP BY source
UNION ALL SELECT 'evicted', '', count(digest) FROM evicted_keys;
