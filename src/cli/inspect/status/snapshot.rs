//! What `status` reads. A cluster in which nothing waits costs four lists.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;

use crate::cli::inspect::lease::Lease;
use crate::cli::inspect::objects::{Attachment, CsiDriver, Node, Pod, Pv, Pvc};
use crate::cli::inspect::output::object_name;
use crate::cli::inspect::reader::{Gap, Lookup, Reader};
use crate::model::wire::CsiNode;

/// Past this many namespaces, one list of the whole cluster is cheaper than one for each.
const MAX_NAMESPACES_LISTED: usize = 20;
const STARTING: &str = "status.phase=Pending";
const STARTED: &str = "status.phase!=Pending,status.phase!=Succeeded,status.phase!=Failed";

// The part of the cluster that was asked about.
#[derive(clap::Args, Default)]
pub(super) struct Scope {
    /// Only this pod
    #[arg(value_name = "pod/NAME", value_parser = pod_name)]
    pub pod: Option<String>,
    /// Only this namespace [default: all; with a pod, the context's]
    #[arg(short, long, value_name = "NAME", value_parser = object_name)]
    pub namespace: Option<String>,
    /// Only this CSI driver
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    pub driver: Option<String>,
    /// Only this node
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    pub node: Option<String>,
}

fn pod_name(target: &str) -> Result<String, &'static str> {
    match target.split_once('/') {
        Some(("pod" | "pods" | "po", name)) => object_name(name),
        _ => Err("expected pod/NAME, with the namespace in -n"),
    }
}

/// `None` stands for objects that were not read, which says nothing of whether they exist.
#[derive(Default)]
pub(super) struct Snapshot {
    pub now: Timestamp,
    pub attachments: Vec<Attachment>,
    pub leases: Option<Vec<Lease>>,
    pub drivers: Option<HashMap<String, CsiDriver>>,
    pub csi_nodes: Option<HashMap<String, CsiNode>>,
    pub nodes: Option<HashMap<String, Node>>,
    pub pvs: Option<HashMap<String, Pv>>,
    /// Those with a PVC that are starting, or that run in a namespace where something waits.
    pub pods: Vec<Pod>,
    /// By namespace, for each that was read; then by name.
    pub claims: HashMap<String, HashMap<String, Pvc>>,
    pub unread: Vec<Gap>,
}

impl Snapshot {
    pub async fn read(reader: &mut Reader, scope: &Scope) -> Result<Self> {
        // The Leases come right after the clock, so that a slow list cannot make them look old.
        let mut cluster = Self {
            now: reader.now().await?,
            leases: reader.attacher_leases().await,
            ..Self::default()
        };
        cluster.drivers = reader.by_name().await;
        cluster.pods = starting_pods(reader, scope).await?;
        let Some(attachments) = reader.list(None, "", |_| true).await else {
            let unread: Vec<String> = reader.take_gaps().iter().map(Gap::to_string).collect();
            let unread = unread.join("; ");
            bail!("nothing can be told without the VolumeAttachments: {unread}");
        };
        cluster.attachments = attachments;

        if let Some(node) = scope.node.as_ref().filter(|node| !cluster.names_node(node)) {
            let found = reader.get::<Node>(None, node).await;
            ensure!(!matches!(found, Lookup::Missing), "no node {node}");
        }
        if !cluster.pods.is_empty() || !cluster.attachments.iter().all(Attachment::is_settled) {
            cluster.pvs = reader.by_name().await;
            cluster.csi_nodes = reader.by_name().await;
            cluster.nodes = reader.by_name().await;
            cluster.read_namespaces(reader, scope).await;
        }
        cluster.unread = reader.take_gaps();
        Ok(cluster)
    }

    /// The PVCs, and the running pods that may hold their disks, wherever something waits.
    async fn read_namespaces(&mut self, reader: &mut Reader, scope: &Scope) {
        let unsettled = self.attachments.iter().filter(|va| !va.is_settled());
        let claims = unsettled.filter_map(|va| self.pv_of(va)?.claim.as_ref());
        let namespaces: BTreeSet<String> = claims
            .map(|claim| &claim.namespace)
            .chain(self.pods.iter().map(|pod| &pod.metadata.namespace))
            .filter(|name| scope.namespace.as_ref().is_none_or(|only| only == *name))
            .cloned()
            .collect();
        let lists: Vec<Option<&str>> = match namespaces.len() {
            ..=MAX_NAMESPACES_LISTED => namespaces.iter().map(|name| Some(name.as_str())).collect(),
            _ => vec![None],
        };
        for within in lists {
            let wanted = |pod: &Pod| {
                !pod.claims().is_empty() && namespaces.contains(&pod.metadata.namespace)
            };
            let started = reader.list(within, STARTED, wanted).await;
            self.pods.extend(started.unwrap_or_default());
            let wanted = |pvc: &Pvc| namespaces.contains(&pvc.metadata.namespace);
            let Some(claims) = reader.list(within, "", wanted).await else {
                continue;
            };
            for namespace in &namespaces {
                if within.is_none_or(|only| only == namespace) {
                    self.claims.insert(namespace.clone(), HashMap::new());
                }
            }
            for pvc in claims {
                let namespace = self.claims.entry(pvc.metadata.namespace.clone());
                namespace
                    .or_default()
                    .insert(pvc.metadata.name.clone(), pvc);
            }
        }
    }

    fn names_node(&self, node: &str) -> bool {
        self.attachments.iter().any(|va| &*va.node == node)
            || (self.pods.iter()).any(|pod| pod.spec.node_name.as_deref() == Some(node))
    }

    /// `None` if the nodes were not read, and `Some(None)` if this one does not exist.
    pub fn node(&self, name: &str) -> Option<Option<&Node>> {
        Some(self.nodes.as_ref()?.get(name))
    }

    pub fn node_id(&self, attachment: &Attachment) -> Option<&str> {
        let node = self.csi_nodes.as_ref()?.get(&*attachment.node)?;
        node.node_id(&attachment.driver)
    }

    pub fn pv_of(&self, attachment: &Attachment) -> Option<&Pv> {
        self.pvs.as_ref()?.get(&**attachment.pv_name()?)
    }

    /// Kubernetes attaches unless a CSIDriver says otherwise.
    pub fn needs_attach(&self, driver: &str) -> bool {
        match &self.drivers {
            Some(drivers) => drivers.get(driver).is_none_or(CsiDriver::needs_attach),
            None => self.attachments.iter().any(|va| va.driver == driver),
        }
    }
}

async fn starting_pods(reader: &mut Reader, scope: &Scope) -> Result<Vec<Pod>> {
    let namespace = scope.namespace.as_deref();
    if let Some(name) = &scope.pod {
        match reader.get::<Pod>(namespace, name).await {
            Lookup::Found(pod) if !pod.is_starting() => return Ok(Vec::new()),
            Lookup::Missing => bail!(
                "no pod {name} in namespace {}: give its namespace in -n",
                namespace.unwrap_or_default()
            ),
            Lookup::Found(_) | Lookup::Unread => {}
        }
    }
    // Other starting pods are kept beside a named one, since one of them may hold its disk.
    let wanted = |pod: &Pod| {
        !pod.claims().is_empty() && (pod.spec.node_name.is_some() || scope.pod.is_some())
    };
    let pods = reader.list(namespace, STARTING, wanted).await;
    Ok(pods.unwrap_or_default())
}
