//! The stack of a depth-first walk through nested expressions.
//!
//! Fusing nests calls as deep as a graph is long, so nothing that reads them may recurse.

use super::reader::ExprReader;

/// A walk checks for an interrupt once in this many steps.
const STEPS_PER_CHECK: usize = 1 << 16;

/// The items that a walk has yet to visit.
pub struct ExprStack<T> {
    /// Each item with its depth.
    items: Vec<(T, usize)>,
    /// The addresses of the expressions that enclose the current item, outermost first.
    ancestors: Vec<usize>,
    steps: usize,
}

impl<T> Default for ExprStack<T> {
    fn default() -> Self {
        Self { items: Vec::new(), ancestors: Vec::new(), steps: 0 }
    }
}

impl<T> ExprStack<T> {
    /// Makes `item` the next to visit, at the depth of the current one.
    #[inline]
    pub fn push(&mut self, item: T) {
        self.items.push((item, self.ancestors.len()));
    }

    /// Makes the `parts` of `whole` the next to visit, in their order. Fails if the walk is in a
    /// loop.
    pub fn enter<V, R: ExprReader<V>>(
        &mut self,
        reader: &R,
        whole: &V,
        parts: impl IntoIterator<Item = T>,
    ) -> Result<(), R::Error> {
        // Brent's cycle detection: compare only with the ancestor at the last power of two.
        let (address, depth) = (reader.address(whole), self.ancestors.len());
        if depth > 0 && self.ancestors[(1 << depth.ilog2()) - 1] == address {
            return Err(reader.contains_itself());
        }
        self.ancestors.push(address);
        let start = self.items.len();
        self.items.extend(parts.into_iter().map(|part| (part, depth + 1)));
        self.items[start..].reverse();
        Ok(())
    }

    /// Takes the next item. Fails if the user has asked to stop.
    #[inline]
    pub fn pop<V, R: ExprReader<V>>(&mut self, reader: &R) -> Result<Option<T>, R::Error> {
        self.steps += 1;
        if self.steps.is_multiple_of(STEPS_PER_CHECK) {
            reader.check_interrupt()?;
        }
        let next = self.items.pop();
        self.ancestors.truncate(next.as_ref().map_or(0, |(_, depth)| *depth));
        Ok(next.map(|(item, _)| item))
    }
}
