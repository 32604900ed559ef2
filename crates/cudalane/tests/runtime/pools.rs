//! Pools, their limits, and recovery from out-of-memory.

use cudalane::{Device, ErrorKind, PoolOptions};
use testkit::{Outcome, Suite, assert_error, sim};

use crate::support::{Mixer, SLOW, ramp};

const MIB: usize = 1 << 20;

fn limits(device: &Device) -> Outcome {
    let pool = device.create_pool(PoolOptions::new().limit(3 * MIB))?;
    let stream = device.stream()?.with_pool(&pool)?;
    let held = stream.zeros::<u8>(2 * MIB)?;
    assert!(pool.would_fit(MIB)? && !pool.would_fit(MIB + 1)?);
    assert_error(stream.zeros::<u8>(MIB + 1), ErrorKind::OutOfMemory, &["limit of 3145728"]);
    drop(held);
    stream.synchronize()?;
    let survivor = stream.upload(&vec![1u8; 3 * MIB])?;
    stream.synchronize()?;
    assert_eq!((pool.statistics()?.used, pool.statistics()?.peak_used), (3 * MIB, 3 * MIB));
    drop((pool, stream));
    assert!(device.stream()?.download(&survivor)? == vec![1; 3 * MIB]);
    Ok(())
}

/// Each request fits only once the previous one, which two streams used, has been given back.
fn recovers(device: &Device) -> Outcome {
    let (mixer, a, b) = (Mixer::new(device)?, device.stream()?, device.stream()?);
    let pool = device.create_pool(PoolOptions::new())?;
    device.trim()?;
    let len = device.free_memory()? / 4 * 6 / 10;
    let mut copy = b.zeros(8)?;
    for stream in [a.clone(), a.clone(), a.with_pool(&pool)?] {
        // SAFETY: only the elements that are uploaded are read.
        let mut large = unsafe { stream.uninit::<u32>(len) }?;
        assert_eq!(stream.zeros::<u32>(len).unwrap_err().requested_bytes(), Some(4 * len));
        stream.upload_into(&ramp(8), large.slice_mut(..8)?)?;
        b.fill(&mut copy, 0)?;
        mixer.run(&b, &large, &mut copy, SLOW)?;
    }
    assert_eq!(a.download(&copy)?, ramp(8));
    Ok(device.trim()?)
}

pub fn add(suite: &mut Suite) {
    suite.everywhere("a_pool_keeps_its_limit", limits);
    suite.on_drivers("out_of_memory_drains_and_trims_first", recovers);
    suite.on_sim("a_device_without_pools_works", &[], &[("SIM_POOLS", "0")], || {
        limits(&Device::cuda(0)?)?;
        recovers(&Device::cuda(0)?)?;
        assert_eq!(sim::calls("cuMemAllocFromPoolAsync"), 0);
        Ok(())
    });
    suite.on_drivers("a_pool_keeps_what_it_is_told_to", |gpu| {
        let pool = gpu.create_pool(PoolOptions::new())?;
        pool.prewarm(64 * MIB)?;
        let warm = pool.statistics()?;
        assert!(warm.used == 0 && warm.reserved >= 64 * MIB, "{warm:?}");
        pool.trim(0)?;
        pool.reset_peaks()?;
        assert_eq!((pool.statistics()?.reserved, pool.statistics()?.peak_used), (0, 0));
        pool.set_release_threshold(0)?;
        pool.prewarm(64 * MIB)?;
        assert_eq!(pool.statistics()?.reserved, 0);
        assert!(!pool.would_fit(gpu.total_memory() + 1)?);
        assert_error(
            Device::cpu().stream()?.with_pool(&pool),
            ErrorKind::InvalidInput,
            &["cuda:0"],
        );
        Ok(())
    });
}
