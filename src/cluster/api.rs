//! One request to the API server: fenced, with a deadline, never retried, its body never logged.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode, header};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::timeout;
use tower::{BoxError, ServiceExt};

use super::{names::escape, transport::Transport};
use crate::{fence::Fence, text};

pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
/// Far above a full page of the largest objects that clusters hold.
const MAX_REPLY: usize = 256 << 20;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
const JSON: &str = "application/json";

pub(crate) type Body = UnsyncBoxBody<Bytes, BoxError>;

#[derive(Clone)]
pub(crate) struct Api {
    transport: Transport,
    fence: Fence,
}

/// A request, built apart from its sending so that it can be decided on without I/O.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// As RBAC spells it.
    verb: &'static str,
    method: Method,
    path: String,
    content_type: &'static str,
    body: Bytes,
}

impl Request {
    fn read(verb: &'static str, path: String) -> Self {
        Self {
            verb,
            method: Method::GET,
            path,
            content_type: JSON,
            body: Bytes::new(),
        }
    }

    fn write(verb: &'static str, method: Method, path: String, body: &serde_json::Value) -> Self {
        Self {
            verb,
            method,
            path,
            content_type: JSON,
            body: body.to_string().into(),
        }
    }

    pub fn get(path: String) -> Self {
        Self::read("get", path)
    }

    /// `collection` may carry a query.
    pub fn page(collection: &str, size: usize, token: &str) -> Self {
        let query = format!("limit={size}&continue={}", escape(token));
        Self::read(
            "list",
            with_query(collection, query.trim_end_matches("&continue=")),
        )
    }

    pub fn watch(collection: &str, version: &str, length: Duration) -> Self {
        let (version, seconds) = (escape(version), length.as_secs());
        let query = format!(
            "watch=true&allowWatchBookmarks=true&resourceVersion={version}&timeoutSeconds={seconds}"
        );
        Self::read("watch", with_query(collection, &query))
    }

    pub fn create(collection: String, body: &serde_json::Value) -> Self {
        Self::write("create", Method::POST, collection, body)
    }

    pub fn update(path: String, body: &serde_json::Value) -> Self {
        Self::write("update", Method::PUT, path, body)
    }

    pub fn strategic_patch(path: String, body: &serde_json::Value) -> Self {
        let content_type = "application/strategic-merge-patch+json";
        Self {
            content_type,
            ..Self::write("patch", Method::PATCH, path, body)
        }
    }

    pub fn json_patch(path: String, body: &serde_json::Value) -> Self {
        let content_type = "application/json-patch+json";
        Self {
            content_type,
            ..Self::write("patch", Method::PATCH, path, body)
        }
    }

    /// The resource as RBAC spells it, such as `volumeattachments/status`.
    fn resource(&self) -> String {
        let path = self.path.split('?').next().unwrap_or_default();
        let prefix = if path.starts_with("/apis/") { 4 } else { 3 };
        let parts: Vec<&str> = path.split('/').skip(prefix).collect();
        let parts = match parts.as_slice() {
            ["namespaces", _, rest @ ..] if !rest.is_empty() => rest,
            all => all,
        };
        match parts {
            [resource, _, subresource] => format!("{resource}/{subresource}"),
            _ => parts.first().copied().unwrap_or_default().to_owned(),
        }
    }

    pub fn error(&self, kind: ErrorKind, detail: impl Into<String>) -> ApiError {
        ApiError {
            kind,
            verb: self.verb,
            resource: self.resource(),
            detail: detail.into(),
        }
    }
}

fn with_query(collection: &str, query: &str) -> String {
    let joint = if collection.contains('?') { '&' } else { '?' };
    format!("{collection}{joint}{query}")
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{} {verb} {resource}: {detail}", if *kind == ErrorKind::Forbidden { "no permission to" } else { "cannot" })]
pub(crate) struct ApiError {
    pub kind: ErrorKind,
    pub verb: &'static str,
    pub resource: String,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    /// No usable answer. A write may still have been applied.
    Unavailable,
    Throttled {
        retry_after: Duration,
    },
    /// The API server vouches that the named object does not exist.
    NotFound,
    Conflict,
    /// 422, which a failed `uid` guard gets too.
    Invalid,
    /// A list or watch cannot go on from where it was.
    Expired,
    Forbidden,
    Refused,
}

impl ApiError {
    /// Whether the same request may succeed soon with nobody's help.
    pub fn is_passing(&self) -> bool {
        matches!(
            self.kind,
            ErrorKind::Unavailable | ErrorKind::Throttled { .. } | ErrorKind::Conflict
        )
    }

    pub fn retry_after(&self) -> Option<Duration> {
        match self.kind {
            ErrorKind::Throttled { retry_after } => Some(retry_after),
            _ => None,
        }
    }
}

/// The body of a refusal, or of a watch's `ERROR` event.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    pub code: u16,
    pub message: String,
    details: Option<Details>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Details {
    name: String,
    causes: Vec<Cause>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Cause {
    reason: String,
}

impl Status {
    pub fn into_error(self, request: &Request, retry_after: Option<Duration>) -> ApiError {
        let details = self.details.unwrap_or_default();
        let kind = match self.code {
            _ if details
                .causes
                .iter()
                .any(|cause| cause.reason == "ResourceVersionTooLarge") =>
            {
                ErrorKind::Expired
            }
            403 => ErrorKind::Forbidden,
            // A bare 404 comes from a proxy or a missing route, and says nothing of the object.
            404 if !details.name.is_empty() => ErrorKind::NotFound,
            409 => ErrorKind::Conflict,
            410 => ErrorKind::Expired,
            422 => ErrorKind::Invalid,
            429 => ErrorKind::Throttled {
                retry_after: retry_after.unwrap_or(Duration::from_secs(1)),
            },
            401 | 404 | 408 | 500.. => ErrorKind::Unavailable,
            _ => ErrorKind::Refused,
        };
        if self.message.is_empty() {
            request.error(kind, format!("HTTP status {}", self.code))
        } else {
            request.error(kind, self.message)
        }
    }
}

#[derive(Deserialize)]
pub(crate) struct Page<T> {
    pub metadata: PageMeta,
    pub items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PageMeta {
    pub resource_version: String,
    /// Empty on the last page.
    #[serde(rename = "continue")]
    pub token: String,
}

impl Api {
    pub fn new(transport: Transport) -> Self {
        Self {
            transport,
            fence: Fence::open(),
        }
    }

    /// The same connections, for requests that only the leader may send.
    pub fn fenced(&self, fence: Fence) -> Self {
        Self {
            transport: self.transport.clone(),
            fence,
        }
    }

    pub async fn send<T: DeserializeOwned>(&self, request: &Request) -> Result<T, ApiError> {
        let exchange = async { read(request, self.start(request).await?).await };
        let reply = within_deadline(request, exchange).await?;
        parse(request, &reply)
    }

    /// For a watch or a list: the deadline covers only the reply's head.
    pub async fn stream(&self, request: &Request) -> Result<Body, ApiError> {
        within_deadline(request, self.start(request)).await
    }

    async fn start(&self, request: &Request) -> Result<Body, ApiError> {
        let outgoing = http::Request::builder()
            .method(&request.method)
            .uri(&request.path)
            .header(header::ACCEPT, JSON)
            .header(header::CONTENT_TYPE, request.content_type)
            .body(request.body.clone())
            .map_err(|error| request.error(ErrorKind::Refused, error.to_string()))?;
        if !self.fence.permits() {
            return Err(request.error(
                ErrorKind::Unavailable,
                "this replica does not hold the Lease",
            ));
        }
        let reply = self.transport.clone().oneshot(outgoing).await;
        let (head, body) = reply.map_err(|error| broken(request, &error))?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        Err(refusal(
            request,
            head.status,
            &head.headers,
            &read(request, body).await?,
        ))
    }
}

fn refusal(
    request: &Request,
    code: StatusCode,
    headers: &http::HeaderMap,
    body: &[u8],
) -> ApiError {
    let seconds = headers
        .get(header::RETRY_AFTER)
        .and_then(|value| value.to_str().ok()?.parse().ok());
    let retry_after = seconds.map(|seconds| Duration::from_secs(seconds).min(MAX_RETRY_AFTER));
    let status: Status = serde_json::from_slice(body).unwrap_or_default();
    Status {
        code: code.as_u16(),
        ..status
    }
    .into_error(request, retry_after)
}

fn broken(request: &Request, error: &BoxError) -> ApiError {
    request.error(ErrorKind::Unavailable, text::with_causes(error.as_ref()))
}

/// serde's own messages quote values, which may be secret, so only the place is told.
pub(crate) fn parse<T: DeserializeOwned>(request: &Request, reply: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(reply).map_err(|error| {
        let detail = format!(
            "the reply is not the expected JSON at line {}, column {}",
            error.line(),
            error.column()
        );
        request.error(ErrorKind::Unavailable, detail)
    })
}

async fn within_deadline<T>(
    request: &Request,
    exchange: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, ApiError> {
    let late = |_| {
        Err(request.error(
            ErrorKind::Unavailable,
            format!("no answer within {TIMEOUT:?}"),
        ))
    };
    timeout(TIMEOUT, exchange).await.unwrap_or_else(late)
}

/// Copies each frame at once, so that the connection can reuse its buffer.
async fn read(request: &Request, mut body: Body) -> Result<Vec<u8>, ApiError> {
    let mut reply = Vec::new();
    while let Some(chunk) = next_chunk(request, &mut body, reply.len(), TIMEOUT).await? {
        reply.extend_from_slice(&chunk);
    }
    Ok(reply)
}

/// `held` is how much of the body the caller still has in memory.
pub(super) async fn next_chunk(
    request: &Request,
    body: &mut Body,
    held: usize,
    patience: Duration,
) -> Result<Option<Bytes>, ApiError> {
    if held > MAX_REPLY {
        return Err(request.error(ErrorKind::Refused, "the reply is over 256 MiB"));
    }
    match timeout(patience, body.frame()).await {
        Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
        Ok(Some(Err(error))) => Err(broken(request, &error)),
        Ok(None) => Ok(None),
        Err(_) => Err(request.error(ErrorKind::Unavailable, "the connection went silent")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refused(path: &str, code: u16, body: &str) -> ApiError {
        let mut headers = http::HeaderMap::new();
        headers.insert(header::RETRY_AFTER, 7.into());
        let code = StatusCode::from_u16(code).unwrap();
        refusal(&Request::get(path.into()), code, &headers, body.as_bytes())
    }

    #[test]
    fn a_missing_permission_names_the_verb_and_the_resource() {
        for (path, resource) in [
            (
                "/apis/storage.k8s.io/v1/volumeattachments/a/status",
                "volumeattachments/status",
            ),
            ("/api/v1/namespaces/ns/secrets/key", "secrets"),
            ("/api/v1/persistentvolumes?limit=1", "persistentvolumes"),
        ] {
            let error = refused(path, 403, r#"{"message":"forbidden"}"#);
            assert_eq!(
                error.to_string(),
                format!("no permission to get {resource}: forbidden")
            );
        }
    }

    #[test]
    fn only_the_api_servers_own_404_means_gone() {
        assert_eq!(
            refused("/api/v1/x/a", 404, r#"{"details":{"name":"a"}}"#).kind,
            ErrorKind::NotFound
        );
        assert_eq!(
            refused("/api/v1/x/a", 404, "404 page not found").kind,
            ErrorKind::Unavailable
        );
    }

    #[test]
    fn a_429_carries_its_retry_after() {
        assert_eq!(
            refused("/api/v1/x", 429, "").retry_after(),
            Some(Duration::from_secs(7))
        );
    }

    #[test]
    fn a_reply_that_does_not_parse_is_never_quoted() {
        let error = parse::<u32>(&Request::get("/api/v1/x".into()), br#""hunter2""#).unwrap_err();
        assert!(!error.to_string().contains("hunter2"), "{error}");
    }
}
