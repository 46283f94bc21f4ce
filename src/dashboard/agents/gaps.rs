//! The page that lists the ranges missing from agents' timelines, and dismisses those that are lost.

use askama::Template;
use axum::extract::State;
use serde_json::json;

use crate::dashboard::ui::button::Button;
use crate::dashboard::ui::error::PageResult;
use crate::dashboard::ui::format;
use crate::dashboard::ui::page::{Layout, OpsState, agent_link, render};
use crate::dashboard::ui::pager::{Pager, Position};
use crate::dashboard::ui::params::Params;
use crate::ops::views::Gap;

#[derive(Template)]
#[template(path = "gaps.html")]
struct GapsPage {
    layout: Layout,
    gaps: Vec<Gap>,
    /// The number of gaps on all pages. It is `None` unless a source subscribes to all the timeline types,
    /// because gaps cannot be detected otherwise.
    total: Option<i64>,
    pager: Pager,
}

impl GapsPage {
    /// The focus returns to the next row, or else to the one before, since this one will be gone.
    fn dismiss_one(&self, index: &usize) -> Button {
        let gap = &self.gaps[*index];
        let neighbour = self.gaps.get(index + 1).or(self.gaps[..*index].last());
        let fragment = neighbour
            .map(|gap| format!("#gap-{}", gap.id))
            .unwrap_or_default();
        let subject = format!("{} from {}", format::line(&gap.agent), gap.from);
        let button = Button {
            id: format!("dismiss-{}", gap.id),
            ..Button::new("Dismiss", &subject, "/actions/dismiss-gaps".into())
        };
        button
            .field("request", json!({ "ids": [gap.id] }))
            .field("back", format!("{}{fragment}", self.layout.url))
    }

    fn dismiss_all(&self) -> Option<Button> {
        let lost: Vec<_> = self
            .gaps
            .iter()
            .filter(|gap| gap.lost)
            .map(|gap| &*gap.id)
            .collect();
        let label = format!("Dismiss the {} lost gaps on this page", lost.len());
        let button = Button::new(&label, "", "/actions/dismiss-gaps".into());
        (lost.len() > 1).then(|| {
            button
                .field("request", json!({ "ids": lost }))
                .field("back", &self.layout.url)
        })
    }
}

pub async fn list(
    State(ops): OpsState,
    layout: Layout,
    Params(position): Params<Position>,
) -> PageResult {
    let page = ops.gaps(&position.query()).await?;
    let sources = ops.status().await?.sources;
    Ok(render(&GapsPage {
        layout,
        gaps: page.data,
        total: sources
            .values()
            .filter_map(|source| source.gaps)
            .reduce(|a, b| a + b),
        pager: position.pager("/gaps", page.next_cursor),
    }))
}
