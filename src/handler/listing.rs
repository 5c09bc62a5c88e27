//! Compares the attachments with the driver's listing. A listing never detaches anything.

use std::collections::BTreeMap;

use super::Progress;
use crate::{
    informer::Cache,
    model::{Attachment, Name, NodeId, VolumeHandle, text, volume::listed_handle},
};

/// Of a node ID that a listing shows, for the log.
const MAX_NODE_ID: usize = 256;

/// The attachments that were attached before a listing began, and so should be in it.
#[derive(Default)]
pub(crate) struct Search {
    expected: BTreeMap<VolumeHandle, Vec<Finding>>,
    /// Those whose call has failed, though it may have taken effect.
    failing: BTreeMap<VolumeHandle, Vec<Failing>>,
}

struct Failing {
    name: Name,
    node_id: NodeId,
    is_attach: bool,
    found: bool,
}

/// What a listing shows of one attachment.
pub(crate) struct Finding {
    pub name: Name,
    pub uid: Name,
    pub node_id: NodeId,
    /// Its repair was under way, and may have ended before the listing did.
    pub was_repairing: bool,
    /// Another machine that has this single-node disk. A repair would give the disk to a second.
    pub elsewhere: Option<String>,
    found: bool,
}

impl Search {
    /// `progress` gives that of an attachment with something left to do.
    pub fn new<'a>(cache: &Cache, progress: impl Fn(&Name) -> Option<&'a Progress>) -> Self {
        let mut search = Self::default();
        let names = cache.attachments().names();
        for (handle, finding) in names.filter_map(|name| expect(cache, name, progress(name))) {
            search.expected.entry(handle).or_default().push(finding);
        }
        search
    }

    /// Also looks for an attach or a detach that backs off.
    pub fn add_failing(&mut self, cache: &Cache, name: &Name) {
        let attachment = cache.attachments().get(name);
        if let Some(attachment) = attachment.filter(|it| it.terminating || !it.attached)
            && let Some((handle, node_id)) = as_listed(cache, attachment)
        {
            self.failing.entry(handle).or_default().push(Failing {
                name: name.clone(),
                node_id,
                is_attach: !attachment.terminating,
                found: false,
            });
        }
    }

    /// After a whole listing: the failing ones that it shows as done. Only a call can confirm that.
    pub fn take_done(&mut self) -> Vec<Name> {
        let failing = std::mem::take(&mut self.failing).into_values().flatten();
        failing
            .filter(|it| it.found == it.is_attach)
            .map(|it| it.name)
            .collect()
    }

    /// The listing shows this disk on this machine.
    pub fn saw(&mut self, handle: &str, node_id: &str) {
        for failing in self.failing.get_mut(handle).into_iter().flatten() {
            failing.found |= *failing.node_id == *node_id;
        }
        for finding in self.expected.get_mut(handle).into_iter().flatten() {
            if *finding.node_id == *node_id {
                finding.found = true;
            } else if finding.elsewhere.is_none() && !node_id.is_empty() {
                finding.elsewhere = Some(text::cut(node_id.into(), MAX_NODE_ID));
            }
        }
    }

    /// After a whole listing: the attachments that need a repair, unless they are `elsewhere`.
    pub fn finish<'a>(
        self,
        cache: &Cache,
        progress: impl Fn(&Name) -> Option<&'a Progress>,
    ) -> Vec<Finding> {
        let judge = |mut finding: Finding| {
            let attachment = cache.attachments().get(&finding.name)?;
            // Only a Publish that succeeds clears the error of a repair that failed.
            if finding.found && !attachment.has_attach_error {
                return None;
            }
            let (_, now) = expect(cache, &finding.name, progress(&finding.name))?;
            let may_share = cache
                .volume(attachment)
                .is_some_and(|it| it.is_multi_node());
            finding.elsewhere.take_if(|_| finding.found || may_share);
            (now.uid == finding.uid && now.node_id == finding.node_id).then_some(finding)
        };
        self.expected
            .into_values()
            .flatten()
            .filter_map(judge)
            .collect()
    }
}

/// Gives the handle as the driver lists it. An attachment for which that is unknown is skipped.
fn expect(
    cache: &Cache,
    name: &Name,
    progress: Option<&Progress>,
) -> Option<(VolumeHandle, Finding)> {
    let attachment = cache.attachments().get(name)?;
    // A repair that waits is looked for too, since the disk may turn up on another machine.
    let is_busy = progress.is_some_and(|progress| progress.repair.is_none());
    if !attachment.attached || attachment.terminating || is_busy {
        return None;
    }
    let (handle, node_id) = as_listed(cache, attachment)?;
    let finding = Finding {
        name: name.clone(),
        uid: attachment.uid.clone(),
        node_id,
        was_repairing: progress.is_some(),
        elsewhere: None,
        found: false,
    };
    Some((handle, finding))
}

fn as_listed(cache: &Cache, attachment: &Attachment) -> Option<(VolumeHandle, NodeId)> {
    let node_id = cache.nodes().get(&attachment.node)?;
    let handle = listed_handle(cache.driver(), attachment.handle.as_ref()?, node_id).ok()?;
    Some((handle.into(), node_id.clone()))
}
