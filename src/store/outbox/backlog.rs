//! Reads a lasting backlog on PostgreSQL, without passing the deliveries that have left it.
//!
//! Deleted rows stay in an index until a vacuum, which cannot remove them while any transaction in the database is older. A
//! read from the start of the queue passes every one of them, so each batch would take longer than the last.
//!
//! So a survey finds the first delivery of each fairness key, and the reads that follow go on from there. They also look for
//! new events. Any other delivery that becomes due behind them, such as a replay, waits for the next survey, unless it is
//! urgent and the read expects it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Range};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::query::{Candidate, DueQuery};
use super::scan::{CLOCK_TOLERANCE, Found, Scan, scan};
use super::turns::{READY_STATES, Ready, URGENT, next_turns};
use crate::model::EventId;
use crate::store::error::Result;
use crate::store::sql::{Row, Sql, id_list, params};
use crate::time::Timestamp;

const SURVEY_EVERY: Duration = Duration::from_secs(1);
/// A survey does pass the deleted rows, so the next one waits at least this many times as long as it took.
const PAUSE_PER_SURVEY: u32 = 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const MOST_KEYS: usize = 5000;
/// An event takes its id before it is committed, so each id is looked for during at least this long.
const TIME_TO_COMMIT: Duration = Duration::from_millis(100);
const MOST_NEW_EVENTS: usize = 10_000;

/// The condition on `blocked` lets a generic plan use the partial index.
macro_rules! ready_rows {
    ($condition:literal) => {
        concat!(
            "FROM queue WHERE target = $1 AND state = $2 AND state <> 'blocked' AND due_at IS NULL AND ",
            $condition,
            " ORDER BY due_at, fair_key, event"
        )
    };
}

const FIRST_OF_EACH_KEY: &str = concat!(
    "WITH RECURSIVE firsts (name, id) AS ((SELECT fair_key, event ",
    ready_rows!("true"),
    " LIMIT 1) UNION ALL SELECT following.* FROM firsts, LATERAL (SELECT fair_key, event ",
    ready_rows!("fair_key > name"),
    " LIMIT 1) following) SELECT * FROM firsts LIMIT $3"
);

/// The first new delivery of each key. The row without a state has the last id that was taken. A null `$2` finds none.
const NEW_EVENTS: &str = "
    SELECT state, fair_key, min(event) FROM (
        SELECT state, fair_key, event FROM queue WHERE target = $1 AND size >= 0 AND event > $2::bigint ORDER BY event LIMIT (SELECT $3)
    ) newest GROUP BY state, fair_key
    UNION ALL SELECT '', '', last_value FROM event_ids";

const FIRST_LEASES: &str = "
    SELECT fair_key, min(event), min(due_at) FROM queue WHERE target = $1 AND state = 'leased' AND due_at >= $2 GROUP BY fair_key";

/// For each key in `$3` that has any, its first delivery, and up to `$5` that are not among the lane's in `$4`.
const SHARES: &str = concat!(
    "SELECT name, oldest.event, share.* FROM json_each_text($3::json) starts (name, id) CROSS JOIN LATERAL (SELECT event ",
    ready_rows!("fair_key = name AND event >= id::bigint"),
    " LIMIT 1) oldest LEFT JOIN LATERAL (SELECT event, size ",
    ready_rows!(
        "fair_key = name AND event >= oldest.event AND event NOT IN (SELECT unnest($4::bigint[]))"
    ),
    " LIMIT (SELECT $5)) share ON true"
);

/// The event at which each key's deliveries start.
type Starts = BTreeMap<Arc<str>, EventId>;

/// What a survey has found in one state.
#[derive(Clone)]
enum Keys {
    Few(Starts),
    /// There are more than [`MOST_KEYS`]. Each key is read from its beginning, but its turn comes seldom.
    Many,
}

#[derive(Clone)]
pub struct BacklogReader {
    /// The next survey is due outside this period, and so also if the clock has been set back.
    surveyed: Range<Timestamp>,
    /// The keys in each of [`READY_STATES`], from the first survey on.
    keys: Option<[Keys; 2]>,
    retries_from: Option<Timestamp>,
    /// No lease that the last read found or took ends before this time.
    leases_from: Timestamp,
    /// The events after this one are looked for. `next_mark` takes its place when `marked` has passed.
    mark: Option<EventId>,
    next_mark: Option<EventId>,
    marked: Range<Timestamp>,
}

impl BacklogReader {
    /// Most backlogs are gone before their first survey.
    pub fn new(now: Timestamp) -> Self {
        Self {
            surveyed: now..now + SURVEY_EVERY,
            keys: None,
            retries_from: None,
            leases_from: now,
            mark: None,
            next_mark: None,
            marked: now..now,
        }
    }

    /// Returns `None` before the first survey. A read that finds no backlog is repeated after a survey, so it misses nothing.
    pub async fn read(&mut self, sql: &mut Sql, query: DueQuery<'_>) -> Result<Option<Found>> {
        if self.surveyed.contains(&query.now) {
            let retries = self.retries_from.map_or(Scan::Timed, Scan::RetriesFrom);
            match self.go_on(sql, query, retries).await? {
                None => return Ok(None),
                Some(mut found) if found.is_backlog() => {
                    if query.expects_urgent && !found.ready[URGENT].has_more {
                        found.ready[URGENT] = self.find_urgent(sql, query).await?;
                    }
                    found.next_due = Some(self.surveyed.end);
                    return Ok(Some(found));
                }
                Some(_) => {}
            }
        }
        let began = Instant::now();
        self.leases_from = query.now;
        let [urgent, other] = READY_STATES;
        self.keys = Some([
            survey(sql, query.target, urgent).await?,
            survey(sql, query.target, other).await?,
        ]);
        let found = self.go_on(sql, query, Scan::Timed).await?;
        let pause = (began.elapsed() * PAUSE_PER_SURVEY).clamp(SURVEY_EVERY, LONGEST_PAUSE);
        self.surveyed = query.now..query.now + pause;
        Ok(found)
    }

    async fn find_urgent(&mut self, sql: &mut Sql, query: DueQuery<'_>) -> Result<Ready> {
        let mut urgent = survey(sql, query.target, READY_STATES[URGENT]).await?;
        let ready = urgent.read(sql, query, URGENT).await?;
        if let Some(keys) = &mut self.keys {
            keys[URGENT] = urgent;
        }
        Ok(ready)
    }

    async fn go_on(
        &mut self,
        sql: &mut Sql,
        query: DueQuery<'_>,
        retries: Scan,
    ) -> Result<Option<Found>> {
        let Some(keys) = &mut self.keys else {
            return Ok(None);
        };
        let last_id = add_new_events(sql, query.target, self.mark, keys).await?;
        if !self.marked.contains(&query.now) {
            self.mark = std::mem::replace(&mut self.next_mark, last_id).or(last_id);
            self.marked = query.now..query.now + TIME_TO_COMMIT;
        }
        let mut found = scan(sql, query, retries).await?;
        let due_times = found.retries.iter().map(|&(at, _)| at);
        self.retries_from = Some(due_times.fold(query.now - CLOCK_TOLERANCE, Ord::min));
        // When a worker acks an ordered delivery, the next one becomes ready. So no start may pass a lease.
        let leases = match query.ordered_lease {
            Some(duration) => first_leases(sql, query, duration, &mut self.leases_from).await?,
            None => Vec::new(),
        };
        for (at, keys) in keys.iter_mut().enumerate() {
            found.ready[at] = keys.read(sql, query, at).await?;
            for (key, event) in &leases {
                keys.include(key.clone(), *event);
            }
        }
        Ok(Some(found))
    }
}

impl Keys {
    fn include(&mut self, key: Arc<str>, event: EventId) {
        if let Self::Few(starts) = self {
            let start = starts.entry(key).or_insert(event);
            *start = event.min(*start);
        }
    }

    /// `at` is the index of their state in [`READY_STATES`].
    async fn read(&mut self, sql: &mut Sql, query: DueQuery<'_>, at: usize) -> Result<Ready> {
        let (state, last_key) = (READY_STATES[at], &query.last_keys[at]);
        match self {
            Self::Few(starts) => read_shares(sql, query, state, last_key, starts).await,
            Self::Many => next_turns(sql, query, state, last_key).await,
        }
    }
}

async fn survey(sql: &mut Sql, target: &str, state: &str) -> Result<Keys> {
    let mut starts = Starts::new();
    let mut on_row = |mut row: Row| {
        starts.insert(row.take()?, row.take()?);
        Ok(())
    };
    let values = params![target, state, MOST_KEYS + 1];
    sql.query_recurring(FIRST_OF_EACH_KEY, &values, &mut on_row)
        .await?;
    Ok(match starts.len() <= MOST_KEYS {
        true => Keys::Few(starts),
        false => Keys::Many,
    })
}

/// The first leased event of each key, among the leases that end at `from` or later. It then moves `from` on.
async fn first_leases(
    sql: &mut Sql,
    query: DueQuery<'_>,
    duration: Duration,
    from: &mut Timestamp,
) -> Result<Vec<(Arc<str>, EventId)>> {
    let values = params![query.target, *from];
    *from = query.now + duration;
    let mut leases = Vec::new();
    let mut on_row = |mut row: Row| {
        leases.push((row.take()?, row.take()?));
        *from = row.take::<Timestamp>()?.min(*from);
        Ok(())
    };
    sql.query_recurring(FIRST_LEASES, &values, &mut on_row)
        .await?;
    Ok(leases)
}

/// Returns the last id that an event has taken.
async fn add_new_events(
    sql: &mut Sql,
    target: &str,
    after: Option<EventId>,
    keys: &mut [Keys; 2],
) -> Result<Option<EventId>> {
    let mut last_id = None;
    let mut on_row = |mut row: Row| {
        let (state, key, event): (&str, _, EventId) = (row.take()?, row.take()?, row.take()?);
        if let Some(at) = READY_STATES.iter().position(|&ready| ready == state) {
            keys[at].include(key, event);
        } else if state.is_empty() {
            last_id = Some(event);
        }
        Ok(())
    };
    let values = params![target, after, MOST_NEW_EVENTS];
    sql.query_recurring(NEW_EVENTS, &values, &mut on_row)
        .await?;
    Ok(last_id)
}

/// Reads an equal share from each of the next keys. If that is too little because some keys give nothing, it shares again
/// without them. It forgets the keys that have no delivery left.
async fn read_shares(
    sql: &mut Sql,
    query: DueQuery<'_>,
    state: &str,
    last_key: &str,
    starts: &mut Starts,
) -> Result<Ready> {
    let in_lane = format!("{{{}}}", id_list(query.lane_or_none()));
    // The lane has all the deliveries of these keys.
    let mut taken = BTreeSet::<String>::new();
    while starts.len() > taken.len() {
        let later = starts.range::<str, _>((Bound::Excluded(last_key), Bound::Unbounded));
        let earlier = starts.range::<str, _>((Bound::Unbounded, Bound::Included(last_key)));
        let next: BTreeMap<_, _> = (later.chain(earlier))
            .filter(|(key, _)| !taken.contains(&***key))
            .take(query.rows())
            .map(|(key, start)| (key.to_string(), start.0))
            .collect();
        let share = query.count.div_ceil(next.len());
        let open_keys = starts.len() - taken.len();
        for key in next.keys() {
            starts.remove(key.as_str());
        }

        let mut ready = Ready::default();
        let mut on_row = |mut row: Row| {
            let key: &str = row.take()?;
            starts.insert(key.into(), row.take()?);
            match (row.take()?, row.take()?) {
                (Some(event), Some(size)) => ready.push(key, Candidate { event, size }),
                _ => drop(taken.insert(key.into())),
            }
            Ok(())
        };
        let json = serde_json::json!(next).to_string();
        let values = params![query.target, state, &json, &in_lane, share];
        sql.query_recurring(SHARES, &values, &mut on_row).await?;
        if starts.len() - taken.len() == open_keys || ready.len() >= query.count {
            ready.has_more = next.len() < open_keys || ready.largest_share() == share;
            return Ok(ready);
        }
    }
    Ok(Ready::default())
}
