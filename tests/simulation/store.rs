//! etcd: the objects, their history, and the watches that it feeds.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use serde_json::json;
use tokio::sync::mpsc;

use super::{
    faults::Fault,
    object::{Kind, Object, TIMESTAMP},
    world::{Millis, World},
};

/// What a watch's connection carries. It ends when the sender is dropped.
pub enum Frame {
    /// An event, with the version up to which it completes the story.
    Line(u64, Bytes),
    Reset,
}

struct Change {
    kind: Kind,
    version: u64,
    born: u64,
    line: Bytes,
}

struct Watch {
    kind: Kind,
    process: usize,
    frames: mpsc::UnboundedSender<Frame>,
    /// Frames keep their order, so none arrives before this.
    busy_until: Millis,
    /// Of every frame during the storm.
    lag: Millis,
}

#[derive(Default)]
pub struct Store {
    pub version: u64,
    /// No list or watch can go on from before this.
    pub compacted: u64,
    objects: [BTreeMap<String, Arc<Object>>; 4],
    history: Vec<Change>,
    watches: BTreeMap<u64, Watch>,
    /// Connections that died without a word.
    silent: Vec<Watch>,
}

impl Store {
    pub fn get(&self, kind: Kind, name: &str) -> Option<&Arc<Object>> {
        self.objects[kind as usize].get(name)
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Arc<Object>> {
        self.objects[kind as usize].values()
    }

    pub fn ours(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.all(Kind::Attachment).filter(|object| object.is_ours())
    }

    pub fn last_change(&self, kind: Kind) -> u64 {
        let last = self.history.iter().rfind(|change| change.kind == kind);
        last.map_or(0, |change| change.version)
    }

    pub fn reset_watches(&mut self) {
        for watch in std::mem::take(&mut self.watches).into_values() {
            let _ = watch.frames.send(Frame::Reset);
        }
    }
}

impl World {
    /// Stores an object, or removes one that is terminating and has no finalizer. Gives what the
    /// API server would answer, which after a removal has the old version.
    pub fn commit(&mut self, kind: Kind, mut object: Object) -> Arc<Object> {
        let objects = &mut self.store.objects[kind as usize];
        let old = objects.get(object.name()).cloned();
        if let Some(unchanged) = old.clone().filter(|old| **old == object) {
            return unchanged;
        }
        self.store.version += 1;
        let version = self.store.version;
        if old.is_none() {
            (object.born, object.metadata.uid) = (version, format!("uid-{version}"));
            object.metadata.creation_timestamp = Some(TIMESTAMP.into());
        }
        if object.is_terminating() {
            object.deleted.get_or_insert(version);
        }
        let is_gone = object.is_terminating() && object.metadata.finalizers.is_empty();
        let (event, mut shown) = match &old {
            None => ("ADDED", object.clone()),
            // The watch gets the last state that was stored, finalizers and all.
            Some(old) if is_gone => ("DELETED", Object::clone(old)),
            Some(_) => ("MODIFIED", object.clone()),
        };
        shown.metadata.resource_version = version.to_string();
        self.trace.note(format_args!("v{version} {event} {shown}"));
        let json = serde_json::to_string(&shown).unwrap();
        self.store.history.push(Change {
            kind,
            version,
            born: shown.born,
            line: format!("{{\"type\":\"{event}\",\"object\":{json}}}\n").into(),
        });
        let stored = Arc::new(if is_gone { object } else { shown });
        if is_gone {
            objects.remove(stored.name());
        } else {
            objects.insert(stored.name().into(), stored.clone());
        }
        self.store
            .watches
            .retain(|_, watch| !watch.frames.is_closed());
        for id in self.store.watches.keys().copied().collect::<Vec<_>>() {
            self.forward(id, self.store.history.len() - 1);
        }
        if kind == Kind::Attachment && is_gone {
            self.attachment_went(&stored);
        }
        stored
    }

    pub fn edit(&mut self, kind: Kind, name: &str, change: impl FnOnce(&mut Object)) -> Option<()> {
        let mut object = Object::clone(self.store.get(kind, name)?);
        change(&mut object);
        self.commit(kind, object);
        Some(())
    }

    pub fn delete(&mut self, kind: Kind, name: &str) -> Option<()> {
        self.edit(kind, name, |object| {
            object.metadata.deletion_timestamp = Some(TIMESTAMP.into());
        })
    }

    pub fn watch(
        &mut self,
        process: usize,
        kind: Kind,
        from: u64,
        length: Millis,
    ) -> mpsc::UnboundedReceiver<Frame> {
        let (frames, receiver) = mpsc::unbounded_channel();
        if from < self.store.compacted {
            self.count("watches expired");
            let status = json!({ "kind": "Status", "code": 410, "message": "too old" });
            let line = format!("{}\n", json!({ "type": "ERROR", "object": status }));
            let _ = frames.send(Frame::Line(0, line.into()));
            return receiver;
        }
        let (id, busy_until) = (self.serial(), self.now());
        let lags = self.strikes(Fault::WatchLag, 4);
        let lag = if lags { self.rng.u64(..10_000) } else { 0 };
        let watch = Watch {
            kind,
            process,
            frames,
            busy_until,
            lag,
        };
        self.store.watches.insert(id, watch);
        // Versions count from 1, so this is the first change after `from`.
        (from as usize..self.store.history.len()).for_each(|index| self.forward(id, index));
        self.after(length..=length, move |world| world.end_watch(id));
        receiver
    }

    fn forward(&mut self, id: u64, index: usize) {
        let change = &self.store.history[index];
        if self.store.watches[&id].kind == change.kind {
            let frame = Frame::Line(change.version, change.line.clone());
            let (process, born) = (self.store.watches[&id].process, change.born);
            self.show(process, born);
            self.send_frame(id, frame);
        }
    }

    fn send_frame(&mut self, id: u64, frame: Frame) {
        let soonest = self.now() + self.rng.u64(0..=self.server.watch_delay);
        let Some(watch) = self.store.watches.get_mut(&id) else {
            return;
        };
        let lag = if self.weather.stormy { watch.lag } else { 0 };
        watch.busy_until = watch.busy_until.max(soonest + lag);
        let (time, frames) = (watch.busy_until, watch.frames.clone());
        self.at(time, move |_| drop(frames.send(frame)));
    }

    fn end_watch(&mut self, id: u64) {
        let version = self.store.version;
        let object = json!({ "metadata": { "resourceVersion": version.to_string() } });
        let line = format!("{}\n", json!({ "type": "BOOKMARK", "object": object }));
        self.send_frame(id, Frame::Line(version, line.into()));
        self.store.watches.remove(&id);
    }

    fn take_a_watch(&mut self) -> Option<Watch> {
        let ids: Vec<u64> = self.store.watches.keys().copied().collect();
        self.store.watches.remove(&self.rng.choice(ids)?)
    }

    pub fn hold_watches_back(&mut self) -> Option<()> {
        let until = self.now() + self.rng.u64(200..8000);
        for watch in self.store.watches.values_mut() {
            if self.rng.bool() {
                watch.busy_until = watch.busy_until.max(until);
            }
        }
        Some(())
    }

    pub fn drop_watch(&mut self) -> Option<()> {
        self.take_a_watch()?.frames.send(Frame::Reset).ok()
    }

    pub fn silence_watch(&mut self) -> Option<()> {
        let watch = self.take_a_watch()?;
        self.store.silent.push(watch);
        Some(())
    }

    pub fn compact(&mut self) -> Option<()> {
        self.store.compacted = self.store.version;
        self.store.reset_watches();
        Some(())
    }
}
