//! A drop-in replacement for the Kubernetes CSI external-attacher sidecar.

mod config;
mod volume;
