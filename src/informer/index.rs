//! Names grouped by a key.

use std::collections::BTreeSet;

use crate::model::Name;

/// One ordered set of pairs: most keys have one name, so a set for each key would waste memory.
pub(crate) struct Index<K> {
    pairs: BTreeSet<(K, Name)>,
}

impl<K> Default for Index<K> {
    fn default() -> Self {
        let pairs = BTreeSet::new();
        Self { pairs }
    }
}

impl<K: Ord + Clone> Index<K> {
    pub fn insert(&mut self, key: &K, name: &Name) {
        self.pairs.insert((key.clone(), name.clone()));
    }

    pub fn remove(&mut self, key: &K, name: &Name) {
        self.pairs.remove(&(key.clone(), name.clone()));
    }

    pub fn get<'a>(&'a self, key: &K) -> impl Iterator<Item = &'a Name> + use<'a, K> {
        self.pairs_of(key.clone()).map(|(_, name)| name)
    }

    /// The index's own copy of a key, if any name has it.
    pub fn key(&self, key: &K) -> Option<&K> {
        self.pairs_of(key.clone()).map(|(key, _)| key).next()
    }

    fn pairs_of(&self, key: K) -> impl Iterator<Item = &(K, Name)> {
        // The empty name sorts first.
        let from_key = self.pairs.range((key.clone(), Name::default())..);
        from_key.take_while(move |pair| pair.0 == key)
    }
}
