//! The objects of one kind, as a list gave them and as a watch keeps them.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::StreamExt;

use super::objects::Object;
use crate::apiserver::client::Api;
use crate::apiserver::watch::{Changes, follow};
use crate::model::Change;

/// Objects that have not been followed for this long are not fit to judge by.
const STALE: Duration = Duration::from_secs(20);

pub(super) struct Listed<T> {
    /// By [`Object::key`].
    objects: BTreeMap<String, T>,
    /// With the list's selectors.
    path: String,
    changes: Option<Changes<T>>,
    /// A new list, which replaces `objects` once it is whole.
    incoming: Vec<T>,
    behind_since: Option<Instant>,
}

impl<T: Object> Listed<T> {
    pub fn new(path: String) -> Self {
        Self {
            objects: BTreeMap::new(),
            path,
            changes: None,
            incoming: Vec::new(),
            behind_since: None,
        }
    }

    pub fn add(&mut self, objects: impl IntoIterator<Item = T>) {
        let wanted = objects.into_iter().filter(T::is_wanted);
        self.objects.extend(wanted.map(|it| (it.key(), it)));
    }

    /// Applies changes for ever. It may be dropped and called again, and then goes on where it was.
    pub async fn keep_up(&mut self, api: &Api) -> Result<()> {
        let is_fresh = self
            .behind_since
            .is_none_or(|since| since.elapsed() < STALE);
        ensure!(
            is_fresh,
            "cannot follow the {}; reading everything again",
            T::RESOURCE
        );
        let start = || follow(api.clone(), self.path.clone(), Duration::ZERO);
        self.changes.get_or_insert_with(start);
        while let Some(changes) = &mut self.changes
            && let Some(change) = changes.next().await
        {
            match change {
                Change::Away(_) | Change::ListStarts => {
                    self.behind_since.get_or_insert_with(Instant::now);
                    self.incoming.clear();
                }
                Change::Listed(page) => self.incoming.extend(page.into_iter().filter(T::is_wanted)),
                Change::ListEnds(_) => {
                    let objects = std::mem::take(&mut self.incoming);
                    self.behind_since = None;
                    self.objects.clear();
                    self.add(objects);
                }
                Change::Applied(object) => self.add([object]),
                Change::Deleted(object) => drop(self.objects.remove(&object.key())),
            }
        }
        Ok(())
    }
}

impl<T> Deref for Listed<T> {
    type Target = BTreeMap<String, T>;

    fn deref(&self) -> &Self::Target {
        &self.objects
    }
}

/// Each object, or none if they were not read.
pub(super) fn all<T>(listed: &Option<Listed<T>>) -> impl Iterator<Item = &T> {
    listed.iter().flat_map(|listed| listed.values())
}
