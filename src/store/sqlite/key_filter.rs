//! A Bloom filter of the hashes in `keys`. It spares most new webhook ids a read of that table, which would cost a page each.
//!
//! Its size is fixed, so it helps less as the table grows, and hardly at all beyond ten million keys. Each word covers one
//! range of hashes, so a sweep can build the filter a slice at a time, and startup need not read the table.

use std::ops::RangeInclusive;

use super::connection::SqliteConnection;
use crate::store::error::Result;
use crate::store::sql::params;

/// A release build has 1 MiB of words. A debug build has few, so that the tests fill them.
const INDEX_BITS: u32 = if cfg!(debug_assertions) { 6 } else { 17 };
/// A word with this many keys rules out almost nothing, so a slice that has more for each word is not read to its end.
const MOST_KEYS_PER_WORD: usize = 64;

#[derive(Default)]
pub struct KeyFilter {
    /// It is empty until the first sweep. A word that has yet to be built has every bit set.
    words: Vec<u64>,
}

fn word_of(hash: i64) -> usize {
    (hash.abs_diff(i64::MIN) >> (64 - INDEX_BITS)) as usize
}

fn bits_of(hash: i64) -> u64 {
    1 << (hash & 63) | 1 << (hash >> 6 & 63)
}

/// The highest hash that shares a word with this one.
pub fn end_of_word(hash: i64) -> i64 {
    hash | (u64::MAX >> INDEX_BITS).cast_signed()
}

impl KeyFilter {
    pub fn may_have(&self, hash: i64) -> bool {
        let word = self.words.get(word_of(hash));
        word.is_none_or(|word| word & bits_of(hash) == bits_of(hash))
    }

    pub fn add(&mut self, hash: i64) {
        if let Some(word) = self.words.get_mut(word_of(hash)) {
            *word |= bits_of(hash);
        }
    }

    /// Builds the words of these hashes from the table, and so forgets any deleted keys. The range must cover whole words.
    ///
    /// The transaction must not have deleted any key yet, because a rollback would bring that key back.
    pub fn build(
        &mut self,
        connection: &SqliteConnection,
        hashes: &RangeInclusive<i64>,
    ) -> Result<()> {
        let (first, last) = (word_of(*hashes.start()), word_of(*hashes.end()));
        let mut built = vec![0; last - first + 1];
        let limit = built.len() * MOST_KEYS_PER_WORD;
        let mut count = 0;
        connection.query_shared(
            "SELECT hash FROM keys WHERE hash BETWEEN $1 AND $2 LIMIT $3",
            &params![*hashes.start(), *hashes.end(), limit],
            &mut |mut row| {
                let hash = row.take()?;
                if let Some(word) = built.get_mut(word_of(hash).wrapping_sub(first)) {
                    *word |= bits_of(hash);
                }
                count += 1;
                Ok(())
            },
        )?;
        if count == limit {
            built.fill(u64::MAX);
        }
        if self.words.is_empty() {
            self.words = vec![u64::MAX; 1 << INDEX_BITS];
        }
        self.words[first..=last].copy_from_slice(&built);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_rules_out_no_stored_hash_and_most_others_until_it_is_full() {
        let connection = SqliteConnection::in_memory();
        connection
            .run("CREATE TABLE keys (hash INTEGER PRIMARY KEY)")
            .unwrap();
        let mut random = fastrand::Rng::with_seed(3);
        let mut filter = KeyFilter::default();
        for (keys_per_word, passing) in [(80, 1000..=1000), (4, 0..=50), (0, 0..=10)] {
            let mut hashes = vec![i64::MIN, -1, 0, i64::MAX];
            hashes.extend((0..keys_per_word << INDEX_BITS).map(|_| random.i64(..)));
            connection.run("DELETE FROM keys").unwrap();
            let values = hashes.iter().map(|&hash| params![hash]);
            connection
                .execute_each("INSERT INTO keys VALUES (?)", values)
                .unwrap();
            for hash in hashes.clone() {
                filter.add(hash);
            }
            let middle = end_of_word(random.i64(i64::MIN / 2..i64::MAX / 2));
            for slice in [i64::MIN..=middle, middle + 1..=i64::MAX] {
                filter.build(&connection, &slice).unwrap();
                assert!(hashes.iter().all(|&hash| filter.may_have(hash)));
            }
            let passed = (0..1000)
                .filter(|_| filter.may_have(random.i64(..)))
                .count();
            assert!(passing.contains(&passed), "{keys_per_word}: {passed}");
        }
    }
}
