//! Batcher's odd-even merge sort. Its comparisons don't depend on the data, so one instruction
//! makes the same comparison in many columns.

use std::ops::Range;

/// Past this many rows, sorting each column by itself is as quick and needs no table.
const MAX_ROWS: usize = 4096;

pub(crate) struct Network {
    /// The rows to compare and exchange, the lower first. `None` if there are too many rows.
    pub(super) pairs: Option<Vec<(u16, u16)>>,
    /// The ranks that come out right. Other rows are left in no useful state.
    pub(crate) wanted: Range<usize>,
}

impl Network {
    pub(crate) fn new(rows: usize, wanted: Range<usize>) -> Self {
        if rows > MAX_ROWS {
            return Self { pairs: None, wanted };
        }
        let mut pairs = Vec::new();
        sort(0, rows.next_power_of_two(), &mut pairs);
        // The missing rows would hold the greatest values, and never move.
        pairs.retain(|(_, high)| high < &rows);
        let mut needed: Vec<_> = (0..rows).map(|row| wanted.contains(&row)).collect();
        let mut kept = Vec::new();
        for (low, high) in pairs.into_iter().rev() {
            if needed[low] || needed[high] {
                (needed[low], needed[high]) = (true, true);
                kept.push((low as u16, high as u16));
            }
        }
        kept.reverse();
        Self { pairs: Some(kept), wanted }
    }
}

// Depth first, so that small sorts end while their rows are in the cache.
fn sort(start: usize, len: usize, pairs: &mut Vec<(usize, usize)>) {
    if len > 1 {
        sort(start, len / 2, pairs);
        sort(start + len / 2, len / 2, pairs);
        merge(start, len, 1, pairs);
    }
}

fn merge(start: usize, len: usize, step: usize, pairs: &mut Vec<(usize, usize)>) {
    if 2 * step >= len {
        return pairs.push((start, start + step));
    }
    merge(start, len, 2 * step, pairs);
    merge(start + step, len, 2 * step, pairs);
    let lows = (start + step..start + len - step).step_by(2 * step);
    pairs.extend(lows.map(|low| (low, low + step)));
}
