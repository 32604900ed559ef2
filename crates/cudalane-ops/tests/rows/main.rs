//! The conformance suite of the operations between the products, against references in f64.

mod arguments;
mod elementwise;
mod gather;
mod matrix;
mod norm;
mod pooling;
mod reduce;
mod resources;
mod rotary;
mod sample;
mod softmax;

use std::process::ExitCode;

use cudalane::{Device, Stream};
use cudalane_ops::{Kernels, bf16, f16};
use testkit::{Outcome, Suite};

/// Each test with its name, once for each element type.
macro_rules! in_every_type {
    ($($module:ident::$test:ident),+ $(,)?) => {
        &[$(
            (concat!(stringify!($module), "::", stringify!($test), "::f32"), $module::$test::<f32>),
            (concat!(stringify!($module), "::", stringify!($test), "::bf16"), $module::$test::<bf16>),
            (concat!(stringify!($module), "::", stringify!($test), "::f16"), $module::$test::<f16>),
        )+]
    };
}

type Test = fn(&Stream) -> Outcome;
type TestOfFamily = fn(&Stream, Kernels) -> Outcome;

const TESTS: &[(&str, Test)] = in_every_type![
    elementwise::conversions,
    elementwise::functions,
    elementwise::operators,
    elementwise::layouts,
    gather::layouts,
    pooling::seeded_shapes,
    reduce::layouts,
    reduce::special_values,
    rotary::seeded_shapes,
];

/// Those of the operations that have portable kernels and Hopper's.
const TESTS_OF_FAMILIES: &[(&str, TestOfFamily)] = in_every_type![
    norm::layouts,
    norm::special_values,
    norm::drifting_rows,
    sample::follows_the_formula,
    sample::special_values,
    softmax::layouts,
    softmax::special_values,
];

fn main() -> ExitCode {
    let mut suite = Suite::new();
    for &(name, test) in TESTS {
        suite.on_devices(name, move |device| test(&device.stream()?));
    }
    let long_rows: (_, TestOfFamily) = ("softmax::long_rows_in_f32", softmax::long_rows_in_f32);
    for &(name, test) in TESTS_OF_FAMILIES.iter().chain(&[long_rows]) {
        suite.on_devices(name, move |device| test(&device.stream()?, Kernels::Auto));
        let portable = move |gpu: &Device| test(&gpu.stream()?, Kernels::Portable);
        suite.on_gpu(&format!("portable::{name}"), &[], portable);
    }
    let of_gpus: &[(&str, TestOfFamily)] = in_every_type![norm::many_long_unaligned_rows];
    for &(name, test) in of_gpus {
        suite.on_gpu(name, &[], move |gpu| test(&gpu.stream()?, Kernels::Auto));
    }
    suite.on_devices("sample::frequencies", sample::frequencies);
    suite.on_devices("refusals", arguments::refusals);
    suite.on_devices("replays_in_a_graph", resources::replays_in_a_graph);
    suite.on_gpu("past_32_bits", &[], resources::past_32_bits);
    suite.test("dry_run::every_size", &[], resources::dry_run);
    suite.run()
}
