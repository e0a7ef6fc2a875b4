//! Reads verified chunks and whole values from a snapshot.

use redpoll_sys::{interrupt, memory, text};
use redpoll_tensor::codec::{decode, head_len, outline};
use redpoll_tensor::{Data, Value};

use crate::store::{Part, Snapshot, Store};
use crate::{Entry, Error, Result, chunk};

/// The bytes that are asked for at a time.
const BATCH: usize = 4 << 20;

pub(crate) struct SnapshotReader<'a> {
    store: &'a dyn Store,
    space: &'a str,
    snapshot: Box<dyn Snapshot + 'a>,
}

impl<'a> SnapshotReader<'a> {
    pub(crate) fn open(store: &'a dyn Store, space: &'a str, keys: &[&str]) -> Result<Self> {
        Ok(Self { store, space, snapshot: store.open(space, keys)? })
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        self.snapshot.entries()
    }

    /// Hands `visit` each of `wanted` in turn, with its overlap.
    pub(crate) fn for_each(
        &self,
        wanted: impl IntoIterator<Item = Part>,
        mut visit: impl FnMut(Part, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let len = |part: &Part| chunk::stored_len(self.entries()[part.entry].size, part.chunk);
        for batch in batches(wanted, BATCH, len) {
            interrupt::check()?;
            self.snapshot.read(&batch, &mut |part, stored| {
                let entry = &self.entries()[part.entry];
                match stored.and_then(|stored| chunk::verify(entry, part.chunk, stored)) {
                    Some(bytes) => visit(part, bytes),
                    None => Err(self.explain(part, stored.is_some())),
                }
            })?;
        }
        Ok(())
    }

    /// The error for a chunk that is not as it should be.
    fn explain(&self, part: Part, is_there: bool) -> Error {
        let entry = &self.entries()[part.entry];
        let (key, number, count) =
            (text::line(&entry.key), part.chunk + 1, chunk::count(entry.size));
        let fault = match is_there {
            true => "fails its checksum",
            false => "is missing: it was evicted, or lost",
        };
        match self.store.entry(self.space, &entry.key) {
            Ok(Some(now)) if now.id == entry.id => Error::Damaged(format!(
                "the value of {key} is damaged: chunk {number} of {count} {fault}"
            )),
            Ok(_) => {
                Error::Contended(format!("the value of {key} kept changing while it was read"))
            }
            Err(error) => error,
        }
    }

    /// Hands `visit` the encoding of a value, piece by piece.
    pub(crate) fn stream(
        &self,
        entry: usize,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let parts =
            (0..chunk::count(self.entries()[entry].size)).map(|chunk| Part { entry, chunk });
        self.for_each(parts, |_, bytes| visit(chunk::own(bytes)))
    }

    /// A value without the contents of its bytes and tensors.
    pub(crate) fn outline(&self, entry: usize) -> Result<Value> {
        let size = self.entries()[entry].size;
        let mut head = Vec::new();
        let read = |chunks: std::ops::Range<usize>, head: &mut Vec<u8>| {
            self.for_each(chunks.map(|chunk| Part { entry, chunk }), |_, bytes| {
                head.extend_from_slice(chunk::own(bytes));
                Ok(())
            })
        };
        read(0..1, &mut head)?;
        let len = self.with_key_in_error(entry, head_len(&head))?;
        read(1..chunk::count(len.min(size)), &mut head)?;
        self.with_key_in_error(entry, outline(&head, size))
    }

    /// All of the values.
    pub(crate) fn values(&self) -> Result<Vec<Value>> {
        let entries = self.entries();
        let mut values = vec![Value::None; entries.len()];
        let (short, long): (Vec<_>, Vec<_>) =
            (0..entries.len()).partition(|entry| entries[*entry].size <= chunk::STRIDE);
        self.for_each(short.into_iter().map(|entry| Part { entry, chunk: 0 }), |part, bytes| {
            values[part.entry] =
                self.with_key_in_error(part.entry, decode(&bytes.to_vec().into()))?;
            Ok(())
        })?;
        for entry in long {
            values[entry] = self.long_value(entry)?;
        }
        Ok(values)
    }

    /// Gives each tensor a buffer of its own, which Python can take over without a copy.
    fn long_value(&self, entry: usize) -> Result<Value> {
        let mut value = self.outline(entry)?;
        let mut parts = value.data_mut();
        let mut buffers = (parts.iter().map(|data| memory::reserved(data.len())))
            .collect::<Result<Vec<_>, _>>()?;
        let mut skip =
            self.entries()[entry].size - parts.iter().map(|data| data.len()).sum::<usize>();
        let mut unfilled = parts.iter().map(|data| data.len()).zip(&mut buffers).peekable();
        self.stream(entry, |bytes| {
            let (head, mut rest) = bytes.split_at(skip.min(bytes.len()));
            skip -= head.len();
            while let Some((len, buffer)) = unfilled.peek_mut().filter(|_| !rest.is_empty()) {
                let (now, later) = rest.split_at(rest.len().min(*len - buffer.len()));
                buffer.extend_from_slice(now);
                rest = later;
                unfilled.next_if(|(len, buffer)| buffer.len() == *len);
            }
            Ok(())
        })?;
        parts.iter_mut().zip(buffers).for_each(|(data, buffer)| **data = Data::from(buffer));
        Ok(value)
    }

    /// Turns a decoding error into one that names the entry's key.
    pub(crate) fn with_key_in_error<T>(
        &self,
        entry: usize,
        decoded: redpoll_sys::Result<T>,
    ) -> Result<T> {
        let key = || text::line(&self.entries()[entry].key);
        decoded.map_err(|error| match error {
            redpoll_sys::Error::Invalid(cause) => {
                Error::Damaged(format!("the value of {} can't be read: {cause}", key()))
            }
            other => other.into(),
        })
    }
}

/// Consecutive `items` that weigh about `most` together.
pub(crate) fn batches<T>(
    items: impl IntoIterator<Item = T>,
    most: usize,
    weigh: impl Fn(&T) -> usize,
) -> impl Iterator<Item = Vec<T>> {
    let mut items = items.into_iter();
    std::iter::from_fn(move || {
        let (mut batch, mut weight) = (Vec::new(), 0);
        while weight < most
            && let Some(item) = items.next()
        {
            weight += weigh(&item);
            batch.push(item);
        }
        (!batch.is_empty()).then_some(batch)
    })
}
