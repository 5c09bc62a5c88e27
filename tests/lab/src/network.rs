//! The lab's network: a bridge, a tap for each guest, and no route out. `files/init` has the other end.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::{Result, ensure};
use testbed::programs::run;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::guest::Node;

/// Our end of the bridge. It is the address of the Service `kubernetes`, so pods need no kube-proxy.
pub const HOST: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 1);

pub fn create() -> Result<()> {
    let routes = std::fs::read_to_string("/proc/self/net/route")?;
    ensure!(
        routes.lines().count() <= 1,
        "this network namespace has routes, so it is not the lab's own"
    );
    let ip = |words: &str| run(Command::new("ip").args(words.split(' ')));
    ip("link set lo up")?;
    ip("link add lab address 52:54:00:00:00:ff up type bridge")?;
    ip(&format!("address add {HOST}/24 dev lab"))?;
    for node in Node::ALL {
        ip(&format!("tuntap add {node} mode tap"))?;
        ip(&format!("link set {node} master lab up"))?;
        let (number, address) = (node.number(), node.address());
        ip(&format!("route add 10.244.{number}.0/24 via {address}"))?;
    }
    Ok(())
}

/// Shows a server on loopback to the guests, until it is dropped.
pub struct Forward {
    _task: JoinSet<()>,
}

impl Forward {
    pub async fn new(port: u16, to_port: u16) -> Result<Self> {
        let (listener, mut task) = (TcpListener::bind((HOST, port)).await?, JoinSet::new());
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut guest, _)) = listener.accept().await {
                connections.spawn(async move {
                    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, to_port)).await?;
                    guest.set_nodelay(true)?;
                    server.set_nodelay(true)?;
                    tokio::io::copy_bidirectional(&mut guest, &mut server).await
                });
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Self { _task: task })
    }
}
