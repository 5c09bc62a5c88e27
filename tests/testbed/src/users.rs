//! The users that the API server knows.

use serde_json::{Value, json};

/// A user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    Admin,
    /// Has the Go sidecar's stock role, and may get Secrets.
    Stock,
    /// Like `Stock`, and may write Events.
    WithEvents,
    /// Has no permissions.
    Nobody,
}

impl User {
    pub(crate) const ALL: [Self; 4] = [Self::Admin, Self::Stock, Self::WithEvents, Self::Nobody];

    pub fn name(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::Stock => "stock",
            Self::WithEvents => "with-events",
            Self::Nobody => "nobody",
        }
    }

    /// The rules of the ClusterRole that has its name.
    pub fn rules(self) -> Vec<Value> {
        let storage = "storage.k8s.io";
        let stock = vec![
            rule("", "persistentvolumes", "get list watch patch"),
            rule("", "secrets", "get"),
            rule(storage, "csinodes", "get list watch"),
            rule(storage, "volumeattachments", "get list watch patch"),
            rule(storage, "volumeattachments/status", "patch"),
            rule(
                "coordination.k8s.io",
                "leases",
                "get list watch create update delete",
            ),
        ];
        match self {
            Self::Stock => stock,
            Self::WithEvents => [stock, vec![rule("", "events", "create patch")]].concat(),
            Self::Admin | Self::Nobody => Vec::new(),
        }
    }

    /// Its line in the API server's token file.
    pub(crate) fn token_line(self, token: &str) -> String {
        let name = self.name();
        let groups = if self == Self::Admin {
            ",system:masters"
        } else {
            ""
        };
        format!("{token},{name},{name}{groups}\n")
    }
}

fn rule(group: &str, resource: &str, verbs: &str) -> Value {
    let verbs: Vec<_> = verbs.split(' ').collect();
    json!({"apiGroups": [group], "resources": [resource], "verbs": verbs})
}
