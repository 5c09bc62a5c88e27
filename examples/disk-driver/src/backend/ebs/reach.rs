//! Whether EC2's "no such thing" can be believed.
//!
//! In the wrong region or account, EC2 knows no volume and no instance, so all would count as detached.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use super::api::Ec2;
use super::cluster;
use super::ids::{self, InstanceId};
use super::model::Reservations;
use crate::error::{Kind, Result};

/// EC2 takes up to 200 values in a filter.
const WITNESSES: usize = 100;

pub struct Reach {
    kubeconfig: Option<PathBuf>,
    /// EC2 has been seen to know a node of this cluster.
    is_proven: AtomicBool,
}

impl Reach {
    pub fn new(kubeconfig: Option<PathBuf>) -> Self {
        let is_proven = AtomicBool::new(false);
        Self {
            kubeconfig,
            is_proven,
        }
    }

    /// Fails if the cluster's Nodes show that we ask in the wrong place. `unknown` is the instance
    /// that EC2 did not know, or `None` if that was a volume.
    pub async fn check_nodes(&self, ec2: &Ec2, unknown: Option<&InstanceId>) -> Result<()> {
        if unknown.is_none() && self.is_proven.load(Ordering::Relaxed) {
            return Ok(());
        }
        let members = cluster::members(self.kubeconfig.as_deref()).await?;
        if let Some(member) = members.iter().find(|it| Some(&it.instance) == unknown) {
            check_zone(ec2, &member.provider_id).await?;
            // A terminated instance stays listed for longer than its Node stays ready.
            if member.is_ready {
                let instance = &member.instance;
                return refuse(
                    ec2,
                    format!("EC2 does not know {instance}, whose Node is ready"),
                )
                .await;
            }
        }
        let ready = members.iter().filter(|it| it.is_ready).take(WITNESSES);
        let witnesses = Vec::from_iter((1..).zip(ready).map(|(number, member)| {
            (
                format!("Filter.1.Value.{number}"),
                member.instance.to_string(),
            )
        }));
        if witnesses.is_empty() {
            return Ok(());
        }
        let mut filter = vec![("Filter.1.Name", "instance-id")];
        filter.extend(witnesses.iter().map(|(key, id)| (&**key, &**id)));
        let known: Reservations = ec2.call("DescribeInstances", &filter).await?;
        if known.reservation_set.item.is_empty() {
            return refuse(ec2, "EC2 knows none of the cluster's ready Nodes".into()).await;
        }
        self.is_proven.store(true, Ordering::Relaxed);
        Ok(())
    }
}

/// Fails if the ID names a zone of another region.
pub async fn check_zone(ec2: &Ec2, id: &str) -> Result<()> {
    match ids::zone_in(id) {
        Some(zone) if !zone.starts_with(&ec2.region().await?) => {
            refuse(ec2, format!("{id:?} is in another region")).await
        }
        _ => Ok(()),
    }
}

async fn refuse(ec2: &Ec2, finding: String) -> Result<()> {
    let region = ec2.region().await?;
    Err(Kind::Refused.error(format!(
        "{finding}; check the driver's AWS_REGION, which is {region}, and the account of its credentials"
    )))
}
