//! Compares the attachments with the driver's listing. A listing never detaches anything.

use std::collections::{BTreeMap, BTreeSet};

use super::{Finding, Progress, audit::Audit};
use crate::{
    informer::Cache,
    model::{Attachment, Name, NodeId, VolumeHandle, text, volume::listed_handle},
};

/// Of a node ID that a listing shows, for the log.
const MAX_NODE_ID: usize = 256;

/// The attachments that were attached before a listing began, and so should be in it.
pub(crate) struct Search {
    expected: BTreeMap<VolumeHandle, Vec<Expected>>,
    /// Those whose call has failed, though it may have taken effect.
    failing: BTreeMap<VolumeHandle, Vec<Failing>>,
    audit: Audit,
}

struct Failing {
    name: Name,
    node_id: NodeId,
    is_attach: bool,
    found: bool,
}

struct Expected {
    name: Name,
    uid: Name,
    node_id: NodeId,
    was_repairing: bool,
    found: bool,
    /// Another node ID on which the listing shows the disk.
    elsewhere: Option<String>,
}

/// An attached attachment that a listing does not bear out.
pub(crate) struct Discrepancy {
    pub name: Name,
    pub uid: Name,
    pub node_id: NodeId,
    /// Its repair was under way, and may have ended before the listing did.
    pub was_repairing: bool,
    pub remedy: Remedy,
}

pub(crate) enum Remedy {
    PublishAgain,
    /// This other machine has the single-node disk, and a repair would give it to a second.
    OnlyReport(String),
}

impl Search {
    /// `progress` gives that of an attachment with something left to do.
    pub fn new<'a>(cache: &Cache, progress: impl Fn(&Name) -> Option<&'a Progress>) -> Self {
        let mut search = Self {
            expected: BTreeMap::new(),
            failing: BTreeMap::new(),
            audit: Audit::new(cache),
        };
        let names = cache.attachments().names();
        for (handle, expected) in names.filter_map(|name| expect(cache, name, progress(name))) {
            search.expected.entry(handle).or_default().push(expected);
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
        let (mut is_in_use, mut is_expected) = (false, false);
        for expected in self.expected.get_mut(handle).into_iter().flatten() {
            is_in_use = true;
            if *expected.node_id == *node_id {
                (expected.found, is_expected) = (true, true);
            } else if expected.elsewhere.is_none() && !node_id.is_empty() {
                expected.elsewhere = Some(text::cut(node_id.into(), MAX_NODE_ID));
            }
        }
        if !is_expected {
            self.audit.saw(handle, node_id, is_in_use);
        }
    }

    /// After a whole listing: what it shows that no attachment asked for.
    pub fn audit(&self, cache: &Cache) -> BTreeSet<Finding> {
        let found = self.expected.iter().map(|(handle, all)| {
            let found = all.iter().filter(|it| it.found);
            (handle, found.map(|it| &it.node_id).collect())
        });
        self.audit.finish(cache, found)
    }

    /// After a whole listing: the attachments that it does not bear out.
    pub fn finish<'a>(
        self,
        cache: &Cache,
        progress: impl Fn(&Name) -> Option<&'a Progress>,
    ) -> Vec<Discrepancy> {
        let judge = |expected: Expected| {
            let attachment = cache.attachments().get(&expected.name)?;
            // Only a Publish that succeeds clears the error of a repair that failed.
            if expected.found && !attachment.has_attach_error {
                return None;
            }
            let (_, now) = expect(cache, &expected.name, progress(&expected.name))?;
            let may_share = cache
                .volume(attachment)
                .is_some_and(|it| it.is_multi_node());
            let remedy = match expected.elsewhere {
                Some(other_id) if !expected.found && !may_share => Remedy::OnlyReport(other_id),
                _ => Remedy::PublishAgain,
            };
            (now.uid == expected.uid && now.node_id == expected.node_id).then_some(Discrepancy {
                name: expected.name,
                uid: expected.uid,
                node_id: expected.node_id,
                was_repairing: expected.was_repairing,
                remedy,
            })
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
) -> Option<(VolumeHandle, Expected)> {
    let attachment = cache.attachments().get(name)?;
    // A repair that waits is looked for too, since the disk may turn up on another machine.
    let is_busy = progress.is_some_and(|progress| progress.repair.is_none());
    if !attachment.attached || attachment.terminating || is_busy {
        return None;
    }
    let (handle, node_id) = as_listed(cache, attachment)?;
    let expected = Expected {
        name: name.clone(),
        uid: attachment.uid.clone(),
        node_id,
        was_repairing: progress.is_some(),
        elsewhere: None,
        found: false,
    };
    Some((handle, expected))
}

pub(super) fn as_listed(cache: &Cache, attachment: &Attachment) -> Option<(VolumeHandle, NodeId)> {
    let node_id = cache.nodes().get(&attachment.node)?;
    let handle = listed_handle(cache.driver(), attachment.handle.as_ref()?, node_id).ok()?;
    Some((handle.into(), node_id.clone()))
}
