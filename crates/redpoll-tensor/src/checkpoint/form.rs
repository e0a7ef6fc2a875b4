//! Reads and writes a nested model's *form*: the encoding of its tree, in Base64.
//!
//! A safetensors file has the form in its metadata. The zip files of NumPy and PyTorch have it as
//! their comment, which those libraries ignore. A comment has only 64 KiB, so there the encoding is
//! compressed.

use std::io::{self, Read, Seek, SeekFrom, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::read::{ZlibDecoder, ZlibEncoder};
use redpoll_sys::{Error, Result};

use crate::Model;
use crate::codec::{Encoded, decode};

/// The key in a safetensors file's metadata, and the start of a zip file's comment.
pub(super) const KEY: &str = "redpoll.form";

/// The form of `model`, if it is nested.
pub(super) fn of(model: &Model) -> Result<Option<String>> {
    Ok(encoded(model)?.map(|bytes| BASE64_STANDARD.encode(bytes)))
}

fn encoded(model: &Model) -> Result<Option<Vec<u8>>> {
    let Some(tree) = model.layout().tree.as_ref().filter(|tree| tree.is_nested) else {
        return Ok(None);
    };
    let mut bytes = Vec::new();
    Encoded::new(&tree.value)?.append_to(&mut bytes)?;
    Ok(Some(bytes))
}

/// The model that a file's `tensors` and its `form` stand for.
pub(super) fn restore(tensors: Model, form: &[u8]) -> Result<Model> {
    in_tree(tensors, BASE64_STANDARD.decode(form).map_err(io::Error::other))
}

/// As [`restore`], for what [`in_comment`] has found.
pub(super) fn restore_from_comment(tensors: Model, form: &[u8]) -> Result<Model> {
    // Deflate shrinks by at most 1,032 times, so a comment unpacks to at most 49 MiB.
    let packed = BASE64_STANDARD.decode(form).map_err(io::Error::other);
    in_tree(tensors, packed.and_then(|packed| read_all(ZlibDecoder::new(packed.as_slice()))))
}

fn read_all(mut reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).map(|_| bytes)
}

fn in_tree(tensors: Model, tree: io::Result<Vec<u8>>) -> Result<Model> {
    let bytes = tree.map_err(|cause| Error::invalid(cause.to_string()));
    let model = bytes.and_then(|bytes| tensors.in_tree(decode(&bytes.into())?));
    model.map_err(|cause| {
        Error::invalid(format!(
            "its {KEY}, which restores a nested model, is damaged or is another model's: {cause}"
        ))
    })
}

/// The form in a zip file's `comment`, if the comment holds one.
pub(super) fn in_comment(comment: &[u8]) -> Option<&[u8]> {
    comment.strip_prefix(KEY.as_bytes())?.strip_prefix(b" ")
}

/// Adds the form of `model` as the comment of a zip file that has just been written without one.
pub(super) fn add_comment(model: &Model, file: &mut (impl Write + Seek)) -> io::Result<()> {
    let Some(tree) = encoded(model)? else { return Ok(()) };
    let packed = read_all(ZlibEncoder::new(tree.as_slice(), Compression::best()))?;
    let comment = format!("{KEY} {}", BASE64_STANDARD.encode(packed));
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
