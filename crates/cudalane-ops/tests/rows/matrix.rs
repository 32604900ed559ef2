//! Matrices with gaps around their rows, and their comparison with a reference.

use cudalane::{Buffer, Stream, View, ViewMut};
use cudalane_ops::Float;
use cudalane_ops::probe::ViaF32;
use testkit::{Outcome, Rng, anyhow, ensure};

/// The relative error allowed to a few steps of f32 arithmetic.
pub const ROUNDING: f64 = 1e-6;

/// Where a matrix lies in its buffer.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub rows: usize,
    pub columns: usize,
    pub stride: usize,
    pub offset: usize,
}

impl Layout {
    pub fn dense(rows: usize, columns: usize) -> Self {
        Self { rows, columns, stride: columns, offset: 0 }
    }

    /// With rows further apart, and as well aligned.
    pub fn wider(self) -> Self {
        Self { stride: self.stride + 8, ..self }
    }

    /// Layouts that reach each size of team and each width of access, and the edges between them.
    pub fn all() -> impl Iterator<Item = Self> {
        let empty = [(0, 8), (3, 0), (0, 0)];
        let short = [(1, 1), (300, 1), (70, 3), (300, 8), (9, 24), (33, 100), (5, 576), (2, 1001)];
        let many = [(20_000, 56), (300, 4104)];
        let long = [(3, 8192), (2, 8200), (3, 40_000), (2, 50_257), (2, 140_001), (2, 300_008)];
        let shapes = empty.into_iter().chain(short).chain(many).chain(long);
        let odd = [(64, 65, 0), (64, 72, 1), (1000, 1008, 8), (515, 517, 3), (129, 129, 1)];
        let odd = odd.map(|(columns, stride, offset)| Self { rows: 7, columns, stride, offset });
        shapes.map(|(rows, columns)| Self::dense(rows, columns)).chain(odd)
    }
}

/// An exact value, and the error allowed before the rounding to the element type.
pub type Expected = (f64, f64);

/// Whether `actual` is the rounding of a number that is as `expected`.
pub fn agrees<T: Float>(actual: T, (exact, slack): Expected) -> bool {
    let slack = if exact.is_finite() { slack } else { 0.0 };
    let [low, high] = [exact - slack, exact + slack].map(|end| T::narrow(end as f32).widen());
    (low..=high).contains(&actual.widen()) || (exact.is_nan() && actual.widen().is_nan())
}

/// A matrix on the device, and on the host as it began. All around its rows is a marker.
pub struct Matrix<T: Float> {
    pub layout: Layout,
    host: Vec<T>,
    buffer: Buffer<T>,
}

impl<T: Float> Matrix<T> {
    pub fn new(
        stream: &Stream,
        layout: Layout,
        mut value: impl FnMut(usize, usize) -> f32,
    ) -> anyhow::Result<Self> {
        let Layout { rows, columns, stride, offset } = layout;
        let mut host = vec![T::narrow(Self::MARKER); offset + rows * stride + 16];
        for row in 0..rows {
            let elements = host[offset + row * stride..][..columns].iter_mut().enumerate();
            elements.for_each(|(column, element)| *element = T::narrow(value(row, column)));
        }
        Ok(Self { layout, buffer: stream.upload(&host)?, host })
    }

    const MARKER: f32 = 49152.0;

    /// Uniform from −3 to 5, so that sums do not cancel.
    pub fn random(stream: &Stream, layout: Layout, rng: &mut Rng) -> anyhow::Result<Self> {
        Self::new(stream, layout, |_, _| rng.f32() * 8.0 - 3.0)
    }

    pub fn blank(stream: &Stream, layout: Layout) -> anyhow::Result<Self> {
        Self::new(stream, layout, |_, _| Self::MARKER)
    }

    /// Each of `rows` in a dense matrix, with its elements spread evenly among those of `filler`.
    pub fn spread<const N: usize>(
        stream: &Stream,
        rows: &[[f32; N]],
        columns: usize,
        filler: f32,
    ) -> anyhow::Result<Self> {
        let step = columns / N;
        Self::new(stream, Layout::dense(rows.len(), columns), |row, column| {
            let given = rows[row].get(column / step).filter(|_| column % step == step - 1);
            given.copied().unwrap_or(filler)
        })
    }

    /// From the first element to the last.
    fn range(&self) -> std::ops::Range<usize> {
        let Layout { rows, columns, stride, offset } = self.layout;
        offset..offset + rows.checked_sub(1).map_or(0, |last| last * stride + columns)
    }

    pub fn view(&self) -> View<'_, T> {
        self.buffer.slice(self.range()).expect("the matrix is within its buffer")
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        self.buffer.slice_mut(self.range()).expect("the matrix is within its buffer")
    }

    /// A row as it began.
    pub fn row(&self, row: usize) -> Vec<f64> {
        let Layout { columns, stride, offset, .. } = self.layout;
        self.host[offset + row * stride..][..columns].iter().map(|x| x.widen().into()).collect()
    }

    /// Checks that each row is now as `expected`, and that nothing else has changed.
    pub fn check<R: IntoIterator<Item = Expected>>(
        &self,
        stream: &Stream,
        mut expected: impl FnMut(usize) -> R,
    ) -> Outcome {
        let layout @ Layout { rows, columns, stride, offset } = self.layout;
        let mut actual = stream.download(&self.buffer)?;
        for row in 0..rows {
            let mut expected = expected(row).into_iter();
            for (column, actual) in
                actual[offset + row * stride..][..columns].iter_mut().enumerate()
            {
                let expected = expected.next().expect("each column has a reference");
                ensure!(
                    agrees(*actual, expected),
                    "({row}, {column}) of {layout:?} is {:e}, not {expected:?}",
                    actual.widen()
                );
                *actual = T::narrow(Self::MARKER);
            }
        }
        ensure!(
            actual.iter().all(|x| x.widen() == Self::MARKER),
            "a gap of {layout:?} was written"
        );
        Ok(())
    }
}
