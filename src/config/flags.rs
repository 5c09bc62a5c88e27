//! The one table of flags, which the parser, `--help` and the test of `docs/flags.md` all read.

use std::collections::BTreeMap;

use super::{
    Logging,
    values::{self, Nanos, Parsed},
};

/// The command line's values, not yet checked against each other.
#[derive(Default)]
pub(super) struct Given {
    pub csi_address: String,
    pub kubeconfig: String,
    pub timeout: Nanos,
    pub worker_threads: Option<u64>,
    pub qps: Option<f64>,
    pub burst: Option<i64>,
    pub retry_start: Nanos,
    pub retry_max: Nanos,
    pub resync: Nanos,
    pub reconcile_sync: Nanos,
    pub max_entries: i64,
    pub default_fstype: String,
    pub old_node_wait: Option<Nanos>,
    pub leader_election: bool,
    pub lease_namespace: String,
    pub lease_duration: Nanos,
    pub renew_deadline: Nanos,
    pub retry_period: Nanos,
    pub lease_labels: BTreeMap<String, String>,
    pub http_endpoint: String,
    pub metrics_address: String,
    pub metrics_path: String,
    pub gates: BTreeMap<String, bool>,
    pub logging: Logging,
    pub logging_format: String,
    pub max_grpc_log_length: i64,
    pub version: bool,
    pub warnings: Vec<String>,
}

pub(super) struct Flag {
    pub name: &'static str,
    /// What `--help` calls the value. Empty for a bool, which takes one only after `=`.
    pub value: &'static str,
    /// Parsed like a given value. Empty when there is none.
    pub default: &'static str,
    pub help: &'static str,
    pub set: fn(&mut Given, &str) -> Parsed<()>,
}

pub(super) struct Group {
    pub title: &'static str,
    pub flags: &'static [Flag],
}

/// A flag of some version of the Go sidecar that means nothing here.
pub(super) struct Ignored {
    pub names: &'static [&'static str],
    pub is_bool: bool,
    pub check: fn(&str) -> Parsed<()>,
    pub reason: &'static str,
}

pub(super) fn all() -> impl Iterator<Item = &'static Flag> {
    GROUPS.iter().flat_map(|group| group.flags)
}

fn store<T>(field: &mut T, value: Parsed<T>) -> Parsed<()> {
    *field = value?;
    Ok(())
}

fn text(field: &mut String, value: &str) -> Parsed<()> {
    store(field, Ok(value.into()))
}

pub(super) const GROUPS: &[Group] = &[
    Group {
        title: "Connections",
        flags: &[
            Flag {
                name: "csi-address",
                value: "path",
                default: "/run/csi/socket",
                help: "The driver's socket: an absolute path, bare or after unix://.",
                set: |given, value| text(&mut given.csi_address, value),
            },
            Flag {
                name: "kubeconfig",
                value: "path",
                default: "",
                help: "Credentials for the API server. Unset, the pod's own account is used.",
                set: |given, value| text(&mut given.kubeconfig, value),
            },
        ],
    },
    Group {
        title: "Attach and detach",
        flags: &[
            Flag {
                name: "timeout",
                value: "duration",
                default: "15s",
                help: "Deadline of one call to the driver, and of one page of a listing.",
                set: |given, value| store(&mut given.timeout, values::duration(value)),
            },
            Flag {
                name: "retry-interval-start",
                value: "duration",
                default: "1s",
                help: "Wait after an object's first failure. It doubles with each further one.",
                set: |given, value| store(&mut given.retry_start, values::duration(value)),
            },
            Flag {
                name: "retry-interval-max",
                value: "duration",
                default: "5m",
                help: "Longest wait between two tries.",
                set: |given, value| store(&mut given.retry_max, values::duration(value)),
            },
            Flag {
                name: "old-node-wait",
                value: "duration",
                default: "1m",
                help: "How long a single-node volume waits to leave its old node before the \
                       driver is asked anyway. The value forever never asks.",
                set: |given, value| {
                    let wait = (value != "forever").then(|| values::duration(value));
                    store(&mut given.old_node_wait, wait.transpose())
                },
            },
            Flag {
                name: "default-fstype",
                value: "name",
                default: "",
                help: "File system of a volume that names none.",
                set: |given, value| text(&mut given.default_fstype, value),
            },
            Flag {
                name: "resync",
                value: "duration",
                default: "10m",
                help: "How often every cached object is looked at again. 0 is never.",
                set: |given, value| store(&mut given.resync, values::duration(value)),
            },
            Flag {
                name: "reconcile-sync",
                value: "duration",
                default: "1m",
                help: "Pause between two listings of the driver's volumes, which repair drift.",
                set: |given, value| store(&mut given.reconcile_sync, values::duration(value)),
            },
            Flag {
                name: "max-entries",
                value: "number",
                default: "0",
                help: "Page size of a listing. 0 is no limit.",
                set: |given, value| store(&mut given.max_entries, values::integer(value)),
            },
        ],
    },
    Group {
        title: "Caps",
        flags: &[
            Flag {
                name: "worker-threads",
                value: "number",
                default: "",
                help: "Most attach and detach calls in flight. Unset, the limit adapts to \
                       the driver.",
                set: |given, value| {
                    store(&mut given.worker_threads, values::unsigned(value).map(Some))
                },
            },
            Flag {
                name: "kube-api-qps",
                value: "number",
                default: "",
                help: "Most requests a second to the API server. Unset or below 0 is no \
                       limit, and 0 means 5.",
                set: |given, value| store(&mut given.qps, values::float(value).map(Some)),
            },
            Flag {
                name: "kube-api-burst",
                value: "number",
                default: "",
                help: "Requests that may exceed --kube-api-qps at once. Unset, it is 10.",
                set: |given, value| store(&mut given.burst, values::integer(value).map(Some)),
            },
        ],
    },
    Group {
        title: "Leader election",
        flags: &[
            Flag {
                name: "leader-election",
                value: "",
                default: "false",
                help: "Work only while holding the Lease.",
                set: |given, value| store(&mut given.leader_election, values::boolean(value)),
            },
            Flag {
                name: "leader-election-namespace",
                value: "name",
                default: "",
                help: "Namespace of the Lease. Unset, it is the pod's own.",
                set: |given, value| text(&mut given.lease_namespace, value),
            },
            Flag {
                name: "leader-election-lease-duration",
                value: "duration",
                default: "15s",
                help: "How long a standby waits for a silent leader.",
                set: |given, value| store(&mut given.lease_duration, values::duration(value)),
            },
            Flag {
                name: "leader-election-renew-deadline",
                value: "duration",
                default: "10s",
                help: "How long a leader works without a renewal.",
                set: |given, value| store(&mut given.renew_deadline, values::duration(value)),
            },
            Flag {
                name: "leader-election-retry-period",
                value: "duration",
                default: "5s",
                help: "Pause between two renewals.",
                set: |given, value| store(&mut given.retry_period, values::duration(value)),
            },
            Flag {
                name: "leader-election-labels",
                value: "key:value,...",
                default: "",
                help: "Labels for the Lease. Repeats add up.",
                set: |given, value| {
                    values::labels(value).map(|more| given.lease_labels.extend(more))
                },
            },
        ],
    },
    Group {
        title: "Metrics and health",
        flags: &[
            Flag {
                name: "http-endpoint",
                value: "host:port",
                default: "",
                help: "Where to serve metrics and health checks, such as :8080. Unset, \
                       nothing is served.",
                set: |given, value| text(&mut given.http_endpoint, value),
            },
            Flag {
                name: "metrics-address",
                value: "host:port",
                default: "",
                help: "Deprecated form of --http-endpoint, without /healthz/leader-election.",
                set: |given, value| text(&mut given.metrics_address, value),
            },
            Flag {
                name: "metrics-path",
                value: "path",
                default: "/metrics",
                help: "Route of the metrics.",
                set: |given, value| text(&mut given.metrics_path, value),
            },
        ],
    },
    Group {
        title: "Logs",
        flags: &[
            Flag {
                name: "v",
                value: "level",
                default: "0",
                help: "Verbosity: 2 adds each call to the driver, 4 each step, 5 each gRPC \
                       message.",
                set: |given, value| store(&mut given.logging.verbosity, values::level(value)),
            },
            Flag {
                name: "vmodule",
                value: "pattern=level,...",
                default: "",
                help: "Higher verbosity for the modules that match, such as driver=5. Text \
                       format only.",
                set: |given, value| {
                    values::modules(value).map(|more| given.logging.modules.extend(more))
                },
            },
            Flag {
                name: "logging-format",
                value: "format",
                default: "text",
                help: "Either text, in klog's layout, or json. Both go to stderr.",
                set: |given, value| text(&mut given.logging_format, value),
            },
            Flag {
                name: "max-grpc-log-length",
                value: "number",
                default: "-1",
                help: "Cuts logged gRPC replies to this length. 0 or less is no limit.",
                set: |given, value| store(&mut given.max_grpc_log_length, values::integer(value)),
            },
        ],
    },
    Group {
        title: "Other",
        flags: &[
            Flag {
                name: "feature-gates",
                value: "Name=bool,...",
                default: "",
                help: "MutableCSINodeAllocatableCount=false leaves errorCode out of attach \
                       errors. Repeats add up.",
                set: |given, value| values::gates(value).map(|more| given.gates.extend(more)),
            },
            Flag {
                name: "version",
                value: "",
                default: "false",
                help: "Print the version and exit.",
                set: |given, value| store(&mut given.version, values::boolean(value)),
            },
        ],
    },
];

pub(super) const IGNORED: &[Ignored] = &[
    Ignored {
        names: &["automaxprocs"],
        is_bool: true,
        check: |value| values::boolean(value).map(drop),
        reason: "the attacher runs on one thread",
    },
    Ignored {
        names: &["log-flush-frequency"],
        is_bool: false,
        check: |value| values::duration(value).map(drop),
        reason: "each log line is written at once",
    },
    Ignored {
        names: &["log-text-info-buffer-size", "log-json-info-buffer-size"],
        is_bool: false,
        check: |_| Ok(()),
        reason: "each log line is written at once",
    },
    Ignored {
        names: &[
            "logtostderr",
            "alsologtostderr",
            "one_output",
            "log-text-split-stream",
            "log-json-split-stream",
        ],
        is_bool: true,
        check: |value| values::boolean(value).map(drop),
        reason: "all logs go to stderr",
    },
    Ignored {
        names: &[
            "stderrthreshold",
            "log_dir",
            "log_file",
            "log_file_max_size",
        ],
        is_bool: false,
        check: |_| Ok(()),
        reason: "all logs go to stderr",
    },
    Ignored {
        names: &["add_dir_header", "skip_headers", "skip_log_headers"],
        is_bool: true,
        check: |value| values::boolean(value).map(drop),
        reason: "the layout of a log line is fixed",
    },
    Ignored {
        names: &["log_backtrace_at"],
        is_bool: false,
        check: |_| Ok(()),
        reason: "logs carry no stack traces",
    },
    Ignored {
        names: &["connection-timeout"],
        is_bool: false,
        check: |value| values::duration(value).map(drop),
        reason: "the attacher waits for the driver without giving up",
    },
    Ignored {
        names: &["leader-election-type", "leader-election-identity"],
        is_bool: false,
        check: |_| Ok(()),
        reason: "the election uses a Lease and the host's name",
    },
    Ignored {
        names: &["dummy"],
        is_bool: true,
        check: |value| values::boolean(value).map(drop),
        reason: "a driver is always needed",
    },
];
