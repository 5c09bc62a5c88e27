//! Puts the parts together and runs them.
//!
//! ```text
//! run ─▶ open the ports ─▶ wait for the driver ─▶ the event loop ─▶ release the Lease
//!  └─ the HTTP routes, side by side                └─ the election, side by side
//! ```

mod event_loop;

use std::{pin::pin, sync::Arc};

use anyhow::Context;
use futures::StreamExt;
use tokio::select;

use self::event_loop::{EventLoop, Exit};
use crate::{
    Config,
    apiserver::{client::Api, kubeconfig, transport},
    driver::{link::link, socket},
    fence::Fence,
    leader::{Candidate, Elector},
    telemetry::{Telemetry, http},
};

/// Why [`run`] gave up. Its sources name the cause.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(anyhow::Error);

/// Attaches and detaches volumes until `shutdown` resolves, then gives the calls in flight 20
/// seconds to finish.
///
/// It needs a tokio runtime with I/O and time. It logs through `tracing`, and installs neither a
/// subscriber nor a signal handler.
///
/// # Errors
///
/// If it cannot start, if the Lease is lost, or if the driver comes back under another name.
///
/// # Examples
///
/// ```no_run
/// # async fn embed() -> Result<(), Box<dyn std::error::Error>> {
/// let config = csi_attacher::Config::from_args(["--csi-address=/csi/csi.sock", "--leader-election"])?;
/// let shutdown = async { tokio::signal::ctrl_c().await.unwrap_or_default() };
/// tokio::spawn(csi_attacher::run(config, shutdown)).await??;
/// # Ok(())
/// # }
/// ```
pub async fn run(config: Config, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
    serve_and_operate(config, shutdown).await.map_err(Error)
}

async fn serve_and_operate(
    config: Config,
    shutdown: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let telemetry = Arc::new(Telemetry::new()?);
    telemetry.metrics.include_process()?;
    let ports = Ports::open(&config)?;
    let Some(endpoint) = config.http.clone() else {
        return operate(config, ports, telemetry, shutdown).await;
    };
    // Before the driver is waited for, since liveness probes start at once.
    let listener = http::bind(&endpoint)
        .await
        .with_context(|| format!("cannot listen on {}", endpoint.address))?;
    select! {
        never = http::serve(listener, endpoint, telemetry.clone()) => match never {},
        outcome = operate(config, ports, telemetry, shutdown) => outcome,
    }
}

/// Every way to the outside. The simulation puts its models here.
pub(crate) struct Ports {
    pub api: Api,
    pub dial: socket::Dial,
    pub fence: Fence,
    /// With leader election: connections for the Lease alone, and who asks for it.
    pub lease: Option<(Api, Candidate)>,
}

impl Ports {
    fn open(config: &Config) -> anyhow::Result<Self> {
        let cluster = kubeconfig::of_sidecar(config.kubeconfig.as_deref())?;
        let server = transport::Server::new(&cluster)?;
        let (fence, lease) = match &config.election {
            None => (Fence::open(), None),
            Some(election) => {
                let candidate = Candidate::of_this_pod(
                    election.namespace.as_deref(),
                    cluster.cluster_url.to_string(),
                );
                let candidate = candidate
                    .context("cannot read the hostname, which is the identity for the Lease")?;
                (
                    Fence::closed(),
                    Some((Api::new(server.connect(None)?), candidate)),
                )
            }
        };
        let api = Api::new(server.connect(None)?)
            .with_leader_transport(server.connect(Some(fence.clone()))?);
        Ok(Self {
            api,
            dial: socket::dialer(config.csi_address.clone(), fence.clone()),
            fence,
            lease,
        })
    }
}

/// One future: dropping it stops all work at once. Only the tasks that carry connections outlive it,
/// until they find their connections unused.
pub(crate) async fn operate(
    config: Config,
    ports: Ports,
    telemetry: Arc<Telemetry>,
    shutdown: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let Ports {
        api,
        dial,
        fence,
        lease,
    } = ports;
    let (config, mut shutdown) = (Arc::new(config), pin!(shutdown));
    let mut link = link(dial, config.clone(), fence.clone(), telemetry.clone());
    let driver = select! {
        biased;
        () = &mut shutdown => return Ok(()),
        first = link.next() => first.transpose()?.flatten().context("the link to the driver ended")?,
    };
    let election = lease.zip(config.election.clone());
    let election = election.map(|((api, candidate), election)| {
        Elector::new(
            api,
            election,
            candidate,
            &driver.name,
            fence.clone(),
            telemetry.clone(),
        )
    });
    let (elector, lease) = election.unzip();
    let work = EventLoop::new(config, telemetry, api, fence, lease, driver).run(link, shutdown);
    let Some(elector) = elector else {
        return Ok(work.await.outcome?);
    };

    let mut elector = pin!(elector.run());
    let Exit {
        outcome,
        release_lease,
    } = select! {
        biased;
        lost = &mut elector => return Ok(lost?),
        exit = work => exit,
    };
    if release_lease {
        elector.await?;
    }
    Ok(outcome?)
}
