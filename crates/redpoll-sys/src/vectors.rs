//! Runs a simple loop on the widest vector instructions that the processor has.

/// Calls `work`, compiled for AVX-512 or AVX2 if the processor has either. Only code that is
/// inlined into `work` is compiled that way. The result is the same on every processor, since Rust
/// never fuses or reorders floats.
#[inline(always)]
pub fn on_widest<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,avx512f,avx512vl,avx512dq")]
        fn avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx2")]
        fn avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        if is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("avx512dq") {
            // SAFETY: a processor with these two extensions has AVX-512F and AVX2, which they build on.
            return unsafe { avx512(work) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2.
            return unsafe { avx2(work) };
        }
    }
    work()
}
