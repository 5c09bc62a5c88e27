//! Names that the Go sidecar uses too, so that each can finish the other's work.

/// Holds the node ID of the latest Publish.
pub(crate) const NODE_ID_ANNOTATION: &str = "csi.alpha.kubernetes.io/node-id";

/// Every attacher's Lease has a name that starts so.
pub(crate) const LEASE_PREFIX: &str = "external-attacher-leader-";

pub(crate) const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";
pub(crate) const PVS: &str = "/api/v1/persistentvolumes";
pub(crate) const CSI_NODES: &str = "/apis/storage.k8s.io/v1/csinodes";

pub(crate) fn sanitise(name: &str) -> String {
    let keep = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
    let mut clean: String = name.chars().map(keep).collect();
    if clean.ends_with('-') {
        clean.push('X');
    }
    clean
}

pub(crate) fn finalizer(driver: &str) -> String {
    format!("external-attacher/{}", sanitise(driver))
}

/// Lower case, since the API server refuses capitals: the Go sidecar never leads such a driver.
pub(crate) fn lease(driver: &str) -> String {
    sanitise(&format!("{LEASE_PREFIX}{driver}")).to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_the_go_sidecar() {
        assert_eq!(
            finalizer("ebs.csi.aws.com"),
            "external-attacher/ebs-csi-aws-com"
        );
        assert_eq!(finalizer("Odd/é."), "external-attacher/Odd---X");
        assert_eq!(
            lease("ebs.csi.aws.com"),
            "external-attacher-leader-ebs-csi-aws-com"
        );
    }

    #[test]
    fn a_driver_with_capitals_gets_a_valid_lease() {
        assert_eq!(lease("My.Driver"), "external-attacher-leader-my-driver");
    }
}
