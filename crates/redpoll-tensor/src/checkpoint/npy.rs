//! NumPy's file for one array.

use std::io::{self, Write};

use redpoll_sys::memory::zeroed;
use redpoll_sys::{Error, Result};

use super::errors::truncated;
use super::npy_header::NpyHeader;
use crate::{Data, Spec, Spool, Tensor};

pub(super) fn read(data: &Data, spool: &mut Spool) -> Result<Tensor> {
    let header = NpyHeader::read(&mut data.reader())?;
    check_length(&header, data.len() as u64)?;
    let elements = data.slice(header.len, header.spec.bytes());
    tensor(header, elements.expect("the length was checked"), spool)
}

/// Fails unless an npy file of `len` bytes holds just what its header says.
pub(super) fn check_length(header: &NpyHeader, len: u64) -> Result<()> {
    let needed = header.len as u64 + header.spec.bytes() as u64;
    match len.checked_sub(needed) {
        None => Err(truncated(needed, len)),
        Some(0) => Ok(()),
        Some(extra) => Err(Error::invalid(format!(
            "{extra} bytes follow the array; keep several arrays in an npz file"
        ))),
    }
}

/// The tensor whose `elements` are stored as `header` says.
pub(super) fn tensor(header: NpyHeader, mut elements: Data, spool: &mut Spool) -> Result<Tensor> {
    let NpyHeader { spec, big_endian, fortran_order, .. } = header;
    let transposed = fortran_order && spec.outer_shape().len() > 1;
    if big_endian || transposed {
        let mut bytes = elements.to_vec()?;
        if big_endian {
            bytes.chunks_exact_mut(spec.dtype().size()).for_each(<[u8]>::reverse);
        }
        if transposed {
            bytes = to_row_major(&bytes, &spec)?;
        }
        elements = spool.append(|writer| writer.write_all(&bytes))?;
    }
    Tensor::from_data(spec, elements)
}

fn to_row_major(column_major: &[u8], spec: &Spec) -> Result<Vec<u8>> {
    let (shape, size) = (spec.outer_shape(), spec.outer_element_size());
    let strides: Vec<usize> =
        (0..shape.len()).map(|axis| size * shape[..axis].iter().product::<usize>()).collect();
    let mut row_major = zeroed(column_major.len())?;
    let mut index = vec![0; shape.len()];
    let mut from = 0;
    for element in row_major.chunks_exact_mut(size) {
        element.copy_from_slice(&column_major[from..from + size]);
        for axis in (0..shape.len()).rev() {
            index[axis] += 1;
            from += strides[axis];
            if index[axis] < shape[axis] {
                break;
            }
            from -= strides[axis] * shape[axis];
            index[axis] = 0;
        }
    }
    Ok(row_major)
}

pub(super) fn write(tensor: &Tensor, writer: &mut impl Write) -> io::Result<()> {
    let dtype = tensor.spec().dtype();
    if dtype.is_float8() {
        let reason = format!("NumPy's files have no dtype for {dtype}: use .safetensors");
        return Err(Error::invalid(reason).into());
    }
    writer.write_all(&NpyHeader::render(tensor.spec()))?;
    tensor.data().write_to(writer)
}
