//! One operation at a time on a volume.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::{Context, Kind, Result};

#[derive(Default)]
pub struct VolumeLocks(Arc<Mutex<HashSet<String>>>);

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
        if !lock(&self.0).insert(volume.clone()) {
            return Err(Kind::Aborted.error(format!("another call is at work on {volume}")));
        }
        let held = Held {
            busy: self.0.clone(),
            volume,
        };
        let task = tokio::spawn(async move {
            let result = work.await;
            match &result {
                Ok(_) => tracing::info!(volume = held.volume, "{operation} done"),
                Err(error) => tracing::warn!(
                    volume = held.volume,
                    error = error.message,
                    "{operation} failed"
                ),
            }
            drop(held);
            result
        });
        task.await.or_fail(Kind::Internal, operation)?
    }
}

struct Held {
    busy: Arc<Mutex<HashSet<String>>>,
    volume: String,
}

impl Drop for Held {
    fn drop(&mut self) {
        lock(&self.busy).remove(&self.volume);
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
