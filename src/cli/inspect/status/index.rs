//! The snapshot, looked up by what links its objects. Several PVs may name one disk.

use std::collections::{HashMap, HashSet};

use super::snapshot::Snapshot;
use crate::cli::inspect::listed::all;
use crate::cli::inspect::objects::{Attachment, Event, Object, Pod, Pv, key};
use crate::cli::inspect::output::Kubectl;

/// The ways to name a disk. Its PV may be gone or unread, so each object is filed under both.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Disk<'a> {
    Pv(&'a str),
    /// A driver and its handle.
    Handle((&'a str, &'a str)),
}

pub(super) struct Index<'a> {
    pub cluster: &'a Snapshot,
    pub kubectl: &'a Kubectl,
    /// By the key of its PVC.
    pvs: HashMap<String, &'a str>,
    attachments: HashMap<Disk<'a>, Vec<&'a Attachment>>,
    /// These two are by disk and node.
    placed: HashMap<(Disk<'a>, &'a str), &'a Attachment>,
    users: HashMap<(Disk<'a>, &'a str), &'a Pod>,
    /// The nodes that are ready, by driver and node ID.
    nodes: HashMap<(&'a str, &'a str), Vec<&'a str>>,
    /// The drivers that any node has.
    drivers: HashSet<&'a str>,
    /// By the `uid` of their object.
    events: HashMap<&'a str, Vec<&'a Event>>,
}

impl<'a> Index<'a> {
    pub fn new(cluster: &'a Snapshot, kubectl: &'a Kubectl) -> Self {
        let mut index = Self {
            cluster,
            kubectl,
            pvs: HashMap::new(),
            attachments: HashMap::new(),
            placed: HashMap::new(),
            users: HashMap::new(),
            nodes: HashMap::new(),
            drivers: HashSet::new(),
            events: HashMap::new(),
        };
        // A pod keeps its disk after its PVC was deleted by force. Where there is one, it decides.
        index.pvs.extend(all(&cluster.pvs).filter_map(|pv| {
            let claim = pv.claim.as_ref()?;
            Some((key(&claim.namespace, &claim.name), &*pv.metadata.name))
        }));
        let bound = all(&cluster.claims).filter_map(|pvc| Some((pvc.key(), pvc.volume()?)));
        index.pvs.extend(bound);
        for attachment in all(&cluster.attachments) {
            for disk in disks_of(cluster, attachment) {
                index.attachments.entry(disk).or_default().push(attachment);
                index.placed.insert((disk, &attachment.node), attachment);
            }
        }
        for pod in all(&cluster.pods) {
            let Some(node) = &pod.spec.node_name else {
                continue;
            };
            for pv in index.pvs_of(pod) {
                index
                    .users
                    .extend(disks(cluster, pv).map(|disk| ((disk, &**node), pod)));
            }
        }
        for node in all(&cluster.csi_nodes) {
            let name = &*node.metadata.name;
            let is_ready = cluster.node(name).flatten().is_some_and(|it| it.is_ready());
            index
                .drivers
                .extend(node.spec.drivers.iter().map(|it| &*it.name));
            for driver in node.spec.drivers.iter().filter(|_| is_ready) {
                let key = (&*driver.name, &*driver.node_id);
                index.nodes.entry(key).or_default().push(name);
            }
        }
        for event in all(&cluster.events) {
            let uid = &event.involved_object.uid;
            index.events.entry(uid).or_default().push(event);
        }
        index
    }

    pub fn pv_of(&self, pod: &Pod, claim: &str) -> Option<&'a str> {
        self.pvs.get(&key(&pod.metadata.namespace, claim)).copied()
    }

    pub fn pvs_of(&self, pod: &Pod) -> Vec<&'a str> {
        Vec::from_iter(pod.claims().iter().filter_map(|it| self.pv_of(pod, it)))
    }

    /// Those of this PV, and of any other with its disk. Some come twice.
    pub fn attachments_of(&self, pv: &'a str) -> impl Iterator<Item = &'a Attachment> {
        let all = disks(self.cluster, pv).filter_map(|disk| self.attachments.get(&disk));
        all.flatten().copied()
    }

    pub fn attachment_on(&self, pv: &'a str, node: &'a str) -> Option<&'a Attachment> {
        // A PV may have been made anew for another driver.
        let driver = self.cluster.pv(pv).and_then(|pv| pv.driver.as_ref());
        let mut there = disks(self.cluster, pv).filter_map(|disk| self.placed.get(&(disk, node)));
        there
            .find(|va| driver.is_none_or(|it| *it == va.driver))
            .copied()
    }

    pub fn pod_using(&self, attachment: &'a Attachment) -> Option<&'a Pod> {
        let mut disks = disks_of(self.cluster, attachment);
        disks.find_map(|disk| self.users.get(&(disk, &*attachment.node)).copied())
    }

    pub fn ready_nodes_with(&self, driver: &'a str, id: &'a str) -> &[&'a str] {
        self.nodes.get(&(driver, id)).map_or(&[], Vec::as_slice)
    }

    pub fn is_registered(&self, driver: &str) -> bool {
        self.drivers.contains(driver)
    }

    pub fn events_of(&self, uid: &'a str) -> impl Iterator<Item = &'a Event> {
        self.events.get(uid).into_iter().flatten().copied()
    }
}

fn disks<'a>(cluster: &'a Snapshot, pv: &'a str) -> impl Iterator<Item = Disk<'a>> {
    let handle = cluster.pv(pv).and_then(Pv::disk).map(Disk::Handle);
    [Disk::Pv(pv)].into_iter().chain(handle)
}

fn disks_of<'a>(
    cluster: &'a Snapshot,
    attachment: &'a Attachment,
) -> impl Iterator<Item = Disk<'a>> {
    let handle = attachment.handle(cluster.pv_of(attachment));
    let handle = handle.map(|handle| Disk::Handle((&attachment.driver, handle)));
    attachment
        .pv_name()
        .map(|pv| Disk::Pv(pv))
        .into_iter()
        .chain(handle)
}
