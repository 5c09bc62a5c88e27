//! Names grouped by a key.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
};

use crate::model::Name;

/// One ordered set of pairs: most keys have one name, so a set for each key would waste memory.
pub(crate) struct Index<K> {
    /// The key's digest comes first, so that a search need not fetch each key's text from memory.
    pairs: BTreeSet<(u64, K, Name)>,
}

impl<K> Default for Index<K> {
    fn default() -> Self {
        let pairs = BTreeSet::new();
        Self { pairs }
    }
}

impl<K: Ord + Hash + Clone> Index<K> {
    pub fn insert(&mut self, key: &K, name: &Name) {
        self.pairs.insert((digest(key), key.clone(), name.clone()));
    }

    pub fn remove(&mut self, key: &K, name: &Name) {
        self.pairs.remove(&(digest(key), key.clone(), name.clone()));
    }

    pub fn get<'a>(&'a self, key: &K) -> impl Iterator<Item = &'a Name> + use<'a, K> {
        self.pairs_of(key.clone()).map(|(.., name)| name)
    }

    /// The index's own copy of a key, if any name has it.
    pub fn key(&self, key: &K) -> Option<&K> {
        self.pairs_of(key.clone()).map(|(_, key, _)| key).next()
    }

    fn pairs_of(&self, key: K) -> impl Iterator<Item = &(u64, K, Name)> {
        // The empty name sorts first.
        let first = (digest(&key), key.clone(), Name::default());
        let from_key = self.pairs.range(first..);
        from_key.take_while(move |pair| pair.1 == key)
    }
}

pub(super) fn digest(value: &impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
