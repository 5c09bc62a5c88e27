//! Faults that only long runs found.

use std::{collections::BTreeMap, sync::mpsc};

use bytes::Bytes;
use http::{Request, header::CONTENT_TYPE};
use serde_json::{Value, json};
use tower::service_fn;

use super::{
    explain,
    object::{Object, TIMESTAMP},
    patch,
    runner::run,
};
use crate::cluster::{api::Api, objects::Attachment, requests::Target, transport::Transport, wire};

/// In these seeds a PV is replaced between the read of its Secret and the call. A change to the
/// models can move that to other seeds.
#[test]
fn a_secret_goes_only_with_the_call_that_names_it() {
    for seed in [2109, 2412] {
        if run(seed, false).failure.is_some() {
            explain(seed);
        }
    }
}

#[tokio::test]
async fn a_late_attached_true_cannot_follow_a_detach() {
    let (line, sent) = mpsc::channel();
    let transport = service_fn(move |request: Request<Bytes>| {
        line.send(request).unwrap();
        async { Err("no reply".into()) }
    });
    let meta = wire::Meta {
        uid: "uid".into(),
        ..Default::default()
    };
    let cached = Attachment::new(&meta, Default::default(), &Default::default(), "", |text| {
        text.into()
    });
    let write = Target::attachment("a", &cached).mark_attached(&BTreeMap::new());
    let api = Api::new(Transport::new(transport));
    api.send::<Value>(&write).await.unwrap_err();
    let request = sent.recv().unwrap();
    let content_type = request.headers()[CONTENT_TYPE].to_str().unwrap();
    let body: Value = serde_json::from_slice(request.body()).unwrap();
    let outcome = |object: &Object| {
        let patched = patch::apply(object, content_type, &body, true);
        patched.map(|it| it.is_attached()).map_err(|(code, _)| code)
    };

    let mut attachment = Object::new("a", Value::Null);
    (attachment.metadata.uid, attachment.status) = ("uid".into(), json!({ "attached": false }));
    assert_eq!(outcome(&attachment), Ok(true));
    attachment.metadata.deletion_timestamp = Some(TIMESTAMP.into());
    assert_eq!(outcome(&attachment), Err(422));
}
