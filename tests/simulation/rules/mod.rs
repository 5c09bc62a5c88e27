//! The safety rules, judged from outside at each request, write and call. The numbers are those of
//! `docs/guarantees.md`. Nothing here uses the attacher's own code.
//!
//! | Module | Its job |
//! | --- | --- |
//! | [`knowledge`] | What each process has been told, and so may believe |
//! | [`ledger`] | Which attachment must unpublish which disk |
//! | [`excuses`] | What no attacher can know. Each use is counted |
//! | [`calls`], [`writes`] | The checks |
//!
//! Attachments go by [`Object::born`](super::object::Object::born).

mod calls;
mod excuses;
mod knowledge;
mod ledger;
mod writes;

pub use self::{
    excuses::Excuse,
    knowledge::{Mind, Sender},
    ledger::Ledger,
};
use super::{
    cluster::{MOUNT_PASSWORD, SECRET},
    world::World,
};

/// The rules that hold for calls and writes alike.
impl World {
    /// The deadline counts from the sending of a renewal that the API server applied. The Lease
    /// must also still name the process.
    pub fn rule_6_nothing_starts_past_the_renew_deadline(&mut self, process: usize, what: &str) {
        let renewed_at = self.replicas.processes[process].renewed_at;
        let age = renewed_at.map(|at| self.now() - at);
        let is_fresh = age.is_some_and(|age| age < self.replicas.renew_deadline);
        if self.replicas.elects && !(is_fresh && self.holds_lease(process)) {
            self.fail(format!(
                "rule 6: p{process} started {what} without the Lease (ms since its renewal: {age:?})"
            ));
        }
    }

    pub fn rule_7_no_secret_shows(&mut self, text: &str) {
        if text.contains(SECRET) || text.contains(MOUNT_PASSWORD) {
            self.fail(format!("rule 7: a secret shows in {text:.300}"));
        }
    }

    fn rule_13_all_is_listed_again_after_a_restore(&mut self, sender: &Sender, what: &str) {
        if !sender.has_listed_since_restore {
            let process = sender.process;
            self.fail(format!(
                "rule 13: p{process} started {what} on what it knew before etcd was restored"
            ));
        }
    }
}
