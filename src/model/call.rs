//! A Publish or an Unpublish, with all that the driver is sent.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    NodeId, VolumeHandle,
    volume::{Access, CsiVolume},
};

/// What the driver answers to a Publish, for the node to find the disk by.
pub(crate) type PublishContext = BTreeMap<String, String>;

#[derive(Clone)]
pub(crate) struct Call {
    pub verb: Verb,
    pub handle: VolumeHandle,
    /// Never empty: that would detach the disk from every node.
    pub node_id: NodeId,
    /// `None` for a volume that names no Secret.
    pub secrets: Option<Secrets>,
}

#[derive(Clone)]
pub(crate) enum Verb {
    Publish(Arc<CsiVolume>, Access),
    /// The volume is unknown once its PV has gone.
    Unpublish(Option<Arc<CsiVolume>>),
}

/// The content of a Secret. It has no `Debug`, so it cannot reach a log by mistake.
#[derive(Clone)]
pub(crate) struct Secrets(pub Arc<BTreeMap<String, String>>);

/// What a driver says that it can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Capabilities {
    pub publish: bool,
    pub read_only: bool,
    pub single_node_multi_writer: bool,
    /// ListVolumes tells where each volume is published.
    pub list_published: bool,
}

impl Call {
    pub fn volume(&self) -> Option<&CsiVolume> {
        match &self.verb {
            Verb::Publish(volume, _) => Some(volume),
            Verb::Unpublish(volume) => volume.as_deref(),
        }
    }

    pub fn is_multi_node(&self) -> bool {
        self.volume().is_some_and(CsiVolume::is_multi_node)
    }
}
