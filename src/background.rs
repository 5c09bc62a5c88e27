//! The tokio tasks that carry connections, tied to the life of whoever uses those connections.
//!
//! Left to itself, hyper finishes a dial or a goodbye first, for as long as the other side likes.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::task::{AbortHandle, JoinHandle};

/// Dropping its last clone ends all that its spawners started.
#[derive(Clone, Default)]
pub(crate) struct Background(Arc<Running>);

/// hyper's executor. It is weak because the spawned futures hold copies of it.
#[derive(Clone)]
pub(crate) struct Spawner(Weak<Running>);

#[derive(Default)]
struct Running(Mutex<Vec<AbortHandle>>);

impl Background {
    pub fn spawner(&self) -> Spawner {
        Spawner(Arc::downgrade(&self.0))
    }
}

impl Spawner {
    pub fn spawn<F>(&self, future: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let spawned = tokio::spawn(future);
        match self.0.upgrade() {
            Some(running) => {
                let mut running = running.0.lock().unwrap_or_else(PoisonError::into_inner);
                running.retain(|earlier| !earlier.is_finished());
                running.push(spawned.abort_handle());
            }
            None => spawned.abort(),
        }
        spawned
    }
}

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Spawner {
    fn execute(&self, future: F) {
        self.spawn(future);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let running = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        running.iter().for_each(AbortHandle::abort);
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    #[tokio::test]
    async fn nothing_outlives_its_owner_or_starts_after_it() {
        let background = Background::default();
        let spawner = background.spawner();
        assert_eq!(spawner.spawn(async { 7 }).await.unwrap(), 7);
        let before = spawner.spawn(pending::<()>());
        drop(background);
        let after = spawner.spawn(pending::<()>());
        assert!(before.await.unwrap_err().is_cancelled());
        assert!(after.await.unwrap_err().is_cancelled());
    }
}
