//! What a test marked `#[ignore = "needs ..."]` may ask for.

use std::env;
use std::fs::File;

use anyhow::{Result, ensure};
use testbed::{Sidecar, is_root, programs};

/// A word that may appear in the reason, and whether this machine has what it names.
type Need = (&'static str, fn() -> bool);

const NEEDS: &[Need] = &[
    // Programs that we did not write, each given by its path.
    ("PEER", || is_set("PEER")),
    ("CSI_SANITY", || is_set("CSI_SANITY")),
    ("CSI_MOCK_DRIVER", || is_set("CSI_MOCK_DRIVER")),
    ("CSI_HOSTPATH", || is_set("CSI_HOSTPATH")),
    ("root", is_root),
    ("namespaces", Sidecar::has_namespaces),
    ("loop", || File::open("/dev/loop-control").is_ok()),
    ("xfs", || programs::on_path("mkfs.xfs").is_some()),
    ("COMPUTE_DISCOVERY", || is_set("COMPUTE_DISCOVERY")),
    ("moto", || programs::on_path("moto_server").is_some()),
];

fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// Whether to run a test that is ignored for this reason.
pub fn are_met(reason: &str) -> Result<bool> {
    are_met_in(NEEDS, reason)
}

fn are_met_in(table: &[Need], reason: &str) -> Result<bool> {
    let Some(needs) = reason.strip_prefix("needs ") else {
        return Ok(false);
    };
    let words: Vec<_> = needs
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .collect();
    let named: Vec<_> = table
        .iter()
        .filter(|(word, _)| words.contains(word))
        .collect();
    ensure!(
        !named.is_empty(),
        "a test {reason}, which {} does not list",
        file!()
    );
    Ok(named.iter().all(|(_, is_met)| is_met()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_test_runs_only_when_all_its_needs_are_known_and_met() {
        let table: &[Need] = &[("root", || true), ("A_B", || true), ("A", || false)];
        assert!(are_met_in(table, "needs root, and A_B").unwrap());
        assert!(!are_met_in(table, "needs root and A").unwrap());
        assert!(!are_met_in(table, "takes an hour as root").unwrap());
        assert!(are_met_in(table, "needs luck").is_err());
    }
}
