//! Runs the `cudalane` binary as a user would.

mod general;
mod support;

fn main() -> std::process::ExitCode {
    let mut suite = testkit::Suite::new();
    general::add(&mut suite);
    suite.run()
}
