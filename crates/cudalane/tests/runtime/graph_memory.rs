//! What graphs do with the memory that their captures allocate.

use cudalane::{Buffer, Device, ErrorKind, PoolOptions, Profile, Result, Stream};
use testkit::{Context, Outcome, Rng, Suite, assert_error, sim};

use crate::support::{Mixer, SLOW, ramp};

const MIB: usize = 1 << 20;

/// Allocates, mixes and drops at random, and returns what is left. Sizes drift up, down or neither.
fn program(stream: &Stream, mixer: &Mixer, seed: u64, largest: usize) -> Result<Vec<Buffer<u32>>> {
    const STEPS: usize = 40;
    let (mut rng, mut live) = (Rng::with_seed(seed), Vec::<Buffer<u32>>::new());
    for step in 0..STEPS {
        let most = [largest * (step + 1) / STEPS, largest * (STEPS - step) / STEPS, largest];
        let len = match rng.u8(..4) {
            0 => most[seed as usize % 3] >> rng.usize(1..12),
            _ => most[seed as usize % 3] - rng.usize(..largest / 100),
        };
        let mut new = stream.zeros(len)?;
        stream.fill(new.slice_mut(len / 2..)?, rng.u32(..))?;
        live.iter().try_for_each(|old| mixer.run(stream, old, &mut new, 0))?;
        live.push(new);
        while live.len() > rng.usize(1..5) {
            live.swap_remove(rng.usize(..live.len() - 1));
        }
    }
    Ok(live)
}

fn contents(stream: &Stream, buffers: &[Buffer<u32>]) -> Result<Vec<Vec<u32>>> {
    buffers.iter().map(|buffer| stream.download(buffer)).collect()
}

fn matches_queued_work(device: &Device) -> Outcome {
    let (stream, mixer, arena) = (device.stream()?, Mixer::new(device)?, device.arena());
    for seed in 0..6 {
        let run = |stream: &Stream| program(stream, &mixer, seed, 300_000);
        let expected = contents(&stream, &run(&stream)?)?;
        let (graph, left) =
            if seed < 3 { device.capture_returning(run) } else { arena.capture_returning(run) }?;
        assert!(contents(&stream, &left)?.iter().flatten().all(|&value| value == 0));
        for _ in 0..2 {
            device.stream()?.replay(&graph)?;
            assert!(contents(&stream, &left)? == expected, "seed {seed}");
        }
        drop(graph);
        assert!(contents(&stream, &left)? == expected, "seed {seed}");
    }
    Ok(())
}

/// The peak of a pool of its own, and so of the driver's memory where there is one.
fn peak(device: &Device, work: impl FnOnce(&cudalane::Pool) -> Result<()>) -> Result<usize> {
    let pool = device.create_pool(PoolOptions::new())?;
    work(&pool)?;
    Ok(pool.statistics()?.peak_used)
}

fn peaks_as_queued_work(device: &Device, largest: usize) -> Outcome {
    let mixer = Mixer::new(device)?;
    for seed in 0..6 {
        let run =
            |stream: &Stream, pool: &_| program(&stream.with_pool(pool)?, &mixer, seed, largest);
        let queued = peak(device, |pool| run(&device.stream()?, pool).map(drop))?;
        let captured = peak(device, |pool| device.capture_returning(|s| run(s, pool)).map(drop))?;
        assert!(captured as f64 <= 1.1 * queued as f64, "seed {seed}: {captured}, not {queued}");
    }
    Ok(device.trim()?)
}

/// Drops a temporary that each replay fills with ones.
fn scribble(stream: &Stream, bytes: usize) -> Result<()> {
    stream.fill(&mut stream.zeros::<u8>(bytes)?, 0xFF)
}

fn keeps_what_is_set_outside(device: &Device) -> Outcome {
    let (stream, mixer, len) = (device.stream()?, Mixer::new(device)?, MIB);
    let (graph, (mut input, total)) = device.capture_returning(|captured| {
        scribble(captured, 16 * MIB)?;
        // SAFETY: both are uploaded before any replay.
        let (mut constant, input) = unsafe { (captured.uninit(len)?, captured.uninit(len)?) };
        stream.upload_into(&ramp(len), &mut constant)?;
        let mut total = captured.zeros(len)?;
        mixer.run(captured, &constant, &mut total, 0)?;
        drop(constant);
        scribble(captured, 16 * MIB)?;
        mixer.run(captured, &input, &mut total, 0).map(|()| (input, total))
    })?;
    stream.upload_into(&ramp(len), &mut input)?;
    let expected: Vec<_> = ramp(len).iter().map(|value| value.wrapping_mul(4)).collect();
    for _ in 0..2 {
        stream.replay(&graph)?;
        assert!(stream.download(&total)? == expected);
    }
    Ok(())
}

fn shares_an_arena(device: &Device) -> Outcome {
    let (pool, mixer) = (device.create_pool(PoolOptions::new())?, Mixer::new(device)?);
    let (arena, streams) = (device.arena(), [device.stream()?, device.stream()?]);
    let capture = |value: u32| {
        arena.capture_returning(|stream| {
            let stream = stream.with_pool(&pool)?;
            scribble(&stream, 40 * MIB)?;
            let (mut scratch, mut result) = (stream.zeros(MIB)?, stream.zeros(MIB / 2)?);
            stream.fill(&mut scratch, value)?;
            mixer.run(&stream, &scratch, &mut result, SLOW).map(|()| result)
        })
    };
    let graphs = [capture(1)?, capture(2)?, capture(3)?];
    assert!(pool.statistics()?.used < 60 * MIB, "{:?}", pool.statistics()?);
    drop(arena);
    for index in [2, 1, 0] {
        streams[index % 2].replay(&graphs[index].0)?;
    }
    for (value, (_, result)) in (1..).zip(&graphs) {
        assert!(streams[0].download(result)? == vec![value; MIB / 2]);
    }
    drop(graphs);
    device.synchronize()?;
    assert_eq!(pool.statistics()?.used, 0);
    Ok(())
}

fn resident_bytes() -> testkit::anyhow::Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    Ok(line.trim().trim_end_matches(" kB").parse::<usize>()? << 10)
}

pub fn add(suite: &mut Suite) {
    suite.everywhere("a_graph_that_reuses_memory_matches_queued_work", matches_queued_work);
    suite.on_sim("a_graph_works_without_virtual_memory", &[], &[("SIM_PAGES", "0")], || {
        matches_queued_work(&Device::cuda(0)?)?;
        assert_eq!(sim::calls("cuMemCreate"), 0);
        keeps_what_is_set_outside(&Device::cuda(0)?)
    });
    suite.test("dry_run::a_graph_peaks_as_queued_work", &[], || {
        let plan = |captured: bool| {
            let device = Device::dry_run(Profile::h100());
            let run = |stream: &Stream| program(stream, &Mixer::new(&device)?, 0, 1 << 28);
            match captured {
                true => drop(device.capture_returning(run)?),
                false => drop(run(&device.stream()?)?),
            }
            Ok::<_, cudalane::Error>((device.usage(), device.pool()?.statistics()?.used))
        };
        assert_eq!(plan(true)?, plan(false)?);
        peaks_as_queued_work(&Device::dry_run(Profile::h100()), 1000)
    });
    suite.on_gpu("a_graph_peaks_as_queued_work", &[], |gpu| peaks_as_queued_work(gpu, 32 * MIB));
    suite.on_sim("temporaries_that_grow_share_their_pages", &[], &[], || {
        let device = Device::cuda(0)?;
        let grow =
            |stream: &Stream| (1..=20).try_for_each(|size| scribble(stream, 10 * size * MIB));
        let _graph = device.capture(grow)?;
        assert!(device.pool()?.statistics()?.peak_reserved <= 202 * MIB);
        let too_much = device.capture(|stream| scribble(stream, 100 * MIB));
        assert_eq!(too_much.unwrap_err().requested_bytes(), Some(100 * MIB));
        Ok(())
    });
    suite.on_sim("a_dropped_graphs_memory_returns_during_a_capture", &[], &[], || {
        let device = Device::cuda(0)?;
        let (stream, large) = (device.stream()?, |stream: &Stream| scribble(stream, 150 * MIB));
        (0..10).try_for_each(|_| stream.replay(&device.capture(large)?))?;
        let (graph, output) = device.capture_returning(|stream| stream.zeros::<u8>(150 * MIB))?;
        stream.replay(&graph)?;
        device.capture(|_| {
            drop((graph, output));
            large(&stream)
        })?;
        Ok(())
    });
    suite.isolated("cpu::a_replay_gives_its_temporaries_back", &[], &[], || {
        let device = Device::cpu();
        let before = resident_bytes()?;
        let graph = device.capture(|stream| (0..50).try_for_each(|_| scribble(stream, 8 * MIB)))?;
        device.stream()?.replay(&graph)?;
        assert!(resident_bytes()? < before + 24 * MIB);
        Ok(())
    });
    suite.everywhere("a_graph_keeps_what_is_set_outside_it", keeps_what_is_set_outside);
    suite.everywhere("graphs_share_an_arena", shares_an_arena);
    suite.everywhere("a_capture_keeps_its_pools_limit", |device| {
        let pool = device.create_pool(PoolOptions::new().limit(4 * MIB))?;
        let mut escaped = None;
        let refused = device.capture(|stream| {
            let stream = stream.with_pool(&pool)?;
            (0..9).try_for_each(|_| scribble(&stream, 4 * MIB))?;
            escaped = Some(stream.zeros::<u8>(3 * MIB)?);
            scribble(&stream, MIB + 1)
        });
        assert_error(refused, ErrorKind::OutOfMemory, &["limit"]);
        assert!(!pool.would_fit(MIB + 1)?);
        assert!(device.stream()?.download(&escaped.take().unwrap())? == vec![0; 3 * MIB]);
        assert!(pool.would_fit(4 * MIB)?);
        Ok(())
    });
    suite.on_sim("a_graphs_memory_follows_its_pools_peer_access", &[], &[], || {
        let (owner, guest) = (Device::cuda(0)?, Device::cuda(1)?);
        let allocate = || owner.capture_returning(|stream| stream.zeros::<u8>(2 * MIB));
        let (stream, mut early) = (guest.stream()?, allocate()?.1);
        assert_error(stream.fill(&mut early, 1), ErrorKind::InvalidInput, &["peer access"]);
        guest.enable_peer_access(&owner)?;
        Ok(stream.fill(&mut early, 1).and(stream.fill(&mut allocate()?.1, 1))?)
    });
}
