//! A plain HTTP front for the API server, which injects faults.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::{Api, Cluster, Scratch, User};

/// What becomes of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    None,
    /// It gets this status, and never reaches the API server.
    Refuse(u16),
    /// The API server applies it, and the connection breaks before the reply.
    LoseReply,
    /// It gets no reply, and never reaches the API server.
    Hang,
}

/// Serves on the runtime that started it, until it is dropped.
pub struct Proxy {
    kubeconfig: PathBuf,
    _server: JoinSet<()>,
    _dir: Scratch,
}

impl Proxy {
    /// Forwards each request as `user`. `choose` is given its method, and its path with the query.
    pub async fn start(
        cluster: &Cluster,
        user: User,
        choose: impl Fn(&str, &str) -> Fault + Send + Sync + 'static,
    ) -> Result<Self> {
        let api = cluster.api_with_token(&cluster.token(user))?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "proxy",
            "clusters": [{"name": "proxy", "cluster": {"server": format!("http://{}", listener.local_addr()?)}}],
            "users": [{"name": "proxy", "user": {}}],
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
        });
        let dir = Scratch::new()?;
        let kubeconfig = dir.join("kubeconfig");
        std::fs::write(&kubeconfig, config.to_string())?;

        let choose = Arc::new(choose);
        let service = service_fn(move |request: Request<Incoming>| {
            let fault = choose(request.method().as_str(), &request.uri().to_string());
            serve(api.clone(), request, fault)
        });
        let mut server = JoinSet::new();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(
                    http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone()),
                );
            }
        });
        Ok(Self {
            kubeconfig,
            _server: server,
            _dir: dir,
        })
    }

    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }
}

async fn serve(
    api: Api,
    request: Request<Incoming>,
    fault: Fault,
) -> Result<Response<Either<Incoming, Full<Bytes>>>> {
    let (head, body) = request.into_parts();
    let request = Request::from_parts(head, Full::new(body.collect().await?.to_bytes()));
    match fault {
        Fault::None => Ok(api.forward(request).await?.map(Either::Left)),
        Fault::Hang => std::future::pending().await,
        Fault::LoseReply => {
            api.forward(request).await?;
            bail!("the reply is lost")
        }
        Fault::Refuse(code) => {
            let status = json!({
                "kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": "injected fault",
            });
            Ok(Response::builder()
                .status(code)
                .header(header::CONTENT_TYPE, "application/json")
                .header(header::RETRY_AFTER, "1")
                .body(Either::Right(status.to_string().into()))?)
        }
    }
}
