//! Which targets take an event.

use std::cell::LazyCell;
use std::sync::Arc;

use crate::clock::Millis;
use crate::event::{Destination, Event, text};
use crate::template::{Fields, Filter};

/// What one target takes.
#[derive(Clone, Debug)]
pub struct Route {
    pub target: Arc<str>,
    pub sources: Vec<String>,
    /// `None` takes every type.
    pub events: Option<Vec<String>>,
    pub accept_unverified: bool,
    pub when: Option<Filter>,
    /// Set when the target takes each agent's timeline in order.
    pub order_wait: Option<Millis>,
}

impl Route {
    pub fn trusts(&self, verified: bool) -> bool {
        verified || self.accept_unverified
    }

    /// The setting that keeps the event from this target, `when` apart.
    pub fn objection(&self, event: &Event) -> Option<&'static str> {
        if !self.sources.iter().any(|source| **source == *event.source) {
            Some("sources")
        } else if self.events.as_ref().is_some_and(|types| !types.contains(&event.event_type)) {
            Some("events")
        } else if !self.trusts(event.verified) {
            Some("accept_unverified")
        } else {
            None
        }
    }

    pub fn destination(&self) -> Destination {
        Destination { target: self.target.clone(), order_wait: self.order_wait, failure: None }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Router {
    pub routes: Vec<Route>,
}

impl Router {
    pub fn route_to(&self, target: &str) -> Option<&Route> {
        self.routes.iter().find(|route| *route.target == *target)
    }

    pub fn destinations(&self, event: &Event) -> Vec<Destination> {
        let fields = LazyCell::new(|| Fields::of(&event.body, event.content_type()));
        let judge = |route: &Route| {
            let verdict = route.when.as_ref().map_or(Ok(true), |when| when.passes(fields.as_ref()?));
            match verdict {
                Ok(passes) => passes.then(|| route.destination()),
                Err(cause) => {
                    let failure = Some(text::line(&format!("the `when` filter failed: {cause}"), 300));
                    Some(Destination { failure, ..route.destination() })
                }
            }
        };
        self.routes.iter().filter(|route| route.objection(event).is_none()).filter_map(judge).collect()
    }
}
