//! How the public enums are spelled in JSON. These private mirrors keep serde out of their API.
//!
//! Saved profiles hold the variants' names, so a variant that is renamed needs `#[serde(rename)]`.

use serde::{Deserialize, Serialize};

use super::{Cause, OpKind, ReplayMiss, RunMode};

#[derive(Serialize, Deserialize)]
#[serde(remote = "OpKind", rename = "OpKind", rename_all = "snake_case")]
pub(super) enum OpKindName {
    Compute,
    Upload,
    Download,
    DeviceCopy,
    HostTask,
    Sync,
    Collective,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "RunMode", rename = "RunMode", rename_all = "snake_case")]
pub(super) enum RunModeName {
    Predicted,
    Streams,
    Replay,
    Cpu,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Cause", rename = "Cause", rename_all = "snake_case")]
enum CauseName {
    Dependency,
    ArenaReuse,
    BusyLane,
    Host,
    Device,
    LastingBuffer,
}

/// A cause as a value of its own, for places where no field can carry `#[serde(with)]`.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct JsonCause(#[serde(with = "CauseName")] pub Cause);

/// An op's waits, as a list of `[op, cause]` pairs.
pub(super) mod waits {
    use serde::{Deserialize, Deserializer, Serializer};
    use smallvec::SmallVec;

    use super::{Cause, JsonCause};

    pub fn serialize<S: Serializer>(waits: &[(u32, Cause)], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(waits.iter().map(|&(op, cause)| (op, JsonCause(cause))))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<SmallVec<[(u32, Cause); 2]>, D::Error> {
        let waits = SmallVec::<[(u32, JsonCause); 2]>::deserialize(from)?;
        Ok(waits.into_iter().map(|(op, JsonCause(cause))| (op, cause)).collect())
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ReplayMiss", rename = "ReplayMiss", rename_all = "snake_case")]
enum ReplayMissName {
    Disabled,
    FirstRun,
    Recording,
    NewShape,
    TooManyShapes,
    NotCapturable,
    DeviceLength,
    LongPipeline,
    SeveralDevices,
    Debug,
    Declined,
    Checkpoint,
}

/// A reason as a value of its own.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedMiss(#[serde(with = "ReplayMissName")] pub ReplayMiss);

impl From<ReplayMiss> for SavedMiss {
    fn from(miss: ReplayMiss) -> Self {
        Self(miss)
    }
}
