//! How many calls may overlap in one place: for one node, or for one multi-node volume.
//!
//! There is no cap until a call fails beside others. The place is then narrowed to the calls that it
//! holds, and the retry tells whether that was the cause. Once two places have shown it, their cap
//! is the common one. Now and then a place tries one call more.

use std::collections::BTreeMap;

/// Successes at a cap before a wider one is tried: at first, and after many tries were refused.
const PATIENCE: [u32; 2] = [4, 64];

#[derive(Default)]
struct Place {
    calls: usize,
    cap: Option<usize>,
    /// The cap that its last refusal set.
    held: usize,
    /// A call that it refused has succeeded under the cap.
    is_proven: bool,
    /// A call has succeeded since it last had none in flight. A refusal may arrive after that answer.
    took_one: bool,
    /// No call has started since the last pruning.
    is_unused: bool,
}

pub(crate) struct Overlap<P> {
    places: BTreeMap<P, Place>,
    common: Option<usize>,
    /// The last place whose cap was proven, and that cap.
    witness: Option<(P, usize)>,
    /// The most calls that any place has lately taken at once.
    deepest: usize,
    successes: u32,
    patience: u32,
}

impl<P> Default for Overlap<P> {
    fn default() -> Self {
        Self {
            places: BTreeMap::new(),
            common: None,
            witness: None,
            deepest: 0,
            successes: 0,
            patience: 0,
        }
    }
}

impl<P: Ord + Clone> Overlap<P> {
    pub fn common(&self) -> Option<usize> {
        self.common
    }

    /// How many places have a cap of their own below the common one.
    pub fn narrower(&self) -> usize {
        let caps = self.places.values().filter_map(|place| place.cap);
        caps.filter(|cap| self.common.is_none_or(|common| *cap < common))
            .count()
    }

    pub fn has_proven_a_cap(&self, name: &P) -> bool {
        self.common.is_some() || self.places.get(name).is_some_and(|place| place.is_proven)
    }

    pub fn has_room(&self, name: &P) -> bool {
        let has_room = |it: &Place| it.cap.or(self.common).is_none_or(|cap| it.calls < cap);
        self.places.get(name).is_none_or(has_room)
    }

    /// Whether no place has lately taken this many calls at once.
    pub fn is_untried(&self, depth: usize) -> bool {
        depth > self.deepest.max(1)
    }

    pub fn calls(&self, name: &P) -> usize {
        self.places.get(name).map_or(0, |place| place.calls)
    }

    /// Gives the call's depth: the calls in this place, itself included.
    pub fn enter(&mut self, name: &P) -> usize {
        let place = self.places.entry(name.clone()).or_default();
        place.took_one &= place.calls > 0;
        (place.calls, place.is_unused) = (place.calls + 1, false);
        place.calls
    }

    pub fn leave(&mut self, name: &P) {
        if let Some(place) = self.places.get_mut(name) {
            place.calls -= 1;
            if place.calls == 0 && place.cap.is_none() {
                self.places.remove(name);
            }
        }
    }

    /// For a refusal at this depth, after [`Self::leave`]. Gives whether the overlap may be its cause.
    pub fn narrow(&mut self, name: &P, depth: usize) -> bool {
        // Calls may reach the driver in another order than they started in.
        let depth = depth.max(self.calls(name) + 1);
        // If it took none of the calls, their number was not the trouble.
        let took_none =
            |it: &Place| it.calls == 0 && !it.took_one && it.cap.is_some() && !it.is_proven;
        if depth < 2 || self.places.get(name).is_some_and(took_none) {
            self.acquit(name);
            return false;
        }
        let was_proven = self.has_proven_a_cap(name);
        let place = self.places.entry(name.clone()).or_default();
        if was_proven && place.cap.or(self.common) == Some(depth) {
            self.patience *= 4;
        }
        place.held = place.calls.clamp(1, depth - 1);
        place.cap = Some(place.held);
        (self.successes, self.patience) = (0, self.patience.clamp(PATIENCE[0], PATIENCE[1]));
        true
    }

    /// A call that was put down to the overlap has failed without it too.
    pub fn acquit(&mut self, name: &P) {
        if let Some(place) = self.places.get_mut(name).filter(|place| !place.is_proven) {
            place.cap = None;
        }
    }

    /// `was_refused`: its last try failed, and narrowed this place.
    pub fn succeeded(&mut self, name: &P, depth: usize, was_refused: bool) {
        if let Some(place) = self.places.get_mut(name) {
            place.took_one = true;
        }
        if depth > self.deepest {
            // An overlap that is new has worked, so the next may be tried at once.
            self.patience = if depth > 1 { 0 } else { self.patience };
            self.deepest = depth;
            self.common.take_if(|common| depth > *common);
        }
        let own = self.places.get(name).and_then(|place| place.cap);
        let Some(cap) = own.or(self.common) else {
            return;
        };
        let place = self.places.entry(name.clone()).or_default();
        if was_refused && !std::mem::replace(&mut place.is_proven, true) {
            let witness = self.witness.replace((name.clone(), place.held));
            let other = witness.filter(|(other, _)| other != name);
            let shown = other.map(|(_, other)| other.max(place.held));
            self.common = shown
                .filter(|cap| *cap >= self.deepest.max(1))
                .or(self.common);
        }
        // A cap that other places exceed is doubted at once, until it has held.
        let is_doubted = cap < self.deepest && self.patience <= PATIENCE[0];
        self.successes += u32::from(depth == cap);
        if depth > cap {
            place.cap = Some(depth);
        } else if depth == cap && (is_doubted || self.successes >= self.patience) {
            (place.cap, self.successes) = (Some(cap + 1), 0);
        }
    }

    /// After a quiet spell, what places took before proves nothing.
    pub fn start_cold(&mut self) {
        (self.deepest, self.patience) = (self.common.unwrap_or_default(), PATIENCE[0]);
    }

    /// Forgets places that have had no call since the last time.
    pub fn prune(&mut self) {
        self.places
            .retain(|_, it| it.calls > 0 || !std::mem::replace(&mut it.is_unused, true));
    }
}
