//! The row of an attachment that waits, whether or not a pod does.

use jiff::Timestamp;

use super::diagnose::Case;
use super::index::Index;
use super::report::Row;
use super::{attach, detach, unneeded};
use crate::cli::inspect::objects::Attachment;
use crate::model::Direction;

/// `None` for one that is attached and needed.
pub(super) fn row(index: &Index, attachment: &Attachment) -> Option<Row> {
    let (direction, (finding, since), error) = if attachment.is_settled() {
        (
            Direction::Detach,
            unneeded::diagnose(index, attachment)?,
            None,
        )
    } else {
        let (case, direction) = (Case::new(index, attachment), attachment.direction());
        let finding = match direction {
            Direction::Attach => attach::diagnose(&case),
            Direction::Detach => detach::diagnose(&case),
        };
        let since = Timestamp::from_second(attachment.asked_at).unwrap_or_default();
        (direction, (finding, since), case.error_text())
    };
    let claim = index
        .cluster
        .pv_of(attachment)
        .and_then(|pv| pv.claim.as_ref());
    Some(Row {
        namespace: claim.map(|claim| claim.namespace.clone()),
        pvc: claim.map(|claim| claim.name.clone()),
        pv: attachment.pv_name().map(ToString::to_string),
        attachment: Some(attachment.metadata.name.clone()),
        driver: Some(attachment.driver.clone()),
        node: Some(attachment.node.to_string()),
        error,
        ..Row::new(direction, since, finding)
    })
}
