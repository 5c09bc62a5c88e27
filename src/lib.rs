//! A drop-in replacement for the Kubernetes CSI external-attacher sidecar.
//!
//! To embed it in a driver, build a [`Config`] from the sidecar's flags and await [`run()`].

// Each module uses only those above it, which `tests/layers.rs` checks.

// These decide, and have no I/O and no clock.
mod model;

mod config;

mod informer;

mod handler;

mod workqueue;

mod controller;

// These reach the outside.
mod telemetry;

mod fence;

mod apiserver;

mod driver;

mod leader;

mod run;

mod cli;

#[cfg(test)]
#[path = "../tests/simulation/mod.rs"]
mod simulation;

#[doc(hidden)]
pub use self::cli::cli;
pub use self::{
    config::{Config, ConfigError},
    run::{Error, run},
};
