//! The Secret of one call.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::ByteString;
use serde::Deserialize;

use super::client::{Api, HttpRequest};
use crate::model::{ApiError, ErrorKind, Secrets, names::escape, volume::SecretRef, wire::Meta};

#[derive(Deserialize)]
struct Secret {
    metadata: Meta,
    data: Option<BTreeMap<String, Option<ByteString>>>,
}

pub(crate) async fn read(api: &Api, secret: &SecretRef) -> Result<Secrets, ApiError> {
    let SecretRef { namespace, name } = secret;
    let request = HttpRequest::get(format!(
        "/api/v1/namespaces/{}/secrets/{}",
        escape(namespace),
        escape(name)
    ));
    let named = |error: ApiError| ApiError {
        detail: format!("Secret {namespace}/{name}: {}", error.detail),
        ..error
    };
    let unusable = |detail: String| named(request.error(ErrorKind::Refused, detail));
    if namespace.is_empty() || name.is_empty() {
        return Err(unusable(
            "the reference needs a namespace and a name".into(),
        ));
    }
    let found: Secret = api.send(&request).await.map_err(named)?;
    if found.metadata.name != *name {
        return Err(unusable("the reply is another object".into()));
    }
    let text = |(key, value): (String, Option<ByteString>)| match String::from_utf8(
        value.unwrap_or_default().0,
    ) {
        Ok(value) => Ok((key, value)),
        Err(_) => Err(unusable(format!(
            "the value of {key} is not UTF-8, which CSI requires"
        ))),
    };
    found
        .data
        .into_iter()
        .flatten()
        .map(text)
        .collect::<Result<_, _>>()
        .map(|values| Secrets(Arc::new(values)))
}
