//! Devices, streams and events.

use std::time::Duration;

use cudalane::{Attribute, Device, DeviceKind, ErrorKind, EventOptions, StreamOptions};
use testkit::{Suite, assert_error, sim};

use crate::support::{Mixer, SLOW, block, ramp};

pub fn add(suite: &mut Suite) {
    suite.everywhere("a_device_describes_itself", |device| {
        assert!(!device.name().is_empty());
        assert_eq!(device.capability().is_some(), device.kind() == DeviceKind::Cuda);
        assert!(device.attribute(Attribute::MULTIPROCESSOR_COUNT)? > 0);
        assert!((1..=device.total_memory()).contains(&device.free_memory()?));
        assert!(device.attribute(Attribute::from_raw(9999)).is_err());
        Ok(device.synchronize()?)
    });
    suite.on_drivers("auto_prefers_the_gpu", |gpu| {
        assert_eq!(&Device::auto()?, gpu);
        assert!(Device::auto()?.fallback_reason().is_none());
        assert_error(Device::cuda(Device::count()?), ErrorKind::InvalidInput, &["no GPU"]);
        Ok(())
    });
    suite.on_drivers("priorities_are_clamped", |gpu| {
        let urgent = gpu.stream_with(StreamOptions::new().priority(i32::MIN))?;
        assert_eq!(urgent.priority()?, *gpu.stream_priorities()?.start());
        assert!(urgent.priority()? < gpu.stream()?.priority()?);
        Ok(())
    });
    suite.everywhere("the_default_stream_is_ordered_like_any", |device| {
        let (default, other) = (device.default_stream()?, device.stream()?);
        let (source, mut target) = (default.upload(&ramp(99))?, default.zeros(99)?);
        Mixer::new(device)?.run(&default, &source, &mut target, SLOW)?;
        assert_eq!(other.download(&target)?, ramp(99));
        Ok(())
    });
    suite.on_drivers("queries_do_not_wait", |gpu| {
        let stream = gpu.stream()?;
        let held = block(&stream)?;
        let event = stream.record_with(EventOptions::new().blocking(true))?;
        assert!(!stream.is_idle()? && !event.is_complete()?);
        drop(held);
        event.synchronize()?;
        assert!(stream.is_idle()? && event.is_complete()?);
        Ok(())
    });
    suite.everywhere("events_measure_time", |device| {
        let (stream, timed) = (device.stream()?, EventOptions::new().timing(true));
        let start = stream.record_with(timed)?;
        Mixer::new(device)?.stall(&stream)?;
        let end = stream.record_with(timed)?;
        assert!(end.elapsed_since(&start)? > Duration::ZERO);
        assert_eq!(start.elapsed_since(&end)?, Duration::ZERO);
        assert_error(stream.record()?.elapsed_since(&start), ErrorKind::InvalidInput, &["timing"]);
        Ok(())
    });
    suite.on_drivers("the_current_context_is_left_as_found", |gpu| {
        let gpu = gpu.clone();
        let on_fresh_thread = move || {
            let stream = gpu.default_stream()?;
            assert_eq!(stream.download(&stream.upload(&[5])?)?, [5]);
            let mut current = std::ptr::null_mut();
            // SAFETY: `current` is writable.
            unsafe { cudalane::sys::driver()?.cuCtxGetCurrent()?(&mut current) };
            assert!(current.is_null());
            Ok(())
        };
        std::thread::spawn(on_fresh_thread).join().unwrap()
    });
    suite.on_gpu("another_librarys_context_may_be_current", &[], |gpu| {
        let gpu = gpu.clone();
        let on_fresh_thread = move || {
            let theirs = cudarc::driver::CudaContext::new_non_primary(0, 0)?;
            let (stream, mixer, pool) = (gpu.stream()?, Mixer::new(&gpu)?, gpu.pool()?);
            gpu.synchronize()?;
            let before = pool.statistics()?.used;
            let (source, mut target) = (stream.upload(&ramp(9))?, stream.zeros(9)?);
            mixer.run(&stream, &source, &mut target, 0)?;
            assert_eq!(stream.download(&target)?, ramp(9));
            drop((source, target));
            stream.synchronize()?;
            assert_eq!(pool.statistics()?.used, before);
            assert_eq!(cudarc::driver::result::ctx::get_current()?, Some(theirs.cu_ctx()));
            Ok(())
        };
        std::thread::spawn(on_fresh_thread).join().unwrap()
    });
    for version in ["12040", "13000"] {
        let name = format!("two_devices_on_one_thread_and_drops_on_another_{version}");
        suite.on_sim(&name, &[], &[("SIM_VERSION", version)], || {
            let devices = [Device::cuda(0)?, Device::cuda(1)?];
            devices[1].make_current()?;
            let mut handles = Vec::new();
            for device in devices.iter().cycle().take(6) {
                let (stream, mixer) = (device.stream()?, Mixer::new(device)?);
                let (source, mut target) = (stream.upload(&ramp(9))?, stream.zeros(9)?);
                mixer.run(&stream, &source, &mut target, 0)?;
                handles.push((stream.record()?, device.pinned::<u8>(1)?, mixer, stream, target));
            }
            for (.., stream, target) in &handles {
                assert_eq!(stream.download(target)?, ramp(9));
            }
            assert_eq!(Device::current()?, devices[1]);
            std::thread::spawn(|| drop(handles)).join().unwrap();
            Ok(())
        });
    }
    suite.on_sim("events_are_recycled", &[], &[], || {
        let stream = Device::cuda(0)?.stream()?;
        (0..100).try_for_each(|_| stream.record().map(drop))?;
        assert_eq!(sim::calls("cuEventCreate"), 1);
        Ok(())
    });
}
