//! One operation at a time on a volume.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::{Context, Kind, Result};

#[derive(Default)]
pub struct VolumeLocks(Arc<Mutex<Vec<Key>>>);

/// A volume, and the node if only that is held.
type Key = (String, Option<String>);

impl VolumeLocks {
    /// Runs `work` alone on `volume`, or fails at once if the volume is busy.
    ///
    /// tonic drops a handler whose caller hangs up, but `mkfs` or a request to a cloud goes on.
    /// So the work runs as a task of its own, and holds the volume until it has really ended.
    pub async fn run<T: Send + 'static>(
        &self,
        operation: &'static str,
        volume: String,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.run_on(operation, volume, None, work).await
    }

    /// With a `node`, work on the same volume for other nodes may run beside it.
    pub async fn run_on<T: Send + 'static>(
        &self,
        operation: &'static str,
        volume: String,
        node: Option<String>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let held = self.hold((volume, node))?;
        let task = tokio::spawn(async move {
            let result = work.await;
            match &result {
                Ok(_) => tracing::info!(volume = held.key.0, "{operation} done"),
                Err(error) => tracing::warn!(
                    volume = held.key.0,
                    error = error.message,
                    "{operation} failed"
                ),
            }
            drop(held);
            result
        });
        task.await.or_fail(Kind::Internal, operation)?
    }

    fn hold(&self, key: Key) -> Result<Held> {
        let (mut busy, (volume, node)) = (lock(&self.0), &key);
        let overlaps = |other: &Option<String>| node.is_none() || other.is_none() || node == other;
        if busy.iter().any(|it| it.0 == *volume && overlaps(&it.1)) {
            return Err(Kind::Aborted.error(format!("another call is at work on {volume}")));
        }
        busy.push(key.clone());
        let busy = self.0.clone();
        Ok(Held { busy, key })
    }
}

struct Held {
    busy: Arc<Mutex<Vec<Key>>>,
    key: Key,
}

impl Drop for Held {
    fn drop(&mut self) {
        lock(&self.busy).retain(|key| *key != self.key);
    }
}

/// Locks a mutex whose data is sound between any two statements, so poison means nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_volume_stays_held_until_abandoned_work_ends() {
        let locks = VolumeLocks::default();
        let work = |seconds| async move {
            sleep(Duration::from_secs(seconds)).await;
            Ok(())
        };
        let abandoned = timeout(
            Duration::from_secs(1),
            locks.run("stage", "a".into(), work(10)),
        );
        assert!(abandoned.await.is_err());

        let busy = locks.run("stage", "a".into(), work(0)).await;
        assert_eq!(busy.unwrap_err().kind, Kind::Aborted);
        locks.run("stage", "b".into(), work(10)).await.unwrap();
        locks.run("stage", "a".into(), work(0)).await.unwrap();
    }
}
