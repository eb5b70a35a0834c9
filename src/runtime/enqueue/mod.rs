//! Work on lasting buffers that belongs to no graph: copies, launches and closures, on a stream of
//! the pool or on one that the user has leased.

pub(crate) mod destination;
pub(crate) mod leased_stream;
pub(crate) mod poisoned;
pub(crate) mod transfer;
