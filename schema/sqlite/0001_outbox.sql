-- The outbox. Times are milliseconds since the Unix epoch, and flags are 0 or 1.
-- schema/postgres holds the same tables, and the store runs the same statements on both.

-- What is known of each event. Bodies lie apart, so that a search reads little.
CREATE TABLE events (
    id            INTEGER PRIMARY KEY,
    -- id / 4096. See events_by_agent.
    era           INTEGER NOT NULL,
    source        TEXT    NOT NULL,
    source_kind   TEXT    NOT NULL,
    webhook_id    TEXT    NOT NULL,
    type          TEXT    NOT NULL,
    agent         INTEGER,
    sequence      INTEGER,
    received_at   INTEGER NOT NULL,
    size          INTEGER NOT NULL,
    verified      INTEGER NOT NULL,
    backfilled    INTEGER NOT NULL,
    urgent        INTEGER NOT NULL,
    unrouted      INTEGER NOT NULL,
    duplicates    INTEGER NOT NULL,
    superseded_at INTEGER,
    -- The id that users know it by, if it began in another store.
    moved_id      TEXT,
    CONSTRAINT only_verified_events_hold_a_position CHECK (sequence IS NULL OR (verified = 1 AND agent IS NOT NULL))
) STRICT;

CREATE UNIQUE INDEX events_by_webhook_id ON events (webhook_id, source, verified);
-- Led by the agent, this index would dirty one page for each event in a commit. Led by the era, all new
-- entries fall in the same few pages, and a look-up tries each era in which the agent was active.
CREATE INDEX events_by_agent ON events (era, agent, sequence) WHERE agent IS NOT NULL;
CREATE INDEX events_unrouted ON events (id) WHERE unrouted = 1;
CREATE INDEX events_by_moved_id ON events (moved_id) WHERE moved_id IS NOT NULL;

CREATE TABLE bodies (
    event   INTEGER PRIMARY KEY,
    headers TEXT NOT NULL,
    body    BLOB NOT NULL
) STRICT;

-- Dedupe keys beyond the two that the indexes on events give: tool calls, and the webhook ids of duplicates.
CREATE TABLE keys (
    key      TEXT    NOT NULL,
    source   TEXT    NOT NULL,
    verified INTEGER NOT NULL,
    event    INTEGER NOT NULL,
    PRIMARY KEY (key, source, verified)
) STRICT, WITHOUT ROWID;

CREATE INDEX keys_by_event ON keys (event);

CREATE TABLE deliveries (
    event         INTEGER NOT NULL,
    target        TEXT    NOT NULL,
    state         TEXT    NOT NULL,
    size          INTEGER NOT NULL,
    urgent        INTEGER NOT NULL,
    -- -1: at once, ahead of the rest. 0: at once. NULL: not pending, or behind another of its agent's.
    due_at        INTEGER,
    not_before    INTEGER NOT NULL DEFAULT 0,
    round         INTEGER NOT NULL,
    attempts      INTEGER NOT NULL DEFAULT 0,
    failures      INTEGER NOT NULL DEFAULT 0,
    failing_since INTEGER,
    -- When it last failed, while the target's recovery may still cut its backoff short.
    delayed_at    INTEGER,
    released      INTEGER NOT NULL DEFAULT 0,
    new_id        TEXT,
    -- These three are set while it is pending for an ordered target.
    agent         INTEGER,
    sequence      INTEGER,
    order_wait    INTEGER,
    finished_at   INTEGER,
    PRIMARY KEY (event, target),
    CONSTRAINT state_is_known CHECK (state = 'pending' OR state = 'delivered' OR state = 'dead' OR state = 'canceled'),
    CONSTRAINT only_pending_is_due CHECK (state = 'pending' OR (due_at IS NULL AND agent IS NULL)),
    CONSTRAINT pending_is_due_or_waits_its_turn CHECK (state <> 'pending' OR due_at IS NOT NULL OR agent IS NOT NULL),
    CONSTRAINT retention_sees_only_the_finished CHECK ((finished_at IS NULL) = (state = 'pending' OR state = 'dead'))
) STRICT, WITHOUT ROWID;

CREATE INDEX deliveries_due ON deliveries (target, due_at, event, size) WHERE due_at IS NOT NULL;
CREATE INDEX deliveries_by_state ON deliveries (state, target, event) WHERE state <> 'delivered';
CREATE INDEX deliveries_delayed ON deliveries (target, delayed_at) WHERE delayed_at IS NOT NULL;
CREATE INDEX deliveries_in_order ON deliveries (agent, target, sequence, event) WHERE agent IS NOT NULL;

CREATE TABLE attempts (
    event       INTEGER NOT NULL,
    target      TEXT    NOT NULL,
    number      INTEGER NOT NULL,
    at          INTEGER NOT NULL,
    duration_ms INTEGER NOT NULL,
    status      INTEGER,
    error       TEXT,
    answer      TEXT,
    PRIMARY KEY (event, target, number)
) STRICT, WITHOUT ROWID;

-- What outlives a lane's process.
CREATE TABLE lanes (
    target        TEXT PRIMARY KEY,
    paused        INTEGER NOT NULL DEFAULT 0,
    holding       INTEGER NOT NULL DEFAULT 0,
    -- While it holds: the end of the target's Retry-After.
    quiet_until   INTEGER,
    last_error    TEXT,
    last_error_at INTEGER,
    -- Time spent paused or holding, which no delivery is charged for: in all, and since when if still so.
    stalled_ms    INTEGER NOT NULL DEFAULT 0,
    stalled_since INTEGER
) STRICT, WITHOUT ROWID;

-- Every sequence up to `highest` has reached the source, but for those in gaps. Outlives the events.
CREATE TABLE agents (
    id             INTEGER PRIMARY KEY,
    name           TEXT    NOT NULL,
    source         TEXT    NOT NULL,
    highest        INTEGER NOT NULL,
    first_event    INTEGER NOT NULL,
    last_event     INTEGER NOT NULL,
    seen_at        INTEGER NOT NULL,
    -- How far backfill has read, the agent's last activity at that time, and under which settings.
    swept_through  INTEGER NOT NULL DEFAULT 0,
    swept_activity TEXT,
    swept_scope    TEXT
) STRICT;

CREATE UNIQUE INDEX agents_by_name ON agents (name, source);

-- Inclusive. One with low = 1 is what came before the first event seen: ordering waits for it, but it is not shown.
CREATE TABLE gaps (
    agent     INTEGER NOT NULL,
    low       INTEGER NOT NULL,
    high      INTEGER NOT NULL,
    source    TEXT    NOT NULL,
    opened_at INTEGER NOT NULL,
    PRIMARY KEY (agent, low),
    CONSTRAINT gap_is_a_range CHECK (low >= 1 AND low <= high)
) STRICT, WITHOUT ROWID;

CREATE INDEX gaps_by_age ON gaps (source, opened_at, agent, low) WHERE low > 1;

-- For an ordered target: the one event of this agent that may go, and the highest sequence delivered.
CREATE TABLE turns (
    agent  INTEGER NOT NULL,
    target TEXT    NOT NULL,
    head   INTEGER,
    passed INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (agent, target)
) STRICT, WITHOUT ROWID;

-- Tool calls that were forwarded as ready. Backfill meets each again for as long as it stays ready.
CREATE TABLE ready_calls (
    source  TEXT    NOT NULL,
    id      TEXT    NOT NULL,
    seen_at INTEGER NOT NULL,
    PRIMARY KEY (source, id)
) STRICT, WITHOUT ROWID;

-- Counts, kept in the transactions that change what they count, so that no status scans a table.
CREATE TABLE tallies (
    counter TEXT    NOT NULL,
    name    TEXT    NOT NULL,
    value   INTEGER NOT NULL,
    PRIMARY KEY (counter, name)
) STRICT, WITHOUT ROWID;

-- Single facts by name, such as when backfill first ran.
CREATE TABLE notes (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
) STRICT;
