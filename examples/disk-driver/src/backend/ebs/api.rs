//! EC2's Query API: a signed form goes in, XML comes out. The SDK's crate is too large to build.

use std::time::{Duration, SystemTime};

use aws_config::BehaviorVersion;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use reqwest::header::{HeaderName, HeaderValue};
use reqwest::{RequestBuilder, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use crate::backend::cloud;
use crate::error::{Context, Error, Kind, Result};

const VERSION: &str = "2016-11-15";
/// Credentials are fetched again this long before they expire.
const EXPIRY_MARGIN: Duration = Duration::from_secs(120);
/// Those that name no expiry may still be replaced in their file.
const SESSION_LIFETIME: Duration = Duration::from_secs(900);

pub struct Ec2 {
    endpoint: Option<Url>,
    session: Mutex<Option<Session>>,
}

#[derive(Clone)]
struct Session {
    http: reqwest::Client,
    url: Url,
    region: String,
    credentials: Credentials,
    renew_at: SystemTime,
}

/// A failed request, with EC2's own code if it gave one.
pub struct Failure {
    pub code: String,
    pub error: Error,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            code: String::new(),
            error,
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl Ec2 {
    pub fn new(endpoint: Option<Url>) -> Self {
        Self {
            endpoint,
            session: Mutex::new(None),
        }
    }

    pub async fn connect(&self) -> Result<()> {
        self.session().await.map(drop)
    }

    pub async fn region(&self) -> Result<String> {
        Ok(self.session().await?.region)
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        action: &str,
        fields: &[(&str, &str)],
    ) -> Result<T, Failure> {
        let form = [&[("Action", action), ("Version", VERSION)], fields].concat();
        let request = self
            .session()
            .await?
            .signed(&form)
            .or_fail(Kind::Internal, "sign a request")?;
        let (status, body) = cloud::send(request).await?;
        if status.is_success() {
            return Ok(quick_xml::de::from_str(&body)
                .or_fail(Kind::Internal, format!("read the reply to {action}"))?);
        }
        let failure = failure(action, status, &body);
        if failure.error.kind == Kind::Denied {
            *self.session.lock().await = None;
        }
        Err(failure)
    }

    async fn session(&self) -> Result<Session> {
        let mut current = self.session.lock().await;
        if let Some(session) = current
            .as_ref()
            .filter(|session| SystemTime::now() < session.renew_at)
        {
            return Ok(session.clone());
        }
        Ok(current
            .insert(Session::open(self.endpoint.clone()).await?)
            .clone())
    }
}

impl Session {
    /// Takes the region and the credentials from the standard chains.
    async fn open(endpoint: Option<Url>) -> Result<Self> {
        let https =
            aws_smithy_http_client::Builder::new().tls_provider(Provider::Rustls(CryptoMode::Ring));
        let config = aws_config::defaults(BehaviorVersion::latest())
            .http_client(https.build_https())
            .load()
            .await;
        let (Some(region), Some(chain)) = (config.region(), config.credentials_provider()) else {
            return Err(Kind::Transient.error("cannot find the AWS region: set AWS_REGION"));
        };
        let credentials = chain
            .provide_credentials()
            .await
            .or_fail(Kind::Transient, "find AWS credentials")?;
        let region = region.to_string();
        let domain = if region.starts_with("cn-") {
            "amazonaws.com.cn"
        } else {
            "amazonaws.com"
        };
        let url = endpoint.map_or_else(|| format!("https://ec2.{region}.{domain}/").parse(), Ok);
        let latest = SystemTime::now() + SESSION_LIFETIME;
        Ok(Self {
            http: cloud::http_client()?,
            url: url.or_fail(Kind::Internal, "form EC2's URL")?,
            region,
            renew_at: credentials
                .expiry()
                .map_or(latest, |expiry| latest.min(expiry - EXPIRY_MARGIN)),
            credentials,
        })
    }

    fn signed(self, form: &[(&str, &str)]) -> anyhow::Result<RequestBuilder> {
        let mut request = self.http.post(self.url.clone()).form(form).build()?;
        let identity = self.credentials.into();
        let parameters = SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name("ec2")
            .time(SystemTime::now())
            .settings(SigningSettings::default())
            .build()?;
        let body = SignableBody::Bytes(
            request
                .body()
                .and_then(reqwest::Body::as_bytes)
                .unwrap_or_default(),
        );
        let headers = request
            .headers()
            .iter()
            .filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let signable = SignableRequest::new("POST", self.url.as_str(), headers, body)?;
        let (signature, _) = sign(signable, &parameters.into())?.into_parts();
        for (name, value) in signature.headers() {
            request
                .headers_mut()
                .insert(HeaderName::try_from(name)?, HeaderValue::try_from(value)?);
        }
        Ok(RequestBuilder::from_parts(self.http, request))
    }
}

fn failure(action: &str, status: StatusCode, body: &str) -> Failure {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Reply {
        errors: Errors,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Errors {
        error: Vec<Detail>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Detail {
        code: String,
        message: String,
    }

    let detail = quick_xml::de::from_str(body)
        .ok()
        .and_then(|reply: Reply| reply.errors.error.into_iter().next());
    let Some(Detail { code, message }) = detail else {
        return cloud::kind_of(status)
            .error(format!("{action}: HTTP {status}"))
            .into();
    };
    let kind = match code.as_str() {
        "InvalidVolume.NotFound" | "InvalidVolumeID.Malformed" => Kind::NotFound,
        "InvalidInstanceID.NotFound" | "InvalidInstanceID.Malformed" => Kind::NotFound,
        "VolumeInUse" => Kind::InUse,
        "AttachmentLimitExceeded" | "VolumeLimitExceeded" | "InsufficientVolumeCapacity" => {
            Kind::Full
        }
        "IncorrectState" | "IncorrectInstanceState" => Kind::Refused,
        "InvalidVolume.ZoneMismatch" | "InvalidVolumeID.ZoneMismatch" => Kind::Refused,
        "IdempotentParameterMismatch" => Kind::Clash,
        "RequestLimitExceeded" | "Throttling" => Kind::Transient,
        "AuthFailure" | "UnauthorizedOperation" | "RequestExpired" => Kind::Denied,
        _ => cloud::kind_of(status),
    };
    Failure {
        error: kind.error(format!("{action}: {code}: {message}")),
        code,
    }
}
