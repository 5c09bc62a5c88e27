//! The HTTP stack beneath every request to the API server.
//!
//! kube's own client buffers and retries out of our sight, which could outlast the Lease. This one
//! does neither.

mod dial;
#[cfg(test)]
mod tests;

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use http::{HeaderValue, Request, Response, header::USER_AGENT};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioTimer},
};
use kube::client::ConfigExt;
use tower::{BoxError, ServiceBuilder, service_fn, util::BoxCloneSyncService};

pub(super) use self::dial::proxy_from_environment;
use crate::fence::Fence;

/// Takes requests that carry only a path and a query. Clones share one pool of connections.
pub(crate) type Transport =
    BoxCloneSyncService<Request<Bytes>, Response<UnsyncBoxBody<Bytes, BoxError>>, BoxError>;

/// A request's extension. It rises when a connection was found dead, and its fellows are suspect.
#[derive(Clone, Copy)]
pub struct Epoch(pub u64);

const AGENT: &str = concat!("csi-attacher/", env!("CARGO_PKG_VERSION"));
/// hyper would let each connection's buffer grow to 400 KiB. A reply's headers must fit.
const BUFFER_BYTES: usize = 16 * 1024;
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);

/// Builds a pool of its own. With a fence, no byte reaches the network once that has expired.
pub(crate) fn connect(config: &kube::Config, fence: Option<Fence>) -> anyhow::Result<Transport> {
    // An error means that an embedder has chosen a provider, which is as good.
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is far smaller"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();

    let connector = dial::connector(config, fence.unwrap_or_else(Fence::open))?;
    let new_pool = move || {
        Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .http1_max_buf_size(BUFFER_BYTES)
            .build::<_, Full<Bytes>>(connector.clone())
    };
    let pool = Arc::new(Mutex::new((0, new_pool())));
    let client = service_fn(move |request: Request<Full<Bytes>>| {
        let epoch = request.extensions().get().map_or(0, |Epoch(epoch)| *epoch);
        let mut pool = pool.lock().unwrap_or_else(PoisonError::into_inner);
        if epoch > pool.0 {
            *pool = (epoch, new_pool());
        }
        pool.1.request(request)
    });
    let auth = config
        .auth_layer()
        .context("cannot load the credentials for the API server")?;
    let service = ServiceBuilder::new()
        .map_request(|mut request: Request<Bytes>| {
            let agent = HeaderValue::from_static(AGENT);
            request.headers_mut().entry(USER_AGENT).or_insert(agent);
            request.map(Full::new)
        })
        .map_response(|response: Response<Incoming>| {
            response.map(|body| body.map_err(BoxError::from).boxed_unsync())
        })
        .layer(config.base_uri_layer())
        .option_layer(auth)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(client);
    Ok(BoxCloneSyncService::new(service))
}
