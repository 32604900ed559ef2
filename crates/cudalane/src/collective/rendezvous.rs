//! Hands rank 0's NCCL id to the other ranks.
//!
//! Each sends its rank and the world's size. Rank 0 answers only once all have arrived, so that no
//! one enters NCCL unless everyone is about to. Both messages open with a greeting, because another
//! program may be at either end.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::World;
use crate::error::{ensure, error};
use crate::{Error, Result};

const OPERATION: &str = "join";
const GREETING: u64 = u64::from_le_bytes(*b"cudalane");
const PORT_ADVICE: &str = "choose another port, as CUDALANE_PORT does for `World::from_env`";
const PAUSE: Duration = Duration::from_millis(5);
/// A caller that says nothing holds rank 0 up for this long.
const GREETING_TIME: Duration = Duration::from_secs(2);

pub(super) type Id = [u8; 128];

/// A time limit, which may be too far off for an `Instant`.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    start: Instant,
    timeout: Duration,
}

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    pub fn has_passed(self) -> bool {
        self.start.elapsed() >= self.timeout
    }

    pub fn missed(self, operation: &'static str) -> Error {
        error!(Communication, operation, "another rank did not answer within {:?}", self.timeout)
    }

    /// Never zero, which sockets refuse, nor so long that they overflow.
    fn left(self) -> Duration {
        self.timeout.saturating_sub(self.start.elapsed()).clamp(PAUSE, Duration::from_secs(1 << 30))
    }
}

fn failure(world: &World, doing: &str, cause: io::Error) -> Error {
    error!(
        Communication,
        OPERATION, "rank {} could not {doing} {}: {cause}", world.rank, world.address
    )
}

/// Rank 0's side.
pub(super) fn offer(world: &World, id: &Id, deadline: Deadline) -> Result<()> {
    if world.size == 1 {
        return Ok(());
    }
    let listener = listen(&world.address).map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => failure(world, "listen at", cause).noting(PORT_ADVICE),
        _ => failure(world, "listen at", cause),
    })?;
    let mut arrived = BTreeMap::new();
    while arrived.len() + 1 < world.size {
        if deadline.has_passed() {
            let absent: Vec<_> =
                (1..world.size).filter(|rank| !arrived.contains_key(rank)).take(16).collect();
            let (address, timeout) = (&world.address, deadline.timeout);
            return Err(error!(
                Communication,
                OPERATION, "ranks {absent:?} did not reach {address} in {timeout:?}"
            ));
        }
        let Ok((mut socket, _)) = listener.accept() else {
            std::thread::sleep(PAUSE);
            continue;
        };
        let mut hello = [0u64; 3];
        let heard = socket.set_read_timeout(Some(deadline.left().min(GREETING_TIME)));
        let heard = heard.and_then(|()| socket.read_exact(bytemuck::cast_slice_mut(&mut hello)));
        let (Ok(()), [GREETING, rank, size]) = (heard, hello.map(u64::from_le)) else { continue };
        let (rank, ours) = (rank as usize, world.size);
        ensure!(
            size == ours as u64,
            InvalidInput,
            OPERATION,
            "rank {rank} expects {size} ranks, not {ours}"
        );
        let is_new = (1..ours).contains(&rank) && arrived.insert(rank, socket).is_none();
        ensure!(is_new, InvalidInput, OPERATION, "a second process claims rank {rank}");
    }
    // Closed before anyone is answered, so that a rank's next join cannot reach this listener.
    drop(listener);
    let message = [&GREETING.to_le_bytes()[..], id].concat();
    let answer = |mut socket: TcpStream| socket.write_all(&message);
    arrived.into_values().try_for_each(answer).map_err(|cause| failure(world, "answer from", cause))
}

/// A machine's own name often resolves to loopback there, so a name listens on every interface.
fn listen(address: &str) -> io::Result<TcpListener> {
    let named = address.parse::<SocketAddr>().is_err() && !address.starts_with("localhost:");
    let widen = |mut found: SocketAddr| {
        if named {
            found.set_ip(if found.is_ipv4() { [0u8; 4].into() } else { [0u8; 16].into() });
        }
        found
    };
    let listener =
        TcpListener::bind(&address.to_socket_addrs()?.map(widen).collect::<Vec<_>>()[..])?;
    listener.set_nonblocking(true).map(|()| listener)
}

/// The other ranks' side.
pub(super) fn fetch(world: &World, deadline: Deadline) -> Result<Id> {
    let connect = || {
        let mut last = Err(io::Error::other("the name has no address"));
        for address in world.address.to_socket_addrs()? {
            last = last.or_else(|_| TcpStream::connect_timeout(&address, deadline.left()));
        }
        // Retrying on one machine can connect a socket to itself, on the port that rank 0 needs.
        last.and_then(|socket| match socket.local_addr()? == socket.peer_addr()? {
            true => Err(io::ErrorKind::ConnectionRefused.into()),
            false => Ok(socket),
        })
    };
    let mut socket = loop {
        match connect() {
            Ok(socket) => break socket,
            Err(cause) if deadline.has_passed() || cause.kind() == io::ErrorKind::InvalidInput => {
                let limit = format_args!("the time-out is {:?}", deadline.timeout);
                return Err(failure(world, "reach rank 0 at", cause).noting(limit));
            }
            Err(_) => std::thread::sleep(10 * PAUSE),
        }
    };
    let hello = [GREETING, world.rank as u64, world.size as u64].map(u64::to_le);
    let (mut greeting, mut id) = ([0; 8], [0; 128]);
    let mut exchange = || {
        socket.set_read_timeout(Some(deadline.left()))?;
        socket.write_all(bytemuck::cast_slice(&hello))?;
        socket.read_exact(&mut greeting)?;
        let is_rank_0 = greeting == GREETING.to_le_bytes();
        is_rank_0.then(|| socket.read_exact(&mut id)).transpose().map(|_| is_rank_0)
    };
    let explain = |cause| {
        failure(world, "hear from rank 0 at", cause).noting("it gave up, or a rank never arrived")
    };
    let address = &world.address;
    ensure!(
        exchange().map_err(explain)?,
        Communication,
        OPERATION,
        "another program listens at {address}; {PORT_ADVICE}"
    );
    Ok(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs rank 0 of a world of 3 on a free loopback port, with `others` as (rank, size).
    fn meet(
        others: &[(usize, usize)],
        with_rank_0: bool,
        timeout: Duration,
    ) -> (Result<()>, Vec<Result<Id>>) {
        let address = &TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let (world, deadline) =
            (|rank, size| World::new(rank, size, address).unwrap(), Deadline::after(timeout));
        std::thread::scope(|scope| {
            let spawn =
                |&(rank, size): &_| scope.spawn(move || fetch(&world(rank, size), deadline));
            let threads: Vec<_> = others.iter().map(spawn).collect();
            let offered =
                if with_rank_0 { offer(&world(0, 3), &[7; 128], deadline) } else { Ok(()) };
            (offered, threads.into_iter().map(|thread| thread.join().unwrap()).collect())
        })
    }

    #[test]
    fn every_rank_gets_the_id() {
        let (offered, fetched) = meet(&[(2, 3), (1, 3)], true, Duration::MAX);
        offered.unwrap();
        assert!(fetched.into_iter().all(|id| id.unwrap() == [7; 128]));
    }

    #[test]
    fn a_wrong_world_fails_everyone() {
        for (others, words) in [
            (&[(1, 3)][..], "2] did not reach"),
            (&[(1, 4)], "expects 4 ranks"),
            (&[(1, 3), (1, 3)], "claims rank 1"),
        ] {
            let (offered, fetched) = meet(others, true, Duration::from_secs(2));
            assert!(offered.unwrap_err().to_string().contains(words));
            assert!(fetched.iter().all(Result::is_err));
        }
    }

    #[test]
    fn another_program_on_the_port_is_named() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let server = std::thread::spawn(move || {
            let (mut socket, _) = listener.accept().unwrap();
            socket.write_all(&[b'x'; 256]).map(|()| (listener, socket))
        });
        let (world, deadline) =
            (|rank| World::new(rank, 2, &address).unwrap(), Deadline::after(Duration::MAX));
        let offered = offer(&world(0), &[7; 128], deadline);
        for error in [offered.unwrap_err(), fetch(&world(1), deadline).unwrap_err()] {
            assert!(error.to_string().contains("CUDALANE_PORT"), "{error}");
        }
        server.join().unwrap().unwrap();
    }

    #[test]
    fn an_absent_rank_0_times_out() {
        let error = meet(&[(1, 3)], false, Duration::from_millis(100)).1.remove(0).unwrap_err();
        assert!(error.to_string().contains("could not reach rank 0"), "{error}");
    }
}
