//! Names grouped by a key.

use std::collections::BTreeSet;

use crate::Name;

/// One ordered set of pairs: most keys have one name, so a set for each key would waste memory.
#[derive(Default)]
pub(crate) struct Index {
    pairs: BTreeSet<(Name, Name)>,
    /// The empty name, which sorts first.
    least: Name,
}

impl Index {
    pub fn insert(&mut self, key: &Name, name: &Name) {
        self.pairs.insert((key.clone(), name.clone()));
    }

    pub fn remove(&mut self, key: &Name, name: &Name) {
        self.pairs.remove(&(key.clone(), name.clone()));
    }

    pub fn get<'a>(&'a self, key: &Name) -> impl Iterator<Item = &'a Name> + use<'a> {
        let key = key.clone();
        let from_key = self.pairs.range((key.clone(), self.least.clone())..);
        from_key
            .take_while(move |pair| pair.0 == key)
            .map(|pair| &pair.1)
    }

    /// The index's own copy of a key, if any name has it.
    pub fn key(&self, key: &Name) -> Option<&Name> {
        let (found, _) = self
            .pairs
            .range((key.clone(), self.least.clone())..)
            .next()?;
        (found == key).then_some(found)
    }
}
