use std::sync::mpsc;

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use tracing::{debug, error, info, trace, warn};

use super::*;
use crate::Config;

fn logged(flags: &str, emit: impl FnOnce()) -> Vec<String> {
    let (sender, lines) = mpsc::channel();
    let logger = Logger {
        config: Config::from_args(flags.split_whitespace()).unwrap().logging,
        sink: move |line: &str| sender.send(line.to_owned()).unwrap(),
    };
    tracing::subscriber::with_default(logger, emit);
    lines.try_iter().collect()
}

#[test]
fn verbosity_admits_our_levels_in_turn_and_never_a_library() {
    for (flags, expected) in [
        ("", "ewi"),
        ("-v=1", "ewi"),
        ("-v=3", "ewid"),
        ("-v=4", "ewidt"),
        ("-v=99", "ewidtg"),
        ("-vmodule=tele*y=4", "ewidt"),
        ("-vmodule=t?sts=2,logs=5", "ewid"),
        ("-vmodule=driver=5,log=5", "ewi"),
        ("-v=2 -vmodule=*=0", "ewid"),
    ] {
        let lines = logged(flags, || {
            error!("e");
            warn!("w");
            info!("i");
            debug!("d");
            trace!("t");
            trace!(target: "csi_attacher::grpc", "g");
            error!(target: "kube_client::client", "a Secret");
            error!(target: "csi_attacher_other", "a stranger");
        });
        let messages = lines.iter().filter_map(|line| line.split('"').nth(1));
        assert_eq!(messages.collect::<String>(), expected, "{flags}");
    }
}

#[test]
fn text_has_klogs_layout_with_the_error_first() {
    let cause = anyhow::anyhow!("inner").context("outer");
    let err: &dyn std::error::Error = cause.as_ref();
    let lines = logged("", || {
        error!(pv = "a b", tries = 3, ok = false, err, "Failed")
    });
    let (header, rest) = lines[0].split_once("] ").unwrap();
    assert_eq!(
        rest,
        "\"Failed\" err=\"outer: inner\" pv=\"a b\" tries=3 ok=false\n"
    );
    let shape = header.replace(|c: char| c.is_ascii_digit(), "0");
    assert!(shape.starts_with("E0000 00:00:00.000000 "), "{header}");
    assert!(shape.ends_with("0 telemetry/logs/tests.rs:00"), "{header}");
}

#[test]
fn json_has_klogs_keys_and_no_field_replaces_one() {
    let lines = logged("--logging-format=json -v=2", || {
        debug!(msg = "mine", share = f64::NAN, "Attached");
        error!(err = %"refused", "Failed");
    });
    let parsed = lines.iter().map(|line| {
        let mut line: serde_json::Map<_, Value> = serde_json::from_str(line).unwrap();
        assert!(line.remove("ts").unwrap().as_f64().unwrap() > 1e12);
        assert!(line.remove("caller").unwrap().is_string());
        Value::Object(line)
    });
    let expected = [
        json!({"msg": "Attached", "v": 2, "msg_": "mine", "share": "NaN"}),
        json!({"msg": "Failed", "err": "refused"}),
    ];
    assert_eq!(parsed.collect::<Vec<_>>(), expected);
}

#[test]
fn a_full_queue_keeps_its_newest_lines_and_counts_the_rest() {
    let (queue, mut written) = (Queue::default(), Vec::new());
    let line = |number| format!("{number:1023}\n");
    (0..2000).for_each(|number| queue.push(&line(number)));
    queue.flush(Duration::from_millis(1));
    let notice = logged("", || queue.write_to(&mut written)).concat();
    let dropped = 2000 - queue::MAX_BYTES / 1024;
    assert!(written == (dropped..2000).map(line).collect::<String>().as_bytes());
    assert!(notice.ends_with(&format!("lines={dropped}\n")), "{notice}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_text_can_forge_a_line_or_a_field(text in "([\"\\\\\n\r\u{1b}\u{85}\u{2028} =]|.){0,20}") {
        let emit = || info!(err = %text, "{text}");
        let line = logged("", emit).concat();
        let line = line.strip_suffix('\n').unwrap();
        let ends_a_line = |c: char| c.is_control() || c == '\u{2028}';
        prop_assert!(!line.contains(ends_a_line));
        let (_, rest) = line.split_once("] ").unwrap();
        let quoted = &rest[..(rest.len() - " err=".len()) / 2];
        prop_assert_eq!(rest, format!("{quoted} err={quoted}"));
        prop_assert_eq!(&serde_json::from_str::<String>(quoted).unwrap(), &text);

        let line: Value = serde_json::from_str(&logged("--logging-format=json", emit).concat()).unwrap();
        prop_assert_eq!((&line["msg"], &line["err"]), (&json!(text), &json!(text)));
    }
}
