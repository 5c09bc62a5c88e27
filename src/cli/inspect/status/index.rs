//! The snapshot, looked up by what links its objects.

use std::collections::HashMap;

use super::snapshot::Snapshot;
use crate::cli::inspect::objects::{Attachment, Pod, Pv};
use crate::cli::inspect::output::Kubectl;

pub(super) struct Index<'a> {
    pub cluster: &'a Snapshot,
    pub kubectl: &'a Kubectl,
    by_pv: HashMap<&'a str, Vec<&'a Attachment>>,
    by_claim: HashMap<(&'a str, String), Vec<&'a Pod>>,
}

impl<'a> Index<'a> {
    pub fn new(cluster: &'a Snapshot, kubectl: &'a Kubectl) -> Self {
        let mut index = Self {
            cluster,
            kubectl,
            by_pv: HashMap::new(),
            by_claim: HashMap::new(),
        };
        for attachment in &cluster.attachments {
            if let Some(pv) = attachment.pv_name() {
                index.by_pv.entry(pv).or_default().push(attachment);
            }
        }
        for pod in &cluster.pods {
            for claim in pod.claims() {
                let key = (&*pod.metadata.namespace, claim);
                index.by_claim.entry(key).or_default().push(pod);
            }
        }
        index
    }

    pub fn attachments_of(&self, pv: &str) -> impl Iterator<Item = &'a Attachment> {
        self.by_pv.get(pv).into_iter().flatten().copied()
    }

    pub fn pod_using(&self, pv: &Pv, node: &str) -> Option<&'a Pod> {
        let claim = pv.claim.as_ref()?;
        let pods = self.by_claim.get(&(&claim.namespace, claim.name.clone()))?;
        (pods.iter().copied()).find(|pod| pod.spec.node_name.as_deref() == Some(node))
    }
}
