//! The virtual machines that are the cluster's nodes, and the disks that a cloud plugs into them.

mod images;
mod qemu;
mod root_disk;
mod shell;

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::fs::File;
use std::net::Ipv4Addr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use testbed::Scratch;

pub use self::qemu::Bus;
use self::qemu::{Launch, Qemu};
use crate::control_plane::ControlPlane;
use crate::parts::Parts;

const DISK_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node(u8);

impl Node {
    pub const ALL: [Self; 2] = [Self(1), Self(2)];

    pub fn named(name: &str) -> Result<Self> {
        let node = Self::ALL.into_iter().find(|it| it.to_string() == name);
        node.with_context(|| format!("no node is named {name:?}"))
    }

    pub fn other(self) -> Self {
        Self(3 - self.0)
    }

    pub fn number(self) -> u8 {
        self.0
    }

    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(10, 96, 0, 10 + self.0)
    }
}

impl Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node-{}", self.0)
    }
}

/// What a cloud calls a node.
pub struct Instance {
    pub id: String,
    pub provider_id: String,
    pub zone: String,
}

/// A disk in a guest.
#[derive(Clone)]
pub struct Plugged {
    pub node: Node,
    pub label: String,
    /// QEMU's name for it.
    device: String,
}

pub struct Guests {
    state: Mutex<State>,
    instances: BTreeMap<Node, Instance>,
    launch: Launch,
    bus: Bus,
    dir: Scratch,
}

#[derive(Default)]
struct State {
    running: BTreeMap<Node, Qemu>,
    /// By the cloud's ID. A disk stays in a guest that has lost power.
    plugged: BTreeMap<String, Plugged>,
    /// The first thing that went wrong where no caller could be told.
    fault: Option<anyhow::Error>,
}

impl Guests {
    /// Makes their root disks, and powers them on.
    pub fn start(
        parts: &Parts,
        control_plane: &ControlPlane,
        instances: BTreeMap<Node, Instance>,
        bus: Bus,
    ) -> Result<Self> {
        let dir = Scratch::new()?;
        let kernel = root_disk::make(parts, control_plane, dir.path())?;
        let guests = Self {
            state: Mutex::default(),
            instances,
            launch: Launch {
                root: parts.qemu.clone(),
                kernel,
                dir: dir.path().into(),
                has_kvm: parts.has_kvm,
            },
            bus,
            dir,
        };
        Node::ALL
            .into_iter()
            .try_for_each(|node| guests.power_on(node))?;
        Ok(guests)
    }

    pub fn instance(&self, node: Node) -> &Instance {
        &self.instances[&node]
    }

    pub fn power_on(&self, node: Node) -> Result<()> {
        let mut state = self.state();
        let holds_disk = state.plugged.values().any(|disk| disk.node == node);
        ensure!(!holds_disk, "{node} is off, and still has a disk");
        let qemu = Qemu::start(&self.launch, node, self.instance(node))?;
        state.running.insert(node, qemu);
        Ok(())
    }

    /// What the guest has not yet handed to a disk is lost.
    pub fn cut_power(&self, node: Node) {
        self.state().running.remove(&node);
    }

    pub fn plugged(&self, disk: &str) -> Option<Plugged> {
        self.state().plugged.get(disk).cloned()
    }

    pub fn ensure_healthy(&self) -> Result<()> {
        let state = self.state();
        if let Some(fault) = &state.fault {
            bail!("{fault:#}");
        }
        state.running.values().try_for_each(Qemu::ensure_running)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, instance: &str, work: impl FnOnce(&mut State, Node) -> Result<()>) {
        let mut state = self.state();
        let node = Node::ALL
            .into_iter()
            .find(|&it| self.instance(it).id == instance);
        let node = node.with_context(|| format!("{instance} is no guest"));
        if let Err(error) = node.and_then(|node| work(&mut state, node)) {
            state.fault.get_or_insert(error);
        }
    }
}

impl fake_clouds::Machines for Guests {
    fn plug(&self, instance: &str, disk: &str, label: &str) {
        self.change(instance, |state, node| {
            if let Some(first) = state.plugged.get(disk) {
                bail!("{disk} is in {}, and was given to {node} too", first.node);
            }
            let path = self.dir.join(disk.replace('/', "-"));
            (File::options().create(true).append(true).open(&path)?).set_len(DISK_BYTES)?;
            let (label, device) = (label.to_owned(), format!("disk-{:x}", fastrand::u64(..)));
            if let Some(qemu) = state.running.get_mut(&node) {
                qemu.plug(&device, &path, self.bus, &label)?;
            }
            state.plugged.insert(
                disk.into(),
                Plugged {
                    node,
                    label,
                    device,
                },
            );
            Ok(())
        });
    }

    fn unplug(&self, instance: &str, disk: &str) {
        self.change(instance, |state, node| {
            let plugged = state.plugged.remove(disk).filter(|it| it.node == node);
            let plugged = plugged.with_context(|| format!("{disk} is not in {node}"))?;
            let qemu = state.running.get_mut(&node);
            qemu.map_or(Ok(()), |qemu| qemu.unplug(&plugged.device))
        });
    }
}
