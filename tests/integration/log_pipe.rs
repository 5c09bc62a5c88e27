//! What reaches stderr, and what happens when nobody reads it.

use std::fs;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Child;

use anyhow::Result;
use serde_json::{Value, json};
use testbed::{PATIENCE, User, until};

use crate::world::{Http, World};

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[tokio::test]
async fn a_blocked_stderr_stalls_nothing_and_the_last_lines_get_out() -> Result<()> {
    let (reader, mut full) = UnixStream::pair()?;
    full.set_nonblocking(true)?;
    while full.write(&[b'\n'; 1024]).is_ok() {}
    full.set_nonblocking(false)?;

    let (w, http) = (World::new().await?, Http::new()?);
    let flags = [
        "--leader-election",
        "--leader-election-namespace=default",
        &http.flag(),
    ];
    let sidecar = w.sidecar().args(flags);
    let sidecar = Killed(sidecar.command().stderr(OwnedFd::from(full)).spawn()?);
    w.warm().await?;
    http.answers("/healthz/leader-election", 200).await?;

    let pid = rustix::process::Pid::from_child(&sidecar.0);
    rustix::process::kill_process(pid, testbed::Signal::TERM)?;
    until("the Lease is released", async || {
        let holder = &w.lease().await?["spec"]["holderIdentity"];
        Ok(holder.as_str().is_none_or(str::is_empty))
    })
    .await?;
    reader.set_read_timeout(Some(PATIENCE))?;
    let log = io::read_to_string(reader)?;
    assert!(
        log.contains("Starting") && log.contains("Shutting down"),
        "{}",
        log.trim()
    );
    Ok(())
}

#[tokio::test]
async fn a_plugin_is_asked_until_its_token_works_and_its_output_is_never_logged() -> Result<()> {
    let w = World::new().await?;
    let token = w.cluster.token(User::Stock);
    let script = format!(
        "cd {}; echo >> runs; echo hunter2 >&2
         case $(grep -c '' runs) in
           1) echo hunter2; exit 1;;
           2) echo 'status: {{token: hunter2}}';;
           *) echo 'status: {{token: {token}}}';;
         esac",
        w.dir.path().display()
    );
    let mut config: Value = serde_json::from_slice(&fs::read(w.cluster.kubeconfig(User::Stock))?)?;
    config["users"][0]["user"] = json!({"exec": {"command": "sh", "args": ["-c", script]}});
    fs::write(w.dir.join("config"), config.to_string())?;
    let sidecar = w.spawn(w.sidecar().kubeconfig(w.dir.join("config")).args(["-v=9"]))?;
    w.warm().await?;
    let log = sidecar.log();
    assert!(log.contains("exec plugin sh: failed"), "{log}");
    assert!(!log.contains("hunter2") && !log.contains(&token), "{log}");
    Ok(())
}
