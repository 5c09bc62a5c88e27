//! All that the checks let pass although it looks wrong. A run prints how often each was needed.

use crate::simulation::world::World;

macro_rules! excuses {
    ($($excuse:ident: $reason:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Excuse { $(#[doc = $reason] $excuse),* }

        impl Excuse {
            pub const ALL: &[Self] = &[$(Self::$excuse),*];

            pub fn reason(self) -> &'static str {
                match self { $(Self::$excuse => $reason),* }
            }
        }
    };
}

excuses! {
    UnseenRemoval: "a Publish, when the watch had not yet told that a finalizer was removed",
    NothingToAttach: "attached with no Publish, when the driver said that it attaches nothing",
    UnseenAttachment: "a PV released, when the watch had not yet told of its new attachment",
    UnseenChange: "an Unpublish that was due before a change of which the watch had not yet told",
    UnseenLossOfHeir: "a disk left to an attachment, when the watch had not yet told that it lost our finalizer",
    Orphan: "an attachment with no record, whose PV went before this process saw the two together",
    Untraceable: "a disk taken from a stripped attachment, when neither record nor PV and CSINode led to it",
    HiddenByListing: "a repair of a disk that is on another machine, where the listing did not show it",
    CopyWithoutSource: "a copy that cannot be detached, since its PV or its CSINode is missing",
    FellOff: "an attachment whose disk fell off, when the driver has no listing to show it",
    FrozenExit: "a slow exit of a process that was frozen",
    LeakStripped: "a disk left attached, after an operator removed our finalizer",
    LeakDenied: "a disk left on an old machine, which the driver said that it does not know",
    LeakRestored: "a disk left attached, after a restore of etcd lost its record",
    LeakOrphan: "a disk left attached, after its PV went before there was a record",
}

impl World {
    pub fn excuse(&mut self, excuse: Excuse) {
        self.trace.note(format_args!("excused: {excuse:?}"));
        self.count(excuse.reason());
    }
}
