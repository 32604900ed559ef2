//! Matrix products.
//!
//! cuBLAS is column-major, and a row-major matrix is its own transpose there. So it is asked for
//! Cᵀ = op(B)ᵀ·op(A)ᵀ, which swaps A with B and m with n.

use std::ffi::c_int;

use cudalane_sys::cublas::*;

use super::element::Stored;
use super::handle::narrow;
use super::{Blas, Element, Layout, Product, Real};
use crate::backend::host;
use crate::error::ensure;
use crate::{DeviceKind, Result, Stream, View, ViewMut};

const OPERATION: &str = "gemm";
/// The CPU multiplies blocks of C with this side, which bounds the scratch memory that they take.
const BLOCK: usize = 1024;

/// A product's sizes as cuBLAS takes them, with A's before B's.
#[derive(Clone, Copy)]
struct Sizes {
    operations: [cublasOperation_t; 2],
    m: c_int,
    n: c_int,
    k: c_int,
    leading: [c_int; 3],
    batches: c_int,
}

impl Sizes {
    fn new(product: &Product, [a, b, c]: &[Layout; 3]) -> Result<Self> {
        let leading = |layout: &Layout, transposed| {
            let stored = match transposed {
                true => layout.column_stride.max(layout.rows),
                false => layout.row_stride.max(layout.columns),
            };
            narrow(OPERATION, stored.max(1))
        };
        let [flip_a, flip_b] = product.transposed;
        Ok(Self {
            operations: product.transposed.map(|flip| if flip { CUBLAS_OP_T } else { CUBLAS_OP_N }),
            m: narrow(OPERATION, product.m)?,
            n: narrow(OPERATION, product.n)?,
            k: narrow(OPERATION, product.k)?,
            leading: [leading(a, flip_a)?, leading(b, flip_b)?, leading(c, false)?],
            batches: narrow(OPERATION, product.batches)?,
        })
    }
}

impl Blas {
    /// Queues C = α·op(A)·op(B) + β·C, for one product or a strided batch. β = 0 never reads C,
    /// and α = 0 reads neither A nor B.
    #[allow(clippy::too_many_arguments)]
    pub fn gemm<'a, T: Element>(
        &self,
        stream: &Stream,
        product: Product,
        alpha: T::Scalar,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'a, T>>,
        beta: T::Scalar,
        c: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.strided::<T, T>(stream, product, [alpha, beta], [a.into(), b.into()], c.into())
    }

    /// Like [`gemm`](Self::gemm), but C is f32 whatever A and B are, so the sums are not rounded.
    #[allow(clippy::too_many_arguments)]
    #[doc(alias = "cublasGemmEx", alias = "mixed precision")]
    pub fn gemm_to_f32<'a, T: Element<Scalar = f32>>(
        &self,
        stream: &Stream,
        product: Product,
        alpha: f32,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'a, T>>,
        beta: f32,
        c: impl Into<ViewMut<'a, f32>>,
    ) -> Result<()> {
        self.strided::<T, f32>(stream, product, [alpha, beta], [a.into(), b.into()], c.into())
    }

    /// `C` is `T`, or the type of its sums.
    fn strided<T: Element, C: Element>(
        &self,
        stream: &Stream,
        product: Product,
        [alpha, beta]: [T::Scalar; 2],
        [a, b]: [View<T>; 2],
        c: ViewMut<C>,
    ) -> Result<()> {
        let layouts = product.layouts([a.len(), b.len(), c.len()])?;
        let Sizes { operations: [op_a, op_b], m, n, k, leading: [lda, ldb, ldc], batches } =
            Sizes::new(&product, &layouts)?;
        let [step_a, step_b, step_c] = layouts.map(|layout| layout.batch_stride);
        let scalars = ((&raw const alpha).cast(), (&raw const beta).cast());
        let (data, compute, algorithm) = (T::DATA, T::COMPUTE, CUBLAS_GEMM_DEFAULT);
        self.run(
            (OPERATION, stream, CUBLAS_POINTER_MODE_HOST),
            (a, b, c),
            // SAFETY: the layouts lie within the operands, and C's elements are distinct.
            |api, handle, (a, b, c)| unsafe {
                let (a, b, c, (alpha, beta)) = (a.cast(), b.cast(), c.cast(), scalars);
                #[rustfmt::skip]
                let status = match batches {
                    _ if m == 0 || n == 0 => CUBLAS_STATUS_SUCCESS,
                    1 => api.cublasGemmEx()?(
                        handle, op_b, op_a, n, m, k, alpha, b, data, ldb, a, data, lda,
                        beta, c, C::DATA, ldc, compute, algorithm,
                    ),
                    _ => api.cublasGemmStridedBatchedEx()?(
                        handle, op_b, op_a, n, m, k, alpha, b, data, ldb, step_b as i64,
                        a, data, lda, step_a as i64, beta, c, C::DATA, ldc, step_c as i64,
                        batches, compute, algorithm,
                    ),
                };
                Ok(status)
            },
            move |(a, b, c)| {
                (0..product.batches).try_for_each(|batch| {
                    let (a, b) = (&a[batch * step_a..], &b[batch * step_b..]);
                    multiply(layouts, alpha, a, b, beta, &mut c[batch * step_c..])
                })
            },
        )
    }

    /// Queues one `product` for each triple of A, B and C, wherever they lie.
    ///
    /// It uploads a table of their addresses, so a GPU cannot capture it in a graph.
    pub fn gemm_batched<'a, T: Element>(
        &self,
        stream: &Stream,
        product: Product,
        alpha: T::Scalar,
        beta: T::Scalar,
        matrices: impl IntoIterator<Item = (View<'a, T>, View<'a, T>, ViewMut<'a, T>)>,
    ) -> Result<()> {
        let batches = product.batches;
        ensure!(batches == 1, InvalidInput, OPERATION, "each triple is one product, not {batches}");
        let matrices: Vec<_> = matrices.into_iter().collect();
        let mut layouts = None;
        for (index, (a, b, c)) in matrices.iter().enumerate() {
            let checked = product.layouts([a.len(), b.len(), c.len()]);
            layouts =
                Some(checked.map_err(|error| error.noting(format_args!("in triple {index}")))?);
        }
        let Some(layouts) = layouts else { return Ok(()) };
        let Sizes { operations: [op_a, op_b], m, n, k, leading: [lda, ldb, ldc], batches } =
            Sizes::new(&product.batches(matrices.len()), &layouts)?;

        let addresses = matrices.iter().map(|(a, b, c)| [a.address(), b.address(), c.address()]);
        let table: Vec<u64> =
            (0..3).flat_map(|of| addresses.clone().map(move |all| all[of])).collect();
        // cuBLAS cannot see these pointers when it picks a kernel, so it assumes vector alignment.
        let on_gpu = stream.device().kind() != DeviceKind::Cpu;
        if on_gpu && table.iter().any(|address| address % 16 != 0) {
            let one = |(a, b, c)| self.gemm::<T>(stream, product, alpha, a, b, beta, c);
            return matrices.into_iter().try_for_each(one);
        }
        let table = on_gpu.then(|| stream.upload(&table)).transpose()?;
        let scalars = ((&raw const alpha).cast(), (&raw const beta).cast());
        self.run(
            (OPERATION, stream, CUBLAS_POINTER_MODE_HOST),
            (table.as_ref(), matrices),
            // SAFETY: the table holds each triple's addresses, and the layouts lie within them.
            |api, handle, (table, _)| unsafe {
                let Some(table) = table.filter(|_| m > 0 && n > 0) else {
                    return Ok(CUBLAS_STATUS_SUCCESS);
                };
                let [a, b, c] =
                    [0, 1, 2].map(|of| table.cast::<u64>().wrapping_add(of * batches as usize));
                #[rustfmt::skip]
                let status = api.cublasGemmBatchedEx()?(
                    handle, op_b, op_a, n, m, k, scalars.0, b.cast(), T::DATA, ldb,
                    a.cast(), T::DATA, lda, scalars.1, c.cast(), T::DATA, ldc,
                    batches, T::COMPUTE, CUBLAS_GEMM_DEFAULT,
                );
                Ok(status)
            },
            move |(_, matrices)| {
                matrices
                    .into_iter()
                    .try_for_each(|(a, b, c)| multiply(layouts, alpha, a, b, beta, c))
            },
        )
    }
}

/// One product on the CPU. Half-precision operands are widened first.
fn multiply<T: Element, C: Element>(
    layouts: [Layout; 3],
    alpha: T::Scalar,
    a: &[T],
    b: &[T],
    beta: T::Scalar,
    c: &mut [C],
) -> Result<()> {
    if size_of::<T>() == size_of::<T::Scalar>() {
        let (a, b, c) =
            (bytemuck::cast_slice(a), bytemuck::cast_slice(b), bytemuck::cast_slice_mut(c));
        multiply_real(layouts, alpha, a, b, beta, c);
        return Ok(());
    }
    let dense =
        layouts.map(|layout| Layout { row_stride: layout.columns, column_stride: 1, ..layout });
    let mut wide = widen(layouts[2], c)?;
    multiply_real(dense, alpha, &widen(layouts[0], a)?, &widen(layouts[1], b)?, beta, &mut wide);
    offsets(layouts[2]).zip(wide).for_each(|(at, wide)| c[at] = C::from_double(wide.to_double()));
    Ok(())
}

/// Where each element of a matrix lies, row by row.
fn offsets(layout: Layout) -> impl Iterator<Item = usize> {
    let row =
        move |i| (0..layout.columns).map(move |j| i * layout.row_stride + j * layout.column_stride);
    (0..layout.rows).flat_map(row)
}

/// A dense copy of a matrix.
fn widen<T: Element, Wide: Real>(layout: Layout, narrow: &[T]) -> Result<Vec<Wide>> {
    let mut wide = host::zeroed(layout.rows * layout.columns)?;
    let pairs = wide.iter_mut().zip(offsets(layout));
    pairs.for_each(|(wide, at)| *wide = Wide::from_double(narrow[at].to_double()));
    Ok(wide)
}

fn multiply_real<T: Real>(layouts: [Layout; 3], alpha: T, a: &[T], b: &[T], beta: T, c: &mut [T]) {
    let [(a_rows, a_columns), (b_rows, b_columns), (c_rows, c_columns)] =
        layouts.map(|layout| (layout.row_stride as isize, layout.column_stride as isize));
    // As in BLAS, α = 0 reads neither A nor B.
    let k = if alpha == T::zeroed() { 0 } else { layouts[0].columns };
    let (m, n) = (layouts[2].rows, layouts[2].columns);
    let corners = (0..m).step_by(BLOCK).flat_map(|i| (0..n).step_by(BLOCK).map(move |j| (i, j)));
    for (i, j) in corners {
        let a = a.as_ptr().wrapping_offset(i as isize * a_rows);
        let b = b.as_ptr().wrapping_offset(j as isize * b_columns);
        let c = c.as_mut_ptr().wrapping_offset(i as isize * c_rows + j as isize * c_columns);
        // SAFETY: the layouts were checked against these slices, and the block lies within them.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                BLOCK.min(m - i), BLOCK.min(n - j), k, c, c_columns, c_rows, beta != T::zeroed(),
                a, a_columns, a_rows, b, b_columns, b_rows,
                beta, alpha, false, false, false, gemm::Parallelism::Rayon(0),
            )
        };
    }
}
