//! Takes items from the start of a list, up to a size.

/// How many items it takes to reach `limit`. They exceed it by less than the last one.
pub fn count_within(limit: usize, sizes: impl IntoIterator<Item = usize>) -> usize {
    let mut total = 0;
    let starts_within = |size: &usize| {
        let before = total;
        total += size;
        before < limit
    };
    sizes.into_iter().take_while(starts_within).count()
}

/// How many items fit into `limit` as a list, with a comma between each two. The first always does.
pub fn count_in_list(limit: usize, sizes: &[usize]) -> usize {
    // An item fits if one more could start after it.
    let with_commas = sizes.iter().map(|size| size + 1).chain([0]);
    (count_within(limit.saturating_add(2), with_commas) - 1).max(sizes.len().min(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_are_taken_up_to_the_limit() {
        assert_eq!(
            [0, 1, 4, 5, 99].map(|limit| count_within(limit, [4, 4, 4])),
            [0, 1, 1, 2, 3]
        );
        assert_eq!(
            [0, 8, 9, 13, 14].map(|limit| count_in_list(limit, &[4, 4, 4])),
            [1, 1, 2, 2, 3]
        );
        assert_eq!(count_in_list(9, &[]), 0);
    }
}
