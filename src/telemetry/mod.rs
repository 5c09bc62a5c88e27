//! Logs, metrics and health.

pub(crate) mod http;
pub(crate) mod logs;

pub(crate) struct Telemetry;

impl Telemetry {
    pub(crate) fn render(&self) -> String {
        String::new()
    }

    pub(crate) fn ready(&self) -> Result<(), &'static str> {
        Err("there is no controller")
    }

    pub(crate) fn lease_healthy(&self) -> Result<(), &'static str> {
        Ok(())
    }
}
