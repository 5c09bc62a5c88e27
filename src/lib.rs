//! A drop-in replacement for the Kubernetes CSI external-attacher sidecar.
//!
//! To embed it in a driver, build a [`Config`] from the sidecar's flags and await [`run`].

mod attacher;
mod cli;
mod cluster;
mod config;
mod fence;
mod telemetry;
mod volume;

#[doc(hidden)]
pub use self::cli::cli;
pub use self::{
    attacher::{Error, run},
    config::{Config, ConfigError},
};
