//! What an attacher must be allowed to do, and the commands that allow it. No I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::str::FromStr;

use super::report::{Check, Level, Outcome};
use super::setup::Setup;
use crate::cli::inspect::object_name;
use crate::cli::inspect::text::{Kubectl, Step};
use crate::model::names;
use crate::model::text::some_of;

pub(super) const ACCOUNT_PREFIX: &str = "system:serviceaccount:";

#[derive(Clone)]
pub(super) struct Account {
    pub namespace: String,
    pub name: String,
}

impl FromStr for Account {
    type Err = &'static str;

    /// Also takes the forms of kubectl's `--serviceaccount` and `--as`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.strip_prefix(ACCOUNT_PREFIX).unwrap_or(text);
        let (namespace, name) = text
            .split_once(['/', ':'])
            .ok_or("expected NAMESPACE/NAME")?;
        Ok(Self {
            namespace: object_name(namespace)?,
            name: object_name(name)?,
        })
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.namespace, self.name)
    }
}

/// Verbs on one resource, and what their lack means.
pub(super) struct Need<'a> {
    pub group: &'static str,
    pub resource: &'static str,
    pub subresource: &'static str,
    pub verbs: &'static [&'static str],
    pub namespace: Option<&'a str>,
    /// A role may grant these objects alone.
    pub names: Vec<String>,
    level: Level,
    purpose: &'static str,
}

impl<'a> Need<'a> {
    fn new(group: &'static str, resource: &'static str, verbs: &'static [&'static str]) -> Self {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        Self {
            group,
            resource,
            subresource,
            verbs,
            namespace: None,
            names: Vec::new(),
            level: Level::Fail,
            purpose: "",
        }
    }

    pub fn always() -> Vec<Self> {
        let storage = "storage.k8s.io";
        vec![
            Self::new(
                storage,
                "volumeattachments",
                &["get", "list", "watch", "patch"],
            ),
            Self::new(storage, "volumeattachments/status", &["patch"]),
            Self::new("", "persistentvolumes", &["get", "list", "watch", "patch"]),
            Self::new(storage, "csinodes", &["list", "watch"]),
            Self {
                level: Level::Warn,
                purpose: ", so it writes no Events",
                ..Self::new("", "events", &["create", "patch"])
            },
        ]
    }

    pub fn lease(driver: &str, namespace: &'a str, level: Level) -> [Self; 2] {
        let need = |verbs, names| Self {
            namespace: Some(namespace),
            names,
            level,
            purpose: ", which --leader-election needs",
            ..Self::new("coordination.k8s.io", "leases", verbs)
        };
        // RBAC cannot limit `create` to a name.
        [
            need(
                &["get", "list", "watch", "update"],
                vec![names::lease(driver)],
            ),
            need(&["create"], Vec::new()),
        ]
    }

    pub fn secrets(setup: &'a Setup, driver: &str) -> impl Iterator<Item = Self> {
        let mut by_namespace: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for (namespace, name) in setup.secrets(driver).into_keys() {
            by_namespace
                .entry(namespace)
                .or_default()
                .push(name.to_owned());
        }
        let need = |(namespace, names)| Self {
            namespace: Some(namespace),
            names,
            purpose: ", which a PV names",
            ..Self::new("", "secrets", &["get"])
        };
        by_namespace.into_iter().map(need)
    }

    /// As `kubectl create role` spells it.
    fn qualified(&self) -> String {
        let joined = |mark: &str, part: &str| {
            if part.is_empty() {
                String::new()
            } else {
                format!("{mark}{part}")
            }
        };
        format!(
            "{}{}{}",
            self.resource,
            joined(".", self.group),
            joined("/", self.subresource)
        )
    }
}

/// Whom the reviews are about.
pub(super) struct Subject {
    pub user: String,
    pub account: Option<Account>,
}

impl Subject {
    pub fn denial(
        &self,
        need: &Need,
        verbs: &[&str],
        names: &[&str],
        kubectl: &Kubectl,
    ) -> Outcome {
        let resource = need.qualified();
        let objects = if names.is_empty() {
            String::new()
        } else {
            format!(" {}", some_of(names))
        };
        let within = need
            .namespace
            .map(|name| format!(" in namespace {name}"))
            .unwrap_or_default();
        let message = format!(
            "{} may not {} {resource}{objects}{within}{}",
            self.user,
            verbs.join(", "),
            need.purpose
        );

        let (flag, who) = match &self.account {
            Some(account) => ("--serviceaccount", account.to_string()),
            None => ("--user", self.user.clone()),
        };
        // The name differs with what it grants, so that the fix of a later run does not collide with it.
        let grant = BuildHasherDefault::<DefaultHasher>::default()
            .hash_one((&who, verbs, &resource, names));
        let role = format!("attacher-{}-{:06x}", need.resource, grant >> 40);
        let (scope, kind) = match need.namespace {
            Some(namespace) => (vec!["-n", namespace], "role"),
            None => (Vec::new(), "clusterrole"),
        };
        let (verbs, binding, role_flag) = (
            verbs.join(","),
            format!("{kind}binding"),
            format!("--{kind}"),
        );
        let mut create = [
            &scope[..],
            &[
                "create",
                kind,
                &role,
                "--verb",
                &verbs,
                "--resource",
                &resource,
            ],
        ]
        .concat();
        create.extend(names.iter().flat_map(|name| ["--resource-name", name]));
        let bind = [
            &scope[..],
            &["create", &binding, &role, &role_flag, &role, flag, &who],
        ]
        .concat();
        let grant = format!("{} && {}", kubectl.command(&create), kubectl.command(&bind));
        Check::Permissions.is(need.level, message).fix(Step::run(
            "Add it to the attacher's role, or grant it now:",
            grant,
        ))
    }
}
