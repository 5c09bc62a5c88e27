//! One QEMU process, and its monitor.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testbed::{PATIENCE, Process};

use super::{Instance, Node};
use crate::lab::LIMIT;

const PAUSE: Duration = Duration::from_millis(50);
/// A newer processor's vector instructions are slower to emulate than to do without. With no RDRAND,
/// a boot waits for entropy. With room for one processor only, QEMU 7.2 leaves out memory barriers,
/// and NVMe requests get lost.
const EMULATED: &str = "-accel tcg -cpu Nehalem,+rdrand -smp 1,maxcpus=2";
/// With `norandmaps`, the emulator need not translate a program again each time that it starts.
const FOR_SPEED: &str = "norandmaps mitigations=off init_on_alloc=0 apparmor=0 audit=0 preempt=none no_timer_check tsc=reliable";

/// How a cloud's disks reach a guest.
#[derive(Clone, Copy)]
pub enum Bus {
    Nvme,
    Scsi,
}

pub struct Launch {
    /// QEMU's unpacked packages.
    pub root: PathBuf,
    pub kernel: PathBuf,
    /// It has the root disks, and gets the sockets and logs.
    pub dir: PathBuf,
    pub has_kvm: bool,
}

pub struct Qemu {
    process: Process,
    monitor: BufReader<UnixStream>,
}

impl Qemu {
    pub fn start(launch: &Launch, node: Node, instance: &Instance) -> Result<Self> {
        let (number, root) = (node.number(), launch.root.display());
        let libraries = format!("{root}/usr/lib/x86_64-linux-gnu");
        // It is not installed, so it runs on its own loader and libraries.
        let mut qemu = Command::new(format!("{root}/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2"));
        qemu.current_dir(&launch.dir)
            .env("QEMU_MODULE_DIR", format!("{libraries}/qemu"))
            .args([
                "--library-path",
                &format!("{root}/lib/x86_64-linux-gnu:{libraries}"),
            ])
            .arg(format!("{root}/usr/bin/qemu-system-x86_64"))
            .args(["-L", &format!("{root}/usr/share/qemu")])
            .args(["-L", &format!("{root}/usr/share/seabios")]);
        let processor = match launch.has_kvm {
            true => "-accel kvm -cpu host",
            false => EMULATED,
        };
        let machine = format!(
            "-nodefaults -no-reboot -display none -machine pc -m 1536 {processor} \
             -serial stdio -qmp unix:{node}.qmp,server=on,wait=off \
             -drive if=none,id=root,format=raw,cache=unsafe,file={node}.root \
             -device nvme,drive=root,serial=root -device virtio-scsi-pci \
             -netdev tap,id=net,ifname={node},script=no,downscript=no \
             -device virtio-net-pci,netdev=net,mac=52:54:00:00:00:0{number},romfile="
        );
        let Instance {
            provider_id, zone, ..
        } = instance;
        let boot = format!(
            "root=/dev/nvme0n1 rootwait rw init=/init console=ttyS0 quiet panic=-1 net.ifnames=0 \
             {FOR_SPEED} number={number} zone={zone} provider_id={provider_id}"
        );
        qemu.args(machine.split(' '))
            .args(["-append", &boot, "-kernel"]);
        let log = launch.dir.join(format!("{node}.log"));
        let process = Process::spawn(qemu.arg(&launch.kernel), &log)?;

        let start = Instant::now();
        let monitor = loop {
            process.ensure_running()?;
            match UnixStream::connect(launch.dir.join(format!("{node}.qmp"))) {
                Err(_) if start.elapsed() < PATIENCE => std::thread::sleep(PAUSE),
                connection => break connection.context("cannot reach QEMU's monitor")?,
            }
        };
        monitor.set_read_timeout(Some(PATIENCE))?;
        let monitor = BufReader::new(monitor);
        let mut qemu = Self { process, monitor };
        let greeted = qemu.execute("qmp_capabilities", json!({}));
        qemu.ensure_running().and(greeted)?;
        Ok(qemu)
    }

    pub fn ensure_running(&self) -> Result<()> {
        self.process.ensure_running()
    }

    /// QEMU locks the file, so it too refuses a second writer.
    pub fn plug(&mut self, id: &str, path: &Path, bus: Bus, label: &str) -> Result<()> {
        // Only guests lose power here, so a flush need not reach this machine's own disk.
        let file = json!({"node-name": id, "driver": "file", "filename": path, "cache": {"no-flush": true}});
        self.execute("blockdev-add", file)?;
        let mut device = match bus {
            Bus::Nvme => json!({"driver": "nvme", "serial": label}),
            Bus::Scsi => {
                json!({"driver": "scsi-hd", "vendor": "Google", "product": "PersistentDisk", "device_id": label})
            }
        };
        (device["id"], device["drive"]) = (id.into(), id.into());
        self.execute("device_add", device)
    }

    /// An NVMe disk leaves when the guest's kernel lets go, which it does even under a mount.
    pub fn unplug(&mut self, id: &str) -> Result<()> {
        self.execute("device_del", json!({"id": id}))?;
        let start = Instant::now();
        loop {
            match self.execute("blockdev-del", json!({"node-name": id})) {
                Err(_) if start.elapsed() < LIMIT => std::thread::sleep(PAUSE),
                outcome => return outcome.context("the guest does not let go of a disk"),
            }
        }
    }

    fn execute(&mut self, command: &str, arguments: Value) -> Result<()> {
        let request = json!({"execute": command, "arguments": arguments});
        (self.monitor.get_mut()).write_all(request.to_string().as_bytes())?;
        loop {
            let mut line = String::new();
            self.monitor.read_line(&mut line)?;
            let reply: Value = serde_json::from_str(&line).context("QEMU's monitor has closed")?;
            ensure!(reply["error"].is_null(), "{command}: {}", reply["error"]);
            // The greeting and the events have no `return`.
            if !reply["return"].is_null() {
                return Ok(());
            }
        }
    }
}
