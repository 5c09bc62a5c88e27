//! Lets tonic serve a kubelet that registers a plugin.
//!
//! The kubelet sends the socket's path as the `:authority` of those calls. That is no host name,
//! so the HTTP/2 library resets each one. This relay puts `localhost` in its place.

use anyhow::{Result, anyhow, ensure};
use loona_hpack::{Decoder, Encoder};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;

const PREFACE_BYTES: usize = 24;
/// HTTP/2's defaults, which our server does not raise.
const MAX_FRAME_BYTES: usize = 1 << 14;
const MAX_TABLE_BYTES: usize = 4096;
const HEADERS: u8 = 1;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

/// The same connection, with valid authorities.
pub fn mended(mut client: UnixStream) -> DuplexStream {
    let (ours, servers) = tokio::io::duplex(MAX_FRAME_BYTES);
    tokio::spawn(async move {
        let (requests, mut to_client) = client.split();
        let (mut replies, to_server) = tokio::io::split(ours);
        tokio::select! {
            Err(error) = relay(requests, to_server) => tracing::warn!(%error, "dropping a connection for registration"),
            _ = tokio::io::copy(&mut replies, &mut to_client) => {}
        }
    });
    servers
}

async fn relay(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Result<()> {
    let (mut decoder, mut encoder) = (Decoder::new(), Encoder::new());
    decoder.set_max_allowed_table_size(MAX_TABLE_BYTES);
    tokio::io::copy(&mut (&mut from).take(PREFACE_BYTES as u64), &mut to).await?;
    let mut head = [0; 9];
    while from.read_exact(&mut head).await.is_ok() {
        let [high, middle, low, kind, flags, ..] = head;
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        ensure!(length <= MAX_FRAME_BYTES, "a frame has {length} bytes");
        let mut payload = vec![0; length];
        from.read_exact(&mut payload).await?;
        if kind == HEADERS {
            ensure!(
                flags & !END_STREAM == END_HEADERS,
                "the headers are padded, prioritised or split"
            );
            let fields = (decoder.decode(&payload))
                .map_err(|error| anyhow!("cannot read the headers: {error}"))?;
            payload = encoder.encode(fields.iter().map(|(name, value)| match &name[..] {
                b":authority" => (&name[..], &b"localhost"[..]),
                _ => (&name[..], &value[..]),
            }));
            ensure!(payload.len() <= MAX_FRAME_BYTES, "the headers are too long");
            head[..3].copy_from_slice(&u32::try_from(payload.len())?.to_be_bytes()[1..]);
        }
        to.write_all(&[&head[..], &payload].concat()).await?;
    }
    Ok(to.shutdown().await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [
            &[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, 1],
            payload,
        ]
        .concat()
    }

    /// Two calls, so that the second names the authority by its place in the table.
    fn calls(authority: &str) -> Vec<u8> {
        let (mut bytes, mut encoder) = (vec![b'P'; PREFACE_BYTES], Encoder::new());
        for path in ["/a", "/b"] {
            let fields = [(":path", path), (":authority", authority), ("te", "x")];
            let block = encoder.encode(fields.map(|(a, b)| (a.as_bytes(), b.as_bytes())));
            bytes.extend(frame(HEADERS, END_HEADERS, &block));
            bytes.extend(frame(0, END_STREAM, b"body"));
        }
        bytes
    }

    #[tokio::test]
    async fn only_the_authority_changes_and_what_cannot_be_read_is_an_error() {
        let mut relayed = Vec::new();
        let sent = calls("%2Fvar%2Flib%2Fa.sock");
        relay(&sent[..], &mut relayed).await.unwrap();
        assert_eq!(relayed, calls("localhost"));

        let (too_long, split) = (vec![0xff; 9], frame(HEADERS, 0, b""));
        for bad in [too_long, split, frame(HEADERS, END_HEADERS, &[0xff])] {
            let sent = [&sent[..], &bad].concat();
            assert!(relay(&sent[..], Vec::new()).await.is_err());
        }
    }
}
