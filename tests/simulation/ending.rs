//! After the storm, all that can finish must finish. Then everything is deleted, and must go.

use super::{
    faults::Fault,
    object::{Kind, MIGRATED_TO, Object, Place},
    rules::Excuse,
    world::World,
};

/// Seconds, with room for a silent watch, a Lease to expire, and the backoff of a repair.
const PATIENCE: u32 = 240;
/// Seconds without progress under a leader that knows all. Above any backoff, and well below the
/// 30 after which a long wait is looked at again, so that a lost wake-up shows.
const IDLE_PATIENCE: u32 = 15;
const NOT_REPAIRED: &str = "not repaired";

type Test = fn(&World) -> Option<String>;

#[derive(Default)]
struct Stopwatch {
    seconds: u32,
    idle_seconds: u32,
    complaint: String,
}

impl World {
    pub fn calm_down(&mut self) {
        self.trace.note(format_args!("the faults stop"));
        if self.strikes(Fault::NodeReplaced, 1) {
            // No pod moves any more, so this one is replaced under its attachments.
            self.after(0..=2000, |world| {
                world.replace_node();
            });
        }
        self.weather.stormy = false;
        self.restore_plugins();
        for node in self.cluster.nodes.keys().cloned().collect::<Vec<_>>() {
            self.register(&node);
        }
        // What has rightly settled may still be repaired wrongly, so let a listing or two come.
        self.after(4000..=8000, |world| {
            world.await_no(
                Self::unfinished,
                Stopwatch::default(),
                Self::delete_everything,
            );
        });
    }

    fn delete_everything(&mut self) {
        if !self.back_end.lists {
            for _ in 0..self.store.ours().filter(|it| self.has_no_disk(it)).count() {
                self.excuse(Excuse::FellOff);
            }
        }
        self.trace.note(format_args!("everything is deleted"));
        let attachments = self.store.ours().map(|it| (Kind::Attachment, it.clone()));
        let volumes = self
            .store
            .all(Kind::Volume)
            .map(|it| (Kind::Volume, it.clone()));
        let mut objects: Vec<_> = attachments.chain(volumes).collect();
        self.rng.shuffle(&mut objects);
        for (kind, object) in objects {
            self.delete(kind, object.name());
        }
        self.await_no(Self::leftover, Stopwatch::default(), Self::finish);
    }

    fn finish(&mut self) {
        for place in self.back_end.attached.clone() {
            match self.ledger.leaks.get(&place) {
                Some(excuse) => self.excuse(*excuse),
                None => self.fail(format!("rule 10: nobody unpublished {place}")),
            }
        }
        self.finished = true;
    }

    fn await_no(&mut self, test: Test, mut watch: Stopwatch, then: fn(&mut Self)) {
        self.give_up_on_the_unknowable();
        let Some(complaint) = test(self) else {
            return then(self);
        };
        let is_busy = self.informed_leader().is_none()
            || !self.back_end.calls.is_empty()
            || complaint.starts_with(NOT_REPAIRED);
        if is_busy || complaint != watch.complaint {
            (watch.idle_seconds, watch.complaint) = (0, complaint);
        }
        if watch.seconds > PATIENCE || watch.idle_seconds > IDLE_PATIENCE {
            return self.fail(format!("stuck: {}", watch.complaint));
        }
        watch.seconds += 1;
        watch.idle_seconds += 1;
        self.after(1000..=1000, move |world| world.await_no(test, watch, then));
    }

    fn informed_leader(&self) -> Option<usize> {
        let mut alive = self.replicas.pods.iter().filter_map(|pod| pod.process);
        alive.find(|id| {
            let process = &self.replicas.processes[*id];
            let is_able = !process.is_frozen && !process.is_stopping;
            self.holds_lease(*id) && self.knows_all(*id) && is_able
        })
    }

    /// Where nothing tells the leader which disk or machine to unpublish, only an operator can help.
    fn give_up_on_the_unknowable(&mut self) {
        let Some(leader) = self.informed_leader() else {
            return;
        };
        let ours = self.store.ours();
        let deleted = ours.filter(|it| it.is_terminating() && it.has_our_finalizer());
        for attachment in deleted.cloned().collect::<Vec<_>>() {
            let record = attachment.record();
            let source = self.volume_of(&attachment).unwrap_or(&attachment);
            let has_handle = record.is_some() || source.handle().is_some();
            let has_node_id = record.is_some_and(|it| !it.node_ids.is_empty())
                || self.store.get(Kind::Node, attachment.node_name()).is_some();
            let excuse = match self.ledger.inherited(&attachment) {
                Some(it) if !has_handle && self.is_orphan_to(leader, &attachment, &it.handle) => {
                    Excuse::Orphan
                }
                None if !(has_handle && has_node_id) => Excuse::CopyWithoutSource,
                _ => continue,
            };
            self.excuse(excuse);
            self.strip(Kind::Attachment, attachment.name());
        }
    }

    fn has_no_disk(&self, attachment: &Object) -> bool {
        let place = attachment.device().filter(|_| !attachment.is_terminating());
        place.is_some_and(|place| !self.back_end.attached.contains(&place))
    }

    fn volume_of(&self, attachment: &Object) -> Option<&Object> {
        Some(self.store.get(Kind::Volume, attachment.volume_name()?)?)
    }

    fn unfinished(&self) -> Option<String> {
        let attachment = self.store.ours().find_map(|it| {
            let fault = self.what_is_missing(it)?;
            Some(format!("{fault}: {it}"))
        });
        let is_due = |volume: &Object| {
            let is_in_tree = volume.spec.get("csi").is_none();
            let is_named = (self.store.ours()).any(|it| it.volume_name() == Some(volume.name()));
            let is_unmigrated = is_in_tree && volume.annotation(MIGRATED_TO).is_none();
            volume.has_our_finalizer() && !is_named && (volume.is_terminating() || is_unmigrated)
        };
        let volume = self.store.all(Kind::Volume).find(|it| is_due(it));
        attachment.or(volume.map(|it| format!("not released: {it}")))
    }

    fn what_is_missing(&self, attachment: &Object) -> Option<&'static str> {
        if attachment.is_terminating() {
            return attachment.has_our_finalizer().then_some("not detached");
        }
        if !attachment.is_attached() {
            return self.open_place(attachment).map(|_| "not attached");
        }
        if self.back_end.lists {
            let place = self.open_place(attachment)?;
            return (!self.back_end.attached.contains(&place)).then_some(NOT_REPAIRED);
        }
        let place = attachment.device()?;
        let has_cause = self.ledger.drifted.contains(&place)
            || !self.back_end.machines.contains(&place.node_id);
        (!has_cause && self.has_no_disk(attachment)).then_some("has no disk")
    }

    /// Where an attachment's disk belongs, unless something rightly keeps it from there.
    fn open_place(&self, attachment: &Object) -> Option<Place> {
        let handle = self.handle_of(attachment)?;
        let place = Place::new(&handle, self.cluster.nodes.get(attachment.node_name())?);
        let volume = self.volume_of(attachment).filter(|it| !it.is_terminating());
        let has_source = volume.unwrap_or(attachment).handle() == Some(&handle);
        let is_contested = self.back_end.is_elsewhere(&place)
            || self.store.ours().any(|other| {
                let may_hold =
                    other.has_our_finalizer() || other.is_attached() || self.ledger.was_sent(other);
                // With no record, its disk may have to be guessed from its PV.
                let guess = self.volume_of(other).filter(|_| other.record().is_none());
                let is_rival = guess.and_then(Object::handle) == Some(&handle)
                    || self.handle_of(other).as_ref() == Some(&handle);
                other.born != attachment.born && !other.is_terminating() && may_hold && is_rival
            });
        let is_free = self.cluster.disks[&handle].is_shared || !is_contested;
        (has_source && is_free).then_some(place)
    }

    fn leftover(&self) -> Option<String> {
        let mut objects = self.store.ours().chain(self.store.all(Kind::Volume));
        if let Some(object) = objects.next() {
            return Some(format!("left over: {object}"));
        }
        let call = self.back_end.calls.values().next()?;
        Some(format!("still called: {}", call.place))
    }
}
