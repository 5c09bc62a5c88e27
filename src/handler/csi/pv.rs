//! Our finalizer on a PV, which keeps the PV for as long as one of our attachments names it.

use crate::{
    handler::{PvAction, PvNeed},
    informer::Cache,
    model::Name,
};

pub(super) fn next_action(cache: &Cache, name: &Name, need: Option<PvNeed>) -> Option<PvAction> {
    let pv = cache.pvs().get(name);
    if cache.naming_pv(name).next().is_none() {
        // The finalizer stays until the PV is to go, so that the next attach costs one write less.
        let is_going = pv.is_some_and(|pv| pv.has_finalizer && (pv.terminating || pv.unmigrated));
        return is_going.then_some(PvAction::RemoveFinalizer);
    }
    match (need?, pv) {
        (_, None) => Some(PvAction::Get),
        (PvNeed::Lookup, Some(_)) => None,
        (PvNeed::Finalizer, Some(pv)) if pv.has_finalizer => {
            (!pv.confirmed).then_some(PvAction::Get)
        }
        (PvNeed::Finalizer, Some(pv)) => (!pv.terminating).then_some(PvAction::AddFinalizer),
    }
}
