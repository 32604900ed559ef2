//! Random programs, compared with a sequential model.

mod program;
mod soak;

use cudalane::Device;
use testkit::{Context, Need, Outcome, Suite, sim};

use self::program::Machine;

fn simulated() -> cudalane::Result<Machine> {
    Machine::new(&[Device::cuda(0)?, Device::cuda(1)?])
}

fn run_on_sim(seeds: std::ops::Range<u64>, forgets: bool) -> Outcome {
    let machine = simulated()?.forgetting(forgets);
    for seed in seeds {
        sim::control(&format!("seed {seed}"));
        machine
            .run(seed)
            .and_then(|()| sim::check_violations())
            .with_context(|| format!("seed {seed}"))?;
    }
    Ok(())
}

pub fn add(suite: &mut Suite) {
    // What a program forgets stays for ever, so those that may are kept apart from the leak check.
    suite.on_sim("random_programs_leak_nothing", &[], &[], || run_on_sim(0..7000, false));
    for (name, seeds, variables) in [
        ("random_programs_may_forget", 7000..8000, &[][..]),
        ("random_programs_without_pools", 8000..9000, &[("SIM_POOLS", "0")]),
        ("random_programs_on_an_old_driver", 9000..10_000, &[("SIM_VERSION", "12000")]),
    ] {
        suite.on_sim(name, &[], variables, || {
            sim::expect_leaks();
            run_on_sim(seeds, true)
        });
    }
    suite.on_sim("random_programs_notice_one_missing_wait", &[], &[], || {
        sim::expect_leaks();
        let (machine, mut noticed) = (simulated()?, 0);
        for seed in 0..100 {
            sim::control("skip_wait 1");
            let result = machine.run(seed);
            noticed += usize::from(sim::check_violations().is_err() || result.is_err());
            sim::control("skip_wait 0");
        }
        // The rest dropped a wait that the program asked for, or that another wait repeats.
        assert!(noticed >= 50, "only {noticed} of 100 were noticed");
        Ok(())
    });
    suite.on_devices("random_programs", |device| {
        let machine = Machine::new(std::slice::from_ref(device))?;
        (0..1000).try_for_each(|seed| machine.run(seed).with_context(|| format!("seed {seed}")))
    });
    suite.isolated("cuda::random_programs_may_forget", &[Need::Gpu], &[], || {
        let machine = Machine::new(&[Device::cuda(0)?])?.forgetting(true);
        (1000..1200).try_for_each(|seed| machine.run(seed).with_context(|| format!("seed {seed}")))
    });
    suite.on_sim("soak", &[], &[], || soak::run(2));
    suite.isolated("cuda::soak", &[Need::Gpu], &[], || soak::run(120));
}
