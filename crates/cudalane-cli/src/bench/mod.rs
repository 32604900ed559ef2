//! `cudalane bench`: each suite checks its results, then times them beside their peers.

mod attention;
mod conv;
mod data;
mod field;
mod gemm;
mod harness;
mod merkle;
mod msm;
mod nccl;
mod ntt;
mod peers;
mod rns;
mod rows;
mod runtime;
mod samples;
mod timing;
mod transfers;

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use clap::builder::PossibleValuesParser;
pub use data::gaussian;
pub use harness::{Bench, Measurement};
pub use timing::{FLUSH_BYTES, median};

use crate::device::Choice;

struct Suite {
    name: &'static str,
    run: fn(&mut Bench) -> Result<()>,
    /// Whether it runs when no suite is named.
    default: bool,
}

const SUITES: &[Suite] = &[
    Suite { name: "runtime", run: runtime::run, default: true },
    Suite { name: "transfers", run: transfers::run, default: true },
    Suite { name: "nccl", run: nccl::run, default: false },
    Suite { name: "gemm", run: gemm::run, default: true },
    Suite { name: "gemm-shapes", run: gemm::run_shapes, default: false },
    Suite { name: "gemm-bf16", run: gemm::half::run, default: true },
    Suite { name: "gemm-bf16-shapes", run: gemm::half::run_shapes, default: false },
    Suite { name: "attention", run: attention::run, default: true },
    Suite { name: "attention-bf16", run: attention::run_bf16, default: true },
    Suite { name: "attention-decode", run: attention::decode::run, default: true },
    Suite { name: "attention-shapes", run: attention::run_shapes, default: false },
    Suite { name: "ntt", run: ntt::run, default: true },
    Suite { name: "ntt-shapes", run: ntt::run_shapes, default: false },
    Suite { name: "merkle", run: merkle::run, default: true },
    Suite { name: "msm", run: msm::run, default: true },
    Suite { name: "rns", run: rns::run, default: true },
    Suite { name: "field", run: field::run, default: true },
    Suite { name: "conv", run: conv::run, default: true },
    Suite { name: "conv-shapes", run: conv::run_shapes, default: false },
    Suite { name: "conv-bf16", run: conv::run_bf16, default: false },
    Suite { name: "conv-bf16-shapes", run: conv::run_bf16_shapes, default: false },
    Suite { name: "conv-f16", run: conv::run_f16, default: false },
    Suite { name: "rows", run: rows::run, default: true },
    Suite { name: "rows-latency", run: rows::run_latency, default: false },
];

#[derive(Args)]
pub struct Options {
    /// The suites to run; by default, all but nccl, rows-latency, 16-bit convolution and odd shapes
    #[arg(value_name = "SUITE", value_parser = PossibleValuesParser::new(SUITES.iter().map(|suite| suite.name)))]
    suites: Vec<String>,
    /// Run only the cases whose name holds this text
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// The folder of peer programs: PyTorch scripts, sppark, SP1 and cudarc
    #[arg(long, value_name = "DIR", env = "CUDALANE_PEERS")]
    peers: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Options {
    pub fn run(self, choice: Choice) -> Result<()> {
        let named = |suite: &&Suite| self.suites.iter().any(|name| name == suite.name);
        let chosen = |suite: &&Suite| named(suite) || (self.suites.is_empty() && suite.default);
        let suites: Vec<_> = SUITES.iter().filter(chosen).collect();
        let mut bench = Bench::new(choice, &self, suites.len())?;
        for suite in suites {
            bench.run_suite(suite.name, suite.run)?;
        }
        bench.finish()
    }
}
