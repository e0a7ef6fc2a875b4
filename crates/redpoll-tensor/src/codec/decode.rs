//! Reads an encoded value, and refuses one that is damaged or past the limits.

use redpoll_sys::{Error, Result};

use super::{Budget, COMPLEX, MAGIC, MAX_ITEMS, PREFIX, VERSION, check_structure, tag};
use crate::{DType, Data, Dict, Home, Key, Spec, Tensor, Value};

/// Decodes `data`, which may come from anyone. The value's bytes and tensors are slices of it.
pub fn decode(data: &Data) -> Result<Value> {
    decode_at_most(data, MAX_ITEMS)
}

/// As [`decode`], with a lower limit on items. A small item takes far more memory than bytes.
pub fn decode_at_most(data: &Data, most_items: usize) -> Result<Value> {
    let mut prefix = [0; PREFIX];
    data.slice(0, PREFIX).ok_or_else(truncated)?.read_at(0, &mut prefix)?;
    let len = head_len(&prefix)?;
    let head = data.slice(0, len).ok_or_else(truncated)?;
    decode_head(head.view(0..len, &mut Vec::new())?, data, most_items)
}

/// The value whose encoding has `size` bytes and starts with `head`. Its bytes and tensors have a
/// length and an [offset](Data::offset), and can't be read.
pub fn outline(head: &[u8], size: usize) -> Result<Value> {
    let head = head.get(..head_len(head)?).ok_or_else(truncated)?;
    decode_head(head, &Data::absent(size), MAX_ITEMS)
}

/// The length of an encoding's head, which is all but its bytes and tensors, from its `start`.
pub fn head_len(start: &[u8]) -> Result<usize> {
    let [magic @ .., version, a, b, c, d] = *start.first_chunk::<PREFIX>().ok_or_else(truncated)?;
    if magic != *MAGIC {
        return Err(Error::invalid("not a Redpoll value"));
    }
    if !(1..=VERSION).contains(&version) {
        return Err(Error::invalid(format!(
            "the value's encoding has version {version}, and this Redpoll reads {VERSION}: upgrade it"
        )));
    }
    let len = u32::from_le_bytes([a, b, c, d]) as usize;
    check_structure(len)?;
    Ok(PREFIX + len)
}

fn decode_head(head: &[u8], data: &Data, most_items: usize) -> Result<Value> {
    let budget = Budget { most_items: most_items.min(MAX_ITEMS), ..Budget::default() };
    let mut decoder = Decoder { rest: &head[PREFIX..], data, next_blob: head.len(), budget };
    let value = decoder.value(0)?;
    if !decoder.rest.is_empty() || decoder.next_blob != data.len() {
        return Err(damaged("bytes are left over"));
    }
    Ok(value)
}

fn truncated() -> Error {
    Error::invalid("the value is truncated")
}

fn damaged(how: &str) -> Error {
    Error::invalid(format!("the value is damaged: {how}"))
}

struct Decoder<'a> {
    rest: &'a [u8],
    data: &'a Data,
    next_blob: usize,
    budget: Budget,
}

impl Decoder<'_> {
    fn value(&mut self, depth: usize) -> Result<Value> {
        self.budget.spend(depth)?;
        Ok(match self.byte()? {
            tag::NONE => Value::None,
            tag::FALSE => Value::Bool(false),
            tag::TRUE => Value::Bool(true),
            tag::INT => Value::Int(self.word()? as i64),
            tag::BIG_INT => Value::BigInt(self.inline()?),
            tag::FLOAT => Value::Float(f64::from_bits(self.word()?)),
            tag::STR => Value::Str(self.string()?),
            tag::BYTES => {
                let len = self.size()?;
                Value::Bytes(self.blob(len)?)
            }
            tag::ARRAY => self.tensor(Home::NumPy)?,
            tag::SCALAR => self.tensor(Home::NumPyScalar)?,
            tag::TORCH => self.tensor(Home::Torch(None))?,
            tag::JAX => self.tensor(Home::Jax)?,
            tag::LIST => Value::List(self.items(depth)?),
            tag::TUPLE => Value::Tuple(self.items(depth)?),
            tag::DICT => Value::Dict(self.entries(depth)?),
            _ => return Err(damaged("an unknown tag")),
        })
    }

    // Collections grow as their items arrive, so a false count allocates nothing.
    fn items(&mut self, depth: usize) -> Result<Vec<Value>> {
        (0..self.count()?).map(|_| self.value(depth + 1)).collect()
    }

    fn entries(&mut self, depth: usize) -> Result<Dict> {
        let mut entries = Dict::new();
        for _ in 0..self.count()? {
            let key = match self.byte()? {
                tag::STR => Key::Str(self.string()?),
                tag::INT => Key::Int(self.word()? as i64),
                _ => return Err(damaged("a key is neither a string nor an integer")),
            };
            if entries.insert(key, self.value(depth + 1)?).is_some() {
                return Err(damaged("a key comes twice"));
            }
        }
        Ok(entries)
    }

    fn tensor(&mut self, home: Home) -> Result<Value> {
        let code = self.byte()?;
        let shape = (0..self.byte()?).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        let spec = match DType::ALL.iter().find(|dtype| **dtype as u8 == code) {
            Some(dtype) => Spec::new(*dtype, &shape)?,
            None if code == COMPLEX => Spec::complex(&shape)?,
            None => return Err(damaged("an unknown dtype")),
        };
        let spec = spec.at_home(home);
        let data = self.blob(spec.bytes())?;
        Ok(Value::Tensor(Tensor { spec, data }))
    }

    fn blob(&mut self, len: usize) -> Result<Data> {
        let blob = self.data.slice(self.next_blob, len).ok_or_else(truncated)?;
        self.next_blob += len;
        Ok(blob)
    }

    fn string(&mut self) -> Result<String> {
        String::from_utf8(self.inline()?).map_err(|_| damaged("a string is not UTF-8"))
    }

    fn inline(&mut self) -> Result<Vec<u8>> {
        let len = self.size()?;
        Ok(self.rest.split_off(..len).ok_or_else(truncated)?.to_vec())
    }

    /// How many items a container claims to have.
    fn count(&mut self) -> Result<usize> {
        let count = self.size()?;
        if count > self.rest.len() {
            return Err(truncated());
        }
        self.budget.check_room(count).map(|()| count)
    }

    fn size(&mut self) -> Result<usize> {
        self.word()?.try_into().map_err(|_| truncated())
    }

    fn word(&mut self) -> Result<u64> {
        let (word, rest) = self.rest.split_first_chunk().ok_or_else(truncated)?;
        self.rest = rest;
        Ok(u64::from_le_bytes(*word))
    }

    fn byte(&mut self) -> Result<u8> {
        self.rest.split_off_first().copied().ok_or_else(truncated)
    }
}
