//! Codes and decodes whole blocks, in loops that the compiler turns into vector instructions.
//!
//! `scalar.rs` has the same schemes as plain loops, and the tests compare the bits.

use redpoll_sys::vectors::on_widest;

use super::scheme::{INT4_BLOCK, INT8_BLOCK, SCALE, Scheme, TOP_K_BLOCK};

/// A larger difference is not coded, since a level times its scale could overflow.
pub(super) const LARGEST: f32 = f32::MAX / 2.0;

/// Adding this rounds a small number to an integer, half to even, and leaves the integer in the low
/// bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// The elements that are compared with a threshold at once.
const LANES: usize = 16;

/// Codes `differences`, which start a block, and leaves in each what its code has lost. Returns
/// false if a difference is NaN or past [`LARGEST`], and both buffers are then garbage.
pub(super) fn encode(scheme: Scheme, differences: &mut [f32], coded: &mut [u8]) -> bool {
    let coded = coded.chunks_mut(scheme.coded_len(scheme.block()));
    let mut blocks = differences.chunks_mut(scheme.block()).zip(coded);
    on_widest(
        #[inline(always)]
        || {
            for (block, coded) in &mut blocks {
                let (scale, body) = coded.split_at_mut(SCALE);
                // With a constant length, the compiler unrolls the loops.
                let found = match (scheme, block.len()) {
                    (Scheme::Int8, INT8_BLOCK) => {
                        int8(&mut block[..INT8_BLOCK], &mut body[..INT8_BLOCK])
                    }
                    (Scheme::Int8, _) => int8(block, body),
                    (Scheme::Int4, INT4_BLOCK) => {
                        int4(&mut block[..INT4_BLOCK], &mut body[..INT4_BLOCK / 2])
                    }
                    (Scheme::Int4, _) => int4(block, body),
                    (Scheme::TopK { .. }, _) => top_k(block, body),
                };
                let Some(found) = found else { return false };
                scale.copy_from_slice(&found.to_le_bytes());
            }
            true
        },
    )
}

/// The bits of an absolute value. They have the order of the numbers, with NaN last.
#[inline(always)]
fn magnitude(value: f32) -> u32 {
    value.to_bits() & (u32::MAX >> 1)
}

/// The levels of one block, from `-top` to `top`.
#[derive(Clone, Copy)]
struct Levels {
    top: f32,
    scale: f32,
    divisor: f32,
}

impl Levels {
    #[inline(always)]
    fn of(block: &[f32], top: f32) -> Option<Self> {
        let largest = block.iter().fold(0, |most, value| most.max(magnitude(*value)));
        let scale = f32::from_bits(largest) / top;
        let divisor = if scale == 0.0 { 1.0 } else { scale };
        (largest <= LARGEST.to_bits()).then_some(Self { top, scale, divisor })
    }

    /// The level of `value` in two's complement. The rounding error is left in `value`.
    #[inline(always)]
    fn take(self, value: &mut f32) -> u8 {
        // A subnormal scale is so coarse that the quotient can be past the top.
        let quotient = *value / self.divisor;
        let quotient = if quotient > self.top { self.top } else { quotient };
        let shifted = if quotient < -self.top { -self.top } else { quotient } + ROUNDER;
        *value -= (shifted - ROUNDER) * self.scale;
        shifted.to_bits() as u8
    }
}

#[inline(always)]
fn int8(block: &mut [f32], body: &mut [u8]) -> Option<f32> {
    let levels = Levels::of(block, 127.0)?;
    for (value, byte) in block.iter_mut().zip(body) {
        *byte = levels.take(value);
    }
    Some(levels.scale)
}

#[inline(always)]
fn int4(block: &mut [f32], body: &mut [u8]) -> Option<f32> {
    let (levels, mut each) = (Levels::of(block, 7.0)?, [0; INT4_BLOCK]);
    for (value, byte) in block.iter_mut().zip(&mut each) {
        *byte = levels.take(value);
    }
    for (byte, pair) in body.iter_mut().zip(each.as_chunks::<2>().0) {
        let pair = u16::from_le_bytes(*pair) & 0x0f0f;
        *byte = (pair | pair >> 4) as u8;
    }
    Some(levels.scale)
}

#[inline(always)]
fn top_k(block: &mut [f32], body: &mut [u8]) -> Option<f32> {
    let (levels, count) = (Levels::of(block, 127.0)?, body.len() / 3);
    let threshold = lower_bound(block, count);
    // The lowest keys are those of the largest magnitudes and, among equals, of the lowest indices.
    let mut keys = Vec::with_capacity(4 * count);
    for (start, lanes) in (0_u64..).step_by(LANES).zip(block.chunks(LANES)) {
        let passes =
            |(lane, value): (usize, &f32)| u32::from(magnitude(*value) >= threshold) << lane;
        let mut passing = match lanes.first_chunk::<LANES>() {
            Some(whole) => whole.iter().enumerate().map(passes).sum(),
            None => lanes.iter().enumerate().map(passes).sum::<u32>(),
        };
        while passing != 0 {
            let lane = passing.trailing_zeros();
            keys.push(
                u64::from(!magnitude(lanes[lane as usize])) << 16 | (start + u64::from(lane)),
            );
            passing &= passing - 1;
        }
    }
    let last = *keys.clone().select_nth_unstable(count - 1).1;
    let kept = keys.into_iter().filter(|key| *key <= last).map(|key| key as u16);
    let (indices, values) = body.split_at_mut(2 * count);
    for ((index, place), byte) in kept.zip(indices.as_chunks_mut().0).zip(values) {
        (*place, *byte) = (index.to_le_bytes(), levels.take(&mut block[usize::from(index)]));
    }
    Some(levels.scale)
}

/// A magnitude that at least `count` elements of `block` reach, and as a rule few more. The block is
/// taken as rows of a table, and this is the `count`th largest of the columns' maxima.
#[inline(always)]
fn lower_bound(block: &[f32], count: usize) -> u32 {
    let columns = (2 * count).next_multiple_of(8 * LANES).min(block.len());
    let mut maxima = vec![0; columns];
    for row in block.chunks(columns) {
        for (most, value) in maxima.iter_mut().zip(row) {
            *most = magnitude(*value).max(*most);
        }
    }
    *maxima.select_nth_unstable(columns - count).1
}

/// Sets `differences`, which start a block, to what `coded` stands for. Any bytes are safe.
pub(super) fn decode(scheme: Scheme, coded: &[u8], differences: &mut [f32]) {
    let coded = coded.chunks(scheme.coded_len(scheme.block()));
    let mut blocks = differences.chunks_mut(scheme.block()).zip(coded);
    on_widest(
        #[inline(always)]
        || {
            for (block, coded) in &mut blocks {
                let Some((scale, body)) = coded.split_first_chunk() else { return };
                let scale = f32::from_le_bytes(*scale);
                let of_level = |level: i8| f32::from(level) * scale;
                match scheme {
                    Scheme::Int8 => {
                        for (value, byte) in block.iter_mut().zip(body) {
                            *value = of_level(*byte as i8);
                        }
                    }
                    Scheme::Int4 => {
                        let mut each = [[0; 2]; INT4_BLOCK / 2];
                        for (pair, byte) in each.iter_mut().zip(body) {
                            *pair = (u16::from(*byte) << 8 | u16::from(*byte << 4)).to_le_bytes();
                        }
                        for (value, byte) in block.iter_mut().zip(each.as_flattened()) {
                            *value = of_level(*byte as i8 >> 4);
                        }
                    }
                    Scheme::TopK { .. } => {
                        block.fill(0.0);
                        let (indices, levels) = body.split_at(body.len() / 3 * 2);
                        for (index, level) in indices_in(indices).zip(levels) {
                            if let Some(value) = block.get_mut(index) {
                                *value = of_level(*level as i8);
                            }
                        }
                    }
                }
            }
        },
    );
}

pub(super) fn indices_in(bytes: &[u8]) -> impl Iterator<Item = usize> + Clone {
    const { assert!(TOP_K_BLOCK <= 1 << u16::BITS) };
    bytes.as_chunks().0.iter().map(|index| u16::from_le_bytes(*index).into())
}
