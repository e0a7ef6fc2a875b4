//! Each dtype's conversions, without branches, so that the compiler turns them into vector code.

use bytemuck::Pod;
use half::{bf16, f16};
use redpoll_tensor::Element;
use redpoll_tensor::float8::{self, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz};

/// Elements converted at once.
pub(super) const LANES: usize = 8;

/// How many bytes ahead of a read its memory is prefetched.
pub(super) const AHEAD: usize = 512;

/// Ends a step over `LANES` elements. Without it the compiler vectorises across steps as well, with
/// gathers, at a third of the speed.
#[inline(always)]
pub(super) fn end_step() {
    std::hint::black_box(());
}

/// The conversions that some processors have an instruction for.
pub(super) trait Isa {
    /// Whether `mul_add` is one instruction.
    const FUSES: bool = false;

    #[inline(always)]
    fn from_f16(halves: [u16; LANES]) -> [f32; LANES] {
        halves.map(|bits| f16::from_bits(bits).to_f32_const())
    }

    #[inline(always)]
    fn to_f16(values: [f32; LANES]) -> [u16; LANES] {
        values.map(|value| f16::from_f32_const(value).to_bits())
    }

    #[inline(always)]
    fn from_bf16(halves: [u16; LANES]) -> [f32; LANES] {
        halves.map(|bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline(always)]
    fn to_bf16(values: [f32; LANES]) -> [u16; LANES] {
        values.map(to_bf16)
    }

    /// [`round_to_odd`] of each of `values`.
    #[inline(always)]
    fn to_odd(values: &[f64; LANES]) -> [f32; LANES] {
        values.map(round_to_odd)
    }

    /// Asks for the memory at `address`, which need not be valid.
    #[inline(always)]
    fn prefetch(_address: *const u8) {}
}

pub(super) trait Lane: Element {
    /// A signed integer of the same size.
    type Key: Pod + Ord;

    /// Maps bits to a key that sorts as the value does, and back.
    fn flip(bits: Self::Key) -> Self::Key;

    fn is_finite(_bits: Self::Key) -> bool {
        true
    }

    fn narrow(value: f64) -> Self;

    /// Reads `LANES` elements.
    #[inline(always)]
    fn load<I: Isa>(bytes: &[u8]) -> [f64; LANES] {
        let mut values = [0.0; LANES];
        for (value, bytes) in values.iter_mut().zip(bytes.chunks_exact(size_of::<Self>())) {
            *value = Self::read(bytes).widen();
        }
        values
    }

    /// Writes `LANES` elements.
    #[inline(always)]
    fn store<I: Isa>(values: &[f64; LANES], bytes: &mut [u8]) {
        for (value, bytes) in values.iter().zip(bytes.chunks_exact_mut(size_of::<Self>())) {
            bytes.copy_from_slice(bytemuck::bytes_of(&Self::narrow(*value)));
        }
    }
}

macro_rules! integers {
    ($($type:ty, $key:ty, $offset:expr;)*) => {$(
        impl Lane for $type {
            type Key = $key;

            #[inline(always)]
            fn flip(bits: $key) -> $key {
                bits ^ $offset
            }

            #[inline(always)]
            fn narrow(value: f64) -> Self {
                value.round_ties_even() as Self
            }
        }
    )*};
}

integers! {
    u8, i8, i8::MIN; u16, i16, i16::MIN; u32, i32, i32::MIN; u64, i64, i64::MIN;
    i8, i8, 0; i16, i16, 0; i32, i32, 0; i64, i64, 0;
}

impl Lane for bool {
    type Key = i8;

    #[inline(always)]
    fn flip(bits: i8) -> i8 {
        i8::from(bits != 0)
    }

    #[inline(always)]
    fn narrow(value: f64) -> Self {
        value > 0.5
    }
}

macro_rules! float {
    ($key:ty, $infinity:expr) => {
        type Key = $key;

        #[inline(always)]
        fn flip(bits: $key) -> $key {
            bits ^ ((bits >> (<$key>::BITS - 1)) & <$key>::MAX)
        }

        #[inline(always)]
        fn is_finite(bits: $key) -> bool {
            bits & $infinity != $infinity
        }
    };
}

macro_rules! floats_of_8_bits {
    ($($type:ident),*) => {$(
        impl Lane for $type {
            type Key = i8;

            #[inline(always)]
            fn flip(bits: i8) -> i8 {
                bits ^ ((bits >> 7) & i8::MAX)
            }

            #[inline(always)]
            fn is_finite(bits: i8) -> bool {
                Self(bits as u8).widen().is_finite()
            }

            #[inline(always)]
            fn narrow(value: f64) -> Self {
                Self(float8::nearest(Self::DTYPE, value))
            }
        }
    )*};
}

floats_of_8_bits!(F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz);

impl Lane for f64 {
    float!(i64, 0x7ff << 52);

    #[inline(always)]
    fn narrow(value: f64) -> Self {
        value
    }
}

impl Lane for f32 {
    float!(i32, 0xff << 23);

    #[inline(always)]
    fn narrow(value: f64) -> Self {
        value as f32
    }
}

impl Lane for bf16 {
    float!(i16, 0xff << 7);

    #[inline(always)]
    fn narrow(value: f64) -> Self {
        Self::from_bits(to_bf16(round_to_odd(value)))
    }

    #[inline(always)]
    fn load<I: Isa>(bytes: &[u8]) -> [f64; LANES] {
        let singles = I::from_bf16(bytemuck::pod_read_unaligned(bytes));
        f32::load::<I>(bytemuck::cast_slice(&singles))
    }

    #[inline(always)]
    fn store<I: Isa>(values: &[f64; LANES], bytes: &mut [u8]) {
        bytes.copy_from_slice(bytemuck::cast_slice(&I::to_bf16(I::to_odd(values))));
    }
}

#[inline(always)]
fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let nearest = bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16;
    if value.is_nan() { 0x7fc0 } else { nearest as u16 }
}

impl Lane for f16 {
    float!(i16, 0x1f << 10);

    #[inline(always)]
    fn narrow(value: f64) -> Self {
        Self::from_f32_const(round_to_odd(value))
    }

    #[inline(always)]
    fn load<I: Isa>(bytes: &[u8]) -> [f64; LANES] {
        let singles = I::from_f16(bytemuck::pod_read_unaligned(bytes));
        f32::load::<I>(bytemuck::cast_slice(&singles))
    }

    #[inline(always)]
    fn store<I: Isa>(values: &[f64; LANES], bytes: &mut [u8]) {
        bytes.copy_from_slice(bytemuck::cast_slice(&I::to_f16(I::to_odd(values))));
    }
}

/// Cuts `value` to an `f32` whose last bit says whether anything was cut. Rounding that to a
/// narrower type gives what one rounding would; rounding to the nearest twice does not.
#[inline(always)]
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let back = f64::from(nearest);
    let cut = nearest.to_bits() - u32::from(back.abs() > value.abs());
    f32::from_bits(cut | u32::from(back != value))
}
