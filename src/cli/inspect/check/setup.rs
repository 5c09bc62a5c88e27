//! The objects around a driver: its CSIDriver, its nodes' registration and its volumes' Secrets.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::report::{Check, Level, Outcome};
use crate::cli::inspect::lease::Lease;
use crate::cli::inspect::objects::{Attachment, CsiDriver, CsiNode, Pv, Secret, attaching_drivers};
use crate::cli::inspect::reader::{Gap, Lookup, Reader};
use crate::cli::inspect::text::{Kubectl, Step};
use crate::model::text::some_of;

/// `None` stands for objects that could not be read.
pub(super) struct Setup {
    pub kubectl: Kubectl,
    as_attacher: bool,
    csi_drivers: Option<HashMap<String, CsiDriver>>,
    csi_nodes: Option<HashMap<String, CsiNode>>,
    pvs: Option<HashMap<String, Pv>>,
    attachments: Option<Vec<Attachment>>,
    leases: Vec<Lease>,
    unread: Vec<Gap>,
}

/// The PVs that name each Secret, by its namespace and name.
type SecretUsers<'a> = BTreeMap<(&'a str, &'a str), Vec<&'a str>>;

impl Setup {
    pub async fn read(reader: &mut Reader, kubectl: Kubectl, as_attacher: bool) -> Self {
        Self {
            kubectl,
            as_attacher,
            csi_drivers: reader.by_name().await,
            csi_nodes: reader.by_name().await,
            pvs: reader.by_name().await,
            attachments: reader.list(None, "", |_| true).await,
            leases: reader.attacher_leases().await.unwrap_or_default(),
            unread: reader.take_gaps(),
        }
    }

    /// Those that need an attacher.
    pub fn drivers(&self) -> BTreeSet<String> {
        attaching_drivers(
            self.csi_drivers.as_ref(),
            self.attachments.as_deref().unwrap_or_default(),
        )
        .map(str::to_owned)
        .collect()
    }

    pub fn lease_namespace(&self, driver: &str) -> Option<&str> {
        Some(&Lease::of(driver, &self.leases)?.metadata.namespace)
    }

    pub fn secrets(&self, driver: &str) -> SecretUsers<'_> {
        let mut users = SecretUsers::new();
        for pv in self
            .pvs
            .iter()
            .flat_map(HashMap::values)
            .filter(|pv| pv.driver.as_deref() == Some(driver))
        {
            if let Some(secret) = pv.volume.as_ref().and_then(|volume| volume.secret.as_ref()) {
                users
                    .entry((&secret.namespace, &secret.name))
                    .or_default()
                    .push(&pv.name);
            }
        }
        users.values_mut().for_each(|pvs| pvs.sort_unstable());
        users
    }

    /// `publishes` is what the driver said of itself, if it was asked.
    pub async fn check(
        &self,
        reader: &mut Reader,
        driver: &str,
        publishes: Option<bool>,
    ) -> Vec<Outcome> {
        let mut outcomes = vec![self.check_csi_driver(driver, publishes)];
        outcomes.extend(self.check_nodes(driver));
        outcomes.extend(self.check_secrets(reader, driver).await);
        outcomes
    }

    fn check_csi_driver(&self, driver: &str, publishes: Option<bool>) -> Outcome {
        let check = Check::CsiDriver;
        let Some(objects) = &self.csi_drivers else {
            if self.as_attacher {
                return check.is(
                    Level::Skip,
                    "the attacher need not read CSIDrivers; run check from outside the pod",
                );
            }
            return self.unknown(check, "csidrivers");
        };
        let recreate = Step::run(
            "If its volumes need an attach, delete the CSIDriver and create it with attachRequired: true; the field cannot be changed. Save it first:",
            self.kubectl
                .command(&["get", "csidriver", driver, "-o", "yaml"]),
        );
        match (objects.get(driver).map(CsiDriver::needs_attach), publishes) {
            (Some(true), _) => check.is(Level::Ok, "the CSIDriver has Kubernetes ask for attaches"),
            (Some(false), Some(true)) => check
                .is(
                    Level::Fail,
                    "the driver attaches disks, but attachRequired is false, so nothing asks it to",
                )
                .fix(recreate),
            (Some(false), _) => check
                .is(
                    Level::Warn,
                    "attachRequired is false, so the attacher gets no work",
                )
                .fix(recreate),
            (None, _) => check
                .is(
                    Level::Warn,
                    "there is no CSIDriver; Kubernetes then asks for attaches",
                )
                .fix(Step::say(
                    "Check the driver's name, or create the CSIDriver from the driver's manifests.",
                )),
        }
    }

    fn check_nodes(&self, driver: &str) -> Vec<Outcome> {
        let check = Check::Nodes;
        let Some(nodes) = &self.csi_nodes else {
            return vec![self.unknown(check, "csinodes")];
        };
        let mut by_id: BTreeMap<Option<&str>, Vec<&str>> = BTreeMap::new();
        for (name, node) in nodes {
            by_id.entry(node.node_id(driver)).or_default().push(name);
        }
        by_id.values_mut().for_each(|names| names.sort_unstable());
        let without = by_id.remove(&None).unwrap_or_default();
        let waiting =
            self.attachments.iter().flatten().filter(|va| {
                va.spec.attacher == driver && !va.status.attached && !va.is_deleting()
            });
        let needed = waiting.map(|va| va.spec.node_name.as_str());
        let needed: BTreeSet<&str> = needed
            .filter(|name| {
                nodes
                    .get(*name)
                    .and_then(|node| node.node_id(driver))
                    .is_none()
            })
            .collect();

        let fix = Step::say(
            "Run the driver's node pod, with its node-driver-registrar, on each node that is to use its volumes. Check its tolerations.",
        );
        let registered = format!(
            "registered on {} of {} nodes",
            nodes.len() - without.len(),
            nodes.len()
        );
        let mut outcomes = vec![if !needed.is_empty() {
            check
                .is(
                    Level::Fail,
                    format!(
                        "{registered}; attaches wait for {}",
                        some_of(&Vec::from_iter(needed))
                    ),
                )
                .fix(fix)
        } else if by_id.is_empty() {
            check.is(Level::Fail, "registered on no node").fix(fix)
        } else if !without.is_empty() {
            check
                .is(
                    Level::Warn,
                    format!("{registered}; not on {}", some_of(&without)),
                )
                .fix(fix)
        } else {
            check.is(Level::Ok, registered)
        }];
        if self.attachments.is_none() {
            outcomes.push(self.unknown(check, "volumeattachments"));
        }
        outcomes.extend(by_id.iter().filter(|(_, names)| names.len() > 1).map(|(id, names)| {
            check
                .is(Level::Fail, format!("nodes {} share the node ID {}", some_of(names), id.unwrap_or_default()))
                .fix(Step::say("Give each machine its own ID in the driver's node pod, or delete the Node that is left over."))
        }));
        outcomes
    }

    async fn check_secrets(&self, reader: &mut Reader, driver: &str) -> Vec<Outcome> {
        let check = Check::Secrets;
        if self.pvs.is_none() {
            return vec![self.unknown(check, "persistentvolumes")];
        }
        let (secrets, mut outcomes) = (self.secrets(driver), Vec::new());
        for (&(namespace, name), pvs) in &secrets {
            if let Lookup::Missing = reader.get::<Secret>(Some(namespace), name).await {
                let create = self.kubectl.command(&[
                    "-n",
                    namespace,
                    "create",
                    "secret",
                    "generic",
                    name,
                    "--from-file",
                    "KEY=FILE",
                ]);
                let missing = check.is(
                    Level::Fail,
                    format!(
                        "Secret {namespace}/{name} does not exist; PV {} names it",
                        some_of(pvs)
                    ),
                );
                outcomes.push(missing.fix(Step::run(
                    "Create it, with the keys that the driver documents:",
                    create,
                )));
            }
        }
        outcomes.extend(
            reader
                .take_gaps()
                .iter()
                .map(|gap| check.is(Level::Unknown, gap.to_string())),
        );
        if outcomes.is_empty() {
            outcomes.push(match secrets.len() {
                0 => check.is(Level::Ok, "no PV names a Secret for its attach"),
                count => check.is(
                    Level::Ok,
                    format!("each Secret that a PV names exists ({count})"),
                ),
            });
        }
        outcomes
    }

    fn unknown(&self, check: Check, resource: &str) -> Outcome {
        let gap = self.unread.iter().find(|gap| gap.resource == resource);
        check.is(Level::Unknown, gap.map(Gap::to_string).unwrap_or_default())
    }
}
