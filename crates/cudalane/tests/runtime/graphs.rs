//! Capture and replay.

use cudalane::{Device, ErrorKind};
use testkit::{Suite, assert_error};

use crate::support::{Mixer, mix, ramp};

pub fn add(suite: &mut Suite) {
    suite.everywhere("a_graph_outlives_its_inputs", |device| {
        let (streams, mixer) = ([device.stream()?, device.stream()?], Mixer::new(device)?);
        let (input, mut total) = (streams[0].upload(&ramp(64))?, streams[0].zeros(64)?);
        let graph = device.capture(|stream| {
            let mut scratch = stream.zeros(64)?;
            mixer.run(stream, &input, &mut scratch, 0)?;
            mixer.run(stream, &scratch, &mut total, 0)
        })?;
        drop((input, mixer));
        let mut expected = vec![0; 64];
        for round in 0..1000 {
            drop(streams[0].upload(&[round as u32; 64])?);
            streams[round % 2].replay(&graph)?;
            mix(&ramp(64), &mut expected);
            if round % 7 == 0 {
                assert_eq!(streams[1].download(&total)?, expected);
            }
        }
        drop(graph);
        assert_eq!(streams[0].download(&total)?, expected);
        Ok(())
    });
    suite.everywhere("a_capture_refuses_what_cannot_replay", |device| {
        let (mut buffer, mut escaped, mut made) = (device.stream()?.zeros::<u8>(1)?, None, None);
        let empty = device.capture(|_| Ok(()))?;
        let graph = device.capture(|stream| {
            for result in [
                stream.upload(&[1]).map(drop),
                stream.download(&buffer).map(drop),
                stream.callback(|| {}),
                stream.synchronize(),
                stream.record().map(drop),
                stream.replay(&empty),
            ] {
                assert_error(result, ErrorKind::Misuse, &["graph capture"]);
            }
            let elsewhere =
                std::thread::scope(|scope| scope.spawn(|| stream.zeros::<u8>(1)).join().unwrap());
            assert_error(elsewhere, ErrorKind::Misuse, &["another thread"]);
            device.synchronize()?;
            escaped = Some(stream.clone());
            stream.fill(made.insert(stream.zeros::<u8>(1)?), 6)?;
            stream.fill(&mut buffer, 5)
        })?;
        assert_error(escaped.unwrap().fill(&mut buffer, 9), ErrorKind::Misuse, &["has ended"]);
        let (stream, made) = (device.stream()?, made.unwrap());
        assert_eq!(stream.download(&made)?, [0]);
        stream.replay(&empty)?;
        stream.replay(&graph)?;
        assert_eq!((stream.download(&buffer)?, stream.download(&made)?), (vec![5], vec![6]));
        let buffer = buffer.split(1).unwrap_err().into_inner();
        drop(graph);
        Ok(buffer.split(1).map(drop)?)
    });
    suite.everywhere("a_failed_capture_leaves_the_device_usable", |device| {
        let failed = device.capture(|stream| stream.zeros::<u8>(8)?.slice(..9).map(drop));
        assert_error(failed, ErrorKind::InvalidInput, &["0..9"]);
        let unwind = || device.capture(|_| std::panic::resume_unwind(Box::new(())));
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(unwind)).is_err());
        device.synchronize()?;
        Ok(device.stream()?.replay(&device.capture(|_| Ok(()))?)?)
    });
    suite.everywhere("host_guards_keep_replays_out", |device| {
        let stream = device.stream()?;
        let (mut input, mut middle, mut output) =
            (device.pinned::<u32>(4)?, device.pinned(4)?, device.pinned(4)?);
        let graph = device.capture(|stream| {
            let mut on_device = stream.zeros(4)?;
            stream.copy(&input, &mut middle)?;
            stream.copy(&middle, &mut on_device)?;
            stream.copy(&on_device, &mut output)
        })?;
        for round in 1..3 {
            let mut guard = input.write()?;
            guard.fill(round);
            assert_error(stream.replay(&graph), ErrorKind::Misuse, &["host guard"]);
            drop(guard);
            let reading = input.read()?;
            stream.replay(&graph)?;
            assert_eq!(*output.read()?, *reading);
        }
        std::mem::forget(output.read()?);
        assert_error(stream.replay(&graph), ErrorKind::Misuse, &["forgotten"]);
        Ok(())
    });
    suite.everywhere("replays_and_reads_from_many_threads_take_turns", |device| {
        let (mixer, stream) = (Mixer::new(device)?, device.stream()?);
        let (ones, mut total) = (stream.upload(&[1; 4096])?, stream.zeros(4096)?);
        let graph = device.capture(|stream| mixer.run(stream, &ones, &mut total, 0))?;
        let work = || {
            let stream = device.stream()?;
            for _ in 0..50 {
                stream.replay(&graph)?;
                let seen = stream.download(&total)?;
                assert!(seen.iter().all(|&value| value == seen[0]));
            }
            testkit::Outcome::Ok(())
        };
        std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(work)).into_iter().try_for_each(|t| t.join().unwrap())
        })?;
        let expected = (0..200).fold(0u32, |total, _| total.wrapping_mul(3).wrapping_add(1));
        assert_eq!(stream.download(&total)?, [expected; 4096]);
        Ok(())
    });
    suite.on_sim("a_graph_belongs_to_its_device", &[], &[], || {
        let graph = Device::cuda(0)?.capture(|_| Ok(()))?;
        assert_error(
            Device::cuda(1)?.stream()?.replay(&graph),
            ErrorKind::InvalidInput,
            &["cuda:0", "cuda:1"],
        );
        Ok(())
    });
}
