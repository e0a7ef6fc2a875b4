//! The text by which a file restores a nested model: its tree's encoding, in Base64.
//!
//! A safetensors file has it in its metadata. The zip files of NumPy and PyTorch have it as their comment,
//! where their own readers don't see it.

use std::io::{self, Seek, SeekFrom, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use redpoll_sys::{Error, Result};

use crate::Model;
use crate::codec::{Encoded, decode};

/// The key in a safetensors file's metadata, and the start of a zip file's comment.
pub(super) const KEY: &str = "redpoll.form";

/// The form of `model`, if it is nested.
pub(super) fn of(model: &Model) -> Result<Option<String>> {
    let Some(tree) = model.layout().tree.as_ref().filter(|tree| tree.is_nested) else {
        return Ok(None);
    };
    let mut bytes = Vec::new();
    Encoded::new(&tree.value)?.append_to(&mut bytes)?;
    Ok(Some(BASE64_STANDARD.encode(bytes)))
}

/// The model that a file's `tensors` and its `form` stand for.
pub(super) fn restore(tensors: Model, form: &[u8]) -> Result<Model> {
    let bytes = BASE64_STANDARD.decode(form).map_err(|cause| Error::invalid(cause.to_string()));
    let model = bytes.and_then(|bytes| tensors.in_tree(decode(&bytes.into())?));
    model.map_err(|cause| {
        Error::invalid(format!(
            "its {KEY}, which restores a nested model, is damaged or is another model's: {cause}"
        ))
    })
}

/// The form in a zip file's `comment`, if that is one.
pub(super) fn in_comment(comment: &[u8]) -> Option<&[u8]> {
    comment.strip_prefix(KEY.as_bytes())?.strip_prefix(b" ")
}

/// Gives the zip file that has just been written, without a comment, the form of `model` as one.
pub(super) fn add_comment(model: &Model, file: &mut (impl Write + Seek)) -> io::Result<()> {
    let Some(comment) = of(model)?.map(|form| format!("{KEY} {form}")) else { return Ok(()) };
    let len = u16::try_from(comment.len()).map_err(|_| {
        Error::invalid(
            "this format has no room for the form of so large a nested model: use .safetensors",
        )
    })?;
    // A zip file ends with the length of its comment, and then the comment.
    file.seek(SeekFrom::End(-2))?;
    file.write_all(&len.to_le_bytes())?;
    file.write_all(comment.as_bytes())
}
