//! Runs one seed: polls the processes by hand, and steps the world whenever they are idle.
//!
//! A process is one future. Dropping it is `kill -9`, and not polling it is SIGSTOP.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures::{FutureExt, future::LocalBoxFuture};
use tokio::{
    runtime,
    sync::oneshot,
    task::{coop, yield_now},
    time::{Instant, sleep_until},
};

use super::{
    logs::Listener,
    ports,
    world::{Counts, Shared, World},
};
use crate::{Config, attacher::operate, telemetry::Telemetry};

/// Virtual time stands still while a process is busy, so a busy loop would never end.
const MAX_POLLS_IN_A_ROW: u32 = 2000;

pub struct Outcome {
    pub failure: Option<String>,
    pub counts: Counts,
    pub trace: Vec<String>,
}

struct Running {
    future: LocalBoxFuture<'static, anyhow::Result<()>>,
    bell: Arc<Bell>,
    telemetry: Arc<Telemetry>,
}

struct Bell {
    has_rung: AtomicBool,
    runner: Waker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Relaxed);
        self.runner.wake_by_ref();
    }
}

pub fn run(seed: u64, traced: bool) -> Outcome {
    let mut builder = runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    let _clock = runtime.enter();
    let shared = Shared::new(World::new(seed, traced));
    let _logs = tracing::subscriber::set_default(Listener(shared.clone()));
    let ended = catch_unwind(AssertUnwindSafe(|| runtime.block_on(drive(&shared))));
    let mut world = shared.lock();
    if ended.is_err() {
        world.fail("a panic, whose message is above".into());
    }
    let seconds = world.now() / 1000;
    world.counts.insert("virtual seconds", seconds);
    Outcome {
        failure: world.failure.take(),
        counts: std::mem::take(&mut world.counts),
        trace: world.trace.lines.take().unwrap_or_default(),
    }
}

async fn drive(shared: &Shared) {
    let runner = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let config = Config::from_args(&shared.lock().replicas.flags).unwrap();
    let mut running = BTreeMap::new();
    let mut alarm = pin!(sleep_until(Instant::now()));
    shared.lock().begin();
    while shared.lock().failure.is_none() && !shared.lock().finished {
        let alive: Vec<usize> = {
            let pods = &shared.lock().replicas.pods;
            pods.iter().filter_map(|pod| pod.process).collect()
        };
        running.retain(|process, _| alive.contains(process));
        for process in alive {
            let start = || start(shared, process, &config, &runner);
            run_until_idle(
                shared,
                process,
                running.entry(process).or_insert_with(start),
            )
            .await;
        }
        let Some(next_step) = shared.lock().step() else {
            continue;
        };
        alarm.as_mut().reset(next_step);
        poll_fn(|cx| {
            let mut processes = running.iter();
            if processes.any(|(process, running)| is_runnable(shared, *process, running)) {
                return Poll::Ready(());
            }
            alarm.as_mut().poll(cx)
        })
        .await;
    }
    if let Some(running) = running.values().next() {
        let metrics = running.telemetry.render();
        shared.lock().rule_7_no_secret_shows(&metrics);
    }
}

fn start(shared: &Shared, process: usize, config: &Config, runner: &Waker) -> Running {
    let (sigterm, shutdown) = oneshot::channel();
    let replicas = &mut shared.lock().replicas;
    replicas.processes[process].sigterm = Some(sigterm);
    let identity = replicas
        .elects
        .then_some(&*replicas.processes[process].identity);
    let ports = ports::open(shared, process, identity);
    let telemetry = Arc::new(Telemetry::new().unwrap());
    Running {
        future: operate(config.clone(), ports, telemetry.clone(), shutdown.map(drop)).boxed_local(),
        bell: Arc::new(Bell {
            has_rung: true.into(),
            runner: runner.clone(),
        }),
        telemetry,
    }
}

fn is_runnable(shared: &Shared, process: usize, running: &Running) -> bool {
    running.bell.has_rung.load(Relaxed) && !shared.lock().replicas.processes[process].is_frozen
}

async fn run_until_idle(shared: &Shared, process: usize, running: &mut Running) {
    if !is_runnable(shared, process, running) {
        return;
    }
    let waker = Waker::from(running.bell.clone());
    for _ in 0..MAX_POLLS_IN_A_ROW {
        running.bell.has_rung.store(false, Relaxed);
        let poll = running.future.poll_unpin(&mut Context::from_waker(&waker));
        if let Poll::Ready(outcome) = poll {
            return shared.lock().exited(process, outcome);
        }
        if !coop::has_budget_remaining() {
            // tokio may have cut the poll short.
            yield_now().await;
        } else if !running.bell.has_rung.load(Relaxed) {
            let idle = &mut shared.lock().replicas.processes[process];
            idle.known = idle.told;
            return;
        }
    }
    shared.lock().fail(format!("p{process} is in a busy loop"));
}
