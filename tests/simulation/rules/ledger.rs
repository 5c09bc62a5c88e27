//! Which attachment must unpublish which disk, and what the driver has said to each.

use std::collections::{BTreeMap, BTreeSet};

use tonic::Code;

use super::{Excuse, knowledge::Knowledge};
use crate::simulation::{
    driver::Call,
    object::{Kind, Object, Place},
    world::{Millis, World},
};

#[derive(Default)]
pub(super) struct Account {
    /// Where an earlier attacher sent the disk.
    pub inherited: Option<Place>,
    /// On record, with no OK to Unpublish since.
    pub owed: BTreeSet<Place>,
    pub published: BTreeSet<Place>,
    /// While it was terminating.
    pub unpublished: BTreeSet<Place>,
    /// Unpublish got NOT_FOUND or INVALID_ARGUMENT while it was terminating.
    pub disowned: BTreeSet<Place>,
    pub was_sent: bool,
    pub tries: Tries,
    /// When it first stood beside another attachment of its volume. No wait for it began earlier.
    pub rivalled_at: Option<Millis>,
}

/// The Publishes that were for one attachment and no other.
#[derive(Default)]
pub(super) struct Tries {
    pub finalizer_added_by: Option<usize>,
    pub sent: u32,
    /// The process that added the finalizer got NOT_FOUND or INVALID_ARGUMENT.
    pub refused: u32,
}

/// Our finalizer left an object in a way that the leader could not foresee: by an operator, or by a
/// write that its sender had given up or that outlasted its term.
struct Removal {
    kind: Kind,
    /// As it was before.
    object: Object,
    revision: u64,
}

#[derive(Default)]
pub struct Ledger {
    pub(super) accounts: BTreeMap<u64, Account>,
    removals: Vec<Removal>,
    /// Why a disk may stay on a machine. It holds until an attachment owes that place again.
    pub leaks: BTreeMap<Place, Excuse>,
    /// Taken off their machines behind the attacher's back.
    pub drifted: BTreeSet<Place>,
}

impl Ledger {
    pub fn inherit(&mut self, attachment: u64, place: Place) {
        self.owe(attachment, &place);
        let account = self.account(attachment);
        (account.inherited, account.tries.sent) = (Some(place), 1);
    }

    pub fn inherited(&self, attachment: &Object) -> Option<&Place> {
        let account = self.accounts.get(&attachment.born)?;
        (account.inherited.as_ref()).filter(|_| attachment.has_our_finalizer())
    }

    /// Whether a Publish may ever have been sent for it.
    pub fn was_sent(&self, attachment: &Object) -> bool {
        let account = self.accounts.get(&attachment.born);
        attachment.record().is_some() || account.is_some_and(|it| it.was_sent)
    }

    pub(super) fn account(&mut self, attachment: u64) -> &mut Account {
        self.accounts.entry(attachment).or_default()
    }

    pub(super) fn owe(&mut self, attachment: u64, place: &Place) {
        self.account(attachment).owed.insert(place.clone());
        self.leaks.remove(place);
    }

    /// Owes each place on record that has had no OK to Unpublish.
    pub(super) fn owe_record(&mut self, attachment: &Object) {
        for place in self.places(attachment) {
            if !self.account(attachment.born).unpublished.contains(&place) {
                self.owe(attachment.born, &place);
            }
        }
    }

    /// Where the attachment's own annotations say that its disk may be.
    pub(super) fn places(&self, attachment: &Object) -> BTreeSet<Place> {
        let Some(record) = attachment.record() else {
            return self.inherited(attachment).cloned().into_iter().collect();
        };
        let ids = record.node_ids.iter().map(String::as_str);
        let ids = ids.chain(attachment.latest_node_id());
        ids.map(|id| Place::new(&record.handle, id)).collect()
    }

    pub(super) fn unseen_removals(
        &self,
        kind: Kind,
        knew: Knowledge,
    ) -> impl Iterator<Item = &Object> {
        let removals = self.removals.iter();
        let unseen = removals.filter(move |it| it.kind == kind && !knew.has(kind, it.revision));
        unseen.map(|it| &it.object)
    }
}

impl World {
    /// The disk that an attachment stands for.
    pub fn handle_of(&self, attachment: &Object) -> Option<String> {
        let volume = attachment.volume_name();
        let volume = volume.and_then(|name| self.store.get(Kind::Volume, name));
        let current = attachment.handle().or(volume.and_then(|it| it.handle()));
        let inherited = self.ledger.inherited(attachment).map(|it| &*it.handle);
        let recorded = attachment.record().map(|record| record.handle);
        recorded.or(inherited.or(current).map(Into::into))
    }

    pub fn note_new_attachment(&mut self, attachment: &Object) {
        let (now, ours) = (self.now(), self.store.ours());
        let rivals = ours.filter(|it| it.volume_name() == attachment.volume_name());
        let rivals: Vec<u64> = rivals.map(|it| it.born).collect();
        for rival in rivals.iter().filter(|_| rivals.len() > 1) {
            self.ledger.account(*rival).rivalled_at.get_or_insert(now);
        }
    }

    pub(super) fn note_removal(&mut self, kind: Kind, object: &Object) {
        self.ledger.removals.push(Removal {
            kind,
            object: object.clone(),
            revision: self.store.revision,
        });
    }

    /// An operator has just removed our finalizer from this object, which is as it was before.
    pub fn note_strip(&mut self, kind: Kind, object: &Object) {
        self.note_removal(kind, object);
        if kind == Kind::Attachment {
            let mut places = self.ledger.places(object);
            let account = self.ledger.account(object.born);
            places.append(&mut account.owed);
            if object.record().is_none_or(|record| record.uid.is_none()) {
                // From here on it looks like a copy.
                account.tries = Tries::default();
            }
            let leaks = places.into_iter().map(|it| (it, Excuse::LeakStripped));
            self.ledger.leaks.extend(leaks);
        }
    }

    /// etcd has just gone back. The disks have not.
    pub fn note_restore(&mut self) {
        for (born, account) in &mut self.ledger.accounts {
            let lost = std::mem::take(&mut account.owed).into_iter();
            (self.ledger.leaks).extend(lost.map(|place| (place, Excuse::LeakRestored)));
            if !(self.store.ours()).any(|it| it.born == *born && it.has_our_finalizer()) {
                account.tries = Tries::default();
            }
        }
        for attachment in self.store.ours() {
            if attachment.has_our_finalizer() {
                self.ledger.owe_record(attachment);
            }
            let is_off = |place: &Place| {
                let mut calls = self.back_end.calls.values();
                !self.back_end.attached.contains(place)
                    || calls.any(|call| !call.is_publish && call.place == *place)
            };
            // A Publish's OK may still be on its way to the status.
            let published = &self.ledger.account(attachment.born).published;
            let places = published.iter().cloned().chain(attachment.device());
            let fallen: Vec<Place> = places.filter(is_off).collect();
            self.ledger.drifted.extend(fallen);
        }
        for process in &mut self.replicas.processes {
            process.mind.published.clear();
            process.mind.matched_at = None;
        }
    }

    pub(super) fn note_publish(&mut self, call: &Call) {
        let place = &call.place;
        self.ledger
            .leaks
            .insert(place.clone(), Excuse::LeakStripped);
        for owner in &call.owners {
            let account = self.ledger.account(*owner);
            account.unpublished.remove(place);
            account.was_sent = true;
            account.tries.sent += u32::from(call.owners.len() == 1);
            if (self.store.ours()).any(|it| it.born == *owner && it.has_our_finalizer()) {
                self.ledger.owe(*owner, place);
            }
        }
    }

    pub fn note_answer(&mut self, call: &Call, code: Code) {
        let place = &call.place;
        let is_unknown = matches!(code, Code::NotFound | Code::InvalidArgument);
        if call.is_publish {
            for owner in &call.owners {
                let account = self.ledger.account(*owner);
                let is_seen = account.tries.finalizer_added_by == Some(call.process)
                    && call.owners.len() == 1
                    && call.is_awaited();
                account.tries.refused += u32::from(is_unknown && is_seen);
                (account.published).extend((code == Code::Ok).then(|| place.clone()));
            }
            return;
        }
        let terminating = self.store.ours().filter(|it| it.is_terminating());
        for attachment in terminating.map(|it| it.born).chain(call.owners.clone()) {
            let account = self.ledger.account(attachment);
            if code == Code::Ok {
                account.owed.remove(place);
                account.unpublished.insert(place.clone());
            } else if is_unknown {
                account.disowned.insert(place.clone());
            }
        }
    }
}
