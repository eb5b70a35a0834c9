//! Memory that outlives runs, and the order in which work takes its turn on it.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::driver::{Task, push_pruned};
use crate::runtime::Runtime;

pub(crate) struct Lasting {
    pub runtime: Arc<Runtime>,
    pub name: Arc<str>,
    pub address: u64,
    pub bytes: u64,
    history: Mutex<History>,
    /// A block of the pool, or memory that a user handed over.
    #[cfg_attr(not(feature = "cudarc_0_19"), expect(dead_code, reason = "it is only kept alive"))]
    pub owner: Box<dyn Any + Send + Sync>,
}

#[derive(Default)]
struct History {
    writer: Option<Arc<Task>>,
    /// Those since the writer.
    readers: Vec<Arc<Task>>,
}

/// What some work does to a lasting buffer. Holding it keeps the memory alive.
#[derive(Clone)]
pub(crate) struct Claim {
    pub memory: Arc<Lasting>,
    pub writes: bool,
    /// It reads what was there, or leaves some of that in place.
    pub needs_old: bool,
}

impl Lasting {
    pub fn new(
        runtime: &Arc<Runtime>,
        name: Arc<str>,
        address: u64,
        bytes: u64,
        owner: impl Any + Send + Sync,
    ) -> Arc<Self> {
        let (runtime, owner) = (runtime.clone(), Box::new(owner));
        Arc::new(Self { runtime, name, address, bytes, history: Mutex::default(), owner })
    }
}

/// Rule 2: puts work that begins with `first` and ends with `last` behind all that conflicts with
/// it. The caller holds the runtime's order lock, and `first`.
pub(crate) fn enlist(claims: &[Claim], first: &Arc<Task>, last: &Arc<Task>) {
    for Claim { memory, writes, needs_old } in claims {
        let history = memory.history.lock();
        if let Some(writer) = &history.writer {
            first.follow(writer);
            if *needs_old {
                first.need(&memory.name, writer);
            }
        }
        history.readers.iter().filter(|_| *writes).for_each(|reader| first.follow(reader));
    }
    // Only now, as two claims may name one buffer and the work must not follow itself.
    for Claim { memory, writes, .. } in claims {
        let mut history = memory.history.lock();
        match writes {
            true => *history = History { writer: Some(last.clone()), readers: Vec::new() },
            false => {
                push_pruned(&mut history.readers, last.clone(), |reader| !reader.is_finished())
            }
        }
    }
}
