//! Collects tests, and runs each where it belongs.

use std::env;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;

use anyhow::{Context, ensure};
use cudalane::Device;
use libtest_mimic::{Arguments, Trial};

use crate::{Outcome, sim};

/// Names the one test that a child process runs.
const CHILD: &str = "CUDALANE_TEST_CHILD";
/// Seconds after which a child process counts as hung.
const CHILD_TIME_LIMIT: &str = "300";

/// Something that a machine may lack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// A real GPU.
    Gpu,
    /// A real GPU of compute capability 8.0 or later.
    Ampere,
    /// A real GPU of compute capability 9.0.
    Hopper,
    /// NVRTC.
    Nvrtc,
    /// cuBLAS.
    Cublas,
    /// NCCL.
    Nccl,
    /// An environment variable, such as one that names a model's folder.
    Variable(&'static str),
}

impl Need {
    fn is_met(self) -> bool {
        match self {
            Self::Gpu => Device::count().is_ok_and(|count| count > 0),
            Self::Ampere => Device::cuda(0).is_ok_and(|gpu| gpu.capability() >= Some((8, 0))),
            Self::Hopper => Device::cuda(0).is_ok_and(|gpu| gpu.capability() == Some((9, 0))),
            Self::Nvrtc => cudalane::sys::nvrtc().is_ok(),
            Self::Cublas => cudalane::sys::cublas().is_ok(),
            Self::Nccl => cudalane::sys::nccl().is_ok(),
            Self::Variable(name) => env::var_os(name).is_some(),
        }
    }

    fn is_required(self) -> bool {
        let required = env::var("CUDALANE_REQUIRE").unwrap_or_default();
        required.split(',').any(|name| name.eq_ignore_ascii_case(&format!("{self:?}")))
    }
}

struct Test {
    name: String,
    needs: Vec<Need>,
    /// The environment of the test's own process, if it has one.
    child: Option<Vec<(String, String)>>,
    body: Box<dyn FnOnce() -> Outcome + Send>,
}

/// The tests of one binary that has `harness = false`.
///
/// They run one at a time, because they share devices and measure their memory.
#[derive(Default)]
pub struct Suite(Vec<Test>);

impl Suite {
    /// An empty suite.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a test that runs where all of `needs` are met.
    pub fn test(
        &mut self,
        name: &str,
        needs: &[Need],
        body: impl FnOnce() -> Outcome + Send + 'static,
    ) {
        self.0.push(Test {
            name: name.into(),
            needs: needs.into(),
            child: None,
            body: Box::new(body),
        });
    }

    /// Adds a test that runs in a process of its own, with `variables` set.
    pub fn isolated(
        &mut self,
        name: &str,
        needs: &[Need],
        variables: &[(&str, &str)],
        body: impl FnOnce() -> Outcome + Send + 'static,
    ) {
        let child =
            Some(variables.iter().map(|&(key, value)| (key.into(), value.into())).collect());
        self.0.push(Test { name: name.into(), needs: needs.into(), child, body: Box::new(body) });
    }

    /// Adds `cuda::name`, which runs on GPU 0 where `needs` are met too.
    pub fn on_gpu(
        &mut self,
        name: &str,
        needs: &[Need],
        body: impl FnOnce(&Device) -> Outcome + Send + 'static,
    ) {
        let needs = [&[Need::Gpu], needs].concat();
        self.test(&format!("cuda::{name}"), &needs, || body(&Device::cuda(0)?));
    }

    /// Adds `cpu::name` and `cuda::name`.
    pub fn on_devices(
        &mut self,
        name: &str,
        body: impl Fn(&Device) -> Outcome + Send + Sync + 'static,
    ) {
        let body = Arc::new(body);
        let on_cpu = body.clone();
        self.test(&format!("cpu::{name}"), &[], move || on_cpu(&Device::cpu()));
        self.on_gpu(name, &[], move |gpu| body(gpu));
    }

    /// Adds `sim::name`, which runs on the simulated driver with `variables` set.
    ///
    /// It fails if the driver saw a violation or, unless [leaks are expected](sim::expect_leaks),
    /// is left with anything.
    pub fn on_sim(
        &mut self,
        name: &str,
        needs: &[Need],
        variables: &[(&str, &str)],
        body: impl FnOnce() -> Outcome + Send + 'static,
    ) {
        let driver = sim::path();
        let driver = [("CUDALANE_DRIVER", &*driver.to_string_lossy())];
        let variables = [&driver, variables].concat();
        self.isolated(&format!("sim::{name}"), needs, &variables, || {
            body().and_then(|()| sim::audit())
        });
    }

    /// Adds `sim::name` and `cuda::name`.
    pub fn on_drivers(&mut self, name: &str, body: fn(&Device) -> Outcome) {
        self.on_sim(name, &[], &[], move || body(&Device::cuda(0)?));
        self.on_gpu(name, &[], body);
    }

    /// Adds `cpu::name`, `sim::name` and `cuda::name`.
    pub fn everywhere(&mut self, name: &str, body: fn(&Device) -> Outcome) {
        self.test(&format!("cpu::{name}"), &[], move || body(&Device::cpu()));
        self.on_drivers(name, body);
    }

    /// Runs the tests that the command line selects.
    pub fn run(self) -> ExitCode {
        if let Ok(name) = env::var(CHILD) {
            let test = self.0.into_iter().find(|test| test.name == name);
            return match test.context("no such test").and_then(|test| (test.body)()) {
                Ok(()) => ExitCode::SUCCESS,
                Err(error) => {
                    eprintln!("{error:?}");
                    ExitCode::FAILURE
                }
            };
        }
        let mut arguments = Arguments::from_args();
        arguments.test_threads.get_or_insert(1);
        libtest_mimic::run(&arguments, self.0.into_iter().map(Test::trial).collect()).exit_code()
    }
}

impl Test {
    fn trial(self) -> Trial {
        let missing: Vec<Need> = self.needs.iter().copied().filter(|need| !need.is_met()).collect();
        let ignored = missing.iter().any(|need| !need.is_required());
        let name = self.name.clone();
        let run = move || {
            ensure!(missing.is_empty(), "this machine lacks {missing:?}");
            match self.child {
                Some(variables) => run_child(&self.name, variables),
                None => (self.body)(),
            }
        };
        Trial::test(name, || run().map_err(|error| format!("{error:?}").into()))
            .with_ignored_flag(ignored)
    }
}

fn run_child(name: &str, variables: Vec<(String, String)>) -> Outcome {
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", CHILD_TIME_LIMIT]).arg(env::current_exe()?);
    let output = command.env(CHILD, name).envs(variables).stdin(Stdio::null()).output()?;
    let printed = [output.stdout, output.stderr].concat();
    ensure!(output.status.success(), "{}\n{}", output.status, String::from_utf8_lossy(&printed));
    Ok(())
}
