//! Convolution's conformance suite, in each type, for the CPU and for each family of GPU kernels.

mod accuracy;
mod arguments;
mod case;
#[path = "../common/mod.rs"]
mod common;
mod real;
mod resources;
mod shapes;

use std::process::ExitCode;

use common::{Test, everywhere, on_families};
use cudalane_ops::{bf16, f16};
use real::Real;
use testkit::Suite;

fn add<T: Real>(suite: &mut Suite) {
    let tests: &[(&str, Test)] = &[
        ("every_fusion", shapes::every_fusion::<T>),
        ("misaligned", shapes::misaligned::<T>),
        ("seeded_shapes", shapes::seeded_shapes::<T>),
        ("uneven_padding", shapes::uneven_padding::<T>),
        ("channel_counts", shapes::channel_counts::<T>),
        ("edges_of_tiles", shapes::edges_of_tiles::<T>),
        ("strips_and_patches", shapes::strips_and_patches::<T>),
        ("extreme_windows", shapes::extreme_windows::<T>),
        ("zero_sizes", shapes::zero_sizes::<T>),
        ("prepared_once", shapes::prepared_once::<T>),
        ("reciprocal_scales", accuracy::reciprocal_scales::<T>),
        ("reciprocal_scales_by_channel", accuracy::reciprocal_scales_by_channel::<T>),
        ("scaled_filters", accuracy::scaled_filters::<T>),
        ("outliers", accuracy::outliers::<T>),
        ("same_sign", accuracy::same_sign::<T>),
        ("integers_are_exact", accuracy::integers_are_exact::<T>),
        ("nan_and_infinity", accuracy::nan_and_infinity::<T>),
        ("largest_values", accuracy::largest_values::<T>),
        ("replays_in_a_graph", resources::replays_in_a_graph::<T>),
        ("chained_layers", resources::chained_layers::<T>),
    ];
    let named = |name| format!("{}{name}", T::PREFIX);
    for &(name, test) in tests {
        everywhere(suite, &named(name), test);
    }
    // The CPU multiplies every type in f32, so its large layers run once.
    let large = if size_of::<T>() == size_of::<f32>() { everywhere } else { on_families };
    large(suite, &named("large_layers"), shapes::large_layers::<T>);
    on_families(suite, &named("workspace_is_as_planned"), resources::workspace_is_as_planned::<T>);
    on_families(suite, &named("past_32_bits"), resources::past_32_bits::<T>);
}

fn main() -> ExitCode {
    let mut suite = Suite::new();
    add::<f32>(&mut suite);
    add::<bf16>(&mut suite);
    add::<f16>(&mut suite);
    suite.on_devices("defaults", arguments::defaults);
    suite.on_devices("nhwc_with_uneven_padding", arguments::nhwc_with_uneven_padding);
    suite.on_devices("refused_buffers", arguments::refused_buffers);
    suite.test("refused_shapes", &[], arguments::refused_shapes);
    suite.test("dry_run::memory_is_bounded", &[], resources::memory_is_bounded);
    suite.test("dry_run::half_memory_is_bounded", &[], resources::half_memory_is_bounded);
    suite.run()
}
