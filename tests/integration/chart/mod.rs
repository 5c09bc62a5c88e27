//! The Helm charts, with the real `helm` on the real API server.

mod examples;
mod helm;
mod kubelet;
mod library;
mod monitoring;
mod release;
mod values;
