//! The rest of Kubernetes, and its operators: who makes and deletes volumes, nodes and attachments.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Value, json};

use super::{
    faults::Fault,
    object::{DRIVER, FINALIZER, Kind, MIGRATED_TO, NODE_ID, Object, Place},
    world::World,
};

pub const SECRET: &str = "hunter2";
pub const MOUNT_PASSWORD: &str = "swordfish";
const FOREIGN_FINALIZER: &str = "example.com/keep";

#[derive(Clone, Copy)]
pub struct Disk {
    pub is_shared: bool,
    pub has_secret: bool,
    is_in_tree: bool,
}

#[derive(Default)]
pub struct Cluster {
    /// By handle.
    pub disks: BTreeMap<String, Disk>,
    /// The machine behind each node's name, registered or not.
    pub nodes: BTreeMap<String, String>,
    /// The handle behind each volume's name, whether its PV exists or not.
    volumes: BTreeMap<String, String>,
}

impl World {
    pub fn populate(&mut self) {
        for number in 0..self.rng.u32(2..=3) {
            let name = format!("node{number}");
            self.new_machine(&name);
            if self.strikes(Fault::NodeLate, 2) {
                self.after(0..=8000, move |world| world.register(&name));
            } else {
                self.register(&name);
            }
        }
        for number in 0..self.rng.u32(1..=4) {
            let name = format!("pv{number}");
            self.new_disk(&name);
            if self.strikes(Fault::VolumeLate, 3) {
                self.after(0..=8000, move |world| world.create_volume(&name));
            } else {
                self.create_volume(&name);
                if self.strikes(Fault::Inherited, 1) {
                    self.inherit(&name);
                }
            }
        }
        if self.one_in(2) {
            self.attach("inline", "node0");
        }
        let source = json!({ "persistentVolumeName": "theirs" });
        let spec = json!({ "attacher": "another.driver", "nodeName": "node0", "source": source });
        self.commit(Kind::Attachment, Object::new("theirs", spec));
    }

    fn new_machine(&mut self, node: &str) -> Option<String> {
        let id = format!("i-{}", self.serial());
        self.back_end.machines.insert(id.clone());
        self.cluster.nodes.insert(node.into(), id)
    }

    pub fn register(&mut self, node: &str) {
        if let Some(id) = self.cluster.nodes.get(node) {
            let spec = json!({ "drivers": [{ "name": DRIVER, "nodeID": id }] });
            let known = self.store.get(Kind::Node, node).map(|it| Object::clone(it));
            let mut object = known.unwrap_or_else(|| Object::new(node, Value::Null));
            object.spec = spec.into();
            self.commit(Kind::Node, object);
        }
    }

    fn new_disk(&mut self, volume: &str) -> String {
        let is_in_tree = volume != "inline" && self.strikes(Fault::InTree, 2);
        let disk = Disk {
            is_shared: self.one_in(3),
            has_secret: !is_in_tree && self.one_in(2),
            is_in_tree,
        };
        let handle = format!("vol-{}", self.serial());
        self.cluster.disks.insert(handle.clone(), disk);
        self.cluster.volumes.insert(volume.into(), handle.clone());
        handle
    }

    fn volume_spec(&self, handle: &str) -> Value {
        let disk = self.cluster.disks[handle];
        let mut spec = json!({
            "accessModes": [if disk.is_shared { "ReadWriteMany" } else { "ReadWriteOnce" }],
            "mountOptions": [format!("password={MOUNT_PASSWORD}")],
            "claimRef": { "namespace": "apps", "name": handle, "uid": handle },
        });
        if disk.is_in_tree {
            spec["awsElasticBlockStore"] = json!({ "volumeID": format!("aws://zone/{handle}") });
        } else {
            spec["csi"] = json!({ "driver": DRIVER, "volumeHandle": handle });
        }
        if disk.has_secret {
            spec["csi"]["controllerPublishSecretRef"] = json!({ "namespace": "ns", "name": "key" });
        }
        spec
    }

    fn create_volume(&mut self, name: &str) {
        if self.weather.stormy && self.store.get(Kind::Volume, name).is_none() {
            let handle = &self.cluster.volumes[name];
            let mut volume = Object::new(name, self.volume_spec(handle));
            if self.cluster.disks[handle].is_in_tree && self.rng.bool() {
                let annotations = &mut volume.metadata.annotations;
                annotations.insert(MIGRATED_TO.into(), DRIVER.into());
            }
            self.commit(Kind::Volume, volume);
        }
    }

    /// An attachment as the Go sidecar leaves it, at any stage: with no record.
    fn inherit(&mut self, volume: &str) -> Option<()> {
        let node = self.any_node()?;
        let name = self.attach(volume, &node)?;
        let place = Place::new(&self.cluster.volumes[volume], &self.cluster.nodes[&node]);
        let hold = |object: &mut Object| object.metadata.finalizers.push(FINALIZER.into());
        self.edit(Kind::Volume, volume, hold);
        let (is_published, is_written) = (!self.one_in(4), !self.one_in(4));
        self.edit(Kind::Attachment, &name, |object| {
            hold(object);
            let annotations = &mut object.metadata.annotations;
            annotations.insert(NODE_ID.into(), place.node_id.clone());
            if is_published && is_written {
                let metadata = json!({ "device": place.to_string() });
                object.status = json!({ "attached": true, "attachmentMetadata": metadata });
            }
        });
        if is_published {
            self.back_end.attached.insert(place.clone());
        }
        let born = self.store.get(Kind::Attachment, &name)?.born;
        self.ledger.inherit(born, place);
        self.one_in(4)
            .then(|| self.delete(Kind::Attachment, &name))?
    }

    fn any(&mut self, kind: Kind) -> Option<Arc<Object>> {
        let objects = self.store.all(kind).filter(|it| it.name() != "theirs");
        self.rng.choice(objects.cloned().collect::<Vec<_>>())
    }

    fn any_node(&mut self) -> Option<String> {
        self.rng.choice(self.cluster.nodes.keys()).cloned()
    }

    /// Makes an attachment, unless its name is taken.
    fn attach(&mut self, volume: &str, node: &str) -> Option<String> {
        let name = format!("{volume}-{node}");
        if self.store.get(Kind::Attachment, &name).is_some() || !self.weather.stormy {
            return None;
        }
        let source = if volume == "inline" {
            let known = self.cluster.volumes.get(volume).cloned();
            let handle = known.unwrap_or_else(|| self.new_disk(volume));
            json!({ "inlineVolumeSpec": self.volume_spec(&handle) })
        } else {
            json!({ "persistentVolumeName": volume })
        };
        let spec = json!({ "attacher": DRIVER, "nodeName": node, "source": source });
        let mut attachment = Object::new(&name, spec);
        attachment.status = json!({ "attached": false });
        self.commit(Kind::Attachment, attachment);
        Some(name)
    }

    /// Like Kubernetes after a failed detach, it asks for the new node without waiting for the old.
    pub fn move_a_pod(&mut self) -> Option<()> {
        let (volume, handle) = self.rng.choice(&self.cluster.volumes)?;
        let (volume, is_shared) = (volume.clone(), self.cluster.disks[handle].is_shared);
        let users = self.store.ours().filter(|it| volume_of(it) == volume);
        let users: Vec<_> = users.filter(|it| !it.is_terminating()).cloned().collect();
        if let Some(user) = self.rng.choice(users) {
            let stays = if is_shared {
                self.one_in(2)
            } else {
                self.strikes(Fault::SecondNode, 3)
            };
            if !stays {
                self.delete(Kind::Attachment, user.name());
            }
            if self.one_in(3) {
                return None;
            }
        }
        let node = self.any_node()?;
        self.attach(&volume, &node).map(drop)
    }

    pub fn attachment_went(&mut self, gone: &Object) {
        if self.strikes(Fault::NameReused, 1) {
            let (volume, node) = (volume_of(gone).to_owned(), gone.node_name().to_owned());
            self.after(0..=5, move |world| drop(world.attach(&volume, &node)));
        }
    }

    pub fn delete_soon(&mut self, owners: &[u64]) {
        let owner = self.store.ours().find(|it| owners.contains(&it.born));
        if let Some(name) = owner.map(|it| it.name().to_owned()) {
            self.after(0..=100, move |world| {
                world.delete(Kind::Attachment, &name);
            });
        }
    }

    /// An operator removes our finalizer.
    pub fn strip(&mut self, kind: Kind, object: &Object) {
        self.edit(kind, object.name(), |object| {
            object.metadata.finalizers.retain(|name| name != FINALIZER);
        });
        self.note_strip(kind, object);
    }

    fn force_delete(&mut self, kind: Kind, object: &Object) {
        self.delete(kind, object.name());
        self.remove_foreign_finalizer(kind, object.name());
        self.strip(kind, object);
    }

    pub fn force_delete_attachment(&mut self) -> Option<()> {
        let attachment = self.any(Kind::Attachment)?;
        self.force_delete(Kind::Attachment, &attachment);
        Some(())
    }

    pub fn strip_volume(&mut self) -> Option<()> {
        let volume = self.any(Kind::Volume)?;
        self.strip(Kind::Volume, &volume);
        Some(())
    }

    pub fn delete_volume(&mut self) -> Option<()> {
        let name = self.any(Kind::Volume)?.name().to_owned();
        self.delete(Kind::Volume, &name);
        self.after(0..=5000, move |world| world.create_volume(&name));
        Some(())
    }

    pub fn force_delete_volume(&mut self) -> Option<()> {
        let volume = self.any(Kind::Volume)?;
        self.force_delete(Kind::Volume, &volume);
        if self.one_in(2) {
            self.after(0..=5000, move |world| world.create_volume(volume.name()));
        }
        Some(())
    }

    /// The name comes back for another disk.
    pub fn recreate_volume(&mut self) -> Option<()> {
        let volume = self.any(Kind::Volume)?;
        self.force_delete(Kind::Volume, &volume);
        self.new_disk(volume.name());
        self.after(0..=500, move |world| world.create_volume(volume.name()));
        Some(())
    }

    pub fn unregister_node(&mut self) -> Option<()> {
        let node = self.any_node()?;
        self.delete(Kind::Node, &node)?;
        self.after(0..=8000, move |world| world.register(&node));
        Some(())
    }

    /// Another machine takes the name. The old one keeps its disks, unless it is destroyed.
    pub fn replace_node(&mut self) -> Option<()> {
        let node = self.any_node()?;
        let old = self.new_machine(&node)?;
        if self.one_in(2) {
            self.trace.note(format_args!("{old} is destroyed"));
            self.back_end.machines.remove(&old);
            self.back_end.attached.retain(|place| place.node_id != old);
        }
        if self.one_in(2) {
            self.delete(Kind::Node, &node);
        }
        self.after(0..=1000, move |world| world.register(&node));
        Some(())
    }

    /// The machine comes back under another name, and its pods with it.
    pub fn rename_node(&mut self) -> Option<()> {
        let (old, new) = (self.any_node()?, format!("node{}", self.serial()));
        let id = self.cluster.nodes.remove(&old)?;
        self.cluster.nodes.insert(new.clone(), id);
        self.delete(Kind::Node, &old);
        self.register(&new);
        let users = self.store.ours().filter(|it| it.node_name() == old);
        for user in users.cloned().collect::<Vec<_>>() {
            let (volume, new) = (volume_of(&user).to_owned(), new.clone());
            self.after(0..=600, move |world| drop(world.attach(&volume, &new)));
            self.after(0..=1200, move |world| {
                world.delete(Kind::Attachment, user.name());
            });
        }
        Some(())
    }

    pub fn write_foreign_metadata(&mut self) -> Option<()> {
        let kind = [Kind::Attachment, Kind::Attachment, Kind::Volume][self.rng.usize(..3)];
        let (name, note) = (self.any(kind)?.name().to_owned(), self.serial().to_string());
        self.edit(kind, &name, |object| {
            let is_kept = object
                .metadata
                .finalizers
                .contains(&FOREIGN_FINALIZER.into());
            if !is_kept && !object.is_terminating() {
                object.metadata.finalizers.push(FOREIGN_FINALIZER.into());
            }
            let annotations = &mut object.metadata.annotations;
            annotations.insert("example.com/note".into(), note);
        });
        self.after(0..=10_000, move |world| {
            world.remove_foreign_finalizer(kind, &name);
        });
        Some(())
    }

    fn remove_foreign_finalizer(&mut self, kind: Kind, name: &str) {
        self.edit(kind, name, |object| {
            let finalizers = &mut object.metadata.finalizers;
            finalizers.retain(|name| name != FOREIGN_FINALIZER);
        });
    }
}

fn volume_of(attachment: &Object) -> &str {
    attachment.volume_name().unwrap_or("inline")
}
