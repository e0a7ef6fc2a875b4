//! Estimates the bytes that a result holds.
//!
//! The estimate only guides the order, so it must be quick.

/// The bytes of an object without its contents.
const OBJECT: usize = 32;
/// The bytes of one cell of a table.
const CELL: usize = 8;
/// This many of a container's items stand for all, down to this depth.
const SAMPLE: usize = 8;
const DEPTH: usize = 3;

/// What a value of type `V` holds.
pub enum ValueContents<V> {
    /// This many bytes.
    Bytes(usize),
    /// This many cells of a table.
    Cells(usize),
    /// This many items, and the first few of them. Without those, the items count as empty.
    Items(usize, Vec<V>),
}

impl<V> ValueContents<V> {
    /// The contents of a container of `items`, of which `sample` are to be measured.
    pub fn sampled(items: impl ExactSizeIterator<Item = V>, sample: usize) -> Self {
        // The sample is copied out, since measuring an item may run code that changes the
        // container.
        Self::Items(items.len(), items.take(sample).collect())
    }
}

/// About how many bytes `value` holds. `inspect` gets a value, and how many of its items to sample.
pub fn estimate_size<V, E>(
    value: &V,
    inspect: impl Fn(&V, usize) -> Result<ValueContents<V>, E>,
) -> Result<usize, E> {
    size_within(value, DEPTH, &inspect)
}

fn size_within<V, E>(
    value: &V,
    depth: usize,
    inspect: &impl Fn(&V, usize) -> Result<ValueContents<V>, E>,
) -> Result<usize, E> {
    let contents = match inspect(value, if depth == 0 { 0 } else { SAMPLE })? {
        ValueContents::Bytes(bytes) => bytes,
        ValueContents::Cells(cells) => cells.saturating_mul(CELL),
        ValueContents::Items(count, sample) if sample.is_empty() => count.saturating_mul(OBJECT),
        ValueContents::Items(count, sample) => {
            let mut bytes = 0_usize;
            for item in &sample {
                bytes = bytes.saturating_add(size_within(item, depth - 1, inspect)?);
            }
            (bytes / sample.len()).saturating_mul(count)
        }
    };
    Ok(contents.saturating_add(OBJECT))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size of `levels` nested lists, each of 100 items, around `bytes` bytes.
    fn nested(levels: usize, bytes: usize) -> usize {
        let inspect = |levels: &usize, sample| {
            Ok::<_, ()>(match levels.checked_sub(1) {
                Some(inner) => ValueContents::sampled([inner; 100].into_iter(), sample),
                None => ValueContents::Bytes(bytes),
            })
        };
        estimate_size(&levels, inspect).unwrap()
    }

    #[test]
    fn a_sample_stands_for_all_items_down_to_the_depth_limit() {
        assert_eq!(nested(1, 1000), OBJECT + 100 * (OBJECT + 1000));
        assert!(nested(DEPTH, 1000) > nested(DEPTH, 0));
        assert_eq!(nested(DEPTH + 1, 1000), nested(usize::MAX, 0));
        assert_eq!(nested(2, usize::MAX), usize::MAX);
    }
}
