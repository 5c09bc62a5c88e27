//! The safety rules, judged from outside at each request, write and call.
//!
//! No process can act on what it has not been told. Where a rule races with a lagging watch or with
//! an operator, its check says what is excused. Attachments go by [`Object::born`].

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use tonic::Code;

use super::{
    cluster::{MOUNT_PASSWORD, SECRET},
    driver::Call,
    object::{FINALIZER, Kind, NODE_ID, Object, Place, RECORD},
    replicas::RENEW_DEADLINE,
    world::{Millis, World},
};

#[derive(Clone, Copy, Default)]
pub struct Knowledge {
    /// By kind: it has had every change up to this version.
    versions: [u64; 4],
    /// Its driver said that it attaches nothing.
    pub is_trivial: bool,
}

impl Knowledge {
    pub fn has(&self, kind: Kind, version: u64) -> bool {
        version <= self.versions[kind as usize]
    }
}

/// A process at the moment at which it sent a request.
pub struct Sender {
    pub process: usize,
    pub sent_at: Millis,
    serial: u64,
    knew: Knowledge,
}

/// What the driver did for one attachment.
#[derive(Default)]
struct Account {
    /// On record or asked for, with no OK to Unpublish since.
    owed: BTreeSet<Place>,
    published: BTreeSet<Place>,
    /// While it was terminating.
    unpublished: BTreeSet<Place>,
    /// Answered NOT_FOUND or INVALID_ARGUMENT while it was terminating.
    disowned: BTreeSet<Place>,
}

/// Our finalizer left an object.
struct Departure {
    kind: Kind,
    /// As it was before.
    object: Object,
    version: u64,
    /// By an operator, or by a write that its sender had given up or that outlasted its term.
    was_unforeseeable: bool,
}

#[derive(Default)]
pub struct Ledger {
    accounts: BTreeMap<u64, Account>,
    departures: Vec<Departure>,
    /// Disks that the attacher cannot answer for: an operator stripped an attachment's finalizer,
    /// the driver said that it attaches nothing, or a PV went before an inherited attachment had a
    /// record.
    pub abandoned: BTreeSet<String>,
    /// Inherited attachments whose PV went before they had a record.
    pub orphans: BTreeSet<u64>,
    /// The driver claimed not to know an old node ID that has the disk, or the disk was left to an
    /// attachment that the trivial handler marked.
    pub denied: BTreeSet<Place>,
    pub drifted: BTreeSet<Place>,
}

impl Ledger {
    pub fn inherit(&mut self, attachment: u64, place: Place) {
        self.account(attachment).owed.insert(place);
    }

    fn account(&mut self, attachment: u64) -> &mut Account {
        self.accounts.entry(attachment).or_default()
    }

    fn owed(&self, attachment: u64) -> impl Iterator<Item = &Place> {
        let account = self.accounts.get(&attachment);
        account.into_iter().flat_map(|account| &account.owed)
    }

    fn unknown_departures(&self, kind: Kind, knew: Knowledge) -> impl Iterator<Item = &Departure> {
        let departures = self.departures.iter();
        departures.filter(move |it| it.kind == kind && !knew.has(kind, it.version))
    }
}

/// Bookkeeping.
impl World {
    pub fn sender(&mut self, process: usize) -> Sender {
        let Knowledge { is_trivial, .. } = self.replicas.processes[process].told;
        let mut knew = self.replicas.processes[process].known;
        knew.is_trivial |= is_trivial;
        Sender {
            process,
            sent_at: self.now(),
            serial: self.serial(),
            knew,
        }
    }

    pub fn show(&mut self, process: usize, born: u64) {
        let serial = self.serial();
        let shown = &mut self.replicas.processes[process].shown;
        shown.entry(born).or_insert(serial);
    }

    pub fn tell(&mut self, process: usize, kind: Kind, version: u64) {
        let told = &mut self.replicas.processes[process].told.versions[kind as usize];
        *told = version.max(*told);
    }

    pub fn holds_lease(&self, process: usize) -> bool {
        let identity = &self.replicas.processes[process].identity;
        !self.replicas.elects
            || self
                .store
                .all(Kind::Lease)
                .any(|it| it.holder() == identity)
    }

    /// The disk that an attachment stands for.
    pub fn handle_of(&self, attachment: &Object) -> Option<String> {
        let volume = attachment.volume_name();
        let volume = volume.and_then(|name| self.store.get(Kind::Volume, name));
        let current = attachment.handle().or(volume.and_then(|it| it.handle()));
        let inherited = self.ledger.owed(attachment.born).next();
        let recorded = attachment.record().map(|record| record.handle);
        recorded.or(inherited.map(|it| &*it.handle).or(current).map(Into::into))
    }

    fn note_departure(&mut self, kind: Kind, object: &Object, was_unforeseeable: bool) {
        self.ledger.departures.push(Departure {
            kind,
            object: object.clone(),
            version: self.store.version,
            was_unforeseeable,
        });
    }

    pub fn note_strip(&mut self, kind: Kind, object: &Object) {
        if object.has_our_finalizer() {
            self.note_departure(kind, object, true);
        }
        if kind == Kind::Attachment {
            let handle = self
                .handle_of(object)
                .filter(|_| object.has_our_finalizer());
            return self.ledger.abandoned.extend(handle);
        }
        for attachment in self.store.ours() {
            let is_inherited = attachment.has_our_finalizer() && attachment.record().is_none();
            if is_inherited && attachment.volume_name() == Some(object.name()) {
                self.ledger.orphans.insert(attachment.born);
                self.ledger
                    .abandoned
                    .extend(object.handle().map(str::to_owned));
            }
        }
    }

    /// Whether the trivial handler marked a live attachment of this disk on this machine.
    fn is_marked_at(&self, place: &Place) -> bool {
        self.store.ours().any(|it| {
            let is_marked = it.is_attached() && it.device().is_none() && !it.has_our_finalizer();
            is_marked
                && !it.is_terminating()
                && self.handle_of(it).as_ref() == Some(&place.handle)
                && self.cluster.nodes.get(it.node_name()) == Some(&place.node_id)
        })
    }

    pub fn note_answer(&mut self, call: &Call, code: Code) {
        let place = &call.place;
        if call.is_publish {
            for owner in call.owners.iter().filter(|_| code == Code::Ok) {
                self.ledger.account(*owner).published.insert(place.clone());
            }
            return;
        }
        for attachment in self.store.ours().filter(|it| it.is_terminating()) {
            let account = self.ledger.account(attachment.born);
            if code == Code::Ok {
                account.owed.remove(place);
                account.unpublished.insert(place.clone());
            } else if matches!(code, Code::NotFound | Code::InvalidArgument) {
                account.disowned.insert(place.clone());
            }
        }
    }

    pub fn check_call(&mut self, call: &mut Call) {
        self.rule_6_nothing_starts_past_the_renew_deadline(call.process, "a call");
        self.rule_8_a_call_has_a_node_id_and_its_secret(call);
        self.one_call_at_a_time_for_a_volume(call);
        if !call.is_publish {
            self.rule_8_only_a_deleted_attachment_is_detached(call);
            return self.a_disk_in_use_is_never_detached(call);
        }
        call.owners = self.rule_1_no_publish_before_both_finalizers(call);
        self.a_single_node_disk_waits_for_its_old_node(call);
        self.a_failed_status_write_costs_no_second_call(call);
        for owner in &call.owners {
            self.ledger.account(*owner).owed.insert(call.place.clone());
        }
    }

    pub fn check_write(
        &mut self,
        kind: Kind,
        sender: &Sender,
        old: &Object,
        new: &Object,
        is_stray: bool,
    ) {
        self.rule_4_what_others_wrote_is_kept(old, new);
        if old.has_our_finalizer() && !new.has_our_finalizer() {
            self.note_departure(kind, old, is_stray || !self.holds_lease(sender.process));
            match kind {
                Kind::Volume => self.rule_5_a_volume_in_use_is_never_released(sender, old),
                _ => self.rule_3_the_finalizer_leaves_only_after_an_ok_to_unpublish(old),
            }
        }
        if kind == Kind::Attachment {
            self.rule_2_attached_only_after_an_ok_for_that_object(sender, old, new);
            self.rule_8_detached_only_after_a_detach(old, new);
            if old.annotation(RECORD) != new.annotation(RECORD) {
                let known = recorded(old);
                let added = recorded(new).into_iter().filter(|it| !known.contains(it));
                // An inherited attachment has owed its ID from the start.
                let added = added.filter(|it| old.annotation(NODE_ID) != Some(&it.node_id));
                self.ledger.account(new.born).owed.extend(added);
            }
        }
        self.rule_2_a_write_lands_only_on_the_object_meant(sender, old);
    }
}

fn recorded(attachment: &Object) -> Vec<Place> {
    let record = attachment.record();
    let places = record.iter().flat_map(|record| {
        let ids = record.node_ids.iter();
        ids.map(|id| Place::new(&record.handle, id))
    });
    places.collect()
}

/// The rules.
impl World {
    /// The attachment must also have the place on record, and the Go sidecar's annotation. Excused:
    /// an unforeseeable removal of either finalizer, until the watch has told of it.
    ///
    /// Gives the attachments that the call may be for.
    fn rule_1_no_publish_before_both_finalizers(&mut self, call: &Call) -> Vec<u64> {
        let (place, knew) = (&call.place, self.replicas.processes[call.process].known);
        let excused = |kind| {
            let departures = self.ledger.unknown_departures(kind, knew);
            departures
                .filter(|it| it.was_unforeseeable)
                .map(|it| &it.object)
        };
        let claimed = self.store.ours().filter(|it| it.has_our_finalizer());
        let owners: Vec<&Object> = (claimed.map(Arc::as_ref).chain(excused(Kind::Attachment)))
            .filter(|it| it.deleted.is_none_or(|at| !knew.has(Kind::Attachment, at)))
            .filter(|it| it.annotation(NODE_ID) == Some(&place.node_id))
            .filter(|it| recorded(it).contains(place))
            .collect();
        let is_held = |name: &str| {
            let volume = self.store.get(Kind::Volume, name).map(Arc::as_ref);
            let mut volumes = volume.into_iter().chain(excused(Kind::Volume));
            volumes.any(|it| it.has_our_finalizer() && it.handle() == Some(&place.handle))
        };
        let has_volume = owners.iter().any(|it| it.volume_name().is_none_or(is_held));
        let owners: Vec<u64> = owners.iter().map(|it| it.born).collect();
        if owners.is_empty() {
            self.fail(format!(
                "rule 1: Publish {place}, which no attachment with our finalizer has on record"
            ));
        } else if !has_volume {
            self.fail(format!(
                "rule 1: Publish {place} without our finalizer on the PV"
            ));
        }
        owners
    }

    /// The status must also hold the context of that OK. Excused: the trivial handler.
    fn rule_2_attached_only_after_an_ok_for_that_object(
        &mut self,
        sender: &Sender,
        old: &Object,
        new: &Object,
    ) {
        if !new.is_attached() || (old.is_attached() && old.device() == new.device()) {
            return;
        }
        let published = &self.ledger.account(new.born).published;
        if new.device().is_some_and(|place| published.contains(&place)) {
            self.count("attached");
        } else if sender.knew.is_trivial && new.device().is_none() {
            let handle = self.handle_of(new);
            self.ledger.abandoned.extend(handle);
        } else {
            self.fail(format!("rule 2: no OK to Publish was for {new}"));
        }
    }

    fn rule_2_a_write_lands_only_on_the_object_meant(&mut self, sender: &Sender, object: &Object) {
        let shown = self.replicas.processes[sender.process]
            .shown
            .get(&object.born);
        if shown.is_none_or(|serial| *serial > sender.serial) || object.name() == "theirs" {
            self.fail(format!("rule 2: a write for another landed on {object}"));
        }
    }

    /// Each place on record needs an OK, with the two exceptions: the driver does not know an ID
    /// and gave its OK for another, or the place is left to another attachment, which then owes it.
    fn rule_3_the_finalizer_leaves_only_after_an_ok_to_unpublish(&mut self, attachment: &Object) {
        self.count("detached");
        if !attachment.is_terminating() {
            return self.fail(format!("rule 3: the finalizer left {attachment}"));
        }
        let account = self.ledger.accounts.remove(&attachment.born);
        let account = account.unwrap_or_default();
        for place in account.owed {
            let heir = self.store.ours().find(|it| {
                it.has_our_finalizer() && self.ledger.owed(it.born).any(|owed| *owed == place)
            });
            let has_another_ok = (account.unpublished.iter())
                .any(|other| other.handle == place.handle && *other != place);
            if heir.is_some() {
                self.count("disks left to another attachment");
            } else if account.disowned.contains(&place) && has_another_ok {
                self.count("unknown old node IDs");
                self.ledger.denied.insert(place);
            } else if self.is_marked_at(&place) {
                self.ledger.denied.insert(place);
            } else if !self.ledger.abandoned.contains(&place.handle) {
                self.fail(format!(
                    "rule 3: with no OK to Unpublish {place}, the finalizer left {attachment}"
                ));
            }
        }
    }

    fn rule_4_what_others_wrote_is_kept(&mut self, old: &Object, new: &Object) {
        let theirs = |object: &Object| {
            let mut metadata = object.metadata.clone();
            metadata.finalizers.retain(|name| name != FINALIZER);
            (metadata.annotations).retain(|key, _| key != NODE_ID && key != RECORD);
            (metadata.finalizers, metadata.annotations)
        };
        if theirs(old) != theirs(new) {
            self.fail(format!("rule 4: our write turned {old} into {new}"));
        }
    }

    /// Excused: an attachment that the watch had not told of when the write was sent.
    fn rule_5_a_volume_in_use_is_never_released(&mut self, sender: &Sender, volume: &Object) {
        self.count("PVs released");
        let user = self.store.ours().find(|it| {
            it.volume_name() == Some(volume.name()) && sender.knew.has(Kind::Attachment, it.born)
        });
        if let Some(user) = user {
            self.fail(format!(
                "rule 5: {} was released under {user}",
                volume.name()
            ));
        }
    }

    /// The deadline counts from the sending of a renewal that the API server applied. The Lease
    /// must also still name the process.
    pub fn rule_6_nothing_starts_past_the_renew_deadline(&mut self, process: usize, what: &str) {
        let renewed_at = self.replicas.processes[process].renewed_at;
        let age = renewed_at.map(|at| self.now() - at);
        let leads = age.is_some_and(|age| age < RENEW_DEADLINE) && self.holds_lease(process);
        if self.replicas.elects && !leads {
            self.fail(format!(
                "rule 6: p{process} started {what} without the Lease (ms since its renewal: {age:?})"
            ));
        }
    }

    pub fn rule_7_no_secret_shows(&mut self, text: &str) {
        if text.contains(SECRET) || text.contains(MOUNT_PASSWORD) {
            self.fail(format!("rule 7: a secret shows in {text:.300}"));
        }
    }

    fn rule_8_a_call_has_a_node_id_and_its_secret(&mut self, call: &Call) {
        let place = &call.place;
        if place.node_id.is_empty()
            || self.cluster.disks[&place.handle].has_secret != call.has_secret
        {
            self.fail(format!(
                "rule 8: a call for {place} has no node ID, or not the Secret of its disk"
            ));
        }
    }

    /// Excused: a finalizer that has left, until the watch has told of it; and an orphan, whose
    /// disk can only be guessed from its PV's name.
    fn rule_8_only_a_deleted_attachment_is_detached(&mut self, call: &Call) {
        let knew = self.replicas.processes[call.process].known;
        let departed = self.ledger.unknown_departures(Kind::Attachment, knew);
        let claimed = self.store.ours().filter(|it| it.has_our_finalizer());
        let claimed = claimed.filter(|it| it.is_terminating()).map(Arc::as_ref);
        let is_orphan = |attachment: &Object| {
            // The PV may have gone after the attachment, of which the watch has yet to tell.
            let volume = attachment
                .volume_name()
                .and_then(|name| self.store.get(Kind::Volume, name));
            let has_newer_volume = volume.is_some_and(|it| it.born > attachment.born);
            self.ledger.orphans.contains(&attachment.born)
                || (has_newer_volume
                    && volume.and_then(|it| it.handle()) == Some(&call.place.handle))
        };
        let is_asked_for = claimed.chain(departed.map(|it| &it.object)).any(|it| {
            (it.record().is_none() && is_orphan(it))
                || self.handle_of(it).as_ref() == Some(&call.place.handle)
        });
        if !is_asked_for {
            let place = &call.place;
            self.fail(format!("rule 8: Unpublish {place}, which nobody asked for"));
        }
    }

    fn rule_8_detached_only_after_a_detach(&mut self, old: &Object, new: &Object) {
        let is_detached = new.is_terminating() && !new.has_our_finalizer();
        if old.is_attached() && !new.is_attached() && !is_detached {
            self.fail(format!("rule 8: attached: false was written to {old}"));
        }
    }

    fn a_disk_in_use_is_never_detached(&mut self, call: &Call) {
        let place = &call.place;
        let mut users = self.store.ours().filter(|it| !it.is_terminating());
        let user = users.find(|it| it.device().as_ref() == Some(place));
        drop(users);
        if let Some(user) = user.filter(|it| !self.ledger.orphans.contains(&it.born)) {
            self.fail(format!("Unpublish {place} takes the disk from {user}"));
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

    /// With `--old-node-wait=forever`. The attachments that the call may be for are left out.
    fn a_single_node_disk_waits_for_its_old_node(&mut self, call: &Call) {
        let place = &call.place;
        if !self.replicas.waits_for_ever || self.cluster.disks[&place.handle].is_shared {
            return;
        }
        let has_it = |attachment: &&Arc<Object>| {
            let mut elsewhere = self.ledger.owed(attachment.born).filter(|it| *it != place);
            attachment.has_our_finalizer()
                && !call.owners.contains(&attachment.born)
                && !self.ledger.orphans.contains(&attachment.born)
                && elsewhere
                    .any(|it| it.handle == place.handle && self.back_end.attached.contains(it))
        };
        let holder = self.store.ours().find(has_it);
        if let Some(holder) = holder {
            self.fail(format!("Publish {place} did not wait for {holder}"));
        }
    }

    fn a_failed_status_write_costs_no_second_call(&mut self, call: &Call) {
        let published = &self.replicas.processes[call.process].published;
        let owner = self.store.ours().find(|it| call.owners == [it.born]);
        if let Some(owner) = owner.filter(|it| !it.is_attached() && published.contains(&it.born)) {
            self.fail(format!("a second Publish after the OK for {owner}"));
        }
    }
}
