//! The schemes of compression: their text, and the sizes of their blocks.
//!
//! A coded tensor is its blocks, one after the other. Each starts with its scale as an `f32`, and an
//! element's difference is its level times that scale. A block's length follows from its count of
//! elements, so any block can be found without reading the others.

use std::fmt;
use std::str::FromStr;

use redpoll_sys::text;

use crate::{Error, Result};

/// The bytes of a block's scale.
pub(super) const SCALE: usize = size_of::<f32>();
pub(super) const INT8_BLOCK: usize = 256;
pub(super) const INT4_BLOCK: usize = 64;
/// A multiple of the other two block lengths.
pub(super) const TOP_K_BLOCK: usize = 4096;

const DEFAULT_KEEP: f64 = 0.01;

/// How a model's change is coded, parsed from `int8`, `int4` or `topk:keep=0.01`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Compression(pub(super) Scheme);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scheme {
    /// A signed byte for each element.
    Int8,
    /// Four signed bits for each element, the first of two in the low half of their byte.
    Int4,
    /// For this share of the elements, their rising indices as `u16`, and then a signed byte for each.
    TopK { keep: f64 },
}

impl Scheme {
    /// The elements of a whole block. A tensor's last block may have fewer.
    pub(super) fn block(self) -> usize {
        match self {
            Self::Int8 => INT8_BLOCK,
            Self::Int4 => INT4_BLOCK,
            Self::TopK { .. } => TOP_K_BLOCK,
        }
    }

    /// The bytes that so many `elements` take, from the start of a block.
    pub(super) fn coded_len(self, elements: usize) -> usize {
        let of_block = |len: usize| match self {
            _ if len == 0 => 0,
            Self::Int8 => SCALE + len,
            Self::Int4 => SCALE + len.div_ceil(2),
            Self::TopK { keep } => SCALE + 3 * ((keep * len as f64).round() as usize).max(1),
        };
        elements / self.block() * of_block(self.block()) + of_block(elements % self.block())
    }
}

impl Compression {
    /// Whether what a call's coding has lost is added to the next call's difference.
    #[doc(hidden)]
    pub fn has_feedback(self) -> bool {
        self.0 != Scheme::Int8
    }

    /// Whether the scheme leaves most elements unchanged.
    #[doc(hidden)]
    pub fn is_sparse(self) -> bool {
        matches!(self.0, Scheme::TopK { .. })
    }
}

fn parse(given: &str) -> Result<Scheme, String> {
    let (name, option) = given.split_once(':').unwrap_or((given, ""));
    match (name.trim(), option.trim()) {
        ("int8", "") => Ok(Scheme::Int8),
        ("int4", "") => Ok(Scheme::Int4),
        ("topk", "") => Ok(Scheme::TopK { keep: DEFAULT_KEEP }),
        ("topk", option) => match option.split_once('=') {
            Some((key, share)) if key.trim() == "keep" => match share.trim().parse() {
                Ok(keep) if keep > 0.0 && keep <= 1.0 => Ok(Scheme::TopK { keep }),
                _ => Err(format!("topk: keep must be above 0 and at most 1, not \"{share}\"")),
            },
            _ => Err(format!("topk has no option {option}; it takes keep, as in topk:keep=0.01")),
        },
        (name @ ("int8" | "int4"), _) => Err(format!("{name} has no options")),
        (name, _) => {
            Err(format!("no compression is called \"{name}\"; there are int8, int4, topk"))
        }
    }
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        parse(given).map(Self).map_err(|reason| Error::Invalid(text::line(&reason)))
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Scheme::Int8 => f.write_str("int8"),
            Scheme::Int4 => f.write_str("int4"),
            Scheme::TopK { keep } => write!(f, "topk:keep={keep}"),
        }
    }
}
