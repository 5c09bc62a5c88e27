//! One connection to the API server: TCP, the fence, a proxy if there is one, then TLS.

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::Context;
use http::Uri;
use hyper::rt::{Read, Write};
use hyper_rustls::{DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector};
use hyper_util::{
    client::{
        legacy::connect::{
            Connected, Connection, HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioIo,
};
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::net::TcpStream;
use tower::{BoxError, Service, ServiceExt, util::BoxCloneSyncService};

use crate::fence::{Fence, FencedStream};

/// For TCP alone, shared between the addresses of a name.
const TCP_TIMEOUT: Duration = Duration::from_secs(10);
/// For all of it, handshakes included.
const DIAL_TIMEOUT: Duration = Duration::from_secs(20);
const KEEPALIVE_IDLE: Duration = Duration::from_secs(15);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);
const KEEPALIVE_PROBES: u32 = 3;

/// Boxed, so that each kind of proxy does not add a copy of hyper to the binary.
pub(super) type Connector = BoxCloneSyncService<Uri, Box<dyn Link>, BoxError>;

pub(super) trait Link: Read + Write + Send + Unpin {}

impl<T: Read + Write + Send + Unpin> Link for T {}

impl Connection for Box<dyn Link> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

/// The way to the API server, which stays the same when certificates change.
pub(super) struct Route {
    fence: Fence,
    proxy: Option<Intercept>,
    server_name: Option<ServerName<'static>>,
}

impl Route {
    pub fn new(config: &kube::Config, fence: Fence) -> anyhow::Result<Self> {
        // The URL may hold a password, so no message repeats it.
        let proxy = config.proxy_url.as_ref().map(|url| {
            let matcher = Matcher::builder().all(url.to_string()).build();
            let is_known = |proxy: &Intercept| {
                matches!(
                    proxy.uri().scheme_str(),
                    Some("http" | "https" | "socks5" | "socks5h")
                )
            };
            (matcher.intercept(&config.cluster_url).filter(is_known))
                .context("the proxy's URL must start with http://, https:// or socks5://")
        });
        let server_name = config.tls_server_name.clone().map(ServerName::try_from);
        Ok(Self {
            fence,
            proxy: proxy.transpose()?,
            server_name: server_name.transpose().context("tls-server-name")?,
        })
    }

    pub fn connector(&self, config: &Arc<ClientConfig>) -> Connector {
        let mut connector = tcp(self.fence.clone());
        if let Some(proxy) = &self.proxy {
            connector = through_proxy(connector, proxy, config);
        }
        let connector = tls(connector, config, self.server_name.clone());
        Connector::new(connector.map_future(|dialing| async {
            let timed = tokio::time::timeout(DIAL_TIMEOUT, dialing).await;
            timed.unwrap_or_else(|_| Err("the handshake with the API server timed out".into()))
        }))
    }
}

fn tcp(fence: Fence) -> Connector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(TCP_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE_IDLE));
    tcp.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
    tcp.set_keepalive_retries(Some(KEEPALIVE_PROBES));
    // Keepalive is silent while data waits for its acknowledgement.
    #[cfg(target_os = "linux")]
    tcp.set_tcp_user_timeout(Some(KEEPALIVE_IDLE + KEEPALIVE_INTERVAL * KEEPALIVE_PROBES));
    boxed(tcp.map_response(|stream: TokioIo<TcpStream>| {
        TokioIo::new(FencedStream::new(stream.into_inner(), fence))
    }))
}

/// Leaves an `http` URL alone.
fn tls(
    inner: Connector,
    config: &Arc<ClientConfig>,
    name: Option<ServerName<'static>>,
) -> Connector {
    boxed(HttpsConnector::new(
        inner,
        config.clone(),
        false,
        match name {
            Some(name) => Arc::new(FixedServerNameResolver::new(name)),
            None => Arc::new(DefaultServerNameResolver::default()),
        },
    ))
}

fn through_proxy(tcp: Connector, proxy: &Intercept, config: &Arc<ClientConfig>) -> Connector {
    let address = proxy.uri().clone();
    if matches!(address.scheme_str(), Some("http" | "https")) {
        let mut tunnel = Tunnel::new(address, tls(tcp, config, None));
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        return boxed(tunnel);
    }
    let mut socks = SocksV5::new(address, tcp);
    if let Some((user, password)) = proxy.raw_auth() {
        socks = socks.with_auth(user.into(), password.into());
    }
    boxed(socks.map_err(|error| format!("SOCKS proxy: {error}")))
}

fn boxed<S>(connector: S) -> Connector
where
    S: Service<Uri> + Clone + Send + Sync + 'static,
    S::Response: Link + 'static,
    S::Error: Into<BoxError>,
    S::Future: Send + 'static,
{
    let connector = connector.map_response(|link| Box::new(link) as Box<dyn Link>);
    Connector::new(connector.map_err(Into::into))
}

/// Go's rules: the variable of the server's scheme, unless `NO_PROXY` matches or it is loopback.
pub(crate) fn proxy_from_environment(
    server: &Uri,
    variable: impl Fn(&str) -> Option<String>,
) -> anyhow::Result<Option<Uri>> {
    let either_case = |name: &str| {
        let values = [variable(name), variable(&name.to_ascii_lowercase())];
        values.into_iter().flatten().find(|value| !value.is_empty())
    };
    let (name, default_port) = match server.scheme_str() {
        Some("http") => ("HTTP_PROXY", 80),
        _ => ("HTTPS_PROXY", 443),
    };
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let no_proxy = either_case("NO_PROXY").unwrap_or_default();
    if is_loopback || is_exempt(server, default_port, &no_proxy) {
        return Ok(None);
    }
    let url = either_case(name).map(|url| url.parse()).transpose();
    url.with_context(|| format!("{name} is not a URL"))
}

/// hyper-util matches domains and networks. Go also knows `*.domain`, `host:port`, and `*` for IPs.
fn is_exempt(server: &Uri, default_port: u16, no_proxy: &str) -> bool {
    let port = format!(":{}", server.port_u16().unwrap_or(default_port));
    no_proxy.split(',').map(str::trim).any(|entry| {
        let host = entry.strip_suffix(&port).unwrap_or(entry);
        let host = host.trim_start_matches('*').trim_matches(['[', ']']);
        let matcher = Matcher::builder().all("http://proxy").no(host).build();
        entry == "*" || (!host.is_empty() && matcher.intercept(server).is_none())
    })
}
