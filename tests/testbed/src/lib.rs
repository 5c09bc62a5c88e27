//! A real Kubernetes control plane on loopback, for the tests, the demo and the benchmark.
//!
//! [`Cluster`] starts etcd and kube-apiserver, [`Api`] talks to them in JSON made by [`objects`],
//! and [`Sidecar`] runs an attacher against them. Every [`Process`] and [`Scratch`] directory goes
//! when it is dropped or when this process ends, even by `kill -9`.

mod api;
pub mod build;
mod cluster;
mod disks;
mod net;
pub mod objects;
mod process;
pub mod programs;
mod proxy;
mod sidecar;
mod users;
mod wait;

pub use api::{Api, HttpsClient, Watch, https_client};
pub use cluster::{Cluster, Options};
pub use disks::DiskScratch;
pub use net::{free_port, http_get};
pub use process::{Process, Scratch, Signal, is_root};
pub use proxy::{Fault, Proxy};
pub use sidecar::Sidecar;
pub use users::User;
pub use wait::{PATIENCE, until, until_within};
