//! A safe, single-threaded matrix product for the CPU bodies to build on.

/// A slice, with the distances between its rows and between its columns.
type Matrix<'a, T> = (&'a [T], [usize; 2]);

/// The type in which the terms of a product are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Sums {
    F32,
    /// For gradients. Each element of the product is rounded once.
    F64,
}

impl Sums {
    /// Sets `c` to `a · b`, or adds that to it. `c` is m × n and dense, `a` is m × k and `b` is k × n.
    ///
    /// # Panics
    ///
    /// If a size is zero or a slice is too short, which is a bug in the caller.
    pub fn product(
        self,
        sizes @ [m, n, k]: [usize; 3],
        a: Matrix<f32>,
        b: Matrix<f32>,
        c: &mut [f32],
        add: bool,
    ) {
        if self == Self::F32 {
            return multiply(sizes, a, b, c, add);
        }
        let ((a, a_strides), (b, b_strides)) = (widened(a, [m, k]), widened(b, [k, n]));
        let (c, mut sums) = (&mut c[..m * n], vec![0.0; m * n]);
        multiply(sizes, (&a, a_strides), (&b, b_strides), &mut sums, false);
        for (c, sum) in c.iter_mut().zip(sums) {
            *c = if add { f64::from(*c) + sum } else { sum } as f32;
        }
    }
}

/// A dense copy that keeps the order in memory, with its strides.
fn widened((values, strides): Matrix<f32>, sizes: [usize; 2]) -> (Vec<f64>, [usize; 2]) {
    let (outer, inner) = if strides[0] >= strides[1] { (0, 1) } else { (1, 0) };
    let mut wide = Vec::with_capacity(sizes[0] * sizes[1]);
    for line in (0..sizes[outer]).map(|line| &values[line * strides[outer]..]) {
        wide.extend((0..sizes[inner]).map(|at| f64::from(line[at * strides[inner]])));
    }
    (wide, if outer == 0 { [sizes[1], 1] } else { [1, sizes[0]] })
}

/// `T` is f32 or f64.
fn multiply<T: From<f32> + 'static>(
    [m, n, k]: [usize; 3],
    (a, a_strides): Matrix<T>,
    (b, b_strides): Matrix<T>,
    c: &mut [T],
    add: bool,
) {
    let holds = |matrix: &[T], [rows, columns]: [usize; 2], [row, column]: [usize; 2]| {
        let reach = |count: usize, stride| count.checked_sub(1)?.checked_mul(stride);
        let last = reach(rows, row).zip(reach(columns, column));
        last.is_some_and(|(row, column)| row.saturating_add(column) < matrix.len())
    };
    assert!(holds(a, [m, k], a_strides) && holds(b, [k, n], b_strides) && holds(c, [m, n], [n, 1]));
    // SAFETY: the assertion keeps every element inside its slice, and `c` is borrowed exclusively.
    unsafe {
        gemm::gemm(
            m,
            n,
            k,
            c.as_mut_ptr(),
            1,
            n as isize,
            add,
            a.as_ptr(),
            a_strides[1] as isize,
            a_strides[0] as isize,
            b.as_ptr(),
            b_strides[1] as isize,
            b_strides[0] as isize,
            1.0.into(),
            1.0.into(),
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}
