//! Sorts keys of mixed types, by encoding each as bytes that compare as the key should.

use super::kind::TaskKind;

/// The first byte of an encoding. The encoding of a string or a tuple ends in [`END`].
const INTEGER: u8 = 1;
const FLOAT: u8 = 2;
const TEXT: u8 = 3;
const TUPLE: u8 = 4;
const OTHER: u8 = 5;
const END: u8 = 0;

/// Tuples that are nested deeper are not looked into.
const MAX_DEPTH: usize = 16;

/// Collects keys, each as one value followed by [`KeySorter::end_key`], and then sorts them.
pub struct KeySorter {
    bytes: Vec<u8>,
    /// Key `i` is `bytes[starts[i]..starts[i + 1]]`.
    starts: Vec<usize>,
    depth: usize,
}

impl Default for KeySorter {
    fn default() -> Self {
        Self { bytes: Vec::new(), starts: vec![0], depth: 0 }
    }
}

impl KeySorter {
    /// Writes an integer.
    #[inline]
    pub fn integer(&mut self, number: i64) {
        self.bytes.push(INTEGER);
        self.bytes.extend((number as u64 ^ 1 << 63).to_be_bytes());
    }

    /// Writes a float.
    #[inline]
    pub fn float(&mut self, number: f64) {
        self.bytes.push(FLOAT);
        self.bytes.extend(number.to_be_bytes());
    }

    /// Writes a string.
    #[inline]
    pub fn text(&mut self, text: &str) {
        self.bytes.push(TEXT);
        self.bytes.extend(text.as_bytes());
        self.bytes.push(END);
    }

    /// Writes a tuple, whose items `write_items` writes.
    #[inline]
    pub fn tuple(&mut self, write_items: impl FnOnce(&mut Self)) {
        if self.depth == MAX_DEPTH {
            return self.other();
        }
        self.bytes.push(TUPLE);
        self.depth += 1;
        write_items(self);
        self.depth -= 1;
        self.bytes.push(END);
    }

    /// Writes a value of any other type. All of them compare as equal.
    #[inline]
    pub fn other(&mut self) {
        self.bytes.push(OTHER);
    }

    /// Ends the key that has just been written.
    #[inline]
    pub fn end_key(&mut self) {
        self.starts.push(self.bytes.len());
    }

    /// Sorts `entries`, one for each key, by their keys. Also returns the kind of each sorted
    /// entry.
    pub fn sort<T>(&self, entries: Vec<T>) -> (impl Iterator<Item = T>, Vec<TaskKind>) {
        let encoding = |index: &usize| &self.bytes[self.starts[*index]..self.starts[index + 1]];
        let mut indices: Vec<_> = (0..entries.len()).collect();
        indices.sort_by_key(encoding);
        let kinds = kinds(indices.iter().map(encoding));
        let mut entries: Vec<_> = entries.into_iter().map(Some).collect();
        (indices.into_iter().filter_map(move |index| entries[index].take()), kinds)
    }
}

/// The kinds of sorted keys. Tuples that start with the same name are a layer, and strings that
/// start with the same word are assumed to be calls of one function.
fn kinds<'a>(encodings: impl Iterator<Item = &'a [u8]>) -> Vec<TaskKind> {
    let (mut previous, mut number): (&[u8], _) = (&[], 0);
    let kind = |key: &'a [u8]| {
        let is_layer = key.starts_with(&[TUPLE, TEXT]);
        if !(is_layer && previous.ends_with(&[END]) && key.starts_with(previous)) {
            let ends_word = |byte: &u8| matches!(*byte, END | b'-' | b'0'..=b'9');
            let length = match key[0] {
                TEXT => key.iter().position(ends_word),
                _ if is_layer => key.iter().position(|byte| *byte == END).map(|end| end + 1),
                _ => None,
            };
            let name = &key[..length.unwrap_or(1)];
            number += u32::from(std::mem::replace(&mut previous, name) != name);
        }
        if is_layer { TaskKind::Layer(number) } else { TaskKind::Function(number) }
    };
    encodings.map(kind).collect()
}

#[cfg(test)]
mod tests {
    use super::TaskKind::{Function, Layer};
    use super::*;

    fn chunk(sorter: &mut KeySorter, name: &str, index: i64) {
        sorter.tuple(|sorter| {
            sorter.text(name);
            sorter.integer(index);
        });
    }

    #[test]
    fn keys_sort_by_type_and_value_and_share_kinds_by_name() {
        let keys: [fn(&mut KeySorter); 8] = [
            |sorter| chunk(sorter, "xy", 0),
            |sorter| chunk(sorter, "x", 10),
            |sorter| chunk(sorter, "x", -2),
            |sorter| sorter.text("sum"),
            |sorter| sorter.text("load-f7"),
            |sorter| sorter.text("load-a3"),
            |sorter| sorter.float(0.5),
            |sorter| sorter.integer(3),
        ];
        let mut sorter = KeySorter::default();
        for write in keys {
            write(&mut sorter);
            sorter.end_key();
        }
        let (sorted, kinds) = sorter.sort((0..8).rev().collect());
        assert!(sorted.eq(0..8));
        assert_eq!(kinds[..5], [1, 2, 3, 3, 4].map(Function));
        assert_eq!(kinds[5..], [5, 5, 6].map(Layer));
    }

    #[test]
    fn nesting_ends_at_the_depth_limit() {
        fn endless(sorter: &mut KeySorter) {
            sorter.tuple(endless);
        }
        let mut sorter = KeySorter::default();
        endless(&mut sorter);
        assert_eq!(sorter.bytes.len(), 2 * MAX_DEPTH + 1);
    }
}
