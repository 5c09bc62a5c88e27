//! The checks of each Publish and Unpublish, as it starts.

use std::sync::Arc;

use super::{Excuse, Sender, knowledge::Knowledge};
use crate::simulation::{
    backups::is_theirs,
    driver::Call,
    object::{Kind, NODE_ID, Object, Place},
    world::World,
};

impl World {
    /// Also finds the attachments that the call may be for.
    pub fn check_call(&mut self, call: &mut Call) {
        let (sender, place) = (self.sender(call.process), &call.place);
        if is_theirs(place) {
            return self.fail(format!("rule 12: a call for {place}, of another cluster"));
        }
        self.rule_6_nothing_starts_past_the_renew_deadline(call.process, "a call");
        self.rule_13_all_is_listed_again_after_a_restore(&sender, "a call");
        self.rule_14_a_call_has_its_handle_node_id_and_secret(call);
        if self.failure.is_some() {
            return;
        }
        self.one_call_at_a_time_for_a_volume(call);
        if call.is_publish {
            call.owners = self.rule_1_no_publish_before_both_finalizers(&sender, place);
            self.rule_11_a_repair_follows_a_listing_that_shows_no_other_machine(&sender, call);
            self.a_single_node_disk_waits_for_its_old_node(call);
            self.a_failed_status_write_costs_no_second_call(call);
            self.note_publish(call);
        } else {
            call.owners = self.rule_8_only_a_deleted_attachment_is_detached(&sender, place);
            self.rule_10_a_disk_in_use_is_never_taken(&sender, place);
        }
    }

    /// The attachment must also have the place on record, and the Go sidecar's annotation.
    fn rule_1_no_publish_before_both_finalizers(
        &mut self,
        sender: &Sender,
        place: &Place,
    ) -> Vec<u64> {
        let owners_by = |knew: Knowledge| {
            let unseen = |kind| self.ledger.unseen_removals(kind, knew);
            let is_held = |name: &str| {
                let volume = self.store.get(Kind::Volume, name).map(Arc::as_ref);
                let mut volumes = volume.into_iter().chain(unseen(Kind::Volume));
                volumes.any(|it| it.has_our_finalizer() && it.handle() == Some(&place.handle))
            };
            let is_deleted = |at| sender.knew.has(Kind::Attachment, at);
            let attachments = self.store.ours().map(Arc::as_ref);
            let mut owners: Vec<u64> = (attachments.chain(unseen(Kind::Attachment)))
                .filter(|it| it.has_our_finalizer() && !it.deleted.is_some_and(is_deleted))
                .filter(|it| it.annotation(NODE_ID) == Some(&place.node_id))
                .filter(|it| it.record().is_some_and(|record| record.has(place)))
                .filter(|it| it.volume_name().is_none_or(is_held))
                .map(|it| it.born)
                .collect();
            owners.sort_unstable();
            owners.dedup();
            owners
        };
        let owners = owners_by(sender.knew);
        if owners.is_empty() {
            self.fail(format!(
                "rule 1: Publish {place} without our finalizer on the PV, and on an attachment that has it on record"
            ));
        } else if owners_by(Knowledge::PERFECT).is_empty() {
            self.excuse(Excuse::UnseenRemoval);
        }
        owners
    }

    /// The node ID must be the attachment's own: on its record, or its node's.
    fn rule_8_only_a_deleted_attachment_is_detached(
        &mut self,
        sender: &Sender,
        place: &Place,
    ) -> Vec<u64> {
        let askers_by = |knew| -> Vec<&Object> {
            self.believed_attachments(knew)
                .filter(|it| it.is_terminating() && it.has_our_finalizer())
                .filter(|it| self.may_stand_for(sender.process, it, &place.handle))
                .filter(|it| {
                    let is_ours = |id| id == Some(&*place.node_id);
                    it.record().is_some_and(|record| record.has(place))
                        || is_ours(it.latest_node_id())
                        || self.believed_ids(knew, it).any(is_ours)
                })
                .collect()
        };
        let askers = askers_by(sender.knew);
        let is_guess = |it: &&Object| {
            let inherited = self.ledger.inherited(it);
            it.record().is_none() && inherited.is_some_and(|it| it.handle != place.handle)
        };
        let owners: Vec<u64> = askers.iter().map(|it| it.born).collect();
        if askers.is_empty() {
            self.fail(format!("rule 8: Unpublish {place}, which nobody asked for"));
        } else if askers.iter().all(is_guess) {
            self.excuse(Excuse::Orphan);
        } else if askers_by(Knowledge::PERFECT).is_empty() {
            self.excuse(Excuse::UnseenChange);
        }
        owners
    }

    /// Whether a process may take this for the disk of an attachment that has our finalizer.
    pub(super) fn may_stand_for(&self, process: usize, attachment: &Object, handle: &str) -> bool {
        match (attachment.record(), self.ledger.inherited(attachment)) {
            (Some(record), _) => record.handle == handle,
            (None, Some(it)) if !self.is_orphan_to(process, attachment, &it.handle) => {
                it.handle == handle
            }
            _ => self.may_guess(process, attachment, handle),
        }
    }

    /// With or without our finalizer.
    fn rule_10_a_disk_in_use_is_never_taken(&mut self, sender: &Sender, place: &Place) {
        let live = self.store.ours().filter(|it| !it.is_terminating());
        let users = live.filter(|it| it.device().as_ref() == Some(place));
        for user in users.cloned().collect::<Vec<_>>() {
            match self.why_it_is_hidden(sender, &user, place) {
                Some(excuse) => self.excuse(excuse),
                None => self.fail(format!("rule 10: Unpublish {place} takes it from {user}")),
            }
            self.ledger.drifted.insert(place.clone());
        }
    }

    /// Why a process cannot tell that this attachment uses this place.
    fn why_it_is_hidden(&self, sender: &Sender, user: &Object, place: &Place) -> Option<Excuse> {
        if let Some(record) = user.record() {
            // A record that was made too late. The write that made it was judged then.
            let excuse = if record.handle == place.handle {
                Excuse::Untraceable
            } else {
                Excuse::Orphan
            };
            return (!self.ledger.places(user).contains(place)).then_some(excuse);
        }
        if user.has_our_finalizer() {
            let is_orphan = self.is_orphan_to(sender.process, user, &place.handle);
            return is_orphan.then_some(Excuse::Orphan);
        }
        let is_plain = (self.believed_handles(sender.knew, user))
            .all(|it| it == Some(&place.handle))
            && (self.believed_ids(sender.knew, user)).all(|it| it == Some(&place.node_id));
        (!is_plain).then_some(Excuse::Untraceable)
    }

    fn rule_11_a_repair_follows_a_listing_that_shows_no_other_machine(
        &mut self,
        sender: &Sender,
        call: &Call,
    ) {
        let place = &call.place;
        let is_repair = (self.believed_attachments(sender.knew))
            .filter(|it| call.owners.contains(&it.born))
            .all(Object::is_attached);
        if !is_repair {
            return;
        }
        self.count("repairs");
        let is_single = !self.cluster.disks[&place.handle].is_shared;
        let listings = &self.mind(call.process).listings;
        let is_other = |it: &Place| is_single && it.handle == place.handle && it != place;
        if listings.is_empty() {
            self.fail(format!("rule 11: {place} is repaired with no listing"));
        } else if listings.iter().all(|listing| listing.iter().any(is_other)) {
            self.fail(format!(
                "rule 11: {place} is repaired, though the listing shows it on another machine"
            ));
        } else if self.back_end.attached.iter().any(is_other) {
            self.excuse(Excuse::HiddenByListing);
        }
    }

    fn rule_14_a_call_has_its_handle_node_id_and_secret(&mut self, call: &Call) {
        let place = &call.place;
        let disk = self.cluster.disks.get(&place.handle);
        if disk.is_none() || place.node_id.is_empty() {
            self.fail(format!(
                "rule 14: a call for {place} lacks a handle or a node ID"
            ));
        } else if disk.is_some_and(|disk| disk.secrets() != call.secrets) {
            self.fail(format!(
                "rule 14: a call for {place} carries {:?}, which is not its disk's Secret",
                call.secrets
            ));
        }
    }

    fn one_call_at_a_time_for_a_volume(&mut self, call: &Call) {
        let place = &call.place;
        let is_shared = self.cluster.disks[&place.handle].is_shared;
        let overlaps = self.back_end.calls.values().any(|other| {
            let collides =
                other.place == *place || (!is_shared && other.place.handle == place.handle);
            collides && other.process == call.process && other.is_awaited()
        });
        if overlaps {
            self.fail(format!("a call for {place} overlaps another"));
        }
    }

    /// Each attachment that may have the disk elsewhere gets a full `--old-node-wait`, unless this
    /// process added its finalizer and saw the driver refuse each of its Publishes as unknown.
    fn a_single_node_disk_waits_for_its_old_node(&mut self, call: &Call) {
        let place = &call.place;
        if self.cluster.disks[&place.handle].is_shared {
            return;
        }
        let started_at = self.replicas.processes[call.process].started_at;
        let is_due_a_wait = |holder: &&Arc<Object>| {
            let Some(account) = self.ledger.accounts.get(&holder.born) else {
                return false;
            };
            let is_elsewhere = |it: &Place| it.handle == place.handle && it != place;
            let tries = &account.tries;
            let was_refused =
                tries.finalizer_added_by == Some(call.process) && tries.refused == tries.sent;
            let since = account.rivalled_at.unwrap_or(self.now()).max(started_at);
            let wait = self.replicas.old_node_wait;
            holder.has_our_finalizer()
                && !call.owners.contains(&holder.born)
                && account.owed.iter().any(is_elsewhere)
                && tries.sent > 0
                && !was_refused
                && wait.is_none_or(|wait| self.now() < since + wait)
        };
        let holders = self.store.ours().filter(is_due_a_wait);
        for holder in holders.cloned().collect::<Vec<_>>() {
            if self.is_orphan_to(call.process, &holder, &place.handle) {
                self.excuse(Excuse::Orphan);
            } else {
                self.fail(format!("Publish {place} did not wait for {holder}"));
            }
        }
    }

    fn a_failed_status_write_costs_no_second_call(&mut self, call: &Call) {
        let published = &self.mind(call.process).published;
        let owner = self.store.ours().find(|it| call.owners == [it.born]);
        if let Some(owner) = owner.filter(|it| !it.is_attached() && published.contains(&it.born)) {
            self.fail(format!("a second Publish after the OK for {owner}"));
        }
    }
}
