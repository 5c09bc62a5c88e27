//! `csi-attacher status`, with the real kube-controller-manager making the attachments.

mod advice;
mod causes;
mod kubeconfigs;
mod runbook;
pub mod stage;
mod usage;
