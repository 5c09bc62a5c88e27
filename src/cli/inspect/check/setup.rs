//! The objects around a driver: its CSIDriver, its nodes' registration and its volumes' Secrets.

use std::collections::{BTreeMap, BTreeSet};

use super::report::{Level, Outcome};
use crate::cli::inspect::lease::Lease;
use crate::cli::inspect::listed::{Listed, all};
use crate::cli::inspect::objects::{Attachment, CsiDriver, Pv, Secret, attaching_drivers};
use crate::cli::inspect::output::{Advice, Kubectl};
use crate::cli::inspect::reader::{Gap, Lookup, Reader};
use crate::model::{text::some_of, wire::CsiNode};

/// `None` stands for objects that could not be read.
pub(super) struct Setup {
    pub kubectl: Kubectl,
    as_attacher: bool,
    csi_drivers: Option<Listed<CsiDriver>>,
    csi_nodes: Option<Listed<CsiNode>>,
    pvs: Option<Listed<Pv>>,
    attachments: Option<Listed<Attachment>>,
    leases: Option<Listed<Lease>>,
    unread: Vec<Gap>,
}

/// The PVs that name each Secret, by its namespace and name.
type SecretUsers<'a> = BTreeMap<(&'a str, &'a str), Vec<&'a str>>;

impl Setup {
    pub async fn read(reader: &Reader, kubectl: Kubectl, as_attacher: bool) -> Self {
        Self {
            kubectl,
            as_attacher,
            csi_drivers: reader.list(None).await,
            csi_nodes: reader.list(None).await,
            pvs: reader.list(None).await,
            attachments: reader.list(None).await,
            leases: reader.list(None).await,
            unread: reader.take_gaps(),
        }
    }

    /// Those that need an attacher.
    pub fn drivers(&self) -> BTreeSet<&str> {
        attaching_drivers(&self.csi_drivers, &self.attachments).collect()
    }

    pub fn lease_namespace(&self, driver: &str) -> Option<&str> {
        Some(&Lease::of(driver, self.leases.as_ref()?)?.metadata.namespace)
    }

    pub fn secrets(&self, driver: &str) -> SecretUsers<'_> {
        let mut users = SecretUsers::new();
        for pv in all(&self.pvs).filter(|pv| pv.driver.as_deref() == Some(driver)) {
            if let Some(secret) = pv.volume().and_then(|volume| volume.secret.as_ref()) {
                let key = (&*secret.namespace, &*secret.name);
                users.entry(key).or_default().push(&pv.metadata.name);
            }
        }
        users
    }

    /// `publishes` is whether the driver was asked, and said that it attaches disks.
    pub fn check_csi_driver(&self, driver: &str, publishes: bool) -> Outcome {
        let objects = match &self.csi_drivers {
            Some(objects) => objects,
            None if self.as_attacher => {
                let why = "the attacher need not read CSIDrivers; run check from outside the pod";
                return Level::Skip.because(why);
            }
            None => return self.unknown("csidrivers"),
        };
        let recreate = Advice::run(
            "If its volumes need an attach, delete the CSIDriver and create it with attachRequired: true; the field cannot be changed. Save it first:",
            self.kubectl.command("get csidriver {} -o yaml", &[driver]),
        );
        match objects.get(driver).map(CsiDriver::needs_attach) {
            Some(true) => Level::Ok.because("the CSIDriver has Kubernetes ask for attaches"),
            Some(false) if publishes => Level::Fail
                .because(
                    "the driver attaches disks, but attachRequired is false, so nothing asks it to",
                )
                .fix(recreate),
            Some(false) => Level::Warn
                .because("attachRequired is false, so the attacher gets no work")
                .fix(recreate),
            None => Level::Warn
                .because("there is no CSIDriver; Kubernetes then asks for attaches")
                .fix(
                    "Check the driver's name, or create the CSIDriver from the driver's manifests.",
                ),
        }
    }

    pub fn check_nodes(&self, driver: &str) -> Vec<Outcome> {
        let Some(nodes) = &self.csi_nodes else {
            return vec![self.unknown("csinodes")];
        };
        let mut by_id: BTreeMap<Option<&str>, Vec<&str>> = BTreeMap::new();
        for (name, node) in nodes.iter() {
            by_id.entry(node.node_id(driver)).or_default().push(name);
        }
        let without = by_id.remove(&None).unwrap_or_default();
        let needed: BTreeSet<&str> = all(&self.attachments)
            .filter(|va| va.driver == driver && !va.attached && !va.terminating)
            .map(|va| &*va.node)
            .filter(|name| nodes.get(*name).and_then(|it| it.node_id(driver)).is_none())
            .collect();

        let fix = "Run the driver's node pod, with its node-driver-registrar, on each node that is to use its volumes. Check its tolerations.";
        let (count, all) = (nodes.len() - without.len(), nodes.len());
        let registered = format!("registered on {count} of {all} nodes");
        let mut outcomes = vec![if !needed.is_empty() {
            let needed = some_of(&Vec::from_iter(needed));
            let message = format!("{registered}; attaches wait for {needed}");
            Level::Fail.because(message).fix(fix)
        } else if by_id.is_empty() {
            Level::Fail.because("registered on no node").fix(fix)
        } else if !without.is_empty() {
            let message = format!("{registered}; not on {}", some_of(&without));
            Level::Warn.because(message).fix(fix)
        } else {
            Level::Ok.because(registered)
        }];
        if self.attachments.is_none() {
            outcomes.push(self.unknown("volumeattachments"));
        }
        for (id, names) in by_id.iter().filter(|(_, names)| names.len() > 1) {
            let (names, id) = (some_of(names), id.unwrap_or_default());
            let shared = Level::Fail.because(format!("nodes {names} share the node ID {id}"));
            outcomes.push(shared.fix("Give each machine its own ID in the driver's node pod, or delete the Node that is left over."));
        }
        outcomes
    }

    pub async fn check_secrets(&self, reader: &Reader, driver: &str) -> Vec<Outcome> {
        if self.pvs.is_none() {
            return vec![self.unknown("persistentvolumes")];
        }
        let (secrets, mut outcomes) = (self.secrets(driver), Vec::new());
        for (&(namespace, name), pvs) in &secrets {
            if let Lookup::Missing = reader.get::<Secret>(Some(namespace), name).await {
                let create = "-n {} create secret generic {} --from-file KEY=FILE";
                let create = self.kubectl.command(create, &[namespace, name]);
                let fix = "Create it, with the keys that the driver documents:";
                let pvs = some_of(pvs);
                let why = format!("Secret {namespace}/{name} does not exist; PV {pvs} names it");
                outcomes.push(Level::Fail.because(why).fix(Advice::run(fix, create)));
            }
        }
        for gap in reader.take_gaps() {
            outcomes.push(Level::Unknown.because(gap.to_string()));
        }
        if outcomes.is_empty() {
            outcomes.push(Level::Ok.because(match secrets.len() {
                0 => "no PV names a Secret for its attach".into(),
                count => format!("each Secret that a PV names exists ({count})"),
            }));
        }
        outcomes
    }

    fn unknown(&self, resource: &str) -> Outcome {
        let gap = self.unread.iter().find(|gap| gap.resource == resource);
        Level::Unknown.because(gap.map(Gap::to_string).unwrap_or_default())
    }
}
