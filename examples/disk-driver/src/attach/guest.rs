//! Waiting for a device to come or go, where the controller runs on the machine in question.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{Host, Wanted};
use crate::deadline::{Check, Deadline};
use crate::error::{Kind, Result};
use crate::host;

#[derive(Clone)]
pub struct Guest {
    pub host: Arc<dyn Host>,
    /// How long a device may take to appear.
    pub patience: Duration,
}

impl Guest {
    /// Returns false as soon as `gives_up` does.
    pub async fn await_device(
        &self,
        wanted: &Wanted,
        deadline: Deadline,
        gives_up: impl Fn() -> bool,
    ) -> Result<bool> {
        let check = || async {
            Ok(match self.find(wanted).await? {
                Some(_) => Check::Done(true),
                None if gives_up() => Check::Done(false),
                None => Check::Pending(host::absence(&*self.host, wanted)),
            })
        };
        deadline.poll(check).await
    }

    /// A cloud may say "detached" before the guest has let go.
    pub async fn await_no_device(&self, wanted: &Wanted, deadline: Deadline) -> Result<()> {
        let check = || async {
            Ok(match self.find(wanted).await? {
                Some(path) => Check::Pending(format!("{} still exists", path.display())),
                None => Check::Done(()),
            })
        };
        deadline.poll(check).await
    }

    async fn find(&self, wanted: &Wanted) -> Result<Option<PathBuf>> {
        match host::find(&self.host, wanted).await {
            Err(error) if error.kind == Kind::NotFound => Ok(None),
            found => found,
        }
    }
}
