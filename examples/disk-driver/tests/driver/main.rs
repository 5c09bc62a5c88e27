//! The driver as its users meet it: the real binary, over gRPC.

#[cfg(any(feature = "ebs", feature = "gce"))]
mod clouds;
#[cfg(feature = "gce")]
mod discovery;
#[cfg(feature = "ebs")]
mod ebs;
mod file_systems;
#[cfg(feature = "gce")]
mod gce;
mod loopback;
mod node;
mod rig;
mod sanity;
mod sidecar;
