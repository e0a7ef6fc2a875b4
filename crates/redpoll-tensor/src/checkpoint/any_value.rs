//! Puts a model that is not named tensors into a safetensors file, as one tensor of bytes.
//!
//! The bytes are the value's encoding, and the metadata says so. The file is still valid
//! safetensors.

use redpoll_sys::Result;

use crate::codec::{Encoded, decode};
use crate::{DType, Model, Tensor, Value};

const TENSOR: &str = "value";
/// The entry of the metadata that marks such a file. The encoding has a version of its own.
const MARK: (&str, &str) = ("redpoll", "encoded value");

/// The named tensors that stand for `value` in a file.
pub(super) fn wrap(value: &Value) -> Result<Model> {
    let mut bytes = Vec::new();
    Encoded::new(value)?.append_to(&mut bytes)?;
    let model = Model::new([(TENSOR, Tensor::new(&[bytes.len()], bytes)?)])?;
    Ok(model.with_metadata([(MARK.0.into(), MARK.1.into())].into()))
}

/// The model that a file's `tensors` stand for: the value that [`wrap`] was given or, if the file
/// is not marked, the tensors themselves.
pub(super) fn unwrap(tensors: Model) -> Result<Model> {
    let is_marked = tensors.metadata().get(MARK.0).is_some_and(|text| text == MARK.1);
    match tensors.get(TENSOR) {
        Some(bytes) if is_marked && bytes.spec().dtype() == DType::U8 => {
            decode(bytes.data()).map(Model::of_value)
        }
        _ => Ok(tensors),
    }
}
