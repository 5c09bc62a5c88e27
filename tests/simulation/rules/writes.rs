//! The checks of each write to an attachment or a PV, as it is applied.

use super::{Excuse, Sender};
use crate::simulation::{
    backups::is_theirs,
    object::{Kind, NODE_ID, Object, Place, RECORD, is_our_finalizer},
    world::World,
};

impl World {
    /// `is_stray`: the sender no longer waits for it.
    pub fn check_write(
        &mut self,
        kind: Kind,
        sender: &Sender,
        old: &Object,
        new: &Object,
        is_stray: bool,
    ) {
        self.rule_2_a_write_lands_only_on_the_object_meant(sender, old);
        self.rule_4_what_others_wrote_is_kept(old, new);
        if old.has_our_finalizer() && !new.has_our_finalizer() {
            if is_stray || !self.holds_lease(sender.process) {
                self.note_removal(kind, old);
            }
            if kind == Kind::Volume {
                self.rule_13_all_is_listed_again_after_a_restore(sender, "a PV's release");
                self.rule_5_a_volume_in_use_is_never_released(sender, old);
            } else {
                self.rule_3_the_finalizer_leaves_only_after_an_ok_to_unpublish(sender, old);
            }
        }
        if kind != Kind::Attachment {
            return;
        }
        self.rule_2_attached_only_after_an_ok_for_that_object(sender, old, new);
        self.rule_8_detached_only_after_a_detach(old, new);
        let gains_finalizer = !old.has_our_finalizer() && new.has_our_finalizer();
        if gains_finalizer || old.metadata.annotations != new.metadata.annotations {
            self.rule_9_a_record_never_loses_a_place(sender, old, new);
            self.rule_12_a_record_names_its_attachment_and_nothing_copied(old, new);
            if new.has_our_finalizer() {
                self.ledger.owe_record(new);
            }
        }
        if gains_finalizer {
            self.ledger.account(new.born).tries.finalizer_added_by = Some(sender.process);
        }
    }

    /// The status must also hold the context of that OK, which is rule 14, and its place must be on
    /// record, which a restore may have undone.
    fn rule_2_attached_only_after_an_ok_for_that_object(
        &mut self,
        sender: &Sender,
        old: &Object,
        new: &Object,
    ) {
        if !new.is_attached() || (old.is_attached() && old.device() == new.device()) {
            return;
        }
        let published = self.ledger.account(new.born).published.clone();
        let is_on_record = |place| {
            self.ledger.inherited(new) == Some(place)
                || new.stored_record().is_some_and(|it| it.has(place))
        };
        match &new.device() {
            Some(place) if !published.contains(place) => {
                self.fail(format!("rule 2: no OK to Publish was for {new}"));
            }
            Some(place) if !is_on_record(place) => {
                self.fail(format!("rule 13: {place} is not on record for {new}"));
            }
            Some(_) => self.count("attached"),
            None if sender.knew.is_trivial => self.excuse(Excuse::NothingToAttach),
            None if published.is_empty() => {
                self.fail(format!("rule 2: no OK to Publish was for {new}"));
            }
            None if self.back_end.gives_no_context => self.count("attached"),
            None => self.fail(format!("rule 14: the publish context is lost from {new}")),
        }
    }

    fn rule_2_a_write_lands_only_on_the_object_meant(&mut self, sender: &Sender, object: &Object) {
        let shown = self.mind(sender.process).shown.get(&object.born);
        if shown.is_none_or(|serial| *serial > sender.serial) || object.name() == "theirs" {
            self.fail(format!("rule 2: a write for another landed on {object}"));
        }
    }

    /// Each place on record needs an OK, with the two exceptions: the place is left to another
    /// attachment, or the driver does not know an old ID.
    fn rule_3_the_finalizer_leaves_only_after_an_ok_to_unpublish(
        &mut self,
        sender: &Sender,
        attachment: &Object,
    ) {
        self.count("detached");
        if !attachment.is_terminating() {
            return self.fail(format!("rule 3: the finalizer left {attachment}"));
        }
        for place in std::mem::take(&mut self.ledger.account(attachment.born).owed) {
            if self.rule_10_a_disk_is_left_only_to_our_finalizer(sender, attachment, &place) {
                self.count("disks left to another attachment");
            } else if self.is_an_unknown_old_id(sender, attachment, &place) {
                self.count("unknown old node IDs");
                self.ledger.leaks.insert(place, Excuse::LeakDenied);
            } else if self.is_orphan_to(sender.process, attachment, &place.handle) {
                self.excuse(Excuse::Orphan);
                self.ledger.leaks.insert(place, Excuse::LeakOrphan);
            } else {
                self.fail(format!(
                    "rules 3 and 10: with no OK to Unpublish {place}, and nobody to leave it to, the finalizer left {attachment}"
                ));
            }
        }
    }

    /// The driver said so, and gave its OK for the node's current ID. With no CSINode, that is the
    /// latest on record.
    fn is_an_unknown_old_id(&self, sender: &Sender, attachment: &Object, place: &Place) -> bool {
        let (account, record) = (&self.ledger.accounts[&attachment.born], attachment.record());
        let recorded = record.as_ref().and_then(|it| it.node_ids.last());
        let latest = attachment.latest_node_id().or(recorded.map(String::as_str));
        let mut current =
            (self.believed_ids(sender.knew, attachment)).filter_map(|id| id.or(latest));
        account.disowned.contains(place)
            && current.any(|id| account.unpublished.contains(&Place::new(&place.handle, id)))
    }

    /// Gives whether there is an heir: a live attachment with our finalizer and the place on record,
    /// which owes it from now on.
    fn rule_10_a_disk_is_left_only_to_our_finalizer(
        &mut self,
        sender: &Sender,
        attachment: &Object,
        place: &Place,
    ) -> bool {
        let heirs: Vec<u64> = (self.believed_attachments(sender.knew))
            .filter(|it| it.born != attachment.born)
            .filter(|it| it.has_our_finalizer() && !it.is_terminating())
            .filter(|it| self.may_stand_for(sender.process, it, &place.handle))
            .filter(|it| {
                it.record().is_some_and(|record| record.has(place))
                    || it.latest_node_id() == Some(&place.node_id)
            })
            .map(|it| it.born)
            .collect();
        let standing = (self.store.ours())
            .find(|it| heirs.contains(&it.born) && it.has_our_finalizer())
            .map(|it| it.born);
        match standing {
            Some(heir) => self.ledger.owe(heir, place),
            None if heirs.is_empty() => return false,
            None => {
                self.excuse(Excuse::UnseenLossOfHeir);
                let leak = self.ledger.leaks.entry(place.clone());
                leak.or_insert(Excuse::LeakStripped);
            }
        }
        true
    }

    fn rule_4_what_others_wrote_is_kept(&mut self, old: &Object, new: &Object) {
        let theirs = |object: &Object| {
            let mut metadata = object.metadata.clone();
            metadata.finalizers.retain(|name| !is_our_finalizer(name));
            (metadata.annotations).retain(|key, _| key != NODE_ID && key != RECORD);
            (metadata.finalizers, metadata.annotations)
        };
        if theirs(old) != theirs(new) {
            self.fail(format!("rule 4: our write turned {old} into {new}"));
        }
    }

    fn rule_5_a_volume_in_use_is_never_released(&mut self, sender: &Sender, volume: &Object) {
        self.count("PVs released");
        let (name, ours) = (volume.name(), self.store.ours());
        let users = ours.filter(|it| it.volume_name() == Some(name));
        match users.min_by_key(|it| it.born) {
            Some(user) if sender.knew.has(Kind::Attachment, user.born) => {
                self.fail(format!("rule 5: {name} was released under {user}"));
            }
            Some(_) => self.excuse(Excuse::UnseenAttachment),
            None => {}
        }
    }

    fn rule_8_detached_only_after_a_detach(&mut self, old: &Object, new: &Object) {
        let is_detached = new.is_terminating() && !new.has_our_finalizer();
        if old.is_attached() && !new.is_attached() && !is_detached {
            self.fail(format!("rule 8: attached: false was written to {old}"));
        }
    }

    fn rule_9_a_record_never_loses_a_place(&mut self, sender: &Sender, old: &Object, new: &Object) {
        let (mut had, has) = (self.ledger.places(old), self.ledger.places(new));
        had.extend(self.ledger.account(old.born).owed.iter().cloned());
        for place in had.difference(&has) {
            if !self.is_orphan_to(sender.process, old, &place.handle) {
                return self.fail(format!("rule 9: {place} is no longer on record for {new}"));
            }
            self.excuse(Excuse::Orphan);
            self.ledger.account(old.born).owed.remove(place);
            self.ledger.leaks.insert(place.clone(), Excuse::LeakOrphan);
        }
    }

    fn rule_12_a_record_names_its_attachment_and_nothing_copied(
        &mut self,
        old: &Object,
        new: &Object,
    ) {
        let is_named = new.record().is_some_and(|record| record.uid.is_some());
        if old.annotation(RECORD) != new.annotation(RECORD) && !is_named {
            self.fail(format!("rule 12: the record has not the uid of {new}"));
        }
        if let Some(place) = self.ledger.places(new).into_iter().find(is_theirs) {
            self.fail(format!("rule 12: {place} was taken over by {new}"));
        }
    }
}
