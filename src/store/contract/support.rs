//! An open store of either kind on a clock that the test moves, and short ways to call it.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::postgres::Postgres;
use crate::model::{
    Attempt, Completion, Delivery, Event, EventId, GiveUp, NewEvent, RetryState, State, Transition,
};
use crate::route::{Ordering, Route, Router};
use crate::store::admin::actions::apply::ActionResult;
use crate::store::rules::delivery::DeliveryRow;
use crate::store::{
    ActionRequest, CompletionBatch, DeliveryAction, EventFilter, FetchMode, FetchRequest, Fetched,
    Inserted, LaneLease, LaneTask, Limit, Location, PostgresSettings, SqliteSettings, Store,
};
use crate::time::{Clock, Timestamp};

pub const SOURCE: &str = "source";
pub const APP: &str = "app";
pub const HOUR: Duration = Duration::from_secs(3600);
pub const BY_AGENT: Option<Ordering> = Some(Ordering::ByAgent { gap_wait: HOUR });
pub const DEAD: Transition = Transition::Dead(GiveUp::Status);
pub const UNLIMITED: Limit = Limit {
    count: 10_000,
    bytes: usize::MAX,
};

pub struct Fixture {
    store: Store,
    pub clock: Clock,
    /// The target that events are routed to.
    pub route: Route,
    location: Location,
    _dir: Option<tempfile::TempDir>,
    pub server: Option<Postgres>,
}

impl Deref for Fixture {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

/// An event with this webhook id, and no agent.
pub fn event(id: &str) -> Event {
    Event {
        source: SOURCE.into(),
        source_kind: "omnara".into(),
        webhook_id: id.into(),
        event_type: "model_output".into(),
        verified: true,
        headers: "content-type:application/json".into(),
        body: format!(r#"{{"id":"{id}"}}"#).into(),
        ..Event::default()
    }
}

/// An event on a timeline. Its webhook id is the agent followed by the sequence, such as `a3`.
pub fn step(agent: &str, sequence: i64) -> Event {
    Event {
        agent: Some(agent.into()),
        sequence: Some(sequence),
        ..event(&format!("{agent}{sequence}"))
    }
}

pub fn names(deliveries: &[Delivery]) -> Vec<&str> {
    deliveries
        .iter()
        .map(|delivery| delivery.stored.event.webhook_id.as_str())
        .collect()
}

pub fn replay() -> DeliveryAction {
    DeliveryAction::Replay {
        new_id: false,
        to: None,
    }
}

pub fn named(ids: &[&str]) -> EventFilter {
    EventFilter {
        ids: Some(ids.iter().map(|&id| id.into()).collect()),
        ..EventFilter::default()
    }
}

impl Fixture {
    pub async fn sqlite() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self::open(
            Location::Sqlite(SqliteSettings::new(dir.path().into())),
            Some(dir),
            None,
        )
        .await
    }

    pub async fn postgres() -> Self {
        let server = Postgres::start();
        Self::open(
            Location::Postgres(PostgresSettings::new(&server.url(), None).unwrap()),
            None,
            Some(server),
        )
        .await
    }

    async fn open(
        location: Location,
        _dir: Option<tempfile::TempDir>,
        server: Option<Postgres>,
    ) -> Self {
        let clock = Clock::manual();
        let route = Route {
            target: APP.into(),
            sources: vec![SOURCE.into()],
            events: None,
            accept_unverified: true,
            reply_lease: None,
            fair_by: None,
            when: None,
            tools: None,
            ordering: None,
        };
        Self {
            store: Store::open(&location, &[], clock.clone()).await.unwrap(),
            clock,
            route,
            location,
            _dir,
            server,
        }
    }

    /// Closes the store, and opens it again with this `max_size`.
    pub async fn reopen_with_limit(mut self, max_size: u64) -> Self {
        self.store.close().await;
        self.store = Store::in_memory(self.clock.clone());
        match &mut self.location {
            Location::Sqlite(settings) => settings.max_size = Some(max_size),
            Location::Postgres(settings) => settings.max_size = Some(max_size),
        }
        self.store = Store::open(&self.location, &[], self.clock.clone())
            .await
            .unwrap();
        self
    }

    pub fn router(&self) -> Router {
        Router {
            routes: [self.route.clone()].into(),
        }
    }

    pub fn routed(&self, event: Event) -> NewEvent {
        NewEvent {
            destinations: self.router().destinations(&event, Timestamp::EPOCH),
            event: event.into(),
            ..NewEvent::default()
        }
    }

    /// Routes the events, and inserts them as one request.
    pub async fn add(&self, events: impl IntoIterator<Item = Event>) -> Vec<Inserted> {
        self.outbox
            .insert(events.into_iter().map(|event| self.routed(event)).collect())
            .await
            .unwrap()
    }

    pub async fn fetch(&self, mode: FetchMode) -> Fetched {
        let request = FetchRequest {
            mode,
            in_lane: Default::default(),
            revision: 0,
            expects_urgent: false,
        };
        self.outbox
            .fetch_due(self.route.target.clone(), request, &Default::default())
            .await
            .unwrap()
    }

    pub async fn due(&self) -> Vec<Delivery> {
        self.fetch(FetchMode::Due {
            urgent: UNLIMITED,
            other: UNLIMITED,
        })
        .await
        .deliveries
    }

    pub fn lane(&self) -> LaneLease {
        LaneLease {
            target: self.route.target.clone(),
            lease: Default::default(),
        }
    }

    pub fn completion(&self, delivery: &Delivery, transition: Transition) -> Completion {
        let now = self.clock.timestamp();
        let status = Some(if transition == Transition::Delivered {
            200
        } else {
            500
        });
        Completion::new(
            delivery,
            Attempt {
                at: now,
                status,
                answer: Some("answer".into()),
                ..Attempt::default()
            },
            transition,
            now,
        )
    }

    pub async fn finish(&self, deliveries: &[Delivery], transition: Transition) {
        let completions = deliveries
            .iter()
            .map(|delivery| self.completion(delivery, transition))
            .collect();
        self.record(completions).await;
    }

    pub async fn record(&self, completions: Vec<Completion>) {
        self.outbox
            .complete(
                self.lane(),
                Arc::new(CompletionBatch {
                    completions,
                    state: None,
                }),
            )
            .await
            .unwrap();
    }

    /// A failure that may be retried early, and is otherwise retried after `delay`.
    pub fn retry_in(&self, delay: Duration) -> Transition {
        let now = self.clock.timestamp();
        Transition::Retry(RetryState {
            failures: 1,
            retry_at: Some(now + delay),
            delayed_at: Some(now),
            ..RetryState::default()
        })
    }

    /// Delivers until nothing is due, and returns the webhook ids in the order in which they were due.
    pub async fn drain(&self) -> Vec<String> {
        let mut sent = Vec::new();
        loop {
            let due = self.due().await;
            if due.is_empty() {
                return sent;
            }
            sent.extend(names(&due).into_iter().map(String::from));
            self.finish(&due, Transition::Delivered).await;
        }
    }

    pub async fn run_task(&self, task: LaneTask) {
        let mut rest = Some(task);
        while let Some(task) = rest {
            rest = self
                .outbox
                .run_lane_task(&self.lane(), &self.route, task)
                .await
                .unwrap();
        }
    }

    pub fn request(&self, action: DeliveryAction, filter: EventFilter) -> ActionRequest {
        let within = EventId::FIRST..=EventId::LAST;
        ActionRequest {
            action,
            filter,
            router: self.router(),
            within,
            limit: usize::MAX,
            dry_run: false,
            more_follows: false,
            bulk_id: Default::default(),
            resend: true,
            died_by: None,
        }
    }

    pub async fn act(&self, action: DeliveryAction, filter: EventFilter) -> ActionResult {
        self.admin
            .apply_action(self.request(action, filter).into())
            .await
            .unwrap()
    }

    pub async fn row(&self, id: &str) -> DeliveryRow {
        let event = self.admin.event(id.into()).await.unwrap().unwrap();
        event.delivery_to(&self.route.target).unwrap().row.clone()
    }

    /// The number and the status of each attempt that is kept.
    pub async fn attempts(&self, id: &str) -> Vec<(i64, Option<u16>)> {
        let event = self.admin.event(id.into()).await.unwrap().unwrap();
        event.deliveries[0]
            .attempts
            .iter()
            .map(|row| (row.number, row.attempt.status))
            .collect()
    }

    /// The target's counters for each of [`State::ALL`], after checking them against the rows.
    pub async fn counts(&self) -> [i64; 4] {
        let counts = self
            .admin
            .overview()
            .await
            .unwrap()
            .targets
            .remove(&*self.route.target)
            .unwrap_or_default();
        let (events, _) = self
            .admin
            .events(
                EventFilter::default(),
                EventId::FIRST..=EventId::LAST,
                10_000,
                Duration::MAX,
            )
            .await
            .unwrap();
        let rows: Vec<_> = events
            .iter()
            .filter_map(|event| event.delivery_to(&self.route.target))
            .map(|delivery| &delivery.row)
            .collect();
        let in_lane = rows
            .iter()
            .filter(|row| matches!(row.state.group(), State::Pending | State::Dead));
        assert_eq!(
            counts.held_bytes,
            in_lane.map(|row| row.size as i64).sum::<i64>()
        );
        let counted = [
            counts.pending,
            counts.delivered,
            counts.dead,
            counts.canceled,
        ];
        assert_eq!(
            counted,
            State::ALL
                .map(|state| rows.iter().filter(|row| row.state.group() == state).count() as i64)
        );
        counted
    }
}

impl crate::store::admin::handle::Admin {
    /// A page of events, newest first, and the ids that are left to search.
    pub async fn events(
        &self,
        filter: EventFilter,
        within: std::ops::RangeInclusive<EventId>,
        limit: usize,
        time: Duration,
    ) -> crate::store::Result<(
        Vec<crate::store::EventRecord>,
        Option<std::ops::RangeInclusive<EventId>>,
    )> {
        let found = self
            .page(
                &filter.into(),
                within,
                crate::store::Direction::NewestFirst,
                limit,
                time,
            )
            .await?;
        Ok((self.listed_events(found.events).await?, found.rest))
    }
}
