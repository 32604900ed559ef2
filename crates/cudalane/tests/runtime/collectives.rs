//! NCCL. Two ranks are two processes on one GPU, which talk over loopback.

use std::net::TcpListener;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use cudalane::collective::{Communicator, Reduction, World};
use cudalane::{Device, ErrorKind, Profile};
use testkit::{Need, Outcome, Suite, assert_error};

use crate::support::{Mixer, SLOW};

const NEEDS: &[Need] = &[Need::Gpu, Need::Nccl];
/// Long enough for NCCL to start on a cold machine.
const PATIENCE: Duration = Duration::from_secs(60);

/// Rank 0 starts rank 1 as a copy of itself, which runs the same test.
fn start_ranks() -> testkit::anyhow::Result<(World, Option<Child>)> {
    if std::env::var_os("RANK").is_some() {
        return Ok((World::from_env()?.timeout(PATIENCE), None));
    }
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
    let variables = [
        ("RANK", "1"),
        ("WORLD_SIZE", "2"),
        ("MASTER_ADDR", "127.0.0.1"),
        ("CUDALANE_PORT", &port),
    ];
    // NCCL refuses two ranks on one GPU unless it takes them for two machines.
    let other = Command::new(std::env::current_exe()?)
        .envs(variables)
        .env("NCCL_HOSTID", "second")
        .spawn()?;
    Ok((World::new(0, 2, format!("127.0.0.1:{port}"))?.timeout(PATIENCE), Some(other)))
}

fn every_collective() -> Outcome {
    let (world, other) = start_ranks()?;
    let (device, rank) = (Device::cuda(0)?, world.rank());
    let (stream, side, communicator) =
        (device.stream()?, device.stream()?, Communicator::join(&device, &world)?);
    let values = [[1u32, 8], [5, 2]];
    // The input is written late and the outputs are read early, both on another stream.
    let (mut input, mut pair) = (side.zeros(2)?, side.zeros::<u32>(2)?);
    Mixer::new(&device)?.run(&side, &side.upload(&values[rank])?, &mut input, SLOW)?;
    for (reduction, expected) in [
        (Reduction::Sum, [6, 10]),
        (Reduction::Product, [5, 16]),
        (Reduction::Min, [1, 2]),
        (Reduction::Max, [5, 8]),
        (Reduction::Mean, [3, 5]),
    ] {
        communicator.all_reduce(&stream, &input, &mut pair, reduction)?;
        assert_eq!(side.download(&pair)?, expected);
    }
    let (mut one, mut four) = (side.zeros(1)?, side.zeros(4)?);
    assert_error(
        communicator.all_gather(&stream, &input, &mut one),
        ErrorKind::InvalidInput,
        &["1:2"],
    );
    communicator.all_gather(&stream, &input, &mut four)?;
    communicator.reduce_scatter(&side, &input, &mut one, Reduction::Sum)?;
    assert_eq!(
        (side.download(&four)?, side.download(&one)?),
        (values.concat(), vec![[6, 10][rank]])
    );

    communicator.group(&stream, |group| {
        group.send(&input, 1 - rank).and(group.receive(&mut pair, 1 - rank))
    })?;
    assert_eq!(side.download(&pair)?, values[1 - rank]);
    communicator.reduce(&stream, &mut pair, Reduction::Sum, 1)?;
    assert_eq!(side.download(&pair)?, [[5, 2], [6, 10]][rank]);
    communicator.broadcast(&stream, &mut pair, 1)?;
    communicator.all_reduce_in_place(&stream, &mut pair, Reduction::Sum)?;
    match rank {
        0 => communicator.send(&stream, &pair, 1)?,
        _ => communicator.receive(&stream, &mut input, 0)?,
    }
    drop(communicator);
    assert_eq!(side.download([&pair, &input][rank])?, [12, 20]);
    device.synchronize()?;
    if let Some(mut other) = other {
        assert!(other.wait()?.success(), "rank 1 failed");
    }
    Ok(())
}

/// Rank 1 gets `signal` after some all-reduces. Rank 0 goes on, and has to get an error in time.
fn loses_a_rank(signal: i32) -> Outcome {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let (world, other) = start_ranks()?;
    let stream = Device::cuda(0)?.stream()?;
    let mut communicator = Communicator::join(stream.device(), &world)?;
    let mut data = stream.zeros::<f32>(1 << 18)?;
    for round in 0.. {
        let start = Instant::now();
        match round {
            1 => communicator.set_timeout(TIMEOUT),
            3 if other.is_none() => {
                // The last round's data may still be on its way.
                std::thread::sleep(Duration::from_millis(300));
                // SAFETY: the signal goes to this process.
                unsafe { libc::raise(signal) };
            }
            _ => {}
        }
        let result = communicator.all_reduce_in_place(&stream, &mut data, Reduction::Sum);
        let result = result.and_then(|()| stream.synchronize());
        if round >= 3 || result.is_err() {
            other.into_iter().try_for_each(|mut other| other.kill().and(other.wait()).map(drop))?;
            assert!(round == 3 && start.elapsed() < 10 * TIMEOUT, "round {round}: {result:?}");
            assert_error(result, ErrorKind::Communication, &[]);
            break;
        }
    }
    assert_error(
        communicator.broadcast(&stream, &mut data, 0),
        ErrorKind::Communication,
        &["shut down"],
    );
    let fresh = stream.device().stream()?;
    assert_eq!(fresh.download(&fresh.upload(&[4])?)?, [4]);
    Ok(())
}

pub fn add(suite: &mut Suite) {
    let loopback =
        [("NCCL_HOSTID", "first"), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")];
    suite.isolated("cuda::nccl_two_ranks_run_every_collective", NEEDS, &loopback, every_collective);
    suite.isolated("cuda::nccl_a_killed_rank_is_an_error", NEEDS, &loopback, || {
        loses_a_rank(libc::SIGKILL)
    });
    suite.isolated("cuda::nccl_a_stalled_rank_times_out", NEEDS, &loopback, || {
        loses_a_rank(libc::SIGSTOP)
    });
    suite.isolated("cuda::nccl_forms_within_a_process", NEEDS, &loopback, || {
        let stream = Device::cuda(0)?.stream()?;
        let devices = [stream.device().clone(), stream.device().clone()];
        assert_error(Communicator::local(&devices, PATIENCE), ErrorKind::InvalidInput, &["twice"]);
        let (alone, mut output) =
            (Communicator::local(&devices[..1], PATIENCE)?.remove(0), stream.zeros(1)?);
        alone.all_reduce(&stream, &stream.upload(&[2.5f64])?, &mut output, Reduction::Sum)?;
        assert_eq!(stream.download(&output)?, [2.5]);

        let lonely = World::new(0, 2, "127.0.0.1:0")?.timeout(Duration::from_millis(100));
        assert_error(
            Communicator::join(stream.device(), &lonely),
            ErrorKind::Communication,
            &["ranks [1]"],
        );
        Ok(())
    });
    suite.test("dry_run::collectives_check_their_lengths", &[], || {
        let (stream, world) =
            (Device::dry_run(Profile::h100()).stream()?, World::new(1, 4, "unused:1")?);
        let communicator = Communicator::join(stream.device(), &world)?;
        let (six, mut two, mut eight) =
            (stream.zeros::<f32>(6)?, stream.zeros(2)?, stream.zeros(8)?);
        communicator.all_gather(&stream, &two, &mut eight)?;
        communicator.reduce_scatter(&stream, &eight, &mut two, Reduction::Max)?;
        for (result, words) in [
            (
                communicator.all_reduce(&stream, &six, &mut two, Reduction::Sum),
                "6 elements and the output has 2",
            ),
            (communicator.all_gather(&stream, &six, &mut eight), "1:4"),
            (
                communicator.reduce_scatter(&stream, &six, two.slice_mut(..1)?, Reduction::Sum),
                "4:1",
            ),
            (communicator.send(&stream, &six, 4), "no rank 4"),
            (communicator.send(&Device::cpu().stream()?, &six, 0), "not cpu"),
        ] {
            assert_error(result, ErrorKind::InvalidInput, &[words]);
        }
        let alone = Communicator::join(stream.device(), &World::new(0, 1, "unused:1")?)?;
        let swapped = communicator.group(&stream, |wide| {
            alone.group(&stream, |narrow| {
                std::mem::swap(wide, narrow);
                Ok(())
            })
        });
        assert_error(swapped, ErrorKind::Misuse, &["swapped"]);
        assert_error(
            Communicator::join(&Device::cpu(), &world),
            ErrorKind::Unsupported,
            &["needs a GPU"],
        );
        Ok(())
    });
}
