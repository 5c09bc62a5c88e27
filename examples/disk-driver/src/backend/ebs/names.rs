//! Device names for one instance. No I/O; time is an argument.
//!
//! EC2 makes the caller choose the name, and lists an attach only some time after accepting it.
//! So a name is held here from the request until the attach has ended. A name that comes back goes
//! to the end of the line, because a guest that still has the old device leaves the new one stuck.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use super::ids::VolumeId;

/// How long a name stays held after its attach, for listings that do not show it yet.
const LINGER: Duration = Duration::from_secs(60);

pub struct Names {
    /// Every name, the one unused for longest first.
    line: VecDeque<String>,
    held: HashMap<VolumeId, Hold>,
    last_used: Instant,
}

struct Hold {
    name: String,
    attached_at: Option<Instant>,
}

impl Names {
    pub fn new(now: Instant) -> Self {
        // EC2's two-letter names, /dev/xvdaa to /dev/xvddx. Images and people use the shorter ones.
        let all = ('a'..='d')
            .flat_map(|first| ('a'..='z').map(move |second| format!("/dev/xvd{first}{second}")));
        Self {
            line: all.filter(|name| name.as_str() <= "/dev/xvddx").collect(),
            held: HashMap::new(),
            last_used: now,
        }
    }

    /// The name for `volume`, the same until it is released, or `None` if the instance is full.
    /// `listed` is what EC2 shows on the instance, besides its root volume.
    pub fn hold(
        &mut self,
        volume: &VolumeId,
        listed: &[(&VolumeId, &str)],
        limit: usize,
        now: Instant,
    ) -> Option<String> {
        self.last_used = now;
        self.held
            .retain(|_, hold| hold.attached_at.is_none_or(|at| now - at < LINGER));
        if let Some(hold) = self.held.get_mut(volume) {
            hold.attached_at = None;
            return Some(hold.name.clone());
        }
        let holds = self
            .held
            .iter()
            .map(|(volume, hold)| (volume, hold.name.as_str()));
        let (mut others, taken): (HashSet<_>, HashSet<_>) =
            listed.iter().copied().chain(holds).unzip();
        // Names taken before this process started go to the back too.
        self.line
            .make_contiguous()
            .sort_by_key(|name| taken.contains(name.as_str()));
        others.remove(volume);
        if others.len() >= limit {
            return None;
        }
        let name = self
            .line
            .front()
            .filter(|name| !taken.contains(name.as_str()))?
            .clone();
        self.line.rotate_left(1);
        self.held.insert(
            volume.clone(),
            Hold {
                name: name.clone(),
                attached_at: None,
            },
        );
        Some(name)
    }

    /// The attach has ended, with the volume attached.
    pub fn attached(&mut self, volume: &VolumeId, now: Instant) {
        if let Some(hold) = self.held.get_mut(volume) {
            hold.attached_at.get_or_insert(now);
        }
    }

    /// The attach was refused, or the volume is detached.
    pub fn release(&mut self, volume: &VolumeId) {
        if let Some(hold) = self.held.remove(volume) {
            self.use_last(&hold.name);
        }
    }

    /// Sends a name to the end of the line.
    pub fn use_last(&mut self, name: &str) {
        self.line.make_contiguous().sort_by_key(|each| each == name);
    }

    /// Whether it can be forgotten, as it must be some day for an instance that is gone.
    pub fn is_idle(&self, now: Instant) -> bool {
        now - self.last_used > Duration::from_secs(24 * 3600)
            && self.held.values().all(|hold| hold.attached_at.is_some())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn volume(number: usize) -> VolumeId {
        format!("vol-{number:x}").parse().unwrap()
    }

    #[test]
    fn a_released_name_is_reused_last() {
        let now = Instant::now();
        let mut names = Names::new(now);
        let first = names.hold(&volume(0), &[], 999, now).unwrap();
        names.release(&volume(0));
        let rest: Vec<_> = (1..)
            .map_while(|number| names.hold(&volume(number), &[], 999, now))
            .collect();
        assert_eq!(rest.len(), 102);
        assert_eq!(rest.last(), Some(&first));
    }

    #[test]
    fn an_attach_in_flight_counts_until_it_has_ended() {
        let start = Instant::now();
        let mut names = Names::new(start);
        names.hold(&volume(0), &[], 1, start).unwrap();
        let later = start + 100 * LINGER;
        assert_eq!(names.hold(&volume(1), &[], 1, later), None);
        names.attached(&volume(0), later);
        assert_eq!(
            names.hold(&volume(1), &[], 1, later),
            None,
            "the listing may be stale"
        );
        assert!(names.hold(&volume(1), &[], 1, later + LINGER).is_some());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn names_are_distinct_and_within_the_limit(steps in prop::collection::vec((0..12usize, any::<bool>()), 0..200)) {
            let now = Instant::now();
            let (mut names, mut given) = (Names::new(now), HashMap::new());
            let foreign = volume(99);
            for (number, wanted) in steps {
                if !wanted {
                    names.release(&volume(number));
                    given.remove(&number);
                    continue;
                }
                let fits = given.contains_key(&number) || given.len() < 7;
                let name = names.hold(&volume(number), &[(&foreign, "/dev/xvdab")], 8, now);
                prop_assert_eq!(name.is_some(), fits);
                if let Some(name) = name {
                    prop_assert_ne!(&name, "/dev/xvdab");
                    prop_assert_eq!(&*given.entry(number).or_insert(name.clone()), &name);
                }
                prop_assert_eq!(given.values().collect::<HashSet<_>>().len(), given.len());
            }
        }
    }
}
