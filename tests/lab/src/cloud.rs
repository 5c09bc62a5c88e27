//! The fake cloud of one cluster, and all that differs between the two.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use fake_clouds::Machines;
use fake_clouds::compute::{self, Compute};
use fake_clouds::ec2::{Ec2, element};
use serde_json::{Value, json};

use crate::guest::{Bus, Instance, Node};
use crate::network::{Forward, HOST};

const PORT: u16 = 8080;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Backend {
    Ebs,
    Gce,
}

impl Backend {
    /// The name to which Kubernetes sends the cloud's in-tree volumes.
    pub fn driver(self) -> &'static str {
        match self {
            Self::Ebs => "ebs.csi.aws.com",
            Self::Gce => "pd.csi.storage.gke.io",
        }
    }

    pub fn bus(self) -> Bus {
        match self {
            Self::Ebs => Bus::Nvme,
            Self::Gce => Bus::Scsi,
        }
    }
}

impl Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ebs => "ebs",
            Self::Gce => "gce",
        })
    }
}

pub struct Cloud {
    fake: Fake,
    pub zone: String,
    _forward: Forward,
}

enum Fake {
    Ec2(Ec2),
    Compute(Compute),
}

impl Cloud {
    pub async fn start(backend: Backend) -> Result<Self> {
        let fake = match backend {
            Backend::Ebs => Fake::Ec2(Ec2::start().await?),
            Backend::Gce => Fake::Compute(Compute::start().await?),
        };
        let (url, zone) = match &fake {
            Fake::Ec2(ec2) => (ec2.url(), format!("{}a", ec2.region())),
            Fake::Compute(compute) => (compute.url(), format!("{}-a", compute::REGION)),
        };
        let port = url.rsplit(':').next().unwrap_or_default().parse()?;
        let _forward = Forward::new(PORT, port).await?;
        Ok(Self {
            fake,
            zone,
            _forward,
        })
    }

    pub fn backend(&self) -> Backend {
        match self.fake {
            Fake::Ec2(_) => Backend::Ebs,
            Fake::Compute(_) => Backend::Gce,
        }
    }

    pub async fn new_instances(&self) -> Result<BTreeMap<Node, Instance>> {
        let mut instances = BTreeMap::new();
        for node in Node::ALL {
            let zone = self.zone.clone();
            let (provider_id, id) = match &self.fake {
                Fake::Ec2(ec2) => {
                    let id = ec2.new_instance().await?;
                    (format!("aws:///{zone}/{id}"), id)
                }
                Fake::Compute(compute) => (
                    format!("gce://p/{zone}/{node}"),
                    compute.new_instance("a", &node.to_string()),
                ),
            };
            instances.insert(
                node,
                Instance {
                    id,
                    provider_id,
                    zone,
                },
            );
        }
        Ok(instances)
    }

    pub fn set_machines(&self, machines: Option<Arc<dyn Machines>>) {
        match &self.fake {
            Fake::Ec2(ec2) => ec2.faults().machines = machines,
            Fake::Compute(compute) => compute.cloud().machines = machines,
        }
    }

    /// Helm values that lead a driver of this name to the fake, and to no metadata server.
    pub fn values(&self, driver: &str) -> String {
        let url = format!("http://{HOST}:{PORT}");
        let mut args = vec![
            format!("--backend={}", self.backend()),
            format!("--name={driver}"),
            format!("--cloud-endpoint={url}"),
            "--mode=controller".into(),
        ];
        let mut env = Vec::new();
        match &self.fake {
            Fake::Ec2(ec2) => env.extend([
                ("AWS_REGION", ec2.region()),
                ("AWS_ACCESS_KEY_ID", "dummy"),
                ("AWS_SECRET_ACCESS_KEY", "dummy"),
                ("AWS_EC2_METADATA_DISABLED", "true"),
                ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &url),
            ]),
            Fake::Compute(_) => {
                args.extend(["--project=p", "--access-token-file=/token"].map(String::from));
            }
        }
        let env = Vec::from_iter(
            env.iter()
                .map(|(name, value)| json!({"name": name, "value": value})),
        );
        json!({"driver": {"args": args, "env": env}}).to_string()
    }

    /// Returns the disk's ID.
    pub async fn new_disk(&self, name: &str) -> Result<String> {
        match &self.fake {
            Fake::Ec2(ec2) => {
                let fields = [("AvailabilityZone", &*self.zone), ("Size", "1")];
                let reply = ec2.direct("CreateVolume", &fields).await?;
                element(&reply, "volumeId").context("EC2 made no volume")
            }
            Fake::Compute(compute) => Ok(compute.new_disk("a", name)),
        }
    }

    /// The disk as a PV from before CSI names it.
    pub fn in_tree_source(&self, disk: &str) -> Value {
        match self.fake {
            Fake::Ec2(_) => {
                json!({"awsElasticBlockStore": {"volumeID": format!("aws://{}/{disk}", self.zone)}})
            }
            Fake::Compute(_) => json!({"gcePersistentDisk": {"pdName": disk.rsplit('/').next()}}),
        }
    }

    /// How many attaches it has been asked for.
    pub fn attach_requests(&self) -> usize {
        match &self.fake {
            Fake::Ec2(ec2) => ec2.requests("AttachVolume").len(),
            Fake::Compute(compute) => compute.requests("/attachDisk"),
        }
    }

    /// No attach takes effect until [`Self::release_attaches`].
    pub fn hold_attaches(&self) {
        match &self.fake {
            Fake::Ec2(ec2) => ec2.faults().held = true,
            Fake::Compute(compute) => compute.cloud().attaches_held = true,
        }
    }

    /// The held attaches take effect, whether or not their callers are still there.
    pub fn release_attaches(&self) {
        match &self.fake {
            Fake::Ec2(ec2) => ec2.faults().held = false,
            Fake::Compute(compute) => {
                let mut cloud = compute.cloud();
                cloud.attaches_held = false;
                cloud.finish_operations();
            }
        }
    }

    /// Detaches as a person at the cloud's console would.
    pub async fn detach(&self, instance: &str, disk: &str, label: &str) -> Result<()> {
        match &self.fake {
            Fake::Ec2(ec2) => {
                let fields = [("InstanceId", instance), ("VolumeId", disk)];
                ec2.direct("DetachVolume", &fields).await.map(drop)
            }
            Fake::Compute(compute) => (compute.cloud().detach_as(instance, label))
                .map_err(|(_, _, message)| anyhow!(message)),
        }
    }
}

impl Drop for Cloud {
    /// The fake's server outlives us, and must not keep the guests running.
    fn drop(&mut self) {
        self.set_machines(None);
    }
}
