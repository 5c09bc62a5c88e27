//! The command line of an attacher, ours or the Go one.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::{Process, is_root};

/// An attacher that is yet to be started.
#[derive(Clone, Debug)]
pub struct Sidecar {
    /// Programs that each prepare something and then run the rest.
    wrappers: Vec<OsString>,
    command: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
}

impl Sidecar {
    pub fn new(binary: impl AsRef<Path>) -> Self {
        Self {
            wrappers: Vec::new(),
            command: vec![binary.as_ref().into()],
            env: Vec::new(),
        }
    }

    pub fn kubeconfig(self, path: impl AsRef<Path>) -> Self {
        self.args(["--kubeconfig".as_ref(), path.as_ref()])
    }

    pub fn socket(self, path: impl AsRef<Path>) -> Self {
        self.args(["--csi-address".as_ref(), path.as_ref()])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command
            .extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    /// Gives it its own hostname, and so its own Lease identity. Needs [`Self::has_namespaces`].
    pub fn hostname(self, name: &str) -> Self {
        let script = r#"hostname "$0" && exec "$@""#;
        self.wrapped(unshare(&["--uts", "sh", "-c", script, name]))
    }

    /// Runs it as PID 1, to be signalled by [`Process::signal_child`]. Needs [`Self::has_namespaces`].
    pub fn as_pid_1(self) -> Self {
        self.wrapped(unshare(&[
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
        ]))
    }

    /// Has this command run it, as `nice` or `setpriv` would.
    pub fn wrapped(mut self, wrapper: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.wrappers
            .extend(wrapper.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// Whether this machine lets us make namespaces.
    pub fn has_namespaces() -> bool {
        let probe = Self::new("true")
            .hostname("probe")
            .as_pid_1()
            .command()
            .output();
        probe.is_ok_and(|output| output.status.success())
    }

    /// Starts it, with its output in `log`.
    pub fn spawn(&self, log: &Path) -> Result<Process> {
        Process::spawn(&mut self.command(), log)
    }

    pub fn command(&self) -> Command {
        let words = [&self.wrappers[..], &self.command].concat();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        // Where the tests themselves run in a pod or behind a proxy, these lead away from loopback.
        for name in [
            "KUBERNETES_SERVICE_HOST",
            "KUBERNETES_SERVICE_PORT",
            "KUBECONFIG",
            "POD_NAMESPACE",
            "HTTPS_PROXY",
            "https_proxy",
        ] {
            command.env_remove(name);
        }
        command.envs(self.env.iter().cloned());
        command
    }
}

fn unshare<'a>(args: &[&'a str]) -> Vec<&'a str> {
    let as_root: &[&str] = if is_root() { &[] } else { &["--map-root-user"] };
    [&["unshare"], as_root, args].concat()
}
