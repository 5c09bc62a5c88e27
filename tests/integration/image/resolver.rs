//! A DNS server on loopback that knows one name.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use tokio::net::UdpSocket;

const HEADER: usize = 12;
const TYPE_A: [u8; 2] = [0, 1];
const NO_SUCH_NAME: u8 = 3;

/// Answers `name` with 127.0.0.1 for as long as the runtime lives, and returns the server's address.
pub async fn serve(name: &str) -> Result<Ipv4Addr> {
    // resolv.conf cannot name a port, so the address is what keeps servers apart.
    let address = Ipv4Addr::new(
        127,
        fastrand::u8(1..),
        fastrand::u8(..),
        fastrand::u8(1..255),
    );
    let socket = UdpSocket::bind((address, 53))
        .await
        .context("cannot listen on port 53")?;
    let labels = name.split('.').chain([""]);
    let known: Vec<u8> = labels
        .flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()))
        .collect();
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut query).await {
            socket
                .send_to(&reply(&query[..length], &known), client)
                .await
                .unwrap();
        }
    });
    Ok(address)
}

/// The query holds a header, a name, a type and a class (RFC 1035, 4.1).
fn reply(query: &[u8], known: &[u8]) -> Vec<u8> {
    let (name, type_and_class) = query[HEADER..].split_at(query.len() - HEADER - 4);
    let mut reply = query.to_vec();
    // A response, from a server that recurses.
    reply[2] |= 0x80;
    reply[3] = 0x80;
    if name != known {
        reply[3] |= NO_SUCH_NAME;
    } else if type_and_class[..2] == TYPE_A {
        // One answer: the question's name, type and class, a TTL of 60 s, and four bytes of address.
        reply[7] = 1;
        reply.extend(
            [
                name,
                type_and_class,
                &[0, 0, 0, 60],
                &[0, 4],
                &[127, 0, 0, 1],
            ]
            .concat(),
        );
    }
    reply
}
