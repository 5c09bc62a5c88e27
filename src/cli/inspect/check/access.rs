//! Asks the API server what the attacher's account may do. A review stores nothing.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

use super::rbac::{Account, Need};
use super::report::{Level, Outcome};
use super::setup::Setup;
use crate::apiserver::client::HttpRequest;
use crate::cli::inspect::lease::Lease;
use crate::cli::inspect::objects::{Object, Pod, ServiceAccount};
use crate::cli::inspect::output::Advice;
use crate::cli::inspect::reader::{Lookup, Reader};
use crate::model::{ApiError, ErrorKind, names};

const REVIEW: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
const SELF_REVIEW: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
const WHO_AM_I: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

pub(super) struct Reviewer<'a> {
    reader: &'a Reader,
    /// `None` to review ourselves.
    account: Option<Account>,
    own_namespace: &'a str,
    /// Set once a review of another user has been refused.
    impersonator: Option<Reader>,
}

impl<'a> Reviewer<'a> {
    pub fn new(reader: &'a Reader, account: Option<Account>, own_namespace: &'a str) -> Self {
        Self {
            reader,
            account,
            own_namespace,
            impersonator: None,
        }
    }

    pub async fn check(
        mut self,
        setup: &Setup,
        drivers: &BTreeSet<&str>,
        lease_namespace: Option<&str>,
    ) -> Vec<Outcome> {
        if let Some(Account { namespace, name }) = &self.account
            && let Lookup::Missing = peek::<ServiceAccount>(self.reader, namespace, name).await
        {
            let list = "-n {} get pods -o custom-columns=POD:.metadata.name,ACCOUNT:.spec.serviceAccountName";
            let list = setup.kubectl.command(list, &[namespace]);
            let fix = "Create it, or find the one that the attacher's pod has:";
            let message = format!("ServiceAccount {namespace}/{name} does not exist");
            return vec![Level::Fail.because(message).fix(Advice::run(fix, list))];
        }
        let user = self.user().await;
        let home = Account::of_user(&user).map_or(self.own_namespace.into(), |it| it.namespace);

        let mut needs = Need::always();
        let driver = drivers.first().filter(|_| drivers.len() == 1);
        if let Some(driver) = driver {
            let known = lease_namespace.or(setup.lease_namespace(driver));
            // The attacher's own account may get its Lease, but not list those of the cluster.
            let level = match known {
                Some(_) => Level::Fail,
                None => match peek::<Lease>(self.reader, &home, &names::lease(driver)).await {
                    Lookup::Found(_) => Level::Fail,
                    Lookup::Missing | Lookup::Unread => Level::Warn,
                },
            };
            needs.extend(Need::lease(driver, known.unwrap_or(&home), level));
            needs.extend(Need::secrets(setup, driver));
        }
        let mut outcomes = Vec::new();
        for need in &needs {
            match self.lacks(need).await {
                Ok((verbs, _)) if verbs.is_empty() => {}
                Ok((verbs, names)) => {
                    outcomes.push(need.denial(&user, &verbs, &names, &setup.kubectl))
                }
                Err(error) => return vec![Level::Unknown.because(format!("{error:#}"))],
            }
        }
        if outcomes.iter().all(|outcome| outcome.result != Level::Fail) {
            let fine = Level::Ok.because(format!("{user} may attach and detach"));
            outcomes.insert(0, fine);
        }
        if driver.is_none() {
            let why = "those for the Lease and for Secrets depend on the driver: pass --driver";
            outcomes.push(Level::Skip.because(why));
        }
        outcomes
    }

    /// Whom the reviews are about.
    async fn user(&self) -> String {
        if let Some(account) = &self.account {
            return account.user();
        }
        // Servers before 1.28 cannot tell, which leaves a blank in the fix.
        let request = HttpRequest::create(WHO_AM_I.into(), &json!({}));
        let reply: Value = self.reader.send(&request).await.unwrap_or_default();
        let user = reply["status"]["userInfo"]["username"].as_str();
        user.unwrap_or("USER").to_owned()
    }

    /// The verbs that are denied, and the names for which they are.
    async fn lacks<'n>(&mut self, need: &'n Need<'_>) -> Result<(Vec<&'n str>, Vec<&'n str>)> {
        let (mut verbs, mut names) = (Vec::new(), BTreeSet::new());
        for &verb in need.verbs {
            if self.allows(need, verb, None).await? {
                continue;
            }
            let mut denied = need.names.is_empty();
            for name in &need.names {
                if !self.allows(need, verb, Some(name)).await? {
                    names.insert(name.as_str());
                    denied = true;
                }
            }
            verbs.extend(denied.then_some(verb));
        }
        Ok((verbs, names.into_iter().collect()))
    }

    /// A person may be allowed to review another user, or to impersonate one, and seldom both.
    async fn allows(&mut self, need: &Need<'_>, verb: &str, name: Option<&str>) -> Result<bool> {
        let mut spec = json!({"resourceAttributes": {
            "group": need.group, "resource": need.resource, "subresource": need.subresource,
            "namespace": need.namespace, "name": name, "verb": verb,
        }});
        let own = spec.clone();
        let Some(account) = &self.account else {
            return Ok(review(self.reader, SELF_REVIEW, &own).await?);
        };
        let user = account.user();
        let impersonator = match &mut self.impersonator {
            Some(impersonator) => impersonator,
            unset => {
                spec["user"] = json!(user);
                spec["groups"] = json!([
                    "system:authenticated",
                    "system:serviceaccounts",
                    format!("system:serviceaccounts:{}", account.namespace)
                ]);
                match review(self.reader, REVIEW, &spec).await {
                    Err(error) if error.kind == ErrorKind::Forbidden => {
                        unset.insert(self.reader.impersonating(&user)?)
                    }
                    answer => return Ok(answer?),
                }
            }
        };
        review(impersonator, SELF_REVIEW, &own).await.map_err(|error| match error.kind {
            ErrorKind::Forbidden => anyhow!("you are allowed neither to create subjectaccessreviews nor to impersonate {user}; run check inside the attacher's pod"),
            _ => error.into(),
        })
    }
}

/// Leaves no gap: not everyone may look, and the reviews tell enough.
async fn peek<T: Object>(reader: &Reader, namespace: &str, name: &str) -> Lookup<T> {
    reader.quietly(reader.get(Some(namespace), name)).await
}

/// The account of the pod that leads, if the API server says that it may not write a status.
pub(in crate::cli::inspect) async fn denied_status(
    reader: &Reader,
    namespace: &str,
    leader: &str,
) -> Option<String> {
    let Lookup::Found(pod) = peek::<Pod>(reader, namespace, leader).await else {
        return None;
    };
    let name = format!("{namespace}/{}", pod.spec.service_account_name?);
    let mut reviewer = Reviewer::new(reader, Some(name.parse().ok()?), namespace);
    let is_allowed = reviewer.allows(&Need::status(), "patch", None).await.ok()?;
    (!is_allowed).then_some(name)
}

async fn review(reader: &Reader, path: &str, spec: &Value) -> Result<bool, ApiError> {
    let request = HttpRequest::create(path.into(), &json!({"spec": spec}));
    Ok(reader.send::<Value>(&request).await?["status"]["allowed"] == true)
}
