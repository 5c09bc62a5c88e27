//! Fakes of EC2 and Compute on loopback, for the disk driver's tests and the lab.

pub mod compute;
pub mod ec2;

pub type Map = std::collections::BTreeMap<String, String>;

/// Real machines behind a fake's instances. Both methods may block, and take the cloud's IDs.
pub trait Machines: Send + Sync {
    /// `label` is what the disk must call itself: its NVMe serial on EC2, its device name on GCE.
    fn plug(&self, instance: &str, disk: &str, label: &str);

    fn unplug(&self, instance: &str, disk: &str);
}
