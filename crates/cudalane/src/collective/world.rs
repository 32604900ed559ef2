//! Which rank this process is, and where the ranks meet.

use std::time::Duration;

use crate::Result;
use crate::error::{ensure, error};

const OPERATION: &str = "world";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
const DEFAULT_MASTER_PORT: u16 = 29500;

/// The variables for rank, size and local rank: torchrun's, Open MPI's, MPICH's and Slurm's.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"],
];

/// One process's place among the ranks of a job.
///
/// The ranks meet over plain TCP, with no authentication, as NCCL's own do. Use a trusted network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct World {
    pub(super) rank: usize,
    pub(super) size: usize,
    local_rank: usize,
    pub(super) address: String,
    pub(super) timeout: Duration,
}

impl World {
    /// Rank `rank` of `size`. Rank 0 listens at `address`, a `host:port`, and the others go there.
    pub fn new(rank: usize, size: usize, address: impl Into<String>) -> Result<Self> {
        let fits = rank < size && i32::try_from(size).is_ok();
        ensure!(fits, InvalidInput, OPERATION, "there is no rank {rank} in a world of {size}");
        Ok(Self { rank, size, local_rank: 0, address: address.into(), timeout: DEFAULT_TIMEOUT })
    }

    /// The world that torchrun, Open MPI, MPICH or Slurm describes in the environment.
    ///
    /// Rank 0's host is `MASTER_ADDR`, or the first of Slurm's nodes, or this machine if all ranks
    /// are here. Its port is `CUDALANE_PORT`, or else one above `MASTER_PORT` (by default 29500),
    /// because torchrun itself listens there.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |name: &str| {
            let parse = |text: String| {
                let wrong = |_| error!(InvalidInput, OPERATION, "{name} is `{text}`, not a number");
                text.trim().parse::<usize>().map_err(wrong)
            };
            get(name).map(parse).transpose()
        };
        let [rank, size, local] =
            LAUNCHERS.into_iter().find(|names| get(names[0]).is_some()).ok_or_else(|| {
                let names = LAUNCHERS.map(|names| names[0]).join(", ");
                error!(
                    InvalidInput,
                    OPERATION, "none of {names} is set; start with torchrun, mpirun or srun"
                )
            })?;
        let missing = || error!(InvalidInput, OPERATION, "{rank} is set, but {size} is not");
        let (rank, size) = (number(rank)?.unwrap_or(0), number(size)?.ok_or_else(missing)?);

        let local_sizes = ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"];
        let all_here =
            size == 1 || local_sizes.iter().any(|name| get(name) == Some(size.to_string()));
        let nodes = || get("SLURM_STEP_NODELIST").or_else(|| get("SLURM_JOB_NODELIST"));
        let host = get("MASTER_ADDR").or_else(|| nodes().map(|list| first_node(&list)));
        let host = host.or_else(|| all_here.then(|| "127.0.0.1".into()));
        let host = host
            .ok_or_else(|| error!(InvalidInput, OPERATION, "set MASTER_ADDR to rank 0's host"))?;
        let master = number("MASTER_PORT")?.unwrap_or(DEFAULT_MASTER_PORT.into());
        let port = number("CUDALANE_PORT")?.unwrap_or(master.saturating_add(1));
        ensure!(
            (1..=65535).contains(&port),
            InvalidInput,
            OPERATION,
            "{port} is not a port; set CUDALANE_PORT"
        );
        let bare_ipv6 = host.contains(':') && !host.starts_with('[');
        let address = if bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        Ok(Self { local_rank: number(local)?.unwrap_or(0), ..Self::new(rank, size, address)? })
    }

    /// How long to wait for the other ranks, to join and in each operation. By default, 5 minutes.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's rank on its machine, which is usually its GPU's number; 0 if it is not known.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }
}

/// The first host of a Slurm list such as `gpu[07-09,12]-ib,login1`.
fn first_node(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
    while let Some((prefix, tail)) =
        rest.split_once('[').filter(|(prefix, _)| !prefix.contains(','))
    {
        let (range, after) = tail.split_once(']').unwrap_or((tail, ""));
        name.extend([prefix, range.split([',', '-']).next().unwrap_or_default()]);
        rest = after;
    }
    name + rest.split(',').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn world(variables: &str) -> Result<(usize, usize, usize, String)> {
        let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        let world = World::from_variables(|name| {
            pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })?;
        Ok((world.rank, world.size, world.local_rank, world.address))
    }

    #[test]
    fn each_launcher_is_understood() {
        for (variables, address) in [
            (
                "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=700 SLURM_PROCID=0",
                "head:701",
            ),
            ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=::1 CUDALANE_PORT=9", "[::1]:9"),
            (
                "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4",
                "127.0.0.1:29501",
            ),
            ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MASTER_ADDR=head", "head:29501"),
            (
                "SLURM_PROCID=3 SLURM_NTASKS=4 SLURM_LOCALID=1 SLURM_JOB_NODELIST=r[2,4]n[07-09]-ib,x",
                "r2n07-ib:29501",
            ),
            (
                "SLURM_PROCID=3 SLURM_NTASKS=4 SLURM_LOCALID=1 SLURM_STEP_NODELIST=a,b[1-2]",
                "a:29501",
            ),
        ] {
            assert_eq!(world(variables).unwrap(), (3, 4, 1, address.into()), "{variables}");
        }
    }

    #[test]
    fn a_wrong_environment_is_named() {
        for (variables, word) in [
            ("", "torchrun"),
            ("RANK=1", "WORLD_SIZE"),
            ("RANK=one WORLD_SIZE=2", "`one`"),
            ("RANK=1 WORLD_SIZE=2", "MASTER_ADDR"),
            ("RANK=2 WORLD_SIZE=2 MASTER_ADDR=a", "no rank 2"),
            ("RANK=0 WORLD_SIZE=1 MASTER_PORT=65535", "65536"),
        ] {
            assert!(world(variables).unwrap_err().to_string().contains(word), "{variables}");
        }
    }
}
