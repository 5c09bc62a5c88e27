//! The Secret of one call.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::ByteString;
use serde::Deserialize;

use super::{
    api::{Api, ApiError, ErrorKind, Request},
    names::escape,
    wire::Meta,
};
use crate::volume::SecretRef;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Secrets(pub BTreeMap<String, String>);

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

#[derive(Deserialize)]
struct Secret {
    metadata: Meta,
    data: Option<BTreeMap<String, Option<ByteString>>>,
}

pub(crate) async fn read(api: &Api, secret: &SecretRef) -> Result<Secrets, ApiError> {
    let SecretRef { namespace, name } = secret;
    let request = Request::get(format!(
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
        .map(Secrets)
}
