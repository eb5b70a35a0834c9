//! Channels, through which a loop's body sends values to the host while the loop goes on.
//!
//! A channel is a hidden buffer in the frame, to which a kernel appends. The device never waits for
//! room: `program/sending.rs` lets a loop make only as many turns at a time as the buffer can hold.

use std::marker::PhantomData;
use std::ptr::with_exposed_provenance_mut;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use petgraph::graph::NodeIndex;
use smallvec::smallvec;

use super::buffers::Role;
use super::handle::typed_handle;
use super::{Access, Body, Graph, GraphData, Grid, Key, Launch, Op, Operand, Storage, View};
use crate::base::byte_rect::ByteRect;
use crate::base::element::{Element, ElementType};
use crate::base::error::{Error, Name, Result};
use crate::kernel::{HostCode, Kernel, Mode, Value};

/// The bytes of a channel's buffer before its values. One `u64` counts the bytes of the values, and
/// the next is the address of the run's failure word, or 0 if the loop cannot fail on the device.
pub(crate) const CHANNEL_HEADER: u64 = 16;

/// A way for a loop to send values to the host: see [`Graph::channel`].
pub struct Channel<T> {
    pub(crate) key: Key,
    bytes: u64,
    element: PhantomData<fn() -> T>,
}

typed_handle!(Channel, key);

impl<T> Channel<T> {
    pub(super) fn access(self) -> Access {
        let rect = ByteRect::line(0, self.bytes);
        Access::fixed(self.key, rect, Mode::Update, ElementType::of::<u8>())
    }
}

/// What one turn of a loop may send through a channel.
#[derive(Clone, Copy)]
pub(crate) struct Traffic {
    /// The channel's buffer, as an index into the accesses of the loop's op.
    pub access: usize,
    pub max_bytes: u64,
}

static SEND: LazyLock<Kernel> = LazyLock::new(|| {
    Kernel::cuda("send", include_str!("send.cu")).with_host_code(HostCode::unchecked(send_on_cpu))
});

pub(crate) fn is_send(kernel: &Kernel) -> bool {
    kernel.is(&SEND)
}

/// # Safety
/// The values are those of the kernel, and the buffer has room.
unsafe fn send_on_cpu(values: &[Value]) {
    let [Value::Memory(buffer, ..), _, Value::Memory(from, ..), _] = values else {
        unreachable!("`Graph::send` has laid these out")
    };
    let pointer = |address: u64| with_exposed_provenance_mut::<u8>(address as usize);
    // SAFETY: the buffer starts with an aligned word that is only used as an atomic, and the host
    // reads no byte past what that counts.
    unsafe {
        let count = AtomicU64::from_ptr(pointer(buffer.start).cast());
        let end = pointer(buffer.start + CHANNEL_HEADER + count.load(Ordering::Relaxed));
        end.copy_from_nonoverlapping(pointer(from.start), from.total() as usize);
        count.fetch_add(from.total(), Ordering::Release);
    }
}

impl Graph {
    /// A channel through which loops [`send`](Self::send) values, and from which
    /// [`Run::receiver`](crate::Run::receiver) yields them as they come.
    ///
    /// A loop pauses between turns while the receiver is behind by more than `capacity` values, so
    /// none is lost. A larger capacity also makes those pauses rarer: see the page on loops.
    pub fn channel<T: Element>(&mut self, name: &str, capacity: usize) -> Channel<T> {
        let values = (capacity as u64).saturating_mul(size_of::<T>() as u64);
        let (bytes, buffers) = (values.saturating_add(CHANNEL_HEADER), &mut self.edit().buffers);
        let name = Name::Shared(name.into());
        let key = buffers.push(name, Storage::Frame, ElementType::of::<u8>(), bytes.into());
        buffers.list[key.index()].role = Role::Channel;
        Channel { key, bytes, element: PhantomData }
    }

    /// Adds an op that sends each element of a contiguous device view through a channel. Outside a
    /// loop's body, that op is a loop of one turn.
    ///
    /// # Errors
    /// As for [`add`](Self::add). [`ErrorKind::Invalid`](crate::ErrorKind::Invalid) if the view has
    /// gaps. A loop is refused if one turn of it can send more than the channel's capacity.
    #[track_caller]
    pub fn send<T: Element>(
        &mut self,
        values: impl Into<View<T>>,
        channel: Channel<T>,
    ) -> Result<NodeIndex> {
        let name = format!("send to {}", &*self.data.buffers.buffer(channel.key)?.name);
        let read = values.into().read();
        let has_gaps = !read.is_contiguous() && read.error.is_none();
        let defect = has_gaps.then(|| Error::invalid("a view with gaps cannot be sent"));
        let [header, bytes] = [CHANNEL_HEADER.into(), read.bytes()].map(Operand::Count);
        let operands = vec![Operand::Access(1), header, Operand::Access(0), bytes];
        let launches = Box::new([Launch::new(SEND.clone(), Grid::new(1, 128), operands)]);
        let body = Body::Launch { launches, scratch: 0 };
        let op =
            Op::new(Name::Shared(name.as_str().into()), smallvec![read, channel.access()], body);
        let op = Op { defect, ..op };
        match self.nesting {
            0 => self.repeat(&name, 1, |body| body.add(op)),
            _ => self.add(op),
        }
    }
}

impl Op {
    /// True for a loop whose body sends values.
    pub(crate) fn is_sending_loop(&self) -> bool {
        matches!(&self.body, Body::Loop(looped) if !looped.traffic.is_empty())
    }

    /// True for the op that `Graph::send` adds to a body.
    pub(super) fn is_send(&self) -> bool {
        self.launches().first().is_some_and(|launch| is_send(&launch.kernel))
    }
}

/// What one turn of a loop sends, given its body and the accesses that sum that up.
pub(super) fn traffic(body: &GraphData, accesses: &[Access]) -> Result<Vec<Traffic>> {
    let mut all = Vec::new();
    let is_channel = |it: &(usize, &Access)| body.buffers.list[it.1.buffer()].is_channel();
    for (access, Access { key, rect, .. }) in accesses.iter().enumerate().filter(is_channel) {
        let sent = |op: &Op| match &op.body {
            Body::Loop(inner) => {
                let own = inner.traffic.iter().find(|it| op.accesses[it.access].key == *key);
                own.map_or(0, |it| it.max_bytes.saturating_mul(inner.turns.max()))
            }
            _ if op.is_send() && op.accesses[1].key == *key => op.accesses[0].largest().total(),
            _ => 0,
        };
        let max_bytes = body.dag.node_weights().map(sent).fold(0, u64::saturating_add);
        let (name, room) = (&body.buffers.list[key.index()].name, rect.bytes - CHANNEL_HEADER);
        if max_bytes > room {
            let size = value_size(body, *key).unwrap_or(1);
            return Err(Error::invalid(format!(
                "one turn can send {} values through `{}`, which holds {}; raise its capacity",
                max_bytes / size,
                &**name,
                room / size
            )));
        }
        all.push(Traffic { access, max_bytes });
    }
    Ok(all)
}

/// The size of the values that a body, or a loop in it, sends through a channel.
fn value_size(body: &GraphData, channel: Key) -> Option<u64> {
    body.dag.node_weights().find_map(|op| match &op.body {
        Body::Loop(inner) => value_size(&inner.body, channel),
        _ => (op.is_send() && op.accesses[1].key == channel).then(|| op.accesses[0].element.size),
    })
}
