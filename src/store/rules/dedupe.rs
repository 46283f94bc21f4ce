//! Decides which events of a batch are duplicates.
//!
//! An event is a duplicate if its webhook id, its `unique` key or its position on a timeline belongs to a
//! stored event, or to an earlier event of the same batch. So is one whose `elements` all do, and one that repeats
//! the `latest` event about its subject. Keys are scoped to a source, and the keys of
//! unverified events are kept apart, so that a forged request cannot make a real event a duplicate.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hashbrown::HashMap;

use super::gaps::Timeline;
use crate::model::{
    AgentId, DedupeKeys, Event, EventId, NONCE_KEY, NewEvent, Sameness, derived_webhook_id,
    request_line,
};
use crate::payload::Body;
use crate::time::Timestamp;

/// A webhook id, or one of an event's other dedupe keys, with its scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key<'a> {
    pub key: &'a str,
    /// The source, and the tenant after a slash if there is one.
    pub source: &'a str,
    pub verified: bool,
}

impl<'a> Key<'a> {
    pub fn new(event: &'a Event, key: &'a str) -> Self {
        Self {
            key,
            source: event.scope(),
            verified: event.verified,
        }
    }

    pub fn webhook_id(event: &'a Event) -> Self {
        Self::new(event, &event.webhook_id)
    }

    /// The keys that must be looked up in the store before this event can be judged.
    pub fn to_look_up(new: &'a NewEvent) -> impl Iterator<Item = Self> {
        let keys = [
            Some(&new.event.webhook_id),
            new.keys.unique.as_ref(),
            new.keys.superseded_by.as_ref(),
            new.keys.series.as_ref(),
            new.keys.latest.as_ref().map(|latest| &latest.subject),
            new.keys.latest.as_ref().map(|latest| &latest.body),
        ];
        keys.into_iter()
            .flatten()
            .chain(&new.keys.elements)
            .map(|key| Self::new(&new.event, key))
    }
}

/// A place on a timeline. Events of different types can share a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Position<'a> {
    pub agent: AgentId,
    pub sequence: i64,
    pub event_type: &'a str,
}

impl<'a> Position<'a> {
    pub fn of(event: &'a Event, timeline: Option<&Timeline>) -> Option<Self> {
        Some(Self {
            agent: timeline?.agent.id,
            sequence: event.sequence?,
            event_type: &event.event_type,
        })
    }
}

/// The event that first had a key.
#[derive(Clone, Debug)]
pub struct Original {
    pub id: EventId,
    pub received_at: Timestamp,
    /// Its public id, if it began in another store.
    pub moved_id: Option<String>,
}

impl Original {
    pub fn public_id(&self) -> String {
        self.moved_id
            .clone()
            .unwrap_or_else(|| self.id.to_public(self.received_at))
    }
}

/// The originals of the keys and positions that one batch mentions, and what the batch adds to them.
#[derive(Default)]
pub struct DedupeIndex<'a> {
    pub keys: HashMap<Key<'a>, Original>,
    pub positions: HashMap<Position<'a>, Original>,
    /// New keys that no other event may have. If a concurrent transaction stores one first, this fails.
    pub unique_keys: BTreeMap<Key<'a>, EventId>,
    /// New keys that may be stored already.
    pub other_keys: BTreeMap<Key<'a>, EventId>,
    /// Keys that pass to a new event from any that has them now.
    pub moved_keys: BTreeMap<Key<'a>, EventId>,
    /// How many duplicates of each event the batch has.
    pub duplicates: BTreeMap<EventId, i64>,
}

impl<'a> DedupeIndex<'a> {
    pub fn original_by_key(&self, new: &'a NewEvent, now: Timestamp) -> Option<&Original> {
        let find = |key: &'a String| self.keys.get(&Key::new(&new.event, key));
        let by_elements = || {
            let first = find(new.keys.elements.first()?)?;
            new.keys
                .elements
                .iter()
                .all(|key| find(key).is_some())
                .then_some(first)
        };
        let by_latest = || {
            let latest = new.keys.latest.as_ref()?;
            let same_body = find(&latest.body)?;
            let is_recent = now.since(same_body.received_at) <= latest.within;
            (is_recent && find(&latest.subject)?.id == same_body.id).then_some(same_body)
        };
        find(&new.event.webhook_id)
            .or_else(|| find(new.keys.unique.as_ref()?))
            .or_else(by_elements)
            .or_else(by_latest)
    }

    /// If the event is a duplicate, counts it and returns its original.
    pub fn record_duplicate(
        &mut self,
        new: &'a NewEvent,
        position: Option<Position<'a>>,
        now: Timestamp,
    ) -> Option<Original> {
        let original = self
            .original_by_key(new, now)
            .or_else(|| self.positions.get(&position?))?
            .clone();
        *self.duplicates.entry(original.id).or_default() += 1;
        // The sender may retry this webhook id with a different body, and it must be recognized then too.
        let webhook_id = Key::webhook_id(&new.event);
        self.keys.entry(webhook_id).or_insert_with(|| {
            self.other_keys.insert(webhook_id, original.id);
            original.clone()
        });
        Some(original)
    }

    /// Records the keys of an event that is not a duplicate.
    pub fn record_original(
        &mut self,
        new: &'a NewEvent,
        position: Option<Position<'a>>,
        original: &Original,
    ) {
        self.keys
            .insert(Key::webhook_id(&new.event), original.clone());
        self.positions
            .extend(position.map(|position| (position, original.clone())));
        let key = |key: &'a String| Key::new(&new.event, key);
        let unique = new.keys.unique.iter().map(key).map(|key| (key, true));
        let others = new.keys.also.iter().chain(&new.keys.elements).map(key);
        for (key, is_unique) in unique.chain(others.map(|key| (key, false))) {
            self.keys.entry(key).or_insert_with(|| original.clone());
            let list = if is_unique {
                &mut self.unique_keys
            } else {
                &mut self.other_keys
            };
            list.entry(key).or_insert(original.id);
        }
        let latest = new
            .keys
            .latest
            .iter()
            .flat_map(|latest| [&latest.subject, &latest.body]);
        for key in latest.map(key) {
            self.keys.insert(key, original.clone());
            self.moved_keys.insert(key, original.id);
        }
    }

    /// When the first event of this one's series was received. If there is none, this event becomes the first.
    pub fn join_series(&mut self, new: &'a NewEvent, original: &Original) -> Option<Timestamp> {
        let key = Key::new(&new.event, new.keys.series.as_ref()?);
        let first = self.keys.entry(key).or_insert_with(|| {
            self.other_keys.insert(key, original.id);
            original.clone()
        });
        Some(first.received_at)
    }

    /// When the event that supersedes this one was received, if it has been.
    pub fn superseded_at(&self, new: &'a NewEvent) -> Option<Timestamp> {
        let key = Key::new(&new.event, new.keys.superseded_by.as_ref()?);
        self.keys.get(&key).map(|successor| successor.received_at)
    }
}

fn parts(sameness: &Sameness, body: Body) -> Option<BTreeSet<String>> {
    let document = body.decode().ok().filter(|document| !document.is_lossy)?;
    sameness.parts(&document.text)
}

/// Whether an event is a retry of the one that has its webhook id and this other body.
pub fn is_retry_of(new: &NewEvent, original: Body) -> bool {
    let sameness = &new.keys.sameness;
    let both = parts(sameness, new.event.encoded_body()).zip(parts(sameness, original));
    both.is_some_and(|(new, original)| new.is_subset(&original))
}

/// A copy of an event whose webhook id belongs to another event. Its id depends only on that id and the body, and its
/// `unique` key only on what a retry keeps, so a retry of this event is recognized too.
pub fn with_own_id(new: &NewEvent) -> NewEvent {
    let mut copy = new.clone();
    let reused = &new.event.webhook_id;
    Arc::make_mut(&mut copy.event).webhook_id = id_from_body(reused, &new.event);
    let has_nonce = new
        .keys
        .unique
        .as_ref()
        .is_some_and(|key| key.starts_with(NONCE_KEY));
    if let Some(parts) = parts(&new.keys.sameness, new.event.encoded_body()).filter(|_| !has_nonce)
    {
        let parts: String = parts.into_iter().collect();
        copy.keys.unique = Some(format!(
            "{reused}\n{}",
            derived_webhook_id(parts.as_bytes())
        ));
    }
    copy
}

/// What is stored of a duplicate whose body differs from its original's. It has no place on a timeline, and an id
/// of its own, so that the same body is stored only once and a receiver does not drop its replay.
pub fn to_keep(duplicate: &NewEvent, original: &str) -> NewEvent {
    let event = Event {
        webhook_id: id_from_body(original, &duplicate.event),
        sequence: None,
        ..Event::clone(&duplicate.event)
    };
    NewEvent {
        keys: DedupeKeys {
            unique: duplicate
                .keys
                .unique
                .clone()
                .filter(|key| key.starts_with(NONCE_KEY)),
            ..DedupeKeys::default()
        },
        event: event.into(),
        compressed_body: duplicate.compressed_body.clone(),
        ..NewEvent::default()
    }
}

fn id_from_body(scope: &str, event: &Event) -> String {
    let line = request_line(&event.headers).unwrap_or_default();
    derived_webhook_id(format!("{scope}\n{}{line}", derived_webhook_id(&event.body)).as_bytes())
}
