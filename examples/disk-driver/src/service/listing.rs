//! ListVolumes in pages.
//!
//! The first page fetches every disk in bulk, and the pages after it are cut from that copy.
//! A token is the last ID returned, so it stays good after a restart or a deletion.

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use csi_proto::list_volumes_response::{Entry, VolumeStatus};
use csi_proto::{ListVolumesRequest, ListVolumesResponse, Volume};
use tokio::time::Instant;

use super::topology;
use crate::backend::{Backend, Disk, Step};
use crate::deadline::Deadline;
use crate::error::{Kind, Result};
use crate::locks::lock;

const TOKEN_PREFIX: &str = "v1:";
const COPY_LIFETIME: Duration = Duration::from_secs(60);

/// Sorted by ID.
type Disks<Node> = Arc<[Disk<Node>]>;

pub struct Listing<B: Backend> {
    copy: Mutex<Option<(Instant, Disks<B::Node>)>>,
}

impl<B: Backend> Listing<B> {
    pub fn new() -> Self {
        Self {
            copy: Mutex::new(None),
        }
    }

    pub async fn page(
        &self,
        backend: &B,
        request: &ListVolumesRequest,
        deadline: Deadline,
    ) -> Result<ListVolumesResponse> {
        let size = match usize::try_from(request.max_entries) {
            Ok(0) => usize::MAX,
            Ok(size) => size,
            Err(_) => return Err(Kind::Invalid.error("max_entries is negative")),
        };
        let after = match request.starting_token.as_str() {
            "" => "",
            token => token
                .strip_prefix(TOKEN_PREFIX)
                .ok_or_else(|| Kind::Aborted.error("starting_token is not one of ours"))?,
        };

        let copy = lock(&self.copy).clone();
        let disks = match copy {
            Some((made, disks)) if !after.is_empty() && made.elapsed() < COPY_LIFETIME => disks,
            _ => {
                let mut disks = deadline.retry(|| backend.list()).await?;
                disks.sort_unstable_by(|a, b| a.id.cmp(&b.id));
                let disks = Disks::from(disks);
                *lock(&self.copy) = Some((Instant::now(), disks.clone()));
                disks
            }
        };
        let rest = &disks[disks.partition_point(|disk| disk.id.as_str() <= after)..];
        let (page, later) = rest.split_at(size.min(rest.len()));
        let last = page.last().filter(|_| !later.is_empty());
        Ok(ListVolumesResponse {
            entries: page.iter().map(entry).collect(),
            next_token: last
                .map(|disk| format!("{TOKEN_PREFIX}{}", disk.id))
                .unwrap_or_default(),
        })
    }
}

fn entry<Node: Display>(disk: &Disk<Node>) -> Entry {
    let attached = disk
        .attachments
        .iter()
        .filter(|each| each.step == Step::Attached);
    let published_node_ids = attached.map(|each| each.node.to_string()).collect();
    Entry {
        volume: Some(volume(disk)),
        status: Some(VolumeStatus {
            published_node_ids,
            volume_condition: None,
        }),
    }
}

pub fn volume<Node>(disk: &Disk<Node>) -> Volume {
    Volume {
        volume_id: disk.id.clone(),
        capacity_bytes: disk.bytes.try_into().unwrap_or(i64::MAX),
        accessible_topology: disk.zones.iter().cloned().map(topology).collect(),
        ..Default::default()
    }
}
