//! One call at a time for each volume. Only a multi-node volume may overlap, across node IDs.

use std::collections::{BTreeMap, BTreeSet};

use super::CallSpec;
use crate::model::{NodeId, VolumeHandle};

pub(super) struct Volumes<K> {
    busy: BTreeMap<VolumeHandle, Busy<K>>,
    may_overlap: bool,
}

struct Busy<K> {
    node_ids: BTreeSet<NodeId>,
    shared: bool,
    /// Two calls were in flight together since the volume was last free.
    overlapped: bool,
    set_aside: Vec<K>,
}

impl<K> Default for Volumes<K> {
    fn default() -> Self {
        Self {
            busy: BTreeMap::new(),
            may_overlap: true,
        }
    }
}

impl<K: Clone> Volumes<K> {
    /// Takes the volume for this call, or sets the key aside until another call ends.
    pub fn take(&mut self, key: &K, call: &CallSpec) -> bool {
        let fresh = || Busy {
            node_ids: BTreeSet::new(),
            shared: call.multi_node,
            overlapped: false,
            set_aside: Vec::new(),
        };
        let busy = self.busy.entry(call.handle.clone()).or_insert_with(fresh);
        if !busy.node_ids.is_empty() {
            if !(self.may_overlap && busy.shared && call.multi_node)
                || busy.node_ids.contains(&call.node_id)
            {
                busy.set_aside.push(key.clone());
                return false;
            }
            busy.overlapped = true;
        }
        busy.node_ids.insert(call.node_id.clone())
    }

    /// Gives the keys that were set aside.
    pub fn free(&mut self, call: &CallSpec) -> Vec<K> {
        let Some(busy) = self.busy.get_mut(&call.handle) else {
            return Vec::new();
        };
        busy.node_ids.remove(&call.node_id);
        let waiting = std::mem::take(&mut busy.set_aside);
        if busy.node_ids.is_empty() {
            self.busy.remove(&call.handle);
        }
        waiting
    }

    /// For an ABORTED: if our own overlap may have drawn it, says so and ends all overlapping.
    pub fn blame_overlap(&mut self, call: &CallSpec) -> bool {
        let overlapped = self
            .busy
            .get(&call.handle)
            .is_some_and(|busy| busy.overlapped);
        self.may_overlap &= !overlapped;
        overlapped
    }
}
