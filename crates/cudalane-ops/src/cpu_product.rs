//! A safe, single-threaded matrix product for the CPU bodies to build on.

/// Sets `c` to `a · b`, or adds that to it. `c` is m × n and dense, `a` is m × k and `b` is k × n.
/// Each comes with the distances between its rows and between its columns.
///
/// # Panics
///
/// If a size is zero or a slice is too short, which is a bug in the caller.
pub(crate) fn product(
    [m, n, k]: [usize; 3],
    (a, a_strides): (&[f32], [usize; 2]),
    (b, b_strides): (&[f32], [usize; 2]),
    c: &mut [f32],
    add: bool,
) {
    let holds = |matrix: &[f32], [rows, columns]: [usize; 2], [row, column]: [usize; 2]| {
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
            1.0,
            1.0,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}
