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
    sync::{Mutex, PoisonError},
    time::Duration,
};

use metrics::Metrics;
use tokio::time::Instant;

use crate::controller;

/// How long past its Lease a leader counts as healthy, as in the Go sidecar.
const LEASE_GRACE: Duration = Duration::from_secs(20);

pub(crate) struct Telemetry {
    pub metrics: Metrics,
    health: Mutex<Health>,
}

#[derive(Clone, Copy)]
struct Health {
    ready: Result<(), &'static str>,
    lease_deadline: Option<Instant>,
}

impl Telemetry {
    pub fn new() -> prometheus::Result<Self> {
        let health = Health {
            ready: Err("the driver is not ready"),
            lease_deadline: None,
        };
        Ok(Self {
            metrics: Metrics::new()?,
            health: Mutex::new(health),
        })
    }

    pub fn render(&self) -> String {
        self.metrics.render()
    }

    pub fn ready(&self) -> Result<(), &'static str> {
        self.health(|health| health.ready)
    }

    pub fn set_health(&self, health: controller::Health) {
        self.metrics.set_health(health);
        let ready = match (health.has_driver, health.has_listed) {
            (false, _) => Err("the driver is not ready"),
            (true, false) => Err("the objects are not listed yet"),
            (true, true) => Ok(()),
        };
        self.health(|health| health.ready = ready);
    }

    pub fn lease_healthy(&self) -> Result<(), &'static str> {
        match self.health(|health| health.lease_deadline) {
            Some(deadline) if Instant::now() > deadline + LEASE_GRACE => {
                Err("the Lease is not being renewed")
            }
            _ => Ok(()),
        }
    }

    /// `None` on a standby.
    pub fn set_lease_deadline(&self, deadline: Option<Instant>) {
        self.metrics.lease_held.set(deadline.is_some().into());
        self.health(|health| health.lease_deadline = deadline);
    }

    fn health<T>(&self, read_or_write: impl FnOnce(&mut Health) -> T) -> T {
        read_or_write(&mut self.health.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
