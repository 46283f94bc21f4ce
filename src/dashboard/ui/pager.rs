//! The links under a list that lead to its other pages.

use serde::{Deserialize, Serialize};

use super::page::link;
use crate::ops::requests::PageQuery;

/// Further back than this, "Newer" leads to the first page, so that a URL does not grow without limit.
const MAX_TRAIL: usize = 40;

/// Each link is absent if there is no such page.
#[derive(Default)]
pub struct Pager {
    pub newest: Option<String>,
    pub newer: Option<String>,
    pub older: Option<String>,
}

/// The position in a list that can only be read from its newest end.
#[derive(Default, Deserialize, Serialize)]
pub struct Position {
    limit: Option<usize>,
    cursor: Option<String>,
    /// The cursors of the pages that came before this one, joined by commas.
    trail: Option<String>,
}

impl Position {
    pub fn query(&self) -> PageQuery {
        PageQuery {
            limit: self.limit,
            cursor: self.cursor.clone(),
        }
    }

    pub fn pager(&self, path: &str, next_cursor: Option<String>) -> Pager {
        let page = |cursors: &[&str]| {
            let (cursor, trail) = cursors.split_last().unzip();
            let trail =
                trail.map(|cursors| cursors[cursors.len().saturating_sub(MAX_TRAIL)..].join(","));
            let position = Self {
                limit: self.limit,
                cursor: cursor.map(|&cursor| cursor.into()),
                trail: trail.filter(|trail| !trail.is_empty()),
            };
            link(path, position)
        };
        let trail: Vec<_> = self
            .trail
            .iter()
            .flat_map(|trail| trail.split(','))
            .collect();
        let visited = [&trail[..], self.cursor.as_deref().as_slice()].concat();
        Pager {
            newest: self.cursor.as_ref().map(|_| page(&[])),
            newer: self.cursor.as_ref().map(|_| page(&trail)),
            older: next_cursor.map(|next| page(&[&visited[..], &[&next]].concat())),
        }
    }
}
