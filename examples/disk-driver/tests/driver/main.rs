//! The driver as its users meet it: the real binary, over gRPC.

#[cfg(feature = "gce")]
mod compute;
#[cfg(feature = "gce")]
mod discovery;
#[cfg(feature = "ebs")]
mod ebs;
#[cfg(feature = "ebs")]
mod ec2;
mod file_systems;
#[cfg(feature = "gce")]
mod gce;
mod loopback;
mod node;
mod rig;
mod sanity;
mod sidecar;
