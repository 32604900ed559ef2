//! Plain slices, on their way through staging.

use cudalane::Device;
use testkit::{Rng, Suite, sim};

use crate::support::{Mixer, ramp};

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

pub fn add(suite: &mut Suite) {
    suite.everywhere("every_size_arrives", |device| {
        let stream = device.stream()?;
        for len in (0..26).flat_map(|log| [(1 << log) - 1, (1 << log) + 1]) {
            let (source, mut buffer) = (random_bytes(len), stream.zeros::<u8>(len + 2)?);
            stream.upload_into(&source, buffer.slice_mut(1..=len)?)?;
            assert!(stream.download(&buffer)? == [&[0], &source[..], &[0]].concat(), "{len} bytes");
        }
        Ok(())
    });
    suite.everywhere("a_slice_is_finished_with_on_return", |device| {
        let (stream, mixer) = (device.stream()?, Mixer::new(device)?);
        for len in [1, 3000, 100_000, 3_000_000] {
            mixer.stall(&stream)?;
            let mut source = vec![0u32; len];
            let mut upload = |value| {
                source.fill(value);
                stream.upload(&source)
            };
            let buffers: Vec<_> =
                (0..(200_000 / len as u32).clamp(2, 200)).map(&mut upload).collect();
            for (value, buffer) in buffers.into_iter().enumerate() {
                assert!(stream.download(&buffer?)? == vec![value as u32; len], "{len} elements");
            }
        }
        Ok(())
    });
    suite.on_drivers("many_threads_share_the_staging", |gpu| {
        let round_trip = || {
            let (stream, source) = (gpu.stream()?, ramp(3 << 20));
            assert!(stream.download(&stream.upload(&source)?)? == source);
            testkit::Outcome::Ok(())
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..18).map(|_| scope.spawn(round_trip)).collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    });
    suite.on_sim("staging_is_made_on_first_need_and_bounded", &[], &[], || {
        let stream = Device::cuda(0)?.stream()?;
        let mut buffer = stream.zeros::<u8>(100_000)?;
        assert_eq!(sim::live()["host_allocations"], 0);
        // While the stream is held up, no chunk comes back.
        let held = crate::support::block(&stream)?;
        (0..64).try_for_each(|_| stream.upload_into(&[1; 100_000], &mut buffer))?;
        drop(held);
        (0..64).try_for_each(|_| stream.upload_into(&[1; 100_000], &mut buffer))?;
        assert_eq!(sim::calls("cuMemHostAlloc"), (128 << 20) / (2 << 20));
        Ok(())
    });
    suite.on_sim("a_stalled_upload_holds_up_no_other_stream", &[], &[], || {
        let (stalled, free) = (Device::cuda(0)?.stream()?, Device::cuda(0)?.stream()?);
        let held = crate::support::block(&stalled)?;
        stalled.upload(&[1u8; 100_000])?;
        (0..200).try_for_each(|_| free.upload(&[2u8; 100_000]).map(drop))?;
        drop(held);
        Ok(stalled.synchronize()?)
    });
    suite.on_sim("a_stalled_download_holds_up_no_other_stream", &[], &[], || {
        let (stalled, free) = (Device::cuda(0)?.stream()?, Device::cuda(0)?.stream()?);
        let (large, source) = (stalled.zeros::<u8>(32 << 20)?, ramp(1 << 20));
        let held = crate::support::block(&stalled)?;
        std::thread::scope(|scope| {
            let download = scope.spawn(|| stalled.download(&large));
            // Time for every copying thread to join that download, and to wait with it.
            std::thread::sleep(std::time::Duration::from_millis(500));
            assert!(free.download(&free.upload(&source)?)? == source);
            drop(held);
            Ok(download.join().unwrap().map(drop)?)
        })
    });
    suite.on_sim("a_failed_download_never_writes_later", &[], &[], || {
        sim::expect_leaks();
        let stream = Device::cuda(0)?.stream()?;
        for len in [10, 300_000] {
            let (source, mut failures) = (stream.upload(&ramp(len))?, 0);
            for call in 1.. {
                let mut target = vec![0; len];
                sim::control(&format!("fail {call}"));
                let result = stream.download_into(&source, &mut target);
                let (on_return, reached) = (target.clone(), !sim::control("failed").is_empty());
                sim::control("fail 0");
                stream.device().synchronize()?;
                assert!(target == on_return && (result.is_err() || target == ramp(len)));
                failures += usize::from(result.is_err());
                if !reached {
                    break;
                }
            }
            assert!(failures >= 3);
        }
        Ok(())
    });
}
