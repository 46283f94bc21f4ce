//! Clears the bytes of erased rows out of SQLite's files.
//!
//! The writer overwrites what it deletes within a page, and an erased body is overwritten where it lies. Old bytes
//! can then remain in three places: in the unused part of a page from which SQLite once moved a row, in free
//! pages, and in the write-ahead log. There is a step for each. The writer runs one step at a time between
//! commits, so that events are still acknowledged meanwhile.

use super::writer::Writer;
use crate::store::error::Result;

/// Rebuilding stops every write and holds a copy in memory, so it is done only while that takes a moment.
const LARGEST_REBUILT: u64 = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scrub {
    Rebuild,
    DropFreePages,
    EmptyLog,
}

impl Scrub {
    /// Returns the step to run next.
    pub(super) fn run(self, writer: &mut Writer) -> Result<Option<Self>> {
        let size = writer.measured()?;
        Ok(match self {
            Self::Rebuild => {
                if size.file <= LARGEST_REBUILT && !writer.driver.space.is_short() {
                    writer.rebuild()?;
                }
                Some(Self::DropFreePages)
            }
            Self::DropFreePages if size.free > 0 => {
                writer.vacuum_step()?;
                Some(Self::DropFreePages)
            }
            Self::DropFreePages | Self::EmptyLog => {
                writer.truncate_log()?;
                (writer.measured()?.wal > 0).then_some(Self::EmptyLog)
            }
        })
    }
}
