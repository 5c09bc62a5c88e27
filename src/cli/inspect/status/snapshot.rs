//! What `status` reads, and how `--watch` keeps that up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;

use super::drivers::{LeaseState, leadership};
use super::scope::Scope;
use crate::cli::inspect::check::denied_status;
use crate::cli::inspect::lease::Lease;
use crate::cli::inspect::listed::{Listed, all};
use crate::cli::inspect::objects::{Attachment, CsiDriver, Event, Node, Object, Pod, Pv, Pvc};
use crate::cli::inspect::reader::{Gap, Reader};
use crate::model::wire::CsiNode;

/// An attach that has been silent for this many seconds is worth a question about the permissions.
const SILENT: i64 = 5;

/// `None` stands for objects that were not read, which says nothing of whether they exist.
#[derive(Default)]
pub(super) struct Snapshot {
    pub now: Timestamp,
    pub attachments: Option<Listed<Attachment>>,
    pub leases: Option<Listed<Lease>>,
    pub drivers: Option<Listed<CsiDriver>>,
    pub csi_nodes: Option<Listed<CsiNode>>,
    pub nodes: Option<Listed<Node>>,
    pub pvs: Option<Listed<Pv>>,
    /// The only one whose pods and PVCs were read, if not all were.
    pub namespace: Option<String>,
    pub pods: Option<Listed<Pod>>,
    pub claims: Option<Listed<Pvc>>,
    /// The pods that `-l` selects, if it was given.
    pub selected: Option<Listed<Pod>>,
    /// The attacher's repairs or, without the attachments, the pods' failed attaches.
    pub events: Option<Listed<Event>>,
    /// By driver: its leader's account, if that may not write a status.
    pub denied: BTreeMap<String, String>,
    pub mistake: Option<String>,
    pub unread: Vec<Gap>,
}

impl Snapshot {
    /// `home` is the context's namespace, for a user who may not read the pods of all.
    pub async fn read(reader: &Reader, scope: &Scope, home: &str) -> Result<Self> {
        let (mut cluster, mut namespace) = (Self::default(), scope.namespace.as_deref());
        cluster.read_leaders(reader).await?;
        (
            cluster.pods,
            cluster.claims,
            cluster.pvs,
            cluster.csi_nodes,
            cluster.nodes,
        ) = tokio::join!(
            reader.list(namespace),
            reader.list(namespace),
            reader.list(None),
            reader.list(None),
            reader.list(None),
        );
        if cluster.pods.is_none() && namespace.is_none() {
            namespace = Some(home);
            cluster.pods = reader.list(namespace).await;
            cluster.claims = reader.list(namespace).await;
        }
        cluster.namespace = namespace.map(str::to_owned);
        // After the pods and the nodes, so that a detach that has just begun is not taken for a leak.
        cluster.attachments = reader.list(None).await;
        let events = |namespace, reason| reader.select(namespace, ("fieldSelector", reason));
        cluster.events = match cluster.attachments {
            Some(_) => {
                reader
                    .quietly(events(Some("default"), "reason=DriftRepaired"))
                    .await
            }
            None => events(namespace, "reason=FailedAttachVolume").await,
        };
        cluster.unread.extend(reader.take_gaps());
        let told = |gaps: &[Gap]| Vec::from_iter(gaps.iter().map(Gap::to_string)).join("; ");
        ensure!(
            cluster.attachments.is_some() || cluster.pods.is_some(),
            "nothing can be told without the VolumeAttachments or the pods: {}",
            told(&cluster.unread)
        );
        if let Some(selector) = &scope.selector {
            cluster.selected = reader.select(namespace, ("labelSelector", selector)).await;
            ensure!(cluster.selected.is_some(), "{}", told(&reader.take_gaps()));
        }
        cluster.ask_about(reader, scope).await;
        Ok(cluster)
    }

    /// Follows the changes for this long. Only the few Leases and CSIDrivers are listed again.
    pub async fn keep_up(&mut self, reader: &Reader, scope: &Scope, time: Duration) -> Result<()> {
        let follow = async {
            tokio::try_join!(
                reader.keep_up(&mut self.attachments),
                reader.keep_up(&mut self.csi_nodes),
                reader.keep_up(&mut self.nodes),
                reader.keep_up(&mut self.pvs),
                reader.keep_up(&mut self.pods),
                reader.keep_up(&mut self.claims),
                reader.keep_up(&mut self.selected),
                reader.keep_up(&mut self.events),
            )
        };
        if let Ok(Err(behind)) = tokio::time::timeout(time, follow).await {
            return Err(behind);
        }
        self.read_leaders(reader).await?;
        self.ask_about(reader, scope).await;
        Ok(())
    }

    /// The Leases come right after the clock, so that a slow list cannot make them look old.
    async fn read_leaders(&mut self, reader: &Reader) -> Result<()> {
        self.now = reader.now().await?;
        (self.leases, self.drivers) = tokio::join!(reader.list(None), reader.list(None));
        let is_old = |gap: &Gap| [Lease::RESOURCE, CsiDriver::RESOURCE].contains(&gap.resource);
        self.unread.retain(|gap| !is_old(gap));
        self.unread.extend(reader.take_gaps());
        Ok(())
    }

    /// What no list shows: a mistyped name, and a leader that cannot report what it has done.
    async fn ask_about(&mut self, reader: &Reader, scope: &Scope) {
        self.unread.sort_by_key(|gap| gap.resource);
        self.mistake = scope.mistake(reader).await;
        let silent = all(&self.attachments).filter(|va| {
            let has_error = va.has_attach_error || va.has_detach_error;
            let is_open = va.has_finalizer && !va.is_settled() && !has_error;
            is_open && va.asked_at + SILENT <= self.now.as_second()
        });
        self.denied.clear();
        for driver in BTreeSet::from_iter(silent.map(|va| &va.driver)) {
            if let Some(lease) = leadership(self, driver).filter(|it| it.state == LeaseState::Fresh)
                && let Some(holder) = &lease.holder
                && let Some(account) = denied_status(reader, &lease.namespace, holder).await
            {
                self.denied.insert(driver.clone(), account);
            }
        }
    }

    /// `None` if the nodes were not read, and `Some(None)` if this one does not exist.
    pub fn node(&self, name: &str) -> Option<Option<&Node>> {
        Some(self.nodes.as_ref()?.get(name))
    }

    pub fn node_id(&self, attachment: &Attachment) -> Option<&str> {
        let node = self.csi_nodes.as_ref()?.get(&*attachment.node)?;
        node.node_id(&attachment.driver)
    }

    pub fn pv(&self, name: &str) -> Option<&Pv> {
        self.pvs.as_ref()?.get(name)
    }

    pub fn pv_of(&self, attachment: &Attachment) -> Option<&Pv> {
        self.pv(attachment.pv_name()?)
    }

    /// Whether every pod was read that can use this PV or, with `None`, any.
    pub fn has_pods_of(&self, pv: Option<&Pv>) -> bool {
        let wanted = pv.and_then(|pv| Some(&pv.claim.as_ref()?.namespace));
        let is_in_view = self.namespace.is_none() || self.namespace.as_ref() == wanted;
        is_in_view && self.pods.is_some() && self.claims.is_some()
    }

    /// Kubernetes attaches unless a CSIDriver says otherwise.
    pub fn needs_attach(&self, driver: &str) -> bool {
        match &self.drivers {
            Some(drivers) => drivers.get(driver).is_none_or(CsiDriver::needs_attach),
            None => all(&self.attachments).any(|va| va.driver == driver),
        }
    }
}
