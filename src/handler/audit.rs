//! Reads a listing the other way: which disks are attached that should not be? Nothing acts on this.

use std::collections::{BTreeMap, BTreeSet};

use super::listing::as_listed;
use crate::{
    informer::Cache,
    model::{Attachment, Name, NodeId, VolumeHandle, text, volume::listed_handle},
};

/// The entries of one listing that are kept for a closer look.
const MAX_UNEXPECTED: usize = 1024;
/// Of a handle that only the listing knows.
const MAX_HANDLE: usize = 256;

/// The gravest comes first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::VariantArray, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Fault {
    /// A single-node disk is on more than one machine.
    TwoNodes,
    /// One of the cluster's disks is on a node for which it has no attachment.
    NoAttachment,
    /// The same for a disk that the cluster knows nothing of, such as a node's boot disk.
    NoPv,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Finding {
    pub fault: Fault,
    pub handle: VolumeHandle,
    pub nodes: Vec<Name>,
    pub pv: Option<Name>,
    /// Those that should have the disk to themselves.
    pub attachments: Vec<Name>,
}

pub(super) struct Audit {
    /// A back end may serve other clusters too, so only these machines count.
    nodes: BTreeMap<NodeId, Name>,
    pvs: BTreeMap<VolumeHandle, Name>,
    /// Sorted, so that a listing that is too long leaves the same ones each time. The flag is set
    /// for an unknown disk, so that those are the first to go.
    unexpected: BTreeSet<(bool, VolumeHandle, NodeId)>,
}

impl Audit {
    pub fn new(cache: &Cache) -> Self {
        let node = |name: &Name| Some((cache.nodes().get(name)?.clone(), name.clone()));
        let any_node = cache
            .nodes()
            .names()
            .find_map(|name| cache.nodes().get(name));
        let pv = |name: &Name| {
            let volume = cache.pvs().get(name)?.volume.as_ref().ok()?;
            // A migrated GCE disk is listed under its project, which any node's ID tells.
            let listed = listed_handle(cache.driver(), &volume.handle, any_node?).ok()?;
            let is_same = *listed == *volume.handle;
            Some((
                if is_same {
                    volume.handle.clone()
                } else {
                    listed.into()
                },
                name.clone(),
            ))
        };
        Self {
            nodes: cache.nodes().names().filter_map(node).collect(),
            pvs: cache.pvs().names().filter_map(pv).collect(),
            unexpected: BTreeSet::new(),
        }
    }

    /// No settled attachment has this disk on this machine. `is_in_use` if one has it on another.
    pub fn saw(&mut self, handle: &str, node_id: &str, is_in_use: bool) {
        let Some((node_id, _)) = self.nodes.get_key_value(node_id) else {
            return;
        };
        let is_unknown = !is_in_use && !self.pvs.contains_key(handle);
        let limit = if is_unknown { MAX_HANDLE } else { usize::MAX };
        let handle = text::cut(handle.into(), limit).into();
        self.unexpected
            .insert((is_unknown, handle, node_id.clone()));
        if self.unexpected.len() > MAX_UNEXPECTED {
            self.unexpected.pop_last();
        }
    }

    /// `expected` are the listing's other entries, by disk.
    pub fn finish<'a>(
        &'a self,
        cache: &Cache,
        expected: impl Iterator<Item = (&'a VolumeHandle, Vec<&'a NodeId>)>,
    ) -> BTreeSet<Finding> {
        let mut disks = BTreeMap::<&VolumeHandle, Disk>::new();
        for (_, handle, node_id) in &self.unexpected {
            disks.entry(handle).or_default().listed_on.insert(node_id);
        }
        for (handle, ids) in expected {
            if ids.len() > 1 || disks.contains_key(handle) {
                disks.entry(handle).or_default().listed_on.extend(ids);
            }
        }
        // As they are now, so that one that came during the listing counts.
        for name in cache.attachments().names() {
            if let Some(attachment) = cache.attachments().get(name)
                && let listed = as_listed(cache, attachment).map(|(handle, _)| handle)
                && let Some(handle) = listed.as_ref().or(attachment.handle.as_ref())
                && let Some(disk) = disks.get_mut(handle)
            {
                disk.attachments.push((name, attachment));
            }
        }
        let judge = |(handle, disk)| self.judge(cache, handle, &disk);
        disks.into_iter().flat_map(judge).collect()
    }

    fn judge(&self, cache: &Cache, handle: &VolumeHandle, disk: &Disk) -> Vec<Finding> {
        let attachments = || disk.attachments.iter().map(|(_, attachment)| *attachment);
        let pv = attachments().find_map(Attachment::pv_name);
        let pv = self.pvs.get(handle).or(pv);
        let finding = |fault, ids: &[&NodeId], attachments| Finding {
            fault,
            handle: handle.clone(),
            nodes: Vec::from_iter(ids.iter().filter_map(|id| self.nodes.get(*id)).cloned()),
            pv: pv.cloned(),
            attachments,
        };
        let of_pv = pv.and_then(|name| cache.pvs().get(name)?.volume.as_ref().ok());
        let volumes = attachments().filter_map(|it| cache.volume(it)).chain(of_pv);
        // `None` for a disk that the cluster knows nothing of.
        let may_share = volumes.map(|volume| volume.is_multi_node()).max();
        let listed_on = Vec::from_iter(disk.listed_on.iter().copied());
        if listed_on.len() > 1 && may_share == Some(false) {
            let names = disk.attachments.iter().map(|(name, _)| (*name).clone());
            return vec![finding(Fault::TwoNodes, &listed_on, names.collect())];
        }
        let asked_for: BTreeSet<&NodeId> = attachments()
            .flat_map(|it| it.recorded_ids().chain(cache.nodes().get(&it.node)))
            .collect();
        let fault = pv.map_or(Fault::NoPv, |_| Fault::NoAttachment);
        let strays = listed_on.into_iter().filter(|id| !asked_for.contains(id));
        strays.map(|id| finding(fault, &[id], Vec::new())).collect()
    }
}

#[derive(Default)]
struct Disk<'a> {
    listed_on: BTreeSet<&'a NodeId>,
    attachments: Vec<(&'a Name, &'a Attachment)>,
}
