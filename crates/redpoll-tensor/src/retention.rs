//! Keeps copies of models and values: in memory up to a budget, and past that in a temporary file.

use redpoll_sys::Result;

use crate::codec::{Encoded, decode};
use crate::{Data, Spool, Value};

/// Copies models and values, so that they no longer depend on their sender's arrays and files.
pub struct Retention {
    budget: usize,
    in_memory: usize,
    spool: Spool,
    /// Whether bytes may stay in a temporary file of this process's, which saves a copy.
    adopts_files: bool,
}

/// A value that is read when it is asked for.
#[derive(Clone)]
pub enum KeptValue {
    /// A value that takes next to no memory: a number, or tensors that lie in temporary files.
    Decoded(Value),
    /// The encoding of any other value.
    Encoded(Data),
}

impl KeptValue {
    /// The value. Its tensors stay where they are.
    pub fn get(&self) -> Result<Value> {
        match self {
            Self::Decoded(value) => Ok(value.clone()),
            Self::Encoded(data) => decode(data),
        }
    }
}

impl Retention {
    /// Keeps `budget` bytes in memory, and the rest in `spool`.
    pub fn new(budget: usize, spool: Spool) -> Self {
        Self { budget, in_memory: 0, spool, adopts_files: true }
    }

    /// Makes it copy even bytes that lie in temporary files, for copies that must outlast the
    /// folder of this process's temporary files.
    pub fn copying_files(self) -> Self {
        Self { adopts_files: false, ..self }
    }

    fn fits(&self, len: usize) -> bool {
        self.in_memory + len <= self.budget
    }

    /// Keeps the tensors of one model.
    pub fn keep_all(&mut self, parts: &[Data]) -> Result<Vec<Data>> {
        let len: usize = parts.iter().map(Data::len).sum();
        if self.adopts_files && parts.iter().all(Data::is_in_private_file) {
            Ok(parts.to_vec())
        } else if self.fits(len) {
            Data::copy_all(parts).inspect(|_| self.in_memory += len)
        } else {
            self.spool.append_all(parts)
        }
    }

    /// Keeps `value`.
    pub fn keep(&mut self, value: Value) -> Result<KeptValue> {
        if matches!(value, Value::None | Value::Bool(_) | Value::Int(_) | Value::Float(_)) {
            return Ok(KeptValue::Decoded(value));
        }
        let encoded = Encoded::new(&value)?;
        if self.adopts_files && encoded.is_in_private_files() {
            return Ok(KeptValue::Decoded(value));
        }
        if !self.fits(encoded.size()) {
            return self.spool.append(|writer| encoded.write_to(writer)).map(KeptValue::Encoded);
        }
        let mut bytes = Vec::new();
        encoded.append_to(&mut bytes)?;
        self.in_memory += bytes.len();
        Ok(KeptValue::Encoded(bytes.into()))
    }

    /// Gives back the budget of `parts`, which [`Retention::keep_all`] gave and which are dropped.
    pub fn release(&mut self, parts: &[Data]) {
        self.in_memory -= parts.iter().filter_map(Data::in_memory).map(<[u8]>::len).sum::<usize>();
    }

    /// Gives back the whole budget, and starts a new temporary file with the next copy.
    pub fn reset(&mut self) {
        self.spool.reset();
        self.in_memory = 0;
    }
}
