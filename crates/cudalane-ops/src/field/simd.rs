//! The processor's wider instructions, chosen at run time.

/// Runs `work`, compiled for wider vectors and multiplications if the processor has them.
#[inline(always)]
pub(crate) fn vectorised(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2") {
        #[target_feature(enable = "avx2,bmi2")]
        fn with_avx2(work: impl FnOnce()) {
            work();
        }
        // SAFETY: the processor has both features.
        return unsafe { with_avx2(work) };
    }
    work();
}
