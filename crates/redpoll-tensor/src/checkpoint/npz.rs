//! NumPy's archive: a zip file of npy files.

use std::io::{self, BufReader, Read, Seek, Write};

use redpoll_sys::{Error, Result, interrupt};
use zip::read::ZipFile;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::errors::{damaged_archive, in_tensor, unreadable};
use super::npy_header::NpyHeader;
use super::{form, npy};
use crate::codec::sealed::checksum;
use crate::{Data, Model, Spool, Tensor};

/// Deflate can't shrink anything by more than this factor.
const MAX_RATIO: u64 = 1032;

/// Whether the zip file in `data` is one of PyTorch's, which have a pickle in a folder.
pub(super) fn is_of_torch(data: &Data) -> Result<bool> {
    let archive = ZipArchive::new(BufReader::new(data.reader())).map_err(damaged_archive)?;
    Ok(archive.file_names().flatten().any(|name| name.ends_with("/data.pkl")))
}

/// The form of a nested model, if `data` is a zip file that has one in its comment.
pub(super) fn form_in(data: &Data) -> Option<Vec<u8>> {
    form::in_comment(ZipArchive::new(BufReader::new(data.reader())).ok()?.comment()).map(Into::into)
}

pub(super) fn read(data: &Data, spool: &mut Spool) -> Result<Model> {
    let mut archive = ZipArchive::new(BufReader::new(data.reader())).map_err(damaged_archive)?;
    if archive.has_duplicate_names() {
        return Err(Error::invalid("a name comes twice in the archive"));
    }
    let mut tensors = Vec::new();
    // Entries that share their bytes could make a small file unpack without end.
    let mut unclaimed = data.len() as u64;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(damaged_archive)?;
        let name = entry.name().map_err(damaged_archive)?.into_owned();
        if entry.is_dir() {
            continue;
        }
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        let left = unclaimed.checked_sub(entry.compressed_size());
        unclaimed = left.ok_or_else(|| damaged_archive("its entries claim more than it holds"))?;
        let tensor = match entry.compression() {
            CompressionMethod::Stored => stored(&entry, data, spool),
            _ => compressed(&mut entry, spool),
        };
        tensors.push((name.to_owned(), tensor.map_err(in_tensor(name))?));
    }
    let model = Model::new(tensors)?;
    match form::in_comment(archive.comment()) {
        Some(text) => form::restore_from_comment(model, text),
        None => Ok(model),
    }
}

fn stored(entry: &ZipFile<'_, impl Read>, data: &Data, spool: &mut Spool) -> Result<Tensor> {
    let file = entry.data_start().and_then(|start| {
        data.slice(start.try_into().ok()?, entry.compressed_size().try_into().ok()?)
    });
    let file = file.ok_or_else(|| damaged_archive("an entry lies outside it"))?;
    if checksum(&file)? != entry.crc32() {
        return Err(damaged_archive("a checksum is wrong"));
    }
    npy::read(&file, spool)
}

fn compressed(entry: &mut ZipFile<'_, impl Read>, spool: &mut Spool) -> Result<Tensor> {
    if entry.size() / MAX_RATIO > entry.compressed_size() {
        return Err(damaged_archive("an entry claims more than it can hold"));
    }
    let header = NpyHeader::read(entry)?;
    npy::check_length(&header, entry.size())?;
    // The zip crate verifies the checksum only at the entry's end, hence one byte more.
    let mut rest = entry.take(header.spec.bytes() as u64 + 1);
    let mut chunk = vec![0; 64 << 10];
    let elements = spool.append(|writer| {
        loop {
            interrupt::check()?;
            match rest.read(&mut chunk).map_err(unreadable)? {
                0 => return Ok(()),
                count => writer.write_all(&chunk[..count])?,
            }
        }
    })?;
    if elements.len() != header.spec.bytes() {
        return Err(damaged_archive("an entry is not as long as it claims"));
    }
    npy::tensor(header, elements, spool)
}

pub(super) fn write(model: &Model, writer: &mut (impl Write + Seek)) -> io::Result<()> {
    let mut archive = ZipWriter::new(writer);
    // The default has a fixed date, so the same model gives the same file.
    let options = SimpleFileOptions::DEFAULT.compression_method(CompressionMethod::Stored);
    for (name, tensor) in model.iter() {
        if name.contains('\0') {
            return Err(
                in_tensor(name)(Error::invalid("a name in an npz file can't hold a NUL")).into()
            );
        }
        archive.start_file(format!("{name}.npy"), options.large_file(true))?;
        npy::write(&tensor, &mut archive)?;
    }
    form::add_comment(model, archive.finish()?)
}
