//! The objects that `status` and `check` read, with only the fields that they use.

mod node;
mod pod;
mod storage;

use jiff::Timestamp;
use serde::Deserialize;

pub(super) use self::node::Node;
pub(super) use self::pod::{Event, Pod};
pub(super) use self::storage::{Attachment, CsiDriver, Pv, Pvc, attaching_drivers};
use super::lease::Lease;
use crate::apiserver::paths::{COORDINATION, CORE};
use crate::apiserver::watch::Versioned;
use crate::model::names::LEASE_PREFIX;
use crate::model::wire::{self, CsiNode, Meta};

const STORAGE: &str = "/apis/storage.k8s.io/v1";

pub(super) trait Object: Versioned {
    const API: &str;
    const RESOURCE: &str;
    /// A field selector, which spares the server sending what is of no use.
    const FIELDS: &str = "";

    /// Its name, after its namespace and a slash if it has one.
    fn key(&self) -> String;

    /// Whether a list keeps it.
    fn is_wanted(&self) -> bool {
        true
    }
}

pub(super) fn key(namespace: &str, name: &str) -> String {
    match namespace {
        "" => name.to_owned(),
        _ => format!("{namespace}/{name}"),
    }
}

macro_rules! objects {
    ($($kind:ty: $api:ident, $resource:literal { $($more:item)* })*) => {$(
        impl Object for $kind {
            const API: &str = $api;
            const RESOURCE: &str = $resource;

            fn key(&self) -> String {
                key(&self.metadata.namespace, &self.metadata.name)
            }

            $($more)*
        }

        impl Versioned for $kind {
            fn version(&self) -> &str {
                &self.metadata.resource_version
            }
        }
    )*};
}

objects! {
    Attachment: STORAGE, "volumeattachments" {}
    CsiDriver: STORAGE, "csidrivers" {}
    Event: CORE, "events" {}
    Lease: COORDINATION, "leases" {
        // That namespace has a Lease for every node.
        const FIELDS: &str = "metadata.namespace!=kube-node-lease";

        fn is_wanted(&self) -> bool {
            self.metadata.name.starts_with(LEASE_PREFIX)
        }
    }
    Namespace: CORE, "namespaces" {}
    Node: CORE, "nodes" {}
    Pod: CORE, "pods" {
        const FIELDS: &str = "status.phase!=Succeeded,status.phase!=Failed";

        fn is_wanted(&self) -> bool {
            !self.claims().is_empty()
        }
    }
    Pv: CORE, "persistentvolumes" {}
    Pvc: CORE, "persistentvolumeclaims" {}
    Secret: CORE, "secrets" {}
    ServiceAccount: CORE, "serviceaccounts" {}
}

impl Object for CsiNode {
    const API: &str = STORAGE;
    const RESOURCE: &str = "csinodes";

    fn key(&self) -> String {
        self.metadata.name.clone()
    }
}

/// Metadata without labels and annotations, which would be most of a large cluster's memory.
#[derive(Default, Deserialize)]
#[serde(from = "Meta")]
pub(super) struct Head {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    resource_version: String,
    pub created: Timestamp,
    /// For a pod, this is the end of its grace period.
    pub deleted: Option<Timestamp>,
}

impl Head {
    fn of(meta: &Meta) -> Self {
        Self {
            name: meta.name.clone(),
            namespace: meta.namespace.clone(),
            uid: meta.uid.clone(),
            resource_version: meta.resource_version.clone(),
            created: meta.created(),
            deleted: wire::time(meta.deletion_timestamp.as_deref()),
        }
    }
}

impl From<Meta> for Head {
    fn from(meta: Meta) -> Self {
        Self::of(&meta)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    last_transition_time: Option<Timestamp>,
    last_heartbeat_time: Option<Timestamp>,
}

fn holding<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions
        .iter()
        .find(|condition| condition.r#type == kind && condition.status == "True")
}

#[derive(Deserialize)]
pub(super) struct Namespace {
    metadata: Head,
}

#[derive(Deserialize)]
pub(super) struct Secret {
    metadata: Head,
}

#[derive(Deserialize)]
pub(super) struct ServiceAccount {
    metadata: Head,
}
