//! The conversions of x86-64 processors with AVX2, F16C and FMA.

use std::arch::x86_64::*;

use bytemuck::cast;

use redpoll_tensor::DType;

use super::backend::Ends;
use super::lanes::{Isa, LANES};
use super::mean;

/// Only [`Avx2::detect`] makes one, so its kernels run only where their instructions exist.
pub(super) struct Avx2 {
    /// Whether the processor has AVX-512 too. Only the mean uses it.
    has_avx512: bool,
}

impl Avx2 {
    pub(super) fn detect() -> Option<&'static Self> {
        let able = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("fma");
        let has_avx512 =
            is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vl");
        able.then_some(if has_avx512 {
            &Self { has_avx512: true }
        } else {
            &Self { has_avx512: false }
        })
    }

    #[cfg(test)]
    pub(super) fn without_avx512() -> Option<&'static Self> {
        Self::detect().map(|_| &Self { has_avx512: false })
    }

    /// [`mean::add_rows`], on the widest vectors that the processor has.
    pub(super) fn add_exact_rows(
        &self,
        dtype: DType,
        rows: &[&[u8]],
        weights: &[f64],
        sums: &mut [f64],
        ends: Ends<'_>,
    ) {
        #[target_feature(enable = "avx2,f16c,fma")]
        fn avx2(dtype: DType, rows: &[&[u8]], weights: &[f64], sums: &mut [f64], ends: Ends<'_>) {
            mean::add_rows::<Avx2>(dtype, rows, weights, sums, ends);
        }
        #[target_feature(enable = "avx2,f16c,fma,avx512f,avx512vl")]
        fn avx512(dtype: DType, rows: &[&[u8]], weights: &[f64], sums: &mut [f64], ends: Ends<'_>) {
            mean::add_rows::<Avx2>(dtype, rows, weights, sums, ends);
        }
        let kernel = if self.has_avx512 { avx512 } else { avx2 };
        // SAFETY: `detect` found AVX2, F16C and FMA, and set `has_avx512` only if it also found
        // AVX-512F and AVX-512VL.
        unsafe { kernel(dtype, rows, weights, sums, ends) }
    }
}

impl Isa for Avx2 {
    const FUSES: bool = true;

    #[inline(always)]
    fn from_f16(halves: [u16; LANES]) -> [f32; LANES] {
        // SAFETY: only this back end's kernels get here, and it has F16C.
        cast(unsafe { _mm256_cvtph_ps(cast(halves)) })
    }

    #[inline(always)]
    fn to_f16(values: [f32; LANES]) -> [u16; LANES] {
        // SAFETY: only this back end's kernels get here, and it has F16C.
        cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(values)) })
    }

    #[inline(always)]
    fn from_bf16(halves: [u16; LANES]) -> [f32; LANES] {
        // SAFETY: every x86-64 processor has SSE2.
        unsafe {
            let (zero, halves) = (_mm_setzero_si128(), cast(halves));
            cast([_mm_unpacklo_epi16(zero, halves), _mm_unpackhi_epi16(zero, halves)])
        }
    }

    #[inline(always)]
    fn to_bf16(values: [f32; LANES]) -> [u16; LANES] {
        // SAFETY: only this back end's kernels get here, and it has AVX2.
        cast(unsafe { to_bf16(cast(values)) })
    }

    #[inline(always)]
    fn to_odd(values: &[f64; LANES]) -> [f32; LANES] {
        let [low, high] = cast::<_, [__m256d; 2]>(*values);
        // SAFETY: only this back end's kernels get here, and it has AVX2.
        unsafe { cast([to_odd(low), to_odd(high)]) }
    }

    #[inline(always)]
    fn prefetch(address: *const u8) {
        // SAFETY: a prefetch reads nothing, and faults on no address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn to_odd(values: __m256d) -> __m128 {
    let nearest = _mm256_cvtpd_ps(values);
    let back = _mm256_cvtps_pd(nearest);
    let sign = _mm256_set1_pd(-0.0);
    // Each mask is −1 in the lanes where its comparison holds.
    let grew =
        _mm256_cmp_pd::<_CMP_GT_OQ>(_mm256_andnot_pd(sign, back), _mm256_andnot_pd(sign, values));
    let inexact = _mm256_cmp_pd::<_CMP_NEQ_UQ>(back, values);
    let cut = _mm_add_epi32(_mm_castps_si128(nearest), narrow(grew));
    _mm_castsi128_ps(_mm_or_si128(cut, _mm_srli_epi32::<31>(narrow(inexact))))
}

/// Four masks of 64 bits as four of 32.
#[inline]
#[target_feature(enable = "avx2")]
fn narrow(masks: __m256d) -> __m128i {
    let [low, high] = cast::<_, [__m128; 2]>(masks);
    _mm_castps_si128(_mm_shuffle_ps::<0b10_00_10_00>(low, high))
}

#[inline]
#[target_feature(enable = "avx2")]
fn to_bf16(values: __m256) -> __m128i {
    let bits = _mm256_castps_si256(values);
    let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
    let raised = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
    let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(values, values));
    let halves =
        _mm256_blendv_epi8(_mm256_srli_epi32::<16>(raised), _mm256_set1_epi32(0x7fc0), is_nan);
    let [low, high] = cast::<_, [__m128i; 2]>(halves);
    _mm_packus_epi32(low, high)
}
