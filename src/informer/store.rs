//! The newest known state of each object of one kind, from lists, watches and replies.
//!
//! A `resourceVersion` is opaque, and goes back when etcd is restored, so versions are only ever
//! compared for equality. Three rules put the states in order instead:
//!
//! 1. A list is the truth. The reply to a request that it overlapped is dropped.
//! 2. The watch brings every later state, in order.
//! 3. A reply can overtake the watch. It then stands until the watch brings the same version.

use std::collections::HashMap;

use super::index::digest;
use crate::model::{Name, wire::Meta};

pub(crate) struct Store<T> {
    entries: HashMap<Name, Box<Entry<T>>>,
    /// The newest request in flight about each object.
    requests: HashMap<Name, InFlight>,
    tickets: u64,
    /// Counts the lists.
    lists: u32,
    listed: bool,
    /// How far the watch and the replies have come, if versions are numbers. Only for a handover.
    watched: Option<u64>,
    replied: Option<u64>,
}

struct Entry<T> {
    uid: Name,
    version: Version,
    listed_in: u32,
    /// A reply brought this state, and the watch has yet to.
    ahead: bool,
    /// `None` once a reply showed it deleted, so that a lagging watch cannot bring it back.
    object: Option<T>,
}

/// A digest of a `resourceVersion`.
#[derive(Clone, Copy, PartialEq)]
struct Version(u64);

/// Ties a reply to the moment at which its request was sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ticket(u64);

struct InFlight {
    ticket: Ticket,
    /// The version held when it was sent.
    held: Option<Version>,
    /// The versions that the watch has brought since.
    watched: Vec<Version>,
}

/// How a reply compares with what the store holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Freshness {
    /// The watch has yet to bring it.
    Ahead,
    /// The store has no such object. The watch may have passed it over, or be behind.
    Unwatched,
    /// The store holds this state or a later one.
    Known,
    /// There is no telling, so the object must be read again.
    Unknown,
}

/// What an update displaced.
pub(crate) struct Displaced<T> {
    pub name: Name,
    pub old: Option<T>,
    /// The new state is of the same object, not of another under its name.
    pub same_object: bool,
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self {
            entries: HashMap::new(),
            requests: HashMap::new(),
            tickets: 0,
            lists: 0,
            listed: false,
            watched: None,
            replied: None,
        }
    }
}

impl<T> Store<T> {
    pub fn get(&self, name: &str) -> Option<&T> {
        self.entries.get(name)?.object.as_ref()
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut T> {
        self.entries.get_mut(name)?.object.as_mut()
    }

    pub fn uid(&self, name: &str) -> Option<&Name> {
        let entry = self.entries.get(name)?;
        entry.object.as_ref().map(|_| &entry.uid)
    }

    /// The store's own copy of a name, to share its memory.
    pub fn key(&self, name: &str) -> Option<&Name> {
        self.entries.get_key_value(name).map(|(key, _)| key)
    }

    /// Sorted, so that the same inputs always have the same effects.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        let mut names = Vec::from_iter(self.entries.keys());
        names.sort_unstable();
        names.into_iter()
    }

    pub fn objects_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries
            .values_mut()
            .filter_map(|entry| entry.object.as_mut())
    }

    /// Whether a whole list has been seen, and nothing since has called for another.
    pub fn is_listed(&self) -> bool {
        self.listed
    }

    /// Makes [`Self::is_listed`] wait for the next list.
    pub fn distrust(&mut self) {
        self.listed = false;
        self.lists += 1;
        self.requests.clear();
    }

    pub fn start_list(&mut self) {
        self.distrust();
    }

    /// Removes what the list left out.
    pub fn end_list(&mut self, version: &str) -> Vec<Displaced<T>> {
        (self.listed, self.watched, self.replied) = (true, version.parse().ok(), None);
        self.requests.clear();
        let unlisted = self.entries.extract_if(|_, it| it.listed_in != self.lists);
        let mut unlisted = Vec::from_iter(unlisted.map(|(name, entry)| gone(name, *entry)));
        unlisted.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        unlisted
    }

    /// Takes note of a watch's event, and says whether to apply it.
    pub fn watch_brings(&mut self, meta: &Meta, deleted: bool) -> bool {
        let version = Version::of(meta);
        self.watched = meta.resource_version.parse().ok();
        if let Some(request) = self.requests.get_mut(meta.name.as_str()) {
            request.watched.push(version);
        }
        let entry = self.entries.get(meta.name.as_str());
        entry.filter(|entry| entry.ahead).is_none_or(|entry| {
            let caught_up = deleted || (entry.version == version && entry.object.is_some());
            *entry.uid == meta.uid && caught_up
        })
    }

    /// For a request that is about to be sent. Close it with [`Self::answer`].
    pub fn ask(&mut self, name: &Name) -> Ticket {
        self.tickets += 1;
        let request = InFlight {
            ticket: Ticket(self.tickets),
            held: self.entries.get(name).map(|entry| entry.version),
            watched: Vec::new(),
        };
        self.requests.insert(name.clone(), request);
        Ticket(self.tickets)
    }

    /// `reply` is `None` for a request that brought no object.
    pub fn answer(&mut self, name: &str, ticket: Ticket, reply: Option<&Meta>) -> Freshness {
        let number = reply.and_then(|meta| meta.resource_version.parse().ok());
        self.replied = self.replied.max(number);
        let is_newest = self.requests.get(name).is_some_and(|r| r.ticket == ticket);
        let request = is_newest.then(|| self.requests.remove(name)).flatten();
        let Some(InFlight { held, watched, .. }) = request.filter(|_| self.listed) else {
            return Freshness::Unknown;
        };
        match (held, reply.map(Version::of)) {
            (_, Some(version)) if held == Some(version) || watched.contains(&version) => {
                Freshness::Known
            }
            (Some(_), _) => Freshness::Ahead,
            (None, _) if watched.is_empty() => Freshness::Unwatched,
            (None, _) => Freshness::Unknown,
        }
    }

    /// `name` is used if the store has no such key.
    pub fn put(
        &mut self,
        name: Name,
        uid: Name,
        meta: &Meta,
        ahead: bool,
        object: T,
    ) -> Displaced<T> {
        let name = self.key(&name).cloned().unwrap_or(name);
        let entry = Box::new(Entry {
            uid,
            version: Version::of(meta),
            listed_in: self.lists,
            ahead,
            object: Some(object),
        });
        let old = self.entries.insert(name.clone(), entry);
        Displaced {
            name,
            same_object: old.as_ref().is_some_and(|old| *old.uid == meta.uid),
            old: old.and_then(|old| old.object),
        }
    }

    /// For an object that was deleted or is not ours.
    pub fn remove(&mut self, name: &str) -> Option<Displaced<T>> {
        let (name, entry) = self.entries.remove_entry(name)?;
        Some(gone(name, *entry))
    }

    /// For a deletion that a reply showed. The entry stays until the watch or a list agrees.
    pub fn bury(&mut self, name: &str, uid: &str) -> Option<Displaced<T>> {
        let name = self.key(name)?.clone();
        let entry = self.entries.get_mut(&name)?;
        let old = entry.object.take_if(|_| *entry.uid == *uid)?;
        entry.ahead = true;
        Some(Displaced {
            name,
            old: Some(old),
            same_object: false,
        })
    }

    pub fn has_seen(&self, version: u64) -> bool {
        self.listed && self.watched >= Some(version)
    }

    /// The version that another store must have seen to know all that this one does. A deletion
    /// that only a reply has shown has none.
    pub fn known_until(&self) -> Option<u64> {
        let is_whole = self.listed && self.entries.values().all(|entry| entry.object.is_some());
        let watched = self.watched.filter(|_| is_whole)?;
        Some(watched).max(self.replied)
    }
}

fn gone<T>(name: Name, entry: Entry<T>) -> Displaced<T> {
    Displaced {
        name,
        old: entry.object,
        same_object: false,
    }
}

impl Version {
    fn of(meta: &Meta) -> Self {
        Self(digest(&meta.resource_version))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Holds object `a`. Each state is its own version.
    struct Held(Store<String>);

    fn meta(uid: &str, version: &str) -> Meta {
        Meta {
            name: "a".into(),
            uid: uid.into(),
            resource_version: version.into(),
            ..Meta::default()
        }
    }

    impl Held {
        fn new(version: &str) -> Self {
            let mut held = Self(Store::default());
            held.list(version);
            held
        }

        fn put(&mut self, uid: &str, version: &str, ahead: bool) {
            let meta = meta(uid, version);
            self.0
                .put("a".into(), uid.into(), &meta, ahead, version.into());
        }

        fn list(&mut self, version: &str) {
            self.0.start_list();
            self.put("first", version, false);
            self.0.end_list(version);
        }

        fn watch(&mut self, uid: &str, version: &str) -> Option<&str> {
            if self.0.watch_brings(&meta(uid, version), false) {
                self.put(uid, version, false);
            }
            self.0.get("a").map(String::as_str)
        }

        fn delete(&mut self, uid: &str, version: &str) {
            if self.0.watch_brings(&meta(uid, version), true) {
                self.0.remove("a");
            }
        }

        fn ask(&mut self) -> Ticket {
            self.0.ask(&"a".into())
        }

        fn reply(&mut self, ticket: Ticket, uid: &str, version: &str) -> Freshness {
            let freshness = self.0.answer("a", ticket, Some(&meta(uid, version)));
            if freshness == Freshness::Ahead {
                self.put(uid, version, true);
            }
            freshness
        }
    }

    #[test]
    fn a_lagging_watch_never_undoes_a_reply() {
        let mut held = Held::new("z");
        let ticket = held.ask();
        held.reply(ticket, "first", "m");
        assert_eq!(held.watch("first", "x"), Some("m"));
        assert_eq!(held.watch("first", "m"), Some("m"));
        assert_eq!(held.watch("first", "b"), Some("b"));
    }

    #[test]
    fn a_late_reply_never_undoes_the_watch() {
        let mut held = Held::new("z");
        let ticket = held.ask();
        held.watch("first", "m");
        held.watch("first", "b");
        assert_eq!(held.reply(ticket, "first", "m"), Freshness::Known);
        assert_eq!(held.watch("first", "a"), Some("a"));
    }

    #[test]
    fn a_deleted_object_never_comes_back() {
        let mut held = Held::new("1");
        held.0.bury("a", "first").unwrap();
        assert_eq!(held.watch("first", "2"), None);
        held.delete("first", "3");
        assert_eq!(held.watch("second", "4"), Some("4"));
    }

    #[test]
    fn an_old_deletion_spares_the_successor() {
        let mut held = Held::new("1");
        let ticket = held.ask();
        held.reply(ticket, "second", "9");
        held.delete("first", "2");
        assert!(held.0.bury("a", "first").is_none());
        assert_eq!(held.0.get("a").unwrap(), "9");
    }

    #[test]
    fn a_list_is_the_truth_whatever_its_versions() {
        let mut held = Held::new("50");
        let ticket = held.ask();
        held.reply(ticket, "first", "90");
        let overlapped = held.ask();
        held.list("20");
        assert_eq!(held.reply(overlapped, "first", "91"), Freshness::Unknown);
        assert_eq!(held.watch("first", "21"), Some("21"));
    }

    #[test]
    fn only_the_newest_request_about_an_object_counts() {
        let mut held = Held::new("1");
        let (older, newer) = (held.ask(), held.ask());
        assert_eq!(held.reply(older, "first", "2"), Freshness::Unknown);
        assert_eq!(held.reply(newer, "first", "3"), Freshness::Ahead);
    }

    #[test]
    fn a_reply_about_an_object_that_was_not_held_yields_to_any_event() {
        let mut held = Held::new("1");
        held.delete("first", "2");
        let ticket = held.ask();
        assert_eq!(held.reply(ticket, "second", "3"), Freshness::Unwatched);
        let ticket = held.ask();
        held.delete("second", "4");
        assert_eq!(held.reply(ticket, "second", "3"), Freshness::Unknown);
    }

    #[test]
    fn a_successor_must_have_seen_each_reply_and_each_deletion() {
        let mut held = Held::new("1");
        let ticket = held.ask();
        held.reply(ticket, "first", "5");
        assert_eq!((held.0.known_until(), held.0.has_seen(5)), (Some(5), false));
        held.watch("first", "5");
        assert!(held.0.has_seen(5));
        held.0.bury("a", "first");
        assert_eq!(held.0.known_until(), None);
        assert_eq!(Held::new("opaque").0.known_until(), None);
    }

    #[test]
    fn what_a_list_leaves_out_is_swept() {
        let mut held = Held::new("1");
        held.0.start_list();
        assert_eq!(held.0.end_list("1")[0].old.as_deref(), Some("1"));
        assert_eq!(held.0.get("a"), None);
    }
}
