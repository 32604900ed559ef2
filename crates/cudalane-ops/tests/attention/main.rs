//! Attention's conformance suite, for the CPU and for each family of GPU kernels.

mod accuracy;
mod arguments;
mod case;
#[path = "../common/mod.rs"]
mod common;
mod layouts;
mod number;
mod options;
mod placement;
mod reference;
mod resources;
mod tables;

use std::process::ExitCode;

use common::{Test, everywhere, on_families};
use cudalane_ops::{bf16, f16};
use number::Number;
use testkit::{Need, Suite};

const EVERYWHERE: &[(&str, Test)] = &[
    ("seeded_shapes", layouts::seeded_shapes),
    ("rows_that_see_no_key", layouts::rows_that_see_no_key),
    ("broadcast_keys", layouts::broadcast_keys),
    ("zero_sizes", layouts::zero_sizes),
    ("reciprocal_scales", accuracy::reciprocal_scales),
    ("reciprocal_scales_by_channel", accuracy::reciprocal_scales_by_channel),
    ("scaled_rows", accuracy::scaled_rows),
    ("idle_channels", accuracy::idle_channels),
    ("outlying_query", accuracy::outlying_query),
    ("values_that_drift", accuracy::values_that_drift),
    ("any_finite_scale", accuracy::any_finite_scale),
    ("sharp_softmax", accuracy::sharp_softmax),
    ("huge_scores", accuracy::huge_scores),
    ("long_sums_of_one_sign", accuracy::long_sums_of_one_sign),
    ("hidden_outliers", accuracy::hidden_outliers),
    ("nan_and_infinity", accuracy::nan_and_infinity),
    ("replays_in_a_graph", resources::replays_in_a_graph),
    ("chained_calls", resources::chained_calls),
];

fn in_type<T: Number>(suite: &mut Suite, type_name: &str) {
    let long: &[(&str, Test)] = &[
        ("every_kernel", layouts::every_kernel::<T>),
        ("edges_of_tiles", layouts::edges_of_tiles::<T>),
        ("repeatable_bits", layouts::repeatable_bits::<T>),
        ("seeded_options", options::seeded_options::<T>),
    ];
    // Past its conversions, the CPU's code is the same in every type.
    let add = if size_of::<T>() == 4 { everywhere } else { on_families };
    for &(name, test) in long {
        add(suite, &format!("{type_name}::{name}"), test);
    }
    let tests: &[(&str, Test)] = &[
        ("each_option", options::each_option::<T>),
        ("serving", options::serving::<T>),
        ("hidden_keys_cannot_reach_the_result", options::hidden_keys_cannot_reach_the_result::<T>),
        ("finite_masks_and_caps_of_any_size", options::finite_masks_and_caps_of_any_size::<T>),
        ("huge_scores_under_a_mask", options::huge_scores_under_a_mask::<T>),
        ("empty_axes", options::empty_axes::<T>),
        ("bad_tables_are_clamped", tables::bad_ones_are_clamped::<T>),
        ("one_graph_serves_every_step", tables::one_graph_serves_every_step::<T>),
    ];
    for &(name, test) in tests {
        everywhere(suite, &format!("{type_name}::{name}"), test);
    }
    let name = format!("{type_name}::any_tables_give_what_the_cpu_does");
    on_families(suite, &name, tables::any_words_give_what_the_cpu_does::<T>);
}

fn main() -> ExitCode {
    let mut suite = Suite::new();
    for &(name, test) in EVERYWHERE {
        everywhere(&mut suite, name, test);
    }
    in_type::<f32>(&mut suite, "f32");
    in_type::<bf16>(&mut suite, "bf16");
    in_type::<f16>(&mut suite, "f16");
    on_families(&mut suite, "past_32_bits", resources::past_32_bits);
    suite.on_gpu("dry_run_matches_the_gpu", &[Need::Hopper], resources::dry_run_matches_the_gpu);
    suite.on_devices("defaults", arguments::defaults);
    suite.on_devices("refusals", arguments::refusals);
    suite.on_devices("refusals_of_extras", arguments::refusals_of_extras);
    suite.test("dry_run::workspace_is_linear", &[], resources::workspace_is_linear);
    suite.run()
}
