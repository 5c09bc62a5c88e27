//! The newest known state of each object of one kind, from lists, watches and replies in any order.

use std::collections::BTreeMap;

use super::wire::Meta;
use crate::Name;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    List,
    Watch,
    /// The reply to one of our requests, which can overtake the watch.
    Reply,
}

pub(crate) struct Store<T> {
    entries: BTreeMap<Name, Box<Entry<T>>>,
    /// Counts the lists.
    epoch: u32,
    listed: bool,
    /// Every change up to this `resourceVersion` has been seen.
    seen: u64,
}

pub(crate) struct Entry<T> {
    pub uid: Box<str>,
    pub version: u64,
    listed_in: u32,
    replied_in: u32,
    /// `None` once a reply showed it deleted, so that a lagging watch cannot bring it back.
    object: Option<T>,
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
            entries: BTreeMap::new(),
            epoch: 0,
            listed: false,
            seen: 0,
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

    pub fn entry(&self, name: &str) -> Option<&Entry<T>> {
        self.entries
            .get(name)
            .map(Box::as_ref)
            .filter(|entry| entry.object.is_some())
    }

    /// The store's own copy of a name, to share its memory.
    pub fn key(&self, name: &str) -> Option<&Name> {
        self.entries.get_key_value(name).map(|(key, _)| key)
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.entries.keys()
    }

    pub fn objects_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries
            .values_mut()
            .filter_map(|entry| entry.object.as_mut())
    }

    /// Whether a whole list has been seen.
    pub fn is_listed(&self) -> bool {
        self.listed
    }

    /// Makes [`Self::is_listed`] wait for the next list.
    pub fn distrust(&mut self) {
        self.listed = false;
    }

    /// Notes how far the watch has come.
    pub fn watched(&mut self, meta: &Meta) {
        self.seen = version(meta);
    }

    pub fn has_seen(&self, version: u64) -> bool {
        self.listed && self.seen >= version
    }

    /// The version that another store must have seen to know all that this one does. A deletion
    /// that only a reply has shown has none.
    pub fn known_until(&self) -> Option<u64> {
        let mut entries = self.entries.values();
        let newest = entries.try_fold(self.seen, |newest, entry| {
            entry.object.as_ref().map(|_| newest.max(entry.version))
        });
        newest.filter(|_| self.listed)
    }

    pub fn start_list(&mut self) {
        self.epoch += 1;
    }

    /// Removes what the list left out.
    pub fn end_list(&mut self, version: u64) -> Vec<Displaced<T>> {
        (self.listed, self.seen) = (true, version);
        let unlisted = self
            .entries
            .extract_if(.., |_, entry| entry.listed_in != self.epoch);
        unlisted
            .map(|(name, entry)| Displaced {
                name,
                old: entry.object,
                same_object: false,
            })
            .collect()
    }

    /// Whether this state is newer than the one held. A reply never adds an object: the watch may
    /// have told of its deletion already.
    pub fn admits(&mut self, meta: &Meta, origin: Origin) -> bool {
        let Some(entry) = self.entries.get_mut(meta.name.as_str()) else {
            return origin != Origin::Reply;
        };
        if origin == Origin::List {
            entry.listed_in = self.epoch;
            // A list begun after our last reply is the truth, even if etcd was restored since.
            if entry.replied_in != self.epoch {
                return true;
            }
        }
        let buried = entry.object.is_none() && *entry.uid == meta.uid;
        !buried && version(meta) > entry.version
    }

    /// Stores a state that [`Self::admits`] accepted. `name` is used if the store has no such key.
    pub fn put(&mut self, name: Name, meta: &Meta, origin: Origin, object: T) -> Displaced<T> {
        let name = self.key(&name).cloned().unwrap_or(name);
        let entry = self.entries.entry(name.clone()).or_insert_with(|| {
            Box::new(Entry {
                uid: "".into(),
                version: 0,
                listed_in: 0,
                replied_in: 0,
                object: None,
            })
        });
        let same_object = *entry.uid == meta.uid;
        if !same_object {
            entry.uid = meta.uid.as_str().into();
        }
        entry.version = version(meta);
        match origin {
            Origin::List => entry.listed_in = self.epoch,
            Origin::Reply => entry.replied_in = self.epoch,
            Origin::Watch => {}
        }
        Displaced {
            name,
            old: entry.object.replace(object),
            same_object,
        }
    }

    /// For an object that was deleted or is not ours, unless a newer one has its name.
    pub fn remove(&mut self, meta: &Meta) -> Option<Displaced<T>> {
        let entry = self.entries.get(meta.name.as_str())?;
        if *entry.uid != meta.uid && entry.version > version(meta) {
            return None;
        }
        let (name, entry) = self.entries.remove_entry(meta.name.as_str())?;
        Some(Displaced {
            name,
            old: entry.object,
            same_object: false,
        })
    }

    /// For a deletion that a reply showed. The entry stays until the watch or a list agrees.
    pub fn bury(&mut self, name: &str, uid: &str) -> Option<Displaced<T>> {
        let name = self.key(name)?.clone();
        let entry = self
            .entries
            .get_mut(&name)
            .filter(|entry| *entry.uid == *uid)?;
        entry.replied_in = self.epoch;
        Some(Displaced {
            name,
            old: Some(entry.object.take()?),
            same_object: false,
        })
    }
}

fn version(meta: &Meta) -> u64 {
    meta.resource_version.parse().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meta(uid: &str, version: u64) -> Meta {
        Meta {
            name: "a".into(),
            uid: uid.into(),
            resource_version: version.to_string(),
            ..Meta::default()
        }
    }

    /// Offers a state, and returns the version that the store holds afterwards.
    fn offer(store: &mut Store<u64>, uid: &str, version: u64, origin: Origin) -> Option<u64> {
        let meta = meta(uid, version);
        if store.admits(&meta, origin) {
            store.put("a".into(), &meta, origin, version);
        }
        store.get("a").copied()
    }

    fn holding(version: u64) -> Store<u64> {
        let mut store = Store::default();
        store.start_list();
        offer(&mut store, "first", version, Origin::List);
        store.end_list(1);
        store
    }

    #[test]
    fn a_lagging_watch_never_undoes_a_reply() {
        let mut store = holding(1);
        assert_eq!(offer(&mut store, "first", 5, Origin::Reply), Some(5));
        assert_eq!(offer(&mut store, "first", 3, Origin::Watch), Some(5));
        assert_eq!(offer(&mut store, "first", 6, Origin::Watch), Some(6));
    }

    #[test]
    fn a_deleted_object_never_comes_back() {
        let mut store = holding(1);
        store.bury("a", "first").unwrap();
        assert_eq!(offer(&mut store, "first", 2, Origin::Watch), None);
        store.remove(&meta("first", 3)).unwrap();
        assert_eq!(offer(&mut store, "first", 2, Origin::Reply), None);
        assert_eq!(offer(&mut store, "second", 4, Origin::Watch), Some(4));
    }

    #[test]
    fn an_old_deletion_spares_the_successor() {
        let mut store = holding(1);
        offer(&mut store, "second", 9, Origin::Reply);
        assert!(store.remove(&meta("first", 2)).is_none() && store.bury("a", "first").is_none());
        assert_eq!(store.get("a"), Some(&9));
    }

    #[test]
    fn a_list_yields_only_to_a_reply_that_came_while_it_ran() {
        let mut store = holding(1);
        store.start_list();
        offer(&mut store, "first", 9, Origin::Reply);
        assert_eq!(offer(&mut store, "first", 5, Origin::List), Some(9));
        assert!(store.end_list(1).is_empty());
        store.start_list();
        assert_eq!(
            offer(&mut store, "first", 2, Origin::List),
            Some(2),
            "etcd was restored"
        );
    }

    #[test]
    fn a_successor_must_have_seen_each_reply_and_each_deletion() {
        let mut store = holding(1);
        offer(&mut store, "first", 5, Origin::Reply);
        assert_eq!((store.known_until(), store.has_seen(5)), (Some(5), false));
        store.watched(&meta("first", 5));
        assert!(store.has_seen(5));
        store.bury("a", "first");
        assert_eq!(store.known_until(), None);
    }

    #[test]
    fn what_a_list_leaves_out_is_swept() {
        let mut store = holding(1);
        store.start_list();
        assert_eq!(store.end_list(1)[0].old, Some(1));
        assert_eq!(store.get("a"), None);
    }
}
