//! moto, behind a proxy that adds what it lacks: delay, errors, stuck states and stale reads.

use std::collections::HashMap;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::extract::{Form, State};
use axum::http::StatusCode;
use testbed::{Process, Scratch, programs};
use tokio::sync::OnceCell;

use crate::{Machines, Map};

pub struct Moto {
    pub url: String,
    /// moto's state is not safe to use from two threads.
    turn: tokio::sync::Mutex<()>,
    _process: Process,
    _dir: Scratch,
}

impl Moto {
    pub async fn start(env: &[(&str, &str)]) -> Result<Self> {
        let (dir, port) = (Scratch::new()?, testbed::free_port()?);
        let mut command = Command::new(programs::MOTO.find()?);
        command
            .args(["--host=127.0.0.1", &format!("--port={port}")])
            .envs(env.iter().copied());
        command
            .env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
            .env("AWS_EC2_METADATA_DISABLED", "true");
        let process = Process::spawn(&mut command, &dir.join("moto.log"))?;
        process.logged("Running on").await?;
        Ok(Self {
            url: format!("http://127.0.0.1:{port}"),
            turn: Default::default(),
            _process: process,
            _dir: dir,
        })
    }

    /// `scope` is a region and a service, which moto reads from the signature.
    pub async fn send(
        &self,
        scope: &str,
        form: &impl serde::Serialize,
    ) -> Result<(StatusCode, String)> {
        #[allow(deprecated, reason = "reqwest wants a provider even for plain HTTP")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let signature = format!(
            "AWS4-HMAC-SHA256 Credential=dummy/20200101/{scope}/aws4_request, SignedHeaders=host, Signature=0"
        );
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .build()?;
        let _turn = self.turn.lock().await;
        let reply = client
            .post(&self.url)
            .header("authorization", signature)
            .form(form)
            .send()
            .await?;
        Ok((reply.status(), reply.text().await?))
    }
}

/// The text of the first element of this name.
pub fn element(xml: &str, name: &str) -> Option<String> {
    Some(
        xml.split_once(&format!("<{name}>"))?
            .1
            .split_once('<')?
            .0
            .to_owned(),
    )
}

fn error(code: &str, message: &str) -> String {
    format!(
        "<Response><Errors><Error><Code>{code}</Code><Message>{message}</Message></Error></Errors></Response>"
    )
}

#[derive(Default)]
pub struct Faults {
    /// Each is used once, on the next request for its action.
    errors: Vec<Canned>,
    /// AttachVolume takes this long to arrive.
    pub delay: Duration,
    /// No AttachVolume arrives until this ends.
    pub held: bool,
    /// What is attached shows as attaching.
    pub stuck: bool,
    /// So many reads get the replies saved by [`Ec2::remember`].
    pub stale_reads: usize,
    /// A listing begins with an empty page, as EC2's may.
    pub empty_first_page: bool,
    pub machines: Option<Arc<dyn Machines>>,
    latest: HashMap<Map, String>,
    remembered: HashMap<Map, String>,
    requests: Vec<Map>,
}

struct Canned {
    action: &'static str,
    carried_out: bool,
    reply: (StatusCode, String),
}

#[derive(Clone)]
pub struct Ec2 {
    moto: &'static Moto,
    region: &'static str,
    url: String,
    faults: Arc<Mutex<Faults>>,
    /// Held during an attach or a detach.
    change: Arc<tokio::sync::Mutex<()>>,
}

impl Ec2 {
    pub async fn start() -> Result<Self> {
        Self::in_region("us-east-1").await
    }

    pub async fn in_region(region: &'static str) -> Result<Self> {
        static MOTO: OnceCell<Moto> = OnceCell::const_new();
        let moto = MOTO.get_or_try_init(|| Moto::start(&[])).await?;
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let ec2 = Self {
            moto,
            region,
            url: format!("http://{}", listener.local_addr()?),
            faults: Arc::default(),
            change: Arc::default(),
        };
        let proxy = |State(ec2): State<Self>, Form(form): Form<Map>| async move {
            // A task of its own, as EC2 does not stop when its caller hangs up.
            let reply = tokio::spawn(async move { ec2.relay(form).await }).await;
            reply
                .ok()
                .and_then(Result::ok)
                .unwrap_or((StatusCode::BAD_GATEWAY, String::new()))
        };
        let router = axum::Router::new().fallback(proxy).with_state(ec2.clone());
        tokio::spawn(axum::serve(listener, router).into_future());
        Ok(ec2)
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn region(&self) -> &str {
        self.region
    }

    pub fn faults(&self) -> MutexGuard<'_, Faults> {
        self.faults.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn refuse(&self, action: &'static str, status: u16, code: &str, message: &str) {
        self.answer(action, status, &error(code, message));
    }

    pub fn answer(&self, action: &'static str, status: u16, body: &str) {
        let reply = (
            StatusCode::from_u16(status).unwrap_or_default(),
            body.to_owned(),
        );
        self.faults().errors.push(Canned {
            action,
            carried_out: false,
            reply,
        });
    }

    pub fn lose_reply(&self, action: &'static str) {
        self.faults().errors.push(Canned {
            action,
            carried_out: true,
            reply: (StatusCode::GATEWAY_TIMEOUT, String::new()),
        });
    }

    pub fn remember(&self) {
        let mut faults = self.faults();
        faults.remembered = faults.latest.clone();
    }

    pub fn requests(&self, action: &str) -> Vec<Map> {
        self.faults()
            .requests
            .iter()
            .filter(|form| form["Action"] == action)
            .cloned()
            .collect()
    }

    pub async fn new_instance(&self) -> Result<String> {
        let zone = format!("{}a", self.region);
        let fields = [
            ("ImageId", "ami-1"),
            ("MinCount", "1"),
            ("MaxCount", "1"),
            ("Placement.AvailabilityZone", &zone),
        ];
        element(&self.direct("RunInstances", &fields).await?, "instanceId").context("no instance")
    }

    /// moto's own word on the volume's instance and device.
    pub async fn attachment(&self, volume: &str) -> Result<Option<(String, String)>> {
        let xml = self
            .direct("DescribeVolumes", &[("VolumeId.1", volume)])
            .await?;
        Ok(element(&xml, "instanceId").zip(element(&xml, "device")))
    }

    pub async fn direct(&self, action: &str, fields: &[(&str, &str)]) -> Result<String> {
        let form = [&[("Action", action), ("Version", "2016-11-15")], fields].concat();
        let form = form.iter().map(|&(key, value)| (key.into(), value.into()));
        let (status, xml) = self.carry_out(&form.collect()).await?;
        ensure!(status.is_success(), "{xml}");
        Ok(xml)
    }

    /// Passes a request to moto, and an attach or a detach to the machines as well.
    async fn carry_out(&self, form: &Map) -> Result<(StatusCode, String)> {
        let scope = format!("{}/ec2", self.region);
        let machines = self.faults().machines.clone();
        let (Some(instance), Some(volume)) = (form.get("InstanceId"), form.get("VolumeId")) else {
            return self.moto.send(&scope, form).await;
        };
        let _change = self.change.lock().await;
        let holder = Box::pin(self.attachment(volume)).await.ok().flatten();
        let is_attach = form["Action"] == "AttachVolume";
        match (holder, &machines) {
            // moto would attach it a second time.
            (Some(_), _) if is_attach => {
                return Ok((StatusCode::BAD_REQUEST, error("VolumeInUse", volume)));
            }
            // It would also give one name to two volumes, when two replicas choose the same.
            (None, Some(_)) if is_attach && self.has_name(instance, form).await => {
                let refusal = error(
                    "InvalidParameterValue",
                    "Attachment point is already in use",
                );
                return Ok((StatusCode::BAD_REQUEST, refusal));
            }
            (Some((holder, _)), Some(machines)) if holder == *instance => {
                tokio::task::block_in_place(|| machines.unplug(instance, volume));
            }
            _ => {}
        }
        let (status, xml) = self.moto.send(&scope, form).await?;
        if let Some(machines) = machines.filter(|_| is_attach && status.is_success()) {
            let serial = volume.replace('-', "");
            tokio::task::block_in_place(|| machines.plug(instance, volume, &serial));
        }
        Ok((status, xml))
    }

    async fn has_name(&self, instance: &str, attach: &Map) -> bool {
        let fields = [("InstanceId.1", instance)];
        let xml = Box::pin(self.direct("DescribeInstances", &fields)).await;
        let name = attach.get("Device");
        name.zip(xml.ok())
            .is_some_and(|(name, xml)| xml.contains(&format!("<deviceName>{name}<")))
    }

    async fn relay(&self, mut form: Map) -> Result<(StatusCode, String)> {
        let action = form.get("Action").context("no Action")?.clone();
        let (canned, delay) = {
            let mut faults = self.faults();
            faults.requests.push(form.clone());
            if faults.stale_reads > 0
                && let Some(old) = faults.remembered.get(&form).cloned()
            {
                faults.stale_reads -= 1;
                return Ok((StatusCode::OK, old));
            }
            if faults.empty_first_page
                && form.contains_key("MaxResults")
                && form.remove("NextToken").is_none()
            {
                let page = "<DescribeVolumesResponse><volumeSet/><nextToken>more</nextToken></DescribeVolumesResponse>";
                return Ok((StatusCode::OK, page.into()));
            }
            let next = faults
                .errors
                .iter()
                .position(|canned| canned.action == action);
            (next.map(|index| faults.errors.remove(index)), faults.delay)
        };
        if let Some(Canned {
            carried_out: false,
            reply,
            ..
        }) = canned
        {
            return Ok(reply);
        }
        if action == "AttachVolume" {
            tokio::time::sleep(delay).await;
            while self.faults().held {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
        let (status, mut xml) = self.carry_out(&form).await?;
        let mut faults = self.faults();
        if faults.stuck {
            xml = xml.replace("<status>attached<", "<status>attaching<");
        }
        if action.starts_with("Describe") {
            faults.latest.insert(form, xml.clone());
        }
        Ok(canned.map_or((status, xml), |canned| canned.reply))
    }
}
