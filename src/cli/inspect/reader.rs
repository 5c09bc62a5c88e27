//! Reads from the API server, and keeps a list of what it could not read.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http::{HeaderValue, StatusCode, header};
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tower::ServiceExt;

use super::lease::Lease;
use super::objects::Object;
use crate::apiserver::transport::{self, Transport};
use crate::model::names::{LEASE_PREFIX, escape};
use crate::{
    apiserver::client::{Api, HttpRequest, Page},
    model::{ApiError, ErrorKind},
};

const PAGE_SIZE: usize = 250;
const FIRST_CONTACT: Duration = Duration::from_secs(15);
const THROTTLED_TRIES: usize = 4;
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

pub(super) struct Reader {
    config: kube::Config,
    transport: Transport,
    api: Api,
    gaps: Vec<Gap>,
}

/// A read that failed.
#[derive(Debug, PartialEq, Serialize)]
pub(super) struct Gap {
    pub verb: &'static str,
    pub resource: &'static str,
    pub namespace: Option<String>,
    pub forbidden: bool,
    pub error: String,
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            verb,
            resource,
            error,
            ..
        } = self;
        let within = self
            .namespace
            .as_ref()
            .map(|name| format!(" in namespace {name}"))
            .unwrap_or_default();
        match self.forbidden {
            true => write!(f, "you are not allowed to {verb} {resource}{within}"),
            false => write!(f, "could not {verb} {resource}{within}: {error}"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the API server at {0} does not accept the credentials: log in again")]
pub(super) struct Unauthorized(http::Uri);

pub(super) enum Lookup<T> {
    Found(T),
    Missing,
    Unread,
}

impl Reader {
    pub fn connect(config: &kube::Config) -> Result<Self> {
        let transport = transport::connect(config, None)?;
        // Only whether a Secret exists matters, so its data is not fetched.
        let guarded = transport
            .clone()
            .map_request(|mut request: http::Request<Bytes>| {
                let path: Vec<&str> = request.uri().path().split('/').collect();
                if matches!(path[..], [.., "namespaces", _, "secrets", _]) {
                    request
                        .headers_mut()
                        .insert(header::ACCEPT, HeaderValue::from_static(METADATA_ONLY));
                }
                request
            });
        Ok(Self {
            config: config.clone(),
            transport,
            api: Api::new(Transport::new(guarded)),
            gaps: Vec::new(),
        })
    }

    pub fn impersonating(&self, user: &str) -> Result<Self> {
        let mut config = self.config.clone();
        let auth = &mut config.auth_info;
        (auth.impersonate, auth.impersonate_uid) = (Some(user.to_owned()), None);
        (auth.impersonate_groups, auth.impersonate_user_extra) = (None, None);
        Self::connect(&config)
    }

    /// Makes first contact, and returns the server's time: a laptop's clock may be minutes off.
    pub async fn now(&self) -> Result<Timestamp> {
        let server = &self.config.cluster_url;
        let request = self
            .transport
            .clone()
            .oneshot(http::Request::get("/version").body(Bytes::new())?);
        let reply = match tokio::time::timeout(FIRST_CONTACT, request).await {
            Ok(reply) => reply.map_err(anyhow::Error::from_boxed),
            Err(_) => Err(anyhow!("no answer within {FIRST_CONTACT:?}")),
        };
        let reply = reply.with_context(|| format!("cannot reach the API server at {server}"))?;
        let status = reply.status();
        ensure!(
            status != StatusCode::UNAUTHORIZED,
            Unauthorized(server.clone())
        );
        ensure!(
            status != StatusCode::BAD_REQUEST && !status.is_server_error(),
            "the API server at {server} answers {status}"
        );
        let date = reply
            .headers()
            .get(header::DATE)
            .and_then(|date| date.to_str().ok());
        let date = date.and_then(|date| {
            jiff::fmt::rfc2822::DateTimeParser::new()
                .parse_timestamp(date)
                .ok()
        });
        Ok(date.unwrap_or_else(Timestamp::now))
    }

    pub async fn send<T: DeserializeOwned>(&self, request: &HttpRequest) -> Result<T, ApiError> {
        let mut tries = 1;
        loop {
            let reply = self.api.send(request).await;
            match reply.as_ref().err().and_then(|error| error.retry_after) {
                Some(pause) if tries < THROTTLED_TRIES => tokio::time::sleep(pause).await,
                _ => return reply,
            }
            tries += 1;
        }
    }

    pub async fn get<T: Object>(&mut self, namespace: Option<&str>, name: &str) -> Lookup<T> {
        match self
            .send(&HttpRequest::get(format!(
                "{}/{}",
                collection::<T>(namespace),
                escape(name)
            )))
            .await
        {
            Ok(object) => Lookup::Found(object),
            Err(error) if error.kind == ErrorKind::NotFound => Lookup::Missing,
            Err(error) => {
                self.note(T::RESOURCE, namespace, error);
                Lookup::Unread
            }
        }
    }

    /// The objects that match the field `selector` and `wanted`, a page at a time.
    pub async fn list<T: Object>(
        &mut self,
        namespace: Option<&str>,
        selector: &str,
        wanted: impl Fn(&T) -> bool,
    ) -> Option<Vec<T>> {
        let path = format!(
            "{}?fieldSelector={}",
            collection::<T>(namespace),
            escape(selector)
        );
        let (mut objects, mut token) = (Vec::new(), String::new());
        loop {
            let page = self
                .send::<Page<T>>(&HttpRequest::page(&path, PAGE_SIZE, &token))
                .await;
            let page = page
                .map_err(|error| self.note(T::RESOURCE, namespace, error))
                .ok()?;
            objects.extend(page.items.into_iter().flatten().filter(&wanted));
            token = page.metadata.token;
            if token.is_empty() {
                return Some(objects);
            }
        }
    }

    pub async fn by_name<T: Object>(&mut self) -> Option<HashMap<String, T>> {
        let objects = self.list(None, "", |_| true).await?;
        Some(
            objects
                .into_iter()
                .map(|object: T| (object.name().to_owned(), object))
                .collect(),
        )
    }

    pub async fn attacher_leases(&mut self) -> Option<Vec<Lease>> {
        // That namespace has a Lease for every node.
        self.list(
            None,
            "metadata.namespace!=kube-node-lease",
            |lease: &Lease| lease.name().starts_with(LEASE_PREFIX),
        )
        .await
    }

    pub fn take_gaps(&mut self) -> Vec<Gap> {
        std::mem::take(&mut self.gaps)
    }

    fn note(&mut self, resource: &'static str, namespace: Option<&str>, error: ApiError) {
        let forbidden = error.kind == ErrorKind::Forbidden;
        let gap = Gap {
            verb: error.verb,
            resource,
            namespace: namespace.map(str::to_owned),
            forbidden,
            error: error.detail,
        };
        if self
            .gaps
            .iter()
            .all(|known| known.to_string() != gap.to_string())
        {
            self.gaps.push(gap);
        }
    }
}

fn collection<T: Object>(namespace: Option<&str>) -> String {
    match namespace {
        Some(namespace) => format!(
            "{}/namespaces/{}/{}",
            T::API,
            escape(namespace),
            T::RESOURCE
        ),
        None => format!("{}/{}", T::API, T::RESOURCE),
    }
}
