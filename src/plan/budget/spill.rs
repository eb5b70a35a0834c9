//! Allocates a fixed-size arena along a serial order of the ops, evicting and fetching buffers as
//! needed.
//!
//! The result is an ordinary graph. A buffer that is fetched back becomes a new arena buffer, later
//! ops are rewritten to use the new buffer, and the moves are copy ops. So lanes, back ends and the
//! race checker need to know nothing of spilling. An op that reads only a small part of a buffer
//! that is not in the arena gets a new buffer for just that part.

use std::ops::Range;
use std::sync::Arc;

use petgraph::graph::NodeIndex;

use super::arena_map::{ArenaMap, Cell, Owner, Request};
use super::gaps::Gaps;
use crate::base::byte_rect::ByteRect;
use crate::base::element::ElementType;
use crate::graph::{ALIGN, Access, Body, BufferInfo, GraphData, Lists, Op, Storage};
use crate::kernel::Mode;
use crate::plan::cost::{self, Class};
use crate::plan::uses::{Effect, Uses, is_whole};
use crate::schedule::Spills;

/// A user's buffer is not used as a mirror if proving it unchanged means checking more writes than
/// this.
const MAX_WRITES_SEARCHED: usize = 4096;

/// Starting a copy takes about as long as moving this many bytes.
const COPY_OVERHEAD_BYTES: u64 = 96 << 10;

#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub capacity: u64,
    /// Bytes used within the last `lookahead` ops are reused last, and evicting another buffer is
    /// preferred to making a copy wait for them. That lets copies overlap compute.
    pub lookahead: u32,
    pub may_spill: bool,
}

/// A graph with offsets that are valid if its ops run one at a time, in `order`.
pub(super) struct Placed {
    pub graph: Arc<GraphData>,
    pub spills: Spills,
    pub order: Vec<u32>,
    pub offsets: Vec<u64>,
}

/// Where one of the graph's own arena buffers is now.
#[derive(Clone, Default)]
struct State {
    /// The arena buffer that holds the contents, while they are on the device.
    in_arena: Option<u32>,
    uses_past: usize,
    /// An up-to-date copy outside the arena, from which the buffer can be fetched.
    mirror: Option<Access>,
    /// Whether the arena has the only copy.
    is_dirty: bool,
    has_been_placed: bool,
    /// What fetching parts has cost since the whole buffer was last in the arena, in bytes.
    fetched_in_parts: u64,
}

struct Spiller<'a> {
    original: &'a GraphData,
    device: usize,
    uses: &'a Uses,
    order: &'a [u32],
    rules: Rules,
    positions: Lists,
    /// For each buffer outside the arena, the positions of the ops that write it.
    writes: Lists,
    now: u32,
    states: Vec<State>,
    arena_map: ArenaMap,
    spill_area: Gaps,
    placed: Placed,
}

/// Returns `None` only if the rules forbid spilling. Each op's own buffers must fit the capacity.
pub(super) fn place(graph: &Arc<GraphData>, order: &[u32], rules: Rules) -> Option<Placed> {
    let offsets = vec![0; graph.buffers.list.len()];
    let start =
        Placed { graph: graph.clone(), spills: Spills::default(), order: order.to_vec(), offsets };
    let mut placed =
        (0..graph.devices()).try_fold(start, |placed, device| place_on(device, placed, rules))?;
    if placed.spills.copies > 0 {
        Arc::make_mut(&mut placed.graph).order_added(order.len(), &placed.order);
    }
    Some(placed)
}

/// Allocates one device's arena. Copies added for earlier devices count as ordinary ops.
fn place_on(device: usize, mut placed: Placed, rules: Rules) -> Option<Placed> {
    let (graph, order) = (&placed.graph.clone(), &std::mem::take(&mut placed.order)[..]);
    let (uses, mut spill_area) = (&Uses::new(graph, device), Gaps::new(u64::MAX));
    let spilled =
        graph.buffers.list.iter().zip(&placed.offsets).filter(|it| it.0.storage == Storage::Spill);
    spilled
        .map(|(info, offset)| offset + info.padded())
        .max()
        .inspect(|&end| spill_area.take(0..end));
    let buffers = graph.buffers.list.len();
    let writes = (0..).zip(order).flat_map(|(at, &op)| {
        let written = graph.op(op).accesses.iter().filter(|access| access.mode.writes());
        let outside = written.filter(|access| uses.sizes[access.buffer()] == 0);
        outside.map(move |access| (access.buffer() as u32, at))
    });
    let mut spiller = Spiller {
        original: graph,
        device,
        uses,
        order,
        rules,
        positions: uses.positions(order),
        writes: Lists::new(buffers, writes),
        now: 0,
        states: vec![State::default(); buffers],
        arena_map: ArenaMap::new(rules.capacity),
        spill_area,
        placed,
    };
    for &op in order {
        spiller.place_operands(op)?;
        spiller.run(op);
        spiller.now += 1;
    }

    Some(spiller.placed)
}

impl Spiller<'_> {
    fn place_operands(&mut self, op: u32) -> Option<()> {
        let is_upload = cost::class(self.original, self.original.op(op)) == Class::Upload;
        let mut missing: Vec<_> = self
            .uses
            .of(op)
            .filter(|used| self.states[used.0 as usize].in_arena.is_none())
            .collect();
        missing.sort_by_key(|used| std::cmp::Reverse(self.uses.sizes[used.0 as usize]));
        for (buffer, effect) in missing {
            let part = self.small_part(op, buffer).filter(|_| effect == Effect::Reads);
            let whole = self.uses.sizes[buffer as usize];
            let request = Request {
                size: part.as_ref().map_or(whole, |it| (it.end - it.start).next_multiple_of(ALIGN)),
                now: self.now,
                lookahead: self.rules.lookahead,
                is_uploaded: is_upload || self.states[buffer as usize].mirror.is_some(),
                may_evict: self.rules.may_spill,
            };
            match self.arena_map.choose(&request) {
                Some(place) => match part {
                    Some(part) => self.put_part(buffer, part, place),
                    None => self.put(buffer, place.start),
                },
                None if self.rules.may_spill => {
                    self.compact(op);
                    break;
                }
                None => return None,
            }
        }
        Some(())
    }

    /// The bytes of a mirrored buffer that the op uses, if it pays to fetch only those. Once parts
    /// have cost half as much as the whole, the whole is fetched. A part starts at a multiple of
    /// `ALIGN`, so that the op's pointers keep their alignment.
    fn small_part(&self, op: u32, buffer: u32) -> Option<Range<u64>> {
        let (op, state) = (self.original.op(op), &self.states[buffer as usize]);
        // A loop's body and the reader of a checkpoint both go by offsets in the whole buffer.
        if !state.mirror.as_ref()?.rect.is_contiguous()
            || matches!(op.body, Body::Loop(..) | Body::Checkpoint)
        {
            return None;
        }
        let rects =
            op.accesses.iter().filter(|it| it.buffer() == buffer as usize).map(|it| it.rect);
        let start = rects.clone().map(|rect| rect.start).min()? / ALIGN * ALIGN;
        let end = rects.map(|rect| rect.end()).max()?;
        let cost = state.fetched_in_parts + (end - start);
        (start < end && cost <= self.uses.sizes[buffer as usize] / 2).then_some(start..end)
    }

    /// Moves all the op's buffers to the bottom of the arena. This is the fallback when they
    /// fragment the arena so that a missing one fits nowhere.
    fn compact(&mut self, op: u32) {
        let (uses, mut offset) = (self.uses, 0);
        for (buffer, _) in uses.of(op) {
            let in_arena = self.states[buffer as usize]
                .in_arena
                .filter(|&it| self.placed.part_start(it).is_none());
            if in_arena.is_none_or(|in_arena| self.placed.offsets[in_arena as usize] != offset) {
                self.evict(buffer);
                self.put(buffer, offset);
            }
            offset += uses.sizes[buffer as usize];
        }
    }

    /// Evicts whatever is at `place`, and gives that to `buffer`.
    fn take(&mut self, buffer: u32, place: Range<u64>) {
        let victims: Vec<_> =
            self.arena_map.overlapping(place.clone()).filter_map(|cell| cell.1.owner).collect();
        victims.into_iter().for_each(|victim| self.evict(victim.buffer));
        self.arena_map.take(place, buffer, self.now);
    }

    /// Fetches `part` of a mirrored buffer to `place`, for the current op alone.
    fn put_part(&mut self, buffer: u32, part: Range<u64>, place: Range<u64>) {
        self.take(buffer, place.clone());
        let (in_arena, bytes) = (self.placed.add_part(buffer, &part), part.end - part.start);
        self.placed.offsets[in_arena as usize] = place.start;
        let state = &mut self.states[buffer as usize];
        state.in_arena = Some(in_arena);
        state.fetched_in_parts += bytes + COPY_OVERHEAD_BYTES;
        if let Some(mirror) = state.mirror.clone() {
            let (rect, to) = (
                ByteRect::line(mirror.rect.start + part.start, bytes),
                self.placed.whole(in_arena),
            );
            self.add_copy(
                "fetch part of",
                buffer,
                Access { rect, element: to.element, ..mirror },
                to,
            );
        }
    }

    fn put(&mut self, buffer: u32, offset: u64) {
        self.take(buffer, offset..offset + self.uses.sizes[buffer as usize]);
        self.states[buffer as usize].fetched_in_parts = 0;
        let in_arena =
            match std::mem::replace(&mut self.states[buffer as usize].has_been_placed, true) {
                true => self.placed.add_buffer(buffer, Storage::Arena),
                false => buffer,
            };
        self.placed.offsets[in_arena as usize] = offset;
        self.states[buffer as usize].in_arena = Some(in_arena);
        if let Some(mirror) = self.states[buffer as usize].mirror.clone() {
            self.add_copy("fetch", buffer, mirror, self.placed.whole(in_arena));
        }
    }

    fn evict(&mut self, buffer: u32) {
        let Some(in_arena) = self.states[buffer as usize].in_arena.take() else { return };
        if std::mem::take(&mut self.states[buffer as usize].is_dirty) {
            let (spilled, size) =
                (self.placed.add_buffer(buffer, Storage::Spill), self.uses.sizes[buffer as usize]);
            let offset = self.spill_area.fitting(size).next().map_or(0, |gap| gap.start);
            self.spill_area.take(offset..offset + size);
            self.placed.offsets[spilled as usize] = offset;
            self.add_copy("spill", buffer, self.placed.whole(in_arena), self.placed.whole(spilled));
            self.states[buffer as usize].mirror = Some(self.placed.whole(spilled));
        }
        self.arena_map.update(self.placed.offsets[in_arena as usize], |cell| cell.owner = None);
    }

    fn forget_mirror(&mut self, buffer: u32) {
        let Some(mirror) = self.states[buffer as usize].mirror.take() else { return };
        if self.placed.graph.buffers.list[mirror.buffer()].storage == Storage::Spill {
            let offset = self.placed.offsets[mirror.buffer()];
            self.spill_area.give_back(offset..offset + self.uses.sizes[buffer as usize]);
        }
    }

    fn add_copy(&mut self, verb: &str, buffer: u32, from: Access, to: Access) {
        let accesses = [Access { mode: Mode::Read, ..from }, Access { mode: Mode::Write, ..to }];
        self.placed.spills.copies += 1;
        let name = &*self.original.buffers.list[buffer as usize].name;
        let (name, stage) = (
            format!("{verb} {name} #{}", self.placed.spills.copies),
            self.original.op(self.order[self.now as usize]).stage,
        );
        let copy = Op { device: Some(self.device as u32), ..Op::added_copy(name, accesses, stage) };
        let node = Arc::make_mut(&mut self.placed.graph).dag.add_node(copy);
        self.placed.order.push(node.index() as u32);
    }

    fn run(&mut self, op: u32) {
        let (original, uses) = (self.original.op(op), self.uses);
        for (index, access) in original.accesses.iter().enumerate() {
            let in_arena = self.states[access.buffer()].in_arena.map(|in_arena| in_arena as usize);
            if let Some(in_arena) = in_arena.filter(|&in_arena| in_arena != access.buffer()) {
                let part_start = self.placed.part_start(in_arena as u32).unwrap_or(0);
                let graph = Arc::make_mut(&mut self.placed.graph);
                let access = &mut graph.dag[NodeIndex::from(op)].accesses[index];
                access.key = graph.buffers.list[in_arena].key;
                access.rect.start -= part_start;
            }
        }
        self.placed.order.push(op);
        let is_download = cost::class(self.original, original) == Class::Download;
        for (buffer, effect) in uses.of(op) {
            let at = buffer as usize;
            self.states[at].uses_past += 1;
            let next = self.later_uses(buffer).next();
            let is_dead =
                next.is_none_or(|next| self.rules.may_spill && next.1 == Effect::Replaces);
            if effect != Effect::Reads || is_dead {
                self.forget_mirror(buffer);
                self.states[at].is_dirty = !is_dead;
            }
            if self.states[at].is_dirty && self.rules.may_spill {
                self.states[at].mirror = self.mirror_made_by(original, buffer);
                self.states[at].is_dirty = self.states[at].mirror.is_none();
            }
            let (state, idle_from) = (&mut self.states[at], self.now + 1);
            let needs_download = is_download || state.is_dirty;
            let in_arena = state.in_arena.unwrap_or(buffer);
            let stays = !is_dead && self.placed.part_start(in_arena).is_none();
            let owner = next.filter(|_| stays).map(|(next_use, _)| Owner { buffer, next_use });
            state.in_arena.take_if(|_| !stays);
            self.arena_map.update(self.placed.offsets[in_arena as usize], |cell| {
                *cell = Cell { idle_from, needs_download, owner, ..*cell };
            });
        }
    }

    fn later_uses(&self, buffer: u32) -> impl Iterator<Item = (u32, Effect)> {
        let later = &self.positions.of(buffer)[self.states[buffer as usize].uses_past..];
        later
            .iter()
            .filter_map(move |&at| Some((at, self.uses.effect(self.order[at as usize], buffer)?)))
    }

    /// If `op` is a user's copy of the whole buffer to or from outside the arena, returns the other
    /// side, provided that it stays unchanged for as long as the buffer does. The buffer can then
    /// be fetched from there, and needs no write-back.
    fn mirror_made_by(&self, op: &Op, buffer: u32) -> Option<Access> {
        let (Body::Copy, [from, to]) = (&op.body, &op.accesses[..]) else { return None };
        let (ours, theirs) = if from.buffer() == buffer as usize { (from, to) } else { (to, from) };
        if !is_whole(self.original, ours)
            || !theirs.is_exact()
            || self.original.buffers.list[theirs.buffer()].storage == Storage::Arena
        {
            return None;
        }
        let first_change = self.later_uses(buffer).find(|later| later.1 != Effect::Reads);
        let until =
            first_change.map(|change| change.0).or(self.positions.of(buffer).last().copied())?;
        let writes = self.writes.of(theirs.buffer() as u32);
        let writes = &writes[writes.partition_point(|&at| at <= self.now)..];
        let writes = &writes[..writes.partition_point(|&at| at < until)];
        let overwrites = |access: &Access| {
            access.key == theirs.key && access.mode.writes() && access.rect.overlaps(theirs.rect)
        };
        let is_safe = writes.len() <= MAX_WRITES_SEARCHED
            && !writes.iter().any(|&at| {
                self.original.op(self.order[at as usize]).accesses.iter().any(overwrites)
            });
        is_safe.then(|| theirs.clone())
    }
}

impl Placed {
    fn add_buffer(&mut self, original: u32, storage: Storage) -> u32 {
        let buffers = &mut Arc::make_mut(&mut self.graph).buffers.list;
        let info = buffers[original as usize].clone();
        buffers.push(BufferInfo { key: info.key.moved_to(buffers.len()), storage, ..info });
        self.offsets.push(0);
        buffers.len() as u32 - 1
    }

    fn add_part(&mut self, original: u32, part: &Range<u64>) -> u32 {
        let buffer = self.add_buffer(original, Storage::Arena);
        let info = &mut Arc::make_mut(&mut self.graph).buffers.list[buffer as usize];
        (info.element, info.len) = (ElementType::of::<u8>(), (part.end - part.start).into());
        self.spills.part_starts.insert(buffer as usize, part.start);
        buffer
    }

    fn part_start(&self, buffer: u32) -> Option<u64> {
        self.spills.part_starts.get(&(buffer as usize)).copied()
    }

    /// All of a buffer, up to the bound of any length.
    fn whole(&self, buffer: u32) -> Access {
        let info = &self.graph.buffers.list[buffer as usize];
        let (key, rect, element) = (info.key, ByteRect::line(0, info.bytes()), info.element);
        Access::fixed(key, rect, Mode::Read, element)
    }
}
