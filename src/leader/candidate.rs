//! Who asks for the Lease, and in which namespace.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::unix::net::UnixDatagram,
};

use tracing::warn;

use crate::{apiserver::kubeconfig::POD_ACCOUNT, model::names};

pub(crate) struct Candidate {
    pub identity: String,
    pub namespace: String,
    /// The API server's address, if other processes on this host may share the identity.
    cluster: Option<String>,
    told_of_twin: bool,
}

/// Keeps a twin from using the identity while this is alive.
pub(crate) struct Reservation {
    _socket: Option<UnixDatagram>,
}

impl Candidate {
    pub fn new(identity: &str, namespace: String) -> Self {
        Self {
            identity: names::sanitise(identity),
            namespace,
            cluster: None,
            told_of_twin: false,
        }
    }

    pub fn of_this_pod(namespace_flag: Option<&str>, cluster: String) -> io::Result<Self> {
        let system = rustix::system::uname();
        let hostname = system.nodename().to_string_lossy();
        if hostname.trim().is_empty() {
            return Err(io::Error::other("it is empty"));
        }
        let sources = [
            namespace_flag.map(str::to_owned),
            std::env::var("POD_NAMESPACE").ok(),
            fs::read_to_string(format!("{POD_ACCOUNT}/namespace")).ok(),
        ];
        let mut namespaces = sources.iter().flatten().map(|name| name.trim());
        let namespace = namespaces
            .find(|name| !name.is_empty())
            .unwrap_or("default");
        Ok(Self {
            cluster: Some(cluster),
            ..Self::new(hostname.trim(), namespace.to_owned())
        })
    }

    /// A process that finds its own identity in the Lease leads at once, which is right after a
    /// restart. But two `hostNetwork` pods on a node share a hostname. They also share the names of
    /// abstract sockets, and such a name is freed when its process dies: so it tells the cases apart.
    pub fn reserve(&mut self, lease: &str) -> Option<Reservation> {
        let Some(cluster) = &self.cluster else {
            return Some(Reservation { _socket: None });
        };
        let mut digest = DefaultHasher::new();
        (cluster, &self.namespace, lease, &self.identity).hash(&mut digest);
        match bind_abstract(&format!("csi-attacher-{:016x}", digest.finish())) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                if !std::mem::replace(&mut self.told_of_twin, true) {
                    warn!(
                        identity = self.identity,
                        "Another replica on this host has the same hostname; standing by until it leaves"
                    );
                }
                None
            }
            socket => Some(Reservation {
                _socket: socket.ok(),
            }),
        }
    }
}

#[cfg(target_os = "linux")]
fn bind_abstract(name: &str) -> io::Result<UnixDatagram> {
    use std::os::{linux::net::SocketAddrExt, unix::net::SocketAddr};
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

#[cfg(not(target_os = "linux"))]
fn bind_abstract(_name: &str) -> io::Result<UnixDatagram> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn twins_with_one_hostname_take_turns() {
        let cluster = format!("https://test-{}", std::process::id());
        let [mut first, mut twin] =
            [(); 2].map(|()| Candidate::of_this_pod(Some("ns"), cluster.clone()).unwrap());
        let reservation = first.reserve("lease").unwrap();
        assert!(twin.reserve("lease").is_none());
        assert!(twin.reserve("another-drivers-lease").is_some());
        drop(reservation);
        assert!(twin.reserve("lease").is_some());
    }
}
