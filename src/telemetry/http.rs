//! The routes for metrics and health.

use std::{
    collections::VecDeque,
    convert::Infallible,
    future, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::Full;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpSocket, lookup_host},
    task::{AbortHandle, JoinSet},
};
use tracing::warn;

use super::Telemetry;
use crate::config;

const MAX_CONNECTIONS: usize = 32;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const BUFFER_BYTES: usize = 16 * 1024;
const BACKLOG: u32 = 128;
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);
const TEXT: &str = "text/plain; charset=utf-8";
const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Listens as Go does: no host or a wildcard means both IP families, and a name prefers IPv4.
pub(crate) async fn bind(config: &config::Http) -> io::Result<TcpListener> {
    let (host, port) = (config.host.as_str(), config.port);
    if host.is_empty() || host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()) {
        return match bind_both_families(port) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await
            }
            bound => bound,
        };
    }
    let addresses = lookup_host((host, port)).await?;
    let address = addresses.min_by_key(SocketAddr::is_ipv6);
    TcpListener::bind(address.ok_or(io::ErrorKind::AddrNotAvailable)?).await
}

fn bind_both_families(port: u16) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v6()?;
    socket2::SockRef::from(&socket).set_only_v6(false)?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv6Addr::UNSPECIFIED, port).into())?;
    socket.listen(BACKLOG)
}

/// Answers until it is dropped.
pub(crate) async fn serve(
    listener: TcpListener,
    config: config::Http,
    telemetry: Arc<Telemetry>,
) -> Infallible {
    accept(listener, move |path| match route(&config, path) {
        Route::Metrics => reply(StatusCode::OK, PROMETHEUS_TEXT, telemetry.render()),
        Route::Live => reply(StatusCode::OK, TEXT, "ok"),
        Route::Ready => verdict(telemetry.ready(), StatusCode::SERVICE_UNAVAILABLE),
        Route::Lease => verdict(telemetry.lease_healthy(), StatusCode::INTERNAL_SERVER_ERROR),
        Route::Unknown => reply(StatusCode::NOT_FOUND, TEXT, "404 page not found\n"),
    })
    .await
}

async fn accept(
    listener: TcpListener,
    answer: impl Fn(&str) -> Reply + Clone + Send + 'static,
) -> Infallible {
    let mut tasks = JoinSet::new();
    let mut oldest_first = VecDeque::<AbortHandle>::new();
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                warn!(err = %error, "Cannot accept an HTTP connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        while tasks.try_join_next().is_some() {}
        oldest_first.retain(|task| !task.is_finished());
        // The oldest gives way, so that idle clients cannot lock out the liveness probe.
        if oldest_first.len() >= MAX_CONNECTIONS
            && let Some(oldest) = oldest_first.pop_front()
        {
            oldest.abort();
        }
        let answer = answer.clone();
        let service = service_fn(move |request| {
            future::ready(Ok::<_, Infallible>(answer(request.uri().path())))
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        oldest_first.push_back(tasks.spawn(connection));
        // Let it be served before a flood of newer ones can push it out.
        tokio::task::yield_now().await;
    }
}

#[derive(Debug, PartialEq)]
enum Route {
    Metrics,
    Live,
    Ready,
    Lease,
    Unknown,
}

fn route(config: &config::Http, path: &str) -> Route {
    let metrics = config.metrics_path.as_str();
    match path {
        _ if path == metrics => Route::Metrics,
        "/healthz" => Route::Live,
        "/readyz" => Route::Ready,
        "/healthz/leader-election" if config.election_route => Route::Lease,
        // In Go, a route that ends in a slash covers all below it.
        _ if metrics.ends_with('/') && path.starts_with(metrics) => Route::Metrics,
        _ => Route::Unknown,
    }
}

type Reply = Response<Full<Bytes>>;

fn verdict(health: Result<(), &'static str>, failure: StatusCode) -> Reply {
    match health {
        Ok(()) => reply(StatusCode::OK, TEXT, "ok"),
        Err(reason) => reply(failure, TEXT, reason),
    }
}

fn reply(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let content_type = HeaderValue::from_static(content_type);
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpStream,
    };

    use super::*;

    fn config(address: &str, metrics_path: &str, election_route: bool) -> config::Http {
        let flags = [
            format!("--http-endpoint={address}"),
            format!("--metrics-path={metrics_path}"),
            format!("--leader-election={election_route}"),
        ];
        crate::Config::from_args(flags).unwrap().http.unwrap()
    }

    async fn echo_paths(address: &str) -> SocketAddr {
        let listener = bind(&config(address, "/metrics", false)).await.unwrap();
        let address = (Ipv4Addr::LOCALHOST, listener.local_addr().unwrap().port());
        tokio::spawn(accept(listener, |path| {
            reply(StatusCode::OK, TEXT, path.to_owned())
        }));
        address.into()
    }

    async fn get(address: SocketAddr, target: &str) -> String {
        let mut stream = TcpStream::connect(address).await.unwrap();
        let request = format!("GET {target} HTTP/1.0\r\n\r\n");
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.unwrap();
        reply
    }

    #[test]
    fn a_path_has_one_route() {
        for (metrics, election, path, expected) in [
            ("/metrics", false, "/metrics", Route::Metrics),
            ("/metrics", false, "/metrics/more", Route::Unknown),
            ("/other", false, "/metrics", Route::Unknown),
            ("/", false, "/metrics", Route::Metrics),
            ("/", false, "/healthz", Route::Live),
            ("/metrics", false, "/readyz", Route::Ready),
            ("/metrics", true, "/healthz/leader-election", Route::Lease),
            (
                "/metrics",
                false,
                "/healthz/leader-election",
                Route::Unknown,
            ),
        ] {
            assert_eq!(route(&config(":0", metrics, election), path), expected);
        }
    }

    #[tokio::test]
    async fn each_form_of_address_answers_on_ipv4_loopback() {
        for address in [":0", "0.0.0.0:0", "[::]:0", "127.0.0.1:0", "localhost:0"] {
            let reply = get(echo_paths(address).await, "/healthz?verbose").await;
            assert!(reply.ends_with("\r\n\r\n/healthz"), "{address}: {reply}");
        }
    }

    #[tokio::test]
    async fn idle_connections_cannot_lock_out_a_probe() {
        let address = echo_paths("127.0.0.1:0").await;
        let mut idle = Vec::new();
        for _ in 0..2 * MAX_CONNECTIONS {
            idle.push(TcpStream::connect(address).await.unwrap());
        }
        assert!(get(address, "/healthz").await.contains("200 OK"));
        assert_eq!(idle[0].read(&mut [0]).await.unwrap(), 0);
        let still_open = idle.last().unwrap().try_read(&mut [0]).unwrap_err();
        assert_eq!(still_open.kind(), io::ErrorKind::WouldBlock);
    }
}
