//! Other people's streams and memory, and resetting the device.

use cudalane::{Buffer, Device, ErrorKind, Stream};
use testkit::{Need, Outcome, Suite, assert_error, sim};

use crate::support::{Mixer, SLOW, ramp};

fn resets() -> Outcome {
    sim::expect_leaks();
    let old = Device::cuda(0)?;
    let stream = old.stream()?;
    let (pinned, mixer) = (old.pinned::<u8>(8)?, Mixer::new(&old)?);
    let survivors = (stream.upload(&ramp(100_000))?, stream.record()?);
    // SAFETY: nothing else uses the GPU.
    unsafe { old.reset() }?;
    assert_error(stream.synchronize(), ErrorKind::Misuse, &["was reset"]);
    assert_error(pinned.read(), ErrorKind::Misuse, &["was reset"]);

    let new = Device::cuda(0)?.stream()?;
    assert_error(new.download(&survivors.0), ErrorKind::Misuse, &["was reset"]);
    drop((stream, pinned, mixer, survivors));
    let mut target = new.zeros(100_000)?;
    Mixer::new(new.device())?.run(&new, &new.upload(&ramp(100_000))?, &mut target, 0)?;
    assert!(new.download(&target)? == ramp(100_000));
    Ok(())
}

pub fn add(suite: &mut Suite) {
    suite.on_drivers("foreign_streams_and_memory_are_adopted", |gpu| {
        let (ours, pool, raw) = (gpu.stream()?, gpu.pool()?, gpu.stream()?.into_raw());
        let mut result = ours.zeros::<u32>(9)?;
        // SAFETY: the stream and the memory outlive their adopters, and are released in order.
        unsafe {
            let address = pool.allocate_raw(36, raw)?;
            gpu.call_driver("fill", |api| Ok(api.cuMemsetD32Async()?(address, 5, 9, raw)))?;
            let theirs = Stream::from_raw(gpu, raw)?;
            assert_error(
                Buffer::<u32>::from_raw(&theirs, address + 1, 1),
                ErrorKind::InvalidInput,
                &["aligned"],
            );
            assert_error(
                Buffer::<u32>::from_raw(&theirs, 0, 1),
                ErrorKind::InvalidInput,
                &["null"],
            );
            Mixer::new(gpu)?.run(
                &theirs,
                &Buffer::from_raw(&theirs, address, 9)?,
                &mut result,
                SLOW,
            )?;
            drop(theirs);
            pool.free_raw(address, raw)?;
            gpu.call_driver("destroy", |api| Ok(api.cuStreamDestroy()?(raw)))?;
        }
        assert_eq!(ours.download(&result)?, [5; 9]);
        Ok(())
    });
    suite.on_drivers("each_backend_refuses_the_others_work", |gpu| {
        assert_error(
            Device::cpu().stream()?.enqueue("mine", (), |_, ()| Ok(())),
            ErrorKind::Unsupported,
            &["mine"],
        );
        assert_error(
            gpu.stream()?.compute("mine", (), |()| Ok(())),
            ErrorKind::Unsupported,
            &["mine"],
        );
        Ok(())
    });
    suite.on_sim("a_reset_ends_old_handles", &[], &[], resets);
    suite.isolated("cuda::a_reset_ends_old_handles", &[Need::Gpu], &[], resets);
}
