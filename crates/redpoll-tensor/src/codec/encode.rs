//! Writes a value's encoding, without copying its tensors.

use std::io::{self, Write};

use redpoll_sys::{Error, IoContext, Result, sha256};

use super::{Budget, COMPLEX, MAGIC, PREFIX, VERSION, check_structure, tag};
use crate::{Data, Home, Key, Value};

/// A value that is ready to be written. It borrows the value's tensors.
pub struct Encoded<'a> {
    head: Vec<u8>,
    blobs: Vec<&'a Data>,
    budget: Budget,
}

impl<'a> Encoded<'a> {
    /// Fails if `value` is past the codec's limits.
    pub fn new(value: &'a Value) -> Result<Self> {
        let mut head = Vec::with_capacity(256);
        head.extend(MAGIC);
        head.extend([1, 0, 0, 0, 0]);
        let mut encoded = Self { head, blobs: Vec::new(), budget: Budget::default() };
        encoded.value(value, 0)?;
        let len = encoded.head.len() - PREFIX;
        check_structure(len)?;
        encoded.head[4..PREFIX].copy_from_slice(&(len as u32).to_le_bytes());
        Ok(encoded)
    }

    /// How many bytes will be written.
    pub fn size(&self) -> usize {
        self.head.len() + self.blobs.iter().map(|blob| blob.len()).sum::<usize>()
    }

    /// How many values the value holds, itself included.
    pub fn items(&self) -> usize {
        self.budget.items
    }

    /// Whether nearly all of the encoding already lies in this process's temporary files.
    pub(crate) fn is_in_private_files(&self) -> bool {
        const SMALL_PART: usize = 256;
        self.head.len() <= self.size() / SMALL_PART
            && self.blobs.iter().all(|blob| blob.is_in_private_file())
    }

    /// Streams the encoding into `writer`.
    pub fn write_to(&self, writer: &mut (impl Write + ?Sized)) -> io::Result<()> {
        writer.write_all(&self.head)?;
        self.blobs.iter().try_for_each(|blob| blob.write_to(writer))
    }

    /// The SHA-256 of the encoding.
    pub fn sha256(&self) -> Result<String> {
        sha256::of_written(|hash| self.write_to(hash)).cannot("read", "a value".as_ref())
    }

    /// Hands `visit` the encoding, piece by piece.
    pub fn for_each_piece<E: From<Error>>(
        &self,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        visit(&self.head)?;
        self.blobs.iter().try_for_each(|blob| blob.for_each_chunk(|_, chunk| visit(chunk)))
    }

    /// The encoding, in parts that share the value's bytes.
    pub fn into_parts(self) -> Vec<Data> {
        [self.head.into()].into_iter().chain(self.blobs.into_iter().cloned()).collect()
    }

    /// Adds the encoding to the end of `bytes`.
    pub fn append_to(&self, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.reserve(self.size());
        bytes.extend(&self.head);
        self.blobs.iter().try_for_each(|blob| blob.append_to(bytes))
    }

    fn value(&mut self, value: &'a Value, depth: usize) -> Result<()> {
        self.budget.spend(depth)?;
        match value {
            Value::None => self.head.push(tag::NONE),
            Value::Bool(value) => self.head.push(if *value { tag::TRUE } else { tag::FALSE }),
            Value::Int(value) => self.word(tag::INT, *value as u64),
            Value::BigInt(bytes) => self.inline(tag::BIG_INT, bytes)?,
            Value::Float(value) => self.word(tag::FLOAT, value.to_bits()),
            Value::Str(text) => self.inline(tag::STR, text.as_bytes())?,
            Value::Bytes(data) => {
                self.word(tag::BYTES, data.len() as u64);
                self.blobs.push(data);
            }
            Value::Tensor(tensor) => {
                let spec = tensor.spec();
                let tag = match spec.home() {
                    Home::NumPy => tag::ARRAY,
                    Home::NumPyScalar => tag::SCALAR,
                    Home::Torch(_) => tag::TORCH,
                    Home::Jax => tag::JAX,
                };
                if !spec.is_of_version_1() {
                    self.head[MAGIC.len()] = VERSION;
                }
                let dtype = if spec.is_complex() { COMPLEX } else { spec.dtype() as u8 };
                self.head.extend([tag, dtype, spec.outer_shape().len() as u8]);
                self.head.extend(spec.outer_shape().iter().flat_map(|n| (*n as u64).to_le_bytes()));
                self.blobs.push(tensor.data());
            }
            Value::List(items) | Value::Tuple(items) => {
                let tag = if matches!(value, Value::List(_)) { tag::LIST } else { tag::TUPLE };
                self.word(tag, items.len() as u64);
                items.iter().try_for_each(|item| self.value(item, depth + 1))?;
            }
            Value::Dict(entries) => {
                self.word(tag::DICT, entries.len() as u64);
                for (key, value) in entries {
                    match key {
                        Key::Str(key) => self.inline(tag::STR, key.as_bytes())?,
                        Key::Int(key) => self.word(tag::INT, *key as u64),
                    }
                    self.value(value, depth + 1)?;
                }
            }
        }
        Ok(())
    }

    fn word(&mut self, tag: u8, word: u64) {
        self.head.push(tag);
        self.head.extend(word.to_le_bytes());
    }

    fn inline(&mut self, tag: u8, bytes: &[u8]) -> Result<()> {
        self.budget.spend_bytes(bytes.len())?;
        self.word(tag, bytes.len() as u64);
        self.head.extend(bytes);
        Ok(())
    }
}
