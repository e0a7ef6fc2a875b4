//! The header of an npy file: a Python dict literal of `descr`, `fortran_order` and `shape`.
//!
//! Only what NumPy writes for a plain array is parsed. With no nesting to follow, no header can
//! make the parser deep or slow.

use std::io::Read;

use redpoll_sys::{Error, Result, text};

use crate::{DType, Spec};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
/// Far above the header of any array of 64 dimensions.
const MAX_LEN: usize = 1 << 16;

pub(super) struct NpyHeader {
    pub(super) spec: Spec,
    pub(super) big_endian: bool,
    pub(super) fortran_order: bool,
    /// Where the elements start.
    pub(super) len: usize,
}

impl NpyHeader {
    /// Reads up to the first element.
    pub(super) fn read(reader: &mut impl Read) -> Result<Self> {
        let mut fill = |into: &mut [u8]| {
            reader.read_exact(into).map_err(|error| match error.kind() {
                std::io::ErrorKind::UnexpectedEof => Error::invalid("truncated in the npy header"),
                _ => super::errors::unreadable(error),
            })
        };
        let mut start = [0; 8];
        fill(&mut start)?;
        let width = match (start.starts_with(MAGIC), start[6]) {
            (false, _) => return Err(Error::invalid("not an npy array")),
            (true, 1) => 2,
            (true, 2 | 3) => 4,
            (true, version) => {
                return Err(Error::invalid(format!("unknown npy version {version}")));
            }
        };
        let mut len = [0; 4];
        fill(&mut len[..width])?;
        let len = u32::from_le_bytes(len) as usize;
        if len > MAX_LEN {
            let reason = format!("the npy header claims {len} bytes, and the limit is {MAX_LEN}");
            return Err(Error::invalid(reason));
        }
        let mut literal = vec![0; len];
        fill(&mut literal)?;
        Self::parse(&String::from_utf8_lossy(&literal), start.len() + width + len)
    }

    fn parse(literal: &str, len: usize) -> Result<Self> {
        let mut cursor = Cursor(literal);
        let (mut descr, mut fortran_order, mut shape) = (None, None, None);
        cursor.expect("{")?;
        while !cursor.eat("}") {
            let key = cursor.string()?;
            cursor.expect(":")?;
            match key {
                "descr" if cursor.eat("[") => {
                    return Err(Error::invalid("a structured array is no tensor: save each field"));
                }
                "descr" => descr = Some(cursor.string()?),
                "fortran_order" => fortran_order = Some(cursor.boolean()?),
                "shape" => shape = Some(cursor.tuple()?),
                _ => return Err(damaged()),
            }
            cursor.eat(",");
        }
        let (Some(descr), Some(fortran_order), Some(shape)) = (descr, fortran_order, shape) else {
            return Err(damaged());
        };
        let spec = match descr {
            "<c8" | ">c8" => Spec::complex(&shape)?,
            _ => Spec::new(dtype(descr)?, &shape)?,
        };
        Ok(Self { spec, big_endian: descr.starts_with('>'), fortran_order, len })
    }

    /// The header for `spec`, padded so that the elements are aligned.
    pub(super) fn render(spec: &Spec) -> Vec<u8> {
        let (kind, size) = match spec.is_complex() {
            true => ('c', 8),
            false => (char::from(spec.dtype().numpy_kind()), spec.dtype().size()),
        };
        let order = if size == 1 { '|' } else { '<' };
        let shape: String = spec.outer_shape().iter().map(|n| format!("{n}, ")).collect();
        let literal = format!(
            "{{'descr': '{order}{kind}{size}', 'fortran_order': False, 'shape': ({shape}), }}"
        );
        let len = (10 + literal.len() + 1).next_multiple_of(64) - 10;
        let padded = format!("{literal:<0$}\n", len - 1);
        [MAGIC, &[1, 0], &(len as u16).to_le_bytes(), padded.as_bytes()].concat()
    }
}

fn dtype(descr: &str) -> Result<DType> {
    let code = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
    let known = match code.as_bytes() {
        [b'O', ..] => {
            return Err(Error::invalid(
                "an object array holds pickles, which are never loaded: save each array under \
                 its own name, as np.savez(path, **arrays) does",
            ));
        }
        [kind, size @ b'1'..=b'8'] => DType::from_numpy(*kind, usize::from(size - b'0')),
        _ => None,
    };
    known.ok_or_else(|| Error::invalid(format!("dtype {} is not supported", text::line(descr))))
}

fn damaged() -> Error {
    Error::invalid("the npy header is damaged")
}

struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.0.trim_start().strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        self.eat(token).then_some(()).ok_or_else(damaged)
    }

    fn string(&mut self) -> Result<&'a str> {
        let quote = ["'", "\""].into_iter().find(|quote| self.eat(quote)).ok_or_else(damaged)?;
        let (string, rest) = self.0.split_once(quote).ok_or_else(damaged)?;
        self.0 = rest;
        Ok(string)
    }

    fn boolean(&mut self) -> Result<bool> {
        if self.eat("True") { Ok(true) } else { self.expect("False").map(|()| false) }
    }

    fn tuple(&mut self) -> Result<Vec<usize>> {
        self.expect("(")?;
        let (inside, rest) = self.0.split_once(')').ok_or_else(damaged)?;
        self.0 = rest;
        // Python 2 wrote an L after a long integer.
        let number = |item: &str| item.trim().trim_end_matches('L').parse().map_err(|_| damaged());
        inside.trim().split_terminator(',').map(number).collect()
    }
}
