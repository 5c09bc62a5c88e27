//! Logs, metrics and health, and the HTTP routes that show the last two.
//!
//! ```text
//! tracing events, from anywhere ──▶ logs ─────▶ stderr
//! the controller's Measurements ──▶ metrics ─┬▶ http: /metrics, /readyz, /healthz
//! the controller's Health, the Lease ────────┘
//! ```

pub(crate) mod http;
pub(crate) mod logs;
pub(crate) mod metrics;

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use metrics::Metrics;
use tokio::time::Instant;

use crate::controller;

/// How long past its Lease a leader counts as healthy, as in the Go sidecar.
const LEASE_GRACE: Duration = Duration::from_secs(20);

pub(crate) struct Telemetry {
    pub metrics: Metrics,
    ready: Mutex<Result<(), &'static str>>,
    lease_deadline: Mutex<Option<Instant>>,
}

impl Telemetry {
    pub fn new() -> prometheus::Result<Self> {
        Ok(Self {
            metrics: Metrics::new()?,
            ready: Mutex::new(Err("the driver is not ready")),
            lease_deadline: Mutex::new(None),
        })
    }

    pub fn render(&self) -> String {
        self.metrics.render()
    }

    pub fn ready(&self) -> Result<(), &'static str> {
        *lock(&self.ready)
    }

    pub fn set_health(&self, health: controller::Health) {
        self.metrics.set_health(health);
        *lock(&self.ready) = match (health.has_driver, health.has_listed) {
            (false, _) => Err("the driver is not ready"),
            (true, false) => Err("the objects are not listed yet"),
            (true, true) => Ok(()),
        };
    }

    pub fn lease_healthy(&self) -> Result<(), &'static str> {
        match *lock(&self.lease_deadline) {
            Some(deadline) if Instant::now() > deadline + LEASE_GRACE => {
                Err("the Lease is not being renewed")
            }
            _ => Ok(()),
        }
    }

    /// `None` on a standby.
    pub fn set_lease_deadline(&self, deadline: Option<Instant>) {
        self.metrics.lease_held.set(deadline.is_some().into());
        *lock(&self.lease_deadline) = deadline;
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
