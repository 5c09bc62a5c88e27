//! The driver's state: its settings, the truth about its volumes, and the log of calls.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use csi_proto::list_volumes_response::{Entry, VolumeStatus};
use csi_proto::{ControllerPublishVolumeRequest, ListVolumesRequest, ListVolumesResponse, Volume};
use futures::future::BoxFuture;
use tonic::Status;

use crate::Capability;

/// What the driver says of itself. A change counts from the next call.
#[derive(Clone, Debug)]
pub struct Settings {
    pub name: String,
    pub capabilities: Vec<Capability>,
    /// The answer to Probe.
    pub ready: bool,
    /// The ID that the Node service reports.
    pub node_id: String,
    /// Refuse volumes that were not created here, and nodes other than `node_id`.
    pub strict: bool,
    pub max_volumes_per_node: Option<usize>,
    /// The publish context of a volume, in place of `devicePath: /dev/<volume>`.
    pub publish_contexts: BTreeMap<String, BTreeMap<String, String>>,
    /// Whether to keep the log of calls, which grows without bound.
    pub log_calls: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Verb {
    Publish,
    Unpublish,
}

/// A ControllerPublishVolume or ControllerUnpublishVolume, as it arrived.
#[derive(Clone, Debug)]
pub struct Call {
    pub verb: Verb,
    pub volume: String,
    pub node: String,
    /// The whole request. An Unpublish fills only the fields that it has too.
    pub request: Arc<ControllerPublishVolumeRequest>,
    pub at: Instant,
}

/// Volumes, each with the nodes that have it.
pub type Listing = Vec<(String, Vec<String>)>;

type Script = Arc<dyn Fn(Call, Backend) -> BoxFuture<'static, Result<(), Status>> + Send + Sync>;
type Lister =
    Arc<dyn Fn(&ListVolumesRequest, Listing) -> Result<ListVolumesResponse, Status> + Send + Sync>;

#[derive(Default)]
pub(crate) struct Disk {
    pub(crate) capacity: i64,
    /// The nodes that have it, and whether read-only.
    pub(crate) nodes: BTreeMap<String, bool>,
}

pub(crate) struct State {
    pub(crate) settings: Settings,
    pub(crate) disks: BTreeMap<String, Disk>,
    pub(crate) doubled: Vec<Call>,
    script: Option<Script>,
    lister: Option<Lister>,
    calls: Vec<Call>,
    lists: usize,
    in_flight: HashMap<String, usize>,
    total_in_flight: usize,
    peak: usize,
}

impl State {
    pub(crate) fn disk(&mut self, volume: &str) -> Result<&mut Disk, Status> {
        if self.settings.strict && !self.disks.contains_key(volume) {
            return Err(Status::not_found(format!("no volume {volume}")));
        }
        Ok(self.disks.entry(volume.into()).or_default())
    }
}

/// A handle on the driver's state, which outlasts a restart of the server.
#[derive(Clone)]
pub struct Backend(Arc<Mutex<State>>);

impl Backend {
    pub(crate) fn new(name: &str) -> Self {
        let settings = Settings {
            name: name.into(),
            capabilities: vec![Capability::PublishUnpublishVolume],
            ready: true,
            node_id: "mock-node".into(),
            strict: false,
            max_volumes_per_node: None,
            publish_contexts: BTreeMap::new(),
            log_calls: true,
        };
        Self(Arc::new(Mutex::new(State {
            settings,
            disks: BTreeMap::new(),
            doubled: Vec::new(),
            script: None,
            lister: None,
            calls: Vec::new(),
            lists: 0,
            in_flight: HashMap::new(),
            total_in_flight: 0,
            peak: 0,
        })))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn name(&self) -> String {
        self.state().settings.name.clone()
    }

    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.state().settings);
    }

    pub fn add_capabilities(&self, more: &[Capability]) {
        self.configure(|settings| settings.capabilities.extend(more));
    }

    /// Runs `script` ahead of each Publish and Unpublish. An error from it is the call's answer.
    /// If the caller hangs up meanwhile, the call has no effect.
    pub fn script<F>(&self, script: impl Fn(Call, Backend) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        self.state().script = Some(Arc::new(move |call, backend| {
            Box::pin(script(call, backend))
        }));
    }

    /// A script by which each call takes this long.
    pub fn delay(&self, latency: Duration) {
        self.script(move |_, _| async move {
            tokio::time::sleep(latency).await;
            Ok(())
        });
    }

    /// A script that refuses each call.
    pub fn refuse(&self, status: Status) {
        self.script(move |_, _| std::future::ready(Err(status.clone())));
    }

    pub fn clear_script(&self) {
        self.state().script = None;
    }

    /// Answers ListVolumes in place of [`page`]. It is given the truth.
    pub fn list_with(
        &self,
        lister: impl Fn(&ListVolumesRequest, Listing) -> Result<ListVolumesResponse, Status>
        + Send
        + Sync
        + 'static,
    ) {
        self.state().lister = Some(Arc::new(lister));
    }

    /// The truth: each volume and node that are attached.
    pub fn attached(&self) -> BTreeSet<(String, String)> {
        let state = self.state();
        let disks = state.disks.iter();
        disks
            .flat_map(|(volume, disk)| disk.nodes.keys().map(|node| (volume.clone(), node.clone())))
            .collect()
    }

    pub fn is_attached(&self, volume: &str, node: &str) -> bool {
        let state = self.state();
        state
            .disks
            .get(volume)
            .is_some_and(|disk| disk.nodes.contains_key(node))
    }

    /// Changes the truth without a call, as someone at the cloud's console would.
    pub fn set_attached(&self, volume: &str, node: &str, attached: bool) {
        let mut state = self.state();
        let nodes = &mut state.disks.entry(volume.into()).or_default().nodes;
        match attached {
            true => nodes.insert(node.into(), false),
            false => nodes.remove(node),
        };
    }

    /// Each Publish that put a single-node volume on a second node. It lets them through, as some back ends do.
    pub fn doubled(&self) -> Vec<Call> {
        self.state().doubled.clone()
    }

    pub fn calls(&self) -> Vec<Call> {
        self.state().calls.clone()
    }

    pub fn calls_of(&self, verb: Verb) -> Vec<Call> {
        let state = self.state();
        state
            .calls
            .iter()
            .filter(|call| call.verb == verb)
            .cloned()
            .collect()
    }

    /// Empties the log of calls, and starts the peak afresh.
    pub fn forget_calls(&self) {
        let mut state = self.state();
        state.calls.clear();
        state.peak = state.total_in_flight;
    }

    /// How many ListVolumes calls have arrived.
    pub fn lists(&self) -> usize {
        self.state().lists
    }

    pub fn in_flight(&self) -> usize {
        self.state().total_in_flight
    }

    pub fn in_flight_for(&self, volume: &str) -> usize {
        self.state().in_flight.get(volume).copied().unwrap_or(0)
    }

    /// The most calls that were in flight at once.
    pub fn peak(&self) -> usize {
        self.state().peak
    }

    /// Logs a call and runs the script for it.
    pub(crate) async fn admit(
        &self,
        verb: Verb,
        request: ControllerPublishVolumeRequest,
    ) -> Result<Call, Status> {
        let call = Call {
            verb,
            volume: request.volume_id.clone(),
            node: request.node_id.clone(),
            request: Arc::new(request),
            at: Instant::now(),
        };
        let _in_flight = InFlight::begin(self, &call);
        let script = self.state().script.clone();
        if let Some(script) = script {
            script(call.clone(), self.clone()).await?;
        }
        Ok(call)
    }

    pub(crate) fn list(&self, request: &ListVolumesRequest) -> Result<ListVolumesResponse, Status> {
        let mut state = self.state();
        state.lists += 1;
        let disks = state.disks.iter();
        let truth = disks
            .map(|(volume, disk)| (volume.clone(), disk.nodes.keys().cloned().collect()))
            .collect();
        let lister = state.lister.clone();
        drop(state);
        match lister {
            Some(lister) => lister(request, truth),
            None => page(request, truth),
        }
    }
}

/// The page of `listing` that `request` asks for. A token is an index.
pub fn page(request: &ListVolumesRequest, listing: Listing) -> Result<ListVolumesResponse, Status> {
    let total = listing.len();
    let start = match request.starting_token.as_str() {
        "" => Some(0),
        token => token.parse().ok().filter(|&start| start <= total),
    };
    let start = start.ok_or_else(|| Status::aborted("unknown starting_token"))?;
    let size = match usize::try_from(request.max_entries) {
        Ok(0) => total,
        Ok(size) => size,
        Err(_) => return Err(Status::invalid_argument("max_entries is negative")),
    };
    let entry = |(volume_id, published_node_ids)| Entry {
        volume: Some(Volume {
            volume_id,
            ..Volume::default()
        }),
        status: Some(VolumeStatus {
            published_node_ids,
            volume_condition: None,
        }),
    };
    let end = start + size;
    Ok(ListVolumesResponse {
        entries: listing
            .into_iter()
            .skip(start)
            .take(size)
            .map(entry)
            .collect(),
        next_token: if end < total {
            end.to_string()
        } else {
            String::new()
        },
    })
}

/// Counts a call until it ends or is cancelled.
struct InFlight {
    backend: Backend,
    volume: String,
}

impl InFlight {
    fn begin(backend: &Backend, call: &Call) -> Self {
        let mut state = backend.state();
        if state.settings.log_calls {
            state.calls.push(call.clone());
        }
        *state.in_flight.entry(call.volume.clone()).or_default() += 1;
        state.total_in_flight += 1;
        state.peak = state.peak.max(state.total_in_flight);
        Self {
            backend: backend.clone(),
            volume: call.volume.clone(),
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut state = self.backend.state();
        state.total_in_flight -= 1;
        if let Some(count @ 2..) = state.in_flight.remove(&self.volume) {
            state.in_flight.insert(self.volume.clone(), count - 1);
        }
    }
}
