//! The controller, with a stand-in for the API server and the driver that answers only when told to.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tonic::Code;

use crate::{
    config::Config,
    controller::{Called, Controller, Effect, Input, Now, Sent},
    handler::Search,
    model::{
        ApiError, CallError, Capabilities, Change, ErrorKind, PublishContext, Reply, Request,
        Secrets, Verb, Write, names::NODE_ID_ANNOTATION, record,
    },
};

pub const FINALIZER: &str = "external-attacher/disk";
pub const CAPABILITIES: Capabilities = Capabilities {
    publish: true,
    read_only: false,
    single_node_multi_writer: false,
    list_published: true,
};

/// Starts with PV `pv` of handle `vol`, and nodes `n1` and `n2` with the IDs `m1` and `m2`.
pub struct Rig {
    controller: Controller,
    now: Now,
    /// Attachments and the PV, by name.
    pub objects: BTreeMap<String, Value>,
    version: u64,
    requests: VecDeque<(Sent, Request)>,
    calls: VecDeque<Called>,
    search: Option<Search>,
    /// Each request and call since the last [`Self::take`], in short.
    log: Vec<String>,
}

fn parse<T: DeserializeOwned>(object: &Value) -> T {
    serde_json::from_value(object.clone()).unwrap()
}

impl Rig {
    pub fn new(flags: &[&str]) -> Self {
        let now = Now {
            instant: Instant::now(),
            time_of_day: jiff::Timestamp::UNIX_EPOCH,
        };
        let config = Arc::new(Config::from_args(flags).unwrap());
        let mut rig = Self {
            controller: Controller::new(now, config, "disk".into(), CAPABILITIES),
            now,
            objects: BTreeMap::new(),
            version: 0,
            requests: VecDeque::new(),
            calls: VecDeque::new(),
            search: None,
            log: Vec::new(),
        };
        rig.pv("vol", None);
        rig.list();
        rig
    }

    pub fn give(&mut self, input: Input) {
        self.controller.handle(self.now, input);
        while let Some(effect) = self.controller.poll_effect() {
            match effect {
                Effect::Request(sent, Request::WriteEvent(event)) => {
                    self.log.push(format!("Event {:?}", event.reason));
                    self.controller
                        .handle(self.now, Input::Reply(sent, Ok(Reply::Event)));
                }
                Effect::Request(sent, request) => {
                    self.log.push(describe(&request));
                    self.requests.push_back((sent, request));
                }
                Effect::Call(called, call) => {
                    let is_publish = matches!(call.verb, Verb::Publish(..));
                    let verb = if is_publish { "Publish" } else { "Unpublish" };
                    let keys = call.secrets.iter().flat_map(|secrets| secrets.0.keys());
                    let with: String = keys.map(|key| format!(" with {key}")).collect();
                    self.log
                        .push(format!("{verb} {} {}{with}", call.handle, call.node_id));
                    self.calls.push_back(called);
                }
                Effect::ListVolumes(search) => self.search = Some(search),
                Effect::Exit { release_lease } => self.log.push(format!("Exit {release_lease}")),
                _ => {}
            }
        }
    }

    /// All that was sent since the last time of asking.
    pub fn take(&mut self) -> Vec<String> {
        std::mem::take(&mut self.log)
    }

    pub fn wait(&mut self, seconds: u64) {
        let end = self.now.instant + Duration::from_secs(seconds);
        while self.now.instant < end {
            self.now.instant = self.controller.poll_timeout().min(end);
            self.give(Input::Tick);
        }
    }

    /// A whole list of each kind.
    pub fn list(&mut self) {
        fn all<T: DeserializeOwned>(objects: &[Value]) -> [Change<T>; 3] {
            let page = Change::Listed(objects.iter().map(parse).collect());
            [Change::ListStarts, page, Change::ListEnds("0".into())]
        }
        let node = |name, id| json!({"metadata": {"name": name}, "spec": {"drivers": [{"name": "disk", "nodeID": id}]}});
        let objects = self.objects.values().cloned();
        let (pvs, attachments): (Vec<_>, Vec<_>) =
            objects.partition(|it| it["metadata"]["name"] == "pv");
        let inputs = [
            all(&[node("n1", "m1"), node("n2", "m2")]).map(Input::Nodes),
            all(&pvs).map(Input::Pvs),
            all(&attachments).map(Input::Attachments),
        ];
        inputs
            .into_iter()
            .flatten()
            .for_each(|input| self.give(input));
    }

    /// Creates the PV, or replaces it with another.
    pub fn pv(&mut self, handle: &str, secret: Option<&str>) {
        let secret = secret.map(|name| json!({"namespace": "ns", "name": name}));
        let csi =
            json!({"driver": "disk", "volumeHandle": handle, "controllerPublishSecretRef": secret});
        self.create(
            "pv",
            json!({"spec": {"accessModes": ["ReadWriteOnce"], "csi": csi}}),
        );
    }

    pub fn attachment(&mut self, name: &str, node: &str, metadata: Value) {
        let spec =
            json!({"attacher": "disk", "nodeName": node, "source": {"persistentVolumeName": "pv"}});
        self.create(name, json!({"metadata": metadata, "spec": spec}));
    }

    fn create(&mut self, name: &str, mut object: Value) {
        object["metadata"]["name"] = name.into();
        object["metadata"]["uid"] = format!("{name}-{}", self.version).into();
        self.objects.insert(name.into(), object);
        self.edit(name, |_| {});
    }

    /// Creates an attachment, and takes it all the way.
    pub fn attached(&mut self, name: &str, node: &str) {
        self.attachment(name, node, json!({}));
        self.reply();
        self.answer(Code::Ok);
        self.reply();
        assert_eq!(self.objects[name]["status"]["attached"], true);
        self.take();
    }

    pub fn delete(&mut self, name: &str) {
        self.edit(name, |it| {
            it["metadata"]["deletionTimestamp"] = "1970-01-01T00:00:00Z".into()
        });
    }

    /// Changes an object, and tells the watch.
    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut Value)) -> Value {
        fn change_of<T: DeserializeOwned>(object: &Value, is_gone: bool) -> Change<T> {
            (if is_gone {
                Change::Deleted
            } else {
                Change::Applied
            })(parse(object))
        }
        let mut object = self.objects.remove(name).unwrap();
        change(&mut object);
        self.version += 1;
        let metadata = &mut object["metadata"];
        metadata["resourceVersion"] = self.version.to_string().into();
        let is_gone = metadata["deletionTimestamp"].is_string() && metadata["finalizers"].is_null();
        if !is_gone {
            self.objects.insert(name.into(), object.clone());
        }
        self.give(match name {
            "pv" => Input::Pvs(change_of(&object, is_gone)),
            _ => Input::Attachments(change_of(&object, is_gone)),
        });
        object
    }

    /// Lets every request succeed, and each one that follows from it.
    pub fn reply(&mut self) {
        while !self.requests.is_empty() {
            self.reply_once();
        }
    }

    pub fn reply_once(&mut self) {
        let (sent, request) = self.requests.pop_front().unwrap();
        let finalizers = |value| |it: &mut Value| it["metadata"]["finalizers"] = value;
        let reply = match request {
            Request::GetSecret(it) => {
                Reply::Secret(Secrets(Arc::new([(it.name.clone(), String::new())].into())))
            }
            Request::GetAttachment(name) => Reply::Attachment(parse(&self.objects[&*name])),
            Request::WriteAttachment(target, _, write) => {
                Reply::Attachment(parse(&self.edit(&target.name, |it| apply(write, it))))
            }
            Request::GetPv(_) => Reply::Pv(parse(&self.objects["pv"])),
            Request::AddPvFinalizer(_) => {
                Reply::Pv(parse(&self.edit("pv", finalizers(json!([FINALIZER])))))
            }
            Request::RemovePvFinalizer(_) => {
                Reply::Pv(parse(&self.edit("pv", finalizers(Value::Null))))
            }
            Request::WriteEvent(_) => Reply::Event,
        };
        self.give(Input::Reply(sent, Ok(reply)));
    }

    /// Fails the oldest request.
    pub fn refuse(&mut self, kind: ErrorKind) {
        let (sent, _) = self.requests.pop_front().unwrap();
        self.give(Input::Reply(sent, Err(ApiError::of_kind(kind))));
    }

    /// Ends the oldest call.
    pub fn answer(&mut self, code: Code) {
        let error = CallError {
            code,
            message: "no".into(),
            unreached: false,
        };
        let answer = (code == Code::Ok).then(PublishContext::new).ok_or(error);
        let called = self.calls.pop_front().unwrap();
        self.give(Input::Answer(called, answer));
    }

    /// Answers the next listing of the driver's volumes: `vol` is on these machines.
    pub fn listing(&mut self, node_ids: &[&str]) {
        // The one under way began too early to know of anything.
        if let Some(search) = self.search.take() {
            self.give(Input::Listing(Ok(search)));
        }
        self.wait(60);
        let mut search = self.search.take().unwrap();
        node_ids.iter().for_each(|id| search.saw("vol", id));
        self.give(Input::Listing(Ok(search)));
    }
}

fn describe(request: &Request) -> String {
    match request {
        Request::GetSecret(secret) => format!("GetSecret {}", secret.name),
        Request::GetAttachment(name) => format!("Get {name}"),
        Request::WriteAttachment(target, _, write) => {
            format!("{} {}", <&str>::from(write), target.name)
        }
        Request::GetPv(_) => "GetPv".into(),
        Request::AddPvFinalizer(_) => "AddPvFinalizer".into(),
        Request::RemovePvFinalizer(_) => "RemovePvFinalizer".into(),
        Request::WriteEvent(_) => "Event".into(),
    }
}

fn apply(write: Write, object: &mut Value) {
    match write {
        Write::AddFinalizer {
            record, node_id, ..
        } => {
            object["metadata"]["finalizers"] = json!([FINALIZER]);
            object["metadata"]["annotations"] =
                json!({ NODE_ID_ANNOTATION: node_id, record::ANNOTATION: record.encode() });
        }
        Write::AddRecord { record, .. } => {
            object["metadata"]["annotations"][record::ANNOTATION] = record.encode().into()
        }
        Write::MarkAttached(_) => object["status"] = json!({ "attached": true }),
        Write::MarkDetached => object["status"] = json!({ "attached": false }),
        Write::RemoveFinalizer(_) => object["metadata"]["finalizers"] = Value::Null,
        Write::ReportError(error) => {
            object["status"]["attachError"] = json!({ "message": error.message })
        }
    }
}
