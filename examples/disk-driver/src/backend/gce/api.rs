//! The Compute API over REST: tokens, pages, errors and long-running operations.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gcp_auth::TokenProvider;
use reqwest::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::OnceCell;

use super::ids;
use super::model::{ErrorReply, Operation, Page};
use crate::backend::cloud;
use crate::deadline::{Check, Deadline};
use crate::error::{Context, Error, Kind, Result};
use crate::options::CloudOptions;

const ENDPOINT: &str = "https://compute.googleapis.com";
const SCOPE: &str = "https://www.googleapis.com/auth/compute";

pub struct Compute {
    options: CloudOptions,
    session: OnceCell<Session>,
}

struct Session {
    http: reqwest::Client,
    tokens: Tokens,
    project: String,
}

enum Tokens {
    /// Read for each request, so that whoever owns the file can renew it.
    File(PathBuf),
    Chain(Arc<dyn TokenProvider>),
}

impl Compute {
    pub fn new(options: CloudOptions) -> Self {
        Self {
            options,
            session: OnceCell::new(),
        }
    }

    pub async fn connect(&self) -> Result<()> {
        self.session().await?.tokens.current().await.map(drop)
    }

    pub async fn project(&self) -> Result<&str> {
        Ok(&self.session().await?.project)
    }

    /// `None` if the resource does not exist.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        match self.call(Method::GET, path, &[], None).await {
            Err(error) if error.kind == Kind::NotFound => Ok(None),
            result => result.map(Some),
        }
    }

    /// The `items` of every page. A list that lacks a zone is an error.
    pub async fn list<T: DeserializeOwned + Default>(
        &self,
        path: &str,
        filter: Option<&str>,
    ) -> Result<Vec<T>> {
        let (mut pages, mut token) = (Vec::new(), None::<String>);
        loop {
            let query = [
                filter.map(|filter| ("filter", filter)),
                token.as_deref().map(|token| ("pageToken", token)),
            ];
            let query: Vec<_> = query.into_iter().flatten().collect();
            let page: Page<T> = self.call(Method::GET, path, &query, None).await?;
            if !page.unreachables.is_empty() {
                return Err(Kind::Transient.error(format!(
                    "Compute cannot reach {}",
                    page.unreachables.join(", ")
                )));
            }
            pages.push(page.items);
            token = page.next_page_token.filter(|token| !token.is_empty());
            if token.is_none() {
                return Ok(pages);
            }
        }
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        body: Option<Value>,
    ) -> Result<T> {
        let session = self.session().await?;
        let endpoint = self
            .options
            .cloud_endpoint
            .as_ref()
            .map_or(ENDPOINT, |url| url.as_str().trim_end_matches('/'));
        let request = session
            .http
            .request(method.clone(), format!("{endpoint}/compute/v1/{path}"));
        let request = request
            .query(query)
            .bearer_auth(session.tokens.current().await?);
        let request = match body {
            Some(body) => request.json(&body),
            // Google's front end refuses a POST of unknown length.
            None if method == Method::POST => request.header(reqwest::header::CONTENT_LENGTH, 0),
            None => request,
        };
        let (status, text) = cloud::send(request).await?;
        if status.is_success() {
            return serde_json::from_str(&text)
                .or_fail(Kind::Internal, format!("read the reply for {path}"));
        }
        Err(match serde_json::from_str(&text) {
            Ok(ErrorReply { error }) => failure(
                status,
                error.errors.first().map_or("", |each| &each.reason),
                &error.message,
            ),
            Err(_) => cloud::kind_of(status).error(format!("{path}: HTTP {status}")),
        })
    }

    /// Waits for as long as the caller does. The inner result is the operation's own.
    pub async fn await_done(&self, operation: &Operation) -> Result<Result<()>> {
        let check = || async {
            let current: Operation = self
                .call(Method::GET, ids::path_of(&operation.self_link), &[], None)
                .await?;
            Ok(match current.is_done() {
                true => Check::Done(outcome(&current)),
                false => Check::Pending(format!("{} is {}", current.self_link, current.status)),
            })
        };
        Deadline::after(Duration::MAX).poll(check).await
    }

    async fn session(&self) -> Result<&Session> {
        // A failure leaves the cell empty, so the next call tries again.
        self.session
            .get_or_try_init(|| Session::open(&self.options))
            .await
    }
}

impl Session {
    async fn open(options: &CloudOptions) -> Result<Self> {
        let tokens = match &options.access_token_file {
            Some(path) => Tokens::File(path.clone()),
            None => Tokens::Chain(
                gcp_auth::provider()
                    .await
                    .or_fail(Kind::Transient, "find Google credentials")?,
            ),
        };
        let project = match (&options.project, &tokens) {
            (Some(project), _) => project.clone(),
            (None, Tokens::Chain(chain)) => chain
                .project_id()
                .await
                .or_fail(Kind::Transient, "find the project")?
                .to_string(),
            (None, Tokens::File(_)) => {
                return Err(Kind::Invalid.error("--access-token-file needs --project"));
            }
        };
        Ok(Self {
            http: cloud::http_client()?,
            tokens,
            project,
        })
    }
}

impl Tokens {
    async fn current(&self) -> Result<String> {
        Ok(match self {
            Self::File(path) => {
                let token = tokio::fs::read_to_string(path).await;
                token
                    .or_fail(Kind::Transient, format!("read {}", path.display()))?
                    .trim()
                    .to_owned()
            }
            Self::Chain(chain) => chain
                .token(&[SCOPE])
                .await
                .or_fail(Kind::Transient, "get a token")?
                .as_str()
                .to_owned(),
        })
    }
}

fn outcome(operation: &Operation) -> Result<()> {
    let Some(errors) = &operation.error else {
        return Ok(());
    };
    let status = operation
        .http_error_status_code
        .and_then(|code| StatusCode::from_u16(code).ok());
    let (code, message) = errors
        .errors
        .first()
        .map_or(("", "the operation failed"), |first| {
            (&first.code, &first.message)
        });
    Err(failure(
        status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
        code,
        message,
    ))
}

/// A request writes `resourceNotReady` where an operation writes `RESOURCE_NOT_READY`.
fn failure(status: StatusCode, code: &str, message: &str) -> Error {
    let kind = match code.replace('_', "").to_ascii_lowercase().as_str() {
        "notfound" | "resourcenotfound" => Kind::NotFound,
        "alreadyexists" | "resourcealreadyexists" => Kind::Clash,
        "resourceinusebyanotherresource" => Kind::InUse,
        "limitexceeded" | "quotaexceeded" | "zoneresourcepoolexhausted" => Kind::Full,
        // Throttling comes as 403, like a lack of permission.
        "ratelimitexceeded" | "userratelimitexceeded" | "resourceoperationrateexceeded" => {
            Kind::Transient
        }
        "resourcenotready" => Kind::Transient,
        _ if message.contains("maximum_persistent_disks") => Kind::Full,
        _ => cloud::kind_of(status),
    };
    kind.error(format!("{code}: {message}"))
}
