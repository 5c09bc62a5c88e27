//! An HTTP/2 connection on the driver's Unix socket.
//!
//! tonic's `Channel` would redial unseen and buffer calls above the fence, so hyper is used alone.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::{FutureExt, future::BoxFuture};
use http_body_util::BodyExt;
use hyper::{body::Incoming, client::conn::http2};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::body::Body;
use tower::{service_fn, util::BoxCloneSyncService};

use crate::{
    background::Background,
    fence::{Fence, FencedStream},
};

/// An error's text travels in a header.
const MAX_HEADERS: u32 = 16 << 20;

pub(crate) type Channel = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, io::Error>;

pub(crate) struct Connection {
    pub channel: Channel,
    /// Ends when the connection takes no more calls.
    pub closed: BoxFuture<'static, ()>,
}

pub(crate) type Dial = Arc<dyn Fn() -> BoxFuture<'static, io::Result<Connection>> + Send + Sync>;

pub(crate) fn dialer(path: PathBuf, fence: Fence) -> Dial {
    Arc::new(move || connect(path.clone(), fence.clone()).boxed())
}

pub(super) async fn connect(path: PathBuf, fence: Fence) -> io::Result<Connection> {
    let stream = UnixStream::connect(&path)
        .await
        .map_err(|error| explain(&path, &error))?;
    let background = Background::default();
    let mut builder = http2::Builder::new(background.spawner());
    builder.max_header_list_size(MAX_HEADERS);
    let io = TokioIo::new(FencedStream::new(stream, fence));
    let (sender, connection) = builder
        .handshake::<_, Body>(io)
        .await
        .map_err(io::Error::other)?;
    let closed = background.spawner().spawn(connection).map(drop).boxed();
    let send = service_fn(move |request| {
        // The connection lasts as long as any copy of its channel.
        let _ = &background;
        let reply = sender.clone().send_request(request);
        async { reply.await.map(without_details).map_err(io::Error::other) }
    });
    Ok(Connection {
        channel: Channel::new(send),
        closed,
    })
}

/// CSI has no use for a status's details, and tonic panics on those that are not base64.
fn without_details(mut reply: http::Response<Incoming>) -> http::Response<Body> {
    const DETAILS: &str = "grpc-status-details-bin";
    reply.headers_mut().remove(DETAILS);
    reply.map(|body| {
        Body::new(body.map_frame(|mut frame| {
            frame
                .trailers_mut()
                .map(|trailers| trailers.remove(DETAILS));
            frame
        }))
    })
}

fn explain(path: &Path, error: &io::Error) -> io::Error {
    let mut text = format!("cannot connect to {}: {error}", path.display());
    // If the socket cannot even be seen, a folder above it is the obstacle.
    let obstacle = path
        .ancestors()
        .find_map(|place| Some((place, place.metadata().ok()?)));
    if let Some((place, found)) =
        obstacle.filter(|_| error.kind() == io::ErrorKind::PermissionDenied)
    {
        let (uid, gid, mode) = (found.uid(), found.gid(), found.mode() & 0o7777);
        text += &format!(
            "; {} has owner {uid}:{gid} and mode {mode:04o}. Run the driver and the sidecar under one uid",
            place.display()
        );
    }
    io::Error::new(error.kind(), text)
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, io::Read, time::Duration};

    use bytes::Bytes;
    use flate2::{Compression, read::GzEncoder};
    use http_body_util::Full;
    use hyper::{server::conn::http2, service::service_fn};
    use hyper_util::rt::TokioExecutor;
    use tokio::net::UnixListener;

    use super::*;

    #[tokio::test]
    async fn a_status_with_damaged_details_is_an_ordinary_error() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("csi.sock");
        let listener = UnixListener::bind(&path).unwrap();
        let refuse = service_fn(|_| async {
            let reply = http::Response::builder()
                .header("grpc-status", 13)
                .header("grpc-status-details-bin", "!!!");
            Ok::<_, Infallible>(reply.body(Body::empty()).unwrap())
        });
        tokio::spawn(async move {
            let io = TokioIo::new(listener.accept().await.unwrap().0);
            http2::Builder::new(TokioExecutor::new())
                .serve_connection(io, refuse)
                .await
        });
        let error = crate::driver::identify(&path, Duration::from_secs(60))
            .await
            .err()
            .unwrap();
        assert!(error.to_string().contains("code = Internal"), "{error}");
    }

    #[tokio::test]
    async fn a_reply_may_be_compressed_with_gzip() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("csi.sock");
        let listener = UnixListener::bind(&path).unwrap();
        let reply = service_fn(|request: http::Request<Incoming>| async move {
            let message: &[u8] = match request.uri().path().rsplit('/').next() {
                Some("GetPluginInfo") => b"\x0a\x06packed",
                _ => b"",
            };
            let mut packed = Vec::new();
            GzEncoder::new(message, Compression::fast())
                .read_to_end(&mut packed)
                .unwrap();
            let length = u32::try_from(packed.len()).unwrap().to_be_bytes();
            let frame = Bytes::from([&[1][..], &length, &packed].concat());
            let ok = http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
            let body = Full::new(frame).with_trailers(async { Some(Ok(ok)) });
            http::Response::builder()
                .header("grpc-encoding", "gzip")
                .body(body)
        });
        tokio::spawn(async move {
            let io = TokioIo::new(listener.accept().await.unwrap().0);
            http2::Builder::new(TokioExecutor::new())
                .serve_connection(io, reply)
                .await
        });
        let plugin = crate::driver::identify(&path, Duration::from_secs(60)).await;
        assert_eq!(&*plugin.unwrap().name, "packed");
    }
}
