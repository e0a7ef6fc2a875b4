//! Reduces stored values in their given order, with memory in proportion to one value's size.
//!
//! Small values are read whole, many at a time. Large ones are read side by side, a chunk of each.

mod large;
mod numbers;
mod shape;
mod totals;

use redpoll_aggregate::fold::Fold;
use redpoll_tensor::Value;

use crate::{Entry, Result, Space};
pub(crate) use shape::arranged_like;
pub(crate) use totals::Reduction;
use totals::Totals;

/// Up to this size, a value's totals take no more than 16 MiB.
const SMALL: usize = 1 << 20;

impl Reduction<'_> {
    /// The result, and the entries that went into it: those of `entries` that are still there.
    pub(crate) fn run(&self, space: &Space, entries: &[Entry]) -> Result<(Value, Vec<Entry>)> {
        if entries.first().is_some_and(|first| first.size > SMALL) {
            let keys: Vec<_> = entries.iter().map(|entry| entry.key.as_str()).collect();
            return space.read(&keys, |reader| {
                Ok((large::reduce(self, reader)?, reader.entries().to_vec()))
            });
        }
        let (mut totals, mut folds, mut used) = (None::<Totals>, Vec::new(), Vec::new());
        space.for_each(entries, |entry, value| {
            let totals = match &mut totals {
                Some(totals) => totals,
                None => {
                    let totals = totals.insert(Totals::new(self, &entry.key, &value)?);
                    for (array, spec) in totals.shape.specs().enumerate() {
                        folds.push(Fold::default());
                        totals.start(&mut folds[array], array, 0..spec.elements())?;
                    }
                    totals
                }
            };
            for (fold, data) in folds.iter_mut().zip(totals.add(self, &entry.key, &value)?) {
                fold.add(0, data.view(0..data.len(), &mut Vec::new())?);
            }
            used.push(entry);
            Ok(())
        })?;
        let Some(totals) = totals else { return Ok((self.without_values()?, used)) };
        let arrays =
            totals.shape.specs().zip(&mut folds).enumerate().map(|(array, (spec, fold))| {
                let mut bytes = vec![0; spec.bytes()];
                totals.finish(fold, array, &mut bytes).map(|()| bytes.into())
            });
        let arrays = arrays.collect::<Result<_>>()?;
        Ok((totals.into_value(arrays)?, used))
    }
}
