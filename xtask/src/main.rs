//! The project's commands. `.cargo/config.toml` has their aliases.

mod bench;
mod ci;
mod demo;
mod image;
mod release;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Attach and detach volumes on a real API server, and show each change
    Demo(demo::Args),
    /// Run every lint and test
    Ci(ci::Args),
    /// Build an image as an OCI archive, without a container engine
    Image(image::Args),
    /// Build all that a release publishes, for amd64 and arm64, into target/dist
    Release(release::Args),
    /// Measure speed and cost. With the Go sidecar's path in PEER, compare with it
    Benchmark(bench::Args),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo(args) => demo::run(&args),
        Task::Ci(args) => ci::run(&args),
        Task::Image(args) => image::run(&args),
        Task::Release(args) => release::run(&args),
        Task::Benchmark(args) => bench::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
