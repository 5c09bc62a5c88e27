//! A drop-in replacement for the Kubernetes CSI external-attacher sidecar.
//!
//! To embed it in a driver, build a [`Config`] from the sidecar's flags and await [`run`].

mod attacher;
mod backoff;
mod cli;
mod cluster;
mod config;
mod controller;
mod driver;
mod fence;
mod handler;
mod index;
mod inspect;
mod queue;
#[cfg(test)]
#[path = "../tests/simulation/mod.rs"]
mod simulation;
mod telemetry;
mod text;
mod volume;

#[doc(hidden)]
pub use self::cli::cli;
pub use self::{
    attacher::{Error, run},
    config::{Config, ConfigError},
};

/// An object's name, a volume handle or a node ID, shared by all that refer to it.
type Name = std::sync::Arc<str>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Direction {
    Attach,
    Detach,
}

impl Direction {
    const BOTH: [Self; 2] = [Self::Attach, Self::Detach];

    fn label(self) -> &'static str {
        match self {
            Self::Attach => "attach",
            Self::Detach => "detach",
        }
    }
}
