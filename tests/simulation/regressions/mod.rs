//! Faults that were once real, each as a [scripted case](super::script) that is named for the promise.

mod backups;
mod control_plane;
mod disks;
mod old_node;
