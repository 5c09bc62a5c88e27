//! A small client for the API server, in plain JSON.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::{Bytes, BytesMut};
use http::{Method, Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::Value;
use tokio::sync::Semaphore;

/// Each request in flight holds a connection.
const MAX_IN_FLIGHT: usize = 16;

pub type HttpsClient = Client<HttpsConnector<HttpConnector>, Full<Bytes>>;

/// A bare HTTP/1 client that trusts only this CA.
pub fn https_client(ca_file: &Path) -> Result<HttpsClient> {
    let mut roots = rustls::RootCertStore::empty();
    for certificate in CertificateDer::pem_file_iter(ca_file)? {
        roots.add(certificate?)?;
    }
    #[allow(
        deprecated,
        reason = "ring has no post-quantum algorithms, which loopback can do without"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_only()
        .enable_http1()
        .wrap_connector(tcp);
    Ok(Client::builder(TokioExecutor::new()).build(connector))
}

/// A client. Clones share its connections, which live on the runtime that opened them.
#[derive(Clone)]
pub struct Api {
    client: HttpsClient,
    url: Arc<str>,
    authorization: Arc<str>,
    slots: Arc<Semaphore>,
}

impl Api {
    pub(crate) fn new(url: &str, ca_file: &Path, token: &str) -> Result<Self> {
        Ok(Self {
            client: https_client(ca_file)?,
            url: url.into(),
            authorization: format!("Bearer {token}").into(),
            slots: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
        })
    }

    /// Any request, for its status and body. A PATCH is a merge patch.
    pub async fn request(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<(u16, Bytes)> {
        let _slot = self.slots.acquire().await?;
        let reply = self.send(method, path, body).await?;
        let status = reply.status().as_u16();
        Ok((status, reply.into_body().collect().await?.to_bytes()))
    }

    /// The object, or `None` if there is none.
    pub async fn get(&self, collection: &str, name: &str) -> Result<Option<Value>> {
        let path = format!("{collection}/{name}");
        match self.request(Method::GET, &path, None).await? {
            (404, _) => Ok(None),
            reply => parse(&path, reply).map(Some),
        }
    }

    /// The items of a collection, whose path may have a query.
    pub async fn list(&self, collection: &str) -> Result<Vec<Value>> {
        let mut list = self.json(Method::GET, collection, None).await?;
        Ok(list["items"]
            .as_array_mut()
            .map(std::mem::take)
            .unwrap_or_default())
    }

    pub async fn create(&self, collection: &str, object: &Value) -> Result<Value> {
        self.json(Method::POST, collection, Some(object)).await
    }

    /// A merge patch. `name` may go on to a subresource, as in `a/status`.
    pub async fn patch(&self, collection: &str, name: &str, patch: &Value) -> Result<Value> {
        self.json(Method::PATCH, &format!("{collection}/{name}"), Some(patch))
            .await
    }

    /// Asks for the object's deletion. One that is gone already is no error.
    pub async fn delete(&self, collection: &str, name: &str) -> Result<()> {
        let path = format!("{collection}/{name}");
        match self.request(Method::DELETE, &path, None).await? {
            (404, _) => Ok(()),
            reply => parse(&path, reply).map(drop),
        }
    }

    /// Watches a collection, beginning with an `ADDED` for each object that it has.
    pub async fn watch(&self, collection: &str) -> Result<Watch> {
        // Without a version it waits for the server's cache to catch up, which an old etcd never reports.
        let path = format!("{collection}?watch=1&resourceVersion=0");
        let reply = self.send(Method::GET, &path, None).await?;
        ensure!(reply.status().is_success(), "{path}: {}", reply.status());
        Ok(Watch {
            body: reply.into_body(),
            buffer: BytesMut::new(),
        })
    }

    /// Sends another client's request under our credentials.
    pub(crate) async fn forward(
        &self,
        mut request: Request<Full<Bytes>>,
    ) -> Result<Response<Incoming>> {
        *request.uri_mut() = format!("{}{}", self.url, request.uri()).parse()?;
        request
            .headers_mut()
            .insert(header::AUTHORIZATION, self.authorization.parse()?);
        Ok(self.client.request(request).await?)
    }

    async fn json(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        parse(path, self.request(method, path, body).await?)
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Response<Incoming>> {
        let content_type = match method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let request = Request::builder()
            .method(&method)
            .uri(format!("{}{path}", self.url))
            .header(header::AUTHORIZATION, &*self.authorization)
            .header(header::CONTENT_TYPE, content_type)
            .header(header::USER_AGENT, "testbed")
            .body(body.map(Value::to_string).unwrap_or_default().into())?;
        let reply = self.client.request(request).await;
        reply.with_context(|| format!("{method} {path}"))
    }
}

fn parse(path: &str, (status, body): (u16, Bytes)) -> Result<Value> {
    ensure!(
        status < 300,
        "{path}: {status} {}",
        String::from_utf8_lossy(&body)
    );
    Ok(serde_json::from_slice(&body)?)
}

/// A stream of changes.
pub struct Watch {
    body: Incoming,
    buffer: BytesMut,
}

impl Watch {
    /// The next event, as `{"type": .., "object": ..}`. The end of the watch is an error.
    /// Cancelling it loses no event.
    pub async fn next(&mut self) -> Result<Value> {
        loop {
            if let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                let event: Value = serde_json::from_slice(&self.buffer.split_to(end + 1))?;
                ensure!(
                    event["type"] != "ERROR",
                    "the watch failed: {}",
                    event["object"]
                );
                return Ok(event);
            }
            let frame = self.body.frame().await.context("the watch ended")??;
            if let Some(data) = frame.data_ref() {
                self.buffer.extend_from_slice(data);
            }
        }
    }
}
