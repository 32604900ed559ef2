//! Plonky3's transforms, on a device.

use std::marker::PhantomData;

use cudalane::{Buffer, Error, Result, Stream};
use cudalane_ops::ntt::{Basis, Batch, Lde, Ntt, Order};
use p3_dft::TwoAdicSubgroupDft;
use p3_matrix::Matrix;
use p3_matrix::bitrev::{BitReversedMatrixView, BitReversibleMatrix};
use p3_matrix::dense::RowMajorMatrix;

use crate::fallback::Fallback;
use crate::field::{Field, from_words, words};

/// Unmapping this many elements takes about a millisecond.
const SLOW_TO_FREE: usize = 1 << 21;

/// A `TwoAdicSubgroupDft` that replaces any of Plonky3's, and gives the same results.
///
/// Each call uploads its matrix and downloads the result. The [`Default`] runs on
/// [`Device::auto`](cudalane::Device::auto).
///
/// If the device fails, as when a matrix does not fit, the call runs on the CPU instead, and
/// [`take_failure`](Self::take_failure) says why. Like Plonky3's own, it panics if a height is not a
/// power of two within the field's two-adicity.
///
/// ```
/// use cudalane_plonky3::Dft;
/// use p3_baby_bear::BabyBear;
/// use p3_dft::TwoAdicSubgroupDft;
///
/// let dft = Dft::new(&cudalane::Device::auto()?.stream()?)?;
/// assert_eq!(dft.dft(BabyBear::new_array([3, 1]).to_vec()), BabyBear::new_array([4, 2]));
/// assert!(dft.take_failure().is_none());
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Dft<F> {
    fallback: Fallback,
    field: PhantomData<F>,
}

impl<F: Field> Dft<F> {
    /// Transforms that run on `stream`.
    ///
    /// # Errors
    /// In a dry run, which has no results to return.
    pub fn new(stream: &Stream) -> Result<Self> {
        Ok(Self { fallback: Fallback::new(stream)?, field: PhantomData })
    }

    /// The first error that sent work to the CPU since the last call, here or in a clone.
    pub fn take_failure(&self) -> Option<Error> {
        self.fallback.take_failure()
    }

    /// Gives `transform` the matrix on the device, and returns its result as a matrix as wide.
    fn apply(
        &self,
        matrix: RowMajorMatrix<F>,
        transform: impl Fn(&Stream, Buffer<u32>) -> Result<Buffer<u32>>,
    ) -> RowMajorMatrix<F> {
        let _span = tracing::info_span!("cudalane dft").entered();
        let RowMajorMatrix { values, width, .. } = matrix;
        let result = self
            .fallback
            .run(|stream| stream.download(&transform(stream, stream.upload(words(&values))?)?));
        if values.len() >= SLOW_TO_FREE {
            rayon::spawn(move || free_in_steps(values));
        }
        RowMajorMatrix::new(from_words(result), width)
    }
}

/// While a thread unmaps memory, no other can map any. This gives them turns.
fn free_in_steps<T>(mut values: Vec<T>) {
    let start = values.as_ptr();
    // An allocator that moves a vector to shrink it would copy it at every step.
    while values.len() > SLOW_TO_FREE && values.as_ptr() == start {
        values.truncate(values.len() - SLOW_TO_FREE);
        values.shrink_to_fit();
    }
}

/// The plan for the columns of a matrix, on the coset of `shift`.
fn plan<F: Field>(stream: &Stream, [height, width]: [usize; 2], shift: F) -> Result<Ntt<u32>> {
    let plan = Ntt::new(stream, &F::on_device(), height)?.with_batch(Batch::Interleaved(width));
    plan.with_shift(shift.as_canonical_u32())
}

impl<F> Default for Dft<F> {
    fn default() -> Self {
        Self { fallback: Fallback::auto(), field: PhantomData }
    }
}

impl<F: Field> TwoAdicSubgroupDft<F> for Dft<F> {
    /// The rows are stored in bit-reversed order, which is the one that FRI commits to.
    type Evaluations = BitReversedMatrixView<RowMajorMatrix<F>>;

    fn dft_batch(&self, matrix: RowMajorMatrix<F>) -> Self::Evaluations {
        self.coset_dft_batch(matrix, F::ONE)
    }

    fn coset_dft_batch(&self, mut matrix: RowMajorMatrix<F>, shift: F) -> Self::Evaluations {
        if shift.is_zero() {
            // Every point is zero, where only the constant terms count.
            matrix.values.iter_mut().skip(matrix.width).for_each(|x| *x = F::ZERO);
            return self.dft_batch(matrix);
        }
        let shape = [matrix.height(), matrix.width];
        let evaluate = |stream: &Stream, mut data| {
            let plan = plan(stream, shape, shift)?.with_order(Order::Nr);
            plan.forward_in_place(stream, &mut data).map(|()| data)
        };
        self.apply(matrix, evaluate).bit_reverse_rows()
    }

    fn idft_batch(&self, matrix: RowMajorMatrix<F>) -> RowMajorMatrix<F> {
        self.coset_idft_batch(matrix, F::ONE)
    }

    fn coset_idft_batch(&self, matrix: RowMajorMatrix<F>, shift: F) -> RowMajorMatrix<F> {
        let shape = [matrix.height(), matrix.width];
        self.apply(matrix, |stream, mut data| {
            plan(stream, shape, shift)?.inverse_in_place(stream, &mut data).map(|()| data)
        })
    }

    fn coset_lde_batch(
        &self,
        matrix: RowMajorMatrix<F>,
        added_bits: usize,
        shift: F,
    ) -> Self::Evaluations {
        if shift.is_zero() {
            return self.coset_lde_batch_with_transform(matrix, added_bits, shift, |_, _| {});
        }
        // Any factor that this lowers is past both fields' two-adicity, and still is.
        let (height, width, factor) = (matrix.height(), matrix.width, 1 << added_bits.min(31));
        let extend = |stream: &Stream, input: Buffer<u32>| {
            let plan = Lde::new(stream, &F::on_device(), height, factor)?
                .with_shift(shift.as_canonical_u32())?
                .with_input(Basis::Evaluations)
                .with_batch(Batch::Interleaved(width))
                .with_order(Order::Nr);
            let mut output = stream.zeros(input.len().saturating_mul(factor))?;
            plan.extend(stream, &input, &mut output).map(|()| output)
        };
        self.apply(matrix, extend).bit_reverse_rows()
    }
}
