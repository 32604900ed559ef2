//! The 16-bit tensor-core kernels.

use std::fmt;

use cudalane::Result;

use super::super::problem::Problem;
use super::{Call, Output};
use crate::jit::Unit;
use crate::plan::{Costs, Target};

#[derive(Clone, Copy)]
pub enum Plan {}

impl Plan {
    pub fn unit(&self) -> &'static Unit {
        match *self {}
    }

    pub fn estimate(&self, _: &Problem, _: &Target, _: &Costs) -> f64 {
        match *self {}
    }

    pub fn run(self, _: Call, _: Output) -> Result<()> {
        match self {}
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, _: &mut fmt::Formatter) -> fmt::Result {
        match *self {}
    }
}

pub fn candidates(_: &Problem, _: &Target) -> impl Iterator<Item = Plan> {
    std::iter::empty()
}

pub fn units() -> impl Iterator<Item = Unit> {
    std::iter::empty()
}
