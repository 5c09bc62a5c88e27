//! An in-memory CSI driver for the demo, the tests and the benchmark.
//!
//! [`Driver`] serves a [`Backend`] on a Unix socket. The backend keeps the truth about what is
//! attached where, logs each call, and runs a script that can delay or refuse it.

mod backend;
mod controller;
mod identity;
mod node;
mod server;

pub use backend::{Backend, Call, Listing, Settings, Verb, page};
pub use csi_proto::controller_service_capability::rpc::Type as Capability;
pub use server::Driver;
pub use tonic::{Code, Status};

type Reply<T> = Result<tonic::Response<T>, Status>;

fn reply<T>(message: T) -> Reply<T> {
    Ok(tonic::Response::new(message))
}

fn require(field: &str, present: bool) -> Result<(), Status> {
    match present {
        true => Ok(()),
        false => Err(Status::invalid_argument(format!("{field} is missing"))),
    }
}
