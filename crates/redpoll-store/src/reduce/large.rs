//! Reduces large values a window at a time: the elements in one chunk of the first value.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use redpoll_aggregate::fold::Fold;
use redpoll_aggregate::output::{Output, Unwritten};
use redpoll_aggregate::threads;
use redpoll_tensor::{Data, Value};

use super::totals::{Reduction, Totals};
use crate::Result;
use crate::chunk::STRIDE;
use crate::reader::SnapshotReader;
use crate::store::Part;

/// More threads would only wait for the store.
const MAX_THREADS: usize = 4;

/// The elements of one array that lie in a window.
struct Span<'a> {
    array: usize,
    elements: Range<usize>,
    out: Unwritten<'a>,
}

/// Where each array starts in a value's encoding. Values that agree share them.
type Offsets = Arc<[usize]>;

pub(super) fn reduce(reduction: &Reduction<'_>, reader: &SnapshotReader<'_>) -> Result<Value> {
    let (mut totals, mut offsets) = (None::<Totals>, Vec::<Offsets>::new());
    for (index, entry) in reader.entries().iter().enumerate() {
        let outline = reader.outline(index)?;
        let totals = match &mut totals {
            Some(totals) => totals,
            None => totals.insert(Totals::new(reduction, &entry.key, &outline)?),
        };
        let own: Offsets =
            totals.add(reduction, &entry.key, &outline)?.iter().map(Data::offset).collect();
        offsets.push(offsets.last().filter(|last| **last == own).cloned().unwrap_or(own));
    }
    let Some(totals) = totals else { return reduction.without_values() };

    let outputs = totals.shape.specs().map(|spec| Output::new(spec.bytes()));
    let mut outputs = outputs.collect::<Result<Vec<_>, _>>()?;
    let mut windows = BTreeMap::<usize, Vec<Span<'_>>>::new();
    for (array, (spec, output)) in totals.shape.specs().zip(&mut outputs).enumerate() {
        let (size, mut unwritten) = (spec.dtype().size(), output.unwritten());
        for (chunk, elements) in pieces(offsets[0][array], size, 0..spec.elements()) {
            let out = unwritten.split_off(elements.len() * size);
            windows.entry(chunk).or_default().push(Span { array, elements, out });
        }
    }
    let bytes = reader.entries().iter().fold(0, |sum, entry| entry.size.saturating_add(sum));
    let count = threads::count(None, bytes).min(MAX_THREADS);
    threads::run(count, windows.into_values().collect(), |folds, window| {
        fold_window(&totals, reader, &offsets, folds, window)
    })?;
    totals.into_value(outputs.into_iter().map(Output::finish).collect())
}

fn fold_window(
    totals: &Totals,
    reader: &SnapshotReader<'_>,
    offsets: &[Offsets],
    folds: &mut Vec<Fold>,
    window: Vec<Span<'_>>,
) -> Result<()> {
    folds.resize_with(window.len(), Fold::default);
    for (span, fold) in window.iter().zip(folds.iter_mut()) {
        totals.start(fold, span.array, span.elements.clone())?;
    }
    let size = |span: &Span<'_>| totals.shape.spec(span.array).dtype().size();
    let pieces_of = |entry: usize, span: &Span<'_>| {
        pieces(offsets[entry][span.array], size(span), span.elements.clone())
    };
    // A value with its keys in another order has the window's elements in other chunks.
    let wanted = (0..offsets.len()).flat_map(|entry| {
        let chunks = window.iter().flat_map(|span| pieces_of(entry, span).map(|(chunk, _)| chunk));
        chunks
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .map(move |chunk| Part { entry, chunk })
    });
    reader.for_each(wanted, |Part { entry, chunk }, bytes| {
        for (span, fold) in window.iter().zip(folds.iter_mut()) {
            for (_, elements) in pieces_of(entry, span).filter(|piece| piece.0 == chunk) {
                let start =
                    offsets[entry][span.array] + elements.start * size(span) - chunk * STRIDE;
                fold.add(
                    elements.start - span.elements.start,
                    &bytes[start..][..elements.len() * size(span)],
                );
            }
        }
        Ok(())
    })?;
    window
        .into_iter()
        .zip(folds)
        .try_for_each(|(span, fold)| totals.finish(fold, span.array, span.out.populated().zero()))
}

/// Cuts the `elements` of an array at `offset` by the chunks in which they start.
fn pieces(
    offset: usize,
    size: usize,
    mut elements: Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    std::iter::from_fn(move || {
        let first = Some(elements.start).filter(|_| !elements.is_empty())?;
        let chunk = (offset + first * size) / STRIDE;
        elements.start = ((chunk + 1) * STRIDE - offset).div_ceil(size).min(elements.end);
        Some((chunk, first..elements.start))
    })
}
