//! The backward passes, against references in f64 and against finite differences.

mod attention;
mod case;
#[path = "../common/mod.rs"]
mod common;
mod conv;
mod rows;

use std::process::ExitCode;

use common::{Target, Test, everywhere, on_families};
use cudalane::Device;
use cudalane_ops::Kernels;
use testkit::{Outcome, Suite, sim};

const OF_FAMILIES: &[(&str, Test)] = &[
    ("attention::seeded_options", attention::seeded_options),
    ("attention::finite_differences", attention::finite_differences),
    ("attention::scaled_inputs", attention::scaled_inputs),
    ("attention::what_is_not_finite", attention::what_is_not_finite),
    ("attention::zero_sizes", attention::zero_sizes),
    ("attention::every_plan", attention::every_plan),
    ("conv::seeded_layers", conv::seeded_layers),
    ("conv::finite_differences", conv::finite_differences),
    ("conv::every_plan", conv::every_plan),
    ("gradients_repeat", gradients_repeat),
    ("conv::zero_sizes", conv::zero_sizes),
];

const OF_DEVICES: &[(&str, Test)] = &[
    ("attention::refusals", attention::refusals),
    ("conv::refusals", conv::refusals),
    ("rows::every_plan", rows::every_plan),
    ("rows::long_and_many", rows::long_and_many),
    ("rows::finite_differences", rows::finite_differences),
    ("rows::refusals", rows::refusals),
];

fn gradients_repeat(target: &Target) -> Outcome {
    fn replay(case: impl case::Case, target: &Target) -> Outcome {
        case::replays_in_a_graph::<f32>(&case, target)?;
        case::replays_in_a_graph::<cudalane_ops::bf16>(&case, target)
    }
    attention::plans().try_for_each(|case| replay(case, target))?;
    conv::plans().try_for_each(|case| replay(case, target))?;
    rows::plans().try_for_each(|case| replay(case, target))
}

/// The simulated driver computes nothing, but checks each launch and each workspace's lifetime.
fn launches() -> Outcome {
    sim::expect_leaks();
    let target = Target::new(&Device::cuda(0)?, Kernels::Auto)?;
    attention::plans().try_for_each(|case| case::queue_in_every_type(&case, &target))?;
    conv::plans().try_for_each(|case| case::queue_in_every_type(&case, &target))?;
    rows::plans().try_for_each(|case| case::queue_in_every_type(&case, &target))
}

fn main() -> ExitCode {
    let mut suite = Suite::new();
    for &(name, test) in OF_FAMILIES {
        everywhere(&mut suite, name, test);
    }
    for &(name, test) in OF_DEVICES {
        suite.on_devices(name, move |device| test(&Target::new(device, Kernels::Auto)?));
    }
    on_families(&mut suite, "attention::long_sequences", attention::long_sequences);
    on_families(&mut suite, "attention::memory_is_linear", attention::memory_is_linear);
    on_families(&mut suite, "conv::several_runs", conv::several_runs);
    suite.on_gpu("attention::past_32_bits", &[], attention::past_32_bits);
    suite.on_gpu("conv::past_32_bits", &[], conv::past_32_bits);
    suite.test("cpu::conv::sums_in_f64", &[], conv::sums_in_f64_on_the_cpu);
    suite.test("dry_run::attention", &[], attention::dry_run);
    suite.test("dry_run::conv", &[], conv::dry_run);
    for capability in ["75", "80", "90"] {
        let variables = [("CUDALANE_NVRTC", "/missing"), ("SIM_CAPABILITY", capability)];
        let variables =
            [&variables[..], &[("CUDALANE_KERNELS", ""), ("CUDALANE_CACHE", "/dev/null/cache")]]
                .concat();
        suite.on_sim(&format!("launches_on_sm_{capability}"), &[], &variables, launches);
    }
    suite.run()
}
