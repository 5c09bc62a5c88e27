//! Everything Kubernetes: slim objects, watches, the cache, writes, Events and the Lease.

pub(crate) mod api;
pub(crate) mod cache;
pub(crate) mod events;
pub(crate) mod kubeconfig;
pub(crate) mod lease;
pub(crate) mod names;
pub(crate) mod objects;
mod page;
pub(crate) mod record;
pub(crate) mod requests;
pub(crate) mod secret;
pub(crate) mod store;
pub(crate) mod transport;
pub(crate) mod watch;
pub(crate) mod wire;
