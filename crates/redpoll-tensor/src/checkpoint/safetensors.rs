//! The safetensors format: a length, a JSON header, and the tensors' bytes.
//!
//! The `safetensors` crate needs the whole file in memory, forgets the order of the keys, and
//! writes metadata in an order that changes from run to run. The tests check this module against
//! the Python package of the same name.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use redpoll_sys::{Error, Result, text};
use serde::de::{self, MapAccess};
use serde::{Deserialize, Deserializer, Serialize};

use super::errors::{in_tensor, truncated};
use super::{any_value, form};
use crate::{DType, Data, Home, Model, Spec, Tensor};

const COMPLEX: &str = "C64";
const METADATA: &str = "__metadata__";
/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

#[derive(Serialize, Deserialize)]
#[serde(expecting = "struct Entry")]
struct TensorEntry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: (usize, usize),
}

/// The JSON header. Unlike a map, it keeps the order of the names and any duplicates.
#[derive(Default)]
struct SafetensorsHeader {
    entries: Vec<(String, TensorEntry)>,
    metadata: BTreeMap<String, String>,
}

impl<'de> de::Visitor<'de> for SafetensorsHeader {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a map of names to tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA {
                self.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            } else {
                self.entries.push((name, map.next_value()?));
            }
        }
        Ok(self)
    }
}

fn dtype_name(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "BOOL",
        DType::U8 => "U8",
        DType::I8 => "I8",
        DType::U16 => "U16",
        DType::I16 => "I16",
        DType::U32 => "U32",
        DType::I32 => "I32",
        DType::U64 => "U64",
        DType::I64 => "I64",
        DType::F16 => "F16",
        DType::BF16 => "BF16",
        DType::F32 => "F32",
        DType::F64 => "F64",
        DType::F8E4M3 => "F8_E4M3",
        DType::F8E5M2 => "F8_E5M2",
        DType::F8E4M3Fnuz => "F8_E4M3FNUZ",
        DType::F8E5M2Fnuz => "F8_E5M2FNUZ",
    }
}

/// The model in `data`, whose tensors are slices of it.
pub fn read(data: &Data) -> Result<Model> {
    let mut len = [0; 8];
    data.slice(0, 8).ok_or_else(|| truncated(8, data.len()))?.read_at(0, &mut len)?;
    let len = u64::from_le_bytes(len);
    if len > MAX_HEADER {
        return Err(Error::invalid(format!(
            "not a safetensors file: its header claims {len} bytes, and the limit is {MAX_HEADER}"
        )));
    }
    let start = 8 + len as usize;
    let json = data.slice(8, len as usize).ok_or_else(|| truncated(start, data.len()))?.to_vec()?;
    let mut parser = serde_json::Deserializer::from_slice(&json);
    let header = parser.deserialize_map(SafetensorsHeader::default());
    let header = header.and_then(|header| parser.end().map(|()| header)).map_err(|error| {
        Error::invalid(format!(
            "the safetensors header is damaged: {}",
            text::line(&error.to_string())
        ))
    })?;

    check_tiling(&header.entries, start, data)?;
    let tensors = header.entries.iter().map(|(name, entry)| {
        Ok((name.as_str(), tensor(entry, start, data).map_err(in_tensor(name))?))
    });
    let model = Model::new(tensors.collect::<Result<Vec<_>>>()?)?;
    let mut metadata = header.metadata;
    match metadata.remove(form::KEY) {
        Some(text) => form::restore(model.with_metadata(metadata), text.as_bytes()),
        None => any_value::unwrap(model.with_metadata(metadata)),
    }
}

/// The format asks that the tensors cover the rest of the file, with no gap and no overlap.
fn check_tiling(entries: &[(String, TensorEntry)], start: usize, data: &Data) -> Result<()> {
    let mut spans: Vec<_> =
        entries.iter().map(|(name, entry)| (entry.data_offsets, name)).collect();
    spans.sort_unstable();
    let mut covered = 0;
    for ((begin, end), name) in spans {
        if begin != covered || end < begin {
            return Err(in_tensor(name)(Error::invalid("its offsets overlap or leave a gap")));
        }
        covered = end;
    }
    let needed = covered as u128 + start as u128;
    match (data.len() as u128).checked_sub(needed) {
        None => Err(truncated(needed, data.len())),
        Some(0) => Ok(()),
        Some(extra) => Err(Error::invalid(format!("{extra} bytes follow the last tensor"))),
    }
}

fn tensor(entry: &TensorEntry, start: usize, data: &Data) -> Result<Tensor> {
    let dtype = DType::ALL.iter().find(|dtype| dtype_name(**dtype) == entry.dtype);
    let unknown = || Error::invalid(format!("dtype {} is not supported", text::line(&entry.dtype)));
    let spec = match entry.dtype.as_str() {
        COMPLEX => Spec::complex(&entry.shape)?,
        _ => Spec::new(*dtype.ok_or_else(unknown)?, &entry.shape)?,
    };
    let (begin, end) = entry.data_offsets;
    let bytes =
        data.slice(start + begin, end - begin).ok_or_else(|| truncated(start + end, data.len()))?;
    Tensor::from_data(spec, bytes)
}

/// Streams `model` into `writer`. The same model always gives the same bytes.
pub fn write(model: &Model, writer: &mut impl Write) -> io::Result<()> {
    if let Some(value) = model.any_value() {
        return write(&any_value::wrap(value)?, writer);
    }
    let tensors: Vec<_> = model.iter().collect();
    // The widest elements go first, which leaves every tensor aligned.
    let mut order: Vec<_> = (0..tensors.len()).collect();
    order.sort_by_key(|index| Reverse(tensors[*index].1.spec().outer_element_size()));
    let mut offsets = vec![(0, 0); tensors.len()];
    let mut end = 0;
    for &index in &order {
        offsets[index] = (end, end + tensors[index].1.data().len());
        end = offsets[index].1;
    }

    let mut header = serde_json::Map::new();
    let mut metadata = model.metadata().clone();
    if model.layout().iter().any(|(_, spec)| matches!(spec.home(), Home::Torch(_))) {
        // The mark by which Hugging Face's libraries know a PyTorch checkpoint.
        metadata.entry("format".into()).or_insert("pt".into());
    }
    metadata.extend(form::of(model)?.map(|text| (form::KEY.into(), text)));
    if !metadata.is_empty() {
        header.insert(METADATA.into(), serde_json::to_value(metadata)?);
    }
    for ((name, tensor), data_offsets) in tensors.iter().zip(offsets) {
        if *name == METADATA {
            return Err(Error::invalid(format!("safetensors reserves the name {METADATA}")).into());
        }
        let spec = tensor.spec();
        let dtype = if spec.is_complex() { COMPLEX } else { dtype_name(spec.dtype()) }.to_owned();
        let entry = TensorEntry { dtype, shape: spec.outer_shape().to_vec(), data_offsets };
        header.insert((*name).to_owned(), serde_json::to_value(entry)?);
    }
    let mut json = serde_json::to_vec(&header)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    if json.len() as u64 > MAX_HEADER {
        return Err(Error::invalid(format!("the header would exceed {MAX_HEADER} bytes")).into());
    }
    writer.write_all(&(json.len() as u64).to_le_bytes())?;
    writer.write_all(&json)?;
    order.into_iter().try_for_each(|index| tensors[index].1.data().write_to(writer))
}

/// The SHA-256 of the file that [`write()`] makes of `model`.
pub fn sha256(model: &Model) -> Result<String> {
    use redpoll_sys::IoContext;
    redpoll_sys::sha256::of_written(|hash| write(model, hash)).cannot("read", "the model".as_ref())
}
