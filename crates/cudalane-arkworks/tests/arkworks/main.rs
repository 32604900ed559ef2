//! MSM, transforms and Groth16 against arkworks' own, on its data as it lies.

#[path = "../../examples/groth16/circuit.rs"]
mod circuit;
mod groth16;
mod msm;
mod ntt;
#[path = "../../../cudalane-ops/tests/common/orders.rs"]
mod orders;

fn main() -> std::process::ExitCode {
    let mut suite = testkit::Suite::new();
    groth16::add(&mut suite);
    msm::add(&mut suite);
    ntt::add(&mut suite);
    suite.run()
}

/// Field elements or points as they lie in memory.
fn raw<T, E>(values: &[T]) -> &[E] {
    assert_eq!((size_of::<T>(), align_of::<T>()), (size_of::<E>(), align_of::<E>()));
    // SAFETY: each `T` here is a wrapper of the integers in an `E`, with no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), values.len()) }
}
