//! Asks the API server what the attacher's account may do. A review stores nothing.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

use super::rbac::{ACCOUNT_PREFIX, Account, Need, Subject};
use super::report::{Check, Level, Outcome};
use super::setup::Setup;
use crate::cli::inspect::lease::Lease;
use crate::cli::inspect::objects::ServiceAccount;
use crate::cli::inspect::reader::{Lookup, Reader};
use crate::cli::inspect::text::Step;
use crate::model::names;
use crate::{
    apiserver::client::HttpRequest,
    model::{ApiError, ErrorKind},
};

const REVIEW: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
const SELF_REVIEW: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
const WHO_AM_I: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

pub(super) struct Reviewer<'a> {
    reader: &'a mut Reader,
    /// `None` to review ourselves.
    account: Option<Account>,
    own_namespace: &'a str,
    /// Set once a review of another user has been refused.
    impersonator: Option<Reader>,
}

impl<'a> Reviewer<'a> {
    pub fn new(reader: &'a mut Reader, account: Option<Account>, own_namespace: &'a str) -> Self {
        Self {
            reader,
            account,
            own_namespace,
            impersonator: None,
        }
    }

    pub async fn check(
        &mut self,
        setup: &Setup,
        drivers: &BTreeSet<String>,
        lease_namespace: Option<&str>,
    ) -> Vec<Outcome> {
        let check = Check::Permissions;
        if let Some(Account { namespace, name }) = &self.account {
            let found = self
                .reader
                .get::<ServiceAccount>(Some(namespace), name)
                .await;
            // Not everyone may look, and the reviews tell enough.
            self.reader.take_gaps();
            if let Lookup::Missing = found {
                let list = setup.kubectl.command(&[
                    "-n",
                    namespace,
                    "get",
                    "pods",
                    "-o",
                    "custom-columns=POD:.metadata.name,ACCOUNT:.spec.serviceAccountName",
                ]);
                let missing = check.is(
                    Level::Fail,
                    format!("ServiceAccount {namespace}/{name} does not exist"),
                );
                return vec![missing.fix(Step::run(
                    "Create it, or find the one that the attacher's pod has:",
                    list,
                ))];
            }
        }
        let subject = self.subject().await;
        let home = subject
            .account
            .as_ref()
            .map_or(self.own_namespace, |account| &account.namespace)
            .to_owned();

        let (mut needs, mut outcomes) = (Need::always(), Vec::new());
        if let (Some(driver), 1) = (drivers.first(), drivers.len()) {
            needs.extend(match lease_namespace.or(setup.lease_namespace(driver)) {
                Some(namespace) => Need::lease(driver, namespace, Level::Fail),
                None if self.sees_lease(driver, &home).await => {
                    Need::lease(driver, &home, Level::Fail)
                }
                None => Need::lease(driver, &home, Level::Warn),
            });
            needs.extend(Need::secrets(setup, driver));
        } else {
            outcomes.push(check.is(
                Level::Skip,
                "those for the Lease and for Secrets depend on the driver: pass --driver",
            ));
        }
        let mut denied = Vec::new();
        for need in &needs {
            match self.lacks(need).await {
                Ok((verbs, _)) if verbs.is_empty() => {}
                Ok((verbs, names)) => {
                    denied.push(subject.denial(need, &verbs, &names, &setup.kubectl))
                }
                Err(error) => return vec![check.is(Level::Unknown, format!("{error:#}"))],
            }
        }
        if denied.iter().all(|outcome| outcome.result != Level::Fail) {
            denied.insert(
                0,
                check.is(Level::Ok, format!("{} may attach and detach", subject.user)),
            );
        }
        denied.extend(outcomes);
        denied
    }

    /// The attacher's own account may get its Lease, but not list those of the cluster.
    async fn sees_lease(&mut self, driver: &str, namespace: &str) -> bool {
        let found = self
            .reader
            .get::<Lease>(Some(namespace), &names::lease(driver))
            .await;
        self.reader.take_gaps();
        matches!(found, Lookup::Found(_))
    }

    async fn subject(&self) -> Subject {
        if let Some(account) = &self.account {
            return Subject {
                user: format!("{ACCOUNT_PREFIX}{account}"),
                account: Some(account.clone()),
            };
        }
        // Servers before 1.28 cannot tell, which leaves a blank in the fix.
        let reply: Value = self
            .reader
            .send(&HttpRequest::create(WHO_AM_I.into(), &json!({})))
            .await
            .unwrap_or_default();
        let user = reply["status"]["userInfo"]["username"]
            .as_str()
            .unwrap_or("USER")
            .to_owned();
        Subject {
            account: user
                .strip_prefix(ACCOUNT_PREFIX)
                .and_then(|account| account.parse().ok()),
            user,
        }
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
        let user = format!("{ACCOUNT_PREFIX}{account}");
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

async fn review(reader: &Reader, path: &str, spec: &Value) -> Result<bool, ApiError> {
    let reply: Value = reader
        .send(&HttpRequest::create(path.into(), &json!({"spec": spec})))
        .await?;
    Ok(reply["status"]["allowed"] == true)
}
