//! Finds what waits, from the pods and from the attachments. No I/O.

use std::collections::{BTreeSet, HashMap, HashSet};

use jiff::SignedDuration;

use super::cause::Cause;
use super::index::Index;
use super::report::Row;
use super::scope::{Kind, Scope};
use super::{attachments, pods};
use crate::cli::inspect::listed::all;

/// The waits in `scope` and the detaches that they wait for: the stuck first, then the oldest.
pub(super) fn find(index: &Index, scope: &Scope, stuck_after: SignedDuration) -> Vec<Row> {
    let (cluster, mut rows) = (index.cluster, Vec::new());
    for pod in all(&cluster.pods) {
        if pod.spec.node_name.is_some() || scope.named(Kind::Pod).is_some() {
            rows.extend(
                pod.claims()
                    .iter()
                    .filter_map(|it| pods::row(index, pod, it)),
            );
        }
    }

    // A pod's row stands for its attachment, unless the scope hides that row.
    rows.retain(|row| scope.covers(cluster, row));
    let shown = attachments_in(rows.iter());
    let (covered, hidden): (Vec<Row>, Vec<Row>) = all(&cluster.attachments)
        .filter(|va| !shown.contains(&va.metadata.name))
        .filter_map(|va| attachments::row(index, va))
        .partition(|row| scope.covers(cluster, row));
    rows.extend(covered);
    let hidden = hidden.into_iter().map(|row| (row.attachment.clone(), row));
    let mut hidden: HashMap<Option<String>, Row> = hidden.collect();
    let holders = BTreeSet::from_iter(rows.iter().map(|row| row.finding.held_by.clone()));
    rows.extend(holders.iter().filter_map(|holder| hidden.remove(holder)));
    // The row that waits for it tells the same.
    rows.retain(|row| row.finding.cause != Cause::NotNeeded || !holders.contains(&row.attachment));

    let zone = |node: &String| cluster.node(node)??.zone().cloned();
    let node = |holder: &String| Some(cluster.attachments.as_ref()?.get(holder)?.node.to_string());
    for row in &mut rows {
        row.stuck = !row.finding.cause.is_routine()
            || cluster.now.duration_since(row.since.min(cluster.now)) >= stuck_after;
        row.zone = row.node.as_ref().and_then(zone);
        row.holding_node = row.finding.held_by.as_ref().and_then(node);
    }
    let stuck = attachments_in(rows.iter().filter(|row| row.stuck));
    for row in &mut rows {
        row.stuck |= (row.finding.held_by.iter()).any(|holder| stuck.contains(holder));
    }
    // The sort is stable, so pods stay before attachments, and each in the order of their names.
    rows.sort_by_key(|row| (!row.stuck, row.since));
    rows
}

fn attachments_in<'a>(rows: impl Iterator<Item = &'a Row>) -> HashSet<String> {
    rows.filter_map(|row| row.attachment.clone()).collect()
}
