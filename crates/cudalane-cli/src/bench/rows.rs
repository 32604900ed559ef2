//! The operations between the products: their bandwidth beside a device copy's, and their latency.

mod bandwidth;
mod latency;

use anyhow::Result;
use cudalane_ops::bf16;

use super::Bench;

pub fn run(bench: &mut Bench) -> Result<()> {
    bandwidth::run::<bf16>(bench)?;
    bandwidth::run::<f32>(bench)
}

pub fn run_latency(bench: &mut Bench) -> Result<()> {
    latency::run(bench)
}
