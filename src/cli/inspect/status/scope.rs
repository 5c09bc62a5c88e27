//! The part of the cluster that was asked about.

use super::report::Row;
use super::snapshot::Snapshot;
use crate::cli::inspect::objects::{Namespace, Node, Object, Pod, Pv, Pvc, key};
use crate::cli::inspect::output::object_name;
use crate::cli::inspect::reader::{Lookup, Reader};

#[derive(clap::Args, Default)]
pub(super) struct Scope {
    /// Only this pod, pvc, pv or node, such as pod/web-0
    #[arg(value_name = "KIND/NAME", value_parser = target)]
    pub target: Option<(Kind, String)>,
    /// Only this namespace [default: all; with a pod or a pvc, the context's]
    #[arg(short, long, value_name = "NAME", value_parser = object_name)]
    pub namespace: Option<String>,
    /// Only the pods with these labels, such as app=web
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    pub selector: Option<String>,
    /// Only this CSI driver
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    pub driver: Option<String>,
    /// Only this node
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    pub node: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Pod,
    Pvc,
    Pv,
    Node,
}

fn target(text: &str) -> Result<(Kind, String), &'static str> {
    const EXPECTED: &str = "expected pod/NAME, pvc/NAME, pv/NAME or node/NAME";
    let (kind, name) = text.split_once('/').ok_or(EXPECTED)?;
    let kind = match kind.to_lowercase().trim_end_matches('s') {
        "pod" | "po" => Kind::Pod,
        "pvc" | "persistentvolumeclaim" => Kind::Pvc,
        "pv" | "persistentvolume" => Kind::Pv,
        "node" | "no" => Kind::Node,
        _ => return Err(EXPECTED),
    };
    Ok((kind, object_name(name)?))
}

impl Scope {
    pub fn named(&self, kind: Kind) -> Option<&str> {
        let (_, name) = self.target.as_ref().filter(|target| target.0 == kind)?;
        Some(name)
    }

    pub fn covers(&self, cluster: &Snapshot, row: &Row) -> bool {
        let filters = [
            (self.driver.as_deref(), &row.driver),
            (self.namespace.as_deref(), &row.namespace),
            (self.node.as_deref(), &row.node),
            (self.named(Kind::Node), &row.node),
            (self.named(Kind::Pod), &row.pod),
            (self.named(Kind::Pvc), &row.pvc),
            (self.named(Kind::Pv), &row.pv),
        ];
        let fits = |(wanted, actual): &(Option<&str>, &Option<String>)| {
            wanted.is_none() || *wanted == actual.as_deref()
        };
        let is_selected = cluster.selected.as_ref().is_none_or(|pods| {
            let pod = row.namespace.as_ref().zip(row.pod.as_ref());
            pod.is_some_and(|(namespace, name)| pods.contains_key(&key(namespace, name)))
        });
        is_selected && filters.iter().all(fits)
    }

    /// A name that the API server does not know, which must not read as good news.
    pub async fn mistake(&self, reader: &Reader) -> Option<String> {
        let namespace = self.namespace.as_deref();
        let node = self.named(Kind::Node).or(self.node.as_deref());
        let mistakes = [
            missing::<Namespace>(reader, "namespace", None, namespace).await,
            missing::<Pod>(reader, "pod", namespace, self.named(Kind::Pod)).await,
            missing::<Pvc>(reader, "PVC", namespace, self.named(Kind::Pvc)).await,
            missing::<Pv>(reader, "PV", None, self.named(Kind::Pv)).await,
            missing::<Node>(reader, "node", None, node).await,
        ];
        mistakes.into_iter().flatten().next()
    }

    pub fn all_clear(&self, cluster: &Snapshot) -> String {
        let is_narrow = self.target.is_some() || self.selector.is_some() || self.node.is_some();
        match (self.named(Kind::Pod), &self.namespace) {
            (Some(pod), _) => format!(
                "Pod {pod} waits for no attach. If it does not start, its Events say why: mounts are the kubelet's work."
            ),
            _ if cluster
                .selected
                .as_ref()
                .is_some_and(|pods| pods.is_empty()) =>
            {
                "No pod with a PVC has these labels.".into()
            }
            _ if is_narrow => {
                "Nothing that you asked about waits for an attach or a detach.".into()
            }
            (_, Some(name)) => {
                format!("Nothing in namespace {name} waits for an attach or a detach.")
            }
            (_, None) => "Nothing waits for an attach or a detach.".into(),
        }
    }
}

async fn missing<T: Object>(
    reader: &Reader,
    kind: &str,
    namespace: Option<&str>,
    name: Option<&str>,
) -> Option<String> {
    let name = name?;
    let found = reader.quietly(reader.get::<T>(namespace, name)).await;
    matches!(found, Lookup::Missing).then(|| match namespace {
        Some(namespace) => {
            format!("no {kind} {name} in namespace {namespace}: give its namespace in -n")
        }
        None => format!("no {kind} {name}"),
    })
}
