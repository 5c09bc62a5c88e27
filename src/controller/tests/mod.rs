//! The controller's promises, with no runtime. Those of `docs/guarantees.md` carry their numbers.

mod rig;

use std::time::Duration;

use serde_json::{Value, json};
use tonic::Code;

use self::rig::{CAPABILITIES, FINALIZER, Rig};
use super::{Input, Lease, Term};
use crate::model::{Change, ErrorKind};

const NOTHING: [&str; 0] = [];

/// Attachment `a` on node `n1`, with its Publish in flight.
fn publishing(flags: &[&str]) -> Rig {
    let mut rig = Rig::new(flags);
    rig.attachment("a", "n1", json!({}));
    rig.reply();
    assert_eq!(rig.take().last().unwrap(), "Publish vol m1");
    rig
}

fn attached() -> Rig {
    let mut rig = Rig::new(&[]);
    rig.attached("a", "n1");
    rig
}

/// The calls among all that was sent.
fn calls(rig: &mut Rig) -> Vec<String> {
    let sent = rig.take().into_iter();
    sent.filter(|it| it.contains("ublish ")).collect()
}

#[test]
fn rule_1_no_publish_goes_out_before_both_finalizers() {
    let mut rig = Rig::new(&[]);
    rig.attachment("a", "n1", json!({}));
    assert_eq!(rig.take(), ["AddFinalizer a", "AddPvFinalizer"]);
    rig.reply_once();
    assert_eq!(rig.take(), NOTHING);
    rig.reply_once();
    assert_eq!(rig.take(), ["Publish vol m1"]);
}

#[test]
fn rule_2_attached_follows_only_the_drivers_ok_for_that_very_object() {
    let mut rig = publishing(&[]);
    rig.attachment("a", "n1", json!({}));
    rig.reply();
    rig.answer(Code::Ok);
    assert_eq!(rig.take(), ["AddFinalizer a", "Publish vol m1"]);
    rig.answer(Code::Ok);
    assert_eq!(rig.take(), ["MarkAttached a"]);
}

#[test]
fn rule_3_the_finalizer_leaves_only_after_an_ok_to_unpublish() {
    let mut rig = publishing(&[]);
    rig.delete("a");
    rig.answer(Code::DeadlineExceeded);
    rig.wait(3);
    rig.answer(Code::NotFound);
    rig.reply();
    rig.wait(3);
    assert_eq!(calls(&mut rig), ["Unpublish vol m1"; 2]);
    assert!(rig.objects.contains_key("a"));
    rig.answer(Code::Ok);
    assert_eq!(rig.take(), ["RemoveFinalizer a"]);
}

#[test]
fn rule_5_a_pv_that_an_attachment_names_keeps_its_finalizer() {
    let mut rig = attached();
    rig.delete("pv");
    rig.delete("a");
    rig.answer(Code::Ok);
    assert_eq!(rig.take(), ["Unpublish vol m1", "RemoveFinalizer a"]);
    rig.reply_once();
    assert_eq!(rig.take(), ["RemovePvFinalizer"]);
}

#[test]
fn rule_6_nothing_starts_after_the_leases_renew_deadline() {
    let mut rig = Rig::new(&["--leader-election"]);
    let term = Some(Term { handover: Some(0) });
    rig.give(Input::Lease(Lease {
        term,
        is_fresh: false,
    }));
    rig.attachment("a", "n1", json!({}));
    assert_eq!(rig.take(), NOTHING);
    rig.give(Input::Lease(Lease {
        term,
        is_fresh: true,
    }));
    assert_eq!(rig.take(), ["AddFinalizer a", "AddPvFinalizer"]);
}

#[test]
fn rule_8_a_listing_never_detaches() {
    let mut rig = attached();
    rig.listing(&[]);
    rig.answer(Code::NotFound);
    rig.reply();
    assert_eq!(
        rig.take(),
        ["Publish vol m1", "ReportError a", "Event AttachFailed"]
    );
    assert_eq!(rig.objects["a"]["status"]["attached"], true);
}

#[test]
fn rule_9_another_process_can_go_on_from_the_objects_alone() {
    let mut next = Rig::new(&[]);
    next.objects = publishing(&[]).objects;
    next.objects.remove("pv");
    next.list();
    next.delete("a");
    assert_eq!(calls(&mut next), ["Unpublish vol m1"]);
}

#[test]
fn rule_10_a_disk_always_has_someone_who_will_unpublish_it() {
    let mut rig = attached();
    rig.attached("b", "n1");
    rig.edit("b", |it| it["metadata"]["finalizers"] = Value::Null);
    rig.delete("a");
    assert_eq!(rig.take(), ["AddFinalizer b"]);
    rig.reply();
    assert_eq!(rig.take(), ["RemoveFinalizer a"]);
}

#[test]
fn rule_11_a_repair_never_gives_a_single_node_disk_to_a_second_machine() {
    let mut rig = attached();
    rig.listing(&["another"]);
    assert_eq!(rig.take(), ["Event AttachedElsewhere"]);
}

#[test]
fn rule_12_what_was_copied_from_another_object_is_not_ours() {
    let original = attached().objects["a"]["metadata"]["annotations"].clone();
    let mut rig = Rig::new(&[]);
    rig.pv("from-snapshot", None);
    let copy = json!({"annotations": original, "finalizers": [FINALIZER], "deletionTimestamp": "1970-01-01T00:00:00Z"});
    rig.attachment("copy", "n2", copy);
    rig.answer(Code::Ok);
    assert_eq!(
        rig.take(),
        ["Unpublish from-snapshot m2", "RemoveFinalizer copy"]
    );
}

#[test]
fn rule_13_after_the_server_was_away_nothing_starts_until_all_is_listed() {
    let mut rig = attached();
    rig.give(Input::Nodes(Change::Away(Duration::ZERO)));
    rig.delete("a");
    rig.wait(60);
    assert_eq!(rig.take(), NOTHING);
    rig.list();
    assert_eq!(rig.take(), ["Unpublish vol m1"]);
}

#[test]
fn rule_14_a_call_has_the_secret_that_its_volume_names_or_is_not_made() {
    let mut rig = Rig::new(&[]);
    rig.pv("vol", Some("old"));
    rig.attachment("a", "n1", json!({}));
    rig.pv("vol", Some("new"));
    rig.reply();
    assert_eq!(calls(&mut rig), ["Publish vol m1 with new"]);
}

#[test]
fn a_failed_write_is_repeated_without_a_second_call() {
    let mut rig = publishing(&[]);
    rig.answer(Code::Ok);
    rig.refuse(ErrorKind::Unavailable);
    rig.wait(1);
    assert_eq!(rig.take(), ["MarkAttached a"; 2]);
}

#[test]
fn a_wait_is_written_only_once_it_has_grown_long() {
    let mut rig = Rig::new(&[]);
    rig.attachment("a", "unknown", json!({}));
    rig.wait(29);
    assert_eq!(rig.take(), NOTHING);
    rig.wait(1);
    assert_eq!(rig.take(), ["ReportError a", "Event LongWait"]);
}

#[test]
fn an_error_that_met_a_403_is_offered_again() {
    let mut rig = Rig::new(&[]);
    rig.attachment("a", "unknown", json!({}));
    rig.wait(30);
    rig.take();
    rig.refuse(ErrorKind::Forbidden);
    rig.wait(15);
    assert_eq!(rig.take(), ["ReportError a"]);
}

#[test]
fn a_new_label_or_the_drivers_return_ends_a_backoff() {
    let mut rig = publishing(&["--retry-interval-start=1h", "--retry-interval-max=1h"]);
    rig.answer(Code::FailedPrecondition);
    rig.reply();
    rig.wait(60);
    assert_eq!(calls(&mut rig), NOTHING);
    rig.edit("a", |it| it["metadata"]["labels"] = json!({"retry": "now"}));
    rig.answer(Code::FailedPrecondition);
    rig.reply();
    rig.give(Input::Driver(Some(CAPABILITIES)));
    rig.wait(3);
    assert_eq!(calls(&mut rig), ["Publish vol m1"; 2]);
}

#[test]
fn a_change_during_the_read_of_a_secret_is_not_lost_to_its_failure() {
    let mut rig = Rig::new(&["--retry-interval-start=1h", "--retry-interval-max=1h"]);
    rig.pv("vol", Some("missing"));
    rig.attachment("a", "n1", json!({}));
    rig.pv("vol", Some("mended"));
    rig.refuse(ErrorKind::NotFound);
    rig.reply();
    assert_eq!(calls(&mut rig), ["Publish vol m1 with mended"]);
}

#[test]
fn an_old_node_is_waited_for_once() {
    let mut rig = attached();
    rig.attachment("b", "n2", json!({}));
    rig.wait(59);
    rig.reply();
    assert_eq!(calls(&mut rig), NOTHING);
    rig.wait(1);
    rig.reply();
    assert_eq!(calls(&mut rig), ["Publish vol m2"]);
}

#[test]
fn a_node_that_was_refused_the_disk_is_not_waited_for() {
    let mut rig = publishing(&[]);
    rig.attachment("b", "n2", json!({}));
    assert_eq!(rig.take(), NOTHING);
    rig.answer(Code::NotFound);
    rig.reply();
    assert_eq!(calls(&mut rig), ["Publish vol m2"]);
}

#[test]
fn on_a_stop_the_result_of_a_call_in_flight_is_stored_before_the_exit() {
    let mut rig = publishing(&[]);
    rig.give(Input::Stop);
    rig.answer(Code::Ok);
    assert_eq!(rig.take(), ["MarkAttached a"]);
    rig.reply();
    assert_eq!(rig.take(), ["Exit true"]);
}

#[test]
fn a_call_that_outlasts_the_drain_leaves_the_lease_to_expire() {
    let mut rig = publishing(&[]);
    rig.give(Input::Stop);
    rig.wait(20);
    assert_eq!(rig.take(), ["Exit false"]);
}

#[test]
fn with_drift_repair_off_a_lost_disk_is_not_published() {
    let mut rig = Rig::new(&["--drift-repair=false"]);
    rig.attached("a", "n1");
    rig.listing(&[]);
    assert_eq!(rig.take(), NOTHING);
}

#[test]
fn a_finding_needs_two_listings_in_a_row_is_told_once_and_leads_to_no_call() {
    let mut rig = attached();
    for (node_ids, expected) in [
        (&["m1", "m2"][..], &[][..]),
        (&["m1", "another cluster's"], &[]),
        (&["m1", "m2"], &[]),
        (&["m1", "m2"], &["Event OnTwoNodes"; 2]),
        (&["m1", "m2"], &[]),
    ] {
        rig.listing(node_ids);
        rig.wait(1);
        assert_eq!(rig.take(), expected);
    }
}

#[test]
fn a_disk_that_no_attachment_names_is_told_on_its_pv_and_left_attached() {
    let mut rig = Rig::new(&[]);
    rig.listing(&["m2"]);
    rig.listing(&["m2"]);
    assert_eq!(rig.take(), ["Event NoAttachment"]);
}

#[test]
fn a_dry_run_asks_for_nothing_but_reads() {
    let mut rig = Rig::new(&["--dry-run", "--leader-election"]);
    rig.pv("vol", Some("key"));
    rig.attachment("a", "n1", json!({}));
    rig.attachment("b", "n2", json!({"finalizers": [FINALIZER]}));
    rig.delete("b");
    for _ in 0..3 {
        rig.listing(&["m1", "m2"]);
        rig.reply();
    }
    let sent = rig.take();
    assert!(
        sent.iter().all(|it| it.starts_with("Get")) && !sent.is_empty(),
        "{sent:?}"
    );
}
