//! Runs the `cudalane` binary as a user would.

mod attention;
mod conv;
mod files;
mod gemm;
mod general;
mod merkle;
mod msm;
mod ntt;
mod support;

fn main() -> std::process::ExitCode {
    let mut suite = testkit::Suite::new();
    attention::add(&mut suite);
    conv::add(&mut suite);
    gemm::add(&mut suite);
    general::add(&mut suite);
    files::add(&mut suite);
    merkle::add(&mut suite);
    msm::add(&mut suite);
    ntt::add(&mut suite);
    suite.run()
}
