//! One call at a time for each volume. Only a multi-node volume may overlap, across node IDs.

use std::collections::{BTreeMap, BTreeSet};

use super::{CallSpec, admission::Overlap};
use crate::model::{NodeId, VolumeHandle};

pub(super) struct Volumes<K> {
    busy: BTreeMap<VolumeHandle, Busy<K>>,
    /// Of multi-node volumes only.
    pub overlap: Overlap<VolumeHandle>,
}

struct Busy<K> {
    node_ids: BTreeSet<NodeId>,
    shared: bool,
    set_aside: Vec<K>,
}

impl<K> Default for Volumes<K> {
    fn default() -> Self {
        Self {
            busy: BTreeMap::new(),
            overlap: Overlap::default(),
        }
    }
}

impl<K: Clone> Volumes<K> {
    /// Takes the volume for this call and gives the number of its calls, or sets the key aside
    /// until another call ends.
    pub fn take(&mut self, key: &K, call: &CallSpec) -> Option<usize> {
        let fresh = || Busy {
            node_ids: BTreeSet::new(),
            shared: call.multi_node,
            set_aside: Vec::new(),
        };
        let busy = self.busy.entry(call.handle.clone()).or_insert_with(fresh);
        let may_join = busy.shared
            && call.multi_node
            && !busy.node_ids.contains(&call.node_id)
            && self.overlap.has_room(&call.handle);
        if !busy.node_ids.is_empty() && !may_join {
            busy.set_aside.push(key.clone());
            return None;
        }
        busy.node_ids.insert(call.node_id.clone());
        if call.multi_node {
            self.overlap.enter(&call.handle);
        }
        Some(busy.node_ids.len())
    }

    /// Gives the keys that were set aside.
    pub fn free(&mut self, call: &CallSpec) -> Vec<K> {
        let Some(busy) = self.busy.get_mut(&call.handle) else {
            return Vec::new();
        };
        busy.node_ids.remove(&call.node_id);
        if call.multi_node {
            self.overlap.leave(&call.handle);
        }
        let waiting = std::mem::take(&mut busy.set_aside);
        if busy.node_ids.is_empty() {
            self.busy.remove(&call.handle);
        }
        waiting
    }
}
