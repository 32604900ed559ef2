//! GEMM's conformance suite, for the CPU and for each family of GPU kernels.

mod accuracy;
mod arguments;
mod case;
#[path = "../common/mod.rs"]
mod common;
mod epilogue;
mod fusions;
mod half;
mod layouts;
mod prepared;
mod resources;
mod shapes;

use std::process::ExitCode;

use common::{Test, everywhere, on_families};

use testkit::{Need, Suite};

const EVERYWHERE: &[(&str, Test)] = &[
    ("every_variant", layouts::every_variant),
    ("seeded_shapes", layouts::seeded_shapes),
    ("edges_of_tiles", layouts::edges_of_tiles),
    ("zero_sizes", layouts::zero_sizes),
    ("repeatable_bits", layouts::repeatable_bits),
    ("same_sign", accuracy::same_sign),
    ("worst_rounding", accuracy::worst_rounding),
    ("scaled_matrices", accuracy::scaled_matrices),
    ("scaled_rows", accuracy::scaled_rows),
    ("scaled_along_k", accuracy::scaled_along_k),
    ("hidden_outliers", accuracy::hidden_outliers),
    ("selections", accuracy::selections),
    ("subnormal_values", accuracy::subnormal_values),
    ("wide_ranges", accuracy::wide_ranges),
    ("nan_and_infinity", accuracy::nan_and_infinity),
    ("epilogue_on_every_variant", epilogue::on_every_variant),
    ("epilogue_after_a_fallback", epilogue::after_a_fallback),
    ("activations", epilogue::activations),
    ("half_layouts", half::layouts),
    ("half_scrambled", half::scrambled),
    ("half_rounds_once", half::rounds_once),
    ("half_nan_and_infinity", half::nan_and_infinity),
    ("half_chained_in_a_graph", half::chained_in_a_graph),
    ("fusions_in_every_type", fusions::in_every_type),
    ("fusions_of_zero_sizes", fusions::of_zero_sizes),
    ("prepared_serves_any_m", prepared::serves_any_m),
    ("computed_in_parts", resources::computed_in_parts),
    ("replays_in_a_graph", resources::replays_in_a_graph),
    ("chained_products", resources::chained_products),
];

fn main() -> ExitCode {
    let mut suite = Suite::new();
    for &(name, test) in EVERYWHERE {
        everywhere(&mut suite, name, test);
    }
    on_families(&mut suite, "past_32_bits", resources::past_32_bits::<f32>);
    on_families(&mut suite, "past_32_bits_in_bf16", resources::past_32_bits::<cudalane::bf16>);

    suite.on_gpu("dry_run_matches_the_gpu", &[Need::Hopper], resources::dry_run_matches_the_gpu);
    suite.on_devices("defaults", arguments::defaults);
    suite.on_devices("refusals", arguments::refusals);
    suite.on_devices("epilogue_refusals", epilogue::refusals);
    suite.on_devices("fusion_refusals", fusions::refusals);
    suite.test("dry_run::half_workspace_is_bounded", &[], half::workspace_is_bounded);
    suite.on_devices("prepared_refusals", prepared::refusals);
    suite.test("dry_run::prepared_b_is_not_packed_again", &[], prepared::is_not_packed_again);
    suite.test("cpu::ignores_the_kernel_family", &[], arguments::the_cpu_ignores_the_kernel_family);
    suite.test("dry_run::workspace_is_bounded", &[], resources::workspace_is_bounded);
    suite.run()
}
