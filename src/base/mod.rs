//! The vocabulary of every other layer. Nothing here knows of graphs or of the CUDA driver.

pub(crate) mod byte_rect;
pub(crate) mod byte_set;
pub(crate) mod bytes;
pub(crate) mod card;
pub(crate) mod device;
pub(crate) mod element;
pub(crate) mod error;
pub(crate) mod fork;
pub(crate) mod host_data;
pub(crate) mod lock;
mod parse;
pub(crate) mod pending;
pub(crate) mod printable;
pub(crate) mod tensor_shape;
pub(crate) mod threads;
pub(crate) mod transform;
