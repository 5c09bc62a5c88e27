//! Attach and verify, for any back end: ask, request, poll, and only then report success.
//!
//! Each call starts from what the back end shows, so it finishes whatever an earlier call, or an
//! earlier process, left under way. The caller holds the volume's lock.

mod recent;
#[cfg(test)]
mod tests;
mod view;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use self::recent::{Effect, Recent, Request};
use self::view::{State, View};
use crate::backend::{Backend, Detach, Device, Direction, Host, Step, Wanted};
use crate::deadline::{Check, Deadline};
use crate::error::{Kind, Result};
use crate::host;

pub struct Attacher<B> {
    backend: Arc<B>,
    /// This machine, if the process also runs the node service.
    host: Option<Arc<dyn Host>>,
    recent: Recent,
}

/// The subject of one call.
pub struct Job<'a, B: Backend> {
    pub volume: &'a B::Volume,
    pub node: &'a B::Node,
    pub deadline: Deadline,
}

impl<B: Backend> Job<'_, B> {
    fn request(&self, direction: Direction) -> Request {
        Request {
            volume: self.volume.to_string(),
            node: self.node.to_string(),
            direction,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    ReadWrite,
    ReadOnly,
    /// Read-only, and other nodes may have the disk too.
    Shared,
}

impl<B: Backend> Attacher<B> {
    pub fn new(backend: Arc<B>, host: Option<Arc<dyn Host>>) -> Self {
        Self {
            backend,
            host,
            recent: Recent::new(B::FEATURES.stale_for),
        }
    }

    pub async fn publish(&self, job: &Job<'_, B>, access: Access) -> Result<Device> {
        self.await_hidden(job, Direction::Detach).await?;
        let found = match self.ask(job).await {
            Some(view) => self.await_rest(job, access, &view).await?,
            None => None,
        };
        let device = match found {
            Some(device) => device,
            None => {
                let path = self.request_attach(job, access).await?;
                self.await_attached(job, access, path.as_deref()).await?
            }
        };
        self.observe(job, Step::Attached).await?;
        if device.read_only != (access != Access::ReadWrite) {
            let mode = if device.read_only {
                "read-only"
            } else {
                "read-write"
            };
            return Err(
                Kind::Clash.error(format!("volume {} is already attached {mode}", job.volume))
            );
        }
        Ok(device)
    }

    pub async fn unpublish(&self, job: &Job<'_, B>) -> Result<()> {
        self.await_hidden(job, Direction::Attach).await?;
        let first = self.ask(job).await.map(|view| view.state(job.node));
        let seems_detached = first == Some(State::Detached);
        // The read may be from before another replica's attach. One of our own is waited for below.
        let accepted = match seems_detached && self.recent.has(&job.request(Direction::Attach)) {
            true => false,
            false => match self.request_detach(job).await {
                // A policy that goes by tags allows nothing on what no longer exists.
                Err(error) if error.kind == Kind::Denied && seems_detached => false,
                answer => answer? == Detach::Accepted,
            },
        };
        self.await_detached(job, accepted).await?;
        self.await_paths_gone(job, first).await?;
        self.observe(job, Step::Detached).await
    }

    /// Unpublishes from the nodes that the disk lists, and those that it may not list yet.
    pub async fn unpublish_everywhere(&self, volume: &B::Volume, deadline: Deadline) -> Result<()> {
        let recent = self.recent.nodes(&volume.to_string());
        let disk = deadline.retry(|| self.backend.disk(volume)).await?;
        let listed = disk.into_iter().flat_map(|disk| disk.attachments);
        let mut nodes: Vec<_> = listed.map(|each| each.node).collect();
        for node in recent.iter().filter_map(|node| node.parse().ok()) {
            if !nodes.contains(&node) {
                nodes.push(node);
            }
        }
        for node in &nodes {
            self.unpublish(&Job {
                volume,
                node,
                deadline,
            })
            .await?;
        }
        Ok(())
    }

    async fn look(&self, job: &Job<'_, B>) -> Result<View<B::Node>> {
        let disk = self.backend.disk(job.volume);
        let slot = self.backend.slot(job.volume, job.node);
        let (disk, slot) = futures::future::try_join(disk, slot).await?;
        Ok(View { disk, slot })
    }

    /// The first look. If it fails, most of the time is left to try the request anyway.
    async fn ask(&self, job: &Job<'_, B>) -> Option<View<B::Node>> {
        let deadline = job.deadline.at_most(job.deadline.left() / 3);
        let view = deadline.retry(|| self.look(job)).await;
        view.inspect_err(|error| {
            tracing::warn!(volume = %job.volume, error = error.message, "cannot tell whether it is attached");
        })
        .ok()
    }

    async fn observe(&self, job: &Job<'_, B>, step: Step) -> Result<()> {
        job.deadline
            .retry(|| self.backend.observe(job.volume, job.node, step))
            .await
    }

    async fn await_hidden(&self, job: &Job<'_, B>, direction: Direction) -> Result<()> {
        job.deadline
            .retry(|| self.backend.await_hidden(job.node, direction))
            .await
    }

    /// The state in `view`, or an error if Publish can only fail.
    async fn judge(&self, job: &Job<'_, B>, access: Access, view: &View<B::Node>) -> Result<State> {
        view.check_publishable(job.volume, job.node, access == Access::Shared)?;
        let state = view.state(job.node);
        if let State::Changing(step) = state {
            self.observe(job, step).await?;
        }
        Ok(match state {
            State::Attached(_) if self.recent.has(&job.request(Direction::Detach)) => {
                State::Disputed("a recent detach does not show yet".into())
            }
            state => state,
        })
    }

    /// Lets an attach or detach that is under way end. Returns the device if that leaves one.
    async fn await_rest(
        &self,
        job: &Job<'_, B>,
        access: Access,
        first: &View<B::Node>,
    ) -> Result<Option<Device>> {
        if let State::Detached | State::OnlyOnMachine = self.judge(job, access, first).await? {
            return Ok(None);
        }
        let check = || async {
            Ok(
                match self.judge(job, access, &self.look(job).await?).await? {
                    State::Detached | State::OnlyOnMachine => Check::Done(None),
                    State::Attached(device) => Check::Done(Some(device)),
                    state => Check::Pending(state.to_string()),
                },
            )
        };
        job.deadline.poll(check).await
    }

    /// Returns the device path to expect, which is unknown if the disk was attached already.
    async fn request_attach(&self, job: &Job<'_, B>, access: Access) -> Result<Option<String>> {
        let attach = || async {
            let attempt = self.recent.begin(job.request(Direction::Attach));
            let read_only = access != Access::ReadWrite;
            let result = self.backend.attach(job.volume, job.node, read_only).await;
            attempt.end(match &result {
                Ok(_) => Effect::Accepted,
                Err(error) if error.kind == Kind::InUse || error.kind.leaves_doubt() => {
                    Effect::Unknown
                }
                Err(_) => Effect::None,
            });
            result
        };
        match job.deadline.retry(attach).await {
            // To this node, if the reply to an earlier try was lost. The next look tells.
            // Among readers it would not, as other nodes are expected there.
            Err(error) if error.kind == Kind::InUse && access != Access::Shared => {
                self.await_hidden(job, Direction::Detach).await?;
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    async fn await_attached(
        &self,
        job: &Job<'_, B>,
        access: Access,
        path: Option<&str>,
    ) -> Result<Device> {
        let check = || async {
            Ok(
                match self.judge(job, access, &self.look(job).await?).await? {
                    State::Attached(device) => match path {
                        Some(path) if path != device.path => Check::Pending(format!(
                            "the disk shows at {}, not at {path}",
                            device.path
                        )),
                        _ => Check::Done(device),
                    },
                    state => Check::Pending(state.to_string()),
                },
            )
        };
        job.deadline.poll(check).await
    }

    async fn request_detach(&self, job: &Job<'_, B>) -> Result<Detach> {
        let detach = || async {
            let attempt = self.recent.begin(job.request(Direction::Detach));
            let result = self.backend.detach(job.volume, job.node).await;
            attempt.end(match &result {
                Ok(Detach::Accepted) => Effect::Accepted,
                Err(error) if error.kind.leaves_doubt() => Effect::Unknown,
                _ => Effect::None,
            });
            result
        };
        job.deadline.retry(detach).await
    }

    /// Until a detach is `accepted`, one is requested whenever the disk turns up.
    async fn await_detached(&self, job: &Job<'_, B>, accepted: bool) -> Result<()> {
        let accepted = AtomicBool::new(accepted);
        let check = || async {
            let in_doubt = self.recent.has(&job.request(Direction::Attach));
            Ok(match self.look(job).await?.state(job.node) {
                State::Detached if in_doubt => {
                    Check::Pending("a recent attach does not show yet".into())
                }
                State::Detached => Check::Done(()),
                state => {
                    let is_leaving = state == State::Changing(Step::Detaching) && !in_doubt;
                    if !is_leaving && !accepted.load(Ordering::Relaxed) {
                        let answer = self.request_detach(job).await?;
                        accepted.store(answer == Detach::Accepted, Ordering::Relaxed);
                    }
                    Check::Pending(state.to_string())
                }
            })
        };
        job.deadline.poll(check).await
    }

    /// A cloud may say "detached" before the guest has let go. Only that guest can see it.
    async fn await_paths_gone(&self, job: &Job<'_, B>, before: Option<State>) -> Result<()> {
        let Some(host) = self
            .host
            .as_ref()
            .filter(|host| host.node_id() == job.node.to_string())
        else {
            return Ok(());
        };
        let device_path = match before {
            Some(State::Attached(device)) => Some(device.path),
            _ => None,
        };
        let wanted = Wanted {
            volume_id: job.volume.to_string(),
            device_path,
            partition: None,
        };
        let check = || async {
            match host::find(host, &wanted).await {
                Ok(Some(path)) => Ok(Check::Pending(format!("{} still exists", path.display()))),
                Err(error) if error.kind != Kind::NotFound => Err(error),
                _ => Ok(Check::Done(())),
            }
        };
        job.deadline.poll(check).await
    }
}
