//! The command line, signals and exit codes.

use anyhow::Result;
use mock_driver::Verb;
use testbed::{Sidecar, Signal, User};

use crate::world::{BINARY, Gate, World};

/// The exit code and all output of a run that ends before it connects to anything.
fn run(args: &[&str]) -> Result<(Option<i32>, String)> {
    let nowhere = testbed::Scratch::new()?;
    let sidecar = Sidecar::new(BINARY)
        .socket(nowhere.join("csi.sock"))
        .kubeconfig(nowhere.join("absent"));
    let output = sidecar.args(args).command().output()?;
    Ok((
        output.status.code(),
        String::from_utf8([output.stdout, output.stderr].concat())?,
    ))
}

#[test]
fn each_refusal_has_its_exit_code_and_names_its_cause() -> Result<()> {
    let cases: [(&[&str], i32, &str); 9] = [
        (&["--help"], 0, "--csi-address"),
        (&["-h"], 0, "--leader-election"),
        (&["-version"], 0, env!("CARGO_PKG_VERSION")),
        (&["--no-such-flag"], 2, "no-such-flag"),
        (&["--timeout=15"], 2, "timeout"),
        (&["-worker-threads", "many"], 2, "worker-threads"),
        (
            &["--leader-election", "--leader-election-renew-deadline=1h"],
            2,
            "renew-deadline",
        ),
        (
            &[
                "--http-endpoint=127.0.0.1:0",
                "--metrics-address=127.0.0.1:0",
            ],
            1,
            "metrics-address",
        ),
        (&[], 1, "absent"),
    ];
    for (args, code, text) in cases {
        let (exit, output) = run(args)?;
        assert_eq!(exit, Some(code), "{args:?}: {output}");
        assert!(output.contains(text), "{args:?}: {output}");
    }
    Ok(())
}

#[tokio::test]
async fn an_old_manifest_in_gos_syntax_starts_with_a_warning() -> Result<()> {
    let w = World::new().await?;
    let sidecar = w.spawn(Sidecar::new(BINARY).args([
        "-csi-address",
        &format!("unix://{}", w.driver.socket().display()),
        &format!(
            "-kubeconfig={}",
            w.cluster.kubeconfig(User::Stock).display()
        ),
        "-v=2",
        "--timeout",
        "1m50s",
        "--kube-api-qps=100.0",
        "--leader-election=false",
        "--connection-timeout=15s",
        "-logtostderr",
    ]))?;
    w.warm().await?;
    let log = sidecar.log();
    assert!(
        log.lines()
            .any(|line| line.starts_with('W') && line.contains("connection-timeout")),
        "{log}"
    );
    assert!(w.lease().await?.is_null());
    Ok(())
}

#[tokio::test]
async fn sigterm_lets_a_call_finish_and_records_it() -> Result<()> {
    let w = World::new().await?;
    let gate = Gate::closed(&w.driver, Verb::Publish);
    let sidecar = w.start(&[])?;
    w.node("n1").await?;
    w.attach("a", "n1").await?;
    w.called(Verb::Publish, 1).await?;
    sidecar.signal(Signal::TERM)?;
    sidecar.logged("Shutting down").await?;
    gate.open();
    assert_eq!(sidecar.exited().await?.code(), Some(0));
    assert_eq!(w.status("a").await?["attached"], true);
    Ok(())
}

#[tokio::test]
async fn a_second_signal_ends_it_at_once() -> Result<()> {
    let w = World::new().await?;
    let _gate = Gate::closed(&w.driver, Verb::Publish);
    let sidecar = w.start(&["--timeout=1h"])?;
    w.node("n1").await?;
    w.attach("a", "n1").await?;
    w.called(Verb::Publish, 1).await?;
    sidecar.signal(Signal::TERM)?;
    sidecar.logged("Shutting down").await?;
    sidecar.signal(Signal::INT)?;
    assert_eq!(sidecar.exited().await?.code(), Some(1));
    Ok(())
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn sigterm_ends_pid_1_whether_it_works_or_waits_for_its_driver() -> Result<()> {
    let w = World::new().await?;
    let working = w.spawn(w.sidecar().as_pid_1())?;
    w.warm().await?;
    let waiting = w.spawn(w.sidecar().socket(w.dir.join("absent.sock")).as_pid_1())?;
    waiting.logged("Waiting for the driver").await?;
    for sidecar in [working, waiting] {
        // The third column of a log line is the process ID.
        assert_eq!(sidecar.log().split_whitespace().nth(2), Some("1"));
        sidecar.signal_child(Signal::TERM)?;
        assert_eq!(sidecar.exited().await?.code(), Some(0));
    }
    Ok(())
}
