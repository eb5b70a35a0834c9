//! Draws the calls that the host makes: runs, and work on lasting buffers between them.

use super::calls::{Call, End, Mode, Part, RunCall, Store, Values};
use super::case::Kind;
use super::spans::Draft;

/// `trim` stalls every thread on a GPU and makes them all allocate again, so only one seed in this
/// many calls it.
const TRIM_PERIOD: u64 = 128;
/// How far a slot's range may move within its share of a larger store.
const SLACK: usize = 8;

pub fn draw(draft: &mut Draft, seed: u64) {
    let bindings = add_stores(draft);
    let mut values = draft.values();
    let mut script = Vec::new();
    for run in 0..draft.random.usize(3..9) {
        // Captured calls are recorded only for values that come again.
        if draft.random.bool() {
            values = draft.values();
        }
        while !bindings.is_empty() && draft.one_in(3) {
            script.push(draft.lasting_call(&bindings));
        }
        if seed % TRIM_PERIOD == 2 && run == 2 {
            script.push(Call::Trim);
        }
        script.push(Call::Run(draft.run_call(values, run == 0)));
        if draft.one_in(6) {
            script.push(Call::Settle);
        }
    }
    draft.case.script = script;
}

/// Gives each slot a second store, and returns the room that each has in each of its two. The slots
/// of one device share their second, in ranges that never overlap.
fn add_stores(draft: &mut Draft) -> Vec<(usize, Part)> {
    let case = &mut draft.case;
    let first_added = case.stores.len();
    let mut bindings = Vec::new();
    for slot in 0..case.buffers.len() {
        let kind = case.buffers[slot].kind;
        let Some(first) = kind.first_store() else { continue };
        let Store { len, device } = case.stores[first];
        // A `HostBuffer` has no ranges.
        let is_host = matches!(kind, Kind::HostSlot { .. });
        let shared = (first_added..case.stores.len()).find(|&it| case.stores[it].device == device);
        let store = shared.filter(|_| !is_host).unwrap_or_else(|| {
            case.stores.push(Store { len: 0, device });
            case.stores.len() - 1
        });
        let len = if is_host { len } else { len + SLACK };
        bindings.push((slot, case.whole_store(first)));
        bindings.push((slot, Part { store, start: case.stores[store].len, len }));
        case.stores[store].len += len;
    }
    bindings
}

impl Draft {
    fn values(&mut self) -> Values {
        let lengths = self.case.bounds.map(|bound| match self.random.u8(..8) {
            0..2 => 0,
            2..4 => bound,
            _ => self.random.usize(..=bound),
        });
        Values { scalars: [self.random.u32(..4), self.random.u32(..)], lengths }
    }

    fn run_call(&mut self, values: Values, is_first: bool) -> RunCall {
        let takes_new_frame = self.one_in(4);
        // Now and then a new frame keeps its zeros, and a used one its data.
        let refill = (is_first || !self.one_in(5)).then(|| self.random.u64(..1000));
        let mode = match self.random.u8(..60) {
            0 => Mode::Debug,
            1 => Mode::Progress,
            2..8 => Mode::Profile,
            _ => Mode::Plain,
        };
        let end = match self.random.u8(..16) {
            0 => End::Cancel { after_micros: self.pick(&[0, 0, 20, 200]) },
            1 | 2 => End::Drop,
            3..8 => End::AwaitLater,
            _ => End::Await,
        };
        let [is_lazy, stages] = [self.random.bool(), self.one_in(4)];
        RunCall {
            values,
            takes_new_frame,
            refill,
            is_lazy,
            stages,
            mode,
            holds_gates: self.random.bool(),
            end,
        }
    }

    fn lasting_call(&mut self, bindings: &[(usize, Part)]) -> Call {
        let (slot, room) = self.pick(bindings);
        let store = room.store;
        let seed = self.random.u64(..1000);
        let device = self.case.stores[store].device;
        let len = self.random.usize(1..=room.len);
        let part = match device {
            Some(_) if self.random.bool() => self.within(room, len),
            _ => room,
        };
        match self.random.u8(..10) {
            0..4 => Call::Bind { slot, to: self.within(room, self.case.len(slot)) },
            4 => Call::Reallocate { store, seed },
            5 => Call::Upload { to: part, seed },
            6 => Call::Download(part),
            _ => {
                let (_, other) = self.pick(bindings);
                self.between(part, other).unwrap_or(Call::Download(part))
            }
        }
    }

    /// A copy or a launch, if the two are stores of one executor and not both on the host.
    fn between(&mut self, from: Part, to: Part) -> Option<Call> {
        let devices = [from, to].map(|part| self.case.stores[part.store].device);
        let len = from.len.min(to.len);
        let copy = Call::Copy { from: Part { len, ..from }, to: Part { len, ..to } };
        match devices {
            [None, Some(0)] | [Some(0), None] => Some(copy),
            [Some(first), Some(second)] if first == second && from.store != to.store => {
                let launch = Call::Launch { from, to, salt: self.random.u32(..) };
                // Few lengths, so that shapes return.
                let [from, to] = [from, to].map(|part| Part { len: len.min(8), ..part });
                let submit = Call::Submit {
                    from,
                    to,
                    factor: self.random.u32(..),
                    is_on_stream: self.random.bool(),
                };
                Some(self.pick(&[copy, launch, submit]))
            }
            _ => None,
        }
    }

    fn within(&mut self, room: Part, len: usize) -> Part {
        Part { start: room.start + self.random.usize(..=room.len - len), len, ..room }
    }
}
