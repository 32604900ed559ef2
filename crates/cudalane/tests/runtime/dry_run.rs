//! Planning without a GPU.

use cudalane::{Device, ErrorKind, PoolOptions, Profile, Stream};
use testkit::{Outcome, Suite, assert_error};

use crate::support::Mixer;

const MIB: usize = 1 << 20;

/// Its peak is 12 MiB, and its total is 14.
fn program(stream: &Stream) -> Outcome {
    let mixer = Mixer::new(stream.device())?;
    let input = stream.upload(&vec![1u32; MIB])?;
    mixer.run(stream, &input, &mut stream.zeros(MIB / 2)?, 0)?;
    let (mut left, _right) = stream.zeros::<u32>(2 * MIB)?.split(MIB)?;
    let graph = stream.device().capture(|stream| mixer.run(stream, &input, &mut left, 0))?;
    stream.replay(&graph)?;
    Ok(stream.synchronize()?)
}

pub fn add(suite: &mut Suite) {
    suite.test("dry_run::counts_peak_and_total", &[], || {
        let device = Device::dry_run(Profile::h100().memory(12 * MIB));
        program(&device.stream()?)?;
        let usage = device.usage().unwrap();
        assert_eq!((usage.peak_bytes, usage.total_bytes, usage.fits), (12 * MIB, 14 * MIB, true));
        device
            .stream()?
            .with_pool(&device.create_pool(PoolOptions::new())?)?
            .zeros::<u8>(12 * MIB + 1)?;
        assert!(!device.usage().unwrap().fits && Device::cpu().usage().is_none());
        Ok(())
    });
    suite.test("dry_run::plans_for_more_than_any_machine_has", &[], || {
        let device = Device::dry_run(Profile::h100());
        let stream = device.stream()?;
        let mut buffers =
            (0..5).map(|_| stream.zeros::<u8>(1 << 62)).collect::<Result<Vec<_>, _>>()?;
        stream.copy(&device.pinned(1 << 62)?, &mut buffers[4])?;
        let usage = device.usage().unwrap();
        assert_eq!((usage.peak_bytes, usage.fits), (usize::MAX, false));
        Ok(())
    });
    suite.test("dry_run::has_no_data_to_read", &[], || {
        let device = Device::dry_run(Profile::h100());
        let (stream, mut pinned) = (device.stream()?, device.pinned::<u8>(4)?);
        let mut buffer = stream.zeros::<u8>(4)?;
        pinned.write()?.fill(1);
        stream.copy(&pinned, &mut buffer)?;
        assert_eq!(*pinned.read()?, [1; 4]);
        stream.copy(&buffer, &mut pinned)?;
        let words = ["dry run", "read back"];
        assert_error(pinned.read(), ErrorKind::Unsupported, &words);
        assert_error(stream.download(&buffer), ErrorKind::Unsupported, &words);
        assert_error(
            pollster::block_on(stream.download_async(&buffer)),
            ErrorKind::Unsupported,
            &words,
        );
        Ok(())
    });
    suite.on_drivers("the_plan_matches_the_real_peak", |gpu| {
        let (plan, pool) =
            (Device::dry_run(Profile::of(gpu)?), gpu.create_pool(PoolOptions::new())?);
        program(&plan.stream()?)?;
        program(&gpu.stream()?.with_pool(&pool)?)?;
        let (planned, real) = (plan.usage().unwrap().peak_bytes, pool.statistics()?.peak_used);
        // The simulated driver counts memory as used until its free has run.
        let slack = if gpu.name() == "Simulated GPU" { 2 * MIB } else { 0 };
        assert!((planned..=planned + slack).contains(&real), "{planned} and {real}");
        assert_eq!((plan.name(), plan.total_memory()), (gpu.name(), gpu.total_memory()));
        Ok(())
    });
}
