//! Limits how many streams users can lease, and names the holders when the limit is hit.

use std::collections::BTreeMap;
use std::panic::Location;

use crate::base::lock::Mutex;

use crate::base::error::{ErrorKind, Result};

const MAX_LEASES: usize = 1024;

/// The number of live [`Stream`](crate::Stream)s, by the source line that leased them.
#[derive(Default)]
pub(crate) struct LeaseRegistry(Mutex<BTreeMap<&'static Location<'static>, usize>>);

impl LeaseRegistry {
    pub fn take(&self, at: &'static Location<'static>) -> Result<()> {
        let mut held = self.0.lock();
        if held.values().sum::<usize>() == MAX_LEASES {
            let holders = held.iter().filter(|(_, count)| **count > 0);
            let holders = holders
                .map(|(at, count)| format!("{}:{} ({count})", at.file(), at.line()))
                .collect();
            return Err(ErrorKind::LeasesHeld { most: MAX_LEASES, holders }.into());
        }
        *held.entry(at).or_default() += 1;
        Ok(())
    }

    pub fn give_back(&self, at: &'static Location<'static>) {
        self.0.lock().entry(at).and_modify(|count| *count -= 1);
    }
}
