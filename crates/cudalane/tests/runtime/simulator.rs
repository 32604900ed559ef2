//! Shows that the simulated driver can fail, by going round the safe layer.

use cudalane::{Buffer, Device, Stream};
use testkit::{Suite, sim};

fn fill_unordered(stream: &Stream, address: u64) -> cudalane::Result<()> {
    stream.device().call_driver("fill", |api| {
        // SAFETY: the simulated driver checks addresses, and never follows a bad one.
        Ok(unsafe { api.cuMemsetD8Async()?(address, 1, 4, stream.as_raw()) })
    })
}

fn complaint(outcome: testkit::Outcome) -> String {
    outcome.expect_err("the simulated driver saw nothing").to_string()
}

pub fn add(suite: &mut Suite) {
    suite.on_sim("reports_a_race", &[], &[], || {
        let device = Device::cuda(0)?;
        let (first, second) = (device.stream()?, device.stream()?);
        let buffer = first.zeros::<u8>(4)?;
        fill_unordered(&second, buffer.address())?;
        assert!(complaint(sim::check_violations()).contains("race: a fill"));
        Ok(device.synchronize()?)
    });
    suite.on_sim("reports_a_use_after_free", &[], &[], || {
        let stream = Device::cuda(0)?.stream()?;
        let address = stream.zeros::<u8>(4)?.address();
        fill_unordered(&stream, address)?;
        assert!(complaint(sim::check_violations()).contains("use after free"));
        Ok(())
    });
    suite.on_sim("reports_a_leak", &[], &[], || {
        let buffer: Buffer<u8> = Device::cuda(0)?.stream()?.zeros(4)?;
        assert!(complaint(sim::check_leaks()).contains("device_allocations"));
        drop(buffer);
        Ok(())
    });
}
