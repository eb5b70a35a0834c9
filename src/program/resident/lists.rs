//! Encodes a region's block tasks as the lists that `resident.cu` walks, one for each block.

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexSet;
use smallvec::SmallVec;

use crate::graph::{Op, Operand};
use crate::kernel::{Family, Kernel, TaskCode, Value, stitch};
use crate::plan::Planned;
use crate::plan::layout::{self, Input, Layout};
use crate::schedule::ResidentSteps;

/// The length of `Launch::inputs` in `resident.cu`. It is rounded up, so that few kernels are compiled.
pub(super) fn padded_input_count(inputs: usize) -> usize {
    (inputs + 1).next_power_of_two().max(8)
}

/// The functions, inputs and shared memory that a region's tasks need, whichever blocks they are on.
pub(super) struct Needs<'a> {
    /// Sorted, so that the same functions always make the same kernel.
    functions: Vec<&'a TaskCode>,
    /// The index of each task's code in `functions`.
    numbers: HashMap<*const TaskCode, u64>,
    /// The lists number these from 1. Input 0 is always zero.
    pub inputs: IndexSet<Input>,
    /// The length, in words, of the longest task's record.
    pub longest: usize,
    pub shared_bytes: usize,
}

impl<'a> Needs<'a> {
    pub fn new(plan: &'a Planned, region: &ResidentSteps) -> Self {
        let (mut codes, mut inputs, mut longest) = (HashMap::default(), IndexSet::new(), 0);
        for step in &plan.schedule.steps[region.steps.clone()] {
            let Some(task) = plan.graph.task(step.op) else { continue };
            codes.insert(Arc::as_ptr(task.code), &**task.code);
            inputs.extend(
                task.operands
                    .iter()
                    .filter_map(|it| layout::input(&plan.graph, plan.graph.op(step.op), it)),
            );
            longest = longest.max(layout::words(&plan.graph, step));
        }
        let key = |code: &&'a TaskCode| (&code.name, &code.unit);
        let mut functions = Vec::from_iter(codes.values().copied());
        let shared_bytes = functions.iter().map(|code| code.shared_bytes).max().unwrap_or(0);
        functions.sort_by_key(key);
        functions.dedup_by_key(|code| key(code));
        let number = |code| functions.partition_point(|other| key(other) < key(&code)) as u64;
        let numbers = codes.into_iter().map(|(pointer, code)| (pointer, number(code))).collect();
        Self { functions, numbers, inputs, longest, shared_bytes }
    }

    pub fn threads(&self) -> usize {
        self.functions.iter().find_map(|code| code.threads()).unwrap_or(Family::default().threads)
    }

    pub fn kernel(&self) -> Kernel {
        stitch::resident(&self.functions, self.threads(), padded_input_count(self.inputs.len()))
    }

    /// Appends the words of an argument, each with the number of the input that the kernel adds to it.
    fn argument(&self, plan: &Planned, op: &Op, operand: &Operand, list: &mut Vec<(u64, u16)>) {
        let input = layout::input(&plan.graph, op, operand);
        let source =
            input.and_then(|it| self.inputs.get_index_of(&it)).map_or(0, |at| at as u16 + 1);
        match operand {
            Operand::Access(access) => {
                let access = &op.accesses[*access];
                list.push((plan.schedule.offsets[access.buffer()] + access.rect.start, source));
            }
            Operand::Value(Value::Bytes(bytes, _)) => list.extend(bytes.chunks(8).map(|part| {
                (part.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)), 0)
            })),
            Operand::Count(count) if source == 0 => list.push((count.constant(), 0)),
            _ => list.push((0, source)),
        }
    }
}

/// A task's place in a block's list, and the earlier tasks of other blocks that it waits for.
struct Place {
    block: usize,
    /// The task's position in its block's list, from 1.
    count: u64,
    waits: SmallVec<[usize; 2]>,
    is_waited_for: bool,
}

/// Assigns tasks to blocks. If the GPU holds fewer blocks than were planned, several lanes share a
/// block. Their tasks stay in the order of the steps, so every wait is still for an earlier task.
fn places(plan: &Planned, region: &ResidentSteps, blocks: usize) -> Vec<Place> {
    let (mut counts, mut places) =
        (vec![0; blocks], Vec::<Place>::with_capacity(region.steps.len()));
    for step in &plan.schedule.steps[region.steps.clone()] {
        let block = step.lane as usize % blocks;
        counts[block] += 1;
        places.push(Place {
            block,
            count: counts[block],
            waits: SmallVec::new(),
            is_waited_for: false,
        });
    }
    for (at, step) in plan.schedule.steps[region.steps.clone()].iter().enumerate() {
        let within =
            step.waits.iter().filter_map(|&wait| (wait as usize).checked_sub(region.steps.start));
        let waits =
            SmallVec::from_iter(within.filter(|&wait| places[wait].block != places[at].block));
        waits.iter().for_each(|&wait: &usize| places[wait].is_waited_for = true);
        places[at].waits = waits;
    }
    places
}

/// The initial bytes of the region's part of the arena, with its flags at 0.
pub(super) fn write(
    plan: &Planned,
    region: &ResidentSteps,
    needs: &Needs<'_>,
    layout: &Layout,
    blocks: usize,
) -> Vec<u8> {
    let (places, mut lists) = (places(plan, region, blocks), vec![Vec::new(); blocks]);
    let mut headers = Vec::with_capacity(places.len());
    for ((number, step), place) in
        (0u64..).zip(&plan.schedule.steps[region.steps.clone()]).zip(&places)
    {
        let Some(task) = plan.graph.task(step.op) else { continue };
        let list = &mut lists[place.block];
        let header = list.len();
        headers.push((place, header as u64));
        list.push((0, 0));
        list.extend(
            place.waits.iter().map(|&it| ((places[it].block as u64) << 32 | places[it].count, 0)),
        );
        task.operands.iter().for_each(|it| needs.argument(plan, plan.graph.op(step.op), it, list));
        list[header].0 = needs.numbers[&Arc::as_ptr(task.code)]
            | (place.waits.len() as u64) << 16
            | u64::from(place.is_waited_for) << 31
            | ((list.len() - header) as u64) << 32
            | number << 46;
    }
    let starts =
        [0].into_iter().chain(lists.iter().map(Vec::len)).scan(blocks + 1, |start, len| {
            *start += len;
            Some((*start as u64, 0))
        });
    let (words, sources): (Vec<u64>, Vec<u16>) =
        starts.chain(lists.iter().flatten().copied()).unzip();
    // `Place` in `resident.cu`. The first words are the lists' starts.
    let order = Vec::from_iter(headers.into_iter().map(|(place, header)| {
        (words[place.block] + header) | (place.count - 1) << 32 | (place.block as u64) << 51
    }));
    let mut bytes = vec![0; layout.bytes as usize];
    for (at, part) in [
        (layout.order, bytemuck::cast_slice(&order)),
        (layout.words, bytemuck::cast_slice(&words)),
        (layout.sources, bytemuck::cast_slice(&sources)),
    ] {
        bytes[at as usize..][..part.len()].copy_from_slice(part);
    }
    bytes
}
