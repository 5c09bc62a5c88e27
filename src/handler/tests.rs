//! The CSI handler's decisions, on a cache that is filled by hand.

use serde_json::{Value, json};
use tonic::Code;

use super::{Action, Handler, Lesson, Progress, Step, csi::Csi};
use crate::{
    informer::{Cache, Found, Note},
    model::{CallError, Change, Verb, Write, names::NODE_ID_ANNOTATION, record},
};

const FINALIZER: &str = "external-attacher/disk";

struct Cluster {
    cache: Cache,
    version: u64,
    progress: Progress,
}

impl Cluster {
    /// PV `pv` with handle `vol` and our finalizer, and node `n1` with ID `m1`.
    fn new() -> Self {
        let mut cluster = Self {
            cache: Cache::new("disk".into()),
            version: 0,
            progress: Progress::default(),
        };
        cluster.cache.pvs_changed(Change::ListEnds("0".into()));
        cluster.pv("vol", json!({}), json!({}));
        cluster.node("n1", "m1");
        cluster
    }

    fn object<T: serde::de::DeserializeOwned>(
        &mut self,
        name: &str,
        mut metadata: Value,
        mut rest: Value,
    ) -> T {
        self.version += 1;
        metadata["name"] = name.into();
        metadata["uid"] = metadata.get("uid").cloned().unwrap_or(name.into());
        metadata["resourceVersion"] = self.version.to_string().into();
        rest["metadata"] = metadata;
        serde_json::from_value(rest).unwrap()
    }

    fn pv(&mut self, handle: &str, mut metadata: Value, mut csi: Value) {
        metadata["finalizers"] = metadata
            .get("finalizers")
            .cloned()
            .unwrap_or(json!([FINALIZER]));
        (csi["driver"], csi["volumeHandle"]) = ("disk".into(), handle.into());
        let pv = self.object(
            "pv",
            metadata,
            json!({ "spec": { "accessModes": ["ReadWriteOnce"], "csi": csi } }),
        );
        let ticket = self.cache.ask_about_pv(&"pv".into());
        self.cache.pv_replied("pv", None, ticket, Found::Object(pv));
    }

    fn lose_pv(&mut self) {
        let pv = self.object("pv", json!({}), json!({}));
        self.cache.pvs_changed(Change::Deleted(pv));
    }

    fn node(&mut self, name: &str, id: &str) {
        let node = self.object(
            name,
            json!({}),
            json!({ "spec": { "drivers": [{ "name": "disk", "nodeID": id }] } }),
        );
        self.cache.nodes_changed(Change::Applied(node));
    }

    fn attachment(&mut self, name: &str, node: &str, metadata: Value, attached: bool) {
        // Each record is written for the attachment that has it.
        let metadata = metadata
            .to_string()
            .replace(r#"uid\":\"a\""#, &format!(r#"uid\":\"{name}\""#));
        let metadata = serde_json::from_str(&metadata).unwrap();
        let spec = json!({ "attacher": "disk", "nodeName": node, "source": { "persistentVolumeName": "pv" } });
        let attachment = self.object(
            name,
            metadata,
            json!({ "spec": spec, "status": { "attached": attached } }),
        );
        self.cache.attachments_changed(Change::Applied(attachment));
    }

    fn learn(&mut self, name: &str, lesson: Lesson) {
        self.cache
            .remember(&name.into(), name, |memory| lesson.teach(memory));
    }

    fn answer(&mut self, id: &str, code: Code) {
        let error = CallError {
            code,
            message: "no".into(),
            unreached: false,
        };
        self.progress.unpublished.insert(
            ("vol".into(), id.into()),
            if code == Code::Ok { Ok(()) } else { Err(error) },
        );
    }

    /// Whether those that wait for this disk were woken since the last time of asking.
    fn let_go(&mut self, disk: &str) -> bool {
        let mut notes = self.cache.take_notes().into_iter();
        notes.any(|note| matches!(note, Note::LetGo { handle, .. } if &*handle == disk))
    }

    /// The next step of attachment `a`, in short.
    fn next(&self) -> String {
        match Csi.next_step(
            &self.cache,
            self.cache.attachments().get("a").unwrap(),
            &self.progress,
        ) {
            Step::Rest => "rest".into(),
            Step::Wait(wait) => wait.to_string(),
            Step::Fail(failure) => format!("fail: {}", failure.message),
            Step::AskForPv(_, need) => format!("PV {need:?}"),
            Step::Do(Action::Write(Write::AddFinalizer { record, pv, .. })) => {
                format!("add finalizer {:?}, PV {pv:?}", record.node_ids)
            }
            Step::Do(Action::Write(Write::AddRecord { record, .. })) => {
                format!("record {} {:?}", record.handle, record.node_ids)
            }
            Step::Do(Action::GetSecret(secret)) => format!("read {}", secret.name),
            Step::Do(Action::Call(call)) => match call.verb {
                Verb::Publish(..) => format!("publish {} {}", call.handle, call.node_id),
                Verb::Unpublish(_) => format!("unpublish {} {}", call.handle, call.node_id),
            },
            Step::Do(action) => action.name().into(),
        }
    }

    #[track_caller]
    fn expect(&self, start: &str) {
        let next = self.next();
        assert!(next.starts_with(start), "{next:?} is not {start:?}");
    }
}

fn recorded(ids: &[&str]) -> Value {
    let record = json!({ "version": 1, "uid": "a", "handle": "vol", "nodeIDs": ids }).to_string();
    json!({ "finalizers": [FINALIZER], "annotations": { NODE_ID_ANNOTATION: ids.last(), record::ANNOTATION: record } })
}

fn inherited() -> Value {
    json!({ "finalizers": [FINALIZER], "annotations": { NODE_ID_ANNOTATION: "m1" } })
}

fn deleted(mut metadata: Value) -> Value {
    metadata["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
    metadata
}

#[test]
fn no_publish_before_both_finalizers() {
    let mut cluster = Cluster::new();
    cluster.pv("vol", json!({ "finalizers": [] }), json!({}));
    cluster.attachment("a", "n1", json!({}), false);
    cluster.expect(r#"add finalizer ["m1"], PV Some("pv")"#);
    cluster.attachment("a", "n1", recorded(&["m1"]), false);
    cluster.expect("PV Finalizer");
    cluster.pv("vol", json!({}), json!({}));
    cluster.expect("publish vol m1");
    cluster.cache.start_term(None);
    cluster.expect("PV Finalizer");
}

#[test]
fn the_secret_and_the_node_id_come_before_the_finalizer() {
    let mut cluster = Cluster::new();
    cluster.pv(
        "vol",
        json!({}),
        json!({ "controllerPublishSecretRef": { "namespace": "ns", "name": "key" } }),
    );
    cluster.attachment("a", "late", json!({}), false);
    cluster.node("late", "");
    cluster.expect("waiting for node late to register");
    cluster.node("late", "m2");
    cluster.expect("read key");
}

#[test]
fn a_new_node_id_is_on_record_before_its_publish() {
    let mut cluster = Cluster::new();
    cluster.attachment("a", "n1", recorded(&["m1"]), false);
    cluster.node("n1", "m2");
    cluster.expect(r#"add finalizer ["m1", "m2"]"#);
}

#[test]
fn another_handle_is_never_published_and_never_unpublished() {
    let mut cluster = Cluster::new();
    cluster.attachment("a", "n1", recorded(&["m1"]), false);
    cluster.pv("other", json!({ "uid": "new" }), json!({}));
    cluster.expect("fail: the volume's handle is now other");
    cluster.attachment("a", "n1", deleted(recorded(&["m1"])), false);
    cluster.expect("unpublish vol m1");
}

#[test]
fn a_single_node_volume_waits_for_its_old_node() {
    let mut cluster = Cluster::new();
    cluster.attachment("old", "n0", deleted(recorded(&["m0"])), true);
    cluster.attachment("a", "n1", json!({}), false);
    cluster.expect("waiting for node n0 to let go");
    cluster.learn("old", Lesson::Outwaited);
    cluster.expect("add finalizer");
    cluster.attachment("second", "n2", recorded(&["m2"]), true);
    cluster.expect("waiting for node n2 to let go");
}

#[test]
fn a_node_that_was_only_ever_refused_the_disk_is_not_waited_for() {
    for (added_here, refusals, next) in [
        (true, &[true, true][..], "add finalizer"),
        (true, &[false, true], "waiting for node n0"),
        (false, &[true], "waiting for node n0"),
    ] {
        let mut cluster = Cluster::new();
        cluster.attachment("old", "n0", recorded(&["m0"]), false);
        cluster.attachment("a", "n1", json!({}), false);
        if added_here {
            cluster.learn("old", Lesson::FirstFinalizer);
        }
        for &refused in refusals {
            cluster.learn("old", Lesson::PublishStarted);
            cluster.expect("waiting for node n0");
            cluster.learn("old", Lesson::PublishEnded { refused });
        }
        cluster.expect(next);
        cluster.cache.start_term(None);
        cluster.expect("waiting for node n0");
    }
}

#[test]
fn a_disk_always_has_someone_who_will_unpublish_it() {
    let mut cluster = Cluster::new();
    cluster.attachment("a", "gone", deleted(recorded(&["m1"])), true);
    cluster.attachment("b", "n1", json!({}), true);
    cluster.expect("waiting for VolumeAttachment b to get our finalizer");
    cluster.attachment(
        "b",
        "n1",
        deleted(json!({ "finalizers": ["theirs"] })),
        true,
    );
    cluster.expect("unpublish vol m1");

    let mut cluster = Cluster::new();
    cluster.attachment("a", "n1", json!({}), true);
    cluster.expect("rest");
    cluster.attachment("b", "gone", deleted(recorded(&["m1"])), true);
    cluster.expect(r#"add finalizer ["m1"]"#);
}

#[test]
fn a_copy_is_attached_and_detached_by_its_own_pv_and_csinode() {
    let record = r#"{"version":1,"uid":"prod","handle":"live","nodeIDs":["m0"]}"#;
    let copy = json!({ "finalizers": [FINALIZER], "annotations": { NODE_ID_ANNOTATION: "m0", record::ANNOTATION: record } });
    let mut cluster = Cluster::new();
    cluster.attachment("a", "n1", copy.clone(), false);
    cluster.expect(r#"add finalizer ["m1"]"#);
    cluster.attachment("a", "n1", deleted(copy), false);
    cluster.expect("unpublish vol m1");
    cluster.node("n1", "");
    cluster.expect("waiting for node n1");
}

#[test]
fn with_only_the_record_left_its_last_id_is_the_current_one() {
    let mut cluster = Cluster::new();
    let mut metadata = deleted(recorded(&["m0", "m1"]));
    metadata["annotations"][NODE_ID_ANNOTATION] = "".into();
    cluster.attachment("a", "gone", metadata, true);
    cluster.answer("m0", Code::NotFound);
    cluster.expect("unpublish vol m1");
    cluster.answer("m1", Code::Ok);
    cluster.expect("RemoveFinalizer");
}

#[test]
fn a_repair_goes_only_to_the_id_that_the_listing_was_searched_for() {
    let mut cluster = Cluster::new();
    cluster.attachment("a", "n1", recorded(&["m1"]), true);
    cluster.progress.repair = Some("m1".into());
    cluster.node("n1", "m2");
    cluster.expect("rest");
}

#[test]
fn a_finalizer_on_its_way_holds_the_volume_too() {
    let mut cluster = Cluster::new();
    cluster.attachment("rival", "n0", json!({}), false);
    cluster.attachment("a", "n1", json!({}), false);
    cluster.expect("add finalizer");
    cluster.learn("rival", Lesson::AddingId("m0".into()));
    cluster.expect("waiting for node n0 to let go");
}

#[test]
fn a_repair_never_takes_a_disk_from_another_node() {
    let mut cluster = Cluster::new();
    cluster.attachment("a", "n1", recorded(&["m1"]), true);
    cluster.progress.repair = Some("m1".into());
    cluster.expect("publish vol m1");
    cluster.attachment("fenced-us", "n2", recorded(&["m2"]), true);
    cluster.learn("fenced-us", Lesson::Outwaited);
    cluster.expect("rest");
}

#[test]
fn an_unknown_old_id_is_tolerated_only_when_the_current_one_succeeds() {
    let mut cluster = Cluster::new();
    cluster.attachment("a", "n1", deleted(recorded(&["m1"])), true);
    cluster.node("n1", "m2");
    cluster.expect("unpublish vol m1");
    cluster.answer("m1", Code::NotFound);
    cluster.expect("unpublish vol m2");
    cluster.node("n1", "m1");
    cluster.expect("fail: rpc error: code = NotFound");
    cluster.node("n1", "m2");
    cluster.answer("m2", Code::Ok);
    cluster.expect("RemoveFinalizer");
}

#[test]
fn a_disk_is_left_to_a_live_attachment_of_the_same_machine() {
    let mut cluster = Cluster::new();
    cluster.attachment("a", "gone", deleted(recorded(&["m1"])), true);
    cluster.attachment("b", "n1", json!({}), false);
    cluster.expect("unpublish vol m1");
    cluster.attachment("b", "n1", recorded(&["m1"]), true);
    cluster.expect("RemoveFinalizer");
    cluster.attachment("b", "n1", deleted(recorded(&["m1"])), true);
    cluster.expect("unpublish vol m1");
}

#[test]
fn an_id_that_the_go_sidecar_added_is_unpublished_too() {
    let mut cluster = Cluster::new();
    let mut metadata = deleted(recorded(&["m0"]));
    metadata["annotations"][NODE_ID_ANNOTATION] = "m1".into();
    cluster.attachment("a", "gone", metadata, true);
    cluster.expect("unpublish vol m0");
    cluster.answer("m0", Code::Ok);
    cluster.expect("unpublish vol m1");
}

#[test]
fn a_detach_with_no_node_id_waits_and_never_sends_an_empty_one() {
    let mut cluster = Cluster::new();
    cluster.attachment(
        "a",
        "gone",
        deleted(json!({ "finalizers": [FINALIZER], "annotations": { NODE_ID_ANNOTATION: "" } })),
        true,
    );
    cluster.expect("waiting for node gone");
}

#[test]
fn an_inherited_attachment_gets_its_record_only_when_its_pv_goes() {
    for lose in [Cluster::lose_pv, |cluster: &mut Cluster| {
        cluster.pv("vol", deleted(json!({})), json!({}))
    }] {
        let mut cluster = Cluster::new();
        cluster.attachment("a", "n1", inherited(), true);
        cluster.expect("rest");
        lose(&mut cluster);
        cluster.expect(r#"record vol ["m1"]"#);
    }
}

#[test]
fn an_inherited_attachment_follows_the_handle_of_its_own_pv() {
    let mut cluster = Cluster::new();
    cluster.attachment("old", "n1", inherited(), true);
    cluster.pv("relabelled", json!({}), json!({}));
    cluster.node("n2", "m2");
    cluster.attachment("a", "n2", json!({}), false);
    cluster.expect("waiting for node n1 to let go");
}

#[test]
fn a_restore_that_undoes_the_record_does_not_change_the_disk() {
    let mut cluster = Cluster::new();
    cluster.attachment("a", "n1", inherited(), true);
    cluster.pv("other", json!({ "uid": "new" }), json!({}));
    cluster.attachment("a", "n1", recorded(&["m1"]), true);
    cluster.attachment("a", "n1", deleted(inherited()), true);
    cluster.expect("record vol");
}

#[test]
fn an_attachment_that_a_restore_brings_back_takes_no_handle_from_a_later_pv() {
    let mut cluster = Cluster::new();
    let later = json!({ "uid": "later", "creationTimestamp": "2026-01-02T00:00:00Z" });
    cluster.pv("later", later, json!({}));
    cluster.cache.distrust();
    let mut metadata = deleted(inherited());
    metadata["creationTimestamp"] = "2026-01-01T00:00:00Z".into();
    cluster.attachment("a", "n1", metadata, true);
    let spec = json!({ "spec": { "csi": { "driver": "disk", "volumeHandle": "vol" } } });
    let metadata = json!({ "creationTimestamp": "2026-01-01T00:00:00Z" });
    let restored = cluster.object("pv", metadata, spec);
    cluster.cache.pvs_changed(Change::Listed(vec![restored]));
    cluster.expect("unpublish vol m1");
}

#[test]
fn an_ok_for_one_disk_does_not_count_for_another() {
    let mut cluster = Cluster::new();
    cluster.attachment("a", "n1", deleted(inherited()), true);
    cluster.answer("m1", Code::Ok);
    cluster.pv("other", json!({}), json!({}));
    cluster.expect("unpublish other m1");
}

#[test]
fn a_pv_that_is_replaced_while_attachments_are_listed_is_still_theirs() {
    let mut cluster = Cluster::new();
    cluster.cache.attachments_changed(Change::ListStarts);
    cluster.pv("other", json!({ "uid": "new" }), json!({}));
    cluster.attachment("a", "n1", inherited(), true);
    cluster
        .cache
        .attachments_changed(Change::ListEnds("9".into()));
    cluster.expect("record vol");
}

#[test]
fn a_record_from_a_newer_version_is_never_guessed_at() {
    let mut cluster = Cluster::new();
    let mut metadata = deleted(inherited());
    metadata["annotations"][record::ANNOTATION] = r#"{"version":2}"#.into();
    cluster.attachment("a", "n1", metadata, true);
    cluster.expect("fail: annotation csi-attacher/record has format version 2");
}

#[test]
fn detached_is_written_only_after_we_removed_the_finalizer() {
    let mut cluster = Cluster::new();
    cluster.attachment(
        "a",
        "n1",
        deleted(json!({ "finalizers": ["theirs"] })),
        true,
    );
    cluster.expect("rest");
    cluster.progress.detached = Some("vol".into());
    cluster.expect("MarkDetached");
}

#[test]
fn a_driver_that_can_no_longer_unpublish_leaves_an_error_and_the_finalizer() {
    let mut cluster = Cluster::new();
    cluster.attachment("a", "n1", deleted(recorded(&["m1"])), true);
    let attachment = cluster.cache.attachments().get("a").unwrap();
    let step = super::trivial::Trivial.next_step(&cluster.cache, attachment, &cluster.progress);
    assert!(matches!(step, Step::Fail(it) if it.message.contains("no longer offers")));
}

#[test]
fn a_wait_ends_when_the_rivals_record_turns_out_to_be_for_another_disk() {
    let mut cluster = Cluster::new();
    cluster.attachment("a", "n1", json!({}), false);
    cluster.attachment("b", "n2", json!({}), false);
    cluster.learn("b", Lesson::AddingId("m2".into()));
    cluster.pv("other", json!({ "uid": "recreated" }), json!({}));
    cluster.expect("waiting for node n2");
    assert!(!cluster.let_go("other"));

    cluster.attachment("b", "n2", recorded(&["m2"]), false);
    assert!(cluster.let_go("other"));
    cluster.expect("add finalizer");
}

#[test]
fn a_wait_ends_when_the_rival_loses_the_node_id_that_was_in_the_way() {
    let mut cluster = Cluster::new();
    cluster.attachment("a", "n1", json!({}), false);
    cluster.attachment("b", "n2", recorded(&["m1"]), false);
    cluster.attachment("b", "n2", recorded(&["m1", "m2"]), false);
    cluster.expect("waiting for node n2");
    assert!(!cluster.let_go("vol"));

    cluster.attachment("b", "n2", recorded(&["m1"]), false);
    assert!(cluster.let_go("vol"));
    cluster.expect("add finalizer");
}

#[test]
fn no_backoff_is_cut_short_while_nothing_was_let_go() {
    let mut cluster = Cluster::new();
    cluster.attachment("a", "n1", json!({}), false);
    cluster.attachment("b", "n2", recorded(&["m2"]), false);
    cluster.learn("b", Lesson::AddingId("m3".into()));
    cluster.attachment("b", "n2", recorded(&["m2"]), false);
    cluster.pv("other", json!({ "uid": "recreated" }), json!({}));
    assert!(!cluster.let_go("vol"));
}
