//! Decides which targets take an event, and how each of them orders it.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use sha2::{Digest, Sha256};

use crate::model::{
    Destination, Event, LiveDelivery, NewEvent, Order, OrderKey, OrderRule, TOOL_CALL_UPDATE,
    UNKNOWN_TYPE,
};
use crate::omnara::ready_call::{ReadyCall, ServedTools};
use crate::source::Source;
use crate::template::{self, Fields, Filter, KeyExpression};
use crate::text;
use crate::time::{Timestamp, millis};
use crate::wildcard::matches_wildcard;

/// Reading a body can take several times its size in memory, so only one body larger than this is parsed at a time.
const LARGE_BODY: usize = 256 << 10;
const MAX_TOOL_CHARACTERS: usize = 100;

/// Which events one target takes.
#[derive(Clone, Debug)]
pub struct Route {
    pub target: Arc<str>,
    pub sources: Vec<String>,
    /// Patterns in which `*` is a wildcard. `None` takes every type.
    pub events: Option<Vec<String>>,
    pub accept_unverified: bool,
    pub when: Option<Filter>,
    /// If this is set, the target takes only the ready calls of these tools.
    pub tools: Option<ServedTools>,
    pub ordering: Option<Ordering>,
    /// Without it, events take turns by their source and tenant.
    pub fair_by: Option<KeyExpression>,
    /// It is set if the target gives live replies, to how long one of its requests can take.
    pub reply_lease: Option<Duration>,
}

#[derive(Clone, Debug)]
pub enum Ordering {
    ByAgent {
        gap_wait: Duration,
    },
    ByExpression {
        rule: OrderRule,
        value: KeyExpression,
    },
}

#[cfg(test)]
impl Ordering {
    pub fn by_expression(expression: &str) -> Result<Self, template::Error> {
        Ok(Self::ByExpression {
            rule: OrderRule::of_expression(expression),
            value: KeyExpression::new(expression)?,
        })
    }
}

/// Why a route cannot tell whether it takes an event, or in which order.
#[derive(Debug, thiserror::Error)]
enum Undecided {
    #[error("`events` needs the event's type, but {0}")]
    NoType(String),
    #[error("the `when` filter failed: {0}")]
    When(template::Error),
    #[error("`order_by` failed: {0}")]
    OrderBy(template::Error),
}

/// An event that is being routed. All the routes share it, so that its body is parsed at most once.
struct Candidate<'a> {
    event: &'a Event,
    received_at: Timestamp,
    fields: OnceCell<(Fields, Option<MutexGuard<'static, ()>>)>,
}

impl<'a> Candidate<'a> {
    fn new(event: &'a Event, received_at: Timestamp) -> Self {
        Self {
            event,
            received_at,
            fields: OnceCell::new(),
        }
    }

    fn fields(&self) -> &Fields {
        static ONE_LARGE_BODY: Mutex<()> = Mutex::new(());
        let (fields, _lock) = self.fields.get_or_init(|| {
            let lock = (self.event.body.len() > LARGE_BODY).then(|| ONE_LARGE_BODY.lock());
            (Fields::new(self.event, None, self.received_at), lock)
        });
        fields
    }

    /// Why the event has no type, if the reason is that its body cannot be read.
    fn type_error(&self) -> Option<String> {
        (self.event.event_type == UNKNOWN_TYPE)
            .then(|| self.fields().body_error().map(ToString::to_string))?
    }
}

impl Route {
    pub fn trusts(&self, verified: bool) -> bool {
        verified || self.accept_unverified
    }

    /// The name of the setting that keeps the event from this target, other than `when`.
    pub fn excluded_by(&self, event: &Event) -> Option<&'static str> {
        if !self.takes_source(&event.source) {
            Some("sources")
        } else if !self.takes_type(event) {
            Some("events")
        } else if !self.takes_call(event) {
            Some("tools")
        } else if !self.trusts(event.verified) {
            Some("accept_unverified")
        } else {
            None
        }
    }

    pub fn takes_source(&self, source: &str) -> bool {
        self.sources.iter().any(|taken| taken == source)
    }

    fn takes_type(&self, event: &Event) -> bool {
        let matches = |pattern: &String| event.types().any(|name| matches_wildcard(pattern, name));
        self.events
            .as_ref()
            .is_none_or(|patterns| patterns.iter().any(matches))
    }

    fn takes_call(&self, event: &Event) -> bool {
        self.tools
            .as_ref()
            .is_none_or(|tools| tools.may_serve(event))
    }

    pub fn shares_tools_with(&self, other: &Self) -> bool {
        self.tools
            .as_ref()
            .zip(other.tools.as_ref())
            .is_some_and(|(own, others)| own.overlaps(others))
            && self.sources.iter().any(|source| other.takes_source(source))
    }

    pub fn order_rule(&self) -> Option<OrderRule> {
        self.ordering.as_ref().map(|ordering| match *ordering {
            // The rule is compared with stored copies of it, which have whole milliseconds.
            Ordering::ByAgent { gap_wait } => OrderRule::Agent {
                gap_wait: Duration::from_millis(millis(gap_wait).unsigned_abs()),
            },
            Ordering::ByExpression { rule, .. } => rule,
        })
    }

    pub fn orders_by_body(&self) -> bool {
        matches!(self.ordering, Some(Ordering::ByExpression { .. }))
    }

    pub fn reads_body(&self) -> bool {
        self.when.is_some() || self.orders_by_body()
    }

    fn is_quick(&self, body_bytes: usize) -> bool {
        let orders_quickly = match &self.ordering {
            Some(Ordering::ByExpression { value, .. }) => value.is_quick(body_bytes),
            _ => true,
        };
        orders_quickly
            && self
                .fair_by
                .as_ref()
                .is_none_or(|value| value.is_quick(body_bytes))
            && self
                .when
                .as_ref()
                .is_none_or(|filter| filter.is_quick(body_bytes))
    }

    /// Applies `events` and `when` to an event that is being replayed. `sources` is not applied, so that the
    /// events of a source that has been removed from the config can still be replayed.
    pub fn filtered(&self, event: &Event, received_at: Timestamp) -> Option<Destination> {
        self.apply_filters(&Candidate::new(event, received_at))
    }

    /// The destination for an event that this target must take, whatever its filters say. The event is not
    /// ordered if `order_by` fails on it.
    pub fn unfiltered(&self, event: &Event, received_at: Timestamp) -> Destination {
        let key = self.order_key(&Candidate::new(event, received_at));
        self.destination(key.unwrap_or_default())
    }

    /// An event that cannot be judged gets a dead delivery, because skipping it would lose it without notice,
    /// and sending it could break the order or reach a target that must not have it.
    fn apply_filters(&self, candidate: &Candidate) -> Option<Destination> {
        self.evaluate(candidate).unwrap_or_else(|error| {
            Some(Destination {
                filter_error: Some(text::line(&error.to_string(), 300)),
                ..self.destination(None)
            })
        })
    }

    fn evaluate(&self, candidate: &Candidate) -> Result<Option<Destination>, Undecided> {
        if !self.takes_call(candidate.event) {
            return Ok(None);
        }
        if !self.takes_type(candidate.event) {
            return candidate
                .type_error()
                .map_or(Ok(None), |cause| Err(Undecided::NoType(cause)));
        }
        if let Some(when) = &self.when {
            let passes = when.passes(candidate.fields()).map_err(Undecided::When)?;
            if !passes {
                return Ok(None);
            }
        }
        let key = self.order_key(candidate).map_err(Undecided::OrderBy)?;
        Ok(Some(Destination {
            fair_key: self.fair_key(candidate),
            ..self.destination(key)
        }))
    }

    /// Fairness decides only how soon an event is sent, so one on which `fair_by` fails just takes its source's turn.
    fn fair_key(&self, candidate: &Candidate) -> Arc<str> {
        match self
            .fair_by
            .as_ref()
            .and_then(|expression| expression.key(candidate.fields()).ok()?)
        {
            // The value may be personal, and an erase does not look here.
            Some(value) => {
                hex::encode(&Sha256::digest(within_tenant(candidate.event, value))[..6]).into()
            }
            None => candidate.event.scope().clone(),
        }
    }

    fn order_key(&self, candidate: &Candidate) -> Result<Option<OrderKey>, template::Error> {
        let Some(Ordering::ByExpression { value, .. }) = &self.ordering else {
            return Ok(None);
        };
        let value = value.key(candidate.fields())?;
        Ok(value.map(|value| OrderKey::of_value(&within_tenant(candidate.event, value))))
    }

    fn destination(&self, key: Option<OrderKey>) -> Destination {
        Destination {
            target: self.target.clone(),
            order: self.order_rule().map(|rule| Order { rule, key }),
            filter_error: None,
            answers_call: self.tools.is_some(),
            live: None,
            fair_key: Arc::default(),
        }
    }
}

/// Tenants use the same order numbers, and one must not wait for another's retries or share its turn.
fn within_tenant(event: &Event, key: String) -> String {
    match &event.tenant {
        Some(tenant) => format!("{}\0{key}", tenant.name()),
        None => key,
    }
}

#[derive(Clone, Debug, Default)]
pub struct Router {
    pub routes: Arc<[Route]>,
}

impl Router {
    pub fn route_to(&self, target: &str) -> Option<&Route> {
        self.routes.iter().find(|route| *route.target == *target)
    }

    pub fn runs_tools(&self, target: &str) -> bool {
        self.route_to(target)
            .is_some_and(|route| route.tools.is_some())
    }

    /// Whether routing an event with an uncompressed body of this size evaluates no expression that may take a while.
    pub fn is_quick(&self, source: &str, body_bytes: usize) -> bool {
        self.routes
            .iter()
            .all(|route| route.is_quick(body_bytes) || !route.takes_source(source))
    }

    pub fn route(&self, new: &mut NewEvent, received_at: Timestamp) {
        new.destinations = self.destinations(&new.event, received_at);
        new.unserved_tool = self.unserved_tool(&new.event, &new.destinations);
    }

    /// Marks the first of a routed event's deliveries whose target can answer its sender. Returns the mark.
    pub fn mark_live<'a>(
        &self,
        new: &'a mut NewEvent,
        source: &Source,
        expires_at: Option<Timestamp>,
    ) -> Option<(Arc<str>, &'a mut LiveDelivery)> {
        new.destinations.iter_mut().find_map(|destination| {
            let target = destination.target.clone();
            let lease = self
                .route_to(&target)?
                .reply_lease
                .filter(|_| source.may_take_replies_from(&target))?;
            Some((
                target,
                destination.live.insert(LiveDelivery {
                    lease: Some(lease),
                    expires_at,
                }),
            ))
        })
    }

    /// An ordinary target may run a call and post its result. Beside a tools target, only one that asks for the
    /// updates of calls by name is taken to do so.
    fn unserved_tool(&self, event: &Event, destinations: &[Destination]) -> Option<String> {
        if !event.urgent || !event.verified {
            return None;
        }
        let has_tools_target = self
            .routes
            .iter()
            .any(|route| route.tools.is_some() && route.takes_source(&event.source));
        let serves = |route: &Route| {
            route.tools.is_some()
                || !has_tools_target
                || route
                    .events
                    .iter()
                    .flatten()
                    .any(|name| name == TOOL_CALL_UPDATE)
        };
        if destinations
            .iter()
            .filter_map(|destination| self.route_to(&destination.target))
            .any(serves)
        {
            return None;
        }
        ReadyCall::of(event)?
            .name
            .map(|name| text::line(&name, MAX_TOOL_CHARACTERS))
    }

    pub fn destinations(&self, event: &Event, received_at: Timestamp) -> Vec<Destination> {
        let candidate = Candidate::new(event, received_at);
        let mut destinations = Vec::with_capacity(1);
        let mut running_the_call = Vec::<&Route>::new();
        for route in self.routes.iter() {
            let is_offered = route.takes_source(&event.source) && route.trusts(event.verified);
            let Some(mut destination) = is_offered
                .then(|| route.apply_filters(&candidate))
                .flatten()
            else {
                continue;
            };
            if route.tools.is_some() && destination.filter_error.is_none() {
                match running_the_call
                    .iter()
                    .find(|other| route.shares_tools_with(other))
                {
                    Some(other) => {
                        destination.filter_error = Some(format!(
                            "target \"{}\" runs this call, because its `when` passes it too: make the two filters exclude each other",
                            other.target
                        ))
                    }
                    None => running_the_call.push(route),
                }
            }
            destinations.push(destination);
        }
        // A target whose filter failed tells the agent so only if no other target answers the call.
        let mut is_answered = !running_the_call.is_empty();
        for failed in destinations
            .iter_mut()
            .filter(|destination| destination.filter_error.is_some())
        {
            failed.answers_call &= !is_answered;
            is_answered |= failed.answers_call;
        }
        destinations
    }
}
