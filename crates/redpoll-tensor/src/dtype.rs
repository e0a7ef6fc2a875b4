//! The types of tensors' elements.

use std::fmt;

use half::{bf16, f16};

use crate::float8::{self, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz};

/// The type of a tensor's elements. For complex numbers, see [`Spec::complex`](crate::Spec::complex).
// The discriminants are the codec's tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    Bool = 0,
    U8 = 1,
    I8 = 2,
    U16 = 3,
    I16 = 4,
    U32 = 5,
    I32 = 6,
    U64 = 7,
    I64 = 8,
    F16 = 9,
    BF16 = 10,
    F32 = 11,
    F64 = 12,
    F8E4M3 = 13,
    F8E5M2 = 14,
    F8E4M3Fnuz = 15,
    F8E5M2Fnuz = 16,
}

impl DType {
    /// Every dtype.
    pub const ALL: &[Self] = {
        use DType::*;
        &[
            Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64, F8E4M3, F8E5M2,
            F8E4M3Fnuz, F8E5M2Fnuz,
        ]
    };

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::F8E4M3 | Self::F8E5M2 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64) || self.is_float8()
    }

    #[doc(hidden)]
    pub const fn is_float8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz)
    }

    /// The name that NumPy and PyTorch share.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U8 => "uint8",
            Self::I8 => "int8",
            Self::U16 => "uint16",
            Self::I16 => "int16",
            Self::U32 => "uint32",
            Self::I32 => "int32",
            Self::U64 => "uint64",
            Self::I64 => "int64",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::F8E4M3 => "float8_e4m3fn",
            Self::F8E5M2 => "float8_e5m2",
            Self::F8E4M3Fnuz => "float8_e4m3fnuz",
            Self::F8E5M2Fnuz => "float8_e5m2fnuz",
        }
    }

    /// The letter for this type in NumPy's array protocol, where the types of `ml_dtypes` count as
    /// raw bytes.
    #[doc(hidden)]
    pub const fn numpy_kind(self) -> u8 {
        match self {
            Self::Bool => b'b',
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => b'u',
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => b'i',
            Self::F16 | Self::F32 | Self::F64 => b'f',
            _ => b'V',
        }
    }

    /// The type with this letter and size in NumPy's array protocol.
    #[doc(hidden)]
    pub fn from_numpy(kind: u8, size: usize) -> Option<Self> {
        // One raw byte could be any of the 8-bit floats.
        let mut known = Self::ALL.iter().copied().filter(|dtype| !dtype.is_float8());
        known.find(|dtype| dtype.numpy_kind() == kind && dtype.size() == size)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold.
pub trait Element: sealed::Sealed + bytemuck::NoUninit + Send + Sync {
    /// The matching dtype.
    const DTYPE: DType;

    /// Reads one element from its `DTYPE.size()` bytes, wherever they are aligned.
    #[doc(hidden)]
    fn read(bytes: &[u8]) -> Self;

    /// The nearest `f64`.
    #[doc(hidden)]
    fn widen(self) -> f64;
}

macro_rules! elements {
    ($($type:ty, $dtype:ident, $read:expr, $widen:expr;)*) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn read(bytes: &[u8]) -> Self {
                $read(bytes)
            }

            #[inline(always)]
            fn widen(self) -> f64 {
                $widen(self)
            }
        }
    )*};
}

elements! {
    bool, Bool, |bytes: &[u8]| bytes[0] != 0, f64::from;
    u8, U8, bytemuck::pod_read_unaligned, f64::from;
    i8, I8, bytemuck::pod_read_unaligned, f64::from;
    u16, U16, bytemuck::pod_read_unaligned, f64::from;
    i16, I16, bytemuck::pod_read_unaligned, f64::from;
    u32, U32, bytemuck::pod_read_unaligned, f64::from;
    i32, I32, bytemuck::pod_read_unaligned, f64::from;
    u64, U64, bytemuck::pod_read_unaligned, |x| x as f64;
    i64, I64, bytemuck::pod_read_unaligned, |x| x as f64;
    f16, F16, bytemuck::pod_read_unaligned, f16::to_f64_const;
    bf16, BF16, bytemuck::pod_read_unaligned,
        |x: bf16| f64::from(f32::from_bits(u32::from(x.to_bits()) << 16));
    f32, F32, bytemuck::pod_read_unaligned, f64::from;
    f64, F64, bytemuck::pod_read_unaligned, |x| x;
}

macro_rules! float8_elements {
    ($($type:ident),*) => {elements! {$(
        $type, $type, |bytes: &[u8]| $type(bytes[0]),
            |x: $type| (&const { float8::values(DType::$type) })[usize::from(x.0)];
    )*}};
}

float8_elements!(F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz);

/// Evaluates `$body` with `$T` as the [`Element`] type of `$dtype`.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@match $dtype, $T, $body, Bool bool, U8 u8, I8 i8, U16 u16, I16 i16,
            U32 u32, I32 i32, U64 u64, I64 i64, F16 half::f16, BF16 half::bf16, F32 f32, F64 f64,
            F8E4M3 $crate::float8::F8E4M3, F8E5M2 $crate::float8::F8E5M2,
            F8E4M3Fnuz $crate::float8::F8E4M3Fnuz, F8E5M2Fnuz $crate::float8::F8E5M2Fnuz)
    };
    (@match $dtype:expr, $T:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $type;
                $body
            })*
            #[allow(unreachable_patterns)]
            other => unreachable!("{other} is missing from with_element!"),
        }
    };
}
