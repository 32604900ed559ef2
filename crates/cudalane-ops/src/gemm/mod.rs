//! Matrix products.
//!
//! [`Gemm`] checks a call and turns it into a `Problem`, in which transposes are only strides. On a
//! GPU, `plan` gives that to the kernel with the lowest estimated time: `tensor`, `tiled` or
//! `direct`.

mod cpu;
mod direct;
mod plan;
mod problem;
mod slices;
mod tensor;
mod tiled;

use cudalane::{DeviceKind, Error, ErrorKind, Result, Stream, View, ViewMut};

use self::problem::{Operand, Problem};
use crate::kernels::Unit;
use crate::{Float, Kernels};

/// The product C = α·op(A)·op(B) + β·C of row-major matrices, where op(A) is m × k, op(B) is k × n
/// and C is m × n.
///
/// Each element of the product is within (k + 16)·2⁻²⁴·Σ|a||b| of the exact one, however the inputs
/// are scaled. NaN and infinity spread as in IEEE arithmetic, and the same call gives the same bits.
///
/// ```
/// use cudalane::Device;
/// use cudalane_ops::Gemm;
///
/// let stream = Device::auto()?.stream()?;
/// let a = stream.upload(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
/// let mut c = stream.zeros::<f32>(4)?;
/// Gemm::new(2, 2, 3).transpose_b(true).run(&stream, &a, &a, &mut c)?;
/// assert_eq!(stream.download(&c)?, [14.0, 32.0, 32.0, 77.0]);
/// # Ok::<(), cudalane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "nothing happens until `run` is called"]
pub struct Gemm {
    m: usize,
    n: usize,
    k: usize,
    alpha: f32,
    beta: f32,
    transpose_a: bool,
    transpose_b: bool,
    leading_dimensions: Option<[usize; 3]>,
    batches: usize,
    batch_strides: Option<[usize; 3]>,
    kernels: Kernels,
}

impl Gemm {
    /// C = A·B, for one dense m × k matrix A and one dense k × n matrix B.
    pub fn new(m: usize, n: usize, k: usize) -> Self {
        Self {
            m,
            n,
            k,
            alpha: 1.0,
            beta: 0.0,
            transpose_a: false,
            transpose_b: false,
            leading_dimensions: None,
            batches: 1,
            batch_strides: None,
            kernels: Kernels::Auto,
        }
    }

    /// Sets α, which is 1 by default. Zero is not special: a NaN in A or B still reaches C.
    pub fn alpha(mut self, alpha: f32) -> Self {
        self.alpha = alpha;
        self
    }

    /// Sets β. With the default, 0, the old contents of C are never read.
    pub fn beta(mut self, beta: f32) -> Self {
        self.beta = beta;
        self
    }

    /// Whether A is stored as k × m.
    pub fn transpose_a(mut self, transpose: bool) -> Self {
        self.transpose_a = transpose;
        self
    }

    /// Whether B is stored as n × k.
    pub fn transpose_b(mut self, transpose: bool) -> Self {
        self.transpose_b = transpose;
        self
    }

    /// Sets the distance, in elements, from one stored row of each matrix to the next. By default
    /// it is the length of a row.
    pub fn leading_dimensions(mut self, a: usize, b: usize, c: usize) -> Self {
        self.leading_dimensions = Some([a, b, c]);
        self
    }

    /// Computes `count` independent products of the same shape.
    pub fn batches(mut self, count: usize) -> Self {
        self.batches = count;
        self
    }

    /// Sets the distance, in elements, from one batch's matrix to the next. By default it is the
    /// number of stored rows times the leading dimension.
    ///
    /// A stride of 0 gives all batches the same A or B. The matrices of C lie one after another, or
    /// side by side within the leading dimension.
    pub fn batch_strides(mut self, a: usize, b: usize, c: usize) -> Self {
        self.batch_strides = Some([a, b, c]);
        self
    }

    /// Forces a family of GPU kernels. The Hopper kernel serves k from 128 to 2¹⁸, and the portable
    /// kernels serve the rest in any case.
    pub fn kernels(mut self, kernels: Kernels) -> Self {
        self.kernels = kernels;
        self
    }

    /// Queues the product on `stream`, without waiting for it.
    ///
    /// The workspace comes from the stream's pool, and is at most 1 MiB larger than A and B together.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if a buffer is too short, a leading dimension is less than the
    /// length of a row, or the batches of C overlap. [`ErrorKind::Overflow`] if a matrix does not
    /// fit in the address space.
    pub fn run<'a, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'a, T>>,
        c: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let (a, b, c) = (a.into().cast::<f32>()?, b.into().cast::<f32>()?, c.into().cast::<f32>()?);
        let problem = self.problem([a.len(), b.len(), c.len()])?;
        if [self.m, self.n, self.batches].contains(&0) {
            Ok(())
        } else if stream.device().kind() == DeviceKind::Cpu {
            stream.compute(OPERATION, (a, b, c), move |(a, b, c)| {
                cpu::multiply(&problem, a, b, c);
                Ok(())
            })
        } else {
            plan::run(plan::Call { stream, problem, a, b, c }, self.kernels)
        }
    }

    /// Checks the call against buffers of `lengths`.
    fn problem(&self, lengths: [usize; 3]) -> Result<Problem> {
        let Self { m, n, k, batches, .. } = *self;
        let stored = |which: usize, (rows, columns): (usize, usize)| {
            let leading = self.leading_dimensions.map_or(columns, |all| all[which]);
            let stride = self.batch_strides.map_or(rows.saturating_mul(leading), |all| all[which]);
            Stored { name: ["A", "B", "C"][which], rows, columns, leading, batches, stride }
                .checked(lengths[which])
        };
        let a = stored(0, if self.transpose_a { (k, m) } else { (m, k) })?;
        let b = stored(1, if self.transpose_b { (n, k) } else { (k, n) })?;
        let c = stored(2, (m, n))?;
        c.check_disjoint()?;
        Ok(Problem {
            a: a.operand(!self.transpose_a),
            b: b.operand(self.transpose_b),
            depth: k,
            batches,
            c_row_stride: c.leading,
            c_batch_stride: c.stride,
            // An empty sum adds nothing, even if α is infinite.
            alpha: if k == 0 { 0.0 } else { self.alpha },
            beta: self.beta,
        })
    }
}

const OPERATION: &str = "gemm";

/// Every compilation that a product can need.
pub(crate) fn units() -> impl Iterator<Item = &'static Unit> {
    [&direct::UNIT, &slices::UNIT].into_iter().chain(tiled::units()).chain(tensor::units())
}

/// A batch of row-major matrices as they lie in memory.
struct Stored {
    name: &'static str,
    rows: usize,
    columns: usize,
    leading: usize,
    batches: usize,
    stride: usize,
}

impl Stored {
    fn is_empty(&self) -> bool {
        [self.rows, self.columns, self.batches].contains(&0)
    }

    /// Checks that this fits in `length` elements, and resets the strides that are never taken, so
    /// that no later arithmetic on them can overflow.
    fn checked(mut self, length: usize) -> Result<Self> {
        if self.leading < self.columns {
            return Err(self.error(ErrorKind::InvalidInput, "has rows that overlap"));
        }
        let needed = self
            .extent(self.batches)
            .ok_or_else(|| self.error(ErrorKind::Overflow, "does not fit in the address space"))?;
        if needed > length {
            let cause = format!("needs {needed} elements, and its buffer holds {length}");
            return Err(self.error(ErrorKind::InvalidInput, &cause));
        }
        if self.is_empty() {
            (self.leading, self.stride) = (0, 0);
        }
        if self.rows == 1 {
            self.leading = self.columns;
        }
        if self.batches == 1 {
            self.stride = 0;
        }
        Ok(self)
    }

    /// The distance from the first element to the end of the first `batches`.
    fn extent(&self, batches: usize) -> Option<usize> {
        if self.is_empty() {
            return Some(0);
        }
        let last_row = (self.rows - 1).checked_mul(self.leading)?;
        (batches - 1).checked_mul(self.stride)?.checked_add(last_row)?.checked_add(self.columns)
    }

    fn check_disjoint(&self) -> Result<()> {
        if self.is_empty() || self.batches == 1 {
            return Ok(());
        }
        let one_after_another = Some(self.stride) >= self.extent(1);
        let side_by_side = self.stride >= self.columns
            && (self.batches - 1) * self.stride + self.columns <= self.leading;
        if one_after_another || side_by_side {
            return Ok(());
        }
        let cause = "has batches that overlap: they must lie one after another or side by side";
        Err(self.error(ErrorKind::InvalidInput, cause))
    }

    fn operand(&self, rows_are_lines: bool) -> Operand {
        let next = usize::from(!self.is_empty());
        let (lines, line_stride, depth_stride) = match rows_are_lines {
            true => (self.rows, self.leading, next),
            false => (self.columns, next, self.leading),
        };
        Operand { lines, line_stride, depth_stride, batch_stride: self.stride }
    }

    #[cold]
    fn error(&self, kind: ErrorKind, cause: &str) -> Error {
        let Self { name, rows, columns, leading, batches, stride } = self;
        let mut layout = format!("{rows} × {columns}, leading dimension {leading}");
        if *batches != 1 {
            layout += &format!(", {batches} batches with stride {stride}");
        }
        Error::new(kind, OPERATION, format!("{name} ({layout}) {cause}"))
    }
}
