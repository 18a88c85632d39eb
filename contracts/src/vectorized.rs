//! Chooses the processor's vector instructions at run time.

/// Runs `work` with AVX2 and its companions where the processor has them, so that one binary suits
/// old and new machines. Only what is inlined into `work` gains, so mark it and what it calls
/// `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = fearless_simd::Level::new().as_avx2() {
        return fearless_simd::Simd::vectorize(avx2, work);
    }
    work()
}
