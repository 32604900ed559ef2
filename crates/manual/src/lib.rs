//! Makes each page of the manual a documentation test, and checks what must not compile.

macro_rules! pages {
    ($($name:ident: $path:literal),* $(,)?) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    guide: "docs/guide.md",
    safety: "docs/safety.md",
    kernels: "docs/kernels.md",
    gpus: "docs/multi-gpu.md",
    gemm: "docs/gemm.md",
    attention: "docs/attention.md",
    conv: "docs/conv.md",
    operations: "docs/operations.md",
    field: "docs/field.md",
    ntt: "docs/ntt.md",
    msm: "docs/msm.md",
    poseidon2: "docs/poseidon2.md",
    migrating: "docs/migrating.md",
}

#[test]
fn the_borrow_rules_are_compile_errors() {
    trybuild::TestCases::new().compile_fail("compile_fail/*.rs");
}
