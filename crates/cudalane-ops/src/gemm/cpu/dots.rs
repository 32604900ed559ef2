//! A few rows of A against a K-major B, as in decoding: dot products that read B once, in its own
//! type, and widen it in registers.

use crate::Float;
use crate::float::ViaF32;
use crate::gemm::problem::Problem;

/// With more rows than this, packing B for the `gemm` crate pays.
const MOST_ROWS: usize = 16;
/// With a shorter k, adding up the lanes costs too much.
const LEAST_K: usize = 32;
const LANES: usize = 8;
/// The rows of B that are read together. Each is a stream that the processor prefetches.
const COLUMNS: usize = 4;

pub fn serves(problem: &Problem) -> bool {
    let Problem { a, b, k, .. } = problem;
    a.rows <= MOST_ROWS && *k >= LEAST_K && a.is_k_major() && b.is_k_major()
}

/// A matrix, and the distance between its rows.
type Rows<'a, T> = (&'a [T], usize);

/// Sets `c`, which is dense and has `m` rows, to a·bᵀ.
pub fn multiply<T: Float>([m, k]: [usize; 2], a: Rows<f32>, b: Rows<T>, c: &mut [f32]) {
    let n = c.len() / m;
    for column in (0..n).step_by(COLUMNS) {
        // Past the end of B, its last row serves again.
        let of_b = std::array::from_fn(|j| &b.0[(column + j).min(n - 1) * b.1..][..k]);
        let of_a = |row: usize| &a.0[row * a.1..][..k];
        for row in (0..m).step_by(2) {
            let sums: &[_] = match m - row {
                1 => &dots([of_a(row)], of_b),
                _ => &dots([of_a(row), of_a(row + 1)], of_b),
            };
            for (line, sums) in c[row * n..].chunks_exact_mut(n).zip(sums) {
                line[column..].iter_mut().zip(sums).for_each(|(to, sum)| *to = *sum);
            }
        }
    }
}

/// The product of each of `a` with each of `b`, which all have one length.
fn dots<T: Float, const ROWS: usize>(
    a: [&[f32]; ROWS],
    b: [&[T]; COLUMNS],
) -> [[f32; COLUMNS]; ROWS] {
    let (k, whole) = (b[0].len(), b[0].len() / LANES * LANES);
    let mut sums = in_vectors(a, b, whole);
    for at in whole..k {
        for (sums, a) in sums.iter_mut().zip(a) {
            sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a[at] * b[at].widen());
        }
    }
    sums
}

/// [`dots`] over the first `k`, which is a multiple of [`LANES`].
fn in_vectors<T: Float, const ROWS: usize>(
    a: [&[f32]; ROWS],
    b: [&[T]; COLUMNS],
    k: usize,
) -> [[f32; COLUMNS]; ROWS] {
    #[cfg(target_arch = "x86_64")]
    if avx2::is_present() {
        // SAFETY: the processor has the instructions.
        return unsafe { avx2::dots(a, b, k) };
    }
    a.map(|a| b.map(|b| portable_dot(&a[..k], b)))
}

/// The compiler turns the lanes into whatever vectors the processor always has.
fn portable_dot<T: Float>(a: &[f32], b: &[T]) -> f32 {
    let mut lanes = [0.0; LANES];
    for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
        lanes = std::array::from_fn(|lane| lanes[lane] + a[lane] * b[lane].widen());
    }
    lanes.iter().sum()
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{COLUMNS, LANES};
    use crate::Float;
    use crate::float::ElementType;

    pub fn is_present() -> bool {
        is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
    }

    /// # Safety
    /// `from` points to [`LANES`] elements.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn load<T: Float>(from: *const T) -> __m256 {
        // SAFETY: by the caller's promise.
        unsafe {
            match T::ELEMENT_TYPE {
                ElementType::F32 => _mm256_loadu_ps(from.cast()),
                ElementType::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
                ElementType::Bf16 => {
                    // One shuffle puts each element above two bytes of zeros.
                    #[rustfmt::skip]
                    let places = _mm256_setr_epi32(
                        0x0100_8080, 0x0302_8080, 0x0504_8080, 0x0706_8080,
                        0x0908_8080, 0x0b0a_8080, 0x0d0c_8080, 0x0f0e_8080,
                    );
                    let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast()));
                    _mm256_castsi256_ps(_mm256_shuffle_epi8(twice, places))
                }
            }
        }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn dots<T: Float, const ROWS: usize>(
        a: [&[f32]; ROWS],
        b: [&[T]; COLUMNS],
        k: usize,
    ) -> [[f32; COLUMNS]; ROWS] {
        let (a, b) = (a.map(|a| a[..k].as_ptr()), b.map(|b| b[..k].as_ptr()));
        let mut sums = [[_mm256_setzero_ps(); COLUMNS]; ROWS];
        for step in 0..k / LANES {
            let at = step * LANES;
            // SAFETY: each row was cut to k elements, and these lie within them.
            let of_b = unsafe {
                [load(b[0].add(at)), load(b[1].add(at)), load(b[2].add(at)), load(b[3].add(at))]
            };
            // The next rows of a dense B follow these.
            #[allow(unused_unsafe, reason = "the oldest supported Rust needs it")]
            // SAFETY: a prefetch takes any address.
            unsafe {
                _mm_prefetch::<_MM_HINT_T0>(b[0].wrapping_add(COLUMNS * (k + at)).cast());
            }
            for row in 0..ROWS {
                // SAFETY: as above.
                let of_a = unsafe { load(a[row].add(at)) };
                for column in 0..COLUMNS {
                    sums[row][column] = _mm256_fmadd_ps(of_a, of_b[column], sums[row][column]);
                }
            }
        }
        let mut totals = [[0.0; COLUMNS]; ROWS];
        for (total, [w, x, y, z]) in totals.iter_mut().zip(sums) {
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(w, x), _mm256_hadd_ps(y, z));
            *total = bytemuck::cast(_mm_add_ps(
                _mm256_castps256_ps128(halves),
                _mm256_extractf128_ps::<1>(halves),
            ));
        }
        totals
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    /// Small integers make every order of summation exact.
    #[test]
    fn the_portable_dot_agrees_with_the_one_in_use() {
        let a: Vec<f32> = (0..40).map(|at| (at % 7 - 3) as f32).collect();
        let b: Vec<_> = (0..43).map(|at| bf16::from_f32((at * at % 11) as f32)).collect();
        let rows = std::array::from_fn(|row| &b[row..row + 40]);
        assert_eq!(dots([&a], rows), [rows.map(|row| portable_dot(&a, row))]);
    }
}
