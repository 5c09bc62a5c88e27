//! Our metrics in an embedder's registry.

use prometheus::{
    Registry, Result,
    core::{Collector, Desc},
    proto::MetricFamily,
};

use super::metrics::Metrics;

/// Dropping it takes them out again, so that the next attacher can use the same registry.
pub(crate) struct Export {
    theirs: Registry,
    ours: All,
}

/// One collector, so that a clash of names registers nothing.
#[derive(Clone)]
struct All(Registry, Vec<Desc>);

impl Export {
    pub fn new(metrics: &Metrics, theirs: Registry) -> Result<Self> {
        let ours = All(metrics.registry.clone(), metrics.descriptions.clone());
        theirs.register(Box::new(ours.clone()))?;
        Ok(Self { theirs, ours })
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let _ = self.theirs.unregister(Box::new(self.ours.clone()));
    }
}

impl Collector for All {
    fn desc(&self) -> Vec<&Desc> {
        self.1.iter().collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        self.0.gather()
    }
}
